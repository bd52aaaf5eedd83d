"""The radix sort behind the Numba update and `unique`. A *segment* is a range of bags of one table."""

import numpy as np

from distembed_kernels.cpu import simd
from distembed_kernels.cpu.launch import IntVector, bag_bounds
from distembed_kernels.segments import BAGS, FIRST_BAG, TABLE, Segments


def segments_by_table(segments: Segments, num_tables: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the segments' array sorted by table, and where each table starts in it, `[num_tables + 1]`."""
    segments.check_tables(num_tables)
    ordered = segments.array[segments.array[:, TABLE].argsort(kind="stable")]
    return ordered, ordered[:, TABLE].searchsorted(np.arange(num_tables + 1))


@simd.helper
def count_ids(ids: IntVector, offsets: IntVector, segments: np.ndarray) -> int:
    """The number of ids in the well-formed bags of these segments."""
    count = 0
    for s in range(len(segments)):
        for bag in range(segments[s, FIRST_BAG], segments[s, FIRST_BAG] + segments[s, BAGS]):
            start, stop, _ = bag_bounds(ids, offsets, bag)
            count += stop - start
    return count


@simd.helper
def bits_below(limit: int) -> int:
    """Returns how many bits it takes to hold any number in `range(limit)`."""
    bits = 0
    while (limit - 1) >> bits > 0:
        bits += 1
    return bits


@simd.helper
def radix_sort(keys: int, spare: int, count: int, shift: int) -> tuple[int, int]:
    """Sorts `count` non-negative int64 keys stably by `key >> shift`.

    `keys` and `spare` are the addresses of two buffers. Returns both, first the one with the sorted keys.
    """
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
    starts, next_counts = np.int64(counts.ctypes.data), np.int64(counts.ctypes.data) + (8 << digit)
    for i in range(count):
        _post_increment(starts, (simd.read(keys, i, np.int64) >> shift) & mask)
    for done in range(1, passes + 1):
        start, next_shift = 0, min(shift + digit, 63)
        for value in range(mask + 1):
            size = simd.read(starts, value, np.int64)
            simd.write(starts, value, start)
            simd.write(next_counts, value, 0)
            start += size
        for i in range(count):
            key = simd.read(keys, i, np.int64)
            simd.write(spare, _post_increment(starts, (key >> shift) & mask), key)
            if done < passes:
                _post_increment(next_counts, (key >> next_shift) & mask)
        keys, spare, starts, next_counts, shift = spare, keys, next_counts, starts, next_shift
    counts[0, 0] = 0  # only addresses point into it, which would not keep it alive
    return keys, spare


@simd.inline
def _post_increment(counters: int, index: int) -> int:
    """Adds 1 to `counters[index]`, and returns its old value."""
    value = simd.read(counters, index, np.int64)
    simd.write(counters, index, value + 1)
    return value
