"""A program pools a tile of bags × columns, and a thread reads 16 bytes of a row at a time.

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
from distembed_kernels.launch import kernel, launch, upload
from distembed_kernels.packed import PADDING, formats

_FORMAT, _WIDTH, _FIRST_ROW, _ROWS, _LIMIT, _CODES, _SCALES = map(tl.constexpr, range(7))
_TABLE, _FIRST_BAG, _BAGS, _START, _STRIDE, _MEAN = map(tl.constexpr, range(6))
_FP32, _FP16, _BF16, _FP8, _INT8, _INT4, _INT2 = map(tl.constexpr, range(7))
_IN_FLIGHT = tl.constexpr(4)  # rows that a bag asks for before it waits
_THREADS = 128


@triton.jit
def _decode(rows: tl.tensor, held: tl.tensor, FORMAT: tl.constexpr, BYTES: tl.constexpr) -> tl.tensor:
    """The codes of `BYTES` bytes from each address in `rows` [bags, 1], as float32."""
    if FORMAT == _FP32:
        return tl.load(rows.to(tl.pointer_type(tl.float32)) + tl.arange(0, BYTES // 4)[None, :], held, 0.0)
    elif FORMAT <= _BF16:
        halves = tl.load(rows.to(tl.pointer_type(tl.uint16)) + tl.arange(0, BYTES // 2)[None, :], held, 0)
        if FORMAT == _FP16:
            return halves.to(tl.float16, bitcast=True).to(tl.float32)
        else:
            return (halves.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        codes = tl.load(rows + tl.arange(0, BYTES)[None, :], held, 0).to(tl.int32)
        if FORMAT == _FP8:  # moved into a float16 of a 256th of its value; sm_80 has no fp8 conversions
            bits = (codes & 0x80) << 8 | (codes & 0x7F) << 7
            return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256
        else:
            if FORMAT == _INT4:
                codes = tl.interleave(codes & 15, codes >> 4)
            if FORMAT == _INT2:
                even, odd = (
                    tl.interleave(codes & 3, codes >> 4 & 3),
                    tl.interleave(codes >> 2 & 3, codes >> 6),
                )
                codes = tl.interleave(even, odd)
            # Subtracting 2**23 from its own float converts at full rate; the conversion unit is slower.
            return (codes | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0


@kernel
def _pool(
    data: tl.tensor,
    tables: tl.tensor,
    runs: tl.tensor,
    ids: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor | None,
    out: tl.tensor,
    faults: tl.tensor,
    id_count: tl.int64,
    tiles: tl.int32,  # of bags, in the longest run
    FORMAT: tl.constexpr,
    BITS: tl.constexpr,
    BYTES: tl.constexpr,
    ALIGNED: tl.constexpr,
    BAGS: tl.constexpr,
) -> None:
    LANES: tl.constexpr = BYTES * 8 // BITS
    run = runs + tl.program_id(0) // tiles * 6
    table = tables + tl.load(run + _TABLE) * 7
    width, first_row = tl.load(table + _WIDTH), tl.load(table + _FIRST_ROW)
    count, limit = tl.load(table + _ROWS), tl.load(table + _LIMIT)
    row_bytes = (width * BITS + 7) // 8 // ALIGNED * ALIGNED  # no change, but the compiler learns of it
    codes = data + tl.load(table + _CODES) // 64 * 64 + tl.program_id(1) * BYTES
    scales = (data + tl.load(table + _SCALES)).to(tl.pointer_type(tl.uint32))

    bag = (tl.program_id(0) % tiles).to(tl.int64) * BAGS + tl.arange(0, BAGS)
    live = (bag < tl.load(run + _BAGS)) & (tl.program_id(1) * LANES < width)
    start = tl.load(offsets + tl.load(run + _FIRST_BAG) + bag, live, 0).to(tl.int64)
    stop = tl.load(offsets + tl.load(run + _FIRST_BAG) + bag + 1, live, 0).to(tl.int64)
    sound = (start >= 0) & (start <= stop) & (stop <= id_count)
    length = tl.where(sound, stop - start, 0)
    found = tl.where(sound, 0, 1)
    total = tl.zeros((BAGS, LANES), tl.float32)
    longest = tl.max(length)
    done = longest * 0
    while done < longest:
        for step in tl.static_range(_IN_FLIGHT):
            inside = done + step < length
            named = tl.load(ids + start + done + step, inside, 0).to(tl.int64)
            found += tl.where((limit > 0) & ((named < 0) | (named >= limit)), 1, 0)
            held = inside & (named >= first_row) & (named < first_row + count)
            values = _decode(codes + (named - first_row)[:, None] * row_bytes, held[:, None], FORMAT, BYTES)
            if FORMAT >= _INT8:
                pair = tl.load(scales + named - first_row, held, 0)
                scale = pair.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
                bias = (pair >> 16).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
                values = values * scale[:, None] + bias[:, None]
            if weights is not None:
                values *= tl.load(weights + start + done + step, held, 0.0)[:, None]
            total += values
        done += _IN_FLIGHT

    total *= 1 / tl.where(tl.load(run + _MEAN) != 0, tl.maximum(length, 1), 1).to(tl.float32)[:, None]
    column = tl.program_id(1) * LANES + tl.arange(0, LANES)[None, :]
    target = out + tl.load(run + _START) + bag[:, None] * tl.load(run + _STRIDE) + column
    tl.store(target, total, live[:, None] & (column < width))
    mine = tl.sum(found).to(tl.int64)
    tl.atomic_add(faults, mine, (mine > 0) & (tl.program_id(1) == 0), sem="relaxed")


@functools.lru_cache(maxsize=256)
def _kinds(tables: bytes) -> dict[tuple[int, int, int], tuple[np.ndarray, int]]:
    """By (format, tile bytes, row alignment): which tables have it, and the most tiles in their rows."""
    lines = np.frombuffer(tables, np.int64).reshape(-1, 7).tolist()
    sizes = np.array([formats.row_bytes(line[packed.FORMAT], line[packed.WIDTH]) for line in lines])
    members: dict[tuple[int, int, int], np.ndarray] = defaultdict(lambda: np.zeros(len(lines), bool))
    for number, size in enumerate(sizes.tolist()):
        tile = min(max(triton.next_power_of_2(size), 16), PADDING)
        members[lines[number][packed.FORMAT], tile, math.gcd(size, 16)][number] = True
    return {kind: (mask, triton.cdiv(int(sizes[mask].max()), kind[1])) for kind, mask in members.items()}


def lookup(
    data: Tensor,
    tables: Tensor,
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    runs: Tensor,
    size: int,
) -> tuple[Tensor, Tensor]:
    device, lines = data.device, runs.numpy()
    out, faults = data.new_empty(size, dtype=torch.float32), data.new_zeros(1, dtype=torch.int64)
    for (form, tile, aligned), (members, columns) in _kinds(tables.numpy().tobytes()).items():
        mine, bags = lines[members[lines[:, segments.TABLE]]], _THREADS * 16 // tile
        tiles = triton.cdiv(int(mine[:, segments.BAGS].max(initial=0)), bags)
        launch(
            _pool,
            (len(mine) * tiles, columns),
            device,
            *(data, upload(tables, device), upload(mine, device), ids, offsets, weights, out, faults),
            *(ids.numel(), tiles),
            FORMAT=form,
            BITS=formats.BITS[form],
            BYTES=tile,
            ALIGNED=aligned,
            BAGS=bags,
            num_warps=_THREADS // (64 if torch.version.hip else 32),
        )
    return out, faults
