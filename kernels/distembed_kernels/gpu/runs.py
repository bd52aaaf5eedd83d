"""Sorts a batch's ids by table and row on a GPU, so that the gradients of each row can be summed. An *entry*
is one id with the offset of its gradient, and a *run* is the sorted entries that refer to one row. Rows are
numbered across all tables to form the *sort keys*. One sort serves every op on the same bags.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from distembed_kernels import segments as columns
from distembed_kernels.gpu import entries
from distembed_kernels.gpu.entries import BLOCK, Keys
from distembed_kernels.gpu.functions import search
from distembed_kernels.gpu.launch import cdiv, kernel, launch
from distembed_kernels.gpu.tiling import BAGS, FIRST_BAG, LIMIT, SEGMENT_COLUMNS, START, STRIDE
from distembed_kernels.memory import Constants
from distembed_kernels.segments import Bags, Segments, prefix_sum
from distembed_kernels.tables import TableShapes

LONG = tl.constexpr(64)  # entries from which a run is summed in pieces; see `update/gpu_sum.py`


class Runs(NamedTuple):
    """A batch's runs, by table and then row. The tensors are oversized: only the device knows the count."""

    bounds: Tensor  # [tables + 1] each table's first run
    rows: Tensor  # by run: its row in its table, or -1 to leave the run out
    starts: Tensor  # by run: its first sorted entry
    sources: Tensor  # by sorted entry: its gradient's offset in the flat output gradient
    scales: Tensor | None  # by sorted entry: its gradient's scale
    sampled: Tensor  # the run of every `LONG`th sorted entry; empty if no run can be long


class Distinct(NamedTuple):
    """The outputs of `unique`, which `sort_into_runs` can fill as it sorts. `Runs.rows` then holds each run's
    index among its table's runs, and not its row.
    """

    block_keys: bytes  # int64 [row blocks + 1] each block's first key
    ids: Tensor
    inverse: Tensor
    block_bounds: Tensor
    faults: Tensor


def _plan_sort(segments: Segments, row_counts: bytes, block_keys: bytes) -> tuple[Keys, Constants]:
    """Assigns each table its range of sort keys. Returns those ranges, and the arrays that the kernels read:
    the segments, and the first key of each table and of each row block.
    """
    rows = np.frombuffer(row_counts, np.int64)
    segments.check_tables(len(rows))
    keys = Keys.of(segments.array, rows)
    return keys, Constants(keys.segments, np.append(keys.first_keys, np.frombuffer(block_keys, np.int64)))


