"""`route` in Triton: bucketizes ids by *row block*, the range of rows that one row-wise shard holds. Ids are
in bag order already, so a stable sort by row block alone routes them.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from distembed_kernels.gpu.entries import BLOCK, Keys, entry_count, locate_ids
from distembed_kernels.gpu.functions import add_to_counter, search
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


def _allocate_routed(ids: Tensor, num_bags: int, dtype: torch.dtype, with_positions: bool) -> Routed:
    """Allocates the uninitialised result of `route`, for these ids and `num_bags` output bags."""
    new, count = ids.new_empty, ids.numel()
    positions = new(count if with_positions else 0, dtype=torch.int64)
    return Routed(
        new(count, dtype=dtype), new(num_bags, dtype=dtype), new(num_bags + 1, dtype=torch.int64), positions
    )


def split(
    ids: Tensor, offsets: Tensor, routing: Routing, dtype: torch.dtype, with_positions: bool, faults: Tensor
) -> Routed:
    """Implements `route` in Triton: bucketizes each bag's ids by row block, and drops bad ids."""
    device, size, (keys, constants) = ids.device, entry_count(ids, offsets), routing.plan(_plan_split)
    (segments, blocks), block_count = constants.on(device), len(routing.blocks) + 1
    narrow = torch.uint8 if block_count <= 2**8 else torch.int16 if block_count <= 2**15 else torch.int32
    block_ranks, local = ids.new_empty(size, dtype=narrow), ids.new_empty(size, dtype=dtype)
    out_bags = ids.new_empty(size, dtype=torch.int64)
    batch = segments, len(keys.segments), ids, size - 1, offsets, offsets.numel() - 1, keys.last_key, faults
    launch(
        _find_blocks,
        (cdiv(size, BLOCK.value),),
        device,
        *batch,
        blocks,
        block_count,
        block_ranks,
        local,
        out_bags,
    )

    order, out = (
        block_ranks.argsort(stable=True),
        _allocate_routed(ids, routing.out_bags, dtype, with_positions),
    )
    grid = (cdiv(max(size - 1, routing.out_bags + 1), BLOCK.value),)
    results = routing.out_bags, *out[:3], out.positions if with_positions else None
    launch(_place, grid, device, order, size - 1, local, out_bags, *results)
    return out


