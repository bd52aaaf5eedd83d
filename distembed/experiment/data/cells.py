"""A file's raw values in memory. A *block* is some consecutive rows, and a *cell* is one row's value in one
column. Columns are dictionary-encoded, so each distinct value is parsed only once.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distembed.experiment.config.schema import MAX_LIST_IDS, DataConfig
from distembed.experiment.data.encoded_rows import concatenated_ranges
from distembed.experiment.data.hashing import text_offsets
from distembed.experiment.data.parsing import BadValue, is_empty, matches
from distembed.experiment.data.times import TimeFormat
from distembed.experiment.errors import DataError
from distembed.files import Location

TEXT = pa.dictionary(pa.int32(), pa.string())
PADDING = " \t\n\r\x00\x1a\xa0\u202f\u3000\ufeff"
_LISTS = pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray, pa.ListViewArray, pa.LargeListViewArray
_EMPTY_TEXT = pa.array([""])
_SMALL_COUNTS = 256

T = TypeVar("T")


@dataclass(frozen=True)
class Cells:
    """One column of a block, dictionary-encoded: `values` holds its distinct texts, and `codes` each cell's
    index in `values`. In a column of lists, `lengths` holds each row's number of cells.
    """

    values: pa.StringArray  # trimmed; empty for an empty cell
    codes: np.ndarray  # [cells] positions in `values`
    lengths: np.ndarray | None = None  # [rows] cells in each row, for a column of lists

    @staticmethod
    def of(column: pa.Array) -> Cells:
        """Converts an Arrow column of scalars or lists to `Cells` of normalized text."""
        lengths = None
        if isinstance(column, _LISTS):
            lengths, column = pc.list_value_length(column).fill_null(0).to_numpy(), column.flatten()
        if column.type != TEXT or column.null_count:
            if pa.types.is_dictionary(column.type):
                column = column.dictionary_decode()
            column = _cast_to_hashable(column)
            column = pc.dictionary_encode(column, null_encoding="encode")
        values = _as_text(column.dictionary).fill_null("")
        return Cells(normalize_text(values), column.indices.to_numpy(), lengths)

    @staticmethod
    def without_dedup(column: pa.Array) -> Cells:
        """Converts an Arrow column to `Cells` faster than `of`, by not looking for its distinct values.

        Numbers keep their type, and `values` may hold repeated or unused entries.
        """
        if not pa.types.is_dictionary(column.type):
            codes = np.arange(len(column))
        elif column.null_count:  # only text columns are read as dictionaries with nulls
            indices, column = column.indices, column.dictionary
            stored = _drop_validity_bitmap(indices).to_numpy().astype(np.intp)
            codes = np.where(_is_valid(indices), stored, len(column))
            column = pa.concat_arrays([column.cast(pa.string()), _EMPTY_TEXT])
        else:
            codes, column = column.indices.to_numpy().astype(np.intp), column.dictionary
        if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            column = normalize_text(_nulls_as_empty(column.cast(pa.string())))
        return Cells(column, codes)

    @staticmethod
    def of_integers(column: pa.Array) -> Cells:
        """Converts an Arrow column of integers to `Cells` of float64 values, for a dense feature.

        Only the integers 0 to 255 are deduplicated: they repeat most, and their logarithms are slow.
        """
        counts, valid = _drop_validity_bitmap(column).to_numpy(), _is_valid(column)
        codes = np.where(valid, counts.astype(np.int64, copy=False), _SMALL_COUNTS)
        others = np.flatnonzero((codes.view(np.uint64) >= _SMALL_COUNTS) & valid)  # negative ones too
        codes[others] = np.arange(len(others)) + (_SMALL_COUNTS + 1)
        values = np.concatenate([np.arange(_SMALL_COUNTS), [np.nan], counts[others]], dtype=np.float64)
        return Cells(pa.array(values), codes)

    @property
    def empty(self) -> np.ndarray:
        """A mask over `values`, which is true for the empty string."""
        return is_empty(self.values)

    def take(self, rows: np.ndarray) -> Cells:
        if self.lengths is None:
            return Cells(self.values, self.codes[rows])
        starts, lengths = np.cumsum(self.lengths) - self.lengths, self.lengths[rows]
        return Cells(self.values, self.codes[concatenated_ranges(starts[rows], lengths)], lengths)

    def to_text(self) -> pa.Array:
        """Returns each row's value, or list of values."""
        texts = self.values.take(self.codes)
        if self.lengths is None:
            return texts
        return pa.LargeListArray.from_arrays(np.concatenate([[0], np.cumsum(self.lengths)]), texts)

    def first_row(self, code: int) -> int:
        """Returns the first row that holds `values[code]`."""
        cell = int(np.argmax(self.codes == code))
        return cell if self.lengths is None else int(np.searchsorted(np.cumsum(self.lengths), cell, "right"))

    def counts(self, row_mask: np.ndarray) -> np.ndarray:
        """Returns how often each of `values` occurs in the rows that `row_mask` selects."""
        chosen = row_mask if self.lengths is None else np.repeat(row_mask, self.lengths)
        return np.bincount(self.codes, chosen, len(self.values)).astype(np.int64)

    def without(self, unwanted: np.ndarray) -> Cells:
        """Returns this column of lists without the `unwanted` values, given as a mask over `values`."""
        assert self.lengths is not None
        kept = ~unwanted[self.codes]
        ends = np.concatenate([[0], np.cumsum(kept)])[np.cumsum(self.lengths)]
        codes = (np.cumsum(~unwanted, dtype=np.int32) - 1)[self.codes[kept]]
        return Cells(self.values.filter(pa.array(~unwanted)), codes, np.diff(ends, prepend=0))


