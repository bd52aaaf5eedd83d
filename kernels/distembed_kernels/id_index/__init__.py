"""Which id each row of a dynamic table holds: finding ids, and admitting new ones in place of old ones.

A shard's index covers whole buckets (see `buckets`):

- `entries` [rows, 2] int64: the row's id, and its *score*: the step of its last update times 2**32, plus
  the number of its updates. A score of 0 marks an empty row;
- `tags` [rows + BUCKET_ROWS] int16: `buckets.tags_of` the ids, and 0 for empty rows and the padding;
- `waiting` [rows, 2] or [0, 2] int64: the same as `entries`, for ids that are counted but not yet admitted.

Each argument lists one tensor per table of `segments`; those of a fixed table are not read.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from distembed_kernels.buckets import BUCKET_ROWS, bucket_start, nearest_bucket
from distembed_kernels.registry import define, implementation
from distembed_kernels.segments import check, check_bags

# Columns of `settings`. A fixed table has capacity 0, and a `TTL` of 0 is none.
CAPACITY, FIRST_ROW, STEP, TTL, ADMIT_AFTER, EVICT = range(6)
NEVER, LRU, LFU = range(3)
ADMITTED, REPLACED, DROPPED = range(3)  # columns of the counts of `admit`
ID, SCORE = range(2)


@define(
    "find(Tensor[] entries, Tensor[] tags, Tensor settings, Tensor ids, Tensor offsets, Tensor segments)"
    " -> (Tensor, Tensor)",
    lambda entries, tags, settings, ids, *_: (
        ids.new_empty(ids.shape, dtype=torch.int64),
        ids.new_empty(1, dtype=torch.int64),
    ),
)
def find(
    entries: Sequence[Tensor],
    tags: Sequence[Tensor],
    settings: Tensor,  # [tables, 6] int64, on the CPU; `STEP` is the number of steps taken
    ids: Tensor,
    offsets: Tensor,
    segments: Tensor,
    check_index: bool = True,  # not in the op: a caller that built the index can spare a small step this
) -> tuple[Tensor, Tensor]:
    """Returns int64 `ids` with each dynamic table's replaced by its row in the shard, or by -1 if it has
    none; and the number of those. A row is gone once `TTL` steps have followed its last update."""
    _check(entries, tags, settings, ids, offsets, segments)
    if check_index:
        _check_index(entries, tags, [], settings, ids.device)
    return implementation(__name__, ids.device).find(entries, tags, settings, ids, offsets, segments)


@define(
    "admit(Tensor(a!)[] entries, Tensor(b!)[] tags, Tensor(c!)[] waiting, Tensor settings, Tensor ids,"
    " Tensor rows, Tensor offsets, Tensor segments, bool commit) -> (Tensor, Tensor, Tensor)",
    lambda entries, tags, waiting, settings, ids, rows, *_: (
        torch.empty_like(rows),
        torch.empty_like(rows, dtype=torch.int8),
        rows.new_empty(len(entries), 3),
    ),
)
def admit(
    entries: Sequence[Tensor],
    tags: Sequence[Tensor],
    waiting: Sequence[Tensor],
    settings: Tensor,  # `STEP` is this one's number
    ids: Tensor,
    rows: Tensor,  # from `find`
    offsets: Tensor,
    segments: Tensor,
    commit: bool,  # without it the results are the same, and the index stays as it was
    check_index: bool = True,  # as in `find`
) -> tuple[Tensor, Tensor, Tensor]:
    """Notes an update of these ids. Returns `rows` with those of the admitted ids; int8 [ids], 1 at one
    occurrence of each admitted id; and the counts of distinct ids, int64 [tables, 3].

    Each bucket decides alone, from its set of ids. With `ADMIT_AFTER` above 1, those on its waiting list are
    counted first. Then its new ids come in the order of `noise.row_hashes(STEP, id)`:

    - one that has not been counted often enough takes the waiting entry with the lowest score, if it has none
      and that entry is from an earlier step;
    - any other takes the row that it held before it expired; or else the first empty row, after emptying the
      expired ones if there is none; or else the row that `EVICT` gives up, with ties to the lowest hash.

    A row that this call updates is never given up.
    """
    _check(entries, tags, settings, ids, offsets, segments)
    if check_index:
        _check_index(entries, tags, waiting, settings, ids.device)
    if len(waiting) != len(entries) or (rows.shape, rows.dtype) != (ids.shape, torch.int64):
        raise ValueError("expected a waiting list per table, and the rows that `find` gave")
    arguments = entries, tags, waiting, settings, ids, rows.contiguous(), offsets, segments, commit
    return implementation(__name__, ids.device).admit(*arguments)


def _check(
    entries: Sequence[Tensor],
    tags: Sequence[Tensor],
    settings: Tensor,
    ids: Tensor,
    offsets: Tensor,
    segments: Tensor,
) -> None:
    check_bags(ids, offsets)
    check(segments.numpy(), [0] * len(entries), len(offsets) - 1, 2**62)
    if settings.shape != (len(entries), 6) or len(tags) != len(entries):
        raise ValueError("settings and tags must have one line per table")


def _check_index(
    entries: Sequence[Tensor],
    tags: Sequence[Tensor],
    waiting: Sequence[Tensor],
    settings: Tensor,
    device: torch.device,
) -> None:
    for table, (capacity, first, _, _, admit_after, _) in enumerate(settings.tolist()):
        if not capacity:
            continue
        rows = entries[table].shape[0]
        parts = [(entries[table], (rows, 2), torch.int64), (tags[table], (rows + BUCKET_ROWS,), torch.int16)]
        if waiting and (admit_after > 1 or waiting[table].numel()):
            parts.append((waiting[table], (rows, 2), torch.int64))
        for part, shape, dtype in parts:
            if (part.shape, part.dtype, part.device) != (shape, dtype, device) or not part.is_contiguous():
                raise ValueError(f"a part of an index is {part.dtype} {tuple(part.shape)}, expected {shape}")
        if not _covers_buckets(capacity, first, first + rows):
            raise ValueError("an index must cover whole buckets")


@lru_cache(maxsize=4096)
def _covers_buckets(capacity: int, *edges: int) -> bool:
    return all(bucket_start(capacity, nearest_bucket(capacity, row)) == row for row in edges)
