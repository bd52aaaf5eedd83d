"""`admit` sorts the ids by bucket. One program then works through a bucket, with its entries in registers."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from distembed_kernels import buckets, id_index
from distembed_kernels.gpu.functions import count_faults, row_hash, search
from distembed_kernels.gpu.launch import cdiv, kernel, launch
from distembed_kernels.gpu.segments import bucket_of, dynamic_segments, id_hash, table_of
from distembed_kernels.id_index import Indexes
from distembed_kernels.segments import Bags

_LANES, _COLUMNS = tl.constexpr(buckets.BUCKET_ROWS), tl.constexpr(id_index.COLUMNS)
_FIRST_ROW, _STEP, _TTL, _ADMIT_AFTER, _EVICT = map(
    tl.constexpr, range(id_index.FIRST_ROW, id_index.EVICT + 1)
)
_ENTRIES, _TAGS, _WAITING, _ROWS, _BUCKETS, _SIZE, _LARGER, _FIRST_KEY = map(
    tl.constexpr, range(id_index.ENTRIES, id_index.COLUMNS)
)
_NEVER, _LRU = tl.constexpr(id_index.NEVER), tl.constexpr(id_index.LRU)
_ADMITTED, _REPLACED, _DROPPED = map(tl.constexpr, (id_index.ADMITTED, id_index.REPLACED, id_index.DROPPED))
_FIND_TILE, _BLOCK, _HEADS, _CHUNK = map(tl.constexpr, (16, 512, 16, 16))
_COUNT, _MOST = tl.constexpr(2**32 - 1), tl.constexpr(2**63 - 1)


def find(indexes: Indexes, bags: Bags) -> tuple[Tensor, Tensor]:
    ids, constants = bags.ids, bags.segments.plan(dynamic_segments, indexes.is_dynamic)
    rows, absent = torch.empty_like(ids, dtype=torch.int64), ids.new_zeros(1, dtype=torch.int64)
    if not (count := len(constants.arrays[0])):
        return rows.copy_(ids), absent
    batch = constants.on(ids.device)[0], count, ids, len(ids), bags.offsets
    launch(_find, (cdiv(len(ids), _FIND_TILE.value),), ids.device, indexes.on_device, *batch, rows, absent)
    return rows, absent


def admit(indexes: Indexes, bags: Bags, rows: Tensor, commit: bool) -> tuple[Tensor, Tensor, Tensor]:
    ids, constants = bags.ids, bags.segments.plan(dynamic_segments, indexes.is_dynamic)
    shards, no_bucket, device, count = indexes.on_device, indexes.bucket_count, ids.device, len(ids)
    out, fresh = torch.empty_like(rows), torch.empty_like(rows, dtype=torch.int8)
    counts = rows.new_zeros(len(indexes), 3)
    if not len(constants.arrays[0]) or not count:
        return out.copy_(rows), fresh.zero_(), counts
    turns = torch.empty_like(rows)
    keys = torch.empty_like(rows, dtype=torch.int32 if no_bucket <= np.iinfo(np.int32).max else torch.int64)
    batch = constants.on(device)[0], len(constants.arrays[0]), ids, count, bags.offsets, rows
    launch(
        _sort_keys, (cdiv(count, _BLOCK.value),), device, shards, *batch, no_bucket, turns, keys, out, fresh
    )
    by_turn = turns.sort(stable=True).indices
    keys, by_bucket = keys[by_turn].sort(stable=True)
    ordered = keys, by_turn[by_bucket], count, no_bucket
    results = out, fresh, counts, int(commit)
    grid = (cdiv(count, _HEADS.value),)
    launch(_admit, grid, device, shards, len(indexes), ids, rows, *ordered, *results, maxnreg=255)
    return out, fresh, counts


@triton.jit
def _bucket_rows(shard: tl.tensor, bucket: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The bucket's first row in the shard, and its size; 0 if it lies elsewhere."""
    size, larger = tl.load(shard + _SIZE), tl.load(shard + _LARGER)
    start = bucket * size + tl.minimum(bucket, larger) - tl.load(shard + _FIRST_ROW)
    size += (bucket < larger).to(tl.int64)
    return start, tl.where((start >= 0) & (start + size <= tl.load(shard + _ROWS)), size, 0)


@triton.jit
def _tag(ids: tl.tensor) -> tl.tensor:
    return (id_hash(ids) | 1).to(tl.int16)


