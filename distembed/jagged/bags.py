"""Values cut into bags, by lengths or by offsets."""

from __future__ import annotations

from typing import Any, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling

from distembed.errors import InputError
from distembed.jagged.container import Container

CLEARED = "_distembed_cleared"  # the attribute that `clear_storage` leaves on a batch's values
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Bags(Container):
    """The part that `JaggedTensor` and `KeyedJaggedTensor` have in common.

    Nothing derived is stored or read back while compiling: a graph that depended on what happened
    to be cached would be compiled again for the next batch. What is stored is dropped when torch
    changes the lengths or offsets in place.
    """

    _weights: Tensor | None  # [values]
    _lengths: Tensor | None  # [bags]
    _offsets: Tensor | None  # [bags + 1]
    _derived: Tensor | None = None  # whichever of the two was not given, once asked for
    _versions: tuple[int, ...] = ()  # of the given lengths and offsets, when the stored results were made

    def _check_not_cleared(self) -> None:
        # The mark is on the tensor, so that it also stops other containers around the same values.
        if hasattr(self._values, CLEARED) and not is_compiling() and not self._values.numel():
            raise InputError(
                f"this {type(self).__name__} was freed by clear_storage(); call that after its last use"
            )

    def _refresh(self) -> None:
        """Comes before every use of the lengths, the offsets or what was derived from them."""
        if is_compiling():
            return
        self._check_not_cleared()
        versions = (_version(self._lengths), _version(self._offsets))
        if versions != self._versions:
            if self._versions:
                self._drop_derived()
            self._versions = versions

    def _drop_derived(self) -> None:
        self._derived = None

    def __getstate__(self) -> dict[str, Any]:
        self._refresh()
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _versions=())  # a copy's tensors count their changes afresh
        self._refresh()

    def _tensors(self) -> dict[str, Tensor]:
        self._check_not_cleared()
        return super()._tensors()

    def values(self) -> Tensor:
        self._check_not_cleared()
        return self._values

    def weights(self) -> Tensor:
        self._check_not_cleared()
        if self._weights is None:
            raise InputError(f"this {type(self).__name__} has no weights")
        return self._weights

    def weights_or_none(self) -> Tensor | None:
        self._check_not_cleared()
        return self._weights

    def lengths(self) -> Tensor:
        known = self.lengths_or_none()
        return self._derive() if known is None else known

    def offsets(self) -> Tensor:
        known = self.offsets_or_none()
        return self._derive() if known is None else known

    def lengths_or_none(self) -> Tensor | None:
        self._refresh()
        return self._lengths if self._lengths is not None or is_compiling() else self._derived

    def offsets_or_none(self) -> Tensor | None:
        self._refresh()
        return self._offsets if self._offsets is not None or is_compiling() else self._derived

    def _derive(self) -> Tensor:
        self._check_integers()
        if self._lengths is not None:
            derived = offsets_of(self._lengths.flatten())
        elif self._offsets is not None:
            derived = self._offsets.diff()
        else:
            raise InputError(f"this {type(self).__name__} has neither lengths nor offsets")
        if not is_compiling():
            self._derived = derived
        return derived

    def _check_integers(self) -> None:
        for name, cuts in (("lengths", self._lengths), ("offsets", self._offsets)):
            if cuts is not None and cuts.dtype not in _INTEGERS and cuts.numel():
                raise InputError(f"{name} are {cuts.dtype}, expected integers")

    def _check_tensors(self) -> None:
        """The checks that need no look at the contents."""
        self._refresh()
        self._check_integers()
        if self._lengths is not None and self._offsets is not None:
            bags, offsets = self._lengths.numel(), self._offsets.numel()
            if offsets != bags + 1 and (offsets or bags):
                raise InputError(f"found {offsets} offsets for {bags} lengths, expected {bags + 1}")
        if self._values.dim() == 0:
            raise InputError("values are a scalar, expected one entry per id")
        if self._weights is not None and self._weights.shape[:1] != self._values.shape[:1]:
            raise InputError(
                f"weights have shape {tuple(self._weights.shape)}, "
                f"expected one for each of the {self._values.shape[0]} values"
            )

    def _cuts_agree(self) -> Tensor:
        """[bags] bool: whether each given length is the step between its given offsets."""
        if self._lengths is None or self._offsets is None:
            return self.lengths().new_ones(0, dtype=torch.bool)
        return self._offsets.flatten().diff() == self._lengths.flatten()

    def _disagreement(self) -> InputError:
        bag = int((~self._cuts_agree()).nonzero()[0])
        start, end = self.offsets().flatten()[bag : bag + 2].tolist()
        return InputError(
            f"bag {bag} has length {int(self.lengths().flatten()[bag])} but offsets {start} to {end}, "
            "expected lengths and offsets that agree"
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
        self._refresh()
        self._drop_derived()
        return self

    def size_in_bytes(self) -> int:
        self._refresh()
        return super().size_in_bytes() + (0 if self._derived is None else self._derived.nbytes)

    def record_stream(self, stream: torch.Stream) -> None:
        super().record_stream(stream)
        if self._derived is not None:
            self._derived.record_stream(stream)

    def __repr__(self) -> str:
        try:
            return super().__repr__()
        except InputError:
            return f"{type(self).__name__}(freed by clear_storage)"


def _version(tensor: Tensor | None) -> int:
    """How often torch has changed it in place. Inference tensors keep no count."""
    return tensor._version if isinstance(tensor, Tensor) and not tensor.is_inference() else 0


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
