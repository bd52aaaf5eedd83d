"""Runs aten ops and Triton kernels for the device: on the host, with their reads and writes noted."""

import functools
import threading

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tests.support.stand_in import memory
from tests.support.stand_in.memory import on_device, to_device, unwrap
from tests.support.stand_in.record import BLOCKING_UPLOAD, thread
from tests.support.stand_in.streams import NAME, count_wait, current_stream

_CPU = torch.device("cpu")
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_HIDDEN_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "is_same_size", "is_set_to")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_libraries = []  # a library's kernels last as long as it does
generator = torch.Generator()  # the device's random numbers


def _two_devices(name, first, second):
    return RuntimeError(f"Expected all tensors to be on the same device, but {name} got {first} and {second}")


class _Call:
    """One op's arguments, moved to the host."""

    def __init__(self, name):
        self.name, self.device = name, None
        self.reads, self.writes, self.written, self.host_numbers = [], [], [], []

    def take(self, value, writes=False, may_be_host=False):
        if isinstance(value, (list, tuple)):
            return [self.take(item, writes, may_be_host) for item in value]
        if not isinstance(value, Tensor):
            return value
        if not on_device(value):
            if value.is_cpu and value.dim() == 0 and not writes:
                self.host_numbers.append(value)
                return value
            if may_be_host:
                return value
            raise _two_devices(self.name, NAME, value.device)
        if self.device not in (None, value.device):
            raise _two_devices(self.name, self.device, value.device)
        self.device = value.device
        host, extent = unwrap(value)
        (self.writes if writes else self.reads).append(extent)
        if writes:
            self.written.append((value, host))
        return host

    def give(self, value, stream):
        if isinstance(value, (list, tuple)):
            return type(value)([self.give(item, stream) for item in value])
        if not isinstance(value, Tensor):
            return value
        for tensor, host in self.written:
            if value is host:
                return tensor
        tensor = to_device(value, stream)
        allocation = tensor.untyped_storage().allocation
        self.writes.append((allocation, 0, allocation.size))
        return tensor

    def follow_resizes(self, stream):
        for tensor, host in self.written:
            allocation = tensor.untyped_storage().allocation
            if allocation.storage.nbytes() != allocation.size:
                _redispatch(torch.ops.aten.set_.source_Tensor, tensor, self.give(host.clone(), stream))
            elif tensor.shape != host.shape:
                tensor.as_strided_(host.shape, host.stride())


