"""Moves and adds rectangles between flat buffers: the merge of partial sums, and its adjoint."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from distembed_kernels.registry import define, implementation
from distembed_kernels.segments import check_floats

SOURCE, SOURCE_STRIDE, TARGET, TARGET_STRIDE, ROWS, WIDTH, MEAN_BAG = range(7)  # columns of `blocks`


@define(
    "sum_blocks(Tensor source, Tensor(a!) target, Tensor blocks, Tensor? offsets) -> ()",
    lambda *arguments: None,
)
def sum_blocks(source: Tensor, target: Tensor, blocks: Tensor, offsets: Tensor | None) -> None:
    """Overwrites rectangles of `target` with rectangles of `source`; both are flat float32.

    `blocks` [blocks, 7] is int64, on the CPU, and each has at least one row. Consecutive blocks with the same
    `TARGET` have the same shape and are added, in order; other blocks do not overlap in `target`. Where
    `MEAN_BAG` is not -1, row `i` of the sum is divided by the length of bag `MEAN_BAG + i` of the int64
    `offsets`, unless that is 0.
    """
    check_floats("source", source, target.device)
    check_floats("target", target, target.device)
    bags = 0 if offsets is None else len(offsets) - 1
    if offsets is not None and (offsets.dtype != torch.int64 or not offsets.is_contiguous()):
        raise ValueError("offsets must be contiguous int64")
    reach = _reach(blocks.numpy().tobytes())
    if reach is None or reach[0] > source.numel() or reach[1] > target.numel() or reach[2] > bags:
        raise ValueError("a block is empty or lies outside its buffers")
    implementation(__name__, target.device).sum_blocks(source, target, blocks, offsets)


@lru_cache(maxsize=256)  # most calls repeat an earlier one's blocks
def _reach(blocks: bytes) -> tuple[int, ...] | None:
    """The items of the source and of the target, and the bags, that they need; None if any is malformed."""
    line = np.frombuffer(blocks, np.int64).reshape(-1, 7).T
    last = line[ROWS] - 1
    if (line[:MEAN_BAG] < 0).any() or (last < 0).any():
        return None
    stops = (
        line[SOURCE] + last * line[SOURCE_STRIDE] + line[WIDTH],
        line[TARGET] + last * line[TARGET_STRIDE] + line[WIDTH],
        (line[MEAN_BAG] + line[ROWS]) * (line[MEAN_BAG] >= 0),
    )
    return tuple(int(each.max(initial=0)) for each in stops)
