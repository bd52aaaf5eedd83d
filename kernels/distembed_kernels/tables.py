"""Tables as the kernels see them. Each is checked once, and gets a *descriptor*: a row of int64 addresses and
sizes. A *launch plan* is what a backend derives from those and caches.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distembed_kernels.memory import upload, upload_into
from distembed_kernels.segments import DTYPES, Numbers, Segments, prefix_sum

# The columns of a table's descriptor. An address is 0 where the table has no such tensor, and
# `SECOND_WIDTH` counts the floats in a row of the second moment.
ADDRESS, ROWS, WIDTH, DTYPE, FIRST_MOMENT, SECOND_MOMENT, SECOND_WIDTH, STATE = range(8)
ROW_IDS, CHANGED, NOISE_KEY, FIRST_ROW, FIRST_COLUMN, FULL_WIDTH, COLUMNS = range(8, 15)
HAS_FIRST, HAS_SECOND, HAS_ROW_SECOND = 1, 2, 4  # the bits of `STATE`
_ITEM_BYTES = np.array([dtype.itemsize for dtype in DTYPES])


class Table(NamedTuple):
    """One table, or one shard of a larger one. All its tensors are contiguous and on one device."""

    weight: Tensor  # [rows, width] float32, float16 or bfloat16
    first_moment: Tensor | None = None  # [rows, width] float32
    second_moment: Tensor | None = None  # [rows, width] or [rows] float32
    row_ids: Tensor | None = None  # [rows] int64: for a cache, the row that each slot holds
    changed: Tensor | None = None  # int32 with a bit per row, which `update` sets for the rows it steps
    noise_key: int = 0  # seeds the stochastic rounding of half precision
    first_row: int = 0  # where a shard lies in its whole table
    first_column: int = 0
    full_width: int | None = None


class Formats(NamedTuple):
    """The properties of each table that decide which kernel it needs. Each field is a `[tables]` array."""

    width: np.ndarray
    dtype: np.ndarray  # a position in `DTYPES`
    alignment: np.ndarray  # rows and their state start at a multiple of this many elements, 16 bytes at most
    state: np.ndarray

    @classmethod
    def from_bytes(cls, formats: bytes) -> "Formats":
        """Unpacks the bytes of `TableShapes.formats` into each table's width, dtype, alignment and state."""
        return cls(*np.frombuffer(formats, np.int64).reshape(4, -1))


class TableShapes:
    """The sizes of some tables, for the ops that read no rows.

    `formats` and `row_counts` are bytes, which remember their hash, so finding a launch plan by them costs
    the same for any number of tables.
    """

    def __init__(self, rows: Numbers, widths: Numbers) -> None:
        """Describes tables by their numbers of rows and their widths alone, with no tensors."""
        self.count, self.descriptors = len(rows), np.zeros((len(rows), COLUMNS), np.int64)
        self.descriptors[:, ROWS] = rows
        self.descriptors[:, WIDTH] = self.descriptors[:, FULL_WIDTH] = widths

    def __len__(self) -> int:
        return self.count

    @property
    def rows(self) -> np.ndarray:
        return self.descriptors[:, ROWS]

    @property
    def widths(self) -> np.ndarray:
        return self.descriptors[:, WIDTH]

    @cached_property
    def total_rows(self) -> int:
        return int(self.rows.sum())

    @cached_property
    def row_counts(self) -> bytes:
        """`rows` as bytes, which serve as a key for launch plans."""
        return self.rows.tobytes()

    @cached_property
    def formats(self) -> bytes:
        """The arrays of `Formats` as bytes, which serve as a key for launch plans."""
        columns = self.descriptors.T
        item = _ITEM_BYTES[columns[DTYPE]]
        moments = columns[FIRST_MOMENT] | columns[SECOND_MOMENT] * (columns[STATE] & HAS_SECOND > 0)
        starts = columns[ADDRESS] // item | moments // 4 | columns[WIDTH] | 16 // item
        return np.concatenate([columns[WIDTH], columns[DTYPE], starts & -starts, columns[STATE]]).tobytes()


class Tables(TableShapes):
    """The tables that one launch may read or update. `on_device` is the device's copy of `descriptors`."""

    def __init__(self, tables: Sequence[Table], device: torch.device) -> None:
        """Checks the tables' tensors, and uploads their addresses and sizes to `device` for the kernels."""
        self.count, self.device, self._tables = len(tables), device, list(tables)
        described = [_describe(table, device) for table in tables]
        self.descriptors = np.array(described, np.int64).reshape(-1, COLUMNS)
        self.on_device = upload(self.descriptors, device)

    def __getitem__(self, number: int) -> Table:
        return self._tables[number]

    def replace(self, number: int, table: Table) -> None:
        """Changes one table's tensors. The descriptor is overwritten in place, so a CUDA graph sees it."""
        self.descriptors[number], self._tables[number] = _describe(table, self.device), table
        for derived in "formats", "row_counts", "total_rows":
            vars(self).pop(derived, None)
        upload_into(self.on_device[number], self.descriptors[number])


