"""Encoded rows in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class Rows:
    dense: np.ndarray  # [rows, dense columns] float32
    labels: np.ndarray  # [rows] float32
    lengths: np.ndarray  # [rows, features] uint16
    ids: np.ndarray  # [sum of lengths] int32, row after row

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def offsets(self) -> np.ndarray:
        """Where each row's ids start: [rows + 1]."""
        return np.concatenate([[0], np.cumsum(self.lengths.sum(axis=1, dtype=np.int64))])

    def take(self, rows: np.ndarray) -> Rows:
        if self._one_hot:
            ids = self.ids.reshape(self.lengths.shape).take(rows, 0).ravel()
        else:
            starts = self.offsets[rows]
            ids = self.ids[spans(starts, self.offsets[rows + 1] - starts)]
        return Rows(self.dense.take(rows, 0), self.labels[rows], self.lengths.take(rows, 0), ids)

    @cached_property
    def _one_hot(self) -> bool:
        return len(self.ids) == self.lengths.size and bool(self.lengths.all())

    @staticmethod
    def join(parts: Sequence[Rows]) -> Rows:
        if len(parts) == 1:
            return parts[0]
        fields = zip(*((part.dense, part.labels, part.lengths, part.ids) for part in parts), strict=True)
        return Rows(*map(np.concatenate, fields))


def spans(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The ranges [start, start + size), one after another."""
    sizes = sizes.astype(np.int64, copy=False)
    positions = np.repeat(starts - (np.cumsum(sizes) - sizes), sizes)
    positions += np.arange(len(positions))
    return positions


def transposed(lengths: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Reorders the ids of bags laid out as `lengths` [a, b] to the layout [b, a]."""
    if (lengths == 1).all():
        return ids.reshape(lengths.shape).T.ravel()
    starts = np.cumsum(lengths, dtype=np.int64).reshape(lengths.shape) - lengths
    return ids[spans(starts.T.ravel(), lengths.T.ravel())]
