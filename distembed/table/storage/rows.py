"""`Rows`, the interface to a shard's weights and optimizer state, and its form for a shard on the device."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from distembed.table.initial import Initial
from distembed_kernels.memory import allocate, allocate_table
from distembed_kernels.update.rules import Needs


class RowSet:
    """A growing set of row numbers, whose memory follows its own size and not the table's."""

    def __init__(self) -> None:
        self._distinct = np.empty(0, np.int64)
        self._added: list[np.ndarray] = []
        self._count = 0

    def add(self, rows: np.ndarray) -> None:
        """Adds row numbers, which may repeat."""
        if len(rows):
            self._added.append(rows.copy())
            self._count += len(rows)
            if self._count > max(len(self._distinct), 2**16):
                self.ascending()

    def ascending(self) -> np.ndarray:
        """Returns the distinct row numbers, sorted."""
        if self._added:
            every = np.sort(np.concatenate([self._distinct, *self._added]))
            self._distinct = every[np.append(True, every[1:] != every[:-1])]
            self._added, self._count = [], 0
        return self._distinct


def state_shapes(needs: Needs, width: int) -> dict[str, tuple[int, ...]]:
    """Returns the shape of one row of each optimizer moment. All moments are float32 and start at zero."""
    shapes: dict[str, tuple[int, ...]] = {"first": (width,)} if needs.first else {}
    if needs.second or needs.row_second:
        shapes["second"] = () if needs.row_second else (width,)
    return shapes


class Rows(Protocol):
    """A shard's storage. `parts` has its tensors by name: "weight", and the optimizer moments "first" and
    "second" if the optimizer keeps them.

    Rows are numbered from the shard's first. `rows` arguments are distinct, ascending, int64 and on the CPU;
    values may be on any device.
    """

    parts: dict[str, Tensor]  # what kernels run on: all rows, or a cache of some
    cached: bool
    changed_bits: Tensor | None  # int32 with a bit per row, if the update must note the rows that it writes

    def reset(self, initial: Initial) -> None:
        """Gives every row its initial value, and zero optimizer state."""

    def reset_state(self, needs: Needs) -> None:
        """Replaces the optimizer state with zeros of the shapes that `needs` asks for."""

    def written(self) -> Tensor | None:
        """Returns the rows that may differ from what `reset` gave them, or None if any may."""

    def collect_changes(self) -> RowSet | None:
        """Returns the rows written since the last call, or None if that is unknown, as on the first call."""

    def read(self, part: str, start: int, stop: int) -> Tensor:
        """Returns rows `start` to `stop` of the weight or moment named `part`. Treat them as read-only."""

    def write(self, part: str, start: int, values: Tensor) -> None:
        """Overwrites the weight or moment named `part`, from row `start` on."""

    def take(self, rows: Tensor) -> dict[str, Tensor]:
        """Returns a copy of these rows' weights and moments, by name."""

    def put(self, rows: Tensor, values: Mapping[str, Tensor]) -> None:
        """Writes `values`, weights or moments by name, to these rows."""


class ResidentRows:
    """`Rows` for a shard that is held whole on its device. Its weights are undefined until they are set."""

    cached = False

    def __init__(self, rows: range, columns: range, dtype: torch.dtype, device: torch.device) -> None:
        self._corner, self._device = (rows.start, columns.start), device
        self.parts = {"weight": allocate_table((len(rows), len(columns)), dtype, device)}
        self.changed_bits: Tensor | None = None
        self._changed: RowSet | None = None  # the rows that `put` has written

    @classmethod
    def over(cls, weight: Tensor) -> "ResidentRows":
        """Returns a `ResidentRows` that reads and writes an existing weight in place."""
        rows = cls(range(0), range(weight.shape[1]), weight.dtype, weight.device)
        rows.parts["weight"] = weight
        return rows

    def reset(self, initial: Initial) -> None:
        """Gives every row its initial value, and zero optimizer state."""
        self._changed = None
        initial.fill(self.parts["weight"], *self._corner)
        for part, values in self.parts.items():
            if part != "weight":
                values.zero_()

    def reset_state(self, needs: Needs) -> None:
        """Replaces the optimizer state with zeros of the shapes that `needs` asks for."""
        weight = self.parts["weight"]
        self.parts, self._changed = {"weight": weight}, None
        for part, shape in state_shapes(needs, weight.shape[1]).items():
            self.parts[part] = allocate_table((len(weight), *shape), torch.float32, self._device).zero_()

    def written(self) -> None:
        """Returns None: any row may have been written."""
        return None

    @torch.inference_mode(False)  # what it allocates is written to in later training
    def collect_changes(self) -> RowSet | None:
        """Returns the rows that updates and `put` have written since the last call, or None if unknown."""
        changed, self._changed = self._changed, None
        if self.changed_bits is None:
            self.changed_bits = allocate(-(-len(self.parts["weight"]) // 32), torch.int32, self._device)
        elif changed is not None:
            found = self.changed_bits.cpu().numpy()
            words = np.flatnonzero(found)
            bits = np.flatnonzero(np.unpackbits(found[words].view(np.uint8), bitorder="little").view(bool))
            changed.add(32 * words[bits >> 5] + (bits & 31))
        self.changed_bits.zero_()
        self._changed = RowSet()
        return changed

    def read(self, part: str, start: int, stop: int) -> Tensor:
        """Returns a view of rows `start` to `stop` of the weight or moment named `part`."""
        return self.parts[part][start:stop]

    def write(self, part: str, start: int, values: Tensor) -> None:
        """Overwrites the tensor named `part` from row `start` on. All rows then count as changed."""
        self._changed = None
        self.parts[part][start : start + len(values)].copy_(values)

    def take(self, rows: Tensor) -> dict[str, Tensor]:
        """Returns a copy of these rows' weights and moments, by name."""
        return {part: values[rows.to(self._device)] for part, values in self.parts.items()}

    def put(self, rows: Tensor, values: Mapping[str, Tensor]) -> None:
        """Writes `values`, weights or moments by name, to these rows."""
        if self._changed is not None:
            self._changed.add(rows.numpy())
        for part, new in values.items():
            self.parts[part][rows.to(self._device)] = new.to(self.parts[part])
