"""Reads and writes many fixed-size records of a file with no Python between the system calls."""

import os

import numpy as np
from numba import types

from distembed_kernels.cpu import simd

_CALL = types.int64(types.int32, types.int64, types.int64, types.int64)
_pread, _pwrite = types.ExternalFunction("pread", _CALL), types.ExternalFunction("pwrite", _CALL)
_advise = types.ExternalFunction(
    "posix_fadvise", types.int32(types.int32, types.int64, types.int64, types.int32)
)
_WILL_NEED = getattr(os, "POSIX_FADV_WILLNEED", None)


@simd.inline
def _end_of_run(positions: np.ndarray, first: int) -> int:
    """The index after the last of the consecutive positions that start at `first`."""
    stop = first + 1
    while stop < len(positions) and positions[stop] == positions[stop - 1] + 1:
        stop += 1
    return stop


@simd.jit
def request(descriptor: int, positions: np.ndarray, size: int, longest: int) -> None:
    """Starts reading records into the page cache without waiting, so one thread can fill an SSD's queue.

    It leaves out consecutive records of more than `longest` bytes in all. It needs `os.posix_fadvise`.
    """
    first = 0
    while first < len(positions):
        stop = _end_of_run(positions, first)
        if (stop - first) * size <= longest:
            _advise(descriptor, positions[first] * size, (stop - first) * size, _WILL_NEED)
        first = stop


@simd.jit
def transfer(descriptor: int, positions: np.ndarray, records: np.ndarray, writing: bool) -> int:
    """Reads or writes each row of `records`, uint8 `[records, bytes]`, at its position in the file.

    Consecutive records share a system call. Returns how many were moved before a call fell short.
    """
    size, first = records.shape[1], 0
    while first < len(positions):
        stop = _end_of_run(positions, first)
        address, count = np.int64(records.ctypes.data) + first * size, (stop - first) * size
        if writing:
            moved = _pwrite(descriptor, address, count, positions[first] * size)
        else:
            moved = _pread(descriptor, address, count, positions[first] * size)
        if moved != count:
            return first + max(moved, 0) // size
        first = stop
    return first
