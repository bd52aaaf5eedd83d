"""The private hooks of torch that only inference uses. Check them on each new torch release."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled_alone(function: Function) -> Function:
    """Makes `torch.compile` run this function eagerly, but still compile what it calls.

    A compiled caller inlines it as usual. Unlike `torch.compiler.disable`, this does not import the compiler.
    """
    frames: Any = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def run_while_compiling(function: Function) -> Function:
    """Has `torch.compile` call the function once while tracing, and treat its result as a constant.

    This is `torch.compiler.assume_constant_result`, without importing the compiler.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def forbids_graph_breaks() -> bool:
    """Returns whether the compilation under way must give one graph, as with `fullgraph=True`."""
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.utils import _get_error_on_graph_break

    return InstructionTranslator.current_tx().one_graph or _get_error_on_graph_break()


def unwrap_compiled(module: nn.Module) -> nn.Module:
    """Returns the module that `torch.compile` wrapped, or `module` itself."""
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner


@contextmanager
def tracing_sizes_from_zero() -> Iterator[None]:
    """Returns a context in which `torch.export` lets a dynamic size be 0 or 1.

    Torch's own setting still declares each size positive to sympy, which then turns `n == 0` into False and
    `max(n, 1)` into `n` and leaves no guard.
    """
    from torch.fx.experimental import _config, symbolic_shapes

    shapes: Any = symbolic_shapes
    original = shapes.make_symbol

    def make_symbol(kind: Any, number: int, **assumptions: Any) -> Any:
        """Creates a size's symbol as non-negative instead of positive."""
        if kind is shapes.SymT.SIZE and assumptions.pop("positive", None):
            assumptions["nonnegative"] = True
        return original(kind, number, **assumptions)

    shapes.make_symbol = make_symbol
    try:
        with _config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
            yield
    finally:
        shapes.make_symbol = original


@contextmanager
def intercept_size_branches(decide: Callable[[torch.SymBool, FrameType], bool | None]) -> Iterator[None]:
    """Returns a context in which `decide(condition, frame)` gives the value of each `bool(SymBool)` in this
    thread, and so picks the side of a branch on a symbolic size. If it returns None, torch decides.

    Torch's guards cannot serve: they do not tell a model's branch from a stride check inside an op.
    """
    original, thread = torch.SymBool.__bool__, threading.get_ident()

    def intercepted(condition: torch.SymBool) -> bool:
        """Replaces `SymBool.__bool__`: asks `decide` first, and torch if that returns None."""
        caller = sys._getframe(1)
        if caller.f_code is torch.SymInt.__bool__.__code__:
            caller = sys._getframe(2)
        given = decide(condition, caller) if threading.get_ident() == thread else None
        return original(condition) if given is None else given

    torch.SymBool.__bool__ = intercepted  # type: ignore[method-assign]
    try:
        yield
    finally:
        torch.SymBool.__bool__ = original  # type: ignore[method-assign]


def unsimplified_expr(value: torch.SymInt | torch.SymBool) -> Any:
    """Returns a symbolic value's sympy expression, before torch substitutes sizes it has found equal."""
    return value.node._expr


def example_value(value: Any) -> Any:
    """Returns the value that a symbolic size or condition has for the example inputs."""
    return value.node.hint if isinstance(value, torch.SymInt | torch.SymBool) else value


def guards_of_trace(sizes: Sequence[Any]) -> list[Any]:
    """Returns the guards recorded so far, as sympy conditions, by the trace that `sizes` belong to."""
    traced = [size for size in sizes if isinstance(size, torch.SymInt)]
    return [guard.expr for guard in traced[0].node.shape_env.guards] if traced else []


def constant(values: Any, device: torch.device | str, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Returns a tensor that an export stores as a constant. Never change it in place.

    A plain `torch.tensor` would be copied on every call of the exported program.
    """
    with _disable_current_modes():
        return torch.tensor(values, dtype=dtype, device=device)
