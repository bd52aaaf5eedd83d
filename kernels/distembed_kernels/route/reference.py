import torch
from torch import Tensor

from distembed_kernels.route import ROW_STOP
from distembed_kernels.segments import walk


def route(
    ids: Tensor, offsets: Tensor, fans: Tensor, pieces: Tensor, bags: int, dtype: torch.dtype, trace: bool
) -> tuple[Tensor, ...]:
    nothing = ids.new_empty(0, dtype=torch.int64)
    found = [(nothing, nothing, nothing)]
    faults = 0
    for first_bag, count, first_piece, piece_count in fans.tolist():
        mine = pieces[first_piece : first_piece + piece_count]
        segment = torch.tensor([[0, first_bag, count, 0, 0, 0]])
        _, position, bag, _, bad = next(walk(ids, offsets, segment, [int(mine[-1, ROW_STOP])]))
        faults += bad
        named = ids[position].long()
        for start, stop, out_bag in mine.tolist():
            inside = (named >= start) & (named < stop)
            found.append((out_bag + bag[inside], named[inside] - start, position[inside]))
    bag, local, position = (torch.cat(part) for part in zip(*found, strict=True))
    order = bag.argsort(stable=True)
    out_offsets = torch.searchsorted(bag[order], torch.arange(bags + 1, device=ids.device))
    return (
        local[order].to(dtype),
        out_offsets,
        position[order] if trace else nothing,
        nothing.new_tensor([faults]),
    )
