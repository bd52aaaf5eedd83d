"""Lists the ways to shard a *unit*, which is one table or several kept together, and predicts their cost. A
*member* is one of a unit's tables. An *option* is a grid of shards with a strategy for returning pooled
results. A *load* is a vector of a shard's seconds and bytes per step, indexed by the constants below.

Ranks are chosen later, by `packing.py`.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from distembed.planning.constraints import Member, PlacementUnit
from distembed.planning.cost import PHASES, Cost, ShardSpecs, replicated_cost, seconds, shard_cost
from distembed.planning.grids import (
    BALANCES,
    GridShape,
    column_edges,
    grid_shapes,
    max_column_width,
    row_edges,
)
from distembed.planning.groups import ShardingGroup
from distembed.planning.placement import Grid, Placement
from distembed.planning.workload import ROWS, WORLD_DISTINCT, Workload

# A *load* is a vector of costs, and these are its positions. The owner's come first: its seconds in each of
# `PHASES`, the bytes that it looks up with and without deduplication, and its bytes in each memory. The last
# two are the seconds and the device bytes of every requester.
LOOKUP_BYTES, NAMED_BYTES, DEVICE_MEMORY, HOST_MEMORY, REQUESTER_TIME, REQUESTER_MEMORY = range(
    len(PHASES), len(PHASES) + 6
)
TIMES, LOOKUPS, OWNER = slice(LOOKUP_BYTES), slice(LOOKUP_BYTES, DEVICE_MEMORY), slice(REQUESTER_TIME)

# The cache of a table that the planner moves off the device starts with room for the rows of two steps, and
# some more, so that an unusually large step still fits.
CACHED_STEPS, SPARE_CACHE_ROWS = 2, 256


class ShardingOption(NamedTuple):
    shape: GridShape
    strategy: str  # for the unit's tables whose strategy the user has not set
    balance: str  # what the row blocks are made equal in: a key of `BALANCES`


REPLICATE = ShardingOption(GridShape("data_parallel", 1, 1), "direct", "rows")


class OptionArrays:
    """A list of options with their fields as arrays. Units with the same options share one."""

    def __init__(self, options: list[ShardingOption], num_nodes: int) -> None:
        """Stores each field of the sharding `options` as an array, so that they can be priced at once."""
        self.list = options
        self.row_blocks, self.column_blocks, per_node = np.array([option.shape[1:] for option in options]).T
        self.one_node = per_node == self.row_blocks * self.column_blocks
        self.strategy = np.array([option.strategy for option in options])
        self.cells_per_node_sum = np.where(
            self.row_blocks > 1, np.where(per_node, per_node, np.maximum(self.row_blocks / num_nodes, 1)), 1
        )
        cuts = dict.fromkeys((option.shape.row_blocks, option.balance) for option in options)
        index = {cut: position for position, cut in enumerate(cuts)}
        self.row_splits = list(cuts)  # the distinct pairs of a number of row blocks and a balance
        self.row_split_of_option = np.array(
            [index[option.shape.row_blocks, option.balance] for option in options]
        )


class Candidates:
    """A unit's sharding options, and their predicted loads. A *choice* is an index into `options`.

    `total` [options, load] is the sum over an option's shards, and `heaviest` is its heaviest shard's load.
    """

    def __init__(self, unit: PlacementUnit, workload: Workload, group: ShardingGroup) -> None:
        """Lists the ways to shard the unit's tables over `group`, and predicts each one's time and memory."""
        self.unit, self.workload, self.group = unit, workload, group
        self.options: list[ShardingOption] = []
        self._shard_loads: dict[int, np.ndarray] = {}
        parts = []
        if unit.sharding != "data_parallel":
            self._grid_options = _allowed_options(unit, group)
            self.options += self._grid_options.list
            parts.append([self._predict_sharded_loads(member) for member in unit.members])
        may_replicate = unit.sharding is unit.ranks is None and all(m.strategy is None for m in unit.members)
        # A replicated dynamic table all-reduces a row for each id of every rank, so it must be asked for.
        may_replicate = may_replicate and not any(m.demand.table.index_size for m in unit.members)
        if unit.sharding == "data_parallel" or (may_replicate and group.job.world_size > 1):
            self.options.append(REPLICATE)
            parts.append([self._predict_replicated_loads(member) for member in unit.members])
        total, heaviest_load, extra_collectives, cache_rows = (
            np.concatenate([np.stack([member[field] for member in part]) for part in parts], axis=1)
            for field in range(4)
        )
        self.total, self.heaviest, self.extra_collectives = (
            total.sum(0),
            heaviest_load.sum(0),
            np.bitwise_or.reduce(extra_collectives),
        )
        self._cache_rows = {member.name: rows for member, rows in zip(unit.members, cache_rows, strict=True)}

    def shard_loads(self, choice: int) -> np.ndarray:
        """Returns the predicted time and memory of each shard under option `choice`, as [shards, load],
        column block by column block. A replicated table has one entry, which applies to every rank.
        """
        if choice not in self._shard_loads:
            shape = self.options[choice].shape
            whole = shape.row_blocks == shape.column_blocks == 1
            self._shard_loads[choice] = (
                self.heaviest[choice][None] if whole else self._predict_shard_loads(choice)
            )
        return self._shard_loads[choice]

    def placement(self, member: Member, choice: int, ranks: np.ndarray, reason: str) -> Placement:
        """Returns one table's `Placement` under option `choice`. `ranks` has the owner of each shard, column
        block by column block.
        """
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

    def max_rows_per_step(self, member: Member, choice: int) -> float:
        """Returns the expected distinct rows that a step touches in the table's busiest shard."""
        option = self.options[choice]
        return member.demand.per_block(self._row_edges(member, option.shape.row_blocks, option.balance))[
            WORLD_DISTINCT
        ].max()

    def _predict_sharded_loads(self, member: Member) -> tuple[np.ndarray, ...]:
        """Predicts one table's cost under every option but replication. Returns, per option, the total load,
        the heaviest shard's load, the bit mask of extra collectives and the number of cache rows.

        It evaluates just two shards of an option, the mean one and the largest.
        """
        options, demand, columns = self._grid_options, member.demand, member.demand.table.columns
        whole, given = demand.whole, self.unit.sharding
        if demand.table.skew or isinstance(given, Grid):
            largest = [
                demand.per_block(self._row_edges(member, *cut)).max(axis=1) for cut in options.row_splits
            ]
            heaviest = np.array(largest).T[:, options.row_split_of_option]
        else:
            heaviest = whole * (np.ceil(demand.table.rows / options.row_blocks) / demand.table.rows)
        width = max_column_width(columns, options.column_blocks)
        if isinstance(given, Grid):
            width[:] = np.diff(self._column_edges(member, 0)).max()
        cache_rows = _cache_rows(member, heaviest)
        blocks, widths = (
            np.stack([whole / options.row_blocks, heaviest], 1),
            np.stack([columns / options.column_blocks, width]),
        )
        cost = self._run_cost_model(member, slice(None), blocks, widths, cache_rows)
        mean, heaviest_load = self._to_load_vectors(cost, widths.shape)
        extra_collectives = np.broadcast_to(cost.extra_collectives, widths.shape)[0]
        return (
            mean * (options.row_blocks * options.column_blocks)[:, None],
            heaviest_load,
            extra_collectives,
            cache_rows,
        )

    def _predict_replicated_loads(self, member: Member) -> tuple[np.ndarray, ...]:
        """Predicts one table's cost when replicated. Returns the total load, one rank's load, the bit mask of
        extra collectives and the number of cache rows, each with a first axis of length 1.
        """
        cache_rows = _cache_rows(member, member.demand.whole)
        cost = replicated_cost(int(cache_rows[0]), member.tier, member.demand, self.workload, self.group.job)
        load = self._to_load_vectors(cost, (1,))
        return load * self.group.world_size, load, np.array([cost.extra_collectives]), cache_rows

    def _predict_shard_loads(self, choice: int) -> np.ndarray:
        """Computes the load of each shard under option `choice`, summed over the unit's tables."""
        (_, row_blocks, column_blocks, _), _, balance = self.options[choice]
        loads = []
        for member in self.unit.members:
            cache_rows = self._cache_rows[member.name][choice]
            blocks = np.tile(
                member.demand.per_block(self._row_edges(member, row_blocks, balance)), column_blocks
            )
            widths = np.diff(self._column_edges(member, column_blocks)).repeat(row_blocks)
            loads.append(
                self._to_load_vectors(
                    self._run_cost_model(member, choice, blocks, widths, cache_rows), widths.shape
                )
            )
        return np.sum(loads, axis=0)

    def _run_cost_model(
        self,
        member: Member,
        choices: int | slice,
        block_demand: np.ndarray,
        widths: np.ndarray,
        cache_rows: np.ndarray,
    ) -> Cost:
        """Returns the `Cost` of some shards of one table under the options at `choices`. `block_demand` has
        each shard's lookups, as `Demand.per_block` gives them, and `widths` its number of columns.
        """
        options = self._grid_options
        strategy = member.strategy or options.strategy[choices]
        column_blocks, local = options.column_blocks[choices], self.group.local_world_size
        near = (column_blocks - 1) * (options.one_node[choices] | (self.group.nodes == 1))
        shards = ShardSpecs(
            block_demand,
            widths,
            cache_rows,
            member.tier,
            options.row_blocks[choices],
            column_blocks,
            gather=1 * (strategy == "gather"),
            cells_per_node_sum=options.cells_per_node_sum[choices] * (strategy == "node_reduce"),
            ranks_in_node=local,
            near_column_owners=near,
            far_column_owners=column_blocks - 1 - near,
            near_copies=self.group.near_copies,
            far_copies=self.group.far_copies,
        )
        return shard_cost(shards, member.demand, self.workload, self.group.world_size)

    def _to_load_vectors(self, cost: Cost, shape: tuple[int, ...]) -> np.ndarray:
        """Converts a `Cost` to load vectors of seconds and bytes, [*shape, load]."""
        rates, load = self.group.rates, np.empty((*shape, REQUESTER_MEMORY + 1))
        for position, phase in enumerate(PHASES):
            load[..., position] = seconds(cost.work[phase], rates)
        load[..., DEVICE_MEMORY] = sum(cost.memory.values()) + cost.host * (self.group.device == "cpu")
        load[..., LOOKUP_BYTES], load[..., NAMED_BYTES], load[..., HOST_MEMORY] = (
            cost.lookup_bytes,
            cost.named_bytes,
            cost.host,
        )
        load[..., REQUESTER_TIME], load[..., REQUESTER_MEMORY] = (
            seconds(cost.requester_work, rates),
            cost.requester_memory,
        )
        return load

    def _row_edges(self, member: Member, num_row_blocks: int, balance: str) -> np.ndarray:
        """Returns the boundaries of a table's row blocks: those of the user's `Grid`, or else cuts that
        equalise `balance`, such as "rows" or "ids".
        """
        if isinstance(grid := self.unit.sharding, Grid):
            return np.array([0, *grid.row_cuts, member.demand.table.rows])
        return row_edges(member.demand, num_row_blocks, balance)

    def _column_edges(self, member: Member, num_column_blocks: int) -> np.ndarray:
        """Returns the boundaries of a table's column blocks: the user's `Grid`, or else even cuts."""
        if isinstance(grid := self.unit.sharding, Grid):
            return np.array([0, *grid.column_cuts, member.demand.table.columns])
        return column_edges(member.demand.table.columns, num_column_blocks)


