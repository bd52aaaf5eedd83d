"""A hash map from rows to numbers: open addressing with linear probing, a batch at a time."""

import numpy as np
import torch
from numba.cpython.unsafe.numbers import leading_zeros

from distembed_kernels.cpu import simd
from distembed_kernels.memory import allocate_table
from distembed_kernels.noise import GOLDEN_64

_EMPTY, _AHEAD = -1, 16
_GOLDEN = np.uint64(GOLDEN_64)


class RowMap:
    """Maps int64 keys, none negative, to int64 values. All arguments are contiguous vectors."""

    def __init__(self, expected: int = 0) -> None:
        """Makes an empty hash map with room for `expected` keys. It grows as needed."""
        self._entries = _empty_table(1 << max(4, (2 * expected).bit_length()))
        self._count = np.zeros(1, np.int64)  # kernels keep it, so an interrupt cannot leave it behind

    def __len__(self) -> int:
        return int(self._count[0])

    def keys(self) -> np.ndarray:
        return self._entries[self._entries[:, 0] != _EMPTY, 0]

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Returns each key's value, or -1 for a key that is absent."""
        values = np.empty(len(keys), np.int64)
        _find(self._entries, keys, values)
        return values

    def insert(self, keys: np.ndarray, values: np.ndarray) -> None:
        """Adds keys, which must be distinct and new."""
        count = len(self) + len(keys)
        if 4 * count > 3 * len(self._entries):
            larger = _empty_table(1 << (4 * count // 3).bit_length())
            for part in np.array_split(self._entries, len(self._entries) // 2**20 + 1):
                _insert(larger, np.zeros(1, np.int64), *np.ascontiguousarray(part[part[:, 0] != _EMPTY].T))
            self._entries = larger
        _insert(self._entries, self._count, keys, values)

    def overwrite(self, keys: np.ndarray, values: np.ndarray) -> None:
        """Changes the values of keys, which must be distinct and present."""
        _insert(self._entries, np.zeros(1, np.int64), keys, values)

    def remove(self, keys: np.ndarray) -> None:
        """Removes keys, which must be distinct and present."""
        _remove(self._entries, self._count, keys)


def _empty_table(count: int) -> np.ndarray:
    """Allocates an empty hash table: int64 [count, 2] of keys and values, all -1."""
    return allocate_table((count, 2), torch.int64, torch.device("cpu")).fill_(_EMPTY).numpy()


@simd.inline
def _first_probe(key: int, mask: int) -> int:
    """Returns the index at which probing for `key` starts, in a table of `mask + 1` entries."""
    z = np.uint64(key) * _GOLDEN
    # The top bits spread a run of rows evenly.
    return np.int64(z >> np.uint64(leading_zeros(mask)))  # type: ignore[return-value]


@simd.inline
def _probe(entries: np.ndarray, key: int) -> int:
    """Returns the index of `key` in the hash table `entries`, or of the empty entry where it would go."""
    mask = len(entries) - 1
    at = _first_probe(key, mask)
    while entries[at, 0] != key and entries[at, 0] != _EMPTY:
        at = (at + 1) & mask
    return at


@simd.jit
def _find(entries: np.ndarray, keys: np.ndarray, values: np.ndarray) -> None:
    """Writes each key's value in the hash table `entries` to `values`, or -1 if it is absent."""
    base = np.int64(entries.ctypes.data)
    for i in range(len(keys)):
        simd.prefetch(base + 16 * _first_probe(keys[min(i + _AHEAD, len(keys) - 1)], len(entries) - 1))
        values[i] = entries[_probe(entries, keys[i]), 1]


@simd.jit
def _insert(entries: np.ndarray, count: np.ndarray, keys: np.ndarray, values: np.ndarray) -> None:
    """Stores keys and values in the hash table `entries`, and adds their number to `count`."""
    count[0] += len(keys)
    for i in range(len(keys)):
        at = _probe(entries, keys[i])
        entries[at, 0], entries[at, 1] = keys[i], values[i]


@simd.jit
def _remove(entries: np.ndarray, count: np.ndarray, keys: np.ndarray) -> None:
    """Deletes keys, all present, from the hash table `entries`, and takes their number off `count`."""
    count[0] -= len(keys)
    mask = len(entries) - 1
    for key in keys:
        hole = at = _probe(entries, key)
        while True:  # later entries of the run move back, so that no tombstone slows future probes
            at = (at + 1) & mask
            if entries[at, 0] == _EMPTY:
                break
            if (at - _first_probe(entries[at, 0], mask)) & mask >= (at - hole) & mask:
                entries[hole, 0], entries[hole, 1] = entries[at, 0], entries[at, 1]
                hole = at
        entries[hole, 0] = entries[hole, 1] = _EMPTY
