"""Makes an exported program refuse the sizes at which it would differ from the model.

A trace follows each Python branch once. torch keeps the conditions as guards beside the graph, where ONNX
and AOTInductor never see them. Here they are computed with tensors inside the graph, where no compiler can
assume them to hold.
"""

import functools
import operator
import os
from collections.abc import Callable, Container, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from distembed.inference._torch import (
    answering_size_branches,
    constant,
    example_value,
    guards_on,
    unsimplified,
)
from distembed.inference.collection import assert_none

Sizes = dict[Any, Any]  # values by sympy expression

_ADVICE = "use torch.where or torch.cond in its place"


def _folded(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *terms: functools.reduce(function, terms)


# By the name of the class in torch's symbolic expressions.
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "Add": _folded(operator.add),
    "Mul": _folded(operator.mul),
    "Max": _folded(torch.maximum),
    "Min": _folded(torch.minimum),
    "And": _folded(operator.and_),
    "Or": _folded(operator.or_),
    "Not": operator.invert,
    "Abs": abs,
    "BitwiseFn_bitwise_and": operator.and_,
    "BitwiseFn_bitwise_or": operator.or_,
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), operator.pow),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), lambda a, b: a.double() / b.double()),
    "ToFloat": Tensor.double,
    "TruncToInt": Tensor.long,
    "FloorToInt": lambda value: value.floor().long(),
    "CeilToInt": lambda value: value.ceil().long(),
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
}


