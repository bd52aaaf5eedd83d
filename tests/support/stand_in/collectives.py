"""Collectives that move their data over gloo at once, and are ordered as NCCL orders them."""

import functools
import itertools
import warnings
import weakref

import torch
import torch.distributed as dist
from torch import Tensor

from tests.support import simulated
from tests.support.stand_in.memory import on_device, tensors_in, unwrap
from tests.support.stand_in.record import Host, raise_faults, thread
from tests.support.stand_in.streams import NAME, Stream, await_everything, current_stream

BACKEND = "pretend_ccl"  # like NCCL, it takes no host tensors
# A group's methods, and their names in a trace. Each writes its first argument and reads its second.
_METHODS = {
    "allreduce": "all_reduce",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
    **dict.fromkeys(("alltoall", "alltoall_base", "all_to_all_single"), "all_to_all"),
    **dict.fromkeys(("allgather", "_allgather_base", "all_gather_single"), "all_gather"),
    **dict.fromkeys(("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"), "reduce_scatter"),
}
_streams, _host_groups = weakref.WeakKeyDictionary(), weakref.WeakKeyDictionary()
_numbers = itertools.count(1)
_libraries = []


class Work:
    def __init__(self, name, stream, outputs, tensors):
        self.name, self.event, self.outputs, self.tensors = name, stream.record_event(), outputs, tensors

    def wait(self, timeout=None):
        stream = current_stream(self.event.stream.device)
        stream.wait_event(self.event)
        thread.host.log("collective wait", self.name, stream.name)
        self.outputs = self.tensors = ()
        return True

    def is_completed(self):
        return self.event.query()

    def get_future(self):
        """Its callbacks run at once, so the current stream waits at once."""
        future = torch.futures.Future()
        future.set_result(list(self.outputs))
        self.wait()
        return future

    def __del__(self):
        for tensor in self.tensors:  # NCCL keeps the tensors of a dropped collective until it is done
            tensor.record_stream(self.event.stream)


def _host_group(group):
    """A group that takes host tensors to the device's backend, or `group` itself if it has none."""
    if group not in _host_groups:
        if torch.device(NAME) not in group._device_types:
            return group
        twin = _host_groups[group] = dist.ProcessGroup(dist.HashStore(), group.rank(), group.size())
        gloo = dist.ProcessGroup.BackendType.GLOO
        twin._register_backend(torch.device("cpu"), gloo, group._get_backend(torch.device(NAME)))
        twin._set_default_backend(gloo)
    return _host_groups[group]


def _to_host(value, extents):
    if isinstance(value, (list, tuple)):
        return [_to_host(item, extents) for item in value]
    if not isinstance(value, Tensor):
        return value
    if not value.is_contiguous():
        raise ValueError("Tensors must be contiguous")
    host, extent = unwrap(value)
    extents.append(extent)
    return host


def _collective(method, name):
    def run(group, *args, **kwargs):
        tensors = list(tensors_in(args))
        if not any(map(on_device, tensors)):
            return method(group, *args, **kwargs)
        if len(devices := {tensor.device for tensor in tensors}) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {devices}")
        current_stream(tensors[0].device).refuse_in_capture(f"on the stand-in, {name}")
        reads, writes = [], []
        hosts = _to_host(args[0], writes), *_to_host(args[1:], reads)
        options = kwargs.get("opts", args[-1])
        if name == "broadcast" and getattr(options, "rootRank", None) == group.rank():
            reads, writes = writes, []
        method(_host_group(group), *hosts, **kwargs).wait()
        stream = current_stream(tensors[0].device)
        if not getattr(options, "asyncOp", True):
            stream.queue("collective", name, reads, writes)
            thread.host.log("collective wait", name, stream.name)
            return None
        if group not in _streams:
            _streams[group] = Stream(stream.device, name=f"group {next(_numbers)}")
        _streams[group].wait_stream(stream)
        _streams[group].queue("collective", name, reads, writes)
        return Work(name, _streams[group], list(tensors_in(args[:1])), tensors)

    return run


def _barrier(group, *args, _original=dist.ProcessGroup.barrier, **kwargs):
    options = kwargs.get("opts", args[0] if args else None)
    if not isinstance(options, dist.BarrierOptions) or options.device.type != NAME:
        return _original(group, *args, **kwargs)
    stream = current_stream(options.device)
    stream.queue("collective", "barrier")
    stream.block("barrier")
    return _original(_host_group(group), dist.BarrierOptions())


def _finished(work, result):
    return result, torch._C._distributed_c10d._create_work_from_future(work.get_future()).boxed()


def _register_ddp():
    """DDP calls these three from C++. The current stream waits for each at once, not when backward ends."""
    unbox = dist.ProcessGroup.unbox

    def all_reduce(tensors, group, operation, *_):
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp(dist.ReduceOp.RedOpType(operation.op()))
        return _finished(unbox(group).allreduce(tensors, options), tensors)

    def broadcast(tensors, group, root, *_):
        options = dist.BroadcastOptions()
        options.rootRank = root
        return _finished(unbox(group).broadcast(tensors, options), tensors)

    def all_gather(outputs, inputs, group, *_):
        return _finished(unbox(group).allgather(outputs, inputs), outputs)

    library = torch.library.Library("c10d", "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings(action="ignore"):  # that torch's own kernels are replaced
        for name, kernel in ("allreduce_", all_reduce), ("broadcast_", broadcast), ("allgather_", all_gather):
            library.impl(name, kernel, "PrivateUse1")


def register():
    dist.Backend.register_backend(BACKEND, dist.ProcessGroupGloo, devices=[NAME])
    for group_type in dist.ProcessGroup, simulated.SimulatedGroup:
        for method, name in _METHODS.items():
            if method in vars(group_type):
                setattr(group_type, method, _collective(getattr(group_type, method), name))
    dist.ProcessGroup.barrier = _barrier
    _register_ddp()


def simulate(size, function, *args):
    """`simulated.simulate`, where each rank has default streams, traces and faults of its own."""

    @functools.wraps(function)
    def rank(group, *args):
        thread.host, thread.device_index = Host(), index
        with torch.autograd.set_multithreading_enabled(False):
            result = function(group, *args)
        raise_faults()
        await_everything()
        return result

    index = thread.device_index
    return simulated.simulate(size, rank, *args)
