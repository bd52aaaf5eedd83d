"""The `torch.optim.Optimizer` that every rule shares: groups of tables, their state, and `step`."""

import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn

from distembed.engine.eager import eager
from distembed.engine.handle import find_handles
from distembed.engine.phases import phase
from distembed.engine.table import ShardedTable
from distembed.optim.gradients import with_gradients
from distembed.optim.state import live_state, load_state
from distembed.optim.step import step_tables
from distembed_kernels.update.rules import ADAGRAD, ADAM, NEEDS, SGD, Hyper

Tables = Iterable[str | Mapping[str, Any]] | Mapping[str, Mapping[str, Any]] | None
# Switches of torch that we do not implement; left off, they ask for nothing.
_INERT = ("amsgrad", "capturable", "differentiable", "foreach", "fused")
_TORCH_RULES = (SGD, ADAGRAD, ADAM)


class TableOptimizer(torch.optim.Optimizer):
    """Updates the rows that the lookups since the last step touched, and no others.

    `tables` picks the tables (default: all sharded ones) and may give them their own settings: a list of
    names and of groups such as `{"tables": ["a", "b"], "lr": 0.1}`, or a mapping like `{"a": {"lr": 0.1}}`.
    With `in_backward`, every backward pass ends with the step. A table belongs to its newest optimizer.
    """

    rule: ClassVar[int]  # which state the planner reserves
    _step_supports_amp_scaling = True  # makes torch's GradScaler reveal itself in `step`

    def __init__(
        self,
        model: nn.Module,
        defaults: dict[str, Any],
        tables: Tables,
        in_backward: bool,
        others: dict[str, Any],
    ) -> None:
        for name, value in others.items():
            if name not in _INERT:
                raise TypeError(
                    f"{type(self).__name__} has no argument {name!r}; it takes {', '.join(defaults)}"
                )
            if value not in (None, False):
                raise ValueError(f"{type(self).__name__} does not implement {name}={value!r}")
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"{type(self).__name__} takes the sharded model itself, not a {type(model).__name__}"
            )
        self._handles = find_handles(model)
        if not self._handles:
            raise ValueError("the model has no sharded tables; pass the result of distembed.shard")
        self.in_backward, self._claim = in_backward, object()
        self._rule: int | None = None  # that the tables' state is allocated for
        super().__init__(_groups(list(self._handles) if tables is None else tables), defaults)
        self._take(list(self.tables.values()))

    def hyper(self, group: Mapping[str, Any], step: int) -> Hyper:
        """The kernel's numbers for a group's `step`th step, counted from 1."""
        raise NotImplementedError

    def current_rule(self) -> int:
        return self.rule

    @property
    def tables(self) -> dict[str, ShardedTable]:
        return {name: self._handles[name].table for group in self.param_groups for name in group["tables"]}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Takes `{"tables": names, **settings}`."""
        names = param_group.get("tables", ())
        names = [names] if isinstance(names, str) else list(names)
        if unknown := param_group.keys() - self.defaults.keys() - {"tables"}:
            raise TypeError(
                f"{type(self).__name__} has no setting {min(unknown)!r}; it takes {', '.join(self.defaults)}"
            )
        if not names:
            raise ValueError("a group needs the names of its tables, under the key 'tables'")
        taken = set(self.tables)
        for name in names:
            if name not in self._handles:
                raise ValueError(f"no sharded table is named {name!r}; the model has {list(self._handles)}")
            if name in taken:
                raise ValueError(f"table {name!r} is listed twice")
            taken.add(name)
        group = {**self.defaults, **param_group, "tables": names, "step": 0, "idle": dict.fromkeys(names, 0)}
        self.check_group(group)
        self.param_groups.append({"params": [self._handles[name].weight for name in names], **group})
        # torch.distributed.checkpoint steps an optimizer that seems to have no state yet.
        self.state.update({self._handles[name].weight: {} for name in names})
        if self._rule is not None:
            self._take([self._handles[name].table for name in names])

    def check_group(self, group: Mapping[str, Any]) -> None:
        for name in self.defaults:
            _check_setting(name, group[name])
        self.hyper(group, 1)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """A collective. It consumes the gradients, so a second call without a backward changes no row."""
        if vars(self).pop("found_inf", None) is not None:
            raise RuntimeError(
                "torch's GradScaler cannot unscale sharded tables; use distembed.optim.GradScaler"
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if not self.in_backward:
            self._step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for table in self.tables.values():
            if table.claim is self._claim:
                table.records.clear()

    def state_dict(self) -> dict[str, Any]:
        """As torch's, with each table's `first` and `second` moments sharded as its weights are."""
        kept, self.state = self.state, live_state(self)
        try:
            return super().state_dict()
        finally:
            self.state = kept

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The moments may also be whole tensors. If it raises `CheckpointError`, nothing has changed."""
        load_state(self, state_dict)

    def __getstate__(self) -> NoReturn:
        raise TypeError("a table optimizer cannot be copied or pickled; use its state_dict or distembed.save")

    @eager
    def _step(self) -> None:
        tables = self.tables
        for name, table in tables.items():
            if table.claim is not self._claim:
                raise RuntimeError(
                    f"a newer optimizer has taken over table {name!r}; give each its own tables="
                )
        with phase("update"), torch.no_grad():
            groups = with_gradients(tables.values())
            if self.in_backward and not groups:  # several lookups each asked for this step
                return
            if self.current_rule() != self._rule:
                self._take([])
            settings: dict[str, tuple[Hyper, int]] = {}
            for group in self.param_groups:
                step, idle = group["step"] + 1, group.setdefault("idle", dict.fromkeys(group["tables"], 0))
                # torch's optimizers leave out of a parameter's count the steps that gave it no gradient.
                skips = self.rule in _TORCH_RULES
                by_idle = {n: (self.hyper(group, step - n * skips), step) for n in set(idle.values())}
                settings |= {name: by_idle[idle[name]] for name in group["tables"]}
            active = {table.name for members in groups.values() for table in members}
            for members in groups.values():
                step_tables(members, self.current_rule(), settings)
        for group in self.param_groups:
            group["step"] += 1
            if len(active) < len(tables):
                group["idle"] = {name: count + (name not in active) for name, count in group["idle"].items()}

    def _take(self, tables: list[ShardedTable], rule: int | None = None) -> None:
        """Claims `tables` and gives them fresh state; all of ours if the rule has changed."""
        rule = self.current_rule() if rule is None else rule
        if rule != self._rule:
            tables = list(self.tables.values())
        for plan in {id(table.plan): table.plan for table in tables}.values():
            plan.check_fits({table.name: rule for table in tables if table.plan is plan})
        self._rule = rule
        for table in tables:
            table.claim, table.after_backward = self._claim, self._step if self.in_backward else None
            for shard in table.shards:
                shard.storage.reset_state(NEEDS[rule])


def _groups(tables: Any) -> list[dict[str, Any]]:
    if isinstance(tables, Mapping):
        return [{**settings, "tables": [name]} for name, settings in tables.items()]
    if isinstance(tables, str):
        raise TypeError(f"tables is the string {tables!r}, expected a list of names")
    entries = list(tables)
    names = [entry for entry in entries if not isinstance(entry, Mapping)]
    groups = [dict(entry) for entry in entries if isinstance(entry, Mapping)]
    return [{"tables": names}, *groups] if names or not groups else groups


def _check_setting(name: str, value: Any) -> None:
    if name in ("maximize", "nesterov", "decoupled_weight_decay"):
        if value not in (True, False):
            raise ValueError(f"{name} is {value!r}, expected True or False")
    elif name == "betas":
        if len(value) != 2 or not all(0 <= beta < 1 for beta in value):
            raise ValueError(f"betas is {value!r}, expected two numbers from 0 up to but not including 1")
    elif not isinstance(value, Real | Tensor) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} is {value!r}, expected a finite number that is not negative")
