"""A language model's output layer: multiplies by the transpose of the quantised embedding in `panels`."""

from typing import Any

import torch
from torch import Tensor

from distembed_kernels.panels import Layout
from distembed_kernels.registry import define, implementation
from distembed_kernels.shared_lookup import shared_lookup


def _fake(
    packed: Tensor, x: Tensor, rows: int, width: int, bits: int, group_size: int, symmetric: bool
) -> Tensor:
    """Checks the arguments of `shared_linear`, and returns its empty output, float32 [tokens, rows]."""
    Layout(rows, width, bits, group_size, symmetric).check(packed, x)
    if x.dim() != 2 or x.shape[1] != width or not x.is_floating_point():
        raise ValueError(f"x must be floating point [tokens, {width}], found {x.dtype} {list(x.shape)}")
    return packed.new_empty(x.shape[0], rows, dtype=torch.float32)


@define(
    "shared_linear(Tensor packed, Tensor x, int rows, int width, int bits, int group_size, bool symmetric)"
    " -> Tensor",
    _fake,
)
def shared_linear(
    packed: Tensor, x: Tensor, rows: int, width: int, bits: int, group_size: int, symmetric: bool
) -> Tensor:
    """Multiplies `x` [tokens, width] by the transpose of the quantised matrix, to float32 [tokens, rows].

    `x` is not quantised, and sums are taken in float32.
    """
    layout = Layout(rows, width, bits, group_size, symmetric)
    out = _fake(packed, x, *layout)
    if len(x):
        implementation(__name__, x.device).linear(packed, x.contiguous(), layout, out)
    return out


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Saves the packed matrix, its layout and the input's dtype for the backward of `shared_linear`."""
    packed, x, *layout = inputs
    ctx.save_for_backward(packed)
    ctx.layout, ctx.dtype = Layout(*layout), x.dtype


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Returns the gradient of `shared_linear`'s input `x`. The quantised matrix is frozen, and gets none."""
    (packed,) = ctx.saved_tensors
    total = grad.new_zeros(grad.shape[0], ctx.layout.width)
    for ids in ctx.layout.slices(grad.device):
        total = total.addmm(grad[:, ids], shared_lookup(packed, ids, *ctx.layout))
    return None, total.to(ctx.dtype), *(None for _ in ctx.layout)


torch.library.register_autograd(shared_linear, _backward, setup_context=_setup_context)
