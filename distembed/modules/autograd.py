"""A call as one node of the autograd graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from distembed.engine.call import Call


def run(call: Call, parameters: Sequence[Tensor]) -> Tensor:
    """The flat output, expanded to the full batch."""
    weights = call.batch.inputs.weights
    if torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in (*parameters, weights)
    ):
        return _Lookup.apply(call, weights, *parameters)
    return call.batch.expand(call.forward(parameters, training=False))


def gradients(call: Call, grad: Tensor, parameters: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor]:
    """Those that are `wanted` among the gradients of the per-id weights and of each parameter.

    A sharded table's parameter has no rows, and gets none.
    """
    batch = call.batch
    weight_grad, grads = call.backward(batch.contract(grad), parameters, wanted[1:], wanted[0])
    if weight_grad is None or batch.inputs.weights is None:
        return grads
    return [batch.fold(weight_grad).to(batch.inputs.weights.dtype), *grads]


def scatter(grads: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    remaining = iter(grads)
    return [next(remaining, None) if want else None for want in wanted]


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, weights: Tensor | None, *parameters: Tensor) -> Tensor:
        ctx.call, ctx.parameters = call, parameters
        ctx.save_for_backward(call.batch.inputs.values, weights)
        return call.batch.expand(call.forward(parameters, training=True))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # raises if the batch was changed in place since the forward
        wanted = ctx.needs_input_grad[1:]
        return None, *scatter(gradients(ctx.call, grad, ctx.parameters, wanted), wanted)
