"""The lock that keeps calls of a served model apart from the moment when `apply_changes` writes to it.

A `Gate` is a readers-writer lock: calls *enter* it, and a change *closes* it. Each collection, and each
module above one, gets a subclass of its own class whose methods enter the gate, in the way that FSDP2 and
`torch.nn.utils.parametrize` extend a module.
"""

import functools
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from distembed._torch import MODULE_CALL, is_exporting
from distembed.inference._torch import forbids_graph_breaks, never_compiled_alone, run_while_compiling
from distembed.tables import Collection, find_collections

_GATE, _IS_ROOT, _ORIGINAL_CLASS = "_distembed_gate", "_distembed_is_root", "_distembed_original_class"
_FORWARD_CALLS = MODULE_CALL, "forward"
_PATIENCE = 0.25  # seconds for which a change first blocks new calls
_WARN_AFTER = 30  # seconds of waiting for other threads
_gates: "weakref.WeakSet[Gate]" = weakref.WeakSet()
_log = logging.getLogger("distembed")


def _after_fork() -> None:
    """Gives every gate fresh locks in a forked child, where the parent's threads do not exist."""
    for gate in _gates:
        gate.make_locks()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class _ThreadState(threading.local):
    """Whether this thread is inside a gate.

    `torch.compile` can guard on a thread-local attribute, but not on membership in a set of threads.
    """

    inside = False
    in_forward = False


class _CopyInProgress:
    """A token that lives in a pickler's or `deepcopy`'s memo, and so dies when the copy is complete."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


class Gate:
    """A re-entrant readers-writer lock: any number of calls may be inside, or else one change."""

    def __init__(self, checkpoint: str | None) -> None:
        """Creates the readers-writer lock of a served model that holds the checkpoint of this name."""
        self.checkpoint = checkpoint  # the name of the checkpoint that the model holds
        self.bypassed = False  # whether a compiled graph runs the model without entering
        self.thread = _ThreadState()
        self._inside: set[int] = set()  # threads
        self._closed = False
        self._lent: list[weakref.ref[Tensor]] = []  # the tensors of `state_dict`s
        self.make_locks()
        _gates.add(self)

    def make_locks(self) -> None:
        """Creates the locks, at construction and again after a fork.

        If the fork came in the middle of a change, the model no longer counts as holding any checkpoint.
        """
        if self._closed and not self._inside:
            self.checkpoint = None
        self.applying, self._condition, self._closed = threading.RLock(), threading.Condition(), False
        self._inside &= {threading.get_ident()}
        self._copies: list[weakref.ref[_CopyInProgress]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Gate, (self.checkpoint,)

    @contextmanager
    def calling(self, is_forward: bool = True) -> Iterator[None]:
        """Holds the lock as a reader for the length of the block."""
        if self.thread.inside:
            yield
            return
        try:
            self._enter(is_forward)
            yield
        finally:
            self._leave()

    @never_compiled_alone
    def _enter(self, is_forward: bool) -> None:
        """Waits while a change is being written, and then counts this thread as inside."""
        with self._condition:
            while self._closed:
                self._condition.wait()
            self._inside.add(threading.get_ident())
        self.thread.inside, self.thread.in_forward = True, is_forward

    @never_compiled_alone
    def _leave(self) -> None:
        """Counts this thread as outside, and wakes a change that waits for it."""
        self.thread.inside = False
        with self._condition:
            self._inside.discard(threading.get_ident())
            if self._closed:
                self._condition.notify_all()

    def start_copy(self) -> _CopyInProgress:
        """Returns a token that makes other threads' changes wait for as long as it lives."""
        copy = _CopyInProgress()
        with self.calling(), self._condition:
            self._copies = [*(each for each in self._copies if each()), weakref.ref(copy)]
        return copy

    def lend(self, tensors: Iterable[Tensor]) -> None:
        """Notes that a `state_dict` refers to these tensors, so that no change overwrites them."""
        with self._condition:
            self._lent = [*(each for each in self._lent if each() is not None), *map(weakref.ref, tensors)]

    def lent_memory(self) -> set[int]:
        """Returns the addresses of the storages that a live `state_dict` still refers to."""
        tensors = (each() for each in self._lent)
        return {tensor.untyped_storage().data_ptr() for tensor in tensors if tensor is not None}

    @contextmanager
    def preparing_change(self) -> Iterator[None]:
        """Lets one thread at a time prepare a change, while calls go on.

        A method of the model may itself ask for a change. Its thread then leaves the gate for the block.
        """
        was_inside = self.thread.inside
        if was_inside and self.thread.in_forward:
            raise RuntimeError("apply_changes cannot run inside a call of the model that it changes")
        try:
            self._leave()
            with self.applying:
                yield
        finally:
            if was_inside:
                self._enter(is_forward=False)

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Holds the lock as the writer: waits until no call is inside, and keeps new ones out."""
        with self._condition:
            try:
                self._close()
                self.thread.inside = True  # loading the weights may call the model's own methods
                yield
            finally:
                self._closed = self.thread.inside = False
                self._condition.notify_all()

    def _close(self) -> None:
        """Blocks new calls, and waits until the calls and copies under way have ended.

        If they take long it lets new calls in again and retries, since a call inside may be waiting for one.
        """
        patience, warn_at = _PATIENCE, time.monotonic() + _WARN_AFTER
        while True:
            if not self._copying_threads():
                self._closed = True
                if (
                    self._condition.wait_for(lambda: not self._inside, patience)
                    and not self._copying_threads()
                ):
                    return
                # A call that is inside may be waiting for another thread's.
                self._closed, patience = False, 2 * patience
                self._condition.notify_all()
            self._condition.wait(_PATIENCE)
            if time.monotonic() > warn_at:
                busy, warn_at = self._inside | self._copying_threads(), float("inf")
                names = [thread.name for thread in threading.enumerate() if thread.ident in busy]
                _log.warning("apply_changes is waiting for the threads %s to leave the model", names)

    def _copying_threads(self) -> set[int]:
        """Returns the other threads that are pickling or copying the model."""
        copies = (each() for each in self._copies)
        return {copy.thread for copy in copies if copy} - {threading.get_ident()}


@run_while_compiling
def _must_bypass(gate: Gate) -> bool:
    """Returns whether the graph being compiled must skip the gate, and notes on the gate if it does.

    A graph cannot hold a lock, so it normally ends at the gate. An export or `fullgraph=True` cannot end
    there.
    """
    if is_exporting():
        return True
    bypasses = forbids_graph_breaks()
    gate.bypassed |= bypasses
    return bypasses


@never_compiled_alone
def _call_inside(gate: Gate, is_forward: bool, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Runs `call(*args, **kwargs)` inside the gate."""
    try:
        gate._enter(is_forward)
        return call(*args, **kwargs)
    finally:
        gate._leave()


