"""A bucket's 128 tags are compared at once, so finding an id reads one entry."""

from typing import Any

import numpy as np
import torch
from numpy import int16, int64, uint64
from torch import Tensor

from distembed_kernels.buckets import BUCKET_ROWS, HASH_KEY
from distembed_kernels.cpu import noise as cpu_noise
from distembed_kernels.cpu import simd, threads
from distembed_kernels.cpu import sort as cpu_sort
from distembed_kernels.cpu.bags import Index, at, id_span, index_of, within
from distembed_kernels.id_index import (
    ADMIT_AFTER,
    ADMITTED,
    BUCKETS,
    CAPACITY,
    DROPPED,
    ENTRIES,
    EVICT,
    FIRST_ROW,
    LARGER,
    LRU,
    NEVER,
    REPLACED,
    ROWS,
    SIZE,
    STEP,
    TAGS,
    TTL,
    WAITING,
    Indexes,
)
from distembed_kernels.memory import scratch, scratch_copy
from distembed_kernels.segments import BAGS, TABLE, Bags, Segments

_TASK_IDS, _AHEAD = 1024, 32
_COUNT = 2**32 - 1
Geometry = tuple[int, int, int, int]  # buckets, the smaller size, how many are larger, the shard's first row


@simd.inline
def _hash(id_: int) -> Any:
    return cpu_noise.row_hash(HASH_KEY, id_)


@simd.inline
def _bucket(z: Any, shape: Geometry) -> Any:
    return int64((z >> uint64(32)) * uint64(shape[0]) >> uint64(32))


@simd.inline
def _start(bucket: int, shape: Geometry) -> int:
    return bucket * shape[1] + min(bucket, shape[2]) - shape[3]


@simd.inline
def _geometry(shard: np.ndarray) -> Geometry:
    return shard[BUCKETS], shard[SIZE], shard[LARGER], shard[FIRST_ROW]


@simd.inline
def _id(entries: int, row: int) -> int:
    return simd.read(entries, 2 * row, int64)


@simd.inline
def _score(entries: int, row: int) -> int:
    return simd.read(entries, 2 * row + 1, int64)


@simd.inline
def _set(entries: int, row: int, id_: int, score: int) -> None:
    simd.write(entries, 2 * row, int64(id_))
    simd.write(entries, 2 * row + 1, int64(score))


@simd.inline
def _counted(score: int, step: int) -> int:
    return (step << 32) + (score & _COUNT) + 1


@simd.helper
def _scan(entries: int, start: int, stop: int, id_: int) -> int:
    for row in range(start, stop):
        if _id(entries, row) == id_ and _score(entries, row):
            return row
    return -1


