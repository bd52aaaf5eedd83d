"""The private hooks of torch that only inference uses. Check them on each new torch release."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled_alone(function: Function) -> Function:
    """Makes `torch.compile` run the function eagerly and compile what it calls. A compiled caller still
    inlines it. Unlike `torch.compiler.disable`, this does not import the compiler."""
    frames: Any = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def run_while_compiling(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without importing the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def forbids_graph_breaks() -> bool:
    """Whether the compilation under way must give one graph, as with `fullgraph=True`."""
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.utils import _get_error_on_graph_break

    return InstructionTranslator.current_tx().one_graph or _get_error_on_graph_break()


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that `torch.compile` wrapped, or `module` itself."""
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner
