"""Pooled lookup in quantised tables. One uint8 buffer holds each table's *codes* (its quantised values) and,
for integer formats, a float16 scale and bias per row.

All tables of a call lie in one uint8 buffer. `tables` is int64 `[tables, 7]`, on the CPU. Each descriptor has
`ROWS` rows of `WIDTH` elements in a `FORMAT` of `formats`, for the ids from `FIRST_ROW` on; their codes start
at byte `CODES` and their scales at byte `SCALES`. Any other id adds nothing: another device holds it, or it
was pruned. It is a fault only if it is outside `[0, LIMIT)`, and never where `LIMIT` is 0.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from distembed_kernels.packed.formats import BITS, FLOATS, SCALE_BYTES, row_bytes
from distembed_kernels.registry import define, implementation
from distembed_kernels.segments import check_bags, check_segment_array

FORMAT, WIDTH, FIRST_ROW, ROWS, LIMIT, CODES, SCALES = range(7)
ALIGNMENT = 64  # of `CODES` and `SCALES`: a cache line
PADDING = 256  # bytes that end the buffer, so that a kernel may read a whole tile of the last row


def table_byte_offsets(row_format: int, num_rows: int, width: int, start: int) -> tuple[int, int, int]:
    """Lays a table out from byte `start` on. Returns the offsets of its codes, its scales and its end."""
    codes = start + -start % ALIGNMENT
    scales = codes + num_rows * row_bytes(row_format, width)
    scales += -scales % ALIGNMENT
    return codes, scales, scales + (0 if row_format in FLOATS else num_rows * SCALE_BYTES)


def table_views(data: Tensor, descriptor: Sequence[int]) -> tuple[Tensor, Tensor | None]:
    """Returns views into `data` of a table's codes and of its scales and biases (None for a float format)."""
    row_format, width, _, rows, _, codes, scales = descriptor
    size = row_bytes(row_format, width)
    stored = data[codes : codes + rows * size].view(rows, size)
    if row_format in FLOATS:
        return stored.view(FLOATS[row_format]), None
    return stored, data[scales : scales + rows * SCALE_BYTES].view(torch.float16).view(rows, 2)


@functools.lru_cache(maxsize=256)
def _check_layout(tables: bytes, data_size: int, segments: bytes, num_bags: int, out_size: int) -> None:
    """Raises `ValueError` if a table lies outside its buffer, or a segment outside the bags or the output."""
    descriptors = np.frombuffer(tables, np.int64).reshape(-1, 7).tolist()
    for row_format, width, first_row, rows, limit, codes, scales in descriptors:
        if not (0 <= row_format < len(BITS) and width > 0 and min(first_row, rows, limit, codes) >= 0):
            raise ValueError("a packed table has an unknown format or a negative size")
        *starts, end = table_byte_offsets(row_format, rows, width, codes)
        if starts != [codes, scales] or end + PADDING > data_size:
            raise ValueError("a packed table lies outside its buffer")
    segment_rows = np.frombuffer(segments, np.int64).reshape(-1, 6)
    check_segment_array(segment_rows, [descriptor[WIDTH] for descriptor in descriptors], num_bags, out_size)


def _fake(
    data: Tensor,
    tables: Tensor,
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    segments: Tensor,
    size: int,
) -> tuple[Tensor, Tensor]:
    """Returns empty outputs with the shapes and dtypes of `packed_lookup`'s, for tracing."""
    return data.new_empty(size, dtype=torch.float32), data.new_empty(1, dtype=torch.int64)


@define(
    "packed_lookup(Tensor data, Tensor tables, Tensor ids, Tensor offsets, Tensor? weights, Tensor segments,"
    " SymInt size) -> (Tensor, Tensor)",
    _fake,
)
def packed_lookup(
    data: Tensor,  # [bytes] uint8
    tables: Tensor,  # [tables, 7]
    ids: Tensor,  # [ids]
    offsets: Tensor,  # [bags + 1]
    weights: Tensor | None,  # [ids]
    segments: Tensor,  # [segments, 6]
    size: int,
) -> tuple[Tensor, Tensor]:
    """Pools bags from quantised tables. Returns the flat output, float32 `[size]`, and the number of bad ids
    and bags, int64 `[1]`.

    It works as `lookup` does, except that segments may share bags. There is at least one table and one
    segment.
    """
    check_bags(ids, offsets, weights)
    if data.dtype != torch.uint8 or data.device != ids.device or data.dim() != 1 or not data.is_contiguous():
        raise ValueError(f"packed tables must be a contiguous uint8 vector on {ids.device}")
    for descriptors, columns in (tables, 7), (segments, 6):
        if (
            descriptors.dtype != torch.int64
            or descriptors.shape[1:] != (columns,)
            or not descriptors.is_contiguous()
        ):
            raise ValueError(f"tables and segments must be contiguous int64; expected {columns} columns")
    _check_layout(
        tables.numpy().tobytes(), data.numel(), segments.numpy().tobytes(), offsets.numel() - 1, size
    )
    return implementation(__name__, ids.device).lookup(data, tables, ids, offsets, weights, segments, size)
