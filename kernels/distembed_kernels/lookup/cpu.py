"""`lookup` in Numba. A bag's sum stays in registers, so rows are read in *tiles* of up to 128 columns, each
with a pooling function compiled for its width. A *segment* is a range of bags that use one table.
"""

from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

from distembed_kernels.cpu import launch, simd
from distembed_kernels.cpu.compiling import Variants
from distembed_kernels.cpu.launch import (
    BagAddresses,
    address_of,
    bag_bounds,
    in_range,
    int_vector,
    item_bytes,
    read_int,
)
from distembed_kernels.cpu.rounding import store_rounded_tile
from distembed_kernels.segments import (
    BAD_IDS,
    BAGS,
    DTYPES,
    FIRST_BAG,
    MEAN,
    START,
    STRIDE,
    TABLE,
    Bags,
    Segments,
)
from distembed_kernels.tables import ADDRESS, DTYPE, ROWS, WIDTH, Formats, Tables

_TASK_BAGS, _TASK_IDS = 256, 2**14  # at most, and on average
_BAGS_AHEAD = 8
_NEAR = 12  # ids between a row's move from L2 to L1 and its use
_BLOCK = 1024  # longer bags are summed block by block, or float32 would lose their last ids


def _make_pooler(lanes: int, unweighted_fp32: bool, out_dtype_code: int) -> Callable[..., int]:
    """Returns a function that pools bags over a tile of `lanes` to `2 * lanes` columns.

    With `unweighted_fp32` it takes only float32 rows and no per-sample weights, in fewer instructions.
    """
    rounds, out_bytes = out_dtype_code != simd.FLOAT32, DTYPES[out_dtype_code].itemsize
    ahead = 64 if lanes >= 32 else 96  # ids between a row's prefetch and its use
    half_lanes = (lanes + 1) // 2

    def pool(
        bags: BagAddresses, table: tuple[int, ...], task: tuple[int, ...], column: int, num_columns: int
    ) -> int:
        """Pools a range of bags over `num_columns` columns from `column`, and counts bad ids and offsets.

        `task` is the first bag, the stop bag, the output's address and stride, and whether to take the mean.
        """
        ids, offsets, weights = bags[0], bags[1], 0 if unweighted_fp32 else bags[2]
        base = table[ADDRESS]
        rows = table[ROWS]
        width = table[WIDTH]
        dtype_code = 0 if unweighted_fp32 else table[DTYPE]
        first, last, out, stride, mean = task
        row_bytes, upper = width * item_bytes(dtype_code), num_columns - lanes
        base, out = base + column * item_bytes(dtype_code), out + out_bytes * column
        faults = 0
        earlier_low = earlier_high = simd.zeros(lanes)  # a long bag's blocks, which `out` would round
        for bag in range(first, last):
            start, stop, bad = bag_bounds(ids, offsets, bag)
            faults += bad
            if rounds:
                simd.prefetch_tile(out + 2 * _BAGS_AHEAD * stride, (num_columns + 1) // 2, half_lanes)
            else:
                simd.prefetch_tile(out + 4 * _BAGS_AHEAD * stride, num_columns, lanes)
            low, high = simd.zeros(lanes), simd.zeros(lanes)
            position = start
            while True:
                block_stop = min(position + _BLOCK, stop)
                while position < block_stop:
                    later = base + read_int(ids, min(position + ahead, ids[1] - 1)) * row_bytes
                    if unweighted_fp32:
                        simd.prefetch_tile_l2(later, num_columns, lanes)
                        if lanes <= 16:  # for wider rows this costs more than it saves
                            simd.prefetch(base + read_int(ids, min(position + _NEAR, ids[1] - 1)) * row_bytes)
                    elif column == 0:  # the later tiles of a small task then find their part in cache
                        simd.prefetch_span_l2(later, row_bytes)
                    row = read_int(ids, position)
                    if in_range(row, rows):
                        weight = simd.read(weights, position, np.float32) if weights else np.float32(1)
                        low = simd.add_scaled(low, weight, base + row * row_bytes, 0, dtype_code)
                        high = simd.add_scaled(high, weight, base + row * row_bytes, upper, dtype_code)
                    else:
                        faults += 1
                    position += 1
                if position - start > _BLOCK and rounds:
                    low, high = low + earlier_low, high + earlier_high
                elif position - start > _BLOCK:
                    low = simd.add_scaled(low, 1, out, 0, simd.FLOAT32)
                    high = simd.add_scaled(high, 1, out, upper, simd.FLOAT32)
                if position == stop:
                    break
                if rounds:
                    earlier_low, earlier_high = low, high
                else:
                    simd.store_tile(out, num_columns, lanes, low, high)
                low, high = simd.zeros(lanes), simd.zeros(lanes)
            if mean and stop - start > 1:
                low, high = low * (1 / (stop - start)), high * (1 / (stop - start))
            if rounds:
                store_rounded_tile(out, num_columns, lanes, low, high, out_dtype_code)
            else:
                simd.store_tile(out, num_columns, lanes, low, high)
            out += out_bytes * stride
        return faults

    return pool


_variants = Variants(_make_pooler, ((0, 0, 0), (0, 0, 0), 0), (0,) * 4, (0,) * 5, 0, 0)
_pool = _variants.call
_STEP, _TILE, _LAST_COLUMN, _LAST_TILE, _BAGS_PER_TASK = range(5)  # columns of `_tiles_by_table`


@cache
def tiles_for(width: int, dtype: int, weighted: bool, out_code: int = simd.FLOAT32) -> tuple[int, ...]:
    """Splits a table's width into tiles, and compiles their pooling functions.

    Returns a full tile's width and function address, the last tile's first column and function address, and
    the number of bags per task.
    """
    unweighted_fp32 = not weighted and dtype == simd.FLOAT32 and width >= 4
    step, least = (128, 4) if unweighted_fp32 else (64, 1)
    last = max(0, min((width - 1) // step * step, width - least))  # a short rest redoes some columns
    last_tile = _variants.address(simd.lanes_for(width - last, least), unweighted_fp32, out_code)
    tile = _variants.address(step // 2, unweighted_fp32, out_code) if last else 0
    return step, tile, last, last_tile, _TASK_BAGS if unweighted_fp32 else _TASK_BAGS // 16


@lru_cache(maxsize=64)  # the segments of sequences change with every batch, but their tables do not
def _tiles_by_table(formats: bytes, weighted: bool, out_code: int) -> np.ndarray:
    """Returns each table's column tiles and pooling functions from `tiles_for`, as int64 [tables, 5]."""
    widths, dtypes, *_ = (column.tolist() for column in Formats.from_bytes(formats))
    tiles = [tiles_for(*each, weighted, out_code) for each in zip(widths, dtypes, strict=True)]
    return np.array(tiles, np.int64).reshape(-1, 5)


def _plan_tiles(segments: Segments, formats: bytes, weighted: bool, out_dtype: torch.dtype) -> np.ndarray:
    """Checks the segments, and returns each table's column tiles and pooling functions, [tables, 5]."""
    segments.check(Formats.from_bytes(formats).width)
    return _tiles_by_table(formats, weighted, DTYPES.index(out_dtype))


@simd.jit
def _lookup(
    queue: np.ndarray,
    tables: np.ndarray,  # [tables, COLUMNS] descriptors
    tiles: np.ndarray,  # [tables, 5] from `tiles_for`
    bags: BagAddresses,
    segments: np.ndarray,  # [segments, 6]
    out: int,
    out_bytes: int,
) -> int:
    """Worker loop of `lookup`: pools a range of bags per task. Returns the number of bad ids and offsets."""
    faults = number = 0
    my_task, max_bags = simd.next_task(queue), 1 + _TASK_IDS * bags[1][1] // (bags[0][1] + 1)
    for s in range(len(segments)):
        t = segments[s, TABLE]
        first = segments[s, FIRST_BAG]
        count = segments[s, BAGS]
        stride = segments[s, STRIDE]
        table = tables[t, ADDRESS], tables[t, ROWS], tables[t, WIDTH], tables[t, DTYPE]
        step = tiles[t, _STEP]
        last = tiles[t, _LAST_COLUMN]
        task_bags = min(tiles[t, _BAGS_PER_TASK], max_bags)
        for bag in range(0, count, task_bags):
            if number == my_task:
                target = out + out_bytes * (segments[s, START] + bag * stride)
                task = first + bag, first + min(bag + task_bags, count), target, stride, segments[s, MEAN]
                for column in range(0, last, step):
                    _pool(tiles[t, _TILE], (bags, table, task, column, step))
                # Every tile finds the same faults.
                faults += _pool(tiles[t, _LAST_TILE], (bags, table, task, last, table[WIDTH] - last))
                my_task = simd.next_task(queue)
            number += 1
    return faults


def lookup(tables: Tables, bags: Bags, out: Tensor, faults: Tensor | None) -> None:
    """Implements `lookup` on the CPU: writes each bag's pooled rows to `out`, and counts bad ids."""
    ids, offsets, weights, segments, _ = bags
    tiles = segments.plan(_plan_tiles, tables.formats, weights is not None, out.dtype)
    addresses = int_vector(ids), int_vector(offsets), address_of(weights)
    workers = launch.thread_count(15 * ids.numel() + segments.size / 4)
    target = out.data_ptr(), out.itemsize
    bad = launch.run(_lookup, workers, tables.descriptors, tiles, addresses, segments.array, *target)
    if bad and faults is not None:
        faults[BAD_IDS] += bad
