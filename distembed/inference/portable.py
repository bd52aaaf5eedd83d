"""Quantised lookups in torch's own ops, so that their trace loads and compiles with torch alone.

The number of ops follows the formats and widths, not the tables. Ids and lengths are made safe before they
index anything, since a compiler may run a lookup before the check on them.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from typing import Any, cast

import torch
from torch import Tensor, nn

from distembed.inference._torch import constant
from distembed.inference.collection import (
    InferenceCollection,
    Output,
    QuantizedCollection,
    TracedBatch,
    assert_none,
    moved,
    widened,
)
from distembed.inference.lookups import FeatureBlock
from distembed.inference.packed_tables import PackedShard, PackedTables
from distembed.inference.portable_rows import ArrayRemap, Matrix, SortedRemap, runs
from distembed.jagged import KeyedJaggedTensor
from distembed.tables import TableConfig
from distembed_kernels.packed import FORMAT, WIDTH
from distembed_kernels.panels import Layout
from distembed_kernels.shared_linear import reference, shared_linear
from distembed_kernels.shared_lookup import shared_lookup

_NAMED_TABLES = 30  # in an error message
_MOST_JOINED_BLOCKS = 128

ById = Callable[[Sequence[int]], Tensor]  # spreads a value for each block over the block's ids
MatrixRows = list[tuple[Matrix, Tensor]]  # a lookup's matrices, each with the ids' rows in it


def portable_copies(
    collections: Mapping[nn.Module, QuantizedCollection], for_onnx: bool
) -> dict[nn.Module, nn.Module]:
    """Each collection's replacement. Tied tables stay stored once."""
    stores = {
        packed: _Store(packed, for_onnx)
        for packed in {packed for each in collections.values() for packed in each.lookups.packed_tables}
    }
    return {old: PortableCollection(new, stores, for_onnx) for old, new in collections.items()}


class _Store:
    """A `PackedTables` as matrices, by shard and block."""

    def __init__(self, packed: PackedTables, for_onnx: bool) -> None:
        self.remap: ArrayRemap | SortedRemap | None = None
        if packed.remap is not None:
            self.remap = SortedRemap(packed) if packed.remap.hashed else ArrayRemap(packed)
        self.matrices: dict[tuple[PackedShard, int], Matrix] = {}
        for shard in (shard for group in packed.groups for shard in group.shards):
            alike = defaultdict(list)
            for block, line in enumerate(shard.block_table):
                alike[line[FORMAT], line[WIDTH]].append(block)
            for blocks in alike.values():
                matrix = Matrix(shard, blocks, for_onnx)
                self.matrices |= {(shard, block): matrix for block in blocks}


class _Lookup(nn.Module):
    """Reads one matrix, or one on each device that has a range of its tables' rows."""

    def __init__(self, matrices: Sequence[Matrix], remap: ArrayRemap | SortedRemap | None) -> None:
        super().__init__()
        self.matrices, self.remap = nn.ModuleList(matrices), remap
        self.blocks: list[FeatureBlock] = []
        self.holds_every_row = remap is None and len(matrices) == 1

    def first_row(self, block: FeatureBlock) -> int:
        """What to add to the block's ids before `forward`: its place in the matrix, if no more is needed."""
        return cast(Matrix, self.matrices[0]).places[block.block][2] if self.holds_every_row else 0

    def rows(
        self, blocks: Sequence[FeatureBlock], tables: Sequence[str], ids: Tensor, by_id: ById
    ) -> Iterator[tuple[Matrix, Tensor]]:
        """Each matrix, and the ids' rows in it. An id that it lacks gets its row of zeros."""
        first_rows = [0] * len(blocks)
        if self.remap is not None:
            ids = self.remap(ids, by_id([self.remap.tags[name] for name in tables]))
            first_rows = [self.remap.first_rows[name] for name in tables]
        for matrix in cast(Sequence[Matrix], self.matrices):
            if self.holds_every_row:
                yield matrix, ids
                continue
            firsts, sizes, starts = zip(*(matrix.places[block.block] for block in blocks), strict=True)
            local = ids - by_id([a + b for a, b in zip(first_rows, firsts, strict=True)])
            held = (local >= 0) & (local < by_id(sizes))
            yield matrix, torch.where(held, local + by_id(starts), matrix.zero_row)


class _Reads:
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
        if blocks[1:] or not in_order:
            lookups = self.per_block([number for number, each in enumerate(blocks) for _ in each])
            self.totals = starts.new_zeros(len(blocks)).scatter_add(0, lookups, self.counts).tolist()
            for total in self.totals:
                torch._check(total >= 0)
        total = sum(self.totals[1:], self.totals[0])
        if (blocks[1:] or not in_order) and not for_onnx:
            self._block_of_id = torch.repeat_interleave(self.counts, output_size=total)
        else:  # ONNX lacks that op, and it trusts the counts to add up
            self._block_of_id = runs(starts, total)
        if blocks[1:] or not in_order:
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


def _outside(configs: Sequence[TableConfig]) -> str:
    fixed = (config for config in configs if not config.dynamic)
    limits = list(dict.fromkeys(f"{config.num_embeddings} in {config.name!r}" for config in fixed))
    named = ", ".join(limits[:_NAMED_TABLES]) + (" and so on" if limits[_NAMED_TABLES:] else "")
    return f"an id is outside its table, expected 0 <= id < {named}"


