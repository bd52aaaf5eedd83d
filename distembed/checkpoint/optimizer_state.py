"""The state of the optimizers, schedulers and scalers that are saved with a model.

A dense optimizer's state is keyed by parameter name, since a position would depend on whether the optimizer
was also given the tables' parameters.
"""

from collections.abc import Collection, Iterable, Sequence
from itertools import count
from typing import Any, Protocol, runtime_checkable

from torch import nn
from torch.optim import Optimizer

from distembed.checkpoint.manifest import Json
from distembed.checkpoint.model_state import ModelState
from distembed.errors import CheckpointError
from distembed.optim.combined import Combined
from distembed.optim.optimizer import TableOptimizer
from distembed.table.module import TableModule, named_table_modules

POSITIONAL = ("params", "param_names")
_TABLE_GROUP = {"tables", "step"}  # keys that mark a table optimizer's group
# The wrappers of Accelerate and Lightning, which have no state of their own, and where each keeps its object.
_WRAPPERS = {
    "AcceleratedOptimizer": "optimizer",
    "AcceleratedScheduler": "scheduler",
    "LightningOptimizer": "optimizer",
}


@runtime_checkable
class Stateful(Protocol):
    """An optimizer, scheduler, scaler or metric, or anything else with their two methods."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


def unwrap(optimizers: Iterable[Any], keep: Collection[str] = ()) -> list[Stateful]:
    """Opens each `Combined` and framework wrapper, so that a checkpoint does not depend on them.

    `keep` names classes to leave closed: version 0.1 saved a wrapper under its own name.
    """
    found = []
    for each in optimizers:
        inner = [_WRAPPERS[base.__name__] for base in type(each).__mro__ if base.__name__ in _WRAPPERS]
        if inner and type(each).__name__ not in keep:
            found += unwrap([getattr(each, inner[0])], keep)
        elif isinstance(each, Combined):
            found += unwrap(each.optimizers, keep)
        else:
            found.append(each)
    return found


def check_optimizers(optimizers: Sequence[Stateful], model_state: ModelState) -> None:
    for stateful in optimizers:
        kind = type(stateful).__name__
        if not isinstance(stateful, Stateful):
            raise CheckpointError(
                f"expected objects with state_dict and load_state_dict after the model, not a {kind}"
            )
        if isinstance(stateful, nn.Module) and any(named_table_modules(stateful)):
            raise CheckpointError(
                f"the {kind} after the model has sharded tables; give each model a checkpoint of its own, "
                "or pass one nn.ModuleDict that holds both"
            )
        if isinstance(stateful, TableOptimizer):
            for name, table in stateful.tables.items():
                if getattr(model_state.tables.get(name), "table", None) is not table:
                    raise CheckpointError(f"the {kind} optimizer trains a table {name!r} of another model")
        elif isinstance(stateful, Optimizer) and any(g.keys() >= _TABLE_GROUP for g in stateful.param_groups):
            raise CheckpointError(
                f"{kind} wraps a table optimizer and hides its moments; pass the optimizer inside it"
            )


def identify(stateful: Stateful, model_state: ModelState) -> dict[str, Json]:
    """What a saved state is matched by: its class, and the tables or parameters that it trains."""
    kind = type(stateful).__name__
    if isinstance(stateful, TableOptimizer):
        return {"class": f"distembed.optim.{kind}", "trains": sorted(stateful.tables)}
    if isinstance(stateful, Optimizer):
        return {
            "class": kind,
            "trains": without_tables(n for names in parameter_names(stateful, model_state) for n in names),
        }
    scheduled = getattr(stateful, "optimizer", None)
    return {
        "class": kind,
        "trains": identify(scheduled, model_state)["trains"] if isinstance(scheduled, Optimizer) else [],
    }


def state_to_save(stateful: Stateful, model_state: ModelState) -> Any:
    if isinstance(stateful, TableOptimizer):
        return stateful.settings()
    state = stateful.state_dict()
    if not isinstance(stateful, Optimizer):
        return state
    groups, by_name, sharded = [], {}, sharded_tables(model_state)
    for group, names in zip(state["param_groups"], parameter_names(stateful, model_state), strict=True):
        groups.append(
            {k: v for k, v in group.items() if k not in POSITIONAL} | {"params": without_tables(names)}
        )
        for index, name in zip(group["params"], names, strict=True):
            if index in state["state"] and name not in sharded:
                by_name[name] = state["state"][index]
    others = {key: value for key, value in state.items() if key not in ("state", "param_groups")}
    return {"state": by_name, "param_groups": groups, "others": others}


def parameter_names(optimizer: Optimizer, model_state: ModelState) -> list[list[str]]:
    outside = (f"parameter {number} outside the model" for number in count())
    groups = optimizer.param_groups
    return [
        [model_state.parameters.get(each) or next(outside) for each in group["params"]] for group in groups
    ]


def without_tables(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith("tables/"))


def sharded_tables(model_state: ModelState) -> set[str]:
    return {
        f"tables/{name}" for name, module in model_state.tables.items() if isinstance(module, TableModule)
    }
