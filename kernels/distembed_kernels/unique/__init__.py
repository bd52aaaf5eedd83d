"""The distinct ids of each table, split among its row blocks."""

import torch
from torch import Tensor

from distembed_kernels.registry import define, implementation
from distembed_kernels.segments import check, check_bags, check_faults


def _no_runs(ids: Tensor) -> list[Tensor]:
    return [ids.new_empty(0) for _ in range(6)]


def _fake(
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    segments: Tensor,
    rows: list[int],
    blocks: Tensor,
    dtype: torch.dtype,
    faults: Tensor,
) -> tuple[Tensor, ...]:
    inverse, bounds = (ids.new_empty(shape, dtype=torch.int64) for shape in (ids.shape, blocks.shape))
    return ids.new_empty(ids.shape, dtype=dtype), inverse, bounds, *_no_runs(ids)


@define(
    "unique(Tensor ids, Tensor offsets, Tensor? weights, Tensor segments, int[] rows, Tensor blocks,"
    " ScalarType dtype, Tensor(a!) faults)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _fake,
)
def unique(
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    segments: Tensor,
    rows: list[int],  # of each table
    blocks: Tensor,  # [row blocks + 1] int64, on the CPU: where each starts among the rows of all the tables
    dtype: torch.dtype,  # of the distinct ids; int32 only if every block is shorter than 2**31
    faults: Tensor,  # its first word gains the number of bad ids and bad bags (see `segments`)
) -> tuple[Tensor, ...]:
    """Returns:

    - the distinct good ids, ordered by table and id, each counted from the start of its row block. So that
      the host need not wait for a size, they have room for all of `ids`;
    - int64 [ids], each id's place among its own table's distinct ids: -1 if it is bad, and undefined if it
      is in no bag of a segment;
    - int64 [row blocks + 1], where each block's distinct ids start;
    - what `update.sort_runs` would give for these bags with those places as their ids, as six tensors that
      are empty on a CPU. Only they depend on `weights` and on where the segments put their output.
    """
    check_bags(ids, offsets, weights)
    check_faults(faults, ids.device)
    check(segments.numpy(), [0] * len(rows), len(offsets) - 1, 2**62)
    starts = blocks.numpy()
    if starts[0] != 0 or starts[-1] != sum(rows) or (starts[1:] < starts[:-1]).any():
        raise ValueError("blocks must rise from 0 to the rows of all the tables")
    backend = implementation(__name__, ids.device)
    *results, runs = backend.unique(ids, offsets, weights, segments, rows, blocks, dtype, faults)
    return *results, *(runs or _no_runs(ids))
