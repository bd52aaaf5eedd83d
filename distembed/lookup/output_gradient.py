"""Keeps an output's gradient from backward until `step()`, since the caller may overwrite its buffer.

It is kept as a float32 copy, or for a large sequence lookup as one sum per distinct row. A batch of histories
or of tokens repeats its ids many times, so those sums are a small part of the gradient.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distembed.lookup.batch import Batch
from distembed.lookup.spec import Spec
from distembed.table.bags import consecutive_spans, one_id_offsets, one_id_segments
from distembed.table.table_set import Gradient, TableSet
from distembed_kernels.blocks import Blocks, sum_blocks
from distembed_kernels.memory import Download, allocate, is_capturing, scratch
from distembed_kernels.segments import BAGS, START, STRIDE, TABLE, Bags, Segments, int_array, prefix_sum
from distembed_kernels.sum_by_row import sum_by_row
from distembed_kernels.tables import TableShapes
from distembed_kernels.unique import Unique
from distembed_kernels.update import sort_runs

if TYPE_CHECKING:
    from distembed_kernels.gpu.runs import Runs

# It has the output's dtype and any strides. A sequence lookup of several features has a vector for each.
OutputGradient = Tensor | Sequence[Tensor]

# A copy is faster, and small, for an output of fewer values or narrower rows than these.
MIN_SUMMED_ON_CPU, MIN_SUMMED_ON_ACCELERATOR, MIN_SUMMED_WIDTH = 2**21, 2**22, 32
MAX_DISTINCT_ON_CPU = 0.5  # as a share of all the ids


def as_float32(grad: OutputGradient) -> Tensor:
    """Returns the gradient as one contiguous float32 tensor, which may be `grad` itself."""
    if not isinstance(grad, Tensor):
        grad = torch.cat(list(grad))
    return grad if grad.dtype == torch.float32 and grad.is_contiguous() else _dense_copy(grad, torch.float32)


def as_contiguous_list(grad: OutputGradient) -> list[Tensor]:
    """Returns the gradient as a list of contiguous tensors, without casting it, for `sum_by_row`."""
    parts = [grad] if isinstance(grad, Tensor) else grad
    return [each if each.is_contiguous() else _dense_copy(each, each.dtype) for each in parts]


def _dense_copy(grad: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a contiguous copy of `grad` in `dtype`."""
    return allocate(grad.shape, dtype, grad.device).copy_(grad)


def copy_gradient(batch: Batch, grad: OutputGradient, runs: "Runs | None") -> tuple[Bags, Tensor]:
    """Returns the batch's bags, and a float32 copy of `grad` in the layout that their segments describe.

    On a CPU, a large gradient of long bags is laid out feature by feature, since the update reads each row
    many times and strided rows would thrash the cache. It is not if `runs` has sorted the ids for the old
    layout.
    """
    bags, size = batch.bags, batch.bags.segments.size
    if not isinstance(grad, Tensor):
        return bags, torch.cat(list(grad)).float()
    if size <= 2**16 or not grad.is_cpu:
        if grad.dtype == torch.float32 and grad.is_contiguous():  # `to` takes microseconds longer
            return bags, grad.clone()
        return bags, grad.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    copy = scratch(size, torch.float32, grad.device)
    if runs is not None or not batch.spec.pooled or bags.ids.numel() <= 2 * bags.offsets.numel():
        return bags, copy.view(grad.shape).copy_(grad)
    segments, blocks = bags.segments.plan(_feature_major_layout, batch.spec)
    sum_blocks(as_float32(grad), copy, blocks, None, bags.backend)
    return bags._replace(segments=segments), copy


def _feature_major_layout(segments: Segments, spec: Spec) -> tuple[Segments, Blocks]:
    """Returns segments that lay the output out as a matrix per feature, and the `Blocks` to copy it so."""
    old, new, widths = segments.array, segments.array.copy(), np.array(spec.feature_widths)
    new[:, START], new[:, STRIDE] = prefix_sum(old[:, BAGS] * widths)[:-1], widths
    blocks = int_array(old[:, START], old[:, STRIDE], new[:, START], widths, old[:, BAGS], widths, -1)
    return Segments(new, segments.size), Blocks(blocks)