def _cache_rows(member: Member, block_demand: np.ndarray) -> np.ndarray:
    """Returns the cache size in rows for each row block of `block_demand` (see `Demand.per_block`): the
    user's setting, two steps' rows if the planner moved the table off the device, or 0 if it has no cache.
    """
    if not member.spilled:
        return np.full(block_demand.shape[1], member.storage.cache_rows if member.storage else 0)
    wanted = CACHED_STEPS * block_demand[WORLD_DISTINCT] + SPARE_CACHE_ROWS
    return np.ceil(np.minimum(wanted, block_demand[ROWS])).astype(np.int64)


def _allowed_options(unit: PlacementUnit, group: ShardingGroup) -> OptionArrays:
    """Returns the sharding options that the user's constraints on the unit allow, except replication."""
    tables = [member.demand.table for member in unit.members]
    picks_strategy = group.world_size > 1 and any(
        m.strategy is None and m.demand.table.pooled for m in unit.members
    )
    may_node_reduce = group.nodes > 1 and group.local_world_size > 1
    if isinstance(grid := unit.sharding, Grid):
        shapes: tuple[GridShape, ...] = (
            GridShape("grid", len(grid.row_cuts) + 1, len(grid.column_cuts) + 1),
        )
        return _build_options(shapes, picks_strategy, may_node_reduce, False, group.nodes)
    ranks_by_node = _count_ranks_by_node(unit.ranks, group.world_size, group.local_world_size)
    rows = min(group.world_size, *(table.max_row_blocks for table in tables))
    shapes = grid_shapes(unit.sharding, rows, min(table.columns for table in tables), ranks_by_node)
    return _build_options(
        shapes, picks_strategy, may_node_reduce, any(table.skew for table in tables), group.nodes
    )


