"""`KeyedJaggedTensor`: a batch, with the bags of several features. As in TorchRec, a *stride* counts bags."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling

from distembed.errors import InputError
from distembed.jagged.container import (
    CLEARED,
    Device,
    JaggedContainer,
    concatenated_arguments,
    empty_arguments,
    empty_arguments_like,
    format_entries,
    get_by_key,
    offsets_of,
    prefix_sums,
    register,
)
from distembed.jagged.jagged_tensor import JaggedTensor


class KeyedJaggedTensor(JaggedContainer):
    """A batch of sparse features: the first key's bag for every sample, then the second key's, and so on.

    The tensors are neither copied nor read; a collection's `forward` checks them. `batch[key]` is a
    `JaggedTensor` view of one key's bags.

    Args:
        keys: The features' names.
        values: `[ids]`, all bags end to end.
        weights: `[ids]`, for a weighted collection.
        lengths: `[bags]`. Give `lengths`, `offsets` or both.
        offsets: `[bags + 1]`.
        stride: The batch size. The default is the number of bags over the number of keys.
        stride_per_key_per_rank: `[keys, ranks]`. It makes this a *variable batch*, in which key `k` has
            `sum(stride_per_key_per_rank[k])` bags.
        stride_per_key: Accepted as in TorchRec, but computed from the other arguments.
        length_per_key: Each key's number of ids, if it is known. It saves a wait for the device.
        lengths_offset_per_key: Accepted, but computed from the other arguments.
        offset_per_key: The same.
        index_per_key: The same.
        jt_dict: The same.
        inverse_indices: For a variable batch, `(keys, indices)` with `indices` `[keys, batch]`. Sample `i`
            uses bag `indices[k, i]` of key `k`.

    Example:
        >>> batch = de.KeyedJaggedTensor(
        ...     ["user", "item"], torch.tensor([7, 9, 40, 41, 42]), lengths=torch.tensor([1, 1, 2, 1])
        ... )
        >>> batch.stride(), batch["item"].to_dense()
        (2, [tensor([40, 41]), tensor([42])])
    """

    _FIELDS = ("values", "weights", "lengths", "offsets", "inverse")
    _inverse: Tensor | None
    _length_per_key: list[int] | None = None
    _ids_per_key_hint: tuple[int, ...] | None = None  # set by `_move_and_count_ids`
    _spans: dict[str, list[int]] | None = None  # where each key's ids and bags start and end, once asked for

    def __init__(
        self,
        keys: list[str],
        values: Tensor,
        weights: Tensor | None = None,
        lengths: Tensor | None = None,
        offsets: Tensor | None = None,
        stride: int | None = None,
        stride_per_key_per_rank: Tensor | list[list[int]] | None = None,
        stride_per_key: list[int] | None = None,
        length_per_key: list[int] | None = None,
        lengths_offset_per_key: list[int] | None = None,
        offset_per_key: list[int] | None = None,
        index_per_key: dict[str, int] | None = None,
        jt_dict: dict[str, JaggedTensor] | None = None,
        inverse_indices: tuple[list[str], Tensor] | None = None,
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
            self._drop_stale_cache()

    def _given_sizes(self) -> tuple[Tensor | None, Tensor | None, int | None]:
        """Returns the lengths, offsets and stride exactly as they were given, without checking them."""
        self._check_not_cleared()
        return self._lengths, self._offsets, self._stride

    def _fast_path_contents(self) -> tuple[Any, ...] | None:
        """Returns `(keys, values, lengths, offsets, weights, ids per key or None)` for a lookup, in one call.

        It returns None if the batch was given strides or inverse indices, or has been cleared.
        """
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
        """Returns the keys, and any strides that the tensors' shapes do not imply."""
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
        """Builds a batch from what `_tensors` and `_layout` returned."""
        arguments = {**tensors, **layout}
        if "inverse" in arguments:
            arguments["inverse_indices"] = (arguments.pop("inverse_keys"), arguments.pop("inverse"))
        return cls(**arguments)

    def keys(self) -> list[str]:
        """Returns the features' names, in order."""
        return self._keys

    def index_per_key(self) -> dict[str, int]:
        """Returns each key's position."""
        return {key: index for index, key in enumerate(self._keys)}

    def variable_stride_per_key(self) -> bool:
        """Returns whether this is a variable batch, whose keys have their own numbers of bags."""
        return self._strides is not None

    def inverse_indices(self) -> tuple[list[str], Tensor]:
        """Returns the keys and the `[keys, batch]` inverse indices. Raises `InputError` if there are none."""
        if self._inverse is None:
            raise InputError("this KeyedJaggedTensor has no inverse_indices")
        return self._inverse_keys, self._inverse

    def inverse_indices_or_none(self) -> tuple[list[str], Tensor] | None:
        """Returns the keys and the `[keys, batch]` inverse indices, or None."""
        return None if self._inverse is None else (self._inverse_keys, self._inverse)

    def stride(self) -> int:
        """Returns the batch size."""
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
        """Returns a variable batch's numbers of bags by key and rank, and `[]` for any other batch."""
        if self._strides is None:
            return []
        return self._strides.tolist() if isinstance(self._strides, Tensor) else self._strides

    def stride_per_key(self) -> list[int]:
        """Returns each key's number of bags."""
        if self._strides is None:
            return [self.stride()] * len(self._keys)
        strides = self.stride_per_key_per_rank()
        if not isinstance(strides, Sequence) or not all(isinstance(row, Sequence) for row in strides):
            raise InputError(f"stride_per_key_per_rank is {strides}, expected a list of sizes for each key")
        return [sum(row) for row in strides]

    def lengths_offset_per_key(self) -> list[int]:
        """Returns where each key's bags start in `lengths()`, and where the last key's end."""
        return prefix_sums(self.stride_per_key())

    def length_per_key(self) -> list[int]:
        """Returns each key's number of ids. The first call waits for the device, and checks the batch.

        Raises:
            InputError: The lengths or offsets do not fit the keys or the values.
        """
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
        """Returns each key's number of ids, with one wait for the device. Bad lengths raise `InputError`."""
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
        summary = [sums, lengths.amin(0, keepdim=True), start, self._lengths_match_offsets().all().view(1)]
        *counts, shortest, first, agree = torch.cat(summary).tolist()  # one wait
        if shortest < 0:
            raise InputError(f"bag {int(lengths.argmin())} has length {shortest}, expected 0 or more")
        if first != 0:
            raise InputError(f"offsets start at {first}, expected 0")
        if not agree:
            raise self._mismatch_error()
        return counts

    def length_per_key_or_none(self) -> list[int] | None:
        """Returns each key's number of ids if that is already known, and otherwise None."""
        self._drop_stale_cache()
        return None if is_compiling() else self._length_per_key

    def offset_per_key(self) -> list[int]:
        """Returns where each key's ids start in `values()`, and where the last key's end."""
        return prefix_sums(self.length_per_key())

    def offset_per_key_or_none(self) -> list[int] | None:
        """Returns `offset_per_key()` if that needs no wait for the device, and otherwise None."""
        counts = self.length_per_key_or_none()
        return None if counts is None else prefix_sums(counts)

    def sync(self) -> Self:
        """Counts each key's ids now, so that later calls need not wait for the device. Returns `self`."""
        self._check_not_cleared()
        if not is_compiling():
            # A malformed batch is left for `forward`, which raises on every rank and not just on this one.
            with suppress(InputError):
                self.length_per_key()
        return self

    def unsync(self) -> Self:
        """Forgets the counts of ids. Returns `self`."""
        self._length_per_key = self._spans = None
        return self

    def _key_bounds(self, key: str) -> list[int]:
        """Returns `[start, stop]` of a key's ids, followed by `[start, stop]` of its bags, as one list."""
        self._drop_stale_cache()
        if self._spans is None:
            ids, bags = self.offset_per_key(), self.lengths_offset_per_key()
            self._spans = {name: ids[at : at + 2] + bags[at : at + 2] for at, name in enumerate(self._keys)}
        return get_by_key(self._spans, key)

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
        """Builds a batch from lengths, and calls `sync`. The arguments are the constructor's."""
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
        """Builds a batch from offsets, and calls `sync`. The arguments are the constructor's."""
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
        """Builds a batch from each key's `JaggedTensor`: a variable batch, if their bag counts differ."""
        strides = [jagged.lengths().shape[0] for jagged in jt_dict.values()]
        even = all(stride == strides[0] for stride in strides)
        return KeyedJaggedTensor(
            list(jt_dict),
            **concatenated_arguments(list(jt_dict.values())),
            stride_per_key_per_rank=None if even else [[stride] for stride in strides],
        ).sync()

    @staticmethod
    def concat(kjt_list: list[KeyedJaggedTensor]) -> KeyedJaggedTensor:
        """Joins batches of the same samples into one with all their keys.

        Raises:
            InputError: Their sizes differ, or only some are variable or have weights.
        """
        arguments = concatenated_arguments(kjt_list)
        variable = [kjt.variable_stride_per_key() for kjt in kjt_list]
        inverses = [kjt.inverse_indices() for kjt in kjt_list if kjt.inverse_indices_or_none() is not None]
        if any(variable) != all(variable) or 0 < len(inverses) < len(kjt_list):
            raise InputError("cannot join batches unless all or none are variable and have inverse_indices")
        sizes = [kjt.stride() for kjt in kjt_list]
        if (inverses or not variable[0]) and any(size != sizes[0] for size in sizes):
            raise InputError(f"cannot join batches of sizes {sizes}, expected one size")
        if variable[0]:
            keyed = [kjt for kjt in kjt_list if kjt.keys()]  # `empty_like` leaves strides without keys
            arguments["stride_per_key_per_rank"] = _concat_lists(
                [kjt.stride_per_key_per_rank() for kjt in keyed]
            )
        else:
            arguments["stride"] = sizes[0]
        if inverses:
            names, indices = [pair[0] for pair in inverses], [pair[1] for pair in inverses]
            arguments["inverse_indices"] = (_concat_lists(names), torch.cat(indices))
        counts = [kjt.length_per_key_or_none() for kjt in kjt_list]
        if all(known is not None for known in counts):
            arguments["length_per_key"] = _concat_lists(counts)
        return KeyedJaggedTensor(_concat_lists([kjt.keys() for kjt in kjt_list]), **arguments)

    @staticmethod
    def empty(
        is_weighted: bool = False,
        device: torch.device | None = None,
        values_dtype: torch.dtype | None = None,
        weights_dtype: torch.dtype | None = None,
        lengths_dtype: torch.dtype = torch.int32,
    ) -> KeyedJaggedTensor:
        """Returns a batch with no keys, on `device` and in the given dtypes."""
        return KeyedJaggedTensor(
            [], **empty_arguments(is_weighted, device, values_dtype, weights_dtype, lengths_dtype)
        )

    @staticmethod
    def empty_like(kjt: KeyedJaggedTensor, device: torch.device | None = None) -> KeyedJaggedTensor:
        """Returns a batch with `kjt`'s dtypes and no keys.

        With a `device`, it instead has `kjt`'s keys and uninitialised tensors there, ready for `copy_(kjt)`.
        """
        if device is not None:
            return kjt._map(lambda tensor: torch.empty_like(tensor, device=device))
        if kjt.variable_stride_per_key():
            strides = kjt.stride_per_key_per_rank()
            return KeyedJaggedTensor([], **empty_arguments_like(kjt), stride_per_key_per_rank=strides)
        return KeyedJaggedTensor([], **empty_arguments_like(kjt), stride=kjt.stride())

    def copy_(self, kjt: KeyedJaggedTensor, non_blocking: bool = False) -> KeyedJaggedTensor:
        """Copies `kjt` into this batch, which must have the same keys and shapes. Returns `self`."""
        if list(kjt.keys()) != list(self._keys):
            raise InputError(f"cannot copy a batch with keys {kjt.keys()} into one with {self._keys}")
        inverse_keys, inverse = kjt.inverse_indices_or_none() or ([], None)
        self._copy_tensors(kjt, non_blocking, inverse=inverse)
        self._inverse_keys, self._stride = inverse_keys, kjt.stride()
        self._strides = kjt.stride_per_key_per_rank() if kjt.variable_stride_per_key() else None
        self._length_per_key, self._spans = kjt.length_per_key_or_none(), None
        return self

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Applies `function` to each tensor, and keeps the stride and the known counts of ids."""
        mapped = super()._map(function)
        mapped._stride, mapped._length_per_key = self._stride, self.length_per_key_or_none()
        mapped._ids_per_key_hint = self._ids_per_key_hint
        mapped._drop_stale_cache()
        return mapped

    def _move_and_count_ids(self, move: Callable[[Tensor], Tensor]) -> Self:
        """Applies `move` to each tensor. From the CPU to an accelerator, it also notes each key's id count.

        A sharded collection picks its return strategies by those counts, which on the device would need a
        wait.
        """
        moved = self._map(move)
        if not is_compiling() and self._values.is_cpu and moved._values.device.type not in ("cpu", "meta"):
            with suppress(InputError):  # the collection reports it, on every rank
                moved._ids_per_key_hint = tuple(self._count_ids())
        return moved

    def to(self, device: Device, non_blocking: bool = False, dtype: torch.dtype | None = None) -> Self:
        """Returns a batch with every tensor on `device`. `dtype` applies only to the weights."""
        moved = self._move_and_count_ids(lambda tensor: tensor.to(device, non_blocking=non_blocking))
        if dtype is not None and moved._weights is not None:
            moved._weights = moved._weights.to(dtype)
        return moved

    def size_in_bytes(self) -> int:
        """Returns the batch's size. As in TorchRec, strides count as int32 and inverse indices not at all."""
        inverse = 0 if self._inverse is None else self._inverse.nbytes
        return super().size_in_bytes() - inverse + 4 * len(_concat_lists(self.stride_per_key_per_rank()))

    def clear_storage(self) -> int:
        """Empties the batch's tensors in place, even if they are shared, and returns their size in bytes.

        Any later use of the batch raises `InputError`. A view or a NumPy array taken earlier stays readable,
        and keeps its memory allocated until it is deleted.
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

    def _split_by_keys(self, group_sizes: Sequence[int]) -> list[JaggedTensor]:
        """Returns a `JaggedTensor` view of each run of `group_sizes[i]` keys, starting at the first key."""
        starts = prefix_sums(group_sizes)
        spans = list(zip(starts, [*starts[1:], len(self._keys)], strict=True))
        counts, strides = (
            [sum(sizes[start:end]) for start, end in spans]
            for sizes in (self.length_per_key(), self.stride_per_key())
        )
        values, lengths = self._values.split(counts), self.lengths().reshape(-1).split(strides)
        weights = [None] * len(spans) if self._weights is None else self._weights.split(counts)
        return [JaggedTensor(values[part], weights[part], lengths[part]) for part in range(len(group_sizes))]

    def _with_keys_at(self, indices: Sequence[int], **tensors: Any) -> KeyedJaggedTensor:
        """Builds a batch of the keys at `indices`, from `tensors` that already hold only those keys' bags."""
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
            return self._split_by_keys([get_by_key(self.index_per_key(), key), 1])[1]
        start, end, first_bag, last_bag = self._key_bounds(key)
        weights = None if self._weights is None else self._weights[start:end]
        return JaggedTensor(self._values[start:end], weights, self.lengths().flatten()[first_bag:last_bag])

    def to_dict(self, compute_offsets: bool = True) -> dict[str, JaggedTensor]:
        """Returns a `JaggedTensor` view for each key, with its offsets too if `compute_offsets`."""
        parts = self._split_by_keys([1] * len(self._keys))
        if compute_offsets and parts:
            if self._strides is None:
                offsets = list(offsets_of(self.lengths().reshape(len(parts), self.stride())).unbind())
            else:
                offsets = [offsets_of(part.lengths()) for part in parts]
            for part, own in zip(parts, offsets, strict=True):
                part._offsets = own
        return dict(zip(self._keys, parts, strict=True))

    def split(self, segments: list[int]) -> list[KeyedJaggedTensor]:
        """Splits the batch into views of consecutive keys, with `segments[i]` keys in the `i`-th.

        As in TorchRec, a variable batch's `inverse_indices` are dropped.
        """
        if any(size < 0 for size in segments) or sum(segments) > len(self._keys):
            raise InputError(f"cannot split {len(self._keys)} keys into groups of {segments}")
        return [
            self
            if size == len(self._keys)
            else self._with_keys_at(range(start, start + size), **part._tensors())
            for start, size, part in zip(
                prefix_sums(segments), segments, self._split_by_keys(segments), strict=False
            )
        ]

    def permute(self, indices: list[int], indices_tensor: Tensor | None = None) -> KeyedJaggedTensor:
        """Returns a batch of the keys at `indices`, which may repeat or leave out some.

        `indices_tensor` is accepted as in TorchRec, but not needed. A variable batch's `inverse_indices` are
        dropped.
        """
        if any(not 0 <= index < len(self._keys) for index in indices):
            raise InputError(f"indices are {indices}, expected positions among {len(self._keys)} keys")
        parts = self._split_by_keys([1] * len(self._keys))
        tensors = (
            concatenated_arguments([parts[index] for index in indices])
            if indices
            else empty_arguments_like(self)
        )
        return self._with_keys_at(indices, **tensors)

    def flatten_lengths(self) -> KeyedJaggedTensor:
        """Returns the batch with one-dimensional lengths, and without `inverse_indices`."""
        return self._with_keys_at(
            range(len(self._keys)), **self._split_by_keys([len(self._keys)])[0]._tensors()
        )

    def __str__(self) -> str:
        try:
            bags = (
                [part._printed_entries() for part in self._split_by_keys([1] * len(self._keys))]
                if self._keys
                else []
            )
        except InputError:
            return repr(self)
        texts = [lines[0] if len(lines) == 1 else "{\n    " + ",\n    ".join(lines) + "\n}" for lines in bags]
        return format_entries(
            "KeyedJaggedTensor", [f'"{key}": {text}' for key, text in zip(self._keys, texts, strict=True)]
        )


def _concat_lists(lists: Sequence[Any]) -> list[Any]:
    return [item for items in lists for item in items]


register(KeyedJaggedTensor)


def is_batch(value: object) -> bool:
    """Returns whether a value is a `KeyedJaggedTensor`, ours or TorchRec's."""
    return hasattr(value, "inverse_indices_or_none")
