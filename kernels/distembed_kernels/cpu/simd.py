"""What Numba lacks for fast kernels: float32 vectors that stay in registers, raw memory, and prefetch. A
*tile* is two vectors, which hold the first and the last `lanes` of up to `2 * lanes` columns.

Addresses are plain integers (`Tensor.data_ptr()`) and number formats are run-time codes, so one compiled
kernel serves every table and is cached on disk once. Lane counts must be compile-time constants.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.types import Type
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, models, overload, register_jitable, register_model

from distembed_kernels.cpu.compiling import jit as jit

FLOAT32, FLOAT16, BFLOAT16 = range(3)  # positions in segments.DTYPES
_F32, _I16, _I32, _I64 = ir.FloatType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)


def helper(function: Callable[..., Any], inline: bool = False) -> Any:
    """Registers a function for Numba kernels to call. Unlike a nested `njit`, it is not compiled again for
    each constant that it is called with.
    """
    options = {"error_model": "numpy", "no_cfunc_wrapper": True, "forceinline": inline}
    return register_jitable(**options)(function)


def inline(function: Callable[..., Any]) -> Any:
    """Registers a function for Numba kernels to call, and has it always inlined."""
    return helper(function, inline=True)


class Vector(types.Type):
    """The Numba type of `lanes` float32 values. `+ - * /` work between vectors and with scalars.

    A tile's two vectors overlap where its width is no power of two. So no load needs a mask, which is slow
    before AVX-512.
    """

    def __init__(self, lanes: int) -> None:
        """Makes the Numba type of a SIMD vector of `lanes` float32 values."""
        self.lanes = lanes
        super().__init__(name=f"Vector{lanes}")


def lanes_for(columns: int, least: int) -> int:
    """Returns the smallest power of two `lanes` with `2 * lanes >= columns`, or `least` if that is more."""
    return max(least, (1 << (columns - 1).bit_length()) // 2)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        """Tells Numba to represent a `Vector` as an LLVM vector of float32."""
        super().__init__(manager, kind, ir.VectorType(_F32, kind.lanes))


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Emits a call to the LLVM intrinsic `name`."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def splat(builder: ir.IRBuilder, value: ir.Value, lanes: int) -> ir.Value:
    """Emits a vector with `value` in each lane."""
    empty = ir.Constant(ir.VectorType(value.type, lanes), ir.Undefined)
    first = builder.insert_element(empty, value, _I32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_I32, lanes), None))


def pointer(
    builder: ir.IRBuilder, address: ir.Value, index: ir.Value, element: ir.Type, to: ir.Type | None = None
) -> ir.Value:
    """Emits a pointer to item `index` of the array of `element` at `address`, cast to point to `to`."""
    item = builder.gep(builder.inttoptr(address, element.as_pointer()), [index])
    return item if to is None else builder.bitcast(item, to.as_pointer())


def _as_vector(
    context: BaseContext, builder: ir.IRBuilder, value: ir.Value, kind: Type, lanes: int
) -> ir.Value:
    """Returns a vector operand as it is, and broadcasts a scalar one to `lanes` float32 lanes."""
    if isinstance(kind, Vector):
        return value
    return splat(builder, context.cast(builder, value, kind, types.float32), lanes)


def _define_arithmetic(instruction: str, *operators: Any) -> None:
    """Defines Python operators on `Vector` as an LLVM instruction."""

    @intrinsic
    def apply(_: Context, left: Any, right: Any) -> tuple[Signature, Callable]:
        """Applies the arithmetic instruction lane by lane. One operand may be a scalar."""
        result = left if isinstance(left, Vector) else right

        def emit(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
        ) -> ir.Value:
            """Emits the arithmetic instruction, after broadcasting any scalar operand."""
            pairs = zip(values, signature.args, strict=True)
            return getattr(builder, instruction)(
                *(_as_vector(context, builder, *p, result.lanes) for p in pairs)
            )

        return result(left, right), emit

    def choose(left, right):  # type: ignore[no-untyped-def]  # Numba compares this signature with the lambda's
        """Gives Numba the operator's implementation if either operand is a `Vector`, and otherwise None."""
        if isinstance(left, Vector) or isinstance(right, Vector):
            return lambda left, right: apply(left, right)

    for each in operators:
        overload(each)(choose)


