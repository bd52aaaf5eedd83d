from collections.abc import Sequence

import torch
from torch import Tensor

from distembed_kernels.segments import block, walk


def lookup(
    tables: Sequence[Tensor],
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    segments: Tensor,
    out: Tensor,
) -> Tensor:
    out.zero_()
    faults = 0
    for line, position, bag, factor, bad in walk(ids, offsets, segments, [len(table) for table in tables]):
        table, _, bags, start, stride, _ = line
        rows = tables[table][ids[position]].float()
        scale = factor if weights is None else factor * weights[position]
        block(out, start, stride, bags, rows.shape[1]).index_add_(0, bag, rows * scale[:, None])
        faults += bad
    return torch.tensor([faults], device=ids.device)
