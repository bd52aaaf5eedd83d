"""Converts calls of `nn.Embedding` and `nn.EmbeddingBag` to batches of one key, and their rows back.

Every size follows from the arguments' shapes, so nothing here waits for a device.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from distembed._torch import view_as_new
from distembed.errors import InputError
from distembed.jagged import KeyedJaggedTensor
from distembed.tables import PoolingType, TableConfig


class TorchCall(NamedTuple):
    """A torch embedding module's arguments as a one-key batch, and what is needed to shape its result."""

    batch: KeyedJaggedTensor
    shape: tuple[int, ...]  # of the result
    padding: Tensor | None = None  # [ids, 1] true where a row must get no gradient
    padding_is_zero: bool = False  # such a row also reads as zero
    bag_sizes: Tensor | None = None  # [bags, 1] the ids other than padding, for a mean

    def to_result(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """Turns the lookup's `rows` into what the torch module returns, in `shape` and `dtype`.

        It divides the sums of a mean by `bag_sizes`, and keeps the gradient from the rows of `padding`.
        """
        width, padding = self.shape[-1], self.padding
        if self.bag_sizes is not None:
            rows = rows.view(-1, width) / self.bag_sizes
        elif padding is not None and self.padding_is_zero:
            rows = rows.view(-1, width).masked_fill(padding, 0)
        elif padding is not None and rows.requires_grad:
            if torch.compiler.is_compiling():
                rows = torch.where(padding, rows.view(-1, width).detach(), rows.view(-1, width))
            else:  # a hook spares the forward a pass over the rows
                rows.register_hook(lambda grad: _zero_padding_rows(grad, padding, width))
        return view_as_new(rows if rows.dtype == dtype else rows.to(dtype), self.shape)


def _zero_padding_rows(grad: Tensor | None, padding: Tensor, width: int) -> Tensor | None:
    """Returns `grad` with zeros in the rows where `padding` `[ids, 1]` is true."""
    return None if grad is None else grad.reshape(-1, width).masked_fill(padding, 0).view(grad.shape)


def embedding_call(config: TableConfig, padding_idx: int | None, ids: Tensor) -> TorchCall:
    """Converts the `ids` given to an `nn.Embedding`, of any shape, to a batch with a single bag."""
    values = _checked_tensor(config, "the ids", ids).reshape(-1)
    lengths = torch.full((1,), values.shape[0], dtype=torch.int64, device=values.device)
    return TorchCall(
        KeyedJaggedTensor(config.feature_names, values, lengths=lengths),
        (*ids.shape, config.embedding_dim),
        None
        if padding_idx is None
        else (_widen_for_comparison(values, padding_idx) == padding_idx).unsqueeze(1),
        padding_is_zero=config.dynamic is not None,
    )


def bags_are_weighted(mode: str, padding_idx: int | None) -> bool:
    """Whether an `nn.EmbeddingBag` with these settings needs a weighted lookup.

    With mode "sum" any call may pass `per_sample_weights`, and padding is left out by a weight of zero.
    """
    return mode == "sum" or padding_idx is not None


def pooling_of(mode: str, padding_idx: int | None) -> PoolingType:
    """Returns the pooling type that an `nn.EmbeddingBag` with these settings is looked up with.

    A mean with padding is looked up as a sum, and then divided by the number of ids that are not padding.
    """
    return PoolingType.MEAN if mode == "mean" and padding_idx is None else PoolingType.SUM


def bag_call(
    config: TableConfig, module: nn.EmbeddingBag, ids: Tensor, offsets: Tensor | None, weights: Tensor | None
) -> TorchCall:
    """Converts the arguments of an `nn.EmbeddingBag` to a batch. Raises `InputError` for wrong shapes."""
    values = _checked_tensor(config, "the ids", ids).reshape(-1)
    if ids.dim() == 2 and offsets is None:
        offsets = torch.arange(ids.shape[0] + 1, device=ids.device) * ids.shape[1]
    elif ids.dim() != 1 or offsets is None or _checked_tensor(config, "the offsets", offsets).dim() != 1:
        raise InputError(
            f"table {config.name!r}: the ids have shape {tuple(ids.shape)}, expected 2-D ids without "
            "offsets, or 1-D ids with 1-D offsets"
        )
    elif not module.include_last_offset:
        offsets = torch.cat([offsets, offsets.new_full((1,), values.shape[0])])
    if weights is not None:
        if module.mode != "sum" or _checked_tensor(config, "per_sample_weights", weights).shape != ids.shape:
            raise InputError(f'table {config.name!r}: per_sample_weights need mode="sum" and the ids\' shape')
        weights = weights.reshape(-1)
    bag_sizes = None
    if module.padding_idx is not None:
        kept = _widen_for_comparison(values, module.padding_idx) != module.padding_idx
        weights = kept.float() if weights is None else weights * kept
        if module.mode == "mean":  # the lookup checks the offsets, which until then must only be safe
            before = torch.cat([kept.new_zeros(1), kept]).cumsum(0)[offsets.long().clamp(0, values.shape[0])]
            bag_sizes = before.diff().clamp(min=1).unsqueeze(1)
    elif weights is None and module.mode == "sum":
        weights = torch.ones(values.shape, dtype=torch.float32, device=values.device)
    batch = KeyedJaggedTensor(config.feature_names, values, weights, offsets=offsets)
    return TorchCall(batch, (offsets.shape[0] - 1, config.embedding_dim), bag_sizes=bag_sizes)


def _widen_for_comparison(ids: Tensor, padding_idx: int) -> Tensor:
    """Returns `ids`, as int64 if their dtype may not hold `padding_idx`, which would then wrap around."""
    return ids if ids.itemsize >= 4 and abs(padding_idx) < 2**31 else ids.long()


def _checked_tensor(config: TableConfig, name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor) or value.is_nested:
        found = "nested tensor" if isinstance(value, Tensor) else type(value).__name__
        raise InputError(f"table {config.name!r}: {name} are a {found}, expected a plain tensor")
    return value
