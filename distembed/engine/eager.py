"""How host-side code tells that it is being compiled, and keeps out of the trace."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")


def eager(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, without the second that importing the compiler would add to every job."""

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        chosen = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return chosen(*args, **kwargs)

    return run


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which in torch 2.11 is also true under `torch.compile`."""
    return torch.compiler._is_exporting_flag
