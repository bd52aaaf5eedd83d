"""Maps over the tensors and jagged containers in a loader's batch, in any nesting of ordinary objects."""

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


def map_leaves(value: Any, function: Callable[[Any, Path], Any]) -> Any:
    """Rebuilds `value`, with `function(leaf, path)` in place of each tensor, container and other leaf.

    It recurses into tuples, lists, mappings, dataclasses and plain objects. An object that occurs twice is
    mapped twice, but a cycle stays a cycle.
    """
    return _map(value, function, (), {})


def is_constant(value: Any) -> bool:
    """Whether a leaf is a number, string, enum, None, module or callable, and so needs no copy."""
    return isinstance(value, (*_IMMUTABLE, ModuleType, nn.Module)) or callable(value)


def _map(
    value: Any, function: Callable[[Any, Path], Any], path: Path, ancestor_copies: dict[int, Any]
) -> Any:
    """The recursion of `map_leaves`. `ancestor_copies` maps each enclosing object's `id` to its copy."""

    def visit(inner: Any, key: Any) -> Any:
        return _map(inner, function, (*path, type(value), key), ancestor_copies)

    if isinstance(value, Tensor | Container) or is_batch(value) or isinstance(value, _IMMUTABLE):
        return function(value, path)
    if id(value) in ancestor_copies:
        return ancestor_copies[id(value)]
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
    if (names := _attribute_names(value)) is None:
        return function(value, path)
    record = copy.copy(value)
    ancestor_copies = {**ancestor_copies, id(value): record}
    for name in names:
        object.__setattr__(record, name, visit(getattr(value, name), name))  # it may be frozen
    return record


def _attribute_names(value: Any) -> list[str] | None:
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
