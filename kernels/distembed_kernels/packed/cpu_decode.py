"""Dequantises part of a packed row in SIMD registers. Sub-byte codes are decoded in *planes*: the first code
of every byte, then the second, and so on.

A sum does not mind the order, so `to_column_order` shuffles once per bag and not once per row.
"""

from collections.abc import Callable, Iterator, Sequence

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.types import Type
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from distembed_kernels.cpu import simd
from distembed_kernels.packed.formats import BF16, BITS, FLOATS, FP8, FP16, FP32

_F16, _F32, _I8, _I16, _I32 = ir.HalfType(), ir.FloatType(), ir.IntType(8), ir.IntType(16), ir.IntType(32)
_STEP = 16  # lanes decoded at a time; a whole tile at once would not fit in AVX2's registers beside its sum


def _load(builder: ir.IRBuilder, address: ir.Value, element: ir.Type, count: int) -> ir.Value:
    """Emits an unaligned load of a vector of `count` elements from `address`."""
    return builder.load(builder.inttoptr(address, ir.VectorType(element, count).as_pointer()), align=1)


def _shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, indices: list[int]) -> ir.Value:
    """Emits a vector of the lanes at `indices` in the concatenation of `first` and `second`."""
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(indices)), indices))


def _load_floats(builder: ir.IRBuilder, address: ir.Value, row_format: int, lanes: int) -> ir.Value:
    """Emits a load of `lanes` values of a float format, as float32. FP8 comes out divided by 256."""
    floats = ir.VectorType(_F32, lanes)
    if row_format == FP32:
        return _load(builder, address, _F32, lanes)
    if row_format == FP16:
        return builder.fpext(_load(builder, address, _F16, lanes), floats)
    if row_format == BF16:
        words = builder.zext(_load(builder, address, _I16, lanes), ir.VectorType(_I32, lanes))
        return builder.bitcast(builder.shl(words, simd.splat(builder, _I32(16), lanes)), floats)
    # With its sign at the top and a zero above its exponent, an fp8 is the float16 of a 256th of its value.
    words = builder.sext(_load(builder, address, _I8, lanes), ir.VectorType(_I16, lanes))
    words = builder.shl(words, simd.splat(builder, _I16(7), lanes))
    words = builder.and_(words, simd.splat(builder, _I16(~0x4000), lanes))
    return builder.fpext(builder.bitcast(words, ir.VectorType(_F16, lanes)), floats)


def _load_planes(builder: ir.IRBuilder, address: ir.Value, bits: int, size: int) -> Iterator[ir.Value]:
    """Emits a load of `size` bytes of integer codes, and yields each plane as float32."""
    words = builder.zext(_load(builder, address, _I8, size), ir.VectorType(_I32, size))
    mask = simd.splat(builder, _I32(2**bits - 1), size)
    for shift in range(0, 8, bits):
        codes = builder.and_(builder.lshr(words, simd.splat(builder, _I32(shift), size)), mask)
        yield builder.sitofp(codes, ir.VectorType(_F32, size))


def _plane_shape(lanes: int, row_format: int) -> tuple[int, int]:
    """Returns the number of planes (codes per byte, at least 1), and the lanes decoded at once in each."""
    planes = max(8 // BITS[row_format], 1)
    return planes, min(lanes // planes, _STEP)


@intrinsic(prefer_literal=True)
def add_row(
    _: Context, total: simd.Vector, weight: Type, codes: Type, scales: Type, row_format: types.IntegerLiteral
) -> tuple[Signature, Callable]:
    """Returns `total + weight * row`, dequantising the row from the addresses `codes` and `scales`."""
    kind = row_format.literal_value
    planes, size = _plane_shape(total.lanes, kind)

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        """Emits the LLVM IR that dequantises a tile of one row and adds its multiple to the sum."""
        before, factor, codes_at, scales_at, _ = values
        if kind in FLOATS:
            scale = simd.splat(builder, builder.fmul(factor, _F32(256)) if kind == FP8 else factor, size)
        else:
            pair = builder.fmul(_load_floats(builder, scales_at, FP16, 2), simd.splat(builder, factor, 2))
            scale, bias = (_shuffle(builder, pair, pair, [place] * size) for place in range(2))
        parts: list[ir.Value] = []
        name = f"llvm.fmuladd.v{size}f32"
        for column in range(0, total.lanes, planes * size):
            address = builder.add(codes_at, codes_at.type(column * BITS[kind] // 8))
            floats = kind in FLOATS
            for row in (
                [_load_floats(builder, address, kind, size)]
                if floats
                else _load_planes(builder, address, BITS[kind], size)
            ):
                part = _shuffle(builder, before, before, [len(parts) * size + lane for lane in range(size)])
                # The bias goes in row by row: summed apart, it would cancel against the codes.
                row = simd.call(builder, name, part.type, scale, row, part if floats else bias)
                parts.append(row if floats else builder.fadd(part, row))
        while len(parts) > 1:
            both = list(range(2 * parts[0].type.count))
            parts = [_shuffle(builder, parts[at], parts[at + 1], both) for at in range(0, len(parts), 2)]
        return parts[0]

    return total(total, types.float32, types.int64, types.int64, row_format), emit


@intrinsic(prefer_literal=True)
def to_column_order(
    _: Context, total: simd.Vector, row_format: types.IntegerLiteral
) -> tuple[Signature, Callable]:
    """Shuffles a sum built by `add_row` into column order; sub-byte codes leave its lanes permuted."""
    planes, size = _plane_shape(total.lanes, row_format.literal_value)
    step = [column % planes * size + column // planes for column in range(planes * size)]
    places = [first + place for first in range(0, total.lanes, len(step)) for place in step]
    return total(total, row_format), lambda context, builder, _, values: _shuffle(
        builder, values[0], values[0], places
    )


@intrinsic
def branchless_select(_: Context, condition: Type, first: Type, second: Type) -> tuple[Signature, Callable]:
    """`first if condition else second`, which LLVM is told not to turn into a branch."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        """Emits a select that is marked as unpredictable."""
        choice = builder.select(*values)
        choice.set_metadata("unpredictable", builder.module.add_metadata([]))
        return choice

    return types.int64(types.boolean, types.int64, types.int64), emit
