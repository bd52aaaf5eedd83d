"""The sharding options of one table, or of tables kept together, priced before any rank is chosen."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from distembed.planning.constraints import Member, PlacementUnit
from distembed.planning.cost import PHASES, CellSpecs, Cost, cell_cost, replica_cost, seconds
from distembed.planning.grids import BALANCES, GridShape, column_edges, row_edges, shapes_for, widest
from distembed.planning.groups import ShardingGroup
from distembed.planning.placement import Grid, Placement
from distembed.planning.workload import ROWS, WORLD_DISTINCT, Workload

# A load is a vector. On the owner: seconds in each phase, bytes looked up with and without deduplication, and
# bytes in each memory. Then, on every rank: seconds and device bytes.
READ, NAMED, DEVICE, HOST, SHARED_TIME, SHARED_DEVICE = range(len(PHASES), len(PHASES) + 6)
TIMES, LOOKUPS, OWNER = slice(READ), slice(READ, DEVICE), slice(SHARED_TIME)

# A spilled table's cache starts with room for this many steps' rows: one step must fit, however large.
CACHED_STEPS, SPARE_CACHE_ROWS = 2, 256


class ShardingOption(NamedTuple):
    shape: GridShape
    strategy: str  # for the members that have none forced
    balance: str  # a key of BALANCES


REPLICATE = ShardingOption(GridShape("data_parallel", 1, 1), "direct", "rows")


class OptionArrays:
    """A list of options with their fields as arrays. Units of like shape share one."""

    def __init__(self, options: list[ShardingOption], nodes: int) -> None:
        self.list = options
        self.row_blocks, self.column_blocks, per_node = np.array([option.shape[1:] for option in options]).T
        self.one_node = per_node == self.row_blocks * self.column_blocks
        self.strategy = np.array([option.strategy for option in options])
        self.summed = np.where(
            self.row_blocks > 1, np.where(per_node, per_node, np.maximum(self.row_blocks / nodes, 1)), 1
        )
        cuts = dict.fromkeys((option.shape.row_blocks, option.balance) for option in options)
        index = {cut: place for place, cut in enumerate(cuts)}
        self.cuts = list(cuts)
        self.cut = np.array([index[option.shape.row_blocks, option.balance] for option in options])


class Candidates:
    """A unit's options with their loads, both [options, load]: `total` sums an option's cells, and `worst`
    is its heaviest cell.
    """

    def __init__(self, unit: PlacementUnit, workload: Workload, group: ShardingGroup) -> None:
        self.unit, self.workload, self.group = unit, workload, group
        self.options: list[ShardingOption] = []
        self._cells: dict[int, np.ndarray] = {}
        parts = []
        if unit.sharding != "data_parallel":
            self._grid_options = _options(unit, group)
            self.options += self._grid_options.list
            parts.append([self._price_grids(member) for member in unit.members])
        free = unit.sharding is unit.ranks is None and all(m.strategy is None for m in unit.members)
        # The replicas of a dynamic table would sum a row per id of every rank.
        free = free and not any(m.demand.table.index_size for m in unit.members)
        if unit.sharding == "data_parallel" or (free and group.job.world_size > 1):
            self.options.append(REPLICATE)
            parts.append([self._price_replica(member) for member in unit.members])
        total, worst, extras, cache_rows = (
            np.concatenate([np.stack([member[field] for member in part]) for part in parts], axis=1)
            for field in range(4)
        )
        self.total, self.worst, self.extras = total.sum(0), worst.sum(0), np.bitwise_or.reduce(extras)
        self._cache_rows = {member.name: rows for member, rows in zip(unit.members, cache_rows, strict=True)}

    def cells(self, choice: int) -> np.ndarray:
        """[cells, load], down each column in turn; one line stands for all the copies of a replica."""
        if choice not in self._cells:
            shape = self.options[choice].shape
            whole = shape.row_blocks == shape.column_blocks == 1
            self._cells[choice] = self.worst[choice][None] if whole else self._price_cells(choice)
        return self._cells[choice]

    def placement(self, member: Member, choice: int, ranks: np.ndarray, reason: str) -> Placement:
        """`ranks` is in the order of `cells`."""
        option, table = self.options[choice], member.demand.table
        cache_rows = int(self._cache_rows[member.name][choice])
        storage = member.storage and replace(member.storage, cache_rows=cache_rows)
        layout: dict[str, Any] = {"replicated": True}
        if option is not REPLICATE:
            layout = {
                "row_cuts": self._row_edges(member, option.shape.row_blocks, option.balance)[1:-1].tolist(),
                "column_cuts": self._column_edges(member, option.shape.column_blocks)[1:-1].tolist(),
                "ranks": ranks.reshape(option.shape.column_blocks, -1).T.tolist(),
                "strategy": member.strategy or (option.strategy if table.pooled else "gather"),
                "adaptive": member.strategy is None and table.pooled,
            }
        return Placement(
            table.rows, table.columns, storage=storage, kind=option.shape.kind, reason=reason, **layout
        )

    def rows_per_step(self, member: Member, choice: int) -> float:
        """The distinct rows that a step touches in the busiest cell."""
        option = self.options[choice]
        return member.demand.within(self._row_edges(member, option.shape.row_blocks, option.balance))[
            WORLD_DISTINCT
        ].max()

    def _price_grids(self, member: Member) -> tuple[np.ndarray, ...]:
        options, demand, columns = self._grid_options, member.demand, member.demand.table.columns
        whole, given = demand.below[:, -1:], self.unit.sharding
        if demand.table.skew or isinstance(given, Grid):
            largest = [demand.within(self._row_edges(member, *cut)).max(axis=1) for cut in options.cuts]
            heaviest = np.array(largest).T[:, options.cut]
        else:
            heaviest = whole * (np.ceil(demand.table.rows / options.row_blocks) / demand.table.rows)
        width = widest(columns, options.column_blocks)
        if isinstance(given, Grid):
            width[:] = np.diff(self._column_edges(member, 0)).max()
        cache_rows = _cache_rows(member, heaviest)
        blocks, widths = (
            np.stack([whole / options.row_blocks, heaviest], 1),
            np.stack([columns / options.column_blocks, width]),
        )
        cost = self._cost(member, slice(None), blocks, widths, cache_rows)
        mean, worst = self._load(cost, widths.shape)
        extras = np.broadcast_to(cost.extras, widths.shape)[0]
        return mean * (options.row_blocks * options.column_blocks)[:, None], worst, extras, cache_rows

    def _price_replica(self, member: Member) -> tuple[np.ndarray, ...]:
        cache_rows = _cache_rows(member, member.demand.below[:, -1:])
        cost = replica_cost(int(cache_rows[0]), member.tier, member.demand, self.workload, self.group.job)
        load = self._load(cost, (1,))
        return load * self.group.world_size, load, np.array([cost.extras]), cache_rows

    def _price_cells(self, choice: int) -> np.ndarray:
        (_, row_blocks, column_blocks, _), _, balance = self.options[choice]
        loads = []
        for member in self.unit.members:
            cache_rows = self._cache_rows[member.name][choice]
            blocks = np.tile(
                member.demand.within(self._row_edges(member, row_blocks, balance)), column_blocks
            )
            widths = np.diff(self._column_edges(member, column_blocks)).repeat(row_blocks)
            loads.append(self._load(self._cost(member, choice, blocks, widths, cache_rows), widths.shape))
        return np.sum(loads, axis=0)

    def _cost(
        self,
        member: Member,
        which: int | slice,
        blocks: np.ndarray,
        widths: np.ndarray,
        cache_rows: np.ndarray,
    ) -> Cost:
        options = self._grid_options
        strategy = member.strategy or options.strategy[which]
        column_blocks, local = options.column_blocks[which], self.group.local_world_size
        near = (column_blocks - 1) * (options.one_node[which] | (self.group.nodes == 1))
        cells = CellSpecs(
            blocks,
            widths,
            cache_rows,
            member.tier,
            options.row_blocks[which],
            column_blocks,
            gather=1 * (strategy == "gather"),
            summed=options.summed[which] * (strategy == "node_reduce"),
            neighbours=local,
            near_partners=near,
            far_partners=column_blocks - 1 - near,
            near_copies=self.group.near_copies,
            far_copies=self.group.far_copies,
        )
        return cell_cost(cells, member.demand, self.workload, self.group.world_size)

    def _load(self, cost: Cost, shape: tuple[int, ...]) -> np.ndarray:
        rates, load = self.group.rates, np.empty((*shape, SHARED_DEVICE + 1))
        for place, phase in enumerate(PHASES):
            load[..., place] = seconds(cost.work[phase], rates)
        load[..., DEVICE] = sum(cost.memory.values()) + cost.host * (self.group.device == "cpu")
        load[..., READ], load[..., NAMED], load[..., HOST] = cost.lookup_bytes, cost.named_bytes, cost.host
        load[..., SHARED_TIME], load[..., SHARED_DEVICE] = seconds(cost.asking, rates), cost.asking_memory
        return load

    def _row_edges(self, member: Member, row_blocks: int, balance: str) -> np.ndarray:
        if isinstance(grid := self.unit.sharding, Grid):
            return np.array([0, *grid.row_cuts, member.demand.table.rows])
        return row_edges(member.demand, row_blocks, balance)

    def _column_edges(self, member: Member, column_blocks: int) -> np.ndarray:
        if isinstance(grid := self.unit.sharding, Grid):
            return np.array([0, *grid.column_cuts, member.demand.table.columns])
        return column_edges(member.demand.table.columns, column_blocks)


def _cache_rows(member: Member, blocks: np.ndarray) -> np.ndarray:
    if not member.spilled:
        return np.full(blocks.shape[1], member.storage.cache_rows if member.storage else 0)
    wanted = CACHED_STEPS * blocks[WORLD_DISTINCT] + SPARE_CACHE_ROWS
    return np.ceil(np.minimum(wanted, blocks[ROWS])).astype(np.int64)


def _options(unit: PlacementUnit, group: ShardingGroup) -> OptionArrays:
    tables = [member.demand.table for member in unit.members]
    choose = group.world_size > 1 and any(m.strategy is None and m.demand.table.pooled for m in unit.members)
    reduce = group.nodes > 1 and group.local_world_size > 1
    if isinstance(grid := unit.sharding, Grid):
        shapes: tuple[GridShape, ...] = (
            GridShape("grid", len(grid.row_cuts) + 1, len(grid.column_cuts) + 1),
        )
        return _combine(shapes, choose, reduce, False, group.nodes)
    pools = _pool_sizes(unit.ranks, group.world_size, group.local_world_size)
    rows = min(group.world_size, *(table.most_row_blocks for table in tables))
    shapes = shapes_for(unit.sharding, rows, min(table.columns for table in tables), pools)
    return _combine(shapes, choose, reduce, any(table.skew for table in tables), group.nodes)


@lru_cache(maxsize=256)
def _pool_sizes(ranks: tuple[int, ...] | None, world: int, local: int) -> tuple[int, ...]:
    return tuple(Counter(rank // local for rank in ranks or range(world)).values())


@lru_cache(maxsize=256)
def _combine(
    shapes: tuple[GridShape, ...], choose: bool, reduce: bool, skewed: bool, nodes: int
) -> OptionArrays:
    options = []
    for shape in shapes:
        strategies = ["direct", "gather"] if choose else ["direct"]
        if choose and reduce and shape.row_blocks > 1 and (shape.per_node or len(shapes) == 1):
            strategies.append("node_reduce")
        balances = list(BALANCES) if skewed and shape.row_blocks > 1 else ["rows"]
        options += [
            ShardingOption(shape, strategy, balance) for strategy in strategies for balance in balances
        ]
    return OptionArrays(options, nodes)


def memory_limits(group: ShardingGroup, reserve: int) -> np.ndarray:
    """Device and host bytes that one rank may fill."""
    host = math.inf if group.host_memory is None else group.host_memory / group.local_world_size
    return np.array([group.capacity - reserve, host])