def is_large_enough_to_sum(bags: Bags) -> bool:
    """Whether a sequence lookup's output is large and wide enough to keep its gradient as a sum per id."""
    size = bags.segments.size
    if size < (MIN_SUMMED_ON_CPU if bags.ids.is_cpu else MIN_SUMMED_ON_ACCELERATOR):
        return False
    return bool(size >= MIN_SUMMED_WIDTH * bags.segments.array[:, BAGS].sum())


class DistinctRows(NamedTuple):
    """The distinct ids of a single-process sequence lookup, by which backward sums the output's gradient.

    An accelerator finds them before the lookup, so their count reaches the host long before backward needs it
    to allocate the sums. A CUDA graph cannot read that count, and allocates for the worst case.
    """

    mask: int  # of the tables whose ids these are
    bags: Bags  # the lookup's, with those tables' segments alone
    found: Unique  # a dynamic table's ids are positions in `bags`
    bounds: Download | None  # of `found`; None in a CUDA graph and in its warm-ups

    @classmethod
    def find(cls, tables: TableSet, bags: Bags, mask: int) -> "DistinctRows":
        """Finds the distinct ids of the tables in the bit `mask`, and starts downloading their counts."""
        bags = bags._replace(segments=tables.segments_of(bags.segments, mask))
        found = tables.distinct_ids(bags)
        in_graph = len(bags.segments.array) == 1 and (tables.in_captured_step or is_capturing(tables.device))
        return cls(mask, bags, found, None if in_graph else Download(found.bounds))

    def are_worth_summing(self) -> bool:
        """Whether summing the gradient by id beats a copy: on a GPU always, on a CPU if ids repeat."""
        if not self.bags.ids.is_cpu:
            return True
        return int(self.found.bounds[-1]) <= MAX_DISTINCT_ON_CPU * self.bags.segments.array[:, BAGS].sum()

    def sum_gradient(self, tables: TableSet, grad: OutputGradient) -> Gradient:
        """Sums `grad` by id, and returns a `Gradient` in which each id occurs once."""
        widths = tables.descriptors.widths
        limits = tuple(len(each.rows) if each.index is None else 2**62 for each in tables.shards)
        segments = self.bags.segments.plan(_worst_case_segments, limits, widths.tobytes())
        if self.bounds is not None:
            segments = one_id_segments(np.diff(self.bounds.wait()), widths, segments.room)
        counts = segments.array[:, BAGS]
        ids, offsets = self.found.ids[: segments.bag_count], one_id_offsets(segments.bag_count, tables.device)
        if self.bounds is None:  # each spare sum gets the id -1, and an empty bag
            count = self.found.bounds[-1]
            ids, offsets = torch.where(offsets[:-1] < count, ids, -1), torch.minimum(offsets, count)
        sums = scratch(segments.size, torch.float32, tables.device)
        numbered = self.bags._replace(ids=self.found.inverse)
        sum_by_row(TableShapes(counts, widths), numbered, as_contiguous_list(grad), sums, self.found.runs)

        spans = None if self.bounds is None else consecutive_spans(counts)
        if tables.dynamic is not None:
            parts = zip(tables.shards, ids.split_with_sizes(counts.tolist()), strict=True)
            ids = torch.cat([part if shard.index is None else self.bags.ids[part] for shard, part in parts])
        bags = Bags(ids, offsets, None, segments, self.bags.backend)
        # The update finds the rows of dynamic and cached tables again, now once for each id.
        is_sorted = tables.dynamic is None and not tables.cached
        runs = sort_runs(bags, tables.descriptors, distinct=True) if is_sorted and len(ids) else None
        return tables.part_of(Gradient(tables.all, bags, sums, spans=spans, runs=runs), self.mask)


def _worst_case_segments(segments: Segments, max_ids_per_shard: tuple[int, ...], widths: bytes) -> Segments:
    """Returns one-id segments with room for the most distinct ids that a batch of this size can have.

    `widths` is the shards' int64 array of widths, as bytes so that it can be a cache key.
    """
    ids = np.bincount(segments.array[:, TABLE], segments.array[:, BAGS], len(max_ids_per_shard)).astype(
        np.int64
    )
    return one_id_segments(np.minimum(ids, max_ids_per_shard), np.frombuffer(widths, np.int64))
