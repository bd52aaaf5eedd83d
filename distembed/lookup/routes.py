"""Flattens a collection's plan into arrays of routes, which say which rank is asked for which rows.

A *route* takes one feature's bags, or one table's distinct ids, from a requester to the owner of one shard.
Before the ids, every rank sends every other a *header*, with each route's sizes at a fixed position. Under
the strategy `node_reduce`, one rank of each node, the *relay*, adds up the node's partial sums for a
requester.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from distembed.lookup.spec import Spec
from distembed.planning import Placement
from distembed_kernels.id_address import BLOCK_SIZE
from distembed_kernels.segments import prefix_sum

DIRECT = 0  # bags out, partial sums back
REDUCED = 1  # bags out, partial sums on to the requester's relay in the owner's node
ROWS = 2  # distinct ids out, rows back
RELAY = 3  # nothing out, the sum of one node's `REDUCED` routes back

# A header has these int64 fields, and then each route's numbers of bags and ids. `CALL_HASH` identifies the
# collection and its trainable tables.
STATUS, CALL_HASH, FLAGS, MALFORMED, BAD_IDS, COUNTS = range(6)


@dataclass
class RouteColumns:
    """A list of routes, stored as arrays that each have an entry per route."""

    kind: np.ndarray
    table: np.ndarray
    feature: np.ndarray  # -1 for `ROWS`
    id_list: np.ndarray  # which list of ids it sends; the column shards of a row block share one
    result: np.ndarray  # which column block of the output it adds to; all row blocks share one
    cell: np.ndarray  # the shard's index in its table's grid
    rank: np.ndarray  # the shard's owner
    replica: np.ndarray  # 1 for a replicated table, which each rank looks up itself
    row_start: np.ndarray
    row_stop: np.ndarray
    column: np.ndarray
    width: np.ndarray

    def __getitem__(self, index: np.ndarray) -> "RouteColumns":
        return RouteColumns(*(getattr(self, field.name)[index] for field in fields(self)))

    def __len__(self) -> int:
        return len(self.kind)

    @staticmethod
    def join(parts: Sequence["RouteColumns"]) -> "RouteColumns":
        names = [field.name for field in fields(RouteColumns)]
        return RouteColumns(*(np.concatenate([getattr(part, name) for part in parts]) for name in names))


class Routes:
    """The routes on which this rank may send ids (`all`), and those on which it receives ids (`own`).

    A table whose return strategy is chosen for each batch has the routes of both strategies.
    """

    def __init__(
        self, spec: Spec, placements: Sequence[Placement], rank: int, world: int, node_size: int
    ) -> None:
        """Lists the routes of `rank` among `world` ranks. `node_size` is the number of ranks on a node."""
        self.rank, self.world, self.node_size = rank, world, node_size
        routes = _list_routes(spec, placements, rank, world)
        self.table_rows = [int(_row_edges(spec, *each)[-1]) for each in enumerate(placements)]
        self.largest_shard = int((routes.row_stop - routes.row_start).max())

        reduced = np.flatnonzero(routes.kind == REDUCED)
        node_sum = routes.result[reduced] * world + routes.rank[reduced] // node_size
        _, first, relay_of_reduced = np.unique(node_sum, return_index=True, return_inverse=True)
        relays = routes[reduced[first]]
        relays.kind[:], relays.rank = RELAY, self.relay_rank(rank, relays.rank // node_size)
        # Every header has room for the replicas, so that all ranks learn how many ids each gave them.
        self.replicas = int(routes.replica.sum())
        # Every rank sends a header of the same width, so this must not depend on who asks.
        owned = np.bincount(routes.rank[routes.replica == 0], minlength=1).max()
        self.positions = int(self.replicas + owned + np.bincount(relays.rank, minlength=1).max())
        self.all = routes = RouteColumns.join([routes, relays])

        # Relays, which only some requesters use, come last: a position means the same whoever fills it.
        self.sent = np.lexsort((routes.kind == RELAY, 1 - routes.replica, routes.rank))  # in sending order
        self.rank_edges = prefix_sum(np.bincount(routes.rank, minlength=world))
        self.position = np.empty(len(routes), np.int64)
        self.position[self.sent] = np.arange(len(routes)) - self.rank_edges[routes.rank[self.sent]]
        self.position += self.replicas * (routes.rank != rank)
        self.own = routes[self.sent[self.rank_edges[rank] : self.rank_edges[rank + 1]]]  # by position

        summed = np.flatnonzero(np.isin(routes.kind, (DIRECT, RELAY)))
        # Routes of one result are adjacent.
        self.summed = summed[routes.result[summed].argsort(kind="stable")]

        # What reaches this rank as a relay, by owner, requester and route.
        self.reduces = len(reduced) > 0
        self.relay_of = self.relay_rank(np.arange(world), rank // node_size)
        near = np.flatnonzero(routes.rank[reduced] // node_size == rank // node_size)
        requester, among = (grid.ravel() for grid in np.meshgrid(np.flatnonzero(self.relay_of == rank), near))
        arrival = np.lexsort((self.position[reduced[among]], requester, routes.rank[reduced[among]]))
        self.relayed_from = routes.rank[reduced[among]][arrival]
        self.relayed_for = requester[arrival]
        self.relayed_position = self.position[len(routes) - len(relays) + relay_of_reduced[among]][arrival]

    def relay_rank(self, requester: np.ndarray | int, node: np.ndarray | int) -> np.ndarray:
        """Returns the rank on `node` that adds up the node's partial sums for the rank `requester`."""
        first = node * self.node_size
        return first + requester % self.node_size % np.minimum(self.node_size, self.world - first)

    def sum_per_rank(self, amounts: np.ndarray) -> np.ndarray:
        """Adds up `amounts` `[routes]` by the rank that each route goes to, and returns `[ranks]`."""
        return np.diff(prefix_sum(amounts[self.sent])[self.rank_edges])


