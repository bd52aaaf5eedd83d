"""Cuts a split into global batches, and each global batch into the ranks' shares. A shuffle picks *runs* of
consecutive rows from all over the split, and loads and mixes one *window* of such runs at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from distembed import KeyedJaggedTensor
from distembed.experiment.data.encoded_rows import EncodedRows, concatenated_ranges, transpose_bags
from distembed.experiment.data.hashing import permutation

# A shuffle draws runs of neighbouring rows from all over the split, and mixes one window of them at a time.
RUNS_PER_WINDOW = 256
WINDOW_BYTES = 32 << 20


@dataclass(frozen=True)
class Batch:
    """One rank's share of a global batch, which has `global_rows` rows over all ranks."""

    dense: Tensor  # [rows, dense columns] float32
    sparse: KeyedJaggedTensor
    labels: Tensor  # [rows] float32, or [rows, labels] if there are several; NaN in batches for prediction
    global_rows: int
    weights: Tensor | None = None  # [rows] float32, from `data.weight`
    users: Tensor | None = None  # [rows] int64, a hash of `data.user`

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Batch:
        return map_tensors(self, lambda each: each.to(torch.device(device), non_blocking=non_blocking))


def map_tensors(batch: Any, function: Callable[[Any], Any]) -> Any:
    """Applies `function` to the tensors, jagged ones too, in nested dataclasses, tuples, lists and dicts."""
    if hasattr(batch, "pin_memory"):
        return function(batch)
    if isinstance(batch, tuple | list):
        return getattr(batch, "_make", type(batch))([map_tensors(each, function) for each in batch])
    if isinstance(batch, dict):
        return {key: map_tensors(each, function) for key, each in batch.items()}
    if is_dataclass(batch) and not isinstance(batch, type):
        parts = {each.name: map_tensors(getattr(batch, each.name), function) for each in fields(batch)}
        return replace(batch, **parts)
    return batch


class Window(Protocol):
    """Some rows of a split that are shuffled together."""

    def take(self, rows: np.ndarray) -> EncodedRows: ...


class SplitSource(Protocol):
    """The rows of one split, which may be in memory, on disk or generated."""

    @property
    def count(self) -> int: ...

    @property
    def row_bytes(self) -> int:
        """The average size of a row, in bytes."""

    def window(self, starts: np.ndarray, sizes: np.ndarray) -> Window:
        """Returns the runs of rows `[start, start + size)`, concatenated."""


class RowsInMemory:
    """A `SplitSource` of rows that are in memory."""

    def __init__(self, rows: EncodedRows) -> None:
        self._rows, self.count = rows, len(rows)
        self.row_bytes = 4 + (rows.dense.nbytes + rows.ids.nbytes) // len(rows)

    def window(self, starts: np.ndarray, sizes: np.ndarray) -> Window:
        """Returns the runs of rows `[start, start + size)`, concatenated."""
        return self._rows.take(concatenated_ranges(starts, sizes))


def to_batch(rows: EncodedRows, keys: Sequence[str], global_rows: int) -> Batch:
    """Converts rows to tensors, with the ids in the key-major order of a `KeyedJaggedTensor`."""
    if rows.is_one_hot:
        ids = rows.ids.reshape(rows.lengths.shape).T.astype(np.int64, order="C").ravel()
        lengths = np.ones_like(ids)
    else:
        ids = transpose_bags(rows.lengths, rows.ids).astype(np.int64)
        lengths = rows.lengths.T.astype(np.int64, order="C").ravel()
    sparse = KeyedJaggedTensor(
        keys=list(keys), values=torch.from_numpy(ids), lengths=torch.from_numpy(lengths)
    )
    extras = {name: torch.from_numpy(array) for name, array in rows.extras.items()}
    return Batch(torch.from_numpy(rows.dense), sparse, torch.from_numpy(rows.labels), global_rows, **extras)


class RowOrder:
    """Reads the rows of a `SplitSource` in one epoch's order, with one window in memory at a time."""

    def __init__(self, source: SplitSource, shuffle_key: tuple[int, int] | None) -> None:
        """`shuffle_key` is (seed, epoch), or None to keep the stored order."""
        self._source, self._key = source, shuffle_key
        run = max(1, WINDOW_BYTES // RUNS_PER_WINDOW // source.row_bytes)
        starts = np.arange(0, source.count, run)
        self._starts = starts if shuffle_key is None else starts[permutation(len(starts), *shuffle_key)]
        self._sizes = np.minimum(run, source.count - self._starts)
        self._firsts = (np.cumsum(self._sizes) - self._sizes)[::RUNS_PER_WINDOW]  # of each window
        self._held: tuple[int, Window, np.ndarray] | None = None

    def rows(self, start: int, stop: int) -> EncodedRows:
        """Returns the rows at the positions `start` to `stop` of the epoch."""
        parts: list[EncodedRows] = []
        while start < stop or not parts:
            index = int(np.searchsorted(self._firsts, start, side="right")) - 1
            window, order = self._load_window(index)
            first = self._firsts[index]
            parts.append(window.take(order[start - first : stop - first]))
            start += len(parts[-1])
        return EncodedRows.join(parts)

    def _load_window(self, index: int) -> tuple[Window, np.ndarray]:
        """Returns window number `index` and the permutation of its rows. The latest window is cached."""
        if self._held is None or self._held[0] != index:
            runs = slice(index * RUNS_PER_WINDOW, (index + 1) * RUNS_PER_WINDOW)
            size = self._sizes[runs].sum()
            order = np.arange(size) if self._key is None else permutation(size, *self._key, index)
            self._held = index, self._source.window(self._starts[runs], self._sizes[runs]), order
        return self._held[1:]


def rank_shares(
    count: int, batch_size: int, rank: int, world_size: int, start: int
) -> Iterator[tuple[int, int, int]]:
    """Yields (start row, stop row, global batch size) for this rank's share of each global batch.

    The split has `count` rows, and the first `start` batches are skipped.
    """
    for first in range(start * batch_size, count, batch_size):
        size = min(batch_size, count - first)
        yield first + size * rank // world_size, first + size * (rank + 1) // world_size, size
