"""`addresses` in Triton. A dynamic table's id gets the *address* `block * BLOCK_SIZE + position`, from the
row-wise shard that it hashes to and its position in the batch.
"""

import torch
import triton.language as tl
from torch import Tensor

from distembed_kernels import id_address
from distembed_kernels.gpu.launch import cdiv, kernel, launch
from distembed_kernels.gpu.segments import bucket_of, dynamic_segments, table_of
from distembed_kernels.id_address import BucketCuts
from distembed_kernels.id_address.reference import first_positions  # a sort and a search, which never wait
from distembed_kernels.segments import Bags

__all__ = ["addresses", "first_positions"]

_BUCKETS, _FIRST_BLOCK, _BLOCKS = map(
    tl.constexpr, (id_address.BUCKETS, id_address.FIRST_BLOCK, id_address.BLOCKS)
)
_BLOCK_SIZE, _TILE = tl.constexpr(id_address.BLOCK_SIZE), tl.constexpr(512)


def addresses(bags: Bags, cuts: BucketCuts, first_occurrences: Tensor | None) -> Tensor:
    """Implements `addresses`: returns the ids as int64, with dynamic tables' ids replaced by addresses."""
    ids, constants = bags.ids, bags.segments.plan(dynamic_segments, cuts.is_dynamic)
    out = torch.empty_like(ids, dtype=torch.int64)
    if not (count := len(constants.arrays[0])):
        return out.copy_(ids)
    layout = *cuts.on(ids.device), constants.on(ids.device)[0], count, cuts.max_blocks
    launch(
        _addresses,
        (cdiv(len(ids), _TILE.value),),
        ids.device,
        *layout,
        ids,
        len(ids),
        bags.offsets,
        first_occurrences,
        out,
    )
    return out


@kernel
def _addresses(
    tables: tl.tensor,  # [tables, 3] see `BucketCuts`
    first_buckets: tl.tensor,  # [row blocks]
    segments: tl.tensor,  # [segments, 6]
    segment_count: tl.int32,
    max_blocks: tl.int32,
    ids: tl.tensor,  # [ids]
    id_count: tl.int64,
    offsets: tl.tensor,  # [bags + 1]
    first_occurrences: tl.tensor | None,  # [ids] from `first_positions`
    out: tl.tensor,  # [ids]
) -> None:
    """The kernel of `addresses`: writes the address of each id of a dynamic table, and copies other ids."""
    position = tl.program_id(0).to(tl.int64) * _TILE + tl.arange(0, _TILE)
    valid = position < id_count
    number, dynamic = table_of(segments, segment_count, offsets, position, id_count)
    table, tile_ids = tables + 3 * number, tl.load(ids + position, valid, 0).to(tl.int64)
    bucket = bucket_of(tile_ids, tl.load(table + _BUCKETS))
    starts = first_buckets + tl.load(table + _FIRST_BLOCK)
    block, left = position * 0, tl.load(table + _BLOCKS)
    while max_blocks > 1:
        half = left >> 1
        block += tl.where(tl.load(starts + block + half) <= bucket, half, 0)
        left -= half
        max_blocks -= max_blocks >> 1
    place = position if first_occurrences is None else tl.load(first_occurrences + position, valid, 0)
    tl.store(out + position, tl.where(dynamic, block * _BLOCK_SIZE + place, tile_ids), valid)
