"""Looks a batch up in quantised tables (`PackedTables`): maps ids to stored rows, pools them on each device,
and merges the results on the batch's device. A *group* is a `ShardGroup`, whose shards' outputs are summed.

Every shard gets the whole batch and skips the ids that it does not hold. Nothing is routed, so no size
depends on the ids and no device waits for another. Sizes may be symbolic.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distembed.inference.merge import all_to_one_device, merge_pooled_embeddings, sum_reduce_to_one
from distembed.inference.packed_tables import PackedShard, PackedTables
from distembed.tables import PoolingType, TableConfig
from distembed_kernels.packed import packed_lookup


class FlatBags(NamedTuple):
    """A batch's ids, with offsets that cut them into bags: all of the first key's, then the next key's."""

    ids: Tensor  # [ids]
    offsets: Tensor  # [bags + 1]
    weights: Tensor | None  # [ids]


class FeatureBlock(NamedTuple):
    """The columns of one feature's output that come from one column block of its table."""

    feature: int
    column: int  # its first column in the feature's output
    width: int
    block: int  # the column block's position in its shards
    mean: int  # 1 for mean pooling, and 0 for a sum


class GroupReads(NamedTuple):
    """The feature blocks that a collection reads from one group of shards, in that group's output order."""

    packed: int  # the index among the collection's `PackedTables`
    shards: list[PackedShard]
    blocks: list[FeatureBlock]


class LookupArguments(NamedTuple):
    """The kernels' descriptor tensors, on the CPU. They depend only on a batch's shape, and can be cached."""

    remap_runs: list[Tensor | None]  # for each `PackedTables`, the `runs` of its remap kernel
    segments: list[Tensor]  # by group
    block_tables: list[list[Tensor]]  # by group, then by shard


