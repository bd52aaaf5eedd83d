"""The cost model: the work, memory and traffic that one shard of a table causes in a training step. A shard's
*owner* holds it, and every rank of the sharding group is a *requester* that looks rows up in it. *Work* is a
count for each kind of work that `Rates` prices, and `Demand` holds a table's expected lookups.

The functions take arrays with an entry per shard, so the search prices all of a table's shapes in one call,
and the estimate prices the chosen shards with the same code. Each phase of a step ends in a collective, so
the step takes the sum over phases of the slowest rank's time.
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

Amount = Any  # an array with an entry per shard, or one number for them all
Work = dict[str, Amount]  # how many units of each kind of work, by the field of `Rates` that prices it

PHASES = ("lookup", "exchange", "update")

# Bits for the collectives that a step has only if some table needs them, and how many each bit stands for.
GATHER, NODE_REDUCE, ROW_SUMS, ALL_REDUCE, REPLICA_SUMS = (1 << bit for bit in range(5))
EXTRA_ROUNDS = {GATHER: 1, NODE_REDUCE: 2, ROW_SUMS: 2, ALL_REDUCE: 3, REPLICA_SUMS: 3}

SORT_BYTES_PER_ID = 24
CACHE_INDEX_BYTES_PER_ROW = 56  # to find a cached row and to choose which to evict
MEMORY_LINE = 32  # memory is read in pieces of at least this many bytes
SSD_PAGE = 4096  # and an SSD in pieces of this many


class ShardSpecs(NamedTuple):
    """The shards to price. *Near* ranks are in the owner's node, and *far* ranks in other nodes."""

    demand: np.ndarray  # [7, shards], from `Demand.per_block`
    width: Amount
    cache_rows: Amount
    tier: type[SSD | Host] | None
    row_blocks: Amount = 1  # of the table's grid
    column_blocks: Amount = 1
    gather: Amount = 0  # 1 if pooled features use the `gather` strategy
    cells_per_node_sum: Amount = 0  # whose partial sums `node_reduce` adds in this node; 0 without it
    ranks_in_node: Amount = 1  # the owner included
    near_column_owners: Amount = 0  # ranks that hold the other columns of these rows
    far_column_owners: Amount = 0
    near_copies: float = 0  # owners of the same shard in other sharding groups
    far_copies: float = 0


@dataclass
class Cost:
    """What some shards cost in one step. Sizes are in bytes."""

    # Paid by the owner.
    work: dict[str, Work]  # by phase
    memory: dict[str, Amount]  # on the device: weights, state, cache, index, buffers
    ids_looked_up: Amount
    lookup_bytes: Amount
    named_bytes: Amount  # what `lookup_bytes` would be if no requester deduplicated its ids
    update_bytes_sent: Amount
    extra_collectives: Amount  # bits of `EXTRA_ROUNDS`
    # Paid by every requester.
    requester_work: Work
    requester_memory: Amount
    # Sent between the owner and one requester. A gradient goes back for each value that is returned.
    id_bytes: Amount
    weight_bytes: Amount
    pooled_bytes: Amount  # partial sums, under `direct` or `node_reduce`
    row_bytes: Amount  # distinct rows, under `gather` and for sequences
    # The rows behind the owner's cache.
    host: Amount = 0
    ssd: Amount = 0
    replica_bytes_sent: Amount = 0  # the part of `update_bytes_sent` that goes to other sharding groups


def seconds(work: Work, rates: Rates) -> Amount:
    """Returns the time that `work` takes: each amount times its rate, summed."""
    return sum(amount * getattr(rates, name) for name, amount in work.items())


def fixed_work(extra_collectives: int, workload: Workload) -> Work:
    """Returns the work that does not depend on the batch: one `step` for each embedding collection, and one
    `round` for each collective that the bit mask `extra_collectives` adds.
    """
    return {
        "step": workload.collections,
        "round": sum(count for bit, count in EXTRA_ROUNDS.items() if extra_collectives & bit),
    }


def reserved_bytes(workload: Workload, topology: Topology) -> int:
    """Returns the bytes of each device that tables may not use: `topology.reserve`, or else its default."""
    if topology.reserve is not None:
        return topology.reserve
    return 4 * workload.dense_bytes + (topology.device_memory or 0) // 10


