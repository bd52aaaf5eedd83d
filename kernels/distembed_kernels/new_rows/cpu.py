from collections.abc import Sequence

import numpy as np
from numpy import float32, int64
from torch import Tensor

from distembed_kernels import cpu_noise, simd
from distembed_kernels.cpu_bags import Index, address_of, at, bounds, id_span, index_of, item_bytes, within
from distembed_kernels.new_rows import CODE, FIRST_COLUMN, KEY, LOW, SPAN, WIDTH, describe_targets
from distembed_kernels.segments import BAGS, FIRST_BAG, MEAN, START, STRIDE, TABLE


@simd.inline
def _fill(line: np.ndarray, id_: int, out: int) -> None:
    low, span = np.float64(simd.bits_float(line[LOW])), np.float64(simd.bits_float(line[SPAN]))
    cpu_noise.initial_row(line[KEY], id_, line[FIRST_COLUMN], line[WIDTH], line[CODE], low, span, out)


@simd.jit
def _pool(
    initials: np.ndarray,
    ids: Index,
    rows: int,
    offsets: Index,
    weights: int,
    segments: np.ndarray,
    pooled: int,
    products: int,
    scratch: int,  # two rows of floats
) -> None:
    for s in range(len(segments)):
        line = initials[segments[s, TABLE]]
        width, code = line[WIDTH], line[CODE]
        for bag in range(segments[s, BAGS] if width else 0):
            start, stop, _ = bounds(ids, offsets, segments[s, FIRST_BAG] + bag)
            out = pooled + 4 * (segments[s, START] + bag * segments[s, STRIDE])
            for position in range(start, stop):
                if simd.read(rows, position, int64) >= 0:
                    continue
                values = scratch if code == simd.FLOAT32 else scratch + 4 * width
                _fill(line, at(ids, position), scratch)
                if code != simd.FLOAT32:
                    cpu_noise.widen(scratch, values, width, code)
                factor = float32(1 / (stop - start) if segments[s, MEAN] else 1)
                if products:
                    total = float32(0)
                    for column in range(width):
                        total += simd.read(values, column, float32) * simd.read(out, column, float32)
                    simd.write(products, position, factor * total)
                    continue
                if weights:
                    factor *= simd.read(weights, position, float32)
                for column in range(width):
                    added = factor * simd.read(values, column, float32)
                    simd.write(out, column, simd.read(out, column, float32) + added)


def pool(
    initials: Tensor,
    ids: Tensor,
    rows: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    segments: Tensor,
    pooled: Tensor,
    products: Tensor | None,
) -> None:
    lines = initials.numpy()
    scratch = np.empty(2 * lines[:, WIDTH].max(initial=0), np.float32)
    bags = index_of(ids), rows.data_ptr(), index_of(offsets), address_of(weights), segments.numpy()
    _pool(lines, *bags, pooled.data_ptr(), address_of(products), scratch.ctypes.data)


@simd.jit
def _reset_rows(
    targets: np.ndarray,
    initials: np.ndarray,
    ids: Index,
    rows: int,
    fresh: int,
    offsets: Index,
    segments: np.ndarray,
) -> None:
    for s in range(len(segments)):
        line, target = initials[segments[s, TABLE]], targets[segments[s, TABLE]]
        start, stop = id_span(ids, offsets, segments[s])
        for position in range(start, stop if line[WIDTH] else start):
            row = simd.read(rows, position, int64) if simd.read(fresh, position, np.int8) else -1
            if within(row, target[1]):
                _fill(line, at(ids, position), target[0] + row * line[WIDTH] * item_bytes(line[CODE]))
                for state in (2, 4):
                    for column in range(target[state + 1]):
                        simd.write(target[state], row * target[state + 1] + column, float32(0))


def reset_rows(
    tables: Sequence[Tensor],
    firsts: Sequence[Tensor],
    seconds: Sequence[Tensor],
    initials: Tensor,
    ids: Tensor,
    rows: Tensor,
    fresh: Tensor,
    offsets: Tensor,
    segments: Tensor,
) -> None:
    per_id = index_of(ids), rows.data_ptr(), fresh.data_ptr()
    targets = describe_targets(tables, firsts, seconds)
    _reset_rows(targets, initials.numpy(), *per_id, index_of(offsets), segments.numpy())
