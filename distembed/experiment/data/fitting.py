"""Fits vocabularies and dense scalings on the training rows, in memory that `data.max_vocabulary` bounds. A
*counter* collects one column's statistics: its `add` takes a block of rows and a `training` mask.
"""

from __future__ import annotations

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import methodcaller

import numpy as np
import pyarrow as pa

from distembed.experiment.config.schema import MAX_TABLE_ROWS, DataConfig
from distembed.experiment.data.cells import CellBlock
from distembed.experiment.data.column_roles import ColumnRoles
from distembed.experiment.data.encoded_rows import EncodedRows
from distembed.experiment.data.encoder import Encoder
from distembed.experiment.data.features import (
    RESERVED,
    DenseFeature,
    DistinctIds,
    SparseFeature,
    default_capacity,
    holds_vectors,
    may_overflow,
    parse_vectors,
    raw_ids,
    signed_log,
)
from distembed.experiment.data.hashing import hash_text
from distembed.experiment.data.parallel import thread_map
from distembed.experiment.data.parsing import (
    as_ids,
    is_empty,
    parse_labels,
    parse_numbers,
    parse_required_numbers,
    parse_weights,
)
from distembed.experiment.data.reading.columns import normalized_name
from distembed.experiment.data.splitting import Splitter
from distembed.experiment.errors import DataError, Report, quoted_value

_SKEWED = 2.0
_FEW_WORDS = 1000
_PLAIN_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")


def block_labels(block: CellBlock, config: DataConfig, kind: str = "binary") -> np.ndarray:
    """Parses a block's labels: `[rows]`, or `[rows, labels]` if there are several."""
    parse = (
        parse_required_numbers
        if kind == "regression"
        else partial(parse_labels, positive_from=config.positive_from)
    )
    columns = [block.per_row(column, parse) for column in config.labels]
    return columns[0] if len(columns) == 1 else np.stack(columns, 1)


def block_weights(block: CellBlock, config: DataConfig) -> np.ndarray:
    """Parses the column `data.weight` of a block to each row's weight, `[rows]`."""
    assert config.weight is not None
    return block.per_row(config.weight, parse_weights)


def encode_labelled(encoder: Encoder, block: CellBlock) -> EncodedRows:
    """Encodes a block's features, labels, weights and user hashes.

    `encoder.config` must be the run's whole `data` section, which a loaded encoder lacks.
    """
    config = encoder.config
    rows = encoder.encode(block, block_labels(block, config, encoder.kind))
    if config.weight is not None:
        rows.extras["weights"] = block_weights(block, config)
    if config.user is not None:
        # A column of text may hold both 7 and 07, as two users.
        numeric = all(feature.numeric for feature in encoder.features if feature.column == config.user)
        rows.extras["users"] = block.per_row(
            config.user, lambda values, mark: hash_text(as_ids(values, mark)[0] if numeric else values)
        ).view(np.int64)
    return rows


def fit_encoder(
    unfitted: Encoder,
    splitter: Splitter,
    roles: ColumnRoles,
    report: Report,
    scale: float = 1,
    earlier_counters: Mapping[str, ColumnCounter] | None = None,
) -> Encoder:
    """Returns a copy of `unfitted` with the features in `roles`, and any regression labels' scaling, fitted.

    If `splitter` holds a sample, the data has `scale` times as many training rows. `earlier_counters` holds,
    by column, the counters that extend an earlier run's features.
    """
    config, kind, counters = unfitted.config, unfitted.kind, dict(earlier_counters or {})
    new = [column for column in roles.sparse if column not in counters]
    numeric = _numeric_columns(splitter, new, report)
    for column in new:
        counter = partial(DynamicCounter, scale=scale) if column in roles.dynamic else VocabularyCounter
        counters[column] = counter(column, column in numeric, config)
    scalers = [_DenseColumn(column) for column in roles.dense]
    targets = [
        _Scaler(column) for column in config.labels if kind == "regression" and earlier_counters is None
    ]
    rows = _feed_counters(splitter, [*counters.values(), *scalers, *targets], config, kind)
    features = [counters[column].feature(name, rows, report) for column, name in roles.sparse.items()]
    if hashed := [each.column for each in features if each.mapping == "hash" and each.column in new]:
        cause = (
            "as a stream has no vocabulary"
            if config.stream
            else "having more values than data.max_vocabulary or their table"
        )
        report(f"hashed, {cause}: {', '.join(hashed)}")
    label_scalings = [scaler.feature("standard") for scaler in targets]
    for each in label_scalings:
        if abs(each.mean) > 2**40 * each.deviation:
            cause = f"the labels lie near {each.mean:g} and differ too little for float64 to tell them apart"
            raise DataError.at(config.path, f"{cause}; subtract a constant from them", column=each.column)
    scalings = [each for scaler in scalers for each in scaler.features(config.scaling)]
    return replace(unfitted, features=features, scalings=scalings, label_scalings=label_scalings)


