"""Matches the objects that are passed to `load` with their saved states, and prepares those states."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from distembed.checkpoint.manifest import Array, Box, Json
from distembed.checkpoint.matching import Unmatched
from distembed.checkpoint.model_state import ModelState
from distembed.checkpoint.optimizer_state import (
    POSITIONAL,
    Stateful,
    identify,
    parameter_names,
    sharded_tables,
    unwrap,
    without_tables,
)
from distembed.checkpoint.rank_state import OwnState
from distembed.checkpoint.reader import CheckpointReader
from distembed.checkpoint.resizing import grown
from distembed.errors import CheckpointError
from distembed.modules.wrapped import is_dtensor, laid_out_like
from distembed.optim.optimizer import TableOptimizer

# How the attributes end in which torch's schedulers keep a value for each parameter group.
_BY_GROUP = ("_lrs", "_last_lr", "_momentums", "lr_lambdas")


class OptimizerLoader:
    """Objects that nothing tells apart are matched in order. Nothing here changes any of them."""

    def __init__(
        self,
        optimizers: Sequence[Stateful],
        reader: CheckpointReader,
        model_state: ModelState,
        own: OwnState,
        unmatched: Unmatched,
    ) -> None:
        self._reader, self._model_state, self._unmatched = reader, model_state, unmatched
        self._left_out = unmatched.tables | unmatched.dense
        self._free = list(range(len(reader.manifest.optimizers)))
        self._nodes: dict[int, Json] = {}  # by `id`, since a saved object need not be hashable
        self.matched: list[Stateful] = []
        for stateful in optimizers:
            if (index := self._match(stateful)) is not None:
                self._nodes[id(stateful)] = own.optimizer(stateful, index)
                self.matched.append(stateful)

    def _match(self, stateful: Stateful) -> int | None:
        """The place of its saved state, or None if it trains only what stays as built."""
        saved, path = self._reader.manifest.optimizers, self._reader.path
        wanted = identify(stateful, self._model_state)
        trains = self._common(wanted["trains"])
        if wanted["trains"] and not trains and not self._trains_saved_table(stateful):
            return None
        alike = [index for index in self._free if saved[index]["class"] == wanted["class"]]
        if not alike:
            held = ", ".join(each["class"] for each in saved) or "the model alone"
            raise CheckpointError(f"{path} has no state for this {wanted['class']}; it holds {held}")
        same = [index for index in alike if self._common(saved[index]["trains"]) == trains]
        if not same:
            odd = min(set(self._common(saved[alike[0]]["trains"])) ^ set(trains))
            raise CheckpointError(f"only one of this {wanted['class']} and that in {path} trains {odd!r}")
        self._free.remove(same[0])
        return same[0]

    def _trains_saved_table(self, stateful: Any) -> bool:
        """`identify` leaves out the tables of a torch optimizer, a `Combined` and their schedulers."""
        optimizer = stateful if isinstance(stateful, Optimizer) else stateful.optimizer
        names = {name for group in parameter_names(optimizer, self._model_state) for name in group}
        if not any(isinstance(each, TableOptimizer) for each in unwrap([optimizer])):
            names -= sharded_tables(self._model_state)
        return not all(map(self._unmatched.has_parameter, names))

    def _common(self, names: Sequence[str]) -> list[str]:
        return sorted(name for name in names if name not in self._left_out)

    def _saved_groups(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        node = self._nodes[id(optimizer)]
        if isinstance(optimizer, TableOptimizer):
            return self._reader.decode(node)
        return self._reader.decode(dict(node["dict"])["param_groups"])

    def _pair_groups(self, optimizer: Optimizer, saved: list[dict[str, Any]]) -> list[int | None]:
        """For each of its groups, the place of the saved one, or None for a group that is all new."""
        if isinstance(optimizer, TableOptimizer):
            own, theirs = ([sorted(g["tables"]) for g in each] for each in (optimizer.param_groups, saved))
            fault = f"has the groups of tables {own}, but that in {self._reader.path} has {theirs}"
        else:
            own = [without_tables(names) for names in parameter_names(optimizer, self._model_state)]
            theirs = [group["params"] for group in saved]
            fault = f"groups its parameters differently from that in {self._reader.path}"
        kept = [
            [n for n, names in enumerate(each) if self._common(names) or not names] for each in (own, theirs)
        ]
        if [self._common(own[n]) for n in kept[0]] != [self._common(theirs[n]) for n in kept[1]]:
            raise CheckpointError(f"this {type(optimizer).__name__} {fault}")
        pairs = dict(zip(*kept, strict=True))
        return [pairs.get(n) for n in range(len(own))]

    def prepare_settings(self, optimizer: TableOptimizer) -> Callable[[], None]:
        """Checks a table optimizer's saved groups and moments. The result adopts the groups."""
        saved, groups = self._saved_groups(optimizer), optimizer.settings()
        for number, index in enumerate(self._pair_groups(optimizer, saved)):
            if index is not None:
                groups[number] = self._table_group(groups[number], saved[index])
        moments = {
            name: {part: axes for part, axes in self._reader.table(name).parts.items() if part != "weight"}
            for name in optimizer.tables
            if name not in self._unmatched.tables
        }
        return optimizer.prepare_settings(
            groups, dict.fromkeys(optimizer.tables, next(iter(moments.values()))) | moments
        )

    def _table_group(self, own: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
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

    def state_for(self, stateful: Any) -> Any:
        """What `stateful.load_state_dict` takes."""
        if isinstance(stateful, Optimizer):
            return self._dense_state(stateful)
        reader, node, own = self._reader, self._nodes[id(stateful)], stateful.state_dict()
        if isinstance(stateful, nn.Module):
            ((_, entries),) = node.items()
            return {key: _placed_like(own.get(key), each, reader) for key, each in entries}
        state = reader.decode(node)
        for key in state if isinstance(state, dict) else ():
            # torch's schedulers copy whatever they are given into their attributes.
            if key not in own and (key == "optimizer" or callable(getattr(stateful, key, None))):
                raise CheckpointError(
                    f"the state of {type(stateful).__name__} in {reader.path} would replace its {key!r}"
                )
        if self._left_out and isinstance(getattr(stateful, "optimizer", None), Optimizer):
            self._follow_groups(stateful, state, own)
        return state

    def _follow_groups(self, scheduler: Any, state: dict[str, Any], own: dict[str, Any]) -> None:
        """Rearranges a scheduler's values for each group, where groups have been added or removed."""
        places: list[int | None] = []
        count = 0  # of the saved groups
        for each in unwrap([scheduler.optimizer]):
            assert isinstance(each, Optimizer)
            if id(each) in self._nodes:
                saved = self._saved_groups(each)
                places += [None if n is None else count + n for n in self._pair_groups(each, saved)]
                count += len(saved)
            else:
                places += [None] * len(each.param_groups)
        for key, values in state.items():
            if key == "_schedulers":
                for inner, own_inner in zip(values, own[key], strict=True):
                    self._follow_groups(scheduler, inner, own_inner)
            elif key.endswith(_BY_GROUP) and isinstance(values, list) and key in own:
                if len(values) == count:
                    state[key] = [own[key][n] if at is None else values[at] for n, at in enumerate(places)]
                elif len(values) != len(places):
                    raise CheckpointError(
                        f"this {type(scheduler).__name__} has {len(places)} parameter groups, but that in "
                        f"{self._reader.path} has {len(values)}; leave it out of this call"
                    )

    def _dense_state(self, optimizer: Optimizer) -> dict[str, Any]:
        reader, own, saved = self._reader, optimizer.state_dict(), dict(self._nodes[id(optimizer)]["dict"])
        saved_groups, sharded = self._saved_groups(optimizer), sharded_tables(self._model_state)
        left = {
            name: each for name, each in saved["state"]["dict"] if not self._unmatched.has_parameter(name)
        }
        state, groups = {}, []
        for at, packed, live, members in zip(
            self._pair_groups(optimizer, saved_groups),
            own["param_groups"],
            optimizer.param_groups,
            parameter_names(optimizer, self._model_state),
            strict=True,
        ):
            groups.append(group := {} if at is None else saved_groups[at])
            for key, value in packed.items():
                if key in POSITIONAL or key not in group:
                    group[key] = value
                elif isinstance(value, Tensor) and isinstance(group[key], Tensor):
                    group[key] = group[key].to(value.device)
            for index, parameter, name in zip(packed["params"], live["params"], members, strict=True):
                if name in left and name not in sharded:
                    ((_, entries),) = left.pop(name).items()
                    table = reader.manifest.arrays.get(name) if name.startswith("tables/") else None
                    starts = {"sum": group.get("initial_accumulator_value", 0)}  # Adagrad's
                    state[index] = {
                        key: _parameter_state(each, parameter, table, reader, starts.get(key, 0))
                        for key, each in entries
                    }
                elif (name.startswith("tables/") or name in self._left_out) and index in own["state"]:
                    state[index] = own["state"][index]
        if left:
            raise CheckpointError(
                f"the {type(optimizer).__name__} in {reader.path} has state for {min(left)}, which this one "
                "does not train; a torch optimizer's state cannot go to a sharded table, so load the model "
                "without it"
            )
        return {**reader.decode(saved["others"]), "state": state, "param_groups": groups}


def _placed_like(own: object, node: Json, reader: CheckpointReader) -> Any:
    """An entry of a module's state, on the device of its present one: some metrics keep what they get."""
    if not isinstance(own, Tensor):
        return reader.decode(node)
    value = _parameter_state(node, own, None, reader)
    return value.to(own.device) if isinstance(value, Tensor) else value


def _parameter_state(
    node: Json, parameter: Tensor, table: Array | None, reader: CheckpointReader, start: float = 0
) -> Any:
    """State that has the shape of an FSDP2 parameter is cut as that is. A table's grows with the table, and
    its further rows get the value `start`."""
    if not isinstance(node, dict) or "tensor" not in node:
        return reader.decode(node)
    saved = array = reader.dense_array(node["tensor"])
    if table and saved.shape[:1] == table.shape[:1] and table.shape[0] < len(parameter):
        array = grown(saved, len(parameter))

    def read(box: Box) -> Tensor:
        values = reader.read(array, box)
        if array is not saved:
            values[max(saved.shape[0] - box[0].start, 0) :] = start
        return values

    if is_dtensor(parameter) and array.shape == parameter.shape:
        return laid_out_like(parameter, read)
    return reader.decode(node) if array is saved else read(tuple(map(range, array.shape)))
