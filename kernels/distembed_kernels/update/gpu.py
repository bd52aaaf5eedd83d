"""One sort for all tables, then for each kind of table a kernel in which a program owns a tile of rows.

No two programs touch one row, so only the marks need atomics. Nothing waits for the device.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from distembed_kernels.gpu import runs as gpu_runs
from distembed_kernels.gpu import tiling
from distembed_kernels.gpu.functions import FLOAT32
from distembed_kernels.gpu.launch import cdiv, constants, launch
from distembed_kernels.segments import DTYPES, describe
from distembed_kernels.update import rules
from distembed_kernels.update.gpu_rows import update_rows
from distembed_kernels.update.gpu_sum import (
    ADDRESS,
    FIRST_MOMENT,
    KIND,
    MARKS,
    ROW_IDS,
    SECOND_MOMENT,
    Group,
    groups,
    sum_long_runs,
)

_MOST_COLUMNS = 2048  # wider rows take a pass over their columns for each round of sums


def update(
    tables: Sequence[Tensor],
    firsts: Sequence[Tensor],
    seconds: Sequence[Tensor],
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    segments: Tensor,
    grad: Tensor,
    rule: int,
    hyper: Tensor,
    places: Tensor,
    row_ids: Sequence[Tensor],
    sums: Tensor | None,
    measure: int,
    runs: Sequence[Tensor],
    marks: Sequence[Tensor],
) -> None:
    device, count, needs = ids.device, ids.numel(), rules.NEEDS[rule]
    if any(rows.numel() and (rows.device != device or not rows.is_contiguous()) for rows in row_ids):
        raise ValueError(f"row_ids must be contiguous and on {device}")
    others = tuple(
        tuple(t.data_ptr() if t.numel() else 0 for t in kept) for kept in (firsts, seconds, row_ids, marks)
    )
    cut = () if sums is None else tuple((places.numpy()[:, rules.FIRST_SUM] >= 0).tolist())
    bags = segments.numpy().tobytes(), len(offsets) - 1, grad.numel()
    table_rows, kinds = _plan(describe(tables, device), others, needs, *bags, cut, measure > 0)
    if not count or not kinds:
        return

    if grad.data_ptr() % 16:
        grad = grad.clone()  # `sum_runs` relies on that alignment
    if runs:
        found = gpu_runs.Runs.from_list(runs)
    else:
        found = gpu_runs.sort(ids, offsets, weights, segments, [len(table) for table in tables], count)
    steering = constants(device, table_rows, hyper.float().numpy(), places.long().numpy())
    for group, any_cut in kinds:
        terms = sum_long_runs(found, grad, steering[0], group)
        options = _options(group.kind, rule, measure)
        grid = (min(cdiv(min(len(found.rows), group.rows), options["TILE"]), tiling.MOST_PROGRAMS),)
        row_sums = (sums, len(sums)) if sums is not None and any_cut else (None, 0)
        arguments = *steering, found.bounds, *group.span, found.rows, *row_sums, *terms
        launch(update_rows, grid, device, *arguments, **options)


@functools.lru_cache(maxsize=256)
def _plan(
    tables: tiling.Described,
    others: tuple[tuple[int, ...], ...],  # addresses of the firsts, the seconds, the row_ids and the marks
    needs: rules.Needs,
    segments: bytes,
    bags: int,
    size: int,
    cut: tuple[bool, ...],  # whether each table is cut by columns; nothing if none is
    measuring: bool,
) -> tuple[np.ndarray, list[tuple[Group, bool]]]:
    """The device's tables; and the launches, each with whether it has a table that is cut."""
    firsts, seconds, row_ids, marks = (found or (0,) * len(tables) for found in others)
    # A row and its state share a layout, so a table is as aligned as the worst of the three.
    worst = []
    for (start, *shape, dtype), first, second in zip(tables, firsts, seconds, strict=True):
        floats = math.gcd(first, second if needs.second else 0) // 4
        worst.append((math.gcd(start, floats * DTYPES[dtype].itemsize), *shape, dtype))
    described, found = groups(tuple(worst), segments, bags, size)
    described[:, ADDRESS] = [table[0] for table in tables]
    described[:, FIRST_MOMENT], described[:, SECOND_MOMENT], described[:, ROW_IDS] = firsts, seconds, row_ids
    described[:, MARKS] = marks
    is_cut = np.array(cut or [False] * len(tables), bool)
    launches = [(group, bool(is_cut[described[:, KIND] == group.span[0]].any())) for group in found]
    if measuring:
        described[~is_cut, KIND] = -1
    return described, [(group, any_cut) for group, any_cut in launches if any_cut or not measuring]


@functools.cache
def _options(kind: tiling.Kind, rule: int, measure: int) -> dict[str, int]:
    needs, wide = rules.NEEDS[rule], kind.columns > _MOST_COLUMNS
    # Two 16-byte loads of weights to a thread, from two rows at most: a row costs registers of its own too.
    columns, per_warp = min(kind.columns, _MOST_COLUMNS), 64 * max(kind.align, 4)
    warps = max(tiling.WARPS, columns // per_warp)
    options = kind.constants(columns, 2, warps)
    options["TILE"] = min(options["TILE"], warps * per_warp // columns)
    if wide or kind.dtype != FLOAT32.value:
        options["maxnreg"] = 255  # left to guess at occupancy, ptxas spills in some of these
    passes = [measure] if measure else [*range(1, 1 + needs.rounds * wide), 3]
    return options | {
        "RULE": rule,
        "FIRST": needs.first,
        "SECOND": needs.second,
        "ROW_SECOND": needs.row_second,
        "WIDE": wide,
        "PASSES": sum(1 << number for number in passes),
    }
