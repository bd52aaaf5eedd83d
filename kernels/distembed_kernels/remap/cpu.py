"""Each id costs one cache miss in its map, so the loops exist to keep many of them in flight."""

import numpy as np
import torch
from torch import Tensor

from distembed_kernels.cpu import simd, threads
from distembed_kernels.cpu.bags import Index, at, index_of, within
from distembed_kernels.remap import BAGS, FIRST_BAG, LIMIT, SIZE, START
from distembed_kernels.remap.hashing import MULTIPLIER

_TASK_IDS = 16384
_BLOCK = 16  # ids in one pass of an unrolled loop
_STREAM_AHEAD = 2048  # bytes of ids and of rows
_AHEAD = 16  # ids between a slot's prefetch and its use


@simd.inline
def _home(key: int, slots: int) -> int:
    mixed = np.uint64(key) * np.uint64(MULTIPLIER)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(MULTIPLIER)
    return np.int64(mixed >> np.uint64(33)) * slots >> 31  # type: ignore[return-value]


@simd.inline
def _probe(table: Index, key: int) -> int:
    slot = _home(key, table[1])
    for _ in range(table[1]):
        row = at(table, 2 * slot + 1)
        if (row < 0) | (at(table, 2 * slot) == key):
            return max(row, -1)
        slot = slot + 1 if slot + 1 < table[1] else 0
    return -1


@simd.inline
def _put(out: int, item: int, position: int, row: int) -> None:
    if item == 8:
        simd.write(out, position, np.int64(row))
    else:
        simd.write(out, position, np.int32(row))


@simd.inline
def _gather(ids: Index, out: int, start: int, stop: int, array: Index) -> int:
    """Maps whole blocks, and returns the start of the first that is short or holds a bad id.

    The fewer instructions an id takes, the more misses the core keeps in flight by running ahead. Prefetching
    entries, or streaming the whole map first, is slower.
    """
    while start + _BLOCK <= stop:
        for address in ids[0], out:  # the hardware's own prefetch stops at the end of each page
            simd.prefetch(address + start * ids[2] + _STREAM_AHEAD)
        for step in range(_BLOCK):
            key = at(ids, start + step)
            if not within(key, array[1]):
                return start
            _put(out, ids[2], start + step, at(array, key))
        start += _BLOCK
    return start


@simd.helper
def _span(ids: Index, out: int, start: int, stop: int, entries: Index, limit: int, hashed: bool) -> int:
    address, size, item = entries
    # The usual sizes as constants, which takes their tests out of the loop.
    if size and not hashed and item == 4:
        if ids[2] == 4:
            start = _gather((ids[0], ids[1], 4), out, start, stop, (address, size, 4))
        else:
            start = _gather((ids[0], ids[1], 8), out, start, stop, (address, size, 4))
    faults = 0
    for position in range(start, stop):
        key = at(ids, position)
        if limit and not within(key, limit):
            row, faults = -1, faults + 1
        elif not size:
            row = key
        elif hashed:
            simd.prefetch(address + _home(at(ids, min(position + _AHEAD, stop - 1)), size) * 2 * item)
            row = _probe(entries, key)
        else:
            row = at(entries, key)
        _put(out, ids[2], position, row)
    return faults


@simd.jit
def _remap(
    queue: np.ndarray, ids: Index, offsets: Index, maps: Index, hashed: bool, runs: np.ndarray, out: int
) -> int:
    faults = number = 0
    mine = simd.next_task(queue)
    for run in runs:
        low, high = at(offsets, run[FIRST_BAG]), at(offsets, run[FIRST_BAG] + run[BAGS])
        sound = 0 <= low <= high <= ids[1]
        entries = maps[0] + run[START] * maps[2] * (1 + hashed), run[SIZE], maps[2]
        for start in range(low, high, _TASK_IDS) if sound else range(1):
            if number == mine:
                stop = min(start + _TASK_IDS, high)
                faults += _span(ids, out, start, stop, entries, run[LIMIT], hashed) if sound else 1
                mine = simd.next_task(queue)
            number += 1
    return faults


def remap(ids: Tensor, offsets: Tensor, maps: Tensor, runs: Tensor) -> tuple[Tensor, Tensor]:
    out = torch.empty_like(ids)
    arguments = (
        index_of(ids),
        index_of(offsets),
        index_of(maps),
        maps.dim() == 2,
        runs.numpy(),
        out.data_ptr(),
    )
    faults = threads.run(_remap, threads.count(5 * ids.numel()), *arguments)
    return out, ids.new_full((1,), faults, dtype=torch.int64)