def sort_into_runs(bags: Bags, tables: TableShapes, distinct: Distinct | None = None) -> Runs:
    """Sorts the bags' ids by table and row, and groups equal ids into runs. The sort is stable."""
    device = bags.ids.device
    plan, constants = bags.segments.plan(
        _plan_sort, tables.row_counts, distinct.block_keys if distinct else b""
    )
    (segments, wanted), wanted_count = constants.on(device), len(constants.arrays[1])
    scaled = bags.weights is not None or plan.has_means
    unsorted = entries.expand_to_entries(bags, plan, segments, scaled, distinct.faults if distinct else None)
    keys, order = unsorted.keys.sort(stable=True)

    size, table_count = keys.numel(), len(plan.first_keys) - 1
    blocks = cdiv(max(size, wanted_count), BLOCK.value)
    span = cdiv(blocks, BLOCK.value) * BLOCK.value  # so that one tile holds the totals of all the spans
    counts = keys.new_empty(size, dtype=torch.int32)
    totals, first_entries = counts.new_empty(cdiv(blocks * BLOCK.value, span)), counts.new_empty(wanted_count)
    counted = keys, size, span, counts, totals, wanted, first_entries
    launch(_count_runs, (totals.numel(),), device, *counted, wanted_count)
    runs = Runs(
        counts.new_empty(table_count + 1),
        torch.empty_like(keys),
        torch.empty_like(counts),
        torch.empty_like(unsorted.sources),
        None if unsorted.scales is None else torch.empty_like(unsorted.scales),
        counts.new_empty((size - 1) // LONG.value),
    )
    results = (distinct.ids, distinct.inverse, distinct.block_bounds) if distinct else (None, None, None)
    edges = table_count, wanted_count - table_count - 2
    launch(_write_runs, (blocks,), device, *counted, *edges, order, *unsorted[1:], *runs, *results)
    return runs


def _plan_distinct_rows(segments: Segments, row_counts: bytes) -> tuple[Keys, Constants]:
    """Plans `runs_of_distinct_ids`: returns the sort keys, and the segments and each table's first run."""
    keys, _ = _plan_sort(segments, row_counts, b"")
    bags = np.bincount(
        segments.array[:, columns.TABLE], segments.array[:, columns.BAGS], len(row_counts) // 8
    )
    return keys, Constants(keys.segments, prefix_sum(bags))


def runs_of_distinct_ids(bags: Bags, tables: TableShapes) -> Runs:
    """Builds the runs without a sort, for ids that are already distinct and sorted.

    Bag `b` must be id `b` alone, the segments must cover the bags in the order of their tables, and a table's
    valid ids must ascend.
    """
    ids, size = bags.ids, entries.entry_count(bags.ids, bags.offsets)
    plan, constants = bags.segments.plan(_plan_distinct_rows, tables.row_counts)
    segments, first_runs = constants.on(ids.device)
    rows, sources = ids.new_empty(size, dtype=torch.int64), ids.new_empty(size, dtype=torch.int64)
    starts = ids.new_empty(size, dtype=torch.int32)
    runs = Runs(starts.new_empty(len(tables) + 1), rows, starts, sources, None, starts[:0])
    arguments = segments, len(plan.segments), ids, size - 1, first_runs, len(tables), *runs[:4]
    launch(_list_rows, (cdiv(max(size, len(tables) + 1), BLOCK.value),), ids.device, *arguments)
    return runs


@kernel
def _count_runs(
    keys: tl.tensor,  # [size] sorted
    size: tl.int32,
    span: tl.int32,
    counts: tl.tensor,  # [size] the runs that start after each entry's span does, up to the entry
    totals: tl.tensor,  # [spans] the runs that start in each
    wanted: tl.tensor,  # [wanted_count] keys
    first_entries: tl.tensor,
    wanted_count: tl.int32,
) -> None:
    """Counts the runs that start in this program's `span` of sorted keys: the first pass of a prefix sum.

    It also writes to `first_entries` the index of the first key at or past each `wanted` key.
    """
    first, total = tl.program_id(0) * span, tl.full((), 0, tl.int32)
    for start in range(first, first + span, BLOCK):
        entry = start + tl.arange(0, BLOCK)
        later = (entry > 0) & (entry < size)
        begins = (tl.load(keys + entry, later, 0) != tl.load(keys + entry - 1, later, 0)).to(tl.int32)
        tl.store(counts + entry, total + tl.cumsum(begins, 0), entry < size)
        total += tl.sum(begins)
        if start < wanted_count:
            key = tl.load(wanted + entry, entry < wanted_count, 0)
            below = search(keys, 1, size, key - 1)
            tl.store(first_entries + entry, below + (tl.load(keys + below) < key), entry < wanted_count)
    tl.store(totals + tl.program_id(0), total)


@triton.jit
def _run_of(entry: tl.tensor, counts: tl.tensor, span: tl.tensor, span_totals: tl.tensor) -> tl.tensor:
    """Returns the number of the run that holds each sorted entry, from the counts of `_count_runs`."""
    earlier = tl.cumsum(span_totals, 0) - span_totals
    return tl.gather(earlier, entry // span, 0) + tl.load(counts + entry)


@kernel
def _write_runs(
    keys: tl.tensor,  # [size] sorted
    size: tl.int32,
    span: tl.int32,
    counts: tl.tensor,  # [size] the runs that start after each entry's span does, up to the entry
    totals: tl.tensor,  # [spans] the runs that start in each
    first_keys: tl.tensor,  # the tables' and one more; then the row blocks' and one more
    first_entries: tl.tensor,
    table_count: tl.int32,
    block_count: tl.int32,
    order: tl.tensor,  # [size] each sorted entry's position in the ids
    unsorted_sources: tl.tensor,
    unsorted_scales: tl.tensor | None,
    bounds: tl.tensor,  # the fields of `Runs` start here
    run_rows: tl.tensor,
    starts: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor | None,
    sampled: tl.tensor,
    distinct: tl.tensor | None,  # with the next two, the outputs of `unique`
    inverse: tl.tensor | None,
    block_bounds: tl.tensor | None,
) -> None:
    """Fills the fields of `Runs` from the sorted keys and, given `distinct`, the outputs of `unique`.

    It copies the entries into sorted order, which saves the update a dependent load.
    """
    first, lane = tl.program_id(0) * BLOCK, tl.arange(0, BLOCK)
    entry, span_totals = first + lane, tl.load(totals + lane, lane <= (size - 1) // span, 0)
    valid = entry < size
    run = tl.sum(tl.where(lane < first // span, span_totals, 0)) + tl.load(counts + entry, valid, 0)
    key, position = tl.load(keys + entry, valid, 0), tl.load(order + entry, valid, 0)
    head = valid & (tl.load(keys + entry - 1, valid & (entry > 0), -1) != key)
    tl.store(starts + run, entry, head)
    tl.store(sampled + entry // LONG, run, (entry < size - 1) & (entry % LONG == LONG - 1))
    tl.store(sources + entry, tl.load(unsorted_sources + position, valid, 0), valid)
    if scales is not None:
        tl.store(scales + entry, tl.load(unsorted_scales + position, valid, 0), valid)
    if first <= table_count:
        table_entry = tl.load(first_entries + entry, entry <= table_count, 0)
        tl.store(bounds + entry, _run_of(table_entry, counts, span, span_totals), entry <= table_count)

    table = search(first_keys, 1, table_count, key)
    if distinct is None:
        tl.store(run_rows + run, key - tl.load(first_keys + table), head)
    else:
        good = valid & (key < tl.load(first_keys + table_count))
        place = run - _run_of(tl.load(first_entries + table), counts, span, span_totals)
        tl.store(run_rows + run, place, head)
        tl.store(inverse + position, tl.where(good, place, -1), valid & (position < size - 1))
        block_keys, block_entries = first_keys + table_count + 1, first_entries + table_count + 1
        block = search(block_keys, 1, block_count, key)
        tl.store(distinct + run, key - tl.load(block_keys + block), head & good)
        if first <= block_count:
            block_entry = tl.load(block_entries + entry, entry <= block_count, 0)
            block_run = _run_of(block_entry, counts, span, span_totals)
            tl.store(block_bounds + entry, block_run, entry <= block_count)


@kernel
def _list_rows(
    segments: tl.tensor,  # [segments, SEGMENT_COLUMNS]
    segment_count: tl.int32,
    ids: tl.tensor,  # [ids]
    id_count: tl.int32,
    first_runs: tl.tensor,  # [tables + 1]
    table_count: tl.int32,
    bounds: tl.tensor,  # the fields of `Runs` start here
    run_rows: tl.tensor,
    starts: tl.tensor,
    sources: tl.tensor,
) -> None:
    """The kernel of `runs_of_distinct_ids`: fills the fields of `Runs` with one run for each id."""
    run = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    segment = segments + search(segments + FIRST_BAG, SEGMENT_COLUMNS, segment_count, run) * SEGMENT_COLUMNS
    within = run - tl.load(segment + FIRST_BAG)
    valid = (run < id_count) & (within < tl.load(segment + BAGS))
    tile_ids = tl.load(ids + run, valid, -1)
    tl.store(run_rows + run, tl.where(tile_ids < tl.load(segment + LIMIT), tile_ids, -1), valid)
    tl.store(starts + run, run, run <= id_count)
    tl.store(sources + run, tl.load(segment + START) + within * tl.load(segment + STRIDE), valid)
    tl.store(bounds + run, tl.load(first_runs + run, run <= table_count, 0), run <= table_count)
