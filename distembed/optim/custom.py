"""`Custom`: an optimizer whose update rule the user writes in plain torch."""

import inspect
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from distembed._torch import version_of
from distembed.errors import PlanError
from distembed.optim.optimizer import TableOptimizer, Tables, check_setting
from distembed.table.custom_step import CustomStep
from distembed.table.table import ShardedTable
from distembed_kernels.memory import is_capturing
from distembed_kernels.update.rules import CUSTOM

Rule = Callable[[Tensor, Tensor, list[Tensor], int, dict[str, Any]], object]
_SIGNATURE = "rule(weight, grad, moments, step, settings)"
_IN_PLACE = "it must change `weight` in place, as in `weight -= ...` or `weight.copy_(...)`"
_GROUP_KEYS = ("params", "step", "idle")  # what a parameter group holds besides its settings
_MAX_IDLE_STEPS = 100  # at a rate above 0, before a rule that has never changed a row is taken for a mistake
CANNOT_CAPTURE = (
    "a Custom optimizer cannot be captured in a CUDA graph, since the host reads the number of distinct rows "
    "and runs the rule; use a fused optimizer, or do not capture"
)


class Custom(TableOptimizer):
    """Updates the rows that a step touches by a rule written in plain torch.

    Each step calls `rule(weight, grad, moments, step, settings)` once for every shard that has a gradient,
    and the rule changes `weight` and `moments` in place:

    - `weight` and `grad` are float32 `[distinct rows, width]`. A row's gradient is summed over its lookups
      and averaged over ranks. Half-precision rows are rounded stochastically afterwards.
    - `moments` is a list of such tensors. They start at zero, and are sharded and saved with the table.
    - `step` counts from 1, and leaves out the steps that gave the table no gradient.
    - `settings` is a dict with the current `lr` and the other settings of the table's group.

    Which rows share a call depends on the plan, so the rule must act on each row alone. Where a table is cut
    by columns, it must act on each element alone; the constructor tries it on random rows to check that.

    Args:
        model: The sharded model.
        rule: The function that updates the rows.
        lr: The learning rate, which schedulers change.
        moments: How many moments the rule keeps: 0, 1 or 2.
        tables: The tables to update, and any settings of their own. The default is all.
        in_backward: Whether every backward pass ends with the step.
        **settings: Further entries of `settings`. Checkpoints save them, but not the rule.

    Raises:
        TypeError: `rule` does not take the five arguments, or a setting has a reserved name.
        ValueError: `moments` or `lr` is out of range.
        PlanError: The rule mixes the columns of a table that the plan cuts by columns.

    Example:
        >>> def sign_sgd(weight, grad, moments, step, settings):
        ...     weight -= settings["lr"] * grad.sign()
        >>> optimizer = de.optim.Custom(model, sign_sgd, lr=0.01)
    """

    def __init__(
        self,
        model: nn.Module,
        rule: Rule,
        lr: float,
        *,
        moments: int = 0,
        tables: Tables = None,
        in_backward: bool = False,
        **settings: Any,
    ) -> None:
        _check_signature(rule)
        if settings.pop("capturable", False):
            raise ValueError(CANNOT_CAPTURE)
        if reserved := settings.keys() & _GROUP_KEYS:
            raise TypeError(f"a setting cannot be named {min(reserved)!r}, which the optimizer uses itself")
        self.rule, self._function, self._moments = self.rule_for({"moments": moments}), rule, moments
        self._idle_steps: set[int] | None = set()  # None once the rule has changed a row
        super().__init__(model, {"lr": lr, **settings}, tables, in_backward, {})

    @classmethod
    def rule_for(cls, settings: Mapping[str, Any]) -> int:
        moments = settings.get("moments", 2)  # a plan for the bare class has room for any rule
        if type(moments) is not int or not 0 <= moments <= 2:
            raise ValueError(f"moments is {moments!r}, expected 0, 1 or 2")
        return CUSTOM[moments]

    def check_group(self, group: Mapping[str, Any]) -> None:
        check_setting("lr", group["lr"])

    def check_table(self, table: ShardedTable, group: Mapping[str, Any]) -> None:
        if table.placement.column_cuts and self._mixes_columns(table, group):
            raise PlanError(
                f"table {table.name!r} is cut by columns, but the rule gives another result for a part of a "
                f"row than for the whole; keep its rows whole, with sharding={{{table.name!r}: 'row_wise'}} "
                "in distembed.plan, or sharding.kinds in a config"
            )

    def write_settings(self) -> None:
        """Does nothing: the rule reads its settings on the host."""

    def custom_step(self) -> CustomStep:
        if is_capturing(self.updates[0].tables.device):
            raise RuntimeError(CANNOT_CAPTURE)
        return CustomStep(self._call_for_group)

    def _call_for_group(
        self, weight: Tensor, grad: Tensor, moments: list[Tensor], step: int, group: int
    ) -> None:
        """Calls the user's rule with the settings of parameter group number `group`. Raises `TypeError` if
        the rule has changed no weight in its first `_MAX_IDLE_STEPS` steps."""
        settings, idle_steps = self.param_groups[group], self._idle_steps
        if idle_steps is None or not settings["lr"]:
            return self._call(weight, grad, moments, step, settings)
        before, version = weight.clone(), version_of(weight)
        self._call(weight, grad, moments, step, settings)
        idle_steps.add(step)
        if version_of(weight) != version or not torch.equal(weight, before):
            self._idle_steps = None
        elif len(idle_steps) >= _MAX_IDLE_STEPS:
            raise TypeError(f"the rule has left `weight` as it was for {len(idle_steps)} steps; {_IN_PLACE}")

    def _call(
        self, weight: Tensor, grad: Tensor, moments: list[Tensor], step: int, group: Mapping[str, Any]
    ) -> None:
        """Calls the user's rule. Raises `TypeError` if it returns new weights and leaves `weight` as is."""
        given, version = list(moments), version_of(weight)
        settings = {name: group[name] for name in self.defaults}
        try:
            result = self._function(weight, grad, given, step, settings)
        except (IndexError, ValueError) as error:
            error.add_note(f"The rule was given {len(moments)} moments; Custom(moments=...) sets how many.")
            raise
        is_new = isinstance(result, Tensor) and result.data_ptr() not in map(
            Tensor.data_ptr, [weight, *given]
        )
        if is_new and version_of(weight) == version:
            raise TypeError(f"the rule returned a tensor and left `weight` as it was; {_IN_PLACE}")
        for moment, new in zip(moments, given, strict=True):
            if new is not moment:  # the rule has assigned to `moments[i]`
                moment.copy_(new)

    @torch.no_grad()
    def _mixes_columns(self, table: ShardedTable, group: Mapping[str, Any]) -> bool:
        """Whether the rule updates random test rows differently when it gets their column shards one by one.

        Every rank draws the same rows, so all agree. A rule that draws random numbers cannot be judged.
        """
        device, edges = table.ranks.device, table.placement.column_edges
        shape, generator = (2 + self._moments, 4, edges[-1]), torch.Generator().manual_seed(0)
        # The rows differ in norm, for a rule that clips. The moments are positive, for one that takes roots.
        start = torch.rand(shape, generator=generator, device="cpu", dtype=torch.float32)
        start[:2] = (start[:2] - 0.5) * torch.tensor([[1e-2], [1.0], [10.0], [1e3]], device="cpu")
        settings = {**group, "lr": float(group["lr"]) or 0.01}  # a warm-up may start at zero

        def run_rule(first_column: int, stop_column: int) -> Tensor:
            """Returns the stacked weight and moments after a step on these columns of the test rows."""
            before = start[:, :, first_column:stop_column].to(device)
            weight, grad, *moments = (each.clone(memory_format=torch.contiguous_format) for each in before)
            self._call(weight, grad, moments, 1, settings)
            return torch.stack([weight, *moments]).cpu()

        def agree(left: Tensor, right: Tensor) -> bool:
            """Returns whether two results are equal but for rounding."""
            rounding = 1e-5 * left.abs().amax(2, keepdim=True)
            return not ((left - right).abs() > rounding).any()

        whole = run_rule(0, edges[-1])
        by_shard = torch.cat([run_rule(*columns) for columns in pairwise(edges)], 2)
        return not agree(whole, by_shard) and agree(whole, run_rule(0, edges[-1]))


def _check_signature(rule: object) -> None:
    """Raises `TypeError` unless `rule` can be called with five positional arguments."""
    if not callable(rule):
        raise TypeError(f"rule is {rule!r}, expected a function {_SIGNATURE}")
    try:
        inspect.signature(rule).bind(*range(5))
    except TypeError as error:
        raise TypeError(f"the rule is called as {_SIGNATURE}: {error}") from None
