"""The norm of the tables' gradients, without building them."""

import torch
from torch import Tensor

from distembed_kernels.registry import define, implementation
from distembed_kernels.segments import check, check_bags, check_floats


def _fake(ids: Tensor, *_: object) -> Tensor:
    return ids.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.float32)


@define(
    "gradient_norm(Tensor ids, Tensor offsets, Tensor? weights, Tensor segments, int[] rows, int[] widths,"
    " Tensor grad, float order, Tensor[] runs) -> Tensor",
    _fake,
)
def gradient_norm(
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    segments: Tensor,
    rows: list[int],  # of each table
    widths: list[int],
    grad: Tensor,  # laid out as the lookup's output
    order: float,  # above 0, or infinite
    runs: list[Tensor],  # from `update.sort_runs`, or none
) -> Tensor:
    """A float32 vector with the same `order`-norm as the gradients of all rows, each summed over its ids."""
    check_bags(ids, offsets, weights)
    check_floats("grad", grad, ids.device)
    check(segments.numpy(), widths, len(offsets) - 1, grad.numel())
    return implementation(__name__, ids.device).gradient_norm(
        ids, offsets, weights, segments, rows, widths, grad, order, runs
    )
