"""The ops of `gradient_norm` in plain torch."""

import numpy as np
import torch
from torch import Tensor

from distembed_kernels.segments import TABLE, Bags
from distembed_kernels.tables import TableShapes
from distembed_kernels.update.reference import sum_by_row


def gradient_norm(tables: TableShapes, bags: Bags, grad: Tensor, order: float, runs: None) -> Tensor:
    """Implements `gradient_norm` in torch: returns each table's gradient norm, float32 [tables]."""
    norms = grad.new_zeros(len(tables))
    for table in np.unique(bags.segments.array[:, TABLE]).tolist():
        _, total = sum_by_row(table, tables, bags, grad)
        if total.numel():
            norms[table] = torch.linalg.vector_norm(total, order)
    return norms
