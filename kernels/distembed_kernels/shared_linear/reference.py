"""The ops of `shared_linear` in plain torch."""

import torch
from torch import Tensor

from distembed_kernels.panels import Layout


def linear(packed: Tensor, x: Tensor, layout: Layout, out: Tensor) -> None:
    """Implements `shared_linear` in torch: writes `x` times the matrix's transpose to `out`. It sums in
    float64, so that its error does not depend on the order in which the machine's BLAS adds.
    """
    parts = [x.float().double() @ layout.decode(packed, ids).double().T for ids in layout.slices(x.device)]
    out.copy_(torch.cat(parts, dim=1))