@kernel
def _find(
    shards: tl.tensor,
    segments: tl.tensor,
    segment_count: tl.int32,
    ids: tl.tensor,
    id_count: tl.int64,
    offsets: tl.tensor,
    rows: tl.tensor,
    absent: tl.tensor,
) -> None:
    position = tl.program_id(0).to(tl.int64) * _FIND_TILE + tl.arange(0, _FIND_TILE)
    table, dynamic = table_of(segments, segment_count, offsets, position, id_count)
    shard, wanted = shards + table * _COLUMNS, tl.load(ids + position, position < id_count, 0).to(tl.int64)
    start, size = _bucket_rows(shard, bucket_of(wanted, tl.load(shard + _BUCKETS)))
    lane = tl.arange(0, _LANES)[None, :]
    row, inside = start[:, None] + lane, dynamic[:, None] & (lane < size[:, None])
    tags = tl.load(shard + _TAGS).to(tl.pointer_type(tl.int16))
    entries = tl.load(shard + _ENTRIES).to(tl.pointer_type(tl.int64))
    alike = inside & (tl.load(tags[:, None] + row, inside, 0) == _tag(wanted)[:, None])
    hit = alike & (tl.load(entries[:, None] + 2 * row, alike, 0) == wanted[:, None])
    lane_found = tl.max(tl.where(hit, lane, -1), 1)
    ttl = tl.load(shard + _TTL)
    ages = (lane_found >= 0) & (ttl > 0)
    age = tl.load(shard + _STEP) - (tl.load(entries + 2 * (start + lane_found) + 1, ages, 0) >> 32)
    found = tl.where((lane_found < 0) | (ages & (age >= ttl)), -1, start + lane_found)
    tl.store(rows + position, tl.where(dynamic, found, wanted), position < id_count)
    count_faults(absent, dynamic & (found < 0))


@kernel
def _sort_keys(
    shards: tl.tensor,
    segments: tl.tensor,
    segment_count: tl.int32,
    ids: tl.tensor,
    id_count: tl.int64,
    offsets: tl.tensor,
    rows: tl.tensor,
    no_bucket: tl.int64,
    turns: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,
    fresh: tl.tensor,
) -> None:
    position = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    live = position < id_count
    table, dynamic = table_of(segments, segment_count, offsets, position, id_count)
    shard, named = shards + table * _COLUMNS, tl.load(ids + position, live, 0).to(tl.int64)
    key = tl.load(shard + _FIRST_KEY) + bucket_of(named, tl.load(shard + _BUCKETS))
    tl.store(keys + position, tl.where(dynamic, key, no_bucket), live)
    tl.store(turns + position, row_hash(tl.load(shard + _STEP) + 1, named).to(tl.int64), live)
    tl.store(out + position, tl.load(rows + position, live, 0), live)
    tl.store(fresh + position, 0, live)


