"""The users or the items of a ranking task: their ids, and the features that describe each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distembed.experiment.data.cells import CellBlock, Cells, DataFile
from distembed.experiment.data.encoded_rows import EncodedRows
from distembed.experiment.data.encoder import Encoder
from distembed.experiment.data.hashing import hash_text
from distembed.experiment.data.parsing import as_ids
from distembed.experiment.data.side_files import SideFile, with_side_columns

_FEATURE_ARRAYS = "dense", "lengths", "ids"


@dataclass(frozen=True)
class Entities:
    """Users or items. An entity's number is its position here."""

    values: pa.StringArray  # the ids, as the files first spell them
    cells: Mapping[str, pa.Array]  # the features as text or lists of text, for a later encoder
    features: EncodedRows

    def __len__(self) -> int:
        return len(self.values)

    def numbers_of(self, values: pa.StringArray) -> np.ndarray:
        """Each id's number, or -1. If all known ids are numbers, then 7, 07 and 7.0 are one."""
        numeric, hashes, numbers = self._index
        wanted = hash_text(as_ids(values, ".")[0] if numeric else values)
        places = hashes[:-1].searchsorted(wanted)
        return np.where(hashes[places] == wanted, numbers[places], -1)

    @cached_property
    def _index(self) -> tuple[bool, np.ndarray, np.ndarray]:
        """Whether the ids are numbers, their sorted hashes, and their numbers; then a spare entry."""
        # Text nearly always shows in a few values, and is slow to rule out in all.
        plain, numeric = as_ids(self.values[:64], ".")
        if numeric.all():
            plain, numeric = as_ids(self.values, ".")
        hashes = hash_text(plain if numeric.all() else self.values)
        order = hashes.argsort(kind="stable")
        return bool(numeric.all()), np.append(hashes[order], np.uint64(0)), np.append(order, -1)

    def take(self, numbers: np.ndarray) -> Entities:
        cells = {name: column.take(numbers) for name, column in self.cells.items()}
        return Entities(self.values.take(numbers), cells, self.features.take(numbers))

    @staticmethod
    def join(parts: Sequence[Entities]) -> Entities:
        parts = [part for part in parts if len(part)] or parts[:1]
        return Entities(
            pa.concat_arrays([part.values for part in parts]),
            {name: _concatenated([part.cells[name] for part in parts]) for name in parts[0].cells},
            EncodedRows.join([part.features for part in parts]),
        )

    @staticmethod
    def of_rows(block: CellBlock, rows: np.ndarray, column: str, encoder: Encoder) -> Entities:
        """The entities that these rows name in `column`. `encoder` is that of their side."""
        numeric = {*encoder.dense, *(feature.column for feature in encoder.features if feature.numeric)}
        cells = {}
        for name in encoder.columns:
            own = block.columns[name]
            if name in numeric and block.marks[name] == ",":  # stored numbers have a decimal point
                own = Cells(as_ids(own.values, ",")[0], own.codes, own.lengths)
            cells[name] = own.take(rows).to_text()
        values = block.columns[column].take(rows).to_text()
        return Entities(values, cells, encoder.encode_unlabelled(block).take(rows))

    @staticmethod
    def described(
        values: pa.StringArray, column: str, encoder: Encoder, cells: Mapping[str, pa.Array] | None = None
    ) -> Entities:
        """Entities that have no row in the files. A feature comes from `cells`, or else from a side file,
        or else is empty."""
        given = {name: Cells.of(each) for name, each in {column: values, **(cells or {})}.items()}
        rows = np.arange(len(values))
        block = CellBlock(DataFile(Path(column), unit="row"), rows + 1, given, dict.fromkeys(given, "."))
        block = with_side_columns(
            block, encoder.columns, encoder.side_files, encoder.movies, encoder.reading_config
        )
        lists = {feature.column for feature in encoder.features if feature.multi_hot}
        for name in {*encoder.columns} - {*block.columns}:
            empty = pa.nulls(len(values), pa.list_(pa.string()) if name in lists else pa.string())
            block.columns[name], block.marks[name] = Cells.of(empty), "."
        return replace(Entities.of_rows(block, rows, column, encoder), values=values)

    def with_others(self, others: Entities, column: str, encoder: Encoder) -> tuple[Entities, np.ndarray]:
        """Appends those of `others` that are not here yet, encoded by `encoder`. Also returns the number
        that each of `others` then has. A side file that lists one of them has the last word on it."""
        numbers, found = np.full(len(others), -1), others.numbers_of(self.values)
        numbers[found[found >= 0]] = np.flatnonzero(found >= 0)
        missing, side = np.flatnonzero(numbers < 0), side_file_of(column, encoder)
        listed = np.zeros(len(missing), bool)
        if side is not None:
            listed = side.rows_of(others.values.take(missing), ".") >= 0
        parts = [self]
        for some, table in (missing[listed], side), (missing[~listed], None):
            if len(some):
                numbers[some] = sum(map(len, parts)) + np.arange(len(some))
                names = [name for name in others.cells if not (table and table.column_for(name))]
                cells = {name: others.cells[name].take(some) for name in names}
                parts.append(Entities.described(others.values.take(some), column, encoder, cells))
        return Entities.join(parts), numbers

    def to_arrays(self) -> dict[str, np.ndarray]:
        file = pa.BufferOutputStream()
        pq.write_table(pa.table([self.values, *self.cells.values()], ["", *self.cells]), file)
        arrays = {name: getattr(self.features, name) for name in _FEATURE_ARRAYS}
        return arrays | {"parquet": np.frombuffer(file.getvalue(), np.uint8)}

    @staticmethod
    def from_arrays(arrays: Mapping[str, np.ndarray]) -> Entities:
        table = pq.ParquetFile(pa.BufferReader(pa.py_buffer(arrays["parquet"]))).read(use_threads=False)
        values, *cells = (column.combine_chunks() for column in table.columns)
        dense, lengths, ids = (arrays[name] for name in _FEATURE_ARRAYS)
        features = EncodedRows(dense, np.zeros(len(values), np.float32), lengths, ids)
        return Entities(values, dict(zip(table.column_names[1:], cells, strict=True)), features)


def side_file_of(column: str, encoder: Encoder) -> SideFile | None:
    """The side file whose key is `column`."""
    return next((side for side in encoder.side_files if side.has_key(column)), None)


def _concatenated(parts: Sequence[pa.Array]) -> pa.Array:
    """A sparse column may hold lists in one file, and single values in another."""
    if len({part.type for part in parts}) > 1:
        parts = [
            pa.LargeListArray.from_arrays(np.arange(len(part) + 1), part)
            if part.type == pa.string()
            else part.cast(pa.large_list(pa.string()))
            for part in parts
        ]
    return pa.concat_arrays(parts)
