"""Helpers for the Triton kernels of dynamic tables, which find each id's table and bucket."""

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


def dynamic_segments(given: Segments, wanted: bytes) -> Constants:
    """Returns the `wanted` tables' segments in the order of their ids, and each one's first tile of bags.

    `wanted` has a bool for each table. A tile has `BAG_TILE` bags.
    """
    array = given.array[np.frombuffer(wanted, bool)[given.array[:, segments.TABLE]]]
    array = array[array[:, segments.BAGS] > 0]
    array = array[array[:, segments.FIRST_BAG].argsort()]
    return Constants(array, segments.prefix_sum(cdiv(array[:, segments.BAGS], BAG_TILE.value)))


@triton.jit
def table_of(
    found: tl.tensor, count: tl.tensor, offsets: tl.tensor, position: tl.tensor, id_count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Searches `count` segments for each `position`. Returns its table, and whether any segment holds it."""
    segment = found + position * 0
    while count > 1:
        half = count >> 1
        reached = tl.load(offsets + tl.load(segment + half * _COLUMNS + _FIRST_BAG)) <= position
        segment += tl.where(reached, half * _COLUMNS, 0)
        count -= half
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
