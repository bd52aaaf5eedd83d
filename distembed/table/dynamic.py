"""Maps the raw ids of dynamic tables to rows, and *admits* new ids, which is to give them rows. A table's
*clock* is its number of steps. An id's *score*, its last step and number of updates, decides its eviction.

Lookups only read the indexes. Ids are admitted and evicted in `step()`, so a row cannot leave between a
forward and its backward, and a bad batch changes nothing.
"""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distembed.comm.ranks import Ranks
from distembed.errors import InputError
from distembed.table.initial import Initial
from distembed.table.shard import Member, TableShard
from distembed_kernels.id_address import BucketCuts, addresses
from distembed_kernels.id_index import DROPPED, REPLACED, STEP, Indexes, admit, find
from distembed_kernels.memory import Constants, Download, is_capturing, upload_into
from distembed_kernels.new_rows import (
    NO_INITIAL,
    InitialValues,
    add_initial,
    describe_initial,
    dot_initial,
    reset_rows,
)
from distembed_kernels.segments import Bags, int_array
from distembed_kernels.tables import Tables, TableShapes

_LOST = slice(REPLACED, DROPPED + 1)  # the counts of ids that lost a row, or found none
_EVICTION_CHECK_STEPS = 64  # how often an accelerator's count of evictions is read


class FoundRows(NamedTuple):
    """The result of looking up some bags' raw ids in the id-to-row indexes."""

    rows: Tensor  # the bags' ids, with rows in place of raw ids, and -1 for those that have none
    absent: Tensor  # [1] how many have none


class Admitted(NamedTuple):
    """The result of giving rows to new ids."""

    rows: Tensor  # [ids] as in `FoundRows`
    fresh: Tensor  # [ids] int8: set at one occurrence of each id that has just got its row
    counts: Tensor  # [shards, 3] the numbers of ids admitted, replaced and dropped


