"""Runs a Numba kernel on `torch.get_num_threads()` threads.

Torch's OpenMP workers spin for milliseconds after each of its ops, so a second pool would compete with them
for the cores. We therefore run on torch's own pool wherever it has the GNU OpenMP entry point.
"""

import ctypes
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@functools.cache
def _openmp() -> Any:
    # A symbol is searched for in a library's dependencies too, so this finds the runtime that torch uses.
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes, parallel.restype = (_Task, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return parallel


def count(nanoseconds: float) -> int:
    """Threads worth waking for about this much work."""
    wanted = int(nanoseconds / 100_000)
    return min(torch.get_num_threads(), wanted) if wanted > 1 else 1


def run(kernel: Callable[..., int], threads: int, *arguments: Any) -> int:
    """Calls `kernel(queue, *arguments)` on each thread and sums the results.

    The kernel releases the GIL and draws task numbers with `simd.next_task(queue)` until none is left.
    """
    queue = np.zeros(1, np.int64)
    if threads == 1:
        return kernel(queue, *arguments)
    results: list[int] = []
    failures: list[BaseException] = []

    def work(_: object) -> None:
        try:
            results.append(kernel(queue, *arguments))
        except BaseException as failure:  # ctypes would print it and go on
            failures.append(failure)

    if parallel := _openmp():
        parallel(_Task(work), None, threads, 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            pool.map(work, range(threads))
    if failures:
        raise failures[0]
    return sum(results)
