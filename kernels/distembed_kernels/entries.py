"""Turns bags into one *entry* per id on a GPU, and sorts the entries into a *run* per row.

An entry finds its bag by binary search, so the work is even however long the bags are. Nothing here waits
for the device: buffers are sized for every id, and entries that name no row get a key that sorts last.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from distembed_kernels import tiling
from distembed_kernels.device import bag_bounds, count_faults, search
from distembed_kernels.launch import cdiv, kernel, launch, upload
from distembed_kernels.tiling import BAGS, FIRST, FIRST_BAG, FIRST_KEY, LINE, MEAN, ROWS, START, STRIDE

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
    faults: Tensor  # [1]
    sources: Tensor | None  # where the bag's pooled row lies in the buffer
    scales: Tensor | None  # weight, over the bag's length for a mean
    positions: Tensor | None  # in `ids`
    bags: Tensor | None  # in `offsets`


class Runs(NamedTuple):
    keys: Tensor  # sorted
    order: Tensor  # each sorted entry's place before the sort; equal keys keep their order
    run: Tensor  # each sorted entry's run
    bounds: Tensor  # [key ranges + 1] the first run of each range


def walk(lines: np.ndarray, key_range: np.ndarray, rows: np.ndarray) -> Walk:
    """Numbers the bags of `lines`, and their rows: line `i` names the `rows[key_range[i]]` of one range."""
    if sum(rows.tolist()) >= 2**63:
        raise ValueError("the tables of one call must have fewer than 2**63 rows in all")
    first, first_keys = tiling.running(lines[:, BAGS]), tiling.running(rows)
    lines[:, FIRST], lines[:, FIRST_KEY] = first[:-1], first_keys[key_range]
    return Walk(lines, int(first[-1]), first_keys.astype(np.int32 if first_keys[-1] < 2**31 else np.int64))


def expand(
    walk: Walk,
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None = None,
    *,
    sources: bool = False,
    scales: bool = False,
    positions: bool = False,
    bags: bool = False,
    shared_bags: bool = False,
) -> Entries:
    """The entries, with the fields asked for. Lines with `shared_bags` cost one wait, to count them."""
    device, id_count = ids.device, ids.numel()
    lines = (upload(walk.lines, device), len(walk.lines))
    faults = torch.zeros(1, dtype=torch.int64, device=device)
    starts = torch.zeros(walk.bags + 1, dtype=torch.int64, device=device)
    grid = (cdiv(walk.bags, BLOCK.value),)
    launch(_lengths, grid, device, *lines, walk.bags, offsets, id_count, starts, faults)
    starts.cumsum_(0)
    size = (int(starts[-1]) if shared_bags else id_count) + 1
    if max(size, walk.bags) > 2**31 - 2**24:  # entries are numbered in 32 bits, and tiles overshoot
        raise ValueError(f"{size - 1} ids in {walk.bags} bags are too many for one call on a GPU")

    def field(wanted: bool, dtype: torch.dtype) -> Tensor | None:
        return torch.empty(size, dtype=dtype, device=device) if wanted else None

    first_keys = upload(walk.first_keys, device)
    found = Entries(
        first_keys.new_empty(size),
        starts,
        faults,
        field(sources, torch.int64),
        field(scales, torch.float32),
        field(positions, torch.int64),
        field(bags, torch.int64),
    )
    arguments = (*lines, walk.bags, ids, offsets, weights, first_keys, len(first_keys) - 1, size, *found)
    launch(_expand, (cdiv(size, BLOCK.value),), device, *arguments)
    return found


def sort(walk: Walk, entries: Entries) -> Runs:
    keys, order = entries.keys.sort(stable=True)
    run = torch.zeros_like(keys, dtype=torch.int32)
    torch.ne(keys[1:], keys[:-1], out=run[1:])
    run.cumsum_(0)
    return Runs(keys, order, run, run[torch.searchsorted(keys, upload(walk.first_keys, keys.device))])


@kernel
def _lengths(
    lines: tl.tensor,
    line_count: tl.int32,
    bag_count: tl.int32,
    offsets: tl.tensor,
    id_count: tl.int64,
    starts: tl.tensor,
    faults: tl.tensor,
) -> None:
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    line = lines + search(lines + FIRST, LINE, line_count, slot) * LINE
    bag = tl.load(line + FIRST_BAG) + slot - tl.load(line + FIRST)
    _, length, bad = bag_bounds(offsets + bag, slot < bag_count, id_count)
    tl.store(starts + 1 + slot, length, slot < bag_count)
    count_faults(faults, bad)


@kernel
def _expand(
    lines: tl.tensor,
    line_count: tl.int32,
    bag_count: tl.int32,
    ids: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor | None,
    first_keys: tl.tensor,
    range_count: tl.int32,
    size: tl.int32,
    keys: tl.tensor,
    starts: tl.tensor,
    faults: tl.tensor,
    sources: tl.tensor | None,
    scales: tl.tensor | None,
    positions: tl.tensor | None,
    bags: tl.tensor | None,
) -> None:
    entry = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = entry < tl.minimum(tl.load(starts + bag_count), size - 1)
    slot = search(starts, 1, bag_count, entry)
    line = lines + search(lines + FIRST, LINE, line_count, slot) * LINE
    within = slot - tl.load(line + FIRST, live, 0)
    bag = tl.load(line + FIRST_BAG, live, 0) + within
    start = tl.load(starts + slot)
    position = tl.load(offsets + bag, live, 0) + (entry - start)
    named = tl.load(ids + position, live, -1).to(tl.int64)
    good = (named >= 0) & (named < tl.load(line + ROWS, live, 0))
    count_faults(faults, live & ~good)

    inside = entry < size
    key = tl.where(good, tl.load(line + FIRST_KEY, live, 0) + named, tl.load(first_keys + range_count))
    tl.store(keys + entry, key, inside)
    if sources is not None:
        source = tl.load(line + START, live, 0) + within * tl.load(line + STRIDE, live, 0)
        tl.store(sources + entry, source, inside)
    if scales is not None:
        mean = live & (tl.load(line + MEAN, live, 0) != 0)
        scale = tl.div_rn(1.0, tl.where(mean, tl.load(starts + slot + 1, mean, 0) - start, 1).to(tl.float32))
        if weights is not None:
            scale *= tl.load(weights + position, live, 0)
        tl.store(scales + entry, scale, inside)
    if positions is not None:
        tl.store(positions + entry, position, inside)
    if bags is not None:
        tl.store(bags + entry, bag, inside)