_define_arithmetic("fadd", operator.add, operator.iadd)
_define_arithmetic("fsub", operator.sub, operator.isub)
_define_arithmetic("fmul", operator.mul, operator.imul)
_define_arithmetic("fdiv", operator.truediv, operator.itruediv)


@intrinsic(prefer_literal=True)
def zeros(_: Context, lanes: types.IntegerLiteral) -> tuple[Signature, Callable]:
    """Returns a SIMD vector of `lanes` float32 zeros."""
    kind = Vector(lanes.literal_value)
    return kind(lanes), lambda context, *_: ir.Constant(context.get_value_type(kind), None)


@intrinsic
def sqrt(_: Context, vector: Vector) -> tuple[Signature, Callable]:
    """Returns the square root of each lane."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        """Emits the call to LLVM's vector square root."""
        return call(builder, f"llvm.sqrt.v{vector.lanes}f32", values[0].type, values[0])

    return vector(vector), emit


@intrinsic
def clamp(_: Context, vector: Vector, bound: Type) -> tuple[Signature, Callable]:
    """Limits each lane to the range from `-bound` to `bound`."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        """Emits the comparisons that limit each lane to `-bound` and `bound`."""
        value, high = values[0], splat(builder, values[1], vector.lanes)
        for comparison, limit in (">", high), ("<", builder.fneg(high)):
            value = builder.select(builder.fcmp_ordered(comparison, value, limit), limit, value)
        return value

    return vector(vector, types.float32), emit


@intrinsic
def sum_lanes(_: Context, vector: Vector) -> tuple[Signature, Callable]:
    """Returns the sum of a vector's lanes, added in a fixed order. Their number is a power of two."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        """Emits the sum of the lanes, by adding the vector's halves until one lane is left."""
        value, lanes = values[0], vector.lanes
        while lanes := lanes // 2:
            picks = (ir.Constant(ir.VectorType(_I32, lanes), list(range(n, n + lanes))) for n in (0, lanes))
            value = builder.fadd(*(builder.shuffle_vector(value, value, pick) for pick in picks))
        return builder.extract_element(value, _I32(0))

    return types.float32(vector), emit


def _load_as_float32(
    builder: ir.IRBuilder, address: ir.Value, index: ir.Value, lanes: int, dtype_code: int
) -> ir.Value:
    """Emits a load of `lanes` items from item `index` of the array at `address`, converted to float32."""
    floats = ir.VectorType(_F32, lanes)
    if dtype_code == FLOAT32:
        return builder.load(pointer(builder, address, index, _F32, floats), align=4)
    halves = builder.load(pointer(builder, address, index, _I16, ir.VectorType(_I16, lanes)), align=2)
    if dtype_code == FLOAT16:
        return builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), lanes)), floats)
    words = builder.zext(halves, ir.VectorType(_I32, lanes))
    return builder.bitcast(builder.shl(words, splat(builder, _I32(16), lanes)), floats)


@intrinsic
def add_scaled(
    _: Context, accumulator: Vector, scale: Type, address: Type, index: Type, dtype_code: Type
) -> tuple[Signature, Callable]:
    """Returns `accumulator + scale * items[index : index + lanes]`, for `dtype_code` items at `address`."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        """Emits a branch for each dtype that loads the items and adds their multiple to the accumulator."""
        before, factor, start, item, found = values
        name, after = f"llvm.fmuladd.v{accumulator.lanes}f32", cgutils.alloca_once(builder, before.type)

        # Each branch does its own arithmetic: loads merged across branches would need registers of their own.
        def add(format_code: int) -> None:
            """Emits the load and the multiply-add for items of one dtype."""
            row = _load_as_float32(builder, start, item, accumulator.lanes, format_code)
            builder.store(
                call(builder, name, before.type, splat(builder, factor, accumulator.lanes), row, before),
                after,
            )

        with builder.if_else(builder.icmp_signed("==", found, _I64(FLOAT32)), likely=True) as (full, narrow):
            with full:
                add(FLOAT32)
            with narrow, builder.if_else(builder.icmp_signed("==", found, _I64(FLOAT16))) as (half, bfloat):
                with half:
                    add(FLOAT16)
                with bfloat:
                    add(BFLOAT16)
        return builder.load(after)

    return accumulator(accumulator, types.float32, types.int64, types.int64, types.int64), emit


def _mask(builder: ir.IRBuilder, count: ir.Value, lanes: int) -> ir.Value:
    """Emits a mask of the first `count` lanes."""
    numbers = ir.Constant(ir.VectorType(_I32, lanes), list(range(lanes)))
    return builder.icmp_signed("<", numbers, splat(builder, builder.trunc(count, _I32), lanes))


@intrinsic
def zero_first_lanes(_: Context, vector: Vector, count: Type) -> tuple[Signature, Callable]:
    """The vector with zeros in its first `count` lanes."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        """Emits the select that zeroes the first `count` lanes."""
        nothing = ir.Constant(values[0].type, None)
        return builder.select(_mask(builder, values[1], vector.lanes), nothing, values[0])

    return vector(vector, types.int64), emit


@intrinsic(prefer_literal=True)
def load(
    _: Context, address: Type, index: Type, stop: Type, lanes: types.IntegerLiteral
) -> tuple[Signature, Callable]:
    """Loads the float32 items from `index` on. Lanes at or past item `stop` are zero, and touch no memory."""
    kind = Vector(lanes.literal_value)

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        """Emits a plain vector load, or a masked one where fewer items than lanes are left."""
        floats, count = context.get_value_type(kind), builder.sub(values[2], values[1])
        source = pointer(builder, values[0], values[1], _F32, floats)
        result = cgutils.alloca_once(builder, floats)
        with builder.if_else(builder.icmp_signed(">=", count, _I64(kind.lanes)), likely=True) as (
            whole,
            part,
        ):
            with whole:
                builder.store(builder.load(source, align=4), result)
            with part:
                rest = source, _I32(4), _mask(builder, count, kind.lanes), ir.Constant(floats, None)
                builder.store(call(builder, f"llvm.masked.load.v{kind.lanes}f32.p0", floats, *rest), result)
        return builder.load(result)

    return kind(types.int64, types.int64, types.int64, lanes), emit


@intrinsic
def store(_: Context, address: Type, index: Type, stop: Type, vector: Vector) -> tuple[Signature, Callable]:
    """Stores the lanes as float32 items from `index` on, except those at or past item `stop`."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> None:
        """Emits a plain vector store, or a masked one where fewer items than lanes are left."""
        value, count = values[3], builder.sub(values[2], values[1])
        target = pointer(builder, values[0], values[1], _F32, value.type)
        with builder.if_else(builder.icmp_signed(">=", count, _I64(vector.lanes)), likely=True) as (
            whole,
            part,
        ):
            with whole:
                builder.store(value, target, align=4)
            with part:
                rest = value, target, _I32(4), _mask(builder, count, vector.lanes)
                call(builder, f"llvm.masked.store.v{vector.lanes}f32.p0", ir.VoidType(), *rest)

    return types.void(types.int64, types.int64, types.int64, vector), emit


