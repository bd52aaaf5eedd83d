"""The base class of the table optimizers. A `rule` is the kernels' integer code for an update rule, such as
Adam's, and decides which optimizer moments, "first" and "second", a table keeps."""

import _signal  # type: ignore[import-not-found]
import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy, deepcopy
from itertools import takewhile
from numbers import Real
from operator import eq, itemgetter
from typing import Any, ClassVar, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from distembed._torch import (
    WRAPPED_MODULES,
    eager,
    load_state_dict_hooks,
    profiler_range,
    pytree,
    wrap_step_on_demand,
)
from distembed.errors import CheckpointError
from distembed.table.custom_step import CustomStep
from distembed.table.dense_optimizers import own_groups
from distembed.table.gradients import check_batches
from distembed.table.module import find_table_modules, named_table_modules
from distembed.table.state_dict import as_tensor, prepare_copy
from distembed.table.storage.rows import state_shapes
from distembed.table.table import ShardedTable
from distembed.table.table_set import TableSet
from distembed.table.update import TableUpdate, check_step, step_tables
from distembed_kernels.memory import is_capturing, keep_for_graphs
from distembed_kernels.update.rules import LR, NEEDS, Hyper

Tables = Iterable[str | Mapping[str, Any]] | Mapping[str, Mapping[str, Any]] | None
# Switches of torch that we do not implement; left off, they ask for nothing.
_INERT = ("amsgrad", "differentiable", "foreach", "fused")
_steps_of = itemgetter("step")
_caught_signals: list[tuple[Any, ...]] = []


