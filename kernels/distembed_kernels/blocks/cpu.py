import numpy as np
from torch import Tensor

from distembed_kernels import simd, threads
from distembed_kernels.blocks import MEAN_BAG, ROWS, SOURCE, SOURCE_STRIDE, TARGET, TARGET_STRIDE, WIDTH
from distembed_kernels.cpu_bags import address_of

_LANES = 16
_TASK_ROWS = 64  # a task takes these rows of every block, so a strided side is still walked compactly


@simd.jit
def _sum_blocks(
    queue: np.ndarray, source: int, target: int, blocks: np.ndarray, offsets: int, parts: int
) -> int:
    while True:
        part = simd.next_task(queue)
        if part >= parts:
            break
        last = 0
        while last < len(blocks):
            first = last
            while last < len(blocks) and blocks[last, TARGET] == blocks[first, TARGET]:
                last += 1
            rows, width, mean_bag = blocks[first, ROWS], blocks[first, WIDTH], blocks[first, MEAN_BAG]
            for i in range(rows * part // parts, rows * (part + 1) // parts):
                out = target + 4 * (blocks[first, TARGET] + i * blocks[first, TARGET_STRIDE])
                length = 1
                if mean_bag >= 0:
                    length = simd.read(offsets, mean_bag + i + 1, np.int64) - simd.read(
                        offsets, mean_bag + i, np.int64
                    )
                for b in range(first, last):
                    row = source + 4 * (blocks[b, SOURCE] + i * blocks[b, SOURCE_STRIDE])
                    for c in range(0, width, _LANES):
                        total = simd.load(row, c, width, _LANES)
                        if b > first:
                            total += simd.load(out, c, width, _LANES)
                        if length > 1 and b == last - 1:
                            total /= length
                        simd.store(out, c, width, total)
    return 0


def sum_blocks(source: Tensor, target: Tensor, blocks: Tensor, offsets: Tensor | None) -> None:
    lines = blocks.contiguous().numpy()
    workers = threads.count(max(source.numel(), target.numel()) / 2)
    parts = max(workers, int(lines[:, ROWS].sum()) // (_TASK_ROWS * max(1, len(lines))))
    threads.run(_sum_blocks, workers, source.data_ptr(), target.data_ptr(), lines, address_of(offsets), parts)
