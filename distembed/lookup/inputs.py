"""`Inputs`, the tensors of a batch as the user gave it, and the checks that say what is wrong with one."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, cast

import torch
from torch import Tensor

from distembed._torch import pytree, version_of
from distembed.errors import InputError
from distembed.jagged import KeyedJaggedTensor, is_batch
from distembed.lookup.spec import Spec

_SAME_FOR_ANY_SIZE = frozenset(["device", "dtype", "is_cpu", "is_cuda", "is_meta", "ndim", "requires_grad"])
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
# Put in place of an id that has no position weight, so that it is refused as a bad id is: on all ranks, and
# with no wait for the device.
PAST_POSITION_WEIGHTS = -1_999_999_973


class Inputs(NamedTuple):
    """The contents of a `KeyedJaggedTensor`, ours or TorchRec's, not yet checked."""

    keys: tuple[str, ...]
    values: Tensor
    lengths: Tensor | None
    offsets: Tensor | None
    weights: Tensor | None  # only for a weighted collection
    strides: tuple[int, ...] | None  # bags per key, where the batch states them
    inverse_keys: tuple[str, ...]
    inverse: Tensor | None  # [inverse keys, samples]
    ids_per_key: tuple[int, ...] | None = None  # a hint, noted while the lengths were on the host
    padded: bool = False  # `values` and `weights` may go on past the last bag, as `capture` leaves them
    checked: bool = False  # `capture` checks the contents before each replay

    @property
    def lengths_or_offsets(self) -> Tensor:
        return cast(Tensor, self.offsets if self.lengths is None else self.lengths)

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.values, self.lengths, self.offsets, self.weights, self.inverse

    @classmethod
    def of(cls, features: Any, weighted: bool) -> "Inputs":
        """Reads a `KeyedJaggedTensor`, ours or TorchRec's. Its weights are kept only if `weighted`."""
        if type(features) is KeyedJaggedTensor and (contents := features._fast_path_contents()) is not None:
            keys, values, lengths, offsets, weights, hint = contents
            return cls(keys, values, lengths, offsets, weights if weighted else None, None, (), None, hint)
        if isinstance(features, Inputs):
            return features
        if not is_batch(features):
            raise InputError(f"the batch is a {type(features).__name__}, expected a KeyedJaggedTensor")
        keys, hint = tuple(features.keys()), None
        if isinstance(features, KeyedJaggedTensor):
            (lengths, offsets, stride), hint = (features._given_sizes(), features._ids_per_key_hint)
        else:  # TorchRec's
            lengths, offsets, stride = features.lengths_or_none(), features.offsets_or_none(), None
        strides = None if stride is None else (stride,) * len(keys)
        if features.variable_stride_per_key():
            strides = tuple(features.stride_per_key())
        inverse_keys, inverse = features.inverse_indices_or_none() or ((), None)
        weights = features.weights_or_none() if weighted else None
        return cls(
            keys, features.values(), lengths, offsets, weights, strides, tuple(inverse_keys), inverse, hint
        )


class StaticIds(Tensor):
    """A CUDA graph's input buffer for a batch's ids or weights, which records how it is used (see `capture`).

    The buffer may be padded past the last bag. Lookups ignore the padding, but other code would read it as
    data. So any other use sets `use.used_elsewhere`, and `capture` then does not pad.
    """

    plain: Tensor
    use: "StaticUse"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, StaticIds)]
        plain_args, plain_kwargs = pytree.tree_map_only(
            StaticIds, lambda each: each.plain, (args, kwargs or {})
        )
        result = func(*plain_args, **plain_kwargs)
        if func is Tensor.to and result is plain_args[0]:  # it is on that device already
            return args[0]
        if getattr(getattr(func, "__self__", None), "__name__", "") not in _SAME_FOR_ANY_SIZE:
            for each in found:
                each.use.used_elsewhere = True
        return result

    def unwrap(self, inputs: Inputs, lookup: Any) -> Inputs:
        """Returns `inputs` with plain tensors in place of `StaticIds`.

        If the captured function has not altered the batch, `lookup` is recorded in `use`, so that `capture`
        checks later batches for it, and the result is marked as `checked`.
        """
        use, plain = self.use, pytree.tree_map_only(StaticIds, lambda each: each.plain, inputs)
        is_whole = inputs.keys == use.keys and inputs.lengths is use.lengths and inputs.offsets is use.offsets
        if not is_whole or not isinstance(inputs.weights, StaticIds | None):
            use.used_elsewhere = True
        if not is_whole or version_of(self.plain) != use.version:
            return plain
        use.lookups[lookup] = None
        return plain._replace(padded=use.padded, checked=True)


