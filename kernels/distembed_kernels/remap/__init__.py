"""Maps the ids of pruned or exported dynamic tables to their compacted rows; -1 means no row. Here a *run* is
a range of bags that use one table's part of `maps`, and a *fault* is an out-of-range id or offset.

`runs` [runs, 5] is CPU int64. Each run sends the ids of `BAGS` bags from `FIRST_BAG` through the `SIZE`
entries of `maps` from `START`; where `SIZE` is 0 they stay as they are. An id outside `[0, LIMIT)` is a fault
and becomes -1; where `LIMIT` is 0 any id is good. A run whose ends are not within
`0 <= start <= stop <= len(ids)` is one fault. Runs share no bags; ids that none covers are uninitialised.
"""

import torch
from torch import Tensor

from distembed_kernels.registry import define, implementation
from distembed_kernels.segments import INDEX_DTYPES, check_bags

FIRST_BAG, BAGS, START, SIZE, LIMIT = range(5)
MAX_SLOTS = 2**32  # of one hash table


def _fake(ids: Tensor, offsets: Tensor, maps: Tensor, runs: Tensor) -> tuple[Tensor, Tensor]:
    """Returns empty outputs with the shapes and dtypes of the remapping ops', for tracing."""
    return torch.empty_like(ids), ids.new_empty(1, dtype=torch.int64)


def _check_arguments(ids: Tensor, offsets: Tensor, maps: Tensor, runs: Tensor) -> None:
    """Raises `ValueError` unless the tensors are well formed, and each run is within the bags and `maps`."""
    check_bags(ids, offsets)
    if maps.dtype not in INDEX_DTYPES or maps.device != ids.device or not maps.is_contiguous():
        raise ValueError(f"maps must be contiguous int32 or int64 on {ids.device}")
    if runs.dtype != torch.int64 or runs.shape[1:] != (5,) or not runs.is_contiguous():
        raise ValueError("runs must be contiguous int64 [runs, 5]")
    first, count, start, size, limit = columns = runs.numpy().T
    if (columns < 0).any() or (first + count >= len(offsets)).any() or (start + size > len(maps)).any():
        raise ValueError("a run lies outside its bags or its maps")
    if (size >= MAX_SLOTS if maps.dim() == 2 else (size > 0) & (limit != size)).any():
        raise ValueError("an array needs an entry per id, and a hash table fewer than 2**32 slots")


@define("remap_array(Tensor ids, Tensor offsets, Tensor maps, Tensor runs) -> (Tensor, Tensor)", _fake)
def remap_array(ids: Tensor, offsets: Tensor, maps: Tensor, runs: Tensor) -> tuple[Tensor, Tensor]:
    """Maps ids to compacted rows through the array `maps` [entries], which holds each id's row or -1. Returns
    the rows, like `ids`, and the number of faults, int64 [1].
    """
    if maps.dim() != 1:
        raise ValueError(f"the array has shape {tuple(maps.shape)}, expected a vector")
    _check_arguments(ids, offsets, maps, runs)
    return implementation(__name__, ids.device).remap(ids, offsets, maps, runs)


@define("remap_hash(Tensor ids, Tensor offsets, Tensor maps, Tensor runs) -> (Tensor, Tensor)", _fake)
def remap_hash(ids: Tensor, offsets: Tensor, maps: Tensor, runs: Tensor) -> tuple[Tensor, Tensor]:
    """Maps ids to compacted rows through the hash tables in `maps` [slots, 2], which `hashing.insert` filled.
    Returns the rows, with -1 for an absent id, and the number of faults, int64 [1].
    """
    if maps.shape[1:] != (2,):
        raise ValueError(f"the hash table has shape {tuple(maps.shape)}, expected [slots, 2]")
    _check_arguments(ids, offsets, maps, runs)
    return implementation(__name__, ids.device).remap(ids, offsets, maps, runs)
