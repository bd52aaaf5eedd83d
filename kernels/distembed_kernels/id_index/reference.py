"""`find` and `admit` for a dynamic table's id-to-row index, in plain torch. An id hashes to a *bucket* of
rows. A row's *entry* is `[id, score]`, where the score is the step of the last update times 2**32, plus the
number of updates, or 0 for an empty row. Admission counters are such entries too.
"""

from collections import defaultdict

import torch
from torch import Tensor

from distembed_kernels import noise
from distembed_kernels.buckets import BUCKET_ROWS, bucket_start, buckets_of, hashes, tags_of
from distembed_kernels.id_index import ADMITTED, DROPPED, ID, LRU, NEVER, REPLACED, SCORE, STEP, Indexes
from distembed_kernels.segments import Bags, positions_by_table

_COUNT_MASK = 2**32 - 1


def find(indexes: Indexes, bags: Bags) -> tuple[Tensor, Tensor]:
    """Implements `find` in torch: returns each dynamic id's row or -1, and how many have no row."""
    ids = bags.ids
    rows, absent = ids.to(torch.int64, copy=True), ids.new_zeros(1, dtype=torch.int64)
    for table, positions in positions_by_table(bags).items():
        if (index := indexes[table]) is not None:
            capacity = index.capacity
            first = index.first_row
            ttl = index.ttl
            step = indexes.on_device[table, STEP]
            wanted = ids[positions].long()
            start = bucket_start(capacity, buckets_of(wanted, capacity)) - first
            lanes = (start[:, None] + torch.arange(BUCKET_ROWS, device=ids.device)).clamp(
                0, len(index.entries) - 1
            )
            held, score = index.entries[lanes].unbind(-1)
            hit = (held == wanted[:, None]) & (score != 0) & ((step - (score >> 32) < ttl) | (ttl == 0))
            rows[positions] = torch.where(hit, lanes, -1).amax(1)
            absent += (~hit.any(1)).sum()
    return rows, absent


def admit(indexes: Indexes, bags: Bags, rows: Tensor, commit: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Implements `admit`: returns `rows` with the new ids' rows filled in, int8 flags for the admitted ids,
    and each table's counts of admitted, replaced and dropped ids.
    """
    ids = bags.ids
    out, is_new, counts = rows.tolist(), [0] * len(ids), [[0] * 3 for _ in range(len(indexes))]
    for table, positions in positions_by_table(bags).items():
        if (index := indexes[table]) is None:
            continue
        capacity, first, _, ttl, admit_after, evict = index[3:]
        step = int(indexes.on_device[table, STEP]) + 1
        positions = positions[noise.row_hashes(step, ids[positions]).argsort(stable=True)]
        by_bucket: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        picked_ids = ids[positions]
        for position, id_, bucket in zip(
            *(t.tolist() for t in (positions, picked_ids, buckets_of(picked_ids, capacity))), strict=True
        ):
            by_bucket[bucket][id_].append(position)
        for bucket, places in by_bucket.items():
            span = slice(*(bucket_start(capacity, each) - first for each in (bucket, bucket + 1)))
            if span.start < 0 or span.stop > len(index.entries):
                continue
            held, waits = index.entries[span].tolist(), index.waiting[span].tolist()
            updated = {out[at[0]] - span.start for at in places.values() if out[at[0]] >= 0}
            new = [id_ for id_, at in places.items() if out[at[0]] < 0]
            for entry in waits if admit_after > 1 else ():
                if entry[SCORE] and entry[ID] in new:
                    _record_update(entry, step)
            for id_ in new:
                if admit_after > 1 and not _check_admission_counter(waits, id_, step, admit_after):
                    continue
                lane = _choose_row(held, updated, id_, step, ttl, evict)
                if lane is None:
                    counts[table][DROPPED] += 1
                    continue
                counts[table][ADMITTED] += 1
                counts[table][REPLACED] += held[lane][SCORE] != 0
                held[lane], is_new[places[id_][0]] = [id_, 0], 1
                updated.add(lane)
                waits = [[0, 0] if entry[ID] == id_ else entry for entry in waits]
                for position in places[id_]:
                    out[position] = span.start + lane
            if commit:
                for lane in updated:
                    _record_update(held[lane], step)
                index.entries[span] = stored = rows.new_tensor(held)
                index.tags[span] = tags_of(stored[:, ID]) * (stored[:, SCORE] != 0)
                index.waiting[span] = rows.new_tensor(waits).view(-1, 2)
    return (
        rows.new_tensor(out),
        rows.new_tensor(is_new, dtype=torch.int8),
        rows.new_tensor(counts).view(-1, 3),
    )


def _record_update(entry: list[int], step: int) -> None:
    """Sets the entry's last update to `step`, and adds 1 to its number of updates."""
    entry[SCORE] = (step << 32) + (entry[SCORE] & _COUNT_MASK) + 1


def _check_admission_counter(counters: list[list[int]], id_: int, step: int, admit_after: int) -> bool:
    """Returns whether an id's counter, among its bucket's `counters`, has reached `admit_after`.

    An id with no counter takes over the one with the lowest score, unless that was counted in this `step`.
    """
    for held, score in counters:
        if score and held == id_:
            return score & _COUNT_MASK >= admit_after
    weakest = min(counters, key=lambda entry: entry[SCORE])
    if weakest[SCORE] >> 32 < step:
        weakest[:] = id_, (step << 32) + 1
    return False


def _choose_row(
    entries: list[list[int]], updated: set[int], id_: int, step: int, ttl: int, evict: int
) -> int | None:
    """Returns the index in a bucket's `entries` for a new id, or None. The `updated` rows are spared.

    It prefers the id's own expired row, then an empty row (clearing expired ones if need be), then the LRU or
    LFU victim. Only a victim is left with a nonzero score.
    """
    lanes = [lane for lane in range(len(entries)) if lane not in updated]
    for lane in lanes:
        if entries[lane][SCORE] and entries[lane][ID] == id_:
            entries[lane] = [0, 0]
            return lane
    if ttl and all(entries[lane][SCORE] for lane in lanes):
        for lane in lanes:
            if step - (entries[lane][SCORE] >> 32) >= ttl:
                entries[lane] = [0, 0]
    for lane in lanes:
        if not entries[lane][SCORE]:
            return lane
    if evict == NEVER or not lanes:
        return None
    ties = hashes(torch.tensor([entry[ID] for entry in entries], device="cpu")).tolist()
    worth = [score >> 32 if evict == LRU else score & _COUNT_MASK for _, score in entries]
    return min(lanes, key=lambda lane: (worth[lane], ties[lane]))
