"""Sorts a table's ids into a run of keys per row, and sums each run, for Numba.

A key is a row above the number of a *term*: a gradient row and its factor. There is one term per bag, or
one per id where ids are weighted.
"""

from typing import Any, NamedTuple

import numpy as np

from distembed_kernels import cpu_sort, simd
from distembed_kernels.cpu_bags import Bags, at, bounds, within
from distembed_kernels.segments import BAGS, FIRST_BAG, MEAN, START, STRIDE

TERM_BYTES, GRAD, FACTOR = 16, 0, 2  # int64 item 0, float32 item 2
_BLOCK = 1024  # longer runs are summed block by block, or float32 would lose their last terms


class Runs(NamedTuple):
    """Addresses, but for `size` and `shift`."""

    keys: int
    starts: int  # [size + 1] of each run among the keys
    size: int
    shift: int  # bits below a key's row
    terms: int


@simd.helper
def sort(
    bags: Bags,
    segments: np.ndarray,
    grad: int,
    scale: float,
    rows: int,
    width: int,
    share: tuple[int, int],
    memory: np.ndarray,
) -> tuple[np.ndarray, int, Runs]:
    """One table's runs. They lie in the memory returned, after the address of room for two float32 rows."""
    room = cpu_sort.count_ids(bags[0], bags[1], segments) + 1
    shift = cpu_sort.bits_below(room)
    if shift + cpu_sort.bits_below(rows) > 63:
        raise OverflowError("a table's rows times its ids in one step must stay below 2**63")
    if len(memory) < 4 * room + width + 16:
        memory = np.empty(4 * room + width + 16, np.int64)
    scratch: int = (np.int64(memory.ctypes.data) + 63) & -64  # type: ignore[assignment]
    keys = scratch + 8 * width
    spare, terms = keys + 8 * room, keys + 16 * room
    count = _collect(bags, segments, grad, scale, rows, share, keys, shift, terms)
    keys, spare = cpu_sort.sort(keys, spare, count, shift)
    return memory, scratch, _find(keys, count, shift, spare, terms)


@simd.helper
def _collect(
    bags: Bags,
    segments: np.ndarray,
    grad: int,
    scale: float,
    rows: int,
    share: tuple[int, int],
    keys: int,
    shift: int,
    terms: int,
) -> int:
    """Writes the terms, and a key for each good id in this thread's share of the rows. Counts the keys."""
    ids, offsets, weights = bags
    part, part_mask = share
    count = term = 0
    for s in range(len(segments)):
        first_bag, mean, stride = segments[s, FIRST_BAG], segments[s, MEAN], 4 * segments[s, STRIDE]
        first_grad = grad + 4 * segments[s, START]
        for i in range(segments[s, BAGS]):
            start, stop, _ = bounds(ids, offsets, first_bag + i)
            factor = np.float32(scale / (stop - start) if mean else scale)
            while start < stop:
                address, weight = terms + TERM_BYTES * term, np.float32(1)
                if weights:
                    weight = simd.read(weights, start, np.float32)
                simd.write(address, GRAD, first_grad + i * stride)
                simd.write(address, FACTOR, factor * weight)
                term_stop = start + 1 if weights else stop
                while start < term_stop:
                    row = at(ids, start)
                    simd.write(keys, count, (row << shift) | term)
                    # Shares are dealt in runs of 16 rows, so that threads never write the same cache line.
                    count += within(row, rows) & ((row >> 4) & part_mask == part)
                    start += 1
                term += 1
    return count


@simd.helper
def _find(keys: int, count: int, shift: int, starts: int, terms: int) -> Runs:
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


@simd.helper
def mark(runs: Runs, marks: int) -> int:
    """Sets each run's bit. It writes single bytes, so threads with other shares of the rows never meet."""
    for run in range(runs.size):
        row, _ = head(runs, run)
        simd.write(marks, row >> 3, np.uint8(simd.read(marks, row >> 3, np.uint8) | 1 << (row & 7)))
    return 0


def run_adder(lanes: int) -> Any:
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


def _to_memory(lanes: int) -> Any:
    add_run = run_adder(lanes)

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
