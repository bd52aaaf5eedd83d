"""Reads and writes a table's rows by id, outside training. A *cell* is a rectangle of the table on one rank,
and a *row block* is the cells that share a range of rows. A dynamic table hashes each id to a *bucket* of
rows.

Reads and writes are collectives. Ids go to their rows' owners at once, and values in rounds of bounded size.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from distembed.comm.ranks import Ranks
from distembed.errors import InputError
from distembed.planning.placement import Shard
from distembed.table.bags import one_id_bags
from distembed.table.dynamic import Admitted, DynamicTables
from distembed.table.index import is_held
from distembed.table.storage.rows import RowSet
from distembed.table.table import ShardedTable, TableShard
from distembed.table.transfer import chunks, read_shard, within
from distembed_kernels.buckets import bucket_start, buckets_of
from distembed_kernels.id_index import ADMITTED, REPLACED
from distembed_kernels.memory import allocate, upload
from distembed_kernels.registry import backend
from distembed_kernels.segments import Bags

_CPU = torch.device("cpu")
# For each dynamic shard: the table's clock at its last write, and the rows written at that clock.
_written: WeakKeyDictionary[TableShard, tuple[int, RowSet]] = WeakKeyDictionary()


class TableCells(NamedTuple):
    """Says which rank holds which cell of a sharded table, or of a weight under DDP or FSDP2."""

    name: str
    shape: tuple[int, int]
    dtype: torch.dtype
    ranks: Ranks
    cells: list[Shard]  # of all ranks, in rank order; several may be copies of one rectangle
    shards: list[TableShard]  # this rank's cells, in the same order
    dynamic: ShardedTable | None = None  # the table, if it is dynamic
    own_copy: list[Shard] | None = None  # the cells that this rank's lookups read, if it is sharded

    @classmethod
    def of(cls, table: ShardedTable) -> "TableCells":
        """Describes which rank holds which rows and columns of a sharded table."""
        shape = table.placement.rows, table.placement.columns
        cells = sorted(table.plan.shards(table.name), key=lambda cell: cell.rank)
        dynamic = table if table.dynamic else None
        size = table.sharding_ranks.size
        own_copy = [cell for cell in cells if cell.rank // size == table.ranks.rank // size]
        return cls(table.name, shape, table.dtype, table.ranks, cells, table.shards, dynamic, own_copy)


def read(table: TableCells, ids: Tensor, out: Tensor) -> Tensor:
    """Fills and returns `out` `[ids, columns]` with the rows of `ids` (int64, on the CPU). A collective."""
    route = _Route(table, ids, writing=False)
    asked = route.send_ids()
    rows = _rows_of(table, [torch.cat(each) for each in asked])
    by_sender = [each.split([len(part) for part in parts]) for each, parts in zip(rows, asked, strict=True)]
    for span in route.rounds():
        with table.ranks.together(route.call):
            values = [
                [_read_weights(shard, part[span]) for part in parts]
                for shard, parts in zip(table.shards, by_sender, strict=True)
            ]
        for cell, picked, arrived in zip(
            table.cells, route.picks, route.send_back(values, span), strict=True
        ):
            out[picked[span].to(out.device), cell.columns.start : cell.columns.stop] = arrived.to(out)
    return out


def write(table: TableCells, ids: Tensor, values: Tensor, sharded: ShardedTable | None) -> None:
    """Sets the rows of `ids` to `values` `[ids, columns]`, and their optimizer state to zero. A collective.

    Of a repeated id, the first from the lowest rank wins. `sharded` is the table, or None if it is unsharded.
    """
    route = _Route(table, ids, writing=True)
    given = route.send_ids()
    every = [torch.cat(parts) for parts in given]
    winners = [torch.from_numpy(np.unique(each.numpy(), return_index=True)[1]) for each in every]
    distinct = [each[first] for each, first in zip(every, winners, strict=True)]
    if table.dynamic:
        index, bags = _index_of(table.dynamic), _ids_as_bags(table.dynamic, distinct)
        found = index.find(bags)
        _check_evictions(table.dynamic, index.try_admit(bags, found, writing=True), distinct)
    if sharded:
        sharded.half_updated = True
    if table.dynamic:
        rows = list(index.admit(bags, found, writing=True).rows.cpu().split([len(each) for each in distinct]))
        if clock := table.dynamic.clock:  # before the first step every row is a written one
            for shard, some in zip(table.shards, rows, strict=True):
                _rows_written_since_step(shard, clock).add(some.numpy())
    else:
        rows = _rows_of(table, distinct)

    targets = []  # by shard and sender: each id's row, or -1 where it repeats an earlier one
    for each, parts, first, won in zip(every, given, winners, rows, strict=True):
        targets.append(torch.full_like(each, -1).index_copy_(0, first, won).split(list(map(len, parts))))
    for span in route.rounds():
        arrived = route.send_values(values, span)
        with table.ranks.together(route.call):
            for shard, parts, weights in zip(table.shards, targets, arrived, strict=True):
                for part, weight in zip(parts, weights, strict=True):
                    _write_weights(shard, part[span], weight)
    if sharded:
        sharded.mark_loaded()


def _rows_written_since_step(shard: TableShard, clock: int) -> RowSet:
    """Returns the `RowSet` in which writes record a dynamic shard's rows. It empties when `clock` changes."""
    if _written.get(shard, (None,))[0] != clock:
        _written[shard] = clock, RowSet()
    return _written[shard][1]


