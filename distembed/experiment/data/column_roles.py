"""Infers which columns are sparse features and which are dense, where the config does not say."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import nn

from distembed.experiment.config.schema import DataConfig
from distembed.experiment.data.cells import CellBlock
from distembed.experiment.data.hashing import hash_text
from distembed.experiment.data.parsing import AmbiguousNumber, BadValue, as_ids, matches, parse_numbers
from distembed.experiment.data.reading.columns import (
    WantedColumns,
    match_column,
    natural_order,
    normalized_name,
    split_type,
)
from distembed.experiment.data.splitting import Splitter
from distembed.experiment.errors import DataError, Report, quoted_value

_SAMPLE_ROWS = 50_000
_FEW_VALUES = 32
_ID_NAME = re.compile(
    r"(?!.*(paid|bid|valid|said)$).*(ids?|code|key)|user|item|movie|product|customer|sku|session"
)


@dataclass(frozen=True)
class ColumnRoles:
    """The columns that become features."""

    sparse: dict[str, str]  # column to feature name
    dense: list[str]
    dynamic: list[str]  # among the sparse columns


def _dynamic_columns(config: DataConfig) -> list[str]:
    """Lists the `data.dynamic` columns, respelled to match `data.sparse` or `data.multi_hot` if there."""
    named = [*(config.sparse or ()), *config.multi_hot]
    return [match_column(named, name) for name in config.dynamic]


def _named_sparse(config: DataConfig) -> list[str]:
    """Lists the columns that `data.sparse`, `data.multi_hot` or `data.dynamic` make sparse features."""
    lists = [column for column in config.multi_hot if column not in (config.dense or ())]  # or else vectors
    return [*(config.sparse or ()), *lists, *_dynamic_columns(config)]


def named_features(config: DataConfig) -> list[str]:
    """Lists the columns that the config names as features."""
    return [*_named_sparse(config), *(config.dense or ())]


def non_feature_columns(config: DataConfig) -> list[str]:
    """Lists the columns that are read as labels, times, weights, users or items."""
    names = [*config.labels, config.time, config.weight, config.user, config.item]
    return [name for name in names if name is not None]


def wanted_columns(config: DataConfig) -> WantedColumns:
    """Returns the columns to read for a new run.

    Raises `DataError` if a list of features names a label, or names a column twice.
    """
    for key in ("sparse", "dense", "multi_hot", "dynamic"):
        names = [*(getattr(config, key) or ())]
        if label := next((name for name in config.labels if name in names), None):
            raise DataError(f"data.{key} holds the label {label!r}, which a model must not see")
        if twice := [name for name in names if names.count(name) > 1]:
            raise DataError(f"data.{key} holds {twice[0]!r} twice")
    names = [*non_feature_columns(config), *named_features(config)]
    return WantedColumns([*dict.fromkeys(names)], others=config.sparse is None)


def assign_roles(
    columns: Sequence[str],
    splitter: Splitter,
    config: DataConfig,
    report: Report,
    always_sparse: Sequence[str] = (),
) -> ColumnRoles:
    """Decides which `columns` are sparse or dense features: as the config says, or else by their values.

    It passes `report` a note on what it inferred. Raises `DataError` if no column is sparse.
    """
    # Names and order decide a table's initial values, so inferred ones must not depend on the header's style.
    sparse = {column: column for column in (*always_sparse, *_named_sparse(config)) if column in columns}
    dense = [*(config.dense or ())]
    _report_lists_of_fractions([*sparse], splitter, report)
    if config.sparse is None:
        given = {*config.labels, config.time, config.weight, *always_sparse, *named_features(config)}
        others = sorted(
            {*columns} - {*given}, key=lambda column: (natural_order(normalized_name(column)), column)
        )
        profiles = _profile_columns(others, splitter)
        if config.dense is None:
            _rule_out_dense(profiles, splitter, report)
        for column, profile in profiles.items():
            as_sparse, as_dense = profile.roles(column)
            if profile.holds_vectors:
                report(f"column {quoted_value(column)}: left out, since lists of fractions are not ids")
                report(
                    f"to use the vectors of {quoted_value(column)} as dense features, name it in data.dense"
                )
            if as_sparse and not profile.lists and split_type(column)[1] == "token_seq":
                setting = shlex.quote(f"data.multi_hot.{column}= ")
                report(
                    f"column {quoted_value(column)}: each cell is one id; to split it at spaces set {setting}"
                )
            if as_sparse:
                sparse[column] = normalized_name(column)
            if as_dense and config.dense is None:
                dense.append(column)
        report(f"inferred data.sparse: {', '.join(sparse) or 'none'}")
        if config.dense is None:
            report(f"inferred data.dense: {', '.join(dense) or 'none'}")
        if unused := [column for column in others if column not in sparse and column not in dense]:
            report(f"left out as empty, continuous or different in nearly every row: {', '.join(unused)}")
    if not sparse:
        raise DataError(f"{config.path}: there is no column of ids to embed; name some in data.sparse")
    check_table_rows(config, [*sparse])
    dynamic = _dynamic_columns(config)
    if sparse.keys() == set(dynamic):
        _check_no_vocabulary_keys(config)
    return ColumnRoles(dict(zip(sparse, _safe_names([*sparse.values()]), strict=True)), dense, dynamic)


def check_table_rows(config: DataConfig, sparse: Sequence[str]) -> None:
    """Raises `DataError` if `data.table_rows` names a column that is not in `sparse`."""
    for column in config.table_rows:
        if normalized_name(column) not in map(normalized_name, sparse):
            raise DataError(f"data.table_rows.{column} is not one of the sparse columns: {', '.join(sparse)}")


def _check_no_vocabulary_keys(config: DataConfig) -> None:
    """Raises `DataError` if a vocabulary key such as `data.min_count` is set. Dynamic tables ignore them."""
    counterparts = {
        "min_count": "model.dynamic.admit_after keeps rare values out",
        "max_vocabulary": "data.table_rows sizes the tables",
        "hash_rows": "data.table_rows sizes the tables",
    }
    for key, counterpart in counterparts.items():
        if getattr(config, key) != (default := getattr(DataConfig(), key)):
            cause = "would be ignored, since every sparse column is dynamic"
            raise DataError(f"data.{key} {cause}; set data.{key}={default}, its default ({counterpart})")


def _safe_names(names: list[str]) -> list[str]:
    """Rewrites `names` to be unique, valid `nn.ModuleDict` keys: no dots, and none of its attributes."""
    safe: list[str] = []
    taken = set(dir(nn.ModuleDict()))
    for name in names:
        name = re.sub(r"\W+", "_", name) or "_"
        while name in taken:
            name += "_"
        taken.add(name)
        safe.append(name)
    return safe


class _ColumnProfile:
    """Counts the numbers, fractions and distinct values in a sample of one column, to infer its role."""

    def __init__(self) -> None:
        self.cells = self.numbers = self.fractions = 0  # of the cells that are not missing
        self.lists = False
        self.readable_as_numbers = True  # until a cell of any row shows otherwise
        self.keys = np.empty(0, np.uint64)

    @property
    def holds_vectors(self) -> bool:
        """Whether the column holds lists of numbers with enough fractions to be vectors, and not ids."""
        return self.lists and self.fractions > 0.1 * self.cells and self.numbers == self.cells

    def roles(self, column: str) -> tuple[bool, bool]:
        """Returns (is_sparse, is_dense) for the column of this name. Both or neither may be true."""
        if self.lists or not self.cells:
            return self.lists and not self.holds_vectors, False
        name, declared = split_type(column)
        repeats = self.cells < 100 or len(self.keys) < 0.9 * self.cells
        mostly_numbers = self.readable_as_numbers and self.numbers > 0.9 * self.cells
        if self.fractions and mostly_numbers and declared != "token":
            return False, True
        if declared == "token" or _ID_NAME.fullmatch(normalized_name(name)):
            return repeats or len(self.keys) < self.cells, False
        if declared == "float" and mostly_numbers:
            return False, True
        if self.numbers < self.cells or len(self.keys) <= _FEW_VALUES:
            return repeats, False
        # Whole numbers may be ids or amounts, so the model gets both.
        return repeats, self.readable_as_numbers


def _rule_out_dense(profiles: dict[str, _ColumnProfile], splitter: Splitter, report: Report) -> None:
    """Scans all rows of the columns that look dense, and flags in its profile any with a non-number.

    One such cell would stop the encoding, so the column is no longer inferred dense, and a note says so.
    """
    candidates = [column for column, profile in profiles.items() if profile.roles(column)[1]]
    for block, _ in splitter if candidates else ():
        for column in [*candidates]:
            cells = block.columns[column]
            try:
                parse_numbers(cells.values, block.decimal_marks[column])
            except AmbiguousNumber:
                pass  # these are numbers, and `data.decimal` says which
            except BadValue as error:
                candidates.remove(column)
                profiles[column].readable_as_numbers = False
                cause = f"the column is not dense unless this cell is fixed: {error.cause}"
                report(str(block.error(cells.first_row(error.index), column, cause)))


def check_inferred_dense(block: CellBlock, columns: Sequence[str]) -> None:
    """Raises `DataError`, with advice, if a block holds a non-number in one of the inferred `columns`."""
    for column in columns:
        try:
            block.convert(column, parse_numbers)
        except DataError as error:
            advice = "the column was inferred dense, so if it holds ids, name it in data.sparse"
            raise DataError(f"{error}; {advice}") from None


def _report_lists_of_fractions(columns: list[str], splitter: Splitter, report: Report) -> None:
    """Reports the sparse `columns` whose lists hold fractions, which are more often vectors than ids."""
    block, _ = next(iter(splitter))
    for column in columns:
        cells = block.columns[column]
        if cells.lengths is not None:
            values, numeric = as_ids(cells.values[:1000], block.decimal_marks[column])
            if numeric.all() and matches(values, r"\.").any():
                report(f"column {quoted_value(column)}: its lists hold fractions, and each is read as an id")


def _profile_columns(columns: list[str], splitter: Splitter) -> dict[str, _ColumnProfile]:
    """Returns a `_ColumnProfile` of each column, from the first 50,000 training rows."""
    profiles, left = {column: _ColumnProfile() for column in columns}, _SAMPLE_ROWS
    for block, training in splitter.training():
        training &= np.cumsum(training) <= left
        for column, profile in profiles.items():
            cells = block.columns[column]
            values, numeric = as_ids(cells.values, block.decimal_marks[column])
            counts = cells.counts(training) * matches(values, "(?s).")
            profile.lists |= cells.lengths is not None
            profile.cells += counts.sum()
            profile.numbers += counts[numeric].sum()
            profile.fractions += counts[numeric & matches(values, r"\.")].sum()
            profile.keys = np.union1d(profile.keys, hash_text(values)[counts > 0])
        if not (left := left - int(training.sum())):
            break
    return profiles
