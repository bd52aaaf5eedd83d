"""What every storage tier offers."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor

from distembed.storage.initial import Initial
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
