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


def as_floats(grad: OutputGradient) -> Tensor:
    """Returns the gradient as one contiguous float32 tensor, which may be `grad` itself."""
    if not isinstance(grad, Tensor):
        grad = torch.cat(list(grad))
    return grad if grad.dtype == torch.float32 and grad.is_contiguous() else _contiguous(grad, torch.float32)


def as_parts(grad: OutputGradient) -> list[Tensor]:
    """Returns the gradient as a list of contiguous tensors in its own dtype, as `sum_by_row` takes it."""
    parts = [grad] if isinstance(grad, Tensor) else grad
    return [each if each.is_contiguous() else _contiguous(each, each.dtype) for each in parts]


def _contiguous(grad: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a contiguous copy of `grad` in `dtype`."""
    return allocate(grad.shape, dtype, grad.device).copy_(grad)


def copy_gradient(batch: Batch, grad: OutputGradient, runs: "Runs | None") -> tuple[Bags, Tensor]:
    """Returns the batch's bags, and a float32 copy of `grad` in the layout that they describe.

    If a CPU's update will read each row many times, the copy is laid out feature by feature: strided rows
    would crowd into a few sets of the cache.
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
    segments, blocks = bags.segments.plan(_by_feature, batch.spec)
    sum_blocks(as_floats(grad), copy, blocks, None, bags.backend)
    return bags._replace(segments=segments), copy


def _by_feature(segments: Segments, spec: Spec) -> tuple[Segments, Blocks]:
    """Returns segments for a matrix per feature, and the blocks that copy a gradient into that layout."""
    old, new, widths = segments.array, segments.array.copy(), np.array(spec.feature_widths)
    new[:, START], new[:, STRIDE] = prefix_sum(old[:, BAGS] * widths)[:-1], widths
    blocks = int_array(old[:, START], old[:, STRIDE], new[:, START], widths, old[:, BAGS], widths, -1)
    return Segments(new, segments.size), Blocks(blocks)


def is_summed(bags: Bags) -> bool:
    """Whether a sequence lookup may keep its gradient as one sum per distinct row."""
    size = bags.segments.size
    if size < (MIN_SUMMED_ON_CPU if bags.ids.is_cpu else MIN_SUMMED_ON_ACCELERATOR):
        return False
    return bool(size >= MIN_SUMMED_WIDTH * bags.segments.array[:, BAGS].sum())


class DistinctRows(NamedTuple):
    """The distinct ids of a sequence lookup in a world of one.

    An accelerator finds them ahead of the lookup. So their number has reached the host long before backward
    needs it to allocate the sums, and that wait never leaves the device idle. A CUDA graph, which looks
    up one table, cannot read that number. It has room for as many sums as there could be, and pads them.
    """

    mask: int  # of the tables whose ids these are
    bags: Bags  # the lookup's, with those tables' segments alone
    found: Unique  # a dynamic table's ids are positions in `bags`
    bounds: Download | None  # of `found`; None in a CUDA graph and in its warm-ups

    @classmethod
    def find(cls, tables: TableSet, bags: Bags, mask: int) -> "DistinctRows":
        """Finds the distinct ids of the tables of `mask`, and starts to copy their counts to the host."""
        bags = bags._replace(segments=tables.segments_of(bags.segments, mask))
        found = tables.distinct_ids(bags)
        in_graph = len(bags.segments.array) == 1 and (tables.in_captured_step or is_capturing(tables.device))
        return cls(mask, bags, found, None if in_graph else Download(found.bounds))

    def are_worth_summing(self) -> bool:
        """Whether sums beat a copy: on a CPU if ids repeat, and always on a GPU, whose update reuses the
        sort."""
        if not self.bags.ids.is_cpu:
            return True
        return int(self.found.bounds[-1]) <= MAX_DISTINCT_ON_CPU * self.bags.segments.array[:, BAGS].sum()

    def summed(self, tables: TableSet, grad: OutputGradient) -> Gradient:
        """Sums `grad` by id, and returns a `Gradient` in which each id occurs once."""
        widths = tables.descriptors.widths
        limits = tuple(len(each.rows) if each.index is None else 2**62 for each in tables.shards)
        segments = self.bags.segments.plan(_padded_segments, limits, widths.tobytes())
        if self.bounds is not None:
            segments = one_id_segments(np.diff(self.bounds.wait()), widths, segments.room)
        counts = segments.array[:, BAGS]
        ids, offsets = self.found.ids[: segments.bag_count], one_id_offsets(segments.bag_count, tables.device)
        if self.bounds is None:  # each spare sum gets the id -1, and an empty bag
            count = self.found.bounds[-1]
            ids, offsets = torch.where(offsets[:-1] < count, ids, -1), torch.minimum(offsets, count)
        sums = scratch(segments.size, torch.float32, tables.device)
        numbered = self.bags._replace(ids=self.found.inverse)
        sum_by_row(TableShapes(counts, widths), numbered, as_parts(grad), sums, self.found.runs)

        spans = None if self.bounds is None else consecutive_spans(counts)
        if tables.dynamic is not None:
            parts = zip(tables.shards, ids.split_with_sizes(counts.tolist()), strict=True)
            ids = torch.cat([part if shard.index is None else self.bags.ids[part] for shard, part in parts])
        bags = Bags(ids, offsets, None, segments, self.bags.backend)
        # The update finds the rows of dynamic and cached tables again, now once for each id.
        is_sorted = tables.dynamic is None and not tables.cached
        runs = sort_runs(bags, tables.descriptors, distinct=True) if is_sorted and len(ids) else None
        return tables.part_of(Gradient(tables.all, bags, sums, spans=spans, runs=runs), self.mask)


def _padded_segments(segments: Segments, limits: tuple[int, ...], widths: bytes) -> Segments:
    """Returns segments with room for the sums of any batch of this size. Shard `s` can have at most
    `limits[s]` distinct ids, and `widths` are the bytes of an int64 array."""
    ids = np.bincount(segments.array[:, TABLE], segments.array[:, BAGS], len(limits)).astype(np.int64)
    return one_id_segments(np.minimum(ids, limits), np.frombuffer(widths, np.int64))
