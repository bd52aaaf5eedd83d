"""Sorts the tables of a call into the groups that share a Triton launch, and shapes their tiles."""

import math
from typing import NamedTuple

import numpy as np
import triton.language as tl

from distembed_kernels import segments

WARPS = 2  # few, because a program's warps all wait for its longest bag
MOST_PROGRAMS = 8192  # of a kernel that walks with `next_tile`: enough to fill any GPU a few times over

# Columns of a *line*, the device's copy of a segment. FIRST numbers its first bag among the bags of all the
# lines, and FIRST_KEY numbers its table's first row among the rows of all the tables.
TABLE, FIRST_BAG, BAGS, START, STRIDE, MEAN, FIRST, FIRST_KEY, ROWS, ADDRESS, WIDTH, LINE = map(
    tl.constexpr, range(12)
)

Described = tuple[tuple[int, ...], ...]  # see `segments.describe`


class Kind(NamedTuple):
    """What a kernel is compiled for. Tables of one kind share a launch."""

    dtype: int
    columns: int  # the width, rounded up to a power of two
    align: int  # rows start at a multiple of this many elements, 16 bytes at most
    buffer_align: int  # likewise for the pooled rows or their gradients

    def for_gradients(self) -> "Kind":
        """For a kernel that reads the gradients and not the table."""
        return self._replace(align=self.buffer_align)

    def constants(self, most_columns: int, rows_per_thread: int, warps: int = WARPS) -> dict[str, int]:
        """Launch options for tiles of TILE rows by COLUMNS. Narrow rows lie side by side in a warp."""
        columns = min(self.columns, most_columns)
        threads_per_row = min(columns // self.align, 32)
        return {
            "DTYPE": self.dtype,
            "ALIGN": self.align,
            "BUFFER_ALIGN": self.buffer_align,
            "TILE": rows_per_thread * warps * 32 // threads_per_row,
            "COLUMNS": columns,
            "num_warps": warps,
        }


def group(tables: Described, content: bytes, bags: int, size: int) -> dict[Kind, np.ndarray]:
    """Checks the segments whose bytes are `content`, and returns the lines of each kind of table.

    Empty segments are left out. A table's segments keep their order.
    """
    found = np.frombuffer(content, np.int64).reshape(-1, 6).copy()
    segments.check(found, [table[2] for table in tables], bags, size)
    found = found[found[:, segments.BAGS] > 0]
    found = found[found[:, segments.TABLE].argsort(kind="stable")]
    table = found[:, segments.TABLE]
    buffer_align = np.full(len(tables), 4)
    np.gcd.at(buffer_align, table, np.gcd(found[:, segments.START], found[:, segments.STRIDE]))
    numbers: dict[Kind, int] = {}
    kinds = np.zeros(len(tables), np.int64)
    for t in dict.fromkeys(table.tolist()):
        address, _, width, dtype = tables[t]
        item = segments.DTYPES[dtype].itemsize
        align = math.gcd(16 // item, address // item, width)
        kind = Kind(dtype, 1 << (width - 1).bit_length(), align, math.gcd(buffer_align[t], align))
        kinds[t] = numbers.setdefault(kind, len(numbers))
    described = np.array(tables, np.int64).reshape(-1, 4)[table]
    lines = as_lines(found, described[:, 1])
    lines[:, ADDRESS], lines[:, WIDTH] = described[:, 0], described[:, 2]
    return {kind: lines[kinds[table] == number] for kind, number in numbers.items()}


def joined(groups: dict[Kind, np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty((0, LINE), np.int64), *groups.values()])


def as_lines(found: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Lines for the segments `found`, whose tables have these `rows`."""
    lines = np.zeros((len(found), LINE), np.int64)
    lines[:, : found.shape[1]], lines[:, ROWS] = found, rows
    return lines
