"""Sparse and dense features: how one column's values become a table's ids, or scaled numbers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, groupby, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distembed.experiment.config.schema import MAX_TABLE_ROWS
from distembed.experiment.data.cells import CellBlock, Cells
from distembed.experiment.data.hashing import hash_text, mix, text_bytes
from distembed.experiment.data.parsing import (
    BadValue,
    as_ids,
    is_empty,
    matches,
    numbers,
    plain_numbers,
)
from distembed.experiment.errors import quoted_value

EMPTY, UNSEEN, RESERVED = 0, 1, 2  # two rows of every vocabulary or hashed table, and the first ordinary one
_MOST_HASHED_TOGETHER = 2048  # distinct values of a column; with more, its own array stays in cache better
BUCKET_ROWS = 128  # a dynamic table hashes each id to a bucket of this many rows
_COUNTED_EXACTLY = 1 << 16  # beyond this many ids the count is an estimate, with a deviation of 0.4%
MAX_DEVIATIONS = 10  # one wild cell must not blow up a step
MAX_WIDTH = 10_000  # of a vector


@dataclass(frozen=True)
class SparseFeature:
    name: str  # safe as the name of a table or a module
    column: str
    rows: int  # the capacity, of a dynamic table
    ids_per_sample: float
    mapping: str  # "vocabulary", "hash", "dynamic", or "index" for values that are row numbers already
    numeric: bool  # 7, 07 and 7.0 are one value
    multi_hot: bool
    vocabulary: pa.StringArray | None = field(default=None, repr=False)  # in order of row
    spellings: pa.StringArray | None = field(default=None, repr=False)  # of a numeric one, as in the files

    def ids(self, values: pa.StringArray, mark: str) -> np.ndarray:
        if pa.types.is_integer(values.type):  # see `Cells.each`
            if self.mapping == "dynamic" and not values.null_count and values.type != pa.uint64():
                return values.to_numpy().astype(np.int64)
            values = values.cast(pa.string()).fill_null("")
        elif self.numeric:
            values = as_ids(values, mark)[0]
        if self.mapping == "index":
            return self._indices(values)
        return _ids_of_columns([self], values, [len(values)])[0]

    def rows_of(self, keys: np.ndarray) -> np.ndarray:
        """The rows of the values with these hashes, in a table that is hashed or has a vocabulary."""
        if self.mapping == "hash":
            return RESERVED + (keys % np.uint64(self.rows - RESERVED)).astype(np.int32)
        return RESERVED + self.places(keys)  # the place -1 gives UNSEEN

    def places(self, keys: np.ndarray) -> np.ndarray:
        """Where the values with these hashes are in the vocabulary, or -1."""
        known, places = self._by_hash
        order = keys.argsort()  # searching in order keeps the vocabulary in cache
        found = np.empty(len(keys), np.int32)
        found[order] = known[:-1].searchsorted(keys[order])
        return np.where(known[found] == keys, places[found], -1)

    @cached_property
    def _by_hash(self) -> tuple[np.ndarray, np.ndarray]:
        """The vocabulary's hashes, ascending, and their places; with a spare for a search past the end."""
        keys = hash_text(self.vocabulary)
        order = np.argsort(keys, kind="stable").astype(np.int32)
        return np.append(keys[order], np.uint64(0)), np.append(order, np.int32(-1))

    def _indices(self, values: pa.StringArray) -> np.ndarray:
        ids = pc.if_else(matches(values, "^[0-9]{1,10}$"), values, "-1").cast(pa.int64()).to_numpy()
        if (bad := (ids < 0) | (ids >= self.rows)).any():
            at = int(bad.argmax())
            raise BadValue(
                at, f"found {quoted_value(values[at].as_py())}, expected an id from 0 to {self.rows - 1}"
            )
        return ids.astype(np.int32)


def _ids_of_columns(
    features: Sequence[SparseFeature], values: pa.StringArray, sizes: Sequence[int]
) -> list[np.ndarray]:
    """Each feature's ids. `values` are their columns end to end, and all or none of them are dynamic."""
    parts = [slice(*pair) for pair in pairwise(accumulate(sizes, initial=0))]
    if features[0].mapping == "dynamic":
        ids = raw_ids(values)
    else:
        keys = hash_text(values)
        ids = np.concatenate([each.rows_of(keys[part]) for each, part in zip(features, parts, strict=True)])
        ids[is_empty(values)] = EMPTY
    return [ids[part] for part in parts]


def ids_of_distinct_values(features: Sequence[SparseFeature], block: CellBlock) -> list[np.ndarray]:
    """For each feature, the ids of its column's distinct values.

    Short columns that are alike are hashed as one array, since a small block's time goes into the calls.
    """
    ids: dict[int, np.ndarray] = {}
    groups: dict[tuple[str, bool, bool], list[int]] = defaultdict(list)
    for at, feature in enumerate(features):
        values = block.columns[feature.column].values
        if feature.mapping == "index" or len(values) > _MOST_HASHED_TOGETHER or values.type != pa.string():
            ids[at] = block.convert(feature.column, feature.ids, lists=True)
        else:
            groups[block.marks[feature.column], feature.numeric, feature.mapping == "dynamic"].append(at)
    for (mark, numeric, _), places in groups.items():
        alike = [features[at] for at in places]
        columns = [block.columns[feature.column].values for feature in alike]
        values = as_ids(pa.concat_arrays(columns), mark)[0] if numeric else pa.concat_arrays(columns)
        ids.update(zip(places, _ids_of_columns(alike, values, [*map(len, columns)]), strict=True))
    return [ids[at] for at in range(len(features))]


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


