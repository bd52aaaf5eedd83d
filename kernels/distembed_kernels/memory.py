"""Allocates large tensors, and puts small arrays on a device."""

import ctypes
import mmap
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_HUGE_PAGE = 2 * 2**20
_LARGE = 2 * _HUGE_PAGE
_madvise = ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None


def allocate(shape: tuple[int, ...] | int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised tensor, on huge pages where Linux has them: a table's random reads then rarely miss
    the TLB, and a fresh buffer takes one page fault in place of 512."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if _madvise and type(tensor) is Tensor and tensor.is_cpu and tensor.nbytes >= _LARGE:
        skipped = -tensor.data_ptr() % _HUGE_PAGE
        start, size = ctypes.c_void_p(tensor.data_ptr() + skipped), tensor.nbytes - skipped
        _madvise(start, ctypes.c_size_t(size - size % _HUGE_PAGE), mmap.MADV_HUGEPAGE)
    return tensor


def floats(count: int, device: torch.device) -> Tensor:
    return allocate(count, torch.float32, device)


def copy_of(tensor: Tensor) -> Tensor:
    """`clone`, whose page faults would cost several times the copy once malloc stops reusing a size."""
    if tensor.nbytes < _LARGE:
        return tensor.clone()
    return allocate(tensor.shape, tensor.dtype, tensor.device).copy_(tensor)


def upload(array: np.ndarray | Sequence[int], device: torch.device) -> Tensor:
    """As an int64 tensor on `device`, without waiting for the device."""
    tensor = torch.from_numpy(np.ascontiguousarray(array, np.int64))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
