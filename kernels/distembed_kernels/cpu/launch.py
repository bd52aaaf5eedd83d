"""Calls a Numba kernel: passes tensors to it as addresses, and runs it on `torch.get_num_threads()` threads.
An `IntVector` is an int32 or int64 tensor, as (address, length, bytes per item).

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
from torch import Tensor

from distembed_kernels.cpu import simd
from distembed_kernels.segments import BAGS, FIRST_BAG

IntVector = tuple[int, int, int]  # an int32 or int64 vector: address, length, bytes per item
BagAddresses = tuple[IntVector, IntVector, int]  # ids, offsets, and the address of the weights or 0
_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@functools.cache
def _openmp() -> Any:
    """The `GOMP_parallel` function of torch's OpenMP runtime, or None."""
    # A symbol is searched for in a library's dependencies too, so this finds the runtime that torch uses.
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes, parallel.restype = (_Task, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return parallel


def thread_count(nanoseconds: float) -> int:
    """How many threads are worth waking for work that takes one thread about this long."""
    wanted = int(nanoseconds / 100_000)
    return min(torch.get_num_threads(), wanted) if wanted > 1 else 1


def run(kernel: Callable[..., int], num_threads: int, *arguments: Any) -> int:
    """Calls `kernel(queue, *arguments)` on each thread and sums the results.

    The kernel releases the GIL and draws task numbers with `simd.next_task(queue)` until none is left.
    """
    queue = np.zeros(1, np.int64)
    if num_threads == 1:
        return kernel(queue, *arguments)
    results: list[int] = []
    failures: list[BaseException] = []

    def work(_: object) -> None:
        """Runs the kernel on one thread, and records its result or its exception."""
        try:
            results.append(kernel(queue, *arguments))
        except BaseException as failure:  # ctypes would print it and go on
            failures.append(failure)

    if parallel := _openmp():
        parallel(_Task(work), None, num_threads, 0)
    else:
        with ThreadPoolExecutor(num_threads) as pool:
            pool.map(work, range(num_threads))
    if failures:
        raise failures[0]
    return sum(results)


def int_vector(tensor: Tensor) -> IntVector:
    """Returns an int32 or int64 vector as a kernel takes it: address, length and bytes per item."""
    return tensor.data_ptr(), tensor.numel(), tensor.itemsize


def address_of(tensor: Tensor | None) -> int:
    """The tensor's address, or 0 for None."""
    return 0 if tensor is None else tensor.data_ptr()


@simd.inline
def read_int(vector: IntVector, position: int) -> int:
    """`vector[position]`, as int64."""
    if vector[2] == 8:
        return simd.read(vector[0], position, np.int64)
    return np.int64(simd.read(vector[0], position, np.int32))  # type: ignore[return-value]


@simd.inline
def bag_bounds(ids: IntVector, offsets: IntVector, bag: int) -> tuple[int, int, int]:
    """Returns a bag's `(start, stop, 0)` in `ids`, or `(0, 0, 1)` if its offsets are out of range."""
    start, stop = read_int(offsets, bag), read_int(offsets, bag + 1)
    if 0 <= start <= stop <= ids[1]:
        return start, stop, 0
    return 0, 0, 1


@simd.inline
def id_span(ids: IntVector, offsets: IntVector, segment: np.ndarray) -> tuple[int, int]:
    """Returns where the ids of a segment, a range of bags, start and stop; clamped to `ids`."""
    start = min(max(read_int(offsets, segment[FIRST_BAG]), 0), ids[1])
    return start, min(max(read_int(offsets, segment[FIRST_BAG] + segment[BAGS]), start), ids[1])


@simd.inline
def in_range(row: int, size: int) -> bool:
    """`0 <= row < size`, in one comparison."""
    return np.uint64(row) < np.uint64(size)  # type: ignore[return-value]


@simd.inline
def item_bytes(dtype_code: int) -> int:
    """Returns the bytes per element for a dtype's code: 4 for float32, and 2 for half precision."""
    return 4 if dtype_code == simd.FLOAT32 else 2
