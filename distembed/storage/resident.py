"""A shard whose rows all live on the compute device."""

from collections.abc import Mapping

import torch
from torch import Tensor

from distembed.storage.initial import Initial
from distembed.storage.rows import state_shapes
from distembed_kernels.memory import allocate
from distembed_kernels.update.rules import Needs


class ResidentRows:
    """See `Rows`. Its weights are undefined until `reset`, or until every row is written."""

    cached = False

    def __init__(self, rows: range, columns: range, dtype: torch.dtype, device: torch.device) -> None:
        self._corner, self._device = (rows.start, columns.start), device
        self.parts = {"weight": allocate((len(rows), len(columns)), dtype, device)}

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
