"""Rounds float32 vectors to the nearest half-precision values for Numba, as torch's casts do."""

from collections.abc import Callable, Sequence

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.types import Type
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from distembed_kernels.cpu import simd


@intrinsic
def _store_rounded(
    _: Context, address: Type, vector: simd.Vector, dtype_code: Type
) -> tuple[Signature, Callable]:
    """Stores a float32 vector at `address` as the nearest float16 or bfloat16, by `dtype_code`."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> None:
        """Emits the LLVM IR that rounds the vector to float16 or bfloat16 and stores it."""
        (start, floats, found), lanes, word = values, vector.lanes, ir.IntType(32)
        halves = ir.VectorType(ir.IntType(16), lanes)
        target = builder.inttoptr(start, halves.as_pointer())

        def each(value: int) -> ir.Value:
            """Emits a vector with this 32-bit constant in every lane."""
            return simd.splat(builder, word(value), lanes)

        with builder.if_else(builder.icmp_signed("==", found, found.type(simd.FLOAT16))) as (half, bfloat):
            with half:
                rounded = builder.fptrunc(floats, ir.VectorType(ir.HalfType(), lanes))
                builder.store(builder.bitcast(rounded, halves), target, align=2)
            with bfloat:
                bits = builder.bitcast(floats, ir.VectorType(word, lanes))
                to_even = builder.add(builder.and_(builder.lshr(bits, each(16)), each(1)), each(0x7FFF))
                rounded = builder.lshr(builder.add(bits, to_even), each(16))
                rounded = builder.select(builder.fcmp_unordered("uno", floats, floats), each(0x7FC0), rounded)
                builder.store(builder.trunc(rounded, halves), target, align=2)

    return types.void(types.int64, vector, types.int64), emit


@simd.inline
def store_rounded_tile(
    address: int, columns: int, lanes: int, low: simd.Vector, high: simd.Vector, dtype_code: int
) -> None:
    """Stores a row of `columns` values at `address`, rounded to half precision. The vectors `low` and `high`
    hold its first and its last `lanes` values, and may overlap.
    """
    _store_rounded(address, low, dtype_code)
    _store_rounded(address + 2 * (columns - lanes), high, dtype_code)
