"""`JaggedTensor`: the bags of one feature."""

from __future__ import annotations

from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor

from distembed._torch import LateValues
from distembed.errors import InputError
from distembed.jagged.container import (
    JaggedContainer,
    empty_arguments,
    empty_arguments_like,
    format_entries,
    register,
)
from distembed.jagged.padding import all_true, checked_offsets, pad


class JaggedTensor(JaggedContainer, LateValues):
    """Lists of different lengths, called bags, end to end: bag `i` is `values[offsets[i] : offsets[i + 1]]`.

    The tensors are neither copied nor read. The first call that computes with them checks them.

    Args:
        values: `[ids]` or `[ids, ...]`.
        weights: `[ids]`, a weight for each value.
        lengths: `[bags]`. Give `lengths`, `offsets` or both.
        offsets: `[bags + 1]`.

    Raises:
        InputError: Neither `lengths` nor `offsets` is given.

    Example:
        >>> bags = de.JaggedTensor(torch.tensor([1, 2, 3]), lengths=torch.tensor([2, 0, 1]))
        >>> bags.to_padded_dense()
        tensor([[1, 2],
                [0, 0],
                [3, 0]])
    """

    _FIELDS = ("values", "weights", "lengths", "offsets")

    def __init__(
        self,
        values: Tensor,
        weights: Tensor | None = None,
        lengths: Tensor | None = None,
        offsets: Tensor | None = None,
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
        """Builds one without the constructor, which would refuse the None leaves that torch.export passes."""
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
        """Returns a `JaggedTensor` with no bags, on `device` and in the given dtypes."""
        nothing = empty_arguments(is_weighted, device, values_dtype, weights_dtype, lengths_dtype)
        return JaggedTensor(**nothing, offsets=nothing["lengths"])

    @staticmethod
    def empty_like(jt: JaggedTensor, device: torch.device | None = None) -> JaggedTensor:
        """Returns a `JaggedTensor` with `jt`'s dtypes and no bags.

        With a `device`, it instead has uninitialised tensors of `jt`'s shapes there, ready for `copy_(jt)`.
        """
        if device is None:
            return JaggedTensor(**empty_arguments_like(jt))
        return jt._map(lambda tensor: torch.empty_like(tensor, device=device))

    def copy_(self, jt: JaggedTensor, non_blocking: bool = False) -> JaggedTensor:
        """Copies `jt` into this container's tensors, which must have the same shapes. Returns `self`."""
        return self._copy_tensors(jt, non_blocking)

    @staticmethod
    def from_dense(values: list[Tensor], weights: list[Tensor] | None = None) -> JaggedTensor:
        """Builds a `JaggedTensor` from a list with a tensor for each bag.

        Args:
            values: A `[length, ...]` for each bag; at least one.
            weights: A `[length]` for each bag.
        """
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
        """Builds a `JaggedTensor` from padded rows: bag `i` is `values[i, : lengths[i]]`.

        Args:
            values: `[bags, longest, ...]`.
            lengths: `[bags]`, each from 0 to `longest`.
            weights: `[bags, longest]`.
        """
        if values.dim() < 2 or lengths.shape != values.shape[:1]:
            raise InputError(
                f"values have shape {tuple(values.shape)} and lengths {tuple(lengths.shape)}, "
                "expected [bags, longest, ...] and [bags]"
            )
        if weights is not None and weights.shape[:2] != values.shape[:2]:
            raise InputError(f"weights have shape {tuple(weights.shape)}, expected {tuple(values.shape[:2])}")
        if not all_true((lengths >= 0) & (lengths <= values.shape[1]), "a length does not fit its row"):
            raise InputError(
                f"lengths run from {int(lengths.min())} to {int(lengths.max())}, "
                f"expected 0 to {values.shape[1]}, the length of a row"
            )
        kept = torch.arange(values.shape[1], device=values.device) < lengths[:, None]
        return JaggedTensor(values[kept], None if weights is None else weights[kept], lengths)

    def to_dense(self) -> list[Tensor]:
        """Returns a view of the values for each bag."""
        return self._split_by_bag(self._values)

    def to_dense_weights(self) -> list[Tensor] | None:
        """Returns a view of the weights for each bag, or None if there are no weights."""
        return None if self._weights is None else self._split_by_bag(self._weights)

    def to_padded_dense(self, desired_length: int | None = None, padding_value: float = 0.0) -> Tensor:
        """Returns the values as `[bags, desired_length, ...]`, with each bag cut or padded at its end.

        Args:
            desired_length: The default is the longest bag's length.
            padding_value: The value that fills short bags.
        """
        return pad(self._values, self._checked_offsets(), desired_length, padding_value)

    def to_padded_dense_weights(
        self, desired_length: int | None = None, padding_value: float = 0.0
    ) -> Tensor | None:
        """Returns the weights as `to_padded_dense` returns the values, or None if there are none."""
        if self._weights is None:
            return None
        return pad(self._weights, self._checked_offsets(), desired_length, padding_value)

    def _checked_offsets(self) -> Tensor:
        """Returns the offsets as int64, or raises `InputError` if they do not fit the values or lengths."""
        self._check_tensors()
        offsets = checked_offsets(self.offsets(), self._values.shape[0])
        given_both = self._lengths is not None and self._offsets is not None
        if given_both and not all_true(self._lengths_match_offsets(), "lengths and offsets disagree"):
            raise self._mismatch_error()
        return offsets

    def _split_by_bag(self, tensor: Tensor) -> list[Tensor]:
        """Splits the values or the weights into a view for each bag."""
        return [tensor[start:end] for start, end in pairwise(self._checked_offsets().tolist())]

    def _printed_entries(self) -> list[str]:
        """Returns the printed form of the values, and of any weights."""
        if self._values.is_meta:
            raise InputError("values on the meta device cannot be printed")
        values, weights = (
            None if bags is None else str([bag.tolist() for bag in bags])
            for bags in (self.to_dense(), self.to_dense_weights())
        )
        return [f"{values}"] if weights is None else [f'"values": {values}', f'"weights": {weights}']

    def __str__(self) -> str:
        try:
            return format_entries("JaggedTensor", self._printed_entries())
        except InputError:  # printing is how a malformed batch gets debugged
            return repr(self)


register(JaggedTensor)
