import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
# With no credentials, a test that names an s3:// URL without the `s3` fixture fails before any request.
for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
    del os.environ[name]
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["AWS_CONFIG_FILE"] = os.environ["AWS_SHARED_CREDENTIALS_FILE"] = os.devnull

if find_spec("hypothesis"):  # benchmarks/gpu_report.py runs its tests with pytest alone
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


@pytest.fixture(params=["reference", "numba", "triton"])
def backend(request):
    """Runs the test on each backend, and gives the device to use: Triton takes a GPU where there is one."""
    from distembed import flags

    with flags.override(backend=request.param):
        yield torch.device("cuda:0" if request.param == "triton" and torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def data_dir():
    if "DISTEMBED_TEST_DATA" not in os.environ:
        pytest.skip("set DISTEMBED_TEST_DATA to the folder that holds the public data sets")
    return Path(os.environ["DISTEMBED_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def ranks():
    """`ranks(world, function, *args)` calls `function(group, *args)` on real gloo ranks; see `RankPool`."""
    from tests.support.pool import RankPool

    pool = RankPool()
    yield pool.run
    pool.close()


@pytest.fixture
def store(tmp_path):
    """The URL of an empty folder in a fast imitation of an object store; see `tests.support.object_store`."""
    from tests.support.object_store import url_of

    return url_of(tmp_path / "store")


@pytest.fixture(scope="session")
def s3_endpoint():
    from tests.support import s3_server

    if (program := s3_server.install()) is None:
        pytest.skip("needs SeaweedFS's `weed`, or micromamba to install it")
    with s3_server.running(program) as endpoint:
        yield endpoint


@pytest.fixture
def s3(s3_endpoint):
    """The URL of an empty bucket on a real S3 server, which processes started from now on can reach too."""
    from tests.support import s3_server

    return s3_server.new_bucket()
