"""A sharded table's *placeholder*: an empty parameter that stands for its `weight`, and raises if an
operation needs the rows. A *fill* is an in-place initialiser, such as `nn.init.normal_`.

It can be inspected, frozen, and handed to DDP and torch's optimizers. Its `grad` stands for the table's
pending gradient. It reports every change to the `TableSet`, so a step never has to look at it.
"""

import sys
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from distembed._torch import (
    as_plain_tensors,
    calling_optimizer,
    inside_optimizer_step,
    pytree,
    register_for_foreach,
)
from distembed.table import fills
from distembed.table.dense_optimizers import watch_dense_optimizer
from distembed.table.placeholder_grad import PendingGrad, function_name
from distembed.table.table import ShardedTable, masks_by_set

_WRITE = (
    "set rows with distembed.write_rows; to set or average whole tables, use distembed.full_state_dict and "
    "distembed.load_full_state_dict"
)
_READ = (
    "look rows up through the collection or with distembed.read_rows, or get the whole table from "
    "distembed.full_state_dict"
)
_PENALISE = f"{_READ}; for a penalty, give the table's optimizer a weight_decay"
_HOOK = (
    "skip the parameters whose numel() is 0, or register the hook on the collection's output; to measure or "
    "scale the table's `grad`, use register_post_accumulate_grad_hook"
)

# The results of these stand for the table as much as the parameter does.
_VIEWS = frozenset(
    "T mT t transpose permute view view_as expand_as reshape flatten contiguous data detach clone "
    "to cpu cuda float double half bfloat16 __getitem__".split()
)
_ARITHMETIC = frozenset("mul div add sub neg clamp normalize __rmul__".split())
# These need the table's values. A sum or a norm is allowed, since it may be for a log of all parameters.
_NEED_ROWS = frozenset(
    "matmul __matmul__ __rmatmul__ mm bmm addmm mv inner einsum tensordot linear cdist cosine_similarity "
    "embedding embedding_bag index_select gather take isclose allclose".split()
)
_GET_GRAD = Tensor.grad.__get__  # type: ignore[union-attr]
_GET_IS_LEAF = Tensor.is_leaf.__get__  # type: ignore[attr-defined]
_CHANGE_NO_VALUE = frozenset(["requires_grad_", "detach_", "share_memory_"])
_IN_PLACE = frozenset(["__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"])


