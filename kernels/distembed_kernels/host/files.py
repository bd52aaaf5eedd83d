"""Reads and writes many fixed-size records of a file with no Python between the system calls."""

import numpy as np
from numba import types

from distembed_kernels import simd

_CALL = types.int64(types.int32, types.int64, types.int64, types.int64)
_pread, _pwrite = types.ExternalFunction("pread", _CALL), types.ExternalFunction("pwrite", _CALL)


@simd.jit
def transfer(descriptor: int, positions: np.ndarray, records: np.ndarray, writing: bool) -> int:
    """Moves each line of uint8 `records` to or from its position; neighbours share a call. Returns how many
    were moved before a call fell short."""
    size, first = records.shape[1], 0
    while first < len(positions):
        stop = first + 1
        while stop < len(positions) and positions[stop] == positions[stop - 1] + 1:
            stop += 1
        address, count = np.int64(records.ctypes.data) + first * size, (stop - first) * size
        if writing:
            moved = _pwrite(descriptor, address, count, positions[first] * size)
        else:
            moved = _pread(descriptor, address, count, positions[first] * size)
        if moved != count:
            return first + max(moved, 0) // size
        first = stop
    return first
