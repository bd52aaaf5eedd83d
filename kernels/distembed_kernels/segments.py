"""How the table-batched ops are told what to look up.

`ids` [ids] and `offsets` [bags + 1] are contiguous, each int32 or int64; bag `b` is
`ids[offsets[b]:offsets[b + 1]]`. `weights` [ids], where given, is contiguous float32. Each table is a
contiguous [rows, width] tensor of float32, float16 or bfloat16, and one call may mix them.

`segments` [segments, 6] is an int64 tensor **on the CPU**. Each line sends a run of bags to one table and
places their pooled rows in a flat float32 buffer. Bag `FIRST_BAG + i` lands at `START + i * STRIDE`.
Segments share no bags and no output; they need not cover either, and may be empty.

Ids and offsets are never trusted: an id outside its table adds nothing (but counts in a mean's length), and
a bag that is not within `0 <= start <= stop <= len(ids)` is empty. Where bad offsets make bags overlap, ops
other than `lookup` may drop some of their ids. The segments are trusted only after `check`.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

TABLE, FIRST_BAG, BAGS, START, STRIDE, MEAN = range(6)
DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # a dtype's position is its code in kernels
INDEX_DTYPES = (torch.int32, torch.int64)


def check_bags(ids: Tensor, offsets: Tensor, weights: Tensor | None = None) -> None:
    device = ids.device
    check_indices("ids", ids, device)
    check_indices("offsets", offsets, device)
    if weights is not None:
        check_floats("weights", weights, device)
        if weights.shape != ids.shape:
            raise ValueError(f"{weights.numel()} weights for {ids.numel()} ids")


def check_indices(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.dtype not in INDEX_DTYPES or tensor.ndim != 1 or not tensor.is_contiguous():
        raise ValueError(f"{name} must be a contiguous int32 or int64 vector")
    if tensor.device != device:
        raise ValueError(f"ids are on {device} but {name} on {tensor.device}")


def check_faults(faults: Tensor, device: torch.device) -> None:
    if faults.dtype != torch.int64 or faults.device != device or not faults.numel():
        raise ValueError(f"faults must be int64 words on {device}")


def check_floats(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.dtype != torch.float32 or tensor.device != device or not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous float32 on {device}")


def describe(tables: Sequence[Tensor], device: torch.device) -> tuple[tuple[int, ...], ...]:
    """Per table: address, rows, width and dtype code. Hashable, so launchers can cache on it."""
    lines = []
    for table in tables:
        if table.dtype not in DTYPES or table.device != device or not table.is_contiguous():
            raise ValueError(
                f"tables must be contiguous float32, float16 or bfloat16 on {device}, "
                f"found {table.dtype} on {table.device}"
            )
        rows, width = table.shape
        lines.append((table.data_ptr(), rows, width, DTYPES.index(table.dtype)))
    return tuple(lines)


def check(segments: np.ndarray, widths: Sequence[int], bags: int, size: int) -> None:
    """Refuses segments that reach outside the tables, the bags or a buffer of `size` floats."""
    _check(segments.astype(np.int64, copy=False).tobytes(), tuple(widths), bags, size)


@lru_cache(maxsize=64)  # most calls repeat an earlier one's segments
def _check(segments: bytes, widths: tuple[int, ...], bags: int, size: int) -> None:
    for table, first, count, start, stride, _ in np.frombuffer(segments, np.int64).reshape(-1, 6).tolist():
        if not (
            0 <= table < len(widths)
            and min(first, count, start, stride) >= 0
            and first + count <= bags
            and (count == 0 or start + (count - 1) * stride + widths[table] <= size)
        ):
            raise ValueError(f"a segment of table {table} lies outside its bags or its buffer")


def prefix_sum(sizes: np.ndarray | Sequence[int]) -> np.ndarray:
    """Int64 [len(sizes) + 1], from 0 to the total."""
    flat = np.asarray(sizes, np.int64).ravel()
    sums = np.zeros(len(flat) + 1, np.int64)
    flat.cumsum(out=sums[1:])
    return sums


def int_table(*columns: np.ndarray | Sequence[int] | int) -> Tensor:
    """An int64 CPU tensor with these columns, such as `segments`. The first has the full length, and others
    may be single numbers. Such tables are built with NumPy, whose operations cost a fifth of torch's."""
    table = np.empty((np.size(columns[0]), len(columns)), np.int64)
    for position, column in enumerate(columns):
        table[:, position] = column
    return torch.from_numpy(table)


def walk(
    ids: Tensor, offsets: Tensor, segments: Tensor, rows: Sequence[int]
) -> Iterator[tuple[list[int], Tensor, Tensor, Tensor, int]]:
    """For the references. Per segment: its line; each good id's position, bag and pooling factor; and the
    number of faults."""
    for line in segments.tolist():
        bounds = offsets[line[FIRST_BAG] : line[FIRST_BAG] + line[BAGS] + 1].long()
        starts, stops = bounds[:-1], bounds[1:]
        sound = (starts >= 0) & (starts <= stops) & (stops <= len(ids))
        lengths = torch.where(sound, stops - starts, 0)
        bag = torch.repeat_interleave(lengths)
        position = torch.arange(len(bag), device=ids.device) + (starts - lengths.cumsum(0) + lengths)[bag]
        found = ids[position].long()
        good = (found >= 0) & (found < rows[line[TABLE]])
        factor = 1 / lengths[bag] if line[MEAN] else torch.ones(len(bag), device=ids.device)
        yield line, position[good], bag[good], factor[good].float(), int((~good).sum() + (~sound).sum())


def block(buffer: Tensor, start: int, stride: int, rows: int, width: int) -> Tensor:
    """The [rows, width] view of a flat buffer."""
    return buffer.as_strided((rows, width), (stride, 1), buffer.storage_offset() + start)


def positions_by_table(ids: Tensor, offsets: Tensor, segments: Tensor) -> dict[int, Tensor]:
    """For the references: where each table's ids stand, whatever their values."""
    found: dict[int, list[Tensor]] = {}
    for table, first, count, *_ in segments.tolist():
        start, stop = offsets[[first, first + count]].clamp(0, len(ids)).tolist()
        found.setdefault(table, []).append(torch.arange(start, max(start, stop), device=ids.device))
    return {table: torch.cat(parts) for table, parts in found.items()}
