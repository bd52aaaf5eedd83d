"""`data.join`: a file with a row for each value of a key column, whose other columns the main rows gain."""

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
from distembed.experiment.data.reading.columns import normalized_name, spellings, spelt_as_in
from distembed.experiment.errors import DataError, quoted_value

_SPELT = ""  # the column of keys as the file spells them, if that is not their shortest form


@dataclass(frozen=True)
class SideFile:
    key: str
    numeric: bool  # 7, 07 and 7.0 are one key
    marks: dict[str, str]  # the decimal mark of each column but the key
    table: pa.Table  # text, or lists of text; in order of the key's hash
    origin: tuple[DataFile, np.ndarray] | None = None  # the file and each row's line; not saved

    @staticmethod
    def of(blocks: Sequence[CellBlock], key: str) -> SideFile:
        file, marks = blocks[0].file, dict(blocks[0].marks)
        columns = {
            name: pa.concat_arrays([block.columns[name].to_text() for block in blocks]) for name in marks
        }
        lines = np.concatenate([block.lines for block in blocks])
        spelt = columns[key]
        keys, numeric = blocks[0].convert(key, lambda _, mark: as_ids(spelt, mark))
        keys = columns[key] = keys if numeric.all() else spelt
        if (empty := is_empty(keys)).any():
            cause = "the key is missing; fill it in or remove the row"
            raise DataError.at(file.path, cause, int(lines[empty.argmax()]), key, file.unit)
        hashes = hash_text(keys)
        order = np.argsort(hashes, kind="stable")
        if len(repeats := np.flatnonzero(np.diff(hashes[order]) == 0)):
            at = repeats[order[repeats + 1].argmin()]
            first, second = order[at : at + 2]
            cause = (
                f"{quoted_value(spelt[second].as_py())} is also the key of {file.unit} {lines[first]}; "
                "a file in data.join has one row for each key"
            )
            raise DataError.at(file.path, cause, int(lines[second]), key, file.unit)
        del marks[key]
        if not keys.equals(spelt):
            columns[_SPELT] = spelt
        return SideFile(key, bool(numeric.all()), marks, pa.table(columns).take(order), (file, lines[order]))

    def has_key(self, column: str | None) -> bool:
        return column is not None and spelt_as_in([column], self.key) == column

    def column_for(self, name: str) -> str | None:
        """The column that a config means by `name`."""
        alike = (column for column in self.marks if normalized_name(name) in spellings(column))
        return name if name in self.marks else next(alike, None)

    def only(self, names: Sequence[str]) -> SideFile:
        """Without the columns that none of `names` means."""
        used = set(map(self.column_for, names))
        marks = {column: mark for column, mark in self.marks.items() if column in used}
        spelt = [_SPELT] if _SPELT in self.table.column_names else []
        return replace(self, marks=marks, table=self.table.select([self.key, *marks, *spelt]))

    @cached_property
    def keys(self) -> pa.StringArray:
        """Each row's key, as the file spells it."""
        return self.table[_SPELT if _SPELT in self.table.column_names else self.key].combine_chunks()

    def rows_of(self, keys: pa.StringArray, mark: str) -> np.ndarray:
        """Each key's row, or -1."""
        hashes = hash_text(as_ids(keys, mark)[0] if self.numeric else keys)
        rows = np.searchsorted(self._hashes, hashes).clip(max=len(self._hashes) - 1)
        return np.where(self._hashes[rows] == hashes, rows, -1)

    def join(self, block: CellBlock, key: str, names: Sequence[str]) -> CellBlock:
        """Adds the columns `names`. They are empty where the block's column `key` is not listed."""
        rows, codes = block.convert(key, self.rows_of), block.columns[key].codes
        columns, marks, origins = dict(block.columns), dict(block.marks), dict(block.origins)
        for name in names:
            column = self.column_for(name)
            assert column is not None
            by_key = self.table[column].take(pa.array(rows, mask=rows < 0)).combine_chunks()
            columns[name], marks[name] = Cells.of(by_key).take(codes), self.marks[column]
            if self.origin is not None:
                origins[name] = self.origin[0], self.origin[1][rows[codes]]
        return replace(block, columns=columns, marks=marks, origins=origins)

    @cached_property
    def _hashes(self) -> np.ndarray:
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
        block = replace(block, marks=block.marks | dict.fromkeys(joined, "."))
    for side in sides:
        joined = [name for name in names if name not in block.columns and side.column_for(name)]
        if joined and (key := spelt_as_in(own, side.key)) in own:
            block = side.join(block, key, joined)
    added = {name: as_lists(block, name, config) for name in block.columns if name not in own}
    return replace(block, columns=block.columns | added)
