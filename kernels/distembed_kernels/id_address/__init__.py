"""Stand-ins for a dynamic table's raw ids, which the ops for fixed tables can route and deduplicate.

An id's *address* is its row block times `BLOCK_SIZE`, plus its position in the batch. So the table looks like
a fixed one with that many rows to a block, and a routed id says where to find the raw one.
"""

import torch
from torch import Tensor

from distembed_kernels.registry import define, implementation
from distembed_kernels.segments import check, check_bags, check_indices

BLOCK_SIZE = 2**31 - 1
BUCKETS, FIRST_BLOCK, BLOCKS = range(3)  # columns of `tables`; a fixed table has no buckets


def _like_ids(ids: Tensor, *_: object) -> Tensor:
    return ids.new_empty(ids.shape, dtype=torch.int64)


@define("first_positions(Tensor ids) -> Tensor", _like_ids)
def first_positions(ids: Tensor) -> Tensor:
    """Int64: where each id first occurs."""
    check_indices("ids", ids, ids.device)
    return implementation(__name__, ids.device).first_positions(ids)


@define(
    "addresses(Tensor ids, Tensor offsets, Tensor segments, Tensor tables, Tensor first_buckets,"
    " bool distinct) -> Tensor",
    _like_ids,
)
def addresses(
    ids: Tensor,
    offsets: Tensor,
    segments: Tensor,
    tables: Tensor,  # [tables, 3] int64, on the CPU
    first_buckets: Tensor,  # [row blocks] int64, on the CPU; a table's rise from 0
    distinct: bool,  # whether equal ids get equal addresses, by their first position
) -> Tensor:
    """Int64 `ids`, with each dynamic table's replaced by their addresses."""
    check_bags(ids, offsets)
    check(segments.numpy(), [0] * len(tables), len(offsets) - 1, 2**62)
    lines = tables.numpy()
    if (lines < 0).any() or (lines[:, FIRST_BLOCK] + lines[:, BLOCKS].clip(1) > len(first_buckets)).any():
        raise ValueError("a table's row blocks must lie within first_buckets")
    if len(ids) > BLOCK_SIZE:
        raise OverflowError(f"a dynamic table takes at most {BLOCK_SIZE} ids in one call")
    backend = implementation(__name__, ids.device)
    positions = backend.first_positions(ids) if distinct else None
    return backend.addresses(ids, offsets, segments, tables, first_buckets, positions)