@intrinsic
def read(_: Context, address: Type, index: Type, dtype: types.NumberClass) -> tuple[Signature, Callable]:
    """Item `index` of the array of `dtype` (such as `np.float32`) at `address`."""
    kind = dtype.instance_type

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        """Emits the unaligned load of one item."""
        return builder.load(pointer(builder, values[0], values[1], context.get_value_type(kind)), align=1)

    return kind(types.int64, types.int64, dtype), emit


@intrinsic
def write(_: Context, address: Type, index: Type, value: Type) -> tuple[Signature, Callable]:
    """Writes item `index` of the array at `address`, whose items have the type of `value`."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> None:
        """Emits the unaligned store of one item."""
        builder.store(values[2], pointer(builder, values[0], values[1], values[2].type), align=1)

    return types.void(types.int64, types.int64, value), emit


@intrinsic
def copy(_: Context, target: Type, source: Type, size: Type) -> tuple[Signature, Callable]:
    """Copies `size` bytes from the address `source` to the address `target`, as `memcpy` does."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> None:
        """Emits the `memcpy` between the two addresses."""
        places = (builder.inttoptr(address, cgutils.voidptr_t) for address in values[:2])
        cgutils.raw_memcpy(builder, *places, values[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def first_equal(_: Context, address: Type, value: Type) -> tuple[Signature, Callable]:
    """Returns the index of the first of 128 int16 items at `address` that equals `value`, or 128."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        """Emits one comparison of 128 int16 items with the value, and finds the first match."""
        items = builder.load(pointer(builder, values[0], _I64(0), _I16, ir.VectorType(_I16, 128)), align=2)
        mask = builder.bitcast(
            builder.icmp_signed("==", items, splat(builder, values[1], 128)), ir.IntType(128)
        )
        return builder.trunc(call(builder, "llvm.cttz.i128", mask.type, mask, ir.IntType(1)(0)), _I64)

    return types.int64(types.int64, types.int16), emit


@intrinsic
def float_bits(_: Context, value: Type) -> tuple[Signature, Callable]:
    """Reinterprets a float32 as its uint32 bits."""
    return types.uint32(types.float32), lambda context, builder, _, values: builder.bitcast(values[0], _I32)


@intrinsic
def bits_float(_: Context, bits: Type) -> tuple[Signature, Callable]:
    """Reinterprets uint32 bits as a float32."""
    return types.float32(types.uint32), lambda context, builder, _, values: builder.bitcast(values[0], _F32)


@intrinsic
def half_bits(_: Context, value: Type) -> tuple[Signature, Callable]:
    """Rounds a float32 to float16, and returns its bits as uint16."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        """Emits the rounding of a float32 to float16, and its cast to 16 bits."""
        return builder.bitcast(builder.fptrunc(values[0], ir.HalfType()), _I16)

    return types.uint16(types.float32), emit


@intrinsic
def bits_half(_: Context, bits: Type) -> tuple[Signature, Callable]:
    """The float16 with these bits, as float32."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        """Emits the cast of 16 bits to float16, and its widening to float32."""
        return builder.fpext(builder.bitcast(values[0], ir.HalfType()), _F32)

    return types.float32(types.uint16), emit


def _make_prefetchers(locality: int) -> tuple[Any, Any, Any]:
    """Returns three functions, which prefetch a cache line, a float32 tile and a range of bytes.

    `locality` is LLVM's: 3 fetches into L1, and 2 into L2. Any address is safe.
    """

    def emit_line(builder: ir.IRBuilder, address: ir.Value, offset: int = 0) -> None:
        """Emits a prefetch of the cache line at `address + offset`."""
        line = pointer(builder, address, _I64(offset), ir.IntType(8))
        call(builder, "llvm.prefetch.p0", ir.VoidType(), line, _I32(0), _I32(locality), _I32(1))

    @intrinsic
    def one_line(_: Context, address: Type) -> tuple[Signature, Callable]:
        """Prefetches the cache line at `address`."""
        return types.void(types.int64), lambda context, builder, _, values: emit_line(builder, values[0])

    @intrinsic(prefer_literal=True)
    def tile(
        _: Context, address: Type, columns: Type, lanes: types.IntegerLiteral
    ) -> tuple[Signature, Callable]:
        """Prefetches `columns` float32 values at `address`, up to `2 * lanes`, with no loop or branch."""
        size = 4 * lanes.literal_value

        def emit(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
        ) -> None:
            """Emits a prefetch for each cache line of the first and the last `lanes` values."""
            end = builder.add(values[0], builder.mul(values[1], _I64(4)))
            for offset in range(0, size, 64):
                emit_line(builder, values[0], offset)
            for offset in range(-size, 0, 64) if size >= 64 else ():
                emit_line(builder, end, offset)
            emit_line(builder, end, -1)

        return types.void(types.int64, types.int64, lanes), emit

    @inline
    def span(address: int, size: int) -> None:
        """Prefetches every cache line of the `size` bytes at `address`."""
        line = address & -64
        while line < address + size:
            one_line(line)
            line += 64

    return one_line, tile, span


prefetch, prefetch_tile, prefetch_span = _make_prefetchers(3)
# For rows that come from main memory: a core can have more misses outstanding at L2 than at L1.
prefetch_l2, prefetch_tile_l2, prefetch_span_l2 = _make_prefetchers(2)


@intrinsic
def next_task(_: Context, queue: Type) -> tuple[Signature, Callable]:
    """Atomically takes the next task number from the counter that the threads of `launch.run` share."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        """Emits the atomic increment of the queue's counter, which gives its old value."""
        return builder.atomic_rmw(
            "add", context.make_array(queue)(context, builder, values[0]).data, _I64(1), "monotonic"
        )

    return types.int64(queue), emit


@inline
def store_tile(address: int, columns: int, lanes: int, low: Vector, high: Vector) -> None:
    """Stores `low` and `high` as the first and the last `lanes` of `columns` floats at `address`."""
    store(address, 0, lanes, low)
    store(address + 4 * (columns - lanes), 0, lanes, high)
