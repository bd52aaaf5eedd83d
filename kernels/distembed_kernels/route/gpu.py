"""`route` in Triton. Ids are in bag order already, so a stable sort by row block alone routes them."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from distembed_kernels.gpu.entries import BLOCK, Keys, entry_count, locate
from distembed_kernels.gpu.functions import count_faults, search
from distembed_kernels.gpu.launch import cdiv, kernel, launch
from distembed_kernels.memory import Constants
from distembed_kernels.route import (
    BAGS,
    BLOCKS,
    FIRST_BAG,
    FIRST_BLOCK,
    OUT_BAG,
    ROW_START,
    ROW_STOP,
    Routed,
    Routing,
)
from distembed_kernels.segments import BAD_IDS, int_array

# The columns of the device's row blocks. PLACE is a block's place in the output.
_FIRST_KEY, _OUT_BAG, _PLACE, _COLUMNS = map(tl.constexpr, range(4))
_BAD_IDS = tl.constexpr(BAD_IDS)
_COPY_PROGRAMS = 8192  # in all, unless there are very many features


def _results(ids: Tensor, bags: int, dtype: torch.dtype, trace: bool) -> Routed:
    """Allocates the outputs."""
    new, count = ids.new_empty, ids.numel()
    positions = new(count if trace else 0, dtype=torch.int64)
    return Routed(
        new(count, dtype=dtype), new(bags, dtype=dtype), new(bags + 1, dtype=torch.int64), positions
    )


def split(
    ids: Tensor, offsets: Tensor, routing: Routing, dtype: torch.dtype, trace: bool, faults: Tensor
) -> Routed:
    """Implements `route` in Triton: bucketizes each bag's ids by row block, and drops bad ids."""
    device, size, (keys, constants) = ids.device, entry_count(ids, offsets), routing.plan(_plan_split)
    (segments, blocks), block_count = constants.on(device), len(routing.blocks) + 1
    narrow = torch.uint8 if block_count <= 2**8 else torch.int16 if block_count <= 2**15 else torch.int32
    places, local = ids.new_empty(size, dtype=narrow), ids.new_empty(size, dtype=dtype)
    out_bags = ids.new_empty(size, dtype=torch.int64)
    batch = segments, len(keys.segments), ids, size - 1, offsets, offsets.numel() - 1, keys.last_key, faults
    launch(
        _find_blocks, (cdiv(size, BLOCK.value),), device, *batch, blocks, block_count, places, local, out_bags
    )

    order, out = places.argsort(stable=True), _results(ids, routing.out_bags, dtype, trace)
    grid = (cdiv(max(size - 1, routing.out_bags + 1), BLOCK.value),)
    results = routing.out_bags, *out[:3], out.positions if trace else None
    launch(_place, grid, device, order, size - 1, local, out_bags, *results)
    return out


def _plan_split(routing: Routing) -> tuple[Keys, Constants]:
    """Returns the features' sort keys, and the segments and row blocks that `_find_blocks` reads."""
    features, blocks = routing.features, routing.blocks
    rows = blocks[features[:, FIRST_BLOCK] + features[:, BLOCKS] - 1, ROW_STOP]
    keys = Keys.of(int_array(np.arange(len(rows)), features[:, FIRST_BAG], features[:, BAGS], 0, 0, 0), rows)
    # A last block, past the output, takes the entries without a row.
    first_keys = keys.first_keys.repeat([*features[:, BLOCKS], 1]) + np.append(blocks[:, ROW_START], 0)
    out_bags = np.append(blocks[:, OUT_BAG], routing.out_bags)
    return keys, Constants(
        keys.segments, int_array(first_keys, out_bags, out_bags.argsort(kind="stable").argsort())
    )


