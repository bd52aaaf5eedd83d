"""Entries are in bag order already, so a stable sort by row block alone routes them, mostly in one pass."""

import functools

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from distembed_kernels import segments
from distembed_kernels.gpu import entries as gpu_entries
from distembed_kernels.gpu import tiling
from distembed_kernels.gpu.entries import BLOCK, Walk, locate
from distembed_kernels.gpu.functions import search
from distembed_kernels.gpu.launch import cdiv, constants, kernel, launch
from distembed_kernels.route import BAGS, BLOCKS, FIRST_BAG, FIRST_BLOCK, OUT_BAG, ROW_START, ROW_STOP

# Columns of the device's row blocks. PLACE is a block's place in the output.
_FIRST_KEY, _OUT_BAG, _PLACE, _COLUMNS = map(tl.constexpr, range(4))


def route(
    ids: Tensor,
    offsets: Tensor,
    features: Tensor,
    blocks: Tensor,
    bags: int,
    dtype: torch.dtype,
    trace: bool,
    faults: Tensor,
) -> tuple[Tensor, ...]:
    device, size = ids.device, len(ids) + 1
    walk, cuts = _plan(features.numpy().tobytes(), blocks.numpy().tobytes(), bags)
    lines, starts = gpu_entries.number_entries(walk, offsets, len(ids), faults)
    narrow = torch.uint8 if len(cuts) <= 2**8 else torch.int16 if len(cuts) <= 2**15 else torch.int32
    places, local = ids.new_empty(size, dtype=narrow), ids.new_empty(size, dtype=dtype)
    out_bags, positions = starts.new_empty(size), starts.new_empty(size) if trace else None
    batch = lines, len(lines), walk.bags, starts, ids, offsets, int(walk.first_keys[-1]), faults
    found = size, places, local, out_bags, positions
    launch(
        _find_blocks, (cdiv(size, BLOCK.value),), device, *batch, *constants(device, cuts), len(cuts), *found
    )

    order = places.argsort(stable=True)
    out = local.new_empty(len(ids)), local.new_empty(bags), starts.new_empty(bags + 1)
    origins = starts.new_empty(len(ids) if trace else 0)
    unsorted = order, len(ids), local, out_bags, positions
    grid = (cdiv(max(len(ids), bags + 1), BLOCK.value),)
    launch(_place, grid, device, *unsorted, bags, *out, origins if trace else None)
    return *out, origins


@functools.lru_cache(maxsize=256)
def _plan(feature_bytes: bytes, block_bytes: bytes, bags: int) -> tuple[Walk, np.ndarray]:
    features = np.frombuffer(feature_bytes, np.int64).reshape(-1, 4)
    blocks = np.frombuffer(block_bytes, np.int64).reshape(-1, 3)
    rows = blocks[features[:, FIRST_BLOCK] + features[:, BLOCKS] - 1, ROW_STOP]
    found = np.zeros((len(features), 6), np.int64)
    found[:, segments.FIRST_BAG], found[:, segments.BAGS] = features[:, FIRST_BAG], features[:, BAGS]
    walk = gpu_entries.walk(tiling.as_lines(found, rows), np.arange(len(features)), rows)

    # A last block, past the output, takes the entries that name no row.
    first_keys = walk.first_keys.repeat([*features[:, BLOCKS], 1]) + np.append(blocks[:, ROW_START], 0)
    out_bags = np.append(blocks[:, OUT_BAG], bags)
    return walk, np.stack([first_keys, out_bags, out_bags.argsort(kind="stable").argsort()], 1)


@kernel
def _find_blocks(
    lines: tl.tensor,
    line_count: tl.int32,
    bag_count: tl.int32,
    starts: tl.tensor,
    ids: tl.tensor,
    offsets: tl.tensor,
    last_key: tl.int64,
    faults: tl.tensor,
    blocks: tl.tensor,
    block_count: tl.int32,
    size: tl.int32,
    places: tl.tensor,
    local: tl.tensor,
    out_bags: tl.tensor,
    positions: tl.tensor | None,
) -> None:
    """Each entry's row block, its row in that block, and its bag in the output."""
    entry = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    _, _, _, within, position, key = locate(
        entry, size, lines, line_count, bag_count, starts, ids, offsets, last_key, faults
    )
    block = blocks + search(blocks + _FIRST_KEY, _COLUMNS, block_count, key) * _COLUMNS
    tl.store(places + entry, tl.load(block + _PLACE), entry < size)
    tl.store(local + entry, key - tl.load(block + _FIRST_KEY), entry < size)
    tl.store(out_bags + entry, tl.load(block + _OUT_BAG) + within, entry < size)
    if positions is not None:
        tl.store(positions + entry, position, entry < size)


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
    order: tl.tensor,
    id_count: tl.int32,
    local: tl.tensor,
    out_bags: tl.tensor,
    positions: tl.tensor | None,
    bag_count: tl.int64,
    ids: tl.tensor,
    lengths: tl.tensor,
    offsets: tl.tensor,
    origins: tl.tensor | None,
) -> None:
    first = tl.program_id(0).to(tl.int64) * BLOCK
    item = first + tl.arange(0, BLOCK)
    origin = tl.load(order + item, item < id_count, 0)
    tl.store(ids + item, tl.load(local + origin), item < id_count)
    if positions is not None:
        tl.store(origins + item, tl.load(positions + origin), item < id_count)
    if first <= bag_count:
        # The program first finds its own stretch of the entries, so each bag's search is short.
        low = _first_entry(order, out_bags, id_count * 0, id_count, first)
        high = _first_entry(order, out_bags, low, id_count, tl.minimum(first + BLOCK, bag_count))
        start = _first_entry(order, out_bags, low, high, item)
        tl.store(offsets + item, start, item <= bag_count)
        tl.store(lengths + item, _first_entry(order, out_bags, low, high, item + 1) - start, item < bag_count)
