"""Index remapping with FBGEMM's arguments: `offsets` holds the same number of bags for each table."""

from typing import Any

import torch
from torch import Tensor

from distembed.errors import InputError
from distembed.inference.checks import assert_none
from distembed_kernels.remap import hashing, remap_array, remap_hash
from distembed_kernels.segments import INDEX_DTYPES


def _check_dtypes(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype not in INDEX_DTYPES:
            raise InputError(f"{name} is {tensor.dtype}, expected int32 or int64")


def _bags_per_table(indices: Tensor, offsets: Tensor, maps: Tensor, map_offsets: Tensor) -> int:
    tables, bags = map_offsets.numel() - 1, offsets.numel() - 1
    if offsets.dim() != 1 or map_offsets.dim() != 1 or tables < 1 or bags < 0 or bags % tables:
        raise InputError(
            f"offsets describe {bags} bags, expected the same number for each of {tables} tables"
        )
    for what, bounds, end in (
        (
            "offsets must rise from 0 to the number of indices",
            offsets[:: bags // tables or 1],
            indices.numel(),
        ),
        ("the maps' offsets must rise from 0 to the number of entries", map_offsets, maps.shape[0]),
    ):
        assert_none((bounds.diff() < 0).sum() + (bounds[0] != 0) + (bounds[-1] != end), what)
    return bags // tables


def _look_up(op: Any, indices: Tensor, offsets: Tensor, maps: Tensor, map_offsets: Tensor) -> Tensor:
    bags = _bags_per_table(indices, offsets, maps, map_offsets)
    edges = map_offsets.to("cpu", torch.int64)
    sizes = edges.diff()
    limits = sizes if op is remap_array else torch.zeros_like(sizes)
    first_bags = torch.arange(sizes.shape[0], device="cpu") * bags
    runs = torch.stack([first_bags, torch.full_like(sizes, bags), edges[:-1], sizes, limits], 1)
    rows, faults = op(indices.contiguous().view(-1), offsets.contiguous(), maps.contiguous(), runs)
    assert_none(faults, "an index is outside its table's map, expected 0 <= index < the map's length")
    return rows.view(indices.shape)


def pruned_array_lookup(
    indices: Tensor, offsets: Tensor, index_remappings: Tensor, index_remappings_offsets: Tensor
) -> Tensor:
    """Each index's entry in its table's slice of `index_remappings`; an empty slice is the identity."""
    _check_dtypes(indices=indices, offsets=offsets, index_remappings=index_remappings)
    return _look_up(remap_array, indices, offsets, index_remappings, index_remappings_offsets)


def pruned_hashmap_lookup(
    indices: Tensor, offsets: Tensor, hash_table: Tensor, hash_table_offsets: Tensor
) -> Tensor:
    """Each index's inserted row, or -1; an empty slice of `hash_table` is the identity."""
    _check_dtypes(indices=indices, offsets=offsets, hash_table=hash_table)
    return _look_up(remap_hash, indices, offsets, hash_table, hash_table_offsets)


def pruned_hashmap_insert(
    indices: Tensor, dense_indices: Tensor, offsets: Tensor, hash_table: Tensor, hash_table_offsets: Tensor
) -> None:
    """Maps each index to its dense index in `hash_table` [slots, 2], which starts filled with -1.

    A dense index of -1 is skipped, and of a repeated index the last wins. On an error nothing changes.
    """
    _check_dtypes(indices=indices, dense_indices=dense_indices, offsets=offsets, hash_table=hash_table)
    if indices.shape != dense_indices.shape or hash_table.shape[1:] != (2,):
        raise InputError(
            f"indices, dense_indices and hash_table have shapes {tuple(indices.shape)}, "
            f"{tuple(dense_indices.shape)} and {tuple(hash_table.shape)}, expected [n], [n] and [slots, 2]"
        )
    bags = _bags_per_table(indices, offsets, hash_table, hash_table_offsets)
    pairs = torch.stack([indices.flatten().long(), dense_indices.flatten().long()], 1).to(hash_table.device)
    assert_none((pairs[:, 1] < -1).sum(), "a dense index is below -1")
    assert_none(
        (pairs.to(hash_table.dtype) != pairs).sum(), "an index needs an int64 hash_table, found int32"
    )
    filled = hash_table.clone()
    for number, table in enumerate(filled.split(hash_table_offsets.diff().tolist())):
        mine = pairs[int(offsets[number * bags]) : int(offsets[(number + 1) * bags])]
        mine = mine[mine[:, 1] >= 0]
        if not len(table) or not len(mine):
            continue
        ids, order = mine[:, 0].sort(stable=True)
        ids, repeats = ids.unique_consecutive(return_counts=True)
        try:
            hashing.insert(table, ids, mine[order[repeats.cumsum(0) - 1], 1])
        except ValueError as error:
            raise InputError(f"hash table {number} is full: {error}") from None
    hash_table.copy_(filled)
