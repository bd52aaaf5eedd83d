"""Sums each row's run of sorted keys, for Numba.

A key is a row above the number of a *term*: a gradient row and its factor. There is one term per bag, or
one per id where ids are weighted.
"""

from typing import Any, NamedTuple

import numpy as np

from distembed_kernels import simd
from distembed_kernels.update.cpu_rules import row_factor

TERM_BYTES, GRAD, FACTOR, BAG = 16, 0, 2, 3  # int64 item 0, float32 item 2, uint32 item 3
AHEAD = 12  # rows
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
    @simd.inline
    def add_block(runs: Runs, start: int, stop: int, column: int) -> Any:
        total = simd.zeros(lanes)
        while start < stop:
            term = _term(runs, simd.read(runs.keys, start, np.int64))
            factor, grad = simd.read(term, FACTOR, np.float32), simd.read(term, GRAD, np.int64)
            total = simd.add_scaled(total, factor, grad, column, simd.FLOAT32)
            start += 1
        return total

    @simd.inline
    def add_run(runs: Runs, run: int, column: int) -> Any:
        start, stop = simd.read(runs.starts, run, np.int64), simd.read(runs.starts, run + 1, np.int64)
        total = add_block(runs, start, min(start + _BLOCK, stop), column)
        while start + _BLOCK < stop:
            start += _BLOCK
            total += add_block(runs, start, min(start + _BLOCK, stop), column)
        return total

    return add_run


_ADD_RUN = {lanes: _tile(lanes) for lanes in (128, 64, 32, 16, 4, 1)}
_add64, _add16, _add4, _add1 = (_ADD_RUN[lanes] for lanes in (64, 16, 4, 1))


@simd.inline
def add_up(runs: Runs, run: int, out: int, width: int) -> None:
    """Writes a run's sum to `out`."""
    column = 0
    while column + 64 <= width:
        simd.store(out, column, column + 64, _add64(runs, run, column))
        column += 64
    while column + 16 <= width:
        simd.store(out, column, column + 16, _add16(runs, run, column))
        column += 16
    while column + 4 <= width:
        simd.store(out, column, column + 4, _add4(runs, run, column))
        column += 4
    while column < width:
        simd.store(out, column, column + 1, _add1(runs, run, column))
        column += 1


def _in_registers(lanes: int) -> Any:
    add_run = _ADD_RUN[lanes]

    @simd.helper
    def step(runs: Runs, base: int, row_second: int, h: Any) -> None:
        for run in range(runs.size):
            row, term = head(runs, run + AHEAD)
            simd.prefetch_lines(base + 4 * lanes * row, 4 * lanes)
            simd.prefetch_lines(simd.read(term, GRAD, np.int64), 4 * lanes)
            if row_second:
                simd.prefetch(row_second + 4 * row)
            row, _ = head(runs, run)
            g, rate = add_run(runs, run, 0), h.lr
            if row_second:
                rate *= row_factor(h, row_second + 4 * row, simd.total(g * g), lanes, True)
            w = base + 4 * lanes * row
            simd.store(w, 0, lanes, simd.add_scaled(g * -rate, 1 - h.lr * h.decay, w, 0, simd.FLOAT32))

    return step


_step128, _step64, _step32, _step16 = map(_in_registers, (128, 64, 32, 16))


@simd.inline
def step_in_registers(runs: Runs, base: int, width: int, row_second: int, h: Any) -> bool:
    """SGD or row-wise Adagrad on whole float32 rows of the commonest widths, with no pass through memory.
    Returns whether `width` is one of them."""
    if width == 128:
        _step128(runs, base, row_second, h)
    elif width == 64:
        _step64(runs, base, row_second, h)
    elif width == 32:
        _step32(runs, base, row_second, h)
    elif width == 16:
        _step16(runs, base, row_second, h)
    else:
        return False
    return True
