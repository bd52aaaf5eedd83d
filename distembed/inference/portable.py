"""Quantised lookups in torch's own ops, so that their trace loads and compiles with torch alone.

The number of ops follows the formats and widths, not the tables. Ids and lengths are made safe before they
index anything, since a compiler may run a lookup before the check on them.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, cast

import torch
from torch import Tensor, nn

from distembed.inference.collection import (
    InferenceCollection,
    Output,
    QuantizedCollection,
    assert_none,
    moved,
    widened,
)
from distembed.inference.lookups import FeatureBlock
from distembed.inference.packed_tables import PackedShard, PackedTables
from distembed.inference.portable_order import ById, OrderedBatch, side_by_side
from distembed.inference.portable_rows import ArrayRemap, Matrix, SortedRemap
from distembed.jagged import KeyedJaggedTensor
from distembed.tables import TableConfig
from distembed_kernels.packed import FORMAT, WIDTH
from distembed_kernels.panels import Layout
from distembed_kernels.shared_linear import reference, shared_linear
from distembed_kernels.shared_lookup import shared_lookup

_NAMED_TABLES = 30  # in an error message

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
        """What to add to the block's ids before `rows`: its place in the matrix, if no more is needed."""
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
        reads = OrderedBatch(batch, blocks, self._for_onnx)
        rows = self._rows(reads, blocks)
        if self.pooled:
            pooled = self._pool(reads, blocks, rows)
            return self._keyed(side_by_side(blocks, pooled, reads.lengths.shape[1]))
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

    def _rows(self, reads: OrderedBatch, blocks: Sequence[Sequence[FeatureBlock]]) -> list[MatrixRows]:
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
        self, reads: OrderedBatch, blocks: Sequence[Sequence[FeatureBlock]], rows: Sequence[MatrixRows]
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
