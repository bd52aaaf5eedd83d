"""A sharded table as one rank sees it: its shards here, and the gradients that wait for `step()`."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distembed.comm.ranks import Ranks
from distembed.planning import SSD, Placement, Plan
from distembed.table.bags import Bags
from distembed.table.index import IdIndex
from distembed.table.initial import Initial
from distembed.table.storage.rows import ResidentRows, Rows
from distembed.tables import Dynamic
from distembed_kernels.memory import allocate_table
from distembed_kernels.update.rules import NEEDS


@dataclass(eq=False)
class TableShard:
    """One cell of a table's grid, with its values."""

    table: str
    cell: int  # position in `Plan.shards`; 0 for a replica
    rows: range
    columns: range
    storage: Rows
    index: IdIndex | None = None  # of a dynamic table


class CacheSlots(NamedTuple):
    """Where the rows of some bags lay in their caches."""

    ids: Tensor  # the bags' ids, with slots in place of the cached shards' rows
    used: dict[TableShard, np.ndarray]  # each cached shard's distinct slots
    cache_moves: dict["ShardedTable", int]  # the slots hold until a table's count moves on


class FoundRows(NamedTuple):
    """The rows that dynamic tables' indexes gave for some bags."""

    rows: Tensor  # the bags' ids, with rows in place of raw ids, and -1 for those that have none
    absent: Tensor  # [1] how many have none
    steps: dict["ShardedTable", int]  # the rows hold until a table's count moves on


class Slots(NamedTuple):
    """What a lookup learned of its ids, for its gradient to reuse."""

    found: FoundRows | None = None
    cached: CacheSlots | None = None
    reads_initial: bool = False  # ids without rows were given initial values


NO_SLOTS = Slots()


@dataclass(eq=False)
class Gradient:
    """The gradient of one lookup: its bags over `shards`, and the gradient of their output.

    It is a sum over ranks, not yet averaged. Nobody changes its tensors in place.
    """

    tables: tuple["ShardedTable", ...]  # that it is meant for; `shards` may also hold frozen ones
    shards: list[TableShard]
    bags: Bags
    output_grad: Tensor | Callable[[], Tensor]  # or what waits for the other ranks to send it
    slots: Slots = NO_SLOTS  # the lookup's
    replica_ids: dict[str, np.ndarray] = field(default_factory=dict)  # by replicated table: ids by rank
    reduced: bool = False  # the sum over all replicas, laid out by `one_id_bags`
    check: Callable[[], object] | None = None  # raises if the batch turns out to have been bad
    gate: Tensor | None = None  # the `Ranks.order_fault` that has been applied to the ids
    looked_up_in: Any = None  # the lookup's `TableSet`, which the step mostly can reuse
    runs: list[Tensor] | None = None  # the bags sorted by row, once clipping has needed that

    def values(self) -> Tensor:
        if not isinstance(self.output_grad, Tensor):
            self.output_grad = self.output_grad()
        return self.output_grad


@dataclass(eq=False)
class ShardedTable:
    name: str
    dtype: torch.dtype
    initial: Initial
    plan: Plan
    ranks: Ranks
    dynamic: Dynamic | None = None
    shards: list[TableShard] = field(default_factory=list)
    # A rank with no shard holds empty gradients, so all ranks agree on which tables have one.
    gradients: tuple[Gradient, ...] = ()
    optimizer: object | None = None  # identifies the one whose state the table holds
    after_backward: Callable[[], None] | None = None
    stats: Counter[str] = field(default_factory=Counter)  # of a collection that holds the table
    steps: int = 0  # that have changed rows
    cache_moves: int = 0  # calls that may have moved rows in its caches; the same on every rank
    half_updated: bool = False  # an exception left a step unfinished
    clock: int = 0  # steps taken, as a dynamic table's scores and checkpoints count them
    rows_loaded: int = 0  # how many more ids loads have left here than they found

    @cached_property
    def placement(self) -> Placement:
        return self.plan.placements[self.name]

    def allocate(self, initialise: bool) -> None:
        """Unless told to `initialise` them, the caller writes every row. A dynamic table starts empty."""
        for cell, (rank, rows, columns) in enumerate(self.plan.shards(self.name)):
            if rank == self.ranks.rank:
                shard = TableShard(
                    self.name,
                    0 if self.placement.replicated else cell,
                    rows,
                    columns,
                    self._storage(cell, rows, columns),
                )
                if self.dynamic:
                    shard.index = IdIndex(self.dynamic, self.placement.rows, rows, self.ranks.device)
                    shard.storage.parts["weight"].zero_()
                elif initialise:
                    shard.storage.reset(self.initial)
                self.shards.append(shard)

    def counts_rows_of(self, shard: TableShard) -> bool:
        """Of the shards that hold the same rows of a dynamic table, whether this is the one that counts."""
        is_copy = shard.columns.start > 0 or (self.placement.replicated and self.ranks.rank > 0)
        return shard.index is not None and not is_copy

    def rows_held(self) -> int:
        return sum(s.index.rows_held(self.clock) for s in self.shards if s.index and self.counts_rows_of(s))

    def admission_counts(self) -> list[int]:
        counts = [
            shard.index.counts.tolist() for shard in self.shards if shard.index and self.counts_rows_of(shard)
        ]
        return np.array(counts, np.int64).reshape(-1, 3).sum(0).tolist()

    def assign(self, optimizer: object, rule: int, after_backward: Callable[[], None] | None) -> None:
        """Hands the table to an optimizer, with fresh state for its update rule."""
        self.optimizer, self.after_backward = optimizer, after_backward
        self.cache_moves += 1
        for shard in self.shards:
            shard.storage.reset_state(NEEDS[rule])

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Around a change to the index or the clock, so that `stats` does not take it for evictions."""
        before = self.rows_held()
        try:
            yield
        finally:
            self.rows_loaded += self.rows_held() - before

    def mark_loaded(self) -> None:
        """After a load, or a write of rows."""
        self.half_updated = False
        self.steps += 1
        self.cache_moves += 1

    def age(self) -> None:
        """For a step that has no gradient for a dynamic table: its rows may still expire."""
        self.clock += 1
        self.steps += 1
        self.cache_moves += 1

    def check_whole(self) -> None:
        if self.half_updated:
            raise RuntimeError(
                f"an exception interrupted a step of table {self.name!r}, so only some of its rows may have "
                "been updated; go back to a checkpoint with distembed.load"
            )

    def _storage(self, cell: int, rows: range, columns: range) -> Rows:
        if (tier := self.placement.storage) is None:
            return ResidentRows(rows, columns, self.dtype, self.ranks.device)
        from distembed.table.storage.cache import CachedRows  # these load Numba
        from distembed.table.storage.media import Memory, Workspace

        medium = Workspace(tier.directory, self.name, cell) if isinstance(tier, SSD) else Memory
        cache = allocate_table((min(tier.cache_rows, len(rows)), len(columns)), self.dtype, self.ranks.device)
        return CachedRows(self.name, rows, columns, cache, self.initial, medium)
