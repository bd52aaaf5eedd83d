"""Saves and restores the optimizers, schedulers, scalers and other objects that are passed with a model. A
*table optimizer* is one from `distembed.optim`. `unmatched` names the tables and parameters that
`load(strict=False)` skips.

A torch optimizer's state is saved by parameter name. A position would depend on whether the optimizer was
also given the tables' placeholder parameters.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import count
from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn
from torch.optim import Optimizer

from distembed.checkpoint.manifest import Array, Box, Json
from distembed.checkpoint.model_state import ModelState, Unmatched
from distembed.checkpoint.rank_state import RankStatePicker
from distembed.checkpoint.reader import CheckpointReader
from distembed.checkpoint.table_loading import grow_array
from distembed.errors import CheckpointError
from distembed.modules.wrapped import is_dtensor, laid_out_like
from distembed.optim.combined import Combined
from distembed.optim.optimizer import TableOptimizer
from distembed.table.module import TableModule, named_table_modules

_POSITIONAL_KEYS = ("params", "param_names")  # the keys of a group that depend on the order of parameters
_TABLE_GROUP = {"tables", "step"}  # keys that mark a table optimizer's group
# The wrappers of Accelerate and Lightning, which have no state, and the attribute that holds what each wraps.
_WRAPPERS = {
    "AcceleratedOptimizer": "optimizer",
    "AcceleratedScheduler": "scheduler",
    "LightningOptimizer": "optimizer",
}

# Torch's schedulers keep one value per parameter group in the attributes with these suffixes.
_PER_GROUP_SUFFIXES = ("_lrs", "_last_lr", "_momentums", "lr_lambdas")


@runtime_checkable
class Stateful(Protocol):
    """Anything with `state_dict` and `load_state_dict`, such as an optimizer, a scheduler or a metric."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


def unwrap_optimizers(optimizers: Iterable[Any], keep_classes: Collection[str] = ()) -> list[Stateful]:
    """Returns a flat list in which each `Combined`, Accelerate or Lightning wrapper is replaced by the
    optimizers or scheduler inside it.

    Wrappers whose class is in `keep_classes` stay, since version 0.1 saved a wrapper under its own name.
    """
    found = []
    for each in optimizers:
        inner = [_WRAPPERS[base.__name__] for base in type(each).__mro__ if base.__name__ in _WRAPPERS]
        if inner and type(each).__name__ not in keep_classes:
            found += unwrap_optimizers([getattr(each, inner[0])], keep_classes)
        elif isinstance(each, Combined):
            found += unwrap_optimizers(each.optimizers, keep_classes)
        else:
            found.append(each)
    return found


def check_optimizers(optimizers: Sequence[Stateful], model_state: ModelState) -> None:
    """Raises `CheckpointError` for an object that has no `state_dict`, holds sharded tables, trains another
    model's tables, or wraps a table optimizer.
    """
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


def matching_key(stateful: Stateful, model_state: ModelState) -> dict[str, Json]:
    """Returns the dict that matches an object with its saved state: its `class`, and the sorted names of the
    tables or dense parameters that it `trains`. A scheduler has the names of its optimizer.
    """
    kind = type(stateful).__name__
    if isinstance(stateful, TableOptimizer):
        return {"class": f"distembed.optim.{kind}", "trains": sorted(stateful.tables)}
    if isinstance(stateful, Optimizer):
        return {
            "class": kind,
            "trains": non_table_names(n for names in parameter_names(stateful, model_state) for n in names),
        }
    scheduled = getattr(stateful, "optimizer", None)
    return {
        "class": kind,
        "trains": matching_key(scheduled, model_state)["trains"] if isinstance(scheduled, Optimizer) else [],
    }


def state_to_save(stateful: Stateful, model_state: ModelState) -> Any:
    """Returns an object's `state_dict` as it is saved, with a torch optimizer's keyed by parameter name.

    A table optimizer gives only its `param_groups`, since its moments are saved with the tables.
    """
    if isinstance(stateful, TableOptimizer):
        return stateful.settings()
    state = stateful.state_dict()
    if not isinstance(stateful, Optimizer):
        return state
    groups, by_name, sharded = [], {}, sharded_table_names(model_state)
    for group, names in zip(state["param_groups"], parameter_names(stateful, model_state), strict=True):
        groups.append(
            {k: v for k, v in group.items() if k not in _POSITIONAL_KEYS} | {"params": non_table_names(names)}
        )
        for index, name in zip(group["params"], names, strict=True):
            if index in state["state"] and name not in sharded:
                by_name[name] = state["state"][index]
    others = {key: value for key, value in state.items() if key not in ("state", "param_groups")}
    return {"state": by_name, "param_groups": groups, "others": others}


