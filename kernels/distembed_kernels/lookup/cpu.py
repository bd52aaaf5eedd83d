"""A bag's sum stays in registers, so rows are read in tiles of up to 128 columns (see `simd.Vector`)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distembed_kernels import simd, threads
from distembed_kernels.cpu_bags import (
    ADDRESS,
    CODE,
    ROWS,
    WIDTH,
    Bags,
    address_of,
    at,
    bounds,
    checked_tables,
    index_of,
    item_bytes,
    within,
)
from distembed_kernels.memory import floats
from distembed_kernels.segments import BAGS, FIRST_BAG, MEAN, START, STRIDE, TABLE

_TASK_BAGS = 256
_BAGS_AHEAD = 8
_BLOCK = 1024  # longer bags are summed block by block, or float32 would lose their last ids


def _tile(lanes: int, plain: bool) -> Any:
    """Pools `lanes` to `2 * lanes` columns. A `plain` tile takes unweighted float32 rows, in fewer
    instructions."""
    ahead = {64: 24, 32: 64}.get(lanes, 96)  # ids prefetched; more narrow rows fit the cache

    @simd.helper
    def pool(bags: Bags, table: tuple[int, ...], task: tuple[int, ...], column: int, columns: int) -> int:
        ids, offsets, weights = bags[0], bags[1], 0 if plain else bags[2]
        base, rows, width, code = table[ADDRESS], table[ROWS], table[WIDTH], 0 if plain else table[CODE]
        first, last, out, stride, mean = task
        row_bytes, upper = width * item_bytes(code), columns - lanes
        base, out = base + column * item_bytes(code), out + 4 * column
        faults = 0
        for bag in range(first, last):
            start, stop, bad = bounds(ids, offsets, bag)
            faults += bad
            simd.prefetch_tile(out + 4 * _BAGS_AHEAD * stride, columns, lanes)
            low, high = simd.zeros(lanes), simd.zeros(lanes)
            position = start
            while True:
                block_stop = min(position + _BLOCK, stop)
                while position < block_stop:
                    later = base + at(ids, min(position + ahead, ids[1] - 1)) * row_bytes
                    if plain:
                        simd.prefetch_tile(later, columns, lanes)
                    elif column == 0:  # the later tiles of a small task then find their part in cache
                        simd.prefetch_span(later, row_bytes)
                    row = at(ids, position)
                    if within(row, rows):
                        weight = simd.read(weights, position, np.float32) if weights else np.float32(1)
                        low = simd.add_scaled(low, weight, base + row * row_bytes, 0, code)
                        high = simd.add_scaled(high, weight, base + row * row_bytes, upper, code)
                    else:
                        faults += 1
                    position += 1
                if position - start > _BLOCK:
                    low = simd.add_scaled(low, 1, out, 0, simd.FLOAT32)
                    high = simd.add_scaled(high, 1, out, upper, simd.FLOAT32)
                if position == stop:
                    break
                simd.store_tile(out, columns, lanes, low, high)
                low, high = simd.zeros(lanes), simd.zeros(lanes)
            if mean and stop - start > 1:
                low, high = low * (1 / (stop - start)), high * (1 / (stop - start))
            simd.store_tile(out, columns, lanes, low, high)
            out += 4 * stride
        return faults

    return pool


def _narrowest(plain: bool, lanes: int, *smaller: int) -> Any:
    """Pools some columns in the narrowest tile that holds them."""
    tile = _tile(lanes, plain)
    if not smaller:
        return tile
    narrower = _narrowest(plain, *smaller)

    @simd.inline
    def pool(bags: Bags, table: tuple[int, ...], task: tuple[int, ...], column: int, columns: int) -> int:
        if columns > lanes:
            return tile(bags, table, task, column, columns)
        return narrower(bags, table, task, column, columns)

    return pool


_pool_plain, _pool_any = _narrowest(True, 64, 32, 16, 8, 4), _narrowest(False, 32, 16, 8, 4, 2, 1)


@simd.inline
def _pool(bags: Bags, table: tuple[int, ...], task: tuple[int, ...], plain: bool) -> int:
    width, widest = table[WIDTH], 128 if plain else 64
    faults = 0  # every tile finds the same ones
    for column in range(0, width, widest):
        columns = min(width - column, widest)
        if plain:  # its narrowest tile has 4 columns, so a shorter tail redoes some earlier ones
            faults = _pool_plain(bags, table, task, min(column, width - 4), max(columns, 4))
        else:
            faults = _pool_any(bags, table, task, column, columns)
    return faults


@simd.jit
def _lookup(queue: np.ndarray, tables: np.ndarray, bags: Bags, segments: np.ndarray, out: int) -> int:
    faults = number = 0
    mine = simd.next_task(queue)
    for s in range(len(segments)):
        t, first, count, stride = (
            segments[s, TABLE],
            segments[s, FIRST_BAG],
            segments[s, BAGS],
            segments[s, STRIDE],
        )
        table = tables[t, ADDRESS], tables[t, ROWS], tables[t, WIDTH], tables[t, CODE]
        plain = not bags[2] and table[CODE] == simd.FLOAT32 and table[WIDTH] >= 4
        task_bags = _TASK_BAGS if plain else _TASK_BAGS // 16
        for bag in range(0, count, task_bags):
            if number == mine:
                target = out + 4 * (segments[s, START] + bag * stride)
                task = first + bag, first + min(bag + task_bags, count), target, stride, segments[s, MEAN]
                faults += _pool(bags, table, task, plain)
                mine = simd.next_task(queue)
            number += 1
    return faults


def lookup(
    tables: Sequence[Tensor],
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    segments: Tensor,
    size: int,
) -> tuple[Tensor, Tensor]:
    described = checked_tables(tables, offsets, segments, size)
    out = floats(size, ids.device)
    bags = index_of(ids), index_of(offsets), address_of(weights)
    workers = threads.count(15 * ids.numel() + size / 4)
    faults = threads.run(_lookup, workers, described, bags, segments.numpy(), out.data_ptr())
    return out, torch.from_numpy(np.array([faults]))
