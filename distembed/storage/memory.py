"""Allocation of table-sized tensors."""

import ctypes
import mmap

import torch
from torch import Tensor

_HUGE_PAGE = 2 * 2**20


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised tensor, on huge pages where Linux has them: random reads then rarely miss the TLB."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if device.type == "cpu" and tensor.nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % _HUGE_PAGE
        start, size = ctypes.c_void_p(tensor.data_ptr() + skipped), tensor.nbytes - skipped
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(size - size % _HUGE_PAGE), mmap.MADV_HUGEPAGE)
    return tensor
