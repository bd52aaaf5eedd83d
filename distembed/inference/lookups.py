"""A collection's lookups in its banks: remap, look up on each device, and merge on the batch's device.

Every shard gets the whole batch and skips the ids that it does not hold. Nothing is routed, so no size
depends on the ids and no device waits for another. Sizes may be symbolic.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from distembed.engine.spec import Spec
from distembed.inference.bank import Bank, Group
from distembed.inference.merge import all_to_one_device, merge_pooled_embeddings, sum_reduce_to_one
from distembed_kernels.packed import packed_lookup

Bags = tuple[Tensor, Tensor, Tensor | None]  # ids, offsets, weights


class Lane(NamedTuple):
    """One feature in one column block."""

    feature: int
    column: int  # the first, in the feature's output
    width: int
    block: int  # position in the group
    mean: int


class Launch(NamedTuple):
    """What the ops need to know of a batch's shape: runs by bank, then segments and tables by group."""

    runs: list[Tensor | None]
    segments: list[Tensor]
    tables: list[list[Tensor]]


def _lines(values: Sequence) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")


class Lookups:
    def __init__(self, spec: Spec, banks: Sequence[Bank], spread: bool) -> None:
        self.banks, self.spread = tuple(banks), spread
        self.tables = [spec.tables[feature.table] for feature in spec.features]  # by feature
        means = dict(zip(spec.tables, spec.means, strict=True))
        self.groups: list[tuple[int, Group, list[Lane]]] = []
        for number, bank in enumerate(banks):
            for group in bank.groups:
                lanes = [
                    Lane(feature, block.columns.start, len(block.columns), index, int(means[table]))
                    for feature, table in enumerate(self.tables)
                    for index, block in enumerate(group.blocks)
                    if block.table == table
                ]
                self.groups.append((number, group, sorted(lanes)))
        self.widths = [sum(lane.width for lane in lanes) for _, _, lanes in self.groups]
        # Each lane in output order, with its group, its position there, and its first column there.
        self.order = sorted(
            (lane, number, position, start)
            for number, (_, _, lanes) in enumerate(self.groups)
            for position, (lane, start) in enumerate(
                zip(lanes, accumulate((lane.width for lane in lanes), initial=0), strict=False)
            )
        )
        self.slices: list[list[int]] = []  # group, start, stop: `order` with neighbours joined
        for lane, number, _, start in self.order:
            if self.slices and self.slices[-1][0] == number and self.slices[-1][2] == start:
                self.slices[-1][2] += lane.width
            else:
                self.slices.append([number, start, start + lane.width])

    def launch(self, spans: Tensor, side_by_side: bool) -> Launch:
        """`spans` [features, 2], on the CPU, holds each feature's first bag and number of bags."""
        made = Launch([], [], [])
        for bank in self.banks:
            if bank.remap is None:
                made.runs.append(None)
                continue
            mine = [feature for feature, table in enumerate(self.tables) if table in bank.tables]
            maps = _lines([bank.remap.spans[self.tables[feature]] for feature in mine])
            made.runs.append(torch.cat([spans[_lines(mine)], maps], 1))
        for _, group, lanes in self.groups:
            feature, _, width, block, mean = _lines([list(lane) for lane in lanes]).unbind(1)
            first, bags = spans[feature].unbind(1)
            size, stride = (width, width.sum().expand_as(width)) if side_by_side else (width * bags, width)
            made.segments.append(torch.stack([block, first, bags, size.cumsum(0) - size, stride, mean], 1))
            made.tables.append([_lines(shard.lines) for shard in group.shards])
        return made

    def _run(self, bags: Bags, launch: Launch, sizes: Sequence[int]) -> tuple[list[Tensor], Tensor]:
        """Each group's flat output, and the number of faults."""
        ids, offsets, weights = bags
        home, rows, faults = ids.device, [], []
        for bank, runs in zip(self.banks, launch.runs, strict=True):
            if bank.remap is None:
                rows.append(ids)
            else:
                remapped, found = bank.remap(ids, offsets, runs)
                rows.append(remapped)
                faults.append(found)
        parts: list[list[Tensor]] = []
        sent: dict[tuple[int, torch.device], list] = {}
        for (number, group, _), segments, tables, size in zip(
            self.groups, launch.segments, launch.tables, sizes, strict=True
        ):
            parts.append([])
            for shard, lines in zip(group.shards, tables, strict=True):
                data = shard.data
                if (place := (number, data.device)) not in sent:
                    given = rows[number], offsets, weights
                    sent[place] = [each if each is None else each.to(data.device) for each in given]
                out, found = packed_lookup(data, lines, *sent[place], segments, size)
                parts[-1].append(out)
                faults.append(found)
        # Only now is anything brought back, so that all devices are at work before the first copy.
        outputs = [
            sum_reduce_to_one(each, home) if each[1:] else all_to_one_device(each, home)[0] for each in parts
        ]
        return outputs, sum_reduce_to_one(faults, home) if faults[1:] else faults[0].to(home)

    def side_by_side(self, bags: Bags, launch: Launch, batch: int) -> tuple[Tensor, Tensor]:
        """The pooled rows [batch, Σ widths] of features that have `batch` bags each, and the faults."""
        flat, faults = self._run(bags, launch, [batch * width for width in self.widths])
        outputs = [out.view(batch, width) for out, width in zip(flat, self.widths, strict=True)]
        if len(self.slices) == 1 and not self.spread:
            return outputs[0], faults
        blocks = [outputs[number][:, start:stop] for number, start, stop in self.slices]
        return merge_pooled_embeddings(blocks, batch, faults.device), faults

    def one_by_one(self, bags: Bags, launch: Launch, counts: Sequence[int]) -> tuple[list[Tensor], Tensor]:
        """Each feature's pooled rows [its count of bags, width], and the faults."""
        sizes = [[counts[lane.feature] * lane.width for lane in lanes] for _, _, lanes in self.groups]
        flat, faults = self._run(bags, launch, [sum(each) for each in sizes])
        pieces = [out.split(each) for out, each in zip(flat, sizes, strict=True)]
        blocks: list[list[Tensor]] = [[] for _ in counts]
        for lane, number, position, _ in self.order:
            blocks[lane.feature].append(pieces[number][position].view(counts[lane.feature], lane.width))
        return [
            merge_pooled_embeddings(each, count, faults.device) if each[1:] else each[0]
            for each, count in zip(blocks, counts, strict=True)
        ], faults
