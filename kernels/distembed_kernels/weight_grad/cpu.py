"""`weight_grad` in Numba."""

import numpy as np
import torch
from torch import Tensor

from distembed_kernels.cpu import launch, simd
from distembed_kernels.cpu.launch import IntVector, bag_bounds, in_range, int_vector, item_bytes, read_int
from distembed_kernels.segments import BAGS, FIRST_BAG, MEAN, START, STRIDE, TABLE, Bags
from distembed_kernels.tables import ADDRESS, DTYPE, ROWS, WIDTH, Tables, check_segments

_AHEAD, _LANES = 16, 16


@simd.inline
def _dot(row: int, dtype_code: int, grad: int, width: int) -> float:
    """Returns the dot product of a table row and a float32 gradient row, given by their addresses."""
    whole = width - width % _LANES
    lanes, rest = simd.zeros(_LANES), simd.zeros(1)
    for c in range(0, whole, _LANES):
        lanes += simd.add_scaled(simd.zeros(_LANES), 1, row, c, dtype_code) * simd.load(
            grad, c, width, _LANES
        )
    for c in range(whole, width):
        rest = simd.add_scaled(rest, simd.read(grad, c, np.float32), row, c, dtype_code)
    return simd.sum_lanes(lanes) + simd.sum_lanes(rest)


@simd.jit
def _weight_grad(
    queue: np.ndarray,
    tables: np.ndarray,  # [tables, COLUMNS] descriptors
    ids: IntVector,
    offsets: IntVector,
    segments: np.ndarray,  # [segments, 6]
    grad: int,  # address of the output's gradient
    out: int,
    tasks_per_segment: int,
) -> int:
    """Worker loop of `weight_grad`: writes each id's row dotted with its bag's gradient to `out`."""
    while True:
        task = simd.next_task(queue)
        if task >= len(segments) * tasks_per_segment:
            break
        s, part = divmod(task, tasks_per_segment)
        t, count = segments[s, TABLE], segments[s, BAGS]
        base = tables[t, ADDRESS]
        rows = tables[t, ROWS]
        width = tables[t, WIDTH]
        dtype_code = tables[t, DTYPE]
        row_bytes = width * item_bytes(dtype_code)
        for i in range(count * part // tasks_per_segment, count * (part + 1) // tasks_per_segment):
            start, stop, _ = bag_bounds(ids, offsets, segments[s, FIRST_BAG] + i)
            source = grad + 4 * (segments[s, START] + i * segments[s, STRIDE])
            factor = 1 / (stop - start) if segments[s, MEAN] else 1.0
            for position in range(start, stop):
                later = read_int(ids, min(position + _AHEAD, ids[1] - 1))
                simd.prefetch_span_l2(base + later * row_bytes, row_bytes)
                row = read_int(ids, position)
                if in_range(row, rows):
                    simd.write(
                        out,
                        position,
                        np.float32(factor * _dot(base + row * row_bytes, dtype_code, source, width)),
                    )
    return 0


def weight_grad(tables: Tables, bags: Bags, grad: Tensor) -> Tensor:
    """Implements `weight_grad` on the CPU: returns the per-sample weights' gradient, float32 [ids]."""
    bags.segments.plan(check_segments, tables.formats)
    out, workers = torch.zeros_like(bags.ids, dtype=torch.float32), launch.thread_count(20 * bags.ids.numel())
    batch = int_vector(bags.ids), int_vector(bags.offsets), bags.segments.array
    launch.run(_weight_grad, workers, tables.descriptors, *batch, grad.data_ptr(), out.data_ptr(), workers)
    return out
