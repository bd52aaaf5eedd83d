"""`initialise` in Numba. `key` is the seed, and `draw` is the distribution, from `draw_parameters`."""

import numpy as np
from torch import Tensor

from distembed_kernels.cpu import launch, simd
from distembed_kernels.cpu import noise as cpu_noise
from distembed_kernels.cpu.launch import address_of, item_bytes
from distembed_kernels.segments import DTYPES

_TASK_ROWS = 1024


@simd.jit
def _initialise(
    queue: np.ndarray,
    table: tuple[int, ...],
    key: int,
    first_row: int,
    rows: int,
    first_column: int,
    draw: tuple[float, float, int],
) -> int:
    """Worker loop of `initialise`: fills ranges of rows with their random initial weights. `table` holds the
    output's address, rows, width and dtype code.
    """
    base, count, width, dtype_code = table
    while True:
        first = simd.next_task(queue) * _TASK_ROWS
        if first >= count:
            break
        for out_row in range(first, min(first + _TASK_ROWS, count)):
            row = first_row + (simd.read(rows, out_row, np.int64) if rows else out_row)
            out = base + out_row * width * item_bytes(dtype_code)
            cpu_noise.write_initial_row(key, row, first_column, width, dtype_code, draw, out)
    return 0


def initialise(
    out: Tensor,
    key: int,
    first_row: int,
    rows: Tensor | None,
    first_column: int,
    draw: tuple[float, float, int],
) -> None:
    """Implements `initialise` on the CPU: fills `out` [rows, width] with seeded random weights."""
    table = out.data_ptr(), *out.shape, DTYPES.index(out.dtype)
    launch.run(
        _initialise,
        launch.thread_count(out.numel()),
        table,
        key,
        first_row,
        address_of(rows),
        first_column,
        draw,
    )
