"""Sorts a GPU's entries into a *run* per distinct row. One sort serves every op on the same bags."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from distembed_kernels import segments
from distembed_kernels.gpu import entries as gpu_entries
from distembed_kernels.gpu import tiling
from distembed_kernels.gpu.entries import BLOCK, Walk
from distembed_kernels.gpu.functions import search
from distembed_kernels.gpu.launch import cdiv, constants, kernel, launch
from distembed_kernels.gpu.tiling import FIRST, FIRST_BAG, LINE, ROWS, START, STRIDE
from distembed_kernels.segments import prefix_sum


class Runs(NamedTuple):
    """Ordered by table, then by row. Tensors are sized by a bound; only the device knows how much is used."""

    bounds: Tensor  # [tables + 1] each table's first run
    rows: Tensor  # by run: its row in its table, or -1 to leave the run out
    starts: Tensor  # by run: its first sorted entry
    sources: Tensor  # by sorted entry: where its gradient lies
    scales: Tensor | None  # by sorted entry: its gradient's factor
    numbers: Tensor | None  # by sorted entry: its run; None if every run is one entry

    def to_list(self) -> list[Tensor]:
        """As ops pass them."""
        return [self.rows[:0] if part is None else part for part in self]

    @classmethod
    def from_list(cls, parts: Sequence[Tensor]) -> "Runs":
        bounds, rows, starts, sources, scales, numbers = parts
        return cls(
            bounds, rows, starts, sources, scales if len(scales) else None, numbers if len(numbers) else None
        )


class Distinct(NamedTuple):
    """Asks `sort` for the results of `unique` too. A run's row is then its place among its table's runs."""

    block_keys: np.ndarray  # [row blocks + 1] each block's first key
    ids: Tensor
    inverse: Tensor
    block_bounds: Tensor
    faults: Tensor


@functools.lru_cache(maxsize=256)
def _walk(content: bytes, rows: tuple[int, ...], bags: int) -> Walk:
    found, sizes = np.frombuffer(content, np.int64).reshape(-1, 6), np.array(rows, np.int64)
    segments.check(found, [0] * len(rows), bags, 2**62)
    found = found[found[:, segments.BAGS] > 0]
    table = found[:, segments.TABLE]
    return gpu_entries.walk(tiling.as_lines(found, sizes[table]), table, sizes)


def sort(
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    segment_table: Tensor,
    rows: Sequence[int],
    most_ids: int,
    distinct: Distinct | None = None,
) -> Runs:
    """The entries of one row keep their order."""
    device, walk = ids.device, _walk(segment_table.numpy().tobytes(), tuple(rows), len(offsets) - 1)
    entries = gpu_entries.expand(
        walk,
        ids,
        offsets,
        weights,
        scales=weights is not None or bool(walk.lines[:, tiling.MEAN].any()),
        positions=distinct is not None,
        most_ids=most_ids,
        faults=None if distinct is None else distinct.faults,
    )
    keys, order = entries.keys.sort(stable=True)
    first_keys = walk.first_keys if distinct is None else np.append(walk.first_keys, distinct.block_keys)
    (wanted,) = constants(device, first_keys)
    numbers = torch.empty_like(keys, dtype=torch.int32)
    first_entries, grid = numbers.new_empty(len(wanted)), (cdiv(max(len(keys), len(wanted)), BLOCK.value),)
    launch(_mark_runs, grid, device, keys, len(keys), wanted, len(wanted), numbers, first_entries)
    runs = Runs(
        numbers.new_empty(len(rows) + 1),
        torch.empty_like(keys),
        torch.empty_like(numbers),
        torch.empty_like(entries.sources),
        None if entries.scales is None else torch.empty_like(entries.scales),
        numbers.cumsum_(0),
    )
    unsorted = entries.sources, entries.scales, entries.positions
    edges = wanted, first_entries, len(rows), len(wanted) - len(rows) - 2
    results = (None,) * 3 if distinct is None else (distinct.ids, distinct.inverse, distinct.block_bounds)
    launch(_arrange, grid, device, keys, order, len(keys), *unsorted, *edges, *runs, *results)
    return runs


def of_distinct_rows(ids: Tensor, segment_table: Tensor, rows: Sequence[int]) -> Runs:
    """Runs without a sort: bag `b` is id `b` alone, segment `t` is table `t`'s, and its good ids ascend."""
    walk = _walk(segment_table.numpy().tobytes(), tuple(rows), len(ids))
    first_runs = prefix_sum(segment_table.numpy()[:, segments.BAGS]).astype(np.int32)
    lines, bounds = constants(ids.device, walk.lines, first_runs)
    size = walk.bags + 1
    found, sources = (ids.new_empty(size, dtype=torch.int64) for _ in range(2))
    starts = bounds.new_empty(size)
    arguments = lines, len(lines), walk.bags, ids, found, starts, sources
    launch(_list_rows, (cdiv(size, BLOCK.value),), ids.device, *arguments)
    return Runs(bounds, found, starts, sources, None, None)