@dataclass(frozen=True)
class DataFile:
    """The file that a block came from."""

    path: Location
    separator: str | None = None  # None for Parquet and JSON Lines, whose numbers are typed
    unit: str = "line"  # how errors count rows; "row" in Parquet


@dataclass(frozen=True)
class CellBlock:
    """Consecutive rows of one file, as columns of text."""

    file: DataFile
    lines: np.ndarray  # [rows] the line on which each row starts, or in Parquet its number
    columns: dict[str, Cells]
    decimal_marks: dict[str, str] = field(default_factory=dict)  # by column; set by staging
    origins: dict[str, tuple[DataFile, np.ndarray]] = field(default_factory=dict)  # (file, lines) if joined
    time_format: TimeFormat = field(default_factory=TimeFormat)  # known after staging

    def __len__(self) -> int:
        return len(self.lines)

    def error(self, row: int, column: str, cause: str) -> DataError:
        """Builds a `DataError` for `cause` that names the file, line and column of a cell."""
        file, lines = self.origins.get(column, (self.file, self.lines))
        return DataError.at(file.path, cause, int(lines[row]), column, file.unit)

    def convert(self, column: str, parse: Callable[[pa.StringArray, str], T], allow_lists: bool = False) -> T:
        """Returns `parse(values, decimal_mark)` for the distinct values of a column.

        Raises a `DataError` with the line if `parse` raises `BadValue`, or for lists without `allow_lists`.
        """
        cells = self.columns[column]
        if cells.lengths is not None and not allow_lists:
            raise self.error(0, column, "found a list, expected one value; only features hold lists")
        try:
            return parse(cells.values, self.decimal_marks[column])
        except BadValue as error:
            raise self.error(cells.first_row(error.index), column, error.cause) from None

    def per_row(self, column: str, parse: Callable[[pa.StringArray, str], np.ndarray]) -> np.ndarray:
        """Returns one result for each row, from `parse(values, decimal_mark)` of the distinct values."""
        return self.convert(column, parse)[self.columns[column].codes]

    def times(self, column: str) -> np.ndarray:
        """Parses a column of times to a sortable complex128 for each row: see `TimeFormat.parse`."""
        return self.per_row(column, self.time_format.parse)


