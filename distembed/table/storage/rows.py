"""Where a shard's rows and optimizer state rest: what every tier offers, and the tier that is the device."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from distembed.table.initial import Initial
from distembed.table.storage.row_set import RowSet
from distembed_kernels.memory import allocate, allocate_table
from distembed_kernels.update.rules import Needs


def state_shapes(needs: Needs, width: int) -> dict[str, tuple[int, ...]]:
    """The shape of one row of each optimizer state. All state is float32 and starts at zero."""
    shapes: dict[str, tuple[int, ...]] = {"first": (width,)} if needs.first else {}
    if needs.second or needs.row_second:
        shapes["second"] = () if needs.row_second else (width,)
    return shapes


class Rows(Protocol):
    """A shard's *parts*: `weight`, and the optimizer's `first` and `second` moments where it keeps them.

    Rows are numbered from the shard's first. `rows` arguments are distinct, ascending, int64 and on the CPU;
    values may be on any device.
    """

    parts: dict[str, Tensor]  # what kernels run on: all rows, or a cache of some
    cached: bool
    changed_bits: Tensor | None  # int32 with a bit per row, if the update must note the rows that it writes

    def reset(self, initial: Initial) -> None:
        """Gives every row its initial value, and zero state."""

    def reset_state(self, needs: Needs) -> None:
        """Replaces the optimizer state with zeros of the shapes that `needs` asks for."""

    def written(self) -> Tensor | None:
        """The rows that may differ from what `reset` gave them, or None if any may."""

    def collect_changes(self) -> RowSet | None:
        """The rows written since the last call, or None if any may have been. The first starts the count."""

    def read(self, part: str, start: int, stop: int) -> Tensor:
        """A run of rows. It may be a view, which the caller must not change."""

    def write(self, part: str, start: int, values: Tensor) -> None: ...

    def take(self, rows: Tensor) -> dict[str, Tensor]:
        """A copy of every part of these rows."""

    def put(self, rows: Tensor, values: Mapping[str, Tensor]) -> None:
        """Overwrites the parts named in `values`."""


class ResidentRows:
    """See `Rows`. Its weights are undefined until `reset`, or until every row is written."""

    cached = False

    def __init__(self, rows: range, columns: range, dtype: torch.dtype, device: torch.device) -> None:
        self._corner, self._device = (rows.start, columns.start), device
        self.parts = {"weight": allocate_table((len(rows), len(columns)), dtype, device)}
        self.changed_bits: Tensor | None = None
        self._changed: RowSet | None = None  # by `put`

    @classmethod
    def over(cls, weight: Tensor) -> "ResidentRows":
        """Reads and writes an existing tensor in place."""
        rows = cls(range(0), range(weight.shape[1]), weight.dtype, weight.device)
        rows.parts["weight"] = weight
        return rows

    def reset(self, initial: Initial) -> None:
        self._changed = None
        initial.fill(self.parts["weight"], *self._corner)
        for part, values in self.parts.items():
            if part != "weight":
                values.zero_()

    def reset_state(self, needs: Needs) -> None:
        weight = self.parts["weight"]
        self.parts, self._changed = {"weight": weight}, None
        for part, shape in state_shapes(needs, weight.shape[1]).items():
            self.parts[part] = allocate_table((len(weight), *shape), torch.float32, self._device).zero_()

    def written(self) -> None:
        return None

    @torch.inference_mode(False)  # what it allocates is written to in later training
    def collect_changes(self) -> RowSet | None:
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
        return self.parts[part][start:stop]

    def write(self, part: str, start: int, values: Tensor) -> None:
        self._changed = None
        self.parts[part][start : start + len(values)].copy_(values)

    def take(self, rows: Tensor) -> dict[str, Tensor]:
        return {part: values[rows.to(self._device)] for part, values in self.parts.items()}

    def put(self, rows: Tensor, values: Mapping[str, Tensor]) -> None:
        if self._changed is not None:
            self._changed.add(rows.numpy())
        for part, new in values.items():
            self.parts[part][rows.to(self._device)] = new.to(self.parts[part])
