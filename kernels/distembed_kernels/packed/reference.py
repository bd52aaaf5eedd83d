import torch
from torch import Tensor

from distembed_kernels.packed import views
from distembed_kernels.packed.formats import decode
from distembed_kernels.segments import TABLE, block, walk


def lookup(
    data: Tensor,
    tables: Tensor,
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    segments: Tensor,
    size: int,
) -> tuple[Tensor, Tensor]:
    out = torch.zeros(size, dtype=torch.float32, device=ids.device)
    faults = 0
    # Walking over zeros visits every id, so that this op's own rule can judge them.
    for line, position, bag, factor, bad in walk(torch.zeros_like(ids), offsets, segments, [1] * len(tables)):
        table = tables[line[TABLE]].tolist()
        form, width, first_row, count, limit, _, _ = table
        named = ids[position].long()
        faults += bad + (int(((named < 0) | (named >= limit)).sum()) if limit else 0)
        held = (named >= first_row) & (named < first_row + count)
        stored, scales = views(data, table)
        local = named[held] - first_row
        rows = decode(stored[local], None if scales is None else scales[local], form, width)
        scale = factor if weights is None else factor * weights[position]
        _, _, bags, start, stride, _ = line
        block(out, start, stride, bags, width).index_add_(0, bag[held], rows * scale[held, None])
    return out, torch.tensor([faults], device=ids.device)
