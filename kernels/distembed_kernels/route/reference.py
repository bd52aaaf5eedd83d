"""`route` in plain torch. A *row block* is the range of rows that one row-wise shard holds."""

import torch
from torch import Tensor

from distembed_kernels.route import ROW_STOP, Routed, Routing
from distembed_kernels.segments import BAD_IDS, walk_segments


def split(
    ids: Tensor, offsets: Tensor, routing: Routing, dtype: torch.dtype, with_positions: bool, faults: Tensor
) -> Routed:
    """Implements `route` in torch: bucketizes each bag's ids by row block, and drops bad ids."""
    features, blocks, bags = routing.features, routing.blocks, routing.out_bags
    nothing = ids.new_empty(0, dtype=torch.int64)
    found = [(nothing, nothing, nothing)]
    for first_bag, count, first_block, block_count in features.tolist():
        feature_blocks = blocks[first_block : first_block + block_count]
        segment = torch.tensor([[0, first_bag, count, 0, 0, 0]])
        _, position, bag, _, bad = next(
            walk_segments(ids, offsets, segment, [int(feature_blocks[-1, ROW_STOP])])
        )
        faults[BAD_IDS] += bad
        picked_ids = ids[position].long()
        for start, stop, out_bag in feature_blocks.tolist():
            inside = (picked_ids >= start) & (picked_ids < stop)
            found.append((out_bag + bag[inside], picked_ids[inside] - start, position[inside]))
    bag, local, position = (torch.cat(part) for part in zip(*found, strict=True))
    order = bag.argsort(stable=True)[: len(ids)]
    out_offsets = torch.searchsorted(bag[order], torch.arange(bags + 1, device=ids.device))
    spare = nothing.new_zeros(len(ids) - len(order))
    positions = torch.cat([position[order], spare]) if with_positions else nothing
    return Routed(
        torch.cat([local[order], spare]).to(dtype), out_offsets.diff().to(dtype), out_offsets, positions
    )


copy = split
