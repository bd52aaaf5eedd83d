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


def row_bytes(form: int, width: int) -> int:
    return (width * BITS[form] + 7) // 8


def encode(rows: Tensor, form: int) -> tuple[Tensor, Tensor | None]:
    """Float [rows, width] as one code per element, and the float16 [rows, 2] scales of an integer format."""
    if form == FP8:
        limit = torch.finfo(FLOATS[FP8]).max
        rows = rows.clamp(-limit, limit)
    if form in FLOATS:
        return rows.to(FLOATS[form]), None
    rows, top = rows.float(), 2 ** BITS[form] - 1
    low, high = rows.aminmax(dim=1, keepdim=True)
    bias = low.half().float()
    scale = ((high - bias) / top).half().float()
    scale = torch.where(scale == 0, 1.0, scale)
    codes = (rows - bias).mul_(1 / scale).round_().clamp_(0, top)
    return codes.to(torch.uint8), torch.cat([scale, bias], 1).half()


def pack(codes: Tensor, form: int) -> Tensor:
    """One code per element as uint8 [rows, row_bytes]."""
    per_byte = 8 // BITS[form]
    if per_byte < 2:
        return codes.contiguous().view(torch.uint8)
    codes = F.pad(codes, (0, -codes.shape[1] % per_byte))
    packed = codes[:, ::per_byte].clone()
    for place in range(1, per_byte):
        packed |= codes[:, place::per_byte] << place * BITS[form]
    return packed


def unpack(stored: Tensor, form: int, width: int) -> Tensor:
    """Stored rows (bytes for an integer format, else its own dtype) as one code per element."""
    if BITS[form] >= 8:
        return stored
    shifts = torch.arange(0, 8, BITS[form], dtype=torch.uint8, device=stored.device)
    return ((stored[:, :, None] >> shifts) & (2 ** BITS[form] - 1)).flatten(1)[:, :width]


def decode(stored: Tensor, scales: Tensor | None, form: int, width: int) -> Tensor:
    """Stored rows as float32 [rows, width]."""
    values = unpack(stored, form, width).float()
    return values if scales is None else values * scales[:, :1].float() + scales[:, 1:].float()
