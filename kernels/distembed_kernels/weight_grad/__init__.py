"""The gradient of a pooled lookup with respect to its per-id weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from distembed_kernels.registry import define, implementation
from distembed_kernels.segments import check_bags, check_floats


def _fake(tables: Sequence[Tensor], ids: Tensor, offsets: Tensor, segments: Tensor, grad: Tensor) -> Tensor:
    return torch.empty_like(ids, dtype=torch.float32)


@define(
    "weight_grad(Tensor[] tables, Tensor ids, Tensor offsets, Tensor segments, Tensor grad) -> Tensor", _fake
)
def weight_grad(
    tables: Sequence[Tensor], ids: Tensor, offsets: Tensor, segments: Tensor, grad: Tensor
) -> Tensor:
    """Float32 [ids]: each id's row times its bag's gradient, over the bag's length for a mean.

    `grad` is laid out as the lookup's output. Bad ids, and ids outside every segment, get zero.
    """
    check_bags(ids, offsets)
    check_floats("grad", grad, ids.device)
    return implementation(__name__, ids.device).weight_grad(tables, ids, offsets, segments, grad)
