"""`initialise` in plain torch. `key` is the seed, and `draw` is the distribution, from `draw_parameters`."""

import torch
from torch import Tensor

from distembed_kernels import noise


def initialise(
    out: Tensor,
    key: int,
    first_row: int,
    rows: Tensor | None,
    first_column: int,
    draw: tuple[float, float, int],
) -> None:
    """Implements `initialise` in torch: fills `out` [rows, width] with seeded random weights."""
    base, scale, tail = draw
    if rows is None:
        rows = torch.arange(len(out), device=out.device)
    chunk = max(1, 2**20 // out.shape[1])  # the temporaries are many times the table's size
    for out_rows, numbers in zip(out.split(chunk), rows.split(chunk), strict=True):
        bits = noise.bits(key, first_row + numbers, first_column, out.shape[1])
        standard = noise.normal(bits, tail).double() if tail else (bits >> 8).double() * 2**-24
        out_rows.copy_((base + standard * scale).float())