class TableOptimizer(torch.optim.Optimizer):
    """Updates the rows that the lookups since the last step touched, and no others.

    `tables` picks the tables (default: all sharded ones) and may give them their own settings: a list of
    names and of groups such as `{"tables": ["a", "b"], "lr": 0.1}`, or a mapping like `{"a": {"lr": 0.1}}`.
    With `in_backward`, every backward pass ends with the step. A table belongs to its newest optimizer.
    """

    rule: int  # the kernels' number for the update rule
    rule_with_momentum: ClassVar[int | None] = None  # takes its place once a group has a momentum
    _step_supports_amp_scaling = True  # makes torch's GradScaler reveal itself in `step`

    def __init__(
        self,
        model: nn.Module,
        defaults: dict[str, Any],
        tables: Tables,
        in_backward: bool,
        others: dict[str, Any],
    ) -> None:
        others.pop("capturable", None)  # a table's step can always be captured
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
        self._table_modules = find_table_modules(model)
        self._paths = {path: each.table.name for path, each in named_table_modules(model)}
        if not self._table_modules:
            raise ValueError("the model has no sharded tables; pass the result of distembed.shard")
        self.tables: dict[str, ShardedTable] = {}  # the tables of its groups
        self.in_backward = in_backward
        self._token = object()  # stands for this optimizer in its tables, which must not keep it alive
        self._rule: int | None = None  # the rule that the tables' state is allocated for
        self.updates: list[TableUpdate] = []  # one for each set that has tables of ours
        self._settings_of = itemgetter(*defaults)
        self._captured = False  # a CUDA graph may count steps on the device behind the host's back
        super().__init__(_to_param_groups(list(self._table_modules) if tables is None else tables), defaults)
        self._claim_tables(list(self.tables.values()))
        self._prepare_updates()

    def hyper(self, group: Mapping[str, Any]) -> Hyper:
        """Returns a group's hyper-parameters. The kernels add what depends on the step; see `NewStep`."""
        raise NotImplementedError

    @classmethod
    def rule_for(cls, settings: Mapping[str, Any]) -> int:
        """Returns the rule that these constructor arguments would choose, so a plan can size its moments."""
        return cls.rule_with_momentum if cls.rule_with_momentum and settings.get("momentum") else cls.rule

    def current_rule(self) -> int:
        """Returns the next step's rule: `rule_with_momentum` once any group has had momentum."""
        if (other := self.rule_with_momentum) is None:
            return self.rule
        return other if self._rule == other or any(g["momentum"] for g in self.param_groups) else self.rule

    def custom_step(self) -> CustomStep | None:
        """Returns a `CustomStep` to run in place of the fused update kernel, or None to use the kernel."""
        return None

    def check_table(self, table: ShardedTable, group: Mapping[str, Any]) -> None:
        """A hook for subclasses, which raise `PlanError` if they cannot update the table as it is sharded."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group of tables, given as `{"tables": names, **settings}`."""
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
            if name not in self._table_modules:
                raise ValueError(
                    f"no sharded table is named {name!r}; the model has {list(self._table_modules)}"
                )
            if name in taken:
                raise ValueError(f"table {name!r} is listed twice")
            taken.add(name)
        group = {**self.defaults, **param_group, "tables": names, "step": 0, "idle": dict.fromkeys(names, 0)}
        self.check_group(group)
        for name in names:
            self.check_table(self._table_modules[name].table, group)
        self._read_counts()
        self.param_groups.append({"params": [self._table_modules[name].weight for name in names], **group})
        self.tables |= {name: self._table_modules[name].table for name in names}
        if self._rule is not None:
            self._claim_tables([self._table_modules[name].table for name in names])
            self._prepare_updates()

    def check_group(self, group: Mapping[str, Any]) -> None:
        """Raises `ValueError` if one of a group's settings is out of range."""
        for name in self.defaults:
            check_setting(name, group[name])
        self.hyper(group)

    @wrap_step_on_demand
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Applies the tables' pending gradients. Every rank calls it.

        It consumes the gradients, so a second call without a backward changes no row.
        """
        refuse_torch_scaler(self)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if not self.in_backward:
            self._step()
        return loss

    @eager
    @torch.no_grad()
    def check_step(self) -> None:
        """Raises the `InputError` that `step` would, for a bad batch or a full cache or table."""
        check_batches(self.masks())
        check_step(self.updates)

    def masks(self) -> dict[TableSet, int]:
        """Returns each `TableSet` that has tables of this optimizer, with the mask of those tables."""
        return {each.tables: each.mask for each in self.updates}

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients that wait for this optimizer's `step`."""
        for each in self.updates:
            if each.tables.pending:
                each.tables.drop_gradients(each.tables.optimizers.get(self._token, 0))

    def state_dict(self) -> dict[str, Any]:
        """Returns torch's format, with the `first` and `second` moments sharded as the weights are."""
        self._read_counts()
        kept, self.state = self.state, self._live_state()
        try:
            return super().state_dict()
        finally:
            self.state = kept

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a result of `state_dict`, whose moments may also be whole tensors.

        If it raises `CheckpointError`, nothing has changed.
        """
        saved = state_dict
        before, after = load_state_dict_hooks(self)
        for hook in before:
            saved = dict(saved)
            saved = hook(self, saved) or saved
        groups = own_groups(saved["param_groups"], for_tables=True)
        moments: dict[str, dict[str, Any]] = {}
        for group in groups:
            names, keys = group.get("tables", ()), group["params"]
            if all(isinstance(key, int) for key in keys):
                moments |= {name: saved["state"].get(key, {}) for name, key in zip(names, keys, strict=False)}
            else:  # torch.distributed.checkpoint gives paths, and several for a tied table
                by_name = {
                    self._table_for_key(key): saved["state"][key] for key in keys if key in saved["state"]
                }
                moments |= {name: by_name.get(name, {}) for name in names}
        parts = {name: {p: getattr(v, "ndim", 0) for p, v in each.items()} for name, each in moments.items()}
        steps = [self.prepare_settings(groups, parts)]
        for name, table in self.tables.items():
            for part, value in moments[name].items():
                try:
                    steps.append(prepare_copy(table, part, value.ndim, value))
                except ValueError as error:
                    raise CheckpointError(
                        f"cannot load the {part} moment of table {name!r}: {error}"
                    ) from None
        for step in steps:
            step()
        for hook in after:
            hook(self)

    def _table_for_key(self, key: str) -> str:
        """Returns the name of the table that `key`, a parameter's path in a saved state, refers to. It is the
        one whose module path has the longest suffix in common, since wrappers may add prefixes."""

        def reversed_names(path: str) -> list[str]:
            """Returns the names in a dotted path, last first, without those that wrappers add."""
            return [name for name in reversed(path.split(".")) if name and name not in WRAPPED_MODULES]

        def match_score(path: str) -> tuple[int, int]:
            """A sort key: how many last components `path` shares with the key's. Shorter paths win ties."""
            return sum(takewhile(bool, map(eq, reversed_names(path), reversed_names(key)[1:]))), -len(path)

        return self._paths[max(self._paths, key=match_score)]

    def moment_axes(self) -> dict[str, int]:
        """Returns each moment's number of dimensions by name: 1 if it is row-wise, and else 2.

        Raises `CheckpointError` if a newer optimizer has taken over one of the tables.
        """
        for name, table in self.tables.items():
            if not table.belongs_to(self._token):
                raise CheckpointError(f"a newer optimizer has taken over table {name!r}, and holds its state")
        assert self._rule is not None
        return _moment_axes(self._rule)

    def settings(self) -> list[dict[str, Any]]:
        """Returns a copy of each parameter group, without its parameters, for a checkpoint.

        It first zeroes the moments that a load has left stale; see `TableSet.clear_stale_moments`.
        """
        self._read_counts()
        for each in self.updates:
            each.tables.clear_stale_moments()
        return [{k: deepcopy(v) for k, v in group.items() if k != "params"} for group in self.param_groups]

    def prepare_settings(
        self, groups: Sequence[Mapping[str, Any]], saved_moment_axes: Mapping[str, Mapping[str, int]]
    ) -> Callable[[], None]:
        """Checks saved parameter groups, and returns a function that loads them and allocates their moments.

        `saved_moment_axes` has each table's saved `moment_axes`. Raises `CheckpointError` for a mismatch.
        """
        kind = type(self).__name__
        self.moment_axes()
        own, theirs = ([sorted(g.get("tables", ())) for g in each] for each in (self.param_groups, groups))
        if own != theirs:
            raise CheckpointError(
                f"this {kind} has the groups of tables {own}, but the saved one has {theirs}"
            )
        for group in groups:
            if missing := {*self.defaults, "step"} - group.keys():
                raise CheckpointError(f"the saved optimizer has no {min(missing)!r}, so it is not a {kind}")
            if type(group["step"]) is not int or group["step"] < 0:
                raise CheckpointError(f"the saved {kind} is at step {group['step']!r}, expected a count")
            try:
                self.check_group(group)
            except (TypeError, ValueError) as error:
                raise CheckpointError(f"in the saved {kind}, {error}") from error
        # SGD and RMSprop have a first moment only from when they were first given a momentum.
        has_first = any("first" in each for each in saved_moment_axes.values())
        rule = self.rule_with_momentum if self.rule_with_momentum and has_first else self.rule
        for name, table in self.tables.items():
            if (found := dict(saved_moment_axes.get(name, {}))) != _moment_axes(rule):
                raise CheckpointError(
                    f"the saved state of table {name!r} has the moments and axes {found}, "
                    f"but {kind} keeps {_moment_axes(rule)}"
                )
            if rule != self._rule:
                table.plan.check_fits({n: rule for n, t in self.tables.items() if t.plan is table.plan})

        def apply() -> None:
            """Loads the saved groups, and sends their settings and step counts to the device."""
            for live, saved in zip(self.param_groups, groups, strict=True):
                rate = live["lr"]
                live.update({k: deepcopy(v) for k, v in saved.items() if k not in ("params", "tables")})
                if "idle" not in saved:
                    live["idle"] = dict.fromkeys(live["tables"], 0)
                if isinstance(rate, Tensor):  # a CUDA graph may be reading it
                    live["lr"] = rate.fill_(float(live["lr"]))
            if rule != self._rule:
                self._claim_tables([], rule)
            for table in self.tables.values():
                table.set.reassigned_rows |= dict.fromkeys(table.shards if table.dynamic else ())
            self._write_counts()
            self.write_settings()

        return apply

    def _live_state(self) -> Any:
        """Returns live views of the moments by parameter, as in `torch.optim.Optimizer.state`."""
        parts, tables = self.moment_axes(), self.tables
        return {
            parameter: {part: as_tensor(tables[name], part, axes) for part, axes in parts.items()}
            for group in self.param_groups
            for parameter, name in zip(group["params"], group["tables"], strict=True)
        }

    def __getstate__(self) -> NoReturn:
        raise TypeError("a table optimizer cannot be copied or pickled; use its state_dict or distembed.save")

    @eager
    def _step(self) -> None:
        """Brings the device's settings and step counts up to date, and then updates the tables."""
        for each in self.updates:
            if lost := each.mask & ~each.tables.optimizers.get(self._token, 0):
                raise RuntimeError(
                    f"a newer optimizer has taken over table {each.tables.names(lost)[0]!r}; give each its "
                    "own tables="
                )
            if each.tables.reassigned_rows:
                each.tables.clear_stale_moments()
        first = self.updates[0].tables
        with profiler_range("update"):
            if first.ranks.size > 1:
                first.ranks.check_order(f"the step of {type(self).__name__}")
            # Several lookups may each have asked for this step.
            if self.in_backward and not any(each.tables.pending_mask() & each.mask for each in self.updates):
                return
            if (rule := self.current_rule()) != self._rule:
                self._claim_tables([])
            if not is_capturing(first.device):
                self._read_counts()
            elif not self._captured:
                self._captured = True
                keep_for_graphs([each.state for each in self.updates])
            if list(map(_steps_of, self.param_groups)) != self._steps:
                self._write_counts()
            self.write_settings()
            with_ctrl_c_deferred(self._apply, rule)

    def _apply(self, rule: int) -> None:
        """Updates the tables, and increments each group's `step`, and `idle` for tables with no gradient."""
        try:
            step_tables(self.updates, rule, self.custom_step())
        except BaseException:
            if not is_capturing(self.updates[0].tables.device):
                self._write_counts()  # the device may have counted a step that did not take place
            raise
        for number, group in enumerate(self.param_groups):
            self._steps[number] = group["step"] = group["step"] + 1
        for each in self.updates:
            if idle := each.mask & ~each.trained:
                for number, names in each.names_by_group(idle).items():
                    counts = self.param_groups[number]["idle"] = dict(self.param_groups[number]["idle"])
                    for name in names:
                        counts[name] += 1

    def _prepare_updates(self) -> None:
        """Builds a `TableUpdate` for each set, after a change to the groups."""
        groups: dict[TableSet, np.ndarray] = {}
        for number, group in enumerate(self.param_groups):
            for table in map(self.tables.__getitem__, group["tables"]):
                if table.set not in groups:
                    groups[table.set] = np.full(len(table.set.members), -1)
                groups[table.set][table.number] = number
        self.updates = [TableUpdate(tables, each, len(self.param_groups)) for tables, each in groups.items()]
        self._captured, self._has_tensors = False, False
        self._written: list[Any] = []  # each group's settings, as the devices have them
        self._hyper = np.empty(0)
        self._write_counts()
        self.write_settings()

    def write_settings(self) -> None:
        """Copies the groups' hyper-parameters to the device if they have changed, as by a scheduler."""
        current = list(map(self._settings_of, self.param_groups))
        if not self._has_tensors and current == self._written:
            return
        # A rate that is a tensor on the device is copied there, which a CUDA graph can replay.
        rates = {n: g["lr"] for n, g in enumerate(self.param_groups) if not getattr(g["lr"], "is_cpu", True)}
        groups = ({**group, "lr": 0} if n in rates else group for n, group in enumerate(self.param_groups))
        hyper = np.array([[*map(float, self.hyper(group))] for group in groups])
        changed = not np.array_equal(hyper, self._hyper)
        for each in self.updates:
            if changed:
                each.write_settings(hyper)
            for number, rate in rates.items():
                each.state.settings[number, LR].copy_(rate.detach().reshape(()))
        self._has_tensors = any(isinstance(each, Tensor) for each in pytree.tree_leaves(current))
        self._hyper, self._written = (
            hyper,
            [] if self._has_tensors else [tuple(map(copy, g)) for g in current],
        )

    def _write_counts(self) -> None:
        """Copies the groups' step counts to the device."""
        for each in self.updates:
            steps, idle = np.zeros((2, len(each.groups)), np.int64)
            for table in np.flatnonzero(each.groups >= 0).tolist():
                group = self.param_groups[each.groups[table]]
                steps[table], idle[table] = group["step"], group["idle"][each.tables.members[table].name]
            each.write_counts(steps, idle)
        self._steps = list(map(_steps_of, self.param_groups))

    def _read_counts(self) -> None:
        """Copies the step counts from the device into the groups, since replays of a CUDA graph advance only
        the device's. It does nothing if the host has set the counts since."""
        if not self._captured or list(map(_steps_of, self.param_groups)) != self._steps:
            return
        for group in self.param_groups:
            group["idle"] = dict(group["idle"])
        for each in self.updates:
            steps, idle = (counts.tolist() for counts in each.read_counts())
            for table in np.flatnonzero(each.groups >= 0).tolist():
                group = self.param_groups[each.groups[table]]
                group["step"], group["idle"][each.tables.members[table].name] = steps[table], idle[table]
        self._steps = list(map(_steps_of, self.param_groups))

    def _claim_tables(self, tables: list[ShardedTable], rule: int | None = None) -> None:
        """Makes this the optimizer of `tables`, and gives them zero moments. If `rule` (by default
        `current_rule()`) differs from the one in use, it does so for all of its tables."""
        rule = self.current_rule() if rule is None else rule
        if rule != self._rule:
            tables = list(self.tables.values())
        for plan in {id(table.plan): table.plan for table in tables}.values():
            plan.check_fits({table.name: rule for table in tables if table.plan is plan})
        self._rule = rule
        for table in tables:
            table.assign(self._token, rule, self._step if self.in_backward else None)
            # torch.distributed.checkpoint reads the moments' names here, and steps an optimizer with none.
            self.state[self._table_modules[table.name].weight] = dict.fromkeys(_moment_axes(rule))


