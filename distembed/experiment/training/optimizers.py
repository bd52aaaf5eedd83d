"""The two optimizers that a config names, and their learning rates over time."""

import math
from collections.abc import Callable
from types import ModuleType

import torch
from torch import nn
from torch.optim import Optimizer

import distembed as de
from distembed.experiment.config.schema import OptimizerConfig, OptimizersConfig
from distembed.experiment.errors import ConfigError, suggestion

_DECAYS = {
    "none": lambda _: 1,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}
# These need other optimizers, a closure, matrices only, or sparse gradients.
_UNSUITED = ("Combined", "LBFGS", "Muon", "SparseAdam")


def table_optimizer_class(name: str) -> type[Optimizer]:
    return _find("tables", de.optim, name)


def _find(key: str, module: ModuleType, name: str) -> type[Optimizer]:
    members = {public: getattr(module, public) for public in module.__all__ if public not in _UNSUITED}
    classes = {n: c for n, c in members.items() if isinstance(c, type) and Optimizer in c.__mro__[1:]}
    for known, found in classes.items():
        if known.lower() == name.lower().replace("_", ""):
            return found
    raise ConfigError(f"optimizer.{key}.name is {name!r}; {suggestion(name, classes)}")


def _build(key: str, kind: Callable[..., Optimizer], target: object, config: OptimizerConfig) -> Optimizer:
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
        self.tables = _build("tables", table_optimizer_class(config.tables.name), model, config.tables)
        self.peak_rates = {self.tables: config.tables.lr}
        # A sharded table shows up as a parameter with no elements.
        if parameters := [parameter for parameter in model.parameters() if parameter.numel() > 0]:
            dense = _build("dense", _find("dense", torch.optim, config.dense.name), parameters, config.dense)
            self.peak_rates[dense] = config.dense.lr
        self.combined = de.optim.Combined(*self.peak_rates)

    def set_rates(self, step: int) -> None:
        """For the update that follows `step` finished ones. Before backward, which may itself update."""
        warmup = self.config.warmup_steps
        if step < warmup:
            factor = (step + 1) / warmup
        else:
            factor = _DECAYS[self.config.decay]((step - warmup) / (self.last_step - warmup))
        for optimizer, peak in self.peak_rates.items():
            for group in optimizer.param_groups:
                group["lr"] = peak * factor

    def step(self) -> None:
        if self.config.max_grad_norm is not None:
            de.optim.clip_grad_norm_(self.model, self.config.max_grad_norm)
        self.combined.step()
        self.combined.zero_grad()
