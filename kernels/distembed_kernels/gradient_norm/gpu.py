"""`gradient_norm` in Triton. It sums each row's gradients as the update does, then takes partial norms."""

import math

import triton.language as tl
from torch import Tensor

from distembed_kernels.gpu import tiling
from distembed_kernels.gpu.functions import aligned, next_tile, skip_range
from distembed_kernels.gpu.launch import cdiv, kernel, launch
from distembed_kernels.gpu.runs import Runs, sort_into_runs
from distembed_kernels.memory import Constants
from distembed_kernels.segments import Bags, Segments
from distembed_kernels.tables import Formats, TableShapes
from distembed_kernels.update.gpu_sum import Group, group_tables, sum_long_runs, sum_runs

_RUNS_PER_BAG, _MIN_PROGRAMS = 4, 16


def gradient_norm(tables: TableShapes, bags: Bags, grad: Tensor, order: float, runs: Runs | None) -> Tensor:
    """Implements `gradient_norm` in Triton: returns a partial norm per program. That vector has the same
    `order`-norm as all rows' gradients.
    """
    constants, plan, size = bags.segments.plan(_plan_launches, tables.formats)
    if not bags.ids.numel() or not plan:
        return grad.new_zeros(1)
    runs = runs or sort_into_runs(bags, tables)
    grad = grad.clone() if grad.data_ptr() % 16 else grad  # `sum_runs` relies on that alignment
    (kinds,), out, first = constants.on(grad.device), grad.new_empty(size), 0
    for group, programs, options in plan:
        terms = sum_long_runs(runs, grad, kinds, group)
        arguments = kinds, runs.bounds, *group.span, runs.rows, *terms, order, out, first
        traits = {"SQUARES": order == 2, "LARGEST": math.isinf(order)}
        launch(_norm, (programs,), grad.device, *arguments, **traits, **options)
        first += programs
    return out


def _plan_launches(
    segments: Segments, formats: bytes
) -> tuple[Constants, list[tuple[Group, int, dict[str, int]]], int]:
    """Plans a launch for each group of tables with the same dtype, padded width and alignment.

    Returns each table's group and width; each launch's group, program count and options; and the total
    program count. That count sets the order of the sum. It depends on `Segments.room` and not on the ids, so
    that a batch gives the same bits when a CUDA graph pads it.
    """
    (kinds, found), plan = group_tables(segments, Formats.from_bytes(formats)), []
    for group in found:
        tile = group.kind.for_gradients().options(128, 2)
        options = {name: tile[name] for name in ("BUFFER_ALIGN", "TILE", "COLUMNS", "num_warps")}
        options["maxnreg"] = 255  # left to guess at occupancy, ptxas spills
        programs = cdiv(_RUNS_PER_BAG * int(segments.room.sum()), tile["TILE"])
        plan.append((group, min(max(programs, _MIN_PROGRAMS), tiling.MAX_PROGRAMS), options))
    return kinds, plan, sum(programs for _, programs, _ in plan)


@kernel
def _norm(
    kinds: tl.tensor,  # see `gpu_sum.group_tables`
    bounds: tl.tensor,  # [tables + 1] each table's first run
    kind: tl.int32,
    first_table: tl.int32,
    table_count: tl.int32,
    run_rows: tl.tensor,  # [runs]
    starts: tl.tensor,  # [runs + 1] this and the next two are fields of `Runs`
    sources: tl.tensor,  # [entries]
    scales: tl.tensor | None,  # [entries]
    grad: tl.tensor,  # flat, laid out as the lookup's output
    pieces: tl.tensor,  # [slots, piece_stride] partial sums of long runs
    piece_stride: tl.int32,
    order: tl.float32,
    out: tl.tensor,  # [programs of all launches]
    first_out: tl.int32,
    SQUARES: tl.constexpr,
    LARGEST: tl.constexpr,
    BUFFER_ALIGN: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The kernel of `gradient_norm`: each program sums some rows' gradients and writes their norm."""
    bounds += first_table
    total = tl.full((TILE, COLUMNS), 0, tl.float32)
    cursor, end = tl.load(bounds) + tl.program_id(0) * TILE, tl.load(bounds + table_count)
    while cursor < end:
        index, stop, next_cursor = next_tile(bounds, table_count, cursor, TILE)
        table = kinds + 2 * (first_table + index)
        if tl.load(table) == kind:
            width = aligned(tl.load(table + 1).to(tl.int32), BUFFER_ALIGN)
            run = cursor + tl.arange(0, TILE)[:, None]
            valid = tl.load(run_rows + run, run < stop, -1) >= 0
            start = tl.load(starts + run, valid, 0)
            length = tl.load(starts + run + 1, valid, 0) - start
            for first_column in range(0, width, COLUMNS):
                column = first_column + tl.arange(0, COLUMNS)[None, :]
                inside = valid & (column < width)
                g = tl.abs(
                    sum_runs(sources, scales, grad, pieces, piece_stride, start, length, column, inside,
                             BUFFER_ALIGN, 2)
                )  # fmt: skip
                if LARGEST:
                    total = tl.where((g > total) | (g != g), g, total)
                else:
                    total += g * g if SQUARES else tl.exp2(order * tl.log2(g))
        else:
            next_cursor = skip_range(bounds, index, TILE)
        cursor = next_cursor
    if LARGEST:  # a maximum would pass over NaN
        norm = tl.max(total) + tl.sum(tl.where(total != total, total, 0))
    else:
        norm = tl.sqrt_rn(tl.sum(total)) if SQUARES else tl.exp2(tl.log2(tl.sum(total)) / order)
    tl.store(out + first_out + tl.program_id(0), norm)
