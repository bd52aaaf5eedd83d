"""`noise` for Numba, and the conversions of half-precision rows."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy import float32, uint16, uint32, uint64

from distembed_kernels.cpu import simd
from distembed_kernels.noise import GOLDEN_32, GOLDEN_64, MIX_32, MIX_64

_GOLDEN, _MIX_A, _MIX_B = uint64(GOLDEN_64), uint64(MIX_64[0]), uint64(MIX_64[1])
_LANES = 16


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


@intrinsic
def _uniform_lanes(_: Any, z: Any, column: Any, low: Any, span: Any) -> Any:
    """`_uniform` of 16 columns. Left to itself, Numba widens the hash's words to 64 bits."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word = ir.IntType(32)

        def lanes(value: Any) -> Any:
            return simd.splat(builder, value, _LANES)

        def fold(x: Any, shift: int) -> Any:
            return builder.xor(x, builder.lshr(x, lanes(word(shift))))

        def mix(x: Any) -> Any:
            x = builder.mul(fold(x, 16), lanes(word(MIX_32[0])))
            return fold(builder.mul(fold(x, 15), lanes(word(MIX_32[1]))), 16)

        halves = values[0], builder.lshr(values[0], values[0].type(32)), values[1]
        bottom, top, first = (lanes(builder.trunc(half, word)) for half in halves)
        columns = builder.add(first, ir.Constant(first.type, list(range(_LANES))))
        x = mix(builder.xor(mix(builder.add(bottom, builder.mul(columns, lanes(word(GOLDEN_32))))), top))
        doubles = builder.sitofp(builder.lshr(x, lanes(word(8))), ir.VectorType(ir.DoubleType(), _LANES))
        scaled = builder.fmul(builder.fmul(doubles, lanes(ir.DoubleType()(2**-24))), lanes(values[3]))
        return builder.fptrunc(builder.fadd(lanes(values[2]), scaled), ir.VectorType(ir.FloatType(), _LANES))

    return simd.Vector(_LANES)(types.uint64, types.int64, types.float64, types.float64), emit


@simd.helper
def initial_row(
    key: int, row: int, first_column: int, width: int, code: int, low: float, span: float, out: int
) -> None:
    """Writes a row as `initialise` defines it."""
    z = row_hash(key, row)
    if code == simd.FLOAT32:
        for column in range(0, width, _LANES):
            simd.store(out, column, width, _uniform_lanes(z, first_column + column, low, span))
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
