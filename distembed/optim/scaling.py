"""Loss scaling under which all ranks, and all optimizers, take a step or skip it together."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from distembed._torch import eager, multiply_all
from distembed.comm import startup
from distembed.comm.ranks import Ranks
from distembed.optim.combined import members_of
from distembed.optim.optimizer import TableOptimizer
from distembed.table.gradients import pending, scale, with_gradients
from distembed.table.placeholder import Placeholder
from distembed.table.table import ShardedTable

_SETTINGS = ("scale", "growth_factor", "backoff_factor", "growth_interval", "_growth_tracker")  # torch's keys


class GradScaler:
    """Used as `torch.amp.GradScaler` is, with table optimizers and dense ones. `unscale_` and `step` are
    collectives. It follows the gradients to their device, so `device` only keeps torch's argument order."""

    def __init__(
        self,
        device: str | torch.device | None = None,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if not isinstance(device, str | torch.device | None):
            raise TypeError(f"device is {device!r}; to set the scale, write init_scale={device!r}")
        if not (init_scale > 0 and growth_factor > 1 > backoff_factor > 0 and growth_interval > 0):
            raise ValueError(
                "expected init_scale > 0, growth_factor > 1 > backoff_factor > 0 and growth_interval > 0"
            )
        values = float(init_scale), growth_factor, backoff_factor, growth_interval, 0
        self._state: dict[str, Any] = dict(zip(_SETTINGS, values, strict=True))
        self._enabled = enabled
        self._stepped_before: set[int] = set()  # ids of the parameters and tables that some optimizer clears
        self._begin()

    def _begin(self) -> None:
        self._tables: dict[ShardedTable, None] = {}  # all that this iteration's losses depend on
        self._parameters: dict[Tensor, None] = {}
        self._unscaled: set[torch.optim.Optimizer] = set()
        self._stepped: set[torch.optim.Optimizer] = set()
        self._overflow = False
        # A gradient that no optimizer clears would stay infinite for ever, so only the first iteration, which
        # cannot tell, looks at all of them.
        self._watched = frozenset(self._stepped_before)

    @eager
    def scale(self, outputs: Any) -> Any:
        if not self._enabled:
            return outputs
        if not isinstance(outputs, Tensor):
            return type(outputs)(map(self.scale, outputs))
        # Knowing every gradient before the first `step` is what lets one overflow stop all optimizers.
        seen, nodes = set(), [outputs.grad_fn]
        while nodes:
            node: Any = nodes.pop()
            if node is not None and node not in seen:
                seen.add(node)
                nodes += [parent for parent, _ in node.next_functions]
                leaf, tables = getattr(node, "variable", None), getattr(node, "sharded_tables", ())
                if isinstance(leaf, Placeholder):  # a compiled graph hides the lookup's own node
                    tables = (leaf.table,)
                elif leaf is not None and self._watches(leaf):
                    self._parameters[leaf] = None
                self._add_tables(table for table in tables if table.after_backward or self._watches(table))
        return outputs * self._state["scale"]

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._enabled:
            return
        if self._unscaled.intersection(members_of([optimizer])):
            raise RuntimeError(
                "unscale_ or step was already called on this optimizer since the last update()"
            )
        self._unscale(members_of([optimizer]))

    @eager
    @torch.no_grad()
    def _unscale(self, optimizers: list[torch.optim.Optimizer]) -> None:
        tables = [t for each in optimizers if isinstance(each, TableOptimizer) for t in each.tables.values()]
        parameters = [each for one in optimizers for group in one.param_groups for each in group["params"]]
        if any(grad.dtype == torch.float16 for grad in _gradients(parameters)):
            raise ValueError("float16 gradients cannot be unscaled; keep float32 parameters and use autocast")
        self._add_tables(tables)
        self._parameters |= dict.fromkeys(parameters)
        self._stepped_before.update(map(id, (*parameters, *tables)))
        self._overflow |= self._any_overflow(parameters[0].device)
        self._unscaled.update(optimizers)
        for members in with_gradients(tables).values():
            scale(members, 1 / self._state["scale"])
        multiply_all(_gradients(parameters), 1 / self._state["scale"])

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if args or "closure" in kwargs:
            raise RuntimeError("a closure cannot be used with loss scaling")
        members = members_of([optimizer])
        if self._stepped.intersection(members):
            raise RuntimeError("step was already called on this optimizer since the last update()")
        if scaled := [each for each in members if each not in self._unscaled]:
            self._unscale(scaled)
        self._stepped.update(members)
        if not self._overflow:
            return optimizer.step(**kwargs)
        for each in members:
            if isinstance(each, TableOptimizer):
                each.zero_grad()  # a step consumes the gradients, and so does a skipped one
        return None

    def update(self, new_scale: float | Tensor | None = None) -> None:
        if not self._enabled:
            return
        state = self._state
        if new_scale is not None:
            state["scale"] = float(new_scale)
        elif not self._unscaled:
            raise RuntimeError("update() needs a step() or unscale_() before it")
        elif self._overflow:
            state["scale"], state["_growth_tracker"] = state["scale"] * state["backoff_factor"], 0
        else:
            state["_growth_tracker"] = (state["_growth_tracker"] + 1) % state["growth_interval"]
            grown = state["scale"] * state["growth_factor"]
            if state["_growth_tracker"] == 0 and grown <= torch.finfo(torch.float32).max:
                state["scale"] = grown
        self._begin()

    def get_scale(self) -> float:
        return self._state["scale"] if self._enabled else 1.0

    def is_enabled(self) -> bool:
        return self._enabled

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state) if self._enabled else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._enabled:
            self._state = {name: state_dict[name] for name in _SETTINGS}

    def _watches(self, owner: object) -> bool:
        return not self._watched or id(owner) in self._watched

    def _add_tables(self, tables: Iterable[ShardedTable]) -> None:
        for table in tables:
            if table.after_backward:
                raise RuntimeError(f"in_backward=True would write scaled gradients into table {table.name!r}")
            self._tables[table] = None

    def _any_overflow(self, device: torch.device) -> bool:
        """Whether any rank has a gradient that is not finite."""
        grads = _gradients(self._parameters) + [gradient.values() for gradient in pending(self._tables)]
        self._parameters.clear()
        # Infinities and NaN both survive a maximum.
        peaks = [
            torch.linalg.vector_norm(grad, torch.inf).to(device, torch.float32)
            for grad in grads
            if grad.numel()
        ]
        found = (
            torch.stack([torch.zeros((), device=device), *peaks])
            .isfinite()
            .all()
            .logical_not()
            .float()
            .view(1)
        )
        default = Ranks(startup.or_default(None), device)
        tables = sorted(self._tables, key=lambda table: table.name)
        for ranks in dict.fromkeys(table.ranks for table in tables) or [default]:
            found = ranks.all_reduce(found.to(ranks.device), "unscaling")
        return bool(found)


def _gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    """This rank's dense storage of each gradient."""
    grads: list[Any] = [each.grad for each in parameters if each.grad is not None]
    return [g._values() if g.is_sparse else g.to_local() if hasattr(g, "to_local") else g for g in grads]
