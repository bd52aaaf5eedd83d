"""Reads Parquet. Values become text, so that a file gives the ids that its CSV copy gives."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distembed.experiment.data.cells import CellBlock, Cells, DataFile
from distembed.experiment.data.reading.columns import WantedColumns, locate_columns
from distembed.experiment.errors import DataError
from distembed.experiment.locations import open_binary
from distembed.files import Location

_BLOCK_BYTES = 8 << 20
_BLOCK_ROWS = 1 << 16
_STEP_ROWS = 1024  # few, because rows may hold long lists


def read_parquet(path: Location, wanted: WantedColumns) -> Iterator[CellBlock]:
    """Yields the wanted columns of a file in blocks."""
    with open_binary(path) as stream:
        file = pq.ParquetFile(stream, buffer_size=1 << 18, pre_buffer=False, page_checksum_verification=True)
        names = stored_names(file.schema_arrow, wanted, path)
        first = 1
        for table in _read_tables(file, [*names.values()] or file.schema_arrow.names[:1]):
            columns = {
                name: column_cells(table[stored].combine_chunks(), path, name, wanted)
                for name, stored in names.items()
            }
            yield CellBlock(DataFile(path, unit="row"), first + np.arange(len(table)), columns)
            first += len(table)
        if first - 1 != file.metadata.num_rows:
            raise DataError.at(path, f"damaged: read {first - 1:,} of {file.metadata.num_rows:,} rows")


def stored_names(schema: pa.Schema, wanted: WantedColumns, path: Location) -> dict[str, str]:
    """Maps each wanted column that the file has to the file's own spelling of its name."""
    # pandas saves its index under such a name.
    header = ["" if name.startswith("__index_level_") else name for name in schema.names]
    return {name: header[i] for name, i in locate_columns(wanted, header, path, None).items()}


def _read_tables(file: pq.ParquetFile, columns: list[str]) -> Iterator[pa.Table]:
    """Yields the columns in blocks of bounded size.

    The size is measured on the rows read, since pyarrow aborts the process when asked for the metadata of a
    damaged column.
    """
    held, rows, size = [], 0, 0
    for group in range(file.num_row_groups):
        for batch in file.iter_batches(_STEP_ROWS, [group], columns, use_threads=False):
            batch.validate(full=True)
            # A stored dictionary spans the whole row group, and may hold values that no row uses.
            plain = [c.dictionary_decode() if pa.types.is_dictionary(c.type) else c for c in batch.columns]
            held.append(batch := pa.record_batch(plain, batch.schema.names))
            rows, size = rows + len(batch), size + batch.nbytes
            if rows >= _BLOCK_ROWS or size >= _BLOCK_BYTES:
                yield pa.Table.from_batches(held)
                held, rows, size = [], 0, 0
    if rows:
        yield pa.Table.from_batches(held)


def column_cells(column: pa.Array, path: Location, name: str, wanted: WantedColumns) -> Cells:
    """Converts an Arrow column to cells, or raises a `DataError` for a type that cannot be used."""
    try:
        return Cells.of(column)
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
        cause = f"cannot use {column.type}, expected numbers, UTF-8 text or lists of them"
        if name not in wanted.required:
            cause += "; to leave it out, name the columns to use in data.sparse and data.dense"
        raise DataError.at(path, cause, column=name) from error
