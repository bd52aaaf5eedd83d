"""A lookup as one node of the autograd graph."""

import itertools
from collections.abc import Callable, Sequence
from operator import mul
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from distembed._torch import (
    apply_autograd_function,
    backward_is_whole,
    backward_keeps_graph,
    run_first_in_backward,
)
from distembed.lookup.local import Output
from distembed.lookup.output_gradient import OutputGradient, as_floats
from distembed.table.table_set import TableSet
from distembed_kernels.memory import current_stream

_turns = itertools.count()
Rows = Any  # a tensor, or from a sequence lookup of several features a flat tensor for each


def result(output: Output, tables: TableSet | None, trainable: int, leaves: Sequence[Tensor]) -> Rows:
    """Returns the batch's rows, as the output of a `LookupNode` if there are `leaves`.

    The leaves are an unsharded collection's parameters, or the anchor of the sharded `tables`. The tables of
    the mask `trainable` get a gradient.
    """
    if not leaves:
        return _results(output)
    weights = output.batch.inputs.weights
    if tables is None or (weights is not None and weights.requires_grad):
        return LookupNode.apply(output, tables, trainable, weights, *leaves)
    return apply_autograd_function(LookupNode, output, tables, trainable, None, *leaves)


def full_rows(output: Output) -> Tensor:
    """Takes a lookup's rows, expands those of a variable batch, and casts them to the output's dtype."""
    batch = output.batch
    rows = output.take() if batch.expansion is None else batch.expand(output.take())
    return rows if rows.dtype == batch.spec.output_dtype else rows.to(batch.spec.output_dtype)


def _results(output: Output) -> Rows:
    """Returns `full_rows`, split by feature if a sequence lookup has several.

    They are split inside the node, since the backward of a split would copy all their gradients.
    """
    rows, sequences = full_rows(output), output.batch.sequences
    if sequences is None or len(widths := output.batch.spec.feature_widths) == 1:
        return rows
    # Plain views of one result could not be changed in place under autograd; no one else sees `rows`.
    return rows.unsafe_split_with_sizes(list(map(mul, sequences.counts[1].tolist(), widths)))


def when_read(output: Output, finish: Callable[[], list[Tensor]]) -> Callable[[], list[Tensor]]:
    """Returns a function that runs `finish` later, in the present grad mode and on the output's stream.

    `finish` makes views of the `result` of `output`. Backward would order their nodes by the moment of that
    first read, which one rank's log line can change. So they always go first, which also lets the dense
    layers overlap the gradients' way back.
    """
    grad_mode, inference_mode, turn = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), next(_turns)

    def run() -> list[Tensor]:
        if (grad_mode, inference_mode) == (torch.is_grad_enabled(), torch.is_inference_mode_enabled()):
            views = _on_stream(output.stream, finish)
        else:
            with torch.inference_mode(inference_mode), torch.set_grad_enabled(grad_mode):
                views = _on_stream(output.stream, finish)
        run_first_in_backward(views, LookupNode, turn)
        return views

    return run


def _on_stream(stream: torch.Stream | None, finish: Callable[[], list[Tensor]]) -> list[Tensor]:
    """Runs `finish` on `stream`, and lets the current stream use its results.

    Awaiting a collective frees its buffers, so only the stream that allocated them may do that.
    """
    if stream is None or (current := current_stream(stream.device)).stream_id == stream.stream_id:
        return finish()
    with torch.get_device_module(stream.device).stream(stream):
        views = finish()
    current.wait_stream(stream)
    for view in views:
        view.record_stream(current)
    return views


def gradients(output: Output, grad: OutputGradient, trainable: int, weights_learn: bool) -> list[Tensor]:
    """Runs a lookup's backward. Returns the gradient of the per-id weights if they learn, and then those of
    unsharded `trainable` tables."""
    batch = output.batch
    grad = grad if batch.expansion is None else batch.contract(as_floats(grad))
    weight_grad, grads = output.backward(grad, trainable, weights_learn)
    if weight_grad is None or batch.inputs.weights is None:
        return grads
    return [batch.fold(weight_grad).to(batch.inputs.weights.dtype), *grads]


def reached(tables: TableSet, trainable: int) -> int:
    """Narrows the mask `trainable` to the tables that this backward pass should give a gradient.

    With `inputs=`, autograd discards other leaves' gradients itself, but it cannot discard a sharded table's.
    """
    trainable &= tables.trainable  # a table may have been frozen since the forward
    return trainable if backward_is_whole() else trainable & tables.requested


def scatter(grads: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    """Places `grads` in order where `wanted` is true, with None elsewhere."""
    remaining = iter(grads)
    return [next(remaining, None) if want else None for want in wanted]


class LookupNode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        output: Output,
        tables: TableSet | None,
        trainable: int,
        weights: Tensor | None,
        *leaves: Tensor,
    ) -> Rows:
        ctx.output, ctx.table_set, ctx.trainable = output, tables, trainable
        # The weights' gradient reads the rows again, so torch must notice if they have changed.
        if tables is None and ctx.needs_input_grad[3]:
            ctx.save_for_backward(*leaves)
        return _results(output)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # under `create_graph=True`
            return once_differentiable(LookupNode.backward)(ctx, *output_grads)
        if (output := ctx.output) is None:
            raise RuntimeError(
                "backward has already run through this lookup and freed its batch; "
                "pass retain_graph=True to the first backward"
            )
        if not backward_keeps_graph():
            ctx.output = None
        wanted, grad = ctx.needs_input_grad, output_grads if output_grads[1:] else output_grads[0]
        if ctx.table_set is None:
            _ = ctx.saved_tensors
            return None, None, None, *scatter(gradients(output, grad, ctx.trainable, wanted[3]), wanted[3:])
        grads = gradients(output, grad, reached(ctx.table_set, ctx.trainable), wanted[3])
        return None, None, None, grads[0] if grads else None, *(None,) * (len(wanted) - 4)