class PortableCollection(InferenceCollection):
    def __init__(
        self, collection: QuantizedCollection, stores: Mapping[PackedTables, _Store], for_onnx: bool
    ) -> None:
        super().__init__(collection, collection.device)
        self._for_onnx = for_onnx
        lookups: dict[tuple[Matrix, ...], _Lookup] = {}
        for group in collection.lookups.groups:
            store = stores[collection.lookups.packed_tables[group.packed]]
            for block in group.blocks:
                matrices = tuple(store.matrices[shard, block.block] for shard in group.shards)
                lookups.setdefault(matrices, _Lookup(matrices, store.remap)).blocks.append(block)
        self.lookups = nn.ModuleList(lookups.values())

    def forward(self, features: KeyedJaggedTensor) -> Output:
        batch = self._read_traced(features)
        blocks = [
            sorted(lookup.blocks, key=lambda block: batch.keys[block.feature])
            for lookup in cast(Sequence[_Lookup], self.lookups)
        ]
        reads = _Reads(batch, blocks, self._for_onnx)
        rows = self._rows(reads, blocks)
        if self.pooled:
            pooled = self._pool(reads, blocks, rows)
            return self._keyed(_side_by_side(blocks, pooled, reads.lengths.shape[1]))
        pieces: list[tuple[FeatureBlock, Tensor]] = []
        for some, matrices, counts in zip(blocks, rows, reads.split_bags(reads.counts, 1), strict=True):
            parts = [moved(matrix.read(here), self.device) for matrix, here in matrices]
            pieces += zip(some, sum(parts[1:], parts[0]).split(counts.tolist()), strict=True)
        by_feature = groupby(sorted(pieces, key=lambda piece: piece[0]), lambda piece: piece[0].feature)
        outputs = [_joined([rows for _, rows in each]) for _, each in by_feature]
        by_key = batch.ids.split(batch.safe_lengths.sum(1).tolist()) if self._need_indices else ()
        named = [by_key[key] for key in batch.keys] if by_key else []
        lengths = batch.lengths.view(batch.safe_lengths.shape)
        return self._jagged(outputs, [lengths[key] for key in batch.keys], named)

    def _table(self, block: FeatureBlock) -> TableConfig:
        return self.configs[self._spec.features[block.feature].table]

    def _rows(self, reads: _Reads, blocks: Sequence[Sequence[FeatureBlock]]) -> list[MatrixRows]:
        """Checks the ids, and finds their rows for each lookup."""
        lookups = cast(Sequence[_Lookup], self.lookups)
        configs = [self._table(block) for each in blocks for block in each]
        ids, bad = widened(reads.ids), None
        if not all(config.dynamic for config in configs):
            lowest = reads.by_id([-(2**63) if each.dynamic else 0 for each in configs])
            highest = reads.by_id(
                [2**63 - 1 if each.dynamic else each.num_embeddings - 1 for each in configs]
            )
            given, ids = ids, ids.clamp(lowest, highest)
            bad = ids != given
            if self.out_of_range == "raise":
                assert_none(bad.sum(), _outside(configs))
                bad = None
            first_rows = [
                each.first_row(block) for each, some in zip(lookups, blocks, strict=True) for block in some
            ]
            if any(first_rows):
                ids = ids.add_(reads.by_id(first_rows))

        found: list[MatrixRows] = []
        for number, (some, skipped) in enumerate(
            zip(reads.split_ids(ids), reads.split_ids(bad), strict=True)
        ):
            found.append([])
            tables = [self._table(block).name for block in blocks[number]]
            for matrix, rows in lookups[number].rows(blocks[number], tables, some, reads.by_id_of(number)):
                rows = rows if skipped is None else torch.where(skipped, matrix.zero_row, rows)
                found[-1].append((matrix, moved(rows, matrix.codes.device)))
        return found

    def _pool(
        self, reads: _Reads, blocks: Sequence[Sequence[FeatureBlock]], rows: Sequence[MatrixRows]
    ) -> list[Tensor]:
        """Each lookup's pooled rows, `[blocks × batch, width]`."""
        lengths, batch = reads.lengths.flatten(), reads.lengths.shape[1]
        all_starts = reads.split_bags(lengths.cumsum(0) - lengths, batch)
        all_lengths = reads.split_bags(lengths, batch) if self._for_onnx else [None] * len(blocks)
        means = [[block.mean] for each in blocks for block in each]
        divisors: Sequence[Tensor] = ()
        if [1] in means:
            counted = (reads.lengths * reads.per_block(means)).clamp(min=1)
            divisors = reads.split_bags(counted.view(lengths.shape[0], 1), batch)
        pooled = []
        for number, weights in enumerate(reads.split_ids(reads.weights)):
            starts = all_starts[number] - sum(reads.totals[:number]) if number else all_starts[0]
            bags = starts, all_lengths[number], weights
            parts = [
                moved(matrix.pool(here, *(moved(each, here.device) for each in bags)), self.device)
                for matrix, here in rows[number]
            ]
            sums = sum(parts[1:], parts[0])
            pooled.append(sums.div_(divisors[number]) if any(each.mean for each in blocks[number]) else sums)
        return pooled


def _side_by_side(blocks: Sequence[Sequence[FeatureBlock]], pooled: Sequence[Tensor], batch: int) -> Tensor:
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


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts), 1) if parts[1:] else parts[0]


def _shared_lookup(packed: Tensor, ids: Tensor, *fields: Any) -> Tensor:
    layout = Layout(*fields)
    safe = ids.clamp(0, layout.rows - 1)
    assert_none((safe != ids).sum(), f"an id of the shared embedding is outside 0 to {layout.rows - 1}")
    return layout.decode(packed, safe)


def _shared_linear(packed: Tensor, x: Tensor, *fields: Any) -> Tensor:
    return reference.product(packed, x, Layout(*fields))


DECOMPOSITIONS = {shared_lookup: _shared_lookup, shared_linear: _shared_linear}
