"""The tables' pending gradients: checked, joined for one launch, summed over replicas, measured and scaled.

The tables of one call share their ranks, and all those ranks pass the same tables.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from distembed.comm.ranks import Ranks
from distembed.errors import InputError
from distembed.planning.cost import reduces_whole
from distembed.table.bags import Bags, matrices, one_id_bags
from distembed.table.table import NO_SLOTS, Gradient, ShardedTable
from distembed.table.table_set import TableSet
from distembed_kernels.gradient_norm import gradient_norm
from distembed_kernels.id_address import first_positions
from distembed_kernels.memory import scratch, stream_id, upload
from distembed_kernels.segments import FIRST_BAG, START, TABLE, int_table, prefix_sum
from distembed_kernels.unique import unique

_REDUCE = "the sum of replicated tables' gradients"


def with_gradients(tables: Iterable[ShardedTable]) -> dict[Ranks, list[ShardedTable]]:
    """Those that have gradients, by their ranks.

    If a batch turns out bad, it raises and forgets all their gradients, since other collections may have
    seen that batch too.
    """
    groups: dict[Ranks, list[ShardedTable]] = {}
    for ranks, alike in groupby([table for table in tables if table.gradients], attrgetter("ranks")):
        groups.setdefault(ranks, []).extend(alike)
    for ranks, members in groups.items():
        for gradient in {each: None for table in members for each in table.gradients}:
            try:
                if gradient.check is not None:
                    gradient.check()
                _gate(gradient, ranks.order_fault())
            except InputError:
                for table in (*gradient.tables, *(each for group in groups.values() for each in group)):
                    table.gradients = ()
                raise
    return groups


def _gate(gradient: Gradient, fault: Tensor | None) -> None:
    """If the ranks have diverged, which only the device knows yet, the gradient names no row."""
    if fault is not None and gradient.gate is not fault:
        gradient.gate, gradient.runs = fault, None
        gradient.bags = gradient.bags._replace(ids=gradient.bags.ids.masked_fill(fault, -1))
        if any(table.dynamic for table in gradient.tables):  # for which -1 is an id like any other
            gradient.bags = gradient.bags._replace(offsets=gradient.bags.offsets.masked_fill(fault, 0))
        if (cached := gradient.slots.cached) is not None:
            gradient.slots = gradient.slots._replace(
                cached=cached._replace(ids=cached.ids.masked_fill(fault, -1))
            )


def pending(tables: Iterable[ShardedTable]) -> dict[Gradient, list[ShardedTable]]:
    """Each gradient, with those of `tables` that hold it."""
    found: dict[Gradient, list[ShardedTable]] = {}
    for table in tables:
        for gradient in table.gradients:
            found.setdefault(gradient, []).append(table)
    return found


def by_launch(tables: Sequence[ShardedTable]) -> list[TableSet]:
    """The tables in the sets that are updated together. A collective: it sums the replicas' gradients."""
    if tables[0].ranks.size == 1:
        return [_set_of(tables)]
    replicas = [table for table in tables if table.placement.replicated]
    _reduce([table for table in replicas if len(table.gradients) > 1 or not table.gradients[0].reduced])
    others = [table for table in tables if not table.placement.replicated]
    return [_set_of(members) for members in (others, replicas) if members]


def _set_of(tables: Sequence[ShardedTable]) -> TableSet:
    known = tables[0].gradients[0].looked_up_in
    return known if known is not None and known.tables == tuple(tables) else TableSet(tables)


def join(tables: TableSet, gradients: dict[Gradient, list[ShardedTable]] | None = None) -> Gradient:
    """These `gradients` as one over `tables.shards`; by default, all that the tables hold."""
    if gradients is None:
        own = tables.tables[0].gradients
        same = len(own) == 1 and own[0].tables == tables.tables and own[0].shards == tables.shards
        if same and {table.gradients for table in tables.tables} == {own}:
            return own[0]
        gradients = pending(tables.tables)
    numbers = {shard: number for number, shard in enumerate(tables.shards)}
    parts = []
    for gradient, holders in gradients.items():
        names = {table.name for table in holders}
        bags = gradient.bags.renumbered([numbers[s] if s.table in names else -1 for s in gradient.shards])
        parts.append((bags, gradient.values()))
    first = next(iter(gradients))
    if len(parts) == 1:
        return Gradient(tables.tables, tables.shards, *parts[0], first.slots, gate=first.gate)
    return Gradient(tables.tables, tables.shards, *_concatenate(parts), gate=first.gate)


