"""FBGEMM's ops for mapping the ids of pruned tables to their rows.

In all of them `offsets` holds the same number of bags for each table, one table after another.
"""

import numpy as np
import torch
from torch import Tensor

from distembed.errors import InputError
from distembed_kernels.registry import define
from distembed_kernels.remap import LIMIT, SIZE, hashing, remap_array, remap_hash
from distembed_kernels.segments import INDEX_DTYPES, int_array


def _check_dtypes(**tensors: Tensor) -> None:
    """Raises `InputError` unless each named tensor is int32 or int64."""
    for name, tensor in tensors.items():
        if tensor.dtype not in INDEX_DTYPES:
            raise InputError(f"{name} is {tensor.dtype}, expected int32 or int64")


def _table_descriptors(indices: Tensor, offsets: Tensor, maps: Tensor, map_offsets: Tensor) -> np.ndarray:
    """Returns `[tables, 5]` for the remap kernels: first bag, bags, map start, map size and a zero limit.

    It raises `InputError` unless `offsets` fit `indices`, and `map_offsets` fit `maps`.
    """
    tables, bags = map_offsets.numel() - 1, offsets.numel() - 1
    if offsets.dim() != 1 or map_offsets.dim() != 1 or tables < 1 or bags < 0 or bags % tables:
        raise InputError(
            f"offsets describe {bags} bags, expected the same number for each of {tables} tables"
        )
    bags //= tables
    bounds = map_offsets.cpu().numpy()
    for name, starts, end in (
        ("offsets", offsets[:: bags or 1].cpu().numpy(), indices.numel()),
        ("the maps' offsets", bounds, len(maps)),
    ):
        if starts[0] != 0 or starts[-1] != end or (starts[1:] < starts[:-1]).any():
            raise InputError(f"{name} start the tables at {starts}, expected a rise from 0 to {end}")
    return int_array(np.arange(tables) * bags, bags, bounds[:-1], bounds[1:] - bounds[:-1], 0)


def _fake(indices: Tensor, *others: Tensor) -> Tensor:
    """The meta function of both lookups."""
    return indices.new_empty(indices.shape)


@define(
    "pruned_array_lookup(Tensor indices, Tensor offsets, Tensor index_remappings,"
    " Tensor index_remappings_offsets) -> Tensor",
    _fake,
)
def _array_lookup(indices: Tensor, offsets: Tensor, maps: Tensor, map_offsets: Tensor) -> Tensor:
    """The op behind `pruned_array_lookup`."""
    _check_dtypes(
        indices=indices, offsets=offsets, index_remappings=maps, index_remappings_offsets=map_offsets
    )
    ids, descriptors = indices.contiguous().view(-1), _table_descriptors(indices, offsets, maps, map_offsets)
    descriptors[:, LIMIT] = descriptors[:, SIZE]
    rows, faults = remap_array(ids, offsets.contiguous(), maps.contiguous(), torch.from_numpy(descriptors))
    for table, (first, bags, _, size, _) in enumerate(descriptors.tolist() if faults.item() else ()):
        mine = ids[offsets[first] : offsets[first + bags]].long()
        if size and (bad := (mine < 0) | (mine >= size)).any():
            raise InputError(
                f"index {int(mine[bad][0])} is outside the map of table {table}, expected 0 <= index < {size}"
            )
    return rows.view(indices.shape)


def pruned_array_lookup(
    indices: Tensor, offsets: Tensor, index_remappings: Tensor, index_remappings_offsets: Tensor
) -> Tensor:
    """Maps each index to its entry in its table's array.

    Args:
        indices: `[ids]`, int32 or int64.
        offsets: `[tables × bags + 1]`.
        index_remappings: All tables' arrays, end to end. -1 marks a pruned index, and a
            table with an empty array keeps its indices.
        index_remappings_offsets: `[tables + 1]`: where each array starts.

    Returns:
        `[ids]`, in the dtype of `indices`.

    Raises:
        InputError: An index is outside its array, or the offsets do not fit.

    Example:
        >>> indices, offsets = torch.tensor([0, 1, 2]), torch.tensor([0, 3])
        >>> de.ops.pruned_array_lookup(indices, offsets, torch.tensor([0, -1, 1]), torch.tensor([0, 3]))
        tensor([ 0, -1,  1])
    """
    return _array_lookup(indices, offsets, index_remappings, index_remappings_offsets)


