"""Values cut into bags, by lengths or by offsets."""

from __future__ import annotations

from typing import Any, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling

from distembed.errors import InputError
from distembed.jagged.container import Container


class Bags(Container):
    """The part that `JaggedTensor` and `KeyedJaggedTensor` have in common.

    Nothing derived is stored or read back while compiling: a graph that depended on what happened
    to be cached would be compiled again for the next batch.
    """

    _weights: Tensor | None  # [values]
    _lengths: Tensor | None  # [bags]
    _offsets: Tensor | None  # [bags + 1]
    _derived: Tensor | None = None  # whichever of the two was not given, once asked for

    def weights(self) -> Tensor:
        if self._weights is None:
            raise InputError(f"this {type(self).__name__} has no weights")
        return self._weights

    def weights_or_none(self) -> Tensor | None:
        return self._weights

    def lengths(self) -> Tensor:
        known = self.lengths_or_none()
        return self._derive() if known is None else known

    def offsets(self) -> Tensor:
        known = self.offsets_or_none()
        return self._derive() if known is None else known

    def lengths_or_none(self) -> Tensor | None:
        return self._lengths if self._lengths is not None or is_compiling() else self._derived

    def offsets_or_none(self) -> Tensor | None:
        return self._offsets if self._offsets is not None or is_compiling() else self._derived

    def _derive(self) -> Tensor:
        if self._lengths is not None:
            derived = offsets_of(self._lengths.flatten())
        elif self._offsets is not None:
            derived = self._offsets.diff()
        else:
            raise InputError(f"this {type(self).__name__} has neither lengths nor offsets")
        if not is_compiling():
            self._derived = derived
        return derived

    def _check_tensors(self) -> None:
        """The checks that need no look at the contents."""
        for name, cuts in (("lengths", self._lengths), ("offsets", self._offsets)):
            if cuts is not None and (cuts.is_floating_point() or cuts.dtype == torch.bool) and cuts.numel():
                raise InputError(f"{name} are {cuts.dtype}, expected integers")
        if self._values.dim() == 0:
            raise InputError("values are a scalar, expected one entry per id")
        if self._weights is not None and self._weights.shape[:1] != self._values.shape[:1]:
            raise InputError(
                f"weights have shape {tuple(self._weights.shape)}, "
                f"expected one for each of the {self._values.shape[0]} values"
            )

    def _copy_tensors(self, source: Any, non_blocking: bool, **others: Tensor | None) -> Self:
        """Copies all of `source` into our tensors, or nothing."""
        theirs = {"values": source.values(), "weights": source.weights_or_none(), **others}
        if self._lengths is not None:
            theirs["lengths"] = source.lengths()
        if self._offsets is not None:
            theirs["offsets"] = source.offsets()
        given = {name: tensor for name, tensor in theirs.items() if tensor is not None}
        ours = self._tensors()
        found, expected = ({name: tuple(held[name].shape) for name in held} for held in (given, ours))
        if found != expected:
            raise InputError(f"cannot copy tensors of shapes {found} into {expected}")
        for name, tensor in ours.items():
            tensor.copy_(given[name], non_blocking=non_blocking)
        self._derived = None
        return self

    def size_in_bytes(self) -> int:
        return super().size_in_bytes() + (0 if self._derived is None else self._derived.nbytes)

    def record_stream(self, stream: torch.Stream) -> None:
        super().record_stream(stream)
        if self._derived is not None:
            self._derived.record_stream(stream)


def offsets_of(lengths: Tensor) -> Tensor:
    """[..., bags] → [..., bags + 1]. int32 stays int32; narrower types would wrap, so they become int64."""
    sums = lengths.cumsum(-1, dtype=torch.int32 if lengths.dtype == torch.int32 else None)
    return torch.nn.functional.pad(sums, (1, 0))


def no_bags(
    is_weighted: bool,
    device: torch.device | None,
    values_dtype: torch.dtype | None,
    weights_dtype: torch.dtype | None,
    lengths_dtype: torch.dtype,
) -> dict[str, Any]:
    """Constructor arguments for a container that holds nothing."""
    return {
        "values": torch.empty(0, dtype=values_dtype, device=device),
        "weights": torch.empty(0, dtype=weights_dtype, device=device) if is_weighted else None,
        "lengths": torch.empty(0, dtype=lengths_dtype, device=device),
    }


def no_bags_like(bags: Bags) -> dict[str, Any]:
    weights = bags.weights_or_none()
    weights_dtype = None if weights is None else weights.dtype
    return no_bags(
        weights is not None, bags.device(), bags.values().dtype, weights_dtype, bags.lengths().dtype
    )


def joined(parts: list[Any]) -> dict[str, Any]:
    """Constructor arguments for the bags of all `parts`, one after another."""
    if not parts:
        raise InputError("found nothing to join, expected at least one container")
    weights = [part.weights() for part in parts if part.weights_or_none() is not None]
    if 0 < len(weights) < len(parts):
        raise InputError(f"{len(weights)} of {len(parts)} containers have weights, expected all or none")
    return {
        "values": torch.cat([part.values() for part in parts]),
        "weights": torch.cat(weights) if weights else None,
        "lengths": torch.cat([part.lengths() for part in parts]),
    }
