"""Initial values of any rectangle of a table, the same bits on every backend."""

import torch
from torch import Tensor

from distembed_kernels.registry import define, exact_implementation
from distembed_kernels.tables import check_weight


@define(
    "initialise(Tensor(a!) out, int key, int first_row, Tensor? rows, int first_column,"
    " float low, float high) -> ()",
    lambda *arguments: None,
)
def initialise(
    out: Tensor, key: int, first_row: int, rows: Tensor | None, first_column: int, low: float, high: float
) -> None:
    """Fills `out` [rows, width] uniformly. Line `i` is the table's row `first_row + rows[i]`, or
    `first_row + i`.

    With `u` the top 24 bits of `noise.bits` over 2**24, a value is `low + u * span`, rounded to nearest in
    float32 and then in the table's dtype. `low` and `span` are first rounded to float32 and the sum is taken
    in float64, where the product is exact, so a fused multiply-add cannot change it.
    """
    check_weight(out, out.device)
    if rows is not None and (
        rows.dtype != torch.int64 or rows.shape != out.shape[:1] or rows.device != out.device
    ):
        raise ValueError("rows must hold one int64 per line of out, on its device")
    low, span = torch.tensor([low, high - low], dtype=torch.float32, device="cpu").tolist()
    rows = None if rows is None else rows.contiguous()
    exact_implementation(__name__, out.device).initialise(out, key, first_row, rows, first_column, low, span)
