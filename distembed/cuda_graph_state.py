"""Tracks the state of a model and its optimizers that a CUDA graph depends on, to tell when it is stale."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress, starmap
from operator import is_not
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from distembed._torch import version_of
from distembed.cuda_graph_variables import Variables, read_variable
from distembed.optim.optimizer import TableOptimizer
from distembed.table.module import TableModule
from distembed.table.placeholder import Placeholder

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_SETTING = (int, float, str, type(None))
_ATTRIBUTE = (*_SETTING, Tensor, nn.Module)


class ModelState:
    """Watches what a graph has baked in: tensors' addresses, module attributes and optimizer settings."""

    def __init__(
        self,
        step: Callable[..., Any],
        model: nn.Module,
        table_optimizers: list[TableOptimizer],
        dense_optimizers: list[Optimizer],
    ) -> None:
        """Starts to track what a graph of the function `step` relies on."""
        self._step, self._model = step, model
        self._for_tables, self._dense = table_optimizers, dense_optimizers
        in_model = [each.table.set for each in model.parameters() if isinstance(each, Placeholder)]
        self.sets = list(
            dict.fromkeys([*in_model, *(each for one in table_optimizers for each in one.masks())])
        )
        self._held: list[Any] = []  # so that no other object can get one of their ids
        self._identity: list[int] = []
        self._rates: dict[int, _LearningRate] = {}  # by the id of a dense optimizer's group
        self._settings: list[dict[str, Any]] = []
        self.snapshot_attributes()
        self.tensors_have_changed()

    def modes(self) -> tuple[Any, ...]:
        """Returns a key of the state that changes which kernels a step runs on the same batch.

        It covers `requires_grad`, which gradients are None, `training`, grad mode and autocast.
        """
        parameters = self.parameters
        trainable = *(each.requires_grad for each in parameters), *(s.trainable for s in self.sets)
        cleared = tuple([each.grad is None for each in parameters])
        training = tuple(each.training for each in self._modules)
        return trainable, cleared, training, torch.is_grad_enabled(), *_autocast_state(parameters)

    def gradients(self) -> list[Tensor]:
        """Returns the parameters' present gradients, without the sparse ones."""
        return [each.grad for each in self.parameters if each.grad is not None and not each.grad.is_sparse]

    def replaceable_tensors(self) -> object:
        """Returns the tensors that a step may replace, so that the caller can keep their memory alive."""
        return self._held, self._values, self.gradients()

    def param_groups(self) -> list[dict[str, Any]]:
        """Returns the parameter groups of all the optimizers."""
        return [group for each in (*self._for_tables, *self._dense) for group in each.param_groups]

    def learning_rate_snapshot(self) -> list[Any]:
        """Returns a snapshot of the learning rates to compare later, without reading the device."""
        rates = (group["lr"] for group in self.param_groups() if "lr" in group)
        return [(id(each), version_of(each)) if isinstance(each, Tensor) else each for each in rates]

    @contextmanager
    def using_device_learning_rates(self) -> Iterator[None]:
        """A context in which each dense param group's `lr` is the device tensor that graphs read, if any."""
        given = [(each.group, each.group["lr"], each.tensor) for each in self._rates.values()]
        try:
            for group, _, tensor in given:
                group["lr"] = tensor
            yield
        finally:
            for group, rate, _ in given:
                group["lr"] = rate

    def snapshot_attributes(self) -> None:
        """Remembers the modules' children, their plain attributes, such as a dropout's `p`, and the other
        Python variables that the step reads, such as a weight of the loss."""
        self._modules = [each for each in self._model.modules() if not isinstance(each, TableModule)]
        found: list[Any] = [
            (holder, name, value)
            for module in self._modules
            for holder in (vars(module), module._modules)
            for name, value in holder.items()
            if isinstance(value, _ATTRIBUTE)
            and not (name in _OF_EVERY_MODULE or isinstance(value, TableModule))
        ]
        variables, self._variables = Variables(), []
        for function in self._step, *self._modules:
            variables.follow(function)
        own = {id(holder) for module in self._modules for holder in (vars(module), module._modules)}
        for holder, key in variables.found.values():
            if not isinstance(holder, dict):  # a cell, a list or a class, which takes longer to read
                self._variables.append((holder, key))
            elif not (id(holder) in own and isinstance(holder.get(key), _ATTRIBUTE)):  # as above, or a mode
                found.append((holder, key, dict.get(holder, key)))
        self._dicts, self._names, self._values = ([each[n] for each in found] for n in range(3))
        self._values += starmap(read_variable, self._variables)
        self._all_names = [*self._names, *(key for _, key in self._variables)]

    def attribute_tensors(self) -> list[Tensor]:
        """Returns the tensors among the attributes that `snapshot_attributes` recorded."""
        return [each.detach() for each in self._values if isinstance(each, Tensor)]

    def changed_attributes(self) -> list[Any]:
        """Returns the names of the attributes and variables that have changed, and takes a new snapshot."""
        now = [*map(dict.get, self._dicts, self._names), *starmap(read_variable, self._variables)]
        others = compress(
            zip(self._all_names, now, self._values, strict=True), map(is_not, now, self._values)
        )
        changed = [
            name
            for name, new, old in others
            if not (type(new) is type(old) and isinstance(new, _SETTING) and new == old)
        ]
        if changed:
            self.snapshot_attributes()
        return changed

    def tensors_have_changed(self) -> bool:
        """Whether a parameter, buffer, optimizer state or update rule has been replaced since the last call.

        It also syncs the device learning rates. If nothing was replaced but a dense optimizer's host setting
        has changed, it raises `RuntimeError`.
        """
        groups = [group for each in self._dense for group in each.param_groups]
        self._rates = {
            id(group): rate.sync()
            for each in self._dense
            for group in each.param_groups
            if (rate := self._rates.get(id(group)) or _LearningRate.of(each, group))
        }
        own = [t for each in self._modules for t in (*each._parameters.values(), *each._buffers.values())]
        tensors = [each for each in own if each is not None and not isinstance(each, Placeholder)]
        states = [each for one in self._dense for state in one.state.values() for each in state.values()]
        updates = [each for one in self._for_tables for each in one.updates]
        owners = [owner for each in self.sets for owner in each.optimizers]
        rates = [
            g["lr"] for each in self._for_tables for g in each.param_groups if isinstance(g["lr"], Tensor)
        ]
        held = [*groups, *states, *updates, *owners, *rates, *(each.tensor for each in self._rates.values())]
        rules = [each.current_rule() for each in self._for_tables]
        identity = [*map(id, held), *map(Tensor.data_ptr, tensors), *rules]
        settings = [_host_settings(group, id(group) in self._rates) for group in groups]
        if identity != self._identity:
            self._held, self._identity, self._settings = [*held, *tensors], identity, copy.deepcopy(settings)
            stepped = [each for g in groups for each in g["params"] if not isinstance(each, Placeholder)]
            in_model = [each for each in tensors if isinstance(each, nn.Parameter)]
            self.parameters: list[Tensor] = list(dict.fromkeys([*in_model, *stepped]))
            return True
        for now, before in zip(settings, self._settings, strict=True):
            if changed := [name for name in before if now.get(name) != before[name]]:
                raise RuntimeError(
                    _changed_setting_message(changed[0], before[changed[0]], now.get(changed[0]))
                )
        return False

    @contextmanager
    def refusing_replacement(self) -> Iterator[None]:
        """A context that restores any parameter or buffer that its block replaces, and raises `RuntimeError`.

        Each replay would start from the old tensor.
        """
        own = [
            (f"{path}.{name}".lstrip("."), holder, name, tensor, tensor.detach())
            for path, module in self._model.named_modules()
            for holder in (module._parameters, module._buffers)
            for name, tensor in holder.items()
            if tensor is not None and not isinstance(tensor, Placeholder)
        ]
        replaced = []
        try:
            yield
        finally:
            for path, holder, name, tensor, data in own:
                if (now := holder.get(name)) is None or now.data_ptr() != data.data_ptr():
                    replaced.append(path)
                    holder[name], tensor.data = tensor, data
        if replaced:
            raise RuntimeError(
                f"the captured function assigns a new tensor to {replaced[0]!r}, which its replays would "
                "not; change it in place, as with copy_"
            )


