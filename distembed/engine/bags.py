"""Bags of ids as the kernels take them, and the linear map from tables to pooled rows that they define."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distembed.engine.arrays import edges, lines
from distembed_kernels.lookup import lookup
from distembed_kernels.segments import TABLE
from distembed_kernels.unique import unique
from distembed_kernels.update import rules, update
from distembed_kernels.weight_grad import weight_grad


class Bags(NamedTuple):
    """See `distembed_kernels.segments`."""

    ids: Tensor
    offsets: Tensor
    weights: Tensor | None
    segments: Tensor
    size: int  # floats in the output

    def lookup(self, tables: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The flat output, and the number of faults."""
        return lookup(tables, *self)

    def weight_grad(self, tables: Sequence[Tensor], grad: Tensor) -> Tensor:
        return weight_grad(tables, self.ids, self.offsets, self.segments, grad)

    def add_gradient(self, targets: Sequence[Tensor], grad: Tensor) -> None:
        """The adjoint of `lookup`: adds to float32 `targets`, which is a step of SGD at rate -1."""
        hyper = torch.from_numpy(np.tile(np.array(rules.Hyper(lr=-1), np.float32), (len(targets), 1)))
        places = torch.from_numpy(np.zeros((len(targets), 4), np.int64))
        update(targets, [], [], *self[:4], grad, rules.SGD, hyper, places, [], None, 0)

    def renumbered(self, numbers: Sequence[int] | np.ndarray) -> "Bags":
        """With table `t` called `numbers[t]`, or left out where that is -1."""
        segments = self.segments.numpy().copy()
        segments[:, TABLE] = np.asarray(numbers, np.int64)[segments[:, TABLE]]
        return self._replace(segments=torch.from_numpy(segments[segments[:, TABLE] >= 0]))

    def deduplicated(self, rows: Sequence[int]) -> tuple["Bags", Tensor, np.ndarray, Tensor]:
        """The same bags over tables that hold only the rows in use; those rows' ids, by table and id;
        their count per table; and the number of faults."""
        distinct, inverse, counts, faults = unique(self.ids, self.offsets, self.segments, list(rows))
        return self._replace(ids=inverse), distinct, counts.cpu().numpy(), faults


def one_id_bags(ids: Tensor, counts: np.ndarray, widths: Sequence[int] | np.ndarray) -> Bags:
    """A bag per id, `counts[t]` of them for table `t`, with the output laid out as `matrices` reads it."""
    starts = edges(counts * np.asarray(widths, np.int64))
    segments = lines(np.arange(len(counts)), edges(counts)[:-1], counts, starts[:-1], widths, 0)
    return Bags(ids, torch.arange(len(ids) + 1, device=ids.device), None, segments, int(starts[-1]))


def matrices(flat: Tensor, counts: Sequence[int] | np.ndarray, widths: Sequence[int]) -> list[Tensor]:
    """Views of a flat buffer that holds one [count, width] matrix after another."""
    shapes = [(int(count), width) for count, width in zip(counts, widths, strict=True)]
    parts = flat.split_with_sizes([count * width for count, width in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
