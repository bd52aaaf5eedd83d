import numpy as np
from torch import Tensor

from distembed_kernels.cpu import noise as cpu_noise
from distembed_kernels.cpu import simd, threads
from distembed_kernels.cpu.bags import address_of, item_bytes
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
    base, count, width, code = table
    while True:
        first = simd.next_task(queue) * _TASK_ROWS
        if first >= count:
            break
        for line in range(first, min(first + _TASK_ROWS, count)):
            row = first_row + (simd.read(rows, line, np.int64) if rows else line)
            out = base + line * width * item_bytes(code)
            cpu_noise.initial_row(key, row, first_column, width, code, draw, out)
    return 0


def initialise(
    out: Tensor,
    key: int,
    first_row: int,
    rows: Tensor | None,
    first_column: int,
    draw: tuple[float, float, int],
) -> None:
    table = out.data_ptr(), *out.shape, DTYPES.index(out.dtype)
    threads.run(
        _initialise,
        threads.count(out.numel()),
        table,
        key,
        first_row,
        address_of(rows),
        first_column,
        draw,
    )