def _check_evictions(table: ShardedTable, dry_run: Admitted, ids: Sequence[Tensor]) -> None:
    """Raises `InputError` if a write to a dynamic table, simulated in `dry_run`, would evict a row while the
    table has spare capacity, or evict a row that was written since the last step. A collective.

    So writing in chunks keeps what one call would keep. `ids` has a tensor for each shard.
    """
    ranks, call, sizes = table.ranks, f"a write of table {table.name!r}", list(map(len, ids))
    counted = [shard.counts_rows for shard in table.shards]
    counts = dry_run.counts.cpu().numpy()[np.array(counted, bool)].sum(0)
    if not (evicted := int(ranks.all_gather_number(int(counts[REPLACED]), call).sum())):
        return
    loses_written = not table.clock
    for shard, rows, fresh in zip(
        table.shards, dry_run.rows.cpu().split(sizes), dry_run.fresh.cpu().split(sizes), strict=True
    ):
        taken = rows[fresh != 0].numpy()
        loses_written |= bool(np.isin(taken, _rows_written_since_step(shard, table.clock).ascending()).any())
    mine = table.rows_held() + int(counts[ADMITTED]), loses_written
    needed, any_written = np.sum(ranks.all_gather_json(mine, call), 0).tolist()
    if any_written or needed <= table.placement.rows:
        raise InputError(
            f"table {table.name!r}: {evicted} new id(s) find no room, since their buckets are full, and "
            f"would evict {'rows that were just written' if any_written else 'rows although it is not full'}"
            f". Raise num_embeddings, now {table.placement.rows}, to twice the number of ids"
        )


