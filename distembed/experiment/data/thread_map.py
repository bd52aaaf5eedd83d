"""Spreads work over a few threads; pyarrow and NumPy release the GIL."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

MAX_THREADS = 4  # each holds a block in memory
_REQUESTS_AT_ONCE = 16

A = TypeVar("A")
B = TypeVar("B")


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_THREADS)


def thread_map(function: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """Like `map`, running a bounded way ahead. It ignores OMP_NUM_THREADS: the other ranks are waiting."""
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
    """Like `map`, for calls that spend their time waiting for a store."""
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(function, items))
