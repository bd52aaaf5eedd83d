"""Changes files so that a reader, or a restart after a crash, finds the old contents or the new."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yields a draft that replaces `path` unless the block raises. Several ranks may do so at once."""
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    trial, draft = (path.with_name(f".{path.name}.{os.urandom(6).hex()}") for _ in range(2))
    try:
        trial.touch()
        trial_rename(trial, draft)
        with draft.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        for each in trial, draft:
            with suppress(OSError):
                each.unlink()


def trial_rename(source: Path, target: Path) -> None:
    """Renames something empty, before the work that would end in a rename."""
    try:
        os.replace(source, target)
    except OSError as error:
        raise OSError(
            f"a rename in {source.parent} failed ({error.strerror or error}), and saving needs renames, "
            "which some object-store mounts lack; save to a local or network disk and copy the result here"
        ) from error


def discard(folder: Path, trash: Path) -> None:
    """Removes a folder, unless another node has renamed it.

    An NFS client may go on resolving the old name, and would empty the folder under its new one. A rename is
    decided by the server, so it fails instead. It also never leaves half a folder under the name.
    """
    shutil.rmtree(trash, ignore_errors=True)
    try:
        folder.rename(trash)
    except FileNotFoundError:
        return
    shutil.rmtree(trash, ignore_errors=True)


def refresh(folder: Path) -> None:
    """Opens a folder and its parent, at which an NFS client checks the names that it has cached in them."""
    for each in folder.parent, folder:
        with suppress(OSError):
            os.scandir(each).close()
