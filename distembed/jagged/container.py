"""What the three containers share: being a pytree of tensors that move together."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from distembed._torch import pytree

Device = torch.device | str | int
Entry = TypeVar("Entry")


class Container:
    """Named tensors, and a layout that JSON can hold. Both are constructor arguments."""

    _FIELDS: tuple[str, ...]  # the tensors; `name` is kept in the attribute `_name`, and may be None
    _values: Tensor

    @abstractmethod
    def _layout(self) -> dict[str, Any]: ...

    @classmethod
    def _build(cls, tensors: dict[str, Any], layout: dict[str, Any]) -> Self:
        return cls(**tensors, **layout)

    def _tensors(self) -> dict[str, Tensor]:
        held = {name: getattr(self, f"_{name}") for name in self._FIELDS}
        return {name: tensor for name, tensor in held.items() if tensor is not None}

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        return self._build({name: function(held) for name, held in self._tensors().items()}, self._layout())

    def values(self) -> Tensor:
        return self._values

    def device(self) -> torch.device:
        return self._values.device

    def to(self, device: Device, non_blocking: bool = False) -> Self:
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        return self._map(lambda tensor: tensor.pin_memory())

    def record_stream(self, stream: torch.Stream) -> None:
        for tensor in self._tensors().values():
            tensor.record_stream(stream)

    def size_in_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors().values())

    def __repr__(self) -> str:
        fields = self._layout() | self._tensors()
        return f"{type(self).__name__}({', '.join(f'{name}={held!r}' for name, held in fields.items())})"


def register(kind: type[Container]) -> None:
    """Makes `kind` a pytree whose leaves are all tensors: absent ones are left out, not None."""

    def flatten(container: Container) -> tuple[list[Any], Any]:
        tensors = container._tensors()
        return list(tensors.values()), [list(tensors), container._layout()]

    def flatten_with_keys(container: Container) -> tuple[list[Any], Any]:
        leaves, context = flatten(container)
        return list(zip([pytree.GetAttrKey(f"_{name}") for name in context[0]], leaves, strict=True)), context

    def unflatten(leaves: Iterable[Any], context: Any) -> Container:
        return kind._build(dict(zip(context[0], leaves, strict=True)), context[1])

    pytree.register_pytree_node(
        kind,
        flatten,
        unflatten,
        flatten_with_keys_fn=flatten_with_keys,
        serialized_type_name=f"distembed.{kind.__name__}",
    )
    torch.serialization.add_safe_globals([kind])  # for torch.load, and an exported program's example inputs


def prefix_sums(sizes: Sequence[int]) -> list[int]:
    sums = [0]
    for size in sizes:
        sums.append(sums[-1] + size)
    return sums


def find(entries: dict[str, Entry], key: str) -> Entry:
    if key not in entries:
        raise KeyError(f"no key {key!r} among {list(entries)}")
    return entries[key]


def braces(title: str, entries: Sequence[str]) -> str:
    """The printed form of a container, one entry a line."""
    body = ",\n".join(entries).replace("\n", "\n    ")
    return f"{title}({{\n    {body}\n}})\n" if entries else f"{title}()\n"
