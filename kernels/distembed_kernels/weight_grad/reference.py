from collections.abc import Sequence

import torch
from torch import Tensor

from distembed_kernels.segments import block, walk


def weight_grad(
    tables: Sequence[Tensor], ids: Tensor, offsets: Tensor, segments: Tensor, grad: Tensor
) -> Tensor:
    out = torch.zeros_like(ids, dtype=torch.float32)
    for line, position, bag, factor, _ in walk(ids, offsets, segments, [len(table) for table in tables]):
        table, _, bags, start, stride, _ = line
        rows = tables[table][ids[position]].float()
        out[position] = (rows * block(grad, start, stride, bags, rows.shape[1])[bag]).sum(1) * factor
    return out
