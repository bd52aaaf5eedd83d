"""A sharded table as one rank sees it: its shards here, and its place in a `TableSet`."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch

from distembed.comm.ranks import Ranks
from distembed.comm.subgroup import Subgroup, sharding_ranks
from distembed.planning import SSD, Placement, Plan
from distembed.table.index import IdIndex
from distembed.table.initial import Initial
from distembed.table.shard import Member, TableShard
from distembed.table.storage.rows import ResidentRows, Rows
from distembed.table.table_set import TableSet
from distembed.tables import Dynamic
from distembed_kernels.id_index import ADMITTED, DROPPED
from distembed_kernels.memory import allocate_table
from distembed_kernels.update.rules import NEEDS

__all__ = ["ShardedTable", "TableShard", "dynamic_stats", "join_tables", "masks_by_set"]


class ShardedTable:
    """One table's placement, and its shards on this rank.

    What changes in a step is kept by the table's `set`, so that a step does no work for each table.
    """

    def __init__(
        self,
        name: str,
        dtype: torch.dtype,
        initial: Initial,
        plan: Plan,
        ranks: Ranks,
        dynamic: Dynamic | None = None,
    ) -> None:
        """Describes the table `name` of `plan`. It holds no rows until `allocate` is called."""
        self.name, self.dtype, self.plan, self.ranks, self.dynamic = name, dtype, plan, ranks, dynamic
        self.shards: list[TableShard] = []
        self.stats: Counter[str] = Counter()  # of a collection that holds the table
        self.rows_loaded = 0  # how many more ids loads have left here than they found
        self.number = 0  # its position in `set`
        self._initial = initial
        self._set: TableSet | None = None

    @cached_property
    def placement(self) -> Placement:
        return self.plan.placements[self.name]

    @property
    def replicas(self) -> int:
        """How many copies of the table the job holds."""
        return self.ranks.size if self.placement.replicated else self.plan.replicas

    @cached_property
    def sharding_ranks(self) -> Ranks | Subgroup:
        """The ranks over which this rank's copy of the table is sharded; this rank alone if replicated."""
        return sharding_ranks(self.ranks, self.replicas)

    @property
    def set(self) -> TableSet:
        """The table's `TableSet`. It has one to itself until a collection joins it with others."""
        return self._set or join_tables([self])

    @property
    def bit(self) -> int:
        """The table's bit in its set's masks."""
        return 1 << self.number

    @property
    def initial(self) -> Initial:
        return self._initial

    @initial.setter
    def initial(self, initial: Initial) -> None:
        self._initial = initial
        self.describe()

    @property
    def clock(self) -> int:
        """The number of steps that a dynamic table has taken, which eviction and `ttl` go by."""
        dynamic = self._set and self._set.dynamic
        return dynamic.clock(self.number) if dynamic else 0

    @clock.setter
    def clock(self, steps: int) -> None:
        if self.dynamic and self.set.dynamic:
            self.set.dynamic.set_clock(self.number, steps)

    @property
    def half_updated(self) -> bool:
        """Whether an exception has left a step or a write unfinished."""
        return self._set is not None and bool(self._set.half_updated & self.bit)

    @half_updated.setter
    def half_updated(self, value: bool) -> None:
        self.set.half_updated = self.set.half_updated & ~self.bit | self.bit * value

    @property
    def steps_in_backward(self) -> bool:
        """Whether its optimizer was made with `in_backward=True`."""
        return any(mask & self.bit for mask in self.set.after_backward.values())

    def member(self) -> Member:
        """Returns the record by which a `TableSet` knows this table."""
        given = self.name, self.dtype, self.placement, self.dynamic, self.shards, self.stats
        return Member(*given, self._initial, self.clock)

    def allocate(self, initialise: bool) -> None:
        """Allocates this rank's shards. Without `initialise`, the caller must write every row. A dynamic
        table starts empty either way."""
        group = self.sharding_ranks
        cells, replica = self.placement.shards(group.size), self.ranks.rank // group.size
        for cell, (rank, rows, columns) in enumerate(cells):
            if rank == group.rank:
                storage = self._storage(replica * len(cells) + cell, rows, columns)
                shard = TableShard(self.name, cell, rows, columns, storage, replica=replica)
                if self.dynamic:
                    shard.index = IdIndex(self.dynamic, self.placement.rows, rows, self.ranks.device)
                    storage.parts["weight"].zero_()
                elif initialise:
                    storage.reset(self.initial)
                self.shards.append(shard)

    def describe(self) -> None:
        """Refreshes the kernels' descriptors, after a change to the table's initial values or tensors."""
        if self._set is not None:
            self._set.describe(self.number, self._initial)

    def rows_held(self) -> int:
        """Counts the ids that a dynamic table holds on this rank. Each is counted on one rank only."""
        return sum(s.index.rows_held(self.clock) for s in self.shards if s.index and s.counts_rows)

    def admission_counts(self) -> list[int]:
        """Returns a dynamic table's totals on this rank:
        `[ids admitted, ids evicted for them, ids dropped]`."""
        counts = [shard.index.counts.tolist() for shard in self.shards if shard.index and shard.counts_rows]
        return np.array(counts, np.int64).reshape(-1, 3).sum(0).tolist()

    def assign(self, optimizer: object, rule: int, after_backward: Callable[[], None] | None) -> None:
        """Gives the table to an optimizer, and allocates zero optimizer state for `rule`. `after_backward` is
        the optimizer's step if it has `in_backward=True`."""
        self.set.assign(self.bit, optimizer, after_backward)
        try:
            for shard in self.shards:
                shard.storage.reset_state(NEEDS[rule])
        finally:
            self.describe()

    def belongs_to(self, optimizer: object) -> bool:
        return bool(self.set.optimizers.get(optimizer, 0) & self.bit)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Wraps a load into a dynamic table's index or clock, so that lost ids do not count as evicted."""
        before = self.rows_held()
        try:
            yield
        finally:
            self.rows_loaded += self.rows_held() - before

    def mark_loaded(self) -> None:
        """Ends a load or a write: clears `half_updated`, and invalidates what earlier lookups found."""
        self.half_updated = False
        self.set.mark_changed()

    def check_not_half_updated(self) -> None:
        """Raises `RuntimeError` if an exception has interrupted a step or a write of the table."""
        if self._set is not None:
            self._set.check_not_half_updated(self.bit)

    def _storage(self, number: int, rows: range, columns: range) -> Rows:
        """Allocates a shard's storage. `number`, its position in `Plan.shards`, names its file on an SSD."""
        if (tier := self.placement.storage) is None:
            return ResidentRows(rows, columns, self.dtype, self.ranks.device)
        from distembed.table.storage.cache import CachedRows  # these load Numba
        from distembed.table.storage.media import MemoryMedium, Workspace

        medium = Workspace(tier.directory, self.name, number) if isinstance(tier, SSD) else MemoryMedium
        cache = allocate_table((min(tier.cache_rows, len(rows)), len(columns)), self.dtype, self.ranks.device)
        return CachedRows(self.name, rows, columns, cache, self.initial, medium)


