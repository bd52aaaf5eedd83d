"""Quantises a matrix into the buffer that `distembed_kernels.panels` describes."""

import struct

import torch
import torch.nn.functional as F
from torch import Tensor

from distembed_kernels.panels import HEADER_BYTES, LANES, STEP, VERSION, Layout

_HEADER = struct.Struct("<5i?")
_CHUNK_VALUES = 1 << 19


def pack(weight: Tensor, layout: Layout) -> Tensor:
    """Works through `weight` [rows, width] a few panels at a time, on its device."""
    layout.validate()
    packed = torch.zeros(layout.bounds[-1], dtype=torch.uint8, device=weight.device)
    if weight.is_meta:
        return packed
    packed[: _HEADER.size] = torch.tensor(list(_HEADER.pack(VERSION, *layout)), dtype=torch.uint8)
    scales, words, zeros = layout.sections(packed)
    count = max(1, _CHUNK_VALUES // (LANES * layout.width))
    for first in range(0, layout.panels, count):
        chunk = weight.detach()[first * LANES : (first + count) * LANES].float()
        chunk = F.pad(chunk, (0, 0, 0, -len(chunk) % LANES))
        scale, zero, codes = _quantize(chunk.unflatten(1, (-1, layout.group_size)), layout)
        if not scale.isfinite().all():
            row = first * LANES + int(scale.isfinite().logical_not().nonzero()[0, 0])
            raise ValueError(f"row {row} holds a NaN or an infinity, or spans more than float32 can")
        scales[first : first + count] = _in_panels(scale.squeeze(2))
        words[first : first + count] = _in_panels(_words(codes.reshape(len(chunk), -1, STEP), layout.bits))
        if zeros is not None:
            zeros[first : first + count] = _in_panels(zero.squeeze(2))
    return packed


def mismatch(packed: Tensor, layout: Layout) -> str | None:
    """Says why `packed` was not written by `pack` for `layout`, if so. Equal sizes do not prove that."""
    if packed.dtype != torch.uint8 or packed.dim() != 1 or len(packed) < HEADER_BYTES:
        return f"expected a packed uint8 buffer, found {packed.dtype} {list(packed.shape)}"
    if packed.is_meta:
        return None
    version, *fields = _HEADER.unpack(bytes(packed[: _HEADER.size].tolist()))
    if version != VERSION:
        return f"expected format version {VERSION}, found {version}"
    return None if Layout(*fields) == layout else f"expected {layout}, found {Layout(*fields)}"


def _quantize(groups: Tensor, layout: Layout) -> tuple[Tensor, Tensor, Tensor]:
    """[rows, groups, size] to scales and zeros [rows, groups, 1] and codes; the last two unsigned."""
    top = 2**layout.bits - 1
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    scale = torch.maximum(-low, high) / (top / 2) if layout.symmetric else (high - low) / top
    scale = scale.clamp(min=torch.finfo(torch.float32).tiny)
    if layout.symmetric:
        zero = torch.full_like(scale, 2 ** (layout.bits - 1))
    else:
        zero = (-(low / scale).round()).clamp(0, top)
    return scale, zero, (groups * scale.reciprocal()).round_().add_(zero).clamp_(0, top)


def _words(codes: Tensor, bits: int) -> Tensor:
    """[rows, steps, STEP] codes to int16 [rows, steps, bits]."""
    position = torch.arange(STEP, dtype=torch.int32, device=codes.device) * bits
    pairs = codes.new_zeros(*codes.shape[:2], bits, dtype=torch.int32)
    pairs.index_add_(2, position // 16, codes.int() << (position % 16))
    # What overflows a word starts the next. The last word never overflows, so the roll brings in zero.
    return (pairs | (pairs >> 16).roll(1, 2)).to(torch.int16)


def _in_panels(rows: Tensor) -> Tensor:
    return rows.unflatten(0, (-1, LANES)).movedim(1, -1)
