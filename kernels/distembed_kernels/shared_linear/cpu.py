"""`shared_linear` in Numba. The quantised matrix is stored in *panels* of 16 rows, one row per SIMD lane. A
*step* is 16 consecutive columns, whose codes are packed into 16-bit words.

Each column costs a mask, a conversion and a multiply-add, because two things are done to the input once
instead of to every code. A code is masked where it lies in its word, and its input is divided by the power of
two that a shift would have removed. And the zero point is applied per span of columns: Σ x·scale·(code −
zero) = scale·(Σ x·code − zero·Σ x).
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.types import Type
from numba.core.typing import Context, Signature
from numba.extending import intrinsic
from torch import Tensor

from distembed_kernels.cpu import launch, simd
from distembed_kernels.panels import LANES, STEP, Layout

_TILE = 4  # tokens that share one unpacking; their sums fill half of AVX2's registers
_TASK_TOKENS, _TASK_PANELS = 64, 32  # a task's inputs stay in L2 while its panels pass through L1
_SPAN = 128  # longer sums would lose digits when the zero point is subtracted
_AHEAD = 2048  # bytes of prefetch
_F32, _I8, _I16, _I32, _I64 = ir.FloatType(), *map(ir.IntType, (8, 16, 32, 64))
_FLOATS, _INTS = ir.VectorType(_F32, LANES), ir.VectorType(_I32, LANES)


def linear(packed: Tensor, x: Tensor, layout: Layout, out: Tensor) -> None:
    """Implements `shared_linear` on the CPU: writes `x` times the matrix's transpose to `out`."""
    x, span = x.float(), math.gcd(layout.group_size, _SPAN)
    inputs = x.view(-1, STEP) * _input_scales(layout.bits)
    sums = x.view(-1, span).sum(1)
    scales, words, zeros = (packed.data_ptr() + start for start in layout.bounds[:3])
    launch.run(
        _make_kernel(layout.bits),
        launch.thread_count(out.numel() * layout.width / 32),
        (scales, words, 0 if layout.symmetric else zeros),
        (inputs.data_ptr(), sums.data_ptr(), out.data_ptr()),
        (len(x), layout.rows, layout.width, layout.group_size, span),
    )


@functools.cache
def _input_scales(bits: int) -> Tensor:
    """Returns `2**-shift` for each column of a step, where `shift` is its code's bit offset in its word.

    Scaling the input by it saves shifting every code.
    """
    return torch.from_numpy(np.ldexp(np.float32(1), -(np.arange(STEP) * bits % 16)))


