"""Makes a save atomic: one rename takes the path from its old contents to the whole new checkpoint.

Each save has its own data folder. In a folder that exists, the manifest is replaced last. A new folder is
built under a hidden name beside its place, so a path that exists always holds a whole checkpoint.
"""

import errno
import json
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from distembed.checkpoint import manifest
from distembed.checkpoint.files import write_durably
from distembed.errors import CheckpointError

_NO_LOCKS = (errno.EBADF, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)  # some network file systems


class Claim:
    """Rank 0's hold on a path, from before the first byte is written until the save has ended."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.root = path if path.exists() else path.with_name(f".{path.name}.saving")
        _check_replaceable(self.root)
        self.root.mkdir(parents=True, exist_ok=True)
        self.data = self.root / f"data-{secrets.token_hex(8)}"
        with ExitStack() as held:
            held.enter_context(_locked(self.root, path))
            _sweep(self.root)  # what killed saves left
            self.data.mkdir()
            self._held = held.pop_all()

    def release(self, tidy: bool) -> None:
        """`tidy` removes whatever is not committed, which is safe only once no rank can still commit."""
        with self._held, suppress(OSError):
            if tidy and self.root != self.path and self.data.exists():
                shutil.rmtree(self.root)
            elif tidy:
                _sweep(self.path)


@contextmanager
def _locked(root: Path, path: Path) -> Iterator[None]:
    """Locks the folder itself, where the system can, so that no lock file ends up in a checkpoint."""
    with ExitStack() as held:
        if sys.platform != "win32":
            import fcntl

            descriptor = os.open(root, os.O_RDONLY)
            held.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a data loader's fork keeps it open
            except BlockingIOError:
                raise CheckpointError(
                    f"another save is writing to {path}; a model that is neither sharded nor wrapped in "
                    "DDP or FSDP2 is saved by one process alone"
                ) from None
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
        yield


def _check_replaceable(root: Path) -> None:
    if not root.exists():
        return
    if not root.is_dir():
        raise CheckpointError(f"{root} is a file, expected a checkpoint folder or a new path")
    names = os.listdir(root)
    others = sorted(name for name in names if not manifest.DATA_FOLDER.fullmatch(name))
    damaged = others == [manifest.NAME] and len(names) > 1
    if others and not damaged and f'"format": "{manifest.FORMAT}"'.encode() not in _manifest_head(root):
        raise CheckpointError(
            f"{root} holds {others[0]} and is not a checkpoint; save to a new or empty folder"
        )


def _manifest_head(root: Path) -> bytes:
    """Enough to hold the format and the data folder's name."""
    try:
        with open(root / manifest.NAME, "rb") as file:
            return file.read(256)
    except FileNotFoundError:
        return b""


def _sweep(root: Path) -> None:
    """Removes the data folders that the manifest does not name."""
    head = _manifest_head(root)
    for name in os.listdir(root):
        if manifest.DATA_FOLDER.fullmatch(name) and name.encode() not in head:
            shutil.rmtree(root / name, ignore_errors=True)


def hand_in(data: Path, rank: int, receipt: dict[str, Any]) -> None:
    """Says that this rank's files are on disk."""
    write_durably(data / f"{rank}.partial", [json.dumps(receipt).encode()])
    os.replace(data / f"{rank}.partial", data / f"{rank}.json")


def commit(data: Path, path: Path, world: int) -> bool:
    """Publishes the checkpoint if every rank has handed in. Any rank may try, and at most one succeeds."""
    receipts = [data / f"{rank}.json" for rank in range(world)]
    if not all(each.exists() for each in receipts):
        return False
    try:
        receipts[0] = receipts[0].rename(data / "taken.json")
    except FileNotFoundError:
        return False
    text = manifest.render(data.name, [json.loads(each.read_bytes()) for each in receipts])
    for each in receipts:
        each.unlink()
    root = data.parent
    write_durably(data / manifest.NAME, [text])
    _sync(data)
    _sync(root)
    os.replace(data / manifest.NAME, root / manifest.NAME)
    _sync(root)
    if root != path:
        root.rename(path)
        _sync(path.parent)
    return True


def _sync(folder: Path) -> None:
    if sys.platform == "win32":  # which cannot open a folder
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # not every file system syncs folders
            raise
    finally:
        os.close(descriptor)
