"""One streamed Parquet file: its footer, the rows of its row groups, and their conversion to cells."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distembed.experiment.config.schema import DataConfig
from distembed.experiment.data.cells import CellBlock, Cells, DataFile, as_lists
from distembed.experiment.data.parsing import detect_decimal_mark
from distembed.experiment.data.public_datasets import JOINED, MOVIE_COLUMN, join_movies
from distembed.experiment.data.reading.columns import WantedColumns, match_column, normalized_name, spellings
from distembed.experiment.data.reading.files import FoundFile, partition_values
from distembed.experiment.data.reading.parquet import column_cells, stored_names
from distembed.experiment.data.side_files import SideFile
from distembed.experiment.errors import DataError
from distembed.experiment.locations import open_binary, size_and_version
from distembed.files import Location, is_url

_LAST_ROWS_BYTES = 256  # of data before the footer; the digest covers them too
_REQUEST_BYTES = 1 << 20  # of one column at a time


@dataclass(frozen=True)
class Footer:
    """A Parquet file's metadata: its schema, its row groups' sizes, and a hash that identifies the file."""

    found: FoundFile
    digest: str  # the same wherever the file is copied to
    version: tuple[int, str]  # as `size_and_version` gave it
    group_rows: tuple[int, ...]
    schema: pa.Schema

    @staticmethod
    def read(found: FoundFile) -> Footer:
        with _as_data_error(found.path):
            metadata, digest = _read_metadata(found.path, version := size_and_version(found.path))
            rows = tuple(metadata.row_group(i).num_rows for i in range(metadata.num_row_groups))
            if sum(rows) != metadata.num_rows or min(rows, default=0) < 0:
                raise DataError.at(found.path, "damaged: its row groups do not add up to its rows")
            return Footer(
                found,
                digest,
                version,
                rows,
                _intern_schema(metadata.schema.to_arrow_schema().remove_metadata()),
            )


@lru_cache(maxsize=64)
def _intern_schema(schema: pa.Schema) -> pa.Schema:
    """Returns one object for equal schemas, so that many footers stay small when pickled together."""
    return schema


@lru_cache(maxsize=64)
def _read_metadata(path: Location, version: tuple[int, str]) -> tuple[pq.FileMetaData, str]:
    """Returns a Parquet file's metadata and a hash of its footer. `version` is its `size_and_version`.

    The footer is read here, since pyarrow would fetch 64 KiB for it, and not expose the bytes.
    """
    size = version[0]
    with open_binary(path) as file:
        file.seek(max(size - 8, 0))
        end = file.read(8)
        length = int.from_bytes(end[:4], "little") + len(end)
        if end[4:] != b"PAR1" or length > size:
            raise DataError.at(
                path,
                "not Parquet, or cut short; data.stream reads only Parquet, so convert it or drop the key",
            )
        file.seek(start := max(size - length - _LAST_ROWS_BYTES, 0))
        footer = file.read(size - start)
    return pq.read_metadata(pa.BufferReader(footer)), hashlib.sha256(footer).hexdigest()[:24]


@contextmanager
def _as_data_error(path: Location) -> Iterator[None]:
    """Turns an error in reading `path` inside the block into a `DataError` that names the file."""
    try:
        yield
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise DataError.at(path, f"cannot be read: {getattr(error, 'strerror', None) or error}") from error


class WatchedFile:
    """Reads the row groups of a Parquet file, and raises `DataError` if the file changes during the run."""

    def __init__(self, footer: Footer) -> None:
        self.footer, self.path = footer, footer.found.path
        with _as_data_error(self.path):  # each node may have its own copy of a local file
            self._version = footer.version if is_url(self.path) else size_and_version(self.path)
        self.sampled: dict[int, pa.Table] = {}  # row groups that were read whole for the sample, until used

    def check(self) -> pq.FileMetaData:
        """Returns the file's metadata. Raises `DataError` if the file has changed since the run began."""
        with _as_data_error(self.path):
            version = size_and_version(self.path)
            if version == self._version:
                metadata, digest = _read_metadata(self.path, version)
                if digest == self.footer.digest:
                    return metadata
        raise DataError.at(
            self.path, "changed during the run; restore it and resume, or start a new run with init_from"
        )

    def tables(
        self, group: int, columns: Sequence[str], size: int, repetitive: Sequence[str] = ()
    ) -> Generator[pa.Table, None, None]:
        """Yields a row group in tables of `size` rows. `repetitive` text columns stay dictionary-encoded."""
        metadata, left = self.check(), self.footer.group_rows[group]
        if (sampled := self.sampled.pop(group, None)) is not None:
            yield from (sampled.slice(first, size) for first in range(0, left, size))
            return
        with _as_data_error(self.path), open_binary(self.path) as stream:
            file = pq.ParquetFile(
                stream,
                metadata=metadata,
                read_dictionary=[
                    name for name in repetitive if self.footer.schema.field(name).type == pa.string()
                ],
                buffer_size=_REQUEST_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            batches = file.iter_batches(size, [group], columns, use_threads=False)
            held: list[pa.RecordBatch] = []
            while left:
                wanted = min(size, left)
                try:
                    while sum(map(len, held)) < wanted:
                        if (batch := next(batches, None)) is None:
                            raise DataError.at(
                                self.path, f"damaged: row group {group} lacks some of its rows"
                            )
                        batch.validate(full=True)
                        held.append(batch)
                finally:
                    self.check()  # a change would explain an error, and spoil rows that seem whole
                whole = [pa.Table.from_batches(held)]  # in a list, so that this frame lets go of it
                held, batch, left = [*filter(len, whole[0].slice(wanted).to_batches())], None, left - wanted
                yield whole.pop().slice(0, wanted)


@dataclass(frozen=True)
class FileColumns:
    """Where each wanted column of one file comes from: the file, a `key=value` folder, or a joined file."""

    footer: Footer
    config: DataConfig
    wanted: WantedColumns
    stored: dict[str, str]  # wanted name to the file's own name
    partitions: dict[str, str]  # wanted name to the value of its `key=value` folder
    movies: pa.Table | None
    from_movies: list[str]
    joins: list[tuple[SideFile, str, list[str]]]  # (side file, key column, columns to add)

    @staticmethod
    def locate(
        footer: Footer,
        wanted: WantedColumns,
        config: DataConfig,
        movies: pa.Table | None,
        sides: Sequence[SideFile],
    ) -> FileColumns:
        """Finds the source of each wanted column. Raises `MissingColumn` if a required one has none."""
        keys = [match_column(wanted.required, side.key) for side in sides]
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
            for name in (
                *filter(side.column_for, wanted.required),
                *(side.decimal_marks if wanted.others else ()),
            ):
                if not spellings(name) & present:
                    names.append(name)
                    present |= spellings(name)
            joins.append((side, key, names))
        return FileColumns(footer, config, wanted, stored, partitions, movies, from_movies, joins)

    @property
    def names(self) -> list[str]:
        """The wanted columns that were found: in the file, in its folders' names or in a joined file."""
        joined = [name for _, _, names in self.joins for name in names]
        return [*self.stored, *self.partitions, *self.from_movies, *joined]

    @property
    def list_columns(self) -> set[str]:
        """The stored columns that hold lists, apart from those in `data.multi_hot`."""
        types = {name: self.footer.schema.field(stored).type for name, stored in self.stored.items()}
        return {name for name, kind in types.items() if kind.num_fields and name not in self.config.multi_hot}

    @property
    def to_read(self) -> list[str]:
        """The Parquet columns to read. If none is wanted, the first column, which gives the row count."""
        return [*self.stored.values()] or self.footer.schema.names[:1]

    def block(
        self,
        table: pa.Table,
        rows: np.ndarray,
        as_ids: Collection[str] = (),
        as_numbers: Collection[str] = (),
    ) -> CellBlock:
        """Converts a table to a `CellBlock`, with all joins. `rows` are its row indices in the file.

        Columns in `as_ids` (sparse features) or `as_numbers` (dense ones) may skip the conversion to text.
        """
        path, columns, decimal_marks = self.footer.found.path, {}, {}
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
            if not typed:
                columns[name] = column_cells(column, path, name, self.wanted)
            elif is_float or name not in as_numbers:
                columns[name] = Cells.without_dedup(column)
            elif name in as_ids:
                columns[name] = Cells.without_dedup(column.dictionary_encode("encode"))
            else:
                columns[name] = Cells.of_integers(column)
            evident = detect_decimal_mark(columns[name].values) if is_text and not typed else None
            decimal_marks[name] = "." if evident in (None, ".") else self.config.decimal or evident
        for name, value in self.partitions.items():
            columns[name] = Cells(Cells.of(pa.array([value])).values, np.zeros(len(table), np.int32))
        decimal_marks = dict.fromkeys([*self.partitions, *self.from_movies], ".") | decimal_marks
        block = CellBlock(DataFile(path, unit="row"), rows + 1, columns, decimal_marks)
        if self.from_movies:
            block, _ = join_movies(block, MOVIE_COLUMN[self.config.format], self.from_movies, self.movies)
        for side, key, names in self.joins:
            block = side.join(block, key, names)
        return replace(block, columns={name: as_lists(block, name, self.config) for name in block.columns})
