"""Per table: radix-sort (row, term) keys, then one pass that sums each row's terms and steps the row.

A *term* is a gradient row and its factor: one per bag, or one per id where ids are weighted.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from distembed_kernels import cpu_noise, cpu_sort, simd, threads
from distembed_kernels.cpu_bags import (
    ADDRESS,
    CODE,
    ROWS,
    WIDTH,
    Index,
    address_of,
    at,
    bounds,
    checked_tables,
    index_of,
    item_bytes,
    within,
)
from distembed_kernels.segments import BAGS, FIRST_BAG, MEAN, START, STRIDE, TABLE
from distembed_kernels.update.cpu_rules import step_row
from distembed_kernels.update.rules import (
    FIRST_COLUMN,
    FIRST_ROW,
    FULL_WIDTH,
    NEEDS,
    NOISE_KEY,
    Hyper,
)

_AHEAD = 8  # rows
_BLOCK = 1024  # longer runs are summed block by block, or float32 would lose their last terms
_FIRST, _SECOND, _ROW_SECOND, _ROW_IDS = range(4)  # columns of `extras`
_GRAD, _FACTOR, _BAG = 0, 2, 2  # a term is 24 bytes: int64 item 0, float32 item 2, int64 item 2


@simd.helper
def _collect(
    bags: tuple[Index, Index, int],
    segments: np.ndarray,
    grad: int,
    rows: int,
    share: tuple[int, int],
    keys: int,
    shift: int,
    terms: int,
) -> int:
    """Writes the terms, and a key for each good id in this thread's share of the rows. Returns their count."""
    ids, offsets, weights = bags
    part, part_mask = share
    count = term = 0
    for s in range(len(segments)):
        for i in range(segments[s, BAGS]):
            bag = segments[s, FIRST_BAG] + i
            start, stop, _ = bounds(ids, offsets, bag)
            factor = np.float32(1 / (stop - start) if segments[s, MEAN] else 1)
            for position in range(start, stop):
                if weights or position == start:
                    weight = simd.read(weights, position, np.float32) if weights else np.float32(1)
                    simd.write(
                        terms + 24 * term, _GRAD, grad + 4 * (segments[s, START] + i * segments[s, STRIDE])
                    )
                    simd.write(terms + 24 * term, _FACTOR, factor * weight)
                    simd.write(terms + 24 * term, _BAG, bag)
                    term += 1
                row = at(ids, position)
                simd.write(keys, count, (row << shift) | (term - 1))
                # Shares are dealt in runs of 16 rows, so that threads never write the same cache line.
                count += within(row, rows) & ((row >> 4) & part_mask == part)
    return count


def _tile(lanes: int) -> Any:
    @simd.inline
    def add_up(run: tuple[int, ...], scale: Any, out: int, column: int) -> int:
        keys, start, stop, mask, terms = run
        position = start
        while position < stop:
            total = simd.zeros(lanes)
            block_stop = min(position + _BLOCK, stop)
            while position < block_stop:
                term = terms + 24 * (simd.read(keys, position, np.int64) & mask)
                factor = scale * simd.read(term, _FACTOR, np.float32)
                total = simd.add_scaled(total, factor, simd.read(term, _GRAD, np.int64), column, simd.FLOAT32)
                position += 1
            if position - start > _BLOCK:
                total = simd.add_scaled(total, 1, out, column, simd.FLOAT32)
            simd.store(out, column, column + lanes, total)
        return column + lanes

    return add_up


_add64, _add16, _add4, _add1 = map(_tile, (64, 16, 4, 1))


@simd.inline
def _add_up(run: tuple[int, ...], scale: Any, out: int, width: int) -> None:
    column = 0
    while column + 64 <= width:
        column = _add64(run, scale, out, column)
    while column + 16 <= width:
        column = _add16(run, scale, out, column)
    while column + 4 <= width:
        column = _add4(run, scale, out, column)
    while column < width:
        column = _add1(run, scale, out, column)


@simd.helper
def _find_runs(keys: int, count: int, shift: int, starts: int) -> int:
    runs, previous = 0, -1
    for position in range(count):
        row = simd.read(keys, position, np.int64) >> shift
        simd.write(starts, runs, position)
        runs += row != previous
        previous = row
    simd.write(starts, runs, count)
    return runs


