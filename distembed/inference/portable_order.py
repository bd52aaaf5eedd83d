"""Sorts a traced batch's ids by the matrix that holds their rows, and puts the results back in order.

A lookup reads one format and width. A block is one feature's share of a table's columns.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from distembed.inference._torch import constant
from distembed.inference.collection import TracedBatch
from distembed.inference.lookups import FeatureBlock
from distembed.inference.portable_rows import runs

_MOST_JOINED_BLOCKS = 128

ById = Callable[[Sequence[int]], Tensor]  # spreads a value for each block over the block's ids


class OrderedBatch:
    """A batch's ids in the order in which they are read: lookup by lookup, and block by block in each.

    All lookups share this work, since at a small batch size each op costs more than its arithmetic.
    """

    def __init__(self, batch: TracedBatch, blocks: Sequence[Sequence[FeatureBlock]], for_onnx: bool) -> None:
        self.ids, self.weights, self.lengths = batch.ids, batch.weights, batch.safe_lengths
        self._device, self._blocks_per_lookup = self.ids.device, [len(each) for each in blocks]
        keys = [batch.keys[block.feature] for each in blocks for block in each]
        self.counts = by_key = self.lengths.sum(1)
        starts = key_starts = by_key.cumsum(0) - by_key
        in_order = keys == list(range(self.lengths.shape[0]))
        if not in_order:
            chosen = self.per_block(keys)
            self.lengths, self.counts = self.lengths.index_select(0, chosen), by_key.index_select(0, chosen)
            starts = self.counts.cumsum(0) - self.counts
        self.totals: list[Any] = [self.ids.shape[0]]  # by lookup
        as_given = in_order and len(blocks) == 1
        if not as_given:
            lookups = self.per_block([number for number, each in enumerate(blocks) for _ in each])
            self.totals = starts.new_zeros(len(blocks)).scatter_add(0, lookups, self.counts).tolist()
            for total in self.totals:
                torch._check(total >= 0)
        total = sum(self.totals[1:], self.totals[0])
        if as_given or for_onnx:  # the faster op is unsafe unless the counts add up, and ONNX lacks it
            self._block_of_id = runs(starts, total)
        else:
            self._block_of_id = torch.repeat_interleave(self.counts, output_size=total)
        if not as_given:
            sources = torch.arange(total, device=self._device)
            if not in_order:
                moves = key_starts.index_select(0, chosen) - starts
                sources = sources.add_(moves.index_select(0, self._block_of_id))
            self.ids = self.ids.index_select(0, sources)
            self.weights = None if self.weights is None else self.weights.index_select(0, sources)

    def per_block(self, values: Sequence[Any]) -> Tensor:
        return constant(values, self._device)

    def by_id(self, values: Sequence[int]) -> Tensor:
        """Each id's block's value, or just that value if all have the same."""
        if len(set(values)) == 1:
            return self.per_block(values[:1])
        return self.per_block(values).index_select(0, self._block_of_id)

    def by_id_of(self, lookup: int) -> ById:
        """`by_id` for the blocks and ids of one lookup."""
        before = sum(self._blocks_per_lookup[:lookup])

        def by_id(values: Sequence[int]) -> Tensor:
            if len(set(values)) == 1:
                return self.per_block(values[:1])
            blocks = self.split_ids(self._block_of_id)[lookup]
            return self.per_block([0] * before + list(values)).index_select(0, blocks)

        return by_id

    def split_ids(self, values: Any) -> Sequence[Any]:
        """Cuts `[ids]` by lookup."""
        if values is None or len(self.totals) == 1:
            return [values] * len(self.totals)
        return values.split(self.totals)

    def split_bags(self, values: Tensor, per_block: int) -> Sequence[Tensor]:
        """Cuts `[blocks × per_block, ...]` by lookup."""
        sizes = [count * per_block for count in self._blocks_per_lookup]
        return values.split(sizes) if sizes[1:] else [values]


def side_by_side(blocks: Sequence[Sequence[FeatureBlock]], pooled: Sequence[Tensor], batch: int) -> Tensor:
    """From each lookup's `[blocks × batch, width]` to `[batch, Σ widths]`, in the features' order."""
    every_block, device = [block for each in blocks for block in each], pooled[0].device
    order = sorted(range(len(every_block)), key=every_block.__getitem__)
    if len(pooled) > 1 and len(order) <= _MOST_JOINED_BLOCKS:  # one copy, but a node for each block
        matrices = [
            matrix
            for each, some in zip(pooled, blocks, strict=True)
            for matrix in each.split([batch] * len(some))
        ]
        return torch.cat([matrices[position] for position in order], 1)

    def by_sample(values: Tensor, positions: Sequence[int]) -> Tensor:
        # A transposed view would tie the trace to batches of more than one sample.
        bags = torch.arange(batch, device=device)[:, None] + constant(positions, device) * batch
        rows = values.index_select(0, bags.flatten())
        return rows.view(batch, len(positions) * values.shape[1])

    if len(pooled) == 1:
        return by_sample(pooled[0], order)
    values = torch.cat(
        [by_sample(each, range(len(some))) for each, some in zip(pooled, blocks, strict=True)], 1
    )
    run = math.gcd(*(block.width for block in every_block))  # columns that always stay together
    firsts = list(accumulate((block.width // run for block in every_block), initial=0))
    moves = [each for position in order for each in range(firsts[position], firsts[position + 1])]
    values = values.view(batch, len(moves), run).index_select(1, constant(moves, device))
    return values.view(batch, len(moves) * run)
