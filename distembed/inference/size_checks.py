"""Makes an exported program refuse the sizes at which it would differ from the model.

A trace follows each Python branch once. torch keeps the conditions as guards beside the graph, where ONNX
and AOTInductor never see them. Here they are computed with tensors inside the graph, where no compiler can
assume them to hold.
"""

from __future__ import annotations

import functools
import hashlib
import operator
import os
from collections.abc import Callable, Collection, Container, Sequence
from itertools import combinations
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from distembed.inference._torch import (
    answering_size_branches,
    constant,
    example_value,
    guards_on,
    unsimplified,
)
from distembed.inference.collection import assert_no_faults

Expression = Any  # of sympy, which has no type annotations
Sizes = dict[Expression, Expression]  # a value for each of some symbolic sizes

_ADVICE = "use torch.where or torch.cond in its place"

if TYPE_CHECKING:
    from torch.export import ExportedProgram

_MAX_HARMLESS_BRANCHES = 3  # every combination of them takes a trace
_VIEWS = {f"aten.{name}.default" for name in ("expand", "view", "reshape", "alias")} | {"aten.slice.Tensor"}


def _folded(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """Extends a binary function to any number of arguments."""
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
        unchecked: Container[Expression] = (),
        emit: bool = True,
        assumed: Sizes | None = None,
    ) -> None:
        """Starts with no recorded branches. Conditions in `unchecked` get no check in the graph."""
        self._for_onnx, self._unchecked, self._emit, self._assumed = for_onnx, unchecked, emit, assumed or {}
        self.branches: dict[Expression, str] = {}  # each condition, and where the model tested it
        self.refusals: list[str] = []  # the error message of each branch that is checked
        self._dimensions: dict[
            Expression, tuple[int, Tensor, int]
        ] = {}  # by symbol: input's number, input, dim
        self._values: dict[Expression, Tensor] = {}  # by expression

    def run(self, inputs: Sequence[Tensor], function: Callable[[], Any]) -> Any:
        """Runs `function` under the trace, appends the checks to the graph, and returns its result."""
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
        """Records a Python branch on a size, and returns the side to take, or None to leave that to torch.

        Torch is not told of the condition, or it would assume it and simplify the check away.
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
        """Adds a check to the graph for each recorded branch that is not `unchecked`."""
        for condition, place in self.branches.items():
            if condition in self._unchecked:
                continue
            if not self._can_compute(condition):
                raise ValueError(f"{place} branches on sizes in a way that a file cannot check; {_ADVICE}")
            self.refusals.append(
                f"this file needs {self._describe(condition)}, since {place} takes another branch "
                f"otherwise; to serve other sizes, {_ADVICE}"
            )
            assert_no_faults(self._compute(~condition).sum(), self.refusals[-1])

    def _check_guards_of_ops(self) -> None:
        """Adds a check of what torch's own ops assumed, such as that two inputs have one batch size."""
        import sympy  # type: ignore[import-untyped]

        positive = {each: sympy.Dummy(positive=True, integer=True) for each in self._dimensions}
        guards: list[Expression] = []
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
            assert_no_faults(fails.sum(), f"the inputs' sizes do not fit, expected {expected}")

    def _size(self, symbol: Expression) -> Any:
        """Returns the input's symbolic size that a sympy symbol stands for."""
        _, tensor, dim = self._dimensions[symbol]
        return tensor.shape[dim]

    def _is_replaced(self, symbol: Expression) -> bool:
        """Returns whether torch has substituted another expression for this size."""
        return str(self._size(symbol)) != str(symbol)

    def _can_compute(self, expression: Expression) -> bool:
        """Returns whether a sympy expression uses only input sizes and the operations in `_OPERATIONS`."""
        if not expression.args:
            return expression.is_number or expression in self._dimensions
        return type(expression).__name__ in _OPERATIONS and all(map(self._can_compute, expression.args))

    def _compute(self, expression: Expression) -> Tensor:
        """Evaluates a sympy expression with traced tensor ops, to a one-element tensor on the CPU."""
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

    def _read_size(self, symbol: Expression) -> Tensor:
        """Traces the reading of an input's size into a one-element tensor."""
        _, tensor, dim = self._dimensions[symbol]
        if not self._for_onnx:
            return torch.full((1,), tensor.shape[dim], dtype=torch.int64, device="cpu")
        span = {"start": dim, "end": dim + 1}
        return torch.onnx.ops.symbolic("Shape", (tensor,), dict(span), dtype=torch.int64, shape=(1,))

    def _describe(self, condition: Expression) -> str:
        """Returns a condition as text for an error, such as `input_0.shape[0] > 1`."""
        import sympy

        names = {
            symbol: sympy.Symbol(f"input_{number}.shape[{dim}]")
            for symbol, (number, _, dim) in self._dimensions.items()
        }
        if not condition.is_Relational:
            return str(condition.xreplace(names))
        return f"{condition.lhs.xreplace(names)} {condition.rel_op} {condition.rhs.xreplace(names)}"


def is_stride_check(guard: str) -> bool:
    """Returns whether a guard only says that a size is not 0 or 1.

    Torch's ops ask that only to work out strides, and run at those sizes too.
    """
    return guard.endswith((" != 0", " != 1"))


