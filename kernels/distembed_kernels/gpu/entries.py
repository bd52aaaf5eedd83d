"""Turns bags into one *entry* per id on a GPU, in the order of their segments.

An entry finds its bag by binary search, so the work is even however long the bags are. Nothing here waits
for the device: buffers are sized by a bound, and entries that name no row get a key that sorts last.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from distembed_kernels.gpu.functions import bag_bounds, count_faults, search
from distembed_kernels.gpu.launch import cdiv, constants, kernel, launch
from distembed_kernels.gpu.tiling import BAGS, FIRST, FIRST_BAG, FIRST_KEY, LINE, MEAN, ROWS, START, STRIDE
from distembed_kernels.segments import prefix_sum

BLOCK = tl.constexpr(512)  # entries per program


class Walk(NamedTuple):
    """The bags to visit."""

    lines: np.ndarray
    bags: int
    first_keys: np.ndarray  # [key ranges + 1]; the last is the key of an entry that names no row


class Entries(NamedTuple):
    """In the order of the lines, then of the ids. At least one entry at the end names no row."""

    keys: Tensor  # FIRST_KEY + id; int32 where all keys fit, which halves the passes of a sort
    starts: Tensor  # [bags of the walk + 1] each bag's first entry
    sources: Tensor  # where the bag's pooled row lies in the buffer
    scales: Tensor | None  # weight, over the bag's length for a mean
    positions: Tensor | None  # in `ids`


def walk(lines: np.ndarray, key_range: np.ndarray, rows: np.ndarray) -> Walk:
    """Numbers the bags of `lines`, and their rows: line `i` names the `rows[key_range[i]]` of one range."""
    if sum(rows.tolist()) >= 2**63:
        raise ValueError("the tables of one call must have fewer than 2**63 rows in all")
    first, first_keys = prefix_sum(lines[:, BAGS]), prefix_sum(rows)
    lines[:, FIRST], lines[:, FIRST_KEY] = first[:-1], first_keys[key_range]
    return Walk(lines, int(first[-1]), first_keys)


def number_entries(
    walk: Walk, offsets: Tensor, id_count: int, faults: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The lines on the device, and each bag's first entry. Adds the bad bags to `faults[0]`."""
    if max(id_count, walk.bags) >= 2**31 - 2**24:  # entries are numbered in 32 bits, and tiles overshoot
        raise ValueError(f"{id_count} ids in {walk.bags} bags are too many for one call on a GPU")
    (lines,) = constants(offsets.device, walk.lines)
    starts = offsets.new_empty(walk.bags + 1, dtype=torch.int64)
    grid = (cdiv(walk.bags + 1, BLOCK.value),)
    launch(_lengths, grid, offsets.device, lines, len(lines), walk.bags, offsets, id_count, starts, faults)
    return lines, starts.cumsum_(0)


def expand(
    walk: Walk,
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None = None,
    *,
    scales: bool = False,
    positions: bool = False,
    most_ids: int | None = None,
    faults: Tensor | None = None,
) -> Entries:
    """The entries, with the fields asked for. `most_ids` bounds the ids in the walk's bags."""
    lines, starts = number_entries(walk, offsets, len(ids), faults)
    size, last_key = (len(ids) if most_ids is None else most_ids) + 1, int(walk.first_keys[-1])
    found = Entries(
        ids.new_empty(size, dtype=torch.int32 if last_key < 2**31 else torch.int64),
        starts,
        starts.new_empty(size),
        ids.new_empty(size, dtype=torch.float32) if scales else None,
        starts.new_empty(size) if positions else None,
    )
    arguments = lines, len(lines), walk.bags, ids, offsets, weights, last_key, size, faults, *found
    launch(_expand, (cdiv(size, BLOCK.value),), ids.device, *arguments)
    return found


@kernel
def _lengths(
    lines: tl.tensor,
    line_count: tl.int32,
    bag_count: tl.int32,
    offsets: tl.tensor,
    id_count: tl.int64,
    starts: tl.tensor,
    faults: tl.tensor | None,
) -> None:
    """Writes a zero, and then the bags' lengths."""
    number = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK) - 1
    live = (number >= 0) & (number < bag_count)
    line = lines + search(lines + FIRST, LINE, line_count, number) * LINE
    bag = tl.load(line + FIRST_BAG, live, 0) + number - tl.load(line + FIRST, live, 0)
    _, length, bad = bag_bounds(offsets + bag, live, id_count)
    tl.store(starts + 1 + number, length, number < bag_count)
    if faults is not None:
        count_faults(faults, bad)


@triton.jit
def locate(
    entry: tl.tensor,
    size: tl.tensor,
    lines: tl.tensor,
    line_count: tl.tensor,
    bag_count: tl.tensor,
    starts: tl.tensor,
    ids: tl.tensor,
    offsets: tl.tensor,
    last_key: tl.tensor,
    faults: tl.tensor | None,
) -> tuple[tl.tensor, ...]:
    """Whether an entry has an id; its line, bag in the walk and in the line, position in `ids` and key."""
    live = entry < tl.minimum(tl.load(starts + bag_count), size - 1)
    number = search(starts, 1, bag_count, entry)
    line = lines + search(lines + FIRST, LINE, line_count, number) * LINE
    within = number - tl.load(line + FIRST, live, 0)
    bag = tl.load(line + FIRST_BAG, live, 0) + within
    position = tl.load(offsets + bag, live, 0) + (entry - tl.load(starts + number))
    named = tl.load(ids + position, live, -1).to(tl.int64)
    good = (named >= 0) & (named < tl.load(line + ROWS, live, 0))
    if faults is not None:
        count_faults(faults, live & ~good)
    key = tl.where(good, tl.load(line + FIRST_KEY, live, 0) + named, last_key)
    return live, line, number, within, position, key


@kernel
def _expand(
    lines: tl.tensor,
    line_count: tl.int32,
    bag_count: tl.int32,
    ids: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor | None,
    last_key: tl.int64,
    size: tl.int32,
    faults: tl.tensor | None,
    keys: tl.tensor,
    starts: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor | None,
    positions: tl.tensor | None,
) -> None:
    entry = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live, line, number, within, position, key = locate(
        entry, size, lines, line_count, bag_count, starts, ids, offsets, last_key, faults
    )
    inside = entry < size
    tl.store(keys + entry, key, inside)
    source = tl.load(line + START, live, 0) + within * tl.load(line + STRIDE, live, 0)
    tl.store(sources + entry, source, inside)
    if scales is not None:
        mean = live & (tl.load(line + MEAN, live, 0) != 0)
        length = tl.load(starts + number + 1, mean, 1) - tl.load(starts + number, mean, 0)
        scale = tl.div_rn(1.0, length.to(tl.float32))
        if weights is not None:
            scale *= tl.load(weights + position, live, 0)
        tl.store(scales + entry, scale, inside)
    if positions is not None:
        tl.store(positions + entry, tl.where(live, position, -1), inside)
