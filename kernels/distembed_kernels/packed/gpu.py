"""`packed_lookup` in Triton. A program pools a tile of bags × columns, and a thread reads 16 bytes at a time.

There is one launch for each format, tile and row alignment in use. The last tile may read past its row, into
the buffer's padding at most, which keeps the loads unmasked along the row and so wide.
"""

import functools
import math
from collections import defaultdict

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from distembed_kernels import packed, segments
from distembed_kernels.gpu.functions import add_to_counter, aligned, bag_bounds
from distembed_kernels.gpu.launch import cdiv, kernel, launch, upload_cached
from distembed_kernels.packed import PADDING, formats

_FORMAT, _WIDTH, _FIRST_ROW, _ROWS, _LIMIT, _CODES, _SCALES = map(tl.constexpr, range(7))
_TABLE, _FIRST_BAG, _BAGS, _START, _STRIDE, _MEAN = map(tl.constexpr, range(6))
_FP32, _FP16, _BF16, _FP8, _INT8, _INT4, _INT2 = map(tl.constexpr, range(7))
_DEPTH = tl.constexpr(4)  # rows that a bag asks for before it waits
_LONG = tl.constexpr(256)  # a longer bag would hold up its tile, so the whole program takes it afterwards
_THREADS = 128


@triton.jit
def _float16_from_bits(bits: tl.tensor) -> tl.tensor:
    """The float16 with these low 16 bits, as float32."""
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _decode(stored: tl.tensor, scale_and_bias: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Dequantises loaded rows `[bags, items]`. `scale_and_bias` `[bags]` has two float16s in 32 bits."""
    if FORMAT == _FP32:
        values = stored
    elif FORMAT == _FP16:
        values = _float16_from_bits(stored)
    elif FORMAT == _BF16:
        values = (stored.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif FORMAT == _FP8:  # moved into a float16 of a 256th of its value; sm_80 has no fp8 conversions
        values = (
            _float16_from_bits((stored.to(tl.int32) & 0x80) << 8 | (stored.to(tl.int32) & 0x7F) << 7) * 256
        )
    else:
        codes = stored.to(tl.int32)
        if FORMAT == _INT4:
            codes = tl.interleave(codes & 15, codes >> 4)
        if FORMAT == _INT2:
            even, odd = tl.interleave(codes & 3, codes >> 4 & 3), tl.interleave(codes >> 2 & 3, codes >> 6)
            codes = tl.interleave(even, odd)
        # Subtracting 2**23 from its own float converts at full rate; the conversion unit is slower.
        values = (codes | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
        values = (
            values * _float16_from_bits(scale_and_bias)[:, None]
            + _float16_from_bits(scale_and_bias >> 16)[:, None]
        )
    return values


@triton.jit
def _sum_rows(
    data: tl.tensor,
    table: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor | None,
    start: tl.tensor,
    length: tl.tensor,
    GAP: tl.constexpr,
    FORMAT: tl.constexpr,
    BITS: tl.constexpr,
    BYTES: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For each lane, dequantises and sums the rows of `length` ids: `ids[start]`, `ids[start + GAP]`, ...

    Returns the sums `[lanes, columns]`, and each lane's count of out-of-range ids.
    """
    first_row, count, limit = tl.load(table + _FIRST_ROW), tl.load(table + _ROWS), tl.load(table + _LIMIT)
    row_bytes = aligned((tl.load(table + _WIDTH) * BITS + 7) // 8, ALIGN)
    codes = data + aligned(tl.load(table + _CODES), 64) + tl.program_id(1) * BYTES
    scales = (data + tl.load(table + _SCALES)).to(tl.pointer_type(tl.uint32))
    ITEM: tl.constexpr = tl.float32 if BITS == 32 else tl.uint16 if BITS == 16 else tl.uint8
    items = tl.arange(0, BYTES * 8 // ITEM.primitive_bitwidth)[None, :]

    gap = tl.full((), GAP, tl.int64)
    total, faults = tl.full((start.shape[0], BYTES * 8 // BITS), 0, tl.float32), length * 0
    for step in range(0, tl.max(length), _DEPTH):
        # Three passes, so that all the loads of one are issued before the next waits for any.
        tile_ids = ()  # type: tuple
        for k in tl.static_range(_DEPTH):
            tile_ids += (tl.load(ids + start + (step + k) * gap, step + k < length, 0).to(tl.int64),)
        terms = ()  # type: tuple
        for k in tl.static_range(_DEPTH):
            faults += ((limit > 0) & ((tile_ids[k] < 0) | (tile_ids[k] >= limit))).to(tl.int32)
            held = (step + k < length) & (tile_ids[k] >= first_row) & (tile_ids[k] < first_row + count)
            rows = (codes + (tile_ids[k] - first_row)[:, None] * row_bytes).to(tl.pointer_type(ITEM))
            stored = tl.load(rows + items, held[:, None], 0)
            pair = tl.load(scales + tile_ids[k] - first_row, held, 0) if FORMAT >= _INT8 else length
            position = start + (step + k) * gap
            terms += (stored, pair, 1.0 if weights is None else tl.load(weights + position, held, 0)[:, None])
        for k in tl.static_range(_DEPTH):
            total += _decode(terms[3 * k], terms[3 * k + 1], FORMAT) * terms[3 * k + 2]
    return total, faults


@kernel
def _pool(
    data: tl.tensor,  # [bytes] uint8
    tables: tl.tensor,  # [tables, 7]
    segment_rows: tl.tensor,  # [segments, 6]
    ids: tl.tensor,  # [ids]
    offsets: tl.tensor,  # [bags + 1]
    weights: tl.tensor | None,  # [ids]
    out: tl.tensor,
    faults: tl.tensor,
    id_count: tl.int64,
    tiles: tl.int32,  # of bags, in the longest segment
    FORMAT: tl.constexpr,
    BITS: tl.constexpr,
    BYTES: tl.constexpr,
    ALIGN: tl.constexpr,
    OUT_ALIGN: tl.constexpr,
    BAGS: tl.constexpr,
) -> None:
    """The kernel of `packed_lookup`: dequantises and pools `BAGS` bags over one tile of columns."""
    LANES: tl.constexpr = BYTES * 8 // BITS
    segment = segment_rows + tl.program_id(0) // tiles * 6
    table = tables + tl.load(segment + _TABLE) * 7
    width = aligned(tl.load(table + _WIDTH), OUT_ALIGN)
    stride = aligned(tl.load(segment + _STRIDE), OUT_ALIGN)
    first, lane = (tl.program_id(0) % tiles).to(tl.int64) * BAGS, tl.arange(0, BAGS)
    column = tl.program_id(1) * LANES + tl.arange(0, LANES)[None, :]
    target = out + aligned(tl.load(segment + _START), OUT_ALIGN) + first * stride + column
    mean = tl.load(segment + _MEAN) != 0

    valid = (first + lane < tl.load(segment + _BAGS)) & (tl.program_id(1) * LANES < width)
    start, length, bad = bag_bounds(offsets + tl.load(segment + _FIRST_BAG) + first + lane, valid, id_count)
    long = length > _LONG
    short = tl.where(long, 0, length).to(tl.int32)
    total, found = _sum_rows(data, table, ids, weights, start, short, 1, FORMAT, BITS, BYTES, ALIGN)
    total *= (1 / tl.where(mean, tl.maximum(short, 1), 1).to(tl.float32))[:, None]
    tl.store(target + lane[:, None] * stride, total, (valid & ~long)[:, None] & (column < width))
    found += bad.to(tl.int32)

    bag = tl.min(tl.where(long, lane, BAGS))
    while bag < BAGS:
        begin, count = tl.sum(tl.where(lane == bag, start, 0)), tl.sum(tl.where(lane == bag, length, 0))
        shares = ((count - lane + BAGS - 1) // BAGS).to(tl.int32)
        parts, more = _sum_rows(
            data, table, ids, weights, begin + lane, shares, BAGS, FORMAT, BITS, BYTES, ALIGN
        )
        pooled = tl.sum(parts, 0, keep_dims=True) / tl.where(mean, count, 1).to(tl.float32)
        tl.store(target + bag * stride, pooled, column < width)
        found += more
        bag = tl.min(tl.where(long & (lane > bag), lane, BAGS))
    if tl.program_id(1) == 0:
        add_to_counter(faults, found)


@functools.lru_cache(maxsize=256)
def _plan_launches(
    tables: bytes, segment_rows: bytes
) -> list[tuple[np.ndarray, tuple[int, int], int, dict[str, int]]]:
    """Groups the segments by format, tile width and alignment, for one launch each.

    Returns each launch's segments, its grid, the number of tiles in its longest segment, and its options.
    """
    descriptors, kinds = np.frombuffer(tables, np.int64).reshape(-1, 7).tolist(), defaultdict(list)
    for segment in np.frombuffer(segment_rows, np.int64).reshape(-1, 6).tolist():
        row_format, width = (
            descriptors[segment[segments.TABLE]][column] for column in (packed.FORMAT, packed.WIDTH)
        )
        size = formats.row_bytes(row_format, width)
        tile = min(max(1 << (size - 1).bit_length(), 16), PADDING)
        kinds[row_format, tile, math.gcd(size, 16)].append((segment, width, size))
    plan = []
    for (row_format, tile, align), members in kinds.items():
        kind_segments, widths, sizes = map(np.array, zip(*members, strict=True))
        bags = _THREADS * 16 // tile
        tiles = cdiv(int(kind_segments[:, segments.BAGS].max()), bags)
        ragged = (widths % 4).any() or (kind_segments[:, [segments.START, segments.STRIDE]] % 4).any()
        options = {
            "FORMAT": row_format,
            "BITS": formats.BITS[row_format],
            "BYTES": tile,
            "ALIGN": align,
            "BAGS": bags,
        }
        options["OUT_ALIGN"] = 1 if ragged else 4
        options["num_warps"] = _THREADS // (64 if torch.version.hip else 32)
        # Left to guess at occupancy, ptxas spills. A thread sums 128 / BITS columns.
        options["maxnreg"] = {formats.INT2: 255, formats.INT4: 168}.get(row_format, 128)
        plan.append(
            (kind_segments, (len(kind_segments) * tiles, cdiv(int(sizes.max()), tile)), tiles, options)
        )
    return plan


def lookup(
    data: Tensor,  # [bytes] uint8
    tables: Tensor,  # [tables, 7]
    ids: Tensor,  # [ids]
    offsets: Tensor,  # [bags + 1]
    weights: Tensor | None,  # [ids]
    segment_rows: Tensor,  # [segments, 6]
    size: int,
) -> tuple[Tensor, Tensor]:
    """Implements `packed_lookup`: returns the pooled rows, flat, and the number of bad ids and offsets."""
    device, (descriptors,) = data.device, upload_cached(data.device, tables.numpy())
    out, faults = data.new_empty(size, dtype=torch.float32), data.new_zeros(1, dtype=torch.int64)
    for kind_segments, grid, tiles, options in _plan_launches(
        tables.numpy().tobytes(), segment_rows.numpy().tobytes()
    ):
        buffers = data, descriptors, *upload_cached(device, kind_segments), ids, offsets, weights, out, faults
        launch(_pool, grid, device, *buffers, ids.numel(), tiles, **options)
    return out, faults
