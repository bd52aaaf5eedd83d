"""A folder that the ranks of a machine share, so that one of them parses the files for all."""

from __future__ import annotations

import getpass
import os
import shutil
import tempfile
import threading
import uuid
import weakref
from collections.abc import Callable
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from distembed.experiment.errors import DataError

_sweeping = threading.Lock()


class SharedFolder:
    """Without `cache_dir` it lasts as long as any process holds it; a killed job's goes with the next run."""

    def __init__(self, key: str, cache_dir: str | None) -> None:
        root = _temporary_root() if cache_dir is None else Path(cache_dir).expanduser()
        self.path = root / key / "rows"
        if cache_dir is None:
            lease = FileLock(root / f"{key}.{uuid.uuid4().hex}.lease", thread_local=False)
            with _sweeping, FileLock(root / "guard"):
                lease.acquire()
                _sweep(root)
            weakref.finalize(self, _release, root, lease, os.getpid())

    def fill(self, build: Callable[[Path], None]) -> None:
        """Runs `build` in the first process to arrive. The others wait for it."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path.with_name("lock")):
            if self.path.exists():
                return
            partial = self.path.with_name("partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                build(partial)
                partial.rename(self.path)
            finally:
                shutil.rmtree(partial, ignore_errors=True)


def _temporary_root() -> Path:
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    root = Path(tempfile.gettempdir()) / f"distembed-data-{user}"
    root.mkdir(mode=0o700, exist_ok=True)
    if isinstance(user, int) and root.lstat().st_uid != user:
        raise DataError.at(root, "belongs to another user; set data.cache_dir or TMPDIR")
    return root


def _release(root: Path, lease: BaseFileLock, owner: int) -> None:
    if os.getpid() != owner:
        return
    lease.release()
    # The garbage collector may call this in the middle of a sweep, which it must not wait for.
    if root.exists() and _sweeping.acquire(blocking=False):
        try:
            with FileLock(root / "guard"):
                _sweep(root)
        finally:
            _sweeping.release()


def _sweep(root: Path) -> None:
    """Removes the folders that no live process holds."""
    held = set()
    for lease in root.glob("*.lease"):
        try:
            with FileLock(lease, timeout=0):
                pass
            lease.unlink(missing_ok=True)
        except Timeout:
            held.add(lease.name.partition(".")[0])
    for folder in root.iterdir():
        if folder.is_dir() and folder.name not in held:
            shutil.rmtree(folder, ignore_errors=True)
