"""A lookup as one node of the autograd graph."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from distembed._torch import backward_keeps_graph, backward_reaches
from distembed.lookup.local import Output
from distembed.table.table_set import TableSet

T = TypeVar("T")


def needs_gradient(parameters: Sequence[Tensor], weights: object) -> bool:
    if not torch.is_grad_enabled():
        return False
    return any(each.requires_grad for each in parameters) or getattr(weights, "requires_grad", False)


def result(output: Output, tables: TableSet | None, parameters: Sequence[Tensor], training: bool) -> Tensor:
    """The flat output, expanded to the full batch.

    The node is made when the rows are first read, which may be after some dense layers have run. Backward
    then reaches it before those, so they overlap the gradients' way back too.
    """
    if not training:
        return output.batch.expand(output.take())
    return _LookupNode.apply(output, tables, output.batch.inputs.weights, *parameters)


def as_in_forward(finish: Callable[[], T]) -> Callable[[], T]:
    """`finish`, under the gradient mode of this moment whenever it is called."""
    grad_mode, inference_mode = torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    def run() -> T:
        with torch.inference_mode(inference_mode), torch.set_grad_enabled(grad_mode):
            return finish()

    return run


def gradients(output: Output, grad: Tensor, wanted: Sequence[bool]) -> list[Tensor]:
    """Those that are `wanted` among the gradients of the per-id weights and of each parameter.

    A sharded table's parameter has no rows, and gets none.
    """
    batch = output.batch
    weight_grad, grads = output.backward(batch.contract(grad), wanted[1:], wanted[0])
    if weight_grad is None or batch.inputs.weights is None:
        return grads
    return [batch.fold(weight_grad).to(batch.inputs.weights.dtype), *grads]


def scatter(grads: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    remaining = iter(grads)
    return [next(remaining, None) if want else None for want in wanted]


class _LookupNode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, output: Output, tables: TableSet | None, weights: Tensor | None, *parameters: Tensor
    ) -> Tensor:
        ctx.output, ctx.sharded_tables = output, () if tables is None else tables.tables
        # The weights' gradient reads the rows again, so torch must notice if they have changed.
        ctx.save_for_backward(*(parameters if tables is None and ctx.needs_input_grad[2] else ()))
        return output.batch.expand(output.take())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors
        if (output := ctx.output) is None:
            raise RuntimeError(
                "backward has already run through this lookup and freed its batch; "
                "pass retain_graph=True to the first backward"
            )
        if not backward_keeps_graph():
            ctx.output = None
        wanted = list(ctx.needs_input_grad[2:])
        if ctx.sharded_tables:  # autograd cannot discard their gradients, so those it would are left out here
            nodes = ctx.next_functions[-len(ctx.sharded_tables) :]
            wanted[1:] = [node is not None and backward_reaches(node) for node, _ in nodes]
        return None, None, *scatter(gradients(output, grad, wanted), wanted)
