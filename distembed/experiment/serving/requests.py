"""Converts a `Predictor` request's Python values to what the file readers give, so both are encoded alike: a
`CellBlock` of rows, in which each column is `Cells`, its values as normalized text.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias, cast

import numpy as np
import pyarrow as pa

from distembed.experiment.config.schema import MAX_LIST_IDS
from distembed.experiment.data import Encoder
from distembed.experiment.data.cells import CellBlock, Cells, DataFile, as_lists, normalize_text
from distembed.experiment.data.hashing import text_bytes
from distembed.experiment.data.parsing import UNKNOWN, detect_decimal_mark
from distembed.experiment.data.public_datasets import JOINED, MOVIE_COLUMN
from distembed.experiment.data.reading.columns import MAX_COLUMNS, WantedColumns, locate_columns, match_column
from distembed.experiment.data.side_files import with_side_columns
from distembed.experiment.data.times import TimeFormat
from distembed.experiment.errors import DataError

MAX_ROWS = 100_000
MAX_BYTES = 128 << 20  # of the columns that are read: their text, and a few bytes for each value
_REQUEST = DataFile(Path("the request"), unit="row")
Column: TypeAlias = "list[object] | pa.Array"  # Python values, or an Arrow array
_LISTS = list, tuple, np.ndarray
_PLAIN_TYPES = {pa.type_for_alias(name).id for name in "string large_string int32 int64 float double".split()}


class RequestReader:
    """Converts requests to `CellBlock`s of the columns that one model reads. Threads may share it."""

    def __init__(self, encoder: Encoder, extra_columns: Sequence[str]) -> None:
        """Prepares to read the model's features, `extra_columns`, and any labels of a `next_item` request."""
        self._encoder, self._columns = encoder, [*dict.fromkeys([*encoder.columns, *extra_columns])]
        self._lists = {feature.column for feature in encoder.features if feature.multi_hot}
        self._reading = encoder.reading_config
        keys = [match_column(self._columns, side.key) for side in encoder.side_files]
        own = [*self._columns, *keys]
        if encoder.movies is not None and {*JOINED} & {*own}:
            own = [*(name for name in own if name not in JOINED), MOVIE_COLUMN[encoder.config.format]]
        supplied = {name for side in encoder.side_files for name in own if side.column_for(name)} - {*keys}
        labels = encoder.config.labels if encoder.kind == "next_item" else []
        wanted = WantedColumns([*dict.fromkeys(own)], labels, supplied=supplied)
        self._locate = lru_cache(16)(lambda header: locate_columns(wanted, header, _REQUEST.path, None))

    def to_blocks(self, rows: Any) -> list[CellBlock]:
        """Converts a list of dicts, a pyarrow table or a data frame to `[block]`, or to `[]` if it is empty.

        Columns from the run's side files are joined in. Raises `DataError` for a bad or too large request.
        """
        if not isinstance(rows, list | tuple) and not hasattr(rows, "iloc"):
            rows = _as_arrow_table(rows)
        if len(rows) > MAX_ROWS:
            raise DataError(f"the request has {len(rows):,} rows, over the limit of {MAX_ROWS:,}; split it")
        if not len(rows):
            return []
        columns = self._select_columns(rows)
        cells = _columns_to_cells(columns, len(rows), self._lists)
        dates = TimeFormat(self._reading.time_format)
        if self._reading.time in cells:
            dates = dates.narrowed_by(cells[self._reading.time].values)
        block = CellBlock(
            _REQUEST,
            np.arange(1, len(rows) + 1),
            cells,
            self._decimal_marks(columns, cells),
            time_format=dates,
        )
        block = replace(block, columns={name: as_lists(block, name, self._reading) for name in cells})
        encoder = self._encoder
        return [with_side_columns(block, self._columns, encoder.side_files, encoder.movies, self._reading)]

    def _select_columns(self, rows: Any) -> dict[str, Column]:
        """Returns the columns that the model needs, by name, each as a Python list or an Arrow array."""
        if isinstance(rows, list | tuple):
            for number, row in enumerate(rows, 1):
                if not isinstance(row, dict) and not isinstance(row, Mapping):
                    cause = f"found a {type(row).__name__}, expected a dict from column to value"
                    raise DataError.at(_REQUEST.path, cause, number, unit="row")
            keys = dict.fromkeys(rows[0])
            for row in rows:
                if len(keys) <= MAX_COLUMNS and not row.keys() <= keys.keys():
                    keys.update(dict.fromkeys(row))
            header = [*keys]
        else:
            header = [*(rows.column_names if isinstance(rows, pa.Table) else rows.columns)]
        positions = self._locate(tuple(map(str, header)))
        if isinstance(rows, list | tuple):
            return {name: [row.get(header[i]) for row in rows] for name, i in positions.items()}
        if isinstance(rows, pa.Table):
            return {name: _as_one_array(rows.column(i)) for name, i in positions.items()}
        return {name: _from_series(rows[header[i]]) for name, i in positions.items()}

    def _decimal_marks(self, columns: Mapping[str, Column], cells: Mapping[str, Cells]) -> dict[str, str]:
        """Detects each column's decimal separator, "." or ",". Only a column of text can use a comma."""
        decimal_marks, usual = dict.fromkeys(cells, "."), self._encoder.usual_mark
        if usual == "," or _contains_comma(each.values for each in cells.values()):
            for name in filter(lambda name: _is_text_column(columns[name]), cells):
                values = cells[name].values
                # `1.250` is in doubt if the training files grouped thousands with points.
                unsettled = usual if _contains_comma([values]) else UNKNOWN if usual == "," else "."
                decimal_marks[name] = detect_decimal_mark(values) or unsettled
        return decimal_marks


