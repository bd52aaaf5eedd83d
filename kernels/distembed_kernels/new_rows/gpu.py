"""Most ids have rows, so a program leaves at once unless its tile has one that needs initial values."""

from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from distembed_kernels import new_rows
from distembed_kernels import segments as columns
from distembed_kernels.gpu.functions import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    bag_bounds,
    initial_values,
    round_to_nearest,
    search,
)
from distembed_kernels.gpu.launch import cdiv, constants, kernel, launch
from distembed_kernels.gpu.segments import segment_lines, table_of

_KEY, _FIRST_COLUMN, _WIDTH, _CODE, _LOW, _SPAN = map(tl.constexpr, range(new_rows.KEY, new_rows.SPAN + 1))
_TABLE, _FIRST_BAG, _BAGS, _START, _STRIDE, _MEAN = map(tl.constexpr, range(columns.TABLE, columns.MEAN + 1))
_TILE, _COLUMNS = tl.constexpr(16), tl.constexpr(32)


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
    lines = segment_lines(segments, initials.numpy()[:, new_rows.WIDTH] > 0)
    if len(lines) and len(ids):
        first_tiles = columns.prefix_sum(cdiv(lines[:, columns.BAGS], _TILE.value))
        layout = constants(ids.device, initials.numpy(), lines, first_tiles)
        bags = ids, len(ids), rows, offsets, weights
        launch(
            _pool_initial, (int(first_tiles[-1]),), ids.device, *layout, len(lines), *bags, pooled, products
        )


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
    described: np.ndarray = initials.numpy()
    lines = segment_lines(segments, described[:, new_rows.WIDTH] > 0)
    if len(lines):
        layout = constants(ids.device, new_rows.describe_targets(tables, firsts, seconds), described, lines)
        arguments = *layout, len(lines), ids, len(ids), rows, fresh, offsets
        launch(_reset_rows, (cdiv(len(ids), _TILE.value),), ids.device, *arguments)


@triton.jit
def _values(initial: tl.tensor, ids: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Float32, before the rounding to the table's dtype."""
    low = tl.load(initial + _LOW).to(tl.int32).to(tl.float32, bitcast=True)
    span = tl.load(initial + _SPAN).to(tl.int32).to(tl.float32, bitcast=True)
    return initial_values(tl.load(initial + _KEY), ids, tl.load(initial + _FIRST_COLUMN) + column, low, span)


@kernel
def _pool_initial(
    initials: tl.tensor,
    lines: tl.tensor,
    first_tiles: tl.tensor,
    line_count: tl.int32,
    ids: tl.tensor,
    id_count: tl.int64,
    rows: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor | None,
    pooled: tl.tensor,
    products: tl.tensor | None,
) -> None:
    number = search(first_tiles, 1, line_count, tl.program_id(0))
    line = lines + 6 * number
    initial = initials + 6 * tl.load(line + _TABLE)
    bag = (tl.program_id(0) - tl.load(first_tiles + number)) * _TILE + tl.arange(0, _TILE)
    start, length, _ = bag_bounds(
        offsets + tl.load(line + _FIRST_BAG) + bag, bag < tl.load(line + _BAGS), id_count
    )
    out = pooled + tl.load(line + _START) + bag * tl.load(line + _STRIDE)
    width, code = tl.load(initial + _WIDTH), tl.load(initial + _CODE)
    for turn in range(0, tl.max(length)):
        missing = tl.load(rows + start + turn, turn < length, 0) < 0
        if tl.max(missing.to(tl.int32)) > 0:
            named = tl.load(ids + start + turn, missing, 0).to(tl.int64)
            factor = 1 / tl.where(tl.load(line + _MEAN) != 0, tl.maximum(length, 1), 1).to(tl.float32)
            if weights is not None:
                factor *= tl.load(weights + start + turn, missing, 0)
            total = tl.zeros((_TILE,), tl.float32)
            for first in range(0, width, _COLUMNS):
                column = first + tl.arange(0, _COLUMNS)[None, :]
                values, inside = _values(initial, named[:, None], column), missing[:, None] & (column < width)
                brain = (round_to_nearest(values, BFLOAT16).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
                values = tl.where(code == FLOAT16, values.to(tl.float16).to(tl.float32), values)
                values = tl.where(code == BFLOAT16, brain, values) * factor[:, None]
                found = tl.load(out[:, None] + column, inside, 0)
                if products is None:
                    tl.store(out[:, None] + column, found + values, inside)
                else:
                    total += tl.sum(found * values, 1)
            if products is None:
                tl.debug_barrier()  # the next turn reads these sums
            else:
                tl.store(products + start + turn, total, missing)


@kernel
def _reset_rows(
    targets: tl.tensor,
    initials: tl.tensor,
    lines: tl.tensor,
    line_count: tl.int32,
    ids: tl.tensor,
    id_count: tl.int64,
    rows: tl.tensor,
    fresh: tl.tensor,
    offsets: tl.tensor,
) -> None:
    position = tl.program_id(0).to(tl.int64) * _TILE + tl.arange(0, _TILE)[:, None]
    live = tl.load(fresh + position, position < id_count, 0) != 0
    if tl.max(live.to(tl.int32)) > 0:
        table, inside = table_of(lines, line_count, offsets, position, id_count)
        target, initial = targets + 6 * table, initials + 6 * table
        row, named = tl.load(rows + position, live, -1), tl.load(ids + position, live, 0).to(tl.int64)
        live &= inside & (row >= 0) & (row < tl.load(target + 1))
        address, width, code = tl.load(target), tl.load(initial + _WIDTH), tl.load(initial + _CODE)
        for first in range(0, tl.max(tl.where(live, width, 0)), _COLUMNS):
            column = first + tl.arange(0, _COLUMNS)[None, :]
            values, item, mask = (
                _values(initial, named, column),
                row * width + column,
                live & (column < width),
            )
            tl.store(address.to(tl.pointer_type(tl.float32)) + item, values, mask & (code == FLOAT32))
            half, brain = round_to_nearest(values, FLOAT16), round_to_nearest(values, BFLOAT16)
            tl.store(address.to(tl.pointer_type(tl.float16)) + item, half, mask & (code == FLOAT16))
            tl.store(address.to(tl.pointer_type(tl.uint16)) + item, brain, mask & (code == BFLOAT16))
            for state in tl.static_range(2, 6, 2):
                floats = tl.load(target + state + 1)
                moments = tl.load(target + state).to(tl.pointer_type(tl.float32))
                tl.store(moments + row * floats + column, 0.0, live & (column < floats))
