"""A bag's sum stays in registers, so rows are read in power-of-two tiles of up to 128 columns."""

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
    Index,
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
_BLOCK = 1024  # longer bags are summed block by block, or float32 would lose their last ids


def _tile(lanes: int, plain: bool) -> Any:
    """A `plain` tile takes unweighted float32 rows that start on cache lines, in fewer instructions."""
    ahead = 20 if lanes > 64 or not plain else 32  # ids

    @simd.helper
    def pool(
        bags: tuple[Index, Index, int], table: tuple[int, ...], task: tuple[int, ...], column: int
    ) -> int:
        ids, offsets, weights = bags[0], bags[1], 0 if plain else bags[2]
        base, rows, width, code = table[ADDRESS], table[ROWS], table[WIDTH], 0 if plain else table[CODE]
        first, last, out, stride, mean = task
        row_bytes, tile_bytes = width * item_bytes(code), lanes * item_bytes(code)
        base += column * item_bytes(code)
        faults = 0
        for bag in range(first, last):
            start, stop, bad = bounds(ids, offsets, bag)
            faults += bad
            simd.prefetch_lines(out + 4 * (ahead // 4 * stride + column), 4 * lanes)
            total = simd.zeros(lanes)
            position = start
            while True:
                block_stop = min(position + _BLOCK, stop)
                while position < block_stop:
                    later = base + at(ids, min(position + ahead, ids[1] - 1)) * row_bytes
                    if plain:
                        simd.prefetch_lines(later, tile_bytes)
                    elif column == 0:  # the later tiles of a small task then find their part in cache
                        simd.prefetch_span(later, row_bytes)
                    row = at(ids, position)
                    if within(row, rows):
                        weight = simd.read(weights, position, np.float32) if weights else np.float32(1)
                        total = simd.add_scaled(total, weight, base + row * row_bytes, 0, code)
                    else:
                        faults += 1
                    position += 1
                if position - start > _BLOCK:
                    total = simd.add_scaled(total, 1, out, column, simd.FLOAT32)
                if position == stop:
                    break
                simd.store(out, column, column + lanes, total)
                total = simd.zeros(lanes)
            if mean and stop - start > 1:
                total *= 1 / (stop - start)
            simd.store(out, column, column + lanes, total)
            out += 4 * stride
        return faults

    return pool


def _tiles(plain: bool, *sizes: int) -> Any:
    """Pools a task's columns from `column` on, in the widest tiles that fit."""
    lanes, tile = sizes[0], _tile(sizes[0], plain)
    narrower = _tiles(plain, *sizes[1:]) if sizes[1:] else simd.helper(lambda bags, table, task, column: 0)

    @simd.helper
    def pool(
        bags: tuple[Index, Index, int], table: tuple[int, ...], task: tuple[int, ...], column: int
    ) -> int:
        faults = 0  # every tile finds the same ones
        while column + lanes <= table[WIDTH]:
            faults = tile(bags, table, task, column)
            column += lanes
        if table[WIDTH] - column > lanes // 2 and table[WIDTH] >= lanes:  # one overlapping tile beats several
            return tile(bags, table, task, table[WIDTH] - lanes)
        return narrower(bags, table, task, column) if column < table[WIDTH] else faults

    return pool


_pool_plain, _pool_any = _tiles(True, 128, 64, 32, 16), _tiles(False, 64, 32, 16, 8, 4, 1)


@simd.jit
def _lookup(
    queue: np.ndarray, tables: np.ndarray, bags: tuple[Index, Index, int], segments: np.ndarray, out: int
) -> int:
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
        plain = not bags[2] and table[CODE] == simd.FLOAT32 and (table[ADDRESS] | 4 * table[WIDTH]) % 64 == 0
        task_bags = _TASK_BAGS if plain else _TASK_BAGS // 16
        for bag in range(0, count, task_bags):
            if number == mine:
                target = out + 4 * (segments[s, START] + bag * stride)
                task = first + bag, first + min(bag + task_bags, count), target, stride, segments[s, MEAN]
                faults += _pool_plain(bags, table, task, 0) if plain else _pool_any(bags, table, task, 0)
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
