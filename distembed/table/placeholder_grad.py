"""`weight.grad` of a sharded table: a handle through which torch's utilities reach its pending gradient.

No table-sized gradient exists, so the handle has no values. It answers what clearing, clipping, averaging and
logging need, for the gradient that `step()` will apply, and refuses everything else.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from distembed._torch import as_plain_tensors, pytree, register_for_foreach
from distembed.table.gradients import check_batches, merge_for_update, norms, scale, total_norm
from distembed.table.table import ShardedTable, masks_by_set

_SAME_GRADIENT = frozenset("data detach detach_ requires_grad_ contiguous view reshape flatten float".split())
_METADATA = frozenset(
    "shape size dim ndim numel nelement stride dtype device layout is_cpu is_cuda is_meta is_sparse is_leaf "
    "is_complex is_floating_point is_contiguous element_size requires_grad grad_fn __len__".split()
)
_NORMS = frozenset(["norm", "linalg_norm", "linalg_vector_norm"])
_SCALINGS = {"mul_": 1, "__imul__": 1, "div_": -1, "__itruediv__": -1, "__idiv__": -1}  # the factor's power


class PendingGrad(Tensor):
    """The `grad` of a placeholder. It has no values, and stands for the table's pending gradient."""

    table: ShardedTable

    @classmethod
    def of(cls, table: ShardedTable, like: Tensor) -> "PendingGrad":
        """Returns a handle with no values on the table's pending gradient, shaped as `like` is."""
        grad = torch.empty_like(like).as_subclass(cls)
        grad.table = table
        return grad

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Pending gradient of the sharded table {self.table.name!r}"

    def refuse(self, action: str) -> NoReturn:
        """Raises `RuntimeError`, saying that the table's `grad` "cannot be used in {action}"."""
        raise RuntimeError(
            f"table {self.table.name!r} is sharded, so its `grad` has no values and cannot be used in "
            f"{action}. It can be cleared, scaled by a number, or asked for its norm. To leave the tables "
            "out, skip the parameters whose numel() is 0; for loss scaling, use distembed.optim.GradScaler"
        )

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Iterable[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = function_name(func), kwargs or {}
        if name.startswith("_foreach_"):
            return _for_each(func, name.removeprefix("_foreach_"), args, kwargs)
        with as_plain_tensors():
            if args and isinstance(args[0], PendingGrad):
                return _run_on_grad(func, name, args[0], args[1:], kwargs)
            next(each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, cls)).refuse(name)


register_for_foreach(PendingGrad)


def function_name(func: Any) -> str:
    """Returns the name of a torch function, or of the attribute that it reads."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", "") if name == "__get__" else name


def _run_on_grad(func: Any, name: str, grad: PendingGrad, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Applies `func` to the table's pending gradient if it inspects, measures, scales, zeroes or all-reduces
    that. Any other function raises `RuntimeError`."""
    table = grad.table
    if name in _METADATA:
        return func(grad, *args, **kwargs)
    if name in _SAME_GRADIENT or (
        name in ("to", "cpu") and func(grad, *args, **kwargs).device == grad.device
    ):
        return grad
    if name in _NORMS and kwargs.get("dim") is None and len(args) <= 1:
        order = args[0] if args else kwargs.get("p", kwargs.get("ord"))
        return _table_norms([grad], 2 if order in (None, "fro") else order)[0]
    if name in ("isfinite", "isnan", "isinf"):  # of the largest item, which NaN and infinity both become
        return func(_table_norms([grad], torch.inf)[0].view(1))
    if name in _SCALINGS and not kwargs:
        _scale([grad], args[0] if _SCALINGS[name] > 0 else 1 / args[0])
    elif name == "zero_":
        table.set.drop_gradients(table.bit)
    elif name == "all_reduce":  # every rank has the average already
        operation, group = kwargs.get("op", dist.ReduceOp.SUM), kwargs.get("group")
        if dist.get_world_size(group) != table.ranks.size:
            grad.refuse("all_reduce over other ranks than the table's")
        if operation == dist.ReduceOp.SUM:
            _scale([grad], table.ranks.size)
        elif operation != dist.ReduceOp.AVG:
            grad.refuse(f"all_reduce by {operation}")
        return func(grad.new_empty(0), *args, **kwargs)
    else:
        grad.refuse(name)
    return grad


def _for_each(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs `_foreach_norm`, `mul_`, `div_` or `zero_` on a mix of dense gradients and `PendingGrad`s. Any
    other `_foreach_` function raises `RuntimeError`.

    Optimizers that share a placeholder list it twice, but its gradient must count and be scaled once.
    """
    tensors, *rest = args
    every = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, PendingGrad)]
    grads = list({each.table: each for each in tensors if isinstance(each, PendingGrad)}.values())
    if name not in ("norm", "mul_", "div_", "zero_") or any(isinstance(each, list | tuple) for each in rest):
        every[0].refuse(f"_foreach_{name}")
    dense = [each for each in tensors if not isinstance(each, PendingGrad)]
    results = func(dense, *rest, **kwargs) if dense else ()
    if name == "norm":
        found = _table_norms(grads, rest[0] if rest else kwargs.get("ord", 2))
        by_table, others = dict(zip((each.table for each in grads), found, strict=True)), iter(results)
        nothing = torch.zeros_like(found[0])
        return [
            by_table.pop(each.table, nothing) if isinstance(each, PendingGrad) else next(others)
            for each in tensors
        ]
    if name == "zero_":
        for tables, mask in masks_by_set([each.table for each in grads]).items():
            tables.drop_gradients(mask)
    else:
        _scale(grads, rest[0] if name == "mul_" else 1 / rest[0])
    return tensors


def _table_norms(grads: Sequence[PendingGrad], order: Any) -> list[Tensor]:
    """Returns the norm of each table's whole gradient, as averaged over ranks. A collective."""
    if not (isinstance(order, int | float) and order > 0):
        grads[0].refuse(f"a norm of order {order!r}")
    check_batches(masks := masks_by_set([grad.table for grad in grads]))
    found: dict[ShardedTable, Tensor] = {}
    for tables in masks:
        merge_for_update(tables, tables.pending_mask(), sort=True)  # once, and not for each table
        members = [grad.table for grad in grads if grad.table.set is tables]
        own = torch.stack(
            [total_norm(norms(tables, each.bit, order), order, tables.device) for each in members]
        )
        ranks = tables.ranks
        every = ranks.all_gather(own, "the norms of table gradients", [len(own)] * ranks.size)
        whole = torch.linalg.vector_norm(every.view(ranks.size, -1), order, 0) / ranks.size
        found |= zip(members, whole, strict=True)
    return [found[grad.table] for grad in grads]


def _scale(grads: Sequence[PendingGrad], factor: Any) -> None:
    """Multiplies the tables' pending gradients by a number, or by a tensor of one value."""
    if isinstance(factor, Tensor):
        if factor.numel() != 1:
            grads[0].refuse("a product with a tensor of several values")
        factor = (factor.full_tensor() if hasattr(factor, "full_tensor") else factor).detach().reshape(())
    if early := [grad.table.name for grad in grads if grad.table.steps_in_backward]:
        raise RuntimeError(
            f"tables {early} were already updated by in_backward=True, so they cannot be clipped"
        )
    check_batches(masks := masks_by_set([grad.table for grad in grads]))
    for tables, mask in masks.items():
        scale(tables, mask, factor)
