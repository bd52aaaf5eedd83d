"""The inputs of the table-batched ops. A *bag* is the ids of one sample and feature, and a *segment* is a
range of bags that use one table, with the place of their pooled rows in a flat output. `faults` is an int64
vector on the device, in which ops count out-of-range ids and flag malformed offsets.

Ids and offsets are never trusted. An id outside its table adds nothing, but counts in a mean's length. In
`lookup`, a bag that is not within `0 <= start <= stop <= len(ids)` is empty. Given such offsets, the other
ops stay inside their buffers but their results are undefined; `check_batch` flags such a batch.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

TABLE, FIRST_BAG, BAGS, START, STRIDE, MEAN = range(6)  # the columns of a segment
# Indices into a batch's `faults`. `MALFORMED` is the first of one or more flags. `LONG_BAGS` is no fault, but
# a counter for one `lookup` on a GPU, which then needs no launch to zero its own.
LONG_BAGS, BAD_IDS, MALFORMED = range(3)
DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # a dtype's position is its code in kernels
INDEX_DTYPES = (torch.int32, torch.int64)
Numbers = Sequence[int] | np.ndarray
Plan = TypeVar("Plan")
_MAX_PLANS = 64


class Prepared:
    """Base class of arguments that many launches share. It caches *plans*: data derived from them."""

    def __init__(self) -> None:
        """Starts with an empty cache of plans."""
        self._plans: dict[tuple[Hashable, ...], Any] = {}

    def plan(self, make: Callable[..., Plan], *key: Hashable) -> Plan:
        """Returns `make(self, *key)`, cached on this object by `make` and `key`."""
        try:
            return self._plans[make, key]
        except KeyError:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            plan = self._plans[make, key] = make(self, *key)
            return plan


class Segments(Prepared):
    """The segments of a batch: which table each range of bags reads, and where its pooled rows go.

    `array` is int64 [segments, 6] and never changes. Bag `FIRST_BAG + i` lands at `START + i * STRIDE` in a
    buffer of `size` floats. Segments share no bags and no output; they need not cover either, and may be
    empty. `single_ids` promises that no bag has more than one id. `room` is each segment's bag count when
    padded for a CUDA graph.
    """

    def __init__(
        self, array: np.ndarray, size: int, single_ids: bool = False, room: np.ndarray | None = None
    ) -> None:
        """Wraps `array`, int64 [segments, 6], for a flat output of `size` floats."""
        super().__init__()
        self.array, self.size, self.single_ids, self._room = array, size, single_ids, room
        self.bag_count = int((array[:, FIRST_BAG] + array[:, BAGS]).max(initial=0))

    @property
    def room(self) -> np.ndarray:
        """Each segment's bag count when padded for a CUDA graph, if that was given, or else its own."""
        return self.array[:, BAGS] if self._room is None else self._room

    def check(self, widths: np.ndarray) -> None:
        """Raises `ValueError` if a segment names no table in `widths`, or overruns the flat output."""
        _check_bounds(self.array, widths, self.bag_count, self.size)

    def check_tables(self, num_tables: int) -> None:
        """Raises `ValueError` if a segment's table is not below `num_tables`. It ignores their widths."""
        self.check(np.zeros(num_tables, np.int64))

    def renumbered(self, numbers: np.ndarray) -> "Segments":
        """Returns the segments with table `t` renumbered to `numbers[t]`, or dropped where that is -1."""
        array = self.array.copy()
        array[:, TABLE] = numbers[array[:, TABLE]]
        kept = array[:, TABLE] >= 0
        return Segments(array[kept], self.size, self.single_ids, self.room[kept])


class Bags(NamedTuple):
    """Bag `b` is `ids[offsets[b]:offsets[b + 1]]`. Ids past the last offset are padding, and are ignored."""

    ids: Tensor  # [ids] contiguous int32 or int64
    offsets: Tensor  # [bags + 1] likewise
    weights: Tensor | None  # [ids] contiguous float32
    segments: Segments
    backend: str  # from `registry.backend`, so that a step reads that flag once

    def check(self, pooled: Tensor | None = None, dtype: torch.dtype = torch.float32) -> None:
        """Raises `ValueError` unless the tensors are well formed and hold all the segments' bags, and
        `pooled` (the flat output or its gradient) is of `dtype` and large enough.
        """
        ids, offsets, weights, segments, _ = self
        check_bags(ids, offsets, weights)
        if offsets.numel() <= segments.bag_count:
            raise ValueError(f"a segment lies outside the {offsets.numel() - 1} bags")
        if pooled is not None:
            check_floats("the pooled rows", pooled, ids.device, dtype)
            if pooled.numel() < segments.size:
                raise ValueError(f"a segment lies outside a buffer of {pooled.numel()} floats")


def check_bags(ids: Tensor, offsets: Tensor, weights: Tensor | None = None) -> None:
    """Raises `ValueError` unless these are contiguous vectors of the right dtypes, on one device."""
    device = ids.device
    check_indices("ids", ids, device)
    check_indices("offsets", offsets, device)
    if weights is not None:
        check_floats("weights", weights, device)
        if weights.shape != ids.shape:
            raise ValueError(f"{weights.numel()} weights for {ids.numel()} ids")


