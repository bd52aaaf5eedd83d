"""Ways to build and to read the bags that kernels take."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from distembed_kernels.memory import is_capturing, stream_id, upload
from distembed_kernels.segments import BAGS, FIRST_BAG, Bags, Numbers, Segments, int_array, prefix_sum

_ranges: dict[tuple[torch.device, int], Tensor] = {}


def id_spans(bags: Bags, known: np.ndarray | None = None) -> np.ndarray:
    """[segments, 2] where each segment's ids start and stop. Unless they are `known`, the host waits."""
    if known is not None:
        return known
    first, count = bags.segments.array[:, [FIRST_BAG, BAGS]].T
    return bags.offsets[upload(np.column_stack([first, first + count]), bags.ids.device)].cpu().numpy()


def one_id_offsets(count: int, device: torch.device) -> Tensor:
    """0 to `count`, read-only. It is cut from one range that is kept, which saves a launch."""
    if is_capturing(device):  # the kept range may be replaced while the graph lives
        return torch.arange(count + 1, device=device)
    key = device, stream_id(device)
    if key not in _ranges or len(_ranges[key]) <= count:
        _ranges[key] = torch.arange(count + count // 4 + 1, device=device)
    return _ranges[key][: count + 1]


def one_id_bags(ids: Tensor, counts: np.ndarray, widths: Numbers, backend: str) -> Bags:
    """A bag per id, `counts[t]` of them for table `t`, whose output is one matrix after another."""
    starts = prefix_sum(counts * np.asarray(widths, np.int64))
    array = int_array(np.arange(len(counts)), prefix_sum(counts)[:-1], counts, starts[:-1], widths, 0)
    segments = Segments(array, int(starts[-1]), single_ids=True)
    return Bags(ids, one_id_offsets(len(ids), ids.device), None, segments, backend)


def consecutive_spans(counts: Numbers) -> np.ndarray:
    """The `id_spans` of segments that hold so many ids each, one after another."""
    edges = prefix_sum(counts)
    return np.column_stack([edges[:-1], edges[1:]])


def matrices(flat: Tensor, counts: Numbers, widths: Sequence[int]) -> list[Tensor]:
    """Views of a flat buffer that holds one [count, width] matrix after another."""
    shapes = [(int(count), width) for count, width in zip(counts, widths, strict=True)]
    parts = flat.split_with_sizes([count * width for count, width in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def offsets_of(lengths: Tensor) -> Tensor:
    offsets = lengths.new_zeros(lengths.numel() + 1, dtype=torch.int64)
    torch.cumsum(lengths, 0, dtype=torch.int64, out=offsets[1:])
    return offsets
