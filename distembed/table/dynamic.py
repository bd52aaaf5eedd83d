"""The dynamic tables of a `TableSet`: from raw ids to rows, and giving rows to new ids.

Lookups only read the indexes. Ids are admitted and evicted in `step()`, so a row cannot leave between a
forward and its backward, and a bad batch changes nothing.
"""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from distembed._torch import add_all
from distembed.errors import InputError
from distembed.table.bags import Bags
from distembed.table.index import no_index
from distembed.table.initial import Initial
from distembed.table.table import FoundRows, ShardedTable
from distembed_kernels.id_address import addresses
from distembed_kernels.id_index import ADMITTED, DROPPED, REPLACED, admit, find
from distembed_kernels.memory import Download
from distembed_kernels.new_rows import NO_INITIAL, add_initial, dot_initial, initial_line, reset_rows
from distembed_kernels.registry import undispatched
from distembed_kernels.segments import int_table

_FIXED, _PARTS = (0,) * 6, ("weight", "first", "second")
_find, _admit = (partial(undispatched(op), check_index=False) for op in (find, admit))
_add_initial, _reset_rows = map(undispatched, (add_initial, reset_rows))
_LOST = slice(REPLACED, DROPPED + 1)  # the counts of ids that lost a row, or found none
_STEPS_BETWEEN_LOOKS = 64  # at an accelerator's count of evictions
_has_evicted: WeakSet[ShardedTable] = WeakSet()


class Admitted(NamedTuple):
    rows: Tensor  # [ids] as in `FoundRows`
    fresh: Tensor  # [ids] int8: set at one occurrence of each id that has just got its row
    counts: Tensor  # [shards, 3]


