"""Registers the device with torch, for the rest of the process's life."""

import functools
import os
import sys
import threading
import types

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.support.stand_in import collectives, graphs, memory, ops, streams
from tests.support.stand_in.record import thread
from tests.support.stand_in.streams import NAME

DEVICE_COUNT = 8
TOTAL_MEMORY = 80 * 2**30
_FACTORIES = (
    "arange",
    "empty",
    "empty_like",
    "empty_strided",
    "full",
    "ones",
    "tensor",
    "zeros",
    "zeros_like",
)


def _allocated(device=None):
    index = streams.index_of(device)
    return sum(each.size for each in memory.live_allocations() if each.home.device_index == index)


def _device_module():
    """What `torch.cuda` is to CUDA."""
    module = types.ModuleType(f"torch.{NAME}")
    properties = types.SimpleNamespace(name="Stand-in", total_memory=TOTAL_MEMORY)
    vars(module).update(
        Stream=streams.Stream,
        Event=streams.Event,
        stream=streams.use_stream,
        current_stream=streams.current_stream,
        default_stream=streams.default_stream,
        set_stream=streams.set_stream,
        synchronize=streams.synchronize,
        CUDAGraph=graphs.Graph,
        graph=graphs.graph,
        graph_pool_handle=graphs.graph_pool_handle,
        is_current_stream_capturing=lambda: streams.current_stream().is_capturing(),
        device=streams.use_device,
        set_device=streams.set_device,
        current_device=lambda: thread.device_index,
        device_count=lambda: DEVICE_COUNT,
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        get_device_properties=lambda device=None: properties,
        get_device_name=lambda device=None: properties.name,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        memory_allocated=_allocated,
        mem_get_info=lambda device=None: (TOTAL_MEMORY - _allocated(device), TOTAL_MEMORY),
        empty_cache=lambda: None,
        manual_seed=ops.generator.manual_seed,
        manual_seed_all=ops.generator.manual_seed,
        get_rng_state=lambda device=None: ops.generator.get_state(),
        set_rng_state=lambda state, device=None: ops.generator.set_state(state),
    )
    return module


def _on_current_device(function):
    """torch's C++ side takes a device without an index for device 0, whichever is current."""

    def indexed(value):
        bare = isinstance(value, (str, torch.device)) and str(value) == NAME
        return torch.device(NAME, thread.device_index) if bare else value

    def call(*args, **kwargs):
        return function(*map(indexed, args), **{key: indexed(value) for key, value in kwargs.items()})

    return call


class _AnyGenerator(type(torch.Generator)):
    def __instancecheck__(cls, value):
        return isinstance(value, torch._C.Generator)


class _Generator(torch.Generator, metaclass=_AnyGenerator):
    def __new__(cls, device="cpu"):
        return torch._C.Generator("cpu" if torch.device(device).type == NAME else device)


def _carry_errors_out_of_backward():
    """A Python error in backward would abort the process: as C++ unwinds, it calls the device guard, which is
    Python too. So the error is put aside, and a result that C++ refuses stops backward in its place."""
    errors, run_backward = threading.local(), torch.autograd._engine_run_backward

    def guarded(function, refused):
        def call(*args):
            try:
                return function(*args)
            except BaseException as error:
                if not getattr(errors, "depth", 0):
                    raise
                errors.first = error
                return refused

        return call

    def backward(outputs, *args, **kwargs):
        graphs.check_accumulators(outputs)
        errors.depth = getattr(errors, "depth", 0) + 1
        try:
            return run_backward(outputs, *args, **kwargs)
        except RuntimeError as error:
            raise vars(errors).pop("first", error) from None
        finally:
            errors.depth -= 1

    def guard_hooks(register):
        no_gradient = torch.empty(0, dtype=torch.bool)
        return lambda tensor, hook: register(
            tensor, guarded(hook, no_gradient) if tensor.is_pretend else hook
        )

    torch.autograd._engine_run_backward = backward
    node = torch.autograd.function.BackwardCFunction
    for name in {"apply", "apply_boxed"} & set(vars(node)):
        setattr(node, name, guarded(getattr(node, name), refused=(0,) * 10_000))
    for name in "register_hook", "register_post_accumulate_grad_hook":
        setattr(torch.Tensor, name, guard_hooks(getattr(torch.Tensor, name)))


@functools.cache
def install():
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError("install the stand-in device before Triton is imported")
    os.environ["TRITON_INTERPRET"] = "1"
    module = _device_module()
    _setup_privateuseone_for_python_backend(NAME, module)
    torch.autograd.set_multithreading_enabled(False)  # so backward runs on its caller's current stream
    _carry_errors_out_of_backward()
    ops.register_aten()
    ops.register_autocast()
    ops.register_triton()
    collectives.register()
    graphs.register()

    # A backend written in Python has no allocator, streams or current device on torch's C++ side.
    vars(torch.accelerator).update(
        current_device_index=module.current_device,
        set_device_index=module.set_device,
        device_index=module.device,
        current_stream=module.current_stream,
        set_stream=module.set_stream,
        synchronize=module.synchronize,
        empty_cache=module.empty_cache,
        memory_allocated=module.memory_allocated,
        get_memory_info=module.mem_get_info,
    )
    torch.Tensor.to = _on_current_device(torch.Tensor.to)
    torch.tensor, torch.as_tensor = _on_current_device(torch.tensor), _on_current_device(torch.as_tensor)
    torch.Generator = _Generator
    torch.Tensor.record_stream = memory.record_stream
    torch.Tensor.pin_memory = memory.pin_memory
    torch.Tensor.is_pinned = memory.is_pinned
    torch.Tensor.new_empty = memory.pinning(torch.Tensor.new_empty)
    torch.UntypedStorage.clone = memory.clone_storage
    torch.UntypedStorage.to = memory.move_storage
    for name in _FACTORIES:
        setattr(torch, name, memory.pinning(getattr(torch, name)))
