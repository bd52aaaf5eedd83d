"""Converts between bags that lie end to end and padded rows of one length."""

import math
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from distembed._torch import is_eager_cpu_tensor
from distembed.errors import InputError
from distembed_kernels.registry import backend

_LARGE = 2**16  # items


def all_true(conditions: Tensor, message: str) -> bool:
    """Returns whether all `conditions` are true.

    On an accelerator or while compiling, it always returns True, and asserts them on the device with
    `message`.
    """
    if conditions.is_cpu and not is_compiling():
        return bool(conditions.all())
    torch._assert_async(conditions.all(), message)
    return True


def checked_offsets(offsets: Tensor, num_values: int) -> Tensor:
    """Returns the offsets as int64. Raises `InputError` unless they are sorted and in `[0, num_values]`."""
    if offsets.dim() != 1:
        raise InputError(f"offsets have shape {tuple(offsets.shape)}, expected one dimension")
    offsets = offsets.long()
    if is_eager_cpu_tensor(offsets):  # NumPy's small operations cost a fifth of torch's
        found = offsets.numpy()
        if len(found) and found[0] >= 0 and found[-1] <= num_values and (found[1:] >= found[:-1]).all():
            return offsets
    steps = offsets.diff(prepend=offsets.new_zeros(1), append=offsets.new_full((1,), num_values))
    if not all_true(steps >= 0, "a bag has a negative length or lies outside the values"):
        at = min(int((steps < 0).nonzero()[0]), len(offsets) - 1)
        raise InputError(
            f"offset {at} is {int(offsets[at])}, expected offsets that rise from 0 "
            f"to at most {num_values}, the number of values"
        )
    return offsets


def pad(values: Tensor, offsets: Tensor, width: int | None, padding: float) -> Tensor:
    """Cuts or pads each bag of `values` to `width`, or to the longest if None: `[bags, width, ...]`.

    `offsets` must come from `checked_offsets`.
    """
    if width is None and is_eager_cpu_tensor(offsets):
        width = int(np.diff(offsets.numpy()).max(initial=0))
    elif width is None:
        width = cast(int, torch.cat([offsets.diff(), offsets.new_zeros(1)]).max().item())
        torch._check(width >= 0)
    elif width < 0:
        raise InputError(f"desired_length is {width}, expected 0 or more")
    if (
        is_eager_cpu_tensor(values)
        and _is_large(values, offsets, width)
        and backend(values.device) == "numba"
    ):
        needs_grad = values.requires_grad and torch.is_grad_enabled()
        return (_PadOnHost.apply if needs_grad else _pad_on_host)(values, offsets, width, padding)
    positions = _source_positions(offsets, width, values.shape[0])
    padded = torch.cat([values, values.new_full((1, *values.shape[1:]), padding)])
    return padded.index_select(0, positions.flatten()).view(*positions.shape, *values.shape[1:])


def _is_large(values: Tensor, offsets: Tensor, width: int) -> bool:
    """Whether the offsets are on the CPU, and the padded result is large enough to load Numba for."""
    return (offsets.numel() - 1) * width * math.prod(values.shape[1:]) >= _LARGE and offsets.is_cpu


def _pad_on_host(values: Tensor, offsets: Tensor, width: int, padding: float) -> Tensor:
    """`pad` with a Numba kernel. Torch's ops need a copy of the values, and take three times as long."""
    from distembed_kernels.host.padding import pad_bags

    filler = values.new_full((width, *values.shape[1:]), padding)
    return pad_bags(values.resolve_conj().resolve_neg().contiguous(), offsets.contiguous(), filler)


class _PadOnHost(torch.autograd.Function):
    """`_pad_on_host` with a gradient."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, offsets: Tensor, width: int, padding: float) -> Tensor:
        ctx.offsets, ctx.count = offsets.clone(), len(values)
        return _pad_on_host(values, offsets, width, padding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return unpad(grad, ctx.offsets, ctx.count), None, None, None


def unpad(dense: Tensor, offsets: Tensor, num_values: int | None) -> Tensor:
    """Turns padded `[bags, width, ...]` into jagged `[num_values, ...]`. None means `offsets[-1]`."""
    if offsets.is_floating_point() or offsets.dtype == torch.bool:
        raise InputError(f"offsets are {offsets.dtype}, expected integers")
    if num_values is None:
        num_values = cast(int, offsets[-1].clamp(min=0).item())
        torch._check(num_values >= 0)
    positions = _source_positions(checked_offsets(offsets, num_values), dense.shape[1], num_values)
    values = dense.new_zeros(num_values + 1, *dense.shape[2:])
    return values.index_copy_(0, positions.flatten(), dense.flatten(0, 1))[:num_values]


def _source_positions(offsets: Tensor, width: int, num_values: int) -> Tensor:
    """Returns `[bags, width]`: each padded cell's index in the values, or `num_values` for padding."""
    positions = offsets[:-1, None] + torch.arange(width, device=offsets.device)
    return positions.where(positions < offsets[1:, None], num_values)
