"""`packed_lookup` in Numba. A bag's sum stays in registers, a tile of columns at a time.

A kernel is compiled for each format and tile in use. The last tile may read past its row, into the buffer's
padding at most; those lanes are dropped.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from distembed_kernels.cpu import launch, simd
from distembed_kernels.cpu.launch import IntVector, bag_bounds, in_range, int_vector, read_int
from distembed_kernels.memory import allocate
from distembed_kernels.packed import CODES, FIRST_ROW, FORMAT, LIMIT, PADDING, ROWS, SCALES, WIDTH
from distembed_kernels.packed.cpu_decode import add_row, in_order, pick
from distembed_kernels.packed.formats import BITS, FLOATS, SCALE_BYTES
from distembed_kernels.segments import BAGS, FIRST_BAG, MEAN, START, STRIDE, TABLE

# Ids; offsets; the weights' address and the bytes between them; the address of `_BLANK`.
Bags = tuple[IntVector, IntVector, int, int, int]
_BLANK, _ONE = np.zeros(PADDING, np.uint8), np.ones(1, np.float32)
_BLANK_AT, _UNWEIGHTED = _BLANK.ctypes.data, (_ONE.ctypes.data, 0)
_TASK_BAGS = 256
_BLOCK = 1024  # longer bags are summed block by block, or float32 would lose their last ids
_AHEAD = 40  # ids between a row's prefetch and its use


@simd.inline
def _lanes(width: int) -> int:
    """Returns the SIMD vector size, from 8 to 64 floats, that is used for rows of this width."""
    return 8 if width <= 8 else 16 if width <= 16 else 32 if width <= 32 else 64


@simd.inline
def _prefetch(address: int, size: int) -> None:
    """`simd.prefetch_span` with no branch, for a constant size."""
    for offset in range(0, size, 64):
        simd.prefetch(address + offset)
    simd.prefetch(address + size - 1)


def _pooler(row_format: int, lanes: int) -> Callable[..., int]:
    """Returns a helper that pools a range of bags over `lanes` columns, and counts their faults."""
    bits, scaled = BITS[row_format], row_format not in FLOATS

    def pool(bags: Bags, table: tuple[int, ...], task: tuple[int, ...], column: int) -> int:
        """Dequantises and pools one task's bags from `column` on. Returns the bad ids and bags seen."""
        ids, offsets, weights, weight_bytes, blank = bags
        codes, scales, width, first_row, rows, limit = table
        first, last, out, stride, mean = task
        codes, row_bytes = codes + column * bits // 8, (width * bits + 7) // 8
        faults = 0
        for bag in range(first, last):
            start, stop, bad = bag_bounds(ids, offsets, bag)
            faults += bad
            _prefetch(out + 4 * (4 * stride + column), 4 * lanes)
            position = start
            while True:
                total, block_stop = simd.zeros(lanes), min(position + _BLOCK, stop)
                while position < block_stop:
                    coming = read_int(ids, min(position + _AHEAD, ids[1] - 1)) - first_row
                    coming = pick(in_range(coming, rows), coming, 0)
                    _prefetch(codes + coming * row_bytes, lanes * bits // 8)
                    if scaled:
                        simd.prefetch(scales + coming * SCALE_BYTES)
                    # An id with no row here reads a blank one: pruning would make a branch unpredictable.
                    id_ = read_int(ids, position)
                    row = id_ - first_row
                    held = in_range(row, rows)
                    faults += np.uint64(id_) > np.uint64(limit - 1)
                    total = add_row(
                        total,
                        simd.read(pick(held, weights + position * weight_bytes, blank), 0, np.float32),
                        pick(held, codes + row * row_bytes, blank),
                        pick(held, scales + row * SCALE_BYTES, blank),
                        row_format,
                    )
                    position += 1
                total = in_order(total, row_format)
                if mean and stop - start > 1:
                    total *= 1 / (stop - start)
                if position - start > _BLOCK:
                    total += simd.load(out, column, width, lanes)
                simd.store(out, column, width, total)
                if position == stop:
                    break
            out += 4 * stride
        return faults

    pool.__qualname__ = f"_pool_{row_format}_{lanes}"  # names its symbols
    return simd.helper(pool)


@functools.cache
def _kernel(row_format: int, lanes: int) -> Callable[..., int]:
    """Returns the kernel for the tables of one format and tile width. It passes over the others."""
    pool = _pooler(row_format, lanes)

    def run(
        queue: np.ndarray, data: int, tables: np.ndarray, bags: Bags, segments: np.ndarray, out: int
    ) -> int:
        """Worker loop of `packed_lookup` for tables of this format and tile. Returns the number of faults."""
        faults = number = 0
        my_task = simd.next_task(queue)
        for segment in segments:
            descriptor = tables[segment[TABLE]]
            if descriptor[FORMAT] != row_format or _lanes(descriptor[WIDTH]) != lanes:
                continue
            codes, scales, width = data + descriptor[CODES], data + descriptor[SCALES], descriptor[WIDTH]
            table = codes, scales, width, descriptor[FIRST_ROW], descriptor[ROWS], descriptor[LIMIT]
            first, count, stride = segment[FIRST_BAG], segment[BAGS], segment[STRIDE]
            for bag in range(0, count, _TASK_BAGS):
                if number == my_task:
                    target = out + 4 * (segment[START] + bag * stride)
                    task = first + bag, first + min(bag + _TASK_BAGS, count), target, stride, segment[MEAN]
                    for column in range(0, width, lanes):
                        found = pool(bags, table, task, column)
                    faults += found
                    my_task = simd.next_task(queue)
                number += 1
        return faults

    run.__qualname__ = f"run_{row_format}_{lanes}"  # names its symbols and its cache file
    return simd.jit(run)


@functools.lru_cache(maxsize=256)
def _kernels(tables: bytes) -> list[Callable[..., int]]:
    """The kernels that these tables need."""
    descriptors = np.frombuffer(tables, np.int64).reshape(-1, 7).tolist()
    return [
        _kernel(*kind)
        for kind in {(descriptor[FORMAT], _lanes(descriptor[WIDTH])) for descriptor in descriptors}
    ]


def lookup(
    data: Tensor,  # [bytes] uint8
    tables: Tensor,  # [tables, 7]
    ids: Tensor,  # [ids]
    offsets: Tensor,  # [bags + 1]
    weights: Tensor | None,  # [ids]
    segments: Tensor,  # [segments, 6]
    size: int,
) -> tuple[Tensor, Tensor]:
    """Implements `packed_lookup` on the CPU: returns quantised tables' pooled rows and a fault count."""
    out = allocate(size, torch.float32, data.device)
    factors = _UNWEIGHTED if weights is None else (weights.data_ptr(), 4)
    descriptors, bags = tables.numpy(), (int_vector(ids), int_vector(offsets), *factors, _BLANK_AT)
    workers = launch.thread_count(10 * ids.numel() + size / 4)
    arguments = data.data_ptr(), descriptors, bags, segments.numpy(), out.data_ptr()
    faults = sum(launch.run(kernel, workers, *arguments) for kernel in _kernels(descriptors.tobytes()))
    return out, ids.new_full((1,), faults, dtype=torch.int64)
