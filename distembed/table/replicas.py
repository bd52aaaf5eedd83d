"""Sums gradients over the copies of a table, so that every copy takes the same update. A `mask` has a bit for
each table of a `TableSet`. A `Sum` is `(ids, their number in each shard, a gradient row for each id)`.

A plan with `replicas` has a sharded copy in each group of ranks, and a replicated table has a copy in each
group of one. Either way, the owners of a shard replace their own gradients with one that has a bag for each
row, and is the same in all of them, bit for bit. The usual update then applies it.

Only the transport differs. The few owners of a shard send each other their own sums, which is the least that
two or three can send. A replicated table is on every rank, so its sums go through an all-reduce, in which a
row crosses between two nodes twice however many of their ranks have touched it.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from distembed.planning.cost import uses_dense_gradient
from distembed.table.bags import consecutive_spans, id_spans, one_id_offsets
from distembed.table.shard import Member
from distembed.table.table_set import Gradient, TableSet
from distembed_kernels.id_address import first_positions
from distembed_kernels.memory import Constants, scratch, upload
from distembed_kernels.segments import MALFORMED, TABLE, Bags, Segments, int_array, prefix_sum
from distembed_kernels.tables import Matrices
from distembed_kernels.unique import RowBlocks, unique
from distembed_kernels.update import rules, sort_runs, update

_CALL = "the sum of gradients over the tables' copies"
# Ids; how many of them each shard has, as [shards] or as [senders, shards]; and a gradient row for each id.
Sum = tuple[Tensor, np.ndarray, Tensor]


def summing_groups(tables: TableSet, mask: int) -> list[int]:
    """Returns a mask for each group of tables in `mask` whose gradients one collective can sum over their
    copies. Tables with nothing left to sum are left out."""
    unsummed = 0
    for gradient in tables.pending:
        unsummed |= 0 if gradient.reduced else gradient.tables & mask & tables.with_copies
    sharded, unsummed = unsummed & ~tables.replicated, unsummed & tables.replicated
    if not unsummed:
        return [sharded] if sharded else []
    dynamic = unsummed & (tables.dynamic.mask if tables.dynamic else 0)
    fixed, ids = unsummed & ~dynamic, _id_counts_by_rank(tables).sum(0).tolist()
    small = sum(1 << t for t in _table_numbers(tables, fixed) if _sums_densely(tables.members[t], ids[t]))
    groups = sharded, small, fixed & ~small, *(1 << t for t in _table_numbers(tables, dynamic))
    return [each for each in groups if each]


def sum_replicas(tables: TableSet, local: Gradient) -> Gradient:
    """Sums `local`, this rank's gradient for one of `summing_groups`, over all copies. A collective."""
    replica_ids = None
    if local.tables & tables.replicated:
        numbers = np.flatnonzero(tables.flags(local.tables))
        shards = tables.first_shards[numbers]
        ids, counts, total = _all_reduce(tables, numbers, local)
        replica_ids = np.zeros((tables.ranks.size, len(tables.members)), np.int64)
        replica_ids[0, numbers] = counts  # rank 0 brings this sum into the next one
    else:
        ids, counts, total = _exchange_sums(tables, local)
        shards, counts = np.nonzero(counts)[1], counts[counts > 0]

    segments = _summed_segments(
        shards.tobytes(), counts.tobytes(), tables.descriptors.widths[shards].tobytes()
    )
    summed = Bags(ids, one_id_offsets(len(ids), ids.device), None, segments, local.bags.backend)
    is_sorted = local.tables & tables.replicated and tables.dynamic is None and not tables.cached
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