def held_rows(table: TableCells) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields all rows in use, in chunks of `(ids, weights)` on the CPU. Every rank gets every chunk."""
    table = one_copy(table)
    ranks, width, call = table.ranks, table.shape[1], f"a read of table {table.name!r}"
    for block, owners in _row_blocks(table).items():
        shards = [shard for shard in table.shards if shard.rows == block]
        for chunk in chunks(block, width + 2):
            ids = torch.arange(chunk.start, chunk.stop, device="cpu")
            rows = ids - block.start
            if table.dynamic:
                rows, ids = _gather_occupied_rows(table.dynamic, shards, chunk, ranks, call)
            if not len(ids):
                continue
            with ranks.together(call):
                sent = _concatenate(
                    [_read_weights(shard, rows) for shard in shards], table.dtype, ranks.device
                )
            sizes = [len(ids) * len(cell.columns) for cell in owners]
            counts = np.bincount([cell.rank for cell in owners], sizes, ranks.size).astype(np.int64)
            arrived = ranks.all_gather(sent, call, counts.tolist()).cpu()
            out = allocate((len(ids), width), table.dtype, _CPU)
            for cell, values in zip(owners, arrived.split(sizes), strict=True):
                out[:, cell.columns.start : cell.columns.stop] = values.view(len(ids), -1)
            yield ids, out


def _gather_occupied_rows(
    table: ShardedTable, shards: list[TableShard], chunk: range, ranks: Ranks, call: str
) -> tuple[Tensor, Tensor]:
    """Returns `(row numbers in the shard, ids)` for the occupied rows in `chunk` of a dynamic table.

    A collective. `shards` are this rank's shards that hold `chunk`; with none, it gets the ids but no row
    numbers.
    """
    rows, ids = upload([], _CPU), upload([], ranks.device)
    if shards:
        held, held_ids = _occupied_rows(table, shards[0], chunk)
        rows = held.cpu() + (chunk.start - shards[0].rows.start)
        if shards[0].columns.start == 0:
            ids = held_ids
    return rows, ranks.all_gather(ids, call).cpu()


def _occupied_rows(table: ShardedTable, shard: TableShard, chunk: range) -> tuple[Tensor, Tensor]:
    """Returns `(positions in the chunk, ids)` for the occupied rows in `chunk` of a dynamic shard."""
    index, span = shard.index, within(chunk, shard.rows)
    assert index is not None
    held = is_held(index.parts["scores"][span], index.rule, table.clock).nonzero()[:, 0]
    return held, index.parts["ids"][span][held]


def partitioned_rows(table: TableCells) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Partitions the rows in use among the ranks. Each round yields a list of this rank's `(ids, weights)`,
    with all columns and on the table's device. A collective.

    `table` comes from `one_copy`. Only the columns that another rank holds are sent.
    """
    blocks = _row_blocks(table)
    most_cells = max(Counter(cell.rank for cell in table.cells).values())
    by_block = [chunks(block, (table.shape[1] + 2) * most_cells) for block in blocks]
    for some in zip_longest(*by_block, fillvalue=range(0)):
        # A chunk is dealt out among the cells of its row block.
        shares = [
            (chunk[len(chunk) * n // len(cells) : len(chunk) * (n + 1) // len(cells)], cell)
            for chunk, cells in zip(some, blocks.values(), strict=True)
            for n, cell in enumerate(cells)
        ]
        found = []
        for span, shard, rows in _gather_whole_rows(table, [(span, cell) for span, cell in shares if span]):
            if table.dynamic:
                held, ids = _occupied_rows(table.dynamic, shard, span)
                found.append((ids, rows[held]))
            else:
                found.append((torch.arange(span.start, span.stop, device=rows.device), rows))
        yield found


def _gather_whole_rows(
    table: TableCells, shares: list[tuple[range, Shard]]
) -> list[tuple[range, TableShard, Tensor]]:
    """Gathers all columns of each `(row range, cell)` in `shares` on that cell's rank. A collective.

    Returns `(row range, shard, weights [rows, columns])` for each of this rank's shares.
    """
    ranks, blocks, call = table.ranks, _row_blocks(table), f"a read of table {table.name!r}"
    shards = {(shard.rows, shard.columns): shard for shard in table.shards}
    mine = [(span, shards[cell.rows, cell.columns]) for span, cell in shares if cell.rank == ranks.rank]
    parts, send = [], [0] * ranks.size
    with ranks.together(call):
        for span, target in sorted(shares, key=lambda share: share[1].rank):
            for cell in blocks[target.rows]:
                if cell.rank == ranks.rank:
                    parts.append(read_shard(shards[cell.rows, cell.columns], "weight", span))
                    send[target.rank] += parts[-1].numel()
    if len(blocks) == len(table.cells):  # no column cuts
        return [(*each, part.to(table.ranks.device)) for each, part in zip(mine, parts, strict=True)]

    whole = [allocate((len(span), table.shape[1]), table.dtype, ranks.device) for span, _ in mine]
    targets: list[list[Tensor]] = [[] for _ in range(ranks.size)]  # by sender
    for (_, shard), rows in zip(mine, whole, strict=True):
        for cell in blocks[shard.rows]:
            targets[cell.rank].append(rows[:, cell.columns.start : cell.columns.stop])
    receive = [sum(map(Tensor.numel, each)) for each in targets]
    arrived = ranks.all_to_all(_concatenate(parts, table.dtype, ranks.device), send, receive, call)
    in_order = [view for each in targets for view in each]
    for view, values in zip(in_order, arrived.split(list(map(Tensor.numel, in_order))), strict=True):
        view.copy_(values.view(view.shape))
    return [(*each, rows) for each, rows in zip(mine, whole, strict=True)]


def one_copy(table: TableCells) -> TableCells:
    """Returns `table` without its replicas, so that each rectangle has one cell. If every rank holds the
    whole table, the result has a world size of 1, so that reading it sends nothing."""
    cells, table = _distinct_cells(table), table._replace(own_copy=None)
    if len(cells) == 1 and len(table.cells) == table.ranks.size:
        return table._replace(ranks=Ranks(None, table.ranks.device), cells=[cells[0]._replace(rank=0)])
    mine = {(cell.rows, cell.columns) for cell in cells if cell.rank == table.ranks.rank}
    shards = [shard for shard in table.shards if (shard.rows, shard.columns) in mine]
    return table._replace(cells=cells, shards=shards)


def _row_blocks(table: TableCells) -> dict[range, list[Shard]]:
    """Groups the cells by their range of rows. Each group is in rank order."""
    blocks: dict[range, list[Shard]] = {}
    for cell in sorted(table.cells, key=lambda cell: cell.rows.start):
        blocks.setdefault(cell.rows, []).append(cell)
    return blocks


def replace_all(table: ShardedTable, ids: Tensor, values: Tensor) -> None:
    """Replaces a dynamic table's contents with `ids` and their `values` `[ids, columns]`.

    The ids must be distinct, fit in the table, and be the same on every rank, so nothing is sent. An id that
    already has a row keeps its eviction score and optimizer state.
    """
    starts = _first_bucket_rows(ids, table.placement.rows)
    picks = [((starts >= s.rows.start) & (starts < s.rows.stop)).nonzero()[:, 0] for s in table.shards]
    cells, index = TableCells.of(table), _index_of(table)
    kept = _rows_of(cells, [ids[picked] for picked in picks])
    with table.loading():
        for shard, rows in zip(table.shards, kept, strict=True):
            assert shard.index is not None
            shard.index.keep_only(rows[rows >= 0])
    new = [picked[rows < 0] for picked, rows in zip(picks, kept, strict=True)]
    bags = _ids_as_bags(table, [ids[picked] for picked in new])
    given = index.admit(bags, index.find(bags), writing=True).rows.cpu().split(list(map(len, new)))
    for shard, picked, rows, fresh, fresh_rows in zip(table.shards, picks, kept, new, given, strict=True):
        _write_in_chunks(shard, rows, values, picked, reset_state=False)
        _write_in_chunks(shard, fresh_rows, values, fresh, reset_state=True)
    table.mark_loaded()


def _write_in_chunks(
    shard: TableShard, rows: Tensor, values: Tensor, picked: Tensor, reset_state: bool
) -> None:
    """Writes the shard's columns of `values[picked]` to its `rows`, a bounded number at a time."""
    columns = values[:, shard.columns.start : shard.columns.stop]
    for run in chunks(range(len(rows)), len(shard.columns)):
        span = slice(run.start, run.stop)
        _write_weights(shard, rows[span], columns[picked[span].to(values.device)], reset_state)


def ids_without_room(ids: Tensor, capacity: int) -> int:
    """Counts the distinct `ids` that would overflow their buckets in an empty table of `capacity` rows."""
    buckets, counts = buckets_of(ids, capacity).unique(return_counts=True)
    sizes = bucket_start(capacity, buckets + 1) - bucket_start(capacity, buckets)
    return int((counts - sizes).clamp(min=0).sum())


def _first_bucket_rows(ids: Tensor, capacity: int) -> Tensor:
    """Returns the first row of each id's bucket in a dynamic table."""
    return bucket_start(capacity, buckets_of(ids, capacity))


def _distinct_cells(table: TableCells) -> list[Shard]:
    """Returns the first copy of each cell, or this rank's own cell if every rank holds the whole table."""
    first = {(cell.rows, cell.columns): cell for cell in reversed(table.cells)}
    if len(first) == 1 and len(table.cells) == table.ranks.size:
        return [table.cells[table.ranks.rank]]
    return [cell for cell in table.cells if first[cell.rows, cell.columns] is cell]


def _index_of(table: ShardedTable) -> DynamicTables:
    """Returns the id-to-row index of this one dynamic table."""
    return DynamicTables([table.member()], table.ranks)


def _ids_as_bags(table: ShardedTable, ids: Sequence[Tensor]) -> Bags:
    """Packs a tensor of ids for each shard into the bags that the index takes."""
    counts = np.array([len(each) for each in ids], np.int64)
    widths = [len(shard.columns) for shard in table.shards]
    return one_id_bags(
        _concatenate(ids, torch.int64, table.ranks.device), counts, widths, backend(table.ranks.device)
    )


def _rows_of(table: TableCells, ids: Sequence[Tensor]) -> list[Tensor]:
    """Maps each shard's `ids` to row numbers in that shard, on the CPU. An id that has no row gives -1."""
    if table.dynamic is None:
        return [each - shard.rows.start for each, shard in zip(ids, table.shards, strict=True)]
    found = _index_of(table.dynamic).find(_ids_as_bags(table.dynamic, ids))
    return list(found.rows.cpu().split([len(each) for each in ids]))


def _read_weights(shard: TableShard, rows: Tensor) -> Tensor:
    """Returns the weights `[rows, width]` of a shard's rows, with zeros for a row of -1."""
    weight, found = shard.storage.parts["weight"], (rows >= 0).nonzero()[:, 0]
    if shard.storage.cached:
        distinct, inverse = rows[found].unique(return_inverse=True)
        values = shard.storage.take(distinct)["weight"][inverse.to(weight.device)]
    else:
        values = weight[rows[found].to(weight.device)]
    if len(found) == len(rows):
        return values
    out = weight.new_zeros(len(rows), weight.shape[1])
    out[found.to(weight.device)] = values
    return out


def _write_weights(shard: TableShard, rows: Tensor, weights: Tensor, reset_state: bool = True) -> None:
    """Writes `weights` `[rows, width]` to a shard's distinct `rows`, skipping a row of -1.

    With `reset_state`, it also zeroes the optimizer state of those rows.
    """
    rows, order = rows.sort()
    rows, order = rows[rows >= 0], order[rows >= 0]
    if len(rows):
        parts = shard.storage.parts.items() if reset_state else ()
        state = {name: part.new_zeros(len(rows), *part.shape[1:]) for name, part in parts if name != "weight"}
        shard.storage.put(rows, {"weight": weights[order.to(weights.device)], **state})


def _concatenate(parts: Sequence[Tensor], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Flattens the tensors in `parts`, and concatenates them into a new one of this dtype and device."""
    sizes = [part.numel() for part in parts]
    flat = allocate(sum(sizes), dtype, device)
    for target, part in zip(flat.split(sizes), parts, strict=True):
        target.view(part.shape).copy_(part)
    return flat


class _Route:
    """The all-to-alls of one read or write by id, between each rank and the cells that hold its ids' rows. A
    read asks one replica, and a write all. Nested lists are indexed `[local shard][sending rank]`."""

    def __init__(self, table: TableCells, ids: Tensor, writing: bool) -> None:
        """Groups `ids` by the cell that holds their rows, and all-gathers the counts. A collective."""
        self._table, self._ids, ranks = table, ids, table.ranks
        self.call = f"a {'write' if writing else 'read'} of table {table.name!r}"
        keys, order = (_first_bucket_rows(ids, table.shape[0]) if table.dynamic else ids).sort(stable=True)
        asked = set(table.cells if writing else table.own_copy or _distinct_cells(table))
        self.picks = []  # by cell: positions in `ids`
        for cell in table.cells:
            start, stop = keys.numpy().searchsorted([cell.rows.start, cell.rows.stop])
            self.picks.append(order[start : stop if cell in asked else start])
        mine, sizes = upload(list(map(len, self.picks)), ranks.device), [len(self.picks)] * ranks.size
        self._counts = ranks.all_gather(mine, self.call, sizes).cpu().numpy().reshape(ranks.size, -1)
        self._owners = np.array([cell.rank for cell in table.cells])
        self._widths = np.array([len(cell.columns) for cell in table.cells])

    def rounds(self) -> Iterator[slice]:
        """Yields a slice for each round of transfers: which of its ids for each cell a rank handles then."""
        for run in chunks(range(self._counts.max()), self._table.shape[1] * self._table.ranks.size):
            yield slice(run.start, run.stop)

    def send_ids(self) -> list[list[Tensor]]:
        """Sends the ids to their owners. Returns those received, by shard and sender, on the CPU."""
        parts = [self._ids[picked] for picked in self.picks]
        return self._send_to_owners(parts, self._counts, torch.int64, _CPU)

    def send_values(self, values: Tensor, span: slice) -> list[list[Tensor]]:
        """Sends one round of `values` `[ids, columns]`. Returns those received, by shard and sender."""
        table = self._table
        parts = [
            values[:, cell.columns.start : cell.columns.stop][picked[span].to(values.device)]
            for cell, picked in zip(table.cells, self.picks, strict=True)
        ]
        arrived = self._send_to_owners(parts, self._sizes(span), table.dtype, table.ranks.device)
        return [
            [part.view(-1, len(shard.columns)) for part in parts]
            for shard, parts in zip(table.shards, arrived, strict=True)
        ]

    def send_back(self, values: list[list[Tensor]], span: slice) -> list[Tensor]:
        """Sends the rows that were read back to the ranks that asked. Returns those received, by cell."""
        ranks, sizes = self._table.ranks, self._sizes(span)
        parts = [by_sender[rank] for rank in range(ranks.size) for by_sender in values]
        sent = _concatenate(parts, self._table.dtype, ranks.device)
        receive, send = self._splits(sizes)
        arrived = ranks.all_to_all(sent, send, receive, self.call).split(sizes[ranks.rank].tolist())
        return [part.view(-1, width) for part, width in zip(arrived, self._widths.tolist(), strict=True)]

    def _sizes(self, span: slice) -> np.ndarray:
        """Returns how many values each rank exchanges with each cell in a round, `[ranks, cells]`."""
        return (self._counts.clip(span.start, span.stop) - span.start) * self._widths

    def _splits(self, sizes: np.ndarray) -> tuple[list[int], list[int]]:
        """Returns the send and receive splits to the owners, from `sizes` `[ranks, cells]`."""
        me = self._table.ranks.rank
        theirs = [int(sizes[me, self._owners == rank].sum()) for rank in range(len(sizes))]
        return theirs, sizes[:, self._owners == me].sum(1).tolist()

    def _send_to_owners(
        self, parts: list[Tensor], sizes: np.ndarray, dtype: torch.dtype, device: torch.device
    ) -> list[list[Tensor]]:
        """Sends `parts[i]` to cell `i`'s rank. Returns the tensors received, by shard and sender."""
        ranks, num_shards = self._table.ranks, len(self._table.shards)
        flat = ranks.all_to_all(_concatenate(parts, dtype, ranks.device), *self._splits(sizes), self.call)
        arrived = flat.to(device).split(sizes[:, self._owners == ranks.rank].ravel().tolist())
        return [list(arrived[shard::num_shards]) for shard in range(num_shards)]
