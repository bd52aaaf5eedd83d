import torch
from torch import Tensor

from distembed_kernels.panels import Layout


def linear(packed: Tensor, x: Tensor, layout: Layout, out: Tensor) -> None:
    with torch.autocast(x.device.type, enabled=False):
        out.copy_(shared_linear(packed, x, *layout))


def shared_linear(
    packed: Tensor, x: Tensor, rows: int, width: int, bits: int, group_size: int, symmetric: bool
) -> Tensor:
    """The whole op, for programs that run on torch alone."""
    layout, x = Layout(rows, width, bits, group_size, symmetric), x.float()
    return torch.cat([x @ layout.decode(packed, ids).T for ids in layout.slices(x.device)], dim=1)
