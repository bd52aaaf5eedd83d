"""The grids that a table may be cut into. A kind of sharding, such as `row_wise`, allows a few of them."""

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
COLUMN_ALIGNMENT = (
    4  # column cuts fall on multiples of this where they can, so that rows load as whole vectors
)
MIN_COLUMNS = 8  # in a block; a narrower one adds more overhead than it takes work off its neighbours
MIN_COLUMN_BLOCKS = 8  # of `column_wise` and `grid_shard`, where ranks and columns allow


class GridShape(NamedTuple):
    kind: str
    row_blocks: int
    column_blocks: int
    per_node: int = 0  # each run of this many cells, column block by column block, shares a node; or 0


@lru_cache(maxsize=4096)
def shapes_for(
    kind: str | None, rows: int, columns: int, ranks_by_node: tuple[int, ...]
) -> tuple[GridShape, ...]:
    """Returns the grid shapes to try for a `kind` of sharding, or for all kinds if it is None. No shape has
    more shards than there are ranks.

    `ranks_by_node` counts the allowed ranks in each node that has any.
    """
    ranks, local = sum(ranks_by_node), max(ranks_by_node)
    row_blocks = min(local, rows)
    nodes = sum(allowed >= row_blocks for allowed in ranks_by_node)
    match kind:
        case "table_wise":
            return (GridShape(kind, 1, 1),)
        case "row_wise":
            return (GridShape(kind, min(ranks, rows), 1),)
        case "column_wise":
            return tuple(
                GridShape(kind, 1, column_blocks) for column_blocks in _column_block_counts(columns, ranks)
            )
        case "table_row_wise":
            return (GridShape(kind, row_blocks, 1, row_blocks),)
        case "table_column_wise":
            return (GridShape(kind, 1, min(local, columns), min(local, columns)),)
        case "grid_shard":
            return tuple(
                GridShape(kind, row_blocks, column_blocks, row_blocks)
                for column_blocks in _column_block_counts(columns, nodes)
            )
    return tuple(_unconstrained_shapes(rows, columns, ranks_by_node))


def _unconstrained_shapes(rows: int, columns: int, ranks_by_node: tuple[int, ...]) -> Iterator[GridShape]:
    """Yields the grid shapes to try for a table whose kind of sharding is left to the planner."""
    ranks, local = sum(ranks_by_node), max(ranks_by_node)
    for column_blocks in _block_counts(min(ranks, max(columns // MIN_COLUMNS, 1))):
        for row_blocks in _block_counts(min(ranks // column_blocks, rows)):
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
                if row_blocks <= rows:
                    yield GridShape(kind, row_blocks, column_blocks, min(row_blocks, local))


def _column_block_counts(columns: int, most: int) -> list[int]:
    """The numbers of column blocks to try, up to `most`, when the user has asked for column cuts."""
    least = min(most, columns, MIN_COLUMN_BLOCKS)
    return [
        least,
        *(count for count in _block_counts(min(most, max(columns // MIN_COLUMNS, 1))) if count > least),
    ]


def _block_counts(most: int) -> list[int]:
    """Returns the numbers of blocks to try cutting into: 1, 2, 3, 4, 6, 8, 12, 16, 32, ..., `most`."""
    steps = {1 << power for power in range(most.bit_length())} | {3, 6, 12, most}
    return sorted(count for count in steps if count <= most)


def column_edges(columns: int, column_blocks: int) -> np.ndarray:
    """Returns the `column_blocks + 1` boundaries of even column blocks, aligned where that is possible."""
    grain = (
        COLUMN_ALIGNMENT
        if columns % COLUMN_ALIGNMENT == 0 and columns // COLUMN_ALIGNMENT >= column_blocks
        else 1
    )
    return grain * _even_edges(columns // grain, column_blocks)


def widest(columns: int, column_blocks: np.ndarray) -> np.ndarray:
    """The width of the widest block that `column_edges` gives, for each number of blocks."""
    grain = np.where(
        (columns % COLUMN_ALIGNMENT == 0) & (columns // COLUMN_ALIGNMENT >= column_blocks),
        COLUMN_ALIGNMENT,
        1,
    )
    return grain * -(-columns // (grain * column_blocks))


def row_edges(demand: Demand, row_blocks: int, balance: str) -> np.ndarray:
    """[row_blocks + 1] where the blocks start and end, so that they are about equal in `balance`."""
    rows = demand.table.rows
    if demand.table.index_size:  # a hash spreads the load evenly
        return bucket_start(rows, _even_edges(demand.table.most_row_blocks, row_blocks))
    if balance == "rows" or demand.table.skew is None or not demand.cumulative[RANK_DISTINCT, -1]:
        return _even_edges(rows, row_blocks)
    load = sum(
        weight * demand.cumulative[quantity] / demand.cumulative[quantity, -1]
        for quantity, weight in BALANCES[balance].items()
    )
    edges = np.interp(np.arange(row_blocks + 1) / row_blocks, load, demand.edges).round().astype(np.int64)
    edges[0], edges[-1] = 0, rows
    # A row hotter than a block's share would leave blocks empty: push cuts apart, within the table.
    steps = np.arange(row_blocks + 1)
    return np.minimum(np.maximum.accumulate(edges - steps), rows - row_blocks) + steps


def _even_edges(size: int, blocks: int) -> np.ndarray:
    """Returns the `blocks + 1` boundaries that split `size` items as evenly as possible."""
    steps = np.arange(blocks + 1)
    return size // blocks * steps + np.minimum(steps, size % blocks)
