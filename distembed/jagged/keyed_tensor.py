"""`KeyedTensor`: the result of a pooled lookup."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from distembed._torch import LateValues, pytree, register_pytree_flatten_spec
from distembed.errors import InputError
from distembed.jagged.container import Container, format_entries, get_by_key, prefix_sums, register


class KeyedTensor(Container, LateValues):
    """Dense blocks side by side in one tensor, each under a key. `keyed[key]` is a view of one block.

    Args:
        keys: The blocks' names.
        length_per_key: Each block's size along `key_dim`.
        values: With `key_dim=1`, `[batch, sum(length_per_key)]`.
        key_dim: The dimension along which the blocks lie.
        offset_per_key: Accepted as in TorchRec, but computed from the other arguments.
        index_per_key: The same.

    Example:
        >>> pooled = model(batch)
        >>> pooled.keys(), pooled.values().shape, pooled["item"].shape
        (['user', 'item'], torch.Size([2, 32]), torch.Size([2, 16]))
    """

    _FIELDS = ("values",)
    _spans: dict[str, tuple[int, int]] | None = None  # each key's start and length, once a key is asked for

    def __init__(
        self,
        keys: list[str],
        length_per_key: list[int],
        values: Tensor,
        key_dim: int = 1,
        offset_per_key: list[int] | None = None,
        index_per_key: dict[str, int] | None = None,
    ) -> None:
        self._keys = keys
        self._length_per_key = length_per_key
        self._values = values
        self._key_dim = key_dim

    def _layout(self) -> dict[str, Any]:
        return {
            "keys": list(self._keys),
            "length_per_key": list(self._length_per_key),
            "key_dim": self._key_dim,
        }

    @staticmethod
    def from_tensor_list(
        keys: list[str], tensors: list[Tensor], key_dim: int = 1, cat_dim: int = 1
    ) -> KeyedTensor:
        """Builds a `KeyedTensor` by concatenating a tensor for each key along `cat_dim`."""
        if not tensors or len(keys) != len(tensors):
            raise InputError(f"found {len(tensors)} tensors for {len(keys)} keys, expected one for each key")
        return KeyedTensor(
            keys, [block.shape[key_dim] for block in tensors], torch.cat(tensors, cat_dim), key_dim
        )

    def keys(self) -> list[str]:
        """Returns the blocks' names, in order."""
        return self._keys

    def key_dim(self) -> int:
        """Returns the dimension along which the blocks lie."""
        return self._key_dim

    def length_per_key(self) -> list[int]:
        """Returns each block's size along `key_dim`."""
        return self._length_per_key

    def offset_per_key(self) -> list[int]:
        """Returns where each block starts along `key_dim`, and where the last one ends."""
        return prefix_sums(self._length_per_key)

    def _key_indices(self) -> dict[str, int]:
        """Returns each key's position. TorchRec's `regroup` calls it by this name."""
        return {key: index for index, key in enumerate(self._keys)}

    def _check(self) -> None:
        """Raises `InputError` unless `length_per_key` fits the keys and the values."""
        lengths, size = self._length_per_key, self._values.shape[self._key_dim]
        if len(lengths) != len(self._keys) or sum(lengths) != size:
            raise InputError(
                f"length_per_key is {lengths}, expected one for each of {len(self._keys)} keys, "
                f"adding up to {size}, the size of dimension {self._key_dim}"
            )

    def __getitem__(self, key: str) -> Tensor:
        spans = None if is_compiling() else self._spans
        if spans is None:
            self._check()
            starts, lengths = self.offset_per_key(), self._length_per_key
            spans = {name: (starts[index], lengths[index]) for index, name in enumerate(self._keys)}
            if not is_compiling():
                self._spans = spans
        return self._values.narrow(self._key_dim, *get_by_key(spans, key))

    def to_dict(self) -> dict[str, Tensor]:
        """Returns a view for each key. Prefer it to indexing each key, as its backward is one op."""
        self._check()
        return dict(zip(self._keys, self._values.split(self._length_per_key, self._key_dim), strict=True))

    @staticmethod
    def regroup(keyed_tensors: list[KeyedTensor], groups: list[list[str]]) -> list[Tensor]:
        """Concatenates blocks from several `KeyedTensor`s into new groups.

        Args:
            keyed_tensors: One or more, with the same `key_dim`.
            groups: The keys of each result. A key may be used any number of times.

        Returns:
            A tensor for each group.

        Example:
            >>> [each.shape for each in de.KeyedTensor.regroup([model(batch)], [["item"], ["item", "user"]])]
            [torch.Size([2, 16]), torch.Size([2, 32])]
        """
        dims = [keyed.key_dim() for keyed in keyed_tensors]
        if len(set(dims)) != 1:
            raise InputError(f"the KeyedTensors have key_dim {dims}, expected one or more that agree")
        blocks = {key: block for keyed in keyed_tensors for key, block in keyed.to_dict().items()}
        nothing = keyed_tensors[0].values().narrow(dims[0], 0, 0)
        return [
            torch.cat([get_by_key(blocks, key) for key in group] or [nothing], dims[0]) for group in groups
        ]

    @staticmethod
    def regroup_as_dict(
        keyed_tensors: list[KeyedTensor], groups: list[list[str]], keys: list[str]
    ) -> dict[str, Tensor]:
        """Returns the results of `regroup` in a dict, with one of `keys` for each group."""
        if len(keys) != len(groups):
            raise InputError(f"found {len(keys)} keys for {len(groups)} groups, expected one for each group")
        return dict(zip(keys, KeyedTensor.regroup(keyed_tensors, groups), strict=True))

    def __str__(self) -> str:
        try:
            return format_entries("KeyedTensor", [f'"{key}": {self[key].tolist()}' for key in self._keys])
        except InputError:
            return repr(self)


def _flatten_as(keyed: KeyedTensor, spec: pytree.TreeSpec) -> list[Tensor]:
    """Returns the pytree leaves of `keyed`, with its blocks in the key order of the traced `spec`.

    It raises `InputError` if a traced key is missing or has another width.
    """
    traced = spec.context[1]
    if traced == keyed._layout():
        return [keyed.values()]
    found = dict(zip(keyed.keys(), keyed.length_per_key(), strict=False))
    expected = dict(zip(traced["keys"], traced["length_per_key"], strict=False))
    if keyed.key_dim() != traced["key_dim"] or not expected.items() <= found.items():
        raise InputError(
            f"the KeyedTensor has blocks {found} along dimension {keyed.key_dim()}, "
            f"expected {expected} along dimension {traced['key_dim']}"
        )
    return KeyedTensor.regroup([keyed], [traced["keys"]])


register(KeyedTensor)
register_pytree_flatten_spec(KeyedTensor, _flatten_as)
