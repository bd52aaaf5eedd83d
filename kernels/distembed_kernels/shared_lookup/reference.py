"""The ops of `shared_lookup` in plain torch."""

from torch import Tensor

from distembed_kernels.panels import Layout


def lookup(packed: Tensor, ids: Tensor, layout: Layout, out: Tensor) -> None:
    """Implements `shared_lookup` in torch: dequantises the rows `ids` into `out` [ids, width]."""
    out.copy_(layout.decode(packed, ids))
