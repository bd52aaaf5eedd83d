"""`write_header` in Triton. A *field* is (source, start, stop), and describes a number of the header."""

import triton
import triton.language as tl
from torch import Tensor

from distembed_kernels import header, segments
from distembed_kernels.gpu.launch import cdiv, kernel, launch

_BLOCK = tl.constexpr(512)
_SOURCE, _START, _STOP = map(tl.constexpr, (header.SOURCE, header.START, header.STOP))
_BAD_IDS, _MALFORMED = map(tl.constexpr, (header.BAD_IDS, header.MALFORMED))
_BAD_ID_COUNT, _FIRST_MALFORMED = map(tl.constexpr, (segments.BAD_IDS, segments.MALFORMED))
_BATCH_OFFSETS, _ROUTED_OFFSETS, _ROW_BOUNDS = map(
    tl.constexpr, (header.BATCH_OFFSETS, header.ROUTED_OFFSETS, header.ROW_BOUNDS)
)


def write_header(fields: Tensor, faults: Tensor, *vectors: Tensor | None) -> Tensor:
    """Implements `write_header`: returns the id counts and error flags that a rank sends ahead of its ids."""
    count = fields.numel() // 3
    out, grid = faults.new_empty(count), (cdiv(count, _BLOCK.value),)
    launch(_write_header, grid, faults.device, fields, count, faults, faults.numel(), *vectors, out)
    return out


@triton.jit
def _difference(vector: tl.tensor, start: tl.tensor, stop: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Returns `vector[stop] - vector[start]` where `mask` is set, and 0 elsewhere."""
    return tl.load(vector + stop, mask, 0) - tl.load(vector + start, mask, 0)


@kernel
def _write_header(
    fields: tl.tensor,  # [field_count, 3]
    field_count: tl.int32,
    faults: tl.tensor,  # [fault_count]
    fault_count: tl.int32,
    batch_offsets: tl.tensor,
    routed_offsets: tl.tensor | None,
    row_bounds: tl.tensor | None,
    out: tl.tensor,  # [field_count]
) -> None:
    """The kernel of `write_header`: writes each field's constant, error count or difference of offsets."""
    malformed = tl.full((_BLOCK,), 0, tl.int64)
    for first in range(_FIRST_MALFORMED, fault_count, _BLOCK):
        place = first + tl.arange(0, _BLOCK)
        malformed |= tl.load(faults + place, place < fault_count, 0)

    field = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    valid = field < field_count
    source = tl.load(fields + 3 * field + _SOURCE, valid, 0)
    start, stop = (
        tl.load(fields + 3 * field + _START, valid, 0),
        tl.load(fields + 3 * field + _STOP, valid, 0),
    )
    value = tl.where(source == _BAD_IDS, tl.load(faults + _BAD_ID_COUNT), start)
    value = tl.where(source == _MALFORMED, tl.max((malformed != 0).to(tl.int64)), value)
    value = tl.where(source < _BATCH_OFFSETS, value, 0)
    value += _difference(batch_offsets, start, stop, source == _BATCH_OFFSETS)
    if routed_offsets is not None:
        value += _difference(routed_offsets, start, stop, source == _ROUTED_OFFSETS)
    if row_bounds is not None:
        value += _difference(row_bounds, start, stop, source == _ROW_BOUNDS)
    tl.store(out + field, value, valid)
