"""One sort for all tables, then for each kind of table a kernel in which a program owns a tile of rows.

No two programs touch one row, so there are no atomics and no races. Nothing waits for the device.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from distembed_kernels import entries, tiling
from distembed_kernels.device import (
    FLOAT32,
    aligned,
    load_floats,
    next_tile,
    noise_bits,
    pointer,
    round_stochastically,
)
from distembed_kernels.launch import cdiv, kernel, launch, upload
from distembed_kernels.segments import DTYPES, describe
from distembed_kernels.update import rules
from distembed_kernels.update.gpu_rules import step
from distembed_kernels.update.gpu_sum import LONG, arrange, sum_pieces, sum_runs

_MOST_COLUMNS = 2048  # wider rows take a pass over their columns for each round of sums
# Columns of the device's tables, which are in key order. INDEX is a table's place in the call.
_INDEX, _FIRST_KEY, _WIDTH, _ADDRESS, _FIRST, _SECOND, _ROW_IDS, _TABLE = map(tl.constexpr, range(8))
_NOISE_KEY, _FIRST_ROW, _FIRST_COLUMN, _FULL_WIDTH = map(
    tl.constexpr, (rules.NOISE_KEY, rules.FIRST_ROW, rules.FIRST_COLUMN, rules.FULL_WIDTH)
)
_GRAD_SUM, _WEIGHT_SUM, _STEP_SUM = map(tl.constexpr, (rules.GRAD_SUM, rules.WEIGHT_SUM, rules.STEP_SUM))
_HYPER = tl.constexpr(len(rules.Hyper._fields))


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

    widths = upload(described[:, _WIDTH], device)
    steering = (upload(described, device), upload(hyper.float(), device), upload(places.long(), device))
    slots, first = count // LONG.value, 0
    for kind, (table_count, rows, width) in kinds.items():
        stride = cdiv(width, 4) * 4
        terms = (starts, sources, scales, grad, grad.new_empty(max(slots, 1), stride), stride)
        options = kind._replace(align=kind.buffer_align).constants(128, 4, warps=4)
        del options["DTYPE"], options["ALIGN"]
        grid2 = (slots, cdiv(width, options["COLUMNS"]))
        launch(sum_pieces, grid2, device, run, bounds, widths, first, table_count, *terms, **options)

        options = _options(kind, rule, measure, sums is not None)
        grid = (min(cdiv(min(count, rows), options["TILE"]), tiling.MOST_PROGRAMS),)
        launch(
            _update,
            grid,
            device,
            *steering,
            bounds,
            first,
            table_count,
            run_keys,
            run_bags,
            sums,
            *terms,
            **options,
        )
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
    worst = tuple(
        (
            math.gcd(address, math.gcd(first, second * needs.second) // 4 * DTYPES[dtype].itemsize),
            *shape,
            dtype,
        )
        for (address, *shape, dtype), first, second in zip(tables, firsts, seconds, strict=True)
    )
    groups = tiling.group(worst, segments, bags, size)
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


@kernel
def _update(
    tables: tl.tensor,
    hyper: tl.tensor,
    places: tl.tensor,
    bounds: tl.tensor,  # each table's first run
    first_table: tl.int32,
    table_count: tl.int32,
    run_keys: tl.tensor,
    run_bags: tl.tensor | None,
    sums: tl.tensor | None,
    starts: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor | None,
    grad: tl.tensor,
    pieces: tl.tensor,
    piece_stride: tl.int32,
    DTYPE: tl.constexpr,
    ALIGN: tl.constexpr,
    BUFFER_ALIGN: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
    RULE: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    ROW_SECOND: tl.constexpr,
    WIDE: tl.constexpr,
    PASSES: tl.constexpr,  # bits 1 and 2: take that round of sums; bit 3: update
) -> None:
    bounds += first_table
    cursor, end = tl.load(bounds) + tl.program_id(0) * TILE, tl.load(bounds + table_count)
    while cursor < end:
        index, stop, following = next_tile(bounds, table_count, cursor, TILE)
        table = tables + (first_table + index) * _TABLE
        h, place = hyper + tl.load(table + _INDEX) * _HYPER, places + tl.load(table + _INDEX) * 4
        width, full_width = aligned(tl.load(table + _WIDTH).to(tl.int32), ALIGN), tl.load(place + _FULL_WIDTH)
        weights = pointer(tl.load(table + _ADDRESS), DTYPE, ALIGN)
        firsts = pointer(tl.load(table + _FIRST), FLOAT32, ALIGN)
        seconds = pointer(tl.load(table + _SECOND), FLOAT32, ALIGN if SECOND else 1)

        run = cursor + tl.arange(0, TILE)[:, None]
        live = run < stop
        row = tl.load(run_keys + run, live, 0) - tl.load(table + _FIRST_KEY)
        start = tl.load(starts + run, live, 0)
        length = tl.load(starts + run + 1, live, 0) - start
        zero = tl.full((TILE, 1), 0, tl.float32)
        row_v = tl.load(seconds + row, live, 0) if ROW_SECOND else zero
        g2, w2, u2, new_row_v = zero, zero, zero, zero
        if sums is not None:
            mine = sums + tl.load(run_bags + run, live, 0) * 3
            g2, w2 = tl.load(mine + _GRAD_SUM, live, 0), tl.load(mine + _WEIGHT_SUM, live, 0)
            u2 = tl.load(mine + _STEP_SUM, live, 0)

        for number in tl.static_range(1, 4):
            if (PASSES >> number) & 1:
                g2_found, w2_found, u2_found = zero, zero, zero
                for first_column in range(0, width if WIDE else COLUMNS, COLUMNS):
                    column = first_column + tl.arange(0, COLUMNS)[None, :]
                    inside, at = live & (column < width), row * width + column
                    # The row is asked for first, so that it arrives while the gradients are added.
                    w = load_floats(weights + at, inside)
                    m = load_floats(firsts + at, inside) if FIRST else w
                    v = load_floats(seconds + at, inside) if SECOND else row_v
                    g = sum_runs(
                        sources, scales, grad, pieces, piece_stride, start, length, column, inside,
                        BUFFER_ALIGN, 1 if ALIGN == 8 else 2,
                    )  # fmt: skip
                    w, m, v, g2_part, w2_part, u2_part = step(
                        h, g, w, m, v, inside, full_width.to(tl.float32), g2, w2, u2,
                        RULE, FIRST, SECOND, ROW_SECOND, not WIDE and sums is None,
                    )  # fmt: skip
                    g2_found, w2_found, u2_found = g2_found + g2_part, w2_found + w2_part, u2_found + u2_part
                    if number == 3:
                        if DTYPE != FLOAT32:
                            w = round_stochastically(w, _noise(table, place, row, live, column), DTYPE)
                        tl.store(weights + at, w, inside)
                        if FIRST:
                            tl.store(firsts + at, m, inside)
                        if SECOND:
                            tl.store(seconds + at, v, inside)
                        if ROW_SECOND:
                            new_row_v = v
                if number == 1:
                    g2, w2 = g2_found, w2_found
                if number == 2:
                    u2 = u2_found

        if PASSES == 1 << 1:
            tl.store(mine + _GRAD_SUM, g2, live)
            tl.store(mine + _WEIGHT_SUM, w2, live)
        elif PASSES == 1 << 2:
            tl.store(mine + _STEP_SUM, u2, live)
        elif ROW_SECOND:
            tl.debug_barrier()  # every warp of a row has read the old value
            tl.store(seconds + row, new_row_v, live)
        cursor = following


@triton.jit
def _noise(
    table: tl.tensor, place: tl.tensor, row: tl.tensor, live: tl.tensor, column: tl.tensor
) -> tl.tensor:
    address = tl.load(table + _ROW_IDS)
    if address != 0:
        row = tl.load(address.to(tl.pointer_type(tl.int64)) + row, live, 0)
    row += tl.load(place + _FIRST_ROW)
    return noise_bits(tl.load(place + _NOISE_KEY), row, column + tl.load(place + _FIRST_COLUMN))
