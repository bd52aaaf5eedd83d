"""`find` and `admit` for a dynamic table's id-to-row index, in Numba. An id hashes to a *bucket* of up to 128
rows. Each row has an *entry* of (id, score) and a *tag*, a 16-bit fingerprint of the id. A *score* is the
step of the last update times 2**32, plus the number of updates, or 0 for an empty row. `waiting` has such
entries too, as admission counters for ids that have no row yet.

A bucket's tags are compared at once, so finding an id reads one entry.
"""

import numpy as np
import torch
from numpy import int16, int64, uint64
from torch import Tensor

from distembed_kernels.buckets import BUCKET_ROWS, HASH_KEY
from distembed_kernels.cpu import launch, simd
from distembed_kernels.cpu import noise as cpu_noise
from distembed_kernels.cpu import sort as cpu_sort
from distembed_kernels.cpu.launch import IntVector, id_span, in_range, int_vector, read_int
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
_COUNT_MASK = 2**32 - 1
Geometry = tuple[int, int, int, int]  # buckets, the smaller size, how many are larger, the shard's first row


@simd.inline
def _hash(id_: int) -> uint64:
    """Returns the uint64 hash that picks an id's bucket and tag."""
    return cpu_noise.row_hash(HASH_KEY, id_)


@simd.inline
def _bucket(z: uint64, geometry: Geometry) -> int64:
    """The bucket of the id whose hash is `z`."""
    return int64((z >> uint64(32)) * uint64(geometry[0]) >> uint64(32))


@simd.inline
def _first_row(bucket: int, geometry: Geometry) -> int:
    """Returns a bucket's first row, relative to the shard's first row."""
    return bucket * geometry[1] + min(bucket, geometry[2]) - geometry[3]


@simd.inline
def _geometry(descriptor: np.ndarray) -> Geometry:
    """Reads from an index's descriptor the four numbers that locate its buckets; see `Geometry`."""
    return descriptor[BUCKETS], descriptor[SIZE], descriptor[LARGER], descriptor[FIRST_ROW]


@simd.inline
def _read_id(entries: int, row: int) -> int:
    """Reads the id that `row` holds, from the index entries at the address `entries`."""
    return simd.read(entries, 2 * row, int64)


@simd.inline
def _read_score(entries: int, row: int) -> int:
    """Reads a row's eviction score: its last update's step times 2**32, plus its updates; 0 if empty."""
    return simd.read(entries, 2 * row + 1, int64)


@simd.inline
def _write_entry(entries: int, row: int, id_: int, score: int) -> None:
    """Writes a row's id and eviction score to the index entries at the address `entries`."""
    simd.write(entries, 2 * row, int64(id_))
    simd.write(entries, 2 * row + 1, int64(score))


@simd.inline
def _next_score(score: int, step: int) -> int:
    """The score after one more update, in `step`."""
    return (step << 32) + (score & _COUNT_MASK) + 1


@simd.helper
def _find_row(entries: int, start: int, stop: int, id_: int) -> int:
    """The row from `start` to `stop` that holds this id, or -1."""
    for row in range(start, stop):
        if _read_id(entries, row) == id_ and _read_score(entries, row):
            return row
    return -1


