"""A cache's bookkeeping: which row each slot holds, and which slots to reuse. It holds no values."""

from typing import NamedTuple

import numpy as np

from distembed_kernels.host import clock
from distembed_kernels.host.row_map import RowMap


class _Prefetch(NamedTuple):
    """What a prefetch found for a batch's ids, kept so that its lookup need not search again."""

    ids: np.ndarray
    slots: np.ndarray  # [ids]
    missing: np.ndarray
    distinct: np.ndarray
    rows: np.ndarray  # the rows that the distinct slots held


class SlotMap:
    """Maps rows to a cache's slots, and picks slots to evict by the clock (second-chance) algorithm.

    Each `access` has a tick of its own. `_slot_marks` has each slot's last tick, and the flags of `clock`.
    """

    # The last two prefetches, since a pipeline prefetches the next batch before this one's lookup.
    _prefetches: tuple[_Prefetch, ...] = ()

    def __init__(self, num_slots: int, num_rows: int) -> None:
        self.rows = np.full(num_slots, -1, np.int64)
        self._limit, self._slot_of = num_rows, RowMap(num_slots)
        self._slot_marks = np.zeros(num_slots, np.int64)
        self._tick = self._last_prefetch = self._hand = 0
        self._pinned: int | None = None  # the tick of the access whose update is still to come

    def find(self, rows: np.ndarray) -> np.ndarray:
        """Returns each row's slot, or -1 if it is not cached."""
        return self._slot_of.find(rows)

    def access(self, ids: np.ndarray, prefetching: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray, bool]:
        """Finds a batch's ids, and marks their slots as just used.

        Returns:
            Each id's slot or -1; the distinct slots; the positions in `ids` of the valid ids that are not
            cached; and whether any of the slots is still waiting for its values.
        """
        self._tick += clock.TICK
        if prefetching or (known := self._take_prefetch(ids)) is None:
            slots = named = self.find(ids)
            missing = np.flatnonzero(slots < 0)
        else:
            slots, found = known.slots, self.find(ids[known.missing])
            slots[known.missing] = found
            named, missing = np.concatenate([known.distinct, found]), known.missing[found < 0]
        distinct = np.empty(len(named), np.int64)
        seen, count = clock.touch(self._slot_marks, named, self._tick | clock.REUSED, distinct)
        distinct, missing = distinct[:count].copy(), missing[ids[missing].view(np.uint64) < self._limit]
        if prefetching:
            prefetch = _Prefetch(ids.copy(), slots, missing, distinct, self.rows[distinct])
            self._prefetches = (*self._prefetches[-1:], prefetch)
        return slots, distinct, missing, bool(seen & clock.ARRIVING)

    def _take_prefetch(self, ids: np.ndarray) -> _Prefetch | None:
        """Removes and returns the prefetch of exactly these ids, if its slots still hold the same rows."""
        for prefetch in self._prefetches:
            if np.array_equal(prefetch.ids[:8], ids[:8]) and np.array_equal(prefetch.ids, ids):
                self._prefetches = tuple(each for each in self._prefetches if each is not prefetch)
                return prefetch if np.array_equal(self.rows[prefetch.distinct], prefetch.rows) else None
        return None

    def pin(self) -> None:
        """Protects the slots of the last `access` from eviction by prefetches, until `mark_written`."""
        self._pinned = self._tick

    def mark_written(self, slots: np.ndarray) -> None:
        """Marks slots as dirty for the step's update, and ends the pin."""
        self._slot_marks[slots] |= clock.DIRTY
        self._pinned = None

    def mark_unsaved(self, slots: np.ndarray) -> None:
        """Marks slots as dirty, so that their rows are written on eviction even if no step changes them."""
        self._slot_marks[slots] |= clock.DIRTY

    def pick_victims(self, count: int, prefetching: bool) -> np.ndarray:
        """Returns up to `count` slots to evict, sparing those of the last `access`.

        A prefetch also spares the pinned slots and all used since the last prefetch, which await their
        updates.
        """
        keep_from = self._tick
        if prefetching:
            keep_from = min(self._last_prefetch or self._tick, self._pinned or self._tick)
            self._last_prefetch = self._tick
        victims = np.empty(count, np.int64)
        found, self._hand = clock.sweep(self._slot_marks, self._hand, keep_from, victims)
        return victims[:found]

    def dirty_slots(self, among: np.ndarray | None = None) -> np.ndarray:
        """Returns the slots, out of `among` or all, whose rows are newer than their stored records."""
        if among is None:
            return np.flatnonzero(self._slot_marks & clock.DIRTY)
        return among[self._slot_marks[among] & clock.DIRTY > 0]

    def assign(self, rows: np.ndarray, slots: np.ndarray) -> None:
        """Gives `slots` to `rows`, which are not cached, and marks them as waiting for their values."""
        old = self.rows[slots]
        self._slot_of.remove(old[old >= 0])
        self._slot_of.insert(rows, slots)
        self.rows[slots], self._slot_marks[slots] = rows, self._tick | clock.ARRIVING

    def redo_assign(self, rows: np.ndarray, slots: np.ndarray) -> None:
        """Completes an `assign` that was interrupted at any point, by rebuilding the map."""
        self.rows[slots], self._slot_marks[slots] = rows, self._tick | clock.ARRIVING
        held, self._slot_of = np.flatnonzero(self.rows >= 0), RowMap(len(self.rows))
        self._slot_of.insert(self.rows[held], held)

    def mark_arrived(self, slots: np.ndarray) -> None:
        """Notes that these slots now hold their rows' values."""
        self._slot_marks[slots] &= ~clock.ARRIVING
