"""The ops of `weight_grad` in plain torch."""

import torch
from torch import Tensor

from distembed_kernels.segments import Bags, block, walk_segments
from distembed_kernels.tables import Tables


def weight_grad(tables: Tables, bags: Bags, grad: Tensor) -> Tensor:
    """Implements `weight_grad` in torch: returns the per-sample weights' gradient, float32 [ids]."""
    ids, out = bags.ids, torch.zeros_like(bags.ids, dtype=torch.float32)
    for segment, position, bag, factor, _ in walk_segments(
        ids, bags.offsets, bags.segments.array, tables.rows.tolist()
    ):
        table, _, count, start, stride, _ = segment
        rows = tables[table].weight[ids[position]].float()
        out[position] = (rows * block(grad, start, stride, count, rows.shape[1])[bag]).sum(1) * factor
    return out
