"""`find` and `admit` for a dynamic table's id-to-row index, in Triton. An id hashes to a *bucket* of up to
128 rows. Each row has an id, a *tag* (its 16-bit fingerprint) and a *score*: the step of the last update
times 2**32, plus the number of updates, or 0 for an empty row.

`admit` sorts the ids by bucket, and one program then works through a bucket, with a row in each lane.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from distembed_kernels import buckets, id_index
from distembed_kernels.gpu.functions import add_to_counter, row_hash, search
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
_COUNT_MASK, _MAX_INT64 = tl.constexpr(2**32 - 1), tl.constexpr(2**63 - 1)


def find(indexes: Indexes, bags: Bags) -> tuple[Tensor, Tensor]:
    """Implements `find` in Triton: returns each dynamic id's row or -1, and how many have no row."""
    ids, constants = bags.ids, bags.segments.plan(dynamic_segments, indexes.is_dynamic)
    rows, absent = torch.empty_like(ids, dtype=torch.int64), ids.new_zeros(1, dtype=torch.int64)
    if not (count := len(constants.arrays[0])):
        return rows.copy_(ids), absent
    batch = constants.on(ids.device)[0], count, ids, len(ids), bags.offsets
    launch(_find, (cdiv(len(ids), _FIND_TILE.value),), ids.device, indexes.on_device, *batch, rows, absent)
    return rows, absent


