"""`init_from`: extends an earlier run's encoder with new values. Every known value keeps its table row."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pyarrow as pa

import distembed as de
from distembed.experiment.config.schema import Config, DataConfig
from distembed.experiment.data.cells import CellBlock
from distembed.experiment.data.column_roles import (
    ColumnRoles,
    check_table_rows,
    non_feature_columns,
    wanted_columns,
)
from distembed.experiment.data.encoder import Encoder
from distembed.experiment.data.features import RESERVED, SparseFeature, default_capacity
from distembed.experiment.data.fitting import ColumnCounter, DynamicCounter, VocabularyCounter, fit_encoder
from distembed.experiment.data.hashing import hash_text
from distembed.experiment.data.public_datasets import with_defaults
from distembed.experiment.data.reading.columns import WantedColumns, match_column
from distembed.experiment.data.row_history import RowHistory
from distembed.experiment.data.splitting import Splitter
from distembed.experiment.errors import DataError, Report, counted, quoted_value
from distembed.files import Location

_MAX_LOAD = 0.625  # a dynamic table that would be fuller than this grows; at 0.75 some buckets overflow
_FEATURE_KEYS = "sparse", "dense", "dynamic"


@dataclass(frozen=True)
class EarlierModel:
    """The run of `init_from`, which a new run starts from."""

    encoder: Encoder
    checkpoint: Location
    config: Config  # the earlier run's
    history: RowHistory = field(default_factory=RowHistory)
    held: object = None  # a `Dataset` that keeps the files of a rebuilt `history` alive

    @property
    def key(self) -> object:
        """A cache key, which changes whenever the earlier run's encoder or checkpoint does."""
        return self.encoder.manifest(), de.version_of(self.checkpoint)

    def changes_features(self, config: DataConfig) -> bool:
        """Returns whether `config` names other features than the earlier run's config did."""
        before = with_defaults(self.config.data, self.encoder.kind)
        named = {self.encoder.column_named(name) for name in config.multi_hot}
        changed = (getattr(config, key) != getattr(before, key) for key in _FEATURE_KEYS)
        return any(changed) or not named <= {*self.encoder.columns, *before.multi_hot}

    def aligned_config(self, config: DataConfig) -> DataConfig:
        """Returns `config` with its feature columns spelled as in the earlier run, if it changes features.

        If both runs leave `data.sparse` unset, the features that the earlier run inferred are filled in.
        """
        if not self.changes_features(config):
            return config
        sparse, dense = config.sparse, config.dense
        if sparse is None and with_defaults(self.config.data, self.encoder.kind).sparse is None:
            sparse = [feature.column for feature in self.encoder.features]
            dense = self.encoder.dense_columns if dense is None else dense
        match = partial(match_column, self.encoder.columns)
        return replace(
            config,
            sparse=sparse and [*map(match, sparse)],
            dense=dense and [*map(match, dense)],
            dynamic=[*map(match, config.dynamic)],
            multi_hot={match(name): separator for name, separator in config.multi_hot.items()},
        )

    def wanted_columns(self, config: DataConfig) -> WantedColumns:
        """Returns the columns to read: the earlier run's features, unless `config` changes the features."""
        if self.changes_features(config):
            return wanted_columns(config)
        return WantedColumns([*dict.fromkeys([*non_feature_columns(config), *self.encoder.columns])])


def grow_encoder(
    earlier: EarlierModel,
    unfitted: Encoder,
    splitter: Splitter,
    roles: ColumnRoles | None,
    report: Report,
    scale: float = 1,
) -> Encoder:
    """Like `fit_encoder`, but extends the `earlier` run's vocabularies and keeps its scalings.

    With `roles`, features may be added or removed. With None, they stay the same.
    """
    config, before = unfitted.config, earlier.encoder
    old = {feature.column: feature for feature in before.features}
    known = before.dense_columns
    if roles is None:
        check_table_rows(config, [*old])
        sparse, dense, dynamic = {column: old[column].name for column in old}, known, []
    else:
        sparse, dense, dynamic = (
            _table_names(roles, old),
            _in_earlier_order(roles.dense, known),
            roles.dynamic,
        )
        _report_feature_changes([*sparse, *dense], [*old, *known], report)
    counters = {
        column: _growing_counter(old[column], earlier.checkpoint, config, scale)
        for column in sparse
        if column in old
    }
    new_dense = [column for column in dense if column not in known]
    fitted = fit_encoder(unfitted, splitter, ColumnRoles(sparse, new_dense, dynamic), report, scale, counters)
    scalings = [each for each in (*before.scalings, *fitted.scalings) if each.column in dense]
    kept = {key: getattr(before, key) for key in ("label_scalings", "user_columns")}
    return replace(fitted, scalings=sorted(scalings, key=lambda each: dense.index(each.column)), **kept)