def route_kinds(spec: Spec, placement: Placement, world: int) -> list[int]:
    """Returns which of `DIRECT`, `REDUCED` and `ROWS` a table's routes may be, the planned kind first."""
    if not spec.pooled:
        return [ROWS]
    if world == 1 or placement.replicated:  # nothing travels, so there is nothing for a strategy to save
        return [DIRECT]
    planned = {"direct": DIRECT, "node_reduce": REDUCED, "gather": ROWS}[placement.strategy]
    return [planned, DIRECT if planned == ROWS else ROWS] if placement.adaptive else [planned]


def _row_edges(spec: Spec, table: int, placement: Placement) -> np.ndarray:
    """Returns the boundaries `[row blocks + 1]` of a table's row blocks.

    They are ids, or for a dynamic table the addresses that stand in for its ids (see `raw_ids.py`).
    """
    edges = np.array(placement.row_edges)
    return BLOCK_SIZE * np.arange(len(edges)) if spec.is_dynamic(table) else edges


def _list_routes(spec: Spec, placements: Sequence[Placement], rank: int, world: int) -> RouteColumns:
    """Lists every route but the relays, ordered by table, kind, feature, column block and row block."""
    features: list[list[int]] = [[] for _ in placements]
    for position, feature in enumerate(spec.features):
        features[feature.table].append(position)
    parts, id_lists, results = [], 0, 0
    for table, placement in enumerate(placements):
        rows, columns = _row_edges(spec, table, placement), np.array(placement.column_edges)
        owners = np.array([[rank]] if placement.replicated else placement.ranks)
        high, across = owners.shape
        column, row = np.divmod(np.arange(owners.size), high)
        shards = row * across + column, owners[row, column], int(placement.replicated)
        extent = rows[row], rows[row + 1], columns[column], np.diff(columns)[column]
        for kind in route_kinds(spec, placement, world):
            for number in [-1] if kind == ROWS else features[table]:
                values = kind, table, number, id_lists + row, results + column, *shards, *extent
                parts.append(RouteColumns(*np.broadcast_arrays(*values)))
                id_lists, results = id_lists + high, results + across
    return RouteColumns.join(parts)