class _Op:
    def __init__(self, name, overload):
        self.op = getattr(getattr(torch.ops.aten, name), overload or "default")
        self.name, self.indexes = str(self.op), name in _INDEXING
        arguments, tags = self.op._schema.arguments, self.op.tags
        self.written = {each.name for each in arguments if each.alias_info and each.alias_info.is_write}
        self.names = [each.name for each in arguments]
        self.allocates = "empty" in name or name.startswith("resize_")
        self.reads_shape_only = name.startswith("new_") or name.endswith("_like")
        self.random = torch.Tag.nondeterministic_seeded in tags
        self.sized_by_data = torch.Tag.dynamic_output_shape in tags and not self.indexes
        self.returns_number = name in ("_local_scalar_dense", "equal", "allclose")

    def __call__(self, *given):
        call, args, kwargs = self._on_host(*given)
        target = given[1].get("device")
        if target is not None and target.type != NAME:
            return self.op(*args, **kwargs | {"device": target})
        stream = current_stream(target or call.device)
        waits = self.returns_number or (self.sized_by_data and kwargs.get("output_size") is None)
        if self.indexes:
            waits = self._index_waits(args, call, stream)
        if stream.capture and waits:
            stream.block(self.name)
        captured = stream.capture and not self.allocates
        result = call.give(
            self._rehearse(call, args, kwargs) if captured else self._run(args, kwargs), stream
        )
        call.follow_resizes(stream)
        if captured:
            self._capture(*self._on_host(*given), result, stream)  # an `out` may have moved
            return result
        if self.allocates:  # the stream's earlier work may still use this memory
            for allocation, start, stop in () if stream.capture else call.writes:
                allocation.use(stream, f"the work before {self.name}", start, stop, True)
            return result
        reads = () if self.reads_shape_only else call.reads
        stream.queue(None if waits else "launch", self.name, reads, call.writes)
        if waits:
            stream.block(self.name)
        return result

    def _on_host(self, args, kwargs):
        call = _Call(self.name)
        args = [self._take(call, name, value) for name, value in zip(self.names, args, strict=False)]
        kwargs = {name: self._take(call, name, value) for name, value in kwargs.items()}
        return call, args, kwargs | ({"device": _CPU} if "device" in self.names else {})

    def _rehearse(self, call, args, kwargs):
        """Results of the right shapes, for a capture. It runs on zeros, and changes no argument's values."""
        originals = {}

        def blank(tensor, device):
            twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
            originals[twin] = tensor
            return twin.zero_()

        def run_on(device):
            blanks, named = tree_map_only(Tensor, functools.partial(blank, device=device), (args, kwargs))
            with torch.random.fork_rng(devices=[]):
                return self.op(*blanks, **{key: each for key, each in named.items() if key != "generator"})

        try:
            result = run_on(_CPU)
        except (RuntimeError, IndexError):  # zeros are no valid input, as for an integer division
            originals.clear()
            result = run_on("meta")
        for twin, tensor in list(originals.items()):
            if twin.shape != tensor.shape:
                tensor.resize_(twin.shape)
        return tree_map_only(Tensor, lambda it: originals[it] if it in originals else blank(it, _CPU), result)

    def _capture(self, call, args, kwargs, result, stream):
        # A number in a host tensor is a plain argument of the launch, so later changes do not reach it.
        frozen = {id(each): each.clone() for each in call.host_numbers}
        args, kwargs = tree_map_only(Tensor, lambda it: frozen.get(id(it), it), (args, kwargs))
        outputs = [unwrap(each) for each in memory.tensors_in([result])]
        reads = [] if self.reads_shape_only else call.reads
        writes = call.writes + [extent for _, extent in outputs]

        def run(stream):
            for (output, _), value in zip(outputs, memory.tensors_in([self._run(args, kwargs)]), strict=True):
                if output.data_ptr() != value.data_ptr():
                    output.copy_(value)
            return reads, writes

        stream.capture.add(stream, self.name, reads + writes, run)

    def _take(self, call, name, value):
        if self.indexes and name == "indices":
            call.host_indices = any(each is not None and each.is_cpu and each.dim() for each in value)
            return call.take(value, may_be_host=True)
        return call.take(value, name in self.written, self.reads_shape_only)

    def _index_waits(self, args, call, stream):
        """Masks become positions, whose number the host must read, except in `tensor[mask] = number`."""
        if call.host_indices:
            stream.block(BLOCKING_UPLOAD)
            return False
        indices = [index for index in args[1] if index is not None]
        fills = len(args) > 2 and args[2].numel() == 1 and len(indices) == 1
        masks = any(index.dtype == torch.bool for index in indices)
        if len(args) > 2 and not (fills and masks) and any(args[2] is each for each in call.host_numbers):
            stream.refuse_in_capture(f"a host wait ({BLOCKING_UPLOAD})")
        return masks and not fills

    def _run(self, args, kwargs):
        if not self.random or kwargs.get("generator") is not None:
            return self.op(*args, **kwargs)
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(generator.get_state())
            result = self.op(*args, **kwargs)
            generator.set_state(torch.get_rng_state())
        return result


_op = functools.cache(_Op)


def _compute(name, overload, /, *args, **kwargs):
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C.DisableTorchFunction():
        return _op(name, overload)(args, kwargs)


def _redispatch(op, /, *args, **kwargs):
    """The CPU's kernels for views never touch the data."""
    return op.redispatch(_CPU_KEYS, *args, **kwargs)


def _copy(target, source, non_blocking=False, name="aten.copy_.default"):
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C.DisableTorchFunction():
        if not isinstance(source, Tensor):
            return target.fill_(source)
        if on_device(target) and on_device(source):
            _copy_on_device(target, source, name)
        elif not target.is_meta:
            _transfer(target, source, non_blocking)
    return target


def _copy_on_device(target, source, name):
    (to, written), (origin, read) = unwrap(target), unwrap(source)

    def run(stream):
        to.copy_(origin)
        return [read], [written]

    stream, other = current_stream(source.device), current_stream(target.device)
    stream.wait_stream(other)  # between two devices, torch orders the copy with both current streams
    if stream.capture:
        stream.capture.add(stream, name, [read, written], run)
    else:
        stream.queue("launch", name, *run(stream))
    other.wait_stream(stream)