def _exchange_sums(tables: TableSet, local: Gradient) -> Sum:
    """Exchanges distinct ids and their summed gradients among the owners of each shard's copies.

    The result has a row once for each copy that has touched it, in the order of the copies. The host waits to
    learn how many rows those are.
    """
    owners, widths = tables.replica_ranks, tables.descriptors.widths
    distinct = tables.distinct_ids(local.bags)
    tables.ranks.check_earlier_calls()  # ranks that have diverged would exchange messages of different sizes
    bounds = owners.all_gather(distinct.bounds, _CALL, [len(distinct.bounds)] * owners.size)
    counts = np.diff(bounds.cpu().numpy().reshape(owners.size, -1))  # [copies, shards]
    id_counts, value_counts, mine = counts.sum(1).tolist(), (counts @ widths).tolist(), counts[owners.rank]

    ids = distinct.ids[: id_counts[owners.rank]]
    sent = scratch(owners.size * value_counts[owners.rank], torch.float32, tables.device)
    sums = sent[: value_counts[owners.rank]]
    if len(ids):
        numbered = local.bags._replace(ids=distinct.inverse)
        update(
            Matrices(sums.zero_(), mine, widths),
            numbered,
            local.values(),
            rules.ACCUMULATE,
            runs=distinct.runs,
        )
        sent[len(sums) :].view(owners.size - 1, -1).copy_(sums)  # an all-to-all reads each part once
        ids = ids if tables.dynamic is None else _with_raw_ids(tables, ids, mine, local.bags.ids)
    arrived = scratch(sum(value_counts), torch.float32, tables.device)
    transfer = owners.start_all_to_all(sent, [len(sums)] * owners.size, value_counts, _CALL, arrived)
    ids = owners.all_gather(ids, _CALL, id_counts)
    _count_exchange_bytes(tables, local.tables, mine)
    return ids, counts, transfer.wait()


def _with_raw_ids(tables: TableSet, distinct: Tensor, counts: np.ndarray, raw: Tensor) -> Tensor:
    """Returns `distinct`, from `TableSet.distinct_ids`, with the dynamic shards' positions replaced by the
    ids at those positions in `raw`. `counts` `[shards]` splits `distinct` by shard."""
    assert tables.dynamic is not None
    is_dynamic = tables.flags(tables.dynamic.mask)[tables.table_of_shard]
    flags, repeats = upload(np.stack([is_dynamic, counts]), tables.device)
    is_position = flags.bool().repeat_interleave(repeats, output_size=len(distinct))
    return torch.where(is_position, raw[distinct * is_position], distinct)


def _count_exchange_bytes(tables: TableSet, mask: int, row_counts: np.ndarray) -> None:
    """Adds the bytes that `_exchange_sums` sent, for `row_counts` `[shards]`, to each table's `bytes_sent`.

    The message that holds the counts is charged to the first table of `mask`.
    """
    others, sizes = tables.replica_ranks.size - 1, row_counts * (8 + 4 * tables.descriptors.widths)
    by_table = np.diff(prefix_sum(sizes)[tables.first_shards])
    by_table[(mask & -mask).bit_length() - 1] += 8 * (len(row_counts) + 1)
    for table, size in zip(tables.members, (others * by_table).tolist(), strict=True):
        table.stats["bytes_sent"] += size


def _all_reduce(tables: TableSet, numbers: np.ndarray, local: Gradient) -> Sum:
    """Sums the gradients of the replicated tables with these `numbers` over all ranks."""
    members, ids_by_rank = [tables.members[t] for t in numbers], _id_counts_by_rank(tables)[:, numbers]
    shards = tables.first_shards[numbers].tobytes()
    bags = local.bags._replace(segments=local.bags.segments.plan(_select_shards, shards, len(tables.shards)))
    if members[0].dynamic:
        return _all_reduce_by_raw_id(tables, members[0], bags, local, ids_by_rank[:, 0])
    if _sums_densely(members[0], int(ids_by_rank[:, 0].sum())):
        return _all_reduce_dense(tables, members, bags, local)
    return _all_reduce_touched_rows(tables, members, bags, local, ids_by_rank)


def _table_numbers(tables: TableSet, mask: int) -> list[int]:
    """Returns the positions in the set of the tables of `mask`."""
    return np.flatnonzero(tables.flags(mask)).tolist()


def _sums_densely(table: Member, num_ids: int) -> bool:
    """Whether a step with `num_ids` ids should all-reduce the table's gradient as a dense matrix."""
    return uses_dense_gradient(table.placement.rows, table.placement.columns, num_ids)


def _id_counts_by_rank(tables: TableSet) -> np.ndarray:
    """Returns how many ids the pending gradients have for replicated tables, `[ranks, tables]`."""
    counted = [each for each in tables.pending if each.replica_ids is not None]
    return np.sum([each.replica_ids * tables.flags(each.tables) for each in counted], 0)