def _feed_counters(
    splitter: Splitter,
    counters: Sequence[ColumnCounter | _DenseColumn | _Scaler],
    config: DataConfig,
    kind: str,
) -> int:
    """Adds all training rows to every counter, and returns the number of those rows.

    Raises `DataError` if a label has the same value in all of them.
    """
    labelled = config.labels if kind in ("binary", "regression") else []
    rows, lowest, highest = 0, np.full(len(labelled), np.inf), np.full(len(labelled), -np.inf)
    for block, training in splitter.training():
        rows += int(training.sum())
        if labelled:
            found = block_labels(block, config, kind).reshape(len(block), -1)[training]
            lowest = np.minimum(lowest, found.min(0, initial=np.inf))
            highest = np.maximum(highest, found.max(0, initial=-np.inf))
        list(thread_map(methodcaller("add", block, training), counters))
    for i in np.flatnonzero(lowest == highest):
        cause = f"all {rows:,} training rows have label {lowest[i]:g}, so there is nothing to learn"
        advice = "check data.positive_from" if kind == "binary" else "check data.label"
        advice += ", or raise data.sample_rows" if config.stream else ""
        raise DataError(f"{config.path}, column {labelled[i]!r}: {cause}; {advice}")
    return rows


def _numeric_columns(splitter: Splitter, columns: list[str], report: Report) -> list[str]:
    """Returns those of `columns` whose training values are all numbers or missing."""

    def all_numbers(block: CellBlock, training: np.ndarray, column: str) -> bool:
        """Returns whether the column's values in the block's `training` rows are all numbers or missing."""
        cells, mark = block.columns[column], block.decimal_marks[column]
        counts = cells.counts(training)
        # Text nearly always shows in a few values, and is slow to rule out in all.
        for some in (np.flatnonzero(counts)[:64], np.flatnonzero(counts)):
            words = some[~as_ids(cells.values.take(some), mark)[1]]
            if counts[words].sum() > 0.1 * counts[some].sum():
                return False
        if len(words):
            word = quoted_value(cells.values[words[0]].as_py())
            cause = f"{word} makes this a column of text, where 7 is not 7.0"
            report(str(block.error(cells.first_row(words[0]), column, cause)))
        return not len(words)

    for block, training in splitter.training() if columns else ():
        if not (columns := [column for column in columns if all_numbers(block, training, column)]):
            break
    return columns


def _report_lookalikes(column: str, values: pa.StringArray, report: Report) -> None:
    """Reports the first two values of a small vocabulary that differ only in case or punctuation."""
    if len(values) > _FEW_WORDS:
        return
    seen: dict[str, str] = {}
    for value in values.to_pylist():
        plain = unicodedata.normalize("NFKC", value).casefold().translate(_PLAIN_PUNCTUATION).rstrip(".")
        if (twin := seen.setdefault(plain, value)) != value:
            twins = f"{quoted_value(twin)} and {quoted_value(value)}"
            report(f"column {quoted_value(column)}: {twins} count as different values")
            return


class ColumnCounter(ABC):
    """Collects the statistics of one sparse column, and then makes its `SparseFeature`."""

    def __init__(self, column: str, numeric: bool, config: DataConfig) -> None:
        """With `numeric`, spellings such as 7 and 7.0 count as one value."""
        self.column, self._numeric, self._config = column, numeric, config
        self._num_ids, self._has_lists = 0, False
        given = {normalized_name(name): rows for name, rows in config.table_rows.items()}
        self._given_rows = given.get(normalized_name(column))

    def add(self, block: CellBlock, training: np.ndarray) -> None:
        """Counts the column's ids in the rows that the mask `training` selects."""
        cells = block.columns[self.column]
        self._has_lists |= cells.lengths is not None
        self._num_ids += int(training.sum() if cells.lengths is None else cells.lengths[training].sum())

    def _values_in(self, block: CellBlock) -> pa.StringArray:
        """Returns the column's distinct values in a block. A numeric column's are canonical: 7 for 07.0."""
        values = block.columns[self.column].values
        return as_ids(values, block.decimal_marks[self.column])[0] if self._numeric else values

    @abstractmethod
    def feature(self, name: str, num_samples: int, report: Report) -> SparseFeature: ...


