"""The ops of `shared_lookup` in plain torch."""

from torch import Tensor

from distembed_kernels.panels import Layout


def lookup(packed: Tensor, ids: Tensor, layout: Layout, out: Tensor) -> None:
    out.copy_(layout.decode(packed, ids))
