"""The grids that a table may be cut into. Each of the seven kinds is a few of them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from distembed.planning.workload import RANK_DISTINCT, ROWS, SHARE, Demand
from distembed_kernels.buckets import bucket_start

# What row blocks are made equal in: weights for lines of `Demand.within`.
BALANCES = {
    "rows": {ROWS: 1.0},
    "ids": {SHARE: 1.0},
    "distinct ids": {RANK_DISTINCT: 1.0},
    "rows and ids": {ROWS: 0.5, SHARE: 0.5},
}
GRAIN = 4  # column cuts fall on multiples of this where they can, so that rows load as whole vectors
NARROWEST = 8  # columns; a cell of its own for fewer costs more than it spreads
FEWEST_FORCED = 8  # column blocks that a kind asks for, where ranks and columns allow


class GridShape(NamedTuple):
    kind: str
    row_blocks: int
    column_blocks: int
    per_node: int = 0  # this many cells, taken down the columns, share a node; 0 if cells go anywhere


@lru_cache(maxsize=4096)
def shapes_for(kind: str | None, rows: int, columns: int, pools: tuple[int, ...]) -> tuple[GridShape, ...]:
    """`pools` counts the allowed ranks in each node that has any. No shape needs a rank twice."""
    ranks, local = sum(pools), max(pools)
    row_blocks = min(local, rows)
    nodes = sum(pool >= row_blocks for pool in pools)
    match kind:
        case "table_wise":
            return (GridShape(kind, 1, 1),)
        case "row_wise":
            return (GridShape(kind, min(ranks, rows), 1),)
        case "column_wise":
            return tuple(
                GridShape(kind, 1, column_blocks) for column_blocks in _forced_columns(columns, ranks)
            )
        case "table_row_wise":
            return (GridShape(kind, row_blocks, 1, row_blocks),)
        case "table_column_wise":
            return (GridShape(kind, 1, min(local, columns), min(local, columns)),)
        case "grid_shard":
            return tuple(
                GridShape(kind, row_blocks, column_blocks, row_blocks)
                for column_blocks in _forced_columns(columns, nodes)
            )
    return tuple(_free_shapes(rows, columns, pools))


def _free_shapes(rows: int, columns: int, pools: tuple[int, ...]) -> Iterator[GridShape]:
    ranks, local = sum(pools), max(pools)
    for column_blocks in _counts(min(ranks, max(columns // NARROWEST, 1))):
        for row_blocks in _counts(min(ranks // column_blocks, rows)):
            kind = ("table_wise", "column_wise", "row_wise", "grid")[
                2 * (row_blocks > 1) + (column_blocks > 1)
            ]
            yield GridShape(kind, row_blocks, column_blocks)
        if len(pools) == 1 or local == 1:
            continue
        # Row blocks that share nodes, for node_reduce: part of one node, or whole nodes.
        full = pools.count(local)
        if column_blocks <= full:
            for row_blocks in {
                *_counts(local)[1:],
                *(local * nodes for nodes in _counts(full // column_blocks)),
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


def _forced_columns(columns: int, most: int) -> list[int]:
    least = min(most, columns, FEWEST_FORCED)
    return [least, *(count for count in _counts(min(most, max(columns // NARROWEST, 1))) if count > least)]


def _counts(most: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12, 16, 32, 64, ..., `most`."""
    steps = {1 << power for power in range(most.bit_length())} | {3, 6, 12, most}
    return sorted(count for count in steps if count <= most)


def column_edges(columns: int, column_blocks: int) -> np.ndarray:
    grain = GRAIN if columns % GRAIN == 0 and columns // GRAIN >= column_blocks else 1
    return grain * _even(columns // grain, column_blocks)


def widest(columns: int, column_blocks: np.ndarray) -> np.ndarray:
    """The first block of `column_edges`."""
    grain = np.where((columns % GRAIN == 0) & (columns // GRAIN >= column_blocks), GRAIN, 1)
    return grain * -(-columns // (grain * column_blocks))


def row_edges(demand: Demand, row_blocks: int, balance: str) -> np.ndarray:
    rows = demand.table.rows
    if demand.table.index_size:  # a hash spreads the load evenly
        return bucket_start(rows, _even(demand.table.most_row_blocks, row_blocks))
    if balance == "rows" or demand.table.skew is None or not demand.below[RANK_DISTINCT, -1]:
        return _even(rows, row_blocks)
    load = sum(
        weight * demand.below[line] / demand.below[line, -1] for line, weight in BALANCES[balance].items()
    )
    edges = np.interp(np.arange(row_blocks + 1) / row_blocks, load, demand.edges).round().astype(np.int64)
    edges[0], edges[-1] = 0, rows
    # A row hotter than a block's share would leave blocks empty: push cuts apart, within the table.
    steps = np.arange(row_blocks + 1)
    return np.minimum(np.maximum.accumulate(edges - steps), rows - row_blocks) + steps


def _even(size: int, blocks: int) -> np.ndarray:
    steps = np.arange(blocks + 1)
    return size // blocks * steps + np.minimum(steps, size % blocks)