@dataclass
class _LearningRate:
    """The device tensor from which graphs read a dense param group's learning rate.

    It is the user's own tensor until they assign another `lr`. From then on it is a copy, since other groups
    or a scheduler may still use theirs.
    """

    group: dict[str, Any]
    tensor: Tensor
    is_copy: bool = False
    number: float | None = None  # that the copy was last filled with

    @classmethod
    def of(cls, optimizer: Optimizer, group: dict[str, Any]) -> "_LearningRate | None":
        """Pairs a group with its learning rate tensor on the device, or returns None if it has none."""
        return None if (tensor := device_lr(optimizer, group)) is None else cls(group, tensor)

    def sync(self) -> "_LearningRate":
        """Brings `tensor` up to date with the group's `lr`, and returns `self`."""
        if (given := self.group["lr"]) is self.tensor:
            return self
        if not self.is_copy:
            self.tensor, self.is_copy = torch.empty_like(self.tensor), True
        if isinstance(given, Tensor) and not given.is_cpu:
            self.tensor.copy_(given.detach())
            self.number = None
        elif (number := float(given)) != self.number:
            self.tensor.fill_(number)
            self.number = number
        return self


def device_lr(optimizer: Optimizer, group: dict[str, Any]) -> Tensor | None:
    """Returns the group's `lr` if it is a device tensor, or else the optimizer's default if that is, or None.

    Loading a checkpoint may have moved the group's to the host.
    """
    for rate in group.get("lr"), optimizer.defaults.get("lr"):
        if isinstance(rate, Tensor) and not rate.is_cpu:
            return rate
    return None


