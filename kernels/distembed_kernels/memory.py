"""Allocates and reuses large tensors, and moves tensors between the host and a device without waiting."""

import ctypes
import itertools
import math
import mmap
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

_HUGE_PAGE = 2 * 2**20
_LARGE = 2 * _HUGE_PAGE
_MIN_SHARED, _MAX_SHARED, _SHARED_BLOCK = 2**15, 2**24, 2**26  # bytes; see `allocate_table`
_unused, _unused_lock = np.empty(0, np.uint8), threading.Lock()  # the rest of the last block
_REUSED = 2**20  # bytes from which `scratch` keeps a block
_KEPT_FOR = 256  # requests after the one that last used a block
_spare: deque[tuple[np.ndarray, int]] = deque()
_PADDING = np.zeros(2, np.int64)
_kept_for_graphs: dict[int, object] = {}
_requests = itertools.count()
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


def _huge_pages(size: int) -> np.ndarray:
    """Allocates at least `size` bytes of host memory, in whole huge pages."""
    size += -size % _HUGE_PAGE
    memory = allocate(size + _HUGE_PAGE, torch.uint8, torch.device("cpu")).numpy()
    return memory[-memory.ctypes.data % _HUGE_PAGE :][:size]


def allocate_table(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocates an uninitialised, long-lived tensor that is read at random, on huge pages if possible.

    On the CPU, tensors too small to fill huge pages share a block of them. Each still has a storage of its
    own, so it is saved and copied alone.
    """
    global _unused
    size = math.prod(shape) * dtype.itemsize
    if not (_madvise and device.type == "cpu" and _MIN_SHARED <= size < _MAX_SHARED):
        return allocate(shape, dtype, device)
    with _unused_lock:
        if len(_unused) < size:
            _unused = _huge_pages(_SHARED_BLOCK)
        pages, _unused = np.split(_unused, [size + -size % mmap.PAGESIZE])
    part = pages[:size]  # it lives as long as the tensor's storage
    weakref.finalize(part, _release_pages, pages).atexit = False
    return torch.frombuffer(part, dtype=dtype).view(shape)


def _release_pages(pages: np.ndarray) -> None:
    """Returns a freed table's physical pages to the OS. The block that it shared with others stays mapped."""
    assert _madvise
    _madvise(ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(len(pages)), mmap.MADV_DONTNEED)


def scratch(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns an uninitialised vector for internal use. A large one on the CPU comes from a pool of freed
    blocks: malloc would return those to the system, and faulting them in again costs several copies.
    """
    size = count * dtype.itemsize
    if size < _REUSED or device.type != "cpu":
        return torch.empty(count, dtype=dtype, device=device)
    request = next(_requests)
    block = _take_pooled_block(size, request)
    if block is None:  # with room for the next batch to be a little larger
        block = _huge_pages(size + size // 8)
    part = block[:size]  # it lives as long as the tensor's storage
    weakref.finalize(part, _spare.append, (block, request)).atexit = False
    return torch.frombuffer(part, dtype=dtype)


def _take_pooled_block(size: int, request_number: int) -> np.ndarray | None:
    """Removes from the scratch pool, and returns, the most recently freed block that suits `size` bytes.

    Returns None if there is none. It also frees blocks that were outgrown, or unused for `_KEPT_FOR`
    requests. It pops each block to look at it, so it needs no lock.
    """
    found, others = None, []
    with suppress(IndexError):
        while True:
            block, last_request = _spare.pop()
            if found is None and size <= len(block) <= 2 * size + _HUGE_PAGE:  # blocks are whole pages
                found = block
            elif request_number - last_request < _KEPT_FOR:
                others.append((block, last_request))
    if found is None:  # the new block replaces those that the batches have outgrown
        others = [each for each in others if not size // 2 <= len(each[0]) < size]
    _spare.extendleft(others)
    return found


def release_scratch() -> None:
    """Frees the pool of memory that `scratch` keeps for reuse."""
    _spare.clear()


def scratch_copy(tensor: Tensor) -> Tensor:
    """Clones a vector. A large one on the CPU goes into the pooled memory of `scratch`."""
    if tensor.nbytes < _REUSED or not tensor.is_cpu:
        return tensor.clone()
    return scratch(len(tensor), tensor.dtype, tensor.device).copy_(tensor)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy on `device`, made without waiting for it. The caller may refill `tensor` at once: host memory
    passes through a pinned buffer of our own."""
    if device.type == "cpu" or not tensor.is_cpu:
        return tensor.to(device, copy=True)
    staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return staged.copy_(tensor).to(device, non_blocking=True)


def upload(array: np.ndarray | Sequence[int], device: torch.device) -> Tensor:
    """Returns an int64 tensor on `device`, without waiting for it. On the CPU it may share memory."""
    tensor = torch.from_numpy(np.ascontiguousarray(array, np.int64))
    return tensor if device.type == "cpu" else to_device(tensor, device)


def upload_into(target: Tensor, values: np.ndarray | Tensor) -> None:
    """Overwrites `target` in place without waiting for its device. The caller may refill `values` at once."""
    values = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if values.is_cpu and not target.is_cpu:
        values = torch.empty(values.shape, dtype=target.dtype, device="cpu", pin_memory=True).copy_(values)
    target.copy_(values, non_blocking=not target.is_cpu)


class Constants:
    """Small read-only int64 arrays that kernels read. They are copied to the device together, on first use.

    Each stream gets a copy of its own, so none has to wait for another's upload.
    """

    def __init__(self, *arrays: np.ndarray) -> None:
        self.arrays = arrays
        self._copies: dict[tuple[torch.device, int], list[Tensor]] = {}

    def on(self, device: torch.device) -> list[Tensor]:
        """Returns the arrays as flat tensors on `device`."""
        key, capturing = (device, stream_id(device)), is_capturing(device)
        if (copies := self._copies.get(key)) is None and not capturing:
            copies = self._copies[key] = self._upload(device)
        if capturing:  # it begins after all earlier work, so any stream's copy will do
            copies = copies or next(
                (each for (where, _), each in self._copies.items() if where == device), None
            )
            if copies is not None:
                keep_for_graphs(copies)
        return self._upload(device) if copies is None else copies  # one made in a graph exists only in it

    def _upload(self, device: torch.device) -> list[Tensor]:
        """Copies all the arrays to `device` in one transfer, and returns a flat view of each."""
        # Each is followed by padding: Triton compiles again for a pointer that is no multiple of 16 bytes.
        parts = [part for array in self.arrays for part in (array.ravel(), _PADDING[array.size % 2 :])]
        whole = upload(np.concatenate([_PADDING[:0], *parts]), device)
        return list(whole.split_with_sizes([len(part) for part in parts])[::2])


class Download:
    """An asynchronous copy of a small tensor to the host. Only `wait` blocks."""

    def __init__(self, tensor: Tensor) -> None:
        """Starts copying `tensor` to pinned host memory, unless it is on the CPU already."""
        self._host, self._event = tensor, None
        if not tensor.is_cpu:
            self._host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
            self._host.copy_(tensor, non_blocking=True)
            self._event = torch.get_device_module(tensor.device).current_stream(tensor.device).record_event()

    def ready(self) -> bool:
        """Whether the copy to the host has finished."""
        return self._event is None or self._event.query()

    def wait(self) -> np.ndarray:
        """Blocks until the copy to the host has finished, and returns it as a NumPy array."""
        if self._event is not None and not self._event.query():
            self._event.synchronize()
        self._event = None
        return self._host.numpy()


def current_stream(device: torch.device) -> Any:
    """The device's current stream, or None on the CPU."""
    return None if device.type == "cpu" else torch.get_device_module(device).current_stream(device)


def stream_id(device: torch.device) -> int:
    """Returns the id of the device's current stream, or 0 on the CPU. Uploads are cached per stream."""
    return 0 if device.type == "cpu" else torch.get_device_module(device).current_stream(device).stream_id


def keep_for_graphs(tensors: object) -> None:
    """Keeps alive, until the process ends, an object with small tensors that a captured CUDA graph reads.

    Nothing tells us when the user deletes the graph.
    """
    _kept_for_graphs[id(tensors)] = tensors


def is_capturing(device: torch.device) -> bool:
    """Whether work for `device` is being recorded in a CUDA graph, and not run."""
    return device.type != "cpu" and torch.get_device_module(device).is_current_stream_capturing()
