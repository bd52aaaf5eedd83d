"""Collectives built on `Ranks`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from distembed.comm import startup
from distembed.engine.ranks import Ranks, as_bytes
from distembed.errors import InputError


def start_packed(
    ranks: Ranks, parts: Sequence[Tensor], send: np.ndarray, receive: np.ndarray
) -> Callable[[], list[Tensor]]:
    """One all-to-all for several flat tensors. `send` and `receive` count items, [ranks, parts]."""
    if ranks.size == 1:
        return lambda: list(parts)
    items = np.array([part.element_size() for part in parts])
    send, receive, dtypes = send * items, receive * items, [part.dtype for part in parts]
    pieces = [as_bytes(part).split_with_sizes(send[:, p].tolist()) for p, part in enumerate(parts)]
    packed = torch.cat([piece for for_rank in zip(*pieces, strict=True) for piece in for_rank])
    wait = ranks.start_all_to_all(packed, send.sum(1).tolist(), receive.sum(1).tolist())

    def unpack() -> list[Tensor]:
        arrived = wait().split_with_sizes(receive.ravel().tolist())
        return [torch.cat(arrived[p :: len(dtypes)]).view(dtype) for p, dtype in enumerate(dtypes)]

    return unpack


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ranks: Ranks, send: list[int], receive: list[int]) -> Tensor:
        ctx.back = ranks, receive, send
        return ranks.all_to_all(tensor, send, receive)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(grad.contiguous(), *ctx.back), None, None, None


def all_to_all_pooled(
    local: Tensor,
    widths_per_rank: Sequence[int],
    batch_per_rank: Sequence[int],
    group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """`[sum(batch_per_rank), my width]` in, `[my batch, sum(widths_per_rank)]` out.

    The gradient is the exact adjoint; nothing is averaged. Wrong sizes on any rank raise on all.
    """
    ranks = Ranks(startup.or_default(group), local.device)
    widths, batches = [int(width) for width in widths_per_rank], [int(batch) for batch in batch_per_rank]
    fits = len(widths) == len(batches) == ranks.size and min(*widths, *batches) >= 0
    fits = fits and local.shape == (sum(batches), widths[ranks.rank])
    differentiable = local.requires_grad and torch.is_grad_enabled()
    claim = hash((*widths, *batches, local.element_size(), local.is_floating_point(), differentiable))
    claims = ranks.transpose(np.tile(np.array([fits, claim], np.int64), (ranks.size, 1)))
    if not claims[:, 0].all() or (claims[:, 1] != claim).any():
        told = ranks.all_gather_json(
            f"{local.dtype} {tuple(local.shape)}, widths {widths}, batches {batches}, grad {differentiable}"
        )
        raise InputError(
            f"all_to_all_pooled on {ranks.size} ranks expected [sum of batches, own width] and the same "
            f"arguments everywhere, found "
            + "; ".join(f"rank {rank}: {text}" for rank, text in enumerate(told))
        )
    batch, width = batches[ranks.rank], widths[ranks.rank]
    receive = [batch * each for each in widths]
    flat = _AllToAll.apply(local.reshape(-1), ranks, [each * width for each in batches], receive)
    return torch.cat(
        [part.view(batch, each) for part, each in zip(flat.split(receive), widths, strict=True)], 1
    )