def _is_text_column(values: Column) -> bool:
    if isinstance(values, list):
        return all(
            isinstance(value, str | None) or (isinstance(value, float) and math.isnan(value))
            for value in values
        )
    return (
        pa.types.is_string(values.type)
        or pa.types.is_large_string(values.type)
        or values.type == pa.string_view()
    )


def _contains_comma(columns: Iterable[pa.StringArray]) -> bool:
    return b"," in text_bytes(pa.concat_arrays(list(columns)))[0]


def ids_as_text(values: object, name: str) -> pa.StringArray:
    """Converts a list of user or item ids to normalized text. `name` is the argument's name in errors."""
    values = as_list(values, name)
    cells = _columns_to_cells({name: values}, len(values), set())[name]
    if cells.lengths is not None:
        raise TypeError(f"{name} holds a list, expected ids")
    return cells.to_text()


def as_list(values: Any, name: str) -> list[object]:
    """Converts a sequence or an array to a list. `name` is the argument's name in errors.

    Raises `TypeError` for a string, a mapping or a single value, and `DataError` for too many entries.
    """
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__"):
        raise TypeError(f"{name} is a {type(values).__name__}, expected a list")
    if len(values) > MAX_BYTES // 8:
        raise DataError(f"{name} has {len(values):,} entries, over the limit of {MAX_BYTES // 8:,}; split it")
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values.to_pylist()
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _as_arrow_table(rows: Any) -> pa.Table:
    if isinstance(rows, pa.Table):
        return rows
    if not hasattr(rows, "__arrow_c_stream__"):
        raise TypeError(
            f"rows is a {type(rows).__name__}, expected a list of dicts, a pyarrow table or a data frame"
        )
    return pa.table(rows)


def _from_series(series: Any) -> Column:
    """Converts a pandas `Series` to an Arrow array, or to a list if its dtype is `object`."""
    if series.dtype == object:
        return series.tolist()
    return _as_one_array(pa.array(series, from_pandas=True))


