"""For the kernels of dynamic tables, which take a tile of ids at a time: each id's table, and its bucket."""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from distembed_kernels import buckets, segments
from distembed_kernels.gpu.functions import row_hash

_TABLE, _FIRST_BAG, _BAGS, _LINE = map(tl.constexpr, (segments.TABLE, segments.FIRST_BAG, segments.BAGS, 6))
_HASH_KEY = tl.constexpr(buckets.HASH_KEY)


def segment_lines(segment_table: Tensor, wanted: np.ndarray) -> np.ndarray:
    """The segments of the `wanted` tables that have bags, in the order of their ids."""
    lines = segment_table.numpy()
    lines = lines[wanted[lines[:, segments.TABLE]] & (lines[:, segments.BAGS] > 0)]
    return lines[lines[:, segments.FIRST_BAG].argsort()]


@triton.jit
def table_of(
    lines: tl.tensor, count: tl.tensor, offsets: tl.tensor, position: tl.tensor, id_count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The table of some line, and whether that line holds the id at `position`."""
    line = lines + position * 0
    while count > 1:
        half = count >> 1
        reached = tl.load(offsets + tl.load(line + half * _LINE + _FIRST_BAG)) <= position
        line += tl.where(reached, half * _LINE, 0)
        count -= half
    first = offsets + tl.load(line + _FIRST_BAG)
    inside = (tl.load(first) <= position) & (position < tl.load(first + tl.load(line + _BAGS)))
    return tl.load(line + _TABLE), inside & (position < id_count)


@triton.jit
def id_hash(ids: tl.tensor) -> tl.tensor:
    """`buckets.hashes`, as uint64."""
    return row_hash(tl.full((), _HASH_KEY, tl.int64), ids)


@triton.jit
def bucket_of(ids: tl.tensor, bucket_count: tl.tensor) -> tl.tensor:
    return ((id_hash(ids) >> 32).to(tl.int64) * bucket_count) >> 32
