"""Which rank is asked for what: a collection's grids, flattened into arrays once. No tensors, no ranks.

A *reader* is what gets routed: a feature, or a whole table where its distinct ids are sent (`gather`, and
every sequence lookup). A *lane* is one reader and one cell. Lanes are listed by reader, column block and row
block; the lanes of one column block are a *fan*. A rank numbers the lanes that reach it as *slots*.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from distembed.engine.arrays import edges
from distembed.engine.spec import Spec
from distembed.planning import Placement

DIRECT = 0  # bags out, partial sums back
REDUCED = 1  # bags out, partial sums on to the requester's relay in the owner's node
ROWS = 2  # distinct ids out, rows back
RELAY = 3  # nothing out, the sum of a fan's `REDUCED` lanes in one node back


@dataclass
class Lanes:
    """Columns of equal length."""

    kind: np.ndarray
    reader: np.ndarray  # a feature's position, or a table's for `ROWS`
    table: np.ndarray
    fan: np.ndarray
    cell: np.ndarray
    rank: np.ndarray
    replica: np.ndarray  # 1 where each rank asks itself
    row_start: np.ndarray
    row_stop: np.ndarray
    column: np.ndarray
    width: np.ndarray

    def __getitem__(self, index: np.ndarray) -> "Lanes":
        return Lanes(*(getattr(self, field.name)[index] for field in fields(self)))

    def __len__(self) -> int:
        return len(self.kind)

    @staticmethod
    def join(parts: Sequence["Lanes"]) -> "Lanes":
        return Lanes(
            *(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(Lanes))
        )


class Fans:
    """The lanes of some kinds, as the `route` kernel takes them."""

    def __init__(self, lanes: Lanes, order: np.ndarray, kinds: tuple[int, ...], world: int) -> None:
        chosen = np.isin(lanes.kind, kinds)
        self.index = np.flatnonzero(chosen)  # in fan order
        self.sent = order[chosen[order]]  # the same lanes, in the order they are sent
        self.lanes = lanes[self.index]
        _, self.first, self.pieces = np.unique(self.lanes.fan, return_index=True, return_counts=True)
        self.readers = self.lanes.reader[self.first]
        self.rank_edges = lanes.rank[self.sent].searchsorted(np.arange(world + 1))


class Layout:
    def __init__(
        self, spec: Spec, placements: Sequence[Placement], rank: int, world: int, node_size: int
    ) -> None:
        self.rank, self.world, self.node_size = rank, world, node_size
        lanes = _lanes(spec, placements, rank, world)
        self.gathered = np.isin(np.arange(len(placements)), lanes.table[lanes.kind == ROWS])  # [tables]
        self.largest_shard = int((lanes.row_stop - lanes.row_start).max())

        reduced = np.flatnonzero(lanes.kind == REDUCED)
        _, first, group = np.unique(
            lanes.fan[reduced] * world + lanes.rank[reduced] // node_size,
            return_index=True,
            return_inverse=True,
        )
        relays = lanes[reduced[first]]
        relays.kind[:], relays.rank = RELAY, self.relay(rank, relays.rank // node_size)
        # Every rank sends a header of the same width, so this bound must not depend on who asks.
        self.most_slots = int(
            np.bincount(lanes.rank[lanes.replica == 0], minlength=1).max()
            + np.bincount(relays.rank, minlength=1).max()
            + lanes.replica.sum()
        )
        self.lanes = lanes = Lanes.join([lanes, relays])

        # Lanes that only some requesters use come last, so a slot means the same whoever fills it.
        self.order = np.lexsort((lanes.kind == RELAY, lanes.replica, lanes.rank))
        self.rank_edges = edges(np.bincount(lanes.rank, minlength=world))
        self.slot = np.empty(len(lanes), np.int64)
        self.slot[self.order] = np.arange(len(lanes)) - self.rank_edges[lanes.rank[self.order]]
        self.own = lanes[self.order[self.rank_edges[rank] : self.rank_edges[rank + 1]]]  # by slot

        self.bag_fans = Fans(lanes, self.order, (DIRECT, REDUCED), world)
        self.row_fans = Fans(lanes, self.order, (ROWS,), world)
        pooled = np.flatnonzero(np.isin(lanes.kind, (DIRECT, RELAY)))
        self.pooled = pooled[lanes.fan[pooled].argsort(kind="stable")]  # the partial sums of a fan together

        # What reaches this rank as a relay, by owner, requester and lane.
        self.reduces = len(reduced) > 0
        self.relay_of = self.relay(np.arange(world), rank // node_size)
        near = lanes.rank[reduced] // node_size == rank // node_size
        requester, lane = (
            grid.ravel() for grid in np.meshgrid(np.flatnonzero(self.relay_of == rank), np.flatnonzero(near))
        )
        arrival = np.lexsort((self.slot[reduced[lane]], requester, lanes.rank[reduced[lane]]))
        self.relayed_from = lanes.rank[reduced[lane]][arrival]
        self.relayed_for = requester[arrival]
        self.relayed_slot = self.slot[len(lanes) - len(relays) + group[lane]][arrival]

    def relay(self, requester: np.ndarray | int, node: np.ndarray | int) -> np.ndarray:
        """The rank of `node` that adds up its partial sums for `requester`."""
        first = node * self.node_size
        return first + requester % self.node_size % np.minimum(self.node_size, self.world - first)


def _lanes(spec: Spec, placements: Sequence[Placement], rank: int, world: int) -> Lanes:
    readers: list[list[int]] = [[] for _ in placements]
    for position, feature in enumerate(spec.features):
        readers[feature.table].append(position)
    parts, fans = [], 0
    for table, placement in enumerate(placements):
        kind = {"direct": DIRECT, "node_reduce": REDUCED, "gather": ROWS}[placement.strategy]
        if world == 1 or placement.replicated:  # nothing travels, so there is nothing for a strategy to save
            kind = DIRECT
        if not spec.pooled:
            kind = ROWS
        rows = np.array([0, *placement.row_cuts, placement.rows])
        columns = np.array([0, *placement.column_cuts, placement.columns])
        owners = np.array([[rank]] if placement.replicated else placement.ranks)
        column, row = np.divmod(np.arange(owners.size), len(rows) - 1)
        for reader in [table] if kind == ROWS else readers[table]:
            cell = row * (len(columns) - 1) + column
            values = kind, reader, table, fans + column, cell, owners[row, column], int(placement.replicated)
            shape = rows[row], rows[row + 1], columns[column], np.diff(columns)[column]
            parts.append(Lanes(*np.broadcast_arrays(*values, *shape)))
            fans += len(columns) - 1
    return Lanes.join(parts)
