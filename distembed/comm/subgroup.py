"""Collectives among some of a process group's ranks, for 2D parallelism.

They run as all-to-alls of the whole group, with nothing sent outside the subgroup. So no further process
group is created, and all collectives stay on one NCCL communicator, which cannot deadlock against another.
"""

from collections.abc import Sequence

from torch import Tensor

from distembed.comm.ranks import Ranks, Transfer


class Subgroup:
    """One of the equal parts into which `world` is split. The ranks of every part must make the same calls.

    `rank`, `size` and the lists of sizes count only the `members`. See `Ranks` for the methods.
    """

    def __init__(self, world: Ranks, members: range) -> None:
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
        if self.size == 1:
            return Transfer(tensor if out is None else out.copy_(tensor))
        return self.world.start_all_to_all(tensor, self._padded(send), self._padded(receive), call, out)

    def all_to_all(self, tensor: Tensor, send: Sequence[int], receive: Sequence[int], call: str) -> Tensor:
        return self.start_all_to_all(tensor, send, receive, call).wait()

    def all_gather(self, tensor: Tensor, call: str, counts: Sequence[int]) -> Tensor:
        return self.all_to_all(tensor.repeat(self.size), [len(tensor)] * self.size, counts, call)

    def _padded(self, sizes: Sequence[int]) -> list[int]:
        padded = [0] * self.world.size
        padded[self._slice] = sizes
        return padded


def sharding_ranks(world: Ranks, replicas: int) -> Ranks | Subgroup:
    """The neighbouring ranks that hold one of a table's `replicas` copies between them, this rank's."""
    if replicas == 1:
        return world
    size = world.size // replicas
    first = world.rank - world.rank % size
    return Subgroup(world, range(first, first + size))


def replica_ranks(world: Ranks, replicas: int) -> Subgroup:
    """The ranks that hold the same shards as this one: one in each sharding group."""
    size = world.size // replicas
    return Subgroup(world, range(world.rank % size, world.size, size))
