"""Sums each row's gradients on a GPU, in a deterministic order. An *entry* is an id with its gradient's
offset, and a *run* is the sorted entries of one row. A run of `LONG` entries or more is first cut into
*pieces*, each summed by a program of its own into a *slot*, which is a row of a scratch matrix.

The threads that update a row add its run's entries, or its pieces, in order. Piece `j` of a run that starts
at entry `s` has the slot `s // LONG + j`. Runs never share a slot, and entry `(slot + 1) * LONG - 1` lies in
the slot's run, so a program finds its piece without a list.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from distembed_kernels.gpu import tiling
from distembed_kernels.gpu.functions import aligned, search
from distembed_kernels.gpu.launch import cdiv, kernel, launch
from distembed_kernels.gpu.runs import LONG, Runs
from distembed_kernels.memory import Constants
from distembed_kernels.segments import Segments
from distembed_kernels.tables import Formats
from distembed_kernels.update.gpu_count import NOT_COUNTING, TABLES_PER_PROGRAM, advance_steps

_SMALLEST_PIECE, _MAX_PIECES = tl.constexpr(256), tl.constexpr(128)


class Group(NamedTuple):
    """Tables with the same dtype, padded width and alignment, which share a launch."""

    kind: tiling.Kind
    span: tuple[int, int, int]  # its number, its first table, and the tables from there to its last
    width: int  # the greatest


def group_tables(segments: Segments, formats: Formats) -> tuple[Constants, list[Group]]:
    """Groups the tables that can share a launch.

    Returns `[tables, 2]`, with each table's group number (-1 if it has no bags) and width; and the groups.
    """
    (kinds, numbers), found = tiling.kinds_of(segments, formats), []
    for number, kind in enumerate(kinds):
        members = np.flatnonzero(numbers == number)
        span = number, int(members[0]), int(members[-1] - members[0] + 1)
        found.append(Group(kind, span, int(formats.width[members].max())))
    return Constants(np.column_stack([numbers, formats.width])), found


def sum_long_runs(
    runs: Runs, grad: Tensor, kinds: Tensor, group: Group, step_arguments: tuple[Any, ...] | None = None
) -> tuple[Tensor | int | None, ...]:
    """Launches `sum_pieces` for the long runs of a group's tables.

    Returns what a later kernel needs for `sum_runs`: the runs' starts, gradient offsets and scales, `grad`,
    the summed pieces and their stride. Given `step_arguments` from `counting_arguments`, the launch also
    advances the optimizer's step counts.
    """
    slots, stride, options = runs.sampled.numel(), cdiv(group.width, 4) * 4, _sum_pieces_options(group.kind)
    terms = runs.starts, runs.sources, runs.scales, grad, grad.new_empty(max(slots, 1), stride), stride
    counters = cdiv(runs.bounds.numel() - 1, TABLES_PER_PROGRAM.value) if step_arguments else 0
    grid = max(slots, counters), cdiv(group.width, options["COLUMNS"])
    arguments = (
        *(step_arguments or NOT_COUNTING),
        runs.sampled,
        slots,
        kinds,
        runs.bounds,
        *group.span,
        *terms,
    )
    launch(sum_pieces, grid, grad.device, *arguments, **options)
    return terms


@functools.cache
def _sum_pieces_options(kind: tiling.Kind) -> dict[str, int]:
    """Returns the launch options of the `sum_pieces` kernel for tables of this kind."""
    options = kind.for_gradients().options(128, 4, num_warps=4)
    return {name: value for name, value in options.items() if name not in ("DTYPE", "ALIGN")}


@triton.jit
def piece_size(length: tl.tensor) -> tl.tensor:
    """Returns the number of entries in each piece of a long run of `length` entries."""
    return tl.maximum((length + _MAX_PIECES - 1) // _MAX_PIECES, _SMALLEST_PIECE)


@kernel
def sum_pieces(
    settings: tl.tensor | None,  # the first eight arguments are those of `advance_steps`
    counts: tl.tensor | None,
    hyper: tl.tensor | None,
    idle: tl.tensor | None,
    counted_tables: tl.int32,
    faults: tl.tensor | None,
    fault_count: tl.int32,
    traits: tl.int32,
    sampled_runs: tl.tensor,  # [slots] the run of each slot
    slot_count: tl.int32,
    kinds: tl.tensor,  # [tables, 2] see `group_tables`
    bounds: tl.tensor,  # each table's first run
    kind: tl.int32,
    first_table: tl.int32,
    table_count: tl.int32,
    starts: tl.tensor,  # [runs + 1] this and the next two are fields of `Runs`
    sources: tl.tensor,  # [entries]
    scales: tl.tensor | None,  # [entries]
    grad: tl.tensor,  # flat, laid out as the lookup's output
    pieces: tl.tensor,  # [slots, piece_stride] partial sums of long runs
    piece_stride: tl.int32,
    BUFFER_ALIGN: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sums one piece of a long run into its slot. Given `settings`, it also advances the step counts."""
    slot = tl.program_id(0)
    if settings is not None:  # noqa: SIM102 (the compiler settles this condition, but not the next)
        if (tl.program_id(1) == 0) & (slot * TABLES_PER_PROGRAM < counted_tables):
            advance_steps(settings, counts, hyper, idle, counted_tables, faults, fault_count, traits)
    run = tl.load(sampled_runs + slot, slot < slot_count, -1)
    bounds += first_table
    if (run < tl.load(bounds)) | (run >= tl.load(bounds + table_count)):
        return
    run_start, run_stop = tl.load(starts + run), tl.load(starts + run + 1)
    size = piece_size(run_stop - run_start)
    start = run_start + (slot - run_start // LONG).to(tl.int64) * size
    if (run_stop - run_start < LONG) | (start >= run_stop):
        return
    table = kinds + 2 * (first_table + search(bounds, 1, table_count, run))
    if tl.load(table) != kind:
        return
    stop, width = tl.minimum(start + size, run_stop), tl.load(table + 1).to(tl.int32)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < aligned(width, BUFFER_ALIGN)
    total = tl.full((TILE, COLUMNS), 0, tl.float32)
    for step in range(start, stop, TILE):
        entry = step + tl.arange(0, TILE)[:, None]
        source = aligned(tl.load(sources + entry, entry < stop, 0), BUFFER_ALIGN)
        scale = 1.0 if scales is None else tl.load(scales + entry, entry < stop, 0)
        total += scale * tl.load(grad + source + column, (entry < stop) & inside, 0)
    tl.store(pieces + slot.to(tl.int64) * piece_stride + column, tl.sum(total, 0), inside)


@triton.jit
def sum_runs(
    sources: tl.tensor,  # [entries]
    scales: tl.tensor | None,  # [entries]
    grad: tl.tensor,
    pieces: tl.tensor,  # [slots, piece_stride]
    piece_stride: tl.tensor,
    start: tl.tensor,  # [TILE, 1]
    length: tl.tensor,  # [TILE, 1]
    column: tl.tensor,  # [1, COLUMNS]
    inside: tl.tensor,  # [TILE, COLUMNS] mask
    BUFFER_ALIGN: tl.constexpr,
    DEPTH: tl.constexpr,  # terms of each run in flight; changes no bit of the sum
) -> tl.tensor:
    """Returns the summed gradients `[TILE, COLUMNS]` of a tile of runs, from their entries or pieces."""
    long, count = length >= LONG, length
    most = tl.max(length)
    if most >= LONG:  # keeps the division off the common path
        count = tl.where(long, (length - 1) // piece_size(length) + 1, length)
        most = tl.max(count)
    first = tl.where(long, start // LONG, start)  # a slot or an entry: one register serves for both
    total = tl.full((start.shape[0], column.shape[1]), 0, tl.float32)
    for step in range(0, most, DEPTH):
        # Three passes, so that all the loads of one are issued before the next waits for any.
        found = ()  # type: tuple
        for k in tl.static_range(DEPTH):
            source = tl.load(sources + (first + step) + k, ~long & (step + k < count), 0)
            piece = (first + step + k).to(tl.int64) * piece_stride
            # As integers, because AMD's compiler cannot choose between two buffers' pointers.
            address = tl.where(long, pieces.to(tl.int64) + 4 * piece, grad.to(tl.int64) + 4 * source)
            found += (tl.multiple_of(address.to(grad.dtype), (4 * BUFFER_ALIGN, 4 * BUFFER_ALIGN)),)
        loaded = ()  # type: tuple
        for k in tl.static_range(DEPTH):
            valid = step + k < count
            scale = 1.0 if scales is None else tl.load(scales + (first + step) + k, ~long & valid, 1)
            gradient = found[k] + column
            loaded += (scale, tl.load(gradient, valid & inside, 0))
        for k in tl.static_range(DEPTH):
            total = tl.fma(loaded[2 * k], loaded[2 * k + 1], total)
    return total
