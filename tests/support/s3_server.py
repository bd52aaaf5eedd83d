"""A real S3 server on loopback: SeaweedFS, installed from conda-forge on first use.

Tests take the `s3` fixture, and are marked `slow`. A benchmark uses `running` and `new_bucket` itself.
"""

import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from filelock import FileLock

_PREFIX = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "distembed" / "seaweedfs"
_KEY, _SECRET = "test-key", "test-secret"
_SERVICES = "master", "volume", "filer", "s3"


def install():
    """Returns the server's program, or None if neither it nor micromamba is on the path."""
    if found := shutil.which("weed"):
        return Path(found)
    program = _PREFIX / "bin" / "weed"
    _PREFIX.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{_PREFIX}.lock"):
        if not program.exists() and shutil.which("micromamba"):
            command = ["micromamba", "create", "-y", "-q", "-p", _PREFIX, "-c", "conda-forge", "seaweedfs"]
            subprocess.run(command, check=True, timeout=600)
    return program if program.exists() else None


def client_environment(endpoint):
    """The variables that point fsspec and the AWS clients at `endpoint`, and at nothing else."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": _KEY,
        "AWS_SECRET_ACCESS_KEY": _SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def _free_ports(count):
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def _command(program, folder):
    identity = {
        "name": "test",
        "credentials": [{"accessKey": _KEY, "secretKey": _SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{service}.{port}" for service in _SERVICES for port in ("port", "port.grpc")]
    options = dict(zip(names, _free_ports(len(names)), strict=True)) | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 4096,
        "volume.max": 2000,
        "volume.minFreeSpace": 0,
        "filer.localSocket": folder / "filer.sock",
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.localSocket": folder / "s3.sock",
        "s3.port.iceberg": 0,
    }
    return [program, "server", *(f"-{name}={value}" for name, value in options.items())], options["s3.port"]


@contextmanager
def running(program):
    """Starts the server, and points this process and those that it starts at it. Yields its endpoint."""
    import s3fs

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="s3-")))
        log = stack.enter_context((folder / "log").open("wb"))
        command, port = _command(program, folder)
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        stack.callback(server.wait)
        stack.callback(server.kill)
        endpoint, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 120
        stack.enter_context(mock.patch.dict(os.environ, client_environment(endpoint)))
        s3fs.S3FileSystem.clear_instance_cache()  # a client keeps the endpoint that it first saw
        stack.callback(s3fs.S3FileSystem.clear_instance_cache)
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the S3 server did not start:\n{(folder / 'log').read_text()[-2000:]}")
            time.sleep(0.1)
        yield endpoint


def new_bucket():
    """Returns the URL of an empty bucket."""
    import s3fs

    name = f"test-{secrets.token_hex(4)}"
    s3fs.S3FileSystem().mkdir(name)
    return f"s3://{name}"