def _host_tensor(values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
    """Returns the integers as an int64 tensor on the CPU."""
    return torch.tensor(values, dtype=torch.int64, device="cpu")


class PackedLookup:
    """Runs the lookups of one quantised collection, with a kernel call for each shard."""

    def __init__(
        self, feature_tables: Sequence[TableConfig], packed_tables: Sequence[PackedTables], spread: bool
    ) -> None:
        """Works out which column blocks each feature reads, and their order in the output.

        `feature_tables` has each feature's table, and `spread` says whether there are several devices.
        """
        self.packed_tables, self.spread = tuple(packed_tables), spread
        self.feature_tables = [config.name for config in feature_tables]
        self.groups: list[GroupReads] = []
        for number, packed in enumerate(packed_tables):
            for group in packed.groups:
                blocks = []
                for feature, config in enumerate(feature_tables):
                    mean = int(getattr(config, "pooling", None) is PoolingType.MEAN)
                    for index, (table, columns) in enumerate(group.blocks):
                        if table == config.name:
                            blocks.append(FeatureBlock(feature, columns.start, len(columns), index, mean))
                self.groups.append(GroupReads(number, group.shards, sorted(blocks)))

        # Each block with its group, its position there and its first column there, in output order.
        self.output_order: list[tuple[FeatureBlock, int, int, int]] = []
        self.group_widths = []
        for number, reads in enumerate(self.groups):
            width = 0
            for position, block in enumerate(reads.blocks):
                self.output_order.append((block, number, position, width))
                width += block.width
            self.group_widths.append(width)
        self.output_order.sort()

        self.output_slices: list[list[int]] = []  # the same as (group, start, stop), with runs joined
        for block, number, _, start in self.output_order:
            last = self.output_slices[-1] if self.output_slices else None
            if last and last[0] == number and last[2] == start:
                last[2] += block.width
            else:
                self.output_slices.append([number, start, start + block.width])

    def build_arguments(self, spans: Tensor, concatenated: bool) -> LookupArguments:
        """Builds the kernels' descriptor tensors for batches of one shape.

        Args:
            spans: `[features, 2]` on the CPU: each feature's first bag and number of bags.
            concatenated: Whether they are for `pool_concatenated`, and not for `pool_per_feature`.
        """
        arguments = LookupArguments([], [], [])
        for packed in self.packed_tables:
            if packed.remap is None:
                arguments.remap_runs.append(None)
                continue
            features = [index for index, table in enumerate(self.feature_tables) if table in packed.tables]
            maps = _host_tensor([packed.remap.spans[self.feature_tables[feature]] for feature in features])
            arguments.remap_runs.append(torch.cat([spans[_host_tensor(features)], maps], 1))
        for group in self.groups:
            feature, _, width, block, mean = _host_tensor([list(each) for each in group.blocks]).unbind(1)
            first, bags = spans[feature].unbind(1)
            size, stride = (width, width.sum().expand_as(width)) if concatenated else (width * bags, width)
            arguments.segments.append(
                torch.stack([block, first, bags, size.cumsum(0) - size, stride, mean], 1)
            )
            arguments.block_tables.append([_host_tensor(shard.block_table) for shard in group.shards])
        return arguments

    def pool_concatenated(
        self, bags: FlatBags, arguments: LookupArguments, batch_size: int
    ) -> tuple[Tensor, Tensor]:
        """Returns all features' pooled rows, `[batch_size, Σ widths]`, and the count of out-of-range ids."""
        flat, faults = self._pool_groups(bags, arguments, [batch_size * width for width in self.group_widths])
        outputs = [out.view(batch_size, width) for out, width in zip(flat, self.group_widths, strict=True)]
        if len(self.output_slices) == 1 and not self.spread:
            return outputs[0], faults
        slices = [outputs[number][:, start:stop] for number, start, stop in self.output_slices]
        return merge_pooled_embeddings(slices, batch_size, faults.device), faults

    def pool_per_feature(
        self, bags: FlatBags, arguments: LookupArguments, bag_counts: Sequence[int]
    ) -> tuple[list[Tensor], Tensor]:
        """Returns each feature's pooled rows, `[bag_counts[feature], width]`, and the count of bad ids."""
        sizes = [[bag_counts[block.feature] * block.width for block in group.blocks] for group in self.groups]
        flat, faults = self._pool_groups(bags, arguments, [sum(each) for each in sizes])
        by_group = [out.split(each) for out, each in zip(flat, sizes, strict=True)]
        by_feature: list[list[Tensor]] = [[] for _ in bag_counts]
        for block, number, position, _ in self.output_order:
            rows = by_group[number][position].view(bag_counts[block.feature], block.width)
            by_feature[block.feature].append(rows)
        merged = [
            merge_pooled_embeddings(each, count, faults.device) if each[1:] else each[0]
            for each, count in zip(by_feature, bag_counts, strict=True)
        ]
        return merged, faults

    def _pool_groups(
        self, bags: FlatBags, arguments: LookupArguments, output_sizes: Sequence[int]
    ) -> tuple[list[Tensor], Tensor]:
        """Remaps the ids, runs every shard's kernel, and sums each group's shards on the batch's device.

        Returns each group's flat output, of `output_sizes[group]` elements, and the count of out-of-range
        ids.
        """
        ids, offsets, weights = bags
        home, rows, faults = ids.device, [], []
        for packed, runs in zip(self.packed_tables, arguments.remap_runs, strict=True):
            if packed.remap is None:
                rows.append(ids)
            else:
                remapped, found = packed.remap(ids, offsets, runs)
                rows.append(remapped)
                faults.append(found)
        partial_sums: list[list[Tensor]] = []
        copies: dict[tuple[int, torch.device], list[Tensor | None]] = {}
        for group, segments, block_tables, size in zip(
            self.groups, arguments.segments, arguments.block_tables, output_sizes, strict=True
        ):
            partial_sums.append([])
            for shard, block_table in zip(group.shards, block_tables, strict=True):
                data = shard.data
                copy_key = group.packed, data.device
                if copy_key not in copies:
                    given = rows[group.packed], offsets, weights
                    copies[copy_key] = [each if each is None else each.to(data.device) for each in given]
                out, found = packed_lookup(data, block_table, *copies[copy_key], segments, size)
                partial_sums[-1].append(out)
                faults.append(found)
        # Only now is anything brought back, so that all devices are at work before the first copy.
        outputs = [
            sum_reduce_to_one(each, home) if each[1:] else all_to_one_device(each, home)[0]
            for each in partial_sums
        ]
        return outputs, sum_reduce_to_one(faults, home) if faults[1:] else faults[0].to(home)
