"""A batch as the user gave it, and the checks that find what is wrong with it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from distembed.engine.spec import Spec
from distembed.errors import InputError
from distembed.jagged import is_batch

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Inputs(NamedTuple):
    """The contents of a `KeyedJaggedTensor`, ours or TorchRec's, not yet checked."""

    keys: tuple[str, ...]
    values: Tensor
    lengths: Tensor | None
    offsets: Tensor | None  # only where there are no lengths
    weights: Tensor | None  # only for a weighted collection
    strides: tuple[int, ...] | None  # bags per key, in a variable batch
    inverse_keys: tuple[str, ...]
    inverse: Tensor | None  # [inverse keys, samples]

    @property
    def cuts(self) -> Tensor:
        """The lengths, or else the offsets."""
        return cast(Tensor, self.offsets if self.lengths is None else self.lengths)

    @classmethod
    def of(cls, features: Any, weighted: bool) -> "Inputs":
        if isinstance(features, Inputs):
            return features
        if not is_batch(features):
            raise InputError(f"the batch is a {type(features).__name__}, expected a KeyedJaggedTensor")
        lengths = features.lengths_or_none()
        inverse_keys, inverse = features.inverse_indices_or_none() or ((), None)
        return cls(
            tuple(features.keys()),
            features.values(),
            lengths,
            features.offsets_or_none() if lengths is None else None,
            features.weights_or_none() if weighted else None,
            tuple(features.stride_per_key()) if features.variable_stride_per_key() else None,
            tuple(inverse_keys),
            inverse,
        )


def positions(spec: Spec, keys: Sequence[str], where: str = "the batch") -> list[int]:
    """Where each feature's key stands among `keys`."""
    found = {key: position for position, key in enumerate(keys)}
    if len(found) < len(keys):
        key, count = Counter(keys).most_common(1)[0]
        raise InputError(f"key {key!r} appears {count} times in {where}, expected once")
    for feature in spec.features:
        if feature.key not in found:
            raise InputError(
                f"feature {feature.key!r} of table {spec.tables[feature.table]!r} is missing from {where}, "
                f"whose keys are {list(keys)}"
            )
    return [found[feature.key] for feature in spec.features]


def check_form(spec: Spec, inputs: Inputs, device: torch.device) -> tuple[int, ...]:
    """Checks all that does not need the tensors' contents, and returns the number of bags per key."""
    _check_tensor("ids", inputs.values, 1, device)
    if inputs.lengths is not None:
        bags = len(_check_tensor("lengths", inputs.lengths, 1, device))
    else:
        bags = len(_check_tensor("offsets", inputs.offsets, 1, device)) - 1
    if spec.weighted:
        if inputs.weights is None:
            raise InputError("the collection is weighted, but the batch has no weights")
        if len(_check_tensor("weights", inputs.weights, 1, device)) != len(inputs.values):
            raise InputError(f"{len(inputs.weights)} weights for {len(inputs.values)} ids, expected one each")
    if inputs.inverse is not None:
        count = len(_check_tensor("inverse_indices", inputs.inverse, 2, device))
        if count != len(inputs.inverse_keys):
            raise InputError(f"inverse_indices has {count} rows for {len(inputs.inverse_keys)} keys")
    keys = len(inputs.keys)
    if inputs.strides is None:
        if bags < 0 or bags % max(keys, 1):
            raise InputError(f"{bags} bags for {keys} keys, expected the same number for each key")
        return (bags // max(keys, 1),) * keys
    if len(inputs.strides) != keys or min(inputs.strides, default=0) < 0 or sum(inputs.strides) != bags:
        raise InputError(
            f"stride_per_key_per_rank gives batch sizes {list(inputs.strides)}, "
            f"expected {keys} sizes that add up to the {bags} bags"
        )
    return inputs.strides


def _check_tensor(name: str, tensor: Any, dims: int, device: torch.device) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise InputError(f"{name} are a {type(tensor).__name__}, expected a tensor")
    if tensor.dim() != dims or tensor.layout != torch.strided:
        raise InputError(f"{name} have shape {tuple(tensor.shape)}, expected a dense {dims}-D tensor")
    suits = tensor.is_floating_point() if name == "weights" else tensor.dtype in _INTEGERS
    if not suits and tensor.numel():  # `torch.tensor([])` is float
        raise InputError(
            f"{name} are {tensor.dtype}, expected {'floats' if name == 'weights' else 'integers'}"
        )
    if tensor.device != device:
        raise InputError(f"{name} are on {tensor.device}, but the tables are on {device}")
    return tensor


def check_contents(spec: Spec, inputs: Inputs, skip_bad_ids: bool = False) -> int:
    """Names the first fault, or returns the number of ids skipped. Slow: for after a kernel has seen one."""
    strides, count = check_form(spec, inputs, inputs.values.device), len(inputs.values)
    if inputs.lengths is not None:
        lengths = inputs.lengths.long()
    else:
        lengths = inputs.cuts.long().diff()
        if inputs.cuts[0] != 0:
            raise InputError(f"offsets start at {int(inputs.cuts[0])}, expected 0")
    lengths_by_key = lengths.split_with_sizes(strides)
    for key, part in zip(inputs.keys, lengths_by_key, strict=True):
        if (bad := _outside(part, count + 1)).any():
            bag = int(bad.nonzero()[0])
            raise InputError(
                f"feature {key!r}: bag {bag} has length {int(part[bag])}, expected 0 to {count}, the id count"
            )
    if lengths.sum() != count:
        raise InputError(f"the bags' lengths add up to {int(lengths.sum())}, but there are {count} ids")

    ids_by_key = inputs.values.long().split_with_sizes([int(part.sum()) for part in lengths_by_key])
    skipped = 0
    for (key, table, _), position in zip(spec.features, positions(spec, inputs.keys), strict=True):
        if inputs.inverse is not None:
            inverse = inputs.inverse[inputs.inverse_keys.index(key)].long()
            if (bad := _outside(inverse, strides[position])).any():
                raise InputError(
                    f"feature {key!r}: inverse index {int(inverse[bad][0])} names none of "
                    f"its {strides[position]} bags"
                )
        ids, rows = ids_by_key[position], spec.rows[table]
        bad = _outside(ids, rows)
        if bad.any() and not skip_bad_ids:
            raise InputError(
                f"feature {key!r}: id {int(ids[bad][0])} is out of range for table {spec.tables[table]!r}, "
                f"expected 0 <= id < {rows}"
            )
        skipped += int(bad.sum())
    return skipped


def _outside(values: Tensor, limit: int) -> Tensor:
    return (values < 0) | (values >= limit)
