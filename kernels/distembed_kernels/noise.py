"""Random bits that depend on a seed `key`, a row and a column alone, so that sharding cannot change them.

This is the definition, in torch; the Numba and Triton kernels must give the same bits. Stored checkpoints
leave untouched rows out and recompute them, so the definition must never change.

    z = splitmix64_finaliser(key + row * GOLDEN_64)              # once per row
    bits = mix32(mix32(low32(z) + column * GOLDEN_32) ^ high32(z))  # 32-bit, so it vectorises
"""

import numpy as np
import torch
from torch import Tensor

GOLDEN_64, MIX_64 = 0x9E3779B97F4A7C15, (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
GOLDEN_32, MIX_32 = 0x9E3779B9, (0x7FEB352D, 0x846CA68B)
_LOW = 0xFFFFFFFF
# The polynomials of `normal`, from the highest power down, as float32 numbers.
LOG2, NUMERATOR, DENOMINATOR = (
    tuple(np.array(coefficients, np.float32).tolist())
    for coefficients in (
        (0.04424374, -0.19126251, 0.41355506, -0.7083722, 1.4418359),
        (0.00012803002, 0.026881412, 0.41605875, 0.86766845),
        (0.002443199, 0.12156922, 0.81915015, 1.0),
    )
)
NORMAL_ERROR = 2e-4  # the most by which `normal` misses the true quantile


def signed(value: int) -> int:
    """The int64 with the same low 64 bits."""
    return (value + 2**63) % 2**64 - 2**63


def _fold(z: Tensor, shift: int) -> Tensor:
    """Returns `z ^ (z >> shift)` with a logical shift, as if the int64 were unsigned."""
    return z ^ ((z >> shift) & (2 ** (64 - shift) - 1))


def _mix32(x: Tensor) -> Tensor:
    """Scrambles 32-bit words held in int64, as one round of the hash behind the random numbers."""
    x = (_fold(x, 16) * MIX_32[0]) & _LOW
    x = (_fold(x, 15) * MIX_32[1]) & _LOW
    return _fold(x, 16)


def row_hashes(key: int, rows: Tensor) -> Tensor:
    """Returns the SplitMix64 hash of a seed `key` and each row number, as int64."""
    z = _fold(rows.long() * signed(GOLDEN_64) + key, 30) * signed(MIX_64[0])
    return _fold(_fold(z, 27) * signed(MIX_64[1]), 31)


def bits(key: int, rows: Tensor, first_column: int, width: int) -> Tensor:
    """Returns random 32-bit numbers, int64 [rows, width], that depend only on key, row and column."""
    z = row_hashes(key, rows)[:, None]
    columns = torch.arange(first_column, first_column + width, device=rows.device)
    return _mix32(_mix32((z + columns * GOLDEN_32) & _LOW) ^ ((z >> 32) & _LOW))


def _polynomial(x: Tensor, coefficients: tuple[float, ...]) -> Tensor:
    """Evaluates a polynomial in float32 `x` by Horner's rule, from the highest power down."""
    value = torch.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        value = (x.double() * value + coefficient).float()
    return value


def normal(bits: Tensor, tail: int) -> Tensor:
    """Converts random 32-bit numbers to truncated standard normal float32 values. The truncation cuts off a
    total probability of `tail / 2**31`.

    The top bit is the sign. The others give the probability `p` of a larger magnitude, whose quantile is a
    rational function of `t = -log2(p)`. Libraries' logarithms differ between devices, so that is a polynomial
    too. Each product is of two float32 numbers and taken in float64, where it is exact, so a fused
    multiply-add cannot change the result.
    """
    pattern = (tail + ((bits & 0x7FFFFFFF) * (2**31 - tail) >> 31)).float().view(torch.int32)  # of p * 2**31
    fraction = (pattern & 0x7FFFFF).float() * 2**-23
    t = (158 - (pattern >> 23) - fraction.double() * _polynomial(fraction, LOG2)).float()
    size = (t.double() * _polynomial(t, NUMERATOR) / _polynomial(t, DENOMINATOR)).float()
    return torch.where(bits >> 31 != 0, -size, size)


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