def refuse_torch_scaler(optimizer: torch.optim.Optimizer) -> None:
    """Raises `RuntimeError` if torch's `GradScaler` is making this step, since that cannot unscale tables."""
    if vars(optimizer).pop("found_inf", None) is not None:
        raise RuntimeError("torch's GradScaler cannot unscale sharded tables; use distembed.optim.GradScaler")


def with_ctrl_c_deferred(function: Callable[..., None], *arguments: Any) -> None:
    """Calls `function` and holds Ctrl-C back until it ends, so that a job never saves half a step."""
    # `signal` wraps these calls in conversions that take longer than a small update.
    handler = _signal.getsignal(_signal.SIGINT)
    if (
        handler is _on_ctrl_c
        or not callable(handler)
        or threading.get_ident() != threading.main_thread().ident
    ):
        return function(*arguments)
    _signal.signal(_signal.SIGINT, _on_ctrl_c)
    try:
        function(*arguments)
    finally:
        _signal.signal(_signal.SIGINT, handler)
        if _caught_signals:
            caught = _caught_signals[0]
            _caught_signals.clear()
            handler(*caught)


def _on_ctrl_c(*signalled: Any) -> None:
    """Records a signal, so that it can be handled once the step has ended."""
    _caught_signals.append(signalled)


def _moment_axes(rule: int) -> dict[str, int]:
    """Returns the number of dimensions of each moment that `rule` keeps, by name: 1 if row-wise, else 2."""
    return {part: 1 + len(shape) for part, shape in state_shapes(NEEDS[rule], 1).items()}


def _to_param_groups(tables: Any) -> list[dict[str, Any]]:
    """Converts an optimizer's `tables` argument to parameter groups."""
    if isinstance(tables, Mapping):
        return [{**settings, "tables": [name]} for name, settings in tables.items()]
    if isinstance(tables, str):
        raise TypeError(f"tables is the string {tables!r}, expected a list of names")
    entries = list(tables)
    names = [entry for entry in entries if not isinstance(entry, Mapping)]
    groups = [dict(entry) for entry in entries if isinstance(entry, Mapping)]
    return [{"tables": names}, *groups] if names or not groups else groups


def check_setting(name: str, value: Any) -> None:
    """Raises `ValueError` if an optimizer's setting is out of the range for its name."""
    if name in ("maximize", "nesterov", "decoupled_weight_decay"):
        if value not in (True, False):
            raise ValueError(f"{name} is {value!r}, expected True or False")
    elif name == "betas":
        if len(value) != 2 or not all(0 <= beta < 1 for beta in value):
            raise ValueError(f"betas is {value!r}, expected two numbers from 0 up to but not including 1")
    elif not isinstance(value, Real | Tensor) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} is {value!r}, expected a finite number that is not negative")
