import torch
from torch import Tensor

from distembed_kernels.panels import Layout


def lookup(packed: Tensor, ids: Tensor, layout: Layout, out: Tensor) -> None:
    out.copy_(layout.decode(packed, ids))


def shared_lookup(
    packed: Tensor, ids: Tensor, rows: int, width: int, bits: int, group_size: int, symmetric: bool
) -> Tensor:
    """The whole op, id check included, for programs that run on torch alone."""
    safe = ids.clamp(0, rows - 1)  # a compiler may move the reads ahead of the assertion
    faults = (safe != ids).sum().item()  # checked on the host: a device-side assertion ends the process
    torch.ops.aten._assert_scalar(faults == 0, f"an id of the shared embedding is outside 0 to {rows - 1}")
    return Layout(rows, width, bits, group_size, symmetric).decode(packed, safe)