def shard_cost(shards: ShardSpecs, demand: Demand, workload: Workload, num_requesters: int) -> Cost:
    """Predicts the work, memory and traffic per step of some shards of one table."""
    rows, share, pooled_distinct, sequence_distinct, _, group_distinct, touched_rows = shards.demand
    table, width = demand.table, shards.width
    # The bytes of one row as it is stored, in float32, as an output on the wire, and with its gradient.
    stored_row, float_row, output_row = table.element_size * width, 4 * width, workload.value_size * width
    output_and_gradient = output_row + workload.gradient_size * width
    pooled_ids, sequence_ids = demand.pooled_ids * share, demand.sequence_ids * share

    # One requester sends bags for the owner to pool, or distinct ids whose rows it pools or expands itself.
    gather = shards.gather * (num_requesters > 1)
    direct = 1 - gather
    bags, bag_ids = direct * demand.bags, direct * pooled_ids
    distinct_ids = gather * pooled_distinct + sequence_distinct
    ids_to_deduplicate = gather * pooled_ids + sequence_ids
    id_size = 8 if table.index_size else workload.index_size  # a dynamic table's ids are always int64
    id_bytes = workload.index_size * bags + id_size * (bag_ids + distinct_ids)
    weight_bytes = 4 * direct * demand.weighted_ids * share
    request_bytes = id_bytes + weight_bytes
    ids_looked_up, outputs_written = (
        num_requesters * (bag_ids + distinct_ids),
        num_requesters * (bags + distinct_ids),
    )
    lookup = {
        "shard": 1,
        "segment": num_requesters * demand.features,
        "moved_id": ids_looked_up + outputs_written,
        "read_byte": ids_looked_up * _round_up(stored_row, MEMORY_LINE),
        "copied_byte": outputs_written * float_row,
    }

    # Under `node_reduce`, partial sums go to a rank of the owner's node, and one total leaves that node.
    reduced_bags = (shards.cells_per_node_sum > 0) * (num_requesters > 1) * bags
    share_of_totals = reduced_bags / np.maximum(shards.cells_per_node_sum, 1)
    per_requester = request_bytes + output_and_gradient * (bags - reduced_bags + distinct_ids)
    per_relay = output_and_gradient * reduced_bags * num_requesters / shards.ranks_in_node
    exchange = {
        "intra_node_byte": (shards.ranks_in_node - 1) * (per_requester + per_relay),
        "inter_node_byte": (num_requesters - shards.ranks_in_node)
        * (per_requester + output_and_gradient * share_of_totals),
        "copied_byte": 4 * float_row * num_requesters * reduced_bags,
    }

    # With replicas, an owner first sums its group's gradients by row, and sends the sums to the shard's other
    # owners. The update then reads all the groups' sums in place of the lookups' gradients.
    other_copies = round(shards.near_copies + shards.far_copies)
    has_copies = other_copies > 0
    ids_summed_first, own_sums = ids_looked_up * has_copies, group_distinct * has_copies
    ids_updated = (1 + other_copies) * own_sums if has_copies else ids_looked_up
    bytes_per_copy = 8 * has_copies + own_sums * (8 + float_row)

    # A rule that needs a whole row's norm takes further passes over a table that is cut by columns, and
    # exchanges its partial sums of squares with the owners of the other columns.
    norm_passes = NEEDS[table.rule].rounds * (shards.column_blocks > 1)
    sends_norms = np.minimum(norm_passes, 1)
    norms_per_row = sum(map(len, summed_columns(table.rule)))
    norm_bytes = 4 * sends_norms * norms_per_row * np.minimum(ids_updated, rows)
    row_with_state = stored_row + table.state_bytes_per_row(width)
    # A user's rule works on float32 copies of the rows, their gradients and state, and makes temporaries.
    custom_rule_bytes = (
        (table.rule in CUSTOM) * touched_rows * (4 * float_row + table.state_bytes_per_row(width))
    )
    gradients_read = ids_summed_first + (1 + norm_passes) * ids_updated
    update = {
        "sorted_id": gradients_read,
        "read_byte": gradients_read * _round_up(float_row, MEMORY_LINE)
        + norm_passes * touched_rows * row_with_state,
        "written_byte": touched_rows * row_with_state + own_sums * float_row,
        "copied_byte": 3 * norm_bytes + 2 * custom_rule_bytes + (1 + other_copies) * bytes_per_copy,
        "intra_node_byte": norm_bytes * shards.near_column_owners + bytes_per_copy * shards.near_copies,
        "inter_node_byte": norm_bytes * shards.far_column_owners + bytes_per_copy * shards.far_copies,
    }

    # The requester routes its ids, and merges the rows that return into its result.
    rows_received = bags - reduced_bags + share_of_totals + distinct_ids
    result_bytes = (demand.bags / shards.row_blocks + sequence_ids) * float_row
    requester_work = {
        "segment": demand.features,
        "moved_id": bags + bag_ids * (1 + (shards.row_blocks > 1)) + distinct_ids + ids_to_deduplicate,
        "sorted_id": 2 * ids_to_deduplicate / shards.column_blocks,
        "read_byte": 2 * ids_to_deduplicate * _round_up(float_row, MEMORY_LINE),
        "copied_byte": 2 * ((rows_received + 2 * distinct_ids) * float_row + result_bytes),
    }
    requester_buffers = (num_requesters > 1) * (
        request_bytes + 2 * (rows_received * float_row + result_bytes)
    )
    buffers = (
        num_requesters * request_bytes
        + 2 * (outputs_written + num_requesters * reduced_bags) * float_row
        + 3 * norm_bytes
        + custom_rule_bytes
        + 2 * (1 + other_copies) * bytes_per_copy
        + SORT_BYTES_PER_ID * (ids_summed_first + ids_updated)
    )
    column_owners = shards.near_column_owners + shards.far_column_owners
    cost = Cost(
        work={"lookup": lookup, "exchange": exchange, "update": update},
        memory={"buffers": buffers},
        ids_looked_up=ids_looked_up,
        lookup_bytes=ids_looked_up * stored_row,
        named_bytes=num_requesters * (pooled_ids + sequence_ids) * stored_row,
        update_bytes_sent=norm_bytes * column_owners + other_copies * bytes_per_copy,
        extra_collectives=GATHER * gather * table.pooled
        | NODE_REDUCE * (reduced_bags > 0)
        | ROW_SUMS * sends_norms
        | REPLICA_SUMS * has_copies,
        requester_work=requester_work,
        requester_memory=requester_buffers + SORT_BYTES_PER_ID * ids_to_deduplicate,
        id_bytes=id_bytes,
        weight_bytes=weight_bytes,
        pooled_bytes=bags * output_row,
        row_bytes=distinct_ids * output_row,
        replica_bytes_sent=other_copies * bytes_per_copy,
    )
    return _add_storage_cost(cost, shards, demand)