@dataclass
class StaticUse:
    """Records how a captured function has used one `KeyedJaggedTensor` of its batch."""

    keys: tuple[str, ...]
    lengths: Tensor | None
    offsets: Tensor | None
    version: int  # of the ids, when the function was called
    padded: bool
    used_elsewhere: bool = False  # something other than a lookup has read the ids or weights
    lookups: dict[Any, None] = field(default_factory=dict)  # the lookups that have read it unchanged


def copy_batch(features: Any, copy: Callable[[Tensor], Tensor]) -> Any:
    """Rebuilds a `KeyedJaggedTensor`, ours or TorchRec's, with `copy` applied to each of its tensors."""
    if isinstance(features, KeyedJaggedTensor):
        return features._move_and_count_ids(copy)
    names, inverse = features.inverse_indices_or_none() or ([], None)
    weights, lengths, offsets, inverse = (
        None if tensor is None else copy(tensor)
        for tensor in (
            features.weights_or_none(),
            features.lengths_or_none(),
            features.offsets_or_none(),
            inverse,
        )
    )
    variable = features.variable_stride_per_key()
    return type(features)(
        keys=features.keys(),
        values=copy(features.values()),
        weights=weights,
        lengths=lengths,
        offsets=offsets,
        stride=None if variable else features.stride(),
        stride_per_key_per_rank=features.stride_per_key_per_rank() if variable else None,
        length_per_key=features.length_per_key_or_none(),
        inverse_indices=None if inverse is None else (names, inverse),
    )


def feature_key_positions(spec: Spec, keys: Sequence[str], source: str = "the batch") -> list[int]:
    """Returns each feature's position in `keys`. Raises `InputError` for a missing or repeated key."""
    found = {key: position for position, key in enumerate(keys)}
    if len(found) < len(keys):
        key, count = Counter(keys).most_common(1)[0]
        raise InputError(f"key {key!r} appears {count} times in {source}, expected once")
    for feature in spec.features:
        if feature.key not in found:
            raise InputError(
                f"feature {feature.key!r} of table {spec.tables[feature.table]!r} is missing from {source}, "
                f"whose keys are {list(keys)}"
            )
    return [found[feature.key] for feature in spec.features]


def check_shapes(spec: Spec, inputs: Inputs, device: torch.device) -> int:
    """Returns the batch's number of bags. Raises `InputError` for a wrong dtype, shape or device."""
    ids = _checked_length("ids", inputs.values, 1, device)
    if inputs.lengths is not None:
        bags = _checked_length("lengths", inputs.lengths, 1, device)
        if inputs.offsets is not None and _checked_length("offsets", inputs.offsets, 1, device) != bags + 1:
            raise InputError(f"{len(inputs.offsets)} offsets for {bags} lengths, expected one more")
    else:
        bags = _checked_length("offsets", inputs.offsets, 1, device) - 1
    if spec.weighted:
        if inputs.weights is None:
            raise InputError("the collection is weighted, but the batch has no weights")
        if _checked_length("weights", inputs.weights, 1, device) != ids:
            raise InputError(f"{len(inputs.weights)} weights for {ids} ids, expected one each")
    if inputs.inverse is not None:
        count = _checked_length("inverse_indices", inputs.inverse, 2, device)
        if count != len(inputs.inverse_keys):
            raise InputError(f"inverse_indices has {count} rows for {len(inputs.inverse_keys)} keys")
    return bags


