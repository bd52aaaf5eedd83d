import torch
from torch import Tensor

from distembed_kernels.buckets import BUCKET_ROWS, buckets_of
from distembed_kernels.id_address import BLOCK_SIZE
from distembed_kernels.segments import positions_by_table


def first_positions(ids: Tensor) -> Tensor:
    ordered, order = ids.sort(stable=True)
    return order[torch.searchsorted(ordered, ids)]


def addresses(
    ids: Tensor,
    offsets: Tensor,
    segments: Tensor,
    tables: Tensor,
    first_buckets: Tensor,
    first: Tensor | None,
) -> Tensor:
    out = ids.to(torch.int64, copy=True)
    for table, positions in positions_by_table(ids, offsets, segments).items():
        buckets, first_block, blocks = tables[table].tolist()
        if buckets:
            cuts = first_buckets[first_block + 1 : first_block + blocks].to(ids.device)
            block = torch.searchsorted(cuts, buckets_of(ids[positions], buckets * BUCKET_ROWS), right=True)
            out[positions] = block * BLOCK_SIZE + (positions if first is None else first[positions])
    return out
