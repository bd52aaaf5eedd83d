"""Bags of ids as the kernels take them, and the linear map from tables to pooled rows that they define."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distembed_kernels.lookup import lookup
from distembed_kernels.memory import stream_id, upload
from distembed_kernels.registry import undispatched
from distembed_kernels.segments import BAGS, FIRST_BAG, TABLE, int_table, prefix_sum
from distembed_kernels.update import rules, sort_runs, update
from distembed_kernels.weight_grad import weight_grad

Numbers = Sequence[int] | np.ndarray
_ADD = np.array(rules.Hyper(lr=-1), np.float32)  # SGD at this rate adds the gradient to the row
_lookup = undispatched(lookup)
_ranges: dict[tuple[torch.device, int], Tensor] = {}


class Bags(NamedTuple):
    """See `distembed_kernels.segments`."""

    ids: Tensor  # [ids]
    offsets: Tensor  # [bags + 1]
    weights: Tensor | None  # [ids]
    segments: Tensor  # [segments, 6], on the CPU
    size: int  # floats in the output
    spans: np.ndarray | None = None  # [segments, 2] where each one's ids start and stop, if the host knows

    def lookup(self, tables: Sequence[Tensor], reuse_memory: bool = False) -> tuple[Tensor, Tensor]:
        """The flat output, and the number of faults."""
        return _lookup(tables, self.ids, self.offsets, self.weights, self.segments, self.size, reuse_memory)

    def weight_grad(self, tables: Sequence[Tensor], grad: Tensor) -> Tensor:
        return weight_grad(tables, self.ids, self.offsets, self.segments, grad)

    def add_gradient(
        self,
        targets: Sequence[Tensor],
        grad: Tensor,
        runs: Sequence[Tensor] = (),
        touched: Sequence[Tensor] = (),
    ) -> None:
        """The adjoint of `lookup`: adds to float32 `targets`. `touched` gets a 1 for each row named."""
        places = np.zeros((len(targets), 5), np.int64)
        places[:, rules.FIRST_SUM] = -1
        update(
            tables=targets,
            firsts=[],
            seconds=touched,
            ids=self.ids,
            offsets=self.offsets,
            weights=self.weights,
            segments=self.segments,
            grad=grad,
            rule=rules.ACCUMULATE if touched else rules.SGD,
            hyper=torch.from_numpy(_ADD[None].repeat(len(targets), 0)),
            places=torch.from_numpy(places),
            row_ids=[],
            sums=None,
            measure=0,
            runs=runs or self.sorted_runs([len(target) for target in targets]),
        )

    def sorted_runs(self, rows: Sequence[int], distinct: bool = False) -> list[Tensor]:
        """See `sort_runs`."""
        most_ids = len(self.ids) if self.spans is None else int((self.spans[:, 1] - self.spans[:, 0]).sum())
        return sort_runs(self.ids, self.offsets, self.weights, self.segments, rows, most_ids, distinct)

    def id_spans(self) -> np.ndarray:
        """`spans`, read from the device if need be."""
        if self.spans is not None:
            return self.spans
        first, count = self.segments.numpy()[:, [FIRST_BAG, BAGS]].T
        return self.offsets[upload(np.column_stack([first, first + count]), self.ids.device)].cpu().numpy()

    def ids_per_table(self, tables: int) -> np.ndarray:
        counts = np.zeros(tables, np.int64)
        np.add.at(counts, self.segments.numpy()[:, TABLE], np.diff(self.id_spans())[:, 0])
        return counts

    def renumbered(self, numbers: Numbers) -> "Bags":
        """With table `t` called `numbers[t]`, or left out where that is -1."""
        segments = self.segments.numpy().copy()
        segments[:, TABLE] = np.asarray(numbers, np.int64)[segments[:, TABLE]]
        kept = segments[:, TABLE] >= 0
        spans = None if self.spans is None else self.spans[kept]
        return self._replace(segments=torch.from_numpy(segments[kept]), spans=spans)


def one_id_offsets(count: int, device: torch.device) -> Tensor:
    """0 to `count`, read-only. It is cut from one range that is kept, which saves a launch."""
    key = device, stream_id(device)
    if key not in _ranges or len(_ranges[key]) <= count:
        _ranges[key] = torch.arange(count + count // 4 + 1, device=device)
    return _ranges[key][: count + 1]


def one_id_bags(ids: Tensor, counts: np.ndarray, widths: Numbers) -> Bags:
    """A bag per id, `counts[t]` of them for table `t`, with the output laid out as `matrices` reads it."""
    first, starts = prefix_sum(counts), prefix_sum(counts * np.asarray(widths, np.int64))
    segments = int_table(np.arange(len(counts)), first[:-1], counts, starts[:-1], widths, 0)
    spans = np.column_stack([first[:-1], first[1:]])
    return Bags(ids, one_id_offsets(len(ids), ids.device), None, segments, int(starts[-1]), spans)


def matrices(flat: Tensor, counts: Numbers, widths: Sequence[int]) -> list[Tensor]:
    """Views of a flat buffer that holds one [count, width] matrix after another."""
    shapes = [(int(count), width) for count, width in zip(counts, widths, strict=True)]
    parts = flat.split_with_sizes([count * width for count, width in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def offsets_of(lengths: Tensor) -> Tensor:
    offsets = lengths.new_zeros(lengths.numel() + 1, dtype=torch.int64)
    torch.cumsum(lengths, 0, dtype=torch.int64, out=offsets[1:])
    return offsets