def _is_valid(values: pa.Array) -> np.ndarray:
    """Returns a mask of the values that are not null, several times as fast as pyarrow does."""
    if not values.null_count:
        return np.ones(len(values), bool)
    bits = np.frombuffer(values.buffers()[0], np.uint8)[values.offset // 8 :]
    skipped = values.offset % 8
    return np.unpackbits(bits, count=skipped + len(values), bitorder="little")[skipped:].view(bool)


def _drop_validity_bitmap(values: pa.Array) -> pa.Array:
    """Returns a view of the array with no nulls. Former nulls hold arbitrary values."""
    return pa.Array.from_buffers(values.type, len(values), [None, *values.buffers()[1:]], 0, values.offset)


def _nulls_as_empty(values: pa.StringArray) -> pa.StringArray:
    """Replaces nulls by empty text, without a copy if the nulls hold no bytes."""
    if not values.null_count:
        return values
    offsets = text_offsets(values)
    hold_bytes = (offsets[1:] != offsets[:-1]) & ~_is_valid(values)
    return values.fill_null("") if hold_bytes.any() else _drop_validity_bitmap(values)


def _cast_to_hashable(column: pa.Array) -> pa.Array:
    """Casts a column to a type that pyarrow can dictionary-encode."""
    if isinstance(column, pa.ExtensionArray):
        if column.type.extension_name != "arrow.uuid":
            return _cast_to_hashable(column.storage)
        return pa.array([each and str(UUID(bytes=each)) for each in column.storage.to_pylist()], pa.string())
    plainer = {pa.null(): pa.string(), pa.float16(): pa.float32()}
    plainer |= {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    if pa.types.is_decimal(column.type) and column.type.bit_width < 128:
        return column.cast(pa.decimal128(column.type.precision, column.type.scale))
    return column.cast(plainer.get(column.type, column.type))


def _as_text(values: pa.Array) -> pa.StringArray:
    """Casts values to text. Bytes that are not text, such as a hash, are written in hexadecimal."""
    is_bytes = isinstance(values, pa.BinaryArray | pa.LargeBinaryArray | pa.FixedSizeBinaryArray)
    if not is_bytes or pa.types.is_decimal(values.type):
        return values.cast(pa.string())
    values = values.cast(pa.binary())
    plain = pc.match_substring_regex(values, r"^[ -~]*\x00*$").fill_null(True)
    others = pc.invert(plain)
    spelling = [_bytes_as_text(each).encode() for each in values.filter(others).to_pylist()]
    return pc.replace_with_mask(values, others, pa.array(spelling, pa.binary())).cast(pa.string())


def _bytes_as_text(value: bytes) -> str:
    text = value.rstrip(b"\0").decode(errors="replace")
    return value.hex() if re.search("[\0-\x08\x0e-\x1f\ufffd]", text) else text


def normalize_text(values: pa.StringArray) -> pa.StringArray:
    """Trims whitespace, replaces no-break spaces by spaces, and normalizes Unicode to NFC."""
    offsets = text_offsets(values)
    if offsets[0] == offsets[-1]:
        return values
    data = np.frombuffer(values.buffers()[2], np.int8)[offsets[0] : offsets[-1]]
    if data.min() > ord(" "):
        return values
    values = pc.utf8_trim(values, PADDING)
    if data.min() >= 0:
        return values
    wide = pc.invert(pc.string_is_ascii(values))
    rewritten = [
        unicodedata.normalize("NFC", text).replace("\xa0", " ") for text in values.filter(wide).to_pylist()
    ]
    return pc.replace_with_mask(values, wide, pa.array(rewritten, pa.string()))


def as_lists(block: CellBlock, column: str, config: DataConfig) -> Cells:
    """Returns a multi-hot column as lists, and any other column unchanged.

    Text is split at its `data.multi_hot` separator. Blanks and `data.padding` are dropped, except in vectors.
    """
    cells = block.columns[column]
    if cells.lengths is None:
        if column not in config.multi_hot:
            return cells
        cells = _split_into_lists(cells, config.multi_hot[column])
    if column in (config.dense or ()):  # a vector's blanks must stay, to keep its positions
        return cells
    unwanted = cells.empty
    if config.padding is not None:
        unwanted |= matches(cells.values, rf"^{re.escape(config.padding)}(\.0*)?$")
    cells = cells.without(unwanted)
    assert cells.lengths is not None
    if (longest := cells.lengths.max()) > MAX_LIST_IDS:
        cause = f"a list of {longest:,} values is over the limit of {MAX_LIST_IDS:,}"
        raise block.error(int(cells.lengths.argmax()), column, cause)
    return cells


def _split_into_lists(cells: Cells, separator: str) -> Cells:
    """Splits each cell's text into a list."""
    texts = cells.values
    # pandas, NumPy and JSON write lists as ['a', 'b'] or [1 2].
    if separator.strip() in ("", ",") and (bracketed := matches(texts, r"(?s)^\[.*\]$")).any():
        bare = pc.utf8_slice_codeunits(texts, 1, -1)
        bare = pc.replace_substring_regex(bare, r"""'([^']*)'|"([^"]*)\"""", r"\1\2")
        texts = pc.if_else(bracketed, bare, texts)
    return Cells.of(pc.split_pattern(texts, separator)).take(cells.codes)
