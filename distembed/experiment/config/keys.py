"""What a dataclass schema says about keys: their types, and the key that a mistyped one stands for."""

import dataclasses
import difflib
import functools
import types
import typing
from collections.abc import Iterator
from typing import Any


def fields_of(schema: Any) -> dict[str, Any]:
    return _field_types(schema)


@functools.cache  # `get_type_hints` is slow, and every value asks
def _field_types(schema: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(schema)
    return {field.name: hints[field.name] for field in dataclasses.fields(schema)}


def alternatives(hint: Any) -> tuple[Any, ...]:
    """The members of a union, or the one type."""
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def all_keys(schema: Any) -> Iterator[str]:
    for name, hint in fields_of(schema).items():
        yield name
        for member in filter(dataclasses.is_dataclass, alternatives(hint)):
            yield from (f"{name}.{key}" for key in all_keys(member))


def key_suggestion(root: Any, section: Any, prefix: str, rest: str) -> str:
    """Like `suggestion`, for the key `prefix + rest`, which may also be in the wrong section."""
    last = rest.rpartition(".")[2]
    if elsewhere := [key for key in all_keys(root) if key.rpartition(".")[2] == last]:
        return f"did you mean {' or '.join(elsewhere)}?"
    near = difflib.get_close_matches(rest.lower().replace("-", "_"), list(all_keys(section)), n=1)
    if near:
        return f"did you mean {prefix}{near[0]}?"
    return f"expected one of {', '.join(prefix + name for name in fields_of(section))}"
