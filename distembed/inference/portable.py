"""Quantised lookups written in torch's own ops, so that their export loads and compiles with torch alone.
Tables of one format and width are stacked in one matrix, which one *lookup* (`_Lookup`) reads. A *block*
(`FeatureBlock`) is one feature's read of a column range of its table, and each lookup serves several.

So the number of ops follows the formats and widths, not the tables. Ids and lengths are clamped before they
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
    as_int64,
    assert_no_faults,
    move_to,
)
from distembed.inference.lookups import FeatureBlock
from distembed.inference.packed_tables import PackedShard, PackedTables
from distembed.inference.portable_tables import ArrayRemap, PortableMatrix, SortedRemap, segment_ids
from distembed.jagged import KeyedJaggedTensor
from distembed.tables import TableConfig
from distembed_kernels.packed import FORMAT, WIDTH
from distembed_kernels.panels import Layout
from distembed_kernels.shared_linear import shared_linear
from distembed_kernels.shared_lookup import shared_lookup

_MAX_JOINED_BLOCKS = 128

RepeatPerId = Callable[[Sequence[int]], Tensor]  # repeats each block's value for each of its ids

_NAMED_TABLES = 30  # in an error message

MatrixRows = list[tuple[PortableMatrix, Tensor]]  # a lookup's matrices, each with the ids' rows in it


class OrderedBatch:
    """A traced batch whose ids, weights and lengths are reordered by lookup, and by block within a lookup.

    All lookups share this one sort, since at a small batch size each op costs more than its arithmetic.
    """

    def __init__(self, batch: TracedBatch, blocks: Sequence[Sequence[FeatureBlock]], for_onnx: bool) -> None:
        """Reorders `batch` to follow `blocks`, which lists the blocks of each lookup."""
        self.ids, self.weights, self.lengths = batch.ids, batch.weights, batch.safe_lengths
        self._device, self._blocks_per_lookup = self.ids.device, [len(each) for each in blocks]
        keys = [batch.keys[block.feature] for each in blocks for block in each]
        self.counts = by_key = self.lengths.sum(1)
        starts = key_starts = by_key.cumsum(0) - by_key
        in_order = keys == list(range(self.lengths.shape[0]))
        if not in_order:
            chosen = self.as_constant(keys)
            self.lengths, self.counts = self.lengths.index_select(0, chosen), by_key.index_select(0, chosen)
            starts = self.counts.cumsum(0) - self.counts
        self.num_ids_by_lookup: list[int] = [self.ids.shape[0]]  # symbolic sizes
        as_given = in_order and len(blocks) == 1
        if not as_given:
            lookups = self.as_constant([number for number, each in enumerate(blocks) for _ in each])
            self.num_ids_by_lookup = (
                starts.new_zeros(len(blocks)).scatter_add(0, lookups, self.counts).tolist()
            )
            for total in self.num_ids_by_lookup:
                torch._check(total >= 0)
        total = sum(self.num_ids_by_lookup[1:], self.num_ids_by_lookup[0])
        if as_given or for_onnx:  # the faster op is unsafe unless the counts add up, and ONNX lacks it
            self._block_of_id = segment_ids(starts, total)
        else:
            self._block_of_id = torch.repeat_interleave(self.counts, output_size=total)
        if not as_given:
            sources = torch.arange(total, device=self._device)
            if not in_order:
                moves = key_starts.index_select(0, chosen) - starts
                sources = sources.add_(moves.index_select(0, self._block_of_id))
            self.ids = self.ids.index_select(0, sources)
            self.weights = None if self.weights is None else self.weights.index_select(0, sources)

    def as_constant(self, values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        """Returns `values` as a tensor on the batch's device, which the export stores as a constant."""
        return constant(values, self._device)

    def repeat_per_id(self, block_values: Sequence[int]) -> Tensor:
        """Repeats each block's value for each of its ids: `[ids]`, or `[1]` if all values are equal."""
        if len(set(block_values)) == 1:
            return self.as_constant(block_values[:1])
        return self.as_constant(block_values).index_select(0, self._block_of_id)

    def repeat_per_id_of(self, lookup: int) -> RepeatPerId:
        """Returns a function like `repeat_per_id`, for only the blocks and ids of lookup number `lookup`."""
        before = sum(self._blocks_per_lookup[:lookup])

        def repeat_per_id(values: Sequence[int]) -> Tensor:
            if len(set(values)) == 1:
                return self.as_constant(values[:1])
            blocks = self.split_ids(self._block_of_id)[lookup]
            return self.as_constant([0] * before + list(values)).index_select(0, blocks)

        return repeat_per_id

    def split_ids(self, values: Any) -> Sequence[Any]:
        """Splits a tensor `[ids]` into one for each lookup. None gives a None for each."""
        if values is None or len(self.num_ids_by_lookup) == 1:
            return [values] * len(self.num_ids_by_lookup)
        return values.split(self.num_ids_by_lookup)

    def split_bags(self, values: Tensor, rows_per_block: int) -> Sequence[Tensor]:
        """Splits a tensor `[blocks × rows_per_block, ...]` into one for each lookup."""
        sizes = [count * rows_per_block for count in self._blocks_per_lookup]
        return values.split(sizes) if sizes[1:] else [values]


