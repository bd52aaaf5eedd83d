"""Spreads the preparation of data over threads and ranks, and gives every machine a copy of the result."""

from __future__ import annotations

import getpass
import os
import shutil
import socket
import tempfile
import threading
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

from filelock import BaseFileLock, FileLock, Timeout

from distembed.experiment.errors import DataError
from distembed.job import USER_ERRORS, Job

MAX_THREADS = 4  # each holds a block in memory
_REQUESTS_AT_ONCE = 16

A = TypeVar("A")
B = TypeVar("B")
_sweeping = threading.Lock()

_MAX_WORKERS = 32  # rank 0 receives all their results, and could not keep up with more
_PIECE_BYTES = 32 << 20


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_THREADS)


def thread_map(function: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """Like `map`, in order, but on a thread pool that runs a few items ahead of the consumer.

    It ignores OMP_NUM_THREADS, since the other ranks are waiting. pyarrow and NumPy release the GIL.
    """
    threads = thread_count()
    running: deque[Future[B]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def map_requests(function: Callable[[A], B], items: Sequence[A]) -> list[B]:
    """Like `map`, on 16 threads, for calls that mostly wait for an object store."""
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(function, items))


class SharedFolder:
    """A folder of prepared rows that the processes on one machine share.

    Without `cache_dir` it is temporary. Each process holds a file lock as a lease on it, and the last one to
    finish removes it. A killed job's folder is removed by the next job.
    """

    def __init__(self, key: str, cache_dir: str | None) -> None:
        """Locates the folder named `key` in `cache_dir`, or else takes a lease on a temporary one."""
        root = _temporary_root() if cache_dir is None else Path(cache_dir).expanduser()
        self.path = root / key / "rows"
        if cache_dir is None:
            lease = FileLock(root / f"{key}.{uuid.uuid4().hex}.lease", thread_local=False)
            with _sweeping, FileLock(root / "guard"):
                lease.acquire()
                _remove_unused_folders(root)
            weakref.finalize(self, _release_lease, root, lease, os.getpid())

    def fill(self, build: Callable[[Path], None]) -> None:
        """Creates the folder atomically by calling `build(path)`, unless it exists. Other callers wait."""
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
    """Creates and returns this user's private folder for encoded data, inside the temporary folder."""
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    root = Path(tempfile.gettempdir()) / f"distembed-data-{user}"
    root.mkdir(mode=0o700, exist_ok=True)
    if isinstance(user, int) and root.lstat().st_uid != user:
        raise DataError.at(root, "belongs to another user; set data.cache_dir or TMPDIR")
    return root


def _release_lease(root: Path, lease: BaseFileLock, owner_pid: int) -> None:
    """Releases a temporary folder's lock and removes unused folders. A forked child does nothing."""
    if os.getpid() != owner_pid:
        return
    lease.release()
    # The garbage collector may call this in the middle of a sweep, which it must not wait for.
    if root.exists() and _sweeping.acquire(blocking=False):
        try:
            with FileLock(root / "guard"):
                _remove_unused_folders(root)
        finally:
            _sweeping.release()


def _remove_unused_folders(root: Path) -> None:
    """Removes the folders in `root` on which no live process holds a lease."""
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


class Workers:
    """A pool of the job's ranks, rank 0 included, that run functions for rank 0 while the others are in
    `serve`. Without a job, everything runs in this process.
    """

    def __init__(self, job: Job | None = None) -> None:
        self._job, self._function = job, None
        size = 1 if job is None else job.world_size
        count = min(size, _MAX_WORKERS)
        self._ranks = [i * size // count for i in range(count)]  # spread over the machines

    def __len__(self) -> int:
        return len(self._ranks)

    def call(self, function: Callable[[A], B], arguments: Sequence[A]) -> list[B]:
        """Runs `function(arguments[i])` on worker i, and returns the results. Everything is pickled."""
        if self._job is None or len(arguments) <= 1:
            return list(map(function, arguments))
        job, ranks = self._job, self._ranks[: len(arguments)]
        job.wait_for_all()
        job.on_first(lambda: (ranks, None if function is self._function else function))
        self._function = function  # type: ignore[assignment]
        for rank, argument in zip(ranks[1:], arguments[1:], strict=True):
            job.send(argument, rank)
        outcomes = [_call_catching_user_errors(function, arguments[0])]
        job.wait_for_all()
        outcomes += [job.receive(rank) for rank in ranks[1:]]
        for _, error in outcomes:
            if error is not None:
                raise error
        return [result for result, _ in outcomes]

    def map(self, function: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
        """Like `map`, in order, but spread over the workers and their threads."""
        if len(self) == 1:
            yield from thread_map(function, items)
            return
        items, on_threads = iter(items), partial(_map_on_threads, function)
        while some := list(islice(items, MAX_THREADS * len(self))):
            size = -(-len(some) // len(self))
            shares = [some[first : first + size] for first in range(0, len(some), size)]
            yield from chain.from_iterable(self.call(on_threads, shares))

    def fetch(self, paths: Sequence[Sequence[Path]], targets: Sequence[Sequence[Path]]) -> None:
        """Moves each file `paths[worker][i]` from that worker's disk to `targets[worker][i]` on rank 0."""
        pending = [
            [(path, 0, target) for path, target in zip(*each, strict=True)]
            for each in zip(paths, targets, strict=True)
        ]
        while any(pending):
            pieces = self.call(_read_next_piece, [each[0] if each else None for each in pending])
            for left, piece in zip(pending, pieces, strict=True):
                if left:
                    path, offset, target = left.pop(0)
                    if piece:
                        with target.open("ab") as file:
                            file.write(piece)
                        left.insert(0, (path, offset + len(piece), target))

    def serve(self) -> None:
        """Runs the functions that rank 0 sends, until it calls `dismiss`. All other ranks call this."""
        job = self._job
        assert job is not None
        while True:
            job.wait_for_all()
            command: Any = job.on_first(lambda: None)
            if command is None:
                return
            ranks, self._function = command[0], command[1] or self._function
            outcome = (
                _call_catching_user_errors(self._function, job.receive(0)) if job.rank in ranks else None
            )
            job.wait_for_all()
            if outcome is not None:
                job.send(outcome, 0)

    def dismiss(self) -> None:
        """Tells the other ranks that there are no more tasks, which ends their `serve`."""
        if self._job is not None:
            self._job.wait_for_all()
            self._job.on_first(lambda: None)


def _call_catching_user_errors(function: Any, argument: object) -> tuple[Any, Exception | None]:
    """Calls the function, and returns `(result, None)`, or `(None, error)` for a user's error."""
    try:
        return function(argument), None
    except USER_ERRORS as error:
        return None, error


def _map_on_threads(function: Callable[[A], B], items: Sequence[A]) -> list[B]:
    return list(thread_map(function, items))


def _read_next_piece(transfer: tuple[Path, int, Path] | None) -> bytes:
    """Returns the next piece of a worker's file, given (path, offset, rank 0's target path).

    At the end it deletes the file and returns b"". It also returns b"" if it can simply move the file to the
    target, or if `transfer` is None.
    """
    if transfer is None:
        return b""
    path, offset, target = transfer
    if offset == 0 and target.parent.is_dir():  # its name is random, so this is rank 0's own folder
        shutil.move(path, target)
        return b""
    with path.open("rb") as file:
        file.seek(offset)
        piece = file.read(_PIECE_BYTES)
    if not piece:
        path.unlink()
    return piece


def fill_together(folder: SharedFolder, build: Callable[[Path, Workers], None], job: Job) -> None:
    """Runs `build(path, workers)` on rank 0, unless `folder` exists, and copies it to every machine.

    Collective: the other ranks serve as the workers.
    """
    workers = Workers(job if job.world_size > 1 else None)

    def lead() -> None:
        """Builds the folder on rank 0, and then dismisses the workers, also after a user's error."""
        try:
            folder.fill(lambda path: build(path, workers))
        except USER_ERRORS:
            workers.dismiss()
            raise
        workers.dismiss()

    job.on_each(lead if job.rank == 0 else workers.serve)
    # Containers may share a host name and no disk, so one round may not reach them all.
    while any(
        hosts := job.gather(None if folder.path.exists() else (socket.gethostname(), str(folder.path)))
    ):
        first_there = hosts[job.rank] is not None and hosts.index(hosts[job.rank]) == job.rank
        _broadcast_folder(folder, first_there, job)


def _broadcast_folder(folder: SharedFolder, is_receiver: bool, job: Job) -> None:
    """Broadcasts rank 0's folder in pieces. Ranks with `is_receiver` write it to their disk. Collective."""

    def listing() -> list[tuple[Path, int]]:
        """Lists the relative path and the size of each file in the folder."""
        found = [path for path in folder.path.rglob("*") if path.is_file()]
        return [(path.relative_to(folder.path), path.stat().st_size) for path in found]

    def read(name: Path, offset: int) -> bytes:
        with (folder.path / name).open("rb") as file:
            file.seek(offset)
            return file.read(_PIECE_BYTES)

    def append(name: Path, piece: bytes) -> None:
        """Appends a piece to the file `name` in this rank's draft of the folder, if it is a receiver."""
        if draft is not None:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            with (draft / name).open("ab") as file:
                file.write(piece)

    def move_into(path: Path) -> None:
        """Moves the received files from the draft into `path`."""
        for entry in list(draft.iterdir()) if draft else ():
            entry.rename(path / entry.name)

    with ExitStack() as scratch:
        draft = None
        if is_receiver:
            folder.path.parent.mkdir(parents=True, exist_ok=True)
            draft = Path(scratch.enter_context(tempfile.TemporaryDirectory(dir=folder.path.parent)))
        for name, size in job.on_first(listing):
            for offset in range(0, size or 1, _PIECE_BYTES):
                job.on_each(partial(append, name, job.on_first(partial(read, name, offset))))
        job.on_each(lambda: folder.fill(move_into) if is_receiver else None)