class Matrices(Tables):
    """Float32 tables that lie end to end in a flat buffer. The `ACCUMULATE` rule sums gradients in them.

    `touched`, if given, has a float for each row of all the tables, which that rule sets to 1.
    """

    def __init__(self, flat: Tensor, rows: Numbers, widths: Numbers, touched: Tensor | None = None) -> None:
        """Describes the float32 buffer `flat` as consecutive tables with these `rows` and `widths`."""
        TableShapes.__init__(self, rows, widths)
        self.device, self.flat, self._touched = flat.device, flat, touched
        self._starts = prefix_sum(self.rows * self.widths)
        _check_tensor("the buffer", flat, (int(self._starts[-1]),), torch.float32, flat.device)
        self.descriptors[:, ADDRESS] = flat.data_ptr() + 4 * self._starts[:-1]
        if touched is not None:
            _check_tensor("touched", touched, (self.total_rows,), torch.float32, flat.device)
            self.descriptors[:, SECOND_MOMENT] = touched.data_ptr() + 4 * prefix_sum(self.rows)[:-1]
            self.descriptors[:, [SECOND_WIDTH, STATE]] = 1, HAS_ROW_SECOND
        self.on_device = upload(self.descriptors, flat.device)

    def __getitem__(self, number: int) -> Table:
        """Returns one table as a view of the flat buffer, with its `touched` flags as the second moment."""
        (start, stop), rows = self._starts[number : number + 2].tolist(), int(self.rows[number])
        weight = self.flat[start:stop].view(rows, int(self.widths[number]))
        touched = None if self._touched is None else self._touched[int(self.rows[:number].sum()) :][:rows]
        return Table(weight, second_moment=touched)


def check_segments(segments: Segments, formats: bytes) -> None:
    """Raises `ValueError` if a segment is out of bounds for tables with these `TableShapes.formats`."""
    segments.check(Formats.from_bytes(formats).width)


def check_weight(weight: Tensor, device: torch.device) -> None:
    """Raises `ValueError` unless `weight` is contiguous float32, float16 or bfloat16 on `device`."""
    if weight.dtype not in DTYPES or weight.device != device or not weight.is_contiguous():
        raise ValueError(
            f"a table must be contiguous float32, float16 or bfloat16 on {device}, "
            f"got {weight.dtype} on {weight.device}"
        )


def _describe(table: Table, device: torch.device) -> list[int]:
    """Checks a table's tensors, and returns its descriptor."""
    weight = table.weight
    check_weight(weight, device)
    rows, width = weight.shape
    descriptor = [weight.data_ptr(), rows, width, DTYPES.index(weight.dtype), 0, 0, 0, 0, 0, 0]
    if table.first_moment is not None:
        _check_tensor("optimizer state", table.first_moment, (rows, width), torch.float32, device)
        descriptor[FIRST_MOMENT], descriptor[STATE] = table.first_moment.data_ptr(), HAS_FIRST
    if (second := table.second_moment) is not None:
        by_row = second.ndim == 1
        _check_tensor("optimizer state", second, (rows,) if by_row else (rows, width), torch.float32, device)
        descriptor[SECOND_MOMENT], descriptor[SECOND_WIDTH] = second.data_ptr(), 1 if by_row else width
        descriptor[STATE] |= HAS_ROW_SECOND if by_row else HAS_SECOND
    if table.row_ids is not None:
        _check_tensor("row_ids", table.row_ids, (rows,), torch.int64, device)
        descriptor[ROW_IDS] = table.row_ids.data_ptr()
    if table.changed is not None:
        _check_tensor("changed", table.changed, (-(-rows // 32),), torch.int32, device)
        descriptor[CHANGED] = table.changed.data_ptr()
    return [*descriptor, table.noise_key, table.first_row, table.first_column, table.full_width or width]


def _check_tensor(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    """Raises `ValueError` unless `tensor` is contiguous and has this shape, dtype and device."""
    if (
        tensor.shape != shape
        or tensor.dtype != dtype
        or tensor.device != device
        or not tensor.is_contiguous()
    ):
        raise ValueError(
            f"{name} must be contiguous {dtype} {list(shape)} on {device}, "
            f"got {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        )
