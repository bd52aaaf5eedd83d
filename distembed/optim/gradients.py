"""The tables' recorded gradients: joined for one kernel launch, or summed per row.

The tables of one call share their ranks, and all those ranks pass the same tables.
"""

from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from distembed.engine.arrays import edges
from distembed.engine.bags import Bags, matrices, one_id_bags
from distembed.engine.ranks import Ranks
from distembed.engine.table import Record, Shard, ShardedTable
from distembed.errors import InputError
from distembed_kernels.memory import floats, upload
from distembed_kernels.segments import BAGS, FIRST_BAG, START


def with_gradients(tables: Iterable[ShardedTable]) -> dict[Ranks, list[ShardedTable]]:
    """Those that have gradients, by their ranks. If a batch turns out bad, the step's gradients are
    forgotten, since other collections may have seen that batch too, and it raises."""
    groups: dict[Ranks, list[ShardedTable]] = {}
    for ranks, members in groupby([table for table in tables if table.records], attrgetter("ranks")):
        groups.setdefault(ranks, []).extend(members)
    for record in {each: None for group in groups.values() for table in group for each in table.records}:
        try:
            if record.check is not None:
                record.check()
        except InputError:
            for table in (*record.tables, *(each for group in groups.values() for each in group)):
                table.records.clear()
            raise
    return groups


def records_of(tables: Iterable[ShardedTable]) -> dict[Record, set[str]]:
    """Each record, with the names of those of `tables` that still wait for it."""
    records: dict[Record, set[str]] = {}
    for table in tables:
        for record in table.records:
            records.setdefault(record, set()).add(table.name)
    return records


def shards_of(tables: Sequence[ShardedTable]) -> list[Shard]:
    return [shard for table in tables for shard in table.shards]


def join(tables: Sequence[ShardedTable]) -> tuple[Bags, Tensor]:
    """All records as one, over `shards_of(tables)`. A single record is not copied, so change nothing."""
    own = tables[0].records
    if len(own) == 1 and own[0].shards == shards_of(tables) and all(table.records == own for table in tables):
        return own[0].bags, own[0].grad
    numbers = {shard: number for number, shard in enumerate(shards_of(tables))}
    parts = [
        (record.bags.renumbered([numbers[s] if s.table in names else -1 for s in record.shards]), record.grad)
        for record, names in records_of(tables).items()
    ]
    if len(parts) == 1:
        return parts[0]
    offsets, first_id, first_bag, start = [], 0, 0, 0
    for bags, grad in parts:  # each keeps its closing offset, which leaves an unused bag between two records
        offsets.append(bags.offsets.long() + first_id)
        bags.segments.numpy()[:, [FIRST_BAG, START]] += first_bag, start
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
    ids, segments = (
        torch.cat([bags.ids for bags, _ in parts]),
        torch.cat([bags.segments for bags, _ in parts]),
    )
    return Bags(ids, torch.cat(offsets), weights, segments, start), torch.cat([grad for _, grad in parts])


def sum_rows(tables: Sequence[ShardedTable]) -> None:
    """Leaves each table with one summed record. A collective where tables are replicated."""
    tables = [table for table in tables if len(table.records) > 1 or not table.records[0].summed]
    for replicated in (False, True):
        if not (chosen := [table for table in tables if table.placement.replicated == replicated]):
            continue
        shards, ranks = shards_of(chosen), chosen[0].ranks
        if replicated and ranks.rank > 0:  # what all ranks already hold must enter the next sum once
            for record, names in records_of(chosen).items():
                if record.summed:
                    _scale_rows(record, names, 0.0)
        widths = [len(shard.columns) for shard in shards]
        bags, grad = join(chosen)
        bags, rows, counts, _ = bags.deduplicated([len(shard.rows) for shard in shards])
        total = _summed(bags, grad, counts, widths)
        if replicated and ranks.size > 1:
            rows, counts, total = _across_ranks(chosen, rows, counts, total)
        record = Record(tuple(chosen), shards, one_id_bags(rows, counts, widths), total, summed=True)
        for table in chosen:
            table.records[:] = [record]


def summed_values(record: Record) -> dict[Shard, Tensor]:
    """Views of a summed record's gradient rows."""
    widths = [len(shard.columns) for shard in record.shards]
    return dict(
        zip(record.shards, matrices(record.grad, record.bags.segments.numpy()[:, BAGS], widths), strict=True)
    )


def scale_gradients(tables: Sequence[ShardedTable], factor: float | Tensor) -> None:
    """Multiplies these tables' gradients, and no other's."""
    waiting = records_of(tables)
    if any(
        record in t.records and t.name not in names
        for record, names in waiting.items()
        for t in record.tables
    ):
        sum_rows(tables)
    for record, names in records_of(tables).items():
        if record.summed and len(names) < len(record.tables):
            _scale_rows(record, names, factor)
        else:
            record.grad.mul_(factor)


def _scale_rows(record: Record, names: set[str], factor: float | Tensor) -> None:
    for shard, values in summed_values(record).items():
        if shard.table in names:
            values.mul_(factor)


def _summed(bags: Bags, grad: Tensor, counts: np.ndarray, widths: list[int]) -> Tensor:
    total = floats(int(counts @ np.array(widths, np.int64)), grad.device).zero_()
    bags.add_gradient(matrices(total, counts, widths), grad)
    return total


def _across_ranks(
    tables: Sequence[ShardedTable], rows: Tensor, counts: np.ndarray, total: Tensor
) -> tuple[Tensor, np.ndarray, Tensor]:
    """Sums replicas' gradients over the rows that any rank touched; no table-sized buffer is needed."""
    ranks, widths = tables[0].ranks, [table.placement.columns for table in tables]
    bases = edges([table.placement.rows for table in tables])

    def per_row(values: np.ndarray, repeats: np.ndarray) -> Tensor:
        values_there, repeats_there = upload(np.stack([values, repeats]), ranks.device)
        return values_there.repeat_interleave(repeats_there, output_size=int(repeats.sum()))

    numbers = rows + per_row(bases[:-1], counts)
    union = torch.cat(ranks.all_gather(numbers)).unique()
    union_edges = torch.searchsorted(union, upload(bases, ranks.device)).cpu().numpy()
    union_counts = np.diff(union_edges)
    places = torch.searchsorted(union, numbers) - per_row(union_edges[:-1], counts)
    total = ranks.all_reduce(_summed(one_id_bags(places, counts, widths), total, union_counts, widths))
    for table, mine, shared in zip(tables, counts.tolist(), union_counts.tolist(), strict=True):
        ring = 2 * 4 * shared * table.placement.columns // ranks.size  # what a ring all-reduce sends to each
        table.stats["bytes_sent"] += (8 * mine + ring) * (ranks.size - 1)
    return union - per_row(bases[:-1], union_counts), union_counts, total
