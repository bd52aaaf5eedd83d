"""The rows that have ever left a cache changed. All others cost nothing: they are recomputed when needed."""

import math
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from distembed.storage.media import Medium
from distembed_kernels.host.row_map import RowMap

_CHUNK_BYTES = 32 * 2**20


class Backing:
    """A row is one record, weights beside optimizer state, so a miss is one read. Records are appended
    in the order they are first written, so space follows the rows touched, however scattered they are."""

    def __init__(
        self, open_medium: Callable[[int, int], Medium], rows: int, parts: Mapping[str, Tensor]
    ) -> None:
        self._layout: dict[str, tuple[slice, torch.dtype, torch.Size]] = {}
        self._size, self._pinned = 0, parts["weight"].is_cuda
        for name, part in parts.items():
            stop = self._size + math.prod(part.shape[1:]) * part.element_size()
            self._layout[name] = slice(self._size, stop), part.dtype, part.shape[1:]
            self._size = stop + -stop % 4  # float32 state may follow an odd number of halves
        self._positions = RowMap()
        self._medium = open_medium(rows, self._size)

    def rows(self) -> np.ndarray:
        return self._positions.keys()

    def read(self, rows: np.ndarray) -> tuple[np.ndarray, dict[str, Tensor]]:
        """Which of `rows` are here, as indices into it, and their values in that order."""
        positions = self._positions.find(rows)
        found = np.flatnonzero(positions >= 0)
        found = found[positions[found].argsort()]
        records = self._records(len(found))
        self._medium.read(positions[found], records.numpy())
        return found, self._fields(records)

    def write(self, rows: np.ndarray, values: Mapping[str, Tensor]) -> None:
        """Parts that `values` lacks become zero. After a failure, the same write can be tried again."""
        positions = self._positions.find(rows)
        new = np.flatnonzero(positions < 0)
        positions[new] = len(self._positions) + np.arange(len(new))
        records = self._records(len(rows)).zero_()
        fields = self._fields(records)
        for name, part in values.items():
            fields[name].copy_(part)
        order = positions.argsort()
        self._medium.write(positions[order], records.numpy()[order])
        self._positions.insert(rows[new], positions[new])

    def copy_weights_to(self, other: "Backing") -> None:
        rows = self.rows()
        rows = rows[self._positions.find(rows).argsort()]
        for chunk in np.array_split(rows, len(rows) * other._size // _CHUNK_BYTES + 1):
            found, values = self.read(chunk)
            other.write(chunk[found], {"weight": values["weight"]})

    def _records(self, count: int) -> Tensor:
        return torch.empty(count, self._size, dtype=torch.uint8, device="cpu", pin_memory=self._pinned)

    def _fields(self, records: Tensor) -> dict[str, Tensor]:
        return {
            name: records[:, span].view(dtype).view(len(records), *shape)
            for name, (span, dtype, shape) in self._layout.items()
        }
