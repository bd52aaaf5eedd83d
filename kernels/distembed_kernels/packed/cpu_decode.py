"""Decodes a tile of packed codes in registers.

Sub-byte codes are left in *planes*: the first element of every byte, then the second, and so on. A sum does
not mind the order, so `in_order` shuffles once per bag and not once per row.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from distembed_kernels import simd
from distembed_kernels.packed.formats import BF16, BITS, FP8, FP16, FP32

_F16, _F32, _I8, _I16, _I32 = ir.HalfType(), ir.FloatType(), ir.IntType(8), ir.IntType(16), ir.IntType(32)


def _load(builder: Any, address: Any, element: Any, count: int) -> Any:
    return builder.load(builder.inttoptr(address, ir.VectorType(element, count).as_pointer()), align=1)


def _pick(builder: Any, first: Any, second: Any, places: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(places)), places))


def _floats(builder: Any, address: Any, form: int, lanes: int) -> Any:
    floats = ir.VectorType(_F32, lanes)
    if form == FP32:
        return _load(builder, address, _F32, lanes)
    if form == FP16:
        return builder.fpext(_load(builder, address, _F16, lanes), floats)
    if form == BF16:
        words = builder.zext(_load(builder, address, _I16, lanes), ir.VectorType(_I32, lanes))
        return builder.bitcast(builder.shl(words, simd.splat(builder, _I32(16), lanes)), floats)
    # With its sign at the top and a zero above its exponent, an fp8 is the float16 of a 256th of its value.
    words = builder.sext(_load(builder, address, _I8, lanes), ir.VectorType(_I16, lanes))
    words = builder.shl(words, simd.splat(builder, _I16(7), lanes))
    words = builder.and_(words, simd.splat(builder, _I16(~0x4000), lanes))
    return builder.fpext(builder.bitcast(words, ir.VectorType(_F16, lanes)), floats)


def _codes(builder: Any, address: Any, bits: int, lanes: int) -> Any:
    size = lanes * bits // 8
    words = builder.zext(_load(builder, address, _I8, size), ir.VectorType(_I32, size))
    mask = simd.splat(builder, _I32(2**bits - 1), size)
    planes = [
        builder.and_(builder.lshr(words, simd.splat(builder, _I32(shift), size)), mask)
        for shift in range(0, 8, bits)
    ]
    while len(planes) > 1:
        both = list(range(2 * planes[0].type.count))
        planes = [_pick(builder, *planes[place : place + 2], both) for place in range(0, len(planes), 2)]
    return builder.sitofp(planes[0], ir.VectorType(_F32, lanes))


@intrinsic(prefer_literal=True)
def add_row(_: Any, total: Any, weight: Any, codes: Any, scales: Any, form: Any) -> Any:
    """`total + weight * row`, for the tile at address `codes` and the (scale, bias) at address `scales`."""
    lanes, kind = total.lanes, form.literal_value

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        before, factor, codes_at, scales_at, _ = values

        def multiply_add(scale: Any, row: Any, addend: Any) -> Any:
            name = f"llvm.fmuladd.v{lanes}f32"
            return simd.call(builder, name, before.type, simd.splat(builder, scale, lanes), row, addend)

        if kind <= FP8:
            scale = builder.fmul(factor, _F32(256)) if kind == FP8 else factor
            return multiply_add(scale, _floats(builder, codes_at, kind, lanes), before)
        pair = builder.fmul(_floats(builder, scales_at, FP16, 2), simd.splat(builder, factor, 2))
        scale, bias = (builder.extract_element(pair, _I32(place)) for place in range(2))
        # The bias goes in row by row: summed apart, it would cancel against the codes in a long bag.
        row = multiply_add(
            scale, _codes(builder, codes_at, BITS[kind], lanes), simd.splat(builder, bias, lanes)
        )
        return builder.fadd(before, row)

    return total(total, types.float32, types.int64, types.int64, form), emit


@intrinsic(prefer_literal=True)
def in_order(_: Any, total: Any, form: Any) -> Any:
    """A sum of `add_row`s with its lanes in column order."""
    planes = max(8 // BITS[form.literal_value], 1)
    places = [column % planes * (total.lanes // planes) + column // planes for column in range(total.lanes)]
    return total(total, form), lambda context, builder, _, values: _pick(
        builder, values[0], values[0], places
    )