class NoRows(Tensor):
    """A tensor that stands for a sharded table: its placeholder, or a view, copy or statistic of that."""

    placeholder: "Placeholder"
    computed = False  # arithmetic made it, so assigning it to the placeholder would mean a write
    whole = False  # it is the placeholder, or its `data`
    copied_at = 0  # the version of the table's set, unless it is `whole`

    def refuse(self, action: str, advice: str) -> NoReturn:
        """Raises `RuntimeError`, saying that the placeholder "cannot be {action}; {advice}"."""
        raise RuntimeError(
            f"table {self.placeholder.table.name!r} is sharded, and its `weight` is a placeholder with no "
            f"rows, so it cannot be {action}; {advice}"
        )

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Iterable[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with as_plain_tensors():
            if torch.compiler.is_compiling():
                return func(*args, **kwargs)
            if func == _GET_GRAD and isinstance(args[0], Placeholder):
                return args[0].visible_grad(sys._getframe(1))
            if func == _GET_IS_LEAF and (caller := calling_optimizer(sys._getframe(1))) is not None:
                watch_dense_optimizer(caller[0])  # `add_param_group` is checking its parameters
            own = args[0] if args else kwargs.get("tensor")
            if isinstance(own, NoRows) and own.whole and own.placeholder.takes_fills:
                answer = own.placeholder.intercept_fill(func, args, kwargs, sys._getframe(1))
                if answer is not NotImplemented:
                    return answer
            return _run_checked(func, args, kwargs)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        with as_plain_tensors():
            return self.detach().clone().__reduce_ex__(protocol)


class Placeholder(NoRows, nn.Parameter):
    """The `weight` of a sharded table: a parameter of shape `[0, width]` that leads to its `table`."""

    table: ShardedTable
    whole = True
    takes_fills = False
    _padding_idx: int | None = None

    @classmethod
    def of(cls, table: ShardedTable, empty: Tensor, requires_grad: bool) -> "Placeholder":
        """Makes the parameter that stands in for a sharded table's `weight`, from an empty tensor."""
        placeholder: Any = cls(empty, requires_grad)
        placeholder.table = table
        return placeholder

    @property
    def placeholder(self) -> "Placeholder":  # type: ignore[override]
        return self

    def accept_fills(self, padding_idx: int | None) -> None:
        """Makes later fills of this parameter, such as `nn.init.normal_`, initialise the sharded table."""
        self.takes_fills, self._padding_idx = True, padding_idx

    def intercept_fill(self, func: Any, args: Any, kwargs: dict[str, Any], caller: FrameType) -> Any:
        """Applies `func` to the table if it fills all rows or one row; otherwise returns `NotImplemented`."""
        table = self.table
        shape = table.placement.rows, table.placement.columns

        def fill_for(row: int) -> Callable[[float], None] | None:
            """Returns a function that fills this row with a number, or None if the row cannot be filled."""
            if table.dynamic:
                return fills.check_padding_fill if row == self._padding_idx else None
            return partial(fills.fill_row, table, row % shape[0]) if -shape[0] <= row < shape[0] else None

        answer = fills.intercept_fill(func, args, kwargs, caller, shape, partial(fills.refill, table))
        return (
            fills.intercept_row_access(function_name(func), args, fill_for)
            if answer is NotImplemented
            else answer
        )

    def sync_requires_grad(self) -> None:
        """Copies `requires_grad` to the table's bit in `TableSet.trainable`."""
        tables, bit = self.table.set, self.table.bit
        with as_plain_tensors():
            tables.trainable = tables.trainable & ~bit | bit * self.requires_grad

    def visible_grad(self, reader: FrameType) -> PendingGrad | None:
        """Returns `weight.grad` as the code in the frame `reader` should see it: a `PendingGrad` or None.

        A dense optimizer that was given all of a model's parameters must not step the table, so it gets None.
        So does its `zero_grad` after its step, which leaves the gradient for the table's own optimizer.
        """
        table = self.table
        pending = [each for each in table.set.pending if each.tables & table.bit]
        if not pending and not (table.steps_in_backward and self.requires_grad):
            return None
        if (caller := calling_optimizer(reader)) is not None:
            if caller[1] != "zero_grad":
                for gradient in pending:
                    gradient.dense_has_stepped = True
            if not pending or pending[-1].dense_has_stepped:
                return None
        return PendingGrad.of(table, self)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Placeholder of the sharded table {self.table.name!r}, requires_grad={self.requires_grad}"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Placeholder":
        table = deepcopy(self.table, memo)
        return memo.setdefault(id(self), self.of(table, self.new_empty(self.shape), self.requires_grad))


register_for_foreach(Placeholder)


def _run_checked(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs a torch function on a `NoRows`. Raises `RuntimeError` if it would read or write rows."""
    name = function_name(func)
    if name == "__set__":
        name = f"assignment to {func.__self__.__name__}"
    if args and isinstance(own := args[0], Placeholder):
        if name == "assignment to grad":
            return _assign_grad(own.table, args[1])
        if name in ("assignment to requires_grad", "requires_grad_", "detach_"):
            result = func(*args, **kwargs)
            own.sync_requires_grad()
            return result
        if name == "register_hook":
            own.refuse("given a hook by register_hook", _HOOK)
        own.table.set.has_hooks |= name == "register_post_accumulate_grad_hook"
    _check_writes(name, args, kwargs)
    given = _placeholders((args, kwargs))
    if func is torch.autograd.grad or func is torch.autograd.backward:
        return _run_backward(func, args, kwargs)
    if not given or name in ("backward", "grad"):
        return func(*args, **kwargs)
    if name in _NEED_ROWS:
        given[0].refuse(f"read by {name}", _READ)
    try:
        result = func(*args, **kwargs)
    except (RuntimeError, IndexError):  # torch's own message would be about a size of 0
        given[0].refuse(f"used in {name}", _READ)
    if not isinstance(result, Tensor) or isinstance(result, NoRows):
        return result
    return _guard_result(result, name, given[0], is_first_argument=bool(args) and args[0] is given[0])


def _assign_grad(table: ShardedTable, grad: Any) -> None:
    """Handles `weight.grad = grad`. The table's own `PendingGrad` changes nothing, and another or a cleared
    one raises `RuntimeError`. Any other value drops the pending gradient."""
    if not isinstance(grad, PendingGrad):
        table.set.drop_gradients(table.bit)
    elif grad.table is not table or not (table.set.pending_mask() & table.bit or table.steps_in_backward):
        grad.refuse("an assignment, to another table or after it was cleared")


def _run_backward(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs `func`, which is `autograd.backward` or `autograd.grad`, where its inputs may be placeholders.

    `backward` gets their `TableSet.anchor` as a further input, since autograd reaches a lookup only through
    that leaf. `grad` raises `RuntimeError` for a placeholder.
    """
    if func is torch.autograd.grad:
        if given := _placeholders(args[1]):
            advice = "leave out the parameters whose numel() is 0; to train the table, call backward"
            given[0].refuse("given a gradient by torch.autograd.grad", advice)
        return func(*args, **kwargs)
    inputs = tuple(kwargs.get("inputs") or ())
    if not (masks := masks_by_set([each.table for each in inputs if isinstance(each, Placeholder)])):
        return func(*args, **kwargs)
    try:
        for tables, mask in masks.items():
            tables.requested = mask
        return func(*args, **kwargs | {"inputs": (*inputs, *(tables.anchor for tables in masks))})
    finally:
        for tables in masks:
            tables.requested = 0


def _guard_result(result: Tensor, name: str, source: NoRows, is_first_argument: bool) -> Tensor:
    """Returns the `result` of the function `name` on `source`, as a `NoRows` if it is a view, copy or
    statistic of the table. A loss that depends on it, such as an L2 penalty, raises `RuntimeError` in
    backward."""
    if result.grad_fn is not None and result.numel() and source.requires_grad and not source.numel():

        def refuse_penalty(grad: Tensor | None) -> None:
            """Raises if a nonzero gradient reaches this result, since it could not reach the table's rows."""
            if grad is not None and grad.any():  # zero times a sum is how a loss keeps DDP content
                source.refuse(f"part of a loss through {name}", _PENALISE)

        result.register_hook(refuse_penalty)
    is_view = is_first_argument and name in _VIEWS
    is_statistic = (
        is_first_argument and not source.numel() and result.dim() == 0 and result.is_floating_point()
    )
    if name.startswith("new_") or name.endswith("_like"):
        return result
    is_scaled = is_first_argument and name in _ARITHMETIC and not inside_optimizer_step()
    if not (is_view or is_statistic or (not result.numel() and (is_scaled or result.grad_fn is not None))):
        return result
    guarded = result.as_subclass(NoRows)
    guarded.placeholder, guarded.computed = source.placeholder, source.computed or not is_view
    guarded.whole = source.whole and is_first_argument and name in fills.WHOLE_VIEWS
    guarded.copied_at = source.placeholder.table.set.version if source.whole else source.copied_at
    return guarded


def _is_current_copy(value: Any, target: NoRows) -> bool:
    """Whether `value` is a view, cast or copy of `target`'s placeholder, made since the rows last changed."""
    table = target.placeholder.table
    if not isinstance(value, NoRows) or value.computed or value.placeholder.table is not table:
        return False
    return value.whole or value.copied_at == table.set.version


def _check_writes(name: str, args: Any, kwargs: dict[str, Any]) -> None:
    """Raises `RuntimeError` if the torch function `name` would write to a placeholder."""
    if name == "assignment to data":
        in_place = isinstance(args[0], NoRows) and not _is_current_copy(args[1], args[0])
    else:
        in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
    changed = (args[:1], kwargs.get("tensor")) if in_place and name not in _CHANGE_NO_VALUE else ()
    for target in _placeholders((changed, kwargs.get("out"))):
        if not (target.numel() or inside_optimizer_step()):  # LBFGS adds to every parameter
            target.refuse(f"changed by {name}", _WRITE)


def _placeholders(values: Any) -> list[NoRows]:
    """Returns the `NoRows` tensors in a pytree."""
    return [each for each in pytree.tree_leaves(values) if isinstance(each, NoRows)]
