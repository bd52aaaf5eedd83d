"""The initial values of dynamic tables' ids, in Triton. Most ids have rows, so most programs exit early."""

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
    round_to_nearest,
    search,
)
from distembed_kernels.gpu.initial_values import initial_values
from distembed_kernels.gpu.launch import cdiv, kernel, launch
from distembed_kernels.gpu.segments import BAG_TILE, dynamic_segments, table_of
from distembed_kernels.gpu.tiling import (
    ADDRESS,
    FIRST_MOMENT,
    ROWS,
    SECOND_MOMENT,
    SECOND_WIDTH,
    TABLE_COLUMNS,
)
from distembed_kernels.new_rows import InitialValues
from distembed_kernels.segments import Bags
from distembed_kernels.tables import Tables

_KEY, _FIRST_COLUMN, _WIDTH, _DTYPE, _BASE, _SCALE, _TAIL = map(tl.constexpr, range(new_rows.COLUMNS))
_INITIAL_COLUMNS = tl.constexpr(new_rows.COLUMNS)
_TABLE, _FIRST_BAG, _BAGS, _START, _STRIDE, _MEAN = map(tl.constexpr, range(columns.TABLE, columns.MEAN + 1))
_TILE, _COLUMNS = BAG_TILE, tl.constexpr(32)


def add_or_dot(
    initials: InitialValues, bags: Bags, rows: Tensor, pooled: Tensor, products: Tensor | None
) -> None:
    """Implements `add_initial` and `dot_initial`, for the ids whose entry in `rows` is -1.

    Without `products`, it pools their initial vectors into the output `pooled`. With it, `pooled` is the
    output's gradient, and it writes there each vector's dot product with its bag's gradient.
    """
    ids, constants = bags.ids, bags.segments.plan(dynamic_segments, initials.wanted)
    segments, first_tiles = constants.arrays
    if len(segments) and len(ids):
        layout = initials.on_device, *constants.on(ids.device), len(segments)
        batch = ids, len(ids), rows, bags.offsets, bags.weights
        launch(_pool_initial, (int(first_tiles[-1]),), ids.device, *layout, *batch, pooled, products)


def reset_rows(tables: Tables, initials: InitialValues, bags: Bags, rows: Tensor, is_new: Tensor) -> None:
    """Implements `reset_rows` in Triton: initialises the weights and state of newly admitted ids."""
    ids, constants = bags.ids, bags.segments.plan(dynamic_segments, initials.wanted)
    if count := len(constants.arrays[0]):
        layout = tables.on_device, initials.on_device, constants.on(ids.device)[0], count
        batch = ids, len(ids), rows, is_new, bags.offsets
        launch(_reset_rows, (cdiv(len(ids), _TILE.value),), ids.device, *layout, *batch)


@triton.jit
def _initial_vectors(
    initial: tl.tensor, ids: tl.tensor, column: tl.tensor, any_normal: tl.tensor
) -> tl.tensor:
    """Returns these columns of the ids' initial vectors, in float32. `initial` points at the table's seed and
    distribution, and `any_normal` says whether any id's distribution is normal.
    """
    base = tl.load(initial + _BASE).to(tl.int32).to(tl.float32, bitcast=True)
    scale = tl.load(initial + _SCALE).to(tl.int32).to(tl.float32, bitcast=True)
    key, columns = tl.load(initial + _KEY), tl.load(initial + _FIRST_COLUMN) + column
    return initial_values(key, ids, columns, base, scale, tl.load(initial + _TAIL), any_normal)


