"""Sums the gradients of replicated tables over the ranks, so that every copy takes the same update."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from distembed.planning.cost import reduces_whole
from distembed.table.bags import consecutive_spans, id_spans, one_id_offsets
from distembed.table.shard import Member
from distembed.table.table_set import Gradient, TableSet
from distembed_kernels.fault_words import MALFORMED
from distembed_kernels.id_address import first_positions
from distembed_kernels.memory import Constants, scratch, upload
from distembed_kernels.segments import TABLE, Bags, Segments, int_array, prefix_sum
from distembed_kernels.tables import Matrices
from distembed_kernels.unique import RowBlocks, unique
from distembed_kernels.update import rules, sort_runs, update

_CALL = "the sum of replicated tables' gradients"
Sum = tuple[Tensor, np.ndarray, Tensor]  # ids, how many of them each table has, and a gradient row for each


def summing_groups(tables: TableSet, mask: int) -> list[int]:
    """The masks of the tables that are summed together, among those of `mask` that have new gradients."""
    unsummed = 0
    for gradient in tables.pending:
        unsummed |= 0 if gradient.reduced else gradient.tables & mask
    if not unsummed:
        return []
    dynamic = unsummed & (tables.dynamic.mask if tables.dynamic else 0)
    fixed, ids = unsummed & ~dynamic, _ids_by_rank(tables).sum(0).tolist()
    small = sum(1 << t for t in _numbers(tables, fixed) if _is_small(tables.members[t], ids[t]))
    return [each for each in (small, fixed & ~small, *(1 << t for t in _numbers(tables, dynamic))) if each]


def sum_replicas(tables: TableSet, local: Gradient) -> Gradient:
    """The gradient of one of `summing_groups` over all ranks, from this rank's. A collective."""
    numbers = np.flatnonzero(tables.flags(local.tables))
    members, shards = [tables.members[t] for t in numbers], tables.first_shards[numbers]
    ids_by_rank = _ids_by_rank(tables)[:, numbers]
    segments = local.bags.segments.plan(_renumbered, shards.tobytes(), len(tables.shards))
    bags = local.bags._replace(segments=segments)
    if members[0].dynamic:
        ids, counts, total = _sum_raw_ids(tables, members[0], bags, local, ids_by_rank[:, 0])
    elif _is_small(members[0], int(ids_by_rank[:, 0].sum())):
        ids, counts, total = _sum_whole(tables, members, bags, local)
    else:
        ids, counts, total = _sum_touched(tables, members, bags, local, ids_by_rank)

    segments = _summed_segments(
        shards.tobytes(), counts.tobytes(), tables.descriptors.widths[shards].tobytes()
    )
    summed = Bags(ids, one_id_offsets(len(ids), ids.device), None, segments, bags.backend)
    is_sorted = tables.dynamic is None and not tables.cached
    replica_ids = np.zeros((tables.ranks.size, len(tables.members)), np.int64)
    replica_ids[0, numbers] = counts  # rank 0 brings this sum into the next one
    return Gradient(
        local.tables,
        summed,
        total,
        local.stream,
        spans=consecutive_spans(counts),
        runs=sort_runs(summed, tables.descriptors, distinct=True) if is_sorted else None,
        replica_ids=replica_ids,
        reduced=True,
    )


def _numbers(tables: TableSet, mask: int) -> list[int]:
    return np.flatnonzero(tables.flags(mask)).tolist()


def _is_small(table: Member, ids: int) -> bool:
    return reduces_whole(table.placement.rows, table.placement.columns, ids)


def _ids_by_rank(tables: TableSet) -> np.ndarray:
    """[ranks, tables] the ids of the pending gradients."""
    counted = [each for each in tables.pending if each.replica_ids is not None]
    return np.sum([each.replica_ids * tables.flags(each.tables) for each in counted], 0)


