"""`init_from`: adds a new file's values to an earlier run's features. Every known value keeps its row."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from distembed.checkpoint.reader import CheckpointReader
from distembed.experiment.config.schema import DataConfig
from distembed.experiment.data.cells import CellBlock
from distembed.experiment.data.column_roles import check_table_rows
from distembed.experiment.data.dynamic_columns import default_capacity
from distembed.experiment.data.encoder import RESERVED, Encoder, SparseFeature
from distembed.experiment.data.fitting import ColumnCounter, DynamicCounter, VocabularyCounter, scan
from distembed.experiment.data.hashing import hash_text
from distembed.experiment.data.notes import Report
from distembed.experiment.data.splitting import Splitter
from distembed.experiment.errors import DataError, quoted_value
from distembed.files import Location
from distembed.planning.formatting import counted

_FULLEST = 0.625  # of a dynamic table that keeps its capacity; at 0.75 some buckets overflow


@dataclass(frozen=True)
class EarlierModel:
    """What a new run starts from."""

    encoder: Encoder
    checkpoint: Location

    @property
    def key(self) -> object:
        """Changes with anything that the grown features depend on."""
        return self.encoder.manifest(), CheckpointReader(self.checkpoint).manifest.checksum


def grow(
    earlier: EarlierModel, splitter: Splitter, config: DataConfig, report: Report
) -> list[SparseFeature]:
    features = earlier.encoder.features
    check_table_rows(config, [feature.column for feature in features])
    counters = [_counter(feature, earlier.checkpoint, config) for feature in features]
    rows = scan(splitter, counters, config, earlier.encoder.kind)
    return [counter.feature(old.name, rows, report) for counter, old in zip(counters, features, strict=True)]


def _counter(old: SparseFeature, checkpoint: Location, config: DataConfig) -> ColumnCounter:
    if old.mapping == "dynamic":
        return _GrowingDynamic(old, checkpoint, config)
    return _GrowingVocabulary(old, config) if old.mapping == "vocabulary" else _Hashed(old, config)


class _Hashed(ColumnCounter):
    def __init__(self, old: SparseFeature, config: DataConfig) -> None:
        super().__init__(old.column, old.numeric, config)
        self._old = old
        if self._given_rows not in (None, old.rows):
            raise _wrong_size(old, self._given_rows, "is hashed, so at another size its values would move")

    def feature(self, name: str, samples: int, report: Report) -> SparseFeature:
        return replace(self._old, ids_per_sample=self._ids / samples, multi_hot=self._lists)


class _GrowingDynamic(DynamicCounter):
    """Sizes the table for the ids that it holds and the new ones together."""

    def __init__(self, old: SparseFeature, checkpoint: Location, config: DataConfig) -> None:
        super().__init__(old.column, old.numeric, config)
        self._old_rows, reader = old.rows, CheckpointReader(checkpoint)
        if old.name in reader.tables:  # a user's own model may name its tables otherwise
            for ids, _ in reader.held_rows(old.name):
                self._distinct.add(ids.numpy())

    def _default_rows(self, distinct: int) -> int:
        return self._old_rows if distinct <= _FULLEST * self._old_rows else default_capacity(distinct)


class _GrowingVocabulary(VocabularyCounter):
    """Counts only the values that have no row yet."""

    def __init__(self, old: SparseFeature, config: DataConfig) -> None:
        super().__init__(old.column, old.numeric, config)
        self._old = old
        if (self._given_rows or old.rows) < old.rows:
            raise _wrong_size(old, self._given_rows, "cannot shrink", " or more")

    def _counted(self, values: pa.StringArray) -> np.ndarray:
        return super()._counted(values) & (self._old.places(hash_text(values)) < 0)

    def add(self, block: CellBlock, training: np.ndarray) -> None:
        super().add(block, training)
        if self._overflowed:
            raise DataError(
                f"{self._config.path}, column {quoted_value(self.column)}: more than "
                f"{self._config.max_vocabulary:,} of its values are new; raise data.max_vocabulary"
            )

    def feature(self, name: str, samples: int, report: Report) -> SparseFeature:
        old, (values, spellings, counts) = self._old, self._frequent(report)
        assert old.vocabulary is not None
        limit, key = self._config.max_vocabulary, "data.max_vocabulary"
        if self._given_rows is not None and self._given_rows - RESERVED < limit:
            limit, key = self._given_rows - RESERVED, f"data.table_rows.{self.column}"
        kept = np.sort(np.argsort(-counts, kind="stable")[: max(limit - len(old.vocabulary), 0)])
        note = f"{counted(len(kept), 'new value')} beside the {len(old.vocabulary):,} known"
        if left_out := len(values) - len(kept):
            note += f"; {key} leaves no room for {left_out:,} more, which read the row of unseen values"
        if len(values):
            report(f"column {quoted_value(self.column)}: {note}")
        vocabulary = pa.concat_arrays([old.vocabulary, values.take(kept)])
        return replace(
            old,
            rows=self._given_rows or max(old.rows, RESERVED + len(vocabulary)),
            ids_per_sample=self._ids / samples,
            multi_hot=self._lists,
            vocabulary=vocabulary,
            spellings=None
            if old.spellings is None
            else pa.concat_arrays([old.spellings, spellings.take(kept)]),
        )


def _wrong_size(old: SparseFeature, given: int | None, cause: str, other_way: str = "") -> DataError:
    setting = f"data.table_rows.{old.column}"
    return DataError(
        f"{setting} is {given}, but the table of init_from {cause}; set {setting}={old.rows}{other_way}"
    )
