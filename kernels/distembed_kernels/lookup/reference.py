"""The ops of `lookup` in plain torch."""

from torch import Tensor

from distembed_kernels.segments import BAD_IDS, Bags, block, walk_segments
from distembed_kernels.tables import Tables


def lookup(tables: Tables, bags: Bags, out: Tensor, faults: Tensor | None) -> None:
    """Implements `lookup` in torch: writes each bag's pooled rows to `out`, and counts bad ids."""
    ids, offsets, weights, segments, _ = bags
    sums = out.zero_().float()
    for segment, position, bag, factor, bad in walk_segments(
        ids, offsets, segments.array, tables.rows.tolist()
    ):
        table, _, count, start, stride, _ = segment
        rows = tables[table].weight[ids[position]].float()
        scale = factor if weights is None else factor * weights[position]
        block(sums, start, stride, count, rows.shape[1]).index_add_(0, bag, rows * scale[:, None])
        if faults is not None:
            faults[BAD_IDS] += bad
    out.copy_(sums)