def _gated_method(method: Callable[..., Any], is_forward: bool) -> Callable[..., Any]:
    """Wraps a module's method so that it runs inside the module's gate."""

    def call(*args: Any, **kwargs: Any) -> Any:
        """Gives `torch.compile` a frame to start at, since it would skip one of torch's own methods."""
        return method(*args, **kwargs)

    call.__code__ = call.__code__.replace()  # the compiler limits its graphs per code object

    @functools.wraps(method)
    @never_compiled_alone
    def gated(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Enters the gate, unless this thread is inside already, and calls the method."""
        gate = getattr(self, _GATE)
        if gate is None or gate.thread.inside:
            return call(self, *args, **kwargs)
        enter = _call_inside
        if torch.compiler.is_dynamo_compiling():  # `is_compiling` would be true of all threads
            if _must_bypass(gate):
                return call(self, *args, **kwargs)
            enter = torch.compiler.disable(_call_inside, recursive=False)
        return enter(gate, is_forward, call, (self, *args), kwargs)

    return gated


def _user_methods(kind: type[nn.Module]) -> set[str]:
    """Returns the names of the methods that the user's classes define, such as a `score` beside `forward`."""
    names = {
        name
        for base in kind.__mro__
        if not base.__module__.startswith("torch.") and not issubclass(base, Collection)
        for name in vars(base)
    }
    return {name for name in names if name == "__call__" or not name.startswith("__")}


@functools.cache
def _gated_class(kind: type[nn.Module]) -> type[nn.Module]:
    """Returns a same-named subclass of `kind` whose `forward` and user-defined methods are gated."""
    members: dict[str, Any] = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    for name in _user_methods(kind).union(_FORWARD_CALLS):
        method = next(vars(base)[name] for base in kind.__mro__ if name in vars(base))
        if isinstance(method, FunctionType):
            members[name] = _gated_method(method, name in _FORWARD_CALLS)
    members["state_dict"] = _tracking_state_dict(kind.state_dict)
    members |= {"__reduce_ex__": _reduce, _ORIGINAL_CLASS: kind, _GATE: None, _IS_ROOT: False}
    return type(kind)(kind.__name__, (kind,), members)  # type: ignore[misc]


def _tracking_state_dict(state_dict: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `state_dict` so that it runs inside the gate, and reports its tensors to `Gate.lend`."""

    @functools.wraps(state_dict)
    def lending(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Returns the module's `state_dict`, after noting its tensors on the gate."""
        if (gate := gate_of(self)) is None or kwargs.get("keep_vars"):
            return state_dict(self, *args, **kwargs)
        with gate.calling():
            state = state_dict(self, *args, **kwargs)
            gate.lend(
                each for each in state.values() if type(each) is Tensor and each.layout is torch.strided
            )
        return state

    return lending


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    """Pickles a gated module as its original class and its gate, since the generated subclass has no path."""
    kind, gate = getattr(module, _ORIGINAL_CLASS), gate_of(module)
    copy = gate.start_copy() if gate else None
    new, arguments, state, *rest = kind.__reduce_ex__(module, protocol)
    arguments = tuple(kind if each is type(module) else each for each in arguments)
    if gate is None:
        return new, arguments, state, *rest
    state = {name: value for name, value in state.items() if name not in (_GATE, _IS_ROOT)}
    return new_gated_module, (new, arguments, gate, getattr(module, _IS_ROOT), copy), state, *rest


def new_gated_module(
    new: Any, arguments: tuple[Any, ...], gate: Gate, is_root: bool, copy: object = None
) -> nn.Module:
    """Recreates a gated module when it is unpickled. Stored pickles name this function and `Gate`.

    `copy` is unused here: it is an argument only so that the pickler keeps the token alive.
    """
    return _gated(new(*arguments), gate, is_root)


def _gated(module: nn.Module, gate: Gate, is_root: bool) -> nn.Module:
    """Switches a module to its gated subclass, in place, and returns it."""
    module.__class__ = _gated_class(_original_class(module))
    vars(module).update({_GATE: gate, _IS_ROOT: is_root})
    return module


def _original_class(module: nn.Module) -> Any:
    """Returns the class that a module had before it was gated."""
    return vars(type(module)).get(_ORIGINAL_CLASS, type(module))


def gate_of(module: nn.Module, only_root: bool = False) -> Gate | None:
    """Returns a module's gate, or None. With `only_root`, a mere part of a served copy gives None too."""
    state = getattr(module, "__dict__", {})
    return state.get(_GATE) if state.get(_IS_ROOT) or not only_root else None


def _gates_in(model: nn.Module) -> list[Gate]:
    """Returns the distinct gates of a model's modules."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return list(dict.fromkeys(filter(None, map(gate_of, modules))))


def checkpoint_of(model: nn.Module) -> str | None:
    """Returns the name of the checkpoint that all of the model's collections hold, or None."""
    gates = map(gate_of, find_collections(model).values())
    names = {gate.checkpoint if gate else None for gate in gates}
    return names.pop() if len(names) == 1 else None


def calling(model: nn.Module) -> AbstractContextManager[object]:
    """Returns a context inside which no change is written to `model`, for work as short as a call.

    `model` may be a served copy, a part of one, or a module that holds several.
    """
    if gate := gate_of(model):
        return gate.calling()
    return _holding([gate.calling() for gate in _gates_in(model)])


def holding_changes_back(model: nn.Module) -> AbstractContextManager[object]:
    """Returns a context inside which no change to `model` even starts, for long work such as a copy.

    Unlike with `calling`, a change that waits for it does not block other threads' calls meanwhile.
    """
    return _holding([nullcontext() if gate.thread.inside else gate.applying for gate in _gates_in(model)])


@contextmanager
def _holding(locks: list[Any]) -> Iterator[None]:
    """Holds all of the locks for the length of the block."""
    with ExitStack() as held:
        for lock in locks:
            held.enter_context(lock)
        yield


def add_gate(model: nn.Module, checkpoint: str | None) -> None:
    """Puts the model behind a new gate: each collection, and each module above one."""
    gate = Gate(checkpoint)
    for module in model.modules():
        if find_collections(module):
            _gated(module, gate, module is model)


def remove_gate(module: nn.Module) -> None:
    """Gives one module its original class back."""
    if gate_of(module):
        module.__class__ = _original_class(module)
        del vars(module)[_GATE], vars(module)[_IS_ROOT]
