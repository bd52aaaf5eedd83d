"""Seeded random numbers for Numba, bit for bit as in `noise`: initial weights and stochastic rounding."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.types import Type
from numba.core.typing import Context, Signature
from numba.extending import intrinsic
from numpy import float32, uint16, uint32, uint64

from distembed_kernels.cpu import simd
from distembed_kernels.noise import DENOMINATOR, GOLDEN_32, GOLDEN_64, LOG2, MIX_32, MIX_64, NUMERATOR

_GOLDEN, _MIX_A, _MIX_B = uint64(GOLDEN_64), uint64(MIX_64[0]), uint64(MIX_64[1])
_LANES = 16
_WORD, _DOUBLE = ir.IntType(32), ir.DoubleType()
_FLOATS, _DOUBLES = ir.VectorType(ir.FloatType(), _LANES), ir.VectorType(_DOUBLE, _LANES)


@simd.inline
def row_hash(key: int, row: int) -> uint64:
    """Returns the uint64 hash of a seed `key` and a row number, as `noise.row_hashes` does."""
    z = uint64(key) + uint64(row) * _GOLDEN
    z = (z ^ (z >> uint64(30))) * _MIX_A
    z = (z ^ (z >> uint64(27))) * _MIX_B
    return z ^ (z >> uint64(31))


@simd.inline
def _mix32(x: uint32) -> uint32:
    """Scrambles the bits of a 32-bit word, as one round of the hash behind the random numbers."""
    x = uint32(uint32(x ^ (x >> 16)) * MIX_32[0])
    x = uint32(uint32(x ^ (x >> 15)) * MIX_32[1])
    return uint32(x ^ (x >> 16))


@simd.inline
def bits(z: uint64, column: int) -> uint32:
    """Returns 32 random bits for one column of the row whose hash is `z`, as `noise.bits` does."""
    return _mix32(uint32(_mix32(uint32(uint32(z) + uint32(column * GOLDEN_32))) ^ uint32(z >> uint64(32))))


class _Lanes:
    """Emits LLVM IR for arithmetic on 16-lane vectors. Numba itself would widen 32-bit hashing to 64 bits."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        """Keeps the LLVM builder into which the methods emit their 16-lane instructions."""
        self.builder = builder

    def of(self, value: ir.Value) -> ir.Value:
        """Emits a 16-lane vector with the scalar `value` in every lane."""
        return simd.splat(self.builder, value, _LANES)

    def double(self, x: ir.Value) -> ir.Value:
        """Emits 16 float64 lanes, from float32 lanes or a Python constant."""
        return self.of(_DOUBLE(x)) if isinstance(x, float) else self.builder.fpext(x, _DOUBLES)

    def multiply_add(self, x: ir.Value, y: ir.Value, addend: ir.Value) -> ir.Value:
        """Emits `x * y + addend` for float32 lanes or constants, computed in float64 and then rounded."""
        product = self.builder.fmul(self.double(x), self.double(y))
        return self.builder.fptrunc(self.builder.fadd(product, self.double(addend)), _FLOATS)

    def polynomial(self, x: ir.Value, coefficients: tuple[float, ...]) -> ir.Value:
        """Emits the polynomial in `x` by Horner's rule, with coefficients from the highest power down."""
        return reduce(lambda value, coefficient: self.multiply_add(x, value, coefficient), coefficients)

    def bits(self, z: ir.Value, first_column: ir.Value) -> ir.Value:
        """Emits 32 random bits for each of 16 columns from `first_column`, given the row's hash `z`."""
        builder, lanes = self.builder, self.of

        def fold(x: ir.Value, shift: int) -> ir.Value:
            """Emits `x ^ (x >> shift)`."""
            return builder.xor(x, builder.lshr(x, lanes(_WORD(shift))))

        def mix(x: ir.Value) -> ir.Value:
            """Emits the hash round `_mix32` for 16 lanes."""
            x = builder.mul(fold(x, 16), lanes(_WORD(MIX_32[0])))
            return fold(builder.mul(fold(x, 15), lanes(_WORD(MIX_32[1]))), 16)

        halves = z, builder.lshr(z, z.type(32)), first_column
        bottom, top, first = (lanes(builder.trunc(half, _WORD)) for half in halves)
        columns = builder.add(first, ir.Constant(first.type, list(range(_LANES))))
        return mix(builder.xor(mix(builder.add(bottom, builder.mul(columns, lanes(_WORD(GOLDEN_32))))), top))

    def fraction(self, integers: ir.Value, num_bits: int) -> ir.Value:
        """Emits `integers / 2**num_bits` as float32."""
        return self.builder.fmul(
            self.builder.sitofp(integers, _FLOATS), self.of(ir.FloatType()(2**-num_bits))
        )

    def normal(self, bits: ir.Value, tail: ir.Value) -> ir.Value:
        """Emits the conversion of random bits to truncated standard normal values, as in `noise.normal`."""
        builder, lanes, long = self.builder, self.of, tail.type
        given = builder.zext(builder.and_(bits, lanes(_WORD(0x7FFFFFFF))), ir.VectorType(long, _LANES))
        kept = builder.and_(builder.sub(long(2**31), tail), long(0xFFFFFFFF))  # a 32-bit product is faster
        count = builder.add(builder.lshr(builder.mul(given, lanes(kept)), lanes(long(31))), lanes(tail))
        pattern = builder.bitcast(builder.sitofp(builder.trunc(count, bits.type), _FLOATS), bits.type)
        fraction = self.fraction(builder.and_(pattern, lanes(_WORD(0x7FFFFF))), 23)
        whole = builder.sitofp(
            builder.sub(lanes(_WORD(158)), builder.lshr(pattern, lanes(_WORD(23)))), _FLOATS
        )
        t = self.multiply_add(fraction, builder.fneg(self.polynomial(fraction, LOG2)), whole)
        above = builder.fmul(self.double(t), self.double(self.polynomial(t, NUMERATOR)))
        size = builder.fptrunc(builder.fdiv(above, self.double(self.polynomial(t, DENOMINATOR))), _FLOATS)
        return builder.select(builder.icmp_signed("<", bits, lanes(_WORD(0))), builder.fneg(size), size)


