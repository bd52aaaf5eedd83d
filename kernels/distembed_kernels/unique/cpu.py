"""`unique` in Numba, by a radix sort of each table's ids. A *row block* is the row range of one shard."""

import numpy as np
import torch
from torch import Tensor

from distembed_kernels.cpu import launch, simd
from distembed_kernels.cpu import sort as cpu_sort
from distembed_kernels.cpu.launch import IntVector, bag_bounds, in_range, int_vector, read_int
from distembed_kernels.memory import allocate
from distembed_kernels.segments import BAD_IDS, BAGS, FIRST_BAG, Bags
from distembed_kernels.unique import RowBlocks, Unique


@simd.jit
def _id_offsets_by_table(
    ids: IntVector, offsets: IntVector, segments: np.ndarray, first_segments: np.ndarray
) -> np.ndarray:
    """The prefix sums `[tables + 1]` of the tables' numbers of ids."""
    starts = np.zeros(len(first_segments), np.int64)
    for t in range(len(starts) - 1):
        starts[t + 1] = starts[t] + cpu_sort.count_ids(
            ids, offsets, segments[first_segments[t] : first_segments[t + 1]]
        )
    return starts


@simd.jit
def _unique(
    queue: np.ndarray,
    ids: IntVector,
    offsets: IntVector,
    segments: np.ndarray,  # [segments, 6]
    first_segments: np.ndarray,  # [tables + 1]
    rows: np.ndarray,  # [tables]
    starts: np.ndarray,  # of each table's room in `distinct` and in `spare`
    distinct: int,
    spare: int,
    inverse: int,  # address of int64 [ids]
    counts: np.ndarray,  # [tables]
) -> int:
    """Worker loop of `unique`, a table per task: writes its sorted distinct ids, their count and `inverse`.

    Returns the number of out-of-range ids and offsets.
    """
    faults, shift = 0, cpu_sort.bits_below(ids[1])
    while True:
        t = simd.next_task(queue)
        if t >= len(rows):
            break
        out, count = distinct + 8 * starts[t], 0
        for s in range(first_segments[t], first_segments[t + 1]):
            for bag in range(segments[s, FIRST_BAG], segments[s, FIRST_BAG] + segments[s, BAGS]):
                start, stop, bad = bag_bounds(ids, offsets, bag)
                faults += bad
                for position in range(start, stop):
                    row = read_int(ids, position)
                    if in_range(row, rows[t]):
                        simd.write(out, count, (row << shift) | position)
                        count += 1
                    else:
                        faults += 1
        keys, _ = cpu_sort.radix_sort(out, spare + 8 * starts[t], count, shift)
        last, previous = -1, -1
        for i in range(count):
            key = simd.read(keys, i, np.int64)
            last += key >> shift != previous
            previous = key >> shift
            simd.write(out, last, previous)
            simd.write(inverse, key & ((1 << shift) - 1), last)
        counts[t] = last + 1
    return faults


@simd.jit
def _split_by_row_block(
    distinct: int,
    starts: np.ndarray,
    counts: np.ndarray,
    rows: np.ndarray,
    block_starts: np.ndarray,
    out: IntVector,
) -> np.ndarray:
    """Concatenates the tables' distinct ids in `out`, each relative to the first row of its row block.

    Returns the index in `out` at which each row block's ids start, `[row blocks + 1]`.
    """
    bounds = np.zeros(len(block_starts), np.int64)
    block = written = first_key = 0
    for t in range(len(rows)):
        for i in range(min(counts[t], out[1] - written)):
            key = first_key + simd.read(distinct, starts[t] + i, np.int64)
            while key >= block_starts[block + 1]:
                block += 1
                bounds[block] = written
            if out[2] == 8:
                simd.write(out[0], written, key - block_starts[block])
            else:
                simd.write(out[0], written, np.int32(key - block_starts[block]))
            written += 1
        first_key += rows[t]
    for later in range(block + 1, len(block_starts)):
        bounds[later] = written
    return bounds


def unique(bags: Bags, blocks: RowBlocks, dtype: torch.dtype, faults: Tensor) -> Unique:
    """Implements `unique` on the CPU: returns each table's sorted distinct ids, and their inverse."""
    ids, rows = bags.ids, np.frombuffer(blocks.row_counts, np.int64)
    if int(rows.max(initial=0)).bit_length() + ids.numel().bit_length() > 63:
        raise OverflowError("a table's rows times the ids in one call must stay below 2**63")
    batch = (
        int_vector(ids),
        int_vector(bags.offsets),
        *bags.segments.plan(cpu_sort.segments_by_table, len(rows)),
    )
    starts, counts = _id_offsets_by_table(*batch), np.zeros(len(rows), np.int64)
    found, spare = allocate((2, int(starts[-1])), torch.int64, ids.device)
    inverse = torch.full_like(ids, -1, dtype=torch.int64)
    buffers = found.data_ptr(), spare.data_ptr(), inverse.data_ptr()
    if bad := launch.run(
        _unique, launch.thread_count(10 * ids.numel()), *batch, rows, starts, *buffers, counts
    ):
        faults[BAD_IDS] += bad
    distinct = torch.empty_like(ids, dtype=dtype)
    bounds = _split_by_row_block(found.data_ptr(), starts, counts, rows, blocks.starts, int_vector(distinct))
    return Unique(distinct, inverse, torch.from_numpy(bounds), None)
