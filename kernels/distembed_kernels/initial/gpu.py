"""`initialise` in Triton. `key` is the seed, and `draw` is the distribution, from `draw_parameters`."""

import math

import triton
import triton.language as tl
from torch import Tensor

from distembed_kernels.gpu.functions import aligned, round_to_nearest
from distembed_kernels.gpu.initial_values import initial_values
from distembed_kernels.gpu.launch import cdiv, kernel, launch
from distembed_kernels.segments import DTYPES


def initialise(
    out: Tensor,  # [rows, width]
    key: int,
    first_row: int,
    rows: Tensor | None,  # [rows]
    first_column: int,
    draw: tuple[float, float, int],
) -> None:
    """Implements `initialise` in Triton: fills `out` [rows, width] with seeded random weights."""
    count, width = out.shape
    columns = min(triton.next_power_of_2(width), 128)
    tile = 1024 // columns
    arguments = (out, count, width, key, first_row, rows, first_column, *draw)
    options = {
        "DTYPE": DTYPES.index(out.dtype),
        "ALIGN": math.gcd(width, 4),
        "TILE": tile,
        "COLUMNS": columns,
    }
    launch(_fill, (cdiv(count, tile), cdiv(width, columns)), out.device, *arguments, **options)


@kernel
def _fill(
    out: tl.tensor,  # [rows, width]
    count: tl.int64,
    width: tl.int32,
    key: tl.int64,
    first_row: tl.int64,
    rows: tl.tensor | None,  # [rows]
    first_column: tl.int64,
    base: tl.float32,
    scale: tl.float32,
    tail: tl.int64,
    DTYPE: tl.constexpr,
    ALIGN: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The kernel of `initialise`: each program writes the random weights of one tile of `out`."""
    out_row = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row = out_row if rows is None else tl.load(rows + out_row, out_row < count, 0)
    drawn = initial_values(
        key, first_row + row, first_column + column, base, scale, tail.to(tl.int64), tail != 0
    )
    values = round_to_nearest(drawn, DTYPE)
    width = aligned(width, ALIGN)
    target = out.to(tl.pointer_type(values.dtype)) + out_row * width + column
    tl.store(target, values, (out_row < count) & (column < width))
