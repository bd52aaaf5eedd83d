import torch
from torch import Tensor

from distembed_kernels.segments import TABLE, walk


def unique(ids: Tensor, offsets: Tensor, segments: Tensor, rows: list[int]) -> tuple[Tensor, ...]:
    nothing = ids.new_empty(0, dtype=torch.int64)
    positions = [nothing] * len(rows)
    faults = 0
    for line, position, _, _, bad in walk(ids, offsets, segments, rows):
        positions[line[TABLE]] = torch.cat([positions[line[TABLE]], position])
        faults += bad
    inverse = torch.full_like(ids, -1, dtype=torch.int64)
    distinct = []
    for position in positions:
        values, inverse[position] = ids[position].long().unique(return_inverse=True)
        distinct.append(values)
    counts = nothing.new_tensor([len(values) for values in distinct])
    return torch.cat([nothing, *distinct]), inverse, counts, nothing.new_tensor([faults])
