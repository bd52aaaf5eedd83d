"""What a collection asks of its engine."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from distembed.engine.batch import Batch


class Call(Protocol):
    """One batch on its way through a collection. `parameters` are the collection's, one per table."""

    batch: Batch

    def arrive(self) -> object:
        """Finishes what `Engine.start` began, and returns a pytree of the tensors made on the way."""

    def warm(self) -> None:
        """Starts filling the caches."""

    def forward(self, parameters: Sequence[Tensor], training: bool) -> Tensor:
        """The flat output of `batch.bags`."""

    def backward(
        self, grad: Tensor, parameters: Sequence[Tensor], trainable: Sequence[bool], weights_learn: bool
    ) -> tuple[Tensor | None, list[Tensor]]:
        """The gradients of `batch.bags.weights` and, unless they are sharded, of the trainable parameters."""


class Engine(Protocol):
    cached: bool  # whether any table is behind a cache

    def start(self, features: Any, parameters: Sequence[Tensor]) -> Call:
        """Does what needs no rows. `features` is a `KeyedJaggedTensor` or `Inputs`."""
