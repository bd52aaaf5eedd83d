import numpy as np
import torch
from torch import Tensor

from distembed_kernels import cpu_sort, simd, threads
from distembed_kernels.cpu_bags import Index, at, bounds, index_of, within
from distembed_kernels.segments import BAGS, FIRST_BAG


@simd.jit
def _room(ids: Index, offsets: Index, segments: np.ndarray, first_segments: np.ndarray) -> np.ndarray:
    starts = np.zeros(len(first_segments), np.int64)
    for t in range(len(starts) - 1):
        starts[t + 1] = starts[t] + cpu_sort.count_ids(
            ids, offsets, segments[first_segments[t] : first_segments[t + 1]]
        )
    return starts


@simd.jit
def _unique(
    queue: np.ndarray,
    ids: Index,
    offsets: Index,
    segments: np.ndarray,
    first_segments: np.ndarray,
    rows: np.ndarray,
    starts: np.ndarray,  # of each table's room in `distinct` and in `spare`
    distinct: int,
    spare: int,
    inverse: int,
    counts: np.ndarray,
) -> int:
    faults, shift = 0, cpu_sort.bits_below(ids[1])
    while True:
        t = simd.next_task(queue)
        if t >= len(rows):
            break
        out, count = distinct + 8 * starts[t], 0
        for s in range(first_segments[t], first_segments[t + 1]):
            for bag in range(segments[s, FIRST_BAG], segments[s, FIRST_BAG] + segments[s, BAGS]):
                start, stop, bad = bounds(ids, offsets, bag)
                faults += bad
                for position in range(start, stop):
                    row = at(ids, position)
                    if within(row, rows[t]):
                        simd.write(out, count, (row << shift) | position)
                        count += 1
                    else:
                        faults += 1
        keys, _ = cpu_sort.sort(out, spare + 8 * starts[t], count, shift)
        last, previous = -1, -1
        for i in range(count):
            key = simd.read(keys, i, np.int64)
            last += key >> shift != previous
            previous = key >> shift
            simd.write(out, last, previous)
            simd.write(inverse, key & ((1 << shift) - 1), last)
        counts[t] = last + 1
    return faults


def unique(ids: Tensor, offsets: Tensor, segments: Tensor, rows: list[int]) -> tuple[Tensor, ...]:
    if max(rows, default=0).bit_length() + ids.numel().bit_length() > 63:
        raise OverflowError("a table's rows times the ids in one call must stay below 2**63")
    bags = index_of(ids), index_of(offsets), *cpu_sort.by_table(segments.numpy(), len(rows))
    starts = _room(*bags)
    distinct, spare = ids.new_empty((2, int(starts[-1])), dtype=torch.int64)
    inverse = torch.full_like(ids, -1, dtype=torch.int64)
    counts = np.zeros(len(rows), np.int64)
    buffers = distinct.data_ptr(), spare.data_ptr(), inverse.data_ptr()
    faults = threads.run(
        _unique, threads.count(10 * ids.numel()), *bags, np.array(rows, np.int64), starts, *buffers, counts
    )
    found = distinct.numpy()
    parts = [found[:0], *(found[start : start + count] for start, count in zip(starts, counts, strict=False))]
    return (
        torch.from_numpy(np.concatenate(parts)),
        inverse,
        torch.from_numpy(counts),
        inverse.new_full((1,), faults),
    )
