"""Wrappers of the private torch APIs that training needs. Check this file first on a new torch release."""

import dataclasses
import functools
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._guards import CompileContext
from torch.fx._pytree import register_pytree_flatten_spec
from torch.optim.optimizer import (
    _foreach_supported_types,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)
from torch.utils import _pytree as pytree

__all__ = ["pytree", "register_pytree_flatten_spec"]

P = ParamSpec("P")
R = TypeVar("R")
Corner = tuple[int, ...]
_NOTHING = nullcontext()
_HAS_EXPORTING_FLAG = hasattr(torch.compiler, "_is_exporting_flag")  # torch 2.16 has none
_OPTIMIZER_STEP = torch.optim.Optimizer.profile_hook_step(print).__code__  # what wraps every `step`


def eager(function: Callable[P, R]) -> Callable[P, R]:
    """Keeps `torch.compile` out of a function, as `torch.compiler.disable` does. Unlike that, it does not
    import the compiler, which would add a second to every job."""

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        chosen = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return chosen(*args, **kwargs)

    return run


WRAPPED_MODULES = frozenset(["_orig_mod", "_checkpoint_wrapped_module"])  # steps that wrappers add to paths
MODULE_CALL = "_call_impl"  # the method, looked up on the instance, that runs a module's hooks and `forward`


