import torch
from torch import Tensor

from distembed_kernels.panels import Layout


def linear(packed: Tensor, x: Tensor, layout: Layout, out: Tensor) -> None:
    with torch.autocast(x.device.type, enabled=False):
        out.copy_(product(packed, x, layout))


def product(packed: Tensor, x: Tensor, layout: Layout) -> Tensor:
    x = x.float()
    return torch.cat([x @ layout.decode(packed, ids).T for ids in layout.slices(x.device)], dim=1)
