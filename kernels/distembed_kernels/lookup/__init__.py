"""Pooled lookup in many tables at once. A sequence lookup is a bag per id."""

from collections.abc import Sequence

import torch
from torch import Tensor

from distembed_kernels.memory import allocate, scratch
from distembed_kernels.registry import define, implementation
from distembed_kernels.segments import check_bags


def _fake(
    tables: Sequence[Tensor],
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    segments: Tensor,
    size: int,
) -> tuple[Tensor, Tensor]:
    return ids.new_empty(size, dtype=torch.float32), ids.new_empty(1, dtype=torch.int64)


@define(
    "lookup(Tensor[] tables, Tensor ids, Tensor offsets, Tensor? weights, Tensor segments, SymInt size)"
    " -> (Tensor, Tensor)",
    _fake,
)
def lookup(
    tables: Sequence[Tensor],
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    segments: Tensor,
    size: int,
    reuse_memory: bool = False,  # not in the schema; for an output that the user never gets
) -> tuple[Tensor, Tensor]:
    """Returns the pooled rows, float32 [size], and the number of bad ids and bad bags, int64 [1].

    See `segments` for the arguments. Output that no segment covers is left uninitialised.
    """
    check_bags(ids, offsets, weights)
    out = (scratch if reuse_memory else allocate)(size, torch.float32, ids.device)
    return out, implementation(__name__, ids.device).lookup(tables, ids, offsets, weights, segments, out)
