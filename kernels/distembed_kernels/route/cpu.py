"""`route` in Numba: bucketizes ids by *row block*, the range of rows that one row-wise shard holds. A first
pass counts the ids of every output bag. A second writes each id at its output bag's *cursor*, and advances
that. A *fault* is an out-of-range id or offset.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distembed_kernels.cpu import launch, simd
from distembed_kernels.cpu.launch import IntVector, bag_bounds, in_range, int_vector, read_int
from distembed_kernels.memory import scratch
from distembed_kernels.route import (
    BAGS,
    BLOCKS,
    FIRST_BAG,
    FIRST_BLOCK,
    OUT_BAG,
    ROW_START,
    ROW_STOP,
    Routed,
    Routing,
)
from distembed_kernels.segments import BAD_IDS

_FEW = 4  # row blocks for which a pass each is faster than a search for every id


class _Output(NamedTuple):
    """The buffers that the second pass writes. In the counting pass, `place` is false."""

    place: bool
    ids: IntVector
    positions: int  # address of int64 [ids], or 0
    sink: int  # takes the writes of a cursor outside `ids`; threads would fight over a shared one


@simd.inline
def _find_block(blocks: int, count: int, row: int) -> int:
    """Returns the address of the row block that holds `row`, among `count` at the address `blocks`."""
    while count > 1:
        half = count >> 1
        blocks += 24 * half * (simd.read(blocks + 24 * half, ROW_START, np.int64) <= row)
        count -= half
    return blocks


@simd.inline
def _route_to_block(
    ids: IntVector,
    offsets: IntVector,
    feature: tuple[int, int, int],
    block: int,
    cursors: int,
    output: _Output,
) -> int:
    """Advances `cursors` for each id of a feature that falls in one row block, and in the second pass writes
    those ids. Returns the number of faults. `feature` is its first bag, bag count and row count.
    """
    first_bag, bags, rows = feature
    low, faults = simd.read(block, ROW_START, np.int64), 0
    size = simd.read(block, ROW_STOP, np.int64) - low
    for i in range(bags):
        start, stop, bad = bag_bounds(ids, offsets, first_bag + i)
        faults += bad
        bag = simd.read(block, OUT_BAG, np.int64) + i
        cursor = simd.read(cursors, bag, np.int64)
        while start < stop:
            row = read_int(ids, start)
            inside = in_range(row - low, size)
            if output.place:  # at cursor -1 if the row is another block's
                _write_id(output, cursor | (inside - 1), row - low, start)
            else:
                faults += not in_range(row, rows)
            cursor, start = cursor + inside, start + 1
        simd.write(cursors, bag, cursor)
    return faults


@simd.jit
def _count_or_write(
    queue: np.ndarray,
    ids: IntVector,
    offsets: IntVector,
    features: np.ndarray,
    blocks: int,
    cursors: int,
    out: IntVector,
    positions: int,
    is_writing: bool,
) -> int:
    """Worker loop of both passes, a feature per task: advances each output bag's cursor for each of its ids,
    and if `is_writing` stores the id there. Returns the number of faults.
    """
    faults, sink = 0, np.empty(1, np.int64)
    output = _Output(is_writing, out, positions, np.int64(sink.ctypes.data))  # type: ignore[arg-type]
    while True:
        f = simd.next_task(queue)
        if f >= len(features):
            break
        first_block, count = blocks + 24 * features[f, FIRST_BLOCK], features[f, BLOCKS]
        rows = simd.read(first_block + 24 * (count - 1), ROW_STOP, np.int64)
        if count <= _FEW:
            feature = features[f, FIRST_BAG], features[f, BAGS], rows
            for block in range(first_block, first_block + 24 * count, 24):
                found = _route_to_block(ids, offsets, feature, block, cursors, output)
            faults += found  # every block finds the same ones
            continue
        for i in range(features[f, BAGS]):
            start, stop, bad = bag_bounds(ids, offsets, features[f, FIRST_BAG] + i)
            faults += bad
            for position in range(start, stop):
                row = read_int(ids, position)
                if not in_range(row, rows):
                    faults += 1
                    continue
                block = _find_block(first_block, count, row)
                bag = simd.read(block, OUT_BAG, np.int64) + i
                cursor = simd.read(cursors, bag, np.int64)
                simd.write(cursors, bag, cursor + 1)
                if is_writing:
                    _write_id(output, cursor, row - simd.read(block, ROW_START, np.int64), position)
    sink[0] = 0  # only an address points into it, which would not keep it alive
    return faults


@simd.inline
def _write_id(output: _Output, cursor: int, row: int, position: int) -> None:
    """Writes `row`, and its `position` in the batch if wanted, to index `cursor` of the output.

    A cursor outside the output writes to a dummy slot, with no branch. That also guards against overlapping
    bags, and against another thread changing the ids between the passes.
    """
    (address, size, item), positions, sink = output.ids, output.positions, output.sink
    inside = np.int64(in_range(cursor, size))
    target = sink + inside * (address + item * cursor - sink)
    if item == 8:
        simd.write(target, 0, row)
    else:
        simd.write(target, 0, np.int32(row))
    if positions:
        simd.write(sink + inside * (positions + 8 * cursor - sink), 0, position)


def split(
    ids: Tensor, offsets: Tensor, routing: Routing, dtype: torch.dtype, with_positions: bool, faults: Tensor
) -> Routed:
    """Implements `route` on the CPU: bucketizes each bag's ids by row block, and drops bad ids."""
    workers = launch.thread_count(2 * ids.numel())
    arguments = int_vector(ids), int_vector(offsets), routing.features, routing.blocks.ctypes.data
    counts = ids.new_zeros(routing.out_bags + 1, dtype=torch.int64)
    if found := launch.run(_count_or_write, workers, *arguments, counts.data_ptr() + 8, (0, 0, 0), 0, False):
        faults[BAD_IDS] += found
    lengths, out_offsets = counts[1:].to(dtype, copy=True), counts.cumsum_(0)
    cursors = out_offsets.clone()
    out = scratch(len(ids), dtype, ids.device)
    positions = scratch(len(ids) if with_positions else 0, torch.int64, ids.device)
    written = int_vector(out), positions.data_ptr() if with_positions else 0
    launch.run(_count_or_write, workers, *arguments, cursors.data_ptr(), *written, True)
    return Routed(out, lengths, out_offsets, positions)