def bags_per_key(inputs: Inputs, num_bags: int) -> tuple[int, ...]:
    """Returns each key's batch size. Raises `InputError` unless the sizes add up to `num_bags`."""
    keys = len(inputs.keys)
    if inputs.strides is None:
        if num_bags < 0 or num_bags % (keys or 1):
            raise InputError(f"{num_bags} bags for {keys} keys, expected the same number for each key")
        return (num_bags // (keys or 1),) * keys
    if len(inputs.strides) != keys or min(inputs.strides, default=0) < 0 or sum(inputs.strides) != num_bags:
        raise InputError(
            f"stride or stride_per_key_per_rank gives batch sizes {list(inputs.strides)}, "
            f"expected {keys} sizes that add up to the {num_bags} bags"
        )
    return inputs.strides


def _checked_length(name: str, tensor: object, dims: int, device: torch.device) -> int:
    """Returns a tensor's length. Raises `InputError` for a wrong `dims`, dtype or device, or freed memory."""
    if not isinstance(tensor, Tensor):
        raise InputError(f"{name} are a {type(tensor).__name__}, expected a tensor")
    if tensor.ndim != dims or tensor.layout != torch.strided:
        raise InputError(f"{name} have shape {tuple(tensor.shape)}, expected a dense {dims}-D tensor")
    has_valid_dtype = tensor.is_floating_point() if name == "weights" else tensor.dtype in _INTEGERS
    if not has_valid_dtype and tensor.numel():  # `torch.tensor([])` is float
        raise InputError(
            f"{name} are {tensor.dtype}, expected {'floats' if name == 'weights' else 'integers'}"
        )
    if tensor.device != device:
        raise InputError(f"{name} are on {tensor.device}, but the tables are on {device}")
    size = tensor.nbytes if tensor.is_contiguous() else _spanned_bytes(tensor)
    if size and tensor.storage_offset() * tensor.itemsize + size > tensor.untyped_storage().nbytes():
        raise InputError(
            f"the memory of the {name} has been freed; call clear_storage() after the batch's last use"
        )
    return tensor.shape[0]


def _spanned_bytes(tensor: Tensor) -> int:
    """Returns the number of bytes from a tensor's first item to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def raise_input_error(spec: Spec, inputs: Inputs, skip_bad_ids: bool = False) -> NoReturn:
    """Searches a batch for its first bad length, offset or id, and raises an `InputError` that names it.

    It is slow, so it is called only after a kernel has reported a fault.
    """
    strides, count = (
        bags_per_key(inputs, check_shapes(spec, inputs, inputs.values.device)),
        len(inputs.values),
    )
    lengths = inputs.lengths_or_offsets.long().diff() if inputs.lengths is None else inputs.lengths.long()
    if inputs.offsets is not None:
        if inputs.offsets[0] != 0:
            raise InputError(f"offsets start at {int(inputs.offsets[0])}, expected 0")
        if (differing := (inputs.offsets.long().diff() != lengths).nonzero()).numel():
            raise InputError(f"the lengths and the offsets disagree on bag {int(differing[0])}")
    lengths_by_key = lengths.split_with_sizes(strides)
    for key, part in zip(inputs.keys, lengths_by_key, strict=True):
        if (bad := _out_of_range(part, count + 1)).any():
            bag = int(bad.nonzero()[0])
            raise InputError(
                f"feature {key!r}: bag {bag} has length {int(part[bag])}, expected 0 to {count}, the id count"
            )
    if inputs.padded and lengths.sum() <= count:
        count = int(lengths.sum())
    if lengths.sum() != count:
        raise InputError(f"the bags' lengths add up to {int(lengths.sum())}, but there are {count} ids")

    ids_by_key = inputs.values[:count].long().split_with_sizes([int(part.sum()) for part in lengths_by_key])
    for (key, table, _), position in zip(
        spec.features, feature_key_positions(spec, inputs.keys), strict=True
    ):
        if inputs.inverse is not None:
            inverse = inputs.inverse[inputs.inverse_keys.index(key)].long()
            if (bad := _out_of_range(inverse, strides[position])).any():
                raise InputError(
                    f"feature {key!r}: inverse index {int(inverse[bad][0])} names none of "
                    f"its {strides[position]} bags"
                )
        ids, rows = ids_by_key[position], spec.rows[table]
        bad = _out_of_range(ids, rows)
        if bad.any() and not skip_bad_ids and not spec.is_dynamic(table):
            if spec.weighted and ids[bad][0] == PAST_POSITION_WEIGHTS:
                _raise_bag_too_long(key, ids, lengths_by_key[position])
            raise InputError(
                f"feature {key!r}: id {int(ids[bad][0])} is out of range for table {spec.tables[table]!r}, "
                f"expected 0 <= id < {rows}"
            )
    raise InputError("the batch held a bad id or length, but has been overwritten since it was passed in")


def _raise_bag_too_long(key: str, ids: Tensor, lengths: Tensor) -> NoReturn:
    """Raises `InputError` for the first bag that has more ids than there are position weights."""
    first, ends = int((ids == PAST_POSITION_WEIGHTS).nonzero()[0]), lengths.cumsum(0)
    bag = int((ends <= first).sum())
    raise InputError(
        f"feature {key!r}: bag {bag} has {int(lengths[bag])} ids, expected at most "
        f"{first - int(ends[bag] - lengths[bag])}, the number of its position weights"
    )


def _out_of_range(values: Tensor, limit: int) -> Tensor:
    """Returns a mask of the values that are not in `range(limit)`."""
    return (values < 0) | (values >= limit)