class DynamicTables:
    """Segments number the shards of all of `tables`. The ids of the fixed ones pass through."""

    def __init__(self, tables: Sequence[ShardedTable]) -> None:
        self.tables = [table for table in tables if table.dynamic]
        self._ranks = tables[0].ranks
        self._shards = [(table, shard) for table in tables for shard in table.shards]
        self._made_from: list[Initial] = []
        self._watched = [table for table in self.tables if table.shards and table not in _has_evicted]
        self._steps = 0
        self._evictions: Download | None = None
        self._follow_loads()

    def _follow_loads(self) -> None:
        """A load brings the saved table's key and range of initial values."""
        if (current := [table.initial for table in self.tables]) == self._made_from:
            return
        self._made_from = current
        initials = [
            initial_line(table.initial.key, shard.columns, table.dtype, table.initial.low, table.initial.high)
            if table.dynamic
            else NO_INITIAL
            for table, shard in self._shards
        ]
        self._initials = _lines(initials)
        at_once = [table.dynamic is not None and table.dynamic.admit_after == 1 for table, _ in self._shards]
        self._unseen = _lines(
            [line if used else NO_INITIAL for line, used in zip(initials, at_once, strict=True)]
        )
        self._any_unseen = any(at_once)

    def find(self, bags: Bags, known: FoundRows | None = None) -> FoundRows:
        if known is not None and all(known.steps[table] == table.steps for table in self.tables):
            return known
        self._follow_loads()
        entries, tags = self._parts("entries"), self._parts("tags")
        rows, absent = _find(entries, tags, self._settings(0), bags.ids, bags.offsets, bags.segments)
        return FoundRows(rows, absent, {table: table.steps for table in self.tables})

    def add_initial(self, bags: Bags, found: FoundRows, out: Tensor) -> None:
        """In training, an id that the step will admit reads as the value that it will start from."""
        if self._any_unseen and not (out.is_cpu and not found.absent):
            _add_initial(self._unseen, bags.ids, found.rows, bags.offsets, bags.weights, bags.segments, out)

    def dot_initial(self, bags: Bags, found: FoundRows, grad: Tensor, products: Tensor) -> None:
        if self._any_unseen:
            dot_initial(self._unseen, bags.ids, found.rows, bags.offsets, bags.segments, grad, products)

    def numbered(self, bags: Bags) -> tuple[Bags, list[int]]:
        """The bags with small numbers in place of raw ids, equal where those are; and each shard's range."""
        dynamic = [int(shard.index is not None) for _, shard in self._shards]
        one_block = int_table(dynamic, 0, 1), torch.zeros(1, dtype=torch.int64, device="cpu")
        ids = addresses(bags.ids, bags.offsets, bags.segments, *one_block, True)
        rows = [max(len(ids), 1) if shard.index else len(shard.rows) for _, shard in self._shards]
        return bags._replace(ids=ids), rows

    def try_admit(self, bags: Bags, found: FoundRows, writing: bool = False) -> Admitted:
        """What `admit` would do. A collective that waits for the device, if it may have to raise: every id
        that is being written needs room, and so does every id of a table that never evicts."""
        admitted = self._admit(bags, found, writing, commit=False)
        if writing or self.may_refuse:
            with self._ranks.together("the admission of ids"):
                for (table, _), dropped in zip(
                    self._shards, admitted.counts[:, DROPPED].tolist(), strict=True
                ):
                    if dropped and table.dynamic and (writing or table.dynamic.evict is None):
                        raise InputError(_no_room(table, dropped, writing))
        return admitted

    @property
    def may_refuse(self) -> bool:
        return any(table.dynamic and table.dynamic.evict is None for table in self.tables)

    def admit(self, bags: Bags, found: FoundRows, writing: bool = False) -> Admitted:
        """Notes an update of these ids in the coming step, or if `writing` in the last one."""
        admitted = self._admit(bags, found, writing, commit=True)
        indexes = [shard.index for _, shard in self._shards]
        pairs = [(index.counts, new) for index, new in zip(indexes, admitted.counts, strict=True) if index]
        add_all([total for total, _ in pairs], [new for _, new in pairs])
        if self._watched and not writing and self._may_have_evicted(admitted):
            self._warn_of_first_evictions()
        return admitted

    def _may_have_evicted(self, admitted: Admitted) -> bool:
        """Never waits for the device, so on an accelerator it answers some steps late."""
        if admitted.counts.is_cpu:
            return bool(admitted.counts.numpy()[:, _LOST].any())
        self._steps += 1
        module = torch.get_device_module(self._ranks.device)
        if self._steps % _STEPS_BETWEEN_LOOKS or module.is_current_stream_capturing():
            return False
        earlier = self._evictions
        counts = [shard.index.counts for table in self._watched for shard in table.shards if shard.index]
        self._evictions = Download(torch.stack(counts))
        return earlier is not None and earlier.ready() and bool(earlier.wait()[:, _LOST].any())

    def _warn_of_first_evictions(self) -> None:
        """A table is expected to evict once it is full, but not before."""
        for table in self._watched:
            if table in _has_evicted or not any(
                s.index and s.index.counts[_LOST].any() for s in table.shards
            ):
                continue
            _has_evicted.add(table)
            room = sum(len(shard.rows) for shard in table.shards if table.counts_rows_of(shard))
            if (held := table.rows_held()) < room:
                warnings.warn(
                    f"table {table.name!r} has begun to evict or turn away ids although only {held} of its "
                    f"{room} rows here are in use, since an id can only take a row of its own bucket; to "
                    "keep every id, raise num_embeddings to twice their number",
                    stacklevel=3,
                )
        self._watched = [table for table in self._watched if table not in _has_evicted]

    def reset_rows(self, bags: Bags, admitted: Admitted, slots: Tensor) -> None:
        """Gives the admitted ids initial values and zero state. `slots` are those of `admitted.rows`."""
        parts = [shard.storage.parts for _, shard in self._shards]
        weights, firsts, seconds = ([each[name] for each in parts if name in each] for name in _PARTS)
        _reset_rows(
            weights,
            firsts,
            seconds,
            self._initials,
            bags.ids,
            slots,
            admitted.fresh,
            bags.offsets,
            bags.segments,
        )

    def _admit(self, bags: Bags, found: FoundRows, writing: bool, commit: bool) -> Admitted:
        indexes = map(self._parts, ("entries", "tags", "waiting"))
        settings = self._settings(0, admit_after=1) if writing else self._settings(1)
        return Admitted(
            *_admit(*indexes, settings, bags.ids, found.rows, bags.offsets, bags.segments, commit)
        )

    def _parts(self, name: str) -> list[Tensor]:
        nothing = no_index(self._ranks.device)
        return [getattr(shard.index, name, nothing) for _, shard in self._shards]

    def _settings(self, ahead: int, admit_after: int | None = None) -> Tensor:
        return _lines(
            [
                _FIXED if shard.index is None else shard.index.settings(table.clock + ahead, admit_after)
                for table, shard in self._shards
            ]
        )

    def stats(self) -> dict[str, int]:
        """For this rank, with each row counted on one rank only."""
        totals = dict.fromkeys(("rows_held", "admitted", "evicted", "dropped"), 0)
        for table in self.tables:
            counts, held = table.admission_counts(), table.rows_held()
            totals["rows_held"] += held
            totals["admitted"] += counts[ADMITTED]
            totals["evicted"] += counts[ADMITTED] + table.rows_loaded - held
            totals["dropped"] += counts[DROPPED]
        self._warn_of_first_evictions()
        return totals


def _lines(lines: Sequence[Sequence[int]]) -> Tensor:
    return torch.from_numpy(np.array(lines, np.int64).reshape(-1, 6))


def _no_room(table: ShardedTable, count: int, writing: bool) -> str:
    evicts = table.dynamic is not None and table.dynamic.evict is not None
    cause = "the other ids written with them fill their buckets" if evicts else "evict is None"
    after = "" if writing else "; call zero_grad() to go on without this step"
    return (
        f"table {table.name!r}: {count} new id(s) find no room, and {cause}. Raise num_embeddings, now "
        f"{table.placement.rows}, to twice the number of ids{after}"
    )
