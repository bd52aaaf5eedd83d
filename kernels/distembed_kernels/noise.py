"""Random bits that depend on (key, row, column) alone, so that no plan can change them.

This is the definition, in torch; the Numba and Triton kernels must give the same bits. Stored checkpoints
leave untouched rows out and recompute them, so the definition must never change.

    z = splitmix64_finaliser(key + row * GOLDEN_64)              # once per row
    bits = mix32(mix32(low32(z) + column * GOLDEN_32) ^ high32(z))  # 32-bit, so it vectorises
"""

import torch
from torch import Tensor

GOLDEN_64, MIX_64 = 0x9E3779B97F4A7C15, (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
GOLDEN_32, MIX_32 = 0x9E3779B9, (0x7FEB352D, 0x846CA68B)
_LOW = 0xFFFFFFFF


def signed(value: int) -> int:
    """The int64 with the same low 64 bits."""
    return (value + 2**63) % 2**64 - 2**63


def _fold(z: Tensor, shift: int) -> Tensor:
    return z ^ ((z >> shift) & (2 ** (64 - shift) - 1))


def _mix32(x: Tensor) -> Tensor:
    x = (_fold(x, 16) * MIX_32[0]) & _LOW
    x = (_fold(x, 15) * MIX_32[1]) & _LOW
    return _fold(x, 16)


def row_hashes(key: int, rows: Tensor) -> Tensor:
    """`z`, as int64."""
    z = _fold(rows.long() * signed(GOLDEN_64) + key, 30) * signed(MIX_64[0])
    return _fold(_fold(z, 27) * signed(MIX_64[1]), 31)


def bits(key: int, rows: Tensor, first_column: int, width: int) -> Tensor:
    """[rows, width] int64 in [0, 2**32)."""
    z = row_hashes(key, rows)[:, None]
    columns = torch.arange(first_column, first_column + width, device=rows.device)
    return _mix32(_mix32((z + columns * GOLDEN_32) & _LOW) ^ ((z >> 32) & _LOW))


def round_stochastically(values: Tensor, noise: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds float32 up or down to float16 or bfloat16, without bias: adds noise to the bits that the
    narrow format drops, then drops them. Infinities and NaN pass through."""
    dropped = 0xFFFF if dtype == torch.bfloat16 else 0x1FFF
    magnitude = values.abs()
    # float16's subnormals are spaced as its lowest normal binade is, so they are rounded there.
    lift = torch.where(magnitude < 2**-14, 2**-14, 0.0).float() if dtype == torch.float16 else 0.0
    pattern = (magnitude + lift).view(torch.int32) + (noise & dropped).int()
    rounded = ((pattern & ~dropped).view(torch.float32) - lift).copysign(values)
    return torch.where(values.isfinite(), rounded, values).to(dtype)
