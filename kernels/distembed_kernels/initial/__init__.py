"""Initial values of any rectangle of a table, the same bits on every backend."""

import math

import numpy as np
import torch
from torch import Tensor

from distembed_kernels.noise import NORMAL_ERROR
from distembed_kernels.registry import define, exact_implementation
from distembed_kernels.tables import check_weight


def draw_parameters(low: float, high: float, std: float) -> tuple[float, float, int]:
    """Returns `(base, scale, tail)`, from which kernels draw initial weights as `base + scale * x`.

    With `std` 0, `tail` is 0 and `x` is uniform in [0, 1). Otherwise `x` is standard normal, truncated to
    keep the weights between `low` and `high`, and `tail / 2**31` is the probability that is cut off.
    """
    base, scale = np.array([(low + high) / 2, std] if std else [low, high - low], np.float32).tolist()
    if not std:
        return base, scale, 0
    outside = math.erfc(((high - low) / 2 / std - NORMAL_ERROR) / math.sqrt(2))
    return base, scale, min(max(math.ceil(outside * 2**31), 1), 2**31 - 1)


@define(
    "initialise(Tensor(a!) out, int key, int first_row, Tensor? rows, int first_column,"
    " float low, float high, float std=0.0) -> ()",
    lambda *arguments: None,
)
def initialise(
    out: Tensor,  # [rows, width]
    key: int,
    first_row: int,
    rows: Tensor | None,  # [rows] int64
    first_column: int,
    low: float,
    high: float,
    std: float = 0.0,
) -> None:
    """Fills `out` [rows, width] with random weights between `low` and `high`, seeded by `key`: uniform, or
    with `std` truncated normal about their middle. Row `i` of `out` is the table's row `first_row + rows[i]`,
    or without `rows` `first_row + i`.

    With `x` the top 24 bits of `noise.bits` over 2**24, or their `noise.normal`, a value is
    `base + x * scale`, rounded to nearest in float32 and then in the table's dtype. `base` and `scale` are
    float32 numbers and the sum is taken in float64, where the product is exact, so a fused multiply-add
    cannot change it.
    """
    check_weight(out, out.device)
    if rows is not None and (
        rows.dtype != torch.int64 or rows.shape != out.shape[:1] or rows.device != out.device
    ):
        raise ValueError("rows must hold one int64 per row of out, on its device")
    rows, draw = None if rows is None else rows.contiguous(), draw_parameters(low, high, std)
    exact_implementation(__name__, out.device).initialise(out, key, first_row, rows, first_column, draw)
