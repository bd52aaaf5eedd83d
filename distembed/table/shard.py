"""What a table's set, its indexes and its update need to know of it on one rank."""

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
    """One cell of a table's grid, with its values."""

    table: str
    cell: int  # position in `Plan.shards`; 0 for a replica
    rows: range
    columns: range
    storage: Rows
    index: IdIndex | None = None  # of a dynamic table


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


def counts_rows(shard: TableShard, placement: Placement, rank: int) -> bool:
    """Of the shards that hold the same rows of a dynamic table, whether this is the one that counts them."""
    is_copy = shard.columns.start > 0 or (placement.replicated and rank > 0)
    return shard.index is not None and not is_copy
