"""Number formats of packed rows, and the rules that encode and decode them.

A row is `row_bytes` bytes of codes. Integer formats put the first element in the lowest bits and keep a
float16 (scale, bias) per row, apart from the codes so that rows stay aligned: value = code * scale + bias.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

FP32, FP16, BF16, FP8, INT8, INT4, INT2 = range(7)
BITS = (32, 16, 16, 8, 8, 4, 2)
FLOATS = {FP32: torch.float32, FP16: torch.float16, BF16: torch.bfloat16, FP8: torch.float8_e4m3fn}
SCALE_BYTES = 4


def row_bytes(row_format: int, width: int) -> int:
    return (width * BITS[row_format] + 7) // 8


def encode(rows: Tensor, row_format: int) -> tuple[Tensor, Tensor | None]:
    """Quantises `[rows, width]`. Returns a code per element, and an integer format's scales `[rows, 2]`."""
    if row_format == FP8:
        limit = torch.finfo(FLOATS[FP8]).max
        rows = rows.clamp(-limit, limit)
    if row_format in FLOATS:
        return rows.to(FLOATS[row_format]), None
    rows, top = rows.float(), 2 ** BITS[row_format] - 1
    low, high = rows.aminmax(dim=1, keepdim=True)
    bias = low.half().float()
    scale = ((high - bias) / top).half().float()
    scale = torch.where(scale == 0, 1.0, scale)
    codes = (rows - bias).mul_(1 / scale).round_().clamp_(0, top)
    return codes.to(torch.uint8), torch.cat([scale, bias], 1).half()


def pack(codes: Tensor, row_format: int) -> Tensor:
    """Packs codes `[rows, width]` into uint8 `[rows, row_bytes]`."""
    per_byte = 8 // BITS[row_format]
    if per_byte < 2:
        return codes.contiguous().view(torch.uint8)
    codes = F.pad(codes, (0, -codes.shape[1] % per_byte))
    packed = codes[:, ::per_byte].clone()
    for place in range(1, per_byte):
        packed |= codes[:, place::per_byte] << place * BITS[row_format]
    return packed


def unpack(stored: Tensor, row_format: int, width: int) -> Tensor:
    """Splits stored rows of 4-bit or 2-bit codes into uint8 `[rows, width]`. Wider formats pass through."""
    if BITS[row_format] >= 8:
        return stored
    shifts = torch.arange(0, 8, BITS[row_format], dtype=torch.uint8, device=stored.device)
    return ((stored[:, :, None] >> shifts) & (2 ** BITS[row_format] - 1)).flatten(1)[:, :width]


def decode(stored: Tensor, scales: Tensor | None, row_format: int, width: int) -> Tensor:
    """Dequantises stored rows to float32 `[rows, width]`."""
    values = unpack(stored, row_format, width).float()
    return values if scales is None else values * scales[:, :1].float() + scales[:, 1:].float()
