"""`check_batch` and `count_bad_ids` in Triton. Each program writes its own error flag in `faults`, so no
launch is spent on zeroing them.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from distembed_kernels.gpu.entries import BLOCK, Keys, entry_count, locate_ids
from distembed_kernels.gpu.launch import cdiv, kernel, launch
from distembed_kernels.memory import Constants
from distembed_kernels.segments import MALFORMED, Bags, Segments
from distembed_kernels.tables import TableShapes

_BLOCK, _MALFORMED = tl.constexpr(1024), tl.constexpr(MALFORMED)
_MAX_PROGRAMS = 510
# Up to this many bags, each program adds up all the lengths before its own, which saves the launch of a
# prefix sum. That work grows with the square of their number.
_MAX_SUMMED_IN_PLACE = 2**16


def check_batch(
    ids: Tensor, lengths: Tensor | None, offsets: Tensor | None, copy_as: torch.dtype | None, padded: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Implements `check_batch` in Triton: returns the ids, int64 offsets and flags for malformed bags."""
    count, sums_lengths = ids.numel(), False
    if offsets is not None:
        out = torch.empty_like(offsets, dtype=torch.int64)
    else:
        assert lengths is not None
        out = ids.new_empty(lengths.numel() + 1, dtype=torch.int64)
        if not (sums_lengths := lengths.numel() <= _MAX_SUMMED_IN_PLACE):
            torch.cumsum(lengths, 0, dtype=torch.int64, out=out[1:])
    copy = None if copy_as is None else ids.new_empty(count, dtype=copy_as)
    programs = min(cdiv(max(out.numel(), 0 if copy is None else count), _BLOCK.value), _MAX_PROGRAMS)
    faults = out.new_empty(MALFORMED + programs)
    arguments = ids, count, 0 if padded else count, lengths, offsets, out.numel() - 1, copy, out, faults
    launch(_check, (programs,), ids.device, *arguments, SUMS_LENGTHS=sums_lengths)
    return ids if copy is None else copy, out, faults


@triton.jit
def _sum_before(lengths: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """The sum of `lengths[:stop]`."""
    total = tl.full((4 * _BLOCK,), 0, tl.int64)
    for start in range(0, stop, 4 * _BLOCK):
        bag = start + tl.arange(0, 4 * _BLOCK)
        total += tl.load(lengths + bag, bag < stop, 0)
    return tl.sum(total)


@kernel
def _check(
    ids: tl.tensor,  # [ids]
    id_count: tl.int64,
    min_ids: tl.int64,  # that the bags must hold
    lengths: tl.tensor | None,  # [bags]
    offsets: tl.tensor | None,  # [bags + 1]
    num_bags: tl.int64,
    copy: tl.tensor | None,  # [ids]
    out: tl.tensor,  # with neither `offsets` nor `SUMS_LENGTHS`, it holds the sums from its second item on
    faults: tl.tensor,
    SUMS_LENGTHS: tl.constexpr,
) -> None:
    """The kernel of `check_batch`: writes int64 offsets to `out` and the ids to `copy`, and flags malformed
    lengths or offsets in `faults`.
    """
    first, lap = tl.program_id(0).to(tl.int64) * _BLOCK, tl.num_programs(0) * _BLOCK
    malformed = tl.full((_BLOCK,), 0, tl.int32)
    for start in range(first, num_bags + 1, lap):
        edge = start + tl.arange(0, _BLOCK)
        valid = edge <= num_bags
        if SUMS_LENGTHS:
            length = tl.load(lengths + edge, edge < num_bags, 0).to(tl.int64)
            here = _sum_before(lengths, start) + tl.cumsum(length, 0) - length
            tl.store(out + edge, here, valid)
            bad = (length < 0) | (length > id_count)
        elif offsets is None:
            here = tl.load(out + edge, valid & (edge > 0), 0)
            before = tl.load(out + edge - 1, valid & (edge > 1), 0)
            tl.store(out + edge, here, edge == 0)
            bad = here < before
        else:
            here = tl.load(offsets + edge, valid, 0).to(tl.int64)
            before = tl.load(offsets + edge - 1, valid & (edge > 0), 0).to(tl.int64)
            tl.store(out + edge, here, valid)
            bad = (here < before) | ((edge == 0) & (here != 0))
            if lengths is not None:
                bad |= here - before != tl.load(lengths + edge - 1, valid & (edge > 0), 0)
        malformed |= (bad | ((edge == num_bags) & ((here < min_ids) | (here > id_count)))).to(tl.int32)
    tl.store(faults + _MALFORMED + tl.program_id(0), tl.max(malformed))
    tl.store(faults + tl.arange(0, _MALFORMED), 0, tl.program_id(0) == 0)

    if copy is not None:
        for start in range(first, id_count, lap):
            position = start + tl.arange(0, _BLOCK)
            value = tl.load(ids + position, position < id_count, 0)
            kept = value.to(copy.dtype.element_ty)
            tl.store(copy + position, tl.where(kept == value, kept, -1), position < id_count)


def count_bad_ids(tables: TableShapes, bags: Bags, faults: Tensor) -> None:
    """Implements `count_bad_ids` in Triton: adds the number of out-of-range ids to `faults`."""
    ids, offsets, constants = (
        bags.ids,
        bags.offsets,
        bags.segments.plan(_plan_bad_id_count, tables.row_counts),
    )
    segments, count = (*constants.on(ids.device), len(constants.arrays[0])), entry_count(ids, offsets) - 1
    batch = *segments, ids, count, offsets, offsets.numel() - 1
    launch(_count_bad_ids, (cdiv(count, BLOCK.value),), ids.device, *batch, faults)


def _plan_bad_id_count(segments: Segments, row_counts: bytes) -> Constants:
    """Prepares the segments, each with its table's number of rows, for the `_count_bad_ids` kernel."""
    return Constants(Keys.of(segments.array, np.frombuffer(row_counts, np.int64)).segments)


@kernel
def _count_bad_ids(
    segments: tl.tensor,  # [segments, SEGMENT_COLUMNS]
    segment_count: tl.int32,
    ids: tl.tensor,  # [ids]
    id_count: tl.int32,
    offsets: tl.tensor,  # [bags + 1]
    bag_count: tl.int32,
    faults: tl.tensor,
) -> None:
    """The kernel of `count_bad_ids`: each program adds its block's out-of-range ids to `faults`."""
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    locate_ids(position, segments, segment_count, ids, id_count, offsets, bag_count, 0, faults)
