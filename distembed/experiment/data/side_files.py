"""`data.join`: a side file has one row for each value of a key, and adds its columns to the main rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from distembed.experiment.config.schema import DataConfig
from distembed.experiment.data.cells import CellBlock, Cells, DataFile, as_lists
from distembed.experiment.data.hashing import hash_text
from distembed.experiment.data.parsing import as_ids, is_empty
from distembed.experiment.data.public_datasets import JOINED, MOVIE_COLUMN, join_movies
from distembed.experiment.data.reading.columns import match_column, normalized_name, spellings
from distembed.experiment.errors import DataError, quoted_value

_SPELLING = ""  # the column of keys as the file spells them, if that is not their shortest form


@dataclass(frozen=True)
class SideFile:
    """A side file in memory, indexed by its key."""

    key: str
    numeric: bool  # 7, 07 and 7.0 are one key
    decimal_marks: dict[str, str]  # the decimal mark of each column but the key
    table: pa.Table  # text, or lists of text; in order of the key's hash
    origin: tuple[DataFile, np.ndarray] | None = None  # the file and each row's line; not saved

    @staticmethod
    def of(blocks: Sequence[CellBlock], key: str) -> SideFile:
        """Builds a `SideFile` from a file's blocks. Raises `DataError` if a key is missing or repeated."""
        file, decimal_marks = blocks[0].file, dict(blocks[0].decimal_marks)
        columns = {
            name: pa.concat_arrays([block.columns[name].to_text() for block in blocks])
            for name in decimal_marks
        }
        lines = np.concatenate([block.lines for block in blocks])
        spelling = columns[key]
        keys, numeric = blocks[0].convert(key, lambda _, mark: as_ids(spelling, mark))
        keys = columns[key] = keys if numeric.all() else spelling
        if (empty := is_empty(keys)).any():
            cause = "the key is missing; fill it in or remove the row"
            raise DataError.at(file.path, cause, int(lines[empty.argmax()]), key, file.unit)
        hashes = hash_text(keys)
        order = np.argsort(hashes, kind="stable")
        if len(repeats := np.flatnonzero(np.diff(hashes[order]) == 0)):
            i = repeats[order[repeats + 1].argmin()]
            first, second = order[i : i + 2]
            cause = (
                f"{quoted_value(spelling[second].as_py())} is also the key of {file.unit} {lines[first]}; "
                "a file in data.join has one row for each key"
            )
            raise DataError.at(file.path, cause, int(lines[second]), key, file.unit)
        del decimal_marks[key]
        if not keys.equals(spelling):
            columns[_SPELLING] = spelling
        return SideFile(
            key, bool(numeric.all()), decimal_marks, pa.table(columns).take(order), (file, lines[order])
        )

    def has_key(self, column: str | None) -> bool:
        """Returns whether `column` names this file's key column, ignoring case and punctuation."""
        return column is not None and match_column([column], self.key) == column

    def column_for(self, name: str) -> str | None:
        """Returns this file's non-key column that matches `name` ignoring case and punctuation, or None."""
        alike = (column for column in self.decimal_marks if normalized_name(name) in spellings(column))
        return name if name in self.decimal_marks else next(alike, None)

    def only(self, names: Sequence[str]) -> SideFile:
        """Returns a copy with only the key column and the columns that match `names`."""
        used = set(map(self.column_for, names))
        decimal_marks = {column: mark for column, mark in self.decimal_marks.items() if column in used}
        spelling = [_SPELLING] if _SPELLING in self.table.column_names else []
        return replace(
            self, decimal_marks=decimal_marks, table=self.table.select([self.key, *decimal_marks, *spelling])
        )

    @cached_property
    def keys(self) -> pa.StringArray:
        """Each row's key, as the file spells it."""
        return self.table[_SPELLING if _SPELLING in self.table.column_names else self.key].combine_chunks()

    def rows_of(self, keys: pa.StringArray, decimal_mark: str) -> np.ndarray:
        """Returns the index of each key's row in this file, or -1 if it has none."""
        hashes = hash_text(as_ids(keys, decimal_mark)[0] if self.numeric else keys)
        rows = np.searchsorted(self._hashes, hashes).clip(max=len(self._hashes) - 1)
        return np.where(self._hashes[rows] == hashes, rows, -1)

    def join(self, block: CellBlock, key: str, names: Sequence[str]) -> CellBlock:
        """Returns `block` with the columns `names` left-joined on its column `key`; misses are empty."""
        rows, codes = block.convert(key, self.rows_of), block.columns[key].codes
        columns, decimal_marks, origins = dict(block.columns), dict(block.decimal_marks), dict(block.origins)
        for name in names:
            column = self.column_for(name)
            assert column is not None
            by_key = self.table[column].take(pa.array(rows, mask=rows < 0)).combine_chunks()
            columns[name], decimal_marks[name] = Cells.of(by_key).take(codes), self.decimal_marks[column]
            if self.origin is not None:
                origins[name] = self.origin[0], self.origin[1][rows[codes]]
        return replace(block, columns=columns, decimal_marks=decimal_marks, origins=origins)

    @cached_property
    def _hashes(self) -> np.ndarray:
        """The uint64 hash of each row's key."""
        return hash_text(self.table[self.key].combine_chunks())


def with_side_columns(
    block: CellBlock,
    names: Sequence[str],
    sides: Sequence[SideFile],
    movies: pa.Table | None,
    config: DataConfig,
) -> CellBlock:
    """Adds those of the columns `names` that `block` lacks, from the side files or the list of movies."""
    own, key = [*block.columns], MOVIE_COLUMN.get(config.format, "")
    if (
        movies is not None
        and key in own
        and (joined := [name for name in names if name in {*JOINED} - {*own}])
    ):
        block = join_movies(block, key, joined, movies)[0]
        block = replace(block, decimal_marks=block.decimal_marks | dict.fromkeys(joined, "."))
    for side in sides:
        joined = [name for name in names if name not in block.columns and side.column_for(name)]
        if joined and (key := match_column(own, side.key)) in own:
            block = side.join(block, key, joined)
    added = {name: as_lists(block, name, config) for name in block.columns if name not in own}
    return replace(block, columns=block.columns | added)
