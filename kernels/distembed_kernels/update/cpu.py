"""`update` in Numba. For each table it radix-sorts the ids, then sums each row's gradients and updates it. A
*row loop* does the last two, and is compiled for the table's optimizer `rule`, width and dtype.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple
from torch import Tensor

from distembed_kernels import tables as columns
from distembed_kernels.cpu import launch, simd
from distembed_kernels.cpu.launch import BagAddresses, address_of, int_vector
from distembed_kernels.cpu.sort import segments_by_table
from distembed_kernels.segments import BAGS, FIRST_BAG, TABLE, Bags, Segments
from distembed_kernels.tables import Formats, Tables
from distembed_kernels.update import NewStep, RowSums, StepState, check_state, cpu_rows, cpu_runs, rules
from distembed_kernels.update.rules import GROUP, IDLE_STEPS, STEPS, Hyper

_HYPER_COLUMNS = len(Hyper._fields)
# `ACCUMULATE` has no state. For tables that keep no row-wise float it runs as SGD at this rate.
_ADDING = np.zeros((1, 3), np.int64), np.array([Hyper(lr=-1)], np.float32)


@simd.jit
def _count_step(
    settings: np.ndarray, counts: np.ndarray, hyper: np.ndarray, idle: np.ndarray, rule: int, skip: bool
) -> None:
    """Advances each table's step count, and writes its hyper-parameters for that step to `hyper`.

    `idle` flags the tables with no gradient, and `skip` tells the update to change no row.
    """
    previous, skips_idle = (-1, -1, -1), rule in rules.SKIP_IDLE_STEPS  # a table, its group and its step
    for t in range(len(counts)):
        group = counts[t, GROUP]
        if group < 0:
            continue
        counts[t, STEPS] += 1
        counts[t, IDLE_STEPS] += idle[t]
        step = max(counts[t, STEPS] - counts[t, IDLE_STEPS] * skips_idle, 1)
        if previous[1:] == (group, step):  # as for most tables
            for column in range(hyper.shape[1]):
                hyper[t, column] = hyper[previous[0], column]
            continue
        previous, given = (t, group, step), settings[group]
        for column in range(hyper.shape[1]):
            hyper[t, column] = given[column]
        hyper[t, rules.LR] = given[rules.LR] / (1 + (step - 1) * given[rules.LR_DECAY])
        hyper[t, rules.SKIP] = skip
        if rule in rules.CORRECT_BIAS:
            hyper[t, rules.BIAS_CORRECTION1] = 1 / (1 - given[rules.BETA1] ** step)
            hyper[t, rules.BIAS_CORRECTION2] = 1 / (1 - given[rules.BETA2] ** step)
        if rule == rules.MOMENTUM and step == 1:
            hyper[t, rules.GRAD_WEIGHT1] = 1


def count_step(state: StepState, rule: int, new_step: NewStep) -> None:
    """Implements `count_step` on the CPU: advances the step counts and recomputes `state.hyper`."""
    skip = new_step.faults is not None and any(new_step.faults.tolist())
    _count_step(*state.arrays, new_step.idle.arrays[0], rule, skip)


@simd.jit
def _update(
    queue: np.ndarray,
    tables: np.ndarray,  # [tables, COLUMNS] descriptors
    variants: np.ndarray,  # [tables] from `cpu_rows.variant`
    bags: BagAddresses,
    segments: np.ndarray,  # [segments, 6]
    first_segments: np.ndarray,  # [tables + 1]
    tasks: np.ndarray,  # [tasks, 3] table, share, shares - 1
    grad: int,  # address of the output's gradient
    rule: int,
    counts: np.ndarray,  # this and `hyper` have a row per table, or one for all
    hyper: np.ndarray,
    sums: tuple[int, int, int],  # the addresses of `RowSums`' fields, and its number of rows
    measure: int,
) -> int:
    """Worker loop of `update`: each task sorts the ids of a table, or of a share of its rows, and updates."""
    memory = np.empty(0, np.int64)
    while True:
        task = simd.next_task(queue)
        if task >= len(tasks):
            break
        t = tasks[task, 0]
        table, x = tables[t], hyper[min(t, len(hyper) - 1)]
        h = Hyper(*to_fixed_tuple(x, _HYPER_COLUMNS))
        first_sum = simd.read(sums[1], t, np.int64) if sums[0] else -1
        if h.skip or (measure and first_sum < 0):
            continue
        second, by_row = table[columns.SECOND_MOMENT], table[columns.STATE] & columns.HAS_ROW_SECOND
        shard = cpu_rows.Shard(
            table[columns.ADDRESS],
            table[columns.FIRST_MOMENT],
            0 if by_row else second,
            second if by_row else 0,
            table[columns.ROW_IDS],
            sums[0] + 12 * first_sum if first_sum >= 0 else 0,
            table[columns.WIDTH],
            table[columns.DTYPE],
            table[columns.NOISE_KEY] + counts[min(t, len(counts) - 1), STEPS] * rules.STEP_KEY,
            table[columns.FIRST_ROW],
            table[columns.FIRST_COLUMN],
            table[columns.FULL_WIDTH],
        )
        table_segments = segments[first_segments[t] : first_segments[t + 1]]
        share = (tasks[task, 1], tasks[task, 2])
        memory, scratch, runs = cpu_runs.sort_into_runs(
            bags, table_segments, grad, h.grad_scale, table[columns.ROWS], shard.width, share, memory
        )
        if first_sum >= 0 and first_sum + runs.size > sums[2]:
            raise ValueError("the sums must have a row for each row that is updated")
        if table[columns.CHANGED]:
            cpu_runs.mark_changed(runs, table[columns.CHANGED])
        cpu_rows.step_rows(variants[t], (runs, shard, h, rule, measure, scratch))
        memory[0] = 0  # only addresses point into it, which would not keep it alive
    return 0


class _Plan(NamedTuple):
    rule: int
    variants: np.ndarray  # [tables] see `cpu_rows.variant`
    segments: np.ndarray  # these two are from `segments_by_table`
    first_segments: np.ndarray
    tasks: np.ndarray  # for one thread: each table that has segments, whole


def _plan_update(segments: Segments, formats: bytes, rule: int) -> _Plan:
    """Checks the tables' optimizer state, compiles their row loops, and groups the segments by table."""
    tables = Formats.from_bytes(formats)
    if not check_state(segments, tables, rule) and rule == rules.ACCUMULATE:
        rule = rules.SGD
    ordered, first = segments_by_table(segments, len(tables.width))
    tasks = np.flatnonzero(first[1:] > first[:-1])[:, None] * np.array([1, 0, 0])
    return _Plan(rule, _row_loop_addresses(formats, rule), ordered, first, tasks)


