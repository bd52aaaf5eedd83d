"""The norm of the tables' gradients, for clipping, without materialising those gradients."""

from typing import TYPE_CHECKING

from torch import Tensor

from distembed_kernels.registry import load
from distembed_kernels.segments import Bags
from distembed_kernels.tables import TableShapes

if TYPE_CHECKING:
    from distembed_kernels.gpu.runs import Runs


def gradient_norm(
    tables: TableShapes,
    bags: Bags,
    grad: Tensor,  # laid out as the lookup's output
    order: float,  # above 0, or infinite
    runs: "Runs | None" = None,  # from `update.sort_runs`
) -> Tensor:
    """Returns float32 partial norms, whose own `order`-norm is the norm of all the tables' gradients."""
    bags.check(grad)
    return load(__name__, bags.backend).gradient_norm(tables, bags, grad, order, runs)
