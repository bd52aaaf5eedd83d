"""Device memory and pinned memory. Both are host memory, and a device tensor is a plain tensor over it."""

import ctypes
import weakref

import torch
from torch import Tensor

from tests.support.stand_in.record import thread
from tests.support.stand_in.streams import NAME, Uses

_EXTENSION_DEVICE = 12  # DLPack's kDLExtDev, which torch reads as its PrivateUse1 backend
_POISON = 0xA5
_GARBAGE = 0x7F  # a huge number or a NaN in every dtype
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_empty = torch.empty
allocations = {}  # first address: weak reference to the Allocation
_pinned = {}  # first address: end address


class Allocation(Uses):
    """The memory of one device storage. A graph may keep it after that storage has been freed."""

    is_freed = False
    pool = None  # of the capture that allocated it
    is_recycled = False  # its pool had freed memory by then, which it may share
    spoiled = None  # why it holds garbage

    def __init__(self, storage, stream):
        super().__init__(stream)
        self.storage, self.address, self.size = storage, storage.data_ptr(), storage.nbytes()
        if self.size:
            allocations[self.address] = weakref.ref(self)
        if stream.capture:
            stream.capture.adopt(self)

    def __del__(self, allocations=allocations):
        allocations.pop(self.address, None)

    def free(self):
        self.is_freed = True
        if self.pool:
            self.pool.has_free_memory = True
        if not self.pool or self.home.capture:  # only a capture reuses a pool's memory
            self.check_free()

    def spoil(self, reason):
        self.spoiled = reason
        ctypes.memset(self.address, _GARBAGE, self.size)

    def use(self, stream, name, start, stop, writes):
        if self.spoiled and start < stop:
            if not writes:
                self.host.report("graph pool", f"{name} reads memory {self.spoiled}")
            self.spoiled = None
        super().use(stream, name, start, stop, writes)


class _Lease:
    """Lives as long as the device storage that it is attached to."""

    def __init__(self, allocation):
        self.allocation = allocation

    def __del__(self):
        self.allocation.free()


def live_allocations():
    return [each for reference in list(allocations.values()) if (each := reference()) and not each.is_freed]


def on_device(tensor):
    return tensor.is_pretend


def to_device(host, stream):
    """A device tensor that takes over the memory of `host`, a new tensor that nothing else uses."""
    if host.storage_offset():
        host = host.clone()
    # DLPack is the one way from Python to make a plain tensor with a given address and device index.
    capsule = torch._C._to_dlpack(host)
    device = (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)
    device[:] = _EXTENSION_DEVICE, stream.device_index
    tensor = torch._C._from_dlpack(capsule)
    storage = tensor.untyped_storage()
    storage.allocation = Allocation(host.untyped_storage(), stream)
    storage.lease = _Lease(storage.allocation)
    return tensor


def _span(tensor):
    """In bytes, from the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize


def unwrap(tensor):
    """A host tensor over a device tensor's memory, and (allocation, first byte, end byte)."""
    storage, offset = tensor.untyped_storage(), tensor.storage_offset()
    # To pickle a storage, torch makes another over its address.
    allocation = getattr(storage, "allocation", None) or allocations[storage.data_ptr()]()
    host = _empty(0, dtype=tensor.dtype, device="cpu")
    host.set_(allocation.storage, offset, tensor.shape, tensor.stride())
    start = offset * tensor.itemsize
    return host, (allocation, start, start + _span(tensor))


def record_stream(tensor, stream):
    if not on_device(tensor):
        raise NotImplementedError(f"record_stream needs a tensor on {NAME}, found {tensor.device}")
    tensor.untyped_storage().allocation.recorded.add(stream)


def _bytes(storage):
    return _empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def clone_storage(storage, _original=torch.UntypedStorage.clone):
    """For `copy.deepcopy`: torch cannot allocate a storage on this device."""
    return _bytes(storage).clone().untyped_storage() if storage.device.type == NAME else _original(storage)


def move_storage(storage, *, device, non_blocking=False, _original=torch.UntypedStorage.to):
    """Likewise for `torch.load`."""
    if torch.device(device).type != NAME:
        return _original(storage, device=device, non_blocking=non_blocking)
    return _bytes(storage).to(device, non_blocking=non_blocking).untyped_storage()


def is_pinned(tensor, device=None):
    with torch._C.DisableTorchFunctionSubclass():
        if not tensor.is_cpu:
            return False
        address = tensor.untyped_storage().data_ptr()
    return address in _pinned or any(start <= address < stop for start, stop in list(_pinned.items()))


