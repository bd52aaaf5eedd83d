"""What is saved beside a model: optimizers, schedulers and scalers.

A dense optimizer's state is keyed by parameter name, since a position would depend on whether the optimizer
was also given the tables' parameters.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import count
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from distembed.checkpoint.contents import Contents
from distembed.checkpoint.reader import Reader
from distembed.engine.handle import TableHandle
from distembed.errors import CheckpointError
from distembed.modules.wrapped import is_dtensor, laid_out_like
from distembed.optim.optimizer import TableOptimizer
from distembed.optim.state import settings_of

_POSITIONAL = ("params", "param_names")


def check_companions(companions: Sequence[Any], contents: Contents) -> None:
    for companion in companions:
        kind = type(companion).__name__
        stateful = hasattr(companion, "state_dict") and hasattr(companion, "load_state_dict")
        if not stateful or isinstance(companion, nn.Module):
            raise CheckpointError(f"expected optimizers, schedulers or scalers after the model, not a {kind}")
        for name, table in companion.tables.items() if isinstance(companion, TableOptimizer) else ():
            if getattr(contents.tables.get(name), "table", None) is not table:
                raise CheckpointError(f"the {kind} optimizer trains a table {name!r} of another model")


def identify(companion: Any, contents: Contents) -> dict[str, Any]:
    """Equal for a companion and the saved one that it continues."""
    kind = type(companion).__name__
    if isinstance(companion, TableOptimizer):
        return {"class": f"distembed.optim.{kind}", "trains": sorted(companion.tables)}
    if isinstance(companion, Optimizer):
        return {"class": kind, "trains": _dense(n for names in _names(companion, contents) for n in names)}
    steered = getattr(companion, "optimizer", None)  # by a scheduler
    return {
        "class": kind,
        "trains": identify(steered, contents)["trains"] if isinstance(steered, Optimizer) else [],
    }


def state_of(companion: Any, contents: Contents) -> Any:
    if isinstance(companion, TableOptimizer):
        return settings_of(companion)
    state = companion.state_dict()
    if not isinstance(companion, Optimizer):
        return state
    groups, by_name, sharded = [], {}, _sharded(contents)
    for group, names in zip(state["param_groups"], _names(companion, contents), strict=True):
        groups.append({k: v for k, v in group.items() if k not in _POSITIONAL} | {"params": _dense(names)})
        for index, name in zip(group["params"], names, strict=True):
            if index in state["state"] and name not in sharded:
                by_name[name] = state["state"][index]
    others = {key: value for key, value in state.items() if key not in ("state", "param_groups")}
    return {"state": by_name, "param_groups": groups, "others": others}


def find_saved(companions: Sequence[Any], contents: Contents, reader: Reader) -> list[Any]:
    """Each companion's encoded state. Those that nothing tells apart are taken in order."""
    left, found = list(reader.manifest.companions), []
    for companion in companions:
        wanted = identify(companion, contents)
        alike = [each for each in left if each["class"] == wanted["class"]]
        if not alike:
            held = ", ".join(each["class"] for each in reader.manifest.companions) or "the model alone"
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


def state_for(companion: Any, node: Any, contents: Contents, reader: Reader) -> Any:
    """What `companion.load_state_dict` takes."""
    kind = type(companion).__name__
    if isinstance(companion, Optimizer):
        return _dense_state(companion, node, contents, reader)
    state, own = reader.decode(node), companion.state_dict()
    for key in state if isinstance(state, dict) else ():
        # torch's schedulers copy whatever they are given into their attributes.
        if key not in own and (key == "optimizer" or callable(getattr(companion, key, None))):
            raise CheckpointError(f"the state of {kind} in {reader.path} would replace its {key!r}")
    return state


def _dense_state(optimizer: Optimizer, node: Any, contents: Contents, reader: Reader) -> dict[str, Any]:
    kind, own, names = type(optimizer).__name__, optimizer.state_dict(), _names(optimizer, contents)
    saved = dict(node["dict"])
    groups, left = reader.decode(saved["param_groups"]), dict(saved["state"]["dict"])
    if [group["params"] for group in groups] != [_dense(each) for each in names]:
        raise CheckpointError(f"this {kind} groups its parameters differently from that in {reader.path}")
    state, sharded = {}, _sharded(contents)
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
                state[index] = {key: _entry(each, parameter, reader) for key, each in entries}
            elif name.startswith("tables/") and index in own["state"]:
                state[index] = own["state"][index]
    if left:
        raise CheckpointError(
            f"the {kind} in {reader.path} has state for {min(left)}, which this one does not train; a torch "
            "optimizer's state cannot go to a sharded table, so load the model without it"
        )
    return {**reader.decode(saved["others"]), "state": state, "param_groups": groups}


def _entry(node: Any, parameter: Tensor, reader: Reader) -> Any:
    """State that has the shape of an FSDP2 parameter is cut as that is."""
    if is_dtensor(parameter) and isinstance(node, dict) and "tensor" in node:
        array = reader.dense_array(node["tensor"])
        if array.shape == parameter.shape:
            return laid_out_like(parameter, partial(reader.read, array))
    return reader.decode(node)


def _names(optimizer: Optimizer, contents: Contents) -> list[list[str]]:
    outside = (f"parameter {number} outside the model" for number in count())
    groups = optimizer.param_groups
    return [[contents.parameters.get(each) or next(outside) for each in group["params"]] for group in groups]


def _dense(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith("tables/"))


def _sharded(contents: Contents) -> set[str]:
    return {f"tables/{name}" for name, module in contents.tables.items() if isinstance(module, TableHandle)}
