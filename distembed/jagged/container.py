"""The base classes of `JaggedTensor`, `KeyedJaggedTensor` and `KeyedTensor`, which are pytrees of tensors."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from distembed._torch import pytree
from distembed.errors import InputError

Device = torch.device | str | int
Entry = TypeVar("Entry")

CLEARED = "_distembed_cleared"  # the attribute that `clear_storage` leaves on a batch's values
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Container:
    """Named tensors and a *layout* of plain JSON values, all of which are constructor arguments."""

    _FIELDS: tuple[str, ...]  # the tensors; `name` is kept in the attribute `_name`, and may be None
    _values: Tensor

    @abstractmethod
    def _layout(self) -> dict[str, Any]:
        """Returns the constructor arguments that are not tensors. They are the pytree's context."""

    @classmethod
    def _build(cls, tensors: dict[str, Any], layout: dict[str, Any]) -> Self:
        """Builds a container from what `_tensors` and `_layout` returned."""
        return cls(**tensors, **layout)

    def _tensors(self) -> dict[str, Tensor]:
        """Returns the tensors that are not None, by the name of their constructor argument."""
        held = {name: getattr(self, f"_{name}") for name in self._FIELDS}
        return {name: tensor for name, tensor in held.items() if tensor is not None}

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Returns a container with the same layout, and `function` applied to each tensor."""
        return self._build({name: function(held) for name, held in self._tensors().items()}, self._layout())

    def values(self) -> Tensor:
        """Returns the tensor of values."""
        return self._values

    def device(self) -> torch.device:
        """Returns the device of the values."""
        return self._values.device

    def to(self, device: Device, non_blocking: bool = False) -> Self:
        """Returns a container with every tensor on `device`."""
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        """Returns a copy in pinned memory. A `DataLoader` with `pin_memory=True` calls this."""
        return self._map(lambda tensor: tensor.pin_memory())

    def record_stream(self, stream: torch.Stream) -> None:
        """Calls `Tensor.record_stream` on every tensor."""
        for tensor in self._tensors().values():
            tensor.record_stream(stream)

    def size_in_bytes(self) -> int:
        """Returns the total size of the tensors."""
        return sum(tensor.nbytes for tensor in self._tensors().values())

    def __repr__(self) -> str:
        fields = self._layout() | self._tensors()
        return f"{type(self).__name__}({', '.join(f'{name}={held!r}' for name, held in fields.items())})"


def register(container_class: type[Container]) -> None:
    """Registers a container class as a pytree node, and as safe for `torch.load`.

    A tensor that is None is left out of the leaves.
    """

    def flatten(container: Container) -> tuple[list[Any], Any]:
        tensors = container._tensors()
        return list(tensors.values()), [list(tensors), container._layout()]

    def flatten_with_keys(container: Container) -> tuple[list[Any], Any]:
        leaves, context = flatten(container)
        return list(zip([pytree.GetAttrKey(f"_{name}") for name in context[0]], leaves, strict=True)), context

    def unflatten(leaves: Iterable[Any], context: Any) -> Container:
        return container_class._build(dict(zip(context[0], leaves, strict=True)), context[1])

    pytree.register_pytree_node(
        container_class,
        flatten,
        unflatten,
        flatten_with_keys_fn=flatten_with_keys,
        serialized_type_name=f"distembed.{container_class.__name__}",
    )
    torch.serialization.add_safe_globals([container_class])  # also for an exported program's example inputs


def prefix_sums(sizes: Sequence[int]) -> list[int]:
    """Returns `[0, sizes[0], sizes[0] + sizes[1], ...]`, with one entry more than `sizes`."""
    sums = [0]
    for size in sizes:
        sums.append(sums[-1] + size)
    return sums


def get_by_key(entries: dict[str, Entry], key: str) -> Entry:
    """Returns `entries[key]`, or raises a `KeyError` that lists the keys."""
    if key not in entries:
        raise KeyError(f"no key {key!r} among {list(entries)}")
    return entries[key]


def format_entries(title: str, entries: Sequence[str]) -> str:
    """Formats a container for printing, with one entry a line, as TorchRec does."""
    body = ",\n".join(entries).replace("\n", "\n    ")
    return f"{title}({{\n    {body}\n}})\n" if entries else f"{title}()\n"


class JaggedContainer(Container):
    """The base of `JaggedTensor` and `KeyedJaggedTensor`: values split into bags by lengths or offsets.

    Whichever of the two was not given is derived on first use and cached, until torch changes the given one
    in place. The cache is bypassed while compiling, since a graph that depended on what happened to be cached
    would be compiled again for the next batch.
    """

    _weights: Tensor | None  # [values]
    _lengths: Tensor | None  # [bags]
    _offsets: Tensor | None  # [bags + 1]
    _derived: Tensor | None = None  # whichever of the two was not given, once asked for
    _versions: tuple[int, ...] = ()  # of the given lengths and offsets, when the cache was filled

    def _check_not_cleared(self) -> None:
        """Raises `InputError` if `clear_storage` has freed the values."""
        # The mark is on the tensor, so that it also stops other containers around the same values.
        if hasattr(self._values, CLEARED) and not is_compiling() and not self._values.numel():
            raise InputError(
                f"this {type(self).__name__} was freed by clear_storage(); call that after its last use"
            )

    def _drop_stale_cache(self) -> None:
        """Drops what was computed from the lengths or offsets if they have since changed in place.

        It raises `InputError` if `clear_storage` has freed the values.
        """
        if is_compiling():
            return
        self._check_not_cleared()
        versions = (_version(self._lengths), _version(self._offsets))
        if versions != self._versions:
            if self._versions:
                self._drop_derived()
            self._versions = versions

    def _drop_derived(self) -> None:
        """Forgets all that was computed from the given lengths or offsets."""
        self._derived = None

    def __getstate__(self) -> dict[str, Any]:
        self._drop_stale_cache()
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _versions=())  # a copy's tensors count their changes afresh
        self._drop_stale_cache()

    def _tensors(self) -> dict[str, Tensor]:
        self._check_not_cleared()
        return super()._tensors()

    def values(self) -> Tensor:
        """Returns the values of all bags, end to end: `[ids]` or `[ids, ...]`."""
        self._check_not_cleared()
        return self._values

    def weights(self) -> Tensor:
        """Returns the weights, `[ids]`. Raises `InputError` if there are none."""
        self._check_not_cleared()
        if self._weights is None:
            raise InputError(f"this {type(self).__name__} has no weights")
        return self._weights

    def weights_or_none(self) -> Tensor | None:
        """Returns the weights, `[ids]`, or None."""
        self._check_not_cleared()
        return self._weights

    def lengths(self) -> Tensor:
        """Returns each bag's length, `[bags]`, computed from the offsets if need be."""
        known = self.lengths_or_none()
        return self._compute_lengths_or_offsets() if known is None else known

    def offsets(self) -> Tensor:
        """Returns where each bag starts and the last one ends, `[bags + 1]`, computed if need be."""
        known = self.offsets_or_none()
        return self._compute_lengths_or_offsets() if known is None else known

    def lengths_or_none(self) -> Tensor | None:
        """Returns the lengths if they were given or have been computed, and otherwise None."""
        self._drop_stale_cache()
        return self._lengths if self._lengths is not None or is_compiling() else self._derived

    def offsets_or_none(self) -> Tensor | None:
        """Returns the offsets if they were given or have been computed, and otherwise None."""
        self._drop_stale_cache()
        return self._offsets if self._offsets is not None or is_compiling() else self._derived

    def _compute_lengths_or_offsets(self) -> Tensor:
        """Computes and caches the offsets from the lengths, or the lengths from the offsets."""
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
        """Raises `InputError` unless the given lengths and offsets have an integer dtype."""
        for name, cuts in (("lengths", self._lengths), ("offsets", self._offsets)):
            if cuts is not None and cuts.dtype not in _INTEGERS and cuts.numel():
                raise InputError(f"{name} are {cuts.dtype}, expected integers")

    def _check_tensors(self) -> None:
        """Raises `InputError` if the tensors' shapes or dtypes disagree. It reads none of their values."""
        self._drop_stale_cache()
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

    def _lengths_match_offsets(self) -> Tensor:
        """Returns `offsets.diff() == lengths`, or an empty tensor unless both were given."""
        if self._lengths is None or self._offsets is None:
            return self.lengths().new_ones(0, dtype=torch.bool)
        return self._offsets.flatten().diff() == self._lengths.flatten()

    def _mismatch_error(self) -> InputError:
        """Returns the error for the first bag whose length and offsets disagree."""
        bag = int((~self._lengths_match_offsets()).nonzero()[0])
        start, end = self.offsets().flatten()[bag : bag + 2].tolist()
        return InputError(
            f"bag {bag} has length {int(self.lengths().flatten()[bag])} but offsets {start} to {end}, "
            "expected lengths and offsets that agree"
        )

    def _copy_tensors(self, source: JaggedContainer, non_blocking: bool, **others: Tensor | None) -> Self:
        """Copies the tensors of `source`, and the named `others`, into this container's. Returns `self`.

        If any shape differs, it raises `InputError` and copies nothing.
        """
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
        self._drop_stale_cache()
        self._drop_derived()
        return self

    def size_in_bytes(self) -> int:
        """Returns the total size of the tensors, including computed lengths or offsets."""
        self._drop_stale_cache()
        return super().size_in_bytes() + (0 if self._derived is None else self._derived.nbytes)

    def record_stream(self, stream: torch.Stream) -> None:
        """Calls `Tensor.record_stream` on every tensor, including computed lengths or offsets."""
        super().record_stream(stream)
        if self._derived is not None:
            self._derived.record_stream(stream)

    def __repr__(self) -> str:
        try:
            return super().__repr__()
        except InputError:
            return f"{type(self).__name__}(freed by clear_storage)"


