"""Sums each row's run of sorted keys, for Numba.

A key is a row above the number of a *term*: a gradient row and its factor. There is one term per bag, or
one per id where ids are weighted.
"""

from typing import Any, NamedTuple

import numpy as np

from distembed_kernels import simd
from distembed_kernels.update.cpu_rules import row_factor

TERM_BYTES, GRAD, FACTOR, BAG = 16, 0, 2, 3  # int64 item 0, float32 item 2, uint32 item 3
_BLOCK = 1024  # longer runs are summed block by block, or float32 would lose their last terms


class Runs(NamedTuple):
    """Addresses, but for `size` and `shift`."""

    keys: int
    starts: int  # [size + 1] of each run among the keys
    size: int
    shift: int  # bits below a key's row
    terms: int


@simd.helper
def find(keys: int, count: int, shift: int, starts: int, terms: int) -> Runs:
    runs, previous = 0, -1
    for position in range(count):
        row = simd.read(keys, position, np.int64) >> shift
        simd.write(starts, runs, position)
        runs += row != previous
        previous = row
    simd.write(starts, runs, count)
    return Runs(keys, starts, runs, shift, terms)


@simd.inline
def _term(runs: Runs, key: int) -> int:
    return runs.terms + TERM_BYTES * (key & ((1 << runs.shift) - 1))


@simd.inline
def head(runs: Runs, run: int) -> tuple[int, int]:
    """A run's row and its first term; past the end, the last run's."""
    key = simd.read(runs.keys, simd.read(runs.starts, min(run, runs.size - 1), np.int64), np.int64)
    return key >> runs.shift, _term(runs, key)


def _tile(lanes: int) -> Any:
    """Sums a run over `lanes` to `2 * lanes` columns from `column`."""

    @simd.inline
    def add_block(runs: Runs, start: int, stop: int, column: int, columns: int) -> Any:
        low, high = simd.zeros(lanes), simd.zeros(lanes)
        while start < stop:
            term = _term(runs, simd.read(runs.keys, start, np.int64))
            factor, grad = simd.read(term, FACTOR, np.float32), simd.read(term, GRAD, np.int64)
            low = simd.add_scaled(low, factor, grad, column, simd.FLOAT32)
            high = simd.add_scaled(high, factor, grad, column + columns - lanes, simd.FLOAT32)
            start += 1
        return low, high

    @simd.inline
    def add_run(runs: Runs, run: int, column: int, columns: int) -> Any:
        start, stop = simd.read(runs.starts, run, np.int64), simd.read(runs.starts, run + 1, np.int64)
        low, high = add_block(runs, start, min(start + _BLOCK, stop), column, columns)
        while start + _BLOCK < stop:
            start += _BLOCK
            more = add_block(runs, start, min(start + _BLOCK, stop), column, columns)
            low, high = low + more[0], high + more[1]
        return low, high

    return add_run


_ADD_RUN = {lanes: _tile(lanes) for lanes in (64, 32, 16, 8, 4, 1)}


def _to_memory(lanes: int) -> Any:
    add_run = _ADD_RUN[lanes]

    @simd.inline
    def add_columns(runs: Runs, run: int, out: int, column: int, width: int) -> int:
        while column + lanes <= width:
            columns = min(width - column, 2 * lanes)
            low, high = add_run(runs, run, column, columns)
            simd.store_tile(out + 4 * column, columns, lanes, low, high)
            column += columns
        return column

    return add_columns


_add32, _add8, _add4, _add1 = map(_to_memory, (32, 8, 4, 1))


@simd.inline
def add_up(runs: Runs, run: int, out: int, width: int) -> None:
    """Writes a run's sum to `out`."""
    column = _add32(runs, run, out, 0, width)
    column = _add8(runs, run, out, column, width)
    column = _add4(runs, run, out, column, width)
    _add1(runs, run, out, column, width)


def _in_registers(lanes: int, *smaller: int) -> Any:
    add_run = _ADD_RUN[lanes]
    ahead = {64: 16, 32: 32}.get(lanes, 48)  # rows prefetched; more of the narrow ones fit the cache
    least = lanes + 1 if smaller else lanes  # a narrower tile holds `lanes` columns with no overlap
    narrower = _in_registers(*smaller) if smaller else simd.inline(lambda *arguments: False)

    @simd.helper
    def step(runs: Runs, base: int, width: int, row_second: int, h: Any) -> bool:
        if width > 2 * lanes:
            return False
        if width < least:
            return narrower(runs, base, width, row_second, h)
        keep = 1 - h.lr * h.decay
        for run in range(runs.size):
            row, term = head(runs, run + ahead)
            simd.prefetch_tile(base + 4 * width * row, width, lanes)
            simd.prefetch_tile(simd.read(term, GRAD, np.int64), width, lanes)
            if row_second:
                simd.prefetch(row_second + 4 * row)
            row, _ = head(runs, run)
            (low, high), rate = add_run(runs, run, 0, width), h.lr
            if row_second:
                squares = simd.total(low * low + simd.without_first(high * high, 2 * lanes - width))
                rate *= row_factor(h, row_second + 4 * row, squares, width, True)
            w = base + 4 * width * row
            low = simd.add_scaled(low * -rate, keep, w, 0, simd.FLOAT32)
            high = simd.add_scaled(high * -rate, keep, w, width - lanes, simd.FLOAT32)
            simd.store_tile(w, width, lanes, low, high)
        return True

    return step


# SGD or row-wise Adagrad on whole float32 rows, with no pass through memory. Returns whether they fit a tile.
step_in_registers = _in_registers(64, 32, 16, 8, 4)