def _table_names(roles: ColumnRoles, old: dict[str, SparseFeature]) -> dict[str, str]:
    """Maps each sparse column to its table's name: the `old` feature's name, or else an unused one.

    A new table with an old name would load the old rows. Raises `DataError` if an old table would switch to
    or from being dynamic.
    """
    names, taken = {}, {feature.name for feature in old.values()}
    for column in _in_earlier_order([*roles.sparse], [*old]):
        if column in old:
            if (was := old[column].mapping == "dynamic") != (column in roles.dynamic):
                raise DataError(
                    f"the table of {quoted_value(column)} in init_from is {'' if was else 'not '}dynamic, "
                    f"and cannot change its kind; {'keep it in' if was else 'leave it out of'} data.dynamic"
                )
            names[column] = old[column].name
            continue
        name = roles.sparse[column]
        while name in taken:
            name += "_"
        taken.add(names.setdefault(column, name))
    return names


def _in_earlier_order(columns: list[str], before: list[str]) -> list[str]:
    """Orders columns so that known ones keep their positions, which the dense layers depend on."""
    new = iter([column for column in columns if column not in before])
    placed = [column if column in columns else next(new, None) for column in before]
    return [*filter(None, placed), *new]


def _report_feature_changes(now: list[str], before: list[str], report: Report) -> None:
    for verb, these, those in ("added", now, before), ("removed", before, now):
        if changed := [column for column in dict.fromkeys(these) if column not in those]:
            report(f"features {verb} since init_from: {', '.join(changed)}")


def _growing_counter(
    old: SparseFeature, checkpoint: Location, config: DataConfig, scale: float
) -> ColumnCounter:
    """Returns the counter that extends the earlier feature `old`: dynamic, hashed or with a vocabulary."""
    if old.mapping == "dynamic":
        return _GrowingDynamic(old, checkpoint, config, scale)
    return _GrowingVocabulary(old, config) if old.mapping == "vocabulary" else _Hashed(old, config)


class _Hashed(ColumnCounter):
    """Keeps a hashed table as it is."""

    def __init__(self, old: SparseFeature, config: DataConfig) -> None:
        """Raises `DataError` if `data.table_rows` gives the earlier feature `old` another size."""
        super().__init__(old.column, old.numeric, config)
        self._old = old
        if self._given_rows not in (None, old.rows):
            raise _table_rows_error(
                old, self._given_rows, "is hashed, so at another size its values would move"
            )

    def feature(self, name: str, num_samples: int, report: Report) -> SparseFeature:
        """Returns the earlier feature, with its mean bag length and `multi_hot` taken from the new rows."""
        return replace(self._old, ids_per_sample=self._num_ids / num_samples, multi_hot=self._has_lists)


class _GrowingDynamic(DynamicCounter):
    """Sizes a dynamic table for the ids in the earlier checkpoint and the new ids together."""

    def __init__(self, old: SparseFeature, checkpoint: Location, config: DataConfig, scale: float) -> None:
        super().__init__(old.column, old.numeric, config, scale)
        self._old_rows = old.rows
        try:
            chunks = de.iter_rows(checkpoint, old.name)
        except de.CheckpointError:  # a user's own model may name its tables otherwise
            return
        for ids, _ in chunks:
            self._distinct.add(ids.numpy())

    def _default_capacity(self, num_distinct: int) -> int:
        """Returns the earlier capacity if it has room for `num_distinct` ids, and else a larger one."""
        return (
            self._old_rows if num_distinct <= _MAX_LOAD * self._old_rows else default_capacity(num_distinct)
        )


class _GrowingVocabulary(VocabularyCounter):
    """Appends the values that have no row yet to the earlier vocabulary."""

    def __init__(self, old: SparseFeature, config: DataConfig) -> None:
        super().__init__(old.column, old.numeric, config)
        self._old, self._overflowed = old, False
        if (self._given_rows or old.rows) < old.rows:
            raise _table_rows_error(old, self._given_rows, "cannot shrink", " or more")

    def _is_candidate(self, values: pa.StringArray) -> np.ndarray:
        """Returns a mask of the values that may enter the vocabulary, and are not yet in it."""
        return super()._is_candidate(values) & (self._old.positions(hash_text(values)) < 0)

    def add(self, block: CellBlock, training: np.ndarray) -> None:
        super().add(block, training)
        if self._overflowed:
            raise DataError(
                f"{self._config.path}, column {quoted_value(self.column)}: more than "
                f"{self._limit:,} of its values are new; raise data.max_vocabulary"
            )

    def feature(self, name: str, num_samples: int, report: Report) -> SparseFeature:
        """Returns the earlier feature, with as many frequent new values appended to its vocabulary as fit."""
        old, (values, spellings, counts) = self._old, self._take_frequent(report)
        assert old.vocabulary is not None
        limit, key = self._limit, "data.max_vocabulary"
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
            ids_per_sample=self._num_ids / num_samples,
            multi_hot=self._has_lists,
            vocabulary=vocabulary,
            spellings=None
            if old.spellings is None
            else pa.concat_arrays([old.spellings, spellings.take(kept)]),
        )


def _table_rows_error(
    old: SparseFeature, given: int | None, cause: str, advice_suffix: str = ""
) -> DataError:
    """Builds the error for a `data.table_rows` of `given` that does not suit the earlier table of `old`."""
    setting = f"data.table_rows.{old.column}"
    return DataError(
        f"{setting} is {given}, but the table of init_from {cause}; set {setting}={old.rows}{advice_suffix}"
    )
