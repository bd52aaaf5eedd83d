"""`TableSet`: tables that share their kernel launches. A *mask* is an integer with a bit for each of them. An
id's *slot* is its position in the tensor that kernels read: its row, or that row's position in a cache.
`spans` `[segments, 2]` has each segment's start and stop in `bags.ids`, or is None if the host does not know
them.

A set holds one collection's tables, and those of any collection that shares a table with it. It owns the
kernels' descriptors, the gradients that wait for `step()`, and the counters that a step changes.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

import numpy as np
import torch
from torch import Tensor

from distembed._torch import call_after_backward, profiler_range
from distembed.comm.ranks import Ranks
from distembed.comm.subgroup import replica_ranks, sharding_ranks
from distembed.errors import PlanError
from distembed.table.bags import id_spans
from distembed.table.dynamic import DynamicTables, FoundRows
from distembed.table.initial import Initial
from distembed.table.shard import Member, TableShard
from distembed_kernels.lookup import lookup
from distembed_kernels.memory import is_capturing, scratch_copy, upload
from distembed_kernels.segments import BAD_IDS, MALFORMED, TABLE, Bags, Segments, prefix_sum
from distembed_kernels.tables import Table, Tables
from distembed_kernels.unique import RowBlocks, Unique, unique
from distembed_kernels.update import sort_runs
from distembed_kernels.weight_grad import weight_grad

if TYPE_CHECKING:
    from distembed.table.storage.cache import CachedRows
    from distembed_kernels.gpu.runs import Runs


class CacheSlots(NamedTuple):
    """The cache slots that hold the rows of some bags."""

    ids: Tensor  # the bags' ids, with slots in place of the cached shards' rows
    used: dict[TableShard, np.ndarray]  # each cached shard's distinct slots
    cache_version: int  # the slots are valid while this equals the set's


class Slots(NamedTuple):
    """The rows and cache slots that a lookup found for its ids, kept for its backward and its update."""

    found: FoundRows | None = None
    cached: CacheSlots | None = None
    reads_initial: bool = False  # ids without rows were given initial values
    version: int = -1  # `found` is valid while this equals the set's


NO_SLOTS = Slots()


class PendingCheck(Protocol):
    """A batch's validation that has run on the device, and whose result the host has not read yet."""

    faults: Tensor  # int64 error counters; all are zero for a valid batch

    def read(self) -> None:
        """Waits for the result, and raises `InputError` for a bad batch."""


@dataclass(eq=False, slots=True)
class Gradient:
    """The gradient of one lookup: its bags, and the gradient of their pooled rows.

    It is a sum over ranks, not yet averaged. A rank that holds no shard of the tables has one with no bags,
    so all ranks agree on which tables have a gradient.
    """

    tables: int  # the mask of the tables that it is for; the segments name no others
    bags: Bags
    output_grad: Tensor | Callable[[], Tensor]  # its own buffer, or what waits for the other ranks to fill it
    stream: torch.Stream | None = None  # the stream that last wrote its tensors
    slots: Slots = NO_SLOTS  # the lookup's
    spans: np.ndarray | None = None  # see `id_spans`; given where the host knows them
    runs: "Runs | None" = None  # the bags sorted by row, if that has been done ahead of the update
    checks: tuple[PendingCheck, ...] = ()
    replica_ids: np.ndarray | None = None  # [ranks, tables] how many ids were looked up in replicated tables
    reduced: bool = False  # it is the sum over all the tables' copies, and the same in each of them
    dense_has_stepped: bool = False  # see `Placeholder.visible_grad`

    def values(self) -> Tensor:
        """Returns the output's gradient, after waiting for it if it is on its way from other ranks."""
        if not isinstance(self.output_grad, Tensor):
            self.output_grad = self.output_grad()
        return self.output_grad


def cache_of(shard: TableShard) -> "CachedRows":
    """Returns the storage of a shard that is known to be cached."""
    return cast("CachedRows", shard.storage)


