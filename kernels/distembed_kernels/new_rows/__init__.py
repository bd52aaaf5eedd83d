"""The initial values of a dynamic table's ids: for those that have no row yet, and for those just admitted.

They are what `initialise` gives with the id as the row's number.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from distembed_kernels import tables as table_columns
from distembed_kernels.initial import draw_parameters
from distembed_kernels.memory import upload, upload_into
from distembed_kernels.registry import load
from distembed_kernels.segments import DTYPES, Bags, Segments, check_floats
from distembed_kernels.tables import Tables

# The last three are from `draw_parameters`, with the two float32 numbers as their bits.
KEY, FIRST_COLUMN, WIDTH, DTYPE, BASE, SCALE, TAIL = range(COLUMNS := 7)
NO_INITIAL = (0,) * COLUMNS  # leaves its table out


def describe_initial(
    key: int, columns: range, dtype: torch.dtype, low: float, high: float, std: float = 0.0
) -> tuple[int, ...]:
    """Packs a shard's seed, columns, dtype and initial distribution into the integers that kernels read."""
    base, scale, tail = draw_parameters(low, high, std)
    bits = np.array([base, scale], np.float32).view(np.int32).tolist()
    return key, columns.start, len(columns), DTYPES.index(dtype), *bits, tail


class InitialValues:
    """The seed and initial distribution of each table: a result of `describe_initial`, or `NO_INITIAL`."""

    def __init__(self, described: Sequence[Sequence[int]], device: torch.device) -> None:
        """Stores each table's result of `describe_initial` in an int64 array, and uploads that."""
        self.descriptors = np.array(described, np.int64).reshape(-1, COLUMNS)
        self.widths = self.descriptors[:, WIDTH].tobytes()  # these two are keys for launch plans
        self.wanted = (self.descriptors[:, WIDTH] > 0).tobytes()
        self.widest = int(self.descriptors[:, WIDTH].max(initial=0))
        with torch.inference_mode(False):
            self.on_device = upload(self.descriptors, device)

    def replace(self, table: int, described: Sequence[int]) -> None:
        """Changes a table's initial values, but not their width, in place, so that a CUDA graph sees it."""
        self.descriptors[table] = described
        upload_into(self.on_device[table], self.descriptors[table])


def add_initial(initials: InitialValues, bags: Bags, rows: Tensor, out: Tensor) -> None:
    """Pools into `out`, the output of `lookup`, the initial vectors of the ids whose `rows` entry is -1."""
    _check_arguments(initials, bags, rows, out)
    load(__name__, bags.backend).add_or_dot(initials, bags, rows, out, None)


def dot_initial(initials: InitialValues, bags: Bags, rows: Tensor, grad: Tensor, products: Tensor) -> None:
    """Completes `products`, the per-sample weights' gradient, for the ids whose `rows` entry is -1.

    Each gets its initial vector's dot product with its bag's gradient, divided by the length for a mean.
    """
    _check_arguments(initials, bags, rows, grad)
    check_floats("products", products, rows.device)
    if products.shape != rows.shape:
        raise ValueError("products must hold one float per id")
    load(__name__, bags.backend).add_or_dot(initials, bags._replace(weights=None), rows, grad, products)


def reset_rows(tables: Tables, initials: InitialValues, bags: Bags, rows: Tensor, is_new: Tensor) -> None:
    """Resets the row of each id flagged in `is_new`: to the id's initial vector, and zero optimizer state.

    `is_new` is int8 [ids], and no two flagged ids have the same entry in `rows`.
    """
    _check_arguments(initials, bags, rows, None)
    if (is_new.shape, is_new.dtype, is_new.device) != (rows.shape, torch.int8, rows.device):
        raise ValueError("is_new must hold one int8 per id")
    wanted, found = initials.descriptors, tables.descriptors[:, table_columns.WIDTH : table_columns.DTYPE + 1]
    if ((wanted[:, WIDTH : DTYPE + 1] != found).any(1) & (wanted[:, WIDTH] > 0)).any():
        raise ValueError("the initial values have another width or dtype than their table")
    load(__name__, bags.backend).reset_rows(tables, initials, bags, rows, is_new.contiguous())


def _check_arguments(initials: InitialValues, bags: Bags, rows: Tensor, pooled: Tensor | None) -> None:
    """Raises `ValueError` unless the bags and `pooled` suit the tables, and `rows` has one int64 per id."""
    bags.check(pooled)
    bags.segments.plan(_check_widths, initials.widths)
    expected = bags.ids.shape, torch.int64, bags.ids.device
    if (rows.shape, rows.dtype, rows.device) != expected or not rows.is_contiguous():
        raise ValueError("rows must hold one int64 per id")


def _check_widths(segments: Segments, widths: bytes) -> None:
    """Raises `ValueError` if a segment is out of bounds for tables of these widths, given as int64 bytes."""
    segments.check(np.frombuffer(widths, np.int64))
