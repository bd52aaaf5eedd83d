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
from distembed.experiment.data.hashing import hash_text, mix, text_bytes, text_offsets
from distembed.experiment.data.parsing import (
    BadValue,
    as_ids,
    matches,
    parse_numbers,
    try_plain_numbers,
)
from distembed.experiment.errors import quoted_value

EMPTY, UNSEEN, RESERVED = 0, 1, 2  # the rows for empty cells and unseen values; then the first other row
_MAX_VALUES_HASHED_TOGETHER = 2048  # a column with more is faster when hashed alone
BUCKET_ROWS = 128  # a dynamic table hashes each id to a bucket of this many rows
_COUNTED_EXACTLY = 1 << 16  # beyond this many ids the count is an estimate, with a deviation of 0.4%
MAX_DEVIATIONS = 10  # one wild cell must not blow up a step
MAX_WIDTH = 10_000  # of a vector


@dataclass(frozen=True)
class SparseFeature:
    """How the values of one column map to the ids of its embedding table."""

    name: str  # safe as the name of a table or a module
    column: str
    rows: int  # the table's size, or a dynamic table's capacity
    ids_per_sample: float
    mapping: str  # "vocabulary", "hash", "dynamic", or "index" for values that are row numbers already
    numeric: bool  # 7, 07 and 7.0 are one value
    multi_hot: bool
    vocabulary: pa.StringArray | None = field(default=None, repr=False)  # in order of row
    spellings: pa.StringArray | None = field(
        default=None, repr=False
    )  # a numeric vocabulary's original texts

    def ids(self, values: pa.StringArray, decimal_mark: str) -> np.ndarray:
        """Returns the embedding id of each value: its table row, or its raw id if the table is dynamic."""
        if pa.types.is_integer(values.type):  # see `Cells.without_dedup`
            if self.mapping == "dynamic" and not values.null_count and values.type != pa.uint64():
                return values.to_numpy().astype(np.int64)
            values = values.cast(pa.string()).fill_null("")
        elif self.numeric:
            values = as_ids(values, decimal_mark)[0]
        if self.mapping == "index":
            return self._parse_row_numbers(values)
        return _ids_of_columns([self], values, [len(values)])[0]

    def rows_of(self, hashes: np.ndarray) -> np.ndarray:
        """Returns the table rows of the values with these hashes. The table must not be dynamic."""
        if self.mapping == "hash":
            size = np.uint64(self.rows - RESERVED)
            return RESERVED + (hashes - hashes // size * size).astype(np.int32)  # NumPy's % is much slower
        return RESERVED + self.positions(hashes)  # the position -1 gives UNSEEN

    def positions(self, hashes: np.ndarray) -> np.ndarray:
        """Returns the vocabulary index of the value with each hash, or -1 if it is not in the vocabulary."""
        known, positions = self._sorted_hashes
        order = hashes.argsort()  # searching in order keeps the vocabulary in cache
        found = np.empty(len(hashes), np.int32)
        found[order] = known[:-1].searchsorted(hashes[order])
        return np.where(known[found] == hashes, positions[found], -1)

    @cached_property
    def _sorted_hashes(self) -> tuple[np.ndarray, np.ndarray]:
        """The vocabulary's hashes in ascending order, and each one's index. Both end with a sentinel."""
        keys = hash_text(self.vocabulary)
        order = np.argsort(keys, kind="stable").astype(np.int32)
        return np.append(keys[order], np.uint64(0)), np.append(order, np.int32(-1))

    def _parse_row_numbers(self, values: pa.StringArray) -> np.ndarray:
        """Parses values that are already row numbers, and raises `BadValue` for one outside the table."""
        ids = pc.if_else(matches(values, "^[0-9]{1,10}$"), values, "-1").cast(pa.int64()).to_numpy()
        if (bad := (ids < 0) | (ids >= self.rows)).any():
            i = int(bad.argmax())
            raise BadValue(
                i, f"found {quoted_value(values[i].as_py())}, expected an id from 0 to {self.rows - 1}"
            )
        return ids.astype(np.int32)


def _ids_of_columns(
    features: Sequence[SparseFeature], values: pa.StringArray, sizes: Sequence[int]
) -> list[np.ndarray]:
    """Returns each feature's ids, given the concatenated `values`, of which feature i has `sizes[i]`.

    Either all the features are dynamic, or none is.
    """
    parts = [slice(*pair) for pair in pairwise(accumulate(sizes, initial=0))]
    if features[0].mapping == "dynamic":
        ids = raw_ids(values)
    else:
        keys = hash_text(values)
        ids = np.concatenate([each.rows_of(keys[part]) for each, part in zip(features, parts, strict=True)])
        np.putmask(ids, np.diff(text_offsets(values)) == 0, EMPTY)
    return [ids[part] for part in parts]


def ids_of_distinct_values(features: Sequence[SparseFeature], block: CellBlock) -> list[np.ndarray]:
    """Returns, for each feature, the ids of its column's distinct values.

    Short columns of one kind are hashed as one array, since call overhead dominates in a small block.
    """
    ids: dict[int, np.ndarray] = {}
    groups: dict[tuple[str, bool, bool], list[int]] = defaultdict(list)
    for i, feature in enumerate(features):
        values = block.columns[feature.column].values
        if (
            feature.mapping == "index"
            or len(values) > _MAX_VALUES_HASHED_TOGETHER
            or values.type != pa.string()
        ):
            ids[i] = block.convert(feature.column, feature.ids, allow_lists=True)
        else:
            groups[block.decimal_marks[feature.column], feature.numeric, feature.mapping == "dynamic"].append(
                i
            )
    for (mark, numeric, _), positions in groups.items():
        alike = [features[i] for i in positions]
        columns = [block.columns[feature.column].values for feature in alike]
        values = as_ids(pa.concat_arrays(columns), mark)[0] if numeric else pa.concat_arrays(columns)
        ids.update(zip(positions, _ids_of_columns(alike, values, [*map(len, columns)]), strict=True))
    return [ids[i] for i in range(len(features))]


def raw_ids(values: pa.StringArray) -> np.ndarray:
    """Returns int64 ids for a dynamic table: text such as "42" gives that integer, and the rest is hashed.

    Saved tables depend on this function.
    """
    ids = hash_text(values).view(np.int64)
    whole = np.flatnonzero(matches(values, "^(?:0|-?[1-9][0-9]{0,18})$"))
    texts = values.take(whole)
    negative = matches(texts, "^-")
    magnitudes = pc.utf8_ltrim(texts, "-").cast(pa.uint64()).to_numpy()
    fits = magnitudes - negative < 2**63
    ids[whole[fits]] = np.where(negative, -magnitudes, magnitudes).view(np.int64)[fits]
    return ids


def default_capacity(distinct_ids: int) -> int:
    """Returns a dynamic table's capacity: twice `distinct_ids`, since buckets overflow at 3/4 full."""
    return min(max(2 * distinct_ids, BUCKET_ROWS), MAX_TABLE_ROWS)


def may_overflow(capacity: int, distinct_ids: int) -> bool:
    """Returns whether a dynamic table is too small to keep a row for every id."""
    return distinct_ids > (capacity if capacity <= BUCKET_ROWS else 0.75 * capacity)


class DistinctIds:
    """Estimates the number of distinct ids in fixed memory, with a k-minimum-values sketch."""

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
    """How one number is scaled: an optional `signed_log`, then `(x - mean) / deviation`."""

    column: str
    log: bool = False
    mean: float = 0.0
    deviation: float = 1.0
    position: int | None = None  # in a column of vectors, each position is a feature

    @property
    def needs_float64(self) -> bool:
        """Whether the mean is so large beside the deviation that float32 would blur the values."""
        return abs(self.mean) > 256 * self.deviation  # below that, float32 resolves 2e-5 of a deviation


def signed_log(values: np.ndarray) -> np.ndarray:
    """Returns `sign(x) * log(1 + |x|)` for each value."""
    return np.copysign(np.log1p(np.abs(values)), values)


def encode_dense(features: Sequence[DenseFeature], block: CellBlock) -> np.ndarray:
    """Returns the scaled features, `[rows, features]` in float32. A missing number becomes the mean."""
    dense = np.empty((len(features), len(block)), np.float32)
    if single := [i for i, feature in enumerate(features) if feature.position is None]:
        # All columns' distinct values are scaled at once: call overhead dominates in a small block.
        columns = [features[i].column for i in single]
        sizes = [len(block.columns[column].values) for column in columns]
        settings = np.repeat(_scaling_parameters([features[i] for i in single]), sizes, 1)
        scaled, first = _scale(_parse_distinct_numbers(block, columns), *settings), 0
        for i, column, size in zip(single, columns, sizes, strict=True):
            dense[i] = scaled[first : first + size].take(block.columns[column].codes)
            first += size
    in_vectors = (i for i, feature in enumerate(features) if feature.position is not None)
    for column, group in groupby(in_vectors, lambda i: features[i].column):
        positions = list(group)
        settings = _scaling_parameters([features[i] for i in positions])
        dense[positions] = _scale(parse_vectors(block, column, len(positions)), *settings).T
    return dense.T.copy()


def _scaling_parameters(features: Sequence[DenseFeature]) -> np.ndarray:
    """Returns the features' log flags, means and deviations, as `[3, features]`."""
    return np.array([(feature.log, feature.mean, feature.deviation) for feature in features], np.float64).T


def _scale(values: np.ndarray, log: np.ndarray, mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """Applies `signed_log` where `log` is set, then standardises and clips, to float32. NaN becomes 0."""
    if log.any():
        values = np.where(log > 0, signed_log(values), values)
    scaled = ((values - mean) / deviation).clip(-MAX_DEVIATIONS, MAX_DEVIATIONS)
    return np.where(np.isnan(scaled), 0, scaled).astype(np.float32)


def _parse_distinct_numbers(block: CellBlock, columns: Sequence[str]) -> np.ndarray:
    """Parses each column's distinct values as float64, and concatenates the results."""
    cells = [block.columns[column] for column in columns]
    is_text = all(each.lengths is None and each.values.type == pa.string() for each in cells)
    if is_text and all(block.decimal_marks[column] == "." for column in columns):
        parsed = try_plain_numbers(pa.concat_arrays([each.values for each in cells]))
        if parsed is not None:
            return parsed
    return np.concatenate([block.convert(column, parse_numbers) for column in columns])


def holds_vectors(cells: Cells) -> bool:
    """Returns whether the cells are lists, or text such as `[0.1, 0.2]`."""
    if cells.lengths is not None:
        return True
    return b"[" in text_bytes(cells.values)[0] and bool(matches(cells.values, r"(?s)^\[.*\]$").any())


def parse_vectors(block: CellBlock, column: str, width: int | None = None) -> np.ndarray:
    """Parses a column of vectors to `[rows, width]` in float64, with NaN for what is missing.

    Without `width`, the first vector sets it.
    """
    cells, mark = block.columns[column], block.decimal_marks[column]
    if cells.lengths is None:  # as pandas, NumPy and JSON write a vector into a text cell
        bare = pc.utf8_trim_whitespace(pc.utf8_trim(cells.values, "[]"))
        cells, mark = Cells.of(pc.split_pattern_regex(bare, r"\s*,\s*|\s+")).take(cells.codes), "."
        block = CellBlock(block.file, block.lines, {column: cells}, {column: mark}, block.origins)
    assert cells.lengths is not None
    parsed, lengths = block.convert(column, parse_numbers, allow_lists=True)[cells.codes], cells.lengths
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
