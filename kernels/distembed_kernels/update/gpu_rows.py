"""The kernel that reads a tile of rows and their state, steps them, and writes them back."""

import triton
import triton.language as tl

from distembed_kernels.gpu.functions import (
    FLOAT32,
    aligned,
    load_floats,
    next_tile,
    noise_bits,
    pointer,
    round_stochastically,
    skip_range,
    store_floats,
)
from distembed_kernels.gpu.launch import kernel
from distembed_kernels.gpu.tiling import (
    ADDRESS,
    CHANGED,
    FIRST_COLUMN,
    FIRST_MOMENT,
    FIRST_ROW,
    FULL_WIDTH,
    NOISE_KEY,
    ROW_IDS,
    SECOND_MOMENT,
    TABLE_COLUMNS,
    WIDTH,
)
from distembed_kernels.update import rules
from distembed_kernels.update.gpu_rules import step
from distembed_kernels.update.gpu_sum import sum_runs

_SKIP, _STEPS, _STEP_KEY = map(tl.constexpr, (rules.SKIP, rules.STEPS, rules.STEP_KEY))
_GRAD_SUM, _WEIGHT_SUM, _STEP_SUM = map(tl.constexpr, (rules.GRAD_SUM, rules.WEIGHT_SUM, rules.STEP_SUM))
_HYPER = tl.constexpr(len(rules.Hyper._fields))


@kernel
def update_rows(
    tables: tl.tensor,
    kinds: tl.tensor,  # see `gpu_sum.groups`
    hyper: tl.tensor | None,
    counts: tl.tensor | None,
    bounds: tl.tensor,  # each table's first run
    kind: tl.int32,
    first_table: tl.int32,
    table_count: tl.int32,
    run_rows: tl.tensor,
    sums: tl.tensor | None,
    first_sums: tl.tensor | None,
    sum_rows: tl.int64,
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
    UPDATES: tl.constexpr = PASSES >= 1 << 3
    bounds += first_table
    cursor, end = tl.load(bounds) + tl.program_id(0) * TILE, tl.load(bounds + table_count)
    while cursor < end:
        index, stop, following = next_tile(bounds, table_count, cursor, TILE)
        t = first_table + index
        table, left_out = tables + t * TABLE_COLUMNS, tl.load(kinds + 2 * t) != kind
        if hyper is not None:
            left_out |= tl.load(hyper + t * _HYPER + _SKIP) != 0
        if not UPDATES:
            left_out |= tl.load(first_sums + t) < 0
        if left_out:
            following = skip_range(bounds, index, TILE)
        else:
            width = aligned(tl.load(table + WIDTH).to(tl.int32), ALIGN)
            weights = pointer(tl.load(table + ADDRESS), DTYPE, ALIGN)
            firsts = pointer(tl.load(table + FIRST_MOMENT), FLOAT32, ALIGN)
            seconds = pointer(tl.load(table + SECOND_MOMENT), FLOAT32, ALIGN if SECOND else 1)

            run = cursor + tl.arange(0, TILE)[:, None]
            row = tl.load(run_rows + run, run < stop, -1).to(tl.int64)
            live = row >= 0
            start = tl.load(starts + run, live, 0)
            length = tl.load(starts + run + 1, live, 0) - start
            zero = tl.full((TILE, 1), 0, tl.float32)
            row_v = tl.load(seconds + row, live, 0) if ROW_SECOND else zero
            g2, w2, u2, new_row_v = zero, zero, zero, zero
            cut = tl.full((), 0, tl.int1)
            if sums is not None:
                cut = tl.load(first_sums + t) >= 0
                sum_row = tl.load(first_sums + t) + run - tl.load(bounds + index)
                mine, listed = sums + sum_row * 3, live & cut & (sum_row < sum_rows)
                g2, w2 = tl.load(mine + _GRAD_SUM, listed, 0), tl.load(mine + _WEIGHT_SUM, listed, 0)
                u2 = tl.load(mine + _STEP_SUM, listed, 0)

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
                            BUFFER_ALIGN, 2,
                        )  # fmt: skip
                        if hyper is None:
                            w, v = w + g, zero + 1
                        else:
                            full_width = tl.load(table + FULL_WIDTH).to(tl.float32)
                            w, m, v, g2_part, w2_part, u2_part = step(
                                hyper + t * _HYPER, g, w, m, v, inside, full_width, g2, w2, u2,
                                ~cut & (not WIDE), RULE, FIRST, SECOND, ROW_SECOND,
                            )  # fmt: skip
                            g2_found, w2_found = g2_found + g2_part, w2_found + w2_part
                            u2_found += u2_part
                        if number == 3:
                            if DTYPE != FLOAT32:
                                bits = _noise(table, tl.load(counts + 3 * t + _STEPS), row, live, column)
                                w = round_stochastically(w, bits, DTYPE)
                            tl.store(weights + at, w, inside)
                            if FIRST:
                                store_floats(firsts + row * width, first_column, width, live, m, ALIGN)
                            if SECOND:
                                store_floats(seconds + row * width, first_column, width, live, v, ALIGN)
                            if ROW_SECOND:
                                new_row_v = v
                    given = cut & UPDATES  # the update of a cut row keeps the sums that it read
                    if number == 1:
                        g2, w2 = tl.where(given, g2, g2_found), tl.where(given, w2, w2_found)
                    if number == 2:
                        u2 = tl.where(given, u2, u2_found)

            if PASSES == 1 << 1:
                tl.store(mine + _GRAD_SUM, g2, listed)
                tl.store(mine + _WEIGHT_SUM, w2, listed)
            elif PASSES == 1 << 2:
                tl.store(mine + _STEP_SUM, u2, listed)
            elif ROW_SECOND:
                tl.debug_barrier()  # every warp of a row has read the old value
                tl.store(seconds + row, new_row_v, live)
            if UPDATES:  # last: marking before the update spills registers
                _mark_changed(tl.load(table + CHANGED), row, live)
        cursor = following


@triton.jit
def _mark_changed(address: tl.tensor, row: tl.tensor, live: tl.tensor) -> None:
    if address != 0:
        words = address.to(tl.pointer_type(tl.int32)) + (row >> 5)
        tl.atomic_or(words, 1 << (row & 31).to(tl.int32), live, sem="relaxed")


@triton.jit
def _noise(
    table: tl.tensor, step: tl.tensor, row: tl.tensor, live: tl.tensor, column: tl.tensor
) -> tl.tensor:
    address = tl.load(table + ROW_IDS)
    if address != 0:
        row = tl.load(address.to(tl.pointer_type(tl.int64)) + row, live, 0)
    key = tl.load(table + NOISE_KEY) + step * _STEP_KEY
    return noise_bits(key, row + tl.load(table + FIRST_ROW), column + tl.load(table + FIRST_COLUMN))