def _transfer(target, source, non_blocking):
    to_host = on_device(source)
    host, tensor = (target, source) if to_host else (source, target)
    stream, (data, extent) = current_stream(tensor.device), unwrap(tensor)
    pinned = memory.is_pinned(host)
    direct = host.is_contiguous() or (host.stride() == data.stride() and extent[2] - extent[1] == data.nbytes)
    if stream.capture:
        # CUDA converts the dtype of an upload on the host, in pageable memory.
        if host.numel() and not (
            non_blocking and pinned and direct and (to_host or host.dtype == data.dtype)
        ):
            stream.capture.refuse("a copy that blocks, or is not of dense pinned memory,")
        return _capture_transfer(host.detach(), data, extent, to_host, stream)
    if pinned:
        memory.order_copies(host, to_host, stream)
    blocks = host.numel() > 0 and (not non_blocking or (to_host and not (pinned and direct)))
    if to_host:
        host.copy_(data)
        stream.queue(None if blocks else "copy", "to host", reads=[extent])
    else:
        data.copy_(host)
        stream.queue("copy", "to device", writes=[extent])
    if blocks and non_blocking:
        stream.block("strided pinned copy" if pinned else "copy to pageable memory")
    elif blocks:
        stream.block("copy to host" if to_host else BLOCKING_UPLOAD)
    elif pinned and direct:
        memory.Copy(host, to_host, stream)
    elif pinned:
        count_wait("strided pinned copy", stream.name)  # staged by the host, which learns of no other work


def _capture_transfer(host, data, extent, to_host, capturing):
    """Each replay copies what the pinned memory then holds. torch never recycles that memory."""

    def run(stream):
        memory.order_copies(host, to_host, stream)
        host.copy_(data) if to_host else data.copy_(host)
        memory.Copy(host, to_host, stream)
        return ([extent], []) if to_host else ([], [extent])

    capturing.capture.add(capturing, "to host" if to_host else "to device", [extent], run)


def _to_copy(source, *, non_blocking=False, device=None, pin_memory=None, **options):
    device = device or source.device
    with torch._C.DisableTorchFunction():
        target = torch.ops.aten.empty_like.default(source, device=device, **options)
    if non_blocking and device.type == "cpu":
        memory.pin(target)
    return _copy(target, source, non_blocking, "aten._to_copy.default")


def _set(op, tensor, *args):
    return _redispatch(op, tensor, *args) if args else tensor.set_(tensor.new_empty(0))


def _can_share_data(*tensors):
    return all(tensor.layout == torch.strided and (tensor.is_cpu or on_device(tensor)) for tensor in tensors)


def register_aten():
    """Gives the device a kernel for every op that is not made of other ops, so it needs no dispatch mode."""
    library, has = torch.library.Library("aten", "IMPL"), torch._C._dispatch_has_kernel_for_dispatch_key
    _libraries.append(library)
    special = {"aten::copy_": _copy, "aten::_to_copy": _to_copy}
    for full_name in torch._C._dispatch_get_all_op_names():
        if not full_name.startswith("aten::") or has(full_name, "CompositeImplicitAutograd"):
            continue
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        aliases = [result.alias_info for result in torch._C._get_schema(f"aten::{name}", overload).returns]
        is_view = name in _HIDDEN_VIEWS or any(alias and not alias.is_write for alias in aliases)
        if is_view or name in (
            "set_",
            "as_strided_",
            "detach_",
            "squeeze_",
            "unsqueeze_",
            "t_",
            "transpose_",
        ):
            if not has(full_name, "CPU"):
                continue
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            kernel = functools.partial(_set if name == "set_" else _redispatch, op)
        else:
            kernel = special.get(full_name) or functools.partial(_compute, name, overload)
        library.impl(full_name, kernel, "PrivateUse1")
    # With this `Module.to` keeps its parameters, and with them their ties and optimizers, as on a GPU.
    library.impl("_has_compatible_shallow_copy_type", _can_share_data, "PrivateUse1")