def uses_dense_gradient(num_rows: int, num_columns: int, num_ids: float) -> bool:
    """Whether a replicated table all-reduces its whole gradient when all ranks look up `num_ids` in total.

    Otherwise it all-reduces only the rows that were touched, and the host must wait for their number.
    """
    return num_rows * num_columns <= 2**14 or num_rows <= num_ids


def replicated_cost(
    cache_rows: int, tier: type[SSD | Host] | None, demand: Demand, workload: Workload, job: Topology
) -> Cost:
    """Predicts what a replicated table costs each rank: its own lookups, and the gradient's all-reduce."""
    world, float_row = job.world_size, 4 * demand.table.columns
    cost = shard_cost(ShardSpecs(demand.whole, demand.table.columns, cache_rows, tier), demand, workload, 1)
    rows, *_, touched_rows = demand.whole
    if uses_dense_gradient(
        demand.table.rows, demand.table.columns, world * float(np.sum(cost.ids_looked_up))
    ):
        touched_rows, ids_gathered, bytes_reduced = rows, 0, rows * (float_row + 4)
    else:
        ids_gathered, bytes_reduced = world * cost.ids_looked_up, touched_rows * float_row
    sent = (world - 1) * (8 * ids_gathered + 2 * bytes_reduced) / world  # the ids, then a ring all-reduce
    share_between_nodes = (job.nodes - 1) / max(world - 1, 1)  # a ring leaves each node once
    all_reduce = {
        "sorted_id": ids_gathered + touched_rows,
        "copied_byte": 3 * bytes_reduced,
        "intra_node_byte": sent * (1 - share_between_nodes),
        "inter_node_byte": sent * share_between_nodes,
    }
    for phase, more in ("lookup", cost.requester_work), ("update", all_reduce):
        cost.work[phase] |= {rate: cost.work[phase].get(rate, 0) + amount for rate, amount in more.items()}
    cost.memory["buffers"] += cost.requester_memory + SORT_BYTES_PER_ID * ids_gathered + bytes_reduced
    zeros: dict[str, Any] = dict.fromkeys(
        ("requester_memory", "id_bytes", "weight_bytes", "pooled_bytes", "row_bytes"), 0
    )
    return replace(cost, extra_collectives=ALL_REDUCE, requester_work={}, update_bytes_sent=sent, **zeros)


