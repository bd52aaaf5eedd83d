"""Nested Python values as JSON, with no pickle. Whatever JSON lacks is `{kind: contents}`."""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distembed.errors import CheckpointError

_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, type] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}


def encode(value: Any, where: str, store: Callable[[str, Tensor], str]) -> Any:
    """`store` takes a tensor and its place, and returns the name it is kept under."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        return {"tensor": store(where, value)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {"ndarray": store(where, torch.from_numpy(value.copy()))}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, list):
        return [encode(item, f"{where}/{index}", store) for index, item in enumerate(value)]
    for kind, container in _SEQUENCES.items():
        if isinstance(value, container):
            return {kind: encode(list(value), where, store)}  # type: ignore[call-overload]
    if isinstance(value, Mapping):
        kind = next((kind for kind, container in _MAPPINGS.items() if isinstance(value, container)), "dict")
        return {kind: [[encode(k, where, store), encode(v, f"{where}/{k}", store)] for k, v in value.items()]}
    raise CheckpointError(
        f"{where} is a {type(value).__name__}, which cannot be saved without pickle; expected tensors, "
        "numbers, strings and containers of them"
    )


def decode(node: Any, fetch: Callable[[str], Any]) -> Any:
    """`fetch` takes the name of a tensor."""
    if isinstance(node, list):
        return [decode(item, fetch) for item in node]
    if not isinstance(node, dict):
        return node
    ((kind, contents),) = node.items()
    if kind == "float":
        return float(contents)
    if kind == "tensor":
        return fetch(contents)
    if kind == "ndarray":
        return fetch(contents).numpy()
    if kind == "bytes":
        return bytes.fromhex(contents)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](decode(contents, fetch))
    return _MAPPINGS[kind](dict(decode(contents, fetch)))