def register_autocast():
    """Matrix products run in the lower precision, and every other op in that of its arguments."""

    def lowered(op, /, *args, **kwargs):
        dtype = torch.get_autocast_dtype(NAME)
        args = [
            arg.to(dtype) if isinstance(arg, Tensor) and arg.dtype != torch.float64 else arg for arg in args
        ]
        with torch.autocast(NAME, enabled=False):
            return op(*args, **kwargs)

    def widened(op, /, *args, **kwargs):
        args = [arg.float() if isinstance(arg, Tensor) and arg.itemsize == 2 else arg for arg in args]
        with torch.autocast(NAME, enabled=False):
            return op(*args, **kwargs)

    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([everything, aten])
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    products = dict.fromkeys(("addmm", "baddbmm", "bmm", "linear", "matmul", "mm"), lowered)
    for name, cast in (products | {"binary_cross_entropy_with_logits": widened}).items():
        aten.impl(name, functools.partial(cast, getattr(torch.ops.aten, name).default), "AutocastPrivateUse1")


def _extents(kernel, device, accesses, replayed):
    """The parts of allocations that a kernel reached, from its (addresses, bytes at each)."""
    if not accesses:
        return []
    bytes_reached = [addresses for addresses, _ in accesses]
    bytes_reached += [addresses + np.uint64(size - 1) for addresses, size in accesses]
    addresses, extents = np.sort(np.concatenate(bytes_reached)), []
    starts = np.sort(np.array(list(memory.allocations), np.uint64))
    while len(addresses):
        first = int(addresses[0])
        allocation = memory.allocations[int(starts[starts.searchsorted(addresses[0], "right") - 1])]()
        inside = 0 <= first - allocation.address < allocation.size and allocation.home.device == device
        if not inside or (allocation.is_freed and not replayed):  # a replay reports freed memory itself
            raise RuntimeError(f"{kernel} reached an address that is in no tensor of {device}")
        count = addresses.searchsorted(np.uint64(allocation.address + allocation.size))
        extents.append(
            (allocation, first - allocation.address, int(addresses[count - 1]) + 1 - allocation.address)
        )
        addresses = addresses[count:]
    return extents


def register_triton():
    """Kernels reach tables by address, so their reads and writes are taken from the interpreter."""
    from triton.runtime import interpreter

    interpret, builder = interpreter.InterpretedFunction.run, interpreter.InterpreterBuilder
    turn = threading.Lock()  # the interpreter keeps the running program in globals
    noted = {}  # while a device kernel runs: its reads and its writes

    def note(method, kind, pointer_at, mask_at):
        original = getattr(builder, method)

        def noting(self, *args):
            if noted:
                pointers = args[pointer_at]
                addresses = pointers.data
                if mask_at is not None:
                    addresses = addresses[np.broadcast_to(args[mask_at].data, addresses.shape).astype(bool)]
                size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
                noted[kind].append((addresses.ravel().astype(np.uint64), size))
            return original(self, *args)

        setattr(builder, method, noting)

    note("create_masked_load", "reads", 0, 1)
    note("create_masked_store", "writes", 0, 2)
    note("create_atomic_rmw", "writes", 1, 3)
    note("create_atomic_cas", "writes", 0, None)

    def run(self, *args, **kwargs):
        name = f"triton {self.fn.__name__}"
        tensors = list(memory.tensors_in([*args, *kwargs.values()]))
        if not any(map(on_device, tensors)):
            with turn:
                return interpret(self, *args, **kwargs)
        device = torch.device(NAME, thread.device_index)
        for tensor in tensors:
            if tensor.device != device:
                raise RuntimeError(f"{name} is launched on {device} with a tensor on {tensor.device}")
        args = [_host_argument(arg) for arg in args]
        kwargs = {key: _host_argument(arg) for key, arg in kwargs.items()}
        stream = current_stream()
        replayed = stream.is_capturing()

        def launch(stream):
            with turn, np.errstate(all="ignore"):  # masked lanes divide by zero, as they do on a GPU
                noted.update(reads=[], writes=[])
                try:
                    interpret(self, *args, **kwargs)
                    return [_extents(name, device, noted[kind], replayed) for kind in ("reads", "writes")]
                finally:
                    noted.clear()

        if replayed:
            stream.capture.add(stream, name, [unwrap(tensor)[1] for tensor in tensors], launch)
        else:
            stream.queue("launch", name, *launch(stream))

    interpreter.InterpretedFunction.run = run


def _host_argument(value):
    if type(value) is tuple:
        return tuple(map(_host_argument, value))
    return unwrap(value)[0] if isinstance(value, Tensor) else value
