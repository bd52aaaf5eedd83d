"""The cost model: what a cell of a table costs its owner and the ranks that ask it, in one training step.

Every function works on arrays with an entry per cell, so the search prices all of a table's shapes in one
call and the estimate prices the chosen cells with the same code.

A step runs in phases that end in collectives, so it takes the sum over phases of the slowest rank's time.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from distembed.planning.placement import SSD, Host, Placement
from distembed.planning.rates import Rates
from distembed.planning.topology import Topology
from distembed.planning.workload import Demand, Workload
from distembed_kernels.update.rules import NEEDS

Amount = Any  # an array with an entry per cell, or one number for them all
Work = dict[str, Amount]  # units of work by the name of their rate

PHASES = ("lookup", "exchange", "update")

# Collectives that a step has only if some table needs them, and how many of each.
GATHER, NODE_REDUCE, ROW_SUMS, REPLICAS = (1 << bit for bit in range(4))
EXTRA_ROUNDS = {GATHER: 1, NODE_REDUCE: 2, ROW_SUMS: 2, REPLICAS: 3}

SORT_SPACE = 24  # bytes per id while a batch is sorted
CACHE_INDEX = 32  # bytes per cached row to find it and to choose what to evict
LINE = 32  # memory is read in pieces of at least this many bytes
PAGE = 4096  # and a disk in pages


class Cells(NamedTuple):
    demand: np.ndarray  # [6, cells], from Demand.within
    width: Amount
    high: Amount  # the grid's row blocks
    across: Amount  # and column blocks
    gather: Amount  # whether pooled features fetch distinct rows
    summed: Amount  # under node_reduce, the cells of this column block in this node; otherwise 0
    neighbours: Amount  # ranks in the owner's node, itself included
    cache_rows: Amount
    tier: type[SSD | Host] | None


@dataclass
class Cost:
    # On the owner.
    work: dict[str, Work]  # by phase
    memory: dict[str, Amount]  # device bytes: weights, state, cache, buffers
    host: Amount
    ssd: Amount
    ids_looked_up: Amount
    lookup_bytes: Amount
    extras: Amount
    # On every rank.
    asking: Work = field(default_factory=dict)
    asking_memory: Amount = 0
    # Between the owner and one rank, in bytes; gradients go back as large as the outputs.
    ids_asked: Amount = 0
    weights_asked: Amount = 0
    sums_returned: Amount = 0
    rows_returned: Amount = 0
    # From the owner in `step()`.
    update_bytes_sent: Amount = 0


def seconds(work: Work, rates: Rates) -> Amount:
    return sum(amount * getattr(rates, name) for name, amount in work.items())


def fixed_work(extras: int, workload: Workload) -> Work:
    return {
        "step": workload.collections,
        "round": sum(count for extra, count in EXTRA_ROUNDS.items() if extras & extra),
    }


def reserve(workload: Workload, topology: Topology) -> int:
    if topology.reserve is not None:
        return topology.reserve
    return 4 * workload.dense_bytes + (topology.device_memory or 0) // 10


def cell_cost(cells: Cells, demand: Demand, workload: Workload, topology: Topology) -> Cost:
    _, share, pooled_distinct, sequence_distinct, _, touched = cells.demand
    world, width, table = topology.world_size, cells.width, demand.table
    vector, wire = 4 * width, workload.value_size * width
    pooled_ids, sequence_ids = demand.pooled_ids * share, demand.sequence_ids * share

    # What one rank asks for: bags to pool here, or distinct rows to pool or expand there.
    gather = cells.gather * (world > 1)
    direct = 1 - gather
    bags, bag_ids = direct * demand.bags, direct * pooled_ids
    fetched = gather * pooled_distinct + sequence_distinct
    fetched_for = gather * pooled_ids + sequence_ids
    ids_asked = workload.index_size * (bags + bag_ids + fetched)
    weights_asked = 4 * direct * demand.weighted_ids * share
    asked = ids_asked + weights_asked
    served, replies = world * (bag_ids + fetched), world * (bags + fetched)

    near, far = cells.neighbours - 1, world - cells.neighbours
    reduced = (cells.summed > 0) * (world > 1) * bags
    merged = reduced / np.maximum(cells.summed, 1)  # this cell's part of the node's sum
    each_way = asked + 2 * wire * (bags - reduced + fetched)
    exchange = {
        "intra_node_byte": near * each_way + 2 * wire * reduced * (world - world / cells.neighbours),
        "inter_node_byte": far * (each_way + 2 * wire * merged),
        "copied_byte": 4 * vector * world * reduced,
    }
    lookup = {
        "segment": world * demand.features,
        "moved_id": served + world * bags,
        "read_byte": served * _padded(width * table.element_size, LINE),
        "copied_byte": replies * vector,
    }
    row = width * table.element_size + table.state_size(width)
    update = {"sorted_id": served, "read_byte": served * _padded(vector, LINE), "written_byte": touched * row}

    # A rule that needs whole-row sums adds up each row's gradient, then trades sums with its other owners.
    rounds = NEEDS[table.rule].rounds * (cells.across > 1)
    summing = np.minimum(rounds, 1)
    sums = 12 * rounds * touched * (cells.across - 1)
    inside = (
        np.minimum(1, near / np.maximum(cells.across - 1, 1)) * (cells.high == 1) if topology.nodes > 1 else 1
    )
    update["sorted_id"] = served + summing * (served + (rounds + 1) * touched)
    update["copied_byte"] = summing * (rounds + 2) * touched * vector
    update["intra_node_byte"], update["inter_node_byte"] = sums * inside, sums * (1 - inside)

    received = bags - reduced + merged + fetched
    outputs = (demand.bags / cells.high + sequence_ids) * vector
    exchanged = world > 1 or fetched > 0
    buffers = exchanged * (world * asked + (2 * replies + 2 * world * reduced) * vector)
    cost = Cost(
        work={"lookup": lookup, "exchange": exchange, "update": update},
        memory={"buffers": buffers + SORT_SPACE * served + summing * touched * vector},
        host=0,
        ssd=0,
        ids_looked_up=served,
        lookup_bytes=served * width * table.element_size,
        extras=GATHER * (gather > 0) * table.pooled | NODE_REDUCE * (reduced > 0) | ROW_SUMS * summing,
        asking={
            "segment": demand.features,
            "moved_id": bags + bag_ids * (1 + (cells.high > 1)) + fetched + fetched_for,
            "sorted_id": 2 * fetched_for / cells.across,
            "read_byte": 2 * fetched_for * _padded(vector, LINE),
            "copied_byte": 2 * (received * vector + outputs),
        },
        asking_memory=exchanged * (asked + 2 * received * vector) + 2 * outputs + SORT_SPACE * fetched_for,
        ids_asked=ids_asked,
        weights_asked=weights_asked,
        sums_returned=bags * wire,
        rows_returned=fetched * wire,
        update_bytes_sent=sums,
    )
    return _with_storage(cost, cells, demand, served)


def replica_cost(cache_rows: int, tier: type[SSD | Host] | None, demand: Demand, topology: Topology) -> Cost:
    """What each rank pays for its copy: local lookups, then one gradient summed over all ranks."""
    table, world = demand.table, topology.world_size
    whole = demand.below[:, -1:]
    *_, mine, touched = whole
    ids, vector = demand.pooled_ids + demand.sequence_ids, 4 * table.columns
    outputs = (demand.bags + demand.sequence_ids) * vector
    row = table.columns * table.element_size
    summed = 2 * touched * vector * (world - 1) / world  # a ring all-reduce
    sent = 8 * mine * (world - 1) + summed
    far = (topology.nodes - 1) / max(world - 1, 1)  # rings cross between nodes once per node
    lookup = {
        "segment": demand.features,
        "moved_id": ids + demand.bags,
        "read_byte": ids * _padded(row, LINE),
        "copied_byte": 2 * outputs,
    }
    update = {
        "sorted_id": 2 * ids + world * mine + touched,
        "read_byte": ids * _padded(vector, LINE),
        "written_byte": touched * (row + table.state_size(table.columns)),
        "copied_byte": (2 * mine + 3 * touched) * vector,
        "intra_node_byte": sent * (1 - far),
        "inter_node_byte": sent * far,
    }
    buffers = 2 * outputs + SORT_SPACE * (ids + world * mine) + (mine + touched) * vector
    cost = Cost(
        work={"lookup": lookup, "exchange": {}, "update": update},
        memory={"buffers": buffers},
        host=0,
        ssd=0,
        ids_looked_up=ids,
        lookup_bytes=ids * row,
        extras=REPLICAS,
        update_bytes_sent=sent,
    )
    return _with_storage(cost, Cells(whole, table.columns, 1, 1, 0, 0, 1, cache_rows, tier), demand, ids)


def _with_storage(cost: Cost, cells: Cells, demand: Demand, served: Amount) -> Cost:
    rows, *_, touched = cells.demand
    weights, state = cells.width * demand.table.element_size, demand.table.state_size(cells.width)
    if cells.tier is None:
        cost.memory |= {"weights": rows * weights, "state": rows * state, "cache": 0}
        return cost
    row, cached = weights + state, np.minimum(cells.cache_rows, rows)
    cost.memory |= {"weights": 0, "state": 0, "cache": cached * (row + CACHE_INDEX)}
    # The cache holds the rows of the last k steps, and a step misses on the rows that step k + 1 adds.
    growth = demand.growth
    steps = np.maximum(cached / np.maximum(touched, 1e-9), 1)
    missed = touched * growth * steps ** (1 - 1 / growth) * (1 - cached / rows)
    lookup = cost.work["lookup"]
    lookup["sorted_id"] = served
    lookup["host_byte"] = 2 * missed * row  # each miss also writes a changed row back
    if cells.tier is SSD:
        lookup["ssd_byte"] = 2 * missed * _padded(row, PAGE)
        cost.ssd = rows * row
    else:
        cost.host = rows * row
    return cost


def _padded(size: Amount, unit: int) -> Amount:
    return -(-size // unit) * unit


def placement_cost(
    placement: Placement, demand: Demand, workload: Workload, topology: Topology
) -> tuple[np.ndarray, Cost]:
    """Each shard's rank, and the costs of the shards in that order."""
    storage, local = placement.storage, topology.local_world_size
    cache_rows, tier = (storage.cache_rows, type(storage)) if storage else (0, None)
    if placement.replicated:
        return np.arange(topology.world_size), replica_cost(cache_rows, tier, demand, topology)
    grid = np.array(placement.ranks)
    high, across = grid.shape
    ranks, columns = grid.ravel(), np.tile(np.arange(across), high)
    nodes = ranks // local
    sums = nodes * across + columns
    cells = Cells(
        demand=demand.within(np.array(placement.row_edges)).repeat(across, axis=1),
        width=np.diff(placement.column_edges)[columns],
        high=high,
        across=across,
        gather=int(placement.strategy == "gather"),
        summed=np.bincount(sums)[sums] if placement.strategy == "node_reduce" else 0,
        neighbours=np.minimum(local, topology.world_size - nodes * local),
        cache_rows=cache_rows,
        tier=tier,
    )
    return ranks, cell_cost(cells, demand, workload, topology)
