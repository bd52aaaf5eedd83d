"""Each id costs one cache miss in its map, so the loops exist to keep many of them in flight."""

import numpy as np
import torch
from torch import Tensor

from distembed_kernels import simd, threads
from distembed_kernels.cpu_bags import Index, at, index_of, within
from distembed_kernels.remap import BAGS, FIRST_BAG, LIMIT, SIZE, START
from distembed_kernels.remap.hashing import MULTIPLIER

_TASK_IDS = 16384
_AHEAD = 48  # ids between an entry's prefetch and its use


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
def _span(ids: Index, out: int, start: int, stop: int, entries: Index, limit: int, hashed: bool) -> int:
    address, size, item = entries
    faults = 0
    for position in range(start, stop):
        key, coming = at(ids, position), at(ids, min(position + _AHEAD, ids[1] - 1))
        if limit and not within(key, limit):
            row, faults = -1, faults + 1
        elif not size:
            row = key
        elif hashed:
            simd.prefetch(address + _home(coming, size) * 2 * item)
            row = _probe(entries, key)
        else:
            simd.prefetch(address + coming * item)
            row = at(entries, key)
        if ids[2] == 8:
            simd.write(out, position, np.int64(row))
        else:
            simd.write(out, position, np.int32(row))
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
                if not sound:
                    faults += 1
                elif hashed:  # each call is inlined with its constant
                    faults += _span(ids, out, start, stop, entries, run[LIMIT], True)
                else:
                    faults += _span(ids, out, start, stop, entries, run[LIMIT], False)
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
