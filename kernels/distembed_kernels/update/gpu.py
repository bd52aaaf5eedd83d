"""`update` in Triton: one sort for all tables, then a kernel for each *kind* of table, which is its dtype,
padded width and alignment.

A program owns a tile of rows, so only the bitmap of changed rows needs atomics. Nothing waits for the device.
"""

import functools
from typing import NamedTuple

from torch import Tensor

from distembed_kernels.gpu import tiling
from distembed_kernels.gpu.functions import FLOAT32
from distembed_kernels.gpu.launch import cdiv, launch
from distembed_kernels.gpu.runs import Runs, runs_of_distinct_ids, sort_into_runs
from distembed_kernels.memory import Constants
from distembed_kernels.segments import Bags, Segments
from distembed_kernels.tables import Formats, Tables, TableShapes
from distembed_kernels.update import NewStep, RowSums, StepState, check_state, rules
from distembed_kernels.update.gpu_count import count_step, counting_arguments
from distembed_kernels.update.gpu_rows import update_rows
from distembed_kernels.update.gpu_sum import Group, group_tables, sum_long_runs

_MAX_COLUMNS = 2048  # wider rows take a pass over their columns for each round of sums
# The most registers that a thread may use if a multiprocessor is to hold 28 warps, or 20, of its 64.
_REGISTERS_FOR_28_WARPS, _REGISTERS_FOR_20_WARPS = 72, 96


class _Plan(NamedTuple):
    kinds: Constants  # [tables, 2] each table's group number, or -1, and its width
    groups: list[Group]
    row_second: bool


def _plan_update(segments: Segments, formats: bytes, rule: int) -> _Plan:
    """Checks the tables' optimizer state, and groups the tables that can share a launch of the update."""
    tables = Formats.from_bytes(formats)
    row_second = check_state(segments, tables, rule)
    return _Plan(*group_tables(segments, tables), row_second)


def sort_runs(bags: Bags, tables: TableShapes, distinct: bool) -> Runs:
    """Implements `sort_runs` in Triton: groups the ids by row, with no sort if they are `distinct`."""
    return runs_of_distinct_ids(bags, tables) if distinct else sort_into_runs(bags, tables)


def update(
    tables: Tables,
    bags: Bags,
    grad: Tensor,
    rule: int,
    state: StepState | None,
    new_step: NewStep | None,
    runs: Runs | None,
    sums: RowSums | None,
    measure: int,
) -> None:
    """Implements `update` in Triton: sums each row's gradients and applies the optimizer `rule`."""
    device, plan = tables.device, bags.segments.plan(_plan_update, tables.formats, rule)
    if not bags.ids.numel() or not plan.groups:
        if state is not None and new_step is not None:
            count_step(state, rule, new_step)
        return
    if grad.data_ptr() % 16:
        grad = grad.clone()  # `sum_runs` relies on that alignment
    runs = runs or sort_into_runs(bags, tables)
    counting = (
        counting_arguments(state, rule, new_step) if state is not None and new_step is not None else None
    )
    (kinds,) = plan.kinds.on(device)
    steps = (None, None) if state is None else (state.hyper, state.counts)
    row_sums = (
        (None, None, 0) if sums is None else (sums.values, *sums.first_rows.on(device), len(sums.values))
    )
    for group in plan.groups:
        terms, counting = sum_long_runs(runs, grad, kinds, group, counting), None
        options = _update_options(group.kind, rule, plan.row_second, measure)
        max_runs = min(runs.rows.numel(), tables.total_rows)
        grid = (min(cdiv(max_runs, options["TILE"]), tiling.MAX_PROGRAMS),)
        arguments = tables.on_device, kinds, *steps, runs.bounds, *group.span, runs.rows, *row_sums, *terms
        launch(update_rows, grid, device, *arguments, **options)


def _tile_options(kind: tiling.Kind, has_moment: bool) -> dict[str, int]:
    """Returns the tile shape and warp count of `update_rows`, for tables of this kind.

    A thread takes up to four or eight weights, from one or two rows.
    """
    columns = min(kind.columns, _MAX_COLUMNS)
    takes_eight = (
        kind.align == 8  # one 16-byte load of half precision
        or columns > 512  # four would need too many warps
        # Moments, rounding noise, unaligned loads and sums across warps each need the other four's registers.
        or (kind.align == 4 and kind.dtype == FLOAT32.value and not has_moment and columns <= 128)
    )
    per_warp = 32 * (8 if takes_eight else 4)
    warps = max(tiling.WARPS, columns // per_warp)
    rows_side_by_side = max(32 * warps * kind.align // columns, 1)
    tile = min(2 * rows_side_by_side, warps * per_warp // columns)
    return kind.options(columns, 1, warps) | {"TILE": tile}


@functools.cache
def _update_options(kind: tiling.Kind, rule: int, has_rowwise_moment: bool, measure: int) -> dict[str, int]:
    """Returns the constexpr arguments and launch options of `update_rows`; see `update` for `measure`."""
    needs, wide = rules.NEEDS[rule], kind.columns > _MAX_COLUMNS
    options = _tile_options(kind, needs.first or needs.second)
    # Left to guess at an occupancy, ptxas spills to reach it.
    if not 16 <= kind.columns <= 512:
        options["maxnreg"] = 255
    elif needs.first and (needs.second or needs.row_second):
        options["maxnreg"] = _REGISTERS_FOR_20_WARPS
    else:
        options["maxnreg"] = _REGISTERS_FOR_28_WARPS
    passes = [measure] if measure else [*range(1, 1 + needs.rounds * wide), 3]
    return options | {
        "RULE": rule,
        "FIRST": needs.first,
        "SECOND": needs.second,
        "ROW_SECOND": has_rowwise_moment,
        "WIDE": wide,
        "PASSES": sum(1 << number for number in passes),
    }
