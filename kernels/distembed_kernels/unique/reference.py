import torch
from torch import Tensor

from distembed_kernels.segments import TABLE, walk


def unique(
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    segments: Tensor,
    rows: list[int],
    blocks: Tensor,
    dtype: torch.dtype,
    faults: Tensor,
) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
    nothing = ids.new_empty(0, dtype=torch.int64)
    positions = [nothing] * len(rows)
    for line, position, _, _, bad in walk(ids, offsets, segments, rows):
        positions[line[TABLE]] = torch.cat([positions[line[TABLE]], position])
        faults[0] += bad
    inverse = torch.full_like(ids, -1, dtype=torch.int64)
    found = [nothing]
    for table, position in enumerate(positions):
        values, inverse[position] = ids[position].long().unique(return_inverse=True)
        found.append(values + sum(rows[:table]))
    keys, starts = torch.cat(found)[: len(ids)], blocks.to(ids.device)
    distinct = torch.zeros_like(ids, dtype=dtype)
    distinct[: len(keys)] = keys - starts[torch.searchsorted(starts, keys, right=True) - 1]
    return distinct, inverse, torch.searchsorted(keys, starts), []
