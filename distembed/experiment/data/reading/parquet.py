"""Reads Parquet. Values become text, so that a file gives the ids that its CSV copy gives."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distembed.experiment.data.cells import Block, Cells
from distembed.experiment.data.errors import DataError
from distembed.experiment.data.reading.names import Wanted, locate

_VALUES_PER_BLOCK = 1 << 21
_MAX_BLOCK_ROWS = 1 << 16


def read_parquet(path: Path, wanted: Wanted) -> Iterator[Block]:
    with path.open("rb") as stream:
        file = pq.ParquetFile(stream, buffer_size=1 << 18, pre_buffer=False, page_checksum_verification=True)
        # pandas saves its index under such a name.
        header = ["" if name.startswith("__index_level_") else name for name in file.schema_arrow.names]
        names = {name: header[at] for name, at in locate(wanted, header, path, None).items()}
        first = 1
        for group in range(file.num_row_groups):
            rows = _block_rows(file.metadata.row_group(group))
            for batch in file.iter_batches(rows, [group], [*names.values()], use_threads=False):
                batch.validate(full=True)
                columns = {name: _cells(batch[stored], path, name) for name, stored in names.items()}
                if len(batch):
                    yield Block(path, None, first + np.arange(len(batch)), columns)
                first += len(batch)
        if first - 1 != file.metadata.num_rows:
            raise DataError.at(path, f"damaged: read {first - 1:,} of {file.metadata.num_rows:,} rows")


def _block_rows(group: pq.RowGroupMetaData) -> int:
    """Fewer rows where they hold long lists."""
    values = sum(group.column(at).num_values for at in range(group.num_columns))
    return min(max(_VALUES_PER_BLOCK * group.num_rows // max(values, 1), 1), _MAX_BLOCK_ROWS)


def _cells(column: pa.Array, path: Path, name: str) -> Cells:
    try:
        return Cells.of(column)
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
        cause = f"cannot use {column.type}, expected numbers, UTF-8 text or lists of them"
        raise DataError.at(path, cause, column=name) from error
