"""Copies and adds *blocks*, which are strided 2-D rectangles, from one flat float32 buffer to another. The
output dist uses it to merge the shards' partial sums, and to split their gradient.
"""

import numpy as np
import torch
from torch import Tensor

from distembed_kernels.registry import load
from distembed_kernels.segments import Prepared, check_floats

SOURCE, SOURCE_STRIDE, TARGET, TARGET_STRIDE, ROWS, WIDTH, MEAN_BAG = range(7)  # the columns of a block


class Blocks(Prepared):
    """The rectangles that `sum_blocks` moves, as int64 [blocks, 7]: each one's source, target and shape.

    Consecutive blocks with the same `TARGET` have the same shape and are added, in order; other blocks do not
    overlap in the target. Where `MEAN_BAG` is not -1, row `i` of the sum is divided by the length of bag
    `MEAN_BAG + i`, unless that is 0.
    """

    def __init__(self, array: np.ndarray) -> None:
        """Drops the empty rectangles, and computes how large the buffers must be to hold the others.

        Raises `ValueError` for a negative position, stride or size.
        """
        super().__init__()
        self.array = array = array[array[:, ROWS] != 0]
        if (array[:, :MEAN_BAG] < 0).any():
            raise ValueError("a block lies outside its buffers")
        block, last = array.T, array[:, ROWS] - 1
        self.source_size = int((block[SOURCE] + last * block[SOURCE_STRIDE] + block[WIDTH]).max(initial=0))
        self.target_size = int((block[TARGET] + last * block[TARGET_STRIDE] + block[WIDTH]).max(initial=0))
        self.bag_count = int(((block[MEAN_BAG] + block[ROWS]) * (block[MEAN_BAG] >= 0)).max(initial=0))

    def adjoint(self) -> "Blocks":
        """The same rectangles with source and target swapped, for the backward pass."""
        order = [TARGET, TARGET_STRIDE, SOURCE, SOURCE_STRIDE, ROWS, WIDTH, MEAN_BAG]
        return Blocks(self.array.take(order, 1))


def sum_blocks(source: Tensor, target: Tensor, blocks: Blocks, offsets: Tensor | None, backend: str) -> None:
    """Overwrites each target rectangle of `blocks` with the sum of its source rectangles.

    `source` and `target` are flat float32. The bags' `offsets` give the lengths that mean pooling divides by.
    """
    check_floats("source", source, target.device)
    check_floats("target", target, target.device)
    if offsets is not None and (offsets.dtype != torch.int64 or not offsets.is_contiguous()):
        raise ValueError("offsets must be contiguous int64")
    bags = 0 if offsets is None else offsets.numel() - 1
    if blocks.source_size > source.numel() or blocks.target_size > target.numel() or blocks.bag_count > bags:
        raise ValueError("a block lies outside its buffers")
    if blocks.target_size:
        load(__name__, backend).sum_blocks(source, target, blocks, offsets)
