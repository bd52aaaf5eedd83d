import numpy as np
from torch import Tensor

from distembed_kernels import cpu_noise, simd, threads
from distembed_kernels.cpu_bags import address_of, item_bytes
from distembed_kernels.segments import describe

_TASK_ROWS = 1024


@simd.jit
def _initialise(
    queue: np.ndarray,
    table: tuple[int, ...],
    key: int,
    first_row: int,
    rows: int,
    first_column: int,
    low: float,
    span: float,
) -> int:
    base, count, width, code = table
    while True:
        first = simd.next_task(queue) * _TASK_ROWS
        if first >= count:
            break
        for line in range(first, min(first + _TASK_ROWS, count)):
            z = cpu_noise.row_hash(key, first_row + (simd.read(rows, line, np.int64) if rows else line))
            out = base + line * width * item_bytes(code)
            for column in range(width):
                value = np.float32(
                    low + np.int32(cpu_noise.bits(z, first_column + column) >> 8) * 2**-24 * span
                )
                if code == simd.FLOAT32:
                    simd.write(out, column, value)
                elif code == simd.FLOAT16:
                    simd.write(out, column, simd.half_bits(value))
                else:
                    pattern = simd.float_bits(value)
                    simd.write(out, column, np.uint16((pattern + 0x7FFF + ((pattern >> 16) & 1)) >> 16))
    return 0


def initialise(
    out: Tensor, key: int, first_row: int, rows: Tensor | None, first_column: int, low: float, span: float
) -> None:
    (table,) = describe([out], out.device)
    threads.run(
        _initialise,
        threads.count(out.numel()),
        table,
        key,
        first_row,
        address_of(rows),
        first_column,
        low,
        span,
    )