@define(
    "pruned_hashmap_lookup(Tensor indices, Tensor offsets, Tensor hash_table, Tensor hash_table_offsets)"
    " -> Tensor",
    _fake,
)
def _hashmap_lookup(indices: Tensor, offsets: Tensor, slots: Tensor, slot_offsets: Tensor) -> Tensor:
    """The op behind `pruned_hashmap_lookup`."""
    _check_dtypes(indices=indices, offsets=offsets, hash_table=slots, hash_table_offsets=slot_offsets)
    descriptors = torch.from_numpy(_table_descriptors(indices, offsets, slots, slot_offsets))
    rows, _ = remap_hash(indices.contiguous().view(-1), offsets.contiguous(), slots.contiguous(), descriptors)
    return rows.view(indices.shape)


def pruned_hashmap_lookup(
    indices: Tensor, offsets: Tensor, hash_table: Tensor, hash_table_offsets: Tensor
) -> Tensor:
    """Maps each index to the row that `pruned_hashmap_insert` gave it, or to -1.

    Args:
        indices: `[ids]`, int32 or int64.
        offsets: `[tables × bags + 1]`.
        hash_table: `[slots, 2]`. A table with no slots keeps its indices.
        hash_table_offsets: `[tables + 1]`: where each table's slots start.

    Returns:
        `[ids]`, in the dtype of `indices`.

    Raises:
        InputError: A dtype is wrong, or the offsets do not fit.

    Example:
        >>> table, starts, offsets = torch.full((4, 2), -1), torch.tensor([0, 4]), torch.tensor([0, 2])
        >>> de.ops.pruned_hashmap_insert(torch.tensor([70, 90]), torch.tensor([0, 1]), offsets, table, starts)
        >>> de.ops.pruned_hashmap_lookup(torch.tensor([90, 80]), offsets, table, starts)
        tensor([ 1, -1])
    """
    return _hashmap_lookup(indices, offsets, hash_table, hash_table_offsets)


def pruned_hashmap_insert(
    indices: Tensor, dense_indices: Tensor, offsets: Tensor, hash_table: Tensor, hash_table_offsets: Tensor
) -> None:
    """Fills hash tables for `pruned_hashmap_lookup`, in place. Their layout is not FBGEMM's.

    Unlike the other ops, this one does not work on meta tensors and cannot be exported.

    Args:
        indices: `[ids]`, int32 or int64. Of a repeated index, the last wins.
        dense_indices: `[ids]`, each index's row. -1 skips the index.
        offsets: `[tables × bags + 1]`.
        hash_table: `[slots, 2]`, filled with -1 before the first call.
        hash_table_offsets: `[tables + 1]`: where each table's slots start.

    Raises:
        InputError: A table is full, or an argument does not fit. Nothing has changed.

    Example:
        >>> table, starts, offsets = torch.full((4, 2), -1), torch.tensor([0, 4]), torch.tensor([0, 2])
        >>> de.ops.pruned_hashmap_insert(torch.tensor([70, 90]), torch.tensor([0, 1]), offsets, table, starts)
    """
    _check_dtypes(indices=indices, dense_indices=dense_indices, offsets=offsets, hash_table=hash_table)
    if indices.shape != dense_indices.shape or hash_table.shape[1:] != (2,):
        raise InputError(
            f"indices, dense_indices and hash_table have shapes {tuple(indices.shape)}, "
            f"{tuple(dense_indices.shape)} and {tuple(hash_table.shape)}, expected [n], [n] and [slots, 2]"
        )
    descriptors = _table_descriptors(indices, offsets, hash_table, hash_table_offsets)
    pairs = torch.stack([indices.flatten().long(), dense_indices.flatten().long()], 1).to(hash_table.device)
    if (bad := pairs[:, 1] < -1).any():
        raise InputError(f"a dense index is {int(pairs[bad][0, 1])}, expected a row or -1")
    if (bad := pairs.to(hash_table.dtype) != pairs).any():
        raise InputError(f"{int(pairs[bad][0])} needs an int64 hash_table, found int32")
    filled = hash_table.clone()
    for number, (first, bags, start, size, _) in enumerate(descriptors.tolist()):
        table, mine = filled[start : start + size], pairs[int(offsets[first]) : int(offsets[first + bags])]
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
