"""Keeps the calls of a served model apart from the moment in which `apply_changes` writes to it."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from distembed._torch import MODULE_CALL
from distembed.tables import find_collections

_ATTRIBUTES = MODULE_CALL, "__reduce_ex__"
_PATIENCE = 0.25  # seconds for which new calls are first held back
_gates: "weakref.WeakSet[Gate]" = weakref.WeakSet()


def _after_fork() -> None:
    for gate in _gates:
        gate.make_locks()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Gate:
    """Any number of calls may be inside, or one change. A call may enter again."""

    def __init__(self, checkpoint: str | None) -> None:
        self.checkpoint = checkpoint  # the data folder of the one that the model answers as
        self._inside: set[int] = set()  # threads
        self._closed = False
        self.make_locks()
        _gates.add(self)

    def make_locks(self) -> None:
        """Also in a forked process, where the other threads will never leave, nor finish a change."""
        if self._closed and not self._inside:
            self.checkpoint = None
        self.applying, self._turn, self._closed = threading.RLock(), threading.Condition(), False
        self._inside &= {threading.get_ident()}

    def __reduce__(self) -> tuple[Any, ...]:
        return Gate, (self.checkpoint,)

    @contextmanager
    def calling(self) -> Iterator[None]:
        if (thread := threading.get_ident()) in self._inside:
            yield
            return
        try:
            with self._turn:
                while self._closed:
                    self._turn.wait()
                self._inside.add(thread)
            yield
        finally:
            with self._turn:
                self._inside.discard(thread)
                if self._closed:
                    self._turn.notify_all()

    @contextmanager
    def changing(self) -> Iterator[None]:
        if threading.get_ident() in self._inside:
            raise RuntimeError("apply_changes cannot run inside a call of the model that it changes")
        with self._turn:
            try:
                patience, self._closed = _PATIENCE, True
                while not self._turn.wait_for(lambda: not self._inside, patience):
                    # A call that is inside may be waiting for another thread's.
                    self._closed = False
                    self._turn.notify_all()
                    self._turn.wait(_PATIENCE)
                    patience, self._closed = 2 * patience, True
                yield
            finally:
                self._closed = False
                self._turn.notify_all()


class GatedCall:
    """Runs a module's hooks and `forward`. Hooks of our own would not leave the gate after Ctrl-C."""

    def __init__(self, module: nn.Module, gate: Gate, is_root: bool) -> None:
        self._module = weakref.ref(module)  # a cycle would keep the tables' memory
        self.gate, self.is_root = gate, is_root

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        call = getattr(type(module), MODULE_CALL)
        if torch.compiler.is_dynamo_compiling():  # `is_compiling` would be true of all threads
            return call(module, *args, **kwargs)
        with self.gate.calling():
            return call(module, *args, **kwargs)

    def reduce(self, protocol: int) -> tuple[Any, ...]:
        """The module's `__reduce_ex__`, so that even a shallow copy gets a call of its own."""
        module = self._module()
        kind: Any = type(module)
        new, arguments, state, *rest = kind.__reduce_ex__(module, protocol)
        state = {name: value for name, value in state.items() if name not in _ATTRIBUTES}
        return new_gated_module, (new, arguments, self.gate, self.is_root), state, *rest


def new_gated_module(new: Any, arguments: tuple[Any, ...], gate: Gate, is_root: bool) -> nn.Module:
    """Pickles name it, and `Gate`."""
    return _gated(new(*arguments), gate, is_root)


def _gated(module: nn.Module, gate: Gate, is_root: bool) -> nn.Module:
    call = GatedCall(module, gate, is_root)
    vars(module).update(zip(_ATTRIBUTES, (call, call.reduce), strict=True))
    return module


def gate_of(module: object, only_root: bool = False) -> Gate | None:
    call = getattr(module, "__dict__", {}).get(MODULE_CALL)
    return call.gate if isinstance(call, GatedCall) and (call.is_root or not only_root) else None


def calling(module: nn.Module) -> AbstractContextManager[None]:
    return gate.calling() if (gate := gate_of(module)) else nullcontext()


@contextmanager
def holding_changes_back(model: nn.Module) -> Iterator[None]:
    """For long work, such as a copy. Unlike `calling`, it never makes other calls wait."""
    with ExitStack() as locks:
        for gate in dict.fromkeys(filter(None, map(gate_of, model.modules()))):
            locks.enter_context(gate.applying)
        yield


def add_gate(model: nn.Module, checkpoint: str | None) -> None:
    """To each collection and each module above one."""
    gate = Gate(checkpoint)
    for module in model.modules():
        if find_collections(module):
            _gated(module, gate, module is model)


def remove_gate(module: nn.Module) -> None:
    for name in _ATTRIBUTES if gate_of(module) else ():
        del vars(module)[name]