def _renumbered(segments: Segments, shards: bytes, shard_count: int) -> Segments:
    """The segments with these shards called 0, 1 and so on."""
    numbers = np.full(shard_count, -1)
    numbers[np.frombuffer(shards, np.int64)] = np.arange(len(shards) // 8)
    return segments.renumbered(numbers)


@lru_cache(maxsize=16)  # small tables are summed whole, in the same layout at every step
def _summed_segments(*columns: bytes) -> Segments:
    shards, counts, widths = (np.frombuffer(each, np.int64) for each in columns)
    starts = prefix_sum(counts * widths)
    array = int_array(shards, prefix_sum(counts)[:-1], counts, starts[:-1], widths, 0)
    return Segments(array, int(starts[-1]), single_ids=True)


def _sum_whole(tables: TableSet, members: list[Member], bags: Bags, local: Gradient) -> Sum:
    """For small tables: a dense gradient and a float per touched row, in one all-reduce with no host wait."""
    rows = np.array([table.placement.rows for table in members], np.int64)
    widths = [table.placement.columns for table in members]
    size = int(rows @ widths)
    buffer = scratch(size + int(rows.sum()), torch.float32, tables.device).zero_()
    total, touched = buffer[:size], buffer[size:]
    update(Matrices(total, rows, widths, touched), bags, local.values(), rules.ACCUMULATE)
    tables.ranks.all_reduce(buffer, _CALL)
    for table in members:
        _count_all_reduce(tables, table, table.placement.rows * (table.placement.columns + 1))
    (every_row,) = _every_row(tuple(rows.tolist())).on(tables.device)
    return every_row.masked_fill(touched == 0, -1), rows, total


@lru_cache(maxsize=16)
def _every_row(rows: tuple[int, ...]) -> Constants:
    return Constants(np.concatenate([np.arange(count) for count in rows]))


def _sum_touched(
    tables: TableSet, members: list[Member], bags: Bags, local: Gradient, counts: np.ndarray
) -> Sum:
    """For large tables: only the rows that some rank touched. The host waits to learn how many those are."""
    ranks = tables.ranks
    rows, widths = [table.placement.rows for table in members], [table.placement.columns for table in members]
    spans = id_spans(bags, local.spans)[bags.segments.array[:, TABLE].argsort(kind="stable")].tolist()
    mine = torch.cat([bags.ids[:0], *(bags.ids[start:stop] for start, stop in spans)]).long()
    everyone = ranks.all_gather(mine, _CALL, counts.sum(1).tolist())  # by rank, then by table

    # Our own bags come first, so that `unique` also numbers our ids among the rows of the union.
    others = np.flatnonzero(np.arange(counts.size) // len(members) != ranks.rank)
    their_bags = int_array(others % len(members), len(bags.offsets) + others, 1, 0, 0, 0)
    both = Bags(
        torch.cat([bags.ids, everyone]),
        torch.cat([bags.offsets, upload(len(bags.ids) + prefix_sum(counts), ranks.device)]),
        None,
        Segments(np.concatenate([bags.segments.array, their_bags]), bags.segments.size),
        bags.backend,
    )
    union = unique(both, RowBlocks(rows, prefix_sum(rows)), torch.int64, everyone.new_empty(MALFORMED))
    touched = np.diff(union.bounds.cpu().numpy())
    total = scratch(int(touched @ widths), torch.float32, ranks.device).zero_()
    numbered = bags._replace(ids=union.inverse[: len(bags.ids)])
    update(Matrices(total, touched, widths), numbered, local.values(), rules.ACCUMULATE)
    ranks.all_reduce(total, _CALL)
    for table, sent, shared in zip(members, counts[ranks.rank].tolist(), touched.tolist(), strict=True):
        table.stats["bytes_sent"] += 8 * sent * (ranks.size - 1)
        _count_all_reduce(tables, table, shared * table.placement.columns)
    return union.ids[: int(touched.sum())], touched, total


def _sum_raw_ids(tables: TableSet, table: Member, bags: Bags, local: Gradient, counts: np.ndarray) -> Sum:
    """For one dynamic table, whose new ids have no rows yet. An id's sum lies where it first occurs among
    all ranks' ids. An accelerator keeps the other occurrences as rows of zeros, to spare the host a wait."""
    ranks, width = tables.ranks, table.placement.columns
    spans = [slice(*span) for span in id_spans(bags, local.spans).tolist()]
    mine = torch.cat([bags.ids[:0], *(bags.ids[span] for span in spans)]).long()
    ids = ranks.all_gather(mine, _CALL, counts.tolist())
    places = first_positions(ids, bags.backend)
    if ids.is_cpu:
        is_first = places == torch.arange(len(ids), device="cpu")
        ids, places = ids[is_first], (is_first.cumsum(0) - 1)[places]

    numbered, first = torch.empty_like(bags.ids, dtype=torch.int64), int(prefix_sum(counts)[ranks.rank])
    for span in spans:
        numbered[span], first = places[first : first + span.stop - span.start], first + span.stop - span.start
    total = scratch(len(ids) * width, torch.float32, ranks.device).zero_()
    update(
        Matrices(total, [len(ids)], [width]), bags._replace(ids=numbered), local.values(), rules.ACCUMULATE
    )
    ranks.all_reduce(total, _CALL)
    table.stats["bytes_sent"] += 8 * len(mine) * (ranks.size - 1)
    _count_all_reduce(tables, table, len(total))
    return ids, np.array([len(ids)]), total


def _count_all_reduce(tables: TableSet, table: Member, values: int) -> None:
    """What a ring sends."""
    table.stats["bytes_sent"] += 2 * 4 * values * (tables.ranks.size - 1) // tables.ranks.size
