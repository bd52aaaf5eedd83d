"""Sums per-row statistics over column shards, for optimizers such as row-wise Adagrad."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from distembed.table.bags import id_spans
from distembed.table.shard import Member
from distembed.table.table_set import CacheSlots, Gradient, TableSet, cache_of
from distembed_kernels.blocks import Blocks, sum_blocks
from distembed_kernels.memory import Constants, allocate, upload
from distembed_kernels.segments import TABLE, prefix_sum
from distembed_kernels.update import RowSums


class ColumnShardSums:
    """Three sums of squares for each touched row of column-sharded tables, `sums.values` `[rows, 3]`. The
    update kernel writes each shard's partial sums, and `add_across_owners` completes them.

    The owners of a row block saw the same ids. So they list the same rows, and all know a bound on their
    number without asking the device.
    """

    def __init__(self, tables: TableSet, gradient: Gradient, slots: CacheSlots | None) -> None:
        """Allocates the per-row sums that the column shards of a table must add up across their owners."""
        self._ranks, self._backend = ranks, _ = tables.sharding_ranks, gradient.bags.backend
        cut = tables.flags(tables.column_cut & gradient.tables)[tables.table_of_shard]
        ids, spans = np.zeros(len(cut), np.int64), id_spans(gradient.bags, gradient.spans)
        np.add.at(ids, gradient.bags.segments.array[:, TABLE], spans[:, 1] - spans[:, 0])
        counts = np.minimum(ids, [len(shard.rows) for shard in tables.shards]).astype(np.int64) * cut
        edges = prefix_sum(counts)
        values = allocate((int(edges[-1]), 3), torch.float32, tables.device)
        self.sums = RowSums(values, Constants(np.where(cut, edges[:-1], -1)))

        # For each row block held here: its table, its owners, its number of sums, and where ours start.
        self._blocks: list[tuple[Member, Sequence[int], int, list[int]]] = []
        for table, shard in zip(tables.members, tables.first_shards[:-1].tolist(), strict=True):
            for owners in table.placement.ranks:
                held = owners.count(ranks.rank)
                if held and counts[shard]:
                    self._blocks.append(
                        (table, owners, int(counts[shard]), edges[shard : shard + held].tolist())
                    )
                shard += held

        # A cache lists rows in the order of its own slots; between ranks they travel in the rows' order.
        self._row_orders: list[tuple[Tensor, Tensor]] = []
        for number, each in enumerate(tables.shards):
            if cut[number] and slots is not None and each in slots.used:
                order = cache_of(each).rows_in(np.sort(slots.used[each])).argsort()
                self._row_orders.append((values[edges[number] :][: len(order)], upload(order, tables.device)))

    def add_across_owners(self, columns: range) -> None:
        """Replaces the partial sums in these `columns` of `sums` with the whole row's. A collective.

        All owners add in one order, so they get the same bits.
        """
        ranks, width = self._ranks, len(columns)
        # For each rank: the first row and the length of each run of sums that it is sent.
        sent: list[list[tuple[int, int]]] = [[] for _ in range(ranks.size)]
        receive = [0] * ranks.size
        received: list[list[tuple[int, int]]] = []  # by row block and column: owner, place in what it sends
        for table, owners, count, first_rows in self._blocks:
            for rank in set(owners):
                sent[rank] += [(first, count) for first in first_rows]
                table.stats["bytes_sent"] += 4 * width * count * len(first_rows) * (rank != ranks.rank)
            received.append([])
            for rank in owners:
                received[-1].append((rank, receive[rank]))
                receive[rank] += count * width

        packing, size = [], 0
        for first, count in (part for parts in sent for part in parts):
            packing.append((3 * first + columns.start, 3, size, width, count, width, -1))
            size += count * width
        adding, starts = [], prefix_sum(receive).tolist()
        for (_, _, count, first_rows), parts in zip(self._blocks, received, strict=True):
            for first in first_rows:
                target = 3 * first + columns.start
                adding += [(starts[rank] + at, width, target, 3, count, width, -1) for rank, at in parts]

        for sums, order in self._row_orders:
            sums.copy_(sums[order])
        flat = self.sums.values.view(-1)
        packed = allocate(size, torch.float32, flat.device)
        if packing:
            sum_blocks(flat, packed, Blocks(np.array(packing, np.int64)), None, self._backend)
        send = [width * sum(count for _, count in parts) for parts in sent]
        arrived = ranks.all_to_all(packed, send, receive, "the sums of rows cut by columns")
        if adding:
            sum_blocks(arrived, flat, Blocks(np.array(adding, np.int64)), None, self._backend)
        for sums, order in self._row_orders:
            sums.index_copy_(0, order, sums.clone())
