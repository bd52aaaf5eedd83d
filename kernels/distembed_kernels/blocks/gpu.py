"""`sum_blocks` in Triton. A program takes a span of one target's elements, so all widths share a launch."""

import numpy as np
import triton.language as tl
from torch import Tensor

from distembed_kernels import blocks as columns
from distembed_kernels.blocks import Blocks
from distembed_kernels.gpu.functions import aligned, search
from distembed_kernels.gpu.launch import cdiv, kernel, launch
from distembed_kernels.memory import Constants
from distembed_kernels.segments import prefix_sum

# Columns of the device's rectangles: a first block, then which blocks join it and its first program.
_TARGET, _TARGET_STRIDE, _ROWS, _WIDTH, _MEAN_BAG, _SOURCE, _SOURCE_STRIDE = map(
    tl.constexpr,
    (
        columns.TARGET,
        columns.TARGET_STRIDE,
        columns.ROWS,
        columns.WIDTH,
        columns.MEAN_BAG,
        columns.SOURCE,
        columns.SOURCE_STRIDE,
    ),
)
_BLOCK = tl.constexpr(7)
_FIRST_PROGRAM, _FIRST_BLOCK, _STOP_BLOCK, _RECTANGLE = map(tl.constexpr, range(4))
_TILE = tl.constexpr(512)  # vectors per program


def sum_blocks(source: Tensor, target: Tensor, blocks: Blocks, offsets: Tensor | None) -> None:
    """Implements `sum_blocks` in Triton: writes the sums of rectangles of `source` into `target`."""
    device, (constants, plan) = target.device, blocks.plan(_plan_launches)
    on_device, *rectangles = constants.on(device)
    for mine, (align, count, programs) in zip(rectangles, plan, strict=True):
        launch(_sum, (programs,), device, source, target, on_device, mine, count, offsets, ALIGN=align)


def _plan_launches(given: Blocks) -> tuple[Constants, list[tuple[int, int, int]]]:
    """Plans one launch for the target rectangles that are 16-byte aligned, and one for the rest.

    Returns the arrays that the kernel reads, and each launch's alignment, rectangle count and program count.
    """
    blocks = given.array
    first = np.flatnonzero(np.diff(blocks[:, _TARGET], prepend=-1))
    stop = np.append(first, len(blocks))[1:]
    places = blocks[:, [columns.SOURCE, columns.SOURCE_STRIDE, columns.TARGET, columns.TARGET_STRIDE]]
    ragged = np.logical_or.reduceat((places % 4).any(1) | (blocks[:, _WIDTH] % 4 != 0), first)
    arrays, plan = [blocks], []
    for align, mine in ((4, ~ragged), (1, ragged)):
        if mine.any():
            sizes = blocks[first[mine], _ROWS] * blocks[first[mine], _WIDTH]
            programs = prefix_sum(cdiv(sizes, align * _TILE.value))
            arrays.append(np.stack([programs[:-1], first[mine], stop[mine]], 1))
            plan.append((align, len(sizes), int(programs[-1])))
    return Constants(*arrays), plan


@kernel
def _sum(
    source: tl.tensor,
    target: tl.tensor,
    blocks: tl.tensor,  # [blocks, 7]
    rectangles: tl.tensor,  # [rectangles, 3]
    rectangle_count: tl.int32,
    offsets: tl.tensor | None,  # [bags + 1] for means
    ALIGN: tl.constexpr,
) -> None:
    """The kernel of `sum_blocks`: each program sums the source blocks for one span of a target rectangle."""
    program = tl.program_id(0)
    rectangle = (
        rectangles + search(rectangles + _FIRST_PROGRAM, _RECTANGLE, rectangle_count, program) * _RECTANGLE
    )
    first = tl.load(rectangle + _FIRST_BLOCK)
    shape = blocks + first * _BLOCK
    across = tl.load(shape + _WIDTH) // ALIGN
    vector = (program - tl.load(rectangle + _FIRST_PROGRAM)) * _TILE + tl.arange(0, _TILE)[:, None]
    row = vector // across
    column = (vector - row * across) * ALIGN + tl.arange(0, ALIGN)[None, :]
    valid = row < tl.load(shape + _ROWS)

    total = tl.full((_TILE, ALIGN), 0, tl.float32)
    for number in range(first, tl.load(rectangle + _STOP_BLOCK)):
        block = blocks + number * _BLOCK
        start = aligned(tl.load(block + _SOURCE), ALIGN) + row * aligned(
            tl.load(block + _SOURCE_STRIDE), ALIGN
        )
        total += tl.load(source + start + column, valid, 0)
    if offsets is not None:
        bag = tl.load(shape + _MEAN_BAG)
        if bag >= 0:
            length = tl.load(offsets + bag + row + 1, valid, 0) - tl.load(offsets + bag + row, valid, 0)
            total /= tl.maximum(length, 1).to(tl.float32)
    start = aligned(tl.load(shape + _TARGET), ALIGN) + row * aligned(tl.load(shape + _TARGET_STRIDE), ALIGN)
    tl.store(target + start + column, total, valid)
