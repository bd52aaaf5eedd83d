"""Picks the backend that runs an op, and registers with torch the ops that exported programs call."""

import functools
import os
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from distembed_kernels.accelerator import has_kernels, require_triton

_MODULES = {"reference": "reference", "numba": "cpu", "triton": "gpu"}
_library = torch.library.Library("distembed", "FRAGMENT")
# Ops upload host tables and read results on the host, which a CUDA graph could not replay.
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe)
_functions: dict[Any, Callable[..., Any]] = {}


def _automatic() -> str:
    """Returns "auto", the backend preference until `set_preference_source` is called."""
    return "auto"


_preference = _automatic


def set_preference_source(preference: Callable[[], str]) -> None:
    """Sets the function that `backend` asks for a backend's name, or "auto". The flags supply it."""
    global _preference
    _preference = preference


def backend(device: torch.device) -> str:
    """Returns the backend for `device`: the one that the `backend` flag names, or else "numba" or "triton".

    Raises `RuntimeError` if that backend cannot run there.
    """
    name, on_cpu = _preference(), device.type == "cpu"
    if name == "auto":
        if not (on_cpu or has_kernels(device)):
            raise RuntimeError(f"no kernels for device {device}; set the flag backend=reference to use torch")
        return "numba" if on_cpu else "triton"
    if name == "numba" and not on_cpu:
        raise RuntimeError(f"backend=numba needs CPU tensors, found {device}")
    if name == "triton" and not has_kernels(device) and os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError(f"backend=triton on {device} tensors needs TRITON_INTERPRET=1")
    return name


@functools.cache
def load(package: str, name: str) -> ModuleType:
    """The module of the op `package` for the backend `name`, imported on first use."""
    if name == "triton":
        require_triton()
    return import_module(f"{package}.{_MODULES[name]}")


def implementation(package: str, device: torch.device) -> ModuleType:
    """The module of the op `package` that serves `device`."""
    return load(package, backend(device))


def exact_backend(device: torch.device) -> str:
    """Returns the backend for an op whose backends all give the same bits: as `backend` does, except that CPU
    tensors use Numba even under `backend=triton`, unless Triton is interpreted.

    A GPU job also runs such ops on host tensors, as in reading a checkpoint.
    """
    if device.type == "cpu" and _preference() == "triton" and os.environ.get("TRITON_INTERPRET") != "1":
        return "numba"
    return backend(device)


def exact_implementation(package: str, device: torch.device) -> ModuleType:
    """Returns the module of the op `package` for the backend that `exact_backend` chooses on `device`."""
    return load(package, exact_backend(device))


def define(schema: str, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Returns a decorator that registers a function as the torch op `distembed::<schema>`.

    `fake` gives its output shapes for tracing. A call costs a quarter of a `custom_op`'s.
    """
    name = schema.partition("(")[0]

    def register(function: Callable[..., Any]) -> Any:
        """Registers `function` and its fake as the op with torch, and returns the op."""
        _library.define(schema, tags=_TAGS)
        _library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"distembed::{name}", fake, lib=_library)
        op = getattr(torch.ops.distembed, name).default
        _functions[op] = function
        return op

    return register


def undispatched(op: Any) -> Callable[..., Any]:
    """Returns the Python function behind an op of `define`, to call without the cost of torch's dispatcher.

    Such a call is not traced, and has no autograd.
    """
    return _functions[op]
