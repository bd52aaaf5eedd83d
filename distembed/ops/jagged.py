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
    """Converts lengths to offsets.

    Args:
        t_in: `[bags]` or `[rows, bags]`.

    Returns:
        `[bags + 1]` or `[rows, bags + 1]`, starting with 0 and in the same dtype.

    Raises:
        InputError: `t_in` is boolean, or has another number of dimensions.

    Example:
        >>> de.ops.asynchronous_complete_cumsum(torch.tensor([2, 0, 1]))
        tensor([0, 2, 2, 3])
    """
    if t_in.dim() not in (1, 2) or t_in.dtype == torch.bool:
        raise InputError(f"t_in is {t_in.dtype} of shape {tuple(t_in.shape)}, expected 1-D or 2-D numbers")
    return torch.nn.functional.pad(t_in.cumsum(-1, dtype=t_in.dtype), (1, 0))


def jagged_to_padded_dense(
    values: Tensor,
    offsets: Sequence[Tensor],
    max_lengths: Sequence[int],
    padding_value: float = 0.0,
) -> Tensor:
    """Cuts or pads each bag at its end to one length. It has a gradient.

    Args:
        values: `[total, ...]`, the bags end to end.
        offsets: A list of one tensor, `[bags + 1]`. Only one jagged dimension is supported.
        max_lengths: A list of one length.
        padding_value: The value that fills short bags.

    Returns:
        `[bags, max_lengths[0], ...]`.

    Raises:
        InputError: A list has another length, or the offsets fall or pass the end of `values`.

    Example:
        >>> de.ops.jagged_to_padded_dense(torch.tensor([1, 2, 3]), [torch.tensor([0, 1, 3])], [2])
        tensor([[1, 0],
                [2, 3]])
    """
    if (length := _single_item("max_lengths", max_lengths)) < 0:
        raise InputError(f"the length to pad to is {length}, expected 0 or more")
    return JaggedTensor(values, offsets=_single_item("offsets", offsets)).to_padded_dense(
        length, padding_value
    )


def jagged_2d_to_dense(values: Tensor, offsets: Tensor, max_sequence_length: int) -> Tensor:
    """`jagged_to_padded_dense` for a matrix of values, padded with zeros.

    Args:
        values: `[total, dim]`.
        offsets: `[bags + 1]`.
        max_sequence_length: The length to cut or pad to.

    Returns:
        `[bags, max_sequence_length, dim]`.

    Raises:
        InputError: `values` is not a matrix, or the offsets do not fit it.

    Example:
        >>> de.ops.jagged_2d_to_dense(torch.ones(3, 8), torch.tensor([0, 1, 3]), 5).shape
        torch.Size([2, 5, 8])
    """
    if values.dim() != 2:
        raise InputError(f"values have shape {tuple(values.shape)}, expected [total, dim]")
    return jagged_to_padded_dense(values, [offsets], [max_sequence_length])


def dense_to_jagged(
    dense: Tensor,
    x_offsets: Sequence[Tensor],
    total_L: int | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """Lays padded bags end to end; the inverse of `jagged_to_padded_dense`. It has a gradient.

    Args:
        dense: `[bags, longest, ...]`.
        x_offsets: A list of one tensor, `[bags + 1]`.
        total_L: The result's length. The default is the last offset, for which the host has to wait, so meta
            tensors need it.

    Returns:
        The values `[total_L, ...]`, with zeros where `dense` has none, and the list of offsets.

    Raises:
        InputError: The offsets do not fit `dense` or `total_L`.

    Example:
        >>> de.ops.dense_to_jagged(torch.tensor([[1, 0], [2, 3]]), [torch.tensor([0, 1, 3])])[0]
        tensor([1, 2, 3])
    """
    offsets = _single_item("x_offsets", x_offsets)
    if dense.dim() < 2 or offsets.shape != (dense.shape[0] + 1,):
        raise InputError(
            f"dense has shape {tuple(dense.shape)} and its offsets {tuple(offsets.shape)}, "
            "expected [bags, longest, ...] and [bags + 1]"
        )
    return unpad(dense, offsets, total_L), [offsets]


def _single_item(name: str, items: Sequence[_Item]) -> _Item:
    """Returns the single item of the list argument `name`, or raises `InputError`."""
    if not isinstance(items, list | tuple):
        raise InputError(f"{name} is a {type(items).__name__}, expected a list of one item")
    if len(items) != 1:
        raise InputError(f"{name} has {len(items)} items, expected 1: only one jagged dimension is supported")
    return items[0]
