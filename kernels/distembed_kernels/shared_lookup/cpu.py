"""A row's words lie a panel's width apart. Those of one step are read singly and unpacked as one vector."""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from distembed_kernels.cpu import simd, threads
from distembed_kernels.panels import LANES, STEP, Layout

_TASK_IDS = 32
_I16, _I32, _I64 = map(ir.IntType, (16, 32, 64))
_INTS = ir.VectorType(_I32, STEP)


def lookup(packed: Tensor, ids: Tensor, layout: Layout, out: Tensor) -> None:
    (scales, words, zeros, _), base, count = layout.bounds, packed.data_ptr(), ids.numel()
    threads.run(
        _kernel(layout.bits),
        threads.count(count * layout.width),
        base + scales,
        base + words,
        0 if layout.symmetric else base + zeros,
        ids.data_ptr(),
        count,
        out.data_ptr(),
        layout.width,
        layout.group_size,
    )


@functools.cache
def _kernel(bits: int) -> Any:
    step_bytes = 2 * bits * LANES

    def read_rows(
        queue: np.ndarray,
        scales: int,
        words: int,
        zeros: int,
        ids: int,
        count: int,
        out: int,
        width: int,
        group_size: int,
    ) -> int:
        groups, panel_bytes = width // group_size, width // STEP * step_bytes
        while True:
            first = simd.next_task(queue) * _TASK_IDS
            if first >= count:
                return 0
            for position in range(first, min(first + _TASK_IDS, count)):
                panel, lane = divmod(simd.read(ids, position, np.int64), LANES)
                next_panel = simd.read(ids, min(position + 1, count - 1), np.int64) // LANES
                source, target = words + panel * panel_bytes + 2 * lane, out + 4 * position * width
                later = words + next_panel * panel_bytes
                for group in range(groups):
                    slot, next_slot = (
                        (panel * groups + group) * LANES + lane,
                        (next_panel * groups + group) * LANES,
                    )
                    simd.prefetch_l2(scales + 4 * next_slot)
                    scale, zero = simd.read(scales, slot, np.float32), np.float32(1 << (bits - 1))
                    if zeros:
                        simd.prefetch_l2(zeros + next_slot)
                        zero = np.float32(simd.read(zeros, slot, np.uint8))
                    for _ in range(group_size // STEP):
                        for byte in range(0, step_bytes, 64):
                            simd.prefetch_l2(later + byte)
                        simd.store(target, 0, STEP, (_codes(bits, source) - zero) * scale)
                        source, later, target = source + step_bytes, later + step_bytes, target + 4 * STEP

    read_rows.__qualname__ = f"read_rows_{bits}"  # names its symbols and its cache file
    return simd.jit(read_rows)


@intrinsic(prefer_literal=True)
def _codes(_: Any, bits: Any, address: Any) -> Any:
    """The codes of one step of the row whose first word is at `address`, as floats."""
    count, result = bits.literal_value, simd.Vector(STEP)
    starts = [code * count for code in range(STEP)]

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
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