def _concatenate(parts: list[tuple[Bags, Tensor]]) -> tuple[Bags, Tensor]:
    offsets, segments, spans = [], [], []
    first_id = first_bag = start = 0
    for bags, grad in parts:  # each keeps its closing offset, which leaves an unused bag between two parts
        offsets.append(bags.offsets + first_id)
        segments.append(bags.segments.numpy().copy())
        segments[-1][:, [FIRST_BAG, START]] += first_bag, start
        if bags.spans is not None:
            spans.append(bags.spans + first_id)
        first_id, first_bag, start = (
            first_id + len(bags.ids),
            first_bag + len(bags.offsets),
            start + len(grad),
        )
    weights = None
    if any(bags.weights is not None for bags, _ in parts):
        weights = torch.cat(
            [grad.new_ones(len(b.ids)) if b.weights is None else b.weights for b, grad in parts]
        )
    joined = Bags(
        torch.cat([bags.ids for bags, _ in parts]),
        torch.cat(offsets),
        weights,
        torch.from_numpy(np.concatenate(segments)),
        start,
        np.concatenate(spans) if len(spans) == len(parts) else None,
    )
    out = scratch(start, torch.float32, joined.ids.device)
    return joined, torch.cat([grad for _, grad in parts], out=out)


def norms(tables: Sequence[ShardedTable], order: float) -> list[Tensor]:
    """Vectors whose norm over all ranks is that of the tables' gradients, before averaging. A collective."""
    found = []
    for members in by_launch(tables):
        gradient = join(members)
        if members.ranks.size > 1 and members.tables[0].placement.replicated:
            if members.ranks.rank == 0:  # every rank holds the same sum
                found.append(gradient.values() if gradient.reduced else _norm(members, gradient, order))
            continue
        for table in members.tables:  # so that the step joins and sorts nothing again
            table.gradients = (gradient,)
        if members.shards:
            found.append(_norm(members, gradient, order))
    return found


def _norm(tables: TableSet, gradient: Gradient, order: float) -> Tensor:
    """An id of a dynamic table counts whether or not the step will admit it."""
    bags, rows = gradient.bags, [len(shard.rows) for shard in gradient.shards]
    widths = [len(shard.columns) for shard in gradient.shards]
    if tables.dynamic is not None:
        bags, rows = tables.dynamic.numbered(bags)
    runs = gradient.runs or bags.sorted_runs(rows)
    if tables.dynamic is None:
        gradient.runs = runs
    return gradient_norm(
        bags.ids,
        bags.offsets,
        bags.weights,
        bags.segments,
        rows,
        widths,
        gradient.values(),
        order,
        runs,
    )


def scale(tables: Sequence[ShardedTable], factor: float | Tensor) -> None:
    """Multiplies these tables' gradients. Other tables that share one of them keep it as it was."""
    for gradient, holders in pending(tables).items():
        values = gradient.values()
        scaled = torch.mul(values, factor, out=scratch(len(values), torch.float32, values.device))
        replacement = replace(gradient, tables=tuple(holders), output_grad=scaled)
        for table in holders:
            table.gradients = tuple(replacement if each is gradient else each for each in table.gradients)


def _reduce(replicas: Sequence[ShardedTable]) -> None:
    """Leaves each replicated table with one gradient, the same on every rank."""
    whole: list[ShardedTable] = []
    sparse: list[ShardedTable] = []
    for table in replicas:
        read = sum(int(gradient.replica_ids[table.name].sum()) for gradient in table.gradients)
        small = reduces_whole(table.placement.rows, table.placement.columns, read)
        if not table.dynamic:
            (whole if small else sparse).append(table)
    dynamic = [([table], _reduce_raw) for table in replicas if table.dynamic]
    for members, reduce in (whole, _reduce_whole), (sparse, _reduce_touched), *dynamic:
        if not members:
            continue
        tables = TableSet(members)
        gradients = pending(members)
        if tables.ranks.rank > 0:  # what all ranks already hold must enter the next sum once
            gradients = {each: holders for each, holders in gradients.items() if not each.reduced}
        local = join(tables, gradients)
        ids, counts, total = reduce(tables, local)
        bags = one_id_bags(ids, counts, [table.placement.columns for table in members])
        on_first = np.arange(tables.ranks.size) == 0
        ids_by_rank = {table.name: count * on_first for table, count in zip(members, counts, strict=True)}
        reduced = Gradient(tables.tables, tables.shards, bags, total, NO_SLOTS, ids_by_rank, True)
        _gate(reduced, local.gate)
        for table in members:
            table.gradients = (reduced,)


