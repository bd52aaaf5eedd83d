"""Expands bags into one *entry* per id on a GPU, which the backward pass then sorts by row. An entry has a
*sort key* (the id's row, numbered across all tables), the offset of its bag's gradient in the flat output
gradient, and optionally a *scale* for that gradient (the per-sample weight, divided by the bag's length for
mean pooling).

An entry finds its bag by binary search, so the work is even however long the bags are. Nothing here waits for
the device. Entries without a row, such as bad ids and padding, get a key that sorts last.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from distembed_kernels.gpu import tiling
from distembed_kernels.gpu.functions import add_to_counter, search
from distembed_kernels.gpu.launch import cdiv, kernel, launch
from distembed_kernels.gpu.tiling import (
    BAGS,
    FIRST,
    FIRST_BAG,
    LIMIT,
    MEAN,
    SEGMENT_COLUMNS,
    START,
    STRIDE,
    TABLE,
)
from distembed_kernels.segments import BAD_IDS, Bags, prefix_sum

BLOCK = tl.constexpr(512)  # entries per program
_BAD_IDS = tl.constexpr(BAD_IDS)


class Keys(NamedTuple):
    """Each table's range of sort keys. Rows are numbered across all tables, so one sort serves them all."""

    segments: np.ndarray  # see `tiling.device_segments`; never empty
    first_keys: np.ndarray  # [tables + 1]
    last_key: int  # of an entry without a row
    has_means: bool

    @classmethod
    def of(cls, segments: np.ndarray, row_counts: np.ndarray) -> "Keys":
        """Assigns each table a range of sort keys, one per row, and adds that range to its segments."""
        if row_counts.sum(dtype=np.float64) >= 2**63:
            raise ValueError("the tables of one call must have fewer than 2**63 rows in all")
        found, first_keys = tiling.device_segments(segments), prefix_sum(row_counts)
        tables = found[:, TABLE.value]
        found[:, FIRST.value], found[:, LIMIT.value] = first_keys[tables], row_counts[tables]
        found = found if len(found) else np.zeros((1, SEGMENT_COLUMNS.value), np.int64)
        return cls(found, first_keys, int(first_keys[-1]), bool(found[:, MEAN.value].any()))


class Entries(NamedTuple):
    """An entry for each id, and a last one that refers to no row. Each field is `[ids + 1]`."""

    keys: Tensor  # int32 where all keys fit, which halves the passes of a sort
    sources: Tensor  # the offset of the bag's pooled row in the flat output, and so of its gradient
    scales: Tensor | None  # the per-sample weight, divided by the bag's length for a mean


def entry_count(ids: Tensor, offsets: Tensor) -> int:
    """Returns `len(ids) + 1`. Raises `ValueError` if there are too many ids or bags for 32-bit indices."""
    count, bags = ids.numel(), offsets.numel() - 1
    if max(count, bags) >= 2**31 - 2**24:  # entries are numbered in 32 bits, and tiles overshoot
        raise ValueError(f"{count} ids in {bags} bags are too many for one call on a GPU")
    return count + 1


def expand_to_entries(
    bags: Bags, keys: Keys, segments: Tensor, with_scales: bool, faults: Tensor | None = None
) -> Entries:
    """Returns an entry for each id of `bags`: its sort key, its gradient's offset and, if asked, its scale.

    `segments` is `keys.segments` on the device. Out-of-range ids are counted in `faults`, if given.
    """
    ids, offsets, weights, *_ = bags
    size = entry_count(ids, offsets)
    entries = Entries(
        ids.new_empty(size, dtype=torch.int32 if keys.last_key < 2**31 else torch.int64),
        ids.new_empty(size, dtype=torch.int64),
        ids.new_empty(size, dtype=torch.float32) if with_scales else None,
    )
    batch = segments, len(keys.segments), ids, size - 1, offsets, offsets.numel() - 1, keys.last_key, faults
    launch(_write_entries, (cdiv(size, BLOCK.value),), ids.device, *batch, weights, *entries)
    return entries


@triton.jit
def locate_ids(
    position: tl.tensor,
    segments: tl.tensor,  # [segments, SEGMENT_COLUMNS]
    segment_count: tl.tensor,
    ids: tl.tensor,  # [ids]
    id_count: tl.tensor,
    offsets: tl.tensor,  # [bags + 1]
    bag_count: tl.tensor,
    last_key: tl.tensor,
    faults: tl.tensor | None,
) -> tuple[tl.tensor, ...]:
    """Finds the bag and the sort key of the id at each `position`, and counts out-of-range ids in `faults`.

    Returns whether the id is in any segment's bags, a pointer to that segment, the bag's index in the
    segment, the bag's length, and the sort key, which is `last_key` for an id without a row.
    """
    bag = search(offsets, 1, bag_count, position)
    start, stop = tl.load(offsets + bag), tl.load(offsets + bag + 1, bag < bag_count, 0)
    segment = segments + search(segments + FIRST_BAG, SEGMENT_COLUMNS, segment_count, bag) * SEGMENT_COLUMNS
    within = bag - tl.load(segment + FIRST_BAG)
    valid = (position < id_count) & (start <= position) & (position < stop)
    valid = valid & (within >= 0) & (within < tl.load(segment + BAGS))
    tile_ids = tl.load(ids + position, valid, -1).to(tl.int64)
    good = (tile_ids >= 0) & (tile_ids < tl.load(segment + LIMIT))
    if faults is not None:
        add_to_counter(faults + _BAD_IDS, valid & ~good)
    key = tl.where(good, tl.load(segment + FIRST) + tile_ids, last_key)
    return valid, segment, tl.where(valid, within, 0), stop - start, key


@kernel
def _write_entries(
    segments: tl.tensor,  # [segments, SEGMENT_COLUMNS]
    segment_count: tl.int32,
    ids: tl.tensor,  # [ids]
    id_count: tl.int32,
    offsets: tl.tensor,  # [bags + 1]
    bag_count: tl.int32,
    last_key: tl.int64,
    faults: tl.tensor | None,
    weights: tl.tensor | None,  # [ids]
    keys: tl.tensor,  # [ids + 1], like the next two: the fields of `Entries`
    sources: tl.tensor,
    scales: tl.tensor | None,
) -> None:
    """The kernel of `expand_to_entries`: writes each id's sort key, gradient offset and scale."""
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    valid, segment, within, length, key = locate_ids(
        position, segments, segment_count, ids, id_count, offsets, bag_count, last_key, faults
    )
    inside = position <= id_count
    tl.store(keys + position, key, inside)
    tl.store(sources + position, tl.load(segment + START) + within * tl.load(segment + STRIDE), inside)
    if scales is not None:
        scale = tl.div_rn(1.0, tl.where(valid & (tl.load(segment + MEAN) != 0), length, 1).to(tl.float32))
        if weights is not None:
            scale *= tl.load(weights + position, valid, 0)
        tl.store(scales + position, scale, inside)
