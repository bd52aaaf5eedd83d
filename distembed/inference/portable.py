"""Quantised lookups in plain torch ops, so that their trace loads and compiles with torch alone.

Ids are clamped before they index anything, since a compiler may run a lookup before the check on its ids.
"""

from typing import Any

import torch
from torch import Tensor, nn

from distembed.inference.collection import InferenceCollection, Output, QuantizedCollection, assert_none
from distembed.inference.packed_tables import PackedShard
from distembed.jagged import KeyedJaggedTensor
from distembed.tables import TableConfig
from distembed_kernels.packed import FIRST_ROW, FORMAT, ROWS, WIDTH, views
from distembed_kernels.packed.formats import decode
from distembed_kernels.panels import Layout
from distembed_kernels.shared_linear import reference, shared_linear
from distembed_kernels.shared_lookup import shared_lookup


class _PortableTable(nn.Module):
    entries: Tensor | None

    def __init__(self, collection: QuantizedCollection, config: TableConfig) -> None:
        super().__init__()
        packed = next(packed for packed in collection.lookups.packed_tables if config.name in packed.tables)
        self.blocks = packed.blocks_of(config.name)
        self.shards = nn.ModuleList(shard for _, _, shards in self.blocks for shard in shards)
        self.hashed, entries = packed.remap is not None and packed.remap.hashed, None
        if packed.remap is not None:
            maps = packed.remap.maps
            self.start = packed.remap.spans[config.name][0]
            # Probing is a loop that a graph cannot hold, so a search among the kept ids takes its place.
            largest = torch.iinfo(torch.int64).max if config.dynamic else config.num_embeddings - 1
            last = torch.tensor([largest], device="cpu")
            entries = torch.cat([packed.remap.kept(config.name), last]).to(maps) if self.hashed else maps
        self.register_buffer("entries", entries)

    def _rows(self, ids: Tensor) -> Tensor:
        if self.entries is None:
            return ids
        if not self.hashed:
            return self.entries[ids + self.start].long()
        rows = torch.searchsorted(self.entries, ids.to(self.entries.dtype))
        return torch.where(self.entries[rows] == ids, rows, -1)  # the extra last entry is past every shard

    def forward(self, ids: Tensor) -> Tensor:
        """[ids, width]; zeros for ids that have no row."""
        rows, blocks = self._rows(ids), []
        for _, position, shards in self.blocks:
            first, *others = (_gather(shard, position, rows).to(ids.device) for shard in shards)
            blocks.append(sum(others, first))
        return torch.cat(blocks, 1) if blocks[1:] else blocks[0]


def _gather(shard: PackedShard, position: int, rows: Tensor) -> Tensor:
    block = shard.block_table[position]
    if block[ROWS] == 0:
        return rows.new_zeros(rows.shape[0], block[WIDTH], dtype=torch.float32)
    wanted = rows.to(shard.data.device) - block[FIRST_ROW]
    held = wanted.clamp(0, block[ROWS] - 1)
    stored, scales = views(shard.data, block)
    values = decode(stored[held], None if scales is None else scales[held], block[FORMAT], block[WIDTH])
    return torch.where((held == wanted)[:, None], values, 0.0)


class PortableCollection(InferenceCollection):
    def __init__(self, collection: QuantizedCollection) -> None:
        super().__init__(collection, collection.device)
        self.tables = nn.ModuleList(_PortableTable(collection, config) for config in self.configs)

    def forward(self, features: KeyedJaggedTensor) -> Output:
        (ids, offsets, weights), lengths, positions = self._read_traced(features)
        batch, counts = lengths.shape[1], lengths.sum(1).tolist()
        # Each id's bag: the number of bags that end at or before it.
        ends = offsets[1:].clamp(0, ids.shape[0])
        bags = ends.new_zeros(ids.shape[0] + 1).index_add(0, ends, torch.ones_like(ends)).cumsum(0)
        by_key = [each.split(counts) for each in (ids, bags[: ids.shape[0]], weights) if each is not None]
        outputs, named_by_feature = [], []
        for feature, position in zip(self._spec.features, positions, strict=True):
            named, bag, *weight = (parts[position] for parts in by_key)
            config = self.configs[feature.table]
            good = named.long()
            if not config.dynamic:
                good = good.clamp(0, config.num_embeddings - 1)
                assert_none(
                    (good != named).sum(),
                    f"feature {feature.key!r} has an id outside table {config.name!r}, "
                    f"expected 0 <= id < {config.num_embeddings}",
                )
            rows = self.tables[feature.table](good)
            if self.pooled:
                rows = rows * weight[0][:, None] if weight else rows
                sample = (bag - position * batch).clamp(0, batch - 1)
                rows = rows.new_zeros(batch, config.embedding_dim).index_add(0, sample, rows)
                if self._spec.means[feature.table]:
                    rows = rows / lengths[position].clamp(min=1)[:, None]
            outputs.append(rows)
            named_by_feature.append(named)
        if self.pooled:
            return self._keyed(torch.cat(outputs, 1))
        return self._jagged(outputs, [lengths[position] for position in positions], named_by_feature)


def _shared_lookup(packed: Tensor, ids: Tensor, *fields: Any) -> Tensor:
    layout = Layout(*fields)
    safe = ids.clamp(0, layout.rows - 1)
    assert_none((safe != ids).sum(), f"an id of the shared embedding is outside 0 to {layout.rows - 1}")
    return layout.decode(packed, safe)


def _shared_linear(packed: Tensor, x: Tensor, *fields: Any) -> Tensor:
    return reference.product(packed, x, Layout(*fields))


DECOMPOSITIONS = {shared_lookup: _shared_lookup, shared_linear: _shared_linear}
