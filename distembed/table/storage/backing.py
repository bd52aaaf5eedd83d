"""The store behind a cache. It holds only rows that were changed; the others are recomputed when needed."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distembed.table.storage.media import Medium
from distembed_kernels.host.row_map import RowMap

_CHUNK_BYTES = 32 * 2**20


class Trade(NamedTuple):
    """A plan for rows evicted from the cache to swap record positions with rows that were just fetched."""

    rows: np.ndarray
    positions: np.ndarray  # each row's new position
    num_pairs: int


class Backing:
    """Stores rows in a `Medium` as fixed-size *records*: the bytes of a row's weights and optimizer state.

    So a cache miss is one read. Records are appended as they are first written, and an index maps each row to
    its position, so the space used follows the rows touched, however scattered they are.
    """

    def __init__(
        self, open_medium: Callable[[int, int], Medium], max_rows: int, parts: Mapping[str, Tensor]
    ) -> None:
        """Opens an empty store. `parts` has the weight and moments by name, for their dtypes and widths."""
        self._layout: dict[str, tuple[slice, torch.dtype, torch.Size]] = {}
        self._size, self._pinned = 0, not parts["weight"].is_cpu
        for name, part in parts.items():
            stop = self._size + math.prod(part.shape[1:]) * part.element_size()
            self._layout[name] = slice(self._size, stop), part.dtype, part.shape[1:]
            self._size = stop + -stop % 4  # float32 state may follow an odd number of halves
        self._positions = RowMap()
        self._medium = open_medium(max_rows, self._size)

    def rows(self) -> np.ndarray:
        """Returns the numbers of all stored rows, in no order."""
        return self._positions.keys()

    def read(self, rows: np.ndarray) -> tuple[np.ndarray, Tensor]:
        """Reads those of `rows` that are stored. Returns their indices in `rows`, and their records."""
        positions = self._positions.find(rows)
        found = np.flatnonzero(positions >= 0)
        found = found[positions[found].argsort()]
        records = torch.empty(
            len(found), self._size, dtype=torch.uint8, device="cpu", pin_memory=self._pinned
        )
        self._medium.read(positions[found], records.numpy())
        return found, records

    def write(self, rows: np.ndarray, records: Tensor) -> None:
        """Stores a record for each of `rows`. After a failure, the same write can be tried again."""
        positions = self._positions.find(rows)
        new = np.flatnonzero(positions < 0)
        positions[new] = len(self._positions) + np.arange(len(new))
        order = positions.argsort()
        self._medium.write(positions[order], records.numpy()[order])
        self._positions.insert(rows[new], positions[new])

    def plan_trade(self, leaving: np.ndarray, arrived: np.ndarray) -> Trade:
        """Pairs the stored ones of the `leaving` rows with `arrived` rows, to swap their record positions."""
        positions = self._positions.find(leaving)
        stored = np.flatnonzero(positions >= 0)[: len(arrived)]
        arrived = arrived[: len(stored)]
        rows = np.concatenate([leaving[stored], arrived])
        return Trade(rows, np.concatenate([self._positions.find(arrived), positions[stored]]), len(stored))

    def apply_trade(self, trade: Trade) -> None:
        """Applies a `Trade` to the row-to-position index, and moves no data. It is safe to repeat.

        The arrived rows' records are then wrong until they are written, so the cache must count them as
        dirty.
        """
        self._positions.overwrite(trade.rows, trade.positions)

    def copy_weights_to(self, other: "Backing") -> None:
        """Copies every stored row's weights to a backing with another layout, with zero optimizer state."""
        rows = self.rows()
        rows = rows[self._positions.find(rows).argsort()]
        for chunk in np.array_split(rows, len(rows) * other._size // _CHUNK_BYTES + 1):
            found, records = self.read(chunk)
            other.write(chunk[found], other.pack({"weight": self.unpack(records)["weight"]}))

    def pack(self, values: Mapping[str, Tensor]) -> Tensor:
        """Packs rows' tensors into uint8 records `[rows, record size]` on the host, with one device copy.

        `values` must have "weight". An optimizer moment that it lacks is packed as zeros.
        """
        weight = values["weight"]
        records = weight.new_zeros(len(weight), self._size, dtype=torch.uint8)
        fields = self.unpack(records)
        for name, part in values.items():
            fields[name].copy_(part)
        return records.cpu() if len(records) else torch.empty_like(records, device="cpu")

    def unpack(self, records: Tensor) -> dict[str, Tensor]:
        """Returns views of the weights and optimizer moments in `records`, by name; the inverse of `pack`."""
        return {
            name: records[:, span].view(dtype).view(len(records), *shape)
            for name, (span, dtype, shape) in self._layout.items()
        }