class TableSet:
    """Tables on the same ranks that share their launches. A segment's `TABLE` is a position in `shards`."""

    def __init__(self, members: Sequence[Member], ranks: Ranks, replicas: int = 1) -> None:
        self.members, self.ranks, self.device = tuple(members), ranks, ranks.device
        self.sharding_ranks = sharding_ranks(ranks, replicas)  # the ranks that hold this rank's copy
        self.replica_ranks = replica_ranks(ranks, replicas)  # the ranks that hold the same shards
        self.shards = [shard for member in members for shard in member.shards]
        counts = [len(member.shards) for member in members]
        self.first_shards = prefix_sum(counts)  # [tables + 1]
        self.table_of_shard = np.arange(len(members)).repeat(counts)
        self._table_of_shard = self.table_of_shard.tobytes()  # a key for launch plans
        with torch.inference_mode(False):
            described = [_descriptor(each, shard, each.initial) for each in members for shard in each.shards]
            self.descriptors = Tables(described, self.device)
        self.dynamic = DynamicTables(members, ranks, in_set=True) if any(m.dynamic for m in members) else None

        self.all = (1 << len(members)) - 1
        self.cached = self.mask(member.placement.storage is not None for member in members)  # on any rank
        self.replicated = self.mask(ranks.size > 1 and member.placement.replicated for member in members)
        self.with_copies = self.all if replicas > 1 else self.replicated  # whose gradients `step()` sums
        self.column_cut = self.mask(bool(member.placement.column_cuts) for member in members)
        self.needs_spans = bool(self.cached or self.replicated or self.column_cut)

        self.trainable = 0  # the tables whose placeholders require a gradient
        self.assigned = 0  # the tables that have an optimizer
        self.optimizers: dict[object, int] = {}  # each optimizer's mask, by its token
        self.after_backward: dict[Callable[[], None], int] = {}  # the steps that end a backward pass
        self.half_updated = 0  # the tables of a step that is under way, or that an exception has interrupted
        self.pending: list[Gradient] = []
        # The rows that a load has given to other ids; or None, if the shard's moments have been loaded too.
        self.reassigned_rows: dict[TableShard, list[Tensor] | None] = {}
        self.version = 0  # counts the steps and writes that have changed rows
        self.cache_version = 0  # counts the calls that may have moved rows in caches; the same on every rank

        # One leaf stands for all the tables in autograd, which spends microseconds on each leaf it visits.
        with torch.inference_mode(False):
            self.anchor = torch.empty(0, device="cpu", requires_grad=True)
        self.requested = 0  # the tables among the `inputs` of the backward pass under way
        self.has_hooks = False  # DDP or the user waits for autograd to visit each placeholder
        self.collections: weakref.WeakSet[Any] = weakref.WeakSet()  # all that look up in these tables
        self.drift: str | None = None  # why training would let copies of these tables drift apart
        self.in_captured_step = False  # also in its warm-ups, which must take the path that the graph will

    @staticmethod
    def mask(wanted: Iterator[bool]) -> int:
        """Converts a bool for each table to a mask."""
        return sum(each << number for number, each in enumerate(wanted))

    def flags(self, mask: int) -> np.ndarray:
        """Converts a mask to a bool array `[tables]`."""
        return _flags(mask, len(self.members))

    def names(self, mask: int) -> list[str]:
        """Returns the names of the tables of `mask`."""
        return [self.members[number].name for number in np.flatnonzero(self.flags(mask))]

    def shard_numbers(self, table: int) -> range:
        """Returns the positions in `shards` of one table's shards."""
        return range(*self.first_shards[table : table + 2].tolist())

    def distinct_ids(self, bags: Bags) -> Unique:
        """Finds each shard's distinct ids. A dynamic shard's are given as their first positions in `bags`."""
        if not self.shards:
            bounds = bags.ids.new_zeros(1, dtype=torch.int64)
            return Unique(bounds[:0], bounds[:0], bounds, None)
        if self.dynamic is None:
            blocks = self._whole_shards
        else:
            bags, shapes = self.dynamic.renumber_ids(bags, self.descriptors)
            blocks = RowBlocks(shapes.rows, prefix_sum(shapes.rows))
        unread_faults = bags.ids.new_empty(MALFORMED, dtype=torch.int64)  # the lookup counts bad ids
        return unique(bags, blocks, torch.int64, unread_faults)

    @cached_property
    def _whole_shards(self) -> RowBlocks:
        """Each shard's full number of rows, for `unique`. `descriptors` has a cached shard's cache size."""
        rows = [len(shard.rows) for shard in self.shards]
        return RowBlocks(rows, prefix_sum(rows))

    def in_first_copy(self, mask: int) -> bool:
        """Whether this rank is in replica 0 of these tables, which must be all replicated or all sharded."""
        return (self.ranks if mask & self.replicated else self.replica_ranks).rank == 0

    def describe(self, table: int, initial: Initial) -> None:
        """Refreshes a table's descriptors, after a change to its initial values or its tensors."""
        for number in self.shard_numbers(table):
            self.descriptors.replace(number, _descriptor(self.members[table], self.shards[number], initial))
        if self.dynamic is not None:
            self.dynamic.describe(table, initial)

    def assign(self, mask: int, optimizer: object, after_backward: Callable[[], None] | None) -> None:
        """Gives the tables of `mask` to `optimizer`. Any `after_backward` ends each backward pass."""
        self.optimizers = _reassign_tables(self.optimizers, mask, optimizer)
        self.after_backward = _reassign_tables(self.after_backward, mask, after_backward)
        self.assigned |= mask
        self.cache_version += 1

    def clear_stale_moments(self) -> None:
        """Zeroes the moments of rows that a load has given to other ids, unless it loaded their moments too.

        It runs before the next step, since a model and its optimizer may be loaded in either order.
        """
        for shard, chunks in self.reassigned_rows.items():
            moments = {name: part for name, part in shard.storage.parts.items() if name != "weight"}
            for rows in chunks if chunks and moments else ():
                zeros = {name: part.new_zeros(len(rows), *part.shape[1:]) for name, part in moments.items()}
                shard.storage.put(rows, zeros)
        self.reassigned_rows = {}

    def mark_changed(self) -> None:
        """Notes that rows have changed, so that what earlier lookups found is not reused."""
        self.version += 1
        self.cache_version += 1

    def lookup(
        self,
        bags: Bags,
        spans: np.ndarray | None,
        out: Tensor,
        faults: Tensor | None,
        stats: Counter[str],
        training: bool,
    ) -> Slots:
        """Pools the bags into `out`, counts bad ids in `faults`, and counts cache misses in `stats`.

        Returns the rows and cache slots that it found, for backward to reuse.
        """
        if self.dynamic is None and not self.cached:
            with profiler_range("lookup"):
                lookup(self.descriptors, bags, out, faults)
            return NO_SLOTS
        found, cached, rows = None, None, bags
        if self.dynamic is not None:
            with profiler_range("find"):
                found = self.dynamic.find(bags)
            rows = bags._replace(ids=found.rows)
        with ExitStack() as held:
            if self.cached:
                cached = held.enter_context(self.in_cache(rows, spans, None, stats))
                rows = rows._replace(ids=cached.ids)
            with profiler_range("lookup"):
                lookup(self.descriptors, rows, out, faults)
        if self.dynamic is not None and found is not None:
            if faults is not None:  # an id that has no row yet is not a bad one
                faults[BAD_IDS:MALFORMED].sub_(found.absent)
            if training:
                self.dynamic.add_initial(bags, found, out)
        return Slots(found, cached, training, self.version)

    def weight_grad(
        self, bags: Bags, spans: np.ndarray | None, slots: Slots, grad: Tensor, training: bool
    ) -> Tensor:
        """Returns the per-sample weights' gradient `[ids]`: each id's row dotted with its bag's gradient."""
        found = self.find_again(bags, slots)
        rows = bags if found is None else bags._replace(ids=found.rows)
        with ExitStack() as held:
            if self.cached:
                rows = rows._replace(ids=held.enter_context(self.in_cache(rows, spans, slots.cached)).ids)
            products = weight_grad(self.descriptors, rows, grad)
        # A backward under `torch.compile` has no lookup's slots.
        if self.dynamic and found and (slots.reads_initial if slots.found else training):
            self.dynamic.dot_initial(bags, found, grad, products)
        return products

    def find_again(self, bags: Bags, slots: Slots) -> FoundRows | None:
        """Returns the rows of the bags' raw ids, from `slots` if still valid; None if no table is dynamic."""
        if self.dynamic is None:
            return None
        unseen_steps = self.dynamic.is_captured and not is_capturing(self.device)
        return slots.found if slots.version == self.version and not unseen_steps else self.dynamic.find(bags)

    def sort_ahead(self, bags: Bags, mask: int) -> "Runs | None":
        """Sorts the ids by row before the forward, and returns the result for the update to reuse.

        Returns None if no update will use it, as when a table is dynamic or cached.
        """
        wanted = self.trainable & mask & ~self.with_copies and self.dynamic is None and not self.cached
        return sort_runs(bags, self.descriptors) if wanted and torch.is_grad_enabled() else None

    @contextmanager
    def in_cache(
        self,
        bags: Bags,
        spans: np.ndarray | None,
        known: CacheSlots | None,
        stats: Counter[str] | None = None,
    ) -> Iterator[CacheSlots]:
        """Brings the bags' rows into their caches and yields their slots, with the caches locked.

        It reuses the `known` slots if they are still valid. Otherwise it is a collective, since only the
        owner can tell that its cache is too small.
        """
        if is_capturing(self.device):
            raise RuntimeError(
                f"table {self.names(self.cached)[0]!r} is cached, so the host decides which of its rows come "
                "in, and a CUDA graph cannot replay that; keep the table on the device, or do not capture"
            )
        with ExitStack() as locks:
            for shard in self.shards:
                if shard.storage.cached:
                    locks.enter_context(cache_of(shard).lock())
            if known is None or known.cache_version != self.cache_version:
                self.cache_version += 1
                with profiler_range("cache"), self.ranks.together("a cache fill"):
                    known = self._fetch_into_caches(bags, spans, stats)
            yield known

    def _fetch_into_caches(
        self, bags: Bags, spans: np.ndarray | None, stats: Counter[str] | None
    ) -> CacheSlots:
        """Fetches the rows that the caches lack, and returns the bags' ids translated to slots."""
        translated, used = scratch_copy(bags.ids), {}
        for shard, slices in self._id_slices_by_cached_shard(bags, spans).items():
            cache, (ids, inverse) = cache_of(shard), _ids_on_host(bags.ids, slices)
            found, used[shard] = cache.admit(ids)
            slots = upload(found, translated.device)
            slots = slots if inverse is None else slots[inverse]
            parts = [translated[each] for each in slices]
            for part, values in zip(parts, slots.split([len(part) for part in parts]), strict=True):
                part.copy_(values)
            if stats is not None:
                stats["cache_misses"] += cache.fetched
                stats["cache_lookups"] += len(slots)
                cache.fetched = 0
        return CacheSlots(translated, used, self.cache_version)

    def fill_caches(self, bags: Bags, spans: np.ndarray | None) -> None:
        """Starts prefetching the bags' rows into their caches, in the background."""
        with profiler_range("cache"):
            if self.dynamic:
                bags = bags._replace(ids=self.dynamic.find(bags).rows)
            for shard, slices in self._id_slices_by_cached_shard(bags, spans).items():
                with suppress(OSError):  # the lookup meets it again, where all ranks can raise together
                    cache_of(shard).prefetch(_ids_on_host(bags.ids, slices)[0])

    def _id_slices_by_cached_shard(
        self, bags: Bags, spans: np.ndarray | None
    ) -> dict[TableShard, list[slice]]:
        """Returns the slices of `bags.ids` that each cached shard reads."""
        found: dict[TableShard, list[slice]] = {}
        numbers = bags.segments.array[:, TABLE].tolist()
        for number, span in zip(numbers, id_spans(bags, spans).tolist(), strict=True):
            if self.shards[number].storage.cached:
                found.setdefault(self.shards[number], []).append(slice(*span))
        return found

    def check_unchanged(self, version: int) -> None:
        """Raises `RuntimeError` if rows have changed since the set had this `version`."""
        if version != self.version:
            raise RuntimeError(
                "the per-id weights' gradient needs the rows that the forward read, but a step or a load has "
                "changed the tables since; call backward first"
            )

    def check_trainable(self, mask: int) -> None:
        """Raises `RuntimeError` if a table of `mask` has no optimizer, or `PlanError` if DDP or FSDP2 spans
        more ranks than the tables do."""
        if mask and self.drift:
            raise PlanError(self.drift)
        if mask & ~self.assigned:
            raise RuntimeError(
                f"no optimizer updates the sharded tables {self.names(mask & ~self.assigned)}: make one from "
                "distembed.optim before calling backward, or freeze them with requires_grad_(False)"
            )

    def check_not_half_updated(self, mask: int) -> None:
        """Raises `RuntimeError` if an exception has interrupted a step or a write of a table of `mask`."""
        if mask & self.half_updated:
            raise RuntimeError(
                f"an exception interrupted a step of table {self.names(mask & self.half_updated)[0]!r}, so "
                "only a part of the model may have been updated; go back to a checkpoint with distembed.load"
            )

    def add_gradient(self, gradient: Gradient, mask: int) -> None:
        """Adds a gradient for the tables of `mask` to `pending`, and queues any `in_backward` step."""
        self.pending.append(self.part_of(gradient, mask))
        for callback, tables in self.after_backward.items():
            if tables & mask:  # at the end of the pass, so that a table used twice still takes one step
                call_after_backward(callback)

    def pending_mask(self) -> int:
        """Returns the mask of the tables that have a pending gradient."""
        mask = 0
        for gradient in self.pending:
            mask |= gradient.tables
        return mask

    def drop_gradients(self, mask: int) -> None:
        if mask == self.all:
            self.pending = []
        else:
            self.pending = [self.part_of(each, ~mask) for each in self.pending if each.tables & ~mask]

    def segments_of(self, segments: Segments, mask: int) -> Segments:
        """Keeps only the segments that read the tables of `mask`."""
        return segments.plan(_segments_of, mask, self._table_of_shard)[0]

    def part_of(self, gradient: Gradient, mask: int) -> Gradient:
        """Returns the part of a gradient that is for the tables of `mask`. The two share their buffers."""
        if (mask := gradient.tables & mask) == gradient.tables:
            return gradient
        segments, kept = gradient.bags.segments.plan(_segments_of, mask, self._table_of_shard)
        spans = None if gradient.spans is None else gradient.spans[kept]
        return replace(gradient, tables=mask, bags=gradient.bags._replace(segments=segments), spans=spans)