@simd.inline
def _write_index(vector: IntVector, position: int, value: int) -> None:
    """Writes `vector[position]`, as int32 or int64 by the vector's item size."""
    if vector[2] == 8:
        simd.write(vector[0], position, value)
    else:
        simd.write(vector[0], position, np.int32(value))


@simd.jit
def _copy(
    ids: IntVector,
    offsets: IntVector,
    ranges: np.ndarray,
    out: IntVector,
    lengths: IntVector,
    out_offsets: int,
    positions: int,
) -> int:
    """Copies the ids and lengths of the bag `ranges` to the output, in order, and writes its offsets.

    The ranges come from `Routing.in_output_order`. Returns the number of out-of-range ids.
    """
    faults = written = 0
    for number in range(len(ranges)):
        first, bags, out_bag, rows = (
            ranges[number, 0],
            ranges[number, 1],
            ranges[number, 2],
            ranges[number, 3],
        )
        start = stop = 0
        if first >= 0:
            start = min(max(read_int(offsets, first), 0), ids[1])
            stop = min(max(read_int(offsets, first + bags), start), ids[1], start + out[1] - written)
        for i in range(bags):
            low, high = (
                (read_int(offsets, first + i), read_int(offsets, first + i + 1)) if first >= 0 else (0, 0)
            )
            _write_index(lengths, out_bag + i, high - low)
            simd.write(out_offsets, out_bag + i, written + low - start)
        for i in range(stop - start):
            row = read_int(ids, start + i)
            faults += not in_range(row, rows)
            _write_index(out, written + i, row)
        for i in range(stop - start if positions else 0):
            simd.write(positions, written + i, start + i)
        written += stop - start
    simd.write(out_offsets, lengths[1], written)
    return faults


def copy(
    ids: Tensor, offsets: Tensor, routing: Routing, dtype: torch.dtype, with_positions: bool, faults: Tensor
) -> Routed:
    """Implements `route` on the CPU where no feature is split by rows: copies bags in output order."""
    count, device = ids.numel(), ids.device
    out, lengths = scratch(count, dtype, device), scratch(routing.out_bags, dtype, device)
    out_offsets = scratch(routing.out_bags + 1, torch.int64, device)
    positions = scratch(count if with_positions else 0, torch.int64, device)
    results = (
        int_vector(out),
        int_vector(lengths),
        out_offsets.data_ptr(),
        positions.data_ptr() if with_positions else 0,
    )
    if found := _copy(int_vector(ids), int_vector(offsets), routing.plan(Routing.in_output_order), *results):
        faults[BAD_IDS] += found
    return Routed(out, lengths, out_offsets, positions)
