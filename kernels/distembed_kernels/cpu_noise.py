"""`noise` for Numba, and the conversions of half-precision rows."""

from typing import Any

import numpy as np
from numpy import float32, uint16, uint32, uint64

from distembed_kernels import simd
from distembed_kernels.noise import GOLDEN_32, GOLDEN_64, MIX_32, MIX_64

_GOLDEN, _MIX_A, _MIX_B = uint64(GOLDEN_64), uint64(MIX_64[0]), uint64(MIX_64[1])


@simd.inline
def row_hash(key: int, row: int) -> Any:
    z = uint64(key) + uint64(row) * _GOLDEN
    z = (z ^ (z >> uint64(30))) * _MIX_A
    z = (z ^ (z >> uint64(27))) * _MIX_B
    return z ^ (z >> uint64(31))


@simd.inline
def _mix32(x: Any) -> Any:
    x = uint32(uint32(x ^ (x >> 16)) * MIX_32[0])
    x = uint32(uint32(x ^ (x >> 15)) * MIX_32[1])
    return uint32(x ^ (x >> 16))


@simd.inline
def bits(z: Any, column: int) -> Any:
    return _mix32(uint32(_mix32(uint32(uint32(z) + uint32(column * GOLDEN_32))) ^ uint32(z >> uint64(32))))


@simd.inline
def _uniform(z: Any, column: int, low: float, span: float) -> Any:
    return float32(low + np.int32(bits(z, column) >> 8) * 2**-24 * span)


@simd.helper
def initial_row(
    key: int, row: int, first_column: int, width: int, code: int, low: float, span: float, out: int
) -> None:
    """Writes a row as `initialise` defines it."""
    z = row_hash(key, row)
    if code == simd.FLOAT32:
        for column in range(width):
            simd.write(out, column, _uniform(z, first_column + column, low, span))
    elif code == simd.FLOAT16:
        for column in range(width):
            simd.write(out, column, simd.half_bits(_uniform(z, first_column + column, low, span)))
    else:
        for column in range(width):
            pattern = simd.float_bits(_uniform(z, first_column + column, low, span))
            simd.write(out, column, uint16((pattern + 0x7FFF + ((pattern >> 16) & 1)) >> 16))


@simd.helper
def widen(row: int, out: int, width: int, code: int) -> None:
    if code == simd.FLOAT16:
        for column in range(width):
            simd.write(out, column, simd.bits_half(simd.read(row, column, uint16)))
    else:
        for column in range(width):
            simd.write(out, column, simd.bits_float(uint32(simd.read(row, column, uint16)) << 16))


@simd.helper
def narrow(values: int, row: int, width: int, code: int, z: Any, first_column: int) -> None:
    """Stores float32 `values` in a half-precision row, as `noise.round_stochastically` does."""
    if code == simd.FLOAT16:
        for column in range(width):
            value = simd.read(values, column, float32)
            lift = float32(2**-14) if abs(value) < float32(2**-14) else float32(0)
            pattern = simd.float_bits(abs(value) + lift) + (bits(z, first_column + column) & 0x1FFF)
            rounded = np.copysign(simd.bits_float(pattern & 0x7FFFE000) - lift, value)
            simd.write(row, column, simd.half_bits(rounded if value == value else value))
    else:
        for column in range(width):
            value = simd.read(values, column, float32)
            pattern = uint32(simd.float_bits(value) + (bits(z, first_column + column) & 0xFFFF))
            simd.write(row, column, uint16(pattern >> 16) if value == value else uint16(0x7FC0))
