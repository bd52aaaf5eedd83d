"""The two optimizers that a config names, and their learning rates over time."""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

import distembed as de
from distembed.experiment.config.schema import OptimizerConfig, OptimizersConfig
from distembed.experiment.errors import ConfigError, suggestion
from distembed.experiment.models import import_class

_DECAYS = {
    "none": lambda _: 1,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}
# These need other optimizers, a closure, matrices only, or sparse gradients.
_UNSUITED = ("Combined", "LBFGS", "Muon", "SparseAdam")


def planned_optimizer(config: OptimizerConfig) -> Callable[..., Optimizer]:
    """Returns the tables' optimizer class with its options bound, for `plan` to size the state by."""
    kind: Callable[..., Optimizer] = _find_optimizer_class("tables", de.optim, config.name)
    return partial(kind, **({"moments": 0} if kind is de.optim.Custom else {}) | config.options)


def _build_for_tables(model: nn.Module, config: OptimizerConfig) -> Optimizer:
    """Builds the tables' optimizer from `optimizer.tables`, importing the rule of a `Custom` one."""
    kind: Callable[..., Optimizer] = _find_optimizer_class("tables", de.optim, config.name)
    if kind is de.optim.Custom:
        key, name = "optimizer.tables.options.rule", config.options.get("rule")
        if not isinstance(name, str) or ":" not in name[1:]:
            raise ConfigError(f"{key} is {name!r}, but Custom needs module:function or file.py:function")
        config = replace(config, options=config.options | {"rule": import_class(key, name)})
    return _build_optimizer("tables", kind, model, config)


def _find_optimizer_class(key: str, module: ModuleType, name: str) -> type[Optimizer]:
    """Returns the optimizer class in `module` called `name`, ignoring case and underscores.

    Raises a `ConfigError` that names `optimizer.<key>` if there is none.
    """
    members = {public: getattr(module, public) for public in module.__all__ if public not in _UNSUITED}
    classes = {n: c for n, c in members.items() if isinstance(c, type) and Optimizer in c.__mro__[1:]}
    for known, found in classes.items():
        if known.lower() == name.lower().replace("_", ""):
            return found
    raise ConfigError(f"optimizer.{key}.name is {name!r}; {suggestion(name, classes)}")


def _build_optimizer(
    key: str,
    optimizer_class: Callable[..., Optimizer],
    target: object,
    config: OptimizerConfig,
    **capture_options: Any,
) -> Optimizer:
    """Returns `optimizer_class(target, lr, **options)`. Raises `ConfigError` for bad options.

    `target` is a model or its parameters, and `key` is "tables" or "dense", for the error. `capture_options`
    are passed on too, and may replace `lr`.
    """
    options = {name: tuple(v) if isinstance(v, list) else v for name, v in config.options.items()}
    try:
        return optimizer_class(target, **{"lr": config.lr, **capture_options}, **options)
    except de.PlanError:
        raise
    except (TypeError, ValueError) as error:
        raise ConfigError(f"optimizer.{key}.options: {error}") from None


def _capture_options(
    optimizer_class: type[Optimizer], config: OptimizersConfig, device: torch.device
) -> dict[str, Any]:
    """Returns the arguments that let a CUDA graph capture the dense optimizer's step.

    They are `capturable` or `fused`, and `lr` as a tensor if it is scheduled.
    """
    accepted, options = inspect.signature(optimizer_class).parameters, dict[str, Any]()
    if config.warmup_steps or config.decay != "none":
        options["lr"] = torch.tensor(config.dense.lr, device=device)
    if options or optimizer_class is not torch.optim.SGD:
        options["capturable" if "capturable" in accepted else "fused"] = True
    return {
        name: value for name, value in options.items() if name == "lr" or name not in config.dense.options
    }


def _keep_own_options(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """A `load_state_dict` pre-hook that keeps the optimizer's own `lr`, `capturable` and `fused`.

    A checkpoint may come from a run with another `train.capture` or device.
    """
    saved["param_groups"] = [
        {**theirs, **{name: own[name] for name in ("lr", "capturable", "fused") if name in own}}
        for own, theirs in zip(optimizer.param_groups, saved["param_groups"], strict=False)
    ]


class Optimizers:
    """The tables' optimizer and the dense one, with their learning-rate schedule.

    The rates depend only on the step, so a resumed run needs no scheduler state.
    """

    def __init__(
        self, config: OptimizersConfig, model: nn.Module, last_step: int, capturable: bool = False
    ) -> None:
        """The learning rates decay until `last_step`. `capturable` allows capture in a CUDA graph."""
        self.config, self.model, self.last_step = config, model, last_step
        if "tables" in config.tables.options:
            raise ConfigError("optimizer.tables.options.tables would leave the other tables untrained")
        if config.tables.options.get("in_backward") and config.max_grad_norm is not None:
            raise ConfigError(
                "optimizer.max_grad_norm cannot clip tables that in_backward has already updated"
            )
        self.tables = _build_for_tables(model, config.tables)
        self.peak_rates = {self.tables: config.tables.lr}
        # A sharded table shows up as a parameter with no elements.
        if parameters := [parameter for parameter in model.parameters() if parameter.numel() > 0]:
            kind = _find_optimizer_class("dense", torch.optim, config.dense.name)
            options = _capture_options(kind, config, parameters[0].device) if capturable else {}
            dense = _build_optimizer("dense", kind, parameters, config.dense, **options)
            dense.register_load_state_dict_pre_hook(_keep_own_options)
            self.peak_rates[dense] = config.dense.lr
        self.combined = de.optim.Combined(*self.peak_rates)

    def set_rates(self, step: int) -> None:
        """Sets the scheduled learning rates for the next update, given that `step` steps have finished.

        Call it before backward, which may itself update the tables.
        """
        warmup = self.config.warmup_steps
        if step < warmup:
            factor = (step + 1) / warmup
        else:
            factor = _DECAYS[self.config.decay]((step - warmup) / (self.last_step - warmup))
        for optimizer, peak in self.peak_rates.items():
            for group in optimizer.param_groups:
                group["lr"] = peak * factor

    def step(self) -> None:
        """Clips the gradients if the config asks, steps both optimizers, and clears the gradients."""
        if self.config.max_grad_norm is not None:
            de.optim.clip_grad_norm_(self.model, self.config.max_grad_norm)
        self.combined.step()
        self.combined.zero_grad()
