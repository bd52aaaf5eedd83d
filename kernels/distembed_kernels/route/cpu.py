"""Two passes over each feature: count the ids of every output bag, then, with offsets known, place them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distembed_kernels.cpu import simd, threads
from distembed_kernels.cpu.bags import Index, at, bounds, index_of, within
from distembed_kernels.memory import scratch
from distembed_kernels.route import BAGS, BLOCKS, FIRST_BAG, FIRST_BLOCK, OUT_BAG, ROW_START, ROW_STOP

_FEW = 4  # row blocks for which a pass each is faster than a search for every id


class _Output(NamedTuple):
    place: bool
    ids: Index
    origins: int
    sink: int  # takes the writes of a cursor outside `ids`; threads would fight over a shared one


@simd.inline
def _block(blocks: int, count: int, row: int) -> int:
    """The address of the block that holds `row`; a binary search with no branch on the data."""
    while count > 1:
        half = count >> 1
        blocks += 24 * half * (simd.read(blocks + 24 * half, ROW_START, np.int64) <= row)
        count -= half
    return blocks


@simd.inline
def _filter(
    ids: Index, offsets: Index, feature: tuple[int, int, int], block: int, cursors: int, output: _Output
) -> int:
    """`_walk` for one block, with the cursor in a register and no branch on the data."""
    first_bag, bags, rows = feature
    low, faults = simd.read(block, ROW_START, np.int64), 0
    size = simd.read(block, ROW_STOP, np.int64) - low
    for i in range(bags):
        start, stop, bad = bounds(ids, offsets, first_bag + i)
        faults += bad
        bag = simd.read(block, OUT_BAG, np.int64) + i
        cursor = simd.read(cursors, bag, np.int64)
        while start < stop:
            row = at(ids, start)
            inside = within(row - low, size)
            if output.place:  # at cursor -1 if the row is another block's
                _place(output, cursor | (inside - 1), row - low, start)
            else:
                faults += not within(row, rows)
            cursor, start = cursor + inside, start + 1
        simd.write(cursors, bag, cursor)
    return faults


@simd.jit
def _walk(
    queue: np.ndarray,
    ids: Index,
    offsets: Index,
    features: np.ndarray,
    blocks: int,
    cursors: int,
    out: Index,
    origins: int,
    place: bool,
) -> int:
    """Advances each output bag's cursor once per id; with `place`, the id is written there first."""
    faults, sink = 0, np.empty(1, np.int64)
    output = _Output(place, out, origins, np.int64(sink.ctypes.data))  # type: ignore[arg-type]
    while True:
        f = simd.next_task(queue)
        if f >= len(features):
            break
        mine, count = blocks + 24 * features[f, FIRST_BLOCK], features[f, BLOCKS]
        rows = simd.read(mine + 24 * (count - 1), ROW_STOP, np.int64)
        if count <= _FEW:
            feature = features[f, FIRST_BAG], features[f, BAGS], rows
            for block in range(mine, mine + 24 * count, 24):
                found = _filter(ids, offsets, feature, block, cursors, output)
            faults += found  # every block finds the same ones
            continue
        for i in range(features[f, BAGS]):
            start, stop, bad = bounds(ids, offsets, features[f, FIRST_BAG] + i)
            faults += bad
            for position in range(start, stop):
                row = at(ids, position)
                if not within(row, rows):
                    faults += 1
                    continue
                block = _block(mine, count, row)
                bag = simd.read(block, OUT_BAG, np.int64) + i
                cursor = simd.read(cursors, bag, np.int64)
                simd.write(cursors, bag, cursor + 1)
                if place:
                    _place(output, cursor, row - simd.read(block, ROW_START, np.int64), position)
    sink[0] = 0  # only an address points into it, which would not keep it alive
    return faults


@simd.inline
def _place(output: _Output, cursor: int, row: int, position: int) -> None:
    """Picks the sink, with no branch, for a cursor outside the output. That also guards against overlapping
    bags, and against another thread changing the ids between the passes."""
    (address, size, item), origins, sink = output.ids, output.origins, output.sink
    inside = np.int64(within(cursor, size))
    target = sink + inside * (address + item * cursor - sink)
    if item == 8:
        simd.write(target, 0, row)
    else:
        simd.write(target, 0, np.int32(row))
    if origins:
        simd.write(sink + inside * (origins + 8 * cursor - sink), 0, position)


def route(
    ids: Tensor,
    offsets: Tensor,
    features: Tensor,
    blocks: Tensor,
    bags: int,
    dtype: torch.dtype,
    trace: bool,
    faults: Tensor,
) -> tuple[Tensor, ...]:
    blocks, workers = blocks.contiguous(), threads.count(2 * ids.numel())
    arguments = index_of(ids), index_of(offsets), features.contiguous().numpy(), blocks.data_ptr()
    counts = ids.new_zeros(bags + 1, dtype=torch.int64)
    if found := threads.run(_walk, workers, *arguments, counts.data_ptr() + 8, (0, 0, 0), 0, False):
        faults[0] += found
    lengths, out_offsets = counts[1:].to(dtype, copy=True), counts.cumsum_(0)
    cursors = out_offsets.clone()
    out = scratch(len(ids), dtype, ids.device)
    origins = scratch(len(ids) if trace else 0, torch.int64, ids.device)
    written = index_of(out), origins.data_ptr() if trace else 0
    threads.run(_walk, workers, *arguments, cursors.data_ptr(), *written, True)
    return out, lengths, out_offsets, origins
