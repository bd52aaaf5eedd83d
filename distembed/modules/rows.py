"""Reads and writes one trainable table by id, whether or not it is sharded. Every method is a collective."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from distembed.comm.ranks import Ranks
from distembed.modules.wrapped import local_box
from distembed.planning.placement import Shard
from distembed.table import by_id
from distembed.table.by_id import TableCells
from distembed.table.module import TableModule
from distembed.table.storage.rows import ResidentRows
from distembed.table.table import TableShard
from distembed.tables import TableConfig


class TrainableRows:
    """Access by id to a collection's table `module`. Ids must be valid, int64 and on the CPU."""

    def __init__(self, config: TableConfig, module: Any, ranks: Ranks) -> None:
        self.config, self._module, self._ranks = config, module, ranks
        self.sharded = module.table if isinstance(module, TableModule) else None
        self.dtype: torch.dtype = self.sharded.dtype if self.sharded else module.weight.dtype
        self.device: torch.device = module.weight.device
        self._has_rows = self.sharded is not None or config.dynamic is None

    def read(self, ids: Tensor) -> Tensor:
        """Returns float32 rows `[ids, width]`, on the table's device."""
        out = torch.zeros(len(ids), self.config.embedding_dim, dtype=torch.float32, device=self.device)
        return by_id.read(self._cells(), ids, out) if self._has_rows else out

    def write(self, ids: Tensor, rows: Tensor) -> None:
        cells = self._cells()
        own = {shard.storage.parts["weight"].untyped_storage().data_ptr() for shard in cells.shards}
        if rows.untyped_storage().data_ptr() in own:  # a later round would read what an earlier one wrote
            rows = rows.clone()
        by_id.write(cells, ids, rows, self.sharded)

    def chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields all ids and their rows in chunks, in the table's dtype, on the CPU of every rank."""
        return by_id.held_rows(self._cells()) if self._has_rows else iter(())

    def split_among_ranks(self) -> tuple[Iterator[Iterable[tuple[Tensor, Tensor]]], Ranks]:
        """Deals each row to one rank. Returns this rank's rows, and the ranks that take part.

        The rows come in rounds, each a list of `(ids, weights)` on the table's device.
        """
        if not self._has_rows:
            return iter(()), Ranks(None, self.device)
        cells = by_id.one_copy(self._cells())
        return by_id.partitioned_rows(cells), Ranks(cells.ranks.group, self.device)

    def _cells(self) -> TableCells:
        """Returns which rank holds which part of the table, whether `shard`, DDP or FSDP2 placed it."""
        if self.sharded:
            return TableCells.of(self.sharded)
        name, weight, ranks = self.config.name, self._module.weight, self._ranks
        _, box = local_box(weight)
        boxes = ranks.all_gather_json([[axis.start, axis.stop] for axis in box])
        cells = [Shard(rank, range(*rows), range(*columns)) for rank, (rows, columns) in enumerate(boxes)]
        filled = [cell for cell in cells if cell.rows and cell.columns]
        return TableCells(name, tuple(weight.shape), self.dtype, ranks, filled, own_shards(name, weight))


def own_shards(table: str, weight: Tensor) -> list[TableShard]:
    """Wraps this rank's part of an unsharded table's `weight` in zero or one `TableShard`, with no copy."""
    local, (rows, columns) = local_box(weight)
    return [TableShard(table, 0, rows, columns, ResidentRows.over(local))] if rows and columns else []
