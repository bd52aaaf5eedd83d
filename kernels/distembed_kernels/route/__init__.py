"""Splits bags among the shards that hold their rows.

A *fan* is a run of input bags whose table is cut into row ranges. Each range is a *piece*, which gets a copy
of every bag of the fan with only the ids in its range, renumbered from the range's start and in their order.
Several fans may read the same bags (one per column block), and a fan of one piece just checks and copies.
"""

import torch
from torch import Tensor

from distembed_kernels.registry import define, implementation
from distembed_kernels.segments import check_bags

FIRST_BAG, BAGS, FIRST_PIECE, PIECES = range(4)  # columns of `fans`
ROW_START, ROW_STOP, OUT_BAG = range(3)  # columns of `pieces`


def _fake(
    ids: Tensor, offsets: Tensor, fans: Tensor, pieces: Tensor, bags: int, dtype: torch.dtype, trace: bool
) -> tuple[Tensor, ...]:
    count = torch.library.get_ctx().new_dynamic_size()
    return (
        ids.new_empty(count, dtype=dtype),
        ids.new_empty(bags + 1, dtype=torch.int64),
        ids.new_empty(count if trace else 0, dtype=torch.int64),
        ids.new_empty(1, dtype=torch.int64),
    )


@define(
    "route(Tensor ids, Tensor offsets, Tensor fans, Tensor pieces, SymInt bags, ScalarType dtype, bool trace)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _fake,
)
def route(
    ids: Tensor,
    offsets: Tensor,
    fans: Tensor,  # [fans, 4] int64, on the CPU
    pieces: Tensor,  # [pieces, 3] int64, on the CPU; a fan's ranges ascend without gaps from row 0
    bags: int,  # output bags; a piece fills `BAGS` of them from `OUT_BAG`, and each is filled once
    dtype: torch.dtype,  # of the routed ids; int32 only if every range is shorter than 2**31
    trace: bool,
) -> tuple[Tensor, ...]:
    """Returns the routed ids; their int64 offsets [bags + 1]; with `trace`, each one's int64 position in
    `ids`; and the number of bad ids and bad bags (see `segments`), counted once per fan. Those are left out.
    """
    check_bags(ids, offsets)
    fan, piece = fans.numpy(), pieces.numpy()
    if (
        (fan < 0).any()
        or (piece < 0).any()
        or (fan[:, FIRST_BAG] + fan[:, BAGS] >= len(offsets)).any()
        or (fan[:, PIECES] < 1).any()
        or (fan[:, FIRST_PIECE] != fan[:, PIECES].cumsum() - fan[:, PIECES]).any()
        or fan[:, PIECES].sum() != len(piece)
        or (piece[:, OUT_BAG] + fan[:, BAGS].repeat(fan[:, PIECES]) > bags).any()
    ):
        raise ValueError("fans must list the pieces in order and stay within the bags")
    return implementation(__name__, ids.device).route(ids, offsets, fans, pieces, bags, dtype, trace)