class DynamicTables:
    """Finds and admits the ids of several dynamic tables in one launch. Fixed tables' ids pass through.

    Segments number the shards of all the `members`. The instance that is `in_set` belongs to a `TableSet` and
    keeps the tables' clocks. Others serve a single read or write of rows by id.
    """

    def __init__(self, members: Sequence[Member], ranks: Ranks, in_set: bool = False) -> None:
        """Builds the kernels' descriptors for the id indexes and initial values of these tables.

        With `in_set`, it also tracks their counts and evictions, for a `TableSet`.
        """
        self._ranks, device = ranks, ranks.device
        self._shards = [(member, shard) for member in members for shard in member.shards]
        self._table_of_shard = np.arange(len(members)).repeat([len(member.shards) for member in members])
        self.mask = sum(1 << number for number, member in enumerate(members) if member.dynamic)
        self.may_refuse = any(member.dynamic and member.dynamic.evict is None for member in members)
        self.is_captured = False  # a CUDA graph may advance the device's clocks behind the host's back
        self._clocks = np.array([member.clock for member in members], np.int64)
        self._ticks: dict[bytes, Constants] = {}
        self._indexes = self._describe_indexes(writing=False)

        initials = [_describe_initial(member, shard, member.initial) for member, shard in self._shards]
        at_once = [_admits_at_once(member) for member, _ in self._shards]
        self._initials = InitialValues(initials, device)
        unseen = [each if used else NO_INITIAL for each, used in zip(initials, at_once, strict=True)]
        self._unseen = InitialValues(unseen, device)
        self._any_unseen = any(at_once)
        is_dynamic = [int(shard.index is not None) for _, shard in self._shards]
        self._one_block = BucketCuts(int_array(is_dynamic, 0, 1), np.zeros(1, np.int64))
        if in_set:
            self._counts = self._stack_admission_counts()
            self._members, self._steps = members, 0
            self._not_evicting = np.array(is_dynamic, bool)  # by shard, as far as the host has seen
            self._evictions: Download | None = None

    def _describe_indexes(self, writing: bool) -> Indexes:
        """Builds the kernels' descriptors of the id indexes.

        With `writing`, for `write_rows`, the clocks are one step back and `admit_after` is 1.
        """
        steps = (self._clocks[self._table_of_shard] - writing).tolist()
        indexes = [
            None if shard.index is None else shard.index.describe(step, 1 if writing else None)
            for (_, shard), step in zip(self._shards, steps, strict=True)
        ]
        return Indexes(indexes, self._ranks.device)

    @torch.inference_mode(False)
    def _stack_admission_counts(self) -> Tensor:
        """Makes each shard's admission counters a view of one tensor `[shards, 3]`, and returns that."""
        counts = torch.zeros(len(self._shards), 3, dtype=torch.int64, device=self._ranks.device)
        for number, (_, shard) in enumerate(self._shards):
            if shard.index is not None:
                shard.index.counts = counts[number].copy_(shard.index.counts)
        return counts

    def describe(self, table: int, initial: Initial) -> None:
        """Updates the kernels' descriptors of the table with this number to use `initial`."""
        for number in np.flatnonzero(self._table_of_shard == table).tolist():
            member, shard = self._shards[number]
            self._initials.replace(number, described := _describe_initial(member, shard, initial))
            if _admits_at_once(member):
                self._unseen.replace(number, described)

    def clock(self, table: int) -> int:
        """Returns how many steps the table with this number has taken."""
        self._read_clocks()
        return int(self._clocks[table])

    def set_clock(self, table: int, steps: int) -> None:
        self._read_clocks()
        self._clocks[table] = steps
        upload_into(self._indexes.on_device[:, STEP], self._clocks[self._table_of_shard])

    def _read_clocks(self) -> None:
        """Copies the clocks from the device, if a CUDA graph may have advanced them."""
        if self.is_captured:
            self._clocks[self._table_of_shard] = self._indexes.on_device[:, STEP].cpu().numpy()

    def advance(self, is_advanced: np.ndarray, steps: int = 1) -> None:
        """Adds `steps`, which may be negative, to the clocks where `is_advanced` `[tables]` is true."""
        if (key := is_advanced.tobytes()) not in self._ticks:
            self._ticks[key] = Constants(is_advanced[self._table_of_shard].astype(np.int64))
        if self._shards:
            (ticks,) = self._ticks[key].on(self._ranks.device)
            self._indexes.on_device[:, STEP].add_(ticks, alpha=steps)
        self._clocks += steps * is_advanced

    def find(self, bags: Bags) -> FoundRows:
        """Looks up the row of each raw id, and changes nothing."""
        return FoundRows(*find(self._indexes, bags))

    def add_initial(self, bags: Bags, found: FoundRows, out: Tensor) -> None:
        """Pools into `out` the initial values of ids that have no row yet, in tables with `admit_after=1`."""
        if self._any_unseen and not (out.is_cpu and not found.absent):
            add_initial(self._unseen, bags, found.rows, out)

    def dot_initial(self, bags: Bags, found: FoundRows, grad: Tensor, products: Tensor) -> None:
        """Backward of `add_initial`: adds to `products` `[ids]`, the gradient of the per-sample weights."""
        if self._any_unseen:
            dot_initial(self._unseen, bags, found.rows, grad, products)

    def renumber_ids(self, bags: Bags, tables: Tables) -> tuple[Bags, TableShapes]:
        """Replaces each raw id with the position of its first occurrence, so that kernels can sort them.

        Returns the new bags, and table shapes that have room for those numbers.
        """
        ids = addresses(bags, self._one_block, distinct=True)
        is_dynamic = np.frombuffer(self._one_block.is_dynamic, bool)
        rows = [len(shard.rows) for _, shard in self._shards]
        # A power of two, so that batches of many sizes share a launch plan.
        shapes = TableShapes(np.where(is_dynamic, 1 << len(ids).bit_length(), rows), tables.widths)
        return bags._replace(ids=ids), shapes

    def try_admit(self, bags: Bags, found: FoundRows, writing: bool = False) -> Admitted:
        """A dry run of `admit`: returns what that would, and changes nothing.

        If `writing`, or if a table has `evict=None`, it is a collective that waits for the device, and raises
        `InputError` if an id finds no room.
        """
        if is_capturing(self._ranks.device):
            raise RuntimeError(
                "a dynamic table with evict=None refuses a step that finds no room, which a CUDA graph "
                "cannot replay; give the table a rule for eviction, or do not capture"
            )
        indexes = self._describe_indexes(writing=True) if writing else self._indexes
        admitted = Admitted(*admit(indexes, bags, found.rows, commit=False))
        if writing or self.may_refuse:
            with self._ranks.together("the admission of ids"):
                for (table, _), dropped in zip(
                    self._shards, admitted.counts[:, DROPPED].tolist(), strict=True
                ):
                    if dropped and table.dynamic and (writing or table.dynamic.evict is None):
                        raise InputError(_no_room_message(table, dropped, writing))
        return admitted

    def admit(self, bags: Bags, found: FoundRows, writing: bool = False) -> Admitted:
        """Gives rows to new ids, evicting others if need be, and updates the scores of all these ids.

        They count as used in the coming step, or if `writing` in the last one.
        """
        if not writing:
            admitted = Admitted(*admit(self._indexes, bags, found.rows, commit=True))
            self._counts += admitted.counts
            if self._may_have_begun_to_evict():
                self.warn_of_first_evictions()
            return admitted
        admitted = Admitted(*admit(self._describe_indexes(writing=True), bags, found.rows, commit=True))
        for (_, shard), counts in zip(self._shards, admitted.counts, strict=True):
            if shard.index is not None:
                shard.index.counts += counts
        return admitted

    def _may_have_begun_to_evict(self) -> bool:
        """Whether a table has evicted or dropped an id for the first time. A GPU's counters are read without
        waiting, so there the answer comes many steps late."""
        if self._counts.is_cpu:
            return bool(self._counts.numpy()[:, _LOST].sum(1) @ self._not_evicting)
        self._steps += 1
        if self._steps % _EVICTION_CHECK_STEPS or is_capturing(self._counts.device):
            return False
        earlier, self._evictions = self._evictions, Download(self._counts)
        return (
            earlier is not None
            and earlier.ready()
            and bool(earlier.wait()[:, _LOST].sum(1) @ self._not_evicting)
        )

    def warn_of_first_evictions(self) -> None:
        """Warns of each table that has begun to evict before it is full. It waits for the device."""
        begun = (self._counts[:, _LOST].cpu().numpy().any(1)) & self._not_evicting
        for number in np.unique(self._table_of_shard[begun]).tolist():
            self._not_evicting[self._table_of_shard == number] = False
            table, clock = self._members[number], self.clock(number)
            counted = [each for each in table.shards if each.counts_rows]
            room = sum(len(shard.rows) for shard in counted)
            if (held := sum(shard.index.rows_held(clock) for shard in counted if shard.index)) < room:
                warnings.warn(
                    f"table {table.name!r} has begun to evict or turn away ids although only {held} of its "
                    f"{room} rows here are in use, since an id can only take a row of its own bucket; to "
                    "keep every id, raise num_embeddings to twice their number",
                    stacklevel=3,
                )

    def reset_rows(self, tables: Tables, bags: Bags, admitted: Admitted, slots: Tensor) -> None:
        """Gives newly admitted rows initial values and zero optimizer state. `slots` `[ids]` is
        `admitted.rows`, or for a cached table those rows' positions in the cache."""
        reset_rows(tables, self._initials, bags, slots, admitted.fresh)


def _admits_at_once(member: Member) -> bool:
    """Returns whether the table is dynamic and gives an id a row the first time that it trains on it."""
    return member.dynamic is not None and member.dynamic.admit_after == 1


def _describe_initial(member: Member, shard: TableShard, initial: Initial) -> tuple[int, ...]:
    """Returns a shard's initial values as the kernels take them, or `NO_INITIAL` for a fixed table."""
    if member.dynamic is None:
        return NO_INITIAL
    return describe_initial(initial.key, shard.columns, member.dtype, *initial.distribution)


def _no_room_message(table: Member, count: int, writing: bool) -> str:
    evicts = table.dynamic is not None and table.dynamic.evict is not None
    cause = "the other ids written with them fill their buckets" if evicts else "evict is None"
    after = "" if writing else "; call zero_grad() to go on without this step"
    return (
        f"table {table.name!r}: {count} new id(s) find no room, and {cause}. Raise num_embeddings, now "
        f"{table.placement.rows}, to twice the number of ids{after}"
    )
