"""The ops of `unique` in plain torch."""

import torch
from torch import Tensor

from distembed_kernels.segments import BAD_IDS, TABLE, Bags, walk_segments
from distembed_kernels.unique import RowBlocks, Unique


def unique(bags: Bags, blocks: RowBlocks, dtype: torch.dtype, faults: Tensor) -> Unique:
    """Implements `unique` in torch: returns each table's sorted distinct ids, and their inverse."""
    ids, rows = bags.ids, blocks.rows.tolist()
    nothing = ids.new_empty(0, dtype=torch.int64)
    positions = [nothing] * len(rows)
    for segment, position, _, _, bad in walk_segments(ids, bags.offsets, bags.segments.array, rows):
        positions[segment[TABLE]] = torch.cat([positions[segment[TABLE]], position])
        faults[BAD_IDS] += bad
    inverse = torch.full_like(ids, -1, dtype=torch.int64)
    found = [nothing]
    for table, position in enumerate(positions):
        values, inverse[position] = ids[position].long().unique(return_inverse=True)
        found.append(values + sum(rows[:table]))
    keys, starts = torch.cat(found)[: len(ids)], torch.from_numpy(blocks.starts).to(ids.device)
    distinct = torch.zeros_like(ids, dtype=dtype)
    distinct[: len(keys)] = keys - starts[torch.searchsorted(starts, keys, right=True) - 1]
    return Unique(distinct, inverse, torch.searchsorted(keys, starts), None)
