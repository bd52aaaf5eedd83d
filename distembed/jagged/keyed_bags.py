"""Where each key's bags and ids lie in a batch."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling

from distembed.errors import InputError
from distembed.jagged.bags import CLEARED, Bags
from distembed.jagged.container import find, prefix_sums


class KeyedBags(Bags):
    """The state of a `KeyedJaggedTensor` and the sizes that follow from it. A stride is a count of bags."""

    _FIELDS = ("values", "weights", "lengths", "offsets", "inverse")
    _inverse: Tensor | None
    _length_per_key: list[int] | None = None
    _ids_per_key_hint: tuple[int, ...] | None = None
    _spans: dict[str, list[int]] | None = None  # where each key's ids and bags start and end, once asked for

    def __init__(
        self,
        keys: list[str],
        values: Tensor,  # [ids]
        weights: Tensor | None = None,  # [ids]
        lengths: Tensor | None = None,  # [bags]
        offsets: Tensor | None = None,  # [bags + 1]
        stride: int | None = None,
        stride_per_key_per_rank: Tensor | list[list[int]] | None = None,  # [keys, ranks]
        stride_per_key: list[int] | None = None,
        length_per_key: list[int] | None = None,
        lengths_offset_per_key: list[int] | None = None,
        offset_per_key: list[int] | None = None,
        index_per_key: dict[str, int] | None = None,
        jt_dict: dict[str, Any] | None = None,
        inverse_indices: tuple[list[str], Tensor] | None = None,  # [keys, batch]
    ) -> None:
        self._keys = keys
        self._values = values
        self._weights = weights
        self._lengths = lengths
        self._offsets = offsets
        self._stride = stride
        self._strides = stride_per_key_per_rank
        self._length_per_key = length_per_key
        self._inverse_keys, self._inverse = ([], None) if inverse_indices is None else inverse_indices
        if length_per_key is not None:
            self._refresh()

    def _given_cuts(self) -> tuple[Tensor | None, Tensor | None, int | None]:
        """The lengths, offsets and stride that the batch was built with, never derived ones. Unchecked."""
        self._check_not_cleared()
        return self._lengths, self._offsets, self._stride

    def _plain_contents(self) -> tuple[Any, ...] | None:
        """What a lookup reads, in one call: the keys, values, lengths, offsets, weights and the hint of ids
        per key. None for a batch that states its strides, has inverse indices or may have been cleared."""
        if self._stride is not None or self._strides is not None or self._inverse is not None:
            return None
        if hasattr(self._values, CLEARED):
            return None
        return (
            tuple(self._keys),
            self._values,
            self._lengths,
            self._offsets,
            self._weights,
            self._ids_per_key_hint,
        )

    def _drop_derived(self) -> None:
        super()._drop_derived()
        self.unsync()

    def _layout(self) -> dict[str, Any]:
        # A stride that the shapes imply stays out, so that one exported program serves every batch size.
        layout: dict[str, Any] = {"keys": list(self._keys)}
        if self._strides is not None:
            layout["stride_per_key_per_rank"] = self.stride_per_key_per_rank()
        if self._strides is not None or not self._keys:
            layout["stride"] = self._stride
        if self._inverse is not None:
            layout["inverse_keys"] = list(self._inverse_keys)
        return layout

    @classmethod
    def _build(cls, tensors: dict[str, Any], layout: dict[str, Any]) -> Self:
        arguments = {**tensors, **layout}
        if "inverse" in arguments:
            arguments["inverse_indices"] = (arguments.pop("inverse_keys"), arguments.pop("inverse"))
        return cls(**arguments)

    def keys(self) -> list[str]:
        return self._keys

    def index_per_key(self) -> dict[str, int]:
        return {key: index for index, key in enumerate(self._keys)}

    def variable_stride_per_key(self) -> bool:
        return self._strides is not None

    def inverse_indices(self) -> tuple[list[str], Tensor]:
        if self._inverse is None:
            raise InputError("this KeyedJaggedTensor has no inverse_indices")
        return self._inverse_keys, self._inverse

    def inverse_indices_or_none(self) -> tuple[list[str], Tensor] | None:
        return None if self._inverse is None else (self._inverse_keys, self._inverse)

    def stride(self) -> int:
        """The batch size."""
        self._check_not_cleared()
        if self._stride is not None:
            return self._stride
        if not self._keys:
            return 0
        if self._strides is not None:
            return max([0, *self.stride_per_key()]) if self._inverse is None else self._inverse.shape[-1]
        if self._lengths is not None:
            return self._lengths.numel() // len(self._keys)
        return 0 if self._offsets is None else max(self._offsets.numel() - 1, 0) // len(self._keys)

    def stride_per_key_per_rank(self) -> list[list[int]]:
        """Empty unless the batch is variable."""
        if self._strides is None:
            return []
        return self._strides.tolist() if isinstance(self._strides, Tensor) else self._strides

    def stride_per_key(self) -> list[int]:
        if self._strides is None:
            return [self.stride()] * len(self._keys)
        strides = self.stride_per_key_per_rank()
        if not isinstance(strides, Sequence) or not all(isinstance(row, Sequence) for row in strides):
            raise InputError(f"stride_per_key_per_rank is {strides}, expected a list of sizes for each key")
        return [sum(row) for row in strides]

    def lengths_offset_per_key(self) -> list[int]:
        """Where each key's lengths start, and the last one's end."""
        return prefix_sums(self.stride_per_key())

    def length_per_key(self) -> list[int]:
        """Each key's number of ids. The first call waits for the device, and checks the batch."""
        self._check_tensors()
        if is_compiling():
            return self._count_ids()
        counts, total = self._length_per_key, self._values.shape[0]
        if counts is None:
            counts = self._count_ids()
        if len(counts) != len(self._keys) or sum(counts) != total:
            raise InputError(
                f"lengths add up to {sum(counts)} ({counts} for keys {self._keys}), "
                f"expected {total}, the number of values"
            )
        self._length_per_key = counts
        return counts

    def _count_ids(self) -> list[int]:
        if not self._keys:
            return []
        lengths, strides = self.lengths().reshape(-1), self.stride_per_key()
        if self._strides is None and sum(strides) == lengths.numel():
            sums = lengths.view(len(strides), strides[0]).sum(1)
        elif is_compiling() or (
            len(strides) == len(self._keys) and min(strides) >= 0 and sum(strides) == lengths.numel()
        ):
            sums = torch.stack([part.sum() for part in lengths.split(strides)])
        else:
            wanted = "the same number" if self._strides is None and self._stride is None else strides
            raise InputError(
                f"found {lengths.numel()} lengths, expected {wanted} for each of keys {self._keys}"
            )
        if is_compiling():
            return sums.tolist()
        if not lengths.numel():
            return [0] * len(strides)
        if lengths.is_meta:  # there is nothing to count, so the ids are dealt out evenly, as in TorchRec
            share, rest = divmod(self._values.shape[0], len(strides))
            return [share + rest] + [share] * (len(strides) - 1)
        start = sums.new_zeros(1) if self._offsets is None else self._offsets.reshape(-1)[:1]
        summary = [sums, lengths.amin(0, keepdim=True), start, self._cuts_agree().all().view(1)]
        *counts, shortest, first, agree = torch.cat(summary).tolist()  # one wait
        if shortest < 0:
            raise InputError(f"bag {int(lengths.argmin())} has length {shortest}, expected 0 or more")
        if first != 0:
            raise InputError(f"offsets start at {first}, expected 0")
        if not agree:
            raise self._disagreement()
        return counts

    def length_per_key_or_none(self) -> list[int] | None:
        self._refresh()
        return None if is_compiling() else self._length_per_key

    def offset_per_key(self) -> list[int]:
        """Where each key's ids start, and the last one's end."""
        return prefix_sums(self.length_per_key())

    def offset_per_key_or_none(self) -> list[int] | None:
        counts = self.length_per_key_or_none()
        return None if counts is None else prefix_sums(counts)

    def sync(self) -> Self:
        """Counts each key's ids now, so that later calls need not wait for the device."""
        self._check_not_cleared()
        if not is_compiling():
            # A malformed batch is left for `forward`, which raises on every rank and not just on this one.
            with suppress(InputError):
                self.length_per_key()
        return self

    def unsync(self) -> Self:
        self._length_per_key = self._spans = None
        return self

    def _span(self, key: str) -> list[int]:
        self._refresh()
        if self._spans is None:
            ids, bags = self.offset_per_key(), self.lengths_offset_per_key()
            self._spans = {name: ids[at : at + 2] + bags[at : at + 2] for at, name in enumerate(self._keys)}
        return find(self._spans, key)
