"""The engine of an unsharded collection, whose tables are ordinary parameters with dense gradients."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distembed.engine.batch import Batch, read_batch
from distembed.engine.inputs import Inputs
from distembed.engine.spec import Spec
from distembed_kernels.memory import allocate


@dataclass
class Unsharded:
    spec: Spec
    cached = False

    def start(self, features: Any, parameters: Sequence[Tensor]) -> "_Call":
        if parameters[0].is_meta:
            raise RuntimeError("the tables are on the meta device; call distembed.shard on the model first")
        return _Call(read_batch(self.spec, Inputs.of(features, self.spec.weighted), parameters[0].device))


@dataclass
class _Call:
    batch: Batch

    def arrive(self) -> object:
        return vars(self.batch)

    def warm(self) -> None:
        pass

    def forward(self, parameters: Sequence[Tensor], training: bool) -> Tensor:
        flat, faults = self.batch.bags.lookup(self._tables(parameters))
        self.batch.check(faults)
        return flat

    def backward(
        self, grad: Tensor, parameters: Sequence[Tensor], trainable: Sequence[bool], weights_learn: bool
    ) -> tuple[Tensor | None, list[Tensor]]:
        bags = self.batch.bags
        learners = [table for table, learns in zip(parameters, trainable, strict=True) if learns]
        grads = [allocate(table.shape, torch.float32, table.device).zero_() for table in learners]
        bags.renumbered(np.where(trainable, np.cumsum(trainable) - 1, -1)).add_gradient(grads, grad)
        grads = [total.to(table.dtype) for total, table in zip(grads, learners, strict=True)]
        return bags.weight_grad(self._tables(parameters), grad) if weights_learn else None, grads

    def _tables(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        spec = self.batch.spec
        for name, table, *shape in zip(spec.tables, parameters, spec.rows, spec.widths, strict=True):
            if list(table.shape) != shape:
                raise ValueError(
                    f"table {name!r} has a weight of shape {list(table.shape)}, expected {shape}"
                )
        return [table.contiguous() for table in parameters]
