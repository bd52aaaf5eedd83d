"""The lock that lets `apply_changes` update a served model while other threads call it. A `Gate` is a
readers-writer lock: each call of the model holds it as a reader, and an update (a *change*) as the writer. A
module is *gated* when its methods take the read lock.

Each collection, and each module above one, is gated by switching it to a subclass of its own class, in the
way that FSDP2 and `torch.nn.utils.parametrize` extend a module.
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
_PATIENCE = 0.25  # seconds for which a writer first blocks new readers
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
    """Whether this thread holds a gate's lock (`inside`), and whether it took it for `forward`.

    `torch.compile` can guard on a thread-local attribute, but not on membership in a set of threads.
    """

    inside = False
    in_forward = False


class _CopyInProgress:
    """A token that lives only in the memo of `pickle` or `deepcopy`, and so is freed when the copy ends."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


class Gate:
    """A re-entrant readers-writer lock: any number of calls of the model may hold it, or else one update."""

    def __init__(self, checkpoint: str | None) -> None:
        """Creates the lock of a served model. `checkpoint` names the checkpoint that its values came from."""
        self.checkpoint = checkpoint  # the name of the checkpoint that the model holds
        self.bypassed = False  # whether a compiled graph runs the model without the lock
        self.thread = _ThreadState()
        self._readers: set[int] = set()  # the ids of the threads that hold the read lock
        self._closed = False  # whether a writer is blocking new readers
        self._tracked: list[weakref.ref[Tensor]] = []  # the tensors of `state_dict`s
        self.make_locks()
        _gates.add(self)

    def make_locks(self) -> None:
        """Creates the locks, at construction and again after a fork.

        If the fork came while an update was being written, `checkpoint` becomes None.
        """
        if self._closed and not self._readers:
            self.checkpoint = None
        self.update_mutex, self._condition, self._closed = threading.RLock(), threading.Condition(), False
        self._readers &= {threading.get_ident()}
        self._copies: list[weakref.ref[_CopyInProgress]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Gate, (self.checkpoint,)

    @contextmanager
    def read_lock(self, is_forward: bool = True) -> Iterator[None]:
        """Holds the read lock during the block. `is_forward` forbids `apply_changes` inside the block."""
        if self.thread.inside:
            yield
            return
        try:
            self._acquire_read(is_forward)
            yield
        finally:
            self._release_read()

    @never_compiled_alone
    def _acquire_read(self, is_forward: bool) -> None:
        """Waits while a writer blocks readers, and then registers this thread as a reader."""
        with self._condition:
            while self._closed:
                self._condition.wait()
            self._readers.add(threading.get_ident())
        self.thread.inside, self.thread.in_forward = True, is_forward

    @never_compiled_alone
    def _release_read(self) -> None:
        """Unregisters this thread as a reader, and wakes any waiting writer."""
        self.thread.inside = False
        with self._condition:
            self._readers.discard(threading.get_ident())
            if self._closed:
                self._condition.notify_all()

    def start_copy(self) -> _CopyInProgress:
        """Registers a pickle or deep copy. Other threads' updates wait until the returned token is freed."""
        copy = _CopyInProgress()
        with self.read_lock(), self._condition:
            self._copies = [*(each for each in self._copies if each()), weakref.ref(copy)]
        return copy

    def track_state_dict(self, tensors: Iterable[Tensor]) -> None:
        """Keeps weak references to a `state_dict`'s tensors, so that an update does not overwrite them."""
        with self._condition:
            self._tracked = [
                *(each for each in self._tracked if each() is not None),
                *map(weakref.ref, tensors),
            ]

    def state_dict_addresses(self) -> set[int]:
        """Returns the addresses of the storages that a live `state_dict` still refers to."""
        tensors = (each() for each in self._tracked)
        return {tensor.untyped_storage().data_ptr() for tensor in tensors if tensor is not None}

    @contextmanager
    def update_lock(self) -> Iterator[None]:
        """Holds a mutex that admits one update at a time, while calls of the model go on.

        If a method of the model called `apply_changes`, its read lock is released during the block. Raises
        `RuntimeError` if that method is `forward`.
        """
        was_inside = self.thread.inside
        if was_inside and self.thread.in_forward:
            raise RuntimeError("apply_changes cannot run inside a call of the model that it changes")
        try:
            self._release_read()
            with self.update_mutex:
                yield
        finally:
            if was_inside:
                self._acquire_read(is_forward=False)

    @contextmanager
    def write_lock(self) -> Iterator[None]:
        """Holds the write lock during the block: waits for running calls to end, and blocks new ones."""
        with self._condition:
            try:
                self._acquire_write()
                self.thread.inside = True  # loading the weights may call the model's own methods
                yield
            finally:
                self._closed = self.thread.inside = False
                self._condition.notify_all()

    def _acquire_write(self) -> None:
        """Blocks new readers, and waits until running calls, pickles and deep copies have ended.

        After a timeout it admits readers again and retries, since a running call may be waiting for a new
        one.
        """
        patience, warn_at = _PATIENCE, time.monotonic() + _WARN_AFTER
        while True:
            if not self._copying_threads():
                self._closed = True
                if (
                    self._condition.wait_for(lambda: not self._readers, patience)
                    and not self._copying_threads()
                ):
                    return
                # A reader may be waiting for a call that another thread has yet to start.
                self._closed, patience = False, 2 * patience
                self._condition.notify_all()
            self._condition.wait(_PATIENCE)
            if time.monotonic() > warn_at:
                busy, warn_at = self._readers | self._copying_threads(), float("inf")
                names = [thread.name for thread in threading.enumerate() if thread.ident in busy]
                _log.warning("apply_changes is waiting for the threads %s to leave the model", names)

    def _copying_threads(self) -> set[int]:
        """Returns the ids of the other threads that are pickling or deep-copying the model."""
        copies = (each() for each in self._copies)
        return {copy.thread for copy in copies if copy} - {threading.get_ident()}


@run_while_compiling
def _must_bypass(gate: Gate) -> bool:
    """Returns whether the graph being compiled must run without the lock, since it allows no graph break.

    A graph cannot hold a lock, so taking one breaks the graph. An export or `fullgraph=True` forbids that.
    The latter also sets `gate.bypassed`, after which `apply_changes` raises.
    """
    if is_exporting():
        return True
    bypasses = forbids_graph_breaks()
    gate.bypassed |= bypasses
    return bypasses


@never_compiled_alone
def _call_with_read_lock(
    gate: Gate, is_forward: bool, call: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Returns `call(*args, **kwargs)`, run under the gate's read lock."""
    try:
        gate._acquire_read(is_forward)
        return call(*args, **kwargs)
    finally:
        gate._release_read()


def _gated_method(method: Callable[..., Any], is_forward: bool) -> Callable[..., Any]:
    """Wraps a module's method so that it runs under the read lock of the module's gate."""

    def call(*args: Any, **kwargs: Any) -> Any:
        """Calls the method from a frame that `torch.compile` compiles; it skips torch's own methods."""
        return method(*args, **kwargs)

    call.__code__ = call.__code__.replace()  # the compiler limits its graphs per code object

    @functools.wraps(method)
    @never_compiled_alone
    def gated(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the method under the read lock, unless this thread holds the lock already."""
        gate = getattr(self, _GATE)
        if gate is None or gate.thread.inside:
            return call(self, *args, **kwargs)
        enter = _call_with_read_lock
        if torch.compiler.is_dynamo_compiling():  # `is_compiling` would be true of all threads
            if _must_bypass(gate):
                return call(self, *args, **kwargs)
            enter = torch.compiler.disable(_call_with_read_lock, recursive=False)
        return enter(gate, is_forward, call, (self, *args), kwargs)

    return gated


def _user_method_names(cls: type[nn.Module]) -> set[str]:
    """Returns the names that the user's own classes define, such as a method `score` beside `forward`."""
    names = {
        name
        for base in cls.__mro__
        if not base.__module__.startswith("torch.") and not issubclass(base, Collection)
        for name in vars(base)
    }
    return {name for name in names if name == "__call__" or not name.startswith("__")}


@functools.cache
def _gated_class(cls: type[nn.Module]) -> type[nn.Module]:
    """Returns a same-named subclass whose `forward`, `state_dict` and user methods take the read lock."""
    members: dict[str, Any] = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    for name in _user_method_names(cls).union(_FORWARD_CALLS):
        method = next(vars(base)[name] for base in cls.__mro__ if name in vars(base))
        if isinstance(method, FunctionType):
            members[name] = _gated_method(method, name in _FORWARD_CALLS)
    members["state_dict"] = _tracking_state_dict(cls.state_dict)
    members |= {"__reduce_ex__": _reduce, _ORIGINAL_CLASS: cls, _GATE: None, _IS_ROOT: False}
    return type(cls)(cls.__name__, (cls,), members)  # type: ignore[misc]


def _tracking_state_dict(state_dict: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `state_dict` to take the read lock and pass its tensors to `Gate.track_state_dict`."""

    @functools.wraps(state_dict)
    def tracked(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if (gate := gate_of(self)) is None or kwargs.get("keep_vars"):
            return state_dict(self, *args, **kwargs)
        with gate.read_lock():
            state = state_dict(self, *args, **kwargs)
            gate.track_state_dict(
                each for each in state.values() if type(each) is Tensor and each.layout is torch.strided
            )
        return state

    return tracked


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    """`__reduce_ex__` of a gated module: stores its original class and gate, not the generated class."""
    cls, gate = getattr(module, _ORIGINAL_CLASS), gate_of(module)
    copy = gate.start_copy() if gate else None
    new, arguments, state, *rest = cls.__reduce_ex__(module, protocol)
    arguments = tuple(cls if each is type(module) else each for each in arguments)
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
    return _attach_gate(new(*arguments), gate, is_root)


def _attach_gate(module: nn.Module, gate: Gate, is_root: bool) -> nn.Module:
    """Switches a module to its gated subclass, in place, and returns it."""
    module.__class__ = _gated_class(_original_class(module))
    vars(module).update({_GATE: gate, _IS_ROOT: is_root})
    return module


def _original_class(module: nn.Module) -> Any:
    """Returns the class that a module had before it was gated."""
    return vars(type(module)).get(_ORIGINAL_CLASS, type(module))


def gate_of(module: nn.Module, only_root: bool = False) -> Gate | None:
    """Returns a module's gate, or None. With `only_root`, a submodule of the served model gives None."""
    state = getattr(module, "__dict__", {})
    return state.get(_GATE) if state.get(_IS_ROOT) or not only_root else None


def _gates_in(model: nn.Module) -> list[Gate]:
    """Returns the distinct gates of a model's modules."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return list(dict.fromkeys(filter(None, map(gate_of, modules))))


def checkpoint_of(model: nn.Module) -> str | None:
    """Returns the name of the checkpoint that all the model's collections came from, or else None."""
    gates = map(gate_of, find_collections(model).values())
    names = {gate.checkpoint if gate else None for gate in gates}
    return names.pop() if len(names) == 1 else None


def read_lock(model: nn.Module) -> AbstractContextManager[object]:
    """Returns a context that holds the read lock of every gate in `model`, for work as short as a call.

    `model` may be a served copy, a part of one, or a module that holds several.
    """
    if gate := gate_of(model):
        return gate.read_lock()
    return _hold_all([gate.read_lock() for gate in _gates_in(model)])


def blocking_updates(model: nn.Module) -> AbstractContextManager[object]:
    """Returns a context in which `apply_changes` cannot start on `model`, for long work such as a copy.

    Unlike with `read_lock`, an update that is kept waiting does not block other threads' calls meanwhile.
    """
    return _hold_all(
        [nullcontext() if gate.thread.inside else gate.update_mutex for gate in _gates_in(model)]
    )


@contextmanager
def _hold_all(locks: list[Any]) -> Iterator[None]:
    """Holds all of the locks for the length of the block."""
    with ExitStack() as held:
        for lock in locks:
            held.enter_context(lock)
        yield


def add_gate(model: nn.Module, checkpoint: str | None) -> None:
    """Gates each collection of the model, and each module above one, with one new `Gate`, in place."""
    gate = Gate(checkpoint)
    for module in model.modules():
        if find_collections(module):
            _attach_gate(module, gate, module is model)


def remove_gate(module: nn.Module) -> None:
    """Detaches one module from its gate and restores its class. Its submodules stay as they are."""
    if gate_of(module):
        module.__class__ = _original_class(module)
        del vars(module)[_GATE], vars(module)[_IS_ROOT]
