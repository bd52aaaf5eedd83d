"""Bags laid end to end, to and from rows of one length."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from distembed._torch import runs_directly
from distembed.errors import InputError
from distembed_kernels.registry import backend

_LARGE = 2**16  # items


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
    if runs_directly(offsets):  # NumPy's small operations cost a fifth of torch's
        found = offsets.numpy()
        if len(found) and found[0] >= 0 and found[-1] <= count and (found[1:] >= found[:-1]).all():
            return offsets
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
    if width is None and runs_directly(offsets):
        width = int(np.diff(offsets.numpy()).max(initial=0))
    elif width is None:
        width = torch.cat([offsets.diff(), offsets.new_zeros(1)]).max().item()
        torch._check(width >= 0)
    elif width < 0:
        raise InputError(f"desired_length is {width}, expected 0 or more")
    if runs_directly(values) and _is_large(values, offsets, width) and backend(values.device) == "numba":
        learns = values.requires_grad and torch.is_grad_enabled()
        return (_PadOnHost.apply if learns else _pad_on_host)(values, offsets, width, padding)
    places = _places(offsets, width, values.shape[0])
    padded = torch.cat([values, values.new_full((1, *values.shape[1:]), padding)])
    return padded.index_select(0, places.flatten()).view(*places.shape, *values.shape[1:])


def _is_large(values: Tensor, offsets: Tensor, width: int) -> bool:
    """Whether the padded result is worth loading Numba for."""
    return (offsets.numel() - 1) * width * math.prod(values.shape[1:]) >= _LARGE and offsets.is_cpu


def _pad_on_host(values: Tensor, offsets: Tensor, width: int, padding: float) -> Tensor:
    """Torch's own ops need a copy of the values and an index per cell, and take three times as long."""
    from distembed_kernels.host.padding import pad_bags

    filler = values.new_full((width, *values.shape[1:]), padding)
    return pad_bags(values.resolve_conj().resolve_neg().contiguous(), offsets.contiguous(), filler)


class _PadOnHost(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, offsets: Tensor, width: int, padding: float) -> Tensor:
        ctx.offsets, ctx.count = offsets.clone(), len(values)
        return _pad_on_host(values, offsets, width, padding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return unpad(grad, ctx.offsets, ctx.count), None, None, None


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