@functools.cache
def _make_kernel(bits: int) -> Callable[..., int]:
    """Returns the Numba kernel that multiplies inputs by a packed matrix of `bits`-bit codes."""

    def multiply(
        queue: np.ndarray, matrix: tuple[int, ...], operands: tuple[int, ...], sizes: tuple[int, ...]
    ) -> int:
        """Worker loop of `shared_linear`: computes the output for a block of tokens and rows per task."""
        scales, words, zeros = matrix
        inputs, sums, out = operands
        tokens, rows, width, group_size, span = sizes
        panels, groups, spans = -(-rows // LANES), width // group_size, width // span
        shape = (groups, group_size // span, span // STEP)
        blocks = -(-panels // _TASK_PANELS)
        while True:
            task = simd.next_task(queue)
            first_token, first_panel = task // blocks * _TASK_TOKENS, task % blocks * _TASK_PANELS
            if first_token >= tokens:
                return 0
            stop = min(first_token + _TASK_TOKENS, tokens)
            for panel in range(first_panel, min(first_panel + _TASK_PANELS, panels)):
                row, token = panel * LANES, first_token
                panel_addresses = (
                    scales + row * groups * 4,
                    words + row * width * bits // 8,
                    zeros + row * groups if zeros else 0,
                )
                while token < stop:
                    input_addresses = (inputs + token * width * 4, sums + token * spans * 4)
                    if token + _TILE <= stop:
                        for total in _dot(bits, _TILE, panel_addresses, input_addresses, shape):
                            simd.store(out + token * rows * 4, row, rows, total)
                            token += 1
                    else:
                        simd.store(
                            out + token * rows * 4,
                            row,
                            rows,
                            _dot(bits, 1, panel_addresses, input_addresses, shape)[0],
                        )
                        token += 1

    multiply.__qualname__ = f"multiply_{bits}"  # names its symbols and its cache file
    return simd.jit(multiply)


@intrinsic(prefer_literal=True)
def _dot(
    _: Context,
    bits: types.IntegerLiteral,
    tokens: types.IntegerLiteral,
    panel_addresses: Type,
    input_addresses: Type,
    loop_counts: Type,
) -> tuple[Signature, Callable]:
    """Returns the dot products of a panel's 16 quantised rows with each of `tokens` consecutive inputs."""
    result = types.UniTuple(simd.Vector(LANES), tokens.literal_value)

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        """Emits the dot products through `_emit_dot`, and packs them in a tuple with a vector per token."""
        unpacked = (cgutils.unpack_tuple(builder, value) for value in values[2:])
        totals = _emit_dot(builder, bits.literal_value, tokens.literal_value, *unpacked)
        return context.make_tuple(builder, result, totals)

    return result(bits, tokens, panel_addresses, input_addresses, loop_counts), emit


def _emit_dot(
    builder: ir.IRBuilder,
    bits: int,
    tokens: int,
    panel_addresses: Sequence[ir.Value],
    input_addresses: Sequence[ir.Value],
    loop_counts: Sequence[ir.Value],
) -> list[ir.Value]:
    """Emits the dot products of a panel's 16 quantised rows with `tokens` inputs, and returns a vector per
    token. Python's loops are unrolled; each `for_range` stays a loop.
    """
    (scales, words, zeros), (inputs, sums), (groups, group_spans, span_steps) = (
        panel_addresses,
        input_addresses,
        loop_counts,
    )
    spans = builder.mul(groups, group_spans)
    steps = builder.mul(spans, span_steps)

    def flat_index(outer: ir.Value, size: ir.Value, inner: ir.Value) -> ir.Value:
        """Emits the flat index `outer * size + inner`."""
        return builder.add(builder.mul(outer, size), inner)

    def load_broadcast(address: ir.Value, index: ir.Value) -> ir.Value:
        """Emits a load of one float32, broadcast to every lane."""
        return simd.splat(builder, builder.load(simd.pointer(builder, address, index, _F32)), LANES)

    def accumulate(slot: ir.Value, left: ir.Value, right: ir.Value) -> None:
        """Emits `slot += left * right`."""
        name = f"llvm.fmuladd.v{LANES}f32"
        builder.store(simd.call(builder, name, _FLOATS, left, right, builder.load(slot)), slot)

    def zeroed_accumulators(count: int) -> list[ir.Value]:
        """Emits `count` vector accumulators, set to zero."""
        return [cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in range(count)]

    totals = zeroed_accumulators(tokens)
    with cgutils.for_range(builder, groups) as group:
        scale = _load_lanes(builder, scales, group.index, _F32)
        zero = cgutils.alloca_once_value(builder, _FLOATS([2.0 ** (bits - 1)] * LANES))
        with builder.if_then(builder.icmp_signed("!=", zeros, _I64(0))):
            builder.store(builder.uitofp(_load_lanes(builder, zeros, group.index, _I8), _FLOATS), zero)
        with cgutils.for_range(builder, group_spans) as within:
            span = flat_index(group.index, group_spans, within.index)
            # A lone token alternates between sums, or each multiply-add would wait for the last.
            parts = [zeroed_accumulators(2 if tokens == 1 else 1) for _ in range(tokens)]
            with cgutils.for_range(builder, span_steps) as inside:
                step = flat_index(span, span_steps, inside.index)
                for column, codes in enumerate(_load_codes(builder, words, step, bits)):
                    for token, slots in enumerate(parts):
                        index = flat_index(flat_index(_I64(token), steps, step), _I64(STEP), _I64(column))
                        accumulate(slots[column % len(slots)], codes, load_broadcast(inputs, index))
            for token, slots in enumerate(parts):
                accumulate(
                    slots[0],
                    builder.fneg(builder.load(zero)),
                    load_broadcast(sums, flat_index(_I64(token), spans, span)),
                )
                accumulate(totals[token], scale, functools.reduce(builder.fadd, map(builder.load, slots)))
    return [builder.load(total) for total in totals]


def _load_codes(builder: ir.IRBuilder, words: ir.Value, step: ir.Value, bits: int) -> Iterator[ir.Value]:
    """Emits the loads of one step of a panel, and yields each column's 16 codes as a float32 vector.

    The codes are masked but not shifted, so each is still multiplied by `2**(its bit offset in its word)`.
    """
    size = bits * LANES * 2
    start = builder.add(words, builder.mul(step, _I64(size)))
    for line in range(0, size, 64):
        ahead = simd.pointer(builder, start, _I64(_AHEAD + line), _I8)
        simd.call(builder, "llvm.prefetch.p0", ir.VoidType(), ahead, _I32(0), _I32(3), _I32(1))

    @functools.cache
    def load_word(number: int) -> ir.Value:
        """Emits a load of the step's 16-bit word `number` for each of the panel's rows, as int32."""
        return builder.zext(_load_lanes(builder, start, _I64(number), _I16), _INTS)

    for column in range(STEP):
        number, shift = divmod(column * bits, 16)
        value = load_word(number)
        if shift + bits > 16:
            value = builder.or_(value, builder.shl(load_word(number + 1), _INTS([16] * LANES)))
        yield builder.sitofp(builder.and_(value, _INTS([(2**bits - 1) << shift] * LANES)), _FLOATS)


def _load_lanes(builder: ir.IRBuilder, address: ir.Value, index: ir.Value, element: ir.Type) -> ir.Value:
    """Emits a load of vector number `index`, of `LANES` elements, from the array at `address`."""
    first = builder.mul(index, _I64(LANES))
    return builder.load(
        simd.pointer(builder, address, first, element, ir.VectorType(element, LANES)), align=1
    )
