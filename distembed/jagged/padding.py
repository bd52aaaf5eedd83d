"""Bags laid end to end, to and from rows of one length."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from distembed.errors import InputError


def holds(conditions: Tensor, otherwise: str) -> bool:
    """Whether all are true. Where looking would stall a GPU or break a graph, the device asserts it."""
    if conditions.is_cpu and not is_compiling():
        return bool(conditions.all())
    torch._assert_async(conditions.all(), otherwise)
    return True


def checked_offsets(offsets: Tensor, count: int) -> Tensor:
    """As int64, if they cut bags from `count` values."""
    if offsets.dim() != 1:
        raise InputError(f"offsets have shape {tuple(offsets.shape)}, expected one dimension")
    offsets = offsets.long()
    steps = offsets.diff(prepend=offsets.new_zeros(1), append=offsets.new_full((1,), count))
    if not holds(steps >= 0, "a bag has a negative length or lies outside the values"):
        at = min(int((steps < 0).nonzero()[0]), len(offsets) - 1)
        raise InputError(
            f"offset {at} is {int(offsets[at])}, expected offsets that rise from 0 "
            f"to at most {count}, the number of values"
        )
    return offsets


def pad(values: Tensor, offsets: Tensor, width: Any, padding: float) -> Tensor:
    """[values, ...] → [bags, width, ...], by default as wide as the longest bag. `offsets` are checked."""
    if width is None:
        width = torch.cat([offsets.diff(), offsets.new_zeros(1)]).max().item()
        torch._check(width >= 0)
    elif width < 0:
        raise InputError(f"desired_length is {width}, expected 0 or more")
    places = _places(offsets, width, values.shape[0])
    padded = torch.cat([values, values.new_full((1, *values.shape[1:]), padding)])
    return padded.index_select(0, places.flatten()).view(*places.shape, *values.shape[1:])


def unpad(dense: Tensor, offsets: Tensor, count: Any) -> Tensor:
    """[bags, width, ...] → [count, ...], by default up to the last offset."""
    if offsets.is_floating_point() or offsets.dtype == torch.bool:
        raise InputError(f"offsets are {offsets.dtype}, expected integers")
    if count is None:
        count = offsets[-1].clamp(min=0).item()
        torch._check(count >= 0)
    places = _places(checked_offsets(offsets, count), dense.shape[1], count)
    values = dense.new_zeros(count + 1, *dense.shape[2:])
    return values.index_copy_(0, places.flatten(), dense.flatten(0, 1))[:count]


def _places(offsets: Tensor, width: int, count: int) -> Tensor:
    """[bags, width]: each cell's position among `count` values, or `count` for padding."""
    places = offsets[:-1, None] + torch.arange(width, device=offsets.device)
    return places.where(places < offsets[1:, None], count)
