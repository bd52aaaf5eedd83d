"""Triton functions that several kernels share.

Triton's interpreter gets bfloat16 conversions wrong, so that format is handled as 16-bit integers.
"""

import torch
import triton
import triton.language as tl

from distembed_kernels import noise
from distembed_kernels.segments import DTYPES

FLOAT32 = tl.constexpr(DTYPES.index(torch.float32))
FLOAT16 = tl.constexpr(DTYPES.index(torch.float16))
BFLOAT16 = tl.constexpr(DTYPES.index(torch.bfloat16))
_GOLDEN_64, _MIX_64_A, _MIX_64_B = map(tl.constexpr, (noise.GOLDEN_64, *noise.MIX_64))
_GOLDEN_32, _MIX_32_A, _MIX_32_B = map(tl.constexpr, (noise.GOLDEN_32, *noise.MIX_32))


@triton.jit
def search(values: tl.tensor, STRIDE: tl.constexpr, count: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Binary search: returns the last `i < count` with `values[i * STRIDE] <= wanted`, or 0."""
    found = (wanted * 0).to(tl.int32)
    while count > 1:
        half = count >> 1
        found += tl.where(tl.load(values + (found + half) * STRIDE) <= wanted, half, 0)
        count -= half
    return found


@triton.jit
def next_tile(
    bounds: tl.tensor, count: tl.tensor, cursor: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Takes one step of a grid-stride loop over `count` consecutive ranges of items, `SIZE` items at a time.

    Range `i` is the items from `bounds[i]` to `bounds[i + 1]`, and a step never crosses into the next range.
    Returns the index of the range that holds `cursor`, the end of this step's items, and the next `cursor`.
    """
    index = search(bounds, 1, count, cursor)
    end = cursor + SIZE - (cursor - tl.load(bounds)) % SIZE
    stop = tl.minimum(end, tl.load(bounds + index + 1))
    return index, stop, tl.where(stop == end, end + (tl.num_programs(0) - 1) * SIZE, stop)


@triton.jit
def skip_range(bounds: tl.tensor, index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Returns this program's first item after range `index`, in the grid-stride loop of `next_tile`."""
    end, lap = tl.load(bounds + index + 1), tl.num_programs(0) * SIZE
    behind = (end - tl.load(bounds) - tl.program_id(0) * SIZE) % lap  # the start of its last tile
    return tl.where(behind < SIZE, end, end + lap - behind)


@triton.jit
def bag_bounds(offsets: tl.tensor, valid: tl.tensor, id_count: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns each bag's start, its length, and whether its offsets are out of range (the length is then 0).

    `offsets` points at each bag's first offset, and `valid` masks the loads.
    """
    start = tl.load(offsets, valid, 0).to(tl.int64)
    stop = tl.load(offsets + 1, valid, 0).to(tl.int64)
    bad = (start < 0) | (start > stop) | (stop > id_count)
    return start, tl.where(bad, 0, stop - start), bad


@triton.jit
def add_to_counter(counter: tl.tensor, counts: tl.tensor) -> None:
    """Atomically adds the sum of `counts` to the int64 at the pointer `counter`, if that sum is positive."""
    total = tl.sum(counts.to(tl.int64))
    if total > 0:
        tl.atomic_add(counter, total, sem="relaxed")


@triton.jit
def aligned(value: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """Shows the compiler that `value` is a multiple of `ALIGN`, which lets it use wide loads and stores."""
    return value // ALIGN * ALIGN


@triton.jit
def pointer(address: tl.tensor, DTYPE: tl.constexpr, ALIGN: tl.constexpr) -> tl.tensor:
    """Casts an address to a pointer to `DTYPE`, and tells the compiler it is aligned to `ALIGN` elements."""
    if DTYPE == FLOAT32:
        typed = tl.multiple_of(address.to(tl.pointer_type(tl.float32)), min(4 * ALIGN, 16))
    elif DTYPE == FLOAT16:
        typed = tl.multiple_of(address.to(tl.pointer_type(tl.float16)), 2 * ALIGN)
    else:
        typed = tl.multiple_of(address.to(tl.pointer_type(tl.uint16)), 2 * ALIGN)
    return typed


@triton.jit
def load_floats(rows: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Loads float32, float16 or bfloat16 (as uint16) from the pointers `rows` as float32; 0 where masked."""
    values = tl.load(rows, mask, 0)
    if values.dtype == tl.uint16:
        values = (values.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return values.to(tl.float32)


@triton.jit
def round_to_dtype_of(pointers: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Rounds float32 values to the nearest in the dtype that `pointers` point to, NaN included."""
    if pointers.dtype.element_ty == tl.uint16:
        values = tl.where(values != values, 0x7FC0, round_to_nearest(values, BFLOAT16)).to(tl.uint16)
    return values.to(pointers.dtype.element_ty)


@triton.jit
def store_floats(
    rows: tl.tensor,  # [rows, 1] pointers, of the types that `pointer` gives
    first_column: tl.tensor,
    width: tl.tensor,
    valid: tl.tensor,  # [rows, 1]
    values: tl.tensor,  # [rows, columns]
    ALIGN: tl.constexpr,  # of the table that the values were computed from
) -> None:
    """Stores the float32 tile `values` in the `valid` rows, from `first_column` up to `width`.

    A thread that loads 16 bytes of half precision holds eight adjacent values, but a store takes four floats
    at most. Given the whole tile, Triton would regroup it through shared memory, so it gets two halves.
    """
    ROWS: tl.constexpr = values.shape[0]
    COLUMNS: tl.constexpr = values.shape[1]
    values = round_to_dtype_of(rows, values)
    if ALIGN == 8:
        halves = tl.split(tl.permute(tl.reshape(values, (ROWS, COLUMNS // 8, 2, 4)), (0, 1, 3, 2)))
        place = tl.arange(0, COLUMNS // 2)[None, :]
        column = first_column + place // 4 * 8 + place % 4
        for k in tl.static_range(2):
            half = tl.reshape(halves[k], (ROWS, COLUMNS // 2))
            tl.store(rows + column + 4 * k, half, valid & (column < width))
    else:
        column = first_column + tl.arange(0, COLUMNS)[None, :]
        tl.store(rows + column, values, valid & (column < width))


@triton.jit
def _mix32(x: tl.tensor) -> tl.tensor:
    """Scrambles the bits of 32-bit words, as one round of the hash behind the random numbers."""
    x = (x ^ (x >> 16)) * _MIX_32_A
    x = (x ^ (x >> 15)) * _MIX_32_B
    return x ^ (x >> 16)


@triton.jit
def row_hash(key: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Returns the uint64 hash of a seed `key` and each row number, as `noise.row_hashes` does."""
    z = rows.to(tl.uint64) * _GOLDEN_64 + key.to(tl.uint64)
    z = (z ^ (z >> 30)) * _MIX_64_A
    z = (z ^ (z >> 27)) * _MIX_64_B
    return z ^ (z >> 31)


@triton.jit
def noise_bits(key: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Returns random uint32 [n, m] for int64 rows [n, 1] and columns [1, m], as `noise.bits` does."""
    z = row_hash(key, rows)
    return _mix32(_mix32(z.to(tl.uint32) + columns.to(tl.uint32) * _GOLDEN_32) ^ (z >> 32).to(tl.uint32))


@triton.jit
def round_to_nearest(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounds finite float32 values to `DTYPE`, ties to even. bfloat16 comes back as its bits, in uint16."""
    if DTYPE == BFLOAT16:
        pattern = values.to(tl.uint32, bitcast=True)
        values = ((pattern + 0x7FFF + ((pattern >> 16) & 1)) >> 16).to(tl.uint16)
    elif DTYPE == FLOAT16:
        values = values.to(tl.float16)
    return values


@triton.jit
def round_stochastically(values: tl.tensor, bits: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounds float32 up or down to half precision by the random `bits`, as `noise.round_stochastically` does.
    bfloat16 comes back as its bits, in uint16.
    """
    pattern = values.to(tl.uint32, bitcast=True)
    if DTYPE == BFLOAT16:
        # Noise never carries out of an infinity, but it could out of a NaN.
        rounded = tl.where(values != values, 0x7FC0, (pattern + (bits & 0xFFFF)) >> 16).to(tl.uint16)
    else:
        magnitude = tl.abs(values)
        lift = tl.where(magnitude < 2.0**-14, 2.0**-14, 0.0)
        lifted = ((magnitude + lift).to(tl.uint32, bitcast=True) + (bits & 0x1FFF)) >> 13 << 13
        lowered = (lifted.to(tl.float32, bitcast=True) - lift).to(tl.uint32, bitcast=True)
        signed = (lowered | (pattern >> 31 << 31)).to(tl.float32, bitcast=True)
        rounded = tl.where(values != values, values, signed).to(tl.float16)
    return rounded
