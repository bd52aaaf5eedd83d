"""Finds the distribution that a function such as `nn.init.normal_` fills a table from, without any rows."""

import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from distembed._torch import WrapperTensor
from distembed.table.initial import Distribution

aten = torch.ops.aten


class _NotAFill(Exception):
    pass


class _Recorder(WrapperTensor):
    """Has a table's shape, and notes the fills that it is given."""

    fills: list[Distribution]

    @classmethod
    def of(cls, shape: tuple[int, ...], fills: list[Distribution]) -> "_Recorder":
        recorder = cls._blank(shape, torch.float32, torch.device("cpu"))
        recorder.fills = fills
        return recorder

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        own, numbers, op = args[0], args[1:], func.overloadpacket
        if op is aten.detach:
            return cls.of(own.shape, own.fills)
        if op is aten.new_empty:
            return torch.empty(*numbers)
        first, second = (*numbers, *(0.0, 1.0)[len(numbers) :])[:2]  # the defaults of both random fills
        if op is aten.normal_ and second >= 0:
            own.fills.append(Distribution.normal(first, second))
        elif op is aten.uniform_ and first <= second:
            own.fills.append(Distribution(float(first), float(second)))
        elif op in (aten.fill_, aten.zero_):
            own.fills.append(Distribution(float(first), float(first)))
        else:
            raise _NotAFill
        if (truncated := truncated_normal_under_way()) is not None:
            raise _Truncated(truncated)
        return own


class _Truncated(Exception):
    """Ends `trunc_normal_` at its first draw, since it would go on to look at the values."""


def truncated_normal_under_way() -> dict[str, Any] | None:
    """The arguments of the call of `nn.init.trunc_normal_` that has led here, if there is one."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "_no_grad_trunc_normal_" and frame.f_globals is vars(nn.init):
            return frame.f_locals
    return None


def distribution_of(fill: Callable[[Tensor], object], shape: tuple[int, ...]) -> Distribution | None:
    """What `fill` would leave in a table of this shape, or None unless that is a constant, uniform or normal
    fill of the whole table."""
    fills: list[Distribution] = []
    try:
        with torch.no_grad():
            fill(_Recorder.of(shape, fills))
    except (_NotAFill, RuntimeError):  # torch's own, for a look at values that do not exist
        return None
    except _Truncated as stop:
        return Distribution.truncated(*(stop.args[0][name] for name in ("mean", "std", "a", "b")))
    return fills[-1] if fills else None