@kernel
def _pool_initial(
    initials: tl.tensor,  # [tables, COLUMNS]
    segments: tl.tensor,  # [segments, 6]
    first_tiles: tl.tensor,  # [segments + 1]
    segment_count: tl.int32,
    ids: tl.tensor,  # [ids]
    id_count: tl.int64,
    rows: tl.tensor,  # [ids]
    offsets: tl.tensor,  # [bags + 1]
    weights: tl.tensor | None,  # [ids]
    pooled: tl.tensor,  # flat pooled rows, or their gradient
    products: tl.tensor | None,  # [ids]
) -> None:
    """For each id with no row in a tile of bags, adds its initial vector to `pooled`; or, given `products`,
    writes that vector's dot product with the bag's gradient.
    """
    number = search(first_tiles, 1, segment_count, tl.program_id(0))
    segment = segments + 6 * number
    initial = initials + _INITIAL_COLUMNS * tl.load(segment + _TABLE)
    bag = (tl.program_id(0) - tl.load(first_tiles + number)) * _TILE + tl.arange(0, _TILE)
    start, length, _ = bag_bounds(
        offsets + tl.load(segment + _FIRST_BAG) + bag, bag < tl.load(segment + _BAGS), id_count
    )
    out = pooled + tl.load(segment + _START) + bag * tl.load(segment + _STRIDE)
    width, dtype_code = tl.load(initial + _WIDTH), tl.load(initial + _DTYPE)
    for turn in range(0, tl.max(length)):
        missing = tl.load(rows + start + turn, turn < length, 0) < 0
        if tl.max(missing.to(tl.int32)) > 0:
            tile_ids = tl.load(ids + start + turn, missing, 0).to(tl.int64)
            factor = 1 / tl.where(tl.load(segment + _MEAN) != 0, tl.maximum(length, 1), 1).to(tl.float32)
            if weights is not None:
                factor *= tl.load(weights + start + turn, missing, 0)
            total = tl.zeros((_TILE,), tl.float32)
            for first in range(0, width, _COLUMNS):
                column = first + tl.arange(0, _COLUMNS)[None, :]
                values = _initial_vectors(initial, tile_ids[:, None], column, tl.load(initial + _TAIL) != 0)
                inside = missing[:, None] & (column < width)
                bfloat = (round_to_nearest(values, BFLOAT16).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
                values = tl.where(dtype_code == FLOAT16, values.to(tl.float16).to(tl.float32), values)
                values = tl.where(dtype_code == BFLOAT16, bfloat, values) * factor[:, None]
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
    targets: tl.tensor,  # [tables, TABLE_COLUMNS] descriptors
    initials: tl.tensor,  # [tables, COLUMNS]
    segments: tl.tensor,  # [segments, 6]
    segment_count: tl.int32,
    ids: tl.tensor,  # [ids]
    id_count: tl.int64,
    rows: tl.tensor,  # [ids]
    is_new: tl.tensor,  # [ids]
    offsets: tl.tensor,  # [bags + 1]
) -> None:
    """The kernel of `reset_rows`: writes initial weights and zero optimizer state to each new id's row."""
    position = tl.program_id(0).to(tl.int64) * _TILE + tl.arange(0, _TILE)[:, None]
    valid = tl.load(is_new + position, position < id_count, 0) != 0
    if tl.max(valid.to(tl.int32)) > 0:
        table, inside = table_of(segments, segment_count, offsets, position, id_count)
        target, initial = targets + TABLE_COLUMNS * table, initials + _INITIAL_COLUMNS * table
        row, tile_ids = tl.load(rows + position, valid, -1), tl.load(ids + position, valid, 0).to(tl.int64)
        valid &= inside & (row >= 0) & (row < tl.load(target + ROWS))
        address = tl.load(target + ADDRESS)
        width = tl.load(initial + _WIDTH)
        dtype_code = tl.load(initial + _DTYPE)
        any_normal = tl.max(tl.load(initial + _TAIL)) != 0
        for first in range(0, tl.max(tl.where(valid, width, 0)), _COLUMNS):
            column = first + tl.arange(0, _COLUMNS)[None, :]
            values = _initial_vectors(initial, tile_ids, column, any_normal)
            item = row * width + column
            mask = valid & (column < width)
            tl.store(address.to(tl.pointer_type(tl.float32)) + item, values, mask & (dtype_code == FLOAT32))
            half, bfloat = round_to_nearest(values, FLOAT16), round_to_nearest(values, BFLOAT16)
            tl.store(address.to(tl.pointer_type(tl.float16)) + item, half, mask & (dtype_code == FLOAT16))
            tl.store(address.to(tl.pointer_type(tl.uint16)) + item, bfloat, mask & (dtype_code == BFLOAT16))
            firsts, floats = tl.load(target + FIRST_MOMENT), tl.load(target + SECOND_WIDTH)
            tl.store(firsts.to(tl.pointer_type(tl.float32)) + item, 0.0, mask & (firsts != 0))
            seconds = tl.load(target + SECOND_MOMENT).to(tl.pointer_type(tl.float32))
            tl.store(seconds + row * floats + column, 0.0, valid & (column < floats))
