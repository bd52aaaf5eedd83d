"""Dense blocks, side by side in one tensor."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from distembed._torch import LateValues, pytree, register_pytree_flatten_spec
from distembed.errors import InputError
from distembed.jagged.container import Container, braces, find, prefix_sums, register


class KeyedTensor(Container, LateValues):
    """A block of `length_per_key[i]` entries along `key_dim` for each key: what pooled lookups return.

    `offset_per_key` and `index_per_key` follow from the other arguments, and are worked out from those.
    """

    _FIELDS = ("values",)
    _spans: dict[str, tuple[int, int]] | None = None  # each key's start and length, once a key is asked for

    def __init__(
        self,
        keys: list[str],
        length_per_key: list[int],
        values: Tensor,  # [batch, Σ length_per_key] for key_dim 1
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
        if not tensors or len(keys) != len(tensors):
            raise InputError(f"found {len(tensors)} tensors for {len(keys)} keys, expected one for each key")
        return KeyedTensor(
            keys, [block.shape[key_dim] for block in tensors], torch.cat(tensors, cat_dim), key_dim
        )

    def keys(self) -> list[str]:
        return self._keys

    def key_dim(self) -> int:
        return self._key_dim

    def length_per_key(self) -> list[int]:
        return self._length_per_key

    def offset_per_key(self) -> list[int]:
        return prefix_sums(self._length_per_key)

    def _key_indices(self) -> dict[str, int]:  # under this name because TorchRec's `regroup` calls it
        return {key: index for index, key in enumerate(self._keys)}

    def _check(self) -> None:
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
        return self._values.narrow(self._key_dim, *find(spans, key))

    def to_dict(self) -> dict[str, Tensor]:
        """One view per key. Its backward pass is one concatenation, so prefer it to indexing key by key."""
        self._check()
        return dict(zip(self._keys, self._values.split(self._length_per_key, self._key_dim), strict=True))

    @staticmethod
    def regroup(keyed_tensors: list[KeyedTensor], groups: list[list[str]]) -> list[Tensor]:
        """For each group of keys, their blocks side by side. A key may be used any number of times."""
        dims = [keyed.key_dim() for keyed in keyed_tensors]
        if len(set(dims)) != 1:
            raise InputError(f"the KeyedTensors have key_dim {dims}, expected one or more that agree")
        blocks = {key: block for keyed in keyed_tensors for key, block in keyed.to_dict().items()}
        nothing = keyed_tensors[0].values().narrow(dims[0], 0, 0)
        return [torch.cat([find(blocks, key) for key in group] or [nothing], dims[0]) for group in groups]

    @staticmethod
    def regroup_as_dict(
        keyed_tensors: list[KeyedTensor], groups: list[list[str]], keys: list[str]
    ) -> dict[str, Tensor]:
        if len(keys) != len(groups):
            raise InputError(f"found {len(keys)} keys for {len(groups)} groups, expected one for each group")
        return dict(zip(keys, KeyedTensor.regroup(keyed_tensors, groups), strict=True))

    def __str__(self) -> str:
        try:
            return braces("KeyedTensor", [f'"{key}": {self[key].tolist()}' for key in self._keys])
        except InputError:
            return repr(self)


def _flatten_as(keyed: KeyedTensor, spec: pytree.TreeSpec) -> list[Tensor]:
    """The leaves for a graph that was traced with `spec`, whose keys may be in another order."""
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