@simd.jit
def _find(
    queue: np.ndarray, shards: np.ndarray, ids: Index, offsets: Index, segments: np.ndarray, out: int
) -> int:
    absent = number = 0
    mine = simd.next_task(queue)
    for s in range(len(segments)):
        shard = shards[segments[s, TABLE]]
        if not shard[CAPACITY]:
            continue
        entries, tags, rows, step, ttl = shard[ENTRIES], shard[TAGS], shard[ROWS], shard[STEP], shard[TTL]
        shape, (first, last) = _geometry(shard), id_span(ids, offsets, segments[s])
        for begin in range(first, last, _TASK_IDS):
            number += 1
            if number - 1 != mine:
                continue
            mine, end = simd.next_task(queue), min(begin + _TASK_IDS, last)
            # Three passes, each of which prefetches for the next: an id's bucket, the first tag like its own,
            # and that entry.
            for position in range(begin, end):
                z = _hash(at(ids, position))
                simd.write(out, position, _start(_bucket(z, shape), shape) << 16 | int64(z & uint64(0xFFFF)))
            for position in range(begin - _AHEAD, end):
                later = simd.read(out, min(position + _AHEAD, end - 1), int64) >> 16
                simd.prefetch_tile_l2(tags + 2 * later, BUCKET_ROWS // 2, 32)
                if position < begin:
                    continue
                word = simd.read(out, position, int64)
                start, row = word >> 16, -1
                if within(start, rows):
                    lane = simd.first_equal(tags + 2 * start, int16(word | 1))
                    row = start + lane if lane < BUCKET_ROWS else -1
                simd.write(out, position, row)
                simd.prefetch_l2(entries + 16 * row)
            for position in range(begin, end):
                row, id_ = simd.read(out, position, int64), at(ids, position)
                if row >= 0 and _id(entries, row) != id_:  # another id has the same tag
                    row = _scan(entries, row, min(row + BUCKET_ROWS, rows), id_)
                if ttl and row >= 0 and step - (_score(entries, row) >> 32) >= ttl:
                    row = -1
                simd.write(out, position, row)
                absent += row < 0
    return absent


def _dynamic_bags(segments: Segments, is_dynamic: bytes) -> int:
    return int(segments.array[np.frombuffer(is_dynamic, bool)[segments.array[:, TABLE]], BAGS].sum())


def find(indexes: Indexes, bags: Bags) -> tuple[Tensor, Tensor]:
    ids, offsets, _, segments, _ = bags
    rows = scratch(len(ids), torch.int64, ids.device)
    if segments.plan(_dynamic_bags, indexes.is_dynamic) < len(offsets) - 1:  # some ids pass through
        rows.copy_(ids)
    arguments = indexes.on_device.numpy(), index_of(ids), index_of(offsets), segments.array
    absent = threads.run(_find, threads.count(8 * ids.numel()), *arguments, rows.data_ptr())
    return rows, torch.from_numpy(np.array([absent]))


@simd.inline
def _is_marked(marks: int, row: int) -> bool:
    return simd.read(marks, row >> 6, int64) >> (row & 63) & 1 != 0


@simd.inline
def _mark(marks: int, row: int) -> None:
    simd.write(marks, row >> 6, simd.read(marks, row >> 6, int64) | 1 << (row & 63))


@simd.helper
def _has_waited(waiting: int, start: int, stop: int, id_: int, step: int, admit_after: int) -> bool:
    weakest = start
    for row in range(start, stop):
        score = _score(waiting, row)
        if score and _id(waiting, row) == id_:
            return score & _COUNT >= admit_after
        if score < _score(waiting, weakest):
            weakest = row
    if _score(waiting, weakest) >> 32 < step:
        _set(waiting, weakest, id_, _counted(0, step))
    return False


@simd.helper
def _make_room(shard: np.ndarray, marks: int, start: int, stop: int, id_: int) -> int:
    """The row to take, or -1. It is left with a score only if a live row is evicted."""
    entries, tags, step, ttl = shard[ENTRIES], shard[TAGS], shard[STEP] + 1, shard[TTL]
    if ttl and simd.first_equal(tags + 2 * start, int16(_hash(id_) | uint64(1))) < BUCKET_ROWS:
        row = _scan(entries, start, stop, id_)
        if row >= 0:
            _set(entries, row, 0, 0)
            return row
    row = start + simd.first_equal(tags + 2 * start, int16(0))
    if row >= stop and ttl:
        for each in range(stop - 1, start - 1, -1):
            if step - (_score(entries, each) >> 32) >= ttl and not _is_marked(marks, each):
                _set(entries, each, 0, 0)
                simd.write(tags, each, int16(0))
                row = each
    if row < stop:
        return row
    if shard[EVICT] == NEVER:
        return -1
    shift, row, least, tie = 32 if shard[EVICT] == LRU else 0, -1, _COUNT + 1, int64(0)
    for each in range(start, stop):  # with no branch, since the least so far changes unpredictably
        least = min(least, _score(entries, each) >> shift & _COUNT | _is_marked(marks, each) << 32)
    for each in range(start, stop):
        if _score(entries, each) >> shift & _COUNT == least and not _is_marked(marks, each):
            z = int64(_hash(_id(entries, each)))
            if row < 0 or z < tie:
                row, tie = each, z
    return row


@simd.helper
def _sort_new(shard: np.ndarray, ids: Index, new: int, spare: int, count: int) -> int:
    """Orders the positions in `new` by bucket and then as `admit` says, each with its bucket in the bits
    above. Returns the buffer that holds them."""
    shape, step, shift = _geometry(shard), shard[STEP] + 1, cpu_sort.bits_below(ids[1])
    bits = max(1, min(8, 62 - shift - cpu_sort.bits_below(shape[0])))  # of the order; the rest seldom matters
    for i in range(count):
        position = simd.read(new, i, int64)
        top = (int64(cpu_noise.row_hash(step, at(ids, position))) >> (64 - bits)) + (1 << bits - 1)
        simd.write(new, i, (_bucket(_hash(at(ids, position)), shape) << bits | top) << shift | position)
    keys, _ = cpu_sort.sort(new, spare, count, shift)
    first, mask = 0, (1 << shift) - 1
    for i in range(1, count + 1):
        if i == count or simd.read(keys, i, int64) >> shift != simd.read(keys, first, int64) >> shift:
            _order_ties(keys, first, i, ids, step, mask)
            first = i
    for i in range(count):
        key = simd.read(keys, i, int64)
        simd.write(keys, i, key >> shift + bits << shift | key & mask)
    return keys


@simd.helper
def _order_ties(keys: int, first: int, last: int, ids: Index, step: int, mask: int) -> None:
    """Moves all occurrences of the earliest id to the front, and so on. Mostly there is only one id."""
    while last - first > 1:
        earliest = at(ids, simd.read(keys, first, int64) & mask)
        for i in range(first + 1, last):
            id_ = at(ids, simd.read(keys, i, int64) & mask)
            if id_ != earliest and int64(cpu_noise.row_hash(step, id_)) < int64(
                cpu_noise.row_hash(step, earliest)
            ):
                earliest = id_
        for i in range(first, last):
            key = simd.read(keys, i, int64)
            if at(ids, key & mask) == earliest:
                simd.write(keys, i, simd.read(keys, first, int64))
                simd.write(keys, first, key)
                first += 1


@simd.helper
def _copy_bucket(shard: np.ndarray, start: int, stop: int, saved: int, restore: bool) -> None:
    for part, (base, size) in enumerate(((shard[ENTRIES], 8), (shard[WAITING], 8), (shard[TAGS], 1))):
        source, target = base + 2 * size * start, saved + 16 * BUCKET_ROWS * part
        if restore:
            source, target = target, source
        for item in range(size * (stop - start) if base else 0):
            simd.write(target, item, simd.read(source, item, int16))


@simd.jit
def _admit(
    queue: np.ndarray,
    shards: np.ndarray,
    ids: Index,
    offsets: Index,
    segments: np.ndarray,
    first_segments: np.ndarray,
    out: int,
    fresh: int,
    counts: np.ndarray,
    commit: bool,
) -> int:
    shift = cpu_sort.bits_below(ids[1])
    mask = (1 << shift) - 1
    while True:
        t = simd.next_task(queue)
        if t >= len(shards):
            return 0
        shard, room = shards[t], 1
        if not shard[CAPACITY]:
            continue
        entries, tags, waiting, rows = shard[ENTRIES], shard[TAGS], shard[WAITING], shard[ROWS]
        step, admit_after, shape = shard[STEP] + 1, shard[ADMIT_AFTER], _geometry(shard)
        for s in range(first_segments[t], first_segments[t + 1]):
            first, last = id_span(ids, offsets, segments[s])
            room += last - first
        memory, bitmap = np.empty(3 * room + 6 * BUCKET_ROWS, np.int64), np.zeros(rows // 64 + 1, np.int64)
        updated, marks = int64(memory.ctypes.data), int64(bitmap.ctypes.data)
        new, saved = updated + 8 * room, updated + 24 * room

        distinct = missing = 0
        for s in range(first_segments[t], first_segments[t + 1]):
            first, last = id_span(ids, offsets, segments[s])
            for position in range(first, last):
                row = simd.read(out, position, int64)
                if within(row, rows):
                    simd.write(updated, distinct, row)
                    distinct += not _is_marked(marks, row)
                    _mark(marks, row)
                else:
                    simd.write(new, missing, position)
                    missing += 1

        new, first = _sort_new(shard, ids, new, new + 8 * room, missing), 0
        while first < missing:
            bucket, last = simd.read(new, first, int64) >> shift, first + 1
            while last < missing and simd.read(new, last, int64) >> shift == bucket:
                last += 1
            # The tags of a bucket some way ahead; and the entries of the next, if it is full.
            later = _start(simd.read(new, min(last + _AHEAD // 2, missing - 1), int64) >> shift, shape)
            simd.prefetch_span_l2(tags + 2 * later, 2 * BUCKET_ROWS)
            later = _start(simd.read(new, min(last, missing - 1), int64) >> shift, shape)
            if within(later, rows):
                lane = simd.first_equal(tags + 2 * later, int16(0))
                if lane < shape[1]:
                    simd.prefetch_l2(entries + 16 * (later + lane))
                else:
                    simd.prefetch_span_l2(entries + 16 * later, 16 * BUCKET_ROWS)
            start, stop, members, first = (
                _start(bucket, shape),
                _start(bucket + 1, shape),
                range(first, last),
                last,
            )
            if start < 0 or stop > rows:
                continue
            if not commit:
                _copy_bucket(shard, start, stop, saved, False)
            previous, row = 0, -1
            for i in members:
                id_ = at(ids, simd.read(new, i, int64) & mask)
                if admit_after > 1 and (i == members.start or id_ != previous):
                    row = _scan(waiting, start, stop, id_)
                    if row >= 0:
                        _set(waiting, row, id_, _counted(_score(waiting, row), step))
                previous = id_
            for i in members:
                position = simd.read(new, i, int64) & mask
                id_ = at(ids, position)
                if i == members.start or id_ != previous:
                    previous, row = id_, -1
                    if admit_after == 1 or _has_waited(waiting, start, stop, id_, step, admit_after):
                        row = _make_room(shard, marks, start, stop, id_)
                        counts[t, DROPPED if row < 0 else ADMITTED] += 1
                    if row >= 0:
                        counts[t, REPLACED] += _score(entries, row) != 0
                        _set(entries, row, id_, 0)
                        simd.write(tags, row, int16(_hash(id_) | uint64(1)))
                        _mark(marks, row)
                        simd.write(updated, distinct, row)
                        distinct += 1
                        simd.write(fresh, position, np.int8(1))
                        waited = _scan(waiting, start, stop if waiting else start, id_)
                        if waited >= 0:
                            _set(waiting, waited, 0, 0)
                simd.write(out, position, row)
            if not commit:
                _copy_bucket(shard, start, stop, saved, True)

        for i in range(distinct if commit else 0):
            simd.prefetch_l2(entries + 16 * simd.read(updated, min(i + 2 * _AHEAD, distinct - 1), int64))
            row = simd.read(updated, i, int64)
            simd.write(entries, 2 * row + 1, _counted(_score(entries, row), step))
        memory[0] = bitmap[0]  # Numba frees an array after its last use, whoever holds its address


def admit(indexes: Indexes, bags: Bags, rows: Tensor, commit: bool) -> tuple[Tensor, Tensor, Tensor]:
    out, fresh = scratch_copy(rows), torch.zeros_like(rows, dtype=torch.int8)
    counts, workers = np.zeros((len(indexes), 3), np.int64), threads.count(5 * rows.numel())
    batch = index_of(bags.ids), index_of(bags.offsets), *bags.segments.plan(cpu_sort.by_table, len(indexes))
    results = out.data_ptr(), fresh.data_ptr(), counts
    threads.run(_admit, workers, indexes.on_device.numpy(), *batch, *results, commit)
    return out, fresh, torch.from_numpy(counts)
