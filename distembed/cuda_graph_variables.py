"""Finds the Python variables that a training step reads, whose values a CUDA graph would have baked in.
A variable is known by its *holder*, which is a closure cell, a dict or a list, and its key in that holder.
"""

import dis
import sys
from collections.abc import Iterator
from functools import lru_cache, partial
from numbers import Number
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "distembed"}
_MAX_ENTRIES = 100  # a larger dict or list holds data, and not settings


class Variables:
    """The closure variables and globals that some functions read, and the attributes and entries of those.

    Attributes:
        found: The holder and key of each, for `read_variable`, by the holder's id and the key.
    """

    def __init__(self) -> None:
        self.found: dict[tuple[int, Any], tuple[Any, Any]] = {}
        self._followed: set[tuple[int, ...]] = set()

    def follow(self, function: Any, /, *args: Any, **kwargs: Any) -> None:
        """Adds what `function` and the functions that it names read, given its first arguments."""
        if isinstance(function, partial):
            self.follow(function.func, *function.args, *args, **function.keywords | kwargs)
        elif isinstance(function, MethodType):
            self.follow(function.__func__, function.__self__, *args, **kwargs)
        elif isinstance(function, staticmethod | classmethod):
            self.follow(function.__func__)
        elif isinstance(function, nn.Module):
            self.follow(getattr(function, "forward", None), *args, **kwargs)
        elif not isinstance(function, FunctionType):
            if isinstance(method := type(function).__call__, FunctionType):
                self.follow(method, function, *args, **kwargs)
        elif (call := tuple(map(id, (function, *args, *kwargs.values())))) not in self._followed:
            self._followed.add(call)
            self.follow(getattr(function, "__wrapped__", None), *args, **kwargs)  # under a decorator
            if not _is_library(function.__globals__):
                self._add_reads(
                    function, dict(zip(function.__code__.co_varnames, args, strict=False)) | kwargs
                )

    def _add_reads(self, function: FunctionType, arguments: dict[str, Any]) -> None:
        """Adds what the function's own code reads."""
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for is_global, name, *keys in _read_paths(function.__code__):
            if is_global and name in function.__globals__:
                self._add_path(self._add(function.__globals__, name), keys)
            elif name in cells:
                self._add_path(self._add(cells[name], name), keys)
            elif name in arguments:
                self._add_path(arguments[name], keys)

    def _add_path(self, value: Any, keys: list[str]) -> None:
        """Adds the attributes or entries that `keys` lead through. It runs no property or `__getattr__`."""
        if isinstance(value, ModuleType) and _is_library(vars(value)):
            return None
        own: Any = value if isinstance(value, dict | list) else _own_attributes(value)
        children = own.get("_modules") if isinstance(value, nn.Module) else None
        children = children if isinstance(children, dict) else {}  # a TorchScript module's is no dict
        if isinstance(value, dict) and keys[:1] == ["get"] and keys[1:]:
            return self._add_path(self._add(own, keys[1]), keys[2:])
        holders = (own, children, *map(vars, type(value).__mro__)) if keys else ()
        for holder in (each for each in holders if not isinstance(own, list) and keys[0] in each):
            inner = holder[keys[0]]
            if holder is not own and isinstance(inner, FunctionType | property):
                return self.follow(getattr(inner, "fget", inner), value)
            if holder is own or not isinstance(value, dict):
                self._add(own, keys[0])  # also where it would hide the class's attribute
                return self._add_path(self._add(holder, keys[0]), keys[1:])
        # The code calls the value, indexes it or hands it on, and so may read any of its numbers.
        self.follow(value)
        if len(own) <= _MAX_ENTRIES:
            for key, each in enumerate(own) if isinstance(own, list) else own.items():
                if isinstance(each, Number):
                    self._add(own, key)
        return None

    def _add(self, holder: Any, key: Any) -> Any:
        """Adds one variable, and returns its value."""
        self.found[id(holder), key] = holder, key
        return read_variable(holder, key)


def _own_attributes(value: Any) -> Any:
    """Returns the object's `__dict__`, or `{}` if it has none, without running its `__getattr__`."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def read_variable(holder: Any, key: Any) -> Any:
    """Returns what a closure's cell holds, or an entry of a mapping or a list; None if there is none."""
    try:
        if type(holder) is CellType:
            return holder.cell_contents
        return holder[key] if isinstance(holder, list) else holder.get(key)
    except (ValueError, IndexError):
        return None


def _is_library(module_globals: dict[str, Any]) -> bool:
    """Returns whether these are the globals of a module of Python, torch, NumPy or distembed."""
    return module_globals.get("__name__", "").partition(".")[0] in _LIBRARIES


@lru_cache(maxsize=1024)
def _read_paths(code: CodeType) -> list[list[Any]]:
    """Returns each read such as `config.weights["click"]`: whether it starts at a global, and its names."""
    paths: list[list[Any]] = []
    path: list[Any] = []
    for each in _instructions(code):
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST") and isinstance(each.argval, str):
            path.append(each.argval)
        elif each.opname in ("LOAD_GLOBAL", "LOAD_DEREF") or "LOAD_FAST" in each.opname:
            # From Python 3.13, one instruction may load two locals.
            for name in each.argval if isinstance(each.argval, tuple) else [each.argval]:
                paths.append(path := [each.opname == "LOAD_GLOBAL", name])
        elif each.opname not in ("EXTENDED_ARG", "BINARY_SUBSCR", "COPY"):
            if each.opname in ("STORE_ATTR", "STORE_SUBSCR"):
                path.clear()  # an assignment's target is not read
            path = []
    return [each for each in paths if each]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yields the instructions of a function, and of the functions and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _instructions(each)
