"""Which columns are sparse and which dense, where the config leaves that open."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import nn

from distembed.experiment.data.config import DataConfig
from distembed.experiment.data.errors import DataError, Report
from distembed.experiment.data.hashing import hash_text
from distembed.experiment.data.reading import Wanted
from distembed.experiment.data.reading.names import folded, natural_order
from distembed.experiment.data.splitting import Splitter
from distembed.experiment.data.values import as_ids, matches

_SAMPLE_ROWS = 50_000
_FEW_VALUES = 32
_ID_NAME = re.compile(
    r"(?!.*(paid|bid|valid|said)$).*(ids?|code|key)|user|item|movie|product|customer|sku|session"
)


@dataclass(frozen=True)
class Roles:
    sparse: dict[str, str]  # column to feature name
    dense: list[str]


def wanted_columns(config: DataConfig) -> Wanted:
    for key in ("sparse", "dense", "multi_hot"):
        names = [*(getattr(config, key) or ())]
        if config.label in names:
            raise DataError(f"data.{key} holds the label {config.label!r}, which a model must not see")
        if twice := [name for name in names if names.count(name) > 1]:
            raise DataError(f"data.{key} holds {twice[0]!r} twice")
    names = [config.label, config.time, *(config.sparse or ()), *config.multi_hot, *(config.dense or ())]
    return Wanted([name for name in dict.fromkeys(names) if name is not None], others=config.sparse is None)


def assign_roles(columns: Sequence[str], splitter: Splitter, config: DataConfig, report: Report) -> Roles:
    # Names and order decide a table's initial values, so inferred ones must not depend on the header's style.
    sparse = {column: column for column in (*(config.sparse or ()), *config.multi_hot)}
    dense = [*(config.dense or ())]
    if config.sparse is None:
        given = wanted_columns(config).required
        others = sorted({*columns} - {*given}, key=lambda column: (natural_order(folded(column)), column))
        for column, profile in _profiles(others, splitter).items():
            as_sparse, as_dense = profile.roles(column)
            if as_sparse:
                sparse[column] = folded(column)
            if as_dense and config.dense is None:
                dense.append(column)
        report(f"inferred data.sparse: {', '.join(sparse) or 'none'}")
        if config.dense is None:
            report(f"inferred data.dense: {', '.join(dense) or 'none'}")
        if unused := [column for column in others if column not in sparse and column not in dense]:
            report(f"left out as empty, continuous or different in nearly every row: {', '.join(unused)}")
    if not sparse:
        raise DataError(f"{config.path}: there is no column of ids to embed; name some in data.sparse")
    if unknown := [column for column in config.table_rows if folded(column) not in map(folded, sparse)]:
        raise DataError(f"data.table_rows.{unknown[0]} is not one of the sparse columns: {', '.join(sparse)}")
    return Roles(dict(zip(sparse, _safe_names([*sparse.values()]), strict=True)), dense)


def _safe_names(names: list[str]) -> list[str]:
    """Tables are kept in module dictionaries, which refuse dots and the names of their own attributes."""
    safe: list[str] = []
    taken = set(dir(nn.ModuleDict()))
    for name in names:
        name = re.sub(r"\W+", "_", name) or "_"
        while name in taken:
            name += "_"
        taken.add(name)
        safe.append(name)
    return safe


class _Profile:
    def __init__(self) -> None:
        self.cells = self.numbers = self.fractions = 0  # of the cells that are not missing
        self.lists = False
        self.keys = np.empty(0, np.uint64)

    def roles(self, column: str) -> tuple[bool, bool]:
        """Whether the column is sparse, and whether it is dense."""
        if self.lists or not self.cells:
            return self.lists, False
        # A few words among fractions are faults to report, not a reason to embed every number.
        if self.fractions and self.numbers > 0.9 * self.cells:
            return False, True
        repeats = self.cells < 100 or len(self.keys) < 0.9 * self.cells
        if _ID_NAME.fullmatch(folded(column)):
            return repeats or len(self.keys) < self.cells, False
        if self.numbers < self.cells or len(self.keys) <= _FEW_VALUES:
            return repeats, False
        return repeats, True  # whole numbers may be ids or amounts, so the model gets both


def _profiles(columns: list[str], splitter: Splitter) -> dict[str, _Profile]:
    """Of the first training rows."""
    profiles, left = {column: _Profile() for column in columns}, _SAMPLE_ROWS
    for block, training in splitter.training():
        training &= np.cumsum(training) <= left
        for column, profile in profiles.items():
            cells = block.columns[column]
            values, numeric = as_ids(cells.values, block.marks[column])
            counts = cells.counts(training) * matches(values, "(?s).")
            profile.lists |= cells.lengths is not None
            profile.cells += counts.sum()
            profile.numbers += counts[numeric].sum()
            profile.fractions += counts[numeric & matches(values, r"\.")].sum()
            profile.keys = np.union1d(profile.keys, hash_text(values)[counts > 0])
        if not (left := left - int(training.sum())):
            break
    return profiles
