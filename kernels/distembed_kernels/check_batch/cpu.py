"""`check_batch` and `count_bad_ids` in Numba."""

import numpy as np
import torch
from torch import Tensor

from distembed_kernels.cpu import simd
from distembed_kernels.cpu.launch import IntVector, id_span, in_range, int_vector, read_int
from distembed_kernels.memory import scratch, scratch_copy
from distembed_kernels.segments import BAD_IDS, MALFORMED, TABLE, Bags
from distembed_kernels.tables import ROWS, TableShapes

_ABSENT = (0, 0, 0)


@simd.jit
def _write_offsets(
    lengths: IntVector, offsets: IntVector, out: int, num_bags: int, id_count: int, padded: bool, faults: int
) -> None:
    """Writes a batch's int64 offsets to the address `out`, and checks them against its lengths and ids.

    It zeroes the counters at the address `faults`, and sets the `MALFORMED` flag there if the check fails.
    One of `lengths` and `offsets` may be `_ABSENT`.
    """
    has_lengths, has_offsets = lengths[2] > 0, offsets[2] > 0
    last = read_int(offsets, 0) if has_offsets else 0
    malformed = last != 0
    simd.write(out, 0, last)
    for bag in range(num_bags):
        length = read_int(lengths, bag) if has_lengths else 0
        next_offset = read_int(offsets, bag + 1) if has_offsets else last + length
        # Each length is checked by itself too, since huge ones could wrap around to the right sum.
        malformed |= (next_offset < last) | (not in_range(length, id_count + 1))
        malformed |= has_lengths & (next_offset != last + length)
        simd.write(out, bag + 1, next_offset)
        last = next_offset
    malformed |= last > id_count if padded else last != id_count
    for word in range(MALFORMED):
        simd.write(faults, word, 0)
    simd.write(faults, MALFORMED, np.int64(malformed))


@simd.jit
def _copy_as_int32(ids: IntVector, out: int) -> None:
    """Copies int64 ids to the address `out` as int32, with -1 for those that do not fit."""
    for position in range(ids[1]):
        value = simd.read(ids[0], position, np.int64)
        simd.write(out, position, np.int32(value if np.int32(value) == value else -1))


def check_batch(
    ids: Tensor, lengths: Tensor | None, offsets: Tensor | None, copy_as: torch.dtype | None, padded: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Implements `check_batch` on the CPU: returns the ids, int64 offsets and flags for malformed bags."""
    given_lengths = _ABSENT if lengths is None else int_vector(lengths)
    given_offsets = _ABSENT if offsets is None else int_vector(offsets)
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
    _copy_as_int32(int_vector(ids), copy.data_ptr())
    return copy, out, faults


@simd.jit
def _count_bad_ids(tables: np.ndarray, ids: IntVector, offsets: IntVector, segments: np.ndarray) -> int:
    """Returns how many of the segments' ids lie outside their table's rows."""
    bad = 0
    for s in range(len(segments)):
        (start, stop), rows = id_span(ids, offsets, segments[s]), tables[segments[s, TABLE], ROWS]
        for position in range(start, stop):
            bad += not in_range(read_int(ids, position), rows)
    return bad


def count_bad_ids(tables: TableShapes, bags: Bags, faults: Tensor) -> None:
    """Implements `count_bad_ids` on the CPU: adds the number of out-of-range ids to `faults`."""
    batch = int_vector(bags.ids), int_vector(bags.offsets), bags.segments.array
    if bad := _count_bad_ids(tables.descriptors, *batch):
        faults[BAD_IDS] += bad
