"""Helpers for the Triton kernels of dynamic (hashed) tables, which find each id's table and hash bucket. A
*segment* is a range of bags that use one table.
"""

import numpy as np
import triton
import triton.language as tl

from distembed_kernels import buckets, segments
from distembed_kernels.gpu.functions import row_hash
from distembed_kernels.gpu.launch import cdiv
from distembed_kernels.memory import Constants
from distembed_kernels.segments import Segments

_TABLE, _FIRST_BAG, _BAGS, _COLUMNS = map(
    tl.constexpr, (segments.TABLE, segments.FIRST_BAG, segments.BAGS, 6)
)
BAG_TILE = tl.constexpr(16)
_HASH_KEY = tl.constexpr(buckets.HASH_KEY)


def dynamic_segments(given: Segments, table_mask: bytes) -> Constants:
    """Selects the non-empty segments of the tables in `table_mask`, which has a bool for each table.

    Returns two arrays: those segments in batch order, and the prefix sum of their numbers of tiles of
    `BAG_TILE` bags.
    """
    array = given.array[np.frombuffer(table_mask, bool)[given.array[:, segments.TABLE]]]
    array = array[array[:, segments.BAGS] > 0]
    array = array[array[:, segments.FIRST_BAG].argsort()]
    return Constants(array, segments.prefix_sum(cdiv(array[:, segments.BAGS], BAG_TILE.value)))


@triton.jit
def table_of(
    segment_rows: tl.tensor,
    segment_count: tl.tensor,
    offsets: tl.tensor,
    position: tl.tensor,
    id_count: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the table of the id at each `position`, and whether it lies in any of the segments at all."""
    segment = segment_rows + position * 0
    while segment_count > 1:
        half = segment_count >> 1
        starts_before = tl.load(offsets + tl.load(segment + half * _COLUMNS + _FIRST_BAG)) <= position
        segment += tl.where(starts_before, half * _COLUMNS, 0)
        segment_count -= half
    first = offsets + tl.load(segment + _FIRST_BAG)
    inside = (tl.load(first) <= position) & (position < tl.load(first + tl.load(segment + _BAGS)))
    return tl.load(segment + _TABLE), inside & (position < id_count)


@triton.jit
def id_hash(ids: tl.tensor) -> tl.tensor:
    """Returns the uint64 hash that picks each id's bucket and tag, as `buckets.hashes` does."""
    return row_hash(tl.full((), _HASH_KEY, tl.int64), ids)


@triton.jit
def bucket_of(ids: tl.tensor, bucket_count: tl.tensor) -> tl.tensor:
    """Returns each id's hash bucket among `bucket_count`, as `buckets.buckets_of` does."""
    return ((id_hash(ids) >> 32).to(tl.int64) * bucket_count) >> 32