def is_eager_cpu_tensor(tensor: Tensor) -> bool:
    """Whether this is a plain CPU tensor, and no compiler, tracer, mode or transform is active."""
    return not (
        torch.compiler.is_compiling()
        or type(tensor) is not Tensor
        or not tensor.is_cpu
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def is_exporting() -> bool:
    """Whether `torch.export` is tracing. `torch.compiler.is_exporting` of 2.11 is true under compile too."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORTING_FLAG else torch.compiler.is_exporting()


def traces_without_breaks() -> bool:
    """Whether `torch.compile` is tracing a region that cannot have a graph break, such as a checkpointed
    block. If so, it also enables data-dependent shapes for the graph, as `fullgraph=True` does."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    graph = InstructionTranslator.current_tx().output
    if graph.current_tracer.parent is None:
        return False
    allowed = {"allow_scalar_outputs": True, "allow_dynamic_output_shape_ops": True}
    graph.shape_env.settings = dataclasses.replace(graph.shape_env.settings, **allowed)
    return True


# `torch.compiler.assume_constant_result`, without importing the compiler: it is called rather than traced.
traces_without_breaks._dynamo_marked_constant = True  # type: ignore[attr-defined]


def profiler_range(name: str) -> AbstractContextManager[object]:
    """Returns `record_function` under a profiler, and otherwise a null context, which is much cheaper."""
    if torch.autograd._profiler_enabled():
        return torch.profiler.record_function(f"distembed.{name}")
    return _NOTHING


def wrap_step_on_demand(step: Callable[P, R]) -> Callable[P, R]:
    """Decorates an optimizer's `step`, so that torch's wrapper runs only for a hook, profiler or compiler.

    That wrapper opens a profiler range on every call, which takes a sixth of a small training step.
    """
    wrapped = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        optimizer: Any = args[0]
        is_needed = (
            torch.compiler.is_compiling()
            or torch.autograd._profiler_enabled()
            or optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
        )
        # If torch has wrapped a subclass's own `step`, the hooks have run already.
        if is_needed and getattr(type(optimizer).step, "__code__", None) is not _OPTIMIZER_STEP:
            return wrapped(*args, **kwargs)
        return step(*args, **kwargs)

    vars(run)["hooked"] = True  # tells torch not to wrap it again
    return run


def call_after_backward(callback: Callable[[], None]) -> None:
    """Queues `callback` for the end of the backward pass under way."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# Whether the backward pass under way was given `retain_graph=True`.
backward_keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
# Whether it runs every node; `inputs=` and `autograd.grad` leave some out.
backward_is_whole: Callable[[], bool] = torch.autograd._is_checkpoint_valid


def assert_without_waiting(condition: Tensor, message: str) -> None:
    """Asserts `condition` on its device, without a host sync. On a GPU, a failure is a device-side assert."""
    torch._assert_async(condition, message)


def apply_autograd_function(function: Any, *arguments: Any) -> Any:
    """Calls `apply` of an `autograd.Function`, but skips its slow search of the arguments for `torch.func`
    tensors, unless a transform is active."""
    if torch._C._are_functorch_transforms_active():
        return function.apply(*arguments)
    return super(torch.autograd.Function, function).apply(*arguments)


def run_first_in_backward(tensors: Sequence[Tensor], last_function: type, priority: int) -> None:
    """Makes backward run each tensor's chain of autograd nodes, down to the first made by `last_function`,
    ahead of other ready nodes. Among such chains, a higher `priority` runs first."""
    for tensor in tensors:
        node: Any = tensor.grad_fn
        while node is not None:
            node._set_sequence_nr(2**62 + priority)
            node = None if getattr(node, "_forward_cls", None) is last_function else node.next_functions[0][0]


def inside_optimizer_step() -> bool:
    """Returns whether torch's wrapper of `Optimizer.step` is on this thread's call stack."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(frame.f_code is _OPTIMIZER_STEP for frame in frames)


def calling_optimizer(frame: FrameType | None) -> tuple[torch.optim.Optimizer, str] | None:
    """Returns the optimizer whose method `frame` is running, and that method's name; or None."""
    while frame is not None and frame.f_code.co_name.startswith("<") and frame.f_code.co_name != "<module>":
        frame = frame.f_back  # a comprehension
    if frame is None or frame.f_code.co_varnames[:1] != ("self",):
        return None
    owner = frame.f_locals.get("self")
    return (owner, frame.f_code.co_name) if isinstance(owner, torch.optim.Optimizer) else None


class StateDictCall(NamedTuple):
    """The arguments of a running call of torch's `get_state_dict` or `set_state_dict`."""

    loading: dict[str, Any]  # the optimizers' state as the user gave it; empty when it is being saved
    flattens: bool  # its option `flatten_optimizer_state_dict`


def distributed_state_dict_call() -> StateDictCall | None:
    """Returns the call of torch's `get_state_dict` or `set_state_dict` on this thread's stack, if any."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name in ("_get_optim_state_dict", "_load_optim_state_dict"):
            variables = frame.f_locals
            return StateDictCall(
                variables.get("state_dict", {}), variables["info"].flatten_optimizer_state_dict
            )
    return None


def fsdp_exclusion(attribute: str) -> tuple[dict[str, None], list[int]] | None:
    """Lets a module's attribute lookup opt out of FSDP2. Returns None unless `attribute` is FSDP2's registry.

    Otherwise returns
    `(a registry that makes FSDP2 skip the module, ranks of the running fully_shard's mesh)`.
    """
    contract = sys.modules.get("torch.distributed._composable.contract")
    if contract is None or attribute != contract.REGISTRY_KEY:
        return None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        mesh = frame.f_locals.get("mesh") if frame.f_code.co_name == "fully_shard" else None
        if mesh is not None and frame.f_locals.get("dp_mesh_dims") is None:
            return {"replicate": None}, mesh.mesh.flatten().tolist()
    return {"replicate": None}, []


def fsdp_parameter_dtype() -> torch.dtype | None:
    """Returns the `param_dtype` of the call of `fully_shard` on the stack, if any."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    policies = (frame.f_locals.get("mp_policy") for frame in frames if frame.f_code.co_name == "fully_shard")
    return getattr(next(policies, None), "param_dtype", None)


@functools.cache
def define_fsdp_registry(kind: type, answer: Callable[[Any, str], Any]) -> None:
    """Defines FSDP2's registry attribute on the module class `kind`, as `answer(module, attribute name)`.
    FSDP2 reads it to decide whether to manage a module.

    It is a property, since `fully_shard` sets that attribute on the very module that it is given.
    """
    from torch.distributed._composable.contract import REGISTRY_KEY

    setattr(kind, REGISTRY_KEY, property(lambda module: answer(module, REGISTRY_KEY)))


def view_as_new(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Reshapes a tensor that nobody else holds, without a copy. Autograd treats the result as a new tensor
    and not as a view, so its hooks survive an in-place change.
    """
    return tensor.view(shape) if torch.compiler.is_compiling() else torch.ops.aten._unsafe_view(tensor, shape)


def version_of(tensor: Tensor | None) -> int:
    """Returns `tensor._version`, which in-place changes increment; or 0 for None or an inference tensor."""
    return 0 if tensor is None or tensor.is_inference() else tensor._version


def multiply_all(tensors: list[Tensor], factor: Tensor | float) -> None:
    """Multiplies the tensors in place, on a GPU in one launch."""
    if tensors:
        torch._foreach_mul_(tensors, factor)


def as_plain_tensors() -> AbstractContextManager[object]:
    """Returns a context in which ops and attributes skip the `__torch_function__` of subclasses."""
    return torch._C.DisableTorchFunctionSubclass()


def register_for_foreach(kind: type[Tensor]) -> None:
    """Lets torch's optimizers use `foreach` kernels with this class. One parameter of an unknown class would
    make them launch per tensor on a GPU."""
    _foreach_supported_types.append(kind)


def has_backend_for(group: dist.ProcessGroup, device_type: str) -> bool:
    """Whether the process group has a backend for this device type, such as "cuda"."""
    return any(device.type == device_type for device in group._device_types)


class LateValues:
    """A mixin for a container whose `_values` may be computed on first use."""

    @classmethod
    def _late(cls, values: Callable[[], Tensor], *arguments: Any, **named: Any) -> Self:
        """Builds the container without values. It calls `values()` when they are first read."""
        container = cls(*arguments, values=None, **named)  # type: ignore[call-arg]
        del vars(container)["_values"]
        vars(container)["_compute_values"] = values
        return container

    def _materialise(self) -> None:
        """Computes `_values`, if that is still to be done."""
        state = vars(self)
        if "_compute_values" in state:
            state["_values"] = state["_compute_values"]()
            del state["_compute_values"]

    def __getstate__(self) -> dict[str, Any]:
        self._materialise()
        return vars(self)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name != "_values" or "_compute_values" not in vars(self):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            _materialise_eagerly(self)
            return self._values

        @property
        def __class__(self) -> type:
            # The compiler cannot trace the wait, but it asks an argument's class before it reads any field.
            if not torch.compiler.is_dynamo_compiling() and CompileContext.try_get() is not None:
                self._materialise()
            return type(self)


_materialise_eagerly = eager(LateValues._materialise)


class WrapperTensor(Tensor):
    """A tensor with a shape and no storage. A subclass answers every op in `__torch_dispatch__`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def _blank(cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Self:
        """Returns an instance with this shape, dtype and device, but with no storage."""
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def aliased_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[Any]:
    """Yields the arguments that the op changes, or returns a view of."""
    arguments = op._schema.arguments
    given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
    for argument in arguments:
        if argument.alias_info is not None:
            values = given.get(argument.name)
            yield from values if isinstance(values, list) else [values]


class CheckpointedTensor(WrapperTensor):
    """A base for sharded tensors that torch.distributed.checkpoint can save, load and reshard. This rank
    holds some rectangles of it, each known by its *corner*: its offsets in the whole tensor."""

    _loading = False

    def _rectangles(self) -> dict[Corner, tuple[int, ...]]:
        """Returns the shape of each rectangle on this rank, by its corner."""
        raise NotImplementedError

    def _rectangle(self, corner: Corner, loading: bool) -> Tensor:
        """Returns a rectangle's values, or if `loading` a tensor to copy them into."""
        raise NotImplementedError

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        self._loading = True  # nothing else tells `__get_tensor_shard__` whether it is read or written
        return [ChunkStorageMetadata(*map(torch.Size, each)) for each in self._rectangles().items()]

    def __create_write_items__(self, fqn: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        properties, chunks = TensorProperties(dtype=self.dtype), self.__create_chunk_list__()
        self._loading = False
        return [
            WriteItem(
                MetadataIndex(fqn, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in chunks
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return self._rectangle(tuple(index.offset), self._loading)


def local_rectangle(dtensor: Any) -> tuple[range, ...]:
    """Returns the range on each axis that this rank's part of a DTensor covers."""
    (chunk,) = dtensor.__create_chunk_list__()
    return tuple(range(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))


def has_gradient_hooks(parameter: Tensor) -> bool:
    """Whether `register_hook` or `register_post_accumulate_grad_hook` has left a hook on the parameter."""
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def load_state_dict_hooks(optimizer: torch.optim.Optimizer) -> tuple[list[Any], list[Any]]:
    """Returns the hooks that run before `load_state_dict`, and those that run after it."""
    before, after = (
        optimizer._optimizer_load_state_dict_pre_hooks,
        optimizer._optimizer_load_state_dict_post_hooks,
    )
    return list(before.values()), list(after.values())


def state_dict_hooks(optimizer: torch.optim.Optimizer) -> tuple[list[Any], list[Any]]:
    """Returns the hooks that run before `state_dict`, and those that run after it."""
    before, after = optimizer._optimizer_state_dict_pre_hooks, optimizer._optimizer_state_dict_post_hooks
    return list(before.values()), list(after.values())