def _make_sampler(is_normal: bool) -> Any:
    """Returns a Numba intrinsic that draws 16 initial weights from a normal or a uniform distribution."""

    @intrinsic
    def sample(
        _: Context, z: Type, column: Type, base: Type, scale: Type, tail: Type
    ) -> tuple[Signature, Callable]:
        """Draws the initial weights of 16 columns from `column` on, for the row whose hash is `z`."""

        def emit(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
        ) -> ir.Value:
            """Emits the LLVM IR that turns 16 columns' random bits into `base + scale * value`."""
            lanes = _Lanes(builder)
            bits = lanes.bits(*values[:2])
            if is_normal:
                standard = lanes.normal(bits, values[4])
            else:
                standard = lanes.fraction(builder.lshr(bits, lanes.of(_WORD(8))), 24)
            return lanes.multiply_add(standard, lanes.of(values[3]), lanes.of(values[2]))

        kinds = types.uint64, types.int64, types.float32, types.float32, types.int64
        return simd.Vector(_LANES)(*kinds), emit

    return sample


_uniform_lanes, _normal_lanes = _make_sampler(False), _make_sampler(True)


@intrinsic
def _store_halves(
    _: Context, address: Type, count: Type, vector: simd.Vector, is_float16: Type
) -> tuple[Signature, Callable]:
    """Stores the first `count` lanes at `address`, rounded to float16 or bfloat16. They must be finite."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> None:
        """Emits the LLVM IR that rounds the lanes to half precision and stores up to `count` of them."""
        lanes, shorts = _Lanes(builder).of, ir.VectorType(ir.IntType(16), _LANES)
        half = builder.bitcast(builder.fptrunc(values[2], ir.VectorType(ir.HalfType(), _LANES)), shorts)
        pattern = builder.bitcast(values[2], ir.VectorType(_WORD, _LANES))
        is_odd = builder.and_(builder.lshr(pattern, lanes(_WORD(16))), lanes(_WORD(1)))
        bfloat = builder.lshr(
            builder.add(builder.add(pattern, lanes(_WORD(0x7FFF))), is_odd), lanes(_WORD(16))
        )
        rounded = cgutils.alloca_once_value(
            builder, builder.select(values[3], half, builder.trunc(bfloat, shorts))
        )
        target = builder.inttoptr(values[0], shorts.as_pointer())
        with builder.if_else(builder.icmp_signed(">=", values[1], values[1].type(_LANES))) as (whole, part):
            with whole:
                builder.store(builder.load(rounded), target, align=2)
            with part:
                cgutils.raw_memcpy(builder, target, rounded, values[1], 2)

    return types.void(types.int64, types.int64, vector, types.boolean), emit


@simd.helper
def write_initial_row(
    key: int,
    row: int,
    first_column: int,
    width: int,
    dtype_code: int,
    draw: tuple[float32, float32, int],
    out: int,
) -> None:
    """Writes one row's random initial weights to the address `out`, as the `initialise` op defines them.

    `key` is the seed, and `draw` is the distribution's `(base, scale, tail)` from `draw_parameters`.
    """
    z, (base, scale, tail) = row_hash(key, row), draw
    for column in range(0, width, _LANES):
        if tail:
            values = _normal_lanes(z, first_column + column, base, scale, tail)
        else:
            values = _uniform_lanes(z, first_column + column, base, scale, tail)
        if dtype_code == simd.FLOAT32:
            simd.store(out, column, width, values)
        else:
            _store_halves(out + 2 * column, width - column, values, dtype_code == simd.FLOAT16)


@simd.helper
def row_to_float32(row: int, out: int, width: int, dtype_code: int) -> None:
    """Converts the half-precision row at the address `row` to float32 at the address `out`."""
    if dtype_code == simd.FLOAT16:
        for column in range(width):
            simd.write(out, column, simd.bits_half(simd.read(row, column, uint16)))
    else:
        for column in range(width):
            simd.write(out, column, simd.bits_float(uint32(simd.read(row, column, uint16)) << 16))


@simd.helper
def store_row_stochastically(
    values: int, row: int, width: int, dtype_code: int, z: uint64, first_column: int
) -> None:
    """Rounds the float32 row at the address `values` stochastically to half precision, and stores it at the
    address `row`. The row's hash `z` and `first_column` seed the rounding; see `noise.round_stochastically`.
    """
    if dtype_code == simd.FLOAT16:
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
