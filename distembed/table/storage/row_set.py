"""A growing set of row numbers, whose memory follows its size and not the table's."""

import numpy as np


class RowSet:
    def __init__(self) -> None:
        self._distinct = np.empty(0, np.int64)
        self._added: list[np.ndarray] = []
        self._count = 0

    def add(self, rows: np.ndarray) -> None:
        if len(rows):
            self._added.append(rows.copy())
            self._count += len(rows)
            if self._count > max(len(self._distinct), 2**16):
                self.ascending()

    def ascending(self) -> np.ndarray:
        if self._added:
            every = np.sort(np.concatenate([self._distinct, *self._added]))
            self._distinct = every[np.append(True, every[1:] != every[:-1])]
            self._added, self._count = [], 0
        return self._distinct