@lru_cache(maxsize=64)  # the segments of sequences change with every batch, but their tables do not
def _row_loop_addresses(formats: bytes, rule: int) -> np.ndarray:
    """Returns the address of each table's compiled row loop for this update rule, int64 [tables]."""
    widths, dtypes, *_ = (column.tolist() for column in Formats.from_bytes(formats))
    return np.array([cpu_rows.variant(rule, *each) for each in zip(widths, dtypes, strict=True)], np.int64)


def _split_into_tasks(
    tables: Tables, offsets: Tensor, segments: np.ndarray, num_threads: int, sums: RowSums | None
) -> np.ndarray:
    """Returns the threads' tasks, largest table first, as `[tasks, 3]`: table, share, and share count - 1.

    A table that would hold up the others has its rows split into several shares, unless it is sharded by
    columns: its rows must then be visited in order.
    """
    first, edges = segments[:, FIRST_BAG], offsets.numpy()
    ids = (edges[first + segments[:, BAGS]] - edges[first]).clip(0) + (segments[:, BAGS] > 0)
    work = np.bincount(segments[:, TABLE], ids, len(tables)) * (tables.widths + 32)
    order = (-work).argsort(kind="stable")[: np.count_nonzero(work)]
    whole = True if sums is None else sums.first_rows.arrays[0][order] < 0
    # Every part scans all of its table's ids, so there are few; the count is a power of two.
    wanted = work[order] * whole * 1.5 * num_threads / max(work.sum(), 1)
    parts = 1 << np.ceil(np.log2(wanted.clip(1, num_threads))).astype(np.int64)
    part = np.arange(parts.sum()) - (parts.cumsum() - parts).repeat(parts)
    return np.column_stack([order.repeat(parts), part, parts.repeat(parts) - 1])


def update(
    tables: Tables,
    bags: Bags,
    grad: Tensor,
    rule: int,
    state: StepState | None,
    new_step: NewStep | None,
    runs: None,
    sums: RowSums | None,
    measure: int,
) -> None:
    """Implements `update` on the CPU: sums each row's gradients and applies the optimizer `rule`."""
    ids, offsets, weights, segments, _ = bags
    plan = segments.plan(_plan_update, tables.formats, rule)
    if state is not None and new_step is not None:
        count_step(state, rule, new_step)
    workers = launch.thread_count(40 * ids.numel() + segments.size / 2)
    launch.run(
        _update,
        workers,
        tables.descriptors,
        plan.variants,
        (int_vector(ids), int_vector(offsets), address_of(weights)),
        plan.segments,
        plan.first_segments,
        plan.tasks if workers == 1 else _split_into_tasks(tables, offsets, plan.segments, workers, sums),
        grad.data_ptr(),
        plan.rule,
        *(_ADDING if state is None else state.arrays[1:]),
        (0, 0, 0) if sums is None else _row_sum_addresses(sums),
        measure,
    )


def _row_sum_addresses(sums: RowSums) -> tuple[int, int, int]:
    """Returns `sums` as the kernel takes it: the addresses of its two fields, and its number of rows."""
    return sums.values.data_ptr(), sums.first_rows.arrays[0].ctypes.data, len(sums.values)
