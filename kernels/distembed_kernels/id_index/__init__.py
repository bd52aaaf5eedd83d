"""The id-to-row index of a dynamic (hashed) table: finds ids, and admits new ones, evicting old ones. An id
may occupy any row of the *bucket* of up to 128 rows that it hashes to.

A shard's index covers whole buckets (see `buckets`):

- `entries` [rows, 2] int64: the row's id, and its *score*: the step of its last update times 2**32, plus
  the number of its updates. A score of 0 marks an empty row;
- `tags` [rows + BUCKET_ROWS] int16: `buckets.tags_of` the ids, and 0 for empty rows and the padding;
- `waiting` [rows, 2] or [0, 2] int64: admission counters, like `entries`, for ids not yet admitted.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distembed_kernels.buckets import BUCKET_ROWS, bucket_count, bucket_start, nearest_bucket
from distembed_kernels.memory import upload
from distembed_kernels.registry import load
from distembed_kernels.segments import Bags, Segments

# The columns of an index's descriptor. A fixed table has capacity 0, and a `TTL` of 0 is none. The first
# `LARGER` buckets have one row more than `SIZE`, and `FIRST_KEY` numbers the buckets of all the tables.
CAPACITY, FIRST_ROW, STEP, TTL, ADMIT_AFTER, EVICT = range(6)
ENTRIES, TAGS, WAITING, ROWS, BUCKETS, SIZE, LARGER, FIRST_KEY, COLUMNS = range(6, 15)
NEVER, LRU, LFU = range(3)
ADMITTED, REPLACED, DROPPED = range(3)  # the columns of the counts of `admit`
ID, SCORE = range(2)


class Index(NamedTuple):
    """One shard's index, with its settings for admission and eviction."""

    entries: Tensor
    tags: Tensor
    waiting: Tensor
    capacity: int  # of the whole table
    first_row: int
    step: int  # the number of steps taken so far
    ttl: int
    admit_after: int
    evict: int


class Indexes:
    """The `Index` of each table of a lookup, or None for a table that is not dynamic.

    Kernels read `on_device`, whose `STEP` column the caller advances in place. `descriptors` is the host's
    copy, in which that column may be stale.
    """

    def __init__(self, indexes: Sequence[Index | None], device: torch.device) -> None:
        """Checks each dynamic table's id-to-row index, and uploads their addresses and settings."""
        self._indexes, self.descriptors = list(indexes), np.zeros((len(indexes), COLUMNS), np.int64)
        for descriptor, index in zip(self.descriptors, indexes, strict=True):
            if index is not None:
                _check_index(index, device)
                buckets, addresses = bucket_count(index.capacity), map(Tensor.data_ptr, index[:3])
                geometry = len(index.entries), buckets, *divmod(index.capacity, buckets)
                descriptor[:FIRST_KEY] = *index[3:], *addresses, *geometry
        counts = self.descriptors[:, BUCKETS]
        self.descriptors[:, FIRST_KEY], self.bucket_count = counts.cumsum() - counts, int(counts.sum())
        self.is_dynamic = (counts > 0).tobytes()  # a key for launch plans
        with torch.inference_mode(False):
            self.on_device = upload(self.descriptors, device)

    def __len__(self) -> int:
        return len(self._indexes)

    def __getitem__(self, table: int) -> Index | None:
        return self._indexes[table]


def find(indexes: Indexes, bags: Bags) -> tuple[Tensor, Tensor]:
    """Looks raw ids up in the indexes. An id whose last update is `TTL` or more steps old counts as absent.

    Returns the ids as int64, with those of dynamic tables replaced by their rows in the shard, or by -1 if
    absent; and the number of absent ids, int64 `[1]`.
    """
    bags.check()
    bags.segments.plan(Segments.check_tables, len(indexes))
    return load(__name__, bags.backend).find(indexes, bags)


def admit(
    indexes: Indexes,
    bags: Bags,
    rows: Tensor,  # from `find`
    commit: bool,  # without it the results are the same, and the index stays as it was
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives rows to a dynamic table's new ids, evicting old ids if need be, and records that all the bags'
    ids are updated in step `STEP + 1`.

    Returns `rows` with the admitted ids' rows filled in; int8 [ids], 1 at one occurrence of each admitted id;
    and each table's counts of admitted, replaced and dropped ids, int64 [tables, 3].

    Each bucket decides alone, from its set of ids. With `ADMIT_AFTER` above 1, it first advances the
    admission counters (`waiting`) of those that have one. It then takes its new ids in the order of
    `noise.row_hashes(STEP + 1, id)`:

    - An id seen in too few steps gets no row. If it has no counter, it takes over the one with the lowest
      score, provided that was last advanced in an earlier step.
    - Any other id takes the row that it held before it expired; or else the first empty row, after emptying
      the expired ones if there is none; or else the `EVICT` policy's victim, with ties to the lowest hash.

    A row that this call updates is never evicted.
    """
    bags.check()
    bags.segments.plan(Segments.check_tables, len(indexes))
    if (rows.shape, rows.dtype) != (bags.ids.shape, torch.int64):
        raise ValueError("expected the rows that `find` gave for these bags")
    return load(__name__, bags.backend).admit(indexes, bags, rows.contiguous(), commit)


def _check_index(index: Index, device: torch.device) -> None:
    """Raises `ValueError` unless the index covers whole buckets, with the right shapes, dtypes and device."""
    rows = len(index.entries)
    parts = [(index.entries, (rows, 2), torch.int64), (index.tags, (rows + BUCKET_ROWS,), torch.int16)]
    if index.admit_after > 1 or index.waiting.numel():
        parts.append((index.waiting, (rows, 2), torch.int64))
    for part, shape, dtype in parts:
        if (part.shape, part.dtype, part.device) != (shape, dtype, device) or not part.is_contiguous():
            raise ValueError(f"a part of an index is {part.dtype} {tuple(part.shape)}, expected {shape}")
    for row in index.first_row, index.first_row + rows:
        if bucket_start(index.capacity, nearest_bucket(index.capacity, row)) != row:
            raise ValueError("an index must cover whole buckets")
