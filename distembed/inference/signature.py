"""An exported program's arguments and results: plain tensors in place of our containers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from distembed.errors import InputError
from distembed.jagged import JaggedTensor, KeyedJaggedTensor, KeyedTensor, is_batch

_CONTAINERS = KeyedJaggedTensor, JaggedTensor, KeyedTensor


def is_container(value: object) -> bool:
    return isinstance(value, _CONTAINERS)


def with_our_batches(example: tuple) -> tuple:
    """Collections also read TorchRec's batches, but a file traced on one would need TorchRec to load."""

    def ours(path: Any, value: Any) -> Any:
        if not is_batch(value):
            return value
        if value.variable_stride_per_key() or value.inverse_indices_or_none() is not None:
            raise InputError(
                f"example_args{pytree.keystr(path)} is a variable batch, expected one batch size for all keys"
            )
        return KeyedJaggedTensor(value.keys(), value.values(), value.weights_or_none(), value.lengths())

    return pytree.tree_map_with_path(ours, example, is_leaf=is_batch)


def _as_argument(value: Any) -> Any:
    if isinstance(value, KeyedTensor):
        return value.values()
    if not is_container(value):
        return value
    tensors = value.values(), value.lengths().reshape(-1), value.weights_or_none()
    return tuple(tensor for tensor in tensors if tensor is not None)


def _as_result(value: Any) -> Any:
    return (value.values(), value.lengths()) if isinstance(value, JaggedTensor) else _as_argument(value)


def _like(example: Any, argument: Any) -> Any:
    """The inverse of `_as_argument`."""
    if isinstance(example, KeyedTensor):
        return KeyedTensor(example.keys(), example.length_per_key(), argument, example.key_dim())
    if not is_container(example):
        return argument
    tensors = dict(zip(("values", "lengths", "weights"), argument, strict=False))
    if isinstance(example, JaggedTensor):
        return JaggedTensor(**tensors)
    return KeyedJaggedTensor(example.keys(), **tensors)


class Program(nn.Module):
    """`model`, with plain tensors in place of our containers."""

    def __init__(self, model: nn.Module, example: tuple) -> None:
        super().__init__()
        self.model = model
        self.rebuild = lambda arguments: pytree.tree_map(_like, example, arguments, is_leaf=is_container)

    def forward(self, *arguments: Any) -> Any:
        return pytree.tree_map(_as_result, self.model(*self.rebuild(arguments)), is_leaf=is_container)


def arguments_for(example: tuple, device: str | None) -> tuple:
    """A copy of `example` to trace with: the file keeps it, and would keep all the memory behind a view.

    A trace at size 0 or 1 may hold only for that size, so such a batch is padded to 2 samples and 2 ids.
    """
    leaves = pytree.tree_leaves(example, is_leaf=is_container)
    small = {leaf.stride() for leaf in leaves if isinstance(leaf, KeyedJaggedTensor)} & {0, 1}

    def grown(value: Any) -> Any:
        argument = _as_argument(value)
        if isinstance(value, KeyedJaggedTensor):
            values, lengths, *weights = argument
            lengths = _at_least_two(lengths.view(len(value.keys()), value.stride()).T).T.flatten().clone()
            lengths[-1] += max(2 - len(values), 0)
            return _at_least_two(values), lengths, *map(_at_least_two, weights)
        per_sample = isinstance(argument, Tensor) and argument.dim() and len(argument) in small
        return _at_least_two(argument) if per_sample else argument

    return pytree.tree_map_only(
        Tensor,
        lambda tensor: tensor.detach().to(device or tensor.device, copy=True).contiguous(),
        pytree.tree_map(grown, example, is_leaf=is_container),
    )


def _at_least_two(rows: Tensor) -> Tensor:
    return torch.cat([rows, rows.new_zeros(max(2 - len(rows), 0), *rows.shape[1:])])