@dataclass(frozen=True)
class DenseFeature:
    column: str
    log: bool = False
    mean: float = 0.0
    deviation: float = 1.0
    position: int | None = None  # in a column of vectors, whose features follow each other

    @property
    def needs_float64(self) -> bool:
        return abs(self.mean) > 256 * self.deviation  # below that, float32 resolves 2e-5 of a deviation


def signed_log(values: np.ndarray) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(values)), values)


def encode_dense(features: Sequence[DenseFeature], block: CellBlock) -> np.ndarray:
    """[rows, features] float32. A missing number becomes the mean."""
    dense = np.empty((len(features), len(block)), np.float32)
    if single := [at for at, feature in enumerate(features) if feature.position is None]:
        # All columns' distinct values are scaled at once: a small block's time goes into the calls.
        columns = [features[at].column for at in single]
        sizes = [len(block.columns[column].values) for column in columns]
        settings = np.repeat(_settings([features[at] for at in single]), sizes, 1)
        scaled, first = _scaled(_distinct_numbers(block, columns), *settings), 0
        for at, column, size in zip(single, columns, sizes, strict=True):
            dense[at] = scaled[first : first + size][block.columns[column].codes]
            first += size
    in_vectors = (at for at, feature in enumerate(features) if feature.position is not None)
    for column, group in groupby(in_vectors, lambda at: features[at].column):
        places = list(group)
        settings = _settings([features[at] for at in places])
        dense[places] = _scaled(vectors(block, column, len(places)), *settings).T
    return dense.T.copy()


def _settings(features: Sequence[DenseFeature]) -> np.ndarray:
    return np.array([(feature.log, feature.mean, feature.deviation) for feature in features], np.float64).T


def _scaled(values: np.ndarray, log: np.ndarray, mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    if log.any():
        values = np.where(log > 0, signed_log(values), values)
    scaled = ((values - mean) / deviation).clip(-MAX_DEVIATIONS, MAX_DEVIATIONS)
    return np.where(np.isnan(scaled), 0, scaled).astype(np.float32)


def _distinct_numbers(block: CellBlock, columns: Sequence[str]) -> np.ndarray:
    """The numbers of the columns' distinct values, end to end."""
    cells = [block.columns[column] for column in columns]
    is_text = all(each.lengths is None and each.values.type == pa.string() for each in cells)
    if is_text and all(block.marks[column] == "." for column in columns):
        parsed = plain_numbers(pa.concat_arrays([each.values for each in cells]))
        if parsed is not None:
            return parsed
    return np.concatenate([block.convert(column, numbers) for column in columns])


def holds_vectors(cells: Cells) -> bool:
    """Lists, or text such as `[0.1, 0.2]`."""
    if cells.lengths is not None:
        return True
    return b"[" in text_bytes(cells.values)[0] and bool(matches(cells.values, r"(?s)^\[.*\]$").any())


def vectors(block: CellBlock, column: str, width: int | None = None) -> np.ndarray:
    """[rows, width] float64, with NaN for a missing number or vector. By default the first sets the width."""
    cells, mark = block.columns[column], block.marks[column]
    if cells.lengths is None:  # as pandas, NumPy and JSON write a vector into a text cell
        bare = pc.utf8_trim_whitespace(pc.utf8_trim(cells.values, "[]"))
        cells, mark = Cells.of(pc.split_pattern_regex(bare, r"\s*,\s*|\s+")).take(cells.codes), "."
        block = CellBlock(block.file, block.lines, {column: cells}, {column: mark}, block.origins)
    assert cells.lengths is not None
    parsed, lengths = block.convert(column, numbers, lists=True)[cells.codes], cells.lengths
    alone = np.flatnonzero(lengths == 1)
    filled = lengths > 0
    filled[alone] = ~np.isnan(parsed[lengths.cumsum()[alone] - 1])  # an empty cell splits into one blank
    if width is None:
        width = int(lengths[filled.argmax()]) if filled.any() else 0
    if width > MAX_WIDTH:
        cause = f"a vector of {width:,} numbers is over the limit of {MAX_WIDTH:,}"
        raise block.error(int(filled.argmax()), column, cause)
    if (wrong := filled & (lengths != width)).any():
        row = int(wrong.argmax())
        raise block.error(row, column, f"found {lengths[row]:,} numbers, expected a vector of {width:,}")
    found = np.full((len(lengths), width), np.nan)
    found[filled] = parsed[np.repeat(filled, lengths)].reshape(int(filled.sum()), width)
    return found
