"""A sharded table as one rank sees it: its shards here, and the gradients that wait for `step()`."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from distembed.engine.bags import Bags
from distembed.engine.ranks import Ranks
from distembed.planning import SSD, Placement, Plan
from distembed.storage.initial import Initial
from distembed.storage.resident import ResidentRows
from distembed.storage.rows import Rows
from distembed_kernels.memory import allocate


@dataclass(eq=False)
class Shard:
    table: str
    cell: int  # position in `Plan.shards`; 0 for a replica
    rows: range
    columns: range
    storage: Rows


@dataclass(eq=False)
class Record:
    """The gradient of one lookup: its bags, over `shards`, and the gradient of their output.

    It is a sum over ranks, not yet averaged.
    """

    tables: tuple["ShardedTable", ...]  # that it is meant for; `shards` may also hold frozen ones
    shards: list[Shard]
    bags: Bags
    grad: Tensor
    summed: bool = False  # each row is one bag, laid out by `one_id_bags`, and replicas hold the same values
    check: Callable[[], object] | None = None  # raises if the batch turns out to have been bad


@dataclass(eq=False)
class ShardedTable:
    name: str
    dtype: torch.dtype
    initial: Initial
    plan: Plan
    ranks: Ranks
    shards: list[Shard] = field(default_factory=list)
    # Ranks with no shard hold empty records, so all agree on which tables have a gradient.
    records: list[Record] = field(default_factory=list)
    claim: object | None = None  # identifies the optimizer that owns the table's state
    after_backward: Callable[[], None] | None = None
    stats: Counter[str] = field(default_factory=Counter)  # of a collection that holds the table

    def __getstate__(self) -> dict[str, object]:
        """A copy belongs to no optimizer."""
        return {**vars(self), "records": [], "claim": None, "after_backward": None}

    @cached_property
    def placement(self) -> Placement:
        return self.plan.placements[self.name]

    def allocate(self, initialise: bool) -> None:
        """Unless told to `initialise` them, the caller writes every row."""
        for cell, (rank, rows, columns) in enumerate(self.plan.shards(self.name)):
            if rank == self.ranks.rank:
                storage = self._storage(cell, rows, columns)
                if initialise:
                    storage.reset(self.initial)
                self.shards.append(
                    Shard(self.name, 0 if self.placement.replicated else cell, rows, columns, storage)
                )

    def _storage(self, cell: int, rows: range, columns: range) -> Rows:
        if (tier := self.placement.storage) is None:
            return ResidentRows(rows, columns, self.dtype, self.ranks.device)
        from distembed.storage.cache import CachedRows  # these load Numba
        from distembed.storage.media import Memory, Workspace

        medium = Workspace(tier.directory, self.name, cell) if isinstance(tier, SSD) else Memory
        cache = allocate((min(tier.cache_rows, len(rows)), len(columns)), self.dtype, self.ranks.device)
        return CachedRows(self.name, rows, columns, cache, self.initial, medium)