class DynamicCounter(ColumnCounter):
    """Counts a column's distinct ids, to size its dynamic table."""

    def __init__(self, column: str, numeric: bool, config: DataConfig, scale: float = 1) -> None:
        """If only a sample is counted, the data has `scale` times as many rows."""
        super().__init__(column, numeric, config)
        self._distinct, self._scale = DistinctIds(), scale

    def add(self, block: CellBlock, training: np.ndarray) -> None:
        super().add(block, training)
        used = block.columns[self.column].counts(training) > 0
        self._distinct.add(raw_ids(self._values_in(block))[used])

    def _default_capacity(self, num_distinct: int) -> int:
        """Returns the capacity for `num_distinct` ids, which is used unless `data.table_rows` sets one."""
        return default_capacity(num_distinct)

    def feature(self, name: str, num_samples: int, report: Report) -> SparseFeature:
        """Returns the fitted feature, with a dynamic table sized for the ids in the `num_samples` rows."""
        distinct = self._distinct.count
        # Each row outside a sample may bring new ids, but a guess must not take all the memory.
        expected = max(distinct, min(int(distinct * self._scale), self._config.hash_rows // 2))
        rows = self._given_rows or self._default_capacity(expected)
        note = f"a dynamic table of {rows:,} rows for about {distinct:,} values"
        if self._scale > 1:
            note += " in the sample" + ("" if self._given_rows else "; data.table_rows sets its size")
        if may_overflow(rows, distinct):
            note += (
                f", which may not all keep a row; they need {default_capacity(distinct):,} in data.table_rows"
            )
        report(f"column {quoted_value(self.column)}: {note}")
        return SparseFeature(
            name=name,
            column=self.column,
            rows=rows,
            ids_per_sample=self._num_ids / num_samples,
            mapping="dynamic",
            numeric=self._numeric,
            multi_hot=self._has_lists,
        )


class VocabularyCounter(ColumnCounter):
    """Counts a column's values for a vocabulary. With too many, it falls back to the hashing trick."""

    def __init__(self, column: str, numeric: bool, config: DataConfig) -> None:
        super().__init__(column, numeric, config)
        self._overflowed = config.stream  # a sample would give a vocabulary that lacks most values
        self._limit = config.max_vocabulary
        # Two items in one row could not be ranked apart. A ranking task holds all its ids in memory anyway.
        is_ranked = config.item is not None and column in (config.user, config.item)
        if is_ranked and self._limit == DataConfig.max_vocabulary:
            self._limit = MAX_TABLE_ROWS - RESERVED
        self._clear()

    def _clear(self) -> None:
        self._keys, self._counts = np.empty(0, np.uint64), np.empty(0, np.int64)  # in order of key
        self._values: list[pa.StringArray] = []  # in order of arrival
        self._spellings: list[pa.StringArray] = []  # of those, as the files first wrote them

    def add(self, block: CellBlock, training: np.ndarray) -> None:
        super().add(block, training)
        if self._overflowed:
            return
        values, counts = self._values_in(block), block.columns[self.column].counts(training)
        used = np.flatnonzero((counts > 0) & self._is_candidate(values))
        keys = hash_text(values)[used]
        order = np.argsort(keys, kind="stable" if self._numeric else None)
        keys, used = keys[order], used[order]
        distinct = np.ones(len(keys), bool)
        distinct[1:] = keys[1:] != keys[:-1]
        firsts = np.flatnonzero(distinct)
        if len(new := used[firsts][self._add_counts(keys[firsts], np.add.reduceat(counts[used], firsts))]):
            self._values.append(values.take(new))
            if self._numeric:
                self._spellings.append(block.columns[self.column].values.take(new))
        if len(self._keys) > self._limit:
            self._overflowed = True
            self._clear()

    def _is_candidate(self, values: pa.StringArray) -> np.ndarray:
        """Returns a mask of the values that may enter the vocabulary: those that are not empty."""
        return ~is_empty(values)

    def _add_counts(self, hashes: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Adds `counts` to the totals of the sorted `hashes`, and returns a mask of the new hashes."""
        positions = np.searchsorted(self._keys, hashes)
        known = positions < len(self._keys)
        known[known] = self._keys[positions[known]] == hashes[known]
        self._counts[positions[known]] += counts[known]
        if not known.all():
            self._keys = np.insert(self._keys, positions[~known], hashes[~known])
            self._counts = np.insert(self._counts, positions[~known], counts[~known])
        return ~known

    def _take_frequent(self, report: Report) -> tuple[pa.StringArray, pa.StringArray, np.ndarray]:
        """Returns (values, original spellings, counts) of those that reach `min_count`; resets the counts."""
        values, spellings = (
            pa.concat_arrays([pa.array([], pa.string()), *parts]) for parts in (self._values, self._spellings)
        )
        _report_lookalikes(self.column, values, report)
        counts, frequent = self._counts, self._counts >= self._config.min_count
        # Hash order scatters the popular ids, so that equal ranges of rows get about equal load.
        kept = np.argsort(hash_text(values))[frequent]
        self._clear()
        return values.take(kept), (spellings if self._numeric else values).take(kept), counts[frequent]

    def feature(self, name: str, num_samples: int, report: Report) -> SparseFeature:
        """Returns the fitted feature: a vocabulary of the frequent values, or hashed if too many."""
        config, (values, spellings, _) = self._config, self._take_frequent(report)
        given, needed = self._given_rows, RESERVED + len(values)
        hashed = self._overflowed or needed > (given or needed)
        return SparseFeature(
            name=name,
            column=self.column,
            rows=given or (config.hash_rows if hashed else needed),
            ids_per_sample=self._num_ids / num_samples,
            mapping="hash" if hashed else "vocabulary",
            numeric=self._numeric,
            multi_hot=self._has_lists,
            vocabulary=None if hashed else values,
            spellings=None if hashed or not self._numeric else spellings,
        )


class _DenseColumn:
    """Fits the scaling of a column of numbers, or of each position in a column of vectors."""

    def __init__(self, column: str) -> None:
        self._column, self._single = column, _Scaler(column)
        self._by_position: list[_Scaler] = []

    def add(self, block: CellBlock, training: np.ndarray) -> None:
        if not self._by_position and not holds_vectors(block.columns[self._column]):
            return self._single.add(block, training)
        found = parse_vectors(block, self._column, len(self._by_position) or None)[training]
        self._by_position = self._by_position or [_Scaler(self._column) for _ in found.T]
        for scaler, values in zip(self._by_position, found.T, strict=True):
            scaler.add_counted(values, np.ones(len(values)))

    def features(self, scaling: str) -> list[DenseFeature]:
        """Returns the column's fitted dense feature, or one for each element if it holds vectors.

        `scaling` is the value of `data.scaling`.
        """
        found = [replace(each.feature(scaling), position=i) for i, each in enumerate(self._by_position)]
        return found or [self._single.feature(scaling)]


class _Scaler:
    """Collects the first three moments of a column and of its logarithm, to choose and fit its scaling."""

    def __init__(self, column: str) -> None:
        self._column, self._count = column, 0
        self._origin = np.zeros(2)  # near the values, so that large ones keep their variance
        self._sums = np.zeros((3, 2))

    def add(self, block: CellBlock, training: np.ndarray) -> None:
        self.add_counted(
            block.convert(self._column, parse_numbers), block.columns[self._column].counts(training)
        )

    def add_counted(self, values: np.ndarray, counts: np.ndarray) -> None:
        """Adds values, each occurring `counts` times, to the running moments. NaN is left out."""
        counts = counts * ~np.isnan(values)
        if not counts.any():
            return
        # In order of value, so that held-out rows cannot change even the rounding.
        values, positions = np.unique(values[counts > 0], return_inverse=True)
        counts = np.bincount(positions, counts[counts > 0])
        both = np.stack([values, signed_log(values)])
        if not self._count:
            self._origin = both[:, counts.argmax()].copy()
        both -= self._origin[:, None]
        self._count += int(counts.sum())
        self._sums += [(power * counts).sum(axis=1) for power in (both, both * both, both * both * both)]

    def feature(self, scaling: str) -> DenseFeature:
        """Returns the fitted feature. It takes the log if `scaling` is "log", or "auto" and it is skewed."""
        mean, square, cube = self._sums / max(self._count, 1)
        deviation = np.sqrt(np.maximum(square - mean**2, 0))
        deviation[deviation < 1e-30] = 1
        skew = np.abs(cube - 3 * mean * square + 2 * mean**3) / deviation**3
        log = scaling == "log" or (scaling == "auto" and skew[0] > max(_SKEWED, skew[1] + 0.01))
        i = int(log)
        return DenseFeature(self._column, bool(log), float(self._origin[i] + mean[i]), float(deviation[i]))
