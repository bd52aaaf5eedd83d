"""A shard whose rows all live on the compute device."""

import torch
from torch import Tensor

from distembed.storage.initial import Initial
from distembed.storage.memory import allocate
from distembed_kernels.update.rules import Needs


def state_shapes(needs: Needs, width: int) -> dict[str, tuple[int, ...]]:
    """The shape of one row of each optimizer state. All state is float32 and starts at zero."""
    shapes: dict[str, tuple[int, ...]] = {"first": (width,)} if needs.first else {}
    if needs.second or needs.row_second:
        shapes["second"] = () if needs.row_second else (width,)
    return shapes


class ResidentRows:
    """A shard's *parts*: `weight`, and the optimizer's `first` and `second` moments where it keeps them.

    Rows are numbered from the shard's first.
    """

    def __init__(
        self, rows: range, columns: range, dtype: torch.dtype, device: torch.device, initial: Initial | None
    ) -> None:
        """With no `initial`, the caller writes every row."""
        self.parts = {"weight": allocate((len(rows), len(columns)), dtype, device)}  # what kernels run on
        if initial is not None:
            initial.fill(self.parts["weight"], rows.start, columns.start)

    def reset_state(self, needs: Needs) -> None:
        weight = self.parts["weight"]
        self.parts = {"weight": weight}
        for part, shape in state_shapes(needs, weight.shape[1]).items():
            self.parts[part] = allocate((len(weight), *shape), torch.float32, weight.device).zero_()

    def read(self, part: str, start: int, stop: int) -> Tensor:
        """May be a view; the caller does not change it."""
        return self.parts[part][start:stop]

    def write(self, part: str, start: int, values: Tensor) -> None:
        self.parts[part][start : start + len(values)].copy_(values)
