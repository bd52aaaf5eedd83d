"""Turns a streamed file's Arrow tables into the cells that a prepared run would get from them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from distembed.experiment.config.schema import DataConfig
from distembed.experiment.data.cells import CellBlock, Cells, DataFile, as_lists
from distembed.experiment.data.dynamic_columns import spelt_as_in
from distembed.experiment.data.parsing import evident_decimal_mark
from distembed.experiment.data.public_datasets import JOINED, MOVIE_COLUMN, join_movies
from distembed.experiment.data.reading.columns import WantedColumns, normalized_name, spellings
from distembed.experiment.data.reading.files import partition_values
from distembed.experiment.data.reading.parquet import column_cells, stored_names
from distembed.experiment.data.side_files import SideFile
from distembed.experiment.data.streaming.footers import Footer


@dataclass(frozen=True)
class FileColumns:
    """Where each wanted column of one file comes from."""

    footer: Footer
    config: DataConfig
    wanted: WantedColumns
    stored: dict[str, str]  # the file's own name for it
    partitions: dict[str, str]  # the value that a folder named `key=value` gives it
    movies: pa.Table | None
    from_movies: list[str]
    joins: list[tuple[SideFile, str, list[str]]]  # the key, and the columns to add

    @staticmethod
    def locate(
        footer: Footer,
        wanted: WantedColumns,
        config: DataConfig,
        movies: pa.Table | None,
        sides: Sequence[SideFile],
    ) -> FileColumns:
        """Raises if the file lacks a required column."""
        keys = [spelt_as_in(wanted.required, side.key) for side in sides]
        from_movies = [name for name in wanted.required if name in JOINED and movies is not None]
        required = [*wanted.required, *keys, *([MOVIE_COLUMN[config.format]] if from_movies else [])]
        own = replace(wanted, required=[name for name in dict.fromkeys(required) if name not in from_movies])
        partitions = partition_values(footer.found, own)
        supplied = {name for side in sides for name in own.required if side.column_for(name)} - {*keys}
        stored = stored_names(
            footer.schema, replace(own, supplied={*supplied, *partitions}), footer.found.path
        )
        taken = set(map(normalized_name, stored))
        partitions = {name: value for name, value in partitions.items() if normalized_name(name) not in taken}
        present, joins = set().union(*map(spellings, [*stored, *partitions, *from_movies])), []
        for side, key in zip(sides, keys, strict=True):
            names = []
            for name in (*filter(side.column_for, wanted.required), *(side.marks if wanted.others else ())):
                if not spellings(name) & present:
                    names.append(name)
                    present |= spellings(name)
            joins.append((side, key, names))
        return FileColumns(footer, config, wanted, stored, partitions, movies, from_movies, joins)

    @property
    def names(self) -> list[str]:
        joined = [name for _, _, names in self.joins for name in names]
        return [*self.stored, *self.partitions, *self.from_movies, *joined]

    @property
    def list_columns(self) -> set[str]:
        types = {name: self.footer.schema.field(stored).type for name, stored in self.stored.items()}
        return {name for name, kind in types.items() if kind.num_fields and name not in self.config.multi_hot}

    @property
    def to_read(self) -> list[str]:
        return [*self.stored.values()] or self.footer.schema.names[:1]

    def block(
        self,
        table: pa.Table,
        rows: np.ndarray,
        as_ids: Collection[str] = (),
        as_numbers: Collection[str] = (),
    ) -> CellBlock:
        """`rows` are positions in the file. Columns read only `as_ids` or `as_numbers` may stay typed."""
        path, columns, marks = self.footer.found.path, {}, {}
        for name, stored in self.stored.items():
            chunks = table[stored].chunks
            column = chunks[0] if len(chunks) == 1 else table[stored].combine_chunks()
            kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
            is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
            is_float = kind in (pa.float32(), pa.float64())
            if pa.types.is_integer(kind):
                typed = name in as_ids or name in as_numbers
            else:
                typed = (name in as_ids) != (name in as_numbers) and (is_text if name in as_ids else is_float)
            # A stored dictionary spans the row group, and may hold many values that no row here uses.
            if kind != column.type and not (typed and is_text and len(column.dictionary) <= len(column)):
                column = column.dictionary_decode()
            if typed and name in as_numbers and not is_float:
                column = column.dictionary_encode("encode")  # counts repeat, and their logarithms are slow
            columns[name] = Cells.each(column) if typed else column_cells(column, path, name, self.wanted)
            evident = evident_decimal_mark(columns[name].values) if is_text and not typed else None
            marks[name] = "." if evident in (None, ".") else self.config.decimal or evident
        for name, value in self.partitions.items():
            columns[name] = Cells(Cells.of(pa.array([value])).values, np.zeros(len(table), np.int32))
        marks = dict.fromkeys([*self.partitions, *self.from_movies], ".") | marks
        block = CellBlock(DataFile(path, unit="row"), rows + 1, columns, marks)
        if self.from_movies:
            block, _ = join_movies(block, MOVIE_COLUMN[self.config.format], self.from_movies, self.movies)
        for side, key, names in self.joins:
            block = side.join(block, key, names)
        return replace(block, columns={name: as_lists(block, name, self.config) for name in block.columns})
