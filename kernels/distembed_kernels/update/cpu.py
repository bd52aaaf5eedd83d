"""Per table: radix-sort (row, term) keys, then one pass that sums each row's terms and steps the row."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from torch import Tensor

from distembed_kernels.cpu import simd, threads
from distembed_kernels.cpu import sort as cpu_sort
from distembed_kernels.cpu.bags import ADDRESS, CODE, ROWS, WIDTH, Bags, address_of, checked_tables, index_of
from distembed_kernels.segments import BAGS, FIRST_BAG, TABLE
from distembed_kernels.update import cpu_rows, cpu_runs
from distembed_kernels.update.rules import (
    FIRST_COLUMN,
    FIRST_ROW,
    FIRST_SUM,
    FULL_WIDTH,
    L2,
    NEEDS,
    NOISE_KEY,
    Hyper,
)

_FIRST, _SECOND, _ROW_SECOND, _ROW_IDS, _MARKS, _VARIANT = range(6)  # columns of `extras`


@simd.jit
def _update(
    queue: np.ndarray,
    tables: np.ndarray,
    extras: np.ndarray,
    bags: Bags,
    segments: np.ndarray,
    first_segments: np.ndarray,
    tasks: np.ndarray,  # table, part, parts - 1
    grad: int,
    rule: int,
    hyper: np.ndarray,
    places: np.ndarray,
    sums: int,
    sum_lines: int,
    measure: int,
) -> int:
    memory = np.empty(0, np.int64)
    while True:
        task = simd.next_task(queue)
        if task >= len(tasks):
            break
        t = tasks[task, 0]
        first_sum = places[t, FIRST_SUM] if sums else -1
        if measure and first_sum < 0:
            continue
        shard = cpu_rows.Shard(
            tables[t, ADDRESS],
            extras[t, _FIRST],
            extras[t, _SECOND],
            extras[t, _ROW_SECOND],
            extras[t, _ROW_IDS],
            sums + 12 * first_sum if first_sum >= 0 else 0,
            tables[t, WIDTH],
            tables[t, CODE],
            places[t, NOISE_KEY],
            places[t, FIRST_ROW],
            places[t, FIRST_COLUMN],
            places[t, FULL_WIDTH],
        )
        x = hyper[t]
        h = Hyper(x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7], x[8], x[9], x[10], x[11], x[12], x[13])
        mine, share = segments[first_segments[t] : first_segments[t + 1]], (tasks[task, 1], tasks[task, 2])
        memory, scratch, runs = cpu_runs.sort(
            bags, mine, grad, h.grad_scale, tables[t, ROWS], shard.width, share, memory
        )
        if first_sum >= 0 and first_sum + runs.size > sum_lines:
            raise ValueError("sums must have a line for each row")
        if extras[t, _MARKS]:
            cpu_runs.mark(runs, extras[t, _MARKS])
        cpu_rows.step_rows(extras[t, _VARIANT], (runs, shard, h, rule, measure, scratch))
        memory[0] = 0  # only addresses point into it, which would not keep it alive
    return 0


@lru_cache(maxsize=64)
def _variants(rule: int, described: bytes, has_l2: bytes) -> list[int]:
    tables = np.frombuffer(described, np.int64).reshape(-1, 4).tolist()
    pairs = zip(tables, has_l2, strict=True)
    return [cpu_rows.variant(rule, table[WIDTH], table[CODE], bool(l2)) for table, l2 in pairs]


@lru_cache(maxsize=64)
def _whole_tables(count: int) -> np.ndarray:
    return np.arange(count)[:, None] * np.array([1, 0, 0])


def _tasks(
    tables: np.ndarray, offsets: Tensor, segments: np.ndarray, workers: int, cut: np.ndarray
) -> np.ndarray:
    """The tables that have work, largest first. One that would hold up the others is shared out by rows,
    unless it is `cut` by columns: its rows must then be counted in order."""
    if workers == 1:
        return _whole_tables(len(tables))
    first, edges = segments[:, FIRST_BAG], offsets.numpy()
    ids = (edges[first + segments[:, BAGS]] - edges[first]).clip(0) + (segments[:, BAGS] > 0)
    work = np.bincount(segments[:, TABLE], ids, len(tables)) * (tables[:, WIDTH] + 32)
    order = (-work).argsort(kind="stable")[: np.count_nonzero(work)]
    # Every part scans all of its table's ids, so there are few; the count is a power of two.
    wanted = work[order] * ~cut[order] * 1.5 * workers / max(work.sum(), 1)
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
    runs: Sequence[Tensor],
    marks: Sequence[Tensor],
) -> None:
    count, size = len(tables), grad.numel()
    described = checked_tables(tables, offsets, segments, size)
    extras, numbers = np.zeros((count, 6), np.int64), hyper.float().contiguous().numpy()
    extras[:, _VARIANT] = _variants(rule, described.tobytes(), (numbers[:, L2] != 0).tobytes())
    for column, states in (_FIRST, firsts), (_ROW_SECOND if NEEDS[rule].row_second else _SECOND, seconds):
        if states:
            extras[:, column] = list(map(Tensor.data_ptr, states))
    if row_ids:
        extras[:, _ROW_IDS] = [rows.data_ptr() if rows.numel() else 0 for rows in row_ids]
    if marks:
        extras[:, _MARKS] = list(map(Tensor.data_ptr, marks))  # 0 for an empty one
    ordered, first_segments = cpu_sort.by_table(segments.numpy(), count)
    place_table = places.contiguous().numpy()
    workers = threads.count(40 * ids.numel() + size / 2)
    threads.run(
        _update,
        workers,
        described,
        extras,
        (index_of(ids), index_of(offsets), address_of(weights)),
        ordered,
        first_segments,
        _tasks(described, offsets, ordered, workers, place_table[:, FIRST_SUM] >= 0),
        grad.data_ptr(),
        rule,
        numbers,
        place_table,
        address_of(sums),
        0 if sums is None else len(sums),
        measure,
    )
