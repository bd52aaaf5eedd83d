import torch
from torch import Tensor

from distembed_kernels.segments import TABLE
from distembed_kernels.update.reference import sum_by_row


def gradient_norm(
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    segments: Tensor,
    rows: list[int],
    widths: list[int],
    grad: Tensor,
    order: float,
    runs: list[Tensor],
) -> Tensor:
    norms = grad.new_zeros(len(rows))
    for table in segments[:, TABLE].unique().tolist():
        _, total = sum_by_row(table, rows, widths[table], ids, offsets, weights, segments, grad)
        if total.numel():
            norms[table] = torch.linalg.vector_norm(total, order)
    return norms
