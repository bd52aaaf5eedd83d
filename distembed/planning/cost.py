"""The cost model: what a cell of a table costs its owner and the ranks that ask it, in one training step.

Every function works on arrays with an entry per cell, so the search prices all of a table's shapes in one
call and the estimate prices the chosen cells with the same code.

A step runs in phases that end in collectives, so it takes the sum over phases of the slowest rank's time.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from distembed.planning.groups import ShardingGroup
from distembed.planning.placement import SSD, Host, Placement
from distembed.planning.rates import Rates
from distembed.planning.topology import Topology
from distembed.planning.workload import Demand, Workload
from distembed_kernels.update.rules import CUSTOM, NEEDS, summed_columns

Amount = Any  # an array with an entry per cell, or one number for them all
Work = dict[str, Amount]  # units of work by the name of their rate

PHASES = ("lookup", "exchange", "update")

# Collectives that a step has only if some table needs them, and how many of each.
GATHER, NODE_REDUCE, ROW_SUMS, REPLICAS, COPIES = (1 << bit for bit in range(5))
EXTRA_ROUNDS = {GATHER: 1, NODE_REDUCE: 2, ROW_SUMS: 2, REPLICAS: 3, COPIES: 3}

SORT_SPACE = 24  # bytes per id while a batch is sorted
CACHE_INDEX = 56  # bytes per cached row to find it and to choose what to evict, wherever those are kept
LINE = 32  # memory is read in pieces of at least this many bytes
PAGE = 4096  # and a disk in pages


class CellSpecs(NamedTuple):
    demand: np.ndarray  # [7, cells], from Demand.within
    width: Amount
    cache_rows: Amount
    tier: type[SSD | Host] | None
    row_blocks: Amount = 1  # of the grid
    column_blocks: Amount = 1
    gather: Amount = 0  # whether pooled features fetch distinct rows
    summed: Amount = 0  # under node_reduce, the cells of this column block in this node; otherwise 0
    neighbours: Amount = 1  # ranks in the owner's node, itself included
    near_partners: Amount = 0  # other owners of these rows, in this node
    far_partners: Amount = 0  # and in other nodes
    near_copies: float = 0  # owners of the same cell in other sharding groups, in this node
    far_copies: float = 0  # and in other nodes


@dataclass
class Cost:
    # On the owner.
    work: dict[str, Work]  # by phase
    memory: dict[str, Amount]  # device bytes: weights, state, cache, index, buffers
    ids_looked_up: Amount
    lookup_bytes: Amount
    named_bytes: Amount  # what `lookup_bytes` would be if no rank dropped its repeated ids
    update_bytes_sent: Amount
    extras: Amount
    # On every rank.
    asking: Work
    asking_memory: Amount
    # Between the owner and one rank, in bytes. A gradient goes back for each value that is returned.
    ids_asked: Amount
    weights_asked: Amount
    sums_returned: Amount
    rows_returned: Amount
    # Bytes behind the owner's cache.
    host: Amount = 0
    ssd: Amount = 0
    replica_bytes_sent: Amount = 0  # the part of `update_bytes_sent` that goes to other sharding groups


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


def cell_cost(cells: CellSpecs, demand: Demand, workload: Workload, world: int) -> Cost:
    """Cells that `world` ranks ask."""
    rows, share, pooled_distinct, sequence_distinct, _, group_distinct, touched = cells.demand
    table, width = demand.table, cells.width
    stored, vector, wire = table.element_size * width, 4 * width, workload.value_size * width
    pooled_ids, sequence_ids = demand.pooled_ids * share, demand.sequence_ids * share

    # What one rank asks for: bags to pool here, or distinct rows to pool or expand there.
    gather = cells.gather * (world > 1)
    direct = 1 - gather
    bags, bag_ids = direct * demand.bags, direct * pooled_ids
    fetched, fetched_for = gather * pooled_distinct + sequence_distinct, gather * pooled_ids + sequence_ids
    ids_asked = workload.index_size * bags + (8 if table.index_size else workload.index_size) * (
        bag_ids + fetched
    )
    weights_asked = 4 * direct * demand.weighted_ids * share
    asked = ids_asked + weights_asked
    served, replies = world * (bag_ids + fetched), world * (bags + fetched)
    lookup = {
        "shard": 1,
        "segment": world * demand.features,
        "moved_id": served + replies,
        "read_byte": served * _padded(stored, LINE),
        "copied_byte": replies * vector,
    }

    reduced = (cells.summed > 0) * (world > 1) * bags
    merged = reduced / np.maximum(cells.summed, 1)  # this cell's part of the node's sum
    both_ways = wire + workload.gradient_size * width
    traded = asked + both_ways * (bags - reduced + fetched)
    exchange = {
        "intra_node_byte": (cells.neighbours - 1) * (traded + both_ways * reduced * world / cells.neighbours),
        "inter_node_byte": (world - cells.neighbours) * (traded + both_ways * merged),
        "copied_byte": 4 * vector * world * reduced,
    }

    # With replicas, an owner sums its group's gradients by row, and sends those sums to the cell's other
    # owners. The update then reads all the groups' sums in place of the lookups' gradients.
    others = round(cells.near_copies + cells.far_copies)
    own_sums = group_distinct * (others > 0)
    updated = (1 + others) * own_sums if others else served
    presummed, message = served * (others > 0), 8 * (others > 0) + own_sums * (8 + vector)

    # A rule that needs whole-row sums measures its rows first, and trades a bounded list of sums with their
    # other owners.
    rounds = NEEDS[table.rule].rounds * (cells.column_blocks > 1)
    summing = np.minimum(rounds, 1)
    columns = sum(map(len, summed_columns(table.rule)))
    sums = 4 * summing * columns * np.minimum(updated, rows)
    row = stored + table.state_size(width)
    # A user's rule works on float32 copies of the rows, their gradients and state, and makes temporaries.
    copies = (table.rule in CUSTOM) * touched * (4 * vector + table.state_size(width))
    update = {
        "sorted_id": presummed + (1 + rounds) * updated,
        "read_byte": (presummed + (1 + rounds) * updated) * _padded(vector, LINE) + rounds * touched * row,
        "written_byte": touched * row + own_sums * vector,
        "copied_byte": 3 * sums + 2 * copies + (1 + others) * message,
        "intra_node_byte": sums * cells.near_partners + message * cells.near_copies,
        "inter_node_byte": sums * cells.far_partners + message * cells.far_copies,
    }

    received = bags - reduced + merged + fetched
    outputs = (demand.bags / cells.row_blocks + sequence_ids) * vector
    asking = {
        "segment": demand.features,
        "moved_id": bags + bag_ids * (1 + (cells.row_blocks > 1)) + fetched + fetched_for,
        "sorted_id": 2 * fetched_for / cells.column_blocks,
        "read_byte": 2 * fetched_for * _padded(vector, LINE),
        "copied_byte": 2 * ((received + 2 * fetched) * vector + outputs),
    }
    buffers = world * asked + 2 * (replies + world * reduced) * vector + 3 * sums + copies
    buffers = buffers + 2 * (1 + others) * message
    cost = Cost(
        work={"lookup": lookup, "exchange": exchange, "update": update},
        memory={"buffers": buffers + SORT_SPACE * (presummed + updated)},
        ids_looked_up=served,
        lookup_bytes=served * stored,
        named_bytes=world * (pooled_ids + sequence_ids) * stored,
        extras=GATHER * gather * table.pooled
        | NODE_REDUCE * (reduced > 0)
        | ROW_SUMS * summing
        | COPIES * (others > 0),
        asking=asking,
        asking_memory=(world > 1) * (asked + 2 * (received * vector + outputs)) + SORT_SPACE * fetched_for,
        ids_asked=ids_asked,
        weights_asked=weights_asked,
        sums_returned=bags * wire,
        rows_returned=fetched * wire,
        update_bytes_sent=sums * (cells.near_partners + cells.far_partners) + others * message,
        replica_bytes_sent=others * message,
    )
    return _with_storage(cost, cells, demand, served)


def reduces_whole(rows: int, columns: int, ids: float) -> bool:
    """Whether replicas sum a dense gradient, in a step that has `ids` over all ranks; or else only the rows
    that were touched, which costs the host a wait."""
    return rows * columns <= 2**14 or rows <= ids


def replica_cost(
    cache_rows: int, tier: type[SSD | Host] | None, demand: Demand, workload: Workload, job: Topology
) -> Cost:
    """What each rank pays for its copy: it asks only itself, and then all ranks sum their gradients."""
    whole, world, vector = demand.below[:, -1:], job.world_size, 4 * demand.table.columns
    cost = cell_cost(CellSpecs(whole, demand.table.columns, cache_rows, tier), demand, workload, 1)
    rows, *_, touched = whole
    ids = cost.ids_looked_up
    if reduces_whole(demand.table.rows, demand.table.columns, world * float(np.sum(ids))):
        touched, gathered, reduced = rows, 0, rows * (vector + 4)
    else:
        gathered, reduced = world * ids, touched * vector
    sent = (world - 1) * (8 * gathered + 2 * reduced) / world  # the ids, then a ring all-reduce
    far = (job.nodes - 1) / max(world - 1, 1)  # rings cross between nodes once per node
    summing = {
        "sorted_id": gathered + touched,
        "copied_byte": 3 * reduced,
        "intra_node_byte": sent * (1 - far),
        "inter_node_byte": sent * far,
    }
    for phase, more in ("lookup", cost.asking), ("update", summing):
        cost.work[phase] |= {rate: cost.work[phase].get(rate, 0) + amount for rate, amount in more.items()}
    cost.memory["buffers"] += cost.asking_memory + SORT_SPACE * gathered + reduced
    nothing: dict[str, Any] = dict.fromkeys(
        ("asking_memory", "ids_asked", "weights_asked", "sums_returned", "rows_returned"), 0
    )
    return replace(cost, extras=REPLICAS, asking={}, update_bytes_sent=sent, **nothing)


def _with_storage(cost: Cost, cells: CellSpecs, demand: Demand, served: Amount) -> Cost:
    rows, *_, touched = cells.demand
    weights, state = cells.width * demand.table.element_size, demand.table.state_size(cells.width)
    index = rows * demand.table.index_size
    if cells.tier is None:
        cost.memory |= {"weights": rows * weights, "state": rows * state, "cache": 0, "index": index}
        return cost
    row, cached = weights + state, np.minimum(cells.cache_rows, rows)
    cost.memory |= {"weights": 0, "state": 0, "cache": cached * row, "index": index + cached * CACHE_INDEX}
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
    elif not demand.table.host_rows_free:
        cost.host = rows * row
    return cost


def _padded(size: Amount, unit: int) -> Amount:
    return -(-size // unit) * unit


def placement_cost(
    placement: Placement, demand: Demand, workload: Workload, group: ShardingGroup
) -> tuple[np.ndarray, Cost]:
    """The rank of each shard within one sharding group, and the costs of the shards in that order."""
    storage, world, local = placement.storage, group.world_size, group.local_world_size
    cache_rows, tier = (storage.cache_rows, type(storage)) if storage else (0, None)
    if placement.replicated:
        return np.arange(world), replica_cost(cache_rows, tier, demand, workload, group.job)
    grid = np.array(placement.ranks)
    row_blocks, column_blocks = grid.shape
    ranks, (rows, columns) = grid.ravel(), np.divmod(np.arange(grid.size), column_blocks)
    nodes = ranks // local
    relays = nodes * column_blocks + columns
    cells = CellSpecs(
        demand.within(np.array(placement.row_edges))[:, rows],
        np.diff(placement.column_edges)[columns],
        cache_rows,
        tier,
        row_blocks,
        column_blocks,
        gather=int(placement.strategy == "gather"),
        summed=np.bincount(relays)[relays] if placement.strategy == "node_reduce" else 0,
        neighbours=np.minimum(local, world - nodes * local),
        near_copies=group.near_copies,
        far_copies=group.far_copies,
    )
    if column_blocks > 1:
        owners = np.unique(rows * world + ranks)  # of each row block, counted once
        near = np.bincount(owners // world * world + owners % world // local)[rows * world + nodes]
        cells = cells._replace(near_partners=near - 1, far_partners=np.bincount(owners // world)[rows] - near)
    return ranks, cell_cost(cells, demand, workload, world)
