import torch
from torch import Tensor

from distembed_kernels.route import ROW_STOP
from distembed_kernels.segments import walk


def route(
    ids: Tensor,
    offsets: Tensor,
    features: Tensor,
    blocks: Tensor,
    bags: int,
    dtype: torch.dtype,
    trace: bool,
    faults: Tensor,
) -> tuple[Tensor, ...]:
    nothing = ids.new_empty(0, dtype=torch.int64)
    found = [(nothing, nothing, nothing)]
    for first_bag, count, first_block, block_count in features.tolist():
        mine = blocks[first_block : first_block + block_count]
        segment = torch.tensor([[0, first_bag, count, 0, 0, 0]])
        _, position, bag, _, bad = next(walk(ids, offsets, segment, [int(mine[-1, ROW_STOP])]))
        faults[0] += bad
        named = ids[position].long()
        for start, stop, out_bag in mine.tolist():
            inside = (named >= start) & (named < stop)
            found.append((out_bag + bag[inside], named[inside] - start, position[inside]))
    bag, local, position = (torch.cat(part) for part in zip(*found, strict=True))
    order = bag.argsort(stable=True)[: len(ids)]
    out_offsets = torch.searchsorted(bag[order], torch.arange(bags + 1, device=ids.device))
    spare = nothing.new_zeros(len(ids) - len(order))
    positions = torch.cat([position[order], spare]) if trace else nothing
    return torch.cat([local[order], spare]).to(dtype), out_offsets.diff().to(dtype), out_offsets, positions