@triton.jit
def _first(flags: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The first lane that is set, or `SIZE`."""
    return tl.min(tl.where(flags, tl.arange(0, SIZE), SIZE))


@triton.jit
def _counted(score: tl.tensor, step: tl.tensor) -> tl.tensor:
    return (step << 32) + (score & _COUNT) + 1


@triton.jit
def _chunk(
    ids: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    count: tl.tensor,
    key: tl.tensor,
    cursor: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Of some sorted entries: whether each is of this bucket, its position, its id and its row."""
    entry = cursor + tl.arange(0, _CHUNK)
    member = tl.load(keys + entry, entry < count, -1) == key
    position = tl.load(order + entry, member, 0)
    return (
        member,
        position,
        tl.load(ids + position, member, 0).to(tl.int64),
        tl.load(rows + position, member, 0),
    )


@kernel
def _admit(
    shards: tl.tensor,
    table_count: tl.int32,
    ids: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    count: tl.int64,
    no_bucket: tl.int64,
    out: tl.tensor,
    fresh: tl.tensor,
    counts: tl.tensor,
    commit: tl.int32,
) -> None:
    """Takes the buckets whose first sorted entry is in its tile."""
    first = tl.program_id(0).to(tl.int64) * _HEADS
    entry = first + tl.arange(0, _HEADS)
    found = tl.load(keys + entry, entry < count, no_bucket)
    heads = (found < no_bucket) & (tl.load(keys + entry - 1, (entry > 0) & (entry < count), -1) != found)
    head = _first(heads, _HEADS)
    while head < _HEADS:
        key = tl.load(keys + first + head)
        table = search(shards + _FIRST_KEY, _COLUMNS, table_count, key)
        shard, totals = shards + table * _COLUMNS, counts + 3 * table
        _admit_bucket(shard, ids, rows, keys, order, count, key, first + head, out, fresh, totals, commit)
        head = _first(heads & (tl.arange(0, _HEADS) > head), _HEADS)


@triton.jit
def _admit_bucket(
    shard: tl.tensor,
    ids: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    count: tl.tensor,
    key: tl.tensor,
    first: tl.tensor,
    out: tl.tensor,
    fresh: tl.tensor,
    totals: tl.tensor,
    commit: tl.tensor,
) -> None:
    start, size = _bucket_rows(shard, key - tl.load(shard + _FIRST_KEY))
    step, ttl, evict = tl.load(shard + _STEP) + 1, tl.load(shard + _TTL), tl.load(shard + _EVICT)
    admit_after, lane = tl.load(shard + _ADMIT_AFTER), tl.arange(0, _LANES)
    inside = lane < size

    updated, new, stop = lane < 0, tl.zeros((), tl.int32), first
    while tl.load(keys + stop, stop < count, -1) == key:
        member, _, _, row = _chunk(ids, rows, keys, order, count, key, stop)
        updated |= tl.max((member[:, None] & (row[:, None] == start + lane[None, :])).to(tl.int32), 0) > 0
        new |= tl.max((member & (row < 0)).to(tl.int32))
        stop += _CHUNK
    updated &= inside
    needed = updated | (inside & (new > 0))  # a bucket with no new id reads only the scores that change
    entries = tl.load(shard + _ENTRIES).to(tl.pointer_type(tl.int64)) + 2 * (start + lane)
    score = tl.load(entries + 1, needed, 0)

    if (new > 0) & (size > 0):
        held = tl.load(entries, inside, 0)
        waits = inside & (tl.load(shard + _WAITING) != 0)
        waiting = tl.load(shard + _WAITING).to(tl.pointer_type(tl.int64)) + 2 * (start + lane)
        waiter, waited = tl.load(waiting, waits, 0), tl.load(waiting + 1, waits, 0)
        if admit_after > 1:
            seen = lane < 0
            for cursor in range(first, stop, _CHUNK):
                member, _, named, row = _chunk(ids, rows, keys, order, count, key, cursor)
                again = (member & (row < 0))[:, None] & (named[:, None] == waiter[None, :])
                seen |= tl.max(again.to(tl.int32), 0) > 0
            waited = tl.where(seen & (waited != 0), _counted(waited, step), waited)

        for cursor in range(first, stop, _CHUNK):
            member, position, named, row = _chunk(ids, rows, keys, order, count, key, cursor)
            item = tl.arange(0, _CHUNK)
            later = member & (cursor + item > first)
            before = tl.load(ids + tl.load(order + cursor + item - 1, later, 0), later, 0)
            pending = member & (row < 0) & ~(later & (before == named))
            taken, turn = item < 0, _first(pending, _CHUNK)
            while turn < _CHUNK:
                id_ = tl.sum(tl.where(item == turn, named, 0))
                listed = (waited != 0) & (waiter == id_)
                times = tl.max(tl.where(listed, waited & _COUNT, 0))
                if (admit_after == 1) | (times >= admit_after):
                    held, score, target = _make_room(held, score, inside & ~updated, id_, step, ttl, evict)
                    chosen = lane == target
                    tl.atomic_add(totals + tl.where(target < _LANES, _ADMITTED, _DROPPED), 1, sem="relaxed")
                    count_faults(totals + _REPLACED, chosen & (score != 0))
                    held, score = tl.where(chosen, id_, held), tl.where(chosen, 0, score)
                    updated |= chosen
                    taken |= (item == turn) & (target < _LANES)
                    listed &= target < _LANES
                    waiter, waited = tl.where(listed, 0, waiter), tl.where(listed, 0, waited)
                elif times == 0:
                    least = tl.min(tl.where(inside, waited, _MOST))
                    chosen = (lane == _first(inside & (waited == least), _LANES)) & ((least >> 32) < step)
                    waiter, waited = tl.where(chosen, id_, waiter), tl.where(chosen, (step << 32) + 1, waited)
                turn = _first(pending & (item > turn), _CHUNK)
            hit = updated[None, :] & (named[:, None] == held[None, :])
            lane_found = tl.max(tl.where(hit, lane[None, :], -1), 1)
            tl.store(out + position, start + lane_found, member & (row < 0) & (lane_found >= 0))
            tl.store(fresh + position, 1, taken)

        tags = tl.load(shard + _TAGS).to(tl.pointer_type(tl.int16)) + start + lane
        tl.debug_barrier()  # every thread has read the old entries
        tl.store(tags, tl.where(updated | (score != 0), _tag(held), 0), inside & (commit != 0))
        tl.store(entries, held, inside & (commit != 0))
        tl.store(waiting, waiter, waits & (commit != 0))
        tl.store(waiting + 1, waited, waits & (commit != 0))
    tl.debug_barrier()
    tl.store(entries + 1, tl.where(updated, _counted(score, step), score), needed & (commit != 0))


@triton.jit
def _make_room(
    held: tl.tensor,
    score: tl.tensor,
    free: tl.tensor,
    id_: tl.tensor,
    step: tl.tensor,
    ttl: tl.tensor,
    evict: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The entries, and the lane to take among the `free` ones, or `_LANES`. It is left with a score only if a
    live row is evicted."""
    own = free & (score != 0) & (held == id_)
    target = _first(own, _LANES)
    full = (target == _LANES) & (_first(free & (score == 0), _LANES) == _LANES)
    gone = own | (full & free & (ttl > 0) & (step - (score >> 32) >= ttl))
    held, score = tl.where(gone, 0, held), tl.where(gone, 0, score)
    if target == _LANES:
        target = _first(free & (score == 0), _LANES)
    if (target == _LANES) & (evict != _NEVER):
        worth = tl.where(evict == _LRU, score >> 32, score & _COUNT)
        weakest, tie = free & (worth == tl.min(tl.where(free, worth, _MOST))), id_hash(held).to(tl.int64)
        target = _first(weakest & (tie == tl.min(tl.where(weakest, tie, _MOST))), _LANES)
    return held, score, target
