"""Walks a batch as loaders make them: tensors and our containers, in any nesting of ordinary objects."""

import copy
import dataclasses
import enum
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from distembed.jagged import is_batch
from distembed.jagged.container import Container

Path = tuple[Any, ...]  # the class and the key at each level down to a leaf
_IMMUTABLE = (int, float, complex, str, bytes, range, enum.Enum, type(None))


def map_leaves(value: Any, leaf: Callable[[Any, Path], Any]) -> Any:
    """Rebuilds `value`, with `leaf(each, path)` in place of each tensor, container and other leaf.

    Tuples, lists, mappings, dataclasses and plain objects are entered. What the batch holds twice is mapped
    twice, unless it holds itself.
    """
    return _map(value, leaf, (), {})


def is_constant(value: Any) -> bool:
    """Whether a leaf cannot hold a batch's contents, as numbers, strings, functions and modules cannot."""
    return isinstance(value, (*_IMMUTABLE, ModuleType, nn.Module)) or callable(value)


def _map(value: Any, leaf: Callable[[Any, Path], Any], path: Path, above: dict[int, Any]) -> Any:
    """Does `map_leaves` below `path`. `above` has the enclosing objects' copies by id, which ends cycles."""

    def visit(inner: Any, key: Any) -> Any:
        return _map(inner, leaf, (*path, type(value), key), above)

    if isinstance(value, Tensor | Container) or is_batch(value) or isinstance(value, _IMMUTABLE):
        return leaf(value, path)
    if id(value) in above:
        return above[id(value)]
    if isinstance(value, tuple | list):
        items = [visit(inner, number) for number, inner in enumerate(value)]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, Mapping):
        entries = {key: visit(inner, key) for key, inner in value.items()}
        if not isinstance(value, dict):
            return type(value)(entries)  # type: ignore[call-arg]
        twin = copy.copy(value)  # keeps a subclass and its attributes
        twin.update(entries)
        return twin
    if (names := _attributes(value)) is None:
        return leaf(value, path)
    record = copy.copy(value)
    above = {**above, id(value): record}
    for name in names:
        object.__setattr__(record, name, visit(getattr(value, name), name))  # it may be frozen
    return record


def _attributes(value: Any) -> list[str] | None:
    """Returns the attribute names of a plain object, or None for one such as an array or a data frame."""
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        return list(
            dict.fromkeys(
                [*(each.name for each in dataclasses.fields(kind)), *getattr(value, "__dict__", ())]
            )
        )
    if is_constant(value) or hasattr(kind, "__deepcopy__") or hasattr(kind, "__setstate__"):
        return None
    try:
        state = object.__getstate__(value)  # raises for an object with state of its own, such as a file
    except TypeError:
        return None
    parts = state if isinstance(state, tuple) else (state,)  # its `__dict__`, and its slots
    return [name for part in parts for name in part or ()] or None