def concatenate_features(
    blocks: Sequence[Sequence[FeatureBlock]], pooled: Sequence[Tensor], batch_size: int
) -> Tensor:
    """Joins the lookups' outputs, `[blocks × batch_size, width]` each, into `[batch_size, Σ widths]`."""
    every_block, device = [block for each in blocks for block in each], pooled[0].device
    order = sorted(range(len(every_block)), key=every_block.__getitem__)
    if len(pooled) > 1 and len(order) <= _MAX_JOINED_BLOCKS:  # one copy, but a node for each block
        matrices = [
            matrix
            for each, some in zip(pooled, blocks, strict=True)
            for matrix in each.split([batch_size] * len(some))
        ]
        return torch.cat([matrices[position] for position in order], 1)

    def by_sample(values: Tensor, positions: Sequence[int]) -> Tensor:
        """Turns `[blocks × batch_size, width]` into `[batch_size, positions × width]`, for those blocks."""
        # A transposed view would tie the trace to batches of more than one sample.
        bags = torch.arange(batch_size, device=device)[:, None] + constant(positions, device) * batch_size
        rows = values.index_select(0, bags.flatten())
        return rows.view(batch_size, len(positions) * values.shape[1])

    if len(pooled) == 1:
        return by_sample(pooled[0], order)
    values = torch.cat(
        [by_sample(each, range(len(some))) for each, some in zip(pooled, blocks, strict=True)], 1
    )
    common_width = math.gcd(*(block.width for block in every_block))  # columns that always stay together
    firsts = list(accumulate((block.width // common_width for block in every_block), initial=0))
    moves = [each for position in order for each in range(firsts[position], firsts[position + 1])]
    values = values.view(batch_size, len(moves), common_width).index_select(1, constant(moves, device))
    return values.view(batch_size, len(moves) * common_width)


def portable_copies(
    collections: Mapping[nn.Module, QuantizedCollection], for_onnx: bool
) -> dict[nn.Module, nn.Module]:
    """Maps each key of `collections` to a `PortableCollection`. Tied tables are still stored once."""
    stores = {
        packed: _PortableTables(packed, for_onnx)
        for packed in {packed for each in collections.values() for packed in each.lookups.packed_tables}
    }
    return {old: PortableCollection(new, stores, for_onnx) for old, new in collections.items()}


class _PortableTables:
    """A `PackedTables` converted for torch's own ops: a `remap`, and `matrices` by `(shard, block)`."""

    def __init__(self, packed: PackedTables, for_onnx: bool) -> None:
        """Stacks each shard's blocks into one `PortableMatrix` for each format and width."""
        self.remap: ArrayRemap | SortedRemap | None = None
        if packed.remap is not None:
            self.remap = SortedRemap(packed) if packed.remap.hashed else ArrayRemap(packed)
        self.matrices: dict[tuple[PackedShard, int], PortableMatrix] = {}
        for shard in (shard for group in packed.groups for shard in group.shards):
            alike = defaultdict(list)
            for block, descriptor in enumerate(shard.block_table):
                alike[descriptor[FORMAT], descriptor[WIDTH]].append(block)
            for blocks in alike.values():
                matrix = PortableMatrix(shard, blocks, for_onnx)
                self.matrices |= {(shard, block): matrix for block in blocks}


class _Lookup(nn.Module):
    """Maps the ids of some blocks to rows of a stacked matrix, or of one matrix for each row-wise shard."""

    def __init__(self, matrices: Sequence[PortableMatrix], remap: ArrayRemap | SortedRemap | None) -> None:
        """Takes a matrix for each row-wise shard, and the id-to-row map of pruned or dynamic tables."""
        super().__init__()
        self.matrices, self.remap = nn.ModuleList(matrices), remap
        self.blocks: list[FeatureBlock] = []
        self.holds_every_row = remap is None and len(matrices) == 1

    def first_row(self, block: FeatureBlock) -> int:
        """Returns the offset to add to a block's ids: the row at which its table starts in the matrix.

        With a remap or several row-wise shards it returns 0, and `find_rows` adds the offset.
        """
        return (
            cast(PortableMatrix, self.matrices[0]).block_rows[block.block][2] if self.holds_every_row else 0
        )

    def find_rows(
        self, blocks: Sequence[FeatureBlock], tables: Sequence[str], ids: Tensor, repeat_per_id: RepeatPerId
    ) -> Iterator[tuple[PortableMatrix, Tensor]]:
        """Yields each matrix, and each id's row in it, `[ids]`. An id that it lacks gets its row of zeros."""
        first_rows = [0] * len(blocks)
        if self.remap is not None:
            ids = self.remap(ids, repeat_per_id([self.remap.tags[name] for name in tables]))
            first_rows = [self.remap.first_rows[name] for name in tables]
        for matrix in cast(Sequence[PortableMatrix], self.matrices):
            if self.holds_every_row:
                yield matrix, ids
                continue
            firsts, sizes, starts = zip(*(matrix.block_rows[block.block] for block in blocks), strict=True)
            local = ids - repeat_per_id([a + b for a, b in zip(first_rows, firsts, strict=True)])
            held = (local >= 0) & (local < repeat_per_id(sizes))
            yield matrix, torch.where(held, local + repeat_per_id(starts), matrix.zero_row)


def _out_of_range_message(configs: Sequence[TableConfig]) -> str:
    """Returns the error message for an id outside its table, with each fixed table's size."""
    fixed = (config for config in configs if not config.dynamic)
    limits = list(dict.fromkeys(f"{config.num_embeddings} in {config.name!r}" for config in fixed))
    named = ", ".join(limits[:_NAMED_TABLES]) + (" and so on" if limits[_NAMED_TABLES:] else "")
    return f"an id is outside its table, expected 0 <= id < {named}"


class PortableCollection(InferenceCollection):
    """Replaces a `QuantizedCollection` while an export is traced, and uses only torch's own ops."""

    def __init__(
        self, collection: QuantizedCollection, stores: Mapping[PackedTables, _PortableTables], for_onnx: bool
    ) -> None:
        """Builds the replacement for `collection`. `stores` has its tables, already converted."""
        super().__init__(collection, collection.device)
        self._for_onnx = for_onnx
        lookups: dict[tuple[PortableMatrix, ...], _Lookup] = {}
        for group in collection.lookups.groups:
            store = stores[collection.lookups.packed_tables[group.packed]]
            for block in group.blocks:
                matrices = tuple(store.matrices[shard, block.block] for shard in group.shards)
                lookups.setdefault(matrices, _Lookup(matrices, store.remap)).blocks.append(block)
        self.lookups = nn.ModuleList(lookups.values())

    def forward(self, features: KeyedJaggedTensor) -> Output:
        """Looks a batch up, and returns what the quantised collection would."""
        batch = self._read_traced(features)
        blocks = [
            sorted(lookup.blocks, key=lambda block: batch.keys[block.feature])
            for lookup in cast(Sequence[_Lookup], self.lookups)
        ]
        ordered = OrderedBatch(batch, blocks, self._for_onnx)
        rows = self._find_rows(ordered, blocks)
        if self.pooled:
            pooled = self._pool(ordered, blocks, rows)
            return self._as_keyed_tensor(concatenate_features(blocks, pooled, ordered.lengths.shape[1]))
        pieces: list[tuple[FeatureBlock, Tensor]] = []
        for some, matrices, counts in zip(blocks, rows, ordered.split_bags(ordered.counts, 1), strict=True):
            by_shard = [move_to(matrix.read(row_ids), self.device) for matrix, row_ids in matrices]
            pieces += zip(some, sum(by_shard[1:], by_shard[0]).split(counts.tolist()), strict=True)
        by_feature = groupby(sorted(pieces, key=lambda piece: piece[0]), lambda piece: piece[0].feature)
        outputs = [_concatenate_columns([rows for _, rows in each]) for _, each in by_feature]
        by_key = batch.ids.split(batch.safe_lengths.sum(1).tolist()) if self._need_indices else ()
        feature_ids = [by_key[key] for key in batch.keys] if by_key else []
        lengths = batch.lengths.view(batch.safe_lengths.shape)
        return self._as_jagged_tensors(outputs, [lengths[key] for key in batch.keys], feature_ids)

    def _table_config(self, block: FeatureBlock) -> TableConfig:
        """Returns the config of the table that a block reads."""
        return self.configs[self._spec.features[block.feature].table]

    def _find_rows(self, ordered: OrderedBatch, blocks: Sequence[Sequence[FeatureBlock]]) -> list[MatrixRows]:
        """Returns, for each lookup, a `(matrix, each id's row in it)` for each row-wise shard.

        An out-of-range id fails a check in the graph, or with `out_of_range="skip"` gets the row of zeros.
        """
        lookups = cast(Sequence[_Lookup], self.lookups)
        configs = [self._table_config(block) for each in blocks for block in each]
        ids, bad = as_int64(ordered.ids), None
        if not all(config.dynamic for config in configs):
            lowest = ordered.repeat_per_id([-(2**63) if each.dynamic else 0 for each in configs])
            highest = ordered.repeat_per_id(
                [2**63 - 1 if each.dynamic else each.num_embeddings - 1 for each in configs]
            )
            given, ids = ids, ids.clamp(lowest, highest)
            bad = ids != given
            if self.out_of_range == "raise":
                # Both torch and ONNX Runtime are slow to sum a mask as integers.
                faults = bad.float().sum().long() if self._for_onnx else bad.count_nonzero()
                assert_no_faults(faults, _out_of_range_message(configs))
                bad = None
            first_rows = [
                each.first_row(block) for each, some in zip(lookups, blocks, strict=True) for block in some
            ]
            if any(first_rows):
                ids = ids.add_(ordered.repeat_per_id(first_rows))

        found: list[MatrixRows] = []
        for number, (some, skipped) in enumerate(
            zip(ordered.split_ids(ids), ordered.split_ids(bad), strict=True)
        ):
            found.append([])
            tables = [self._table_config(block).name for block in blocks[number]]
            for matrix, rows in lookups[number].find_rows(
                blocks[number], tables, some, ordered.repeat_per_id_of(number)
            ):
                rows = rows if skipped is None else torch.where(skipped, matrix.zero_row, rows)
                found[-1].append((matrix, move_to(rows, matrix.codes.device)))
        return found

    def _pool(
        self, ordered: OrderedBatch, blocks: Sequence[Sequence[FeatureBlock]], rows: Sequence[MatrixRows]
    ) -> list[Tensor]:
        """Returns each lookup's pooled rows, `[blocks × batch_size, width]`, summed over its shards."""
        lengths, batch_size = ordered.lengths.flatten(), ordered.lengths.shape[1]
        all_starts = ordered.split_bags(lengths.cumsum(0) - lengths, batch_size)
        all_lengths = ordered.split_bags(lengths, batch_size) if self._for_onnx else [None] * len(blocks)
        means = [[block.mean] for each in blocks for block in each]
        divisors: Sequence[Tensor] = ()
        if [1] in means:
            counted = (ordered.lengths * ordered.as_constant(means)).clamp(min=1)
            divisors = ordered.split_bags(counted.view(lengths.shape[0], 1), batch_size)
        pooled = []
        for number, weights in enumerate(ordered.split_ids(ordered.weights)):
            starts = all_starts[number] - sum(ordered.num_ids_by_lookup[:number]) if number else all_starts[0]
            by_shard = []
            for matrix, row_ids in rows[number]:
                device, lengths_here = row_ids.device, move_to(all_lengths[number], row_ids.device)
                part = matrix.pool(row_ids, move_to(starts, device), lengths_here, move_to(weights, device))
                by_shard.append(move_to(part, self.device))
            sums = sum(by_shard[1:], by_shard[0])
            pooled.append(sums.div_(divisors[number]) if any(each.mean for each in blocks[number]) else sums)
        return pooled


def _concatenate_columns(parts: Sequence[Tensor]) -> Tensor:
    """Concatenates column blocks, adding no node to the graph if there is only one."""
    return torch.cat(list(parts), 1) if parts[1:] else parts[0]


def _shared_lookup(packed: Tensor, ids: Tensor, *fields: Any) -> Tensor:
    """Decomposes the op `shared_lookup` into torch's own: returns the dequantised rows of `ids`."""
    layout = Layout(*fields)
    safe = ids.clamp(0, layout.rows - 1)
    assert_no_faults((safe != ids).sum(), f"an id of the shared embedding is outside 0 to {layout.rows - 1}")
    return layout.decode(packed, safe)


def _shared_linear(packed: Tensor, x: Tensor, *fields: Any) -> Tensor:
    """Decomposes the op `shared_linear` into torch's own: returns `x @ dequantised matrix.T`."""
    layout, x = Layout(*fields), x.float()
    return torch.cat([x @ layout.decode(packed, ids).T for ids in layout.slices(x.device)], dim=1)


DECOMPOSITIONS = {shared_lookup: _shared_lookup, shared_linear: _shared_linear}
