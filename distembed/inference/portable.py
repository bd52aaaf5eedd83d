"""Quantised lookups in torch's own ops, so that their trace loads and compiles with torch alone.

The number of ops follows the formats and widths, not the tables. Ids and lengths are made safe before they
index anything, since a compiler may run a lookup before the check on them.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from distembed.inference.collection import InferenceCollection, Output, QuantizedCollection, assert_none
from distembed.inference.lookups import FeatureBlock, FlatBags
from distembed.inference.packed_tables import PackedShard, PackedTables
from distembed.inference.portable_rows import ArrayRemap, Matrix, SortedRemap, runs
from distembed.jagged import KeyedJaggedTensor
from distembed.lookup.spec import Spec
from distembed.tables import TableConfig
from distembed_kernels.packed import FORMAT, WIDTH
from distembed_kernels.panels import Layout
from distembed_kernels.shared_linear import reference, shared_linear
from distembed_kernels.shared_lookup import shared_lookup

_NAMED_TABLES = 30  # in an error message


def portable_copies(
    collections: Mapping[nn.Module, QuantizedCollection], for_onnx: bool
) -> dict[nn.Module, nn.Module]:
    """Each collection's replacement. Tied tables stay stored once."""
    stores = {
        packed: _Store(packed, for_onnx)
        for packed in {packed for each in collections.values() for packed in each.lookups.packed_tables}
    }
    return {old: PortableCollection(new, stores) for old, new in collections.items()}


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

    def forward(
        self,
        bags: FlatBags,
        lengths: Tensor,
        keys: Sequence[int],
        spec: Spec,
        tables: Sequence[TableConfig],
        skip: bool,
    ) -> tuple[list[FeatureBlock], Tensor, Tensor]:
        """The blocks in the order read, their number of ids, and their rows: [batch, Σ widths] if
        pooled, else [ids, width]. `keys` and `tables` are by feature."""
        blocks = sorted(self.blocks, key=lambda block: keys[block.feature])
        read = [keys[block.feature] for block in blocks]
        ids, offsets, weights = bags

        def by_block(values: Sequence[int]) -> Tensor:
            return torch.tensor(values, device=ids.device)

        if read == list(range(lengths.shape[0])):
            counts = lengths.sum(1)
            block_of = runs(counts.cumsum(0) - counts, ids.shape[0])
        else:
            by_key, chosen = lengths.sum(1), by_block(read)
            lengths, counts = lengths.index_select(0, chosen), by_key.index_select(0, chosen)
            # Not `F.pad`: compiled, it reads from an empty batch's null pointer.
            offsets = torch.cat([offsets.new_zeros(1), lengths.flatten().cumsum(0)])
            total = counts.sum().item()
            torch._check(total >= 0)
            starts = counts.cumsum(0) - counts
            block_of = runs(starts, total)  # type: ignore[arg-type]
            moves = (by_key.cumsum(0) - by_key).index_select(0, chosen) - starts
            sources = torch.arange(total, device=ids.device) + moves.index_select(0, block_of)
            ids = ids.index_select(0, sources)
            weights = None if weights is None else weights.index_select(0, sources)

        def by_id(values: Sequence[int]) -> Tensor:
            return (
                by_block(values).index_select(0, block_of) if len(set(values)) > 1 else by_block(values[:1])
            )

        configs, rows = [tables[block.feature] for block in blocks], ids.long()
        if not configs[0].dynamic:
            given, rows = (
                rows,
                rows.clamp(min=0).minimum(by_id([each.num_embeddings - 1 for each in configs])),
            )
            if not skip:
                assert_none((rows != given).sum(), _outside(configs))
        first_rows, clamped = [0] * len(blocks), rows
        if self.remap is not None:
            rows = self.remap(rows, by_id([self.remap.tags[each.name] for each in configs]))
            first_rows = [self.remap.first_rows[each.name] for each in configs]

        parts = []
        for matrix in self.matrices:
            assert isinstance(matrix, Matrix)
            firsts, sizes, starts_here = zip(*(matrix.places[block.block] for block in blocks), strict=True)
            if self.remap is None and len(self.matrices) == 1:
                here = rows + by_id(starts_here)
            else:
                local = rows - by_id([a + b for a, b in zip(first_rows, firsts, strict=True)])
                held = (local >= 0) & (local < by_id(sizes))
                here = torch.where(held, local + by_id(starts_here), matrix.zero_row)
            if skip and not configs[0].dynamic:
                here = torch.where(clamped == given, here, matrix.zero_row)
            here, *rest = (_on(matrix.codes.device, each) for each in (here, offsets, weights))
            parts.append(_on(ids.device, matrix.pool(here, *rest) if spec.pooled else matrix.read(here)))
        values = sum(parts[1:], parts[0])
        if spec.pooled:
            if any(block.mean for block in blocks):
                divisors = lengths * by_block([block.mean for block in blocks])[:, None]
                values = values / divisors.flatten().clamp(min=1)[:, None]
            # A transposed view would tie the trace to batches of more than one sample.
            batch = lengths.shape[1]
            bags_by_sample = torch.arange(batch, device=ids.device)[:, None] + batch * torch.arange(
                len(blocks), device=ids.device
            )
            values = values.index_select(0, bags_by_sample.flatten())
            values = values.view(batch, len(blocks) * blocks[0].width)
        return blocks, counts, values


