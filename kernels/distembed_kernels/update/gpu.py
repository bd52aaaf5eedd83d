"""One sort for all tables, then for each kind of table a kernel in which a program owns a tile of rows.

No two programs touch one row, so there are no atomics and no races. Nothing waits for the device.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from distembed_kernels import entries, tiling
from distembed_kernels.device import FLOAT32
from distembed_kernels.launch import cdiv, launch, upload
from distembed_kernels.segments import DTYPES, describe
from distembed_kernels.update import rules
from distembed_kernels.update.gpu_rows import WIDTH, update_rows
from distembed_kernels.update.gpu_sum import LONG, arrange, sum_pieces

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
) -> None:
    device, count, needs = ids.device, ids.numel(), rules.NEEDS[rule]
    if any(rows.numel() and (rows.device != device or not rows.is_contiguous()) for rows in row_ids):
        raise ValueError(f"row_ids must be contiguous and on {device}")
    others = tuple(
        tuple(t.data_ptr() if t.numel() else 0 for t in kept) for kept in (firsts, seconds, row_ids)
    )
    content = segments.numpy().tobytes()
    walk, kinds, described = _plan(
        describe(tables, device), others, needs, content, len(offsets) - 1, grad.numel()
    )
    if not count or not kinds:
        return

    if grad.data_ptr() % 16:
        grad = grad.clone()  # `sum_runs` relies on that alignment
    scaled = weights is not None or bool(walk.lines[:, tiling.MEAN].any())
    found = entries.expand(walk, ids, offsets, weights, sources=True, scales=scaled, bags=sums is not None)
    keys, order, run, bounds = entries.sort(walk, found)
    starts, run_keys, run_bags, sources, scales = (
        None if like is None else torch.empty_like(like)
        for like in (run, keys, found.bags, found.sources, found.scales)
    )
    arguments = (keys, order, run, count + 1, found.sources, found.scales, found.bags)
    grid = (cdiv(count + 1, entries.BLOCK.value),)
    launch(arrange, grid, device, *arguments, starts, run_keys, run_bags, sources, scales)

    widths = upload(described[:, WIDTH], device)
    steering = (upload(described, device), upload(hyper.float(), device), upload(places.long(), device))
    slots, first = count // LONG.value, 0
    for kind, (table_count, rows, width) in kinds.items():
        stride = cdiv(width, 4) * 4
        terms = (starts, sources, scales, grad, grad.new_empty(max(slots, 1), stride), stride)
        options = kind._replace(align=kind.buffer_align).constants(128, 4, warps=4)
        del options["DTYPE"], options["ALIGN"]
        tiles = (slots, cdiv(width, options["COLUMNS"]))
        launch(sum_pieces, tiles, device, run, bounds, widths, first, table_count, *terms, **options)

        options = _options(kind, rule, measure, sums is not None)
        grid = (min(cdiv(min(count, rows), options["TILE"]), tiling.MOST_PROGRAMS),)
        runs = (bounds, first, table_count, run_keys, run_bags)
        launch(update_rows, grid, device, *steering, *runs, sums, *terms, **options)
        first += table_count


@functools.lru_cache(maxsize=256)
def _plan(
    tables: tiling.Described,
    others: tuple[tuple[int, ...], ...],  # addresses of the firsts, the seconds and the row_ids
    needs: rules.Needs,
    segments: bytes,
    bags: int,
    size: int,
) -> tuple[entries.Walk, dict[tiling.Kind, tuple[int, int, int]], np.ndarray]:
    """The walk; per kind, its number of tables, their rows in all and their greatest width; the tables."""
    firsts, seconds, row_ids = (found or (0,) * len(tables) for found in others)
    # A row and its state share a layout, so a table is as aligned as the worst of the three.
    worst = []
    for (start, *shape, dtype), first, second in zip(tables, firsts, seconds, strict=True):
        floats = math.gcd(first, second if needs.second else 0) // 4
        worst.append((math.gcd(start, floats * DTYPES[dtype].itemsize), *shape, dtype))
    groups = tiling.group(tuple(worst), segments, bags, size)
    members = {kind: np.unique(lines[:, tiling.TABLE]) for kind, lines in groups.items()}
    index = np.concatenate([np.empty(0, np.int64), *members.values()])
    address, rows, width, _ = np.array(tables, np.int64).reshape(-1, 4).T
    place = np.zeros(len(tables), np.int64)
    place[index] = np.arange(len(index))
    lines = tiling.joined(groups)
    walk = entries.walk(lines, place[lines[:, tiling.TABLE]], rows[index])
    columns = np.array([width, address, firsts, seconds, row_ids], np.int64)[:, index]
    kinds = {kind: (len(t), int(rows[t].sum()), int(width[t].max())) for kind, t in members.items()}
    return walk, kinds, np.stack([index, walk.first_keys[:-1], *columns], 1)


@functools.cache
def _options(kind: tiling.Kind, rule: int, measure: int, given_sums: bool) -> dict[str, int]:
    needs, wide = rules.NEEDS[rule], kind.columns > _MOST_COLUMNS
    # Two 16-byte loads of weights to a thread, from two rows at most: a row costs registers of its own too.
    columns, per_warp = min(kind.columns, _MOST_COLUMNS), 64 * max(kind.align, 4)
    warps = max(tiling.WARPS, columns // per_warp)
    options = kind.constants(columns, 2, warps)
    options["TILE"] = min(options["TILE"], warps * per_warp // columns)
    if wide or kind.dtype != FLOAT32.value:
        options["maxnreg"] = 255  # left to guess at occupancy, ptxas spills in some of these
    passes = [measure] if measure else [*range(1, 1 + needs.rounds * (wide and not given_sums)), 3]
    return options | {
        "RULE": rule,
        "FIRST": needs.first,
        "SECOND": needs.second,
        "ROW_SECOND": needs.row_second,
        "WIDE": wide,
        "PASSES": sum(1 << number for number in passes),
    }
