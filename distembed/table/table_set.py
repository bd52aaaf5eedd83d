"""Tables that share their kernel launches: finds each id's row in this rank's shards, and looks it up.

An id's *slot* is its place in the tensor that kernels read: the id itself in a resident shard, and wherever
its row was put in a cached one. A dynamic table's index first turns the raw id into a row.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor

from distembed._torch import call_after_backward, profiler_range
from distembed.table.bags import Bags
from distembed.table.dynamic import DynamicTables
from distembed.table.table import NO_SLOTS, CacheSlots, Gradient, ShardedTable, Slots, TableShard
from distembed_kernels.memory import scratch_copy, upload
from distembed_kernels.segments import TABLE

if TYPE_CHECKING:
    from distembed.table.storage.cache import CachedRows


def cache_of(shard: TableShard) -> "CachedRows":
    return cast("CachedRows", shard.storage)


class TableSet:
    """The tables have the same ranks. A segment's `TABLE` is a position in `shards`."""

    def __init__(self, tables: Sequence[ShardedTable]) -> None:
        self.tables, self.ranks = tuple(tables), tables[0].ranks
        self.shards = [shard for table in tables for shard in table.shards]
        self.cached = [table for table in tables if table.placement.storage]  # on any rank
        self.dynamic = DynamicTables(tables) if any(table.dynamic for table in tables) else None
        self.training = True  # the mode of the collection that looks up in them

    @cached_property
    def places(self) -> np.ndarray:
        """The update kernel's argument, with no rounding noise and no sums."""
        lines = [
            (0, s.rows.start, s.columns.start, t.placement.columns, -1) for t in self.tables for s in t.shards
        ]
        return np.array(lines, np.int64).reshape(-1, 5)

    @cached_property
    def rounded_shards(self) -> list[tuple[int, ShardedTable]]:
        """Each half-precision shard's number, and its table, whose key a load may change."""
        by_shard = enumerate(table for table in self.tables for _ in table.shards)
        return [(number, table) for number, table in by_shard if table.dtype is not torch.float32]

    @cached_property
    def has_column_cuts(self) -> bool:
        return any(table.placement.column_cuts for table in self.tables)

    def parts(self, name: str) -> list[Tensor]:
        """Each shard's `weight`, or its `first` or `second` moment."""
        return [shard.storage.parts[name] for shard in self.shards]

    def lookup(
        self, bags: Bags, stats: Counter[str], reuse_memory: bool = False
    ) -> tuple[Tensor, Tensor, Slots]:
        """The flat output, the number of faults, and the slots to reuse for these bags' gradient."""
        if self.dynamic is None:
            out, faults, cached = self._lookup_rows(bags, stats, reuse_memory)
            return out, faults, NO_SLOTS if cached is None else Slots(None, cached)
        with profiler_range("find"):
            found = self.dynamic.find(bags)
        out, faults, cached = self._lookup_rows(bags._replace(ids=found.rows), stats, reuse_memory)
        if self.training:
            self.dynamic.add_initial(bags, found, out)
        return out, faults - found.absent, Slots(found, cached, self.training)

    def _lookup_rows(
        self, bags: Bags, stats: Counter[str], reuse_memory: bool
    ) -> tuple[Tensor, Tensor, CacheSlots | None]:
        if not self.cached:
            with profiler_range("lookup"):
                return *bags.lookup(self.parts("weight"), reuse_memory), None
        with self.in_cache(bags, None, stats) as slots, profiler_range("lookup"):
            return *bags._replace(ids=slots.ids).lookup(self.parts("weight"), reuse_memory), slots

    def weight_grad(self, bags: Bags, slots: Slots, grad: Tensor) -> Tensor:
        found = None if self.dynamic is None else self.dynamic.find(bags, slots.found)
        rows = bags if found is None else bags._replace(ids=found.rows)
        if self.cached:
            with self.in_cache(rows, slots.cached) as cached:
                products = rows._replace(ids=cached.ids).weight_grad(self.parts("weight"), grad)
        else:
            products = rows.weight_grad(self.parts("weight"), grad)
        # A backward under `torch.compile` has no lookup's slots.
        if self.dynamic and found and (slots.reads_initial if slots.found else self.training):
            self.dynamic.dot_initial(bags, found, grad, products)
        return products

    @contextmanager
    def in_cache(
        self, bags: Bags, known: CacheSlots | None, stats: Counter[str] | None = None
    ) -> Iterator[CacheSlots]:
        """Holds the rows of checked bags in their caches, against other threads too.

        If `known` slots are still good, that is all. Otherwise it is a collective, since only the owner
        can tell that its cache is too small.
        """
        with ExitStack() as locks:
            for shard in self.shards:
                if shard.storage.cached:
                    locks.enter_context(cache_of(shard).lock())
            if known is None or any(known.cache_moves[table] != table.cache_moves for table in self.cached):
                for table in self.cached:
                    table.cache_moves += 1
                with profiler_range("cache"), self.ranks.together("a cache fill"):
                    known = self._admit(bags, stats)
            yield known

    def _admit(self, bags: Bags, stats: Counter[str] | None) -> CacheSlots:
        translated, used = scratch_copy(bags.ids), {}
        for shard, spans in self._cached_spans(bags).items():
            cache, (ids, inverse) = cache_of(shard), _ids_on_host(bags.ids, spans)
            found, used[shard] = cache.admit(ids)
            slots = upload(found, translated.device)
            slots = slots if inverse is None else slots[inverse]
            parts = [translated[span] for span in spans]
            for part, values in zip(parts, slots.split([len(part) for part in parts]), strict=True):
                part.copy_(values)
            if stats is not None:
                stats["cache_misses"] += cache.fetched
                stats["cache_lookups"] += len(slots)
                cache.fetched = 0
        return CacheSlots(translated, used, {table: table.cache_moves for table in self.cached})

    def fill_caches(self, bags: Bags) -> None:
        """Starts fetching the rows of checked bags in the background."""
        with profiler_range("cache"):
            if self.dynamic:
                bags = bags._replace(ids=self.dynamic.find(bags).rows)
            for shard, spans in self._cached_spans(bags).items():
                with suppress(OSError):  # the lookup meets it again, where all ranks can raise together
                    cache_of(shard).prefetch(_ids_on_host(bags.ids, spans)[0])

    def _cached_spans(self, bags: Bags) -> dict[TableShard, list[slice]]:
        """Where the ids of each cached shard lie."""
        spans: dict[TableShard, list[slice]] = {}
        for number, span in zip(
            bags.segments.numpy()[:, TABLE].tolist(), bags.id_spans().tolist(), strict=True
        ):
            if self.shards[number].storage.cached:
                spans.setdefault(self.shards[number], []).append(slice(*span))
        return spans

    def steps(self) -> int:
        """Changes when any of the tables' rows do."""
        return sum(table.steps for table in self.tables)

    def check_unchanged(self, steps: int) -> None:
        if steps != self.steps():
            raise RuntimeError(
                "the per-id weights' gradient needs the rows that the forward read, but a step or a load has "
                "changed the tables since; call backward first"
            )

    def trainable(self, wanted: Sequence[bool]) -> tuple[ShardedTable, ...]:
        """The tables that get a gradient, which would pile up unused without an optimizer."""
        tables = tuple(compress(self.tables, wanted))
        if unassigned := [table.name for table in tables if table.optimizer is None]:
            raise RuntimeError(
                f"no optimizer updates the sharded tables {unassigned}: make one from distembed.optim before "
                "calling backward, or freeze them with requires_grad_(False)"
            )
        return tables


def keep_for_step(gradient: Gradient) -> None:
    callbacks: dict[Callable[[], None], None] = {}
    for table in gradient.tables:
        table.gradients = (*table.gradients, gradient)
        if table.after_backward:
            callbacks[table.after_backward] = None
    for callback in callbacks:  # at the end of the pass, so that a table used twice still takes one step
        call_after_backward(callback)


def _ids_on_host(ids: Tensor, spans: list[slice]) -> tuple[np.ndarray, Tensor | None]:
    """The ids for the host's bookkeeping. A GPU sends only the distinct ones, and keeps their inverse."""
    parts = [ids[span] for span in spans]
    ids, inverse = (parts[0] if len(parts) == 1 else torch.cat(parts)).long(), None
    if not ids.is_cpu:
        ids, inverse = ids.unique(return_inverse=True)
    return ids.cpu().numpy(), inverse
