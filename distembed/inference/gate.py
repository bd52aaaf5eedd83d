"""Keeps the calls of a served model apart from the moment in which `apply_changes` writes to it."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from distembed._torch import MODULE_CALL
from distembed.tables import find_collections

_PATIENCE = 0.25  # seconds for which new calls are first held back


class Gate:
    """Any number of calls may be inside, or one change. A call may enter again."""

    def __init__(self, checkpoint: str | None) -> None:
        self.checkpoint = checkpoint  # the data folder of the one that the model answers as
        self.applying = threading.Lock()
        self._turn, self._closed = threading.Condition(), False
        self._inside: set[int] = set()  # threads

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
        if torch.compiler.is_compiling():
            return call(module, *args, **kwargs)
        with self.gate.calling():
            return call(module, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return GatedCall, (self._module(), self.gate, self.is_root)


def gate_of(module: object, only_root: bool = False) -> Gate | None:
    call = getattr(module, "__dict__", {}).get(MODULE_CALL)
    return call.gate if isinstance(call, GatedCall) and (call.is_root or not only_root) else None


def calling(module: nn.Module) -> AbstractContextManager[None]:
    return gate.calling() if (gate := gate_of(module)) else nullcontext()


def add_gate(model: nn.Module, checkpoint: str | None) -> None:
    """To each collection and each module above one."""
    gate = Gate(checkpoint)
    for module in model.modules():
        if find_collections(module):
            vars(module)[MODULE_CALL] = GatedCall(module, gate, module is model)


def remove_gate(module: nn.Module) -> None:
    if gate_of(module):
        del vars(module)[MODULE_CALL]
