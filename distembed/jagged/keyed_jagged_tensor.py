"""A batch: the bags of several features."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling

from distembed.errors import InputError
from distembed.jagged.bags import CLEARED, joined, no_bags, no_bags_like, offsets_of
from distembed.jagged.container import Device, braces, find, prefix_sums, register
from distembed.jagged.jagged_tensor import JaggedTensor
from distembed.jagged.keyed_bags import KeyedBags


class KeyedJaggedTensor(KeyedBags):
    """The first key's bag for every sample, then the second key's, and so on, laid end to end.

    Give `lengths`, `offsets` or both. The tensors are neither copied nor read; `forward` checks them.

    In a variable batch key `k` has `sum(stride_per_key_per_rank[k])` bags, and
    `inverse_indices = (keys, indices)` says that sample `i` uses its bag `indices[k, i]`.

    `length_per_key`, if known, saves a wait for the device. The other `*_per_key` arguments and
    `jt_dict` follow from the rest, and are worked out from those.
    """

    @staticmethod
    def from_lengths_sync(
        keys: list[str],
        values: Tensor,
        lengths: Tensor,
        weights: Tensor | None = None,
        stride: int | None = None,
        stride_per_key_per_rank: list[list[int]] | None = None,
        inverse_indices: tuple[list[str], Tensor] | None = None,
    ) -> KeyedJaggedTensor:
        return KeyedJaggedTensor(
            keys,
            values,
            weights,
            lengths,
            None,
            stride,
            stride_per_key_per_rank,
            inverse_indices=inverse_indices,
        ).sync()

    @staticmethod
    def from_offsets_sync(
        keys: list[str],
        values: Tensor,
        offsets: Tensor,
        weights: Tensor | None = None,
        stride: int | None = None,
        stride_per_key_per_rank: list[list[int]] | None = None,
        inverse_indices: tuple[list[str], Tensor] | None = None,
    ) -> KeyedJaggedTensor:
        return KeyedJaggedTensor(
            keys,
            values,
            weights,
            None,
            offsets,
            stride,
            stride_per_key_per_rank,
            inverse_indices=inverse_indices,
        ).sync()

    @staticmethod
    def from_jt_dict(jt_dict: dict[str, JaggedTensor]) -> KeyedJaggedTensor:
        """The batch is variable if the keys' numbers of bags differ."""
        strides = [jagged.lengths().shape[0] for jagged in jt_dict.values()]
        even = all(stride == strides[0] for stride in strides)
        return KeyedJaggedTensor(
            list(jt_dict),
            **joined(list(jt_dict.values())),
            stride_per_key_per_rank=None if even else [[stride] for stride in strides],
        ).sync()

    @staticmethod
    def concat(kjt_list: list[KeyedJaggedTensor]) -> KeyedJaggedTensor:
        """All the keys of several batches of the same samples."""
        arguments = joined(kjt_list)
        variable = [kjt.variable_stride_per_key() for kjt in kjt_list]
        inverses = [kjt.inverse_indices() for kjt in kjt_list if kjt.inverse_indices_or_none() is not None]
        if any(variable) != all(variable) or 0 < len(inverses) < len(kjt_list):
            raise InputError("cannot join batches unless all or none are variable and have inverse_indices")
        sizes = [kjt.stride() for kjt in kjt_list]
        if (inverses or not variable[0]) and any(size != sizes[0] for size in sizes):
            raise InputError(f"cannot join batches of sizes {sizes}, expected one size")
        if variable[0]:
            keyed = [kjt for kjt in kjt_list if kjt.keys()]  # `empty_like` leaves strides without keys
            arguments["stride_per_key_per_rank"] = _chain([kjt.stride_per_key_per_rank() for kjt in keyed])
        else:
            arguments["stride"] = sizes[0]
        if inverses:
            names, indices = [pair[0] for pair in inverses], [pair[1] for pair in inverses]
            arguments["inverse_indices"] = (_chain(names), torch.cat(indices))
        counts = [kjt.length_per_key_or_none() for kjt in kjt_list]
        if all(known is not None for known in counts):
            arguments["length_per_key"] = _chain(counts)
        return KeyedJaggedTensor(_chain([kjt.keys() for kjt in kjt_list]), **arguments)

    @staticmethod
    def empty(
        is_weighted: bool = False,
        device: torch.device | None = None,
        values_dtype: torch.dtype | None = None,
        weights_dtype: torch.dtype | None = None,
        lengths_dtype: torch.dtype = torch.int32,
    ) -> KeyedJaggedTensor:
        return KeyedJaggedTensor(
            [], **no_bags(is_weighted, device, values_dtype, weights_dtype, lengths_dtype)
        )

    @staticmethod
    def empty_like(kjt: KeyedJaggedTensor, device: torch.device | None = None) -> KeyedJaggedTensor:
        """No keys, in `kjt`'s types; or, given a device, room there for `copy_(kjt)`."""
        if device is not None:
            return kjt._map(lambda tensor: torch.empty_like(tensor, device=device))
        if kjt.variable_stride_per_key():
            strides = kjt.stride_per_key_per_rank()
            return KeyedJaggedTensor([], **no_bags_like(kjt), stride_per_key_per_rank=strides)
        return KeyedJaggedTensor([], **no_bags_like(kjt), stride=kjt.stride())

    def copy_(self, kjt: KeyedJaggedTensor, non_blocking: bool = False) -> KeyedJaggedTensor:
        if list(kjt.keys()) != list(self._keys):
            raise InputError(f"cannot copy a batch with keys {kjt.keys()} into one with {self._keys}")
        inverse_keys, inverse = kjt.inverse_indices_or_none() or ([], None)
        self._copy_tensors(kjt, non_blocking, inverse=inverse)
        self._inverse_keys, self._stride = inverse_keys, kjt.stride()
        self._strides = kjt.stride_per_key_per_rank() if kjt.variable_stride_per_key() else None
        self._length_per_key, self._spans = kjt.length_per_key_or_none(), None
        return self

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        mapped = super()._map(function)
        mapped._stride, mapped._length_per_key = self._stride, self.length_per_key_or_none()
        mapped._ids_per_key_hint = self._ids_per_key_hint
        mapped._refresh()
        return mapped

    def _moved(self, move: Callable[[Tensor], Tensor]) -> Self:
        """`_map` to another device. A sharded collection picks its return strategies by each key's ids, and
        could only count them on an accelerator by waiting for it. So they are counted on the way there."""
        moved = self._map(move)
        if not is_compiling() and self._values.is_cpu and moved._values.device.type not in ("cpu", "meta"):
            with suppress(InputError):  # the collection reports it, on every rank
                moved._ids_per_key_hint = tuple(self._count_ids())
        return moved

    def to(self, device: Device, non_blocking: bool = False, dtype: torch.dtype | None = None) -> Self:
        """`dtype` applies to the weights."""
        moved = self._moved(lambda tensor: tensor.to(device, non_blocking=non_blocking))
        if dtype is not None and moved._weights is not None:
            moved._weights = moved._weights.to(dtype)
        return moved

    def size_in_bytes(self) -> int:
        """Strides count as int32 and inverse indices not at all, as in TorchRec."""
        inverse = 0 if self._inverse is None else self._inverse.nbytes
        return super().size_in_bytes() - inverse + 4 * len(_chain(self.stride_per_key_per_rank()))

    def clear_storage(self) -> int:
        """Empties the batch's tensors, whoever else holds them, and returns the bytes that they had.

        Any later use of the batch raises. A view or a NumPy array taken earlier stays readable, and keeps
        its memory until it goes too: freeing that under it would crash the process at its next read.
        """
        held = [self._values, self._weights, self._lengths, self._offsets, self._derived]
        tensors = [tensor for tensor in held if tensor is not None]
        size = sum(tensor.nbytes for tensor in tensors)
        for tensor in tensors:
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.set_()  # type: ignore[call-overload]
        setattr(self._values, CLEARED, True)
        self._drop_derived()
        return size

    def _parts(self, segments: Sequence[int]) -> list[JaggedTensor]:
        """Views of the bags of the first `segments[0]` keys, the next `segments[1]`, and so on."""
        starts = prefix_sums(segments)
        spans = list(zip(starts, [*starts[1:], len(self._keys)], strict=True))
        counts, strides = (
            [sum(sizes[start:end]) for start, end in spans]
            for sizes in (self.length_per_key(), self.stride_per_key())
        )
        values, lengths = self._values.split(counts), self.lengths().reshape(-1).split(strides)
        weights = [None] * len(spans) if self._weights is None else self._weights.split(counts)
        return [JaggedTensor(values[part], weights[part], lengths[part]) for part in range(len(segments))]

    def _of_keys(self, indices: Sequence[int], **tensors: Any) -> KeyedJaggedTensor:
        """A batch of these keys, around tensors that already hold their bags."""
        counts, strides = self.length_per_key_or_none(), self.stride_per_key_per_rank()
        return KeyedJaggedTensor(
            [self._keys[index] for index in indices],
            **tensors,
            stride=self.stride(),
            stride_per_key_per_rank=None if self._strides is None else [strides[index] for index in indices],
            length_per_key=None if counts is None else [counts[index] for index in indices],
        )

    def __getitem__(self, key: str) -> JaggedTensor:
        if is_compiling():  # a slice would need the bounds that the graph does not know yet
            return self._parts([find(self.index_per_key(), key), 1])[1]
        start, end, first_bag, last_bag = self._span(key)
        weights = None if self._weights is None else self._weights[start:end]
        return JaggedTensor(self._values[start:end], weights, self.lengths().flatten()[first_bag:last_bag])

    def to_dict(self, compute_offsets: bool = True) -> dict[str, JaggedTensor]:
        parts = self._parts([1] * len(self._keys))
        if compute_offsets and parts:
            if self._strides is None:
                offsets = list(offsets_of(self.lengths().reshape(len(parts), self.stride())).unbind())
            else:
                offsets = [offsets_of(part.lengths()) for part in parts]
            for part, own in zip(parts, offsets, strict=True):
                part._offsets = own
        return dict(zip(self._keys, parts, strict=True))

    def split(self, segments: list[int]) -> list[KeyedJaggedTensor]:
        """Views of the first `segments[0]` keys, the next `segments[1]`, and so on."""
        if any(size < 0 for size in segments) or sum(segments) > len(self._keys):
            raise InputError(f"cannot split {len(self._keys)} keys into groups of {segments}")
        return [
            self if size == len(self._keys) else self._of_keys(range(start, start + size), **part._tensors())
            for start, size, part in zip(prefix_sums(segments), segments, self._parts(segments), strict=False)
        ]

    def permute(self, indices: list[int], indices_tensor: Tensor | None = None) -> KeyedJaggedTensor:
        """The keys at `indices`, which may repeat or leave out some. Their tensor form is not needed."""
        if any(not 0 <= index < len(self._keys) for index in indices):
            raise InputError(f"indices are {indices}, expected positions among {len(self._keys)} keys")
        parts = self._parts([1] * len(self._keys))
        tensors = joined([parts[index] for index in indices]) if indices else no_bags_like(self)
        return self._of_keys(indices, **tensors)

    def flatten_lengths(self) -> KeyedJaggedTensor:
        return self._of_keys(range(len(self._keys)), **self._parts([len(self._keys)])[0]._tensors())

    def __str__(self) -> str:
        try:
            bags = [part._entries() for part in self._parts([1] * len(self._keys))] if self._keys else []
        except InputError:
            return repr(self)
        texts = [lines[0] if len(lines) == 1 else "{\n    " + ",\n    ".join(lines) + "\n}" for lines in bags]
        return braces(
            "KeyedJaggedTensor", [f'"{key}": {text}' for key, text in zip(self._keys, texts, strict=True)]
        )


def _chain(lists: Sequence[Any]) -> list[Any]:
    return [item for items in lists for item in items]


register(KeyedJaggedTensor)


def is_batch(value: object) -> bool:
    """Whether it is a `KeyedJaggedTensor`, ours or TorchRec's."""
    return hasattr(value, "inverse_indices_or_none")