def _as_one_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Returns the column as one Arrow array, joining its chunks if it has several."""
    if isinstance(column, pa.Array):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _columns_to_cells(
    columns: Mapping[str, Column], num_rows: int, list_columns: set[str]
) -> dict[str, Cells]:
    """Converts columns to `Cells`. In `list_columns`, which are multi-hot, an empty cell is an empty list.

    Raises `DataError` for a bad value, or past `MAX_BYTES`. Columns of single values are converted as one
    array, since call overhead dominates in a small request.
    """
    cells: dict[str, Cells] = {}
    texts: dict[str, list[str]] = {}
    arrays: dict[int, dict[str, pa.Array]] = defaultdict(dict)  # by type
    budget = MAX_BYTES
    for name, values in columns.items():
        with _as_data_error(name):
            values, size = (
                _column_to_text(values, name, budget) if isinstance(values, list) else (values, values.nbytes)
            )
            if (budget := budget - size - 4 * num_rows) < 0:
                raise _too_large_error(name)
            if name in list_columns:
                cells[name] = Cells.of(pa.array(values, pa.string()) if isinstance(values, list) else values)
                if cells[name].lengths is None and cells[name].empty.all():
                    cells[name] = Cells.of(pa.nulls(num_rows, pa.list_(pa.string())))
            elif isinstance(values, list):
                texts[name] = cast(list[str], values)
            elif values.type.id in _PLAIN_TYPES:
                arrays[values.type.id][name] = values
            else:
                cells[name] = Cells.of(values)
    try:
        flat = pa.array(list(chain.from_iterable(texts.values())), pa.string())
    except UnicodeError:
        for name, values in texts.items():
            with _as_data_error(name):
                pa.array(values, pa.string())
        raise
    typed = [pa.concat_arrays([*alike.values()]).cast(pa.string()).fill_null("") for alike in arrays.values()]
    flat, codes = normalize_text(pa.concat_arrays([flat, *typed])), np.arange(num_rows)
    return cells | {
        name: Cells(flat.slice(i * num_rows, num_rows), codes)
        for i, name in enumerate(chain(texts, *arrays.values()))
    }


@contextmanager
def _as_data_error(column: str) -> Iterator[None]:
    """Turns pyarrow's errors inside the block into a `DataError` that names the request's column."""
    try:
        yield
    except (pa.ArrowException, UnicodeError) as error:
        cause = f"cannot use its values, expected numbers, text or lists of them ({error})"
        raise DataError.at(_REQUEST.path, cause, column=column) from None


def _column_to_text(
    values: list[object], column: str, max_bytes: int
) -> tuple[list[str] | pa.ListArray, int]:
    """Converts a column of Python values to strings, or to lists of strings. Returns them and their bytes.

    Raises `DataError` if they exceed `max_bytes`.
    """
    kinds, lists = set(map(type, values)), None
    if kinds == {str}:
        texts = cast(list[str], values)
    elif any(issubclass(kind, _LISTS) for kind in kinds):
        lists = [_as_cell_list(value, row, column) for row, value in enumerate(values, 1)]
        if 4 * sum(map(len, lists)) > max_bytes:
            raise _too_large_error(column)
        texts = [text for row, each in enumerate(lists, 1) for text in _values_to_text(each, column, row)]
    else:
        texts = _values_to_text(values, column)
    if (size := sum(map(len, texts)) + 4 * len(texts)) > max_bytes:
        raise _too_large_error(column)
    if lists is None:
        return texts, size
    offsets = np.cumsum([0, *map(len, lists)], dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, pa.array(texts, pa.string())), size


def _as_cell_list(value: object, row: int, column: str) -> Sequence[object] | np.ndarray:
    """Returns a list column's cell, or `()` if empty. Raises `DataError` for a scalar or too long a list."""
    if not isinstance(value, _LISTS):
        if _values_to_text([value], column, row) != [""]:
            raise _cell_error("found one value, expected a list, as in other rows", row, column)
        return ()
    if len(value) > MAX_LIST_IDS:
        raise _cell_error(
            f"a list of {len(value):,} values is over the limit of {MAX_LIST_IDS:,}", row, column
        )
    return value


def _values_to_text(values: Sequence[object] | np.ndarray, column: str, row: int | None = None) -> list[str]:
    """Converts a column's values, or the list in its cell at `row`, to strings, or raises `DataError`."""
    texts: list[str] = []
    try:
        texts.extend(map(_value_to_text, values))
    except (TypeError, ValueError, pa.ArrowException):
        cause = (
            f"cannot use this {type(values[len(texts)]).__name__}, expected a number, text or a list of them"
        )
        raise _cell_error(cause, row or len(texts) + 1, column) from None
    return texts


def _value_to_text(value: object) -> str:
    """Converts one value to the text that the Parquet reader would give for it."""
    if type(value) is int:
        return str(value)
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, int | np.integer):
        return str(int(value))
    if isinstance(value, float | np.floating):
        return "" if value != value else str(value).removesuffix(".0")
    if isinstance(value, (*_LISTS, Mapping, set)):
        raise TypeError
    return Cells.of(pa.array([value], from_pandas=True)).to_text()[0].as_py()


def _cell_error(cause: str, row: int, column: str) -> DataError:
    """Returns the error for one cell of a request, which names its row and column."""
    return DataError.at(_REQUEST.path, cause, row, column, "row")


def _too_large_error(column: str) -> DataError:
    """Returns the error for a request whose values are over the size limit."""
    cause = f"the values are over the limit of {MAX_BYTES >> 20} MiB for a request; split it"
    return DataError.at(_REQUEST.path, cause, column=column)
