"""Sums each run as the update does. Every program writes the norm of the runs that it took."""

import functools
import math

import numpy as np
import triton.language as tl
from torch import Tensor

from distembed_kernels.gpu import runs as gpu_runs
from distembed_kernels.gpu import tiling
from distembed_kernels.gpu.functions import aligned, next_tile, skip_range
from distembed_kernels.gpu.launch import cdiv, constants, kernel, launch
from distembed_kernels.update.gpu_sum import (
    KIND,
    TABLE_COLUMNS,
    WIDTH,
    Group,
    groups,
    sum_long_runs,
    sum_runs,
)


def gradient_norm(
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    segments: Tensor,
    rows: list[int],
    widths: list[int],
    grad: Tensor,
    order: float,
    runs: list[Tensor],
) -> Tensor:
    table_rows, kinds = _plan(
        tuple(rows), tuple(widths), segments.numpy().tobytes(), len(offsets) - 1, len(grad)
    )
    if not len(ids) or not kinds:
        return grad.new_zeros(1)
    found = (
        gpu_runs.Runs.from_list(runs)
        if runs
        else gpu_runs.sort(ids, offsets, weights, segments, rows, len(ids))
    )
    grad = grad.clone() if grad.data_ptr() % 16 else grad  # `sum_runs` relies on that alignment
    (tables,) = constants(ids.device, table_rows)
    options = [group.kind.for_gradients().constants(128, 2) for group in kinds]
    programs = [
        min(cdiv(max(1, min(len(found.rows), group.rows)), each["TILE"]), tiling.MOST_PROGRAMS)
        for group, each in zip(kinds, options, strict=True)
    ]
    out, first = grad.new_empty(sum(programs)), 0
    for group, each, count in zip(kinds, options, programs, strict=True):
        terms = sum_long_runs(found, grad, tables, group)
        shape = {name: each[name] for name in ("BUFFER_ALIGN", "TILE", "COLUMNS", "num_warps")}
        shape["maxnreg"] = 255  # left to guess at occupancy, ptxas spills
        arguments = tables, found.bounds, *group.span, found.rows, *terms, order, out, first
        launch(
            _norm, (count,), ids.device, *arguments, SQUARES=order == 2, LARGEST=math.isinf(order), **shape
        )
        first += count
    return out


@functools.lru_cache(maxsize=256)
def _plan(
    rows: tuple[int, ...], widths: tuple[int, ...], segments: bytes, bags: int, size: int
) -> tuple[np.ndarray, list[Group]]:
    return groups(tuple((0, *shape, 0) for shape in zip(rows, widths, strict=True)), segments, bags, size)


@kernel
def _norm(
    tables: tl.tensor,
    bounds: tl.tensor,
    kind: tl.int32,
    first_table: tl.int32,
    table_count: tl.int32,
    run_rows: tl.tensor,
    starts: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor | None,
    grad: tl.tensor,
    pieces: tl.tensor,
    piece_stride: tl.int32,
    order: tl.float32,
    out: tl.tensor,
    first_out: tl.int32,
    SQUARES: tl.constexpr,
    LARGEST: tl.constexpr,
    BUFFER_ALIGN: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    bounds += first_table
    total = tl.full((TILE, COLUMNS), 0, tl.float32)
    cursor, end = tl.load(bounds) + tl.program_id(0) * TILE, tl.load(bounds + table_count)
    while cursor < end:
        index, stop, following = next_tile(bounds, table_count, cursor, TILE)
        table = tables + (first_table + index) * TABLE_COLUMNS
        if tl.load(table + KIND) == kind:
            width = aligned(tl.load(table + WIDTH).to(tl.int32), BUFFER_ALIGN)
            run = cursor + tl.arange(0, TILE)[:, None]
            live = tl.load(run_rows + run, run < stop, -1) >= 0
            start = tl.load(starts + run, live, 0)
            length = tl.load(starts + run + 1, live, 0) - start
            for first_column in range(0, width, COLUMNS):
                column = first_column + tl.arange(0, COLUMNS)[None, :]
                inside = live & (column < width)
                g = tl.abs(
                    sum_runs(sources, scales, grad, pieces, piece_stride, start, length, column, inside,
                             BUFFER_ALIGN, 2)
                )  # fmt: skip
                if LARGEST:
                    total = tl.where((g > total) | (g != g), g, total)
                else:
                    total += g * g if SQUARES else tl.exp2(order * tl.log2(g))
        else:
            following = skip_range(bounds, index, TILE)
        cursor = following
    if LARGEST:  # a maximum would pass over NaN
        norm = tl.max(total) + tl.sum(tl.where(total != total, total, 0))
    else:
        norm = tl.sqrt_rn(tl.sum(total)) if SQUARES else tl.exp2(tl.log2(tl.sum(total)) / order)
    tl.store(out + first_out + tl.program_id(0), norm)
