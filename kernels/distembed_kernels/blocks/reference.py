"""The ops of `blocks` in plain torch."""

from itertools import groupby

from torch import Tensor

from distembed_kernels.blocks import SOURCE, SOURCE_STRIDE, TARGET, Blocks
from distembed_kernels.segments import block


def sum_blocks(source: Tensor, target: Tensor, blocks: Blocks, offsets: Tensor | None) -> None:
    """Implements `sum_blocks` in torch: writes the sums of rectangles of `source` into `target`."""
    for _, group in groupby(blocks.array.tolist(), key=lambda each: each[TARGET]):
        added = list(group)
        _, _, start, stride, rows, width, mean_bag = added[0]
        total = block(target, start, stride, rows, width).zero_()
        for each in added:
            total += block(source, each[SOURCE], each[SOURCE_STRIDE], rows, width)
        if offsets is not None and mean_bag >= 0:
            total /= offsets[mean_bag : mean_bag + rows + 1].diff().clamp(min=1)[:, None]
