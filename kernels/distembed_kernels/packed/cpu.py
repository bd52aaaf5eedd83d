"""`packed_lookup` in Numba, for quantised tables. It sums a bag in registers, a tile of columns at a time.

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
from distembed_kernels.packed.cpu_decode import add_row, branchless_select, to_column_order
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
def _lanes_for_width(width: int) -> int:
    """Returns the SIMD vector size, from 8 to 64 floats, that is used for rows of this width."""
    return 8 if width <= 8 else 16 if width <= 16 else 32 if width <= 32 else 64


@simd.inline
def _prefetch(address: int, size: int) -> None:
    """Prefetches the `size` bytes at `address`. With a constant `size` it compiles without a branch."""
    for offset in range(0, size, 64):
        simd.prefetch(address + offset)
    simd.prefetch(address + size - 1)


def _make_pooler(row_format: int, lanes: int) -> Callable[..., int]:
    """Returns a Numba helper that dequantises and pools bags over `lanes` columns, for one row format."""
    bits, scaled = BITS[row_format], row_format not in FLOATS

    def pool(bags: Bags, table: tuple[int, ...], task: tuple[int, ...], column: int) -> int:
        """Pools a range of bags over `lanes` columns from `column`, and counts bad ids and offsets."""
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
                    coming = branchless_select(in_range(coming, rows), coming, 0)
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
                        simd.read(
                            branchless_select(held, weights + position * weight_bytes, blank), 0, np.float32
                        ),
                        branchless_select(held, codes + row * row_bytes, blank),
                        branchless_select(held, scales + row * SCALE_BYTES, blank),
                        row_format,
                    )
                    position += 1
                total = to_column_order(total, row_format)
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
def _make_kernel(row_format: int, lanes: int) -> Callable[..., int]:
    """Returns the Numba kernel that pools the tables of one format and vector size, and skips the others."""
    pool = _make_pooler(row_format, lanes)

    def run(
        queue: np.ndarray, data: int, tables: np.ndarray, bags: Bags, segments: np.ndarray, out: int
    ) -> int:
        """Worker loop of `packed_lookup`: pools ranges of bags, and counts bad ids and offsets."""
        faults = number = 0
        my_task = simd.next_task(queue)
        for segment in segments:
            descriptor = tables[segment[TABLE]]
            if descriptor[FORMAT] != row_format or _lanes_for_width(descriptor[WIDTH]) != lanes:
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
def _kernels_for(tables: bytes) -> list[Callable[..., int]]:
    """Returns a kernel for each format and vector size among the tables, whose descriptors come as bytes."""
    descriptors = np.frombuffer(tables, np.int64).reshape(-1, 7).tolist()
    return [
        _make_kernel(*kind)
        for kind in {(descriptor[FORMAT], _lanes_for_width(descriptor[WIDTH])) for descriptor in descriptors}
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
    """Implements `packed_lookup`: returns the pooled rows, flat, and the number of bad ids and offsets."""
    out = allocate(size, torch.float32, data.device)
    factors = _UNWEIGHTED if weights is None else (weights.data_ptr(), 4)
    descriptors, bags = tables.numpy(), (int_vector(ids), int_vector(offsets), *factors, _BLANK_AT)
    workers = launch.thread_count(10 * ids.numel() + size / 4)
    arguments = data.data_ptr(), descriptors, bags, segments.numpy(), out.data_ptr()
    faults = sum(launch.run(kernel, workers, *arguments) for kernel in _kernels_for(descriptors.tobytes()))
    return out, ids.new_full((1,), faults, dtype=torch.int64)
