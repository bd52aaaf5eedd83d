"""A lookup as one node of the autograd graph."""

import itertools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from distembed._torch import (
    apply_to_leaves,
    backward_is_whole,
    backward_keeps_graph,
    backward_reaches,
    run_first_in_backward,
)
from distembed.lookup.local import Output
from distembed.table.table_set import TableSet

_turns = itertools.count()
_requires_grad = attrgetter("requires_grad")


def needs_gradient(parameters: Sequence[Tensor], weights: object) -> bool:
    if not torch.is_grad_enabled():
        return False
    return True in map(_requires_grad, parameters) or getattr(weights, "requires_grad", False)


def result(
    output: Output, tables: TableSet | None, parameters: Sequence[Tensor], differentiable: bool
) -> Tensor:
    """The flat output, expanded to the full batch."""
    if not differentiable:
        return output.batch.expand(output.take())
    weights = output.batch.inputs.weights
    if tables is None or (weights is not None and weights.requires_grad):
        return _LookupNode.apply(output, tables, weights, *parameters)
    return apply_to_leaves(_LookupNode, output, tables, None, *parameters)


def when_read(finish: Callable[[], list[Tensor]]) -> Callable[[], list[Tensor]]:
    """`finish` makes views of a `result`. This calls it later, as if it were called now.

    Backward would order its nodes by the moment of that first read, which one rank's log line can change.
    So they always go first, which also lets the dense layers overlap the gradients' way back.
    """
    grad_mode, inference_mode, turn = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), next(_turns)

    def run() -> list[Tensor]:
        with torch.inference_mode(inference_mode), torch.set_grad_enabled(grad_mode):
            views = finish()
        run_first_in_backward(views, _LookupNode, turn)
        return views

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
    if not grads:
        return [None] * len(wanted)
    remaining = iter(grads)
    return [next(remaining, None) if want else None for want in wanted]


class _LookupNode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, output: Output, tables: TableSet | None, weights: Tensor | None, *parameters: Tensor
    ) -> Tensor:
        ctx.output, ctx.sharded_tables = output, () if tables is None else tables.tables
        # The weights' gradient reads the rows again, so torch must notice if they have changed.
        if tables is None and ctx.needs_input_grad[2]:
            ctx.save_for_backward(*parameters)
        return output.batch.expand(output.take())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # under `create_graph=True`
            return once_differentiable(_LookupNode.backward)(ctx, grad)
        _ = ctx.saved_tensors
        if (output := ctx.output) is None:
            raise RuntimeError(
                "backward has already run through this lookup and freed its batch; "
                "pass retain_graph=True to the first backward"
            )
        if not backward_keeps_graph():
            ctx.output = None
        wanted = list(ctx.needs_input_grad[2:])
        # Autograd cannot discard sharded tables' gradients, so those that it would are left out here.
        if ctx.sharded_tables and not backward_is_whole():
            nodes = ctx.next_functions[-len(ctx.sharded_tables) :]
            wanted[1:] = [node is not None and backward_reaches(node) for node, _ in nodes]
        return None, None, *scatter(gradients(output, grad, wanted), wanted)
