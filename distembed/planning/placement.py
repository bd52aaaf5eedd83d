"""A table's placement: how it is cut into a grid of shards (*cells*), which rank owns each, the *strategy* by
which pooled results return to the requesting rank, and where the rows are stored.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from distembed.errors import PlanError
from distembed.planning.validation import integer, integers, items, set_frozen

KINDS = (
    "table_wise",
    "row_wise",
    "column_wise",
    "table_row_wise",
    "table_column_wise",
    "grid_shard",
    "data_parallel",
)
STRATEGIES = ("direct", "gather", "node_reduce")


@dataclass(frozen=True)
class SSD:
    """A storage tier: a table's rows are stored in files, behind a cache on each rank's device.

    Args:
        directory: A local folder for scratch files, which need not be shared between nodes.
        cache_rows: The rows in each shard's cache: at least the distinct rows that one step needs from it.

    Example:
        >>> plan = de.plan(model, storage={"item": de.SSD("rows", cache_rows=100)})
    """

    directory: str | os.PathLike[str]
    cache_rows: int

    def __post_init__(self) -> None:
        set_frozen(
            self,
            directory=checked_ssd_directory(self.directory),
            cache_rows=integer("cache_rows", self.cache_rows, 1),
        )


def checked_ssd_directory(directory: object) -> str:
    """Returns `directory` as a string. Raises `PlanError` unless it is a local path."""
    if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
        raise PlanError(f"the SSD directory is {directory!r}, expected a path")
    if "://" in os.fspath(directory):
        raise PlanError(f"the SSD directory is the URL {directory}, expected a folder on a disk")
    return os.fspath(directory)


@dataclass(frozen=True)
class Host:
    """A storage tier: a table's rows are stored in host memory, behind a cache on each rank's device.

    Args:
        cache_rows: The rows in each shard's cache: at least the distinct rows that one step needs from it.

    Example:
        >>> plan = de.plan(model, storage={"item": de.Host(cache_rows=100)})
    """

    cache_rows: int

    def __post_init__(self) -> None:
        set_frozen(self, cache_rows=integer("cache_rows", self.cache_rows, 1))


@dataclass(frozen=True)
class Grid:
    """A table cut by hand into cells, for `plan(sharding=...)`. A rank may own several cells, or none.

    Args:
        row_cuts: The rows, ascending, at which a new block starts, without 0.
        column_cuts: The same for columns.
        ranks: The owner of each cell, as `ranks[row block][column block]`.

    Example:
        >>> grid = de.Grid(row_cuts=[100], column_cuts=[8], ranks=[[0, 1], [2, 2]])
        >>> de.plan(model, de.Topology(3), sharding={"item": grid}).shards("item")[1]
        Shard(rank=1, rows=range(0, 100), columns=range(8, 16))
    """

    row_cuts: Sequence[int]
    column_cuts: Sequence[int]
    ranks: Sequence[Sequence[int]]

    def __post_init__(self) -> None:
        """Checks that the cuts rise and that each cell has a rank, and stores them as tuples."""
        row_cuts, column_cuts = (
            _checked_cuts("row_cuts", self.row_cuts),
            _checked_cuts("column_cuts", self.column_cuts),
        )
        ranks = tuple(integers("a row of ranks", row, 0) for row in items("ranks", self.ranks))
        height, width = len(row_cuts) + 1, len(column_cuts) + 1
        if [len(row) for row in ranks] != [width] * height:
            raise PlanError(
                f"ranks is {self.ranks!r}, expected {height} list(s) of {width}: a rank for each cell"
            )
        set_frozen(self, row_cuts=row_cuts, column_cuts=column_cuts, ranks=ranks)


class Shard(NamedTuple):
    """One cell of a table, as `Plan.shards` gives it.

    Attributes:
        rank: The rank that holds it.
        rows: Its rows.
        columns: Its columns.
    """

    rank: int
    rows: range
    columns: range


@dataclass(frozen=True)
class Placement:
    """A table of `rows` × `columns` as a grid with an owner per cell, or whole on every rank."""

    rows: int
    columns: int
    row_cuts: tuple[int, ...] = ()
    column_cuts: tuple[int, ...] = ()
    ranks: tuple[tuple[int, ...], ...] = ()  # [row block][column block]; empty where replicated
    replicated: bool = False
    strategy: str = "direct"  # for pooled features; sequence features always gather
    storage: SSD | Host | None = None
    kind: str = field(default="grid", compare=False)  # a label for reports, like `reason`
    reason: str = field(default="", compare=False)
    adaptive: bool = False  # `strategy` is only the planner's guess, which each batch may overrule

    def __post_init__(self) -> None:
        """Raises `PlanError` unless the shape, cuts, owners, strategy and storage are valid together."""
        set_frozen(self, rows=integer("rows", self.rows, 1), columns=integer("columns", self.columns, 1))
        check_strategy_and_storage(self.strategy, self.storage)
        if not isinstance(self.replicated, bool):
            raise PlanError(f"replicated is {self.replicated!r}, expected true or false")
        if self.replicated:
            if self.row_cuts or self.column_cuts or self.ranks or self.strategy != "direct" or self.adaptive:
                raise PlanError("a replicated table has no cuts, owners or return strategy")
            set_frozen(self, row_cuts=(), column_cuts=(), ranks=())
            return
        grid = Grid(self.row_cuts, self.column_cuts, self.ranks)
        set_frozen(self, row_cuts=grid.row_cuts, column_cuts=grid.column_cuts, ranks=grid.ranks)
        for axis, cuts, size in ("row", self.row_cuts, self.rows), ("column", self.column_cuts, self.columns):
            if cuts and cuts[-1] >= size:
                raise PlanError(f"a {axis} cut is {cuts[-1]}, expected less than the table's {size} {axis}s")

    @property
    def row_edges(self) -> tuple[int, ...]:
        """The boundaries of the row blocks: 0, the row cuts, and the number of rows."""
        return (0, *self.row_cuts, self.rows)

    @property
    def column_edges(self) -> tuple[int, ...]:
        """The boundaries of the column blocks: 0, the column cuts, and the number of columns."""
        return (0, *self.column_cuts, self.columns)

    def check_ranks(self, world_size: int) -> None:
        """Raises `PlanError` if a cell is on a rank outside a world of this size."""
        if (last := max(map(max, self.ranks), default=0)) >= world_size:
            raise PlanError(f"a cell is on rank {last}, expected one of 0 to {world_size - 1}")

    def shards(self, world_size: int) -> list[Shard]:
        """Returns the cells, row block by row block; for a replicated table, the whole of it on each rank."""
        if self.replicated:
            return [Shard(rank, range(self.rows), range(self.columns)) for rank in range(world_size)]
        return [
            Shard(rank, range(*rows), range(*columns))
            for rows, owners in zip(pairwise(self.row_edges), self.ranks, strict=True)
            for columns, rank in zip(pairwise(self.column_edges), owners, strict=True)
        ]


def check_strategy_and_storage(strategy: object, storage: object) -> None:
    """Raises `PlanError` unless `strategy` is a known one and `storage` is an `SSD`, a `Host` or None."""
    if strategy not in STRATEGIES:
        raise PlanError(f"the strategy is {strategy!r}, expected one of {', '.join(STRATEGIES)}")
    if not isinstance(storage, SSD | Host | None):
        raise PlanError(f"the storage is {storage!r}, expected distembed.SSD or distembed.Host")


def _checked_cuts(what: str, values: Sequence[int]) -> tuple[int, ...]:
    """Returns cut points as a tuple. Raises `PlanError` unless they are above 0 and rising."""
    cuts = integers(what, values, 0)
    if any(low >= high for low, high in pairwise((0, *cuts))):
        raise PlanError(f"{what} is {list(cuts)}, expected interior cut points: above 0 and rising")
    return cuts
