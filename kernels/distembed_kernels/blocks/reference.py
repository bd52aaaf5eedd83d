from itertools import groupby

from torch import Tensor

from distembed_kernels.blocks import SOURCE, SOURCE_STRIDE, TARGET
from distembed_kernels.segments import block


def sum_blocks(source: Tensor, target: Tensor, blocks: Tensor, offsets: Tensor | None) -> None:
    for _, group in groupby(blocks.tolist(), key=lambda line: line[TARGET]):
        lines = list(group)
        _, _, start, stride, rows, width, mean_bag = lines[0]
        total = block(target, start, stride, rows, width).zero_()
        for line in lines:
            total += block(source, line[SOURCE], line[SOURCE_STRIDE], rows, width)
        if offsets is not None and mean_bag >= 0:
            total /= offsets[mean_bag : mean_bag + rows + 1].diff().clamp(min=1)[:, None]
