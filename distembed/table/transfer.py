"""Copies between a table's shards and plain tensors. A `part` names one of the table's tensors: "weight", or
the optimizer moment "first" or "second". A row-wise moment is 1-D."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from distembed.comm.ranks import as_bytes
from distembed.table.table import ShardedTable, TableShard

CHUNK_BYTES = 32 * 2**20


def chunks(rows: range, width: int) -> Iterator[range]:
    """Splits `rows` into ranges of at most `CHUNK_BYTES`, where a row is `width` four-byte values."""
    step = max(1, CHUNK_BYTES // (4 * max(1, width)))
    return (rows[first : first + step] for first in range(0, len(rows), step))


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def within(inner: range, outer: range) -> slice:
    """Returns the slice that selects `inner` from an array that covers `outer`."""
    return slice(inner.start - outer.start, inner.stop - outer.start)


def read_shard(shard: TableShard, part: str, rows: range) -> Tensor:
    """Returns `rows`, numbered as in the whole table, of a shard's tensor `part`. It may be a view."""
    return shard.storage.read(part, rows.start - shard.rows.start, rows.stop - shard.rows.start)


def write(shards: Sequence[TableShard], part: str, values: Tensor, row: int = 0, column: int = 0) -> None:
    """Writes `values`, a block of the table that starts at `[row, column]`, to the shards that overlap it.

    Every column shard of a row gets its row-wise moment.
    """
    given = range(row, row + len(values))
    for shard in shards:
        wanted = range(column, column + values.shape[1]) if values.dim() == 2 else shard.columns
        if not (columns := overlap(shard.columns, wanted)):
            continue
        for rows in chunks(overlap(shard.rows, given), len(shard.columns)):
            share = values[within(rows, given)]
            if values.dim() == 2:
                share = share[:, within(columns, wanted)]
            if columns != shard.columns:
                whole = read_shard(shard, part, rows).clone()
                whole[:, within(columns, shard.columns)] = share
                share = whole
            shard.storage.write(part, rows.start - shard.rows.start, share)


def read(table: ShardedTable, part: str, rows: range, out: Tensor) -> Tensor:
    """Gathers `rows` of the table's tensor `part` into `out` on every rank. A collective."""
    ranks, row_wise, call = table.ranks, out.dim() == 1, f"a read of table {table.name!r}"
    group = table.sharding_ranks
    first = ranks.rank - group.rank

    def share(cell_rows: range, columns: range, chunk: range) -> range:
        """Returns the rows of `chunk` that a shard sends. A row-wise moment comes from column 0's shard."""
        return range(0) if row_wise and columns.start else overlap(cell_rows, chunk)

    for chunk in chunks(rows, table.placement.columns):
        mine = [torch.empty(0, dtype=out.dtype, device=ranks.device)]
        for shard in table.shards:
            if held := share(shard.rows, shard.columns, chunk):
                mine.append(read_shard(shard, part, held).reshape(-1).to(ranks.device))
        if table.placement.replicated:
            target = out[within(chunk, rows)]
            target.copy_(mine[1].view_as(target))
            continue
        sent = torch.cat([as_bytes(each) for each in mine])  # autocast leaves bytes alone
        counts = ranks.all_gather_number(len(sent), call)[first : first + group.size].tolist()
        arrived = [each.view(out.dtype) for each in group.all_gather(sent, call, counts).split(counts)]
        for cell in table.placement.shards(group.size):
            if held := share(cell.rows, cell.columns, chunk):
                target = out[within(held, rows)]
                target = target if row_wise else target[:, cell.columns.start : cell.columns.stop]
                target.copy_(arrived[cell.rank][: target.numel()].view_as(target))
                arrived[cell.rank] = arrived[cell.rank][target.numel() :]
    return out


def rows_that_differ(first: Tensor, second: Tensor) -> Tensor:
    """Returns a bool `[rows]`. It compares bits, so a NaN equals itself and the two zeros differ."""
    bits = torch.int16 if first.element_size() == 2 else torch.int32
    mine, theirs = (each.contiguous().view(bits) for each in (first, second))
    return mine != theirs if mine.dim() == 1 else (mine != theirs).any(1)
