"""A table's seeded random initial weights in Triton, bit for bit as the `initialise` op defines them."""

import triton
import triton.language as tl

from distembed_kernels import noise
from distembed_kernels.gpu.functions import noise_bits

_L0, _L1, _L2, _L3, _L4 = map(tl.constexpr, noise.LOG2)
_N0, _N1, _N2, _N3 = map(tl.constexpr, noise.NUMERATOR)
_D0, _D1, _D2, _D3 = map(tl.constexpr, noise.DENOMINATOR)


@triton.jit
def _multiply_add(x: tl.tensor, y: tl.tensor, addend: tl.tensor) -> tl.tensor:
    """Returns `x * y + addend`, computed in float64 and rounded to float32."""
    return (x.to(tl.float64) * y + addend).to(tl.float32)


@triton.jit
def _cubic(x: tl.tensor, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, D: tl.constexpr) -> tl.tensor:
    """Returns `A * x**3 + B * x**2 + C * x + D`, by Horner's rule."""
    return _multiply_add(x, _multiply_add(x, _multiply_add(x, A, B), C), D)


@triton.jit
def _normal(bits: tl.tensor, tail: tl.tensor) -> tl.tensor:
    """Converts random bits to truncated standard normal values, as `noise.normal` does."""
    count = tail + (((bits & 0x7FFFFFFF).to(tl.int64) * (2**31 - tail)) >> 31)
    pattern = count.to(tl.int32).to(tl.float32).to(tl.int32, bitcast=True)
    fraction = (pattern & 0x7FFFFF).to(tl.float32) * 2.0**-23
    slope = _multiply_add(fraction, _cubic(fraction, _L0, _L1, _L2, _L3), _L4)
    t = _multiply_add(fraction, -slope, (158 - (pattern >> 23)).to(tl.float32))
    size = (t.to(tl.float64) * _cubic(t, _N0, _N1, _N2, _N3) / _cubic(t, _D0, _D1, _D2, _D3)).to(tl.float32)
    return tl.where((bits >> 31) != 0, -size, size)


@triton.jit
def initial_values(
    key: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    tail: tl.tensor,
    any_normal: tl.tensor,
) -> tl.tensor:
    """Returns the float32 initial weights `base + scale * x` of these rows and columns, for the seed `key`.

    `x` is uniform in [0, 1) where `tail` is 0, and otherwise truncated normal; see `draw_parameters`.
    `any_normal` says whether any `tail` is nonzero.
    """
    bits = noise_bits(key, rows, columns)
    standard = (bits >> 8).to(tl.float32) * 2.0**-24
    if any_normal:
        standard = tl.where(tail != 0, _normal(bits, tail), standard)
    return _multiply_add(standard, scale, base)
