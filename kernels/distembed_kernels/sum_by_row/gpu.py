"""`sum_by_row` in Triton. A *run* is the sorted ids that refer to one row. A long run is first summed in
*pieces*, as `update/gpu_sum.py` describes.

The gradients may lie in many tensors, so a first kernel gives each sorted entry the address of its own.
"""

from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from distembed_kernels import segments as columns
from distembed_kernels.gpu.entries import BLOCK
from distembed_kernels.gpu.functions import FLOAT16, FLOAT32, aligned, load_floats, search, store_floats
from distembed_kernels.gpu.launch import cdiv, kernel, launch
from distembed_kernels.gpu.runs import LONG, Runs, sort_into_runs
from distembed_kernels.gpu.tiling import Kind
from distembed_kernels.memory import Constants
from distembed_kernels.segments import DTYPES, Bags, Segments, int_array, prefix_sum
from distembed_kernels.tables import TableShapes
from distembed_kernels.update.gpu_sum import piece_size

_DEPTH = tl.constexpr(4)  # terms of each run in flight


def sum_by_row(
    tables: TableShapes,
    bags: Bags,
    segments: np.ndarray,
    grads: Sequence[Tensor],
    addresses: np.ndarray,
    out: Tensor,
    runs: Runs | None,
) -> None:
    """Implements `sum_by_row` in Triton: sums the gradients of each distinct id into its row of `out`."""
    runs, device, item = runs or sort_into_runs(bags, tables), out.device, grads[0].itemsize
    order, widths = segments[:, columns.START].argsort(), tables.widths[tables.rows > 0]
    base = int(addresses.min())
    layout = (
        int_array(segments[order, columns.START], addresses[order] - base),
        int_array(prefix_sum(tables.rows * tables.widths)[:-1], tables.widths),
    )
    # One table's sums are laid out alike in a CUDA graph and in its warm-up, so the warm-up does the upload.
    places, matrices = bags.segments.plan(_constants_from_bytes, *(each.tobytes() for each in layout)).on(
        device
    )
    terms, size = runs.sources.new_empty(len(runs.sources)), len(runs.sources)
    located = runs.sources, size, base, places, len(order), item, terms
    launch(_locate, (cdiv(size, BLOCK.value),), device, *located)

    # All tables share the launches, with the least alignment and the greatest width among them.
    starts = np.concatenate([addresses // item, segments[:, columns.STRIDE], widths, [16 // item]])
    bits, width = int(np.bitwise_or.reduce(starts)), int(widths.max())
    align = bits & -bits if out.data_ptr() % 16 == 0 else 1
    kind = Kind(DTYPES.index(grads[0].dtype), 1 << (width - 1).bit_length(), align, min(align, 4))
    slots, stride = runs.sampled.numel(), cdiv(width, 4) * 4
    pieces = out.new_empty(max(slots, 1), stride)
    shared = matrices, len(tables), runs.bounds, runs.starts, terms, pieces, stride

    options = kind.options(128, 4, num_warps=4)
    launch(_sum_pieces, (slots, cdiv(width, options["COLUMNS"])), device, *shared, runs.sampled, **options)
    options = kind.options(32 * max(align, 4), 1, num_warps=4)
    options["maxnreg"] = 72  # 28 warps stay resident; left to guess at occupancy, ptxas spills
    grid = cdiv(tables.total_rows, options["TILE"]), cdiv(width, options["COLUMNS"])
    launch(_sum_rows, grid, device, *shared, runs.rows, out, **options)


def _constants_from_bytes(_: Segments, *arrays: bytes) -> Constants:
    """Wraps int64 arrays, given as bytes, so that `Segments.plan` caches their upload."""
    return Constants(*(np.frombuffer(each, np.int64) for each in arrays))


@kernel
def _locate(
    sources: tl.tensor,
    size: tl.int32,
    base: tl.int64,  # the lowest address of a gradient
    places: tl.tensor,  # [segments, 2] by rising `START`: that, and the bytes from `base` to its gradient
    segment_count: tl.int32,
    item_bytes: tl.int32,
    terms: tl.tensor,
) -> None:
    """Converts each sorted id's offset in the gradient, in `sources`, to a memory address in `terms`."""
    entry = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    source = tl.load(sources + entry, entry < size, 0)
    place = places + 2 * search(places, 2, segment_count, source)
    address = base + tl.load(place + 1) + (source - tl.load(place)) * item_bytes
    tl.store(terms + entry, address, entry < size)


@triton.jit
def _pointers(addresses: tl.tensor, DTYPE: tl.constexpr, ALIGN: tl.constexpr) -> tl.tensor:
    """Casts a column of addresses to pointers of `DTYPE` that are aligned to `ALIGN` elements."""
    if DTYPE == FLOAT32:
        typed = tl.multiple_of(addresses.to(tl.pointer_type(tl.float32)), (4 * ALIGN, 4 * ALIGN))
    elif DTYPE == FLOAT16:
        typed = tl.multiple_of(addresses.to(tl.pointer_type(tl.float16)), (2 * ALIGN, 2 * ALIGN))
    else:
        typed = tl.multiple_of(addresses.to(tl.pointer_type(tl.uint16)), (2 * ALIGN, 2 * ALIGN))
    return typed


@kernel
def _sum_pieces(
    matrices: tl.tensor,  # [tables, 2] each one's start in the result, and its width
    table_count: tl.int32,
    bounds: tl.tensor,
    starts: tl.tensor,
    terms: tl.tensor,
    pieces: tl.tensor,
    piece_stride: tl.int32,
    sampled_runs: tl.tensor,
    DTYPE: tl.constexpr,
    ALIGN: tl.constexpr,
    BUFFER_ALIGN: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sums one piece of the gradients of an id that occurs `LONG` times or more, into `pieces`."""
    slot = tl.program_id(0)
    run = tl.load(sampled_runs + slot)
    if run >= tl.load(bounds + table_count):
        return
    run_start, run_stop = tl.load(starts + run), tl.load(starts + run + 1)
    size = piece_size(run_stop - run_start)
    start = run_start + (slot - run_start // LONG).to(tl.int64) * size
    if (run_stop - run_start < LONG) | (start >= run_stop):
        return
    stop = tl.minimum(start + size, run_stop)
    width = tl.load(matrices + 2 * search(bounds, 1, table_count, run) + 1).to(tl.int32)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < aligned(width, ALIGN)
    total = tl.full((TILE, COLUMNS), 0, tl.float32)
    for step in range(start, stop, TILE):
        entry = step + tl.arange(0, TILE)[:, None]
        rows = _pointers(tl.load(terms + entry, entry < stop, 0), DTYPE, ALIGN)
        total += load_floats(rows + column, (entry < stop) & inside)
    piece = pieces + slot.to(tl.int64) * aligned(piece_stride, BUFFER_ALIGN)
    tl.store(piece + column, tl.sum(total, 0), inside)


@kernel
def _sum_rows(
    matrices: tl.tensor,
    table_count: tl.int32,
    bounds: tl.tensor,
    starts: tl.tensor,
    terms: tl.tensor,
    pieces: tl.tensor,
    piece_stride: tl.int32,
    run_rows: tl.tensor,
    out: tl.tensor,
    DTYPE: tl.constexpr,
    ALIGN: tl.constexpr,
    BUFFER_ALIGN: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes each distinct id's summed gradient to `out`, from its gradients or their partial sums."""
    run = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    valid = run < tl.load(bounds + table_count)
    matrix = matrices + 2 * search(bounds, 1, table_count, run)
    width = aligned(tl.load(matrix + 1).to(tl.int32), ALIGN)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = valid & (column < width)
    start = tl.load(starts + run, valid, 0)
    length = tl.load(starts + run + 1, valid, 0) - start

    total = tl.full((TILE, COLUMNS), 0, tl.float32)
    count = tl.where(length < LONG, length, 0)
    for step in range(0, tl.max(count), _DEPTH):
        # Three passes, so that all the loads of one are issued before the next waits for any.
        found = ()  # type: tuple
        for k in tl.static_range(_DEPTH):
            found += (_pointers(tl.load(terms + (start + step) + k, step + k < count, 0), DTYPE, ALIGN),)
        loaded = ()  # type: tuple
        for k in tl.static_range(_DEPTH):
            loaded += (load_floats(found[k] + column, (step + k < count) & inside),)
        for k in tl.static_range(_DEPTH):
            total += loaded[k]
    piece_count = tl.where(length < LONG, 0, (length - 1) // piece_size(length) + 1)
    for number in range(0, tl.max(piece_count)):
        piece = pieces + (start // LONG + number).to(tl.int64) * aligned(piece_stride, BUFFER_ALIGN)
        total += tl.load(piece + column, (number < piece_count) & inside, 0)
    target = aligned(tl.load(matrix), ALIGN) + tl.load(run_rows + run, valid, 0).to(tl.int64) * width
    store_floats(out + target, tl.program_id(1) * COLUMNS, width, valid, total, ALIGN)
