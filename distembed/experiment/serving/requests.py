"""Turns the Python values of a request into the cells that a file with the same values would give."""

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
    """Converts requests to blocks of one model's columns. It keeps no state, so threads may share it."""

    def __init__(self, encoder: Encoder, others: Sequence[str]) -> None:
        """`others` are read besides the model's features. A `next_item` request may also have labels."""
        self._encoder, self._columns = encoder, [*dict.fromkeys([*encoder.columns, *others])]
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

    def blocks(self, rows: Any) -> list[CellBlock]:
        """Converts a list of dicts, a pyarrow table or a data frame to one block, or none if empty."""
        if not isinstance(rows, list | tuple) and not hasattr(rows, "iloc"):
            rows = _as_table(rows)
        if len(rows) > MAX_ROWS:
            raise DataError(f"the request has {len(rows):,} rows, over the limit of {MAX_ROWS:,}; split it")
        if not len(rows):
            return []
        columns = self._select(rows)
        cells = _cells_of(columns, len(rows), self._lists)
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

    def _select(self, rows: Any) -> dict[str, Column]:
        """Returns the wanted columns, each as a Python list or an Arrow array."""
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
            return {name: _whole(rows.column(i)) for name, i in positions.items()}
        return {name: _from_series(rows[header[i]]) for name, i in positions.items()}

    def _decimal_marks(self, columns: Mapping[str, Column], cells: Mapping[str, Cells]) -> dict[str, str]:
        """Returns each column's decimal mark. Only a column of text can use a comma."""
        decimal_marks, usual = dict.fromkeys(cells, "."), self._encoder.usual_mark
        if usual == "," or _has_commas(each.values for each in cells.values()):
            for name in filter(lambda name: _is_text(columns[name]), cells):
                values = cells[name].values
                # `1.250` is in doubt if the training files grouped thousands with points.
                unsettled = usual if _has_commas([values]) else UNKNOWN if usual == "," else "."
                decimal_marks[name] = detect_decimal_mark(values) or unsettled
        return decimal_marks


def _is_text(values: Column) -> bool:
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


def _has_commas(columns: Iterable[pa.StringArray]) -> bool:
    return b"," in text_bytes(pa.concat_arrays(list(columns)))[0]


def ids_as_text(values: object, name: str) -> pa.StringArray:
    """Converts a list of users or items to normalized text. Errors call it `name`."""
    values = as_list(values, name)
    cells = _cells_of({name: values}, len(values), set())[name]
    if cells.lengths is not None:
        raise TypeError(f"{name} holds a list, expected ids")
    return cells.to_text()


def as_list(values: Any, name: str) -> list[object]:
    """Converts a sequence or an array to a list.

    It refuses a string, which would be split into characters.
    """
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__"):
        raise TypeError(f"{name} is a {type(values).__name__}, expected a list")
    if len(values) > MAX_BYTES // 8:
        raise DataError(f"{name} has {len(values):,} entries, over the limit of {MAX_BYTES // 8:,}; split it")
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values.to_pylist()
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _as_table(rows: Any) -> pa.Table:
    if isinstance(rows, pa.Table):
        return rows
    if not hasattr(rows, "__arrow_c_stream__"):
        raise TypeError(
            f"rows is a {type(rows).__name__}, expected a list of dicts, a pyarrow table or a data frame"
        )
    return pa.table(rows)


def _from_series(series: Any) -> Column:
    """Converts a pandas column. One of objects stays a list, since it may mix types."""
    if series.dtype == object:
        return series.tolist()
    return _whole(pa.array(series, from_pandas=True))


def _whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Returns the column as one Arrow array, joining its chunks if it has several."""
    if isinstance(column, pa.Array):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _cells_of(columns: Mapping[str, Column], rows: int, lists: set[str]) -> dict[str, Cells]:
    """Converts columns to cells. In the columns named in `lists`, an empty cell is an empty list.

    Columns of single values are converted as one array, since call overhead dominates in a small request.
    """
    cells: dict[str, Cells] = {}
    texts: dict[str, list[str]] = {}
    arrays: dict[int, dict[str, pa.Array]] = defaultdict(dict)  # by type
    budget = MAX_BYTES
    for name, values in columns.items():
        with _as_data_error(name):
            values, size = (
                _as_text(values, name, budget) if isinstance(values, list) else (values, values.nbytes)
            )
            if (budget := budget - size - 4 * rows) < 0:
                raise _too_large(name)
            if name in lists:
                cells[name] = Cells.of(pa.array(values, pa.string()) if isinstance(values, list) else values)
                if cells[name].lengths is None and cells[name].empty.all():
                    cells[name] = Cells.of(pa.nulls(rows, pa.list_(pa.string())))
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
    flat, codes = normalize_text(pa.concat_arrays([flat, *typed])), np.arange(rows)
    return cells | {
        name: Cells(flat.slice(i * rows, rows), codes)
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


def _as_text(values: list[object], name: str, budget: int) -> tuple[list[str] | pa.ListArray, int]:
    """Converts Python values to text or lists of text, and returns their size too.

    Raises if it is over `budget`.
    """
    kinds, lists = set(map(type, values)), None
    if kinds == {str}:
        texts = cast(list[str], values)
    elif any(issubclass(kind, _LISTS) for kind in kinds):
        lists = [_as_cell_list(value, row, name) for row, value in enumerate(values, 1)]
        if 4 * sum(map(len, lists)) > budget:
            raise _too_large(name)
        texts = [text for row, each in enumerate(lists, 1) for text in _texts(each, name, row)]
    else:
        texts = _texts(values, name)
    if (size := sum(map(len, texts)) + 4 * len(texts)) > budget:
        raise _too_large(name)
    if lists is None:
        return texts, size
    offsets = np.cumsum([0, *map(len, lists)], dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, pa.array(texts, pa.string())), size


def _as_cell_list(value: object, row: int, name: str) -> Sequence[object] | np.ndarray:
    """Returns a list column's cell, with no items if it is empty. Raises for one value or too many."""
    if not isinstance(value, _LISTS):
        if _texts([value], name, row) != [""]:
            raise _bad_cell("found one value, expected a list, as in other rows", row, name)
        return ()
    if len(value) > MAX_LIST_IDS:
        raise _bad_cell(f"a list of {len(value):,} values is over the limit of {MAX_LIST_IDS:,}", row, name)
    return value


def _texts(values: Sequence[object] | np.ndarray, name: str, row: int | None = None) -> list[str]:
    """Converts the values of a column, or of the list in the cell at `row`, to text."""
    texts: list[str] = []
    try:
        texts.extend(map(_text, values))
    except (TypeError, ValueError, pa.ArrowException):
        cause = (
            f"cannot use this {type(values[len(texts)]).__name__}, expected a number, text or a list of them"
        )
        raise _bad_cell(cause, row or len(texts) + 1, name) from None
    return texts


def _text(value: object) -> str:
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


def _bad_cell(cause: str, row: int, column: str) -> DataError:
    """Returns the error for one cell of a request, which names its row and column."""
    return DataError.at(_REQUEST.path, cause, row, column, "row")


def _too_large(column: str) -> DataError:
    """Returns the error for a request whose values are over the size limit."""
    cause = f"the values are over the limit of {MAX_BYTES >> 20} MiB for a request; split it"
    return DataError.at(_REQUEST.path, cause, column=column)
