"""The state of the optimizers, schedulers and scalers that are saved with a model.

A dense optimizer's state is keyed by parameter name, since a position would depend on whether the optimizer
was also given the tables' parameters.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from itertools import count
from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn
from torch.optim import Optimizer

from distembed.checkpoint.manifest import Array, Json
from distembed.checkpoint.model_state import ModelState
from distembed.checkpoint.reader import CheckpointReader
from distembed.checkpoint.resizing import grown
from distembed.errors import CheckpointError
from distembed.modules.wrapped import is_dtensor, laid_out_like
from distembed.optim.combined import Combined
from distembed.optim.optimizer import TableOptimizer
from distembed.table.module import TableModule

_POSITIONAL = ("params", "param_names")
_TABLE_GROUP = {"tables", "step"}  # keys that mark a table optimizer's group
# The wrappers of Accelerate and Lightning, which have no state of their own, and where each keeps its object.
_WRAPPERS = {
    "AcceleratedOptimizer": "optimizer",
    "AcceleratedScheduler": "scheduler",
    "LightningOptimizer": "optimizer",
}


@runtime_checkable
class Stateful(Protocol):
    """An optimizer, scheduler or scaler, or anything else with their two methods."""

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
        if not isinstance(stateful, Stateful) or isinstance(stateful, nn.Module):
            raise CheckpointError(f"expected optimizers, schedulers or scalers after the model, not a {kind}")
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
            "trains": _without_tables(n for names in _parameter_names(stateful, model_state) for n in names),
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
    groups, by_name, sharded = [], {}, _sharded_tables(model_state)
    for group, names in zip(state["param_groups"], _parameter_names(stateful, model_state), strict=True):
        groups.append(
            {k: v for k, v in group.items() if k not in _POSITIONAL} | {"params": _without_tables(names)}
        )
        for index, name in zip(group["params"], names, strict=True):
            if index in state["state"] and name not in sharded:
                by_name[name] = state["state"][index]
    others = {key: value for key, value in state.items() if key not in ("state", "param_groups")}
    return {"state": by_name, "param_groups": groups, "others": others}


def match_saved(
    optimizers: Sequence[Stateful], model_state: ModelState, reader: CheckpointReader
) -> list[Json]:
    """The saved state of each, still encoded. Those that nothing tells apart are taken in order."""
    left, found = list(reader.manifest.optimizers), []
    for stateful in optimizers:
        wanted = identify(stateful, model_state)
        alike = [each for each in left if each["class"] == wanted["class"]]
        if not alike:
            held = ", ".join(each["class"] for each in reader.manifest.optimizers) or "the model alone"
            raise CheckpointError(f"{reader.path} has no state for this {wanted['class']}; it holds {held}")
        same = [each for each in alike if each["trains"] == wanted["trains"]]
        if not same:
            odd = min(set(alike[0]["trains"]) ^ set(wanted["trains"]))
            raise CheckpointError(
                f"only one of this {wanted['class']} and that in {reader.path} trains {odd!r}"
            )
        left.remove(same[0])
        found.append(same[0]["state"])
    return found


def state_to_load(stateful: Stateful, node: Json, model_state: ModelState, reader: CheckpointReader) -> Any:
    """What `stateful.load_state_dict` takes."""
    kind = type(stateful).__name__
    if isinstance(stateful, Optimizer):
        return _dense_state(stateful, node, model_state, reader)
    state, own = reader.decode(node), stateful.state_dict()
    for key in state if isinstance(state, dict) else ():
        # torch's schedulers copy whatever they are given into their attributes.
        if key not in own and (key == "optimizer" or callable(getattr(stateful, key, None))):
            raise CheckpointError(f"the state of {kind} in {reader.path} would replace its {key!r}")
    return state


def _dense_state(
    optimizer: Optimizer, node: Json, model_state: ModelState, reader: CheckpointReader
) -> dict[str, Any]:
    kind, own, names = (
        type(optimizer).__name__,
        optimizer.state_dict(),
        _parameter_names(optimizer, model_state),
    )
    saved = dict(node["dict"])
    groups, left = reader.decode(saved["param_groups"]), dict(saved["state"]["dict"])
    if [group["params"] for group in groups] != [_without_tables(each) for each in names]:
        raise CheckpointError(f"this {kind} groups its parameters differently from that in {reader.path}")
    state, sharded = {}, _sharded_tables(model_state)
    for group, packed, live, members in zip(
        groups, own["param_groups"], optimizer.param_groups, names, strict=True
    ):
        for key, value in packed.items():
            if key in _POSITIONAL or key not in group:
                group[key] = value
            elif isinstance(value, Tensor) and isinstance(group[key], Tensor):
                group[key] = group[key].to(value.device)
        for index, parameter, name in zip(packed["params"], live["params"], members, strict=True):
            if name in left and name not in sharded:
                ((_, entries),) = left.pop(name).items()
                table = reader.manifest.arrays.get(name) if name.startswith("tables/") else None
                state[index] = {
                    key: _parameter_state(each, parameter, table, reader) for key, each in entries
                }
            elif name.startswith("tables/") and index in own["state"]:
                state[index] = own["state"][index]
    if left:
        raise CheckpointError(
            f"the {kind} in {reader.path} has state for {min(left)}, which this one does not train; a torch "
            "optimizer's state cannot go to a sharded table, so load the model without it"
        )
    return {**reader.decode(saved["others"]), "state": state, "param_groups": groups}


def _parameter_state(node: Json, parameter: Tensor, table: Array | None, reader: CheckpointReader) -> Any:
    """State that has the shape of an FSDP2 parameter is cut as that is, and a table's grows with it."""
    if isinstance(node, dict) and "tensor" in node:
        array = reader.dense_array(node["tensor"])
        if has_grown := table and array.shape[:1] == table.shape[:1] and table.shape[0] < len(parameter):
            array = grown(array, len(parameter))
        if is_dtensor(parameter) and array.shape == parameter.shape:
            return laid_out_like(parameter, partial(reader.read, array))
        if has_grown:
            return reader.read(array, tuple(map(range, array.shape)))
    return reader.decode(node)


def _parameter_names(optimizer: Optimizer, model_state: ModelState) -> list[list[str]]:
    outside = (f"parameter {number} outside the model" for number in count())
    groups = optimizer.param_groups
    return [
        [model_state.parameters.get(each) or next(outside) for each in group["params"]] for group in groups
    ]


def _without_tables(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith("tables/"))


def _sharded_tables(model_state: ModelState) -> set[str]:
    return {
        f"tables/{name}" for name, module in model_state.tables.items() if isinstance(module, TableModule)
    }
