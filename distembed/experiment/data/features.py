"""How one column's values become a model's input."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distembed.experiment.data.cells import is_empty
from distembed.experiment.data.errors import BadValue, shown
from distembed.experiment.data.hashing import hash_text
from distembed.experiment.data.values import as_ids, matches, numbers

EMPTY, UNSEEN, RESERVED = 0, 1, 2  # two rows of every fitted table, and the first ordinary one
MAX_DEVIATIONS = 10  # one wild cell must not blow up a step


@dataclass(frozen=True)
class SparseFeature:
    name: str  # safe as the name of a table or a module
    column: str
    rows: int
    ids_per_sample: float
    mapping: str  # "vocabulary", "hash", or "index" for values that are row numbers already
    numeric: bool  # 7, 07 and 7.0 are one value
    multi_hot: bool
    vocabulary: pa.StringArray | None = field(default=None, repr=False)  # in order of hash, and of row

    def ids(self, values: pa.StringArray, mark: str) -> np.ndarray:
        if self.numeric:
            values = as_ids(values, mark)[0]
        if self.mapping == "index":
            return self._indices(values)
        keys = hash_text(values)
        if self.mapping == "hash":
            ids = RESERVED + (keys % np.uint64(self.rows - RESERVED)).astype(np.int32)
        else:
            order = np.argsort(keys)  # searching in order keeps the vocabulary in cache
            places = np.empty(len(keys), np.int32)
            places[order] = np.searchsorted(self._keys[:-1], keys[order])
            known = (self._keys[places] == keys) & (places < len(self._keys) - 1)
            ids = np.where(known, RESERVED + places, UNSEEN)
        ids[is_empty(values)] = EMPTY
        return ids

    @cached_property
    def _keys(self) -> np.ndarray:
        """With one spare, so that a search past the end can be looked at."""
        return np.append(hash_text(self.vocabulary), np.uint64(0))

    def _indices(self, values: pa.StringArray) -> np.ndarray:
        ids = pc.if_else(matches(values, "^[0-9]{1,10}$"), values, "-1").cast(pa.int64()).to_numpy()
        if (bad := (ids < 0) | (ids >= self.rows)).any():
            at = int(bad.argmax())
            raise BadValue(at, f"found {shown(values[at].as_py())}, expected an id from 0 to {self.rows - 1}")
        return ids.astype(np.int32)


@dataclass(frozen=True)
class DenseFeature:
    column: str
    log: bool = False
    mean: float = 0.0
    deviation: float = 1.0

    def scaled(self, values: pa.StringArray, mark: str) -> np.ndarray:
        """A missing value becomes the mean."""
        parsed = numbers(values, mark)
        scaled = ((signed_log(parsed) if self.log else parsed) - self.mean) / self.deviation
        return np.nan_to_num(scaled.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS)).astype(np.float32)


def signed_log(values: np.ndarray) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(values)), values)
