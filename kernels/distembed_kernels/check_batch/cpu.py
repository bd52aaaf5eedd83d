import numpy as np
import torch
from torch import Tensor

from distembed_kernels.cpu import simd
from distembed_kernels.cpu.bags import Index, at, index_of, within
from distembed_kernels.memory import allocate, scratch, scratch_copy

_ABSENT = (0, 0, 0)


@simd.jit
def _write_offsets(lengths: Index, offsets: Index, out: Index, id_count: int) -> bool:
    """Returns whether they are malformed."""
    has_lengths, has_offsets = lengths[2] > 0, offsets[2] > 0
    last = at(offsets, 0) if has_offsets else 0
    malformed = last != 0
    simd.write(out[0], 0, last)
    for bag in range(out[1] - 1):
        length = at(lengths, bag) if has_lengths else 0
        following = at(offsets, bag + 1) if has_offsets else last + length
        # Each length by itself too, since huge ones could wrap around to the right sum.
        malformed |= (following < last) | (not within(length, id_count + 1))
        malformed |= has_lengths & (following != last + length)
        simd.write(out[0], bag + 1, following)
        last = following
    return malformed | (last != id_count)


@simd.jit
def _narrow(ids: Index, out: int) -> None:
    for position in range(ids[1]):
        value = simd.read(ids[0], position, np.int64)
        simd.write(out, position, np.int32(value if np.int32(value) == value else -1))


def check_batch(
    ids: Tensor, lengths: Tensor | None, offsets: Tensor | None, copy_as: torch.dtype | None
) -> tuple[Tensor, ...]:
    cuts = (
        _ABSENT if lengths is None else index_of(lengths),
        _ABSENT if offsets is None else index_of(offsets),
    )
    out = allocate(cuts[1][1] or cuts[0][1] + 1, torch.int64, ids.device)
    malformed = _write_offsets(*cuts, index_of(out), ids.numel())
    if copy_as is None:
        copy = ids.new_empty(0)
    elif copy_as == ids.dtype:
        copy = scratch_copy(ids)
    elif copy_as == torch.int64:
        copy = ids.long()
    else:
        copy = scratch(len(ids), copy_as, ids.device)
        _narrow(index_of(ids), copy.data_ptr())
    return copy, out, torch.from_numpy(np.array([0, malformed], np.int64))
