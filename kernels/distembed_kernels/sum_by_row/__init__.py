"""The gradient of a sequence lookup, added up into one float32 row per distinct id."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from distembed_kernels.registry import load
from distembed_kernels.segments import BAGS, DTYPES, START, STRIDE, TABLE, Bags, check_floats, prefix_sum
from distembed_kernels.tables import TableShapes

if TYPE_CHECKING:
    from distembed_kernels.gpu.runs import Runs


def sum_by_row(
    tables: TableShapes, bags: Bags, grads: Sequence[Tensor], out: Tensor, runs: "Runs | None" = None
) -> None:
    """Sums a sequence lookup's gradients by row into the flat `out`, a `[rows, width]` matrix per table.

    Each bag is one id, with no weight. The ids are the `inverse` of `unique`, whose `runs` may be given. A
    row that no id refers to is undefined. The order of a sum depends only on the order of its own ids.

    `grads` are contiguous and of one dtype. End to end they are laid out as the lookup's output, and no
    segment lies in two of them. So each feature's gradient is read where autograd left it.
    """
    bags.check()
    check_floats("out", out, device := bags.ids.device)
    bags.segments.check(tables.widths)
    if not bags.segments.single_ids or bags.weights is not None or bags.segments.bag_count > len(bags.ids):
        raise ValueError("each bag must be one id, with no weight")
    if out.numel() != tables.rows @ tables.widths:
        raise ValueError(f"out must have {tables.rows @ tables.widths} floats, got {out.numel()}")
    dtype = grads[0].dtype
    if dtype not in DTYPES or any(
        (g.dtype, g.device) != (dtype, device) or not g.is_contiguous() for g in grads
    ):
        raise ValueError(f"the gradients must be contiguous on {device}, and of one dtype among {DTYPES}")
    segments = bags.segments.array[bags.segments.array[:, BAGS] > 0]
    edges = prefix_sum([grad.numel() for grad in grads])
    parts = (edges.searchsorted(segments[:, START], "right") - 1).clip(max=len(grads) - 1)
    starts = segments[:, START] - edges[parts]
    stops = starts + (segments[:, BAGS] - 1) * segments[:, STRIDE] + tables.widths[segments[:, TABLE]]
    if (stops > np.diff(edges)[parts]).any():
        raise ValueError("a segment's gradient must lie within one tensor")
    if out.numel() and len(segments):
        addresses = np.array([grad.data_ptr() for grad in grads])[parts] + starts * dtype.itemsize
        load(__name__, bags.backend).sum_by_row(tables, bags, segments, grads, addresses, out, runs)