@lru_cache(maxsize=256)
def _count_ranks_by_node(
    ranks: tuple[int, ...] | None, world_size: int, local_world_size: int
) -> tuple[int, ...]:
    """Returns how many of `ranks` (None means all) each node has, for the nodes that have any."""
    return tuple(Counter(rank // local_world_size for rank in ranks or range(world_size)).values())


@lru_cache(maxsize=256)
def _build_options(
    shapes: tuple[GridShape, ...],
    picks_strategy: bool,
    may_node_reduce: bool,
    is_skewed: bool,
    num_nodes: int,
) -> OptionArrays:
    """Returns an option for each combination of grid shape, return strategy and way to balance rows. Without
    `picks_strategy` the only strategy is `direct`, and without `is_skewed` row blocks are of equal size.
    """
    options = []
    for shape in shapes:
        strategies = ["direct", "gather"] if picks_strategy else ["direct"]
        if (
            picks_strategy
            and may_node_reduce
            and shape.row_blocks > 1
            and (shape.per_node or len(shapes) == 1)
        ):
            strategies.append("node_reduce")
        balances = list(BALANCES) if is_skewed and shape.row_blocks > 1 else ["rows"]
        options += [
            ShardingOption(shape, strategy, balance) for strategy in strategies for balance in balances
        ]
    return OptionArrays(options, num_nodes)


def memory_limits(group: ShardingGroup, reserved_bytes: int) -> np.ndarray:
    """Returns `[device bytes, host bytes]` that one rank may fill with tables."""
    host = math.inf if group.host_memory is None else group.host_memory / group.local_world_size
    return np.array([group.capacity - reserved_bytes, host])
