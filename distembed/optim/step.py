"""One step of some tables: at most three launches of the fused update, however many tables there are."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from distembed.engine import caches
from distembed.engine.bags import Bags
from distembed.engine.table import ShardedTable
from distembed.optim.gradients import join, shards_of, sum_rows
from distembed_kernels.noise import signed
from distembed_kernels.segments import BAGS, FIRST_BAG, TABLE
from distembed_kernels.update import update
from distembed_kernels.update.rules import GRAD_SCALE, GRAD_SUM, NEEDS, STEP_SUM, Hyper

TableSteps = Mapping[str, tuple[Hyper, int]]  # each table's numbers and its step count
_STEP_KEY = 0xD1342543DE82EF95  # odd, so every step of a table has its own rounding noise


def step_tables(tables: Sequence[ShardedTable], rule: int, settings: TableSteps) -> None:
    """Consumes the tables' records."""
    whole, replicas, cut = [], [], []
    several, rounds = tables[0].ranks.size > 1, NEEDS[rule].rounds
    for table in tables:
        if several and table.placement.replicated:
            replicas.append(table)
        elif rounds and table.placement.column_cuts:
            cut.append(table)
        else:
            whole.append(table)
    if replicas or cut:
        sum_rows(replicas + cut)
    launches = [(group, *join(group)) for group in (whole, replicas, cut) if group]
    if any(table.placement.storage for table in tables):
        with tables[0].ranks.together():  # every row is in its cache before any row changes
            launches = [
                (group, caches.admit(shards_of(group), bags, True), grad) for group, bags, grad in launches
            ]
    for group, bags, grad in launches:
        _launch(group, bags, grad, rule, settings, rounds if group is cut else 0)
    for table in tables:
        table.records.clear()


def _launch(
    tables: Sequence[ShardedTable],
    bags: Bags,
    grad: Tensor,
    rule: int,
    settings: TableSteps,
    rounds: int,
) -> None:
    shards = shards_of(tables)
    lines = _lines(tables, settings)
    parts = [shard.storage.parts for shard in shards]
    state = [[each[part] for each in parts if part in each] for part in ("weight", "first", "second")]
    sums = grad.new_zeros(len(bags.offsets) - 1, 3) if rounds else None
    for measure in (*range(1, rounds + 1), 0):
        if parts:
            update(*state, *bags[:4], grad, rule, *lines, caches.row_ids(shards), sums, measure)
        if measure and sums is not None:
            _add_across_columns(
                tables, bags, sums[:, GRAD_SUM:STEP_SUM] if measure == 1 else sums[:, STEP_SUM:]
            )


def _lines(tables: Sequence[ShardedTable], settings: TableSteps) -> tuple[Tensor, Tensor]:
    """The kernel's `hyper` and `places`."""
    hyper: list[Hyper] = []
    counts: list[int] = []
    places: list[int] = []
    for table in tables:
        values, step = settings[table.name]
        if not hyper or values is not hyper[-1]:  # most tables share theirs
            hyper.append(values)
            counts.append(0)
        key = signed(table.initial.key + step * _STEP_KEY)
        for shard in table.shards:
            counts[-1] += 1
            places += key, shard.rows.start, shard.columns.start, table.placement.columns
    lines = np.array(hyper, np.float32).repeat(counts, 0)
    if (ranks := tables[0].ranks.size) > 1:  # records are sums over ranks, and DDP averages
        lines[:, GRAD_SCALE] /= ranks
    return torch.from_numpy(lines), torch.from_numpy(np.array(places, np.int64).reshape(-1, 4))


def _add_across_columns(tables: Sequence[ShardedTable], bags: Bags, sums: Tensor) -> None:
    """Replaces each shard's partial sums with the whole row's.

    The owners of a row block saw the same ids, so they hold the same rows in the same order and exchange no
    sizes. Each adds the parts in column order, so all get the same bits.
    """
    ranks = tables[0].ranks
    spans = {
        line[TABLE]: sums[line[FIRST_BAG] : line[FIRST_BAG] + line[BAGS]] for line in bags.segments.tolist()
    }
    outgoing: list[list[Tensor]] = [[] for _ in range(ranks.size)]
    blocks: list[
        tuple[tuple[int, ...], list[Tensor]]
    ] = []  # per row block held here: its owners, and our parts
    number = 0
    for table in tables:
        for owners in table.placement.ranks:
            if not (count := owners.count(ranks.rank)):
                continue
            mine, number = [spans[number + i] for i in range(count)], number + count
            blocks.append((owners, mine))
            for rank in set(owners):
                outgoing[rank] += [part.reshape(-1) for part in mine]
                table.stats["bytes_sent"] += count * mine[0].numel() * 4 * (rank != ranks.rank)
    receive = [0] * ranks.size
    for owners, mine in blocks:
        for rank in owners:
            receive[rank] += mine[0].numel()
    packed = torch.cat([sums.new_empty(0), *(part for parts in outgoing for part in parts)])
    send = [sum(len(part) for part in parts) for parts in outgoing]
    arrived = list(ranks.all_to_all(packed, send, receive).split(receive))
    for owners, mine in blocks:
        total = torch.zeros_like(mine[0])
        for rank in owners:
            total += arrived[rank][: total.numel()].view(total.shape)
            arrived[rank] = arrived[rank][total.numel() :]
        for part in mine:
            part.copy_(total)