def _add_storage_cost(cost: Cost, shards: ShardSpecs, demand: Demand) -> Cost:
    """Adds to `cost` the memory of the shards' weights, optimizer state and index, and returns it. For shards
    on `Host` or `SSD` it adds the memory of their device cache and the work of its misses.
    """
    rows, *_, touched_rows = shards.demand
    weights, state = shards.width * demand.table.element_size, demand.table.state_bytes_per_row(shards.width)
    index = rows * demand.table.index_size
    if shards.tier is None:
        cost.memory |= {"weights": rows * weights, "state": rows * state, "cache": 0, "index": index}
        return cost
    row_with_state, cached_rows = weights + state, np.minimum(shards.cache_rows, rows)
    index = index + cached_rows * CACHE_INDEX_BYTES_PER_ROW
    cost.memory |= {"weights": 0, "state": 0, "cache": cached_rows * row_with_state, "index": index}
    # The cache holds the rows of the last k steps, and a step misses on the rows that step k + 1 adds.
    growth = demand.growth
    steps_cached = np.maximum(cached_rows / np.maximum(touched_rows, 1e-9), 1)
    misses = touched_rows * growth * steps_cached ** (1 - 1 / growth) * (1 - cached_rows / rows)
    lookup = cost.work["lookup"]
    lookup["sorted_id"] = cost.ids_looked_up
    lookup["host_byte"] = 2 * misses * row_with_state  # each miss also writes a changed row back
    if shards.tier is SSD:
        lookup["ssd_byte"] = 2 * misses * _round_up(row_with_state, SSD_PAGE)
        cost.ssd = rows * row_with_state
    elif not demand.table.host_rows_free:
        cost.host = rows * row_with_state
    return cost


def _round_up(size: Amount, multiple: int) -> Amount:
    """Rounds `size` up to a multiple of `multiple`."""
    return -(-size // multiple) * multiple


def placement_cost(
    placement: Placement, demand: Demand, workload: Workload, group: ShardingGroup
) -> tuple[np.ndarray, Cost]:
    """Returns the owner of each of a table's shards within one sharding group, and the shards' `Cost`."""
    storage, group_size, node_size = placement.storage, group.world_size, group.local_world_size
    cache_rows, tier = (storage.cache_rows, type(storage)) if storage else (0, None)
    if placement.replicated:
        return np.arange(group_size), replicated_cost(cache_rows, tier, demand, workload, group.job)
    grid = np.array(placement.ranks)
    row_blocks, column_blocks = grid.shape
    # Each of these has an entry per shard.
    ranks, (row_block, column_block) = grid.ravel(), np.divmod(np.arange(grid.size), column_blocks)
    nodes = ranks // node_size
    node_sum = nodes * column_blocks + column_block  # equal for the shards that `node_reduce` adds together
    shards = ShardSpecs(
        demand.per_block(np.array(placement.row_edges))[:, row_block],
        np.diff(placement.column_edges)[column_block],
        cache_rows,
        tier,
        row_blocks,
        column_blocks,
        gather=int(placement.strategy == "gather"),
        cells_per_node_sum=np.bincount(node_sum)[node_sum] if placement.strategy == "node_reduce" else 0,
        ranks_in_node=np.minimum(node_size, group_size - nodes * node_size),
        near_copies=group.near_copies,
        far_copies=group.far_copies,
    )
    if column_blocks > 1:
        # A rank that holds several columns of a row block counts once.
        block, owner = np.divmod(np.unique(row_block * group_size + ranks), group_size)
        in_node = np.bincount(block * group_size + owner // node_size)[row_block * group_size + nodes]
        in_all = np.bincount(block)[row_block]
        shards = shards._replace(near_column_owners=in_node - 1, far_column_owners=in_all - in_node)
    return ranks, shard_cost(shards, demand, workload, group_size)
