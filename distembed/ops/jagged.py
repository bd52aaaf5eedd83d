"""FBGEMM's common ops on one jagged dimension. They are made of torch's, so they differentiate and export."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from distembed.errors import InputError
from distembed.jagged import JaggedTensor
from distembed.jagged.padding import unpad

_Item = TypeVar("_Item")


def asynchronous_complete_cumsum(t_in: Tensor) -> Tensor:
    """Lengths `[bags]` or `[rows, bags]` to offsets, which start with 0 and have the same dtype."""
    if t_in.dim() not in (1, 2) or t_in.dtype == torch.bool:
        raise InputError(f"t_in is {t_in.dtype} of shape {tuple(t_in.shape)}, expected 1-D or 2-D numbers")
    return torch.nn.functional.pad(t_in.cumsum(-1, dtype=t_in.dtype), (1, 0))


def jagged_to_padded_dense(
    values: Tensor,  # [total, ...]
    offsets: Sequence[Tensor],  # one tensor, [bags + 1]
    max_lengths: Sequence[int],  # one length
    padding_value: float = 0.0,
) -> Tensor:
    """`[bags, max_lengths[0], ...]`: each bag cut or padded at its end."""
    if (length := _only("max_lengths", max_lengths)) < 0:
        raise InputError(f"the length to pad to is {length}, expected 0 or more")
    return JaggedTensor(values, offsets=_only("offsets", offsets)).to_padded_dense(length, padding_value)


def jagged_2d_to_dense(values: Tensor, offsets: Tensor, max_sequence_length: int) -> Tensor:
    """`[total, dim]` to `[bags, max_sequence_length, dim]`, padded with zeros."""
    if values.dim() != 2:
        raise InputError(f"values have shape {tuple(values.shape)}, expected [total, dim]")
    return jagged_to_padded_dense(values, [offsets], [max_sequence_length])


def dense_to_jagged(
    dense: Tensor,  # [bags, longest, ...]
    x_offsets: Sequence[Tensor],  # one tensor, [bags + 1]
    total_L: int | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """The bags end to end as `[total_L, ...]`, with zeros where `dense` has no value; and the offsets.

    `total_L` defaults to the last offset, for which the host has to wait.
    """
    offsets = _only("x_offsets", x_offsets)
    if dense.dim() < 2 or offsets.shape != (dense.shape[0] + 1,):
        raise InputError(
            f"dense has shape {tuple(dense.shape)} and its offsets {tuple(offsets.shape)}, "
            "expected [bags, longest, ...] and [bags + 1]"
        )
    return unpad(dense, offsets, total_L), [offsets]


def _only(name: str, items: Sequence[_Item]) -> _Item:
    if not isinstance(items, list | tuple):
        raise InputError(f"{name} is a {type(items).__name__}, expected a list of one item")
    if len(items) != 1:
        raise InputError(f"{name} has {len(items)} items, expected 1: only one jagged dimension is supported")
    return items[0]
