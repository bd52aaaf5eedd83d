"""`shared_lookup` in Numba. A *step* is 16 consecutive quantised codes of a row, packed into 16-bit words.
Those are interleaved with 15 other rows' words, so they are read singly and unpacked as one vector.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.types import Type
from numba.core.typing import Context, Signature
from numba.extending import intrinsic
from torch import Tensor

from distembed_kernels.cpu import launch, simd
from distembed_kernels.panels import LANES, STEP, Layout

# Rows, width and group size; then where the scales, words and zero points (0 for none) start.
Sizes = tuple[int, ...]

_TASK_IDS = 32
_I16, _I32, _I64 = map(ir.IntType, (16, 32, 64))
_INTS = ir.VectorType(_I32, STEP)


def lookup(packed: Tensor, ids: Tensor, layout: Layout, out: Tensor) -> None:
    """Implements `shared_lookup` on the CPU: dequantises the rows `ids` into `out` [ids, width]."""
    count = ids.numel()
    addresses = packed.data_ptr(), ids.data_ptr(), out.data_ptr()
    launch.run(
        _make_kernels(layout.bits)[0],
        launch.thread_count(count * layout.width),
        *addresses,
        count,
        _sizes(layout),
    )


def few_ids_reader(layout: Layout) -> Callable[[Tensor, Tensor], Tensor | None]:
    """Returns a fast path `(packed, ids) -> rows` for CPU lookups of a few ids, as in token decoding.

    It costs as little Python as torch's own lookup. It returns None unless the ids, of any shape, are few,
    contiguous, int64 and in range; the caller then uses the op, which raises any error.
    """
    read, sizes, width, size = (
        _make_kernels(layout.bits)[1],
        _sizes(layout),
        layout.width,
        (layout.bounds[-1],),
    )
    new_rows = torch.empty(0, dtype=torch.float32, device="cpu").new_empty
    long, byte = torch.int64, torch.uint8

    def read_few(packed: Tensor, ids: Tensor) -> Tensor | None:
        """Returns the dequantised rows of a few ids, or None if the full op must handle the call."""
        count = ids.numel()
        if count > _TASK_IDS or ids.dtype is not long or not ids.is_contiguous():
            return None
        if (
            packed.shape != size
            or packed.dtype is not byte
            or not packed.is_cpu
            or not packed.is_contiguous()
        ):
            return None
        out = new_rows(*ids.shape, width)  # a tuple would take torch several microseconds to parse
        return out if read(packed.data_ptr(), ids.data_ptr(), out.data_ptr(), count, *sizes) else None

    return read_few


def _sizes(layout: Layout) -> Sizes:
    """Returns the matrix's rows, width and group size, and where its scales, codes and zeros start."""
    scales, words, zeros, _ = layout.bounds
    return layout.rows, layout.width, layout.group_size, scales, words, 0 if layout.symmetric else zeros


@functools.cache
def _make_kernels(bits: int) -> tuple[Callable[..., int], Callable[..., bool]]:
    """Returns two Numba kernels that dequantise rows of `bits`-bit codes: a threaded one for many ids, and
    one for a few ids, which also checks their range.
    """
    step_bytes = 2 * bits * LANES

    def read_span(packed: int, ids: int, out: int, first: int, last: int, sizes: Sizes) -> None:
        """Dequantises the rows of `ids[first:last]` into `out`. The first three arguments are addresses."""
        _, width, group_size, scales_at, words_at, zeros_at = sizes
        scales, words, zeros = packed + scales_at, packed + words_at, packed + zeros_at
        groups, panel_bytes = width // group_size, width // STEP * step_bytes
        for position in range(first, last):
            panel, lane = divmod(simd.read(ids, position, np.int64), LANES)
            next_panel = simd.read(ids, min(position + 1, last - 1), np.int64) // LANES
            source, target = words + panel * panel_bytes + 2 * lane, out + 4 * position * width
            later = words + next_panel * panel_bytes
            if position == first:  # no earlier row has asked for this one
                simd.prefetch_span(scales + 4 * panel * groups * LANES, 4 * groups * LANES)
                simd.prefetch_span(words + panel * panel_bytes, panel_bytes)
            for group in range(groups):
                slot = (panel * groups + group) * LANES + lane
                next_slot = (next_panel * groups + group) * LANES
                simd.prefetch_l2(scales + 4 * next_slot)
                scale, zero = simd.read(scales, slot, np.float32), np.float32(1 << (bits - 1))
                if zeros_at:
                    simd.prefetch_l2(zeros + next_slot)
                    zero = np.float32(simd.read(zeros, slot, np.uint8))
                for _ in range(group_size // STEP):
                    for byte in range(0, step_bytes, 64):
                        simd.prefetch_l2(later + byte)
                    simd.store(target, 0, STEP, (_load_codes(bits, source) - zero) * scale)
                    source, later, target = source + step_bytes, later + step_bytes, target + 4 * STEP

    def read_rows(queue: np.ndarray, packed: int, ids: int, out: int, count: int, sizes: Sizes) -> int:
        """Worker loop of `shared_lookup`: dequantises the rows of `_TASK_IDS` ids per task."""
        while True:
            first = simd.next_task(queue) * _TASK_IDS
            if first >= count:
                return 0
            read_span(packed, ids, out, first, min(first + _TASK_IDS, count), sizes)

    def read_few(packed: int, ids: int, out: int, count: int, *sizes: int) -> bool:
        """Dequantises the rows of `count` ids on this thread, or returns False if any is out of range."""
        for position in range(count):
            if not 0 <= simd.read(ids, position, np.int64) < sizes[0]:
                return False
        read_span(packed, ids, out, 0, count, sizes)
        return True

    for function in read_span, read_rows, read_few:
        function.__qualname__ = f"{function.__name__}_{bits}"  # names its symbols and its cache file
    simd.helper(read_span)
    return simd.jit(read_rows), simd.jit(read_few)


@intrinsic(prefer_literal=True)
def _load_codes(_: Context, bits: types.IntegerLiteral, address: Type) -> tuple[Signature, Callable]:
    """Returns, as float32 lanes, the 16 codes of the step whose first word is at `address`."""
    count, result = bits.literal_value, simd.Vector(STEP)
    starts = [code * count for code in range(STEP)]

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        """Emits the LLVM IR that loads a row's next words and unpacks them into 16 codes."""
        words = _INTS(None)
        for number in range(count):
            word = builder.load(simd.pointer(builder, values[1], _I64(number * LANES), _I16), align=2)
            words = builder.insert_element(words, builder.zext(word, _I32), _I32(number))
        pairs = builder.shuffle_vector(words, words, _INTS([start // 16 for start in starts]))
        if 16 % count:  # a code may straddle two words
            upper = builder.shuffle_vector(words, words, _INTS([start // 16 + 1 for start in starts]))
            pairs = builder.or_(pairs, builder.shl(upper, _INTS([16] * STEP)))
        shifted = builder.lshr(pairs, _INTS([start % 16 for start in starts]))
        codes = builder.and_(shifted, _INTS([(1 << count) - 1] * STEP))
        return builder.sitofp(codes, context.get_value_type(result))

    return result(bits, types.int64), emit
