"""The hash table of `remap_hash`: [slots, 2] of (id, row), probed linearly; a row of -1 marks an empty slot.

Exported files hold these tables, so `home` must never change.
"""

import torch
from torch import Tensor

from distembed_kernels.noise import GOLDEN_64, signed

MULTIPLIER = signed(GOLDEN_64)


def home(ids: Tensor, slots: int) -> Tensor:
    """Returns the slot, in a table of `slots` slots, at which probing for each id starts."""
    mixed = ids.long() * MULTIPLIER
    mixed = (mixed ^ ((mixed >> 32) & 0xFFFFFFFF)) * MULTIPLIER
    return (((mixed >> 33) & 0x7FFFFFFF) * slots) >> 31


def find(table: Tensor, ids: Tensor) -> Tensor:
    """Returns the slot that holds each id, or -1."""
    found = torch.full_like(ids, -1, dtype=torch.int64)
    waiting, slot = torch.arange(len(ids), device=ids.device), home(ids, len(table))
    for _ in range(len(table)):
        if not len(waiting):
            break
        keys, rows = table[slot].unbind(1)
        hit = (rows >= 0) & (keys == ids[waiting])
        found[waiting[hit]] = slot[hit]
        going = (rows >= 0) & ~hit
        waiting, slot = waiting[going], (slot[going] + 1) % len(table)
    return found


def insert(table: Tensor, ids: Tensor, rows: Tensor) -> None:
    """Inserts or overwrites the non-negative `rows` of distinct `ids` in the hash table, in place.

    Raises `ValueError`, before any change, if the new ids do not fit.
    """
    known = find(table, ids)
    new = known < 0
    free, needed = int((table[:, 1] < 0).sum()), int(new.sum())
    if needed > free:
        raise ValueError(f"{needed} new ids do not fit in {free} free slots")
    table[known[~new], 1] = rows[~new].to(table.dtype)
    ids, rows = ids[new].to(table.dtype), rows[new].to(table.dtype)
    slot = home(ids, len(table))
    while len(ids):  # all ids probe in step; of those that reach one empty slot, the smallest takes it
        empty = table[slot, 1] < 0
        table[:, 0].scatter_reduce_(0, slot[empty], ids[empty], "amin", include_self=False)
        won = empty & (table[slot, 0] == ids)
        table[slot[won], 1] = rows[won]
        ids, rows, slot = ids[~won], rows[~won], (slot[~won] + 1) % len(table)