def copy(
    ids: Tensor, offsets: Tensor, routing: Routing, dtype: torch.dtype, trace: bool, faults: Tensor
) -> Routed:
    """Implements `route` in Triton where no feature is split by rows: copies bags in output order."""
    constants, out = routing.plan(_plan_copy), _results(ids, routing.out_bags, dtype, trace)
    runs, count = len(constants.arrays[0]), entry_count(ids, offsets) - 1
    # Any feature may hold most of the ids, so each gets many programs. Those with no work leave at once.
    parts = min(cdiv(max(count, routing.out_bags, 1), 4 * BLOCK.value), max(_COPY_PROGRAMS // runs, 8))
    results = *out[:3], out.positions if trace else None, faults
    launch(_copy, (runs, parts), ids.device, *constants.on(ids.device), ids, count, offsets, *results)
    return out


def _plan_copy(routing: Routing) -> Constants:
    """Returns the list of bag ranges that the `_copy` kernel reads; see `Routing.in_output_order`."""
    return Constants(routing.in_output_order())


@triton.jit
def _id_span(
    runs: tl.tensor, valid: tl.tensor, offsets: tl.tensor, id_count: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Where the ids of these runs of bags start and stop, within the ids whatever the offsets hold."""
    first = tl.load(runs, valid, -1)
    start = tl.load(offsets + first, first >= 0, 0).to(tl.int64)
    stop = tl.load(offsets + first + tl.load(runs + 1, valid, 0), first >= 0, 0).to(tl.int64)
    start = tl.minimum(tl.maximum(start, 0), id_count)
    return start, tl.minimum(tl.maximum(stop, start), id_count)


@kernel
def _copy(
    runs: tl.tensor,  # see `Routing.in_output_order`
    ids: tl.tensor,  # [ids]
    id_count: tl.int64,
    offsets: tl.tensor,  # [bags + 1]
    out: tl.tensor,
    lengths: tl.tensor,  # [output bags]
    out_offsets: tl.tensor,  # [output bags + 1]
    origins: tl.tensor | None,  # [ids] each routed id's position in the batch
    faults: tl.tensor,
) -> None:
    """Copies the ids and lengths of one run of bags to their place in the output."""
    number, lane = tl.program_id(0), tl.arange(0, BLOCK)
    run, first, lap = runs + 4 * number, tl.program_id(1).to(tl.int64) * BLOCK, tl.num_programs(1) * BLOCK
    start, stop = _id_span(run, number >= 0, offsets, id_count)
    first_bag, bags, out_bag = tl.load(run), tl.load(run + 1), tl.load(run + 2)
    is_last = (number == tl.num_programs(0) - 1).to(tl.int64)  # which also writes the closing offset
    if first < tl.maximum(stop - start, bags + is_last):
        earlier = tl.full((BLOCK,), 0, tl.int64)
        for step in range(0, number, BLOCK):
            low, high = _id_span(runs + 4 * (step + lane), step + lane < number, offsets, id_count)
            earlier += high - low
        written = tl.sum(earlier)
        for step in range(first, bags + is_last, lap):
            bag = step + lane
            given = (bag < bags) & (first_bag >= 0)
            here = tl.load(offsets + first_bag + bag, given, 0).to(tl.int64)
            tl.store(
                lengths + out_bag + bag, tl.load(offsets + first_bag + bag + 1, given, 0) - here, bag < bags
            )
            tl.store(out_offsets + out_bag + bag, written + here - start, bag < bags + is_last)
        bad = tl.full((BLOCK,), 0, tl.int32)
        for step in range(first, stop - start, lap):
            place = step + lane
            valid = (place < stop - start) & (written + place < id_count)
            tile_ids = tl.load(ids + start + place, valid, 0).to(tl.int64)
            bad += (valid & ((tile_ids < 0) | (tile_ids >= tl.load(run + 3)))).to(tl.int32)
            tl.store(out + written + place, tile_ids, valid)
            if origins is not None:
                tl.store(origins + written + place, start + place, valid)
        count_faults(faults + _BAD_IDS, bad)


@kernel
def _find_blocks(
    segments: tl.tensor,  # [segments, SEGMENT_COLUMNS]
    segment_count: tl.int32,
    ids: tl.tensor,  # [ids]
    id_count: tl.int32,
    offsets: tl.tensor,  # [bags + 1]
    bag_count: tl.int32,
    last_key: tl.int64,
    faults: tl.tensor,
    blocks: tl.tensor,  # [row blocks + 1, 3]
    block_count: tl.int32,
    places: tl.tensor,  # [ids + 1], like the next two
    local: tl.tensor,
    out_bags: tl.tensor,
) -> None:
    """Writes each entry's row block, its row in that block, and its bag in the output."""
    entry = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    _, _, within, _, key = locate(
        entry, segments, segment_count, ids, id_count, offsets, bag_count, last_key, faults
    )
    block = blocks + search(blocks + _FIRST_KEY, _COLUMNS, block_count, key) * _COLUMNS
    tl.store(places + entry, tl.load(block + _PLACE), entry <= id_count)
    tl.store(local + entry, key - tl.load(block + _FIRST_KEY), entry <= id_count)
    tl.store(out_bags + entry, tl.load(block + _OUT_BAG) + within, entry <= id_count)


@triton.jit
def _first_entry(
    order: tl.tensor, out_bags: tl.tensor, low: tl.tensor, high: tl.tensor, bag: tl.tensor
) -> tl.tensor:
    """The first sorted entry from `low` to `high` whose bag is `bag` or a later one."""
    found, count = (bag * 0).to(tl.int32) + low, high - low
    while count > 0:
        half = (count + 1) >> 1
        found += tl.where(tl.load(out_bags + tl.load(order + found + half - 1)) < bag, half, 0)
        count -= half
    return found


@kernel
def _place(
    order: tl.tensor,  # [ids + 1] the entries, sorted by row block
    id_count: tl.int32,
    local: tl.tensor,
    out_bags: tl.tensor,
    bag_count: tl.int64,
    ids: tl.tensor,  # [ids] the outputs start here
    lengths: tl.tensor,  # [bag_count]
    offsets: tl.tensor,  # [bag_count + 1]
    origins: tl.tensor | None,  # [ids]
) -> None:
    """Gathers the ids in sorted order, and finds each output bag's offset by binary search."""
    first = tl.program_id(0).to(tl.int64) * BLOCK
    item = first + tl.arange(0, BLOCK)
    origin = tl.load(order + item, item < id_count, 0)
    tl.store(ids + item, tl.load(local + origin), item < id_count)
    if origins is not None:
        tl.store(origins + item, origin, item < id_count)
    if first <= bag_count:
        # The program first finds its own stretch of the entries, so each bag's search is short.
        low = _first_entry(order, out_bags, id_count * 0, id_count, first)
        high = _first_entry(order, out_bags, low, id_count, tl.minimum(first + BLOCK, bag_count))
        start = _first_entry(order, out_bags, low, high, item)
        tl.store(offsets + item, start, item <= bag_count)
        tl.store(lengths + item, _first_entry(order, out_bags, low, high, item + 1) - start, item < bag_count)
