"""The initial values of dynamic tables' ids, in Numba."""

import numpy as np
from numpy import float32, int64
from torch import Tensor

from distembed_kernels import tables as columns
from distembed_kernels.cpu import noise as cpu_noise
from distembed_kernels.cpu import simd
from distembed_kernels.cpu.launch import (
    IntVector,
    address_of,
    id_span,
    in_range,
    int_vector,
    item_bytes,
    read_int,
)
from distembed_kernels.new_rows import BASE, DTYPE, FIRST_COLUMN, KEY, SCALE, TAIL, WIDTH, InitialValues
from distembed_kernels.segments import BAGS, FIRST_BAG, MEAN, START, STRIDE, TABLE, Bags
from distembed_kernels.tables import Tables

_LANES, _AHEAD = 16, 16


@simd.inline
def _write_initial_vector(initial: np.ndarray, id_: int, out: int) -> None:
    """Writes an id's initial row to the address `out`, in the table's dtype."""
    draw = simd.bits_float(initial[BASE]), simd.bits_float(initial[SCALE]), initial[TAIL]
    cpu_noise.write_initial_row(
        initial[KEY], id_, initial[FIRST_COLUMN], initial[WIDTH], initial[DTYPE], draw, out
    )


@simd.jit
def _add_or_dot(
    initials: np.ndarray,  # [tables, COLUMNS]
    ids: IntVector,
    rows: int,  # address of int64 [ids]
    offsets: IntVector,
    weights: int,  # address of float32 [ids], or 0
    segments: np.ndarray,  # [segments, 6]
    pooled: int,  # address of the pooled rows, or of their gradient
    products: int,  # likewise
    scratch: int,  # two rows of floats
) -> None:
    """For each id that has no row, adds its initial vector to its bag's pooled output; or, given `products`,
    writes that vector's dot product with the bag's gradient.
    """
    for s in range(len(segments)):
        initial = initials[segments[s, TABLE]]
        width, dtype_code = initial[WIDTH], initial[DTYPE]
        first, bag = segments[s, FIRST_BAG], 0
        begin, end = id_span(ids, offsets, segments[s])
        for position in range(begin, end if width else begin):
            if simd.read(rows, position, int64) >= 0:
                continue
            while bag + 1 < segments[s, BAGS] and read_int(offsets, first + bag + 1) <= position:
                bag += 1
            length = read_int(offsets, first + bag + 1) - read_int(offsets, first + bag)
            out = pooled + 4 * (segments[s, START] + bag * segments[s, STRIDE])
            simd.prefetch_span(out, 4 * width)
            values = scratch if dtype_code == simd.FLOAT32 else scratch + 4 * width
            _write_initial_vector(initial, read_int(ids, position), scratch)
            if dtype_code != simd.FLOAT32:
                cpu_noise.row_to_float32(scratch, values, width, dtype_code)
            factor = float32(1 / length if segments[s, MEAN] else 1)
            if weights:
                factor *= simd.read(weights, position, float32)
            total = simd.zeros(_LANES)
            for column in range(0, width, _LANES):
                part, there = simd.load(values, column, width, _LANES), simd.load(out, column, width, _LANES)
                if products:
                    total += part * there
                else:
                    simd.store(out, column, width, there + factor * part)
            if products:
                simd.write(products, position, factor * simd.sum_lanes(total))


def add_or_dot(
    initials: InitialValues, bags: Bags, rows: Tensor, pooled: Tensor, products: Tensor | None
) -> None:
    """Implements `add_initial` and `dot_initial`, for the ids whose entry in `rows` is -1.

    Without `products`, it pools their initial vectors into the output `pooled`. With it, `pooled` is the
    output's gradient, and it writes there each vector's dot product with its bag's gradient.
    """
    (ids, offsets, weights, segments, _), scratch = bags, np.empty(2 * initials.widest, np.float32)
    batch = int_vector(ids), rows.data_ptr(), int_vector(offsets), address_of(weights), segments.array
    _add_or_dot(initials.descriptors, *batch, pooled.data_ptr(), address_of(products), scratch.ctypes.data)


@simd.jit
def _reset_rows(
    targets: np.ndarray,  # the tables' descriptors
    initials: np.ndarray,  # [tables, COLUMNS]
    ids: IntVector,
    rows: int,  # address of int64 [ids]
    is_new: int,  # address of int8 [ids]
    offsets: IntVector,
    segments: np.ndarray,  # [segments, 6]
) -> None:
    """Writes the initial weights, and zero optimizer state, to the row of each id flagged in `is_new`."""
    for s in range(len(segments)):
        initial, target = initials[segments[s, TABLE]], targets[segments[s, TABLE]]
        start, stop = id_span(ids, offsets, segments[s])
        row_bytes, count = initial[WIDTH] * item_bytes(initial[DTYPE]), 0
        moments = (
            (target[columns.FIRST_MOMENT], initial[WIDTH] * (target[columns.FIRST_MOMENT] != 0)),
            (target[columns.SECOND_MOMENT], target[columns.SECOND_WIDTH]),
        )
        found = np.empty(stop - start + 1, np.int64)
        for first in range(start, stop if row_bytes else start, 8):
            if first + 8 <= stop and not simd.read(is_new + first, 0, int64):  # few ids are new
                continue
            for position in range(first, min(first + 8, stop)):
                if simd.read(is_new, position, np.int8) and in_range(
                    simd.read(rows, position, int64), target[columns.ROWS]
                ):
                    found[count] = position
                    count += 1
        for i in range(count):
            later = simd.read(rows, found[min(i + _AHEAD, count - 1)], int64)
            simd.prefetch_span_l2(target[columns.ADDRESS] + later * row_bytes, row_bytes)
            row = simd.read(rows, found[i], int64)
            _write_initial_vector(initial, read_int(ids, found[i]), target[columns.ADDRESS] + row * row_bytes)
            for address, floats in moments:
                simd.prefetch_span_l2(address + 4 * later * floats, 4 * floats)
                for column in range(0, floats, _LANES):
                    simd.store(address + 4 * row * floats, column, floats, simd.zeros(_LANES))


def reset_rows(tables: Tables, initials: InitialValues, bags: Bags, rows: Tensor, is_new: Tensor) -> None:
    """Implements `reset_rows` on the CPU: initialises the weights and state of newly admitted ids."""
    per_id = int_vector(bags.ids), rows.data_ptr(), is_new.data_ptr()
    _reset_rows(
        tables.descriptors, initials.descriptors, *per_id, int_vector(bags.offsets), bags.segments.array
    )