class SizeChecks:
    """Collects the conditions on the inputs' sizes during one trace, and adds them to its graph.

    Args:
        for_onnx: Whether the graph will be converted to ONNX.
        unchecked: Conditions of branches to leave out.
        emit: Whether to add checks at all.
        assumed: Sizes by which branches are decided, in place of the example's.
    """

    def __init__(
        self,
        for_onnx: bool = False,
        unchecked: Container[Any] = (),
        emit: bool = True,
        assumed: Sizes | None = None,
    ) -> None:
        self._for_onnx, self._unchecked, self._emit, self._assumed = for_onnx, unchecked, emit, assumed or {}
        self.branches: dict[Any, str] = {}  # each condition, and where the model tested it
        self.refusals: list[str] = []  # the error message of each branch that is checked
        self._dimensions: dict[Any, tuple[int, Tensor, int]] = {}  # by symbol: input's number, input, dim
        self._values: dict[Any, Tensor] = {}  # by expression

    def run(self, inputs: Sequence[Tensor], function: Callable[[], Any]) -> Any:
        """Traces `function` and then the checks, and returns its result."""
        for number, tensor in enumerate(inputs):
            for dim, size in enumerate(tensor.shape):
                if isinstance(size, torch.SymInt):
                    self._dimensions.setdefault(unsimplified(size), (number, tensor, dim))
        with answering_size_branches(self._answer):
            result = function()
        if self._emit:
            self._check_branches()
            self._check_guards_of_ops()
        return result

    def _answer(self, condition: torch.SymBool, caller: FrameType) -> bool | None:
        """The branch that the example takes, or None to leave it to torch.

        Torch is not told of the condition, or it would simplify the graph and the check by it.
        """
        expression, module = unsimplified(condition), caller.f_globals.get("__name__", "")
        symbols = expression.free_symbols
        if _is_library(module) or not symbols or not symbols <= self._dimensions.keys():
            return None
        if not (decided := expression.xreplace(self._assumed)).free_symbols:
            return bool(decided)
        taken = bool(example_value(condition))
        place = f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
        self.branches.setdefault(expression if taken else ~expression, place)
        # Torch's ops assume that a free size is not 0 or 1, unless they learn otherwise.
        return taken if all(example_value(self._size(each)) > 1 for each in symbols) else None

    def _check_branches(self) -> None:
        for condition, place in self.branches.items():
            if condition in self._unchecked:
                continue
            if not self._can_compute(condition):
                raise ValueError(f"{place} branches on sizes in a way that a file cannot check; {_ADVICE}")
            self.refusals.append(
                f"this file needs {self._describe(condition)}, since {place} takes another branch "
                f"otherwise; to serve other sizes, {_ADVICE}"
            )
            assert_none(self._compute(~condition).sum(), self.refusals[-1])

    def _check_guards_of_ops(self) -> None:
        """Checks what torch's own ops assumed, such as that two inputs have one batch size."""
        import sympy  # type: ignore[import-untyped]

        positive = {each: sympy.Dummy(positive=True, integer=True) for each in self._dimensions}
        guards: list[Any] = []
        for guard in guards_on([self._size(symbol) for symbol in self._dimensions]):
            if not self._can_compute(guard) or (guards and _restates(guard, guards[-1])):
                continue
            if is_stride_check(self._describe(guard)) or guard.xreplace(positive) is sympy.true:
                continue
            # A size that torch has replaced can be read only in ONNX. A `.pt2` file has its own guard.
            if self._for_onnx or not any(map(self._is_replaced, guard.free_symbols)):
                guards.append(guard)
        if guards:
            fails = functools.reduce(operator.or_, (self._compute(~guard) for guard in guards))
            expected = " and ".join(map(self._describe, guards))
            assert_none(fails.sum(), f"the inputs' sizes do not fit, expected {expected}")

    def _size(self, symbol: Any) -> Any:
        _, tensor, dim = self._dimensions[symbol]
        return tensor.shape[dim]

    def _is_replaced(self, symbol: Any) -> bool:
        return str(self._size(symbol)) != str(symbol)

    def _can_compute(self, expression: Any) -> bool:
        if not expression.args:
            return expression.is_number or expression in self._dimensions
        return type(expression).__name__ in _OPERATIONS and all(map(self._can_compute, expression.args))

    def _compute(self, expression: Any) -> Tensor:
        """A tensor of one element, on the CPU."""
        if expression not in self._values:
            if expression.args:
                value = _OPERATIONS[type(expression).__name__](*map(self._compute, expression.args))
            elif expression.is_Symbol:
                value = self._read_size(expression)
            elif expression.is_Integer:
                value = constant([int(expression)], "cpu")
            else:
                value = constant([float(expression)], "cpu", torch.float64)
            self._values[expression] = value
        return self._values[expression]

    def _read_size(self, symbol: Any) -> Tensor:
        _, tensor, dim = self._dimensions[symbol]
        if not self._for_onnx:
            return torch.full((1,), tensor.shape[dim], dtype=torch.int64, device="cpu")
        span = {"start": dim, "end": dim + 1}
        return torch.onnx.ops.symbolic("Shape", (tensor,), dict(span), dtype=torch.int64, shape=(1,))

    def _describe(self, condition: Any) -> str:
        import sympy

        names = {
            symbol: sympy.Symbol(f"input_{number}.shape[{dim}]")
            for symbol, (number, _, dim) in self._dimensions.items()
        }
        if not condition.is_Relational:
            return str(condition.xreplace(names))
        return f"{condition.lhs.xreplace(names)} {condition.rel_op} {condition.rhs.xreplace(names)}"


def is_stride_check(guard: str) -> bool:
    """Torch's ops ask whether a size is 0 or 1 only to work out strides, and run at those sizes too."""
    return guard.endswith((" != 0", " != 1"))


def _is_library(module: str) -> bool:
    """Whether the code is torch's or ours, whose branches on a size do not change a result."""
    package = module.partition(".")[0]
    ours = package in ("distembed", "distembed_kernels") and not module.startswith("distembed.experiment")
    return ours or package == "torch"


def _restates(guard: Any, earlier: Any) -> bool:
    """A view records `n == k * (n // k)` right after `n % k == 0`."""
    if not (guard.is_Equality and earlier.is_Equality and earlier.rhs == 0):
        return False
    factor, quotient = guard.rhs.as_coeff_Mul()
    kinds = type(earlier.lhs).__name__, type(quotient).__name__
    return kinds == ("Mod", "FloorDiv") and earlier.lhs.args == quotient.args == (guard.lhs, factor)
