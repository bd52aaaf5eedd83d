"""A weighted collection whose weights are learned for each position in a feature's bags."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from distembed.errors import InputError
from distembed.jagged import KeyedJaggedTensor, KeyedTensor
from distembed.lookup.inputs import PAST_POSITION_WEIGHTS, Inputs, bags_per_key, copy_batch
from distembed_kernels.memory import to_device


class PositionWeightedCollection(nn.Module):
    """Stands in for TorchRec's `FeatureProcessedEmbeddingBagCollection`, with its call and `state_dict` keys.

    The position weights are dense parameters. They replace any weights that a batch has, and a feature
    without them has weights of 1.
    """

    def __init__(self, collection: nn.Module, weights: Mapping[str, nn.Parameter], by_module: bool) -> None:
        """`weights` has each feature's position weights.

        With `by_module` each is held by a module of its own, and otherwise all by a `ParameterDict`. These
        are TorchRec's two layouts.
        """
        super().__init__()
        self._embedding_bag_collection = collection
        processors: Any = nn.ModuleDict() if by_module else nn.Module()
        self._feature_processors = processors
        if by_module:
            for key, weight in weights.items():
                processors[key] = nn.Module()
                processors[key].position_weight = weight
        else:
            processors.position_weights = nn.ParameterDict(list(weights.items()))

    def _position_weights(self) -> dict[str, Tensor]:
        """Returns each feature's position weights, by key."""
        if isinstance(processors := self._feature_processors, nn.ModuleDict):
            return {key: module.position_weight for key, module in processors.items()}  # type: ignore[misc]
        return dict(processors.position_weights.items())

    def reset_parameters(self) -> None:
        for weight in self._position_weights().values():
            nn.init.ones_(weight)

    def is_weighted(self) -> bool:
        return True

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        return self._embedding_bag_collection(_with_position_weights(features, self._position_weights()))


def _with_position_weights(features: Any, position_weights: Mapping[str, Tensor]) -> Any:
    """Returns the batch with each id weighted by its position in its bag.

    An id past the last position becomes `PAST_POSITION_WEIGHTS`. That, or a malformed batch, is left for the
    lookup to raise on all ranks together.
    """
    try:
        inputs = Inputs.of(features, weighted=False)
    except InputError:
        return features
    given = inputs.values, inputs.lengths_or_offsets
    if not all(
        isinstance(each, Tensor) and each.ndim == 1 and each.device == given[0].device for each in given
    ):
        return inputs._replace(weights=inputs.values)
    device = next((each.device for each in position_weights.values()), inputs.values.device)
    if inputs.values.is_cpu and device.type != "cpu":
        inputs = Inputs.of(copy_batch(features, partial(to_device, device=device)), weighted=False)
    ids, cuts = inputs.values, inputs.lengths_or_offsets.long()
    offsets = cuts if inputs.lengths is None else torch.cat([cuts.new_zeros(1), cuts.cumsum(0)])
    try:
        strides = bags_per_key(inputs, offsets.shape[0] - 1)
    except InputError:
        return inputs._replace(weights=torch.ones_like(ids, dtype=torch.float32))
    weights, too_far = _gather_position_weights(
        [position_weights.get(key) for key in inputs.keys], strides, offsets, ids
    )
    if not ids.is_floating_point():
        ids = (ids if ids.itemsize >= 4 else ids.int()).masked_fill(too_far, PAST_POSITION_WEIGHTS)
    variable = features.variable_stride_per_key()
    return KeyedJaggedTensor(
        list(inputs.keys),
        ids,
        weights,
        inputs.lengths,
        inputs.offsets,
        stride_per_key_per_rank=[[stride] for stride in strides] if variable else None,
        inverse_indices=None if inputs.inverse is None else (list(inputs.inverse_keys), inputs.inverse),
    )


def _gather_position_weights(
    weights_per_key: Sequence[Tensor | None], batch_sizes: Sequence[int], offsets: Tensor, ids: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns each id's weight `[ids]`, and a bool `[ids]` that is true past its key's last position.

    A key with no weights gets ones. Nothing waits for the device, and bad offsets cannot index out of bounds.
    """
    count, device = ids.shape[0], ids.device
    learned = [each for each in weights_per_key if each is not None]
    table = torch.cat([*learned, torch.ones(1, device=device)])
    one, indices = table.shape[0] - 1, torch.arange(table.shape[0], device=device)

    # Where each bag's weights start and end in `table`. A last bag takes any ids past the last offset.
    firsts, lasts, start = [], [], 0
    for weights, stride in zip((*weights_per_key, None), (*batch_sizes, 1), strict=True):
        first, size = (one, 1) if weights is None else (start, weights.shape[0])
        firsts.append(indices[first].expand(stride))
        lasts.append(indices[first + size - 1].expand(stride))
        start += 0 if weights is None else size

    ends = offsets[1:].clamp(0, count)
    bags = offsets.new_zeros(count + 1).scatter_add(0, ends, torch.ones_like(ends)).cumsum(0)[:count]
    wanted = torch.arange(count, device=device) + (torch.cat(firsts) - offsets).gather(0, bags)
    last = torch.cat(lasts).gather(0, bags)
    return table.gather(0, torch.minimum(wanted, last).clamp(min=0)), (wanted > last) & (last != one)
