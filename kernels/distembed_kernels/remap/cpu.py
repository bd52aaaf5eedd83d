"""Maps ids to the compacted rows of pruned tables, in Numba. A *run* is a range of bags that use one table's
map, and a *fault* is an out-of-range id or offset.

Each id costs one cache miss in its map, so the loops keep many of those in flight.
"""

import numpy as np
import torch
from torch import Tensor

from distembed_kernels.cpu import launch, simd
from distembed_kernels.cpu.launch import IntVector, in_range, int_vector, read_int
from distembed_kernels.remap import BAGS, FIRST_BAG, LIMIT, SIZE, START
from distembed_kernels.remap.hashing import MULTIPLIER

_TASK_IDS = 16384
_BLOCK = 16  # ids in one pass of an unrolled loop
_STREAM_AHEAD = 2048  # bytes of ids and of rows
_AHEAD = 16  # ids between a slot's prefetch and its use


@simd.inline
def _home(key: int, slots: int) -> int:
    """Returns the slot at which the hash table's probing for `key` starts, as `hashing.home` does."""
    mixed = np.uint64(key) * np.uint64(MULTIPLIER)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(MULTIPLIER)
    return np.int64(mixed >> np.uint64(33)) * slots >> 31  # type: ignore[return-value]


@simd.inline
def _probe(table: IntVector, key: int) -> int:
    """The row that the hash table has for `key`, or -1."""
    slot = _home(key, table[1])
    for _ in range(table[1]):
        row = read_int(table, 2 * slot + 1)
        if (row < 0) | (read_int(table, 2 * slot) == key):
            return max(row, -1)
        slot = slot + 1 if slot + 1 < table[1] else 0
    return -1


@simd.inline
def _write_row(out: int, item_size: int, position: int, row: int) -> None:
    """Writes `row` to item `position` of the int32 or int64 array at the address `out`."""
    if item_size == 8:
        simd.write(out, position, np.int64(row))
    else:
        simd.write(out, position, np.int32(row))


@simd.inline
def _gather(ids: IntVector, out: int, start: int, stop: int, array: IntVector) -> int:
    """Writes `array[id]` to `out` for the ids from `start` to `stop`, 16 at a time. Returns the position at
    which it stopped, which is before the first 16 that are incomplete or hold an out-of-range id.

    The fewer instructions an id takes, the more misses the core keeps in flight by running ahead. Prefetching
    entries, or streaming the whole map first, is slower.
    """
    while start + _BLOCK <= stop:
        for address in ids[0], out:  # the hardware's own prefetch stops at the end of each page
            simd.prefetch(address + start * ids[2] + _STREAM_AHEAD)
        for step in range(_BLOCK):
            key = read_int(ids, start + step)
            if not in_range(key, array[1]):
                return start
            _write_row(out, ids[2], start + step, read_int(array, key))
        start += _BLOCK
    return start


@simd.helper
def _remap_range(
    ids: IntVector, out: int, start: int, stop: int, entries: IntVector, limit: int, hashed: bool
) -> int:
    """Writes to `out` the rows of the ids from `start` to `stop`. Returns how many are not below `limit`.

    `entries` is an array of rows, or if `hashed` a hash table; if it is empty, the ids are copied. A `limit`
    of 0 allows any id.
    """
    address, size, item = entries
    # The usual sizes as constants, which takes their tests out of the loop.
    if size and not hashed and item == 4:
        if ids[2] == 4:
            start = _gather((ids[0], ids[1], 4), out, start, stop, (address, size, 4))
        else:
            start = _gather((ids[0], ids[1], 8), out, start, stop, (address, size, 4))
    faults = 0
    for position in range(start, stop):
        key = read_int(ids, position)
        if limit and not in_range(key, limit):
            row, faults = -1, faults + 1
        elif not size:
            row = key
        elif hashed:
            simd.prefetch(address + _home(read_int(ids, min(position + _AHEAD, stop - 1)), size) * 2 * item)
            row = _probe(entries, key)
        else:
            row = read_int(entries, key)
        _write_row(out, ids[2], position, row)
    return faults


@simd.jit
def _remap(
    queue: np.ndarray,
    ids: IntVector,
    offsets: IntVector,
    maps: IntVector,
    hashed: bool,
    runs: np.ndarray,
    out: int,
) -> int:
    """Worker loop of `remap`: writes each id's compacted row to `out`. Returns the number of faults."""
    faults = number = 0
    my_task = simd.next_task(queue)
    for run in runs:
        low, high = read_int(offsets, run[FIRST_BAG]), read_int(offsets, run[FIRST_BAG] + run[BAGS])
        well_formed = 0 <= low <= high <= ids[1]
        entries = maps[0] + run[START] * maps[2] * (1 + hashed), run[SIZE], maps[2]
        for start in range(low, high, _TASK_IDS) if well_formed else range(1):
            if number == my_task:
                stop = min(start + _TASK_IDS, high)
                faults += (
                    _remap_range(ids, out, start, stop, entries, run[LIMIT], hashed) if well_formed else 1
                )
                my_task = simd.next_task(queue)
            number += 1
    return faults


def remap(ids: Tensor, offsets: Tensor, maps: Tensor, runs: Tensor) -> tuple[Tensor, Tensor]:
    """Implements `remap_array` and `remap_hash` on the CPU: returns each id's row and a fault count."""
    out = torch.empty_like(ids)
    arguments = (
        int_vector(ids),
        int_vector(offsets),
        int_vector(maps),
        maps.dim() == 2,
        runs.numpy(),
        out.data_ptr(),
    )
    faults = launch.run(_remap, launch.thread_count(5 * ids.numel()), *arguments)
    return out, ids.new_full((1,), faults, dtype=torch.int64)
