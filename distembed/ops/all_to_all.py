"""`all_to_all_pooled`: a standalone, differentiable all-to-all of pooled embeddings."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distembed.comm import startup
from distembed.comm.ranks import Ranks
from distembed.errors import InputError

_CALL = "all_to_all_pooled"


class _AllToAll(torch.autograd.Function):
    """An all-to-all of a flat tensor, whose backward is the all-to-all in the other direction."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ranks: Ranks, send: list[int], receive: list[int]) -> Tensor:
        ctx.back = ranks, receive, send
        return ranks.all_to_all(tensor, send, receive, _CALL)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(grad.contiguous(), *ctx.back), None, None, None


def all_to_all_pooled(
    local: Tensor,
    widths_per_rank: Sequence[int],
    batch_per_rank: Sequence[int],
    group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """Sends each rank its samples' pooled rows: TorchRec's output dist, by itself. Every rank calls it.

    The gradient is the exact adjoint; nothing is averaged.

    Args:
        local: `[sum(batch_per_rank), this rank's width]`: this rank's columns for all ranks' samples.
        widths_per_rank: How many columns each rank holds.
        batch_per_rank: How many samples each rank gets.
        group: The process group. The default is the default group, or a world of one if there is none.

    Returns:
        `[this rank's batch, sum(widths_per_rank)]`.

    Raises:
        InputError: On every rank, if the sizes are wrong on any or differ between the ranks.

    Example:
        >>> de.ops.all_to_all_pooled(torch.ones(4, 16), widths_per_rank=[16], batch_per_rank=[4]).shape
        torch.Size([4, 16])
    """
    ranks = Ranks(startup.group_or_default(group), local.device)
    widths, batches = [int(width) for width in widths_per_rank], [int(batch) for batch in batch_per_rank]
    fits = len(widths) == len(batches) == ranks.size and min(*widths, *batches) >= 0
    fits = fits and local.shape == (sum(batches), widths[ranks.rank])
    differentiable = local.requires_grad and torch.is_grad_enabled()
    signature = hash((*widths, *batches, local.element_size(), local.is_floating_point(), differentiable))
    signatures = ranks.all_gather_number(signature | 1 if fits else 0, _CALL)
    if not signatures.all() or (signatures != signatures[0]).any():
        descriptions = ranks.all_gather_json(
            f"{local.dtype} {tuple(local.shape)}, widths {widths}, batches {batches}, grad {differentiable}"
        )
        raise InputError(
            f"all_to_all_pooled on {ranks.size} ranks expected [sum of batches, own width] and the same "
            f"arguments everywhere, found "
            + "; ".join(f"rank {rank}: {text}" for rank, text in enumerate(descriptions))
        )
    batch, width = batches[ranks.rank], widths[ranks.rank]
    receive = [batch * each for each in widths]
    flat = _AllToAll.apply(local.reshape(-1), ranks, [each * width for each in batches], receive)
    return torch.cat(
        [part.view(batch, each) for part, each in zip(flat.split(receive), widths, strict=True)], 1
    )
