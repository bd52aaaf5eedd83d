"""`sum_blocks` in Numba. A *block* is a rectangle to copy or add; a task takes a few rows of every block."""

import numpy as np
from torch import Tensor

from distembed_kernels.blocks import (
    MEAN_BAG,
    ROWS,
    SOURCE,
    SOURCE_STRIDE,
    TARGET,
    TARGET_STRIDE,
    WIDTH,
    Blocks,
)
from distembed_kernels.cpu import launch, simd
from distembed_kernels.cpu.launch import address_of

_LANES = 16
_TASK_ROWS = 16  # a task takes these rows of every block, so a strided side is still walked compactly
_AHEAD = 2  # blocks


@simd.inline
def _row_addresses(source: int, target: int, blocks: np.ndarray, block: int, row: int) -> tuple[int, int]:
    """Returns the source and target addresses of one row of a block, given those of the two buffers."""
    return (
        source + 4 * (blocks[block, SOURCE] + row * blocks[block, SOURCE_STRIDE]),
        target + 4 * (blocks[block, TARGET] + row * blocks[block, TARGET_STRIDE]),
    )


@simd.jit
def _sum_blocks(
    queue: np.ndarray, source: int, target: int, blocks: np.ndarray, offsets: int, num_tasks: int
) -> int:
    """Worker loop of `sum_blocks`: task `i` sums the `i`th of `num_tasks` slices of every block's rows.

    `source`, `target` and `offsets` are addresses.
    """
    while True:
        task = simd.next_task(queue)
        if task >= num_tasks:
            break
        last = 0
        while last < len(blocks):
            first = last
            while last < len(blocks) and blocks[last, TARGET] == blocks[first, TARGET]:
                last += 1
            rows, width, mean_bag = blocks[first, ROWS], blocks[first, WIDTH], blocks[first, MEAN_BAG]
            start, stop = rows * task // num_tasks, rows * (task + 1) // num_tasks
            for b in range(first, last):
                # Such short stretches never wake the hardware's prefetcher. After the last block come the
                # next task's rows, which may not exist; a prefetch does not mind.
                laps, later = divmod(b + _AHEAD, len(blocks))
                for i in range(start, stop):
                    for address in _row_addresses(source, target, blocks, later, i + laps * (stop - start)):
                        simd.prefetch_span(address, 4 * width)
                    row, out = _row_addresses(source, target, blocks, b, i)
                    length = 1
                    if mean_bag >= 0 and b == last - 1:
                        bag = offsets + 8 * (mean_bag + i)
                        length = simd.read(bag, 1, np.int64) - simd.read(bag, 0, np.int64)
                    for c in range(0, width, _LANES):
                        total = simd.load(row, c, width, _LANES)
                        if b > first:
                            total += simd.load(out, c, width, _LANES)
                        if length > 1:
                            total /= length
                        simd.store(out, c, width, total)
    return 0


def _task_count(blocks: Blocks) -> int:
    """The number of tasks that gives each about `_TASK_ROWS` rows of a block."""
    return int(blocks.array[:, ROWS].sum()) // (_TASK_ROWS * len(blocks.array))


def sum_blocks(source: Tensor, target: Tensor, blocks: Blocks, offsets: Tensor | None) -> None:
    """Implements `sum_blocks` on the CPU: writes the sums of rectangles of `source` into `target`."""
    workers = launch.thread_count(max(blocks.source_size, blocks.target_size) / 2)
    buffers, num_tasks = (source.data_ptr(), target.data_ptr()), max(workers, blocks.plan(_task_count))
    launch.run(_sum_blocks, workers, *buffers, blocks.array, address_of(offsets), num_tasks)
