"""Helpers for `Bags`, the ids and offsets that kernels take. A *segment* is a run of bags of one shard."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from distembed_kernels.memory import is_capturing, stream_id, upload
from distembed_kernels.segments import BAGS, FIRST_BAG, Bags, Numbers, Segments, int_array, prefix_sum

_ranges: dict[tuple[torch.device, int], Tensor] = {}


def id_spans(bags: Bags, known: np.ndarray | None = None) -> np.ndarray:
    """Returns the start and stop of each segment in `bags.ids`, `[segments, 2]`.

    If the caller has them already, as `known`, it returns those. Otherwise it waits for the device.
    """
    if known is not None:
        return known
    first, count = bags.segments.array[:, [FIRST_BAG, BAGS]].T
    return bags.offsets[upload(np.column_stack([first, first + count]), bags.ids.device)].cpu().numpy()


def one_id_offsets(count: int, device: torch.device) -> Tensor:
    """Returns `arange(count + 1)`, the offsets of bags of one id. It is cached, so do not write to it."""
    if is_capturing(device):  # the kept range may be replaced while the graph lives
        return torch.arange(count + 1, device=device)
    key = device, stream_id(device)
    if key not in _ranges or len(_ranges[key]) <= count:
        _ranges[key] = torch.arange(count + count // 4 + 1, device=device)
    return _ranges[key][: count + 1]


def one_id_bags(ids: Tensor, counts: np.ndarray, widths: Numbers, backend: str) -> Bags:
    """Returns `Bags` with one bag for each id, so that a lookup gives unpooled rows.

    Table `t` has the next `counts[t]` ids. The output is each table's `[counts[t], widths[t]]` in turn.
    """
    return Bags(ids, one_id_offsets(len(ids), ids.device), None, one_id_segments(counts, widths), backend)


def one_id_segments(counts: np.ndarray, widths: Numbers, room: np.ndarray | None = None) -> Segments:
    """Returns the segments of `one_id_bags`, one for each table. `room` is passed on to `Segments`."""
    starts = prefix_sum(counts * np.asarray(widths, np.int64))
    array = int_array(np.arange(len(counts)), prefix_sum(counts)[:-1], counts, starts[:-1], widths, 0)
    return Segments(array, int(starts[-1]), True, room)


def consecutive_spans(counts: Numbers) -> np.ndarray:
    """Returns the start and stop, `[segments, 2]`, of adjacent segments that hold `counts` ids each."""
    edges = prefix_sum(counts)
    return np.column_stack([edges[:-1], edges[1:]])


def matrices(flat: Tensor, counts: Numbers, widths: Sequence[int]) -> list[Tensor]:
    """Splits a flat buffer into consecutive `[count, width]` views."""
    shapes = [(int(count), width) for count, width in zip(counts, widths, strict=True)]
    parts = flat.split_with_sizes([count * width for count, width in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def offsets_of(lengths: Tensor) -> Tensor:
    offsets = lengths.new_zeros(lengths.numel() + 1, dtype=torch.int64)
    torch.cumsum(lengths, 0, dtype=torch.int64, out=offsets[1:])
    return offsets
