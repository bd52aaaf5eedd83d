"""The ops of `id_address` in plain torch. A dynamic table's id gets the *address*
`block * BLOCK_SIZE + position`, from the row-wise shard that it hashes to and its position in the batch.
"""

import torch
from torch import Tensor

from distembed_kernels.buckets import BUCKET_ROWS, buckets_of
from distembed_kernels.id_address import BLOCK_SIZE, BucketCuts
from distembed_kernels.segments import Bags, positions_by_table


def first_positions(ids: Tensor) -> Tensor:
    """Implements `first_positions` in torch: returns where each id first occurs, as int64 [ids]."""
    ordered, order = ids.sort(stable=True)
    return order[torch.searchsorted(ordered, ids)]


def addresses(bags: Bags, cuts: BucketCuts, first_occurrences: Tensor | None) -> Tensor:
    """Implements `addresses`: returns the ids as int64, with dynamic tables' ids replaced by addresses."""
    ids, out = bags.ids, bags.ids.to(torch.int64, copy=True)
    for table, positions in positions_by_table(bags).items():
        buckets, first_block, blocks = cuts.tables[table].tolist()
        if buckets:
            edges = torch.from_numpy(cuts.first_buckets[first_block + 1 : first_block + blocks]).to(
                ids.device
            )
            block = torch.searchsorted(edges, buckets_of(ids[positions], buckets * BUCKET_ROWS), right=True)
            out[positions] = block * BLOCK_SIZE + (
                positions if first_occurrences is None else first_occurrences[positions]
            )
    return out
