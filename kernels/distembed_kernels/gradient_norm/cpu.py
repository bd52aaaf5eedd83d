"""`gradient_norm` in Numba. Each task sorts and sums one table's gradients, as the update does."""

import numpy as np
import torch
from torch import Tensor

from distembed_kernels.cpu import launch, simd
from distembed_kernels.cpu import sort as cpu_sort
from distembed_kernels.cpu.launch import BagAddresses, address_of, int_vector
from distembed_kernels.segments import Bags, Segments
from distembed_kernels.tables import ROWS, WIDTH, Formats, TableShapes
from distembed_kernels.update import cpu_runs
from distembed_kernels.update.cpu_rules import sum_of_squares


@simd.jit
def _table_norms(
    queue: np.ndarray,
    bags: BagAddresses,
    segments: np.ndarray,  # [segments, 6]
    first_segments: np.ndarray,  # [tables + 1]
    tables: np.ndarray,  # [tables, COLUMNS] descriptors
    grad: int,  # address of the output's gradient
    order: float,
    out: np.ndarray,
) -> int:
    """Worker loop of `gradient_norm`: sums a table's gradients by row, and writes their norm to `out`."""
    memory = np.empty(0, np.int64)
    while True:
        t = simd.next_task(queue)
        if t >= len(out):
            break
        rows = tables[t, ROWS]
        width = tables[t, WIDTH]
        table_segments = segments[first_segments[t] : first_segments[t + 1]]
        memory, row, runs = cpu_runs.sort_into_runs(
            bags, table_segments, grad, 1.0, rows, width, (0, 0), memory
        )
        total = 0.0
        for run in range(runs.size):
            cpu_runs.sum_run(runs, run, row, width)
            if order == 2:
                total += sum_of_squares(row, width)
                continue
            for column in range(width):
                value = abs(simd.read(row, column, np.float32))
                if order < np.inf:
                    total += value if order == 1 else value**order
                elif value > total or value != value:
                    total = value
        out[t] = total ** (1 / order) if order < np.inf else total
        memory[0] = 0  # only addresses point into it, which would not keep it alive
    return 0


def _plan_tables(segments: Segments, formats: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Checks the segments' bounds. Returns them sorted by table, and where each table's segments start."""
    widths = Formats.from_bytes(formats).width
    segments.check(widths)
    return cpu_sort.segments_by_table(segments, len(widths))


def gradient_norm(tables: TableShapes, bags: Bags, grad: Tensor, order: float, runs: None) -> Tensor:
    """Implements `gradient_norm` on the CPU: returns each table's gradient norm, float32 [tables]."""
    (ids, offsets, weights, segments, _), out = bags, np.zeros(len(tables), np.float32)
    batch = (
        (int_vector(ids), int_vector(offsets), address_of(weights)),
        *segments.plan(_plan_tables, tables.formats),
    )
    workers = launch.thread_count(20 * ids.numel() + segments.size / 2)
    launch.run(_table_norms, workers, *batch, tables.descriptors, grad.data_ptr(), float(order), out)
    return torch.from_numpy(out)
