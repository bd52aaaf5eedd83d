"""The kernel that reads a tile of rows and their state, steps them, and writes them back."""

import triton
import triton.language as tl

from distembed_kernels.device import (
    FLOAT32,
    aligned,
    load_floats,
    next_tile,
    noise_bits,
    pointer,
    round_stochastically,
)
from distembed_kernels.launch import kernel
from distembed_kernels.update import rules
from distembed_kernels.update.gpu_rules import step
from distembed_kernels.update.gpu_sum import sum_runs

# Columns of the device's tables, which are in key order. INDEX is a table's place in the call.
_INDEX, _FIRST_KEY, WIDTH, _ADDRESS, _FIRST, _SECOND, _ROW_IDS, _TABLE = map(tl.constexpr, range(8))
_NOISE_KEY, _FIRST_ROW, _FIRST_COLUMN, _FULL_WIDTH = map(
    tl.constexpr, (rules.NOISE_KEY, rules.FIRST_ROW, rules.FIRST_COLUMN, rules.FULL_WIDTH)
)
_GRAD_SUM, _WEIGHT_SUM, _STEP_SUM = map(tl.constexpr, (rules.GRAD_SUM, rules.WEIGHT_SUM, rules.STEP_SUM))
_HYPER = tl.constexpr(len(rules.Hyper._fields))


@kernel
def update_rows(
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
        width, full_width = aligned(tl.load(table + WIDTH).to(tl.int32), ALIGN), tl.load(place + _FULL_WIDTH)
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
