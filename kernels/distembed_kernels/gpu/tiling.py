"""Groups tables into *kinds* that share a Triton launch (same dtype, padded width and alignment), and chooses
their tile shapes. A *segment* is a range of bags that use one table.
"""

from typing import NamedTuple

import numpy as np
import triton.language as tl

from distembed_kernels import segments, tables
from distembed_kernels.segments import Segments
from distembed_kernels.tables import Formats

WARPS = 2  # few, because a program's warps all wait for its longest bag
MAX_PROGRAMS = 8192  # of a kernel that walks with `next_tile`: enough to fill any GPU a few times over

# Triton reads only globals that are constexpr. These are the columns of a table's descriptor.
ADDRESS, ROWS, WIDTH, _, FIRST_MOMENT, SECOND_MOMENT, SECOND_WIDTH = map(
    tl.constexpr, range(tables.ADDRESS, tables.SECOND_WIDTH + 1)
)
ROW_IDS, CHANGED, NOISE_KEY, FIRST_ROW, FIRST_COLUMN, FULL_WIDTH, TABLE_COLUMNS = map(
    tl.constexpr, range(tables.ROW_IDS, tables.COLUMNS + 1)
)
# The device's copy of a segment has two more columns. FIRST numbers its first bag among the bags of a
# launch, or its table's first row among the rows of all the tables; LIMIT is then the table's row count.
TABLE, FIRST_BAG, BAGS, START, STRIDE, MEAN, FIRST, LIMIT, SEGMENT_COLUMNS = map(tl.constexpr, range(9))


class Kind(NamedTuple):
    """The properties of a table that a kernel is compiled for. Tables of one kind share a launch."""

    dtype: int
    columns: int  # the width, rounded up to a power of two
    align: int  # rows start at a multiple of this many elements, 16 bytes at most
    buffer_align: int  # likewise for the pooled rows or their gradients

    def for_gradients(self) -> "Kind":
        """Returns this kind with the gradient's alignment, for a kernel that does not read the table."""
        return self._replace(align=self.buffer_align)

    def options(self, max_columns: int, rows_per_thread: int, num_warps: int = WARPS) -> dict[str, int]:
        """Returns a kernel's constexpr arguments and `num_warps`, for tiles of `TILE` rows by `COLUMNS`.

        Narrow rows lie side by side in a warp.
        """
        columns = min(self.columns, max_columns)
        threads_per_row = min(columns // self.align, 32)
        return {
            "DTYPE": self.dtype,
            "ALIGN": self.align,
            "BUFFER_ALIGN": self.buffer_align,
            "TILE": rows_per_thread * num_warps * 32 // threads_per_row,
            "COLUMNS": columns,
            "num_warps": num_warps,
        }


def kinds_of(found: Segments, formats: Formats) -> tuple[list[Kind], np.ndarray]:
    """Returns the distinct kinds of the segments' tables, and each table's index among them (-1 if it has no
    bags). Raises `ValueError` if a segment is out of bounds.
    """
    found.check(formats.width)
    array = found.array[found.array[:, segments.BAGS] > 0]
    starts = formats.alignment | 4
    np.bitwise_or.at(starts, array[:, segments.TABLE], array[:, segments.START] | array[:, segments.STRIDE])
    bits = np.frexp(formats.width - 1)[1]
    codes = bits << 24 | formats.dtype << 16 | formats.alignment << 8 | starts & -starts
    used, numbers = array[:, segments.TABLE], np.full(len(codes), -1)
    distinct, numbers[used] = np.unique(codes[used], return_inverse=True)
    kinds = [
        Kind(dtype_code >> 16 & 255, 1 << (dtype_code >> 24), dtype_code >> 8 & 255, dtype_code & 255)
        for dtype_code in distinct.tolist()
    ]
    return kinds, numbers


def device_segments(array: np.ndarray) -> np.ndarray:
    """Returns the non-empty segments in batch order, with two zeroed columns added: `FIRST` and `LIMIT`."""
    array = array[array[:, segments.BAGS] > 0]
    wider = np.zeros((len(array), SEGMENT_COLUMNS.value), np.int64)
    wider[:, : array.shape[1]] = array[array[:, segments.FIRST_BAG].argsort()]
    return wider
