"""Several optimizers behind one, for schedulers, scalers, checkpoints and frameworks that expect one."""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from distembed._torch import distributed_state_dict_call, load_state_dict_hooks, state_dict_hooks
from distembed.errors import CheckpointError
from distembed.optim.optimizer import TableOptimizer, refuse_torch_scaler, with_ctrl_c_deferred


class _State(dict[torch.Tensor, Any]):
    """A dict of the dense optimizers' state. The tables' state can be read by key, but is not listed."""

    def __init__(self, dense: list[Optimizer], for_tables: list[TableOptimizer]) -> None:
        super().__init__(item for each in dense for item in each.state.items())
        self._of_tables = dict(item for each in for_tables for item in each.state.items())

    def __missing__(self, parameter: torch.Tensor) -> dict[str, Any]:
        """Returns a table's optimizer state, or an empty dict for any other parameter."""
        return self._of_tables.get(parameter, {})


class Combined(Optimizer):
    """One optimizer over several, for schedulers, scalers, `save` and frameworks that expect one.

    Tables step first, so a batch that they refuse leaves the dense part unchanged too.

    Args:
        *optimizers: Table optimizers and torch optimizers.

    Example:
        >>> head = torch.nn.Linear(32, 1)
        >>> both = de.optim.Combined(optimizer, torch.optim.Adam(head.parameters()))
        >>> schedule = torch.optim.lr_scheduler.StepLR(both, 100)
    """

    def __init__(self, *optimizers: Optimizer) -> None:
        self.optimizers = tuple(members_of(optimizers))
        if not self.optimizers:
            raise ValueError("Combined needs at least one optimizer")
        for each in self.optimizers:
            if not isinstance(each, Optimizer):
                raise TypeError(
                    f"Combined takes optimizers as separate arguments, not a {type(each).__name__}"
                )
        if len(set(self.optimizers)) < len(self.optimizers):
            raise ValueError("an optimizer is listed twice, and would step twice")
        self._for_tables = [each for each in self.optimizers if isinstance(each, TableOptimizer)]
        self._dense = [each for each in self.optimizers if not isinstance(each, TableOptimizer)]
        self._step_supports_amp_scaling = bool(self._for_tables)
        # Schedulers look here for a setting such as `momentum`, and then set it in every group.
        first, *others = (each.defaults for each in self.optimizers)
        shared = {name: value for name, value in first.items() if all(name in each for each in others)}
        super().__setstate__({"defaults": shared})  # sets up the hooks, and no groups of its own

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """The members' groups, in the order in which the members were given."""
        return [group for each in self.optimizers for group in each.param_groups]

    @property
    def state(self) -> dict[torch.Tensor, Any]:  # type: ignore[override]
        """The dense optimizers' state. If it is empty, torch.distributed.checkpoint steps to create it."""
        return _State(self._dense, self._for_tables)

    def add_param_group(self, param_group: dict[str, Any]) -> NoReturn:
        """Raises `TypeError`: add the group to one of `optimizers` instead."""
        raise TypeError("add the group to one of this Combined's `optimizers`")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Steps the table optimizers, and then the others. Returns the closure's loss, if there is one."""
        refuse_torch_scaler(self)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for_tables = [] if self._is_dummy_step() else self._for_tables
        for later in for_tables[1:]:  # before the first has changed anything
            later.check_step()
        with_ctrl_c_deferred(self._step_all, for_tables)
        return loss

    def _step_all(self, for_tables: list[TableOptimizer]) -> None:
        """Steps each optimizer. If one raises, the tables that have stepped are marked half updated."""
        stepped: list[TableOptimizer] = []
        try:
            for each in for_tables:
                each.step()
                stepped.append(each)
            for dense in self._dense:
                dense.step()
        except BaseException:
            for update in (update for each in stepped for update in each.updates):
                update.tables.half_updated |= update.trained
            raise

    def _is_dummy_step(self) -> bool:
        """Whether this is the dummy step, with `lr` 0, that torch.distributed.checkpoint takes to create
        optimizer state. The tables must not count it."""
        for each in self._for_tables:
            for update in each.updates:
                if update.tables.pending_mask() & update.mask:
                    return False
        rates = (group["lr"] for each in self._for_tables for group in each.param_groups)
        return not any(not getattr(rate, "is_cpu", True) or rate for rate in rates) and not self.state

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears every member's gradients."""
        for each in self.optimizers:
            each.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """Returns the state as one optimizer's, with the members' parameters numbered in sequence."""
        before, after = state_dict_hooks(self)
        for hook in before:
            hook(self)
        whole: dict[str, Any] = {"state": {}, "param_groups": []}
        parameters = [each for group in self.param_groups for each in group["params"]]
        numbers, first = list(range(len(parameters))), 0
        if distributed_state_dict_call():  # it knows a placeholder that two members hold by its last number
            last = dict(zip(parameters, numbers, strict=True))
            numbers = [last[each] for each in parameters]
        for each in self.optimizers:
            own = each.state_dict()
            whole["state"] |= {numbers[first + key]: value for key, value in own["state"].items()}
            for group in own["param_groups"]:
                keys = [numbers[first + key] for key in group["params"]]
                whole["param_groups"].append({**group, "params": keys})
            first += sum(len(group["params"]) for group in own["param_groups"])
        for hook in after:
            whole = hook(self, whole) or whole
        return whole

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Gives each member its part of a state from `state_dict`."""
        before, after = load_state_dict_hooks(self)
        for hook in before:
            state_dict = hook(self, dict(state_dict)) or state_dict
        groups = state_dict["param_groups"]
        if len(groups) != len(self.param_groups):
            raise CheckpointError(
                f"the saved optimizer has {len(groups)} groups, this one {len(self.param_groups)}"
            )
        shares, first = {}, 0
        for each in self.optimizers:
            own, first = groups[first : first + len(each.param_groups)], first + len(each.param_groups)
            keys = [key for group in own for key in group["params"] if key in state_dict["state"]]
            shares[each] = {"state": {key: state_dict["state"][key] for key in keys}, "param_groups": own}
        for each in (*self._for_tables, *self._dense):
            each.load_state_dict(shares[each])
        for hook in after:
            hook(self)

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "a Combined optimizer cannot be copied or pickled; use its state_dict or distembed.save"
        )


def members_of(objects: Iterable[Any]) -> list[Any]:
    """Returns the objects, with each `Combined` replaced by its optimizers."""
    return [
        member for each in objects for member in (each.optimizers if isinstance(each, Combined) else [each])
    ]