def admit(indexes: Indexes, bags: Bags, rows: Tensor, commit: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Implements `admit`: returns `rows` with the new ids' rows filled in, int8 flags for the admitted ids,
    and each table's counts of admitted, replaced and dropped ids.
    """
    ids, constants = bags.ids, bags.segments.plan(dynamic_segments, indexes.is_dynamic)
    descriptors, no_bucket, device, count = indexes.on_device, indexes.bucket_count, ids.device, len(ids)
    out, is_new = torch.empty_like(rows), torch.empty_like(rows, dtype=torch.int8)
    counts = rows.new_zeros(len(indexes), 3)
    if not len(constants.arrays[0]) or not count:
        return out.copy_(rows), is_new.zero_(), counts
    priorities = torch.empty_like(rows)
    keys = torch.empty_like(rows, dtype=torch.int32 if no_bucket <= np.iinfo(np.int32).max else torch.int64)
    batch = constants.on(device)[0], len(constants.arrays[0]), ids, count, bags.offsets, rows
    launch(
        _sort_keys,
        (cdiv(count, _BLOCK.value),),
        device,
        descriptors,
        *batch,
        no_bucket,
        priorities,
        keys,
        out,
        is_new,
    )
    by_priority = priorities.sort(stable=True).indices
    keys, by_bucket = keys[by_priority].sort(stable=True)
    ordered = keys, by_priority[by_bucket], count, no_bucket
    results = out, is_new, counts, int(commit)
    grid = (cdiv(count, _HEADS.value),)
    launch(_admit, grid, device, descriptors, len(indexes), ids, rows, *ordered, *results, maxnreg=255)
    return out, is_new, counts


@triton.jit
def _bucket_rows(descriptor: tl.tensor, bucket: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns a bucket's first row in the shard, and its row count, which is 0 if another shard holds it."""
    size, larger = tl.load(descriptor + _SIZE), tl.load(descriptor + _LARGER)
    start = bucket * size + tl.minimum(bucket, larger) - tl.load(descriptor + _FIRST_ROW)
    size += (bucket < larger).to(tl.int64)
    return start, tl.where((start >= 0) & (start + size <= tl.load(descriptor + _ROWS)), size, 0)


@triton.jit
def _tag(ids: tl.tensor) -> tl.tensor:
    """Returns each id's nonzero int16 fingerprint, by which a bucket is searched."""
    return (id_hash(ids) | 1).to(tl.int16)


@kernel
def _find(
    descriptors: tl.tensor,  # [tables, COLUMNS]
    segments: tl.tensor,  # [segments, 6]
    segment_count: tl.int32,
    ids: tl.tensor,  # [ids]
    id_count: tl.int64,
    offsets: tl.tensor,  # [bags + 1]
    rows: tl.tensor,  # [ids]
    absent: tl.tensor,  # [1]
) -> None:
    """The kernel of `find`: writes each dynamic id's row or -1 to `rows`, and counts the -1s in `absent`."""
    position = tl.program_id(0).to(tl.int64) * _FIND_TILE + tl.arange(0, _FIND_TILE)
    table, dynamic = table_of(segments, segment_count, offsets, position, id_count)
    descriptor = descriptors + table * _COLUMNS
    wanted = tl.load(ids + position, position < id_count, 0).to(tl.int64)
    start, size = _bucket_rows(descriptor, bucket_of(wanted, tl.load(descriptor + _BUCKETS)))
    lane = tl.arange(0, _LANES)[None, :]
    row, inside = start[:, None] + lane, dynamic[:, None] & (lane < size[:, None])
    tags = tl.load(descriptor + _TAGS).to(tl.pointer_type(tl.int16))
    entries = tl.load(descriptor + _ENTRIES).to(tl.pointer_type(tl.int64))
    same_tag = inside & (tl.load(tags[:, None] + row, inside, 0) == _tag(wanted)[:, None])
    hit = same_tag & (tl.load(entries[:, None] + 2 * row, same_tag, 0) == wanted[:, None])
    lane_found = tl.max(tl.where(hit, lane, -1), 1)
    ttl = tl.load(descriptor + _TTL)
    ages = (lane_found >= 0) & (ttl > 0)
    age = tl.load(descriptor + _STEP) - (tl.load(entries + 2 * (start + lane_found) + 1, ages, 0) >> 32)
    found = tl.where((lane_found < 0) | (ages & (age >= ttl)), -1, start + lane_found)
    tl.store(rows + position, tl.where(dynamic, found, wanted), position < id_count)
    add_to_counter(absent, dynamic & (found < 0))


@kernel
def _sort_keys(
    descriptors: tl.tensor,  # [tables, COLUMNS]
    segments: tl.tensor,  # [segments, 6]
    segment_count: tl.int32,
    ids: tl.tensor,  # [ids]
    id_count: tl.int64,
    offsets: tl.tensor,  # [bags + 1]
    rows: tl.tensor,  # [ids]
    no_bucket: tl.int64,  # the key of an id that is in no dynamic table
    priorities: tl.tensor,  # [ids]
    keys: tl.tensor,  # [ids] buckets, numbered through all the tables
    out: tl.tensor,  # [ids]
    is_new: tl.tensor,  # [ids]
) -> None:
    """Writes the two keys by which `admit` sorts the ids: the bucket to `keys`, and a hash to `priorities`.

    It also copies `rows` to `out`, and zeroes `is_new`.
    """
    position = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    valid = position < id_count
    table, dynamic = table_of(segments, segment_count, offsets, position, id_count)
    descriptor, tile_ids = descriptors + table * _COLUMNS, tl.load(ids + position, valid, 0).to(tl.int64)
    key = tl.load(descriptor + _FIRST_KEY) + bucket_of(tile_ids, tl.load(descriptor + _BUCKETS))
    tl.store(keys + position, tl.where(dynamic, key, no_bucket), valid)
    tl.store(priorities + position, row_hash(tl.load(descriptor + _STEP) + 1, tile_ids).to(tl.int64), valid)
    tl.store(out + position, tl.load(rows + position, valid, 0), valid)
    tl.store(is_new + position, 0, valid)


@triton.jit
def _first_lane(flags: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Returns the index of the first true value among `SIZE` flags, or `SIZE` if there is none."""
    return tl.min(tl.where(flags, tl.arange(0, SIZE), SIZE))


@triton.jit
def _next_score(score: tl.tensor, step: tl.tensor) -> tl.tensor:
    """The score after one more update, in `step`."""
    return (step << 32) + (score & _COUNT_MASK) + 1


@triton.jit
def _load_chunk(
    ids: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    count: tl.tensor,
    key: tl.tensor,
    cursor: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Loads `_CHUNK` of the ids sorted by bucket, from `cursor` on.

    Returns four vectors: whether each id is in the bucket `key`, its position in the batch, the id, and its
    row.
    """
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
    descriptors: tl.tensor,  # [tables, COLUMNS]
    table_count: tl.int32,
    ids: tl.tensor,  # [ids]
    rows: tl.tensor,  # [ids]
    keys: tl.tensor,  # [ids] buckets, numbered through all the tables
    order: tl.tensor,  # [ids] each sorted id's position
    count: tl.int64,
    no_bucket: tl.int64,  # the key of an id that is in no dynamic table
    out: tl.tensor,  # [ids]
    is_new: tl.tensor,  # [ids]
    counts: tl.tensor,  # [tables, 3]
    commit: tl.int32,
) -> None:
    """Runs `_admit_bucket` for each bucket whose first sorted id is in this program's tile."""
    first = tl.program_id(0).to(tl.int64) * _HEADS
    entry = first + tl.arange(0, _HEADS)
    found = tl.load(keys + entry, entry < count, no_bucket)
    heads = (found < no_bucket) & (tl.load(keys + entry - 1, (entry > 0) & (entry < count), -1) != found)
    head = _first_lane(heads, _HEADS)
    while head < _HEADS:
        key = tl.load(keys + first + head)
        table = search(descriptors + _FIRST_KEY, _COLUMNS, table_count, key)
        descriptor, totals = descriptors + table * _COLUMNS, counts + 3 * table
        _admit_bucket(
            descriptor, ids, rows, keys, order, count, key, first + head, out, is_new, totals, commit
        )
        head = _first_lane(heads & (tl.arange(0, _HEADS) > head), _HEADS)


@triton.jit
def _admit_bucket(
    descriptor: tl.tensor,
    ids: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    count: tl.tensor,
    key: tl.tensor,
    first: tl.tensor,
    out: tl.tensor,
    is_new: tl.tensor,
    totals: tl.tensor,
    commit: tl.tensor,
) -> None:
    """Gives rows to the new ids of the bucket `key`, and with `commit` stores its new ids, tags and scores.

    The bucket's ids start at `first` in the sorted order. It writes the new rows to `out`, flags each
    admitted id in `is_new`, and adds the admitted, replaced and dropped ids to `totals`.
    """
    start, size = _bucket_rows(descriptor, key - tl.load(descriptor + _FIRST_KEY))
    step = tl.load(descriptor + _STEP) + 1
    ttl = tl.load(descriptor + _TTL)
    evict = tl.load(descriptor + _EVICT)
    admit_after, lane = tl.load(descriptor + _ADMIT_AFTER), tl.arange(0, _LANES)
    inside = lane < size

    updated, new, stop = lane < 0, tl.zeros((), tl.int32), first
    while tl.load(keys + stop, stop < count, -1) == key:
        member, _, _, row = _load_chunk(ids, rows, keys, order, count, key, stop)
        updated |= tl.max((member[:, None] & (row[:, None] == start + lane[None, :])).to(tl.int32), 0) > 0
        new |= tl.max((member & (row < 0)).to(tl.int32))
        stop += _CHUNK
    updated &= inside
    needed = updated | (inside & (new > 0))  # a bucket with no new id reads only the scores that change
    entries = tl.load(descriptor + _ENTRIES).to(tl.pointer_type(tl.int64)) + 2 * (start + lane)
    score = tl.load(entries + 1, needed, 0)

    if (new > 0) & (size > 0):
        row_ids = tl.load(entries, inside, 0)
        waits = inside & (tl.load(descriptor + _WAITING) != 0)
        waiting = tl.load(descriptor + _WAITING).to(tl.pointer_type(tl.int64)) + 2 * (start + lane)
        waiting_ids, waiting_scores = tl.load(waiting, waits, 0), tl.load(waiting + 1, waits, 0)
        if admit_after > 1:
            seen = lane < 0
            for cursor in range(first, stop, _CHUNK):
                member, _, tile_ids, row = _load_chunk(ids, rows, keys, order, count, key, cursor)
                again = (member & (row < 0))[:, None] & (tile_ids[:, None] == waiting_ids[None, :])
                seen |= tl.max(again.to(tl.int32), 0) > 0
            waiting_scores = tl.where(
                seen & (waiting_scores != 0), _next_score(waiting_scores, step), waiting_scores
            )

        for cursor in range(first, stop, _CHUNK):
            member, position, tile_ids, row = _load_chunk(ids, rows, keys, order, count, key, cursor)
            item = tl.arange(0, _CHUNK)
            later = member & (cursor + item > first)
            before = tl.load(ids + tl.load(order + cursor + item - 1, later, 0), later, 0)
            pending = member & (row < 0) & ~(later & (before == tile_ids))
            taken, turn = item < 0, _first_lane(pending, _CHUNK)
            while turn < _CHUNK:
                id_ = tl.sum(tl.where(item == turn, tile_ids, 0))
                listed = (waiting_scores != 0) & (waiting_ids == id_)
                times = tl.max(tl.where(listed, waiting_scores & _COUNT_MASK, 0))
                if (admit_after == 1) | (times >= admit_after):
                    row_ids, score, target = _choose_row(
                        row_ids, score, inside & ~updated, id_, step, ttl, evict
                    )
                    chosen = lane == target
                    tl.atomic_add(totals + tl.where(target < _LANES, _ADMITTED, _DROPPED), 1, sem="relaxed")
                    add_to_counter(totals + _REPLACED, chosen & (score != 0))
                    row_ids, score = tl.where(chosen, id_, row_ids), tl.where(chosen, 0, score)
                    updated |= chosen
                    taken |= (item == turn) & (target < _LANES)
                    listed &= target < _LANES
                    waiting_ids = tl.where(listed, 0, waiting_ids)
                    waiting_scores = tl.where(listed, 0, waiting_scores)
                elif times == 0:
                    least = tl.min(tl.where(inside, waiting_scores, _MAX_INT64))
                    chosen = (lane == _first_lane(inside & (waiting_scores == least), _LANES)) & (
                        (least >> 32) < step
                    )
                    waiting_ids = tl.where(chosen, id_, waiting_ids)
                    waiting_scores = tl.where(chosen, (step << 32) + 1, waiting_scores)
                turn = _first_lane(pending & (item > turn), _CHUNK)
            hit = updated[None, :] & (tile_ids[:, None] == row_ids[None, :])
            lane_found = tl.max(tl.where(hit, lane[None, :], -1), 1)
            tl.store(out + position, start + lane_found, member & (row < 0) & (lane_found >= 0))
            tl.store(is_new + position, 1, taken)

        tags = tl.load(descriptor + _TAGS).to(tl.pointer_type(tl.int16)) + start + lane
        tl.debug_barrier()  # every thread has read the old entries
        tl.store(tags, tl.where(updated | (score != 0), _tag(row_ids), 0), inside & (commit != 0))
        tl.store(entries, row_ids, inside & (commit != 0))
        tl.store(waiting, waiting_ids, waits & (commit != 0))
        tl.store(waiting + 1, waiting_scores, waits & (commit != 0))
    tl.debug_barrier()
    tl.store(entries + 1, tl.where(updated, _next_score(score, step), score), needed & (commit != 0))


@triton.jit
def _choose_row(
    row_ids: tl.tensor,
    score: tl.tensor,
    replaceable: tl.tensor,
    id_: tl.tensor,
    step: tl.tensor,
    ttl: tl.tensor,
    evict: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Chooses a row of the bucket for a new id, among the `replaceable` ones.

    It prefers the id's own expired row, then an empty row, then the LRU or LFU victim. Returns the bucket's
    ids and scores, with any expired rows that it cleared set to 0, and the chosen row, or `_LANES` for none.
    """
    own = replaceable & (score != 0) & (row_ids == id_)
    target = _first_lane(own, _LANES)
    full = (target == _LANES) & (_first_lane(replaceable & (score == 0), _LANES) == _LANES)
    gone = own | (full & replaceable & (ttl > 0) & (step - (score >> 32) >= ttl))
    row_ids, score = tl.where(gone, 0, row_ids), tl.where(gone, 0, score)
    if target == _LANES:
        target = _first_lane(replaceable & (score == 0), _LANES)
    if (target == _LANES) & (evict != _NEVER):
        worth = tl.where(evict == _LRU, score >> 32, score & _COUNT_MASK)
        weakest = replaceable & (worth == tl.min(tl.where(replaceable, worth, _MAX_INT64)))
        tie = id_hash(row_ids).to(tl.int64)
        target = _first_lane(weakest & (tie == tl.min(tl.where(weakest, tie, _MAX_INT64))), _LANES)
    return row_ids, score, target