def _select_shards(segments: Segments, shards: bytes, shard_count: int) -> Segments:
    """Keeps the segments that read `shards` (an int64 array as bytes), and numbers those shards from 0."""
    numbers = np.full(shard_count, -1)
    numbers[np.frombuffer(shards, np.int64)] = np.arange(len(shards) // 8)
    return segments.renumbered(numbers)


@lru_cache(maxsize=16)  # small tables are summed whole, in the same layout at every step
def _summed_segments(*columns: bytes) -> Segments:
    """Returns the segments of a `Sum`, from the bytes of three int64 arrays: shards, counts and widths."""
    shards, counts, widths = (np.frombuffer(each, np.int64) for each in columns)
    starts = prefix_sum(counts * widths)
    array = int_array(shards, prefix_sum(counts)[:-1], counts, starts[:-1], widths, 0)
    return Segments(array, int(starts[-1]), single_ids=True)


def _all_reduce_dense(tables: TableSet, members: list[Member], bags: Bags, local: Gradient) -> Sum:
    """All-reduces small tables' dense gradients, with a flag for each touched row, without a host sync. In
    the result an untouched row has the id -1, so that the update skips it."""
    rows = np.array([table.placement.rows for table in members], np.int64)
    widths = [table.placement.columns for table in members]
    size = int(rows @ widths)
    buffer = scratch(size + int(rows.sum()), torch.float32, tables.device).zero_()
    total, touched = buffer[:size], buffer[size:]
    update(Matrices(total, rows, widths, touched), bags, local.values(), rules.ACCUMULATE)
    tables.ranks.all_reduce(buffer, _CALL)
    for table in members:
        _count_all_reduce_bytes(tables, table, table.placement.rows * (table.placement.columns + 1))
    (every_row,) = _every_row(tuple(rows.tolist())).on(tables.device)
    return every_row.masked_fill(touched == 0, -1), rows, total


@lru_cache(maxsize=16)
def _every_row(row_counts: tuple[int, ...]) -> Constants:
    """Returns the ids of all rows of tables of these sizes, one table after another."""
    return Constants(np.concatenate([np.arange(count) for count in row_counts]))


def _all_reduce_touched_rows(
    tables: TableSet, members: list[Member], bags: Bags, local: Gradient, counts: np.ndarray
) -> Sum:
    """All-reduces large tables' gradients for only the rows that some rank has touched, with one host sync.
    `counts` `[ranks, members]` is how many ids each rank looked up."""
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
        _count_all_reduce_bytes(tables, table, shared * table.placement.columns)
    return union.ids[: int(touched.sum())], touched, total


def _all_reduce_by_raw_id(
    tables: TableSet, table: Member, bags: Bags, local: Gradient, counts: np.ndarray
) -> Sum:
    """All-reduces one dynamic table's gradient by raw id, since its new ids have no rows yet. `counts`
    `[ranks]` is how many ids each rank looked up.

    An id's sum lies where it first occurs among all ranks' ids. An accelerator keeps the other occurrences as
    rows of zeros, to spare the host a wait.
    """
    ranks, width = tables.ranks, table.placement.columns
    spans = [slice(*span) for span in id_spans(bags, local.spans).tolist()]
    mine = torch.cat([bags.ids[:0], *(bags.ids[span] for span in spans)]).long()
    ids = ranks.all_gather(mine, _CALL, counts.tolist())
    positions = first_positions(ids, bags.backend)
    if ids.is_cpu:
        is_first = positions == torch.arange(len(ids), device="cpu")
        ids, positions = ids[is_first], (is_first.cumsum(0) - 1)[positions]

    numbered, first = torch.empty_like(bags.ids, dtype=torch.int64), int(prefix_sum(counts)[ranks.rank])
    for span in spans:
        numbered[span], first = (
            positions[first : first + span.stop - span.start],
            first + span.stop - span.start,
        )
    total = scratch(len(ids) * width, torch.float32, ranks.device).zero_()
    update(
        Matrices(total, [len(ids)], [width]), bags._replace(ids=numbered), local.values(), rules.ACCUMULATE
    )
    ranks.all_reduce(total, _CALL)
    table.stats["bytes_sent"] += 8 * len(mine) * (ranks.size - 1)
    _count_all_reduce_bytes(tables, table, len(total))
    return ids, np.array([len(ids)]), total


def _count_all_reduce_bytes(tables: TableSet, table: Member, num_floats: int) -> None:
    """Adds to the table's `bytes_sent` what each rank sends in a ring all-reduce of `num_floats` floats."""
    table.stats["bytes_sent"] += 2 * 4 * num_floats * (tables.ranks.size - 1) // tables.ranks.size
