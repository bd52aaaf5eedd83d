"""Rows on their way back: where each lane's output lies, and how the pieces add up. No ranks.

Every stage is a linear map given by blocks, so the backward pass is the same blocks read the other way.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from distembed.engine.arrays import edges, lines
from distembed.engine.batch import Batch
from distembed.engine.layout import REDUCED, Layout
from distembed.engine.route import Request
from distembed.engine.vbe import generate_vbe_metadata
from distembed_kernels import blocks as columns
from distembed_kernels.blocks import sum_blocks
from distembed_kernels.segments import FIRST_BAG, MEAN, START, STRIDE


@dataclass
class Blocks:
    """See `distembed_kernels.blocks`."""

    lines: Tensor

    @classmethod
    def of(cls, *values: np.ndarray | int) -> "Blocks":
        table = lines(*values).numpy()
        return cls(torch.from_numpy(table[table[:, columns.ROWS] > 0]))

    def apply(self, source: Tensor, target: Tensor, offsets: Tensor | None = None) -> None:
        if len(self.lines):
            sum_blocks(source, target, self.lines, offsets)

    @cached_property
    def adjoint(self) -> "Blocks":
        swapped = [columns.TARGET, columns.TARGET_STRIDE, columns.SOURCE, columns.SOURCE_STRIDE]
        kept = [columns.ROWS, columns.WIDTH, columns.MEAN_BAG]
        return Blocks(torch.from_numpy(self.lines.numpy().take(swapped + kept, 1)))


class Reply:
    """The owner's output: what goes to each requester, and after that what goes to each relay."""

    def __init__(self, layout: Layout, counts: np.ndarray) -> None:
        """`counts` is by [requester, slot]."""
        own, reduced = layout.own, layout.own.kind == REDUCED
        direct = generate_vbe_metadata(counts.T, own.width * ~reduced)
        self.starts = direct.output_edges[:-1].reshape(counts.shape)
        self.to_requesters = np.diff(direct.output_edges[np.arange(layout.world + 1) * len(own)])
        self.split = self.size = direct.output_size
        if not layout.reduces:
            return
        by_relay = layout.relay_of.argsort(kind="stable")
        onward = generate_vbe_metadata(counts[by_relay].T, own.width * reduced)
        onward_starts = onward.output_edges[:-1].reshape(counts.shape)[by_relay.argsort()]
        self.to_relays = _per_rank(layout.relay_of, counts @ (own.width * reduced), layout.world)

        rows, width = counts[layout.relayed_for, layout.relayed_slot], own.width[layout.relayed_slot]
        source, target = edges(rows * width)[:-1], self.starts[layout.relayed_for, layout.relayed_slot]
        self.from_owners = _per_rank(layout.relayed_from, rows * width, layout.world)
        order = target.argsort(kind="stable")
        self.relayed = Blocks.of(
            source[order], width[order], target[order], width[order], rows[order], width[order], -1
        )
        self.starts = np.where(reduced, self.split + onward_starts, self.starts)
        self.size += onward.output_size


class Merge:
    """The requester's side: partial sums go to the batch's output, and rows to one matrix per table."""

    def __init__(self, layout: Layout, batch: Batch, request: Request) -> None:
        lanes, counts = layout.lanes, request.counts
        arrival = edges((counts * lanes.width * (lanes.kind != REDUCED))[layout.order])
        self.from_owners, self.size = np.diff(arrival[layout.rank_edges]), int(arrival[-1])
        source = np.empty_like(counts)
        source[layout.order] = arrival[:-1]

        index = layout.pooled
        feature, width = batch.bags.segments.numpy()[lanes.reader[index]].T, lanes.width[index]
        target = feature[START] + lanes.column[index]
        mean_bag = np.where(feature[MEAN], feature[FIRST_BAG], -1)  # the whole bag's length, after merging
        self.sums = Blocks.of(
            source[index],
            width,
            target,
            feature[STRIDE],
            counts[index],
            width,
            mean_bag,
        )
        if request.gathered is None:
            return
        fans, widths = layout.row_fans, np.array(batch.spec.widths)
        rows, table, width = counts[fans.index], fans.lanes.table, fans.lanes.width
        table_edges, row_edges = edges(request.rows_per_table * widths), edges(rows)
        first_row = row_edges[:-1] - row_edges[fans.first].repeat(fans.pieces)
        target = table_edges[table] + first_row * widths[table] + fans.lanes.column
        self.rows = Blocks.of(source[fans.index], width, target, widths[table], rows, width, -1)
        self.rows_size = int(table_edges[-1])


def _per_rank(ranks: np.ndarray, sizes: np.ndarray, world: int) -> np.ndarray:
    totals = np.zeros(world, np.int64)
    np.add.at(totals, ranks, sizes)
    return totals
