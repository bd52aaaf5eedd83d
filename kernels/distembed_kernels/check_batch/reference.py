"""The ops of `check_batch` in plain torch."""

import torch
from torch import Tensor

from distembed_kernels.segments import BAD_IDS, MALFORMED, Bags, walk_segments
from distembed_kernels.tables import TableShapes


def check_batch(
    ids: Tensor, lengths: Tensor | None, offsets: Tensor | None, copy_as: torch.dtype | None, padded: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Implements `check_batch` in torch: returns the ids, int64 offsets and flags for malformed bags."""
    if offsets is None:
        assert lengths is not None
        offsets = torch.cat([lengths.new_zeros(1), lengths]).cumsum(0)
    offsets = offsets.to(torch.int64, copy=True)
    malformed = offsets[-1] > len(ids) if padded else offsets[-1] != len(ids)
    malformed |= (offsets[0] != 0) | (offsets[1:] < offsets[:-1]).any()
    if lengths is not None:
        malformed |= (offsets.diff() != lengths).any()
    if copy_as is not None:
        ids = ids.to(copy_as).where(ids.to(copy_as) == ids, -1)
    return ids, offsets, torch.cat([offsets.new_zeros(MALFORMED), malformed.long().view(1)])


def count_bad_ids(tables: TableShapes, bags: Bags, faults: Tensor) -> None:
    """Implements `count_bad_ids` in torch: adds the number of out-of-range ids to `faults`."""
    for *_, bad in walk_segments(bags.ids, bags.offsets, bags.segments.array, tables.rows.tolist()):
        faults[BAD_IDS] += bad
