"""`unique` in Triton: the update's sort, which here also writes the distinct ids and `inverse`."""

import torch
from torch import Tensor

from distembed_kernels.gpu import runs
from distembed_kernels.segments import Bags
from distembed_kernels.unique import RowBlocks, Unique


def unique(bags: Bags, blocks: RowBlocks, dtype: torch.dtype, faults: Tensor) -> Unique:
    """Implements `unique` in Triton: returns each table's sorted distinct ids, and their inverse."""
    distinct, inverse = torch.empty_like(bags.ids, dtype=dtype), torch.empty_like(bags.ids, dtype=torch.int64)
    bounds = inverse.new_empty(len(blocks.starts))
    wanted = runs.Distinct(blocks.start_bytes, distinct, inverse, bounds, faults)
    return Unique(distinct, inverse, bounds, runs.sort_into_runs(bags, blocks, wanted))
