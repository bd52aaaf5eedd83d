"""The memory floor: the least that a step must do to its tables, with no arithmetic, sort or Python.

A prefetching loop reads each id's row. For a step, another then rewrites each distinct row once. It is handed
those rows in order, and has no output, gradient or optimizer state.
"""

from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from workloads import Workload

from distembed_kernels.cpu import launch, simd
from distembed_kernels.memory import allocate_table
from distembed_kernels.segments import prefix_sum


@cache
def _row_toucher(row_bytes: int, rewrite: bool) -> Any:
    """A kernel that touches each cache line of each row. With the row's size compiled in, its inner loops are
    unrolled, and it is nearly twice as fast."""
    ahead, last = min(96, 16384 // row_bytes), row_bytes - 1
    straddles = row_bytes % 64 != 0 and 64 % row_bytes != 0  # its last byte may lie in one more line

    @numba.njit(nogil=True)
    def touch_rows(
        queue: np.ndarray,
        bases: np.ndarray,
        edges: np.ndarray,  # [tables + 1] of each one's ids
        ids: np.ndarray,
        parts: int,  # of a table's ids
    ) -> int:
        total = 0
        while True:
            table, part = divmod(simd.next_task(queue), parts)
            if table >= len(bases):
                return total
            base, first, count = bases[table], edges[table], edges[table + 1] - edges[table]
            start, stop = first + count * part // parts, first + count * (part + 1) // parts
            for position in range(start - ahead if start < stop else stop, stop):
                later = base + ids[np.uint64(min(position + ahead, stop - 1))] * row_bytes
                for byte in range(0, row_bytes, 64):
                    simd.prefetch_l2(later + byte)
                if straddles:
                    simd.prefetch_l2(later + last)
                if position < start:
                    continue
                now = base + ids[np.uint64(position)] * row_bytes
                for byte in range(0, row_bytes, 64):
                    total += _touch(now + byte, rewrite)
                if straddles:
                    total += _touch(now + last, rewrite)

    return touch_rows


@simd.inline
def _touch(address: int, rewrite: bool) -> int:
    value = simd.read(address, 0, np.uint8)
    if rewrite:
        simd.write(address, 0, np.uint8(value + 1))
    return np.int64(value)


class Floor:
    def __init__(self, workload: Workload) -> None:
        self.workload, cpu = workload, torch.device("cpu")
        self.tables = [
            allocate_table((rows, workload.width), torch.float32, cpu).zero_() for rows in workload.rows
        ]
        self.bases = np.array([table.data_ptr() for table in self.tables])

    def draw(self) -> tuple[Any, ...]:
        """The workload's batch, followed by all ids and the distinct ones, each with its tables' edges."""
        ids, lengths, offsets = self.workload.draw()
        edges = offsets.numpy()[:: self.workload.batch].copy()
        distinct = [np.unique(each) for each in np.split(ids.numpy(), edges[1:-1])]
        distinct_edges = prefix_sum([len(each) for each in distinct])
        return ids, lengths, offsets, (edges, ids.numpy()), (distinct_edges, np.concatenate(distinct))

    def lookup(self, drawn: Any) -> None:
        self._touch(*drawn[3], rewrite=False)

    def step(self, drawn: Any) -> None:
        self.lookup(drawn)
        self._touch(*drawn[4], rewrite=True)

    def _touch(self, edges: np.ndarray, ids: np.ndarray, rewrite: bool) -> None:
        count = torch.get_num_threads()
        launch.run(_row_toucher(4 * self.workload.width, rewrite), count, self.bases, edges, ids, count)
