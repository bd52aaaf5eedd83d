"""Makes a lookup one node of the autograd graph. A `trainable_mask` has a bit for each table that trains."""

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
from distembed.lookup.output_gradient import OutputGradient, as_float32
from distembed.table.table_set import TableSet
from distembed_kernels.memory import current_stream

_order = itertools.count()
Rows = Any  # a tensor, or from a sequence lookup of several features a flat tensor for each


def attach_to_graph(
    output: Output, tables: TableSet | None, trainable_mask: int, leaves: Sequence[Tensor]
) -> Rows:
    """Returns the rows of `output`, as the result of a `LookupNode` over `leaves` unless those are empty.

    The leaves are an unsharded collection's parameters, or `tables.anchor`, an empty tensor that stands for
    all the sharded tables.
    """
    if not leaves:
        return _node_outputs(output)
    weights = output.batch.inputs.weights
    if tables is None or (weights is not None and weights.requires_grad):
        return LookupNode.apply(output, tables, trainable_mask, weights, *leaves)
    return apply_autograd_function(LookupNode, output, tables, trainable_mask, None, *leaves)


def take_final_rows(output: Output) -> Tensor:
    """Returns `output.take()` in the collection's `output_dtype`, with a variable batch expanded."""
    batch = output.batch
    rows = output.take() if batch.expansion is None else batch.expand_to_samples(output.take())
    return rows if rows.dtype == batch.spec.output_dtype else rows.to(batch.spec.output_dtype)


def _node_outputs(output: Output) -> Rows:
    """Returns `take_final_rows`, split by feature if a sequence lookup has several.

    They are split inside the node, since the backward of a split would copy all their gradients.
    """
    rows, sequences = take_final_rows(output), output.batch.sequences
    if sequences is None or len(widths := output.batch.spec.feature_widths) == 1:
        return rows
    # Plain views of one result could not be changed in place under autograd; no one else sees `rows`.
    return rows.unsafe_split_with_sizes(list(map(mul, sequences.counts[1].tolist(), widths)))


def defer_until_read(output: Output, make_views: Callable[[], list[Tensor]]) -> Callable[[], list[Tensor]]:
    """Wraps `make_views` so that it later runs in the current grad mode and on the stream of `output`.

    `make_views` awaits the rows of `output` and returns views of them, when the user first reads the result.
    Autograd would order their nodes by that moment, which may differ between ranks. So the wrapper puts them
    first in backward, which also lets the dense layers overlap the gradients' all-to-all.
    """
    grad_mode, inference_mode, order = (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        next(_order),
    )

    def run() -> list[Tensor]:
        if (grad_mode, inference_mode) == (torch.is_grad_enabled(), torch.is_inference_mode_enabled()):
            views = _run_on_stream(output.stream, make_views)
        else:
            with torch.inference_mode(inference_mode), torch.set_grad_enabled(grad_mode):
                views = _run_on_stream(output.stream, make_views)
        run_first_in_backward(views, LookupNode, order)
        return views

    return run


def _run_on_stream(stream: torch.Stream | None, make_views: Callable[[], list[Tensor]]) -> list[Tensor]:
    """Runs `make_views` on `stream`, and lets the current stream use its results.

    Awaiting a collective frees its buffers, so only the stream that allocated them may do that.
    """
    if stream is None or (current := current_stream(stream.device)).stream_id == stream.stream_id:
        return make_views()
    with torch.get_device_module(stream.device).stream(stream):
        views = make_views()
    current.wait_stream(stream)
    for view in views:
        view.record_stream(current)
    return views


def run_backward(
    output: Output, grad: OutputGradient, trainable_mask: int, weights_need_grad: bool
) -> list[Tensor]:
    """Runs a lookup's backward, and returns one list of gradients.

    First comes that of the per-sample weights, if `weights_need_grad`, and then those of the unsharded tables
    in `trainable_mask`. Sharded tables store theirs until `step()`.
    """
    batch = output.batch
    grad = grad if batch.expansion is None else batch.sum_grad_by_distinct_bag(as_float32(grad))
    weight_grad, grads = output.backward(grad, trainable_mask, weights_need_grad)
    if weight_grad is None or batch.inputs.weights is None:
        return grads
    return [batch.sum_copied_weight_grads(weight_grad).to(batch.inputs.weights.dtype), *grads]


def tables_needing_grad(tables: TableSet, trainable_mask: int) -> int:
    """Returns `trainable_mask` without the tables that are now frozen, or not in `backward(inputs=...)`.

    Autograd discards other leaves' unwanted gradients itself, but it cannot discard a sharded table's.
    """
    trainable_mask &= tables.trainable  # a table may have been frozen since the forward
    return trainable_mask if backward_is_whole() else trainable_mask & tables.requested


def align_grads(grads: Sequence[Tensor], needs_grad: Sequence[bool]) -> list[Tensor | None]:
    """Returns an entry per flag of `needs_grad`: the next of `grads` where it is true, and else None."""
    remaining = iter(grads)
    return [next(remaining, None) if want else None for want in needs_grad]


class LookupNode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        output: Output,
        tables: TableSet | None,
        trainable_mask: int,
        weights: Tensor | None,
        *leaves: Tensor,
    ) -> Rows:
        ctx.output, ctx.table_set, ctx.trainable = output, tables, trainable_mask
        # The weights' gradient reads the rows again, so torch must notice if they have changed.
        if tables is None and ctx.needs_input_grad[3]:
            ctx.save_for_backward(*leaves)
        return _node_outputs(output)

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
            return (
                None,
                None,
                None,
                *align_grads(run_backward(output, grad, ctx.trainable, wanted[3]), wanted[3:]),
            )
        grads = run_backward(output, grad, tables_needing_grad(ctx.table_set, ctx.trainable), wanted[3])
        return None, None, None, grads[0] if grads else None, *(None,) * (len(wanted) - 4)
