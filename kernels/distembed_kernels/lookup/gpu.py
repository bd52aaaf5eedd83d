"""`lookup` in Triton. A program pools a tile of bags side by side, with several ids of each in flight.

Bags longer than `LONG` would stall their tile. They go on a list instead, and a second kernel gives each one
a large program per slice of columns. Either way a bag's sum depends on that bag alone.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from distembed_kernels.gpu import tiling
from distembed_kernels.gpu.functions import (
    add_to_counter,
    aligned,
    bag_bounds,
    load_floats,
    pointer,
    round_to_dtype_of,
    search,
    store_floats,
)
from distembed_kernels.gpu.launch import cdiv, kernel, launch
from distembed_kernels.gpu.tiling import (
    ADDRESS,
    BAGS,
    FIRST,
    FIRST_BAG,
    MEAN,
    ROWS,
    SEGMENT_COLUMNS,
    START,
    STRIDE,
    TABLE,
    TABLE_COLUMNS,
    WIDTH,
)
from distembed_kernels.memory import Constants
from distembed_kernels.segments import BAD_IDS, LONG_BAGS, MALFORMED, Bags, Segments, prefix_sum
from distembed_kernels.tables import Formats, Tables

LONG = tl.constexpr(256)
_LONG_BAGS, _BAD_IDS = tl.constexpr(LONG_BAGS), tl.constexpr(BAD_IDS)


class _Launches(NamedTuple):
    """The launches of `_pool` and `_pool_long` for the tables of one dtype, padded width and alignment.

    Bags are numbered across all such groups, with each segment rounded up to whole tiles.
    """

    segment_count: int
    first_number: int
    stop_number: int
    grid: tuple[int, int]
    options: dict[str, int]
    long_slices: int
    long_options: dict[str, int]


def lookup(tables: Tables, bags: Bags, out: Tensor, faults: Tensor | None) -> None:
    """Implements `lookup` in Triton: writes each bag's pooled rows to `out`, and counts bad ids."""
    (ids, offsets, weights, segments, _), device = bags, tables.device
    id_count = ids.numel()
    constants, plan = segments.plan(
        _plan_launches, tables.formats, id_count <= segments.bag_count, weights is not None, out.itemsize
    )
    if out.dtype == torch.bfloat16:
        out = out.view(torch.uint16)  # see `functions`
    max_long = 0 if segments.single_ids else min(id_count // (LONG.value + 1), 512)
    if faults is None:  # nobody reads the count of bad ids, so only the count of long bags must start at zero
        faults = (ids.new_zeros if max_long else ids.new_empty)(MALFORMED, dtype=torch.int64)
    long_bags = ids.new_empty(segments.bag_count if max_long else 1, dtype=torch.int64)
    for mine, each in zip(constants.on(device), plan, strict=True):
        shared = tables.on_device, mine, each.segment_count, ids, id_count, offsets, weights, out, faults
        launch(
            _pool, each.grid, device, *shared, long_bags, long_bags.numel(), each.first_number, **each.options
        )
        if max_long:
            numbers = long_bags, each.first_number, each.stop_number
            launch(_pool_long, (max_long, each.long_slices), device, *shared, *numbers, **each.long_options)


def _plan_launches(
    segments: Segments, formats: bytes, one_hot: bool, weighted: bool, out_bytes: int
) -> tuple[Constants, list[_Launches]]:
    """Groups the segments by their tables' dtype, width and alignment, and plans each group's launches."""
    tables = Formats.from_bytes(formats)
    kinds, numbers = tiling.kinds_of(segments, tables)
    every, arrays, plan, first_number = tiling.device_segments(segments.array), [], [], 0
    for number, kind in enumerate(kinds):
        mine = every[numbers[every[:, TABLE.value]] == number]
        short = _short_options(kind, one_hot, weighted)
        if out_bytes == 2 and kind.align == 8 and not (mine[:, [START.value, STRIDE.value]] % 8).any():
            short["BUFFER_ALIGN"] = 8  # a thread stores its eight values at once
        long = kind.options(max(16, 4 * kind.align), 8, num_warps=8)  # slices of 64 bytes, a DRAM burst
        first_tiles = prefix_sum(cdiv(mine[:, BAGS.value], short["TILE"]))
        mine[:, FIRST.value] = first_number + first_tiles[:-1] * short["TILE"]
        width, tiles = int(np.max(tables.width[numbers == number])), int(first_tiles[-1])
        stop_number = first_number + tiles * short["TILE"]
        grid, slices = (tiles, cdiv(width, short["COLUMNS"])), cdiv(width, long["COLUMNS"])
        arrays.append(mine)
        plan.append(_Launches(len(mine), first_number, stop_number, grid, short, slices, long))
        first_number = stop_number
    return Constants(*arrays), plan


def _short_options(kind: tiling.Kind, one_hot: bool, weighted: bool) -> dict[str, int]:
    """Returns the tile shape and other launch options of `_pool`, the kernel for all but the long bags.

    `one_hot` says that bags average one id at most.
    """
    # A bag takes more of a thread's registers where it has eight sums, where those are regrouped for narrower
    # stores, and where its row spans both warps.
    spans_warps = kind.align < 4 and kind.columns > 32 * kind.align
    costly = kind.align == 8 or kind.buffer_align < kind.align or spans_warps
    bags_per_thread = 1 if costly else 2
    if one_hot:  # only more bags can put more rows in flight, but their weights take registers too
        bags_per_thread = 2 if costly or weighted else 4
    options = kind.options(max(128, 32 * kind.align), bags_per_thread)
    if kind.columns >= 16:
        # Given as many bags as threads, Triton loads an id per thread and deals them out in shared memory.
        options["TILE"] = min(options["TILE"], 16 * tiling.WARPS)
    return options | {"DEPTH": 1 if one_hot else 4}


@triton.jit
def _table_of(
    tables: tl.tensor, segment: tl.tensor, DTYPE: tl.constexpr, ALIGN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A pointer to the segment's table, its number of rows and its width."""
    table = tables + tl.load(segment + TABLE) * TABLE_COLUMNS
    width = aligned(tl.load(table + WIDTH).to(tl.int32), ALIGN)
    return pointer(tl.load(table + ADDRESS), DTYPE, ALIGN), tl.load(table + ROWS), width


@kernel
def _pool(
    tables: tl.tensor,  # [tables, TABLE_COLUMNS] descriptors
    segments: tl.tensor,  # [segments, SEGMENT_COLUMNS]
    segment_count: tl.int32,
    ids: tl.tensor,  # [ids]
    id_count: tl.int64,
    offsets: tl.tensor,  # [bags + 1]
    weights: tl.tensor | None,  # [ids]
    out: tl.tensor,  # flat; the segments say where each bag goes
    counters: tl.tensor,  # the batch's `faults`
    long_bags: tl.tensor,  # [bags] room for the numbers of the long bags
    long_bag_capacity: tl.int64,
    first_number: tl.int64,  # of this launch's first bag, counted through all kinds
    DTYPE: tl.constexpr,
    ALIGN: tl.constexpr,
    BUFFER_ALIGN: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The kernel of `lookup`: pools `TILE` bags over `COLUMNS` columns, and counts out-of-range ids.

    Bags of more than `LONG` ids are only appended to `long_bags`, for `_pool_long`.
    """
    first = first_number + tl.program_id(0).to(tl.int64) * TILE
    segment = segments + search(segments + FIRST, SEGMENT_COLUMNS, segment_count, first) * SEGMENT_COLUMNS
    table, rows, width = _table_of(tables, segment, DTYPE, ALIGN)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    # A bag is the tile's first plus a lane, so that no 64-bit number per bag stays in registers.
    first_bag, lane = first - tl.load(segment + FIRST), tl.arange(0, TILE)[:, None]
    valid = lane < tl.minimum(tl.load(segment + BAGS) - first_bag, TILE).to(tl.int32)
    offsets += tl.load(segment + FIRST_BAG) + first_bag
    start, whole_length, bad = bag_bounds(offsets + lane, valid, id_count)
    long = whole_length > LONG
    length = tl.where(long, 0, whole_length).to(tl.int32)
    longest = tl.max(tl.minimum(whole_length, LONG + 1).to(tl.int32))
    if longest > LONG:
        if tl.program_id(1) == 0:
            place = tl.atomic_add(counters + _LONG_BAGS + length * 0, 1, long, sem="relaxed")
            tl.store(long_bags + place, first + lane, long & (place >= 0) & (place < long_bag_capacity))
        longest = tl.max(length)

    total = tl.full((TILE, COLUMNS), 0, tl.float32)
    faults = bad.to(tl.int32)
    for step in range(0, longest, DEPTH):
        # Three passes, so that all the loads of one are issued before the next waits for any.
        tile_ids = ()  # type: tuple
        for k in tl.static_range(DEPTH):
            tile_ids += (tl.load(ids + start + (step + k), step + k < length, -1).to(tl.int64),)
        terms = ()  # type: tuple
        for k in tl.static_range(DEPTH):
            good = (tile_ids[k] >= 0) & (tile_ids[k] < rows)
            faults += ((step + k < length) & ~good).to(tl.int32)
            weight = 1.0 if weights is None else tl.load(weights + start + (step + k), good, 0)
            terms += (weight, load_floats(table + tile_ids[k] * width + column, good & (column < width)))
        for k in tl.static_range(DEPTH):
            total = tl.fma(terms[2 * k], terms[2 * k + 1], total)

    if tl.load(segment + MEAN) != 0:
        total /= tl.maximum(length, 1).to(tl.float32)
    stride = aligned(tl.load(segment + STRIDE), BUFFER_ALIGN)
    target = aligned(tl.load(segment + START), BUFFER_ALIGN) + first_bag * stride + lane * stride
    if BUFFER_ALIGN == 8:
        tl.store(out + target + column, round_to_dtype_of(out, total), valid & ~long & (column < width))
    else:
        store_floats(out + target, tl.program_id(1) * COLUMNS, width, valid & ~long, total, ALIGN)
    if tl.program_id(1) == 0:
        add_to_counter(counters + _BAD_IDS, faults)


@kernel
def _pool_long(
    tables: tl.tensor,  # [tables, TABLE_COLUMNS] descriptors
    segments: tl.tensor,  # [segments, SEGMENT_COLUMNS]
    segment_count: tl.int32,
    ids: tl.tensor,  # [ids]
    id_count: tl.int64,
    offsets: tl.tensor,  # [bags + 1]
    weights: tl.tensor | None,  # [ids]
    out: tl.tensor,  # flat; the segments say where each bag goes
    counters: tl.tensor,  # the batch's `faults`
    long_bags: tl.tensor,  # [bags] room for the numbers of the long bags
    first_number: tl.int64,  # of this launch's first bag, counted through all kinds
    stop_number: tl.int64,
    DTYPE: tl.constexpr,
    ALIGN: tl.constexpr,
    BUFFER_ALIGN: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Pools the bags of more than `LONG` ids, which `_pool` listed in `long_bags`, `TILE` ids at a time."""
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    for place in range(tl.program_id(0), tl.load(counters + _LONG_BAGS), tl.num_programs(0)):
        lane = tl.load(long_bags + place)
        mine = (lane >= first_number) & (lane < stop_number)  # the list also has other kinds' bags
        segment = segments + search(segments + FIRST, SEGMENT_COLUMNS, segment_count, lane) * SEGMENT_COLUMNS
        table, rows, width = _table_of(tables, segment, DTYPE, ALIGN)
        bag = lane - tl.load(segment + FIRST)
        start, length, _ = bag_bounds(offsets + tl.load(segment + FIRST_BAG) + bag, mine, id_count)
        stop = start + length

        total = tl.full((TILE, COLUMNS), 0, tl.float32)
        faults = tl.full((TILE, 1), 0, tl.int32)
        position = start + tl.arange(0, TILE)[:, None]
        following = tl.load(ids + position, position < stop, -1)
        for _step in range(start, stop, TILE):
            # Few programs run, so nothing else would hide the wait for the next ids.
            tile_ids = following.to(tl.int64)
            following = tl.load(ids + position + TILE, position + TILE < stop, -1)
            good = (tile_ids >= 0) & (tile_ids < rows)
            faults += ((position < stop) & ~good).to(tl.int32)
            weight = 1.0 if weights is None else tl.load(weights + position, good, 0)
            total += weight * load_floats(table + tile_ids * width + column, good & (column < width))
            position += TILE

        pooled = tl.sum(total, 0) / tl.where(tl.load(segment + MEAN) != 0, length, 1).to(tl.float32)
        target = out + tl.load(segment + START) + bag * tl.load(segment + STRIDE)
        tl.store(target + column, round_to_dtype_of(out, pooled), mine & (column < width))
        if tl.program_id(1) == 0:
            add_to_counter(counters + _BAD_IDS, faults)