@kernel
def _mark_runs(
    keys: tl.tensor,
    size: tl.int32,
    wanted: tl.tensor,
    wanted_count: tl.int32,
    marks: tl.tensor,
    first_entries: tl.tensor,
) -> None:
    """Marks the entries that start a further run, and finds the first at or past each wanted key."""
    entry = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    later = (entry > 0) & (entry < size)
    tl.store(
        marks + entry, tl.load(keys + entry, later, 0) != tl.load(keys + entry - 1, later, 0), entry < size
    )
    if tl.program_id(0) * BLOCK < wanted_count:
        key = tl.load(wanted + entry, entry < wanted_count, 0)
        below = search(keys, 1, size, key - 1)
        tl.store(first_entries + entry, below + (tl.load(keys + below) < key), entry < wanted_count)


@kernel
def _arrange(
    keys: tl.tensor,
    order: tl.tensor,
    size: tl.int32,
    unsorted_sources: tl.tensor,
    unsorted_scales: tl.tensor | None,
    positions: tl.tensor | None,
    first_keys: tl.tensor,  # the tables' and one more; then the row blocks' and one more
    first_entries: tl.tensor,
    table_count: tl.int32,
    block_count: tl.int32,
    bounds: tl.tensor,
    run_rows: tl.tensor,
    starts: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor | None,
    numbers: tl.tensor,
    distinct: tl.tensor | None,
    inverse: tl.tensor | None,
    block_bounds: tl.tensor | None,
) -> None:
    """Lists the runs and puts the entries in sorted order, which saves the update a dependent load."""
    entry = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = entry < size
    origin, run = tl.load(order + entry, live, 0), tl.load(numbers + entry, live, 0)
    head = live & (tl.load(numbers + entry - 1, live & (entry > 0), -1) != run)
    tl.store(starts + run, entry, head)
    tl.store(sources + entry, tl.load(unsorted_sources + origin, live, 0), live)
    if scales is not None:
        tl.store(scales + entry, tl.load(unsorted_scales + origin, live, 0), live)
    is_table = entry <= table_count
    tl.store(bounds + entry, tl.load(numbers + tl.load(first_entries + entry, is_table, 0)), is_table)

    key = tl.load(keys + entry, live, 0)
    table = search(first_keys, 1, table_count, key)
    if distinct is None:
        tl.store(run_rows + run, key - tl.load(first_keys + table), head)
    else:
        good = live & (key < tl.load(first_keys + table_count))
        place = run - tl.load(numbers + tl.load(first_entries + table))
        tl.store(run_rows + run, place, head)
        position = tl.load(positions + origin, live, -1)
        tl.store(inverse + position, tl.where(good, place, -1), position >= 0)
        block_keys, block_entries = first_keys + table_count + 1, first_entries + table_count + 1
        block = search(block_keys, 1, block_count, key)
        tl.store(distinct + run, key - tl.load(block_keys + block), head & good)
        is_block = entry <= block_count
        tl.store(
            block_bounds + entry, tl.load(numbers + tl.load(block_entries + entry, is_block, 0)), is_block
        )


@kernel
def _list_rows(
    lines: tl.tensor,
    line_count: tl.int32,
    bag_count: tl.int32,
    ids: tl.tensor,
    run_rows: tl.tensor,
    starts: tl.tensor,
    sources: tl.tensor,
) -> None:
    run = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = run < bag_count
    line = lines + search(lines + FIRST, LINE, line_count, run) * LINE
    within = run - tl.load(line + FIRST, live, 0)
    named = tl.load(ids + tl.load(line + FIRST_BAG, live, 0) + within, live, -1)
    tl.store(run_rows + run, tl.where(named < tl.load(line + ROWS, live, 0), named, -1), live)
    tl.store(starts + run, run, run <= bag_count)
    tl.store(sources + run, tl.load(line + START, live, 0) + within * tl.load(line + STRIDE, live, 0), live)
