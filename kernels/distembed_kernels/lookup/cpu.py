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
from distembed_kernels.segments import BAGS, FIRST_BAG, MEAN, START, STRIDE, TABLE

_TASK_BAGS = 256
_BLOCK = 1024  # longer bags are summed block by block, or float32 would lose their last ids


def _tile(lanes: int) -> Any:
    ahead = (
        12 if lanes > 64 else 20 if lanes > 16 else 32
    )  # ids; about as many cache lines as a core can await

    @simd.helper
    def pool(
        bags: tuple[Index, Index, int], table: tuple[int, ...], task: tuple[int, ...], column: int
    ) -> int:
        ids, offsets, weights = bags
        base, rows, width, code = table
        first, last, out, stride, mean = task
        row_bytes, tile_bytes = width * item_bytes(code), lanes * item_bytes(code)
        base += column * item_bytes(code)
        faults = 0
        for bag in range(first, last):
            start, stop, bad = bounds(ids, offsets, bag)
            faults += bad
            simd.prefetch_span(out + 4 * (4 * stride + column), 4 * lanes)
            total = simd.zeros(lanes)
            position = start
            while True:
                block_stop = min(position + _BLOCK, stop)
                while position < block_stop:
                    simd.prefetch_span(
                        base + at(ids, min(position + ahead, ids[1] - 1)) * row_bytes, tile_bytes
                    )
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


_pool128, _pool64, _pool32, _pool16, _pool8, _pool4, _pool1 = map(_tile, (128, 64, 32, 16, 8, 4, 1))


@simd.helper
def _pool(bags: tuple[Index, Index, int], table: tuple[int, ...], task: tuple[int, ...]) -> int:
    column = faults = 0
    while column < table[WIDTH]:
        left = table[WIDTH] - column
        if left >= 128:
            faults, column = _pool128(bags, table, task, column), column + 128
        elif left >= 64:
            faults, column = _pool64(bags, table, task, column), column + 64
        elif left >= 32:
            faults, column = _pool32(bags, table, task, column), column + 32
        elif left >= 16:
            faults, column = _pool16(bags, table, task, column), column + 16
        elif left >= 8:
            faults, column = _pool8(bags, table, task, column), column + 8
        elif left >= 4:
            faults, column = _pool4(bags, table, task, column), column + 4
        else:
            faults, column = _pool1(bags, table, task, column), column + 1
    return faults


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
        for bag in range(0, count, _TASK_BAGS):
            if number == mine:
                target = out + 4 * (segments[s, START] + bag * stride)
                task = first + bag, first + min(bag + _TASK_BAGS, count), target, stride, segments[s, MEAN]
                faults += _pool(bags, table, task)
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
    out = ids.new_empty(size, dtype=torch.float32)
    bags = index_of(ids), index_of(offsets), address_of(weights)
    workers = threads.count(15 * ids.numel() + size / 4)
    faults = threads.run(_lookup, workers, described, bags, segments.numpy(), out.data_ptr())
    return out, ids.new_full((1,), faults, dtype=torch.int64)
