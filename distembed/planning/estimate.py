"""Predicts a plan's memory, time and traffic on each rank."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np

from distembed.planning.cost import PHASES, Cost, fixed_work, placement_cost, reserved_bytes, seconds
from distembed.planning.groups import ShardingGroup
from distembed.planning.placement import Placement
from distembed.planning.rates import Rates
from distembed.planning.traffic import Traffic
from distembed.planning.workload import Workload

MEMORY = ("weights", "state", "cache", "index", "buffers", "reserve")


class ShardEstimates(NamedTuple):
    """The owner, memory and time of each of one table's shards, in the order of `Plan.shards`."""

    ranks: np.ndarray
    memory: np.ndarray  # device bytes of rows and state, or of their cache
    host: np.ndarray
    seconds: np.ndarray  # on the owner, over all phases


class Estimate:
    """A plan's predicted memory, work and traffic for one step. Every array has an entry per rank.

    `counters` has the names of `module.stats()`, and these more:

    - `lookup_bytes`: of the rows that a rank reads.
    - `named_bytes`: what it would read if no ids were deduplicated.
    - `cross_node_bytes_sent`: the part of `bytes_sent` that leaves the node.
    - `replica_bytes_sent`: the part of `bytes_sent` that sums gradients over the groups of `replicas`.
    """

    def __init__(self, placements: dict[str, Placement], workload: Workload, group: ShardingGroup) -> None:
        """Adds up the cost model's memory, work and traffic for every shard, by rank."""
        self.group, self.topology = group, (topology := group.job)
        world = topology.world_size
        self.memory = {part: np.zeros(world) for part in MEMORY}
        self.memory["reserve"] += reserved_bytes(workload, topology)
        self.host, self.ssd = np.zeros(world), np.zeros(world)
        self.counters = {name: np.zeros(world) for name in ("ids_looked_up", "lookup_bytes", "named_bytes")}
        self.work: dict[str, dict[str, np.ndarray]] = {
            phase: defaultdict(partial(np.zeros, world)) for phase in ("route and merge", *PHASES)
        }
        self.tables: dict[str, ShardEstimates] = {}
        extra_collectives, traffic = 0, Traffic(group, workload)
        for name, placement in placements.items():
            demand = workload.demand(name, group)
            ranks, cost = placement_cost(placement, demand, workload, group)
            self.tables[name] = self._add_table(ranks, cost)
            traffic.add(placement, workload.tables[name], ranks, cost)
            extra_collectives |= int(np.max(cost.extra_collectives))
        self.counters |= traffic.counters()
        self.work["route and merge"].update(
            {k: np.full(world, n) for k, n in fixed_work(extra_collectives, workload).items()}
        )
        if topology.device == "cpu":  # host memory is the device's memory
            self.memory["host rows"] = self.host

    @property
    def device_bytes(self) -> np.ndarray:
        """The predicted device memory of each rank, including the reserve."""
        return np.sum(list(self.memory.values()), axis=0)

    @property
    def host_bytes(self) -> np.ndarray:
        """The host memory that tables take on each node."""
        return np.bincount(np.arange(len(self.host)) // self.topology.local_world_size, self.host)

    def phase_seconds(self, rates: Rates | None = None) -> dict[str, np.ndarray]:
        """Each rank's time in each phase, by the topology's rates unless others are given."""
        idle = np.zeros(self.topology.world_size)
        return {
            phase: idle + seconds(work, rates or self.topology.rates) for phase, work in self.work.items()
        }

    def step_seconds(self, rates: Rates | None = None) -> float:
        """Returns the predicted seconds that the tables add to a step.

        Each phase of `phase_seconds` lasts as long as its slowest rank, and the phases' times are added.
        """
        return float(sum(times.max() for times in self.phase_seconds(rates).values()))

    def imbalance(self, counter: str = "lookup_bytes") -> float:
        """The largest value of `counter` on any rank, divided by its mean over the ranks."""
        read = self.counters[counter]
        return float(read.max() / read.mean()) if read.any() else 1.0

    def _add_table(self, ranks: np.ndarray, cost: Cost) -> ShardEstimates:
        """Adds the `cost` of one table's shards to the totals of their owners, `ranks`, in every sharding
        group. Returns the figures per shard.
        """
        each, copies = np.zeros(len(ranks)), np.zeros((self.group.replicas, len(ranks)))
        owners = self.group.job_ranks(ranks).reshape(copies.shape)
        for phase, work in cost.work.items():
            for rate, amount in work.items():
                np.add.at(self.work[phase][rate], owners, amount + copies)
        for rate, amount in cost.requester_work.items():
            self.work["route and merge"][rate] += (amount + each).sum()
        self.memory["buffers"] += (cost.requester_memory + each).sum()
        for totals, amount in (
            *((self.memory[part], size) for part, size in cost.memory.items()),
            (self.host, cost.host),
            (self.ssd, cost.ssd),
            (self.counters["ids_looked_up"], cost.ids_looked_up),
            (self.counters["lookup_bytes"], cost.lookup_bytes),
            (self.counters["named_bytes"], cost.named_bytes),
        ):
            np.add.at(totals, owners, amount + copies)
        held = sum(size for part, size in cost.memory.items() if part != "buffers")
        busy = sum(seconds(work, self.topology.rates) for work in cost.work.values())
        return ShardEstimates(
            owners.ravel(), *((amount + copies).ravel() for amount in (held, cost.host, busy))
        )
