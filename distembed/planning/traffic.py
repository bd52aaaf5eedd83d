"""The bytes that each rank sends to the others in a step, under the names of `module.stats()`."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from distembed.planning.cost import Amount, Cost
from distembed.planning.placement import Placement
from distembed.planning.topology import Topology
from distembed.planning.workload import Table, Workload

HEADER_WORDS = 5  # that every call sends to each rank, beside two for each route to the fullest rank


class Traffic:
    def __init__(self, topology: Topology, workload: Workload) -> None:
        self.gradient_per_output = workload.gradient_size / workload.value_size  # in bytes
        self.world, self.local = topology.world_size, topology.local_world_size
        self.node = np.arange(self.world) // self.local
        # What each rank trades with one requester, summed over the cells that it owns.
        self.ids, self.weights, self.returned, self.reduced, self.at_step = np.zeros((5, self.world))
        self.relayed = np.zeros(topology.nodes)  # each node's sums for one requester
        # By collection: the routes to each rank as an owner, and as a relay.
        self.routes: dict[int, np.ndarray] = defaultdict(lambda: np.zeros((2, self.world)))
        self.sends_bags: set[int] = set()  # collections, whose lengths start with a zero for each rank

    def add(self, placement: Placement, table: Table, ranks: np.ndarray, cost: Cost) -> None:
        def owned(amount: Amount) -> np.ndarray:
            return np.bincount(ranks, amount + np.zeros(len(ranks)), self.world)

        self.ids += owned(cost.ids_asked)
        self.weights += owned(cost.weights_asked)
        self.returned += owned(cost.rows_returned)
        self.at_step += owned(cost.update_bytes_sent)
        relays = np.zeros(len(self.relayed))
        if placement.strategy == "node_reduce":
            self.reduced += owned(cost.sums_returned)
            blocks = self.node[ranks] * len(ranks) + np.arange(len(ranks)) % len(placement.ranks[0])
            _, first = np.unique(blocks, return_index=True)  # one cell of each column block in each node
            np.add.at(self.relayed, self.node[ranks[first]], cost.sums_returned[first])
            np.add.at(relays, self.node[ranks[first]], 1)
        else:
            self.returned += owned(cost.sums_returned)
        for use in table.uses:
            bags = use.pooled and placement.strategy != "gather"
            either = use.pooled and placement.adaptive
            routes = use.features + 1 if either else use.features if bags else 1
            self.routes[use.collection] += np.stack(
                [routes * owned(1), bags * use.features * relays[self.node]]
            )
            if bags:
                self.sends_bags.add(use.collection)

    def counters(self) -> dict[str, np.ndarray]:
        world, node, ranks = self.world, self.node, np.arange(self.world)
        neighbours = np.bincount(node)[node]
        # The requesters whose partial sums a rank adds up: those with its local index, itself included.
        by_index = np.bincount(ranks % self.local)
        served = by_index[ranks % self.local]
        served[node == node[-1]] = np.bincount(np.arange(self.local) % neighbours[-1], by_index)
        relayed = self.relayed[node]

        ids, weights = self.ids.sum() - self.ids, self.weights.sum() - self.weights
        outputs = self.returned * (world - 1) + self.reduced * (world - served) + relayed * (served - 1)
        gradients = self.returned.sum() - self.returned + self.relayed.sum() - relayed
        gradients += (np.bincount(node, self.reduced)[node] - self.reduced) * served
        gradients *= self.gradient_per_output
        words = sum(HEADER_WORDS + 2 * routes.max(1).sum() for routes in self.routes.values())
        headers = 8 * (world - 1) * (words + len(self.sends_bags))
        return {
            "bytes_sent": headers + ids + weights + outputs + gradients + self.at_step,
            "id_bytes_sent": ids,
            "output_bytes_sent": outputs,
            "gradient_bytes_sent": gradients,
            "cross_node_output_bytes_sent": self.returned * (world - neighbours) + relayed * (served - 1),
        }
