"""The Triton kernel of the fused update. A *run* is the sorted ids that refer to one row."""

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
from distembed_kernels.update.gpu_rules import apply_rule
from distembed_kernels.update.gpu_sum import sum_runs

_SKIP, _STEPS, _STEP_KEY = map(tl.constexpr, (rules.SKIP, rules.STEPS, rules.STEP_KEY))
_GRAD_SUM, _WEIGHT_SUM, _STEP_SUM = map(tl.constexpr, (rules.GRAD_SUM, rules.WEIGHT_SUM, rules.STEP_SUM))
_HYPER = tl.constexpr(len(rules.Hyper._fields))


@kernel
def update_rows(
    tables: tl.tensor,  # [tables, TABLE_COLUMNS] descriptors
    kinds: tl.tensor,  # see `gpu_sum.group_tables`
    hyper: tl.tensor | None,  # [tables, len(Hyper)]; None for `ACCUMULATE`
    counts: tl.tensor | None,  # [tables, 3]
    bounds: tl.tensor,  # each table's first run
    kind: tl.int32,
    first_table: tl.int32,
    table_count: tl.int32,
    run_rows: tl.tensor,  # [runs]
    sums: tl.tensor | None,  # [sum_rows, 3] see `RowSums`
    first_sums: tl.tensor | None,  # [tables]
    sum_rows: tl.int64,
    starts: tl.tensor,  # [runs + 1] this and the next two are fields of `Runs`
    sources: tl.tensor,  # [entries]
    scales: tl.tensor | None,  # [entries]
    grad: tl.tensor,  # flat, laid out as the lookup's output
    pieces: tl.tensor,  # [slots, piece_stride] partial sums of long runs
    piece_stride: tl.int32,
    DTYPE: tl.constexpr,
    ALIGN: tl.constexpr,
    BUFFER_ALIGN: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
    RULE: tl.constexpr,
    FIRST: tl.constexpr,  # these three say which moments the rule keeps
    SECOND: tl.constexpr,
    ROW_SECOND: tl.constexpr,
    WIDE: tl.constexpr,  # whether a row has more than `COLUMNS` columns
    PASSES: tl.constexpr,  # bits 1 and 2: take that round of sums; bit 3: update
) -> None:
    """Sums each run's gradients, and applies the optimizer `RULE` to its row, `TILE` runs at a time.

    Without bit 3 of `PASSES` it changes no row, and only writes the rows' sums of squares to `sums`.
    """
    UPDATES: tl.constexpr = PASSES >= 1 << 3
    bounds += first_table
    cursor, end = tl.load(bounds) + tl.program_id(0) * TILE, tl.load(bounds + table_count)
    while cursor < end:
        index, stop, next_cursor = next_tile(bounds, table_count, cursor, TILE)
        t = first_table + index
        table, skipped = tables + t * TABLE_COLUMNS, tl.load(kinds + 2 * t) != kind
        if hyper is not None:
            skipped |= tl.load(hyper + t * _HYPER + _SKIP) != 0
        if not UPDATES:
            skipped |= tl.load(first_sums + t) < 0
        if skipped:
            next_cursor = skip_range(bounds, index, TILE)
        else:
            width = aligned(tl.load(table + WIDTH).to(tl.int32), ALIGN)
            weights = pointer(tl.load(table + ADDRESS), DTYPE, ALIGN)
            first_moments = pointer(tl.load(table + FIRST_MOMENT), FLOAT32, ALIGN)
            second_moments = pointer(tl.load(table + SECOND_MOMENT), FLOAT32, ALIGN if SECOND else 1)

            run = cursor + tl.arange(0, TILE)[:, None]
            row = tl.load(run_rows + run, run < stop, -1).to(tl.int64)
            valid = row >= 0
            start = tl.load(starts + run, valid, 0)
            length = tl.load(starts + run + 1, valid, 0) - start
            zero = tl.full((TILE, 1), 0, tl.float32)
            row_v = tl.load(second_moments + row, valid, 0) if ROW_SECOND else zero
            grad_sq, weight_sq, step_sq, new_row_v = zero, zero, zero, zero
            is_cut = tl.full((), 0, tl.int1)
            if sums is not None:
                is_cut = tl.load(first_sums + t) >= 0
                sum_row = tl.load(first_sums + t) + run - tl.load(bounds + index)
                row_sums, has_sums = sums + sum_row * 3, valid & is_cut & (sum_row < sum_rows)
                grad_sq = tl.load(row_sums + _GRAD_SUM, has_sums, 0)
                weight_sq = tl.load(row_sums + _WEIGHT_SUM, has_sums, 0)
                step_sq = tl.load(row_sums + _STEP_SUM, has_sums, 0)

            for number in tl.static_range(1, 4):
                if (PASSES >> number) & 1:
                    grad_sq_sum, weight_sq_sum, step_sq_sum = zero, zero, zero
                    for first_column in range(0, width if WIDE else COLUMNS, COLUMNS):
                        column = first_column + tl.arange(0, COLUMNS)[None, :]
                        inside, element = valid & (column < width), row * width + column
                        # The row is asked for first, so that it arrives while the gradients are added.
                        w = load_floats(weights + element, inside)
                        m = load_floats(first_moments + element, inside) if FIRST else w
                        v = load_floats(second_moments + element, inside) if SECOND else row_v
                        g = sum_runs(
                            sources, scales, grad, pieces, piece_stride, start, length, column, inside,
                            BUFFER_ALIGN, 2,
                        )  # fmt: skip
                        if hyper is None:
                            w, v = w + g, zero + 1
                        else:
                            full_width = tl.load(table + FULL_WIDTH).to(tl.float32)
                            w, m, v, grad_sq_part, weight_sq_part, step_sq_part = apply_rule(
                                hyper + t * _HYPER, g, w, m, v, inside, full_width,
                                grad_sq, weight_sq, step_sq, ~is_cut & (not WIDE),
                                RULE, FIRST, SECOND, ROW_SECOND,
                            )  # fmt: skip
                            grad_sq_sum += grad_sq_part
                            weight_sq_sum += weight_sq_part
                            step_sq_sum += step_sq_part
                        if number == 3:
                            if DTYPE != FLOAT32:
                                if counts is None:  # `ACCUMULATE` counts no steps
                                    steps_taken = tl.full((), 0, tl.int64)
                                else:
                                    steps_taken = tl.load(counts + 3 * t + _STEPS)
                                bits = _rounding_noise(table, steps_taken, row, valid, column)
                                w = round_stochastically(w, bits, DTYPE)
                            tl.store(weights + element, w, inside)
                            if FIRST:
                                store_floats(
                                    first_moments + row * width, first_column, width, valid, m, ALIGN
                                )
                            if SECOND:
                                store_floats(
                                    second_moments + row * width, first_column, width, valid, v, ALIGN
                                )
                            if ROW_SECOND:
                                new_row_v = v
                    given = is_cut & UPDATES  # the update of a cut row keeps the sums that it read
                    if number == 1:
                        grad_sq = tl.where(given, grad_sq, grad_sq_sum)
                        weight_sq = tl.where(given, weight_sq, weight_sq_sum)
                    if number == 2:
                        step_sq = tl.where(given, step_sq, step_sq_sum)

            if PASSES == 1 << 1:
                tl.store(row_sums + _GRAD_SUM, grad_sq, has_sums)
                tl.store(row_sums + _WEIGHT_SUM, weight_sq, has_sums)
            elif PASSES == 1 << 2:
                tl.store(row_sums + _STEP_SUM, step_sq, has_sums)
            elif ROW_SECOND:
                tl.debug_barrier()  # every warp of a row has read the old value
                tl.store(second_moments + row, new_row_v, valid)
            if UPDATES:  # last: marking before the update spills registers
                _mark_changed(tl.load(table + CHANGED), row, valid)
        cursor = next_cursor


@triton.jit
def _mark_changed(address: tl.tensor, row: tl.tensor, valid: tl.tensor) -> None:
    """Sets the rows' bits in the bitmap at `address`, unless that is 0."""
    if address != 0:
        words = address.to(tl.pointer_type(tl.int32)) + (row >> 5)
        tl.atomic_or(words, 1 << (row & 31).to(tl.int32), valid, sem="relaxed")


@triton.jit
def _rounding_noise(
    table: tl.tensor, step: tl.tensor, row: tl.tensor, valid: tl.tensor, column: tl.tensor
) -> tl.tensor:
    """Returns random bits for stochastic rounding, seeded by the step and each element's place in the whole,
    unsharded table. `table` points at the shard's descriptor.
    """
    address = tl.load(table + ROW_IDS)
    if address != 0:
        row = tl.load(address.to(tl.pointer_type(tl.int64)) + row, valid, 0)
    key = tl.load(table + NOISE_KEY) + step * _STEP_KEY
    return noise_bits(key, row + tl.load(table + FIRST_ROW), column + tl.load(table + FIRST_COLUMN))
