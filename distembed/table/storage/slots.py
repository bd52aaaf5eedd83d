"""Which row each slot of a cache holds, and which slots to reuse. It holds no values."""

from typing import NamedTuple

import numpy as np

from distembed_kernels.host import clock
from distembed_kernels.host.row_map import RowMap


class _EarlyUse(NamedTuple):
    ids: np.ndarray
    slots: np.ndarray  # [ids]
    missing: np.ndarray
    distinct: np.ndarray
    rows: np.ndarray  # that the distinct slots held


class SlotMap:
    # The last two, as a pipeline prefetches the next batch before this one's lookup.
    _early: tuple[_EarlyUse, ...] = ()

    def __init__(self, capacity: int, limit: int) -> None:
        """Rows are numbered below `limit`."""
        self.rows = np.full(capacity, -1, np.int64)
        self._limit, self._slot_of = limit, RowMap(capacity)
        self._marks = np.zeros(capacity, np.int64)
        self._tick = self._last_early = self._hand = 0
        self._pinned: int | None = None  # the tick of the use whose update is still to come

    def find(self, rows: np.ndarray) -> np.ndarray:
        return self._slot_of.find(rows)

    def use(self, ids: np.ndarray, early: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray, bool]:
        """Starts a new use. Returns the ids' slots or -1; the distinct slots; the positions of the good ids
        that have none; and whether any of the slots still waits for its values.

        What an `early` use finds is kept for the lookup that follows it.
        """
        self._tick += clock.TICK
        if early or (known := self._take_early(ids)) is None:
            slots = named = self.find(ids)
            missing = np.flatnonzero(slots < 0)
        else:
            slots, found = known.slots, self.find(ids[known.missing])
            slots[known.missing] = found
            named, missing = np.concatenate([known.distinct, found]), known.missing[found < 0]
        distinct = np.empty(len(named), np.int64)
        seen, count = clock.touch(self._marks, named, self._tick | clock.REUSED, distinct)
        distinct, missing = distinct[:count].copy(), missing[ids[missing].view(np.uint64) < self._limit]
        if early:
            use = _EarlyUse(ids.copy(), slots, missing, distinct, self.rows[distinct])
            self._early = (*self._early[-1:], use)
        return slots, distinct, missing, bool(seen & clock.ARRIVING)

    def _take_early(self, ids: np.ndarray) -> _EarlyUse | None:
        """An early use of these very ids, if its slots still hold the same rows."""
        for use in self._early:
            if np.array_equal(use.ids[:8], ids[:8]) and np.array_equal(use.ids, ids):
                self._early = tuple(each for each in self._early if each is not use)
                return use if np.array_equal(self.rows[use.distinct], use.rows) else None
        return None

    def pin(self) -> None:
        """Keeps this use's slots from prefetches."""
        self._pinned = self._tick

    def mark_written(self, slots: np.ndarray) -> None:
        self._marks[slots] |= clock.DIRTY
        self._pinned = None

    def mark_unsaved(self, slots: np.ndarray) -> None:
        """Their rows must be written when they leave, even if no step changes them."""
        self._marks[slots] |= clock.DIRTY

    def victims(self, count: int, early: bool) -> np.ndarray:
        """Up to `count` slots outside this use. If `early`, also outside the pinned use and those since the
        last early one, whose batches are still to be trained on."""
        keep_from = self._tick
        if early:
            keep_from = min(self._last_early or self._tick, self._pinned or self._tick)
            self._last_early = self._tick
        victims = np.empty(count, np.int64)
        found, self._hand = clock.sweep(self._marks, self._hand, keep_from, victims)
        return victims[:found]

    def dirty(self, among: np.ndarray | None = None) -> np.ndarray:
        """The slots that have been written to."""
        if among is None:
            return np.flatnonzero(self._marks & clock.DIRTY)
        return among[self._marks[among] & clock.DIRTY > 0]

    def assign(self, rows: np.ndarray, slots: np.ndarray) -> None:
        """Gives `slots` to `rows`, which have none."""
        old = self.rows[slots]
        self._slot_of.remove(old[old >= 0])
        self._slot_of.insert(rows, slots)
        self.rows[slots], self._marks[slots] = rows, self._tick | clock.ARRIVING

    def assign_afresh(self, rows: np.ndarray, slots: np.ndarray) -> None:
        """Finishes an `assign` that was interrupted anywhere."""
        self.rows[slots], self._marks[slots] = rows, self._tick | clock.ARRIVING
        held, self._slot_of = np.flatnonzero(self.rows >= 0), RowMap(len(self.rows))
        self._slot_of.insert(self.rows[held], held)

    def arrived(self, slots: np.ndarray) -> None:
        self._marks[slots] &= ~clock.ARRIVING