class DenseGradients:
    """Keeps the dense parameters' `grad` in step with the fixed tensors that a graph reads and writes.

    Code between replays may clear, replace or add to gradients. Create it just before the capture. It stays
    valid while the same parameters have no gradient before each replay.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._before = {each: (each.grad, version_of(each.grad)) for each in parameters}
        self._read: dict[Tensor, Tensor] = {}
        self._left: list[tuple[Tensor, Tensor | None]] = []

    def record_optimizer_step(self, optimizer: Optimizer) -> None:
        """Records which gradients from before the capture this optimizer's step reads."""
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            grad = self._before.get(parameter, (None,))[0]
            if grad is not None and parameter.grad is grad:
                self._read[parameter] = grad

    def end_capture(self) -> None:
        """Records which earlier gradients the graph adds to, and which tensor it leaves in each `grad`."""
        for parameter, (grad, version) in self._before.items():
            if grad is not None and version_of(grad) != version:
                self._read[parameter] = grad
            if parameter.grad is not grad or parameter in self._read:
                self._left.append((parameter, parameter.grad))
        self._before = {}

    def cancel_capture(self) -> None:
        """Restores each `grad` to what it was before the capture began."""
        for parameter, (grad, _) in self._before.items():
            parameter.grad = grad

    def before_replay(self) -> None:
        """Where a `grad` has been replaced, copies it into the tensor that the graph reads."""
        for parameter, grad in self._read.items():
            if (now := parameter.grad) is not grad and now is not None:
                grad.copy_(now)

    def after_replay(self) -> None:
        """Sets each `grad` to what the function left there when it was captured."""
        for parameter, grad in self._left:
            if parameter.grad is not grad:
                parameter.grad = grad


def _autocast_state(parameters: list[Tensor]) -> tuple[Any, ...]:
    """Returns whether autocast is on for the parameters' device, and its dtype."""
    device = parameters[0].device.type if parameters else "cpu"
    return torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)


def _host_settings(group: dict[str, Any], has_device_rate: bool) -> dict[str, Any]:
    """Returns a param group's settings that are not device tensors, which a graph bakes in as constants."""
    names = group.keys() - {"params", "param_names", "initial_lr", "lr" if has_device_rate else ""}
    return {name: group[name] for name in names if not isinstance(group[name], Tensor) or group[name].is_cpu}


def _changed_setting_message(name: str, before: Any, now: Any) -> str:
    """Returns the error message for a dense optimizer's setting that has changed since the capture."""
    advice = (
        "give it lr=torch.tensor(lr, device=device)" if name == "lr" else "keep it fixed, or do not capture"
    )
    change = f"{name} has changed from {before} to {now}"
    return f"a dense optimizer's {change}, but a replay would use the old value; {advice}"
