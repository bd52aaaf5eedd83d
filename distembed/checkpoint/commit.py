"""Makes a save to a disk atomic: one rename takes the path from its old contents to the new checkpoint.

Each save has its own data folder, which holds a draft of the manifest from the start. To publish is to
rename that draft over the old manifest. A new checkpoint is built in a hidden folder beside its place and
then renamed, so a path that exists always holds a whole checkpoint.

For a while, an NFS client resolves a name as it did before another node renamed it. So nothing is removed
because of what a name seems to be, but only on one of these proofs:

- The ranks report that a newer checkpoint is published, or a manifest, however old, says that it replaced it.
- We unlinked its draft, or renamed it ourselves. The server decides those calls, never a cache.
"""

import errno
import json
import os
import secrets
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from distembed.checkpoint import manifest
from distembed.checkpoint.data_files import write_durably
from distembed.checkpoint.manifest import Receipt
from distembed.errors import CheckpointError
from distembed.files import Location, discard, names_in, read_bytes, refresh, sync_folder, trial_rename

_TRIAL = "draft"  # the first name of the manifest's draft
_NO_LOCKS = (errno.EBADF, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)  # some network file systems


class Reservation:
    """Rank 0's hold on a path, from before the first byte is written until the save has ended."""

    def __init__(self, path: Path) -> None:
        refresh(path)
        self.path = path
        self.root = path if path.exists() else path.with_name(f".{path.name}.saving")
        self._trash = path.with_name(f".{path.name}.trash")
        check_replaceable(self.root)
        shutil.rmtree(self._trash, ignore_errors=True)
        if self.root != path:
            self._make_hidden_folder()
        with ExitStack() as held:
            held.enter_context(_locked(self.root, path))
            self.replaces = _remove_leftovers(self.root)
            self.data = self._make_data_folder()
            self._held = held.pop_all()

    def _make_hidden_folder(self) -> None:
        with suppress(FileNotFoundError), _locked(self.root, self.path):
            discard(self.root, self._trash)  # what a killed save left
        self.root.mkdir(parents=True, exist_ok=True)

    def _make_data_folder(self) -> Path:
        """Tries each kind of rename that `publish` needs, so that a mount without it fails early."""
        made, renamed = (self.root / f"data-{secrets.token_hex(8)}" for _ in range(2))
        try:
            made.mkdir()
            (made / _TRIAL).touch()
            trial_rename(made / _TRIAL, made / manifest.NAME)
            if self.root == self.path:
                return made
            trial_rename(made, renamed)
            return renamed
        except OSError:
            shutil.rmtree(made, ignore_errors=True)
            if self.root != self.path:
                with suppress(OSError):
                    self.root.rmdir()
            raise

    def release(self, published: bool | None) -> None:
        """`published` is what the ranks agreed on, or None if some may still be at work."""
        with suppress(OSError), self._held:
            if published:
                for name in self.replaces:
                    shutil.rmtree(self.path / name, ignore_errors=True)
            elif published is not None and self.root != self.path:
                discard(self.root, self._trash)
            elif published is not None:
                _remove_leftovers(self.root)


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


def check_replaceable(root: Location) -> None:
    """Raises unless the path is new, empty or a checkpoint."""
    try:
        names = names_in(root)
    except NotADirectoryError:
        file = next(each for each in (root, *root.parents) if each.exists())
        raise CheckpointError(f"{file} is a file, expected a checkpoint folder or a new path") from None
    names = [name for name in names if not name.startswith(f".{manifest.NAME}.")]  # see `files.write_bytes`
    others = [name for name in names if not manifest.DATA_FOLDER.fullmatch(name)]
    damaged = others == [manifest.NAME] and len(names) > 1
    if others and not damaged and f'"format": "{manifest.FORMAT}"'.encode() not in manifest_text(root)[:256]:
        raise CheckpointError(
            f"{root} holds {others[0]} and is not a checkpoint; save to a new or empty folder"
        )


def manifest_text(root: Location) -> bytes:
    try:
        return read_bytes(root / manifest.NAME)
    except FileNotFoundError:
        return b""


def data_folders(root: Location) -> list[str]:
    return [name for name in names_in(root) if manifest.DATA_FOLDER.fullmatch(name)]


def _remove_leftovers(root: Path) -> list[str]:
    """Frees the room of saves that failed or were killed. What is in doubt stays until a save succeeds.

    Returns the data folders that are left, none of which can be published any more. Where the folder cannot
    be locked, a later listing could hold that of another job's save.
    """
    (current, replaced), left = manifest.lineage(manifest_text(root)), []
    for name in data_folders(root):
        if name in replaced:
            sync_folder(root)  # the manifest that says so must outlast a power cut
        if name in replaced or (name != current and _withdraw(root / name)):
            shutil.rmtree(root / name, ignore_errors=True)
        if name == current or (root / name).exists():
            left.append(name)
    return left


def _withdraw(data: Path) -> bool:
    """Whether the save had not been published. If so, it now never can be.

    The calls follow the stages of a new data folder in their order, so that a live save cannot slip past.
    """
    with suppress(OSError):
        data.rmdir()
        return True
    for name in _TRIAL, manifest.NAME:
        with suppress(FileNotFoundError):
            (data / name).unlink()
            return True
    return False


def publish(data: Path, path: Path, receipts: Sequence[Receipt]) -> None:
    """One rank calls it, once every rank's files are on disk."""
    root = data.parent
    write_durably(data / manifest.NAME, [manifest.render(data.name, receipts)], mode="r+b")
    sync_folder(data)
    sync_folder(root)
    os.replace(data / manifest.NAME, root / manifest.NAME)
    sync_folder(root)
    if root != path:
        root.rename(path)
        sync_folder(path.parent)


def publish_if_last(data: Path, path: Path, rank: int, world_size: int, receipt: Receipt) -> bool:
    """For ranks that cannot use their process group: they meet through files, and at most one publishes."""
    files = _receipt_files(data, world_size)
    write_durably(data / f"{rank}.partial", [json.dumps(receipt).encode()])
    os.replace(data / f"{rank}.partial", files[rank])
    if not all(each.exists() for each in files):
        return False
    try:
        files[0] = files[0].rename(data / "taken.json")
    except FileNotFoundError:
        return False
    receipts = [json.loads(each.read_bytes()) for each in files]
    for each in files:
        each.unlink()
    publish(data, path, receipts)
    return True


def remove_receipts(data: Path, world_size: int) -> None:
    for each in _receipt_files(data, world_size):
        each.unlink(missing_ok=True)


def _receipt_files(data: Path, world_size: int) -> list[Path]:
    return [data / f"{rank}.json" for rank in range(world_size)]
