import numpy as np
import torch
from torch import Tensor

from distembed_kernels.cpu import simd
from distembed_kernels.cpu.bags import Index, at, id_span, index_of, within
from distembed_kernels.fault_words import BAD_IDS, MALFORMED
from distembed_kernels.memory import scratch, scratch_copy
from distembed_kernels.segments import TABLE, Bags
from distembed_kernels.tables import ROWS, TableShapes

_ABSENT = (0, 0, 0)


@simd.jit
def _write_offsets(
    lengths: Index, offsets: Index, out: int, bags: int, id_count: int, padded: bool, faults: int
) -> None:
    has_lengths, has_offsets = lengths[2] > 0, offsets[2] > 0
    last = at(offsets, 0) if has_offsets else 0
    malformed = last != 0
    simd.write(out, 0, last)
    for bag in range(bags):
        length = at(lengths, bag) if has_lengths else 0
        following = at(offsets, bag + 1) if has_offsets else last + length
        # Each length is checked by itself too, since huge ones could wrap around to the right sum.
        malformed |= (following < last) | (not within(length, id_count + 1))
        malformed |= has_lengths & (following != last + length)
        simd.write(out, bag + 1, following)
        last = following
    malformed |= last > id_count if padded else last != id_count
    for word in range(MALFORMED):
        simd.write(faults, word, 0)
    simd.write(faults, MALFORMED, np.int64(malformed))


@simd.jit
def _narrow(ids: Index, out: int) -> None:
    for position in range(ids[1]):
        value = simd.read(ids[0], position, np.int64)
        simd.write(out, position, np.int32(value if np.int32(value) == value else -1))


def check_batch(
    ids: Tensor, lengths: Tensor | None, offsets: Tensor | None, copy_as: torch.dtype | None, padded: bool
) -> tuple[Tensor, Tensor, Tensor]:
    given_lengths = _ABSENT if lengths is None else index_of(lengths)
    given_offsets = _ABSENT if offsets is None else index_of(offsets)
    bags = given_lengths[1] if offsets is None else given_offsets[1] - 1
    out = scratch(bags + 1, torch.int64, ids.device)
    faults = out.new_empty(MALFORMED + 1)
    _write_offsets(given_lengths, given_offsets, out.data_ptr(), bags, ids.numel(), padded, faults.data_ptr())
    if copy_as is None:
        return ids, out, faults
    if copy_as == ids.dtype:
        return scratch_copy(ids), out, faults
    if copy_as == torch.int64:
        return ids.long(), out, faults
    copy = scratch(len(ids), copy_as, ids.device)
    _narrow(index_of(ids), copy.data_ptr())
    return copy, out, faults


@simd.jit
def _count_bad_ids(tables: np.ndarray, ids: Index, offsets: Index, segments: np.ndarray) -> int:
    bad = 0
    for s in range(len(segments)):
        (start, stop), rows = id_span(ids, offsets, segments[s]), tables[segments[s, TABLE], ROWS]
        for position in range(start, stop):
            bad += not within(at(ids, position), rows)
    return bad


def count_bad_ids(tables: TableShapes, bags: Bags, faults: Tensor) -> None:
    batch = index_of(bags.ids), index_of(bags.offsets), bags.segments.array
    if bad := _count_bad_ids(tables.descriptors, *batch):
        faults[BAD_IDS] += bad
