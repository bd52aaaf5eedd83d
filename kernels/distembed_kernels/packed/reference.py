"""The ops of `packed` in plain torch."""

import torch
from torch import Tensor

from distembed_kernels.packed import table_views
from distembed_kernels.packed.formats import decode
from distembed_kernels.segments import TABLE, block, walk_segments


def lookup(
    data: Tensor,  # [bytes] uint8
    tables: Tensor,  # [tables, 7]
    ids: Tensor,  # [ids]
    offsets: Tensor,  # [bags + 1]
    weights: Tensor | None,  # [ids]
    segments: Tensor,  # [segments, 6]
    size: int,
) -> tuple[Tensor, Tensor]:
    """Implements `packed_lookup`: returns the pooled rows, flat, and the number of bad ids and offsets."""
    out = torch.zeros(size, dtype=torch.float32, device=ids.device)
    faults = 0
    # Walking over zeros visits every id, so that this op's own rule can judge them.
    for segment, position, bag, factor, bad in walk_segments(
        torch.zeros_like(ids), offsets, segments, [1] * len(tables)
    ):
        table = tables[segment[TABLE]].tolist()
        row_format, width, first_row, count, limit, _, _ = table
        picked_ids = ids[position].long()
        faults += bad + (int(((picked_ids < 0) | (picked_ids >= limit)).sum()) if limit else 0)
        held = (picked_ids >= first_row) & (picked_ids < first_row + count)
        stored, scales = table_views(data, table)
        local = picked_ids[held] - first_row
        rows = decode(stored[local], None if scales is None else scales[local], row_format, width)
        scale = factor if weights is None else factor * weights[position]
        _, _, bags, start, stride, _ = segment
        block(out, start, stride, bags, width).index_add_(0, bag[held], rows * scale[held, None])
    return out, torch.tensor([faults], device=ids.device)
