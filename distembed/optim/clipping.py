"""Clipping by the norm of all gradients, tables and dense parameters together."""

from typing import Any

import torch
from torch import Tensor, nn

from distembed._torch import eager, multiply_all
from distembed.comm.ranks import Ranks
from distembed.table.gradients import check_batches, norms, scale, total_norm
from distembed.table.placeholder import Placeholder
from distembed.table.table import ShardedTable, masks_by_set
from distembed.table.table_set import TableSet

_CALL = "clip_grad_norm_"


@eager
@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """Clips the gradients of tables and dense parameters by their joint norm. Every rank calls it.

    The result is what `torch.nn.utils.clip_grad_norm_` would give in one process. On several ranks the dense
    part must be under DDP or FSDP2.

    Args:
        model: The model; not its parameters.
        max_norm: The largest norm to allow.
        norm_type: The order of the norm.
        error_if_nonfinite: Whether to raise `RuntimeError` if the norm is NaN or infinite.

    Returns:
        The norm before clipping, as a scalar tensor.

    Example:
        >>> model(batch).values().sum().backward()
        >>> de.optim.clip_grad_norm_(model, max_norm=1.0)
        tensor(8.9443)
    """
    order = float(norm_type)
    if not (max_norm >= 0 and order > 0):
        raise ValueError(f"max_norm is {max_norm} and norm_type {norm_type}, expected positive numbers")
    tables, parameters = _tables_and_parameters(model)
    if early := [table.name for table in tables if table.set.after_backward and table.steps_in_backward]:
        raise RuntimeError(
            f"tables {early} were already updated by in_backward=True, so they cannot be clipped"
        )
    check_batches(masks := masks_by_set(tables))
    groups: dict[Ranks, list[TableSet]] = {}
    for each in masks:
        groups.setdefault(each.ranks, []).append(each)
    dense = [each.grad for each in parameters if each.grad is not None]
    device = tables[0].ranks.device if tables else dense[0].device if dense else torch.device("cpu")

    dense_norms = _dense_norms(dense, order, device)
    total = total_norm(dense_norms, order, device) if dense_norms else None
    for ranks, members in groups.items():
        found = [vector for each in members for vector in norms(each, masks[each], order)]
        mine = total_norm(found, order, ranks.device)
        if ranks.size == 1:
            total = mine if total is None else total_norm([total.to(ranks.device), mine], order, device)
            continue
        mine = mine / ranks.size  # table gradients are sums over ranks, and DDP averages
        if len(groups) == 1 and not parameters:
            total = total_norm([ranks.all_gather(mine.view(1), _CALL, [1] * ranks.size)], order, device)
            continue
        pair = torch.stack([mine, mine.new_zeros(()) if total is None else total.to(ranks.device)])
        pairs = ranks.all_gather(pair, _CALL, [2] * ranks.size).view(-1, 2)
        # One dense norm for all the ranks, so that all clip alike.
        total = total_norm([pairs[:, 0], pairs[:, 1].max()], order, device)
    total = torch.zeros((), device=device) if total is None else total
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"the gradients' norm is {float(total)}, so they cannot be clipped")

    factor = torch.div(max_norm, total + 1e-6).clamp_(max=1.0)
    for each, mask in masks.items():
        scale(each, mask, factor.to(each.device))
    by_device: dict[torch.device, list[Tensor]] = {}
    for grad in dense:
        by_device.setdefault(grad.device, []).append(grad.to_local() if hasattr(grad, "to_local") else grad)
    for where, grads in by_device.items():
        multiply_all(grads, factor.to(where))
    return total


def _dense_norms(grads: list[Tensor], order: float, device: torch.device) -> list[Tensor]:
    """Returns up to two norms: that of the gradients that FSDP2 shards, and that of the other gradients."""
    split = [grad for grad in grads if hasattr(grad, "full_tensor")]
    whole = [g.coalesce().values() if g.is_sparse else g for g in grads if not hasattr(g, "full_tensor")]
    found: list[Any] = [nn.utils.get_total_norm(each, order) for each in (split, whole) if each]
    return [(n.full_tensor() if hasattr(n, "full_tensor") else n).to(device, torch.float32) for n in found]


def _tables_and_parameters(model: nn.Module) -> tuple[list[ShardedTable], list[nn.Parameter]]:
    """Returns the model's sharded tables and its dense parameters."""
    every = list(model.parameters())
    tables = [each.table for each in every if isinstance(each, Placeholder)]
    return tables, [each for each in every if not isinstance(each, Placeholder) and each.numel()]