def _plan_split(routing: Routing) -> tuple[Keys, Constants]:
    """Numbers the rows of all features in one range of sort keys. Returns that numbering, and the arrays that
    `_find_blocks` reads: the features' bags, and each row block's first key and place in the output.
    """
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
    ids: Tensor, offsets: Tensor, routing: Routing, dtype: torch.dtype, with_positions: bool, faults: Tensor
) -> Routed:
    """Implements `route` in Triton where no feature is split by rows: copies bags in output order."""
    constants, out = routing.plan(_plan_copy), _allocate_routed(ids, routing.out_bags, dtype, with_positions)
    runs, count = len(constants.arrays[0]), entry_count(ids, offsets) - 1
    # Any feature may hold most of the ids, so each gets many programs. Those with no work leave at once.
    parts = min(cdiv(max(count, routing.out_bags, 1), 4 * BLOCK.value), max(_COPY_PROGRAMS // runs, 8))
    results = *out[:3], out.positions if with_positions else None, faults
    launch(_copy, (runs, parts), ids.device, *constants.on(ids.device), ids, count, offsets, *results)
    return out


def _plan_copy(routing: Routing) -> Constants:
    """Returns the list of bag ranges that the `_copy` kernel reads; see `Routing.in_output_order`."""
    return Constants(routing.in_output_order())


@triton.jit
def _id_span(
    bag_ranges: tl.tensor, valid: tl.tensor, offsets: tl.tensor, id_count: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Returns where the ids of each range of bags start and stop, clamped to `[0, id_count]`."""
    first = tl.load(bag_ranges, valid, -1)
    start = tl.load(offsets + first, first >= 0, 0).to(tl.int64)
    stop = tl.load(offsets + first + tl.load(bag_ranges + 1, valid, 0), first >= 0, 0).to(tl.int64)
    start = tl.minimum(tl.maximum(start, 0), id_count)
    return start, tl.minimum(tl.maximum(stop, start), id_count)


@kernel
def _copy(
    bag_ranges: tl.tensor,  # see `Routing.in_output_order`
    ids: tl.tensor,  # [ids]
    id_count: tl.int64,
    offsets: tl.tensor,  # [bags + 1]
    out: tl.tensor,
    lengths: tl.tensor,  # [output bags]
    out_offsets: tl.tensor,  # [output bags + 1]
    positions: tl.tensor | None,  # [ids] each routed id's position in the batch
    faults: tl.tensor,
) -> None:
    """The kernel of `copy`: copies one range of bags' ids and lengths to the output, and counts bad ids."""
    number, lane = tl.program_id(0), tl.arange(0, BLOCK)
    bag_range, first, lap = (
        bag_ranges + 4 * number,
        tl.program_id(1).to(tl.int64) * BLOCK,
        tl.num_programs(1) * BLOCK,
    )
    start, stop = _id_span(bag_range, number >= 0, offsets, id_count)
    first_bag, bags, out_bag = tl.load(bag_range), tl.load(bag_range + 1), tl.load(bag_range + 2)
    is_last = (number == tl.num_programs(0) - 1).to(tl.int64)  # which also writes the closing offset
    if first < tl.maximum(stop - start, bags + is_last):
        earlier = tl.full((BLOCK,), 0, tl.int64)
        for step in range(0, number, BLOCK):
            low, high = _id_span(bag_ranges + 4 * (step + lane), step + lane < number, offsets, id_count)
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
            bad += (valid & ((tile_ids < 0) | (tile_ids >= tl.load(bag_range + 3)))).to(tl.int32)
            tl.store(out + written + place, tile_ids, valid)
            if positions is not None:
                tl.store(positions + written + place, start + place, valid)
        add_to_counter(faults + _BAD_IDS, bad)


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
    block_ranks: tl.tensor,  # [ids + 1], like the next two
    local_rows: tl.tensor,
    out_bags: tl.tensor,
) -> None:
    """For each id, writes its row block's rank in the output order, its row in that block, and its output
    bag. It counts out-of-range ids in `faults`.
    """
    entry = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    _, _, within, _, key = locate_ids(
        entry, segments, segment_count, ids, id_count, offsets, bag_count, last_key, faults
    )
    block = blocks + search(blocks + _FIRST_KEY, _COLUMNS, block_count, key) * _COLUMNS
    tl.store(block_ranks + entry, tl.load(block + _PLACE), entry <= id_count)
    tl.store(local_rows + entry, key - tl.load(block + _FIRST_KEY), entry <= id_count)
    tl.store(out_bags + entry, tl.load(block + _OUT_BAG) + within, entry <= id_count)


@triton.jit
def _search_output_bag(
    order: tl.tensor, out_bags: tl.tensor, low: tl.tensor, high: tl.tensor, bag: tl.tensor
) -> tl.tensor:
    """Binary search: returns the first `i` in `[low, high)` with `out_bags[order[i]] >= bag`, or `high`."""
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
    local_rows: tl.tensor,
    out_bags: tl.tensor,
    bag_count: tl.int64,
    ids: tl.tensor,  # [ids] the outputs start here
    lengths: tl.tensor,  # [bag_count]
    offsets: tl.tensor,  # [bag_count + 1]
    positions: tl.tensor | None,  # [ids]
) -> None:
    """Writes the routed ids in the sorted `order`, and each output bag's offset and length."""
    first = tl.program_id(0).to(tl.int64) * BLOCK
    item = first + tl.arange(0, BLOCK)
    origin = tl.load(order + item, item < id_count, 0)
    tl.store(ids + item, tl.load(local_rows + origin), item < id_count)
    if positions is not None:
        tl.store(positions + item, origin, item < id_count)
    if first <= bag_count:
        # The program first finds its own stretch of the entries, so each bag's search is short.
        low = _search_output_bag(order, out_bags, id_count * 0, id_count, first)
        high = _search_output_bag(order, out_bags, low, id_count, tl.minimum(first + BLOCK, bag_count))
        start = _search_output_bag(order, out_bags, low, high, item)
        tl.store(offsets + item, start, item <= bag_count)
        tl.store(
            lengths + item, _search_output_bag(order, out_bags, low, high, item + 1) - start, item < bag_count
        )
