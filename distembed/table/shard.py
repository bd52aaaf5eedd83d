"""The records that describe a table, and its shards on this rank, to its `TableSet`."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import torch

from distembed.planning import Placement
from distembed.table.index import IdIndex
from distembed.table.initial import Initial
from distembed.table.storage.rows import Rows
from distembed.tables import Dynamic


@dataclass(eq=False)
class TableShard:
    """A rectangle of a table's rows and columns that this rank holds, with its storage."""

    table: str
    cell: int  # position in the grid, row block by row block
    rows: range
    columns: range
    storage: Rows
    index: IdIndex | None = None  # of a dynamic table
    replica: int = 0  # which of the table's copies it belongs to

    @property
    def counts_rows(self) -> bool:
        """Whether a dynamic table's statistics count this shard: the first column shard of replica 0."""
        return self.index is not None and self.columns.start == 0 and self.replica == 0


class Member(NamedTuple):
    """A table as its `TableSet` knows it. The table refers to the set and not the other way round, so that
    deleting a model frees its rows at once."""

    name: str
    dtype: torch.dtype
    placement: Placement
    dynamic: Dynamic | None
    shards: list[TableShard]
    stats: Counter[str]  # of a collection that holds the table
    initial: Initial
    clock: int  # when it joined the set
