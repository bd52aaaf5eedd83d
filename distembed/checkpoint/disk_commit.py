"""Publishes a checkpoint on a disk atomically, by renaming its manifest over the old one. Each save writes
its files to a new *data folder*, `data-<hex>`, which holds a *draft* of the manifest from the start. A rank's
*receipt* is the JSON that lists the files and pieces it wrote.

A checkpoint at a new path is built in a hidden folder beside it and then renamed, so a path that exists
always holds a whole checkpoint.

After one node renames something, another node's NFS client may still see the old name for a while. So a
listing is never a reason to delete data. Only these are:

- The ranks report that a newer checkpoint is published, or some manifest says that it replaced the data.
- This process unlinked or renamed the data's draft itself. The server decides those calls, not a cache.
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
from distembed.files import Location, discard, names_in, probe_rename, read_bytes, refresh, sync_folder

_DRAFT_NAME = "draft"  # the first name of the manifest's draft
_LOCKS_UNSUPPORTED = (errno.EBADF, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)  # some network file systems


class Reservation:
    """Rank 0's lock on a checkpoint path, and the new data folder, for the length of one save.

    Attributes:
        root: The folder that is written to: `path`, or a hidden folder beside it if `path` is new.
        data: The new data folder.
        replaces: The names of the older data folders, which are deleted once this save is published.
    """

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
            self.replaces = _remove_dead_data_folders(self.root)
            self.data = self._make_data_folder()
            self._held = held.pop_all()

    def _make_hidden_folder(self) -> None:
        """Creates the folder in which a checkpoint at a new path is built."""
        with suppress(FileNotFoundError), _locked(self.root, self.path):
            discard(self.root, self._trash)  # what a killed save left
        self.root.mkdir(parents=True, exist_ok=True)

    def _make_data_folder(self) -> Path:
        """Creates this save's data folder, with an empty draft of the manifest.

        It tries each kind of rename that `publish` needs, so that a mount without renames fails early.
        """
        made, renamed = (self.root / f"data-{secrets.token_hex(8)}" for _ in range(2))
        try:
            made.mkdir()
            (made / _DRAFT_NAME).touch()
            probe_rename(made / _DRAFT_NAME, made / manifest.NAME)
            if self.root == self.path:
                return made
            probe_rename(made, renamed)
            return renamed
        except OSError:
            shutil.rmtree(made, ignore_errors=True)
            if self.root != self.path:
                with suppress(OSError):
                    self.root.rmdir()
            raise

    def release(self, published: bool | None) -> None:
        """Unlocks the path. If `published` is True it deletes the replaced data folders, if False this save's
        own, and if None (the outcome is unknown) nothing.
        """
        with suppress(OSError), self._held:
            if published:
                for name in self.replaces:
                    shutil.rmtree(self.path / name, ignore_errors=True)
            elif published is not None and self.root != self.path:
                discard(self.root, self._trash)
            elif published is not None:
                _remove_dead_data_folders(self.root)


@contextmanager
def _locked(root: Path, path: Path) -> Iterator[None]:
    """Holds an exclusive lock on the folder `root`, where the file system has locks. If another save holds
    the lock, it raises a `CheckpointError` that names `path`.

    The folder itself is locked, so that no lock file ends up in a checkpoint.
    """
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
                if error.errno not in _LOCKS_UNSUPPORTED:
                    raise
        yield


def check_replaceable(root: Location) -> None:
    """Raises `CheckpointError` unless the path is new, an empty folder or a checkpoint."""
    try:
        names = names_in(root)
    except NotADirectoryError:
        file = next(each for each in (root, *root.parents) if each.exists())
        raise CheckpointError(f"{file} is a file, expected a checkpoint folder or a new path") from None
    names = [name for name in names if not name.startswith(f".{manifest.NAME}.")]  # see `files.write_bytes`
    others = [name for name in names if not manifest.DATA_FOLDER.fullmatch(name)]
    damaged = others == [manifest.NAME] and len(names) > 1
    if (
        others
        and not damaged
        and f'"format": "{manifest.FORMAT}"'.encode() not in read_manifest_bytes(root)[:256]
    ):
        raise CheckpointError(
            f"{root} holds {others[0]} and is not a checkpoint; save to a new or empty folder"
        )


def read_manifest_bytes(root: Location) -> bytes:
    """Returns the bytes of the manifest in `root`, or no bytes if it has none."""
    try:
        return read_bytes(root / manifest.NAME)
    except FileNotFoundError:
        return b""


def list_data_folders(root: Location) -> list[str]:
    """Returns the names of the data folders in a checkpoint folder."""
    return [name for name in names_in(root) if manifest.DATA_FOLDER.fullmatch(name)]


def _remove_dead_data_folders(root: Path) -> list[str]:
    """Deletes the data folders of failed, killed and replaced saves. Returns the names of those that remain.

    The remaining ones are the current folder and any whose state is in doubt. They may be deleted once this
    save is published. Use this list for that, not a later listing: where the folder cannot be locked, a later
    one could include another job's save.
    """
    (current, replaced), left = manifest.current_and_replaced_folders(read_manifest_bytes(root)), []
    for name in list_data_folders(root):
        if name in replaced:
            sync_folder(root)  # the manifest that says so must outlast a power cut
        if name in replaced or (name != current and _cancel_save(root / name)):
            shutil.rmtree(root / name, ignore_errors=True)
        if name == current or (root / name).exists():
            left.append(name)
    return left


def _cancel_save(data_folder: Path) -> bool:
    """Deletes a save's draft manifest, or its still empty folder, so that the save can never publish. Returns
    False if there was neither, as when the save has already published.

    It tries them in the order that a save creates them, so that a running save cannot slip past.
    """
    with suppress(OSError):
        data_folder.rmdir()
        return True
    for name in _DRAFT_NAME, manifest.NAME:
        with suppress(FileNotFoundError):
            (data_folder / name).unlink()
            return True
    return False


def publish(data_folder: Path, path: Path, receipts: Sequence[Receipt]) -> None:
    """Builds the manifest from all ranks' receipts and renames it into the checkpoint at `path`.

    One rank calls it, once all data files are written.
    """
    root = data_folder.parent
    write_durably(
        data_folder / manifest.NAME, [manifest.build_manifest(data_folder.name, receipts)], mode="r+b"
    )
    sync_folder(data_folder)
    sync_folder(root)
    os.replace(data_folder / manifest.NAME, root / manifest.NAME)
    sync_folder(root)
    if root != path:
        root.rename(path)
        sync_folder(path.parent)


def publish_if_last(data_folder: Path, path: Path, rank: int, world_size: int, receipt: Receipt) -> bool:
    """Writes this rank's receipt file, and publishes if all ranks' files exist. Returns whether it published.

    This is for background threads, which cannot use the process group. At most one rank publishes.
    """
    files = _receipt_files(data_folder, world_size)
    write_durably(data_folder / f"{rank}.partial", [json.dumps(receipt).encode()])
    os.replace(data_folder / f"{rank}.partial", files[rank])
    if not all(each.exists() for each in files):
        return False
    try:
        files[0] = files[0].rename(data_folder / "taken.json")
    except FileNotFoundError:
        return False
    receipts = [json.loads(each.read_bytes()) for each in files]
    for each in files:
        each.unlink()
    publish(data_folder, path, receipts)
    return True


def remove_receipts(data_folder: Path, world_size: int) -> None:
    """Deletes the receipts that `publish_if_last` left behind when no rank published."""
    for each in _receipt_files(data_folder, world_size):
        each.unlink(missing_ok=True)


def _receipt_files(data_folder: Path, world_size: int) -> list[Path]:
    """Returns the path of each rank's receipt, for `publish_if_last`."""
    return [data_folder / f"{rank}.json" for rank in range(world_size)]