def check_indices(name: str, tensor: Tensor, device: torch.device) -> None:
    """Raises `ValueError` unless `tensor` is a contiguous int32 or int64 vector on `device`."""
    if tensor.dtype not in INDEX_DTYPES or tensor.ndim != 1 or not tensor.is_contiguous():
        raise ValueError(f"{name} must be a contiguous int32 or int64 vector")
    if tensor.device != device:
        raise ValueError(f"ids are on {device} but {name} on {tensor.device}")


def check_floats(name: str, tensor: Tensor, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
    """Raises `ValueError` unless `tensor` is contiguous, of `dtype` and on `device`."""
    if tensor.dtype != dtype or tensor.device != device or not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous {str(dtype).removeprefix('torch.')} on {device}")


def check_faults(faults: Tensor, device: torch.device) -> None:
    """Raises `ValueError` unless `faults` is int64, on `device`, and long enough for the ops' counters."""
    if faults.dtype != torch.int64 or faults.device != device or faults.numel() < MALFORMED:
        raise ValueError(f"faults must be the int64 words that check_batch returns, on {device}")


def check_segment_array(segments: np.ndarray, widths: Sequence[int], num_bags: int, size: int) -> None:
    """`Segments.check` for a plain array, as the ops of exported programs have. Raises `ValueError`."""
    _check_bounds_cached(segments.astype(np.int64, copy=False).tobytes(), tuple(widths), num_bags, size)


@lru_cache(maxsize=64)  # most calls repeat an earlier one's segments
def _check_bounds_cached(segments: bytes, widths: tuple[int, ...], num_bags: int, size: int) -> None:
    """Runs the bounds check `_check_bounds` on segments given as bytes, and remembers those that passed."""
    _check_bounds(
        np.frombuffer(segments, np.int64).reshape(-1, 6), np.array(widths, np.int64), num_bags, size
    )


def _check_bounds(segments: np.ndarray, widths: np.ndarray, num_bags: int, size: int) -> None:
    """Raises `ValueError` if a segment lies outside the tables, the bags or an output of `size` floats."""
    table, first, count, start, stride, _ = segments.T
    if len(segments) and (
        segments.min() < 0
        or table.max() >= len(widths)
        or (first > num_bags - count).any()
        # In float64, which cannot wrap around and is exact for any buffer that can exist.
        or ((start + (count - 1.0) * stride + widths[table] > size) & (count > 0)).any()
    ):
        raise ValueError("a segment lies outside its tables, its bags or its buffer")


def prefix_sum(sizes: Numbers) -> np.ndarray:
    """The int64 prefix sums `[len(sizes) + 1]`, from 0 to the total."""
    flat = np.asarray(sizes, np.int64).ravel()
    sums = np.zeros(len(flat) + 1, np.int64)
    flat.cumsum(out=sums[1:])
    return sums


def int_array(*columns: Numbers | int) -> np.ndarray:
    """An int64 matrix with these columns. The first has the full length; others may be single numbers."""
    array = np.empty((np.size(columns[0]), len(columns)), np.int64)
    for position, column in enumerate(columns):
        array[:, position] = column
    return array


def walk_segments(
    ids: Tensor, offsets: Tensor, segments: Tensor | np.ndarray, row_counts: Sequence[int]
) -> Iterator[tuple[list[int], Tensor, Tensor, Tensor, int]]:
    """Lists the in-range ids of each segment, for the reference backend.

    For each segment it yields its six numbers; three `[in-range ids]` tensors, with each id's position in
    `ids`, its bag in the segment, and 1 / the bag's length for mean pooling or else 1; and the number of
    out-of-range ids and offsets.
    """
    for segment in segments.tolist():
        bounds = offsets[segment[FIRST_BAG] : segment[FIRST_BAG] + segment[BAGS] + 1].long()
        starts, stops = bounds[:-1], bounds[1:]
        well_formed = (starts >= 0) & (starts <= stops) & (stops <= len(ids))
        lengths = torch.where(well_formed, stops - starts, 0)
        bag = torch.repeat_interleave(lengths)
        position = torch.arange(len(bag), device=ids.device) + (starts - lengths.cumsum(0) + lengths)[bag]
        found = ids[position].long()
        good = (found >= 0) & (found < row_counts[segment[TABLE]])
        factor = 1 / lengths[bag] if segment[MEAN] else torch.ones(len(bag), device=ids.device)
        yield (
            segment,
            position[good],
            bag[good],
            factor[good].float(),
            int((~good).sum() + (~well_formed).sum()),
        )


def block(buffer: Tensor, start: int, stride: int, rows: int, width: int) -> Tensor:
    """Returns the [rows, width] view of a flat buffer whose row `i` begins at `start + i * stride`."""
    return buffer.as_strided((rows, width), (stride, 1), buffer.storage_offset() + start)


def positions_by_table(bags: Bags) -> dict[int, Tensor]:
    """Maps each table to the positions of its ids in `bags.ids`, for the reference backend."""
    ids, offsets = bags.ids, bags.offsets
    found: dict[int, list[Tensor]] = {}
    for table, first, count, *_ in bags.segments.array.tolist():
        start, stop = offsets[[first, first + count]].clamp(0, len(ids)).tolist()
        found.setdefault(table, []).append(torch.arange(start, max(start, stop), device=ids.device))
    return {table: torch.cat(parts) for table, parts in found.items()}
