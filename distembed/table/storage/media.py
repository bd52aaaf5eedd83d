"""Arrays of fixed-size records, in host memory or in a file on an SSD."""

import contextlib
import errno
import gc
import itertools
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol
from urllib.parse import quote

import numpy as np
from filelock import BaseFileLock, FileLock, Timeout

from distembed.errors import PlanError
from distembed_kernels.host.files import prefetch_records, transfer

_SEGMENT_BYTES = 2**28
_SHORT_WRITE, _SHORT_READ = 2**13, 2**20  # bytes; longer ones gain nothing from being requested ahead


class Medium(Protocol):
    """An array of records. `positions` is ascending int64 `[n]`; `records` is dense uint8 `[n, size]`."""

    def read(self, positions: np.ndarray, records: np.ndarray) -> None:
        """Fills `records` with those at `positions`."""

    def write(self, positions: np.ndarray, records: np.ndarray) -> None:
        """Stores `records` at `positions`."""


class MemoryMedium:
    """A `Medium` in host memory, for up to `count` records of `size` bytes.

    It grows by segments. Growing one array would hold its rows twice, and the system refuses to reserve more
    address space at once than it has memory.
    """

    def __init__(self, count: int, size: int) -> None:
        self._shape = max(1, min(count, _SEGMENT_BYTES // size)), size
        self._segments: list[np.ndarray] = []

    def read(self, positions: np.ndarray, records: np.ndarray) -> None:
        """Fills `records` with those at `positions`."""
        for segment, inside, run in self._by_segment(positions):
            segment.take(inside, 0, records[run], mode="clip")

    def write(self, positions: np.ndarray, records: np.ndarray) -> None:
        """Stores `records` at `positions`."""
        for segment, inside, run in self._by_segment(positions):
            segment[inside] = records[run]

    def _by_segment(self, positions: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, slice]]:
        """Yields `(segment, positions within it, slice of positions)`, allocating segments as needed."""
        length, start = self._shape[0], 0
        while start < len(positions):
            number = int(positions[start]) // length
            while len(self._segments) <= number:
                self._segments.append(np.empty(self._shape, np.uint8))
            stop = int(positions.searchsorted((number + 1) * length))
            yield self._segments[number], positions[start:stop] - number * length, slice(start, stop)
            start = stop


class Workspace:
    """A factory of scratch files for one shard in an SSD directory, which holds a lock on their names."""

    def __init__(self, directory: str | os.PathLike[str], table: str, cell: int) -> None:
        """Locks the files of shard number `cell` in `directory`, and deletes those that a killed job left.

        Raises `PlanError` if another job or model holds the lock.
        """
        self._folder, self._stem = Path(directory).resolve(), f"{quote(table, safe='')}.{cell}"
        self._numbers = itertools.count()
        self._folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._folder / f"{self._stem}.lock", timeout=0, thread_local=False)
        weakref.finalize(self, _release, lock, os.getpid())
        if not _acquire(lock):
            gc.collect()  # the holder may be a model of this process that nothing uses any more
            if not _acquire(lock):
                raise PlanError(
                    f"table {table!r}: another job or model uses {self._folder}; give each its own directory"
                )
        for stale in self._folder.glob(f"{self._stem}.*.rows"):  # left by a job that was killed
            stale.unlink()

    def __call__(self, count: int, size: int) -> "FileMedium":
        """Creates a new, empty `Medium`. The file grows as needed, so the sizes are not used."""
        return FileMedium(self._folder / f"{self._stem}.{next(self._numbers)}.rows")


def _acquire(lock: BaseFileLock) -> bool:
    """Takes the lock if it is free, and returns whether it was."""
    try:
        lock.acquire()
    except Timeout:
        return False
    return True


def _release(lock: BaseFileLock, owner_pid: int) -> None:
    """Releases the lock, unless this is a fork of `owner_pid`, such as a data loader's worker."""
    if os.getpid() == owner_pid:
        lock.release()


class FileMedium:
    """A `Medium` in a scratch file, which is deleted when this object is."""

    def __init__(self, path: Path) -> None:
        self.path, self._descriptor = path, os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
        weakref.finalize(self, _discard, self._descriptor, path, os.getpid())
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # read-ahead would only evict

    def read(self, positions: np.ndarray, records: np.ndarray) -> None:
        """Fills `records` with those at `positions`."""
        self._read_ahead(positions, records.shape[1], _SHORT_READ)
        self._transfer(positions, records, False)

    def write(self, positions: np.ndarray, records: np.ndarray) -> None:
        """Stores `records` at `positions`."""
        self._read_ahead(positions, records.shape[1], _SHORT_WRITE)  # writing part of a page first reads it
        self._transfer(positions, records, True)

    def _read_ahead(self, positions: np.ndarray, record_bytes: int, max_run_bytes: int) -> None:
        """Asks the system to start reading all these records' pages, so that the SSD serves them in parallel.

        Runs of adjacent records longer than `max_run_bytes` are skipped.
        """
        if hasattr(os, "posix_fadvise") and len(positions) > 1:
            prefetch_records(self._descriptor, positions, record_bytes, max_run_bytes)

    def _transfer(self, positions: np.ndarray, records: np.ndarray, writing: bool) -> None:
        """Reads or writes all the records, and raises an `OSError` that names the file if it cannot."""
        done = 0
        while (done := done + transfer(self._descriptor, positions[done:], records[done:], writing)) < len(
            positions
        ):
            # Python repeats the call that fell short, which either finishes it or gives the reason.
            rest, offset = records[done].data, int(positions[done]) * records.shape[1]
            try:
                while rest:
                    if not (
                        moved := (os.pwritev if writing else os.preadv)(self._descriptor, [rest], offset)
                    ):
                        raise OSError(errno.EIO, "the file has been cut short")
                    rest, offset = rest[moved:], offset + moved
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(self.path)) from None
            done += 1


def _discard(descriptor: int, path: Path, owner_pid: int) -> None:
    """Closes and deletes a scratch file, unless this is a fork of `owner_pid`."""
    if os.getpid() == owner_pid:  # not in a forked data loader
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):  # a successor may have reused the name
                path.unlink()
        os.close(descriptor)