@simd.jit
def _find(
    queue: np.ndarray,
    descriptors: np.ndarray,
    ids: IntVector,
    offsets: IntVector,
    segments: np.ndarray,
    out: int,
) -> int:
    """Worker loop of `find`: writes each dynamic id's row or -1 to `out`. Returns how many have no row."""
    absent = number = 0
    my_task = simd.next_task(queue)
    for s in range(len(segments)):
        descriptor = descriptors[segments[s, TABLE]]
        if not descriptor[CAPACITY]:
            continue
        entries = descriptor[ENTRIES]
        tags = descriptor[TAGS]
        rows = descriptor[ROWS]
        step = descriptor[STEP]
        ttl = descriptor[TTL]
        geometry, (first, last) = _geometry(descriptor), id_span(ids, offsets, segments[s])
        for begin in range(first, last, _TASK_IDS):
            number += 1
            if number - 1 != my_task:
                continue
            my_task, end = simd.next_task(queue), min(begin + _TASK_IDS, last)
            # Three passes, each of which prefetches for the next: an id's bucket, the first tag like its own,
            # and that entry.
            for position in range(begin, end):
                z = _hash(read_int(ids, position))
                simd.write(
                    out,
                    position,
                    _first_row(_bucket(z, geometry), geometry) << 16 | int64(z & uint64(0xFFFF)),
                )
            for position in range(begin - _AHEAD, end):
                later = simd.read(out, min(position + _AHEAD, end - 1), int64) >> 16
                simd.prefetch_tile_l2(tags + 2 * later, BUCKET_ROWS // 2, 32)
                if position < begin:
                    continue
                word = simd.read(out, position, int64)
                start, row = word >> 16, -1
                if in_range(start, rows):
                    lane = simd.first_equal(tags + 2 * start, int16(word | 1))
                    row = start + lane if lane < BUCKET_ROWS else -1
                simd.write(out, position, row)
                simd.prefetch_l2(entries + 16 * row)
            for position in range(begin, end):
                row, id_ = simd.read(out, position, int64), read_int(ids, position)
                if row >= 0 and _read_id(entries, row) != id_:  # another id has the same tag
                    row = _find_row(entries, row, min(row + BUCKET_ROWS, rows), id_)
                if ttl and row >= 0 and step - (_read_score(entries, row) >> 32) >= ttl:
                    row = -1
                simd.write(out, position, row)
                absent += row < 0
    return absent


def _count_dynamic_bags(segments: Segments, is_dynamic: bytes) -> int:
    """The number of bags that belong to dynamic tables."""
    return int(segments.array[np.frombuffer(is_dynamic, bool)[segments.array[:, TABLE]], BAGS].sum())


def find(indexes: Indexes, bags: Bags) -> tuple[Tensor, Tensor]:
    """Implements `find` on the CPU: returns each dynamic id's row or -1, and how many have no row."""
    ids, offsets, _, segments, _ = bags
    rows = scratch(len(ids), torch.int64, ids.device)
    if segments.plan(_count_dynamic_bags, indexes.is_dynamic) < len(offsets) - 1:  # some ids pass through
        rows.copy_(ids)
    arguments = indexes.on_device.numpy(), int_vector(ids), int_vector(offsets), segments.array
    absent = launch.run(_find, launch.thread_count(8 * ids.numel()), *arguments, rows.data_ptr())
    return rows, torch.from_numpy(np.array([absent]))


@simd.inline
def _is_updated(updated_bits: int, row: int) -> bool:
    """Whether the row's bit is set in the bitmap, at `updated_bits`, of the rows that this batch updates."""
    return simd.read(updated_bits, row >> 6, int64) >> (row & 63) & 1 != 0


@simd.inline
def _set_updated(updated_bits: int, row: int) -> None:
    """Sets the row's bit in the bitmap, at `updated_bits`, of the rows that this batch updates."""
    simd.write(updated_bits, row >> 6, simd.read(updated_bits, row >> 6, int64) | 1 << (row & 63))


@simd.helper
def _check_admission_counter(
    waiting: int, start: int, stop: int, id_: int, step: int, admit_after: int
) -> bool:
    """Returns whether an id's counter, among its bucket's `start` to `stop`, has reached `admit_after`.

    An id with no counter takes over the one with the lowest score, unless that was counted in this `step`.
    """
    weakest = start
    for row in range(start, stop):
        score = _read_score(waiting, row)
        if score and _read_id(waiting, row) == id_:
            return score & _COUNT_MASK >= admit_after
        if score < _read_score(waiting, weakest):
            weakest = row
    if _read_score(waiting, weakest) >> 32 < step:
        _write_entry(waiting, weakest, id_, _next_score(0, step))
    return False


@simd.helper
def _choose_row(descriptor: np.ndarray, updated_bits: int, start: int, stop: int, id_: int) -> int:
    """Returns a row from `start` to `stop` for a new id, or -1. Rows that this batch updates are spared.

    It prefers the id's own expired row, then an empty row (clearing expired ones if need be), then the LRU or
    LFU victim. Only a victim is left with a nonzero score.
    """
    entries, tags, step, ttl = descriptor[ENTRIES], descriptor[TAGS], descriptor[STEP] + 1, descriptor[TTL]
    if ttl and simd.first_equal(tags + 2 * start, int16(_hash(id_) | uint64(1))) < BUCKET_ROWS:
        row = _find_row(entries, start, stop, id_)
        if row >= 0:
            _write_entry(entries, row, 0, 0)
            return row
    row = start + simd.first_equal(tags + 2 * start, int16(0))
    if row >= stop and ttl:
        for each in range(stop - 1, start - 1, -1):
            if step - (_read_score(entries, each) >> 32) >= ttl and not _is_updated(updated_bits, each):
                _write_entry(entries, each, 0, 0)
                simd.write(tags, each, int16(0))
                row = each
    if row < stop:
        return row
    if descriptor[EVICT] == NEVER:
        return -1
    shift, row, least, tie = 32 if descriptor[EVICT] == LRU else 0, -1, _COUNT_MASK + 1, int64(0)
    for each in range(start, stop):  # with no branch, since the least so far changes unpredictably
        least = min(
            least, _read_score(entries, each) >> shift & _COUNT_MASK | _is_updated(updated_bits, each) << 32
        )
    for each in range(start, stop):
        if _read_score(entries, each) >> shift & _COUNT_MASK == least and not _is_updated(updated_bits, each):
            z = int64(_hash(_read_id(entries, each)))
            if row < 0 or z < tie:
                row, tie = each, z
    return row


@simd.helper
def _sort_new_ids(descriptor: np.ndarray, ids: IntVector, positions: int, spare: int, count: int) -> int:
    """Sorts the batch positions of `count` new ids by bucket, and then by this step's hash of the id.

    `positions` and `spare` are the addresses of two buffers. Returns the one that holds the result, in which
    each position has its bucket in the bits above it.
    """
    geometry, step, shift = _geometry(descriptor), descriptor[STEP] + 1, cpu_sort.bits_below(ids[1])
    bits = max(
        1, min(8, 62 - shift - cpu_sort.bits_below(geometry[0]))
    )  # of the order; the rest seldom matters
    for i in range(count):
        position = simd.read(positions, i, int64)
        top = (int64(cpu_noise.row_hash(step, read_int(ids, position))) >> (64 - bits)) + (1 << bits - 1)
        simd.write(
            positions,
            i,
            (_bucket(_hash(read_int(ids, position)), geometry) << bits | top) << shift | position,
        )
    keys, _ = cpu_sort.radix_sort(positions, spare, count, shift)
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
def _order_ties(keys: int, first: int, last: int, ids: IntVector, step: int, mask: int) -> None:
    """Orders `keys[first:last]`, which tie in the radix sort of `_sort_new_ids`, by their ids' full hash."""
    while last - first > 1:
        earliest = read_int(ids, simd.read(keys, first, int64) & mask)
        for i in range(first + 1, last):
            id_ = read_int(ids, simd.read(keys, i, int64) & mask)
            if id_ != earliest and int64(cpu_noise.row_hash(step, id_)) < int64(
                cpu_noise.row_hash(step, earliest)
            ):
                earliest = id_
        for i in range(first, last):
            key = simd.read(keys, i, int64)
            if read_int(ids, key & mask) == earliest:
                simd.write(keys, i, simd.read(keys, first, int64))
                simd.write(keys, first, key)
                first += 1


@simd.helper
def _copy_bucket(descriptor: np.ndarray, start: int, stop: int, saved: int, restore: bool) -> None:
    """Copies a bucket's entries, admission counters and tags to the address `saved`, or with `restore` back
    from there. It undoes a dry run of `admit`.
    """
    for part, (base, size) in enumerate(
        ((descriptor[ENTRIES], 8), (descriptor[WAITING], 8), (descriptor[TAGS], 1))
    ):
        source, target = base + 2 * size * start, saved + 16 * BUCKET_ROWS * part
        if restore:
            source, target = target, source
        for item in range(size * (stop - start) if base else 0):
            simd.write(target, item, simd.read(source, item, int16))


@simd.jit
def _admit(
    queue: np.ndarray,
    descriptors: np.ndarray,  # [tables, COLUMNS]
    ids: IntVector,
    offsets: IntVector,
    segments: np.ndarray,  # [segments, 6] by table
    first_segments: np.ndarray,  # [tables + 1]
    out: int,  # address of int64 [ids]
    is_new: int,  # address of int8 [ids]
    counts: np.ndarray,  # [tables, 3]
    commit: bool,
) -> int:
    """Worker loop of `admit`, a table per task: gives new ids rows, and with `commit` updates the scores.

    It writes the new rows to `out`, flags each admitted id in `is_new`, and adds to the table's `counts`.
    """
    shift = cpu_sort.bits_below(ids[1])
    mask = (1 << shift) - 1
    while True:
        t = simd.next_task(queue)
        if t >= len(descriptors):
            return 0
        descriptor, room = descriptors[t], 1
        if not descriptor[CAPACITY]:
            continue
        entries = descriptor[ENTRIES]
        tags = descriptor[TAGS]
        waiting = descriptor[WAITING]
        rows = descriptor[ROWS]
        step, admit_after, geometry = descriptor[STEP] + 1, descriptor[ADMIT_AFTER], _geometry(descriptor)
        for s in range(first_segments[t], first_segments[t + 1]):
            first, last = id_span(ids, offsets, segments[s])
            room += last - first
        memory, bitmap = np.empty(3 * room + 6 * BUCKET_ROWS, np.int64), np.zeros(rows // 64 + 1, np.int64)
        updated, updated_bits = int64(memory.ctypes.data), int64(bitmap.ctypes.data)
        new, saved = updated + 8 * room, updated + 24 * room

        distinct = missing = 0
        for s in range(first_segments[t], first_segments[t + 1]):
            first, last = id_span(ids, offsets, segments[s])
            for position in range(first, last):
                row = simd.read(out, position, int64)
                if in_range(row, rows):
                    simd.write(updated, distinct, row)
                    distinct += not _is_updated(updated_bits, row)
                    _set_updated(updated_bits, row)
                else:
                    simd.write(new, missing, position)
                    missing += 1

        new, first = _sort_new_ids(descriptor, ids, new, new + 8 * room, missing), 0
        while first < missing:
            bucket, last = simd.read(new, first, int64) >> shift, first + 1
            while last < missing and simd.read(new, last, int64) >> shift == bucket:
                last += 1
            # The tags of a bucket some way ahead; and the entries of the next, if it is full.
            later = _first_row(simd.read(new, min(last + _AHEAD // 2, missing - 1), int64) >> shift, geometry)
            simd.prefetch_span_l2(tags + 2 * later, 2 * BUCKET_ROWS)
            later = _first_row(simd.read(new, min(last, missing - 1), int64) >> shift, geometry)
            if in_range(later, rows):
                lane = simd.first_equal(tags + 2 * later, int16(0))
                if lane < geometry[1]:
                    simd.prefetch_l2(entries + 16 * (later + lane))
                else:
                    simd.prefetch_span_l2(entries + 16 * later, 16 * BUCKET_ROWS)
            start = _first_row(bucket, geometry)
            stop = _first_row(bucket + 1, geometry)
            members = range(first, last)
            first = last
            if start < 0 or stop > rows:
                continue
            if not commit:
                _copy_bucket(descriptor, start, stop, saved, False)
            previous, row = 0, -1
            for i in members:
                id_ = read_int(ids, simd.read(new, i, int64) & mask)
                if admit_after > 1 and (i == members.start or id_ != previous):
                    row = _find_row(waiting, start, stop, id_)
                    if row >= 0:
                        _write_entry(waiting, row, id_, _next_score(_read_score(waiting, row), step))
                previous = id_
            for i in members:
                position = simd.read(new, i, int64) & mask
                id_ = read_int(ids, position)
                if i == members.start or id_ != previous:
                    previous, row = id_, -1
                    if admit_after == 1 or _check_admission_counter(
                        waiting, start, stop, id_, step, admit_after
                    ):
                        row = _choose_row(descriptor, updated_bits, start, stop, id_)
                        counts[t, DROPPED if row < 0 else ADMITTED] += 1
                    if row >= 0:
                        counts[t, REPLACED] += _read_score(entries, row) != 0
                        _write_entry(entries, row, id_, 0)
                        simd.write(tags, row, int16(_hash(id_) | uint64(1)))
                        _set_updated(updated_bits, row)
                        simd.write(updated, distinct, row)
                        distinct += 1
                        simd.write(is_new, position, np.int8(1))
                        waited = _find_row(waiting, start, stop if waiting else start, id_)
                        if waited >= 0:
                            _write_entry(waiting, waited, 0, 0)
                simd.write(out, position, row)
            if not commit:
                _copy_bucket(descriptor, start, stop, saved, True)

        for i in range(distinct if commit else 0):
            simd.prefetch_l2(entries + 16 * simd.read(updated, min(i + 2 * _AHEAD, distinct - 1), int64))
            row = simd.read(updated, i, int64)
            simd.write(entries, 2 * row + 1, _next_score(_read_score(entries, row), step))
        memory[0] = bitmap[0]  # Numba frees an array after its last use, whoever holds its address


def admit(indexes: Indexes, bags: Bags, rows: Tensor, commit: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Implements `admit`: returns `rows` with the new ids' rows filled in, int8 flags for the admitted ids,
    and each table's counts of admitted, replaced and dropped ids.
    """
    out, is_new = scratch_copy(rows), torch.zeros_like(rows, dtype=torch.int8)
    counts, workers = np.zeros((len(indexes), 3), np.int64), launch.thread_count(5 * rows.numel())
    batch = (
        int_vector(bags.ids),
        int_vector(bags.offsets),
        *bags.segments.plan(cpu_sort.segments_by_table, len(indexes)),
    )
    results = out.data_ptr(), is_new.data_ptr(), counts
    launch.run(_admit, workers, indexes.on_device.numpy(), *batch, *results, commit)
    return out, is_new, torch.from_numpy(counts)