@simd.jit
def _update(
    queue: np.ndarray,
    tables: np.ndarray,
    extras: np.ndarray,
    bags: tuple[Index, Index, int],
    segments: np.ndarray,
    first_segments: np.ndarray,
    tasks: np.ndarray,  # table, part, parts - 1
    grad: int,
    rule: int,
    hyper: np.ndarray,
    places: np.ndarray,
    sums: int,
    measure: int,
) -> int:
    memory = np.empty(0, np.int64)
    while True:
        task = simd.next_task(queue)
        if task >= len(tasks):
            break
        t = tasks[task, 0]
        base, rows, width, code = tables[t, ADDRESS], tables[t, ROWS], tables[t, WIDTH], tables[t, CODE]
        first, second, row_second, row_ids = (
            extras[t, _FIRST],
            extras[t, _SECOND],
            extras[t, _ROW_SECOND],
            extras[t, _ROW_IDS],
        )
        x = hyper[t]
        h = Hyper(x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7], x[8], x[9], x[10], x[11], x[12], x[13])
        mine = segments[first_segments[t] : first_segments[t + 1]]

        room = cpu_sort.count_ids(bags[0], bags[1], mine) + 1
        shift, row_bits = cpu_sort.bits_below(room), cpu_sort.bits_below(rows)
        if shift + row_bits > 63:
            raise OverflowError("a table's rows times its ids in one step must stay below 2**63")
        if len(memory) < 5 * room + width + 16:
            memory = np.empty(5 * room + width + 16, np.int64)
        g = (np.int64(memory.ctypes.data) + 63) & -64
        widened = g + 4 * width
        keys = g + 8 * width
        spare, terms = keys + 8 * room, keys + 16 * room

        count = _collect(bags, mine, grad, rows, (tasks[task, 1], tasks[task, 2]), keys, shift, terms)
        keys, starts = cpu_sort.sort(keys, spare, count, shift, row_bits)
        runs = _find_runs(keys, count, shift, starts)

        mask, row_bytes = (1 << shift) - 1, width * item_bytes(code)
        for run in range(runs):
            key = simd.read(keys, simd.read(starts, min(run + _AHEAD, runs - 1), np.int64), np.int64)
            row = key >> shift
            simd.prefetch_span(base + row * row_bytes, row_bytes)
            simd.prefetch_span(simd.read(terms + 24 * (key & mask), _GRAD, np.int64), 4 * width)
            if row_second:
                simd.prefetch(row_second + 4 * row)
            if first:
                simd.prefetch_span(first + 4 * row * width, 4 * width)
            if second:
                simd.prefetch_span(second + 4 * row * width, 4 * width)

            start, stop = simd.read(starts, run, np.int64), simd.read(starts, run + 1, np.int64)
            key = simd.read(keys, start, np.int64)
            row = key >> shift
            _add_up((keys, start, stop, mask, terms), h.grad_scale, g, width)
            stored = base + row * row_bytes
            if code != simd.FLOAT32:
                cpu_noise.widen(stored, widened, width, code)
            addresses = (
                stored if code == simd.FLOAT32 else widened,
                g,
                first + 4 * row * width if first else 0,
                second + 4 * row * width if second else 0,
                row_second + 4 * row if row_second else 0,
            )
            row_sums = sums + 12 * simd.read(terms + 24 * (key & mask), _BAG, np.int64) if sums else 0
            step_row(rule, h, addresses, width, places[t, FULL_WIDTH], row_sums, measure)
            if code != simd.FLOAT32 and not measure:
                number = places[t, FIRST_ROW] + (simd.read(row_ids, row, np.int64) if row_ids else row)
                z = cpu_noise.row_hash(places[t, NOISE_KEY], number)
                cpu_noise.narrow(widened, stored, width, code, z, places[t, FIRST_COLUMN])
        memory[0] = 0  # only addresses point into it, which would not keep it alive
    return 0


def _tasks(tables: np.ndarray, offsets: Tensor, segments: np.ndarray, workers: int) -> np.ndarray:
    """The tables that have work, largest first. One that would hold up the others is shared out by rows."""
    first, edges = segments[:, FIRST_BAG], offsets.numpy()
    ids = (edges[first + segments[:, BAGS]] - edges[first]).clip(0) + (segments[:, BAGS] > 0)
    work = np.bincount(segments[:, TABLE], ids, len(tables)) * (tables[:, WIDTH] + 32)
    order = (-work).argsort(kind="stable")[: np.count_nonzero(work)]
    # Every part scans all of its table's ids, so there are few; the count is a power of two.
    wanted = work[order] * (1.5 * workers if workers > 1 else 0) / max(work.sum(), 1)
    parts = 1 << np.ceil(np.log2(wanted.clip(1, workers))).astype(np.int64)
    part = np.arange(parts.sum()) - (parts.cumsum() - parts).repeat(parts)
    return np.column_stack([order.repeat(parts), part, parts.repeat(parts) - 1])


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
    described = checked_tables(tables, offsets, segments, grad.numel())
    extras = np.zeros((len(tables), 4), np.int64)
    columns = (
        (_FIRST, firsts),
        (_ROW_SECOND if NEEDS[rule].row_second else _SECOND, seconds),
        (_ROW_IDS, row_ids),
    )
    for column, tensors in columns:
        if tensors:
            extras[:, column] = [tensor.data_ptr() if tensor.numel() else 0 for tensor in tensors]
    ordered, first_segments = cpu_sort.by_table(segments.numpy(), len(tables))
    workers = threads.count(40 * ids.numel() + grad.numel() / 2)
    threads.run(
        _update,
        workers,
        described,
        extras,
        (index_of(ids), index_of(offsets), address_of(weights)),
        ordered,
        first_segments,
        _tasks(described, offsets, ordered, workers),
        grad.data_ptr(),
        rule,
        hyper.float().contiguous().numpy(),
        places.contiguous().numpy(),
        address_of(sums),
        measure,
    )