def parameter_names(optimizer: Optimizer, model_state: ModelState) -> list[list[str]]:
    """Returns the names of the optimizer's parameters, group by group."""
    outside = (f"parameter {number} outside the model" for number in count())
    groups = optimizer.param_groups
    return [
        [model_state.parameters.get(each) or next(outside) for each in group["params"]] for group in groups
    ]


def non_table_names(names: Iterable[str]) -> list[str]:
    """Returns the parameter names that do not start with `tables/`, sorted."""
    return sorted(name for name in names if not name.startswith("tables/"))


def sharded_table_names(model_state: ModelState) -> set[str]:
    """Returns the parameter names, `tables/<name>`, of the model's sharded tables."""
    return {
        f"tables/{name}" for name, module in model_state.tables.items() if isinstance(module, TableModule)
    }


class OptimizerLoader:
    """Pairs each object that was passed to `load` with a saved state, and prepares that state for it.

    Objects match by class and by what they train, and ties in order. This class never modifies them.
    """

    def __init__(
        self,
        optimizers: Sequence[Stateful],
        reader: CheckpointReader,
        model_state: ModelState,
        rank_state: RankStatePicker,
        unmatched: Unmatched,
    ) -> None:
        self._reader, self._model_state, self._unmatched = reader, model_state, unmatched
        self._skipped_names = unmatched.tables | unmatched.dense
        self._unclaimed = list(range(len(reader.manifest.optimizers)))
        self._saved_states: dict[int, Json] = {}  # by `id()`, since an object need not be hashable
        self.matched: list[Stateful] = []
        for stateful in optimizers:
            if (index := self._claim_saved_state(stateful)) is not None:
                self._saved_states[id(stateful)] = rank_state.pick_optimizer(stateful, index)
                self.matched.append(stateful)

    def _claim_saved_state(self, stateful: Stateful) -> int | None:
        """Returns the index of the first unclaimed saved state that matches the object, and claims it.

        Returns None if the load skips all that the object trains. Raises `CheckpointError` if none matches.
        """
        saved, path = self._reader.manifest.optimizers, self._reader.path
        wanted = matching_key(stateful, self._model_state)
        trains = self._loaded_names(wanted["trains"])
        if wanted["trains"] and not trains and not self._trains_anything_loaded(stateful):
            return None
        alike = [index for index in self._unclaimed if saved[index]["class"] == wanted["class"]]
        if not alike:
            held = ", ".join(each["class"] for each in saved) or "the model alone"
            raise CheckpointError(f"{path} has no state for this {wanted['class']}; it holds {held}")
        same = [index for index in alike if self._loaded_names(saved[index]["trains"]) == trains]
        if not same:
            odd = min(set(self._loaded_names(saved[alike[0]]["trains"])) ^ set(trains))
            raise CheckpointError(f"only one of this {wanted['class']} and that in {path} trains {odd!r}")
        self._unclaimed.remove(same[0])
        return same[0]

    def _trains_anything_loaded(self, stateful: Any) -> bool:
        """Returns whether an optimizer, or a scheduler's optimizer, trains a table or parameter that this
        load restores. Unlike `matching_key`, it counts the tables of a torch optimizer and of a `Combined`.
        """
        optimizer = stateful if isinstance(stateful, Optimizer) else stateful.optimizer
        names = {name for group in parameter_names(optimizer, self._model_state) for name in group}
        if not any(isinstance(each, TableOptimizer) for each in unwrap_optimizers([optimizer])):
            names -= sharded_table_names(self._model_state)
        return not all(map(self._unmatched.has_parameter, names))

    def _loaded_names(self, names: Sequence[str]) -> list[str]:
        """Returns those table or parameter `names` that the load does not skip, sorted."""
        return sorted(name for name in names if name not in self._skipped_names)

    def _saved_groups(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        """Returns the saved `param_groups` of a matched optimizer."""
        node = self._saved_states[id(optimizer)]
        if isinstance(optimizer, TableOptimizer):
            return self._reader.decode(node)
        return self._reader.decode(dict(node["dict"])["param_groups"])

    def _match_param_groups(self, optimizer: Optimizer, saved: list[dict[str, Any]]) -> list[int | None]:
        """Returns, for each of the optimizer's `param_groups`, the index of the `saved` group with the same
        parameters, or None if all of them are new. Raises `CheckpointError` if the grouping differs.
        """
        if isinstance(optimizer, TableOptimizer):
            own, theirs = ([sorted(g["tables"]) for g in each] for each in (optimizer.param_groups, saved))
            fault = f"has the groups of tables {own}, but that in {self._reader.path} has {theirs}"
        else:
            own = [non_table_names(names) for names in parameter_names(optimizer, self._model_state)]
            theirs = [group["params"] for group in saved]
            fault = f"groups its parameters differently from that in {self._reader.path}"
        kept = [
            [n for n, names in enumerate(each) if self._loaded_names(names) or not names]
            for each in (own, theirs)
        ]
        if [self._loaded_names(own[n]) for n in kept[0]] != [self._loaded_names(theirs[n]) for n in kept[1]]:
            raise CheckpointError(f"this {type(optimizer).__name__} {fault}")
        pairs = dict(zip(*kept, strict=True))
        return [pairs.get(n) for n in range(len(own))]

    def prepare_group_loader(self, optimizer: TableOptimizer) -> Callable[[], None]:
        """Checks that the saved `param_groups` and moments suit a table optimizer, without changing it.
        Returns a function that then loads the `param_groups`.
        """
        saved, groups = self._saved_groups(optimizer), optimizer.settings()
        for number, index in enumerate(self._match_param_groups(optimizer, saved)):
            if index is not None:
                groups[number] = self._adapt_saved_group(groups[number], saved[index])
        moments = {
            name: {part: axes for part, axes in self._reader.table(name).parts.items() if part != "weight"}
            for name in optimizer.tables
            if name not in self._unmatched.tables
        }
        return optimizer.prepare_settings(
            groups, dict.fromkeys(optimizer.tables, next(iter(moments.values()))) | moments
        )

    def _adapt_saved_group(self, own: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
        """Returns a table optimizer's `saved` param group, with the tables of its present group, `own`."""
        if sorted(own["tables"]) == sorted(saved["tables"]):
            return saved
        # A new table counts as idle in the saved steps, so that Adam's bias correction starts afresh for it.
        idle = {
            name: max(saved["step"] - own["step"] + own["idle"][name], 0)
            if name in self._unmatched.tables
            else saved.get("idle", {}).get(name, 0)
            for name in own["tables"]
        }
        return saved | {"tables": own["tables"], "idle": idle}

    def state_dict_for(self, stateful: Stateful) -> Any:
        """Returns what to pass to `load_state_dict` of a matched object that is not a table optimizer."""
        if isinstance(stateful, Optimizer):
            return self._torch_optimizer_state(stateful)
        reader, node, own = self._reader, self._saved_states[id(stateful)], stateful.state_dict()
        if isinstance(stateful, nn.Module):
            ((_, entries),) = node.items()
            return {key: _read_module_entry(own.get(key), each, reader) for key, each in entries}
        state = reader.decode(node)
        for key in state if isinstance(state, dict) else ():
            # torch's schedulers copy whatever they are given into their attributes.
            if key not in own and (key == "optimizer" or callable(getattr(stateful, key, None))):
                raise CheckpointError(
                    f"the state of {type(stateful).__name__} in {reader.path} would replace its {key!r}"
                )
        if self._skipped_names and isinstance(getattr(stateful, "optimizer", None), Optimizer):
            self._remap_scheduler_groups(stateful, state, own)
        return state

    def _remap_scheduler_groups(self, scheduler: Any, state: dict[str, Any], own: dict[str, Any]) -> None:
        """Reorders the per-group lists, such as `base_lrs`, in a scheduler's saved `state` to match its
        optimizer's present groups. A new group takes its value from the scheduler's present state, `own`.
        """
        sources: list[int | None] = []
        num_saved = 0
        for each in unwrap_optimizers([scheduler.optimizer]):
            assert isinstance(each, Optimizer)
            if id(each) in self._saved_states:
                saved = self._saved_groups(each)
                sources += [
                    None if n is None else num_saved + n for n in self._match_param_groups(each, saved)
                ]
                num_saved += len(saved)
            else:
                sources += [None] * len(each.param_groups)
        for key, values in state.items():
            if key == "_schedulers":
                for inner, own_inner in zip(values, own[key], strict=True):
                    self._remap_scheduler_groups(scheduler, inner, own_inner)
            elif key.endswith(_PER_GROUP_SUFFIXES) and isinstance(values, list) and key in own:
                if len(values) == num_saved:
                    state[key] = [own[key][n] if at is None else values[at] for n, at in enumerate(sources)]
                elif len(values) != len(sources):
                    raise CheckpointError(
                        f"this {type(scheduler).__name__} has {len(sources)} parameter groups, but that in "
                        f"{self._reader.path} has {len(values)}; leave it out of this call"
                    )

    def _torch_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Rebuilds a torch optimizer's `state_dict`, keyed by position, from the saved one, keyed by name."""
        reader, own, saved = (
            self._reader,
            optimizer.state_dict(),
            dict(self._saved_states[id(optimizer)]["dict"]),
        )
        saved_groups, sharded = self._saved_groups(optimizer), sharded_table_names(self._model_state)
        left = {
            name: each for name, each in saved["state"]["dict"] if not self._unmatched.has_parameter(name)
        }
        state, groups = {}, []
        for saved_index, packed, live, members in zip(
            self._match_param_groups(optimizer, saved_groups),
            own["param_groups"],
            optimizer.param_groups,
            parameter_names(optimizer, self._model_state),
            strict=True,
        ):
            groups.append(group := {} if saved_index is None else saved_groups[saved_index])
            for key, value in packed.items():
                if key in _POSITIONAL_KEYS or key not in group:
                    group[key] = value
                elif isinstance(value, Tensor) and isinstance(group[key], Tensor):
                    group[key] = group[key].to(value.device)
            for index, parameter, name in zip(packed["params"], live["params"], members, strict=True):
                if name in left and name not in sharded:
                    ((_, entries),) = left.pop(name).items()
                    table = reader.manifest.arrays.get(name) if name.startswith("tables/") else None
                    fills = {"sum": group.get("initial_accumulator_value", 0)}  # Adagrad's
                    state[index] = {
                        key: _read_parameter_state(each, parameter, table, reader, fills.get(key, 0))
                        for key, each in entries
                    }
                elif (name.startswith("tables/") or name in self._skipped_names) and index in own["state"]:
                    state[index] = own["state"][index]
        if left:
            raise CheckpointError(
                f"the {type(optimizer).__name__} in {reader.path} has state for {min(left)}, which this one "
                "does not train; a torch optimizer's state cannot go to a sharded table, so load the model "
                "without it"
            )
        return {**reader.decode(saved["others"]), "state": state, "param_groups": groups}


def _read_module_entry(own: object, node: Json, reader: CheckpointReader) -> Any:
    """Reads one saved `state_dict` entry of a module, such as a metric, from its manifest JSON `node`.

    A tensor goes to the device of the module's present value, `own`, since some metrics do not copy it.
    """
    if not isinstance(own, Tensor):
        return reader.decode(node)
    value = _read_parameter_state(node, own, None, reader)
    return value.to(own.device) if isinstance(value, Tensor) else value


def _read_parameter_state(
    node: Json, parameter: Tensor, table: Array | None, reader: CheckpointReader, fill_value: float = 0
) -> Any:
    """Reads one entry of an optimizer's state for `parameter`, such as `exp_avg`, from its JSON `node`.

    An entry with the shape of an FSDP2 parameter is sharded like it. If the parameter has more rows than its
    saved `table`, the entry gets those rows too, filled with `fill_value`.
    """
    if not isinstance(node, dict) or "tensor" not in node:
        return reader.decode(node)
    saved = array = reader.dense_array(node["tensor"])
    if table and saved.shape[:1] == table.shape[:1] and table.shape[0] < len(parameter):
        array = grow_array(saved, len(parameter))

    def read(box: Box) -> Tensor:
        """Reads a rectangle of the entry, with `fill_value` in any new rows."""
        values = reader.read(array, box)
        if array is not saved:
            values[max(saved.shape[0] - box[0].start, 0) :] = fill_value
        return values

    if is_dtensor(parameter) and array.shape == parameter.shape:
        return laid_out_like(parameter, read)
    return reader.decode(node) if array is saved else read(tuple(map(range, array.shape)))