def join_tables(tables: Sequence[ShardedTable]) -> TableSet:
    """Moves tables that have no optimizer yet into one new set, and returns it."""
    joined = TableSet([table.member() for table in tables], tables[0].ranks, tables[0].plan.replicas)
    for number, table in enumerate(tables):
        joined.half_updated |= table.half_updated << number
        table._set, table.number = joined, number
    return joined


def dynamic_stats(tables: Sequence[ShardedTable]) -> dict[str, int]:
    """Returns this rank's `rows_held`, `admitted`, `evicted` and `dropped`, summed over dynamic tables of one
    `TableSet`. It also warns of any table that has begun to evict before it is full."""
    totals = dict.fromkeys(("rows_held", "admitted", "evicted", "dropped"), 0)
    for table in tables:
        counts, held = table.admission_counts(), table.rows_held()
        totals["rows_held"] += held
        totals["admitted"] += counts[ADMITTED]
        totals["evicted"] += counts[ADMITTED] + table.rows_loaded - held
        totals["dropped"] += counts[DROPPED]
    if (dynamic := tables[0].set.dynamic) is not None:
        dynamic.warn_of_first_evictions()
    return totals


def masks_by_set(tables: Sequence[ShardedTable]) -> dict[TableSet, int]:
    """Groups tables by their set, and returns each set with the mask of its given tables."""
    masks: dict[TableSet, int] = {}
    for table in tables:
        masks[table.set] = masks.get(table.set, 0) | table.bit
    return masks