def _version(tensor: Tensor | None) -> int:
    """Returns how often torch has changed a tensor in place. An inference tensor always gives 0."""
    return tensor._version if isinstance(tensor, Tensor) and not tensor.is_inference() else 0


def offsets_of(lengths: Tensor) -> Tensor:
    """Converts lengths `[..., bags]` to offsets `[..., bags + 1]`.

    int32 stays int32. Narrower types would overflow, so they become int64.
    """
    sums = lengths.cumsum(-1, dtype=torch.int32 if lengths.dtype == torch.int32 else None)
    return torch.nn.functional.pad(sums, (1, 0))


def empty_arguments(
    is_weighted: bool,
    device: torch.device | None,
    values_dtype: torch.dtype | None,
    weights_dtype: torch.dtype | None,
    lengths_dtype: torch.dtype,
) -> dict[str, Any]:
    """Returns the constructor arguments of a container with no bags."""
    return {
        "values": torch.empty(0, dtype=values_dtype, device=device),
        "weights": torch.empty(0, dtype=weights_dtype, device=device) if is_weighted else None,
        "lengths": torch.empty(0, dtype=lengths_dtype, device=device),
    }


def empty_arguments_like(container: JaggedContainer) -> dict[str, Any]:
    """Returns `empty_arguments` for the device and the dtypes of `container`."""
    weights = container.weights_or_none()
    weights_dtype = None if weights is None else weights.dtype
    return empty_arguments(
        weights is not None,
        container.device(),
        container.values().dtype,
        weights_dtype,
        container.lengths().dtype,
    )


def concatenated_arguments(parts: Sequence[JaggedContainer]) -> dict[str, Any]:
    """Returns the constructor arguments of a container with the bags of all `parts`, one after another."""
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
