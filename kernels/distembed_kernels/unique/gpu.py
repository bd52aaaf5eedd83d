"""The sort of the update, which also writes the distinct ids and each id's place among them."""

import torch
from torch import Tensor

from distembed_kernels.gpu import runs as gpu_runs


def unique(
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    segments: Tensor,
    rows: list[int],
    blocks: Tensor,
    dtype: torch.dtype,
    faults: Tensor,
) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
    distinct, inverse = torch.empty_like(ids, dtype=dtype), torch.empty_like(ids, dtype=torch.int64)
    bounds = inverse.new_empty(len(blocks))
    wanted = gpu_runs.Distinct(blocks.numpy(), distinct, inverse, bounds, faults)
    runs = gpu_runs.sort(ids, offsets, weights, segments, rows, len(ids), wanted)
    return distinct, inverse, bounds, runs.to_list()
