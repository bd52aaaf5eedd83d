"""Where a shard's rows and optimizer state rest: what every tier offers, and the tier that is the device."""

from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor

from distembed.table.initial import Initial
from distembed_kernels.memory import allocate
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

    def reset(self, initial: Initial) -> None:
        """Gives every row its initial value, and zero state."""

    def reset_state(self, needs: Needs) -> None:
        """Replaces the optimizer state with zeros of the shapes that `needs` asks for."""

    def written(self) -> Tensor | None:
        """The rows that may differ from what `reset` gave them, or None if any may."""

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
        self.parts = {"weight": allocate((len(rows), len(columns)), dtype, device)}

    @classmethod
    def over(cls, weight: Tensor) -> "ResidentRows":
        """Reads and writes an existing tensor in place."""
        rows = cls(range(0), range(weight.shape[1]), weight.dtype, weight.device)
        rows.parts["weight"] = weight
        return rows

    def reset(self, initial: Initial) -> None:
        initial.fill(self.parts["weight"], *self._corner)
        for part, values in self.parts.items():
            if part != "weight":
                values.zero_()

    def reset_state(self, needs: Needs) -> None:
        weight = self.parts["weight"]
        self.parts = {"weight": weight}
        for part, shape in state_shapes(needs, weight.shape[1]).items():
            self.parts[part] = allocate((len(weight), *shape), torch.float32, self._device).zero_()

    def written(self) -> None:
        return None

    def read(self, part: str, start: int, stop: int) -> Tensor:
        return self.parts[part][start:stop]

    def write(self, part: str, start: int, values: Tensor) -> None:
        self.parts[part][start : start + len(values)].copy_(values)

    def take(self, rows: Tensor) -> dict[str, Tensor]:
        return {part: values[rows.to(self._device)] for part, values in self.parts.items()}

    def put(self, rows: Tensor, values: Mapping[str, Tensor]) -> None:
        for part, new in values.items():
            self.parts[part][rows.to(self._device)] = new.to(self.parts[part])
