"""Maps ids to the compacted rows of pruned tables, in Triton. A *run* is a range of bags that use one table's
map, and a *fault* is an out-of-range id or offset.

The host does not know how many ids a run has, so programs stride over each.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from distembed_kernels.gpu.functions import add_to_counter
from distembed_kernels.gpu.launch import kernel, launch, upload_cached
from distembed_kernels.remap.hashing import MULTIPLIER

_FIRST_BAG, _BAGS, _START, _SIZE, _LIMIT = map(tl.constexpr, range(5))
_MULTIPLIER = tl.constexpr(MULTIPLIER)
_BLOCK = 512
_MAX_PROGRAMS = 512  # for one run


@triton.jit
def _probe(table: tl.tensor, num_slots: tl.tensor, keys: tl.tensor, active: tl.tensor) -> tl.tensor:
    """Looks the `active` keys up in a linear-probing hash table. Returns their rows, and -1 for the rest."""
    mixed = keys * _MULTIPLIER
    mixed = (mixed ^ (mixed.to(tl.uint64, bitcast=True) >> 32).to(tl.int64)) * _MULTIPLIER
    slot = (mixed >> 33 & 0x7FFFFFFF) * num_slots >> 31
    rows = tl.full(keys.shape, -1, tl.int64)
    left = num_slots
    while (left > 0) & (tl.max(active.to(tl.int32)) > 0):
        key, row = tl.load(table + 2 * slot, active, 0), tl.load(table + 2 * slot + 1, active, -1)
        rows = tl.where((row >= 0) & (key == keys), row.to(tl.int64), rows)
        active = (row >= 0) & (key != keys)
        slot = tl.where(slot + 1 < num_slots, slot + 1, 0)
        left -= 1
    return rows


@kernel
def _remap(
    ids: tl.tensor,  # [ids]
    offsets: tl.tensor,  # [bags + 1]
    maps: tl.tensor,  # [entries], or [slots, 2] if `HASHED`
    runs: tl.tensor,  # [runs, 5]
    out: tl.tensor,  # [ids]
    faults: tl.tensor,  # [1]
    id_count: tl.int64,
    HASHED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The kernel of `remap`: writes the compacted row of each id of one run of bags, or -1."""
    run = runs + tl.program_id(0) * 5
    first_bag, first_entry = tl.load(run + _FIRST_BAG), tl.load(run + _START)
    size, limit = tl.load(run + _SIZE), tl.load(run + _LIMIT)
    low = tl.load(offsets + first_bag).to(tl.int64)
    high = tl.load(offsets + first_bag + tl.load(run + _BAGS)).to(tl.int64)
    well_formed = (low >= 0) & (low <= high) & (high <= id_count)
    found = (~well_formed & (tl.program_id(1) == 0) & (tl.arange(0, BLOCK) == 0)).to(tl.int64)
    start = tl.where(well_formed, low + tl.program_id(1) * BLOCK, high)
    while start < high:
        position = start + tl.arange(0, BLOCK)
        keys = tl.load(ids + position, position < high, 0).to(tl.int64)
        good = (limit == 0) | ((keys >= 0) & (keys < limit))
        mapped = good & (position < high) & (size > 0)
        if HASHED:
            rows = _probe(maps + 2 * first_entry, size, keys, mapped)
        else:
            rows = tl.load(maps + first_entry + keys, mapped, -1).to(tl.int64)
        tl.store(out + position, tl.where(good & (size == 0), keys, rows), position < high)
        found += (~good).to(tl.int64)
        start += tl.num_programs(1) * BLOCK
    add_to_counter(faults, found)


def remap(ids: Tensor, offsets: Tensor, maps: Tensor, runs: Tensor) -> tuple[Tensor, Tensor]:
    """Implements `remap_array` and `remap_hash` in Triton: returns each id's row and a fault count."""
    out, faults = torch.empty_like(ids), ids.new_zeros(1, dtype=torch.int64)
    # Twice the mean, since runs are uneven and a program with nothing to do costs little.
    programs = min(2 * ids.numel() // (_BLOCK * max(len(runs), 1)) + 1, _MAX_PROGRAMS)
    arguments = ids, offsets, maps, *upload_cached(ids.device, runs.numpy()), out, faults, ids.numel()
    launch(_remap, (len(runs), programs), ids.device, *arguments, HASHED=maps.dim() == 2, BLOCK=_BLOCK)
    return out, faults