def _reduce_whole(tables: TableSet, local: Gradient) -> tuple[Tensor, np.ndarray, Tensor]:
    """For small tables: a dense gradient and a mark per touched row, in one all-reduce with no host wait."""
    ranks = tables.ranks
    rows = np.array([table.placement.rows for table in tables.tables], np.int64)
    widths = [table.placement.columns for table in tables.tables]
    size = int(rows @ widths)
    buffer = scratch(size + int(rows.sum()), torch.float32, ranks.device).zero_()
    total, touched = buffer[:size], buffer[size:]
    marks = touched.split_with_sizes(rows.tolist())
    local.bags.add_gradient(matrices(total, rows, widths), local.values(), touched=marks)
    ranks.all_reduce(buffer, _REDUCE)
    for table in tables.tables:
        _count_all_reduce(table, table.placement.rows * (table.placement.columns + 1))
    every_row = _every_row(tuple(rows.tolist()), ranks.device, stream_id(ranks.device))
    return every_row.masked_fill(touched == 0, -1), rows, total


@lru_cache(maxsize=16)
def _every_row(rows: tuple[int, ...], device: torch.device, stream: int) -> Tensor:
    return upload(np.concatenate([np.arange(count) for count in rows]), device)


def _reduce_touched(tables: TableSet, local: Gradient) -> tuple[Tensor, np.ndarray, Tensor]:
    """For large tables: only the rows that some rank touched. The host waits to learn how many those are."""
    ranks, bags, members = tables.ranks, local.bags, tables.tables
    rows, widths = [table.placement.rows for table in members], [table.placement.columns for table in members]
    counts = np.column_stack([sum(each.replica_ids[t.name] for each in t.gradients) for t in members])
    spans = bags.id_spans()[bags.segments.numpy()[:, TABLE].argsort(kind="stable")].tolist()
    mine = torch.cat([bags.ids[:0], *(bags.ids[start:stop] for start, stop in spans)]).long()
    everyone = ranks.all_gather(mine, _REDUCE, counts.sum(1).tolist())  # by rank, then by table

    # Our own bags come first, so that `unique` also numbers our ids among the rows of the union.
    others = np.flatnonzero(np.arange(counts.size) // len(members) != ranks.rank)
    their_bags = int_table(others % len(members), len(bags.offsets) + others, 1, 0, 0, 0)
    union, places, bounds, *_ = unique(
        ids=torch.cat([bags.ids, everyone]),
        offsets=torch.cat([bags.offsets, upload(len(bags.ids) + prefix_sum(counts), ranks.device)]),
        weights=None,
        segments=torch.cat([bags.segments, their_bags]),
        rows=rows,
        blocks=torch.from_numpy(prefix_sum(rows)),
        dtype=torch.int64,
        faults=everyone.new_empty(1),
    )
    touched = np.diff(bounds.cpu().numpy())
    total = scratch(int(touched @ widths), torch.float32, ranks.device).zero_()
    bags._replace(ids=places[: len(bags.ids)]).add_gradient(matrices(total, touched, widths), local.values())
    ranks.all_reduce(total, _REDUCE)
    for table, sent, shared in zip(members, counts[ranks.rank].tolist(), touched.tolist(), strict=True):
        table.stats["bytes_sent"] += 8 * sent * (ranks.size - 1)
        _count_all_reduce(table, shared * table.placement.columns)
    return union[: int(touched.sum())], touched, total


def _reduce_raw(tables: TableSet, local: Gradient) -> tuple[Tensor, np.ndarray, Tensor]:
    """For one dynamic table, whose new ids have no rows yet. An id's sum lies where it first occurs among
    all ranks' ids. An accelerator keeps the other occurrences as rows of zeros, to spare the host a wait."""
    (table,), ranks, bags = tables.tables, tables.ranks, local.bags
    counts = np.sum([each.replica_ids[table.name] for each in table.gradients], axis=0)
    spans = [slice(*span) for span in bags.id_spans().tolist()]
    mine = torch.cat([bags.ids[:0], *(bags.ids[span] for span in spans)]).long()
    ids = ranks.all_gather(mine, _REDUCE, counts.tolist())
    places = first_positions(ids)
    if ids.is_cpu:
        is_first = places == torch.arange(len(ids), device="cpu")
        ids, places = ids[is_first], (is_first.cumsum(0) - 1)[places]

    numbered, first = torch.empty_like(bags.ids, dtype=torch.int64), int(prefix_sum(counts)[ranks.rank])
    for span in spans:
        numbered[span], first = places[first : first + span.stop - span.start], first + span.stop - span.start
    total = scratch(len(ids) * table.placement.columns, torch.float32, ranks.device).zero_()
    bags._replace(ids=numbered).add_gradient([total.view(-1, table.placement.columns)], local.values())
    ranks.all_reduce(total, _REDUCE)
    table.stats["bytes_sent"] += 8 * len(mine) * (ranks.size - 1)
    _count_all_reduce(table, len(total))
    return ids, np.array([len(ids)]), total


def _count_all_reduce(table: ShardedTable, values: int) -> None:
    """What a ring sends."""
    table.stats["bytes_sent"] += 2 * 4 * values * (table.ranks.size - 1) // table.ranks.size
