"""The radix sort behind the Numba update and `unique`."""

import numpy as np

from distembed_kernels.cpu import simd
from distembed_kernels.cpu.bags import Index, bounds
from distembed_kernels.segments import BAGS, FIRST_BAG, TABLE, Segments


def by_table(segments: Segments, tables: int) -> tuple[np.ndarray, np.ndarray]:
    """A launch plan: the segments in table order, and where each table's begin [tables + 1]."""
    segments.check_tables(tables)
    ordered = segments.array[segments.array[:, TABLE].argsort(kind="stable")]
    return ordered, ordered[:, TABLE].searchsorted(np.arange(tables + 1))


@simd.helper
def count_ids(ids: Index, offsets: Index, segments: np.ndarray) -> int:
    count = 0
    for s in range(len(segments)):
        for bag in range(segments[s, FIRST_BAG], segments[s, FIRST_BAG] + segments[s, BAGS]):
            start, stop, _ = bounds(ids, offsets, bag)
            count += stop - start
    return count


@simd.helper
def bits_below(limit: int) -> int:
    """The bits needed by numbers below `limit`."""
    bits = 0
    while (limit - 1) >> bits > 0:
        bits += 1
    return bits


@simd.helper
def sort(keys: int, spare: int, count: int, shift: int) -> tuple[int, int]:
    """Sorts `count` int64 keys, none negative, stably by their bits from `shift` up, moving them between two
    buffers. Returns the buffer that holds them, then the other."""
    differing = 0
    for i in range(1, count):
        differing |= simd.read(keys, i, np.int64) ^ simd.read(keys, 0, np.int64)
    bits = bits_below((differing >> shift) + 1)
    if bits == 0:
        return keys, spare
    passes = -(-bits // min(11, max(4, bits_below(count))))  # a histogram should not outgrow the keys
    digit = -(-bits // passes)
    mask = (1 << digit) - 1
    # Each pass counts the next one's digits as it goes.
    counts = np.zeros((2, 1 << digit), np.int64)
    starts, upcoming = np.int64(counts.ctypes.data), np.int64(counts.ctypes.data) + (8 << digit)
    for i in range(count):
        _next(starts, (simd.read(keys, i, np.int64) >> shift) & mask)
    for done in range(1, passes + 1):
        start, following = 0, min(shift + digit, 63)
        for value in range(mask + 1):
            size = simd.read(starts, value, np.int64)
            simd.write(starts, value, start)
            simd.write(upcoming, value, 0)
            start += size
        for i in range(count):
            key = simd.read(keys, i, np.int64)
            simd.write(spare, _next(starts, (key >> shift) & mask), key)
            if done < passes:
                _next(upcoming, (key >> following) & mask)
        keys, spare, starts, upcoming, shift = spare, keys, upcoming, starts, following
    counts[0, 0] = 0  # only addresses point into it, which would not keep it alive
    return keys, spare


@simd.inline
def _next(counters: int, index: int) -> int:
    value = simd.read(counters, index, np.int64)
    simd.write(counters, index, value + 1)
    return value
