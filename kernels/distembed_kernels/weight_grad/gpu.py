"""A program takes a tile of ids, whatever their bags, and forms each one's dot product."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from distembed_kernels.gpu import entries as gpu_entries
from distembed_kernels.gpu import tiling
from distembed_kernels.gpu.functions import aligned, load_floats, next_tile, pointer
from distembed_kernels.gpu.launch import cdiv, constants, kernel, launch
from distembed_kernels.gpu.tiling import ADDRESS, FIRST, FIRST_KEY, LINE, ROWS, TABLE, WIDTH
from distembed_kernels.segments import describe


def weight_grad(
    tables: Sequence[Tensor], ids: Tensor, offsets: Tensor, segments: Tensor, grad: Tensor
) -> Tensor:
    device, out = ids.device, torch.zeros_like(ids, dtype=torch.float32)
    walk, kinds = _plan(describe(tables, device), segments.numpy().tobytes(), len(offsets) - 1, grad.numel())
    found = gpu_entries.expand(walk, ids, offsets, scales=True, positions=True)
    lines, first_bags = constants(device, walk.lines, np.append(walk.lines[:, FIRST], walk.bags))
    bounds = found.starts[first_bags].clamp_(max=len(ids))
    fields = (found.keys, found.sources, found.scales, found.positions)
    first = 0
    for kind, count in kinds.items():
        options = kind.constants(max(128, 32 * kind.align), 4)
        grid = (min(cdiv(len(ids), options["TILE"]), tiling.MOST_PROGRAMS),)
        launch(_dot, grid, device, lines, bounds, first, count, *fields, grad, out, **options)
        first += count
    return out


@functools.lru_cache(maxsize=256)
def _plan(
    tables: tiling.Described, segments: bytes, bags: int, size: int
) -> tuple[gpu_entries.Walk, dict[tiling.Kind, int]]:
    groups = tiling.group(tables, segments, bags, size)
    lines = tiling.joined(groups)
    walk = gpu_entries.walk(lines, lines[:, TABLE], np.array([table[1] for table in tables], np.int64))
    return walk, {kind: len(mine) for kind, mine in groups.items()}


@kernel
def _dot(
    lines: tl.tensor,
    bounds: tl.tensor,  # each line's first entry
    first_line: tl.int32,
    line_count: tl.int32,
    keys: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    positions: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    DTYPE: tl.constexpr,
    ALIGN: tl.constexpr,
    BUFFER_ALIGN: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    bounds += first_line
    cursor, end = tl.load(bounds) + tl.program_id(0) * TILE, tl.load(bounds + line_count)
    while cursor < end:
        index, stop, following = next_tile(bounds, line_count, cursor, TILE)
        line = lines + (first_line + index) * LINE
        table = pointer(tl.load(line + ADDRESS), DTYPE, ALIGN)
        width = aligned(tl.load(line + WIDTH).to(tl.int32), ALIGN)
        entry = cursor + tl.arange(0, TILE)[:, None]
        row = tl.load(keys + entry, entry < stop, 0) - tl.load(line + FIRST_KEY)
        good = (entry < stop) & (row < tl.load(line + ROWS))
        source = aligned(tl.load(sources + entry, entry < stop, 0), BUFFER_ALIGN)
        total = tl.full((TILE, COLUMNS), 0, tl.float32)
        for first_column in range(0, width, COLUMNS):
            column = first_column + tl.arange(0, COLUMNS)[None, :]
            mask = good & (column < width)
            gradient = tl.load(grad + source + column, mask, 0)
            total += load_floats(table + row * width + column, mask) * gradient
        product = tl.sum(total, 1, keep_dims=True) * tl.load(scales + entry, good, 0)
        tl.store(out + tl.load(positions + entry, good, 0), product, good)
        cursor = following
