"""The bytes that each rank sends to the others in a step, under the names of `module.stats()`."""

from __future__ import annotations

from collections import Counter, defaultdict

import numpy as np

from distembed.planning.cost import Amount, Cost
from distembed.planning.groups import ShardingGroup
from distembed.planning.placement import Placement
from distembed.planning.workload import Table, Workload

HEADER_WORDS = 5  # a header has this many int64s, and two more per route to the rank with the most routes


class Traffic:
    """Adds up the bytes that the ranks of one sharding group send in a step. Every group sends the same."""

    def __init__(self, group: ShardingGroup, workload: Workload) -> None:
        """Starts every count at zero, with no table placed yet."""
        self.group = group
        self.gradient_per_output = workload.gradient_size / workload.value_size  # in bytes
        self.world, self.local = group.world_size, group.local_world_size
        self.node = np.arange(self.world) // self.local
        # The bytes between each owner and one requester: ids, their weights, outputs that return directly,
        # and the partial sums that `node_reduce` first sends to a *relay*, a rank in the owner's node.
        self.ids, self.weights, self.returned, self.reduced = np.zeros((4, self.world))
        # What each rank sends in `step()`: in all, to other nodes, and to other groups.
        self.at_step, self.at_step_cross_node, self.at_step_to_replicas = np.zeros((3, self.world))
        self.relayed = np.zeros(group.nodes)  # the totals that each node's relay sends to one requester
        # By collection: the routes to each rank as an owner, and as a relay.
        self.routes: dict[int, np.ndarray] = defaultdict(lambda: np.zeros((2, self.world)))
        self.replicated_routes: Counter[int] = Counter()  # these count in headers to other groups too
        self.sends_bags: set[int] = set()  # collections, whose lengths start with a zero for each rank

    def add(self, placement: Placement, table: Table, ranks: np.ndarray, cost: Cost) -> None:
        """Adds the traffic of one table. `ranks` has the owner of each shard in `cost`."""

        def sum_per_owner(amount: Amount) -> np.ndarray:
            """Sums an amount per shard into a total for each rank that owns the shards."""
            return np.bincount(ranks, amount + np.zeros(len(ranks)), self.world)

        self.ids += sum_per_owner(cost.id_bytes)
        self.weights += sum_per_owner(cost.weight_bytes)
        self.returned += sum_per_owner(cost.row_bytes)
        self.at_step += sum_per_owner(cost.update_bytes_sent)
        self.at_step_cross_node += sum_per_owner(cost.work["update"]["inter_node_byte"])
        self.at_step_to_replicas += sum_per_owner(cost.replica_bytes_sent)
        relays = np.zeros(len(self.relayed))
        if placement.strategy == "node_reduce":
            self.reduced += sum_per_owner(cost.pooled_bytes)
            blocks = self.node[ranks] * len(ranks) + np.arange(len(ranks)) % len(placement.ranks[0])
            _, first = np.unique(blocks, return_index=True)  # one cell of each column block in each node
            np.add.at(self.relayed, self.node[ranks[first]], cost.pooled_bytes[first])
            np.add.at(relays, self.node[ranks[first]], 1)
        else:
            self.returned += sum_per_owner(cost.pooled_bytes)
        for use in table.uses:
            bags = use.pooled and placement.strategy != "gather"
            either = use.pooled and placement.adaptive
            routes = use.features + 1 if either else use.features if bags else 1
            self.routes[use.collection] += np.stack(
                [routes * sum_per_owner(1), bags * use.features * relays[self.node]]
            )
            self.replicated_routes[use.collection] += routes * placement.replicated
            if bags:
                self.sends_bags.add(use.collection)

    def counters(self) -> dict[str, np.ndarray]:
        """Returns `bytes_sent` and the other traffic counters by name, each as [ranks of the whole job]."""
        world, node, ranks = self.world, self.node, np.arange(self.world)
        ranks_in_node = np.bincount(node)[node]
        # A rank is the relay for the requesters with its own position in their nodes, itself included.
        by_index = np.bincount(ranks % self.local)
        requesters_relayed = by_index[ranks % self.local]
        requesters_relayed[node == node[-1]] = np.bincount(
            np.arange(self.local) % ranks_in_node[-1], by_index
        )
        relayed = self.relayed[node]

        ids, weights = self.ids.sum() - self.ids, self.weights.sum() - self.weights
        outputs = (
            self.returned * (world - 1)
            + self.reduced * (world - requesters_relayed)
            + relayed * (requesters_relayed - 1)
        )
        gradients = self.returned.sum() - self.returned + self.relayed.sum() - relayed
        gradients += (np.bincount(node, self.reduced)[node] - self.reduced) * requesters_relayed
        gradients *= self.gradient_per_output
        collections = len(self.routes)  # which all send headers of the largest one's size
        words = collections * (HEADER_WORDS + 2 * max(routes.max(1).sum() for routes in self.routes.values()))
        header = 8 * (words + len(self.sends_bags))
        short_header = 8 * collections * (HEADER_WORDS + 2 * max(self.replicated_routes.values()))
        headers = (world - 1) * header + (self.group.job.world_size - world) * short_header
        counters = {
            "bytes_sent": headers + ids + weights + outputs + gradients + self.at_step,
            "id_bytes_sent": ids,
            "output_bytes_sent": outputs,
            "gradient_bytes_sent": gradients,
            "replica_bytes_sent": self.at_step_to_replicas,
        }
        # A relay's sums go to requesters in the group's other nodes, which are spread evenly over those.
        per_far_rank = self.returned + relayed * (requesters_relayed - 1) / np.maximum(
            world - ranks_in_node, 1
        )
        to_owner = (
            self.ids + self.weights + self.gradient_per_output * (self.returned + relayed / ranks_in_node)
        )
        return {
            name: self._repeat_for_groups(sent) for name, sent in counters.items()
        } | self._cross_node_counters(per_far_rank, header + to_owner, short_header)

    def _cross_node_counters(
        self, outputs: np.ndarray, received_bytes: np.ndarray, short_header_bytes: int
    ) -> dict[str, np.ndarray]:
        """Returns the counters of the bytes that each rank of the job sends to other nodes.

        `outputs` and `received_bytes` have an entry per rank of a group: the output bytes that it returns to
        one rank in another node, and the header, id and gradient bytes that it gets from one. Ranks of other
        groups are sent only `short_header_bytes`.
        """
        job, ranks = self.group.job, np.arange(self.group.job.world_size)
        node = ranks // job.local_world_size
        part = node + ranks // self.world  # the same for the ranks that share both a node and a group
        far_in_group, far = self.world - np.bincount(part)[part], job.world_size - np.bincount(node)[node]
        to_far = received_bytes.sum() - np.bincount(part, self._repeat_for_groups(received_bytes))[part]
        outputs = self._repeat_for_groups(outputs) * far_in_group
        rest = to_far * (far_in_group > 0) + short_header_bytes * (far - far_in_group)
        return {
            "cross_node_output_bytes_sent": outputs,
            "cross_node_bytes_sent": outputs + rest + self._repeat_for_groups(self.at_step_cross_node),
        }

    def _repeat_for_groups(self, amounts: np.ndarray) -> np.ndarray:
        """Repeats one sharding group's per-rank amounts for every group of the job."""
        return np.tile(amounts, self.group.replicas)
