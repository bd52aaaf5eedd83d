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
    """Returns the end of the stretch of `positions`, from index `first` on, that rises in steps of 1."""
    stop = first + 1
    while stop < len(positions) and positions[stop] == positions[stop - 1] + 1:
        stop += 1
    return stop


@simd.jit
def prefetch_records(descriptor: int, positions: np.ndarray, record_bytes: int, max_bytes: int) -> None:
    """Asks the OS to read the records at `positions` into its page cache, without waiting for them.

    So one thread can fill an SSD's queue. Stretches of consecutive records longer than `max_bytes` are
    skipped. It needs `os.posix_fadvise`.
    """
    first = 0
    while first < len(positions):
        stop = _end_of_run(positions, first)
        if (stop - first) * record_bytes <= max_bytes:
            _advise(descriptor, positions[first] * record_bytes, (stop - first) * record_bytes, _WILL_NEED)
        first = stop


@simd.jit
def transfer(descriptor: int, positions: np.ndarray, records: np.ndarray, writing: bool) -> int:
    """Reads or writes each row of `records`, uint8 `[records, bytes]`, as the file's record `positions[i]`.

    Consecutive records share a system call. Returns how many records were moved, which is fewer than all
    after a short read or write.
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
