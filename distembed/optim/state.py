"""A table optimizer's state: settings and step counts in its groups, moments beside the tables' rows."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from distembed.engine.shard_tensor import as_tensor, prepare_copy
from distembed.errors import CheckpointError
from distembed.storage.rows import state_shapes
from distembed_kernels.update.rules import MOMENTUM, NEEDS, SGD

if TYPE_CHECKING:
    from distembed.optim.optimizer import TableOptimizer


def _parts(rule: int) -> dict[str, int]:
    return {part: 1 + len(shape) for part, shape in state_shapes(NEEDS[rule], 1).items()}


def parts_of(optimizer: "TableOptimizer") -> dict[str, int]:
    """The number of axes of each moment that the optimizer now keeps."""
    for name, table in optimizer.tables.items():
        if table.claim is not optimizer._claim:
            raise CheckpointError(f"a newer optimizer has taken over table {name!r}, and holds its state")
    assert optimizer._rule is not None
    return _parts(optimizer._rule)


def settings_of(optimizer: "TableOptimizer") -> list[dict[str, Any]]:
    return [{k: deepcopy(v) for k, v in group.items() if k != "params"} for group in optimizer.param_groups]


def prepare_settings(
    optimizer: "TableOptimizer", groups: Sequence[Mapping[str, Any]], parts: Mapping[str, Mapping[str, int]]
) -> Callable[[], None]:
    """Checks saved groups, and the moments saved for each table. The result adopts the groups and makes room
    for the moments."""
    kind = type(optimizer).__name__
    parts_of(optimizer)
    own, theirs = ([sorted(g.get("tables", ())) for g in each] for each in (optimizer.param_groups, groups))
    if own != theirs:
        raise CheckpointError(f"this {kind} has the groups of tables {own}, but the saved one has {theirs}")
    for group in groups:
        if missing := {*optimizer.defaults, "step"} - group.keys():
            raise CheckpointError(f"the saved optimizer has no {min(missing)!r}, so it is not a {kind}")
        if type(group["step"]) is not int or group["step"] < 0:
            raise CheckpointError(f"the saved {kind} is at step {group['step']!r}, expected a count")
        try:
            optimizer.check_group(group)
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"in the saved {kind}, {error}") from error
    # SGD has momentum state only from when it was first given a momentum.
    rule = MOMENTUM if optimizer.rule == SGD and any(parts.values()) else optimizer.rule
    for name, table in optimizer.tables.items():
        if (found := dict(parts.get(name, {}))) != _parts(rule):
            raise CheckpointError(
                f"the saved state of table {name!r} has the moments and axes {found}, "
                f"but {kind} keeps {_parts(rule)}"
            )
        if rule != optimizer._rule:
            table.plan.check_fits({n: rule for n, t in optimizer.tables.items() if t.plan is table.plan})

    def apply() -> None:
        for live, saved in zip(optimizer.param_groups, groups, strict=True):
            live.update({k: deepcopy(v) for k, v in saved.items() if k not in ("params", "tables")})
        if rule != optimizer._rule:
            optimizer._take([], rule)

    return apply


def live_state(optimizer: "TableOptimizer") -> Any:
    """By parameter, as `torch.optim.Optimizer.state` is."""
    parts, tables = parts_of(optimizer), optimizer.tables
    return {
        parameter: {part: as_tensor(tables[name], part, axes) for part, axes in parts.items()}
        for group in optimizer.param_groups
        for parameter, name in zip(group["params"], group["tables"], strict=True)
    }


def load_state(optimizer: "TableOptimizer", saved: dict[str, Any]) -> None:
    for hook in optimizer._optimizer_load_state_dict_pre_hooks.values():
        saved = dict(saved)
        saved = hook(optimizer, saved) or saved
    groups = saved["param_groups"]
    moments: dict[str, dict[str, Any]] = {}
    for group in groups:
        names, keys = group.get("tables", ()), group["params"]
        if all(isinstance(key, int) for key in keys):
            moments |= {name: saved["state"].get(key, {}) for name, key in zip(names, keys, strict=False)}
        else:  # torch.distributed.checkpoint gives paths, and several for a tied table
            by_name = {
                key.removesuffix(".weight").rpartition(".")[2]: saved["state"][key]
                for key in keys
                if key in saved["state"]
            }
            moments |= {name: by_name.get(name, {}) for name in names}
    parts = {name: {p: getattr(v, "ndim", 0) for p, v in each.items()} for name, each in moments.items()}
    steps = [prepare_settings(optimizer, groups, parts)]
    for name, table in optimizer.tables.items():
        for part, value in moments[name].items():
            try:
                steps.append(prepare_copy(table, part, value.ndim, value))
            except ValueError as error:
                raise CheckpointError(f"cannot load the {part} moment of table {name!r}: {error}") from None
    for step in steps:
        step()
    for after in optimizer._optimizer_load_state_dict_post_hooks.values():
        after(optimizer)
