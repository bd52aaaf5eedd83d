"""Which row each slot of a cache holds, and which slots to reuse. It holds no values."""

from typing import NamedTuple

import numpy as np

from distembed_kernels.host import clock
from distembed_kernels.host.row_map import RowMap


class _Use(NamedTuple):
    ids: np.ndarray
    slots: np.ndarray  # per id
    distinct: np.ndarray  # slots
    missing: np.ndarray  # positions of the good ids that have no slot


class Slots:
    def __init__(self, capacity: int, limit: int) -> None:
        """Rows are numbered below `limit`."""
        self.rows = np.full(capacity, -1, np.int64)
        self._limit, self._slot_of = limit, RowMap(capacity)
        self._marks = np.zeros(capacity, np.int64)
        self._tick = self._last_early = self._hand = 0
        self._last: _Use | None = None

    def find(self, rows: np.ndarray) -> np.ndarray:
        return self._slot_of.find(rows)

    def use(self, ids: np.ndarray, writing: bool) -> tuple[np.ndarray, np.ndarray, bool]:
        """Starts a new use. Returns the ids' slots or -1, the positions of the good ids that have none, and
        whether any of the slots still waits for its values."""
        self._tick += clock.TICK
        mark, last = self._tick | (clock.DIRTY if writing else clock.REUSED), self._last
        # A step asks for the rows of its lookup again, which need no second search.
        if last is not None and np.array_equal(ids, last.ids):
            touched = last.distinct
        else:
            touched = self.find(ids)
            missing = np.flatnonzero(touched < 0)
            last = _Use(ids.copy(), touched, touched, missing[ids[missing].view(np.uint64) < self._limit])
        distinct = np.empty(len(touched), np.int64)
        seen, count = clock.touch(self._marks, touched, mark, distinct)
        self._last = last._replace(distinct=distinct[:count])
        return last.slots, last.missing, bool(seen & clock.ARRIVING)

    def in_use(self) -> int:
        return int((self._marks >= self._tick).sum())

    def victims(self, count: int, early: bool) -> np.ndarray:
        """Up to `count` slots outside this use; if `early`, also outside those since the last early one,
        whose batch is still to be trained on."""
        keep_from = self._tick
        if early:
            keep_from, self._last_early = self._last_early or self._tick, self._tick
        victims = np.empty(count, np.int64)
        found, self._hand = clock.sweep(self._marks, self._hand, keep_from, victims)
        return victims[:found]

    def dirty(self, among: np.ndarray | None = None) -> np.ndarray:
        """The slots that have been written to."""
        if among is None:
            return np.flatnonzero(self._marks & clock.DIRTY)
        return among[self._marks[among] & clock.DIRTY > 0]

    def assign(self, rows: np.ndarray, slots: np.ndarray, writing: bool) -> None:
        """Gives `rows`, which the current use lacks, to `slots`; the slots that `use` returned gain them."""
        old = self.rows[slots]
        self._slot_of.remove(old[old >= 0])
        self._slot_of.insert(rows, slots)
        self.rows[slots], self._marks[slots] = rows, self._tick | clock.ARRIVING | clock.DIRTY * writing
        if (last := self._last) is not None:
            found = last.slots[last.missing] = self.find(last.ids[last.missing])
            self._last = last._replace(
                distinct=np.append(last.distinct, slots), missing=last.missing[found < 0]
            )

    def arrived(self, slots: np.ndarray) -> None:
        self._marks[slots] &= ~clock.ARRIVING
