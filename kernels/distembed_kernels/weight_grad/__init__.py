"""The gradient of a pooled lookup with respect to its per-sample weights."""

from torch import Tensor

from distembed_kernels.registry import load
from distembed_kernels.segments import Bags
from distembed_kernels.tables import Tables


def weight_grad(tables: Tables, bags: Bags, grad: Tensor) -> Tensor:
    """Returns float32 `[ids]`: each id's row dotted with its bag's gradient (over the length, for a mean).

    `grad` is laid out as the lookup's output. Bad ids, and ids outside every segment, get zero.
    """
    bags.check(grad)
    if tables.device != grad.device:
        raise ValueError(f"the ids are on {grad.device}, but the tables are on {tables.device}")
    return load(__name__, bags.backend).weight_grad(tables, bags, grad)