def _descriptor(member: Member, shard: TableShard, initial: Initial) -> Table:
    """Returns a shard as the kernels take it."""
    parts = shard.storage.parts
    return Table(
        parts["weight"],
        parts.get("first"),
        parts.get("second"),
        cache_of(shard).row_ids if shard.storage.cached else None,
        shard.storage.changed_bits,
        initial.key,
        shard.rows.start,
        shard.columns.start,
        member.placement.columns,
    )


def _flags(mask: int, count: int) -> np.ndarray:
    """Unpacks the lowest `count` bits of a mask into a bool array."""
    packed = np.frombuffer((mask & (1 << count) - 1).to_bytes(-(-count // 8), "little"), np.uint8)
    return np.unpackbits(packed, count=count, bitorder="little").view(bool)


def _segments_of(segments: Segments, mask: int, table_of_shard: bytes) -> tuple[Segments, np.ndarray]:
    """Returns the segments of the tables of `mask`, and a bool `[segments]` that selects them."""
    tables = np.frombuffer(table_of_shard, np.int64)[segments.array[:, TABLE]]
    kept = _flags(mask, int(tables.max(initial=0)) + 1)[tables]
    return Segments(segments.array[kept], segments.size, segments.single_ids, segments.room[kept]), kept


def _reassign_tables(masks: dict[Any, int], mask: int, owner: object) -> dict[Any, int]:
    """Returns `masks` with the tables of `mask` taken from their owners, and given to `owner` if any."""
    masks = {each: own & ~mask for each, own in masks.items() if own & ~mask}
    return masks if owner is None else masks | {owner: masks.get(owner, 0) | mask}


def _ids_on_host(ids: Tensor, slices: list[slice]) -> tuple[np.ndarray, Tensor | None]:
    """Returns `(ids, inverse)`: these slices of `ids`, concatenated on the host. From a GPU the ids are
    deduplicated and `inverse` is that of `unique`; on the CPU it is None."""
    parts = [ids[each] for each in slices]
    ids, inverse = (parts[0] if len(parts) == 1 else torch.cat(parts)).long(), None
    if not ids.is_cpu:
        ids, inverse = ids.unique(return_inverse=True)
    return ids.cpu().numpy(), inverse