def pin(tensor):
    """Makes the memory of `tensor`, a new host tensor, pinned."""
    storage = tensor.untyped_storage()
    if address := storage.data_ptr():
        _pinned[address] = address + storage.nbytes()
        weakref.finalize(storage, _pinned.pop, address, None)
    tensor.__class__ = Pinned
    return tensor


def pin_memory(tensor, device=None):
    if not tensor.is_cpu:
        raise RuntimeError(f"cannot pin a tensor on {tensor.device}: only dense CPU tensors can be pinned")
    return tensor if is_pinned(tensor) else pin(tensor.clone())


def pinning(factory):
    """`factory`, with a `pin_memory` argument that works."""

    def make(*args, pin_memory=False, **kwargs):
        tensor = factory(*args, **kwargs)
        if pin_memory and not tensor.is_cpu:
            raise RuntimeError("only dense CPU tensors can be pinned")
        return pin(tensor) if pin_memory else tensor

    return make


class Copy:
    """A non-blocking copy from or to dense pinned memory, in flight until the host has waited for it.

    The target of a copy to the host holds garbage until then, so that even a read through a NumPy array
    made earlier, which cannot be seen, gives a wrong result.
    """

    def __init__(self, pinned, to_host, stream):
        self.host, self.stream, self.time, self.to_host = thread.host, stream, stream.clock[stream], to_host
        self.storage = pinned.untyped_storage()  # torch's host allocator keeps it from reuse too
        self.address, self.size = pinned.data_ptr(), pinned.nbytes
        self.content = ctypes.string_at(self.address, self.size)
        if to_host:
            ctypes.memset(self.address, _POISON, self.size)
        self.host.copies.append(self)

    def overlaps(self, tensor):
        address = tensor.data_ptr()
        return address < self.address + self.size and self.address < address + _span(tensor)

    def check_source(self):
        if not self.to_host and self.content not in (None, ctypes.string_at(self.address, self.size)):
            self.content = None
            self.host.report(
                "pinned refill", f"pinned memory changes before its copy on {self.stream} is awaited"
            )

    def finish(self):
        self.check_source()
        if self.to_host and self.content is not None:
            ctypes.memmove(self.address, self.content, self.size)
        self.content = None


def order_copies(pinned, to_host, stream):
    """Before a copy on `stream`: ends the copies in flight that it conflicts with, which must come first."""
    for copy in list(thread.host.copies):
        if copy.overlaps(pinned):
            copy.check_source()
            if to_host or copy.to_host:
                if stream.clock.get(copy.stream, 0) < copy.time:
                    copy.host.report("race", f"copies on {copy.stream} and {stream} share pinned memory")
                copy.finish()


def tensors_in(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(value)


class Pinned(Tensor):
    """A tensor in pinned memory. The subclass only serves to see the host's reads and writes."""

    _READ_NOTHING = frozenset(
        {
            "__get__",
            "__len__",
            "data_ptr",
            "dim",
            "element_size",
            "is_contiguous",
            "is_floating_point",
            "numel",
        }
        | {"size", "storage_offset", "stride", "untyped_storage", "empty_like", "new_empty", "__hash__"}
    )

    def __reduce_ex__(self, protocol):
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        return self.clone()

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        with torch._C.DisableTorchFunctionSubclass():
            if name in cls._READ_NOTHING:
                return function(*args, **kwargs)
            given = list(tensors_in([*args, *kwargs.values()]))
            pinned = [tensor for tensor in given if isinstance(tensor, cls)]
            copies = [copy for copy in thread.host.copies if any(map(copy.overlaps, pinned))]
            versions = [tensor.is_inference() or tensor._version for tensor in pinned]
            result = function(*args, **kwargs)
            results = list(tensors_in([result]))
            if any(map(on_device, given + results)):
                return result  # a copy, which is checked as one
            storages = [tensor.untyped_storage() for tensor in pinned]
            views = [tensor for tensor in results if tensor.untyped_storage() in storages]
            for view in views:
                view.__class__ = cls
            wrote = versions != [tensor.is_inference() or tensor._version for tensor in pinned]
            for copy in copies:
                copy.check_source()
                if copy.to_host and (wrote or not views):
                    message = f"{name} uses pinned memory before the copy into it on {copy.stream} is awaited"
                    copy.host.report("pinned read", message)
                    copy.finish()
            return result
