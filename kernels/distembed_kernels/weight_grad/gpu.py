"""`weight_grad` in Triton. A program takes a tile of ids, whatever their bags, and forms each dot product."""

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from distembed_kernels.gpu import entries, tiling
from distembed_kernels.gpu.functions import aligned, load_floats, next_tile, pointer, skip_range
from distembed_kernels.gpu.launch import cdiv, kernel, launch
from distembed_kernels.gpu.tiling import (
    ADDRESS,
    BAGS,
    FIRST,
    FIRST_BAG,
    LIMIT,
    SEGMENT_COLUMNS,
    TABLE,
    TABLE_COLUMNS,
    WIDTH,
)
from distembed_kernels.memory import Constants
from distembed_kernels.segments import Bags, Segments
from distembed_kernels.tables import Formats, Tables


def weight_grad(tables: Tables, bags: Bags, grad: Tensor) -> Tensor:
    """Implements `weight_grad` in Triton: returns the per-sample weights' gradient, float32 [ids]."""
    device, count, out = tables.device, bags.ids.numel(), torch.zeros_like(bags.ids, dtype=torch.float32)
    keys, constants, launches = bags.segments.plan(_plan_launches, tables.formats, tables.row_counts)
    if not launches or not count:
        return out
    segments, first_bags, kinds = constants.on(device)
    found = entries.expand_to_entries(bags._replace(weights=None), keys, segments, with_scales=True)
    # They must rise even if the offsets do not, or the programs' walk might not end.
    bounds = bags.offsets[first_bags].long().clamp_(0, count).cummax(0).values
    for kind, options in enumerate(launches):
        grid = (min(cdiv(count, options["TILE"]), tiling.MAX_PROGRAMS),)
        arguments = tables.on_device, kinds, kind, segments, bounds, len(keys.segments), *found, grad, out
        launch(_dot, grid, device, *arguments, **options)
    return out


def _plan_launches(
    segments: Segments, formats: bytes, row_counts: bytes
) -> tuple[entries.Keys, Constants, list[dict[str, int]]]:
    """Plans a launch for each group of tables with the same dtype, padded width and alignment.

    Returns the numbering of all tables' rows, the arrays that the kernel reads, and each launch's options.
    """
    kinds, numbers = tiling.kinds_of(segments, Formats.from_bytes(formats))
    keys = entries.Keys.of(segments.array, np.frombuffer(row_counts, np.int64))
    first_bags = keys.segments[:, FIRST_BAG.value]
    first_bags = np.append(first_bags, first_bags[-1] + keys.segments[-1, BAGS.value])
    launches = [kind.options(max(128, 32 * kind.align), 4) for kind in kinds]
    return keys, Constants(keys.segments, first_bags, numbers), launches


@kernel
def _dot(
    tables: tl.tensor,  # [tables, TABLE_COLUMNS] descriptors
    kinds: tl.tensor,  # each table's launch
    kind: tl.int32,
    segments: tl.tensor,  # [segments, SEGMENT_COLUMNS]
    bounds: tl.tensor,  # each segment's first entry
    segment_count: tl.int32,
    keys: tl.tensor,  # [ids + 1] this and the next two are fields of `Entries`
    sources: tl.tensor,
    scales: tl.tensor,
    grad: tl.tensor,  # flat, laid out as the lookup's output
    out: tl.tensor,  # [ids]
    DTYPE: tl.constexpr,
    ALIGN: tl.constexpr,
    BUFFER_ALIGN: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The kernel of `weight_grad`: writes each id's row dotted with its bag's gradient to `out`."""
    cursor, end = tl.load(bounds) + tl.program_id(0) * TILE, tl.load(bounds + segment_count)
    while cursor < end:
        index, stop, next_cursor = next_tile(bounds, segment_count, cursor, TILE)
        segment = segments + index * SEGMENT_COLUMNS
        if tl.load(kinds + tl.load(segment + TABLE)) != kind:
            next_cursor = skip_range(bounds, index, TILE)
        else:
            described = tables + tl.load(segment + TABLE) * TABLE_COLUMNS
            table = pointer(tl.load(described + ADDRESS), DTYPE, ALIGN)
            width = aligned(tl.load(described + WIDTH).to(tl.int32), ALIGN)
            entry = cursor + tl.arange(0, TILE)[:, None]
            row = tl.load(keys + entry, entry < stop, -1) - tl.load(segment + FIRST)
            good = (row >= 0) & (row < tl.load(segment + LIMIT))
            source = aligned(tl.load(sources + entry, good, 0), BUFFER_ALIGN)
            total = tl.full((TILE, COLUMNS), 0, tl.float32)
            for first_column in range(0, width, COLUMNS):
                column = first_column + tl.arange(0, COLUMNS)[None, :]
                mask = good & (column < width)
                gradient = tl.load(grad + source + column, mask, 0)
                total += load_floats(table + row * width + column, mask) * gradient
            tl.store(out + entry, tl.sum(total, 1, keep_dims=True) * tl.load(scales + entry, good, 0), good)
        cursor = next_cursor
