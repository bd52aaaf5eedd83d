"""Clipping by the norm of all gradients, tables and dense parameters together."""

import torch
from torch import Tensor, nn

from distembed.engine.eager import eager
from distembed.engine.handle import find_handles
from distembed.engine.ranks import Ranks
from distembed.engine.table import ShardedTable
from distembed.optim.gradients import records_of, scale_gradients, sum_rows, summed_values, with_gradients


@eager
@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_` as one process would compute it. Returns the norm before clipping.

    A collective. The dense part is expected under DDP or FSDP2.
    """
    order = float(norm_type)
    if not (max_norm >= 0 and order > 0):
        raise ValueError(f"max_norm is {max_norm} and norm_type {norm_type}, expected positive numbers")
    tables = [handle.table for handle in find_handles(model).values()]
    if early := [table.name for table in tables if table.after_backward]:
        raise RuntimeError(
            f"tables {early} were already updated by in_backward=True, so they cannot be clipped"
        )
    groups: dict[Ranks, list[ShardedTable]] = {table.ranks: [] for table in tables}
    groups |= with_gradients(tables)
    dense = [each.grad for each in model.parameters() if each.grad is not None and each.numel()]
    device = tables[0].ranks.device if tables else dense[0].device if dense else torch.device("cpu")

    def norm(tensors: list[Tensor]) -> Tensor:
        total = nn.utils.get_total_norm([tensor for tensor in tensors if tensor.numel()], order)
        return (total.full_tensor() if hasattr(total, "full_tensor") else total).to(device, torch.float32)

    split = [grad for grad in dense if hasattr(grad, "full_tensor")]
    whole = [
        grad.coalesce().values() if grad.is_sparse else grad
        for grad in dense
        if not hasattr(grad, "full_tensor")
    ]
    total = norm([norm(split), norm(whole)])
    for ranks, members in groups.items():
        sum_rows(members)  # the norm of a row's gradient is not the sum of its terms' norms
        counted = {table.name for table in members if ranks.rank == 0 or not table.placement.replicated}
        rows = [
            values
            for record, names in records_of(members).items()
            for shard, values in summed_values(record).items()
            if shard.table in names and shard.table in counted
        ]
        mine = torch.stack([total, norm(rows) / ranks.size]).to(ranks.device)
        norms = torch.stack(ranks.all_gather(mine, [2] * ranks.size))
        total = norm([norms[:, 0].max(), norms[:, 1]])  # one dense norm for all, so all clip alike
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"the gradients' norm is {float(total)}, so they cannot be clipped")

    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for ranks, members in groups.items():
        scale_gradients(members, factor.to(ranks.device))
    for grad in dense:
        (grad.to_local() if hasattr(grad, "to_local") else grad).mul_(factor.to(grad.device))
    return total
