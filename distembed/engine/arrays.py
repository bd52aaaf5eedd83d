"""Small index arithmetic. Layouts are NumPy arrays: their operations cost a fifth of torch's."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def edges(sizes: Any) -> np.ndarray:
    """[len(sizes) + 1] prefix sums from 0."""
    sizes = np.asarray(sizes, np.int64).ravel()
    sums = np.zeros(len(sizes) + 1, np.int64)
    sizes.cumsum(out=sums[1:])
    return sums


def lines(*columns: Any) -> Tensor:
    """An int64 CPU tensor with these columns, for a kernel. The first has the full length; others may be
    scalars."""
    table = np.empty((len(columns[0]), len(columns)), np.int64)
    for position, column in enumerate(columns):
        table[:, position] = column
    return torch.from_numpy(table)


def offsets_of(lengths: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    offsets = lengths.new_zeros(lengths.numel() + 1, dtype=dtype)
    torch.cumsum(lengths, 0, dtype=dtype, out=offsets[1:])
    return offsets
