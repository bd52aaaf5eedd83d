"""A program pools a tile of bags side by side, with several ids of each in flight.

Bags longer than LONG would hold their tile up. They go on a list instead, and a second kernel gives each
one a large program per slice of columns. Either way a bag's sum depends on that bag alone.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from distembed_kernels.gpu import tiling
from distembed_kernels.gpu.functions import aligned, bag_bounds, count_faults, load_floats, pointer, search
from distembed_kernels.gpu.launch import cdiv, constants, kernel, launch
from distembed_kernels.gpu.tiling import (
    ADDRESS,
    BAGS,
    FIRST,
    FIRST_BAG,
    LINE,
    MEAN,
    ROWS,
    START,
    STRIDE,
    WIDTH,
)
from distembed_kernels.segments import describe, prefix_sum

LONG = tl.constexpr(256)


def lookup(
    tables: Sequence[Tensor],
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    segments: Tensor,
    out: Tensor,
) -> Tensor:
    device, bags, id_count, size = ids.device, offsets.numel() - 1, ids.numel(), out.numel()
    plan = _plan(describe(tables, device), segments.numpy().tobytes(), bags, size, id_count <= bags)
    counts = torch.zeros(1 + len(plan), dtype=torch.int64, device=device)  # faults, then long bags by launch
    long_bags = torch.empty(bags, dtype=torch.int64, device=device)
    for number, (lines, grid, short, slices, long) in enumerate(plan, 1):
        shared = (*constants(device, lines), len(lines), ids, id_count, offsets, weights, out)
        launch(_pool, grid, device, *shared, counts, number, long_bags, **short)
        grid = (min(id_count // (LONG.value + 1), 512), slices)
        launch(_pool_long, grid, device, *shared, counts, number, long_bags, **long)
    return counts[:1]


@functools.lru_cache(maxsize=256)
def _plan(
    tables: tiling.Described, segments: bytes, bags: int, size: int, one_hot: bool
) -> list[tuple[np.ndarray, tuple[int, int], dict[str, int], int, dict[str, int]]]:
    plan = []
    for kind, lines in tiling.group(tables, segments, bags, size).items():
        # With one id to a bag, only more bags can put more rows in flight.
        short = kind.constants(max(128, 32 * kind.align), 4 if one_hot else 2)
        short["DEPTH"] = 1 if one_hot else 4
        long = kind.constants(max(16, 4 * kind.align), 8, warps=8)  # slices of 64 bytes, a DRAM burst
        first = prefix_sum(cdiv(lines[:, BAGS], short["TILE"]))
        lines[:, FIRST] = first[:-1] * short["TILE"]
        width = int(lines[:, WIDTH].max())
        grid = (int(first[-1]), cdiv(width, short["COLUMNS"]))
        plan.append((lines, grid, short, cdiv(width, long["COLUMNS"]), long))
    return plan


@kernel
def _pool(
    lines: tl.tensor,
    line_count: tl.int32,
    ids: tl.tensor,
    id_count: tl.int64,
    offsets: tl.tensor,
    weights: tl.tensor | None,
    out: tl.tensor,
    counts: tl.tensor,
    number: tl.int32,
    long_bags: tl.tensor,
    DTYPE: tl.constexpr,
    ALIGN: tl.constexpr,
    BUFFER_ALIGN: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * TILE
    line = lines + search(lines + FIRST, LINE, line_count, first) * LINE
    table, rows = pointer(tl.load(line + ADDRESS), DTYPE, ALIGN), tl.load(line + ROWS)
    width = aligned(tl.load(line + WIDTH).to(tl.int32), ALIGN)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    lane = first + tl.arange(0, TILE)[:, None]
    bag = lane - tl.load(line + FIRST)
    live = bag < tl.load(line + BAGS)
    start, whole_length, bad = bag_bounds(offsets + tl.load(line + FIRST_BAG) + bag, live, id_count)
    long = whole_length > LONG
    length = tl.where(long, 0, whole_length).to(tl.int32)
    longest = tl.max(tl.minimum(whole_length, LONG + 1).to(tl.int32))
    if longest > LONG:
        if tl.program_id(1) == 0:
            place = tl.atomic_add(counts + number + length * 0, 1, long, sem="relaxed")
            tl.store(long_bags + place, lane, long)
        longest = tl.max(length)

    total = tl.full((TILE, COLUMNS), 0, tl.float32)
    faults = bad.to(tl.int32)
    for step in range(0, longest, DEPTH):
        # Three passes, so that all the loads of one are issued before the next waits for any.
        named = ()  # type: tuple
        for k in tl.static_range(DEPTH):
            named += (tl.load(ids + start + (step + k), step + k < length, -1).to(tl.int64),)
        terms = ()  # type: tuple
        for k in tl.static_range(DEPTH):
            good = (named[k] >= 0) & (named[k] < rows)
            faults += ((step + k < length) & ~good).to(tl.int32)
            weight = 1.0 if weights is None else tl.load(weights + start + (step + k), good, 0)
            terms += (weight, load_floats(table + named[k] * width + column, good & (column < width)))
        for k in tl.static_range(DEPTH):
            total = tl.fma(terms[2 * k], terms[2 * k + 1], total)

    if tl.load(line + MEAN) != 0:
        total /= tl.maximum(length, 1).to(tl.float32)
    target = aligned(tl.load(line + START), BUFFER_ALIGN) + bag * aligned(
        tl.load(line + STRIDE), BUFFER_ALIGN
    )
    tl.store(out + target + column, total, live & ~long & (column < width))
    if tl.program_id(1) == 0:
        count_faults(counts, faults)


@kernel
def _pool_long(
    lines: tl.tensor,
    line_count: tl.int32,
    ids: tl.tensor,
    id_count: tl.int64,
    offsets: tl.tensor,
    weights: tl.tensor | None,
    out: tl.tensor,
    counts: tl.tensor,
    number: tl.int32,
    long_bags: tl.tensor,
    DTYPE: tl.constexpr,
    ALIGN: tl.constexpr,
    BUFFER_ALIGN: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    for place in range(tl.program_id(0), tl.load(counts + number), tl.num_programs(0)):
        lane = tl.load(long_bags + place)
        line = lines + search(lines + FIRST, LINE, line_count, lane) * LINE
        table, rows = pointer(tl.load(line + ADDRESS), DTYPE, ALIGN), tl.load(line + ROWS)
        width = aligned(tl.load(line + WIDTH).to(tl.int32), ALIGN)
        bag = lane - tl.load(line + FIRST)
        start, length, _ = bag_bounds(offsets + tl.load(line + FIRST_BAG) + bag, bag >= 0, id_count)
        stop = start + length

        total = tl.full((TILE, COLUMNS), 0, tl.float32)
        faults = tl.full((TILE, 1), 0, tl.int32)
        position = start + tl.arange(0, TILE)[:, None]
        following = tl.load(ids + position, position < stop, -1)
        for _step in range(start, stop, TILE):
            # Few programs run, so nothing else would hide the wait for the next ids.
            named, following = (
                following.to(tl.int64),
                tl.load(ids + position + TILE, position + TILE < stop, -1),
            )
            good = (named >= 0) & (named < rows)
            faults += ((position < stop) & ~good).to(tl.int32)
            weight = 1.0 if weights is None else tl.load(weights + position, good, 0)
            total += weight * load_floats(table + named * width + column, good & (column < width))
            position += TILE

        pooled = tl.sum(total, 0) / tl.where(tl.load(line + MEAN) != 0, length, 1).to(tl.float32)
        tl.store(out + tl.load(line + START) + bag * tl.load(line + STRIDE) + column, pooled, column < width)
        if tl.program_id(1) == 0:
            count_faults(counts, faults)
