"""Collectives among some of a process group's ranks, for 2D parallelism.

They run as all-to-alls of the whole group, with nothing sent outside the subgroup. So no further process
group is created, and all collectives stay on one NCCL communicator, which cannot deadlock against another.
"""

from collections.abc import Sequence

from torch import Tensor

from distembed.comm.ranks import Ranks, Transfer


class Subgroup:
    """Some ranks of `world`, which is split into equal subgroups that must all make the same calls.

    `rank`, `size` and the lists of sizes count only the `members`. See `Ranks` for the methods.
    """

    def __init__(self, world: Ranks, members: range) -> None:
        """`members` are ranks of `world`, and must include this one."""
        self.world, self.members = world, members
        self.rank, self.size = members.index(world.rank), len(members)
        self._slice = slice(members.start, members.stop, members.step)

    def start_all_to_all(
        self,
        tensor: Tensor,
        send: Sequence[int],
        receive: Sequence[int],
        call: str,
        out: Tensor | None = None,
    ) -> Transfer:
        """Starts sending `send[m]` items of a flat tensor to each member `m`, and receiving `receive[m]`."""
        if self.size == 1:
            return Transfer(tensor if out is None else out.copy_(tensor))
        return self.world.start_all_to_all(
            tensor, self._world_splits(send), self._world_splits(receive), call, out
        )

    def all_to_all(self, tensor: Tensor, send: Sequence[int], receive: Sequence[int], call: str) -> Tensor:
        """Runs `start_all_to_all` among the members, waits, and returns the flat tensor received."""
        return self.start_all_to_all(tensor, send, receive, call).wait()

    def all_gather(self, tensor: Tensor, call: str, counts: Sequence[int]) -> Tensor:
        """Concatenates every member's flat tensor. `counts` has their lengths."""
        return self.all_to_all(tensor.repeat(self.size), [len(tensor)] * self.size, counts, call)

    def _world_splits(self, sizes: Sequence[int]) -> list[int]:
        """Expands one size per member to one per world rank, with 0 for the ranks outside the subgroup."""
        padded = [0] * self.world.size
        padded[self._slice] = sizes
        return padded


def sharding_ranks(world: Ranks, replicas: int) -> Ranks | Subgroup:
    """Returns this rank's sharding group: the consecutive ranks that together hold one copy of the tables."""
    if replicas == 1:
        return world
    size = world.size // replicas
    first = world.rank - world.rank % size
    return Subgroup(world, range(first, first + size))


def replica_ranks(world: Ranks, replicas: int) -> Subgroup:
    """The ranks that hold the same shards as this one: one in each sharding group."""
    size = world.size // replicas
    return Subgroup(world, range(world.rank % size, world.size, size))
