"""2D parallelism: the job's ranks as equal groups of neighbours, each with a sharded copy of the tables."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields

import numpy as np

from distembed.errors import PlanError
from distembed.planning.topology import Topology
from distembed.planning.validation import integer, set_frozen


class ShardingGroup(Topology):
    """One of a job's `replicas` groups, as a topology of its own. All groups place their tables alike, so
    the planner searches for one. With one replica it is the whole job.

    Its *nodes* are runs of ranks that share a node in every group. They are smaller than the job's where
    groups do not start and end on the edges of nodes.
    """

    job: Topology
    replicas: int
    near_copies: float  # of the other owners of a shard, how many are in the same node, on average
    far_copies: float  # and how many in other nodes

    def __init__(self, job: Topology, replicas: int) -> None:
        """Describes one of `replicas` equal groups. Raises `PlanError` if they do not divide the ranks."""
        replicas, world, local = integer("replicas", replicas, 1), job.world_size, job.local_world_size
        if world % replicas:
            divisors = [str(count) for count in range(1, world + 1) if world % count == 0]
            raise PlanError(
                f"replicas is {replicas}, but {world} rank(s) cannot form that many equal groups; "
                f"expected one of {', '.join(divisors[:12])}{', ...' * (len(divisors) > 12)}"
            )
        size, ranks = world // replicas, np.arange(world)
        node_size = local if replicas == 1 else math.gcd(size, local)
        owners_in_node = np.bincount(ranks // local * min(size, local) + ranks % local % size)
        near = float(owners_in_node @ owners_in_node) / world - 1
        set_frozen(self, **{field.name: getattr(job, field.name) for field in fields(job)})
        set_frozen(self, world_size=size, local_world_size=node_size, job=job, replicas=replicas)
        set_frozen(self, near_copies=near, far_copies=replicas - 1 - near)
        if job.host_memory is not None:
            set_frozen(self, host_memory=job.host_memory * node_size // local)

    def job_ranks(self, group_ranks: np.ndarray) -> np.ndarray:
        """Converts ranks within a group to the job's ranks: those in group 0, then in group 1, and so on."""
        return (self.world_size * np.arange(self.replicas)[:, None] + group_ranks).ravel()

    @contextmanager
    def explaining_rank_numbers(self) -> Iterator[None]:
        """Appends "ranks are numbered within a group" to a `PlanError` from the block, if `replicas > 1`."""
        try:
            yield
        except PlanError as error:
            if self.replicas == 1:
                raise
            note = f"with replicas={self.replicas}, ranks are numbered within a group of {self.world_size}"
            raise PlanError(f"{error}; {note}") from None
