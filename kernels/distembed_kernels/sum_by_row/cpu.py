"""`sum_by_row` in Numba. A counting sort lists each row's gradient addresses, and threads split the rows.

A row's sum stays in the first-level cache, and each gradient is read once from start to end.
"""

from collections.abc import Sequence

import numpy as np
from numpy import int64
from torch import Tensor

from distembed_kernels.cpu import launch, simd
from distembed_kernels.cpu.launch import IntVector, in_range, int_vector, item_bytes, read_int
from distembed_kernels.segments import BAGS, DTYPES, FIRST_BAG, STRIDE, TABLE, Bags, prefix_sum
from distembed_kernels.tables import TableShapes

_LANES = 16
_BYTES_AHEAD, _MAX_AHEAD = 4096, 48  # between a gradient's prefetch and its use; and that in gradients
_TASK_VALUES = 2**16
_BLOCK = 1024  # longer runs are summed block by block, or float32 would lose their last terms


@simd.jit
def _sort_gradient_addresses(
    ids: IntVector, segments: np.ndarray, addresses: np.ndarray, first_rows: np.ndarray, item_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the address of each id's gradient, sorted by row, and the index at which each row's begin.

    `addresses` has each segment's first gradient, and `first_rows` is the prefix sum of the tables' rows.
    """
    # Shifted by two, so that the second pass moves each start to its own place.
    starts = np.zeros(first_rows[-1] + 2, int64)
    for s in range(len(segments)):
        first, stop = first_rows[segments[s, TABLE]], first_rows[segments[s, TABLE] + 1]
        for position in range(segments[s, FIRST_BAG], segments[s, FIRST_BAG] + segments[s, BAGS]):
            if in_range(read_int(ids, position), stop - first):
                starts[first + read_int(ids, position) + 2] += 1
    for row in range(2, len(starts)):
        starts[row] += starts[row - 1]
    terms = np.empty(starts[-1] + _MAX_AHEAD, int64)  # those past the last are only prefetched
    for s in range(len(segments)):
        first, stop = first_rows[segments[s, TABLE]], first_rows[segments[s, TABLE] + 1]
        for i in range(segments[s, BAGS]):
            row = read_int(ids, segments[s, FIRST_BAG] + i)
            if in_range(row, stop - first):
                terms[starts[first + row + 1]] = addresses[s] + i * segments[s, STRIDE] * item_size
                starts[first + row + 1] += 1
    return terms, starts


@simd.inline
def _add_row(
    target: int, source: int, prefetch_address: int, width: int, dtype_code: int, is_first: bool
) -> None:
    """Adds the row at the address `source` to the float32 row at `target`, or copies it if `is_first`."""
    item, column = item_bytes(dtype_code), 0
    while column + _LANES <= width:
        simd.prefetch_l2(prefetch_address + column * item)
        before = simd.zeros(_LANES) if is_first else simd.load(target + 4 * column, 0, _LANES, _LANES)
        simd.store(target + 4 * column, 0, _LANES, simd.add_scaled(before, 1, source, column, dtype_code))
        column += _LANES
    simd.prefetch_l2(
        prefetch_address + column * item - 1 if column == width else prefetch_address + column * item
    )
    while column + 4 <= width:
        four = simd.zeros(4) if is_first else simd.load(target + 4 * column, 0, 4, 4)
        simd.store(target + 4 * column, 0, 4, simd.add_scaled(four, 1, source, column, dtype_code))
        column += 4
    while column < width:
        one = simd.zeros(1) if is_first else simd.load(target + 4 * column, 0, 1, 1)
        simd.store(target + 4 * column, 0, 1, simd.add_scaled(one, 1, source, column, dtype_code))
        column += 1


@simd.jit
def _sum_rows(
    queue: np.ndarray,
    terms: np.ndarray,
    starts: np.ndarray,
    first_rows: np.ndarray,
    widths: np.ndarray,
    dtype_code: int,
    out: int,
) -> int:
    """Worker loop of `sum_by_row`: sums each row's gradients, at the addresses in `terms`, into `out`."""
    my_task, number = simd.next_task(queue), 0
    for t in range(len(widths)):
        first_row, stop_row, width = first_rows[t], first_rows[t + 1], widths[t]
        ahead = min(_BYTES_AHEAD // (width * item_bytes(dtype_code)) + 1, _MAX_AHEAD)
        partial = np.empty(width, np.float32)
        block_sum = int64(partial.ctypes.data)
        task_rows = 1 + _TASK_VALUES * (stop_row - first_row) // (
            width * (starts[stop_row] - starts[first_row]) + 1
        )
        for task_start in range(first_row, stop_row, task_rows):
            if number == my_task:
                for row in range(task_start, min(task_start + task_rows, stop_row)):
                    total, start, stop = out + 4 * width * (row - first_row), starts[row], starts[row + 1]
                    for block in range(start, stop, _BLOCK):
                        target = total if block == start else block_sum
                        for term in range(block, min(block + _BLOCK, stop)):
                            _add_row(
                                target, terms[term], terms[term + ahead], width, dtype_code, term == block
                            )
                        if block > start:
                            _add_row(total, block_sum, block_sum, width, simd.FLOAT32, False)
                my_task = simd.next_task(queue)
            number += 1
        partial[0] = 0  # only an address points into it, which would not keep it alive
        out += 4 * width * (stop_row - first_row)
    return 0


def sum_by_row(
    tables: TableShapes,
    bags: Bags,
    segments: np.ndarray,
    grads: Sequence[Tensor],
    addresses: np.ndarray,
    out: Tensor,
    runs: None,
) -> None:
    """Implements `sum_by_row` on the CPU: sums the gradients of each distinct id into its row of `out`."""
    first_rows, dtype = prefix_sum(tables.rows), grads[0].dtype
    terms, starts = _sort_gradient_addresses(
        int_vector(bags.ids), segments, addresses, first_rows, dtype.itemsize
    )
    workers = launch.thread_count(10 * len(terms) + bags.segments.size / 2)
    arguments = terms, starts, first_rows, tables.widths.copy(), DTYPES.index(dtype), out.data_ptr()
    launch.run(_sum_rows, workers, *arguments)
