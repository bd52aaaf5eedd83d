"""One feature's bags."""

from __future__ import annotations

from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor

from distembed._torch import LateValues
from distembed.errors import InputError
from distembed.jagged.bags import Bags, no_bags, no_bags_like
from distembed.jagged.container import braces, register
from distembed.jagged.padding import checked_offsets, holds, pad


class JaggedTensor(Bags, LateValues):
    """Bags of different lengths, laid end to end: bag `i` is `values[offsets[i] : offsets[i + 1]]`.

    Give `lengths`, `offsets` or both. The tensors are neither copied nor read.
    """

    _FIELDS = ("values", "weights", "lengths", "offsets")

    def __init__(
        self,
        values: Tensor,  # [ids] or [ids, ...]
        weights: Tensor | None = None,  # [ids]
        lengths: Tensor | None = None,  # [bags]
        offsets: Tensor | None = None,  # [bags + 1]
    ) -> None:
        if lengths is None and offsets is None:
            raise InputError("a JaggedTensor needs lengths or offsets")
        self._values = values
        self._weights = weights
        self._lengths = lengths
        self._offsets = offsets

    def _layout(self) -> dict[str, Any]:
        return {}

    @classmethod
    def _build(cls, tensors: dict[str, Any], layout: dict[str, Any]) -> Self:
        # torch.export maps leaves to None, which the constructor would refuse.
        built = cls.__new__(cls)
        for name in cls._FIELDS:
            setattr(built, f"_{name}", tensors.get(name))
        return built

    @staticmethod
    def empty(
        is_weighted: bool = False,
        device: torch.device | None = None,
        values_dtype: torch.dtype | None = None,
        weights_dtype: torch.dtype | None = None,
        lengths_dtype: torch.dtype = torch.int32,
    ) -> JaggedTensor:
        nothing = no_bags(is_weighted, device, values_dtype, weights_dtype, lengths_dtype)
        return JaggedTensor(**nothing, offsets=nothing["lengths"])

    @staticmethod
    def empty_like(jt: JaggedTensor, device: torch.device | None = None) -> JaggedTensor:
        """No bags, in `jt`'s types; or, given a device, room there for `copy_(jt)`."""
        if device is None:
            return JaggedTensor(**no_bags_like(jt))
        return jt._map(lambda tensor: torch.empty_like(tensor, device=device))

    def copy_(self, jt: JaggedTensor, non_blocking: bool = False) -> JaggedTensor:
        return self._copy_tensors(jt, non_blocking)

    @staticmethod
    def from_dense(values: list[Tensor], weights: list[Tensor] | None = None) -> JaggedTensor:
        """One bag per tensor."""
        sizes = [bag.shape[0] for bag in values]
        if not sizes:
            raise InputError("found no bags, expected at least one; JaggedTensor.empty() holds none")
        if weights is not None and (found := [bag.shape[0] for bag in weights]) != sizes:
            raise InputError(f"weights have lengths {found}, expected {sizes} as the values have")
        return JaggedTensor(
            torch.cat(values),
            None if weights is None else torch.cat(weights),
            torch.tensor(sizes, dtype=torch.int32, device=values[0].device),
        )

    @staticmethod
    def from_dense_lengths(values: Tensor, lengths: Tensor, weights: Tensor | None = None) -> JaggedTensor:
        """Bag `i` is `values[i, : lengths[i]]`."""
        if values.dim() < 2 or lengths.shape != values.shape[:1]:
            raise InputError(
                f"values have shape {tuple(values.shape)} and lengths {tuple(lengths.shape)}, "
                "expected [bags, longest, ...] and [bags]"
            )
        if weights is not None and weights.shape[:2] != values.shape[:2]:
            raise InputError(f"weights have shape {tuple(weights.shape)}, expected {tuple(values.shape[:2])}")
        if not holds((lengths >= 0) & (lengths <= values.shape[1]), "a length does not fit its row"):
            raise InputError(
                f"lengths run from {int(lengths.min())} to {int(lengths.max())}, "
                f"expected 0 to {values.shape[1]}, the length of a row"
            )
        kept = torch.arange(values.shape[1], device=values.device) < lengths[:, None]
        return JaggedTensor(values[kept], None if weights is None else weights[kept], lengths)

    def to_dense(self) -> list[Tensor]:
        """One view per bag."""
        return self._cut(self._values)

    def to_dense_weights(self) -> list[Tensor] | None:
        return None if self._weights is None else self._cut(self._weights)

    def to_padded_dense(self, desired_length: int | None = None, padding_value: float = 0.0) -> Tensor:
        """[bags, desired_length, ...]: each bag cut or padded at its end, by default to the longest."""
        return pad(self._values, self._checked_offsets(), desired_length, padding_value)

    def to_padded_dense_weights(
        self, desired_length: int | None = None, padding_value: float = 0.0
    ) -> Tensor | None:
        if self._weights is None:
            return None
        return pad(self._weights, self._checked_offsets(), desired_length, padding_value)

    def _checked_offsets(self) -> Tensor:
        self._check_tensors()
        offsets = checked_offsets(self.offsets(), self._values.shape[0])
        given_both = self._lengths is not None and self._offsets is not None
        if given_both and not holds(self._cuts_agree(), "lengths and offsets disagree"):
            raise self._disagreement()
        return offsets

    def _cut(self, tensor: Tensor) -> list[Tensor]:
        return [tensor[start:end] for start, end in pairwise(self._checked_offsets().tolist())]

    def _entries(self) -> list[str]:
        """The printed bags."""
        if self._values.is_meta:
            raise InputError("values on the meta device cannot be printed")
        values, weights = (
            None if bags is None else str([bag.tolist() for bag in bags])
            for bags in (self.to_dense(), self.to_dense_weights())
        )
        return [f"{values}"] if weights is None else [f'"values": {values}', f'"weights": {weights}']

    def __str__(self) -> str:
        try:
            return braces("JaggedTensor", self._entries())
        except InputError:  # printing is how a malformed batch gets debugged
            return repr(self)


register(JaggedTensor)
