"""Loss scaling under which all ranks, and all optimizers, take a step or skip it together."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from distembed._torch import eager, multiply_all
from distembed.comm import startup
from distembed.comm.ranks import Ranks
from distembed.optim.combined import members_of
from distembed.optim.optimizer import TableOptimizer
from distembed.table.gradients import check_batches, move_to_current_stream, scale
from distembed.table.placeholder import Placeholder
from distembed.table.table_set import TableSet
from distembed_kernels.memory import is_capturing

_SETTINGS = ("scale", "growth_factor", "backoff_factor", "growth_interval", "_growth_tracker")  # torch's keys
_preparing_graph: list[object] = []


@contextmanager
def refusing_loss_scaling() -> Iterator[None]:
    """Makes `GradScaler.scale` raise `RuntimeError`, so a CUDA graph's capture fails in its first warm-up."""
    _preparing_graph.append(None)
    try:
        yield
    finally:
        _preparing_graph.pop()


class GradScaler:
    """`torch.amp.GradScaler` for table optimizers and dense ones.

    An overflow on any rank skips the step of every optimizer on all ranks.

    Args:
        device: Only keeps torch's order of arguments. The scaler follows the gradients to their device.
        init_scale: The first scale.
        growth_factor: What the scale is multiplied by after `growth_interval` steps with no overflow.
        backoff_factor: What it is multiplied by after an overflow.
        growth_interval: See `growth_factor`.
        enabled: If False, nothing is scaled, and `step` just steps.

    Example:
        >>> scaler = de.optim.GradScaler()
        >>> scaler.scale(model(batch).values().sum()).backward()
        >>> scaler.step(optimizer)
        >>> scaler.update()
    """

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
        self._stepped_before: set[int] = set()  # ids of the parameters that some optimizer clears
        self._stepped_tables: WeakKeyDictionary[TableSet, int] = WeakKeyDictionary()  # likewise, as masks
        self._start_iteration()

    def _start_iteration(self) -> None:
        """Resets what the scaler knows of the current iteration."""
        self._tables: dict[TableSet, int] = {}  # the masks of all that this iteration's losses depend on
        self._parameters: dict[Tensor, None] = {}
        self._unscaled: set[torch.optim.Optimizer] = set()
        self._stepped: set[torch.optim.Optimizer] = set()
        self._overflow = False
        # A gradient that no optimizer clears would stay infinite for ever, so only the first iteration, which
        # cannot tell, looks at all of them.
        self._watched, self._watched_tables = frozenset(self._stepped_before), dict(self._stepped_tables)

    @eager
    def scale(self, outputs: Any) -> Any:
        """Returns a loss, or a list or tuple of them, times the scale."""
        if not self._enabled:
            return outputs
        if not isinstance(outputs, Tensor):
            return type(outputs)(map(self.scale, outputs))
        if _preparing_graph or is_capturing(outputs.device):
            raise RuntimeError(
                "loss scaling decides on the host whether to take a step, which a CUDA graph cannot replay; "
                "use bfloat16, which needs no scaling, or do not capture"
            )
        # Knowing every gradient before the first `step` is what lets one overflow stop all optimizers.
        seen, nodes = set(), [outputs.grad_fn]
        while nodes:
            node: Any = nodes.pop()
            if node is not None and node not in seen:
                seen.add(node)
                nodes += [parent for parent, _ in node.next_functions]
                if isinstance(leaf := getattr(node, "variable", None), Placeholder):
                    # A compiled graph hides the lookup's node.
                    self._add_tables(leaf.table.set, leaf.table.bit)
                elif leaf is not None and self._is_watched(leaf):
                    self._parameters[leaf] = None
                elif (tables := getattr(node, "table_set", None)) is not None:
                    self._add_tables(tables, node.trainable)
        return outputs * self._state["scale"]

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        """Divides an optimizer's gradients by the scale, as before clipping. Every rank calls it."""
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
        """Looks for an overflow on any rank, and divides these optimizers' gradients by the scale."""
        masks: dict[TableSet, int] = {}
        for update in (each for one in optimizers if isinstance(one, TableOptimizer) for each in one.updates):
            masks[update.tables] = masks.get(update.tables, 0) | update.mask
        dense = [each for each in optimizers if not isinstance(each, TableOptimizer)]
        every = [each for one in dense for group in one.param_groups for each in group["params"]]
        parameters = [each for each in every if not isinstance(each, Placeholder)]
        if any(grad.dtype == torch.float16 for grad in _gradients(parameters)):
            raise ValueError("float16 gradients cannot be unscaled; keep float32 parameters and use autocast")
        for tables, mask in masks.items():
            self._tables[tables] = self._tables.get(tables, 0) | self._check_not_in_backward(tables, mask)
            self._stepped_tables[tables] = self._stepped_tables.get(tables, 0) | mask
        self._parameters |= dict.fromkeys(parameters)
        self._stepped_before.update(map(id, parameters))
        self._overflow |= self._any_overflow([*masks, *every][0].device)
        self._unscaled.update(optimizers)
        check_batches(masks)
        for tables, mask in masks.items():
            scale(tables, mask, 1 / self._state["scale"])
        multiply_all(_gradients(parameters), 1 / self._state["scale"])

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscales if need be, and steps unless a gradient has overflowed. Every rank calls it."""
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
        """Ends the step: lowers or grows the scale, or sets it to `new_scale`."""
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
        self._start_iteration()

    def get_scale(self) -> float:
        """Returns the present scale, or 1 if scaling is off."""
        return self._state["scale"] if self._enabled else 1.0

    def is_enabled(self) -> bool:
        """Returns whether scaling is on."""
        return self._enabled

    def state_dict(self) -> dict[str, Any]:
        """Returns the scale, its settings and the count towards its next growth; `{}` if scaling is off."""
        return dict(self._state) if self._enabled else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores what `state_dict` returned."""
        if self._enabled:
            self._state = {name: state_dict[name] for name in _SETTINGS}

    def _is_watched(self, parameter: object) -> bool:
        """Whether to check this parameter's gradient for overflow: true if the scaler has unscaled it in an
        earlier iteration, or if this is the first iteration."""
        return not (self._watched or self._watched_tables) or id(parameter) in self._watched

    def _add_tables(self, tables: TableSet, mask: int) -> None:
        """Notes that a scaled loss depends on these tables, so that their overflows are looked for."""
        watched = self._watched_tables.get(tables, 0) if self._watched or self._watched_tables else tables.all
        self._tables[tables] = (
            self._tables.get(tables, 0) | self._check_not_in_backward(tables, mask) & watched
        )

    def _check_not_in_backward(self, tables: TableSet, mask: int) -> int:
        """Returns `mask`, or raises `RuntimeError` if one of its tables has `in_backward=True`."""
        for early in tables.after_backward.values():
            if early & mask:
                name = tables.names(early & mask)[0]
                raise RuntimeError(f"in_backward=True would write scaled gradients into table {name!r}")
        return mask

    def _any_overflow(self, device: torch.device) -> bool:
        """Whether any rank has a gradient that is not finite."""
        grads = _gradients(self._parameters)
        for tables, mask in self._tables.items():
            move_to_current_stream(tables)
            grads += [gradient.values() for gradient in tables.pending if gradient.tables & mask]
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
        default = Ranks(startup.group_or_default(None), device)
        sets = sorted(self._tables, key=lambda each: each.members[0].name)
        for ranks in dict.fromkeys(each.ranks for each in sets) or [default]:
            found = ranks.all_reduce(found.to(ranks.device), "unscaling")
        return bool(found)


def _gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Returns this rank's values of each gradient, as dense tensors that can be changed in place."""
    grads: list[Any] = [each.grad for each in parameters if each.grad is not None]
    return [g._values() if g.is_sparse else g.to_local() if hasattr(g, "to_local") else g for g in grads]
