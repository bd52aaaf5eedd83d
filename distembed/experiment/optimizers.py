"""The two optimizers that a config names, and their learning rates over time."""

import math
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

import distembed as de
from distembed.experiment.config.keys import suggestion
from distembed.experiment.config.schema import OptimizerConfig, OptimizersConfig
from distembed.experiment.errors import ConfigError

_DECAYS = {
    "none": lambda _: 1,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}
_UNSUITED = ("LBFGS", "Muon", "SparseAdam")  # they need a closure, matrices only, or sparse gradients


def table_optimizer_class(name: str) -> type[Optimizer]:
    return _find("tables", de.optim, name)


def _find(key: str, module: ModuleType, name: str) -> type[Optimizer]:
    members = {public: getattr(module, public) for public in module.__all__ if public not in _UNSUITED}
    classes = {n: c for n, c in members.items() if isinstance(c, type) and Optimizer in c.__mro__[1:]}
    for known, found in classes.items():
        if known.lower() == name.lower().replace("_", ""):
            return found
    raise ConfigError(f"optimizer.{key}.name is {name!r}; {suggestion(name, classes)}")


def _build(key: str, kind: Any, target: object, config: OptimizerConfig) -> Optimizer:
    options = {name: tuple(v) if isinstance(v, list) else v for name, v in config.options.items()}
    try:
        return kind(target, lr=config.lr, **options)
    except de.PlanError:
        raise
    except (TypeError, ValueError) as error:
        raise ConfigError(f"optimizer.{key}.options: {error}") from None


class Optimizers:
    """Rates are a function of the step alone, so a resumed run needs no scheduler state."""

    def __init__(self, config: OptimizersConfig, model: nn.Module, last_step: int) -> None:
        self.config, self.model, self.last_step = config, model, last_step
        if "tables" in config.tables.options:
            raise ConfigError("optimizer.tables.options.tables would leave the other tables untrained")
        if config.tables.options.get("in_backward") and config.max_grad_norm is not None:
            raise ConfigError(
                "optimizer.max_grad_norm cannot clip tables that in_backward has already updated"
            )
        self.all = [_build("tables", table_optimizer_class(config.tables.name), model, config.tables)]
        # A sharded table shows up as a parameter with no elements.
        if dense := [parameter for parameter in model.parameters() if parameter.numel() > 0]:
            self.all.append(
                _build("dense", _find("dense", torch.optim, config.dense.name), dense, config.dense)
            )

    def set_rates(self, step: int) -> None:
        """For the update that follows `step` finished ones. Before backward, which may itself update."""
        warmup = self.config.warmup_steps
        if step < warmup:
            factor = (step + 1) / warmup
        else:
            factor = _DECAYS[self.config.decay]((step - warmup) / (self.last_step - warmup))
        for optimizer, config in zip(self.all, (self.config.tables, self.config.dense), strict=False):
            for group in optimizer.param_groups:
                group["lr"] = config.lr * factor

    def step(self) -> None:
        if self.config.max_grad_norm is not None:
            de.optim.clip_grad_norm_(self.model, self.config.max_grad_norm)
        for optimizer in self.all:
            optimizer.step()
            optimizer.zero_grad()
