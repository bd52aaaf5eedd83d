"""The grids of row blocks and column blocks that a table may be cut into. A *kind* of sharding, such as
`row_wise`, allows a few of them. `ranks_by_node` counts the allowed ranks in each node that has any.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from distembed.planning.workload import RANK_DISTINCT, ROWS, SHARE, Demand
from distembed_kernels.buckets import bucket_start

# What row blocks can be made equal in, as a weighted sum of the quantities of `Demand.per_block`.
BALANCES = {
    "rows": {ROWS: 1.0},
    "ids": {SHARE: 1.0},
    "distinct ids": {RANK_DISTINCT: 1.0},
    "rows and ids": {ROWS: 0.5, SHARE: 0.5},
}
COLUMN_ALIGNMENT = 4  # column cuts fall on multiples of this where they can, for vector loads
MIN_COLUMNS = 8  # in a block; a narrower one adds more overhead than it takes work off its neighbours
MIN_COLUMN_BLOCKS = 8  # of `column_wise` and `grid_shard`, where ranks and columns allow


class GridShape(NamedTuple):
    kind: str
    row_blocks: int
    column_blocks: int
    per_node: int = 0  # this many consecutive shards, in column-major order, share a node; 0 for no rule


@lru_cache(maxsize=4096)
def grid_shapes(
    kind: str | None, max_row_blocks: int, num_columns: int, ranks_by_node: tuple[int, ...]
) -> tuple[GridShape, ...]:
    """Returns the grid shapes to try for a `kind` of sharding, or for all kinds if it is None.

    No shape has more shards than there are ranks.
    """
    ranks, local = sum(ranks_by_node), max(ranks_by_node)
    row_blocks = min(local, max_row_blocks)
    nodes = sum(allowed >= row_blocks for allowed in ranks_by_node)
    match kind:
        case "table_wise":
            return (GridShape(kind, 1, 1),)
        case "row_wise":
            return (GridShape(kind, min(ranks, max_row_blocks), 1),)
        case "column_wise":
            return tuple(
                GridShape(kind, 1, column_blocks)
                for column_blocks in _column_block_counts(num_columns, ranks)
            )
        case "table_row_wise":
            return (GridShape(kind, row_blocks, 1, row_blocks),)
        case "table_column_wise":
            return (GridShape(kind, 1, min(local, num_columns), min(local, num_columns)),)
        case "grid_shard":
            return tuple(
                GridShape(kind, row_blocks, column_blocks, row_blocks)
                for column_blocks in _column_block_counts(num_columns, nodes)
            )
    return tuple(_unconstrained_shapes(max_row_blocks, num_columns, ranks_by_node))


def _unconstrained_shapes(
    max_row_blocks: int, num_columns: int, ranks_by_node: tuple[int, ...]
) -> Iterator[GridShape]:
    """Yields the grid shapes to try for a table whose kind of sharding is left to the planner."""
    ranks, local = sum(ranks_by_node), max(ranks_by_node)
    for column_blocks in _block_counts(min(ranks, max(num_columns // MIN_COLUMNS, 1))):
        for row_blocks in _block_counts(min(ranks // column_blocks, max_row_blocks)):
            kind = ("table_wise", "column_wise", "row_wise", "grid")[
                2 * (row_blocks > 1) + (column_blocks > 1)
            ]
            yield GridShape(kind, row_blocks, column_blocks)
        if len(ranks_by_node) == 1 or local == 1:
            continue
        # Row blocks that share nodes, for node_reduce: part of one node, or whole nodes.
        full = ranks_by_node.count(local)
        if column_blocks <= full:
            for row_blocks in {
                *_block_counts(local)[1:],
                *(local * nodes for nodes in _block_counts(full // column_blocks)),
            }:
                kind = (
                    "grid_shard"
                    if column_blocks > 1
                    else "table_row_wise"
                    if row_blocks <= local
                    else "row_wise"
                )
                if row_blocks <= max_row_blocks:
                    yield GridShape(kind, row_blocks, column_blocks, min(row_blocks, local))


def _column_block_counts(num_columns: int, max_blocks: int) -> list[int]:
    """Returns the numbers of column blocks to try for a `column_wise` or `grid_shard` table: ascending, up to
    `max_blocks`, and from `MIN_COLUMN_BLOCKS` where that is possible.
    """
    least = min(max_blocks, num_columns, MIN_COLUMN_BLOCKS)
    return [
        least,
        *(
            count
            for count in _block_counts(min(max_blocks, max(num_columns // MIN_COLUMNS, 1)))
            if count > least
        ),
    ]


def _block_counts(max_blocks: int) -> list[int]:
    """Returns the numbers of blocks to try cutting into: 1, 2, 3, 4, 6, 8, 12, 16, 32, ..., `max_blocks`."""
    steps = {1 << power for power in range(max_blocks.bit_length())} | {3, 6, 12, max_blocks}
    return sorted(count for count in steps if count <= max_blocks)


def column_edges(num_columns: int, num_blocks: int) -> np.ndarray:
    """Returns the `num_blocks + 1` boundaries of even column blocks, at multiples of 4 where possible."""
    grain = (
        COLUMN_ALIGNMENT
        if num_columns % COLUMN_ALIGNMENT == 0 and num_columns // COLUMN_ALIGNMENT >= num_blocks
        else 1
    )
    return grain * _even_edges(num_columns // grain, num_blocks)


def max_column_width(num_columns: int, num_blocks: np.ndarray) -> np.ndarray:
    """Returns the width of the widest block that `column_edges` gives, for each entry of `num_blocks`."""
    grain = np.where(
        (num_columns % COLUMN_ALIGNMENT == 0) & (num_columns // COLUMN_ALIGNMENT >= num_blocks),
        COLUMN_ALIGNMENT,
        1,
    )
    return grain * -(-num_columns // (grain * num_blocks))


def row_edges(demand: Demand, num_blocks: int, balance: str) -> np.ndarray:
    """Returns the `num_blocks + 1` boundaries of row blocks that have about equal shares of `balance`, a key
    of `BALANCES` such as "rows" or "ids".
    """
    rows = demand.table.rows
    if demand.table.index_size:  # a hash spreads the load evenly
        return bucket_start(rows, _even_edges(demand.table.max_row_blocks, num_blocks))
    if balance == "rows" or demand.table.skew is None or not demand.cumulative[RANK_DISTINCT, -1]:
        return _even_edges(rows, num_blocks)
    load = sum(
        weight * demand.cumulative[quantity] / demand.cumulative[quantity, -1]
        for quantity, weight in BALANCES[balance].items()
    )
    edges = np.interp(np.arange(num_blocks + 1) / num_blocks, load, demand.edges).round().astype(np.int64)
    edges[0], edges[-1] = 0, rows
    # A row hotter than a block's share would leave blocks empty: push cuts apart, within the table.
    steps = np.arange(num_blocks + 1)
    return np.minimum(np.maximum.accumulate(edges - steps), rows - num_blocks) + steps


def _even_edges(size: int, num_blocks: int) -> np.ndarray:
    """Returns the `blocks + 1` boundaries that split `size` items as evenly as possible."""
    steps = np.arange(num_blocks + 1)
    return size // num_blocks * steps + np.minimum(steps, size % num_blocks)
