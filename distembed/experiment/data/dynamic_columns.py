"""Columns with a dynamic table: how their values become 64-bit ids, and how many rows the table gets."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distembed.experiment.config.schema import MAX_TABLE_ROWS
from distembed.experiment.data.hashing import hash_text, mix
from distembed.experiment.data.parsing import matches
from distembed.experiment.data.reading.columns import normalized_name
from distembed_kernels.buckets import BUCKET_ROWS

_COUNTED_EXACTLY = 1 << 16  # beyond this many ids the count is an estimate, with a deviation of 0.4%


def raw_ids(values: pa.StringArray) -> np.ndarray:
    """A plainly written int64 is its own id, and any other text is hashed. Saved tables depend on this."""
    ids = hash_text(values).view(np.int64)
    whole = np.flatnonzero(matches(values, "^(?:0|-?[1-9][0-9]{0,18})$"))
    texts = values.take(whole)
    negative = matches(texts, "^-")
    magnitudes = pc.utf8_ltrim(texts, "-").cast(pa.uint64()).to_numpy()
    fits = magnitudes - negative < 2**63
    ids[whole[fits]] = np.where(negative, -magnitudes, magnitudes).view(np.int64)[fits]
    return ids


def spelt_as_in(columns: Sequence[str], name: str) -> str:
    """The one of `columns` that `name` stands for, or else `name`. An exact match wins."""
    alike = (column for column in columns if normalized_name(column) == normalized_name(name))
    return name if name in columns else next(alike, name)


def default_capacity(distinct_ids: int) -> int:
    """Half full, since some of the hashed buckets overflow once a table is three quarters full."""
    return min(max(2 * distinct_ids, BUCKET_ROWS), MAX_TABLE_ROWS)


def may_overflow(capacity: int, distinct_ids: int) -> bool:
    return distinct_ids > (capacity if capacity <= BUCKET_ROWS else 0.75 * capacity)


class DistinctIds:
    """Counts distinct ids in fixed memory, from how densely their smallest hashes lie."""

    def __init__(self) -> None:
        self._smallest = np.empty(0, np.uint64)

    def add(self, ids: np.ndarray) -> None:
        hashes = mix(ids.view(np.uint64))
        if len(self._smallest) == _COUNTED_EXACTLY:
            hashes = hashes[hashes < self._smallest[-1]]
        self._smallest = np.union1d(self._smallest, hashes)[:_COUNTED_EXACTLY]

    @property
    def count(self) -> int:
        if len(self._smallest) < _COUNTED_EXACTLY:
            return len(self._smallest)
        return (_COUNTED_EXACTLY - 1) * 2**64 // int(self._smallest[-1])