def _on(device: torch.device, tensor: Any) -> Any:
    """Leaves no node in the graph where there is nothing to move."""
    return tensor if tensor is None or tensor.device == device else tensor.to(device)


def _outside(configs: Sequence[TableConfig]) -> str:
    limits = list(dict.fromkeys(f"{config.num_embeddings} in {config.name!r}" for config in configs))
    named = ", ".join(limits[:_NAMED_TABLES]) + (" and so on" if limits[_NAMED_TABLES:] else "")
    return f"an id is outside its table, expected 0 <= id < {named}"


class PortableCollection(InferenceCollection):
    def __init__(self, collection: QuantizedCollection, stores: Mapping[PackedTables, _Store]) -> None:
        super().__init__(collection, collection.device)
        lookups: dict[tuple[Matrix, ...], _Lookup] = {}
        for group in collection.lookups.groups:
            store = stores[collection.lookups.packed_tables[group.packed]]
            for block in group.blocks:
                matrices = tuple(store.matrices[shard, block.block] for shard in group.shards)
                lookups.setdefault(matrices, _Lookup(matrices, store.remap)).blocks.append(block)
        self.lookups = nn.ModuleList(lookups.values())

    def forward(self, features: KeyedJaggedTensor) -> Output:
        (ids, _, weights), lengths, keys = self._read_traced(features)
        # Whatever the lengths, these offsets ascend from 0 to the number of ids.
        ends = lengths.long().clamp(0, ids.shape[0]).flatten().cumsum(0).clamp(max=ids.shape[0])
        offsets = torch.cat([torch.cat([ends.new_zeros(1), ends])[:-1], ends.new_full((1,), ids.shape[0])])
        sizes = (offsets[1:] - offsets[:-1]).view(lengths.shape)
        tables = [self.configs[feature.table] for feature in self._spec.features]
        bags = FlatBags(ids, offsets, weights)
        results = [
            lookup(bags, sizes, keys, self._spec, tables, self.out_of_range == "skip")
            for lookup in self.lookups
        ]
        if self.pooled:
            return self._keyed(self._side_by_side(results))
        pieces = [
            each
            for blocks, counts, rows in results
            for each in zip(blocks, rows.split(counts.tolist()), strict=True)
        ]
        by_feature = groupby(sorted(pieces, key=lambda piece: piece[0]), lambda piece: piece[0].feature)
        outputs = [_joined([rows for _, rows in each]) for _, each in by_feature]
        by_key = ids.split(sizes.sum(1).tolist()) if self._need_indices else ()
        named = [by_key[key] for key in keys] if by_key else []
        return self._jagged(outputs, [lengths[key] for key in keys], named)

    def _side_by_side(self, results: Sequence[tuple[list[FeatureBlock], Tensor, Tensor]]) -> Tensor:
        values = _joined([rows for _, _, rows in results])
        columns = [
            (block.feature, block.column + column)
            for blocks, _, _ in results
            for block in blocks
            for column in range(block.width)
        ]
        order = sorted(range(len(columns)), key=columns.__getitem__)
        if order == list(range(len(order))):
            return values
        return values.index_select(1, torch.tensor(order, device=values.device))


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
