import numpy as np
import torch
from torch import Tensor

from distembed_kernels.cpu import simd, threads
from distembed_kernels.cpu.bags import Index, at, bounds, index_of, item_bytes, within
from distembed_kernels.segments import BAGS, FIRST_BAG, MEAN, START, STRIDE, TABLE, Bags
from distembed_kernels.tables import ADDRESS, DTYPE, ROWS, WIDTH, Tables, check_segments

_AHEAD, _LANES = 16, 16


@simd.inline
def _dot(row: int, code: int, grad: int, width: int) -> float:
    whole = width - width % _LANES
    lanes, rest = simd.zeros(_LANES), simd.zeros(1)
    for c in range(0, whole, _LANES):
        lanes += simd.add_scaled(simd.zeros(_LANES), 1, row, c, code) * simd.load(grad, c, width, _LANES)
    for c in range(whole, width):
        rest = simd.add_scaled(rest, simd.read(grad, c, np.float32), row, c, code)
    return simd.total(lanes) + simd.total(rest)


@simd.jit
def _weight_grad(
    queue: np.ndarray,
    tables: np.ndarray,
    ids: Index,
    offsets: Index,
    segments: np.ndarray,
    grad: int,
    out: int,
    parts: int,
) -> int:
    while True:
        task = simd.next_task(queue)
        if task >= len(segments) * parts:
            break
        s, part = divmod(task, parts)
        t, count = segments[s, TABLE], segments[s, BAGS]
        base, rows, width, code = tables[t, ADDRESS], tables[t, ROWS], tables[t, WIDTH], tables[t, DTYPE]
        row_bytes = width * item_bytes(code)
        for i in range(count * part // parts, count * (part + 1) // parts):
            start, stop, _ = bounds(ids, offsets, segments[s, FIRST_BAG] + i)
            source = grad + 4 * (segments[s, START] + i * segments[s, STRIDE])
            factor = 1 / (stop - start) if segments[s, MEAN] else 1.0
            for position in range(start, stop):
                later = at(ids, min(position + _AHEAD, ids[1] - 1))
                simd.prefetch_span_l2(base + later * row_bytes, row_bytes)
                row = at(ids, position)
                if within(row, rows):
                    simd.write(
                        out, position, np.float32(factor * _dot(base + row * row_bytes, code, source, width))
                    )
    return 0


def weight_grad(tables: Tables, bags: Bags, grad: Tensor) -> Tensor:
    bags.segments.plan(check_segments, tables.formats)
    out, workers = torch.zeros_like(bags.ids, dtype=torch.float32), threads.count(20 * bags.ids.numel())
    batch = index_of(bags.ids), index_of(bags.offsets), bags.segments.array
    threads.run(_weight_grad, workers, tables.descriptors, *batch, grad.data_ptr(), out.data_ptr(), workers)
    return out