def _is_library(module: str) -> bool:
    """Returns whether a module is torch's or the library's, whose branches on a size change no result."""
    package = module.partition(".")[0]
    ours = package in ("distembed", "distembed_kernels") and not module.startswith("distembed.experiment")
    return ours or package == "torch"


def _restates(guard: Expression, earlier: Expression) -> bool:
    """Returns whether `guard` is the `n == k * (n // k)` that a view records right after `n % k == 0`."""
    if not (guard.is_Equality and earlier.is_Equality and earlier.rhs == 0):
        return False
    factor, quotient = guard.rhs.as_coeff_Mul()
    kinds = type(earlier.lhs).__name__, type(quotient).__name__
    return kinds == ("Mod", "FloorDiv") and earlier.lhs.args == quotient.args == (guard.lhs, factor)


def harmless_branches(
    conditions: Collection[Expression], trace: Callable[[SizeChecks], ExportedProgram]
) -> set[Expression]:
    """Returns those branch `conditions` whose other side traces to the same ops, and so need no check.

    Hugging Face models, for example, expand their position ids unless the batch size is 1, where the
    expansion does nothing. `trace` exports the model again.
    """
    candidates = {condition: sizes for condition in conditions if (sizes := _only_failing_size(condition))}
    if not candidates:
        return set()
    program = trace(SizeChecks(emit=False))

    def traces_alike(failing: tuple[Expression, ...]) -> bool:
        """Returns whether the model traces to the same ops when these conditions are all false."""
        sizes = {size: value for condition in failing for size, value in candidates[condition].items()}
        try:
            other = trace(checks := SizeChecks(emit=False, assumed=sizes))
        except Exception:  # the model raises on that side, or cannot be traced there
            return False
        return checks.branches.keys() <= set(conditions) and _canonical_program(
            program, sizes
        ) == _canonical_program(other, sizes)

    harmless: list[Expression] = []
    for condition in candidates:
        others = (some for count in range(len(harmless) + 1) for some in combinations(harmless, count))
        if len(harmless) < _MAX_HARMLESS_BRANCHES and all(
            traces_alike((*some, condition)) for some in others
        ):
            harmless.append(condition)
    return set(harmless)


def _only_failing_size(condition: Expression) -> Sizes:
    """Returns the one size at which a condition is false, as `{n: 1}` for `n != 1`; else `{}`."""
    if not condition.is_Relational:
        return {}
    condition = condition.reversed if condition.lhs.is_Integer else condition
    size, relation, bound = condition.lhs, condition.rel_op, condition.rhs
    if relation == "!=" and bound.is_Integer:
        return {size: bound}
    return {size: bound * 0} if size.is_nonnegative and (relation, bound) in ((">", 0), (">=", 1)) else {}


def _canonical_program(program: ExportedProgram, sizes: Sizes) -> list[object]:
    """Describes a program at these sizes, so that programs with the same ops compare equal."""
    inputs: dict[str, object] = {}
    for spec in program.graph_signature.input_specs:
        made_in_forward = spec.kind.name == "CONSTANT_TENSOR"
        inputs[spec.arg.name] = (
            _fingerprint(program.constants[spec.target]) if made_in_forward else spec.target
        )
    return [program.call_spec.out_spec, *_canonical_graph(program.graph_module, sizes, inputs)]


def _canonical_graph(module: GraphModule, sizes: Sizes, inputs: dict[str, object]) -> list[object]:
    """Returns a graph's ops in order, with `sizes` filled in, and without views that then change nothing."""

    def size_of(value: int | torch.SymInt) -> str:
        """Returns a size as text, with `sizes` substituted."""
        return str(value if isinstance(value, int) else unsimplified(value).xreplace(sizes))

    def shape_of(node: Any) -> list[str]:
        """Returns the shape of a node's result as text, with `sizes` substituted."""
        return [size_of(size) for size in node.meta["val"].shape]

    steps: list[object] = []
    names: dict[Node, str] = {}
    for node in module.graph.nodes:
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt) and str(node.target) != "aten.item.default":
            names[node] = size_of(value)
            continue
        if str(node.target) in _VIEWS and shape_of(node) == shape_of(node.args[0]):
            names[node] = names[node.args[0]]
            continue
        names[node] = f"%{len(steps)}"
        if node.op == "get_attr":  # the body of `torch.cond`, or of a `no_grad` or autocast block
            steps.append(_canonical_graph(getattr(module, str(node.target)), sizes, {}))
        elif node.op == "placeholder":
            steps.append(inputs.get(node.name))
        else:
            steps.append(
                (node.target, repr(map_arg((node.args, node.kwargs), lambda arg: _Name(names[arg]))))
            )
    return steps


class _Name(str):
    """A string that prints without quotes, so that a size that has become 1 reads like the number 1."""

    __repr__ = str.__str__


def _fingerprint(tensor: Tensor) -> tuple[torch.dtype, torch.Size, bytes]:
    """Returns a constant tensor's dtype, shape and hash, for comparing it."""
    data = tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
    return tensor.dtype, tensor.shape, hashlib.sha256(data.data).digest()
