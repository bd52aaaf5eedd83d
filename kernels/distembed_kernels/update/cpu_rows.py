"""The *row loops* of the Numba update, which sum each row's gradients and apply the optimizer `rule` to it.
`runs` is a table's ids grouped by row. A nonzero `measure` only computes row norms; see `update`.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from distembed_kernels.cpu import noise as cpu_noise
from distembed_kernels.cpu import simd
from distembed_kernels.cpu.compiling import Variants
from distembed_kernels.cpu.launch import item_bytes
from distembed_kernels.update import cpu_runs
from distembed_kernels.update.cpu_rules import rowwise_lr_scale, step_row, whole_row_sum
from distembed_kernels.update.cpu_runs import Runs, row_of
from distembed_kernels.update.rules import GRAD_SUM, ROWWISE_ADAGRAD, SGD, Hyper


class Shard(NamedTuple):
    """One shard as a row loop reads it. The fields up to `sums` are addresses, or 0 for what it lacks."""

    weights: int
    first: int
    second: int
    row_second: int
    row_ids: int
    sums: int  # of its first run
    width: int
    dtype_code: int
    noise_key: int
    first_row: int
    first_column: int
    full_width: int


Step = Callable[[Runs, Shard, Hyper, int, int, int], int]  # then the rule, `measure` and room for two rows


def _make_register_loop(lanes: int) -> Step:
    """Returns a row loop for SGD or row-wise Adagrad on float32 rows of `lanes` to `2 * lanes` columns."""
    add_run = cpu_runs.make_run_adder(lanes)
    ahead = {128: 16, 64: 24, 32: 32}.get(lanes, 48)  # runs between a row's prefetch and its use

    def step(runs: Runs, shard: Shard, h: Hyper, rule: int, measure: int, scratch: int) -> int:
        """Sums each row's gradients in registers, and applies SGD or row-wise Adagrad to the row."""
        base = shard.weights
        width = shard.width
        row_second = shard.row_second
        keep = 1 - h.lr * h.decoupled_decay
        for run in range(0 if measure else -ahead, runs.size):
            if not measure:
                row = row_of(runs, run + ahead)
                simd.prefetch_tile_l2(base + 4 * width * row, width, lanes)
                if row_second:
                    simd.prefetch_l2(row_second + 4 * row)
                if run < 0:
                    continue
            row = row_of(runs, run)
            (low, high), rate, w = add_run(runs, run, 0, width), h.lr, base + 4 * width * row
            if h.weight_decay:
                low = simd.add_scaled(low, h.weight_decay, w, 0, simd.FLOAT32)
                high = simd.add_scaled(high, h.weight_decay, w, width - lanes, simd.FLOAT32)
            if row_second:
                squares = simd.sum_lanes(low * low + simd.zero_first_lanes(high * high, 2 * lanes - width))
                if shard.sums:
                    squares = whole_row_sum(squares, shard.sums + 12 * run, GRAD_SUM, measure == 1)
                if not measure:
                    rate *= rowwise_lr_scale(h, row_second + 4 * row, squares, shard.full_width, True)
            if measure:
                continue
            low = simd.add_scaled(low * -rate, keep, w, 0, simd.FLOAT32)
            high = simd.add_scaled(high * -rate, keep, w, width - lanes, simd.FLOAT32)
            simd.store_tile(w, width, lanes, low, high)
        return 0

    return step


def _make_general_loop(half: bool) -> Step:
    """Returns a row loop for any rule and width, on float32 or, with `half`, half-precision rows."""

    def step(runs: Runs, shard: Shard, h: Hyper, rule: int, measure: int, scratch: int) -> int:
        """Sums each row's gradients into `scratch`, and applies the optimizer rule to the row."""
        base, width, dtype_code = shard.weights, shard.width, shard.dtype_code
        first, second, row_second = shard.first, shard.second, shard.row_second
        row_bytes, widened = width * item_bytes(dtype_code), scratch + 4 * width
        ahead = min(max(1024 // max(width, 1), 8), 32)  # rows prefetched
        for run in range(runs.size):
            row = row_of(runs, run + ahead)
            simd.prefetch_span_l2(base + row * row_bytes, row_bytes)
            if row_second:
                simd.prefetch_l2(row_second + 4 * row)
            if first:
                simd.prefetch_span_l2(first + 4 * row * width, 4 * width)
            if second:
                simd.prefetch_span_l2(second + 4 * row * width, 4 * width)

            row = row_of(runs, run)
            cpu_runs.sum_run(runs, run, scratch, width)
            stored = base + row * row_bytes
            if half:
                cpu_noise.row_to_float32(stored, widened, width, dtype_code)
            addresses = (
                widened if half else stored,
                scratch,
                first + 4 * row * width if first else 0,
                second + 4 * row * width if second else 0,
                row_second + 4 * row if row_second else 0,
            )
            sums = shard.sums + 12 * run if shard.sums else 0
            step_row(rule, h, addresses, width, shard.full_width, sums, measure)
            if half and not measure:
                number = shard.first_row + (simd.read(shard.row_ids, row, np.int64) if shard.row_ids else row)
                z = cpu_noise.row_hash(shard.noise_key, number)
                cpu_noise.store_row_stochastically(widened, stored, width, dtype_code, z, shard.first_column)
        return 0

    return step


def _make_row_loop(lanes: int, half: bool) -> Step:
    """Returns the row loop that keeps rows in vectors of `lanes` floats, or the general one if that is 0."""
    return _make_register_loop(lanes) if lanes else _make_general_loop(half)


_EXAMPLES = Runs(*[0] * 5), Shard(*[0] * 12), Hyper(*np.zeros(len(Hyper._fields), np.float32)), 0, 0, 0
_variants = Variants(_make_row_loop, *_EXAMPLES)
step_rows = _variants.call


@cache
def variant(rule: int, width: int, dtype_code: int) -> int:
    """Compiles the row loop for this rule, width and dtype, and returns its address for `step_rows`."""
    fits = rule in (SGD, ROWWISE_ADAGRAD) and dtype_code == simd.FLOAT32 and 4 <= width <= 256
    return _variants.address(simd.lanes_for(width, least=4) if fits else 0, dtype_code != simd.FLOAT32)
