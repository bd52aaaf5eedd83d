"""The ops of `sum_by_row` in plain torch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from distembed_kernels.segments import Bags, block, prefix_sum
from distembed_kernels.tables import TableShapes


def sum_by_row(
    tables: TableShapes,
    bags: Bags,
    segments: np.ndarray,
    grads: Sequence[Tensor],
    addresses: np.ndarray,
    out: Tensor,
    runs: object,
) -> None:
    """Implements `sum_by_row` in torch: sums the gradients of each distinct id into its row of `out`."""
    grad, starts = torch.cat([each.view(-1) for each in grads]), prefix_sum(tables.rows * tables.widths)
    out.zero_()
    for table, first, count, start, stride, _ in segments.tolist():
        ids, rows, width = bags.ids[first : first + count], int(tables.rows[table]), int(tables.widths[table])
        good = (ids >= 0) & (ids < rows)
        terms = block(grad, start, stride, count, width)[good].float()
        block(out, int(starts[table]), width, rows, width).index_add_(0, ids[good], terms)
