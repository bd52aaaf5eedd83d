"""Makes an exported program raise at input sizes for which the model would take another Python branch. A
*branch* is a test of a symbolic size in the model's code, such as `if len(x) > 1`, held as a sympy condition.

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
    constant,
    example_value,
    guards_of_trace,
    intercept_size_branches,
    unsimplified_expr,
)
from distembed.inference.collection import assert_no_faults

Expression = Any  # of sympy, which has no type annotations
Sizes = dict[Expression, Expression]  # a value for each of some symbolic sizes

_ADVICE = "use torch.where or torch.cond in its place"

if TYPE_CHECKING:
    from torch.export import ExportedProgram

_MAX_HARMLESS_BRANCHES = 3  # every combination of them takes a trace
_VIEWS = {f"aten.{name}.default" for name in ("expand", "view", "reshape", "alias")} | {"aten.slice.Tensor"}


def _variadic(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """Extends a binary function to any number of arguments."""
    return lambda *terms: functools.reduce(function, terms)


# By the name of the class in torch's symbolic expressions.
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "Add": _variadic(operator.add),
    "Mul": _variadic(operator.mul),
    "Max": _variadic(torch.maximum),
    "Min": _variadic(torch.minimum),
    "And": _variadic(operator.and_),
    "Or": _variadic(operator.or_),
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
    """Records the conditions on input sizes that one trace assumes, and adds checks of them to its graph.

    Args:
        for_onnx: Whether the graph will be converted to ONNX.
        unchecked: The branches that get no check.
        emit: Whether to add checks at all.
        assumed: Values of symbolic sizes that decide the branches, in place of the example's.
    """

    def __init__(
        self,
        for_onnx: bool = False,
        unchecked: Container[Expression] = (),
        emit: bool = True,
        assumed: Sizes | None = None,
    ) -> None:
        self._for_onnx, self._unchecked, self._emit, self._assumed = for_onnx, unchecked, emit, assumed or {}
        self.branches: dict[Expression, str] = {}  # each condition, and where the model tested it
        self.error_messages: list[str] = []  # the error message of each branch that is checked
        self._dimensions: dict[Expression, tuple[int, Tensor, int]] = {}  # (input number, input, dim)
        self._values: dict[Expression, Tensor] = {}  # by expression

    def run(self, inputs: Sequence[Tensor], function: Callable[[], Any]) -> Any:
        """Calls `function` while recording its branches on the sizes of `inputs`, and returns its result.

        With `emit`, it then appends the checks to the graph being traced.
        """
        for number, tensor in enumerate(inputs):
            for dim, size in enumerate(tensor.shape):
                if isinstance(size, torch.SymInt):
                    self._dimensions.setdefault(unsimplified_expr(size), (number, tensor, dim))
        with intercept_size_branches(self._record_branch):
            result = function()
        if self._emit:
            self._add_branch_checks()
            self._add_op_guard_checks()
        return result

    def _record_branch(self, condition: torch.SymBool, caller: FrameType) -> bool | None:
        """Records a branch in the model's code, and returns its outcome, or None to let torch decide.

        Torch is not told of the condition, or it would assume it and simplify the check away.
        """
        expression, module = unsimplified_expr(condition), caller.f_globals.get("__name__", "")
        symbols = expression.free_symbols
        if _is_library_code(module) or not symbols or not symbols <= self._dimensions.keys():
            return None
        if not (decided := expression.xreplace(self._assumed)).free_symbols:
            return bool(decided)
        taken = bool(example_value(condition))
        source_line = f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
        self.branches.setdefault(expression if taken else ~expression, source_line)
        # Torch's ops assume that a free size is not 0 or 1, unless they learn otherwise.
        return taken if all(example_value(self._symbolic_size(each)) > 1 for each in symbols) else None

    def _add_branch_checks(self) -> None:
        """Adds a check of each recorded branch not in `unchecked`. Raises `ValueError` if it cannot."""
        for condition, source_line in self.branches.items():
            if condition in self._unchecked:
                continue
            if not self._can_compute(condition):
                raise ValueError(
                    f"{source_line} branches on sizes in a way that a file cannot check; {_ADVICE}"
                )
            self.error_messages.append(
                f"this file needs {self._describe(condition)}, since {source_line} takes another branch "
                f"otherwise; to serve other sizes, {_ADVICE}"
            )
            assert_no_faults(self._compute(~condition).sum(), self.error_messages[-1])

    def _add_op_guard_checks(self) -> None:
        """Adds a check of what torch's own ops assumed, such as that two inputs have one batch size."""
        import sympy  # type: ignore[import-untyped]

        positive = {each: sympy.Dummy(positive=True, integer=True) for each in self._dimensions}
        guards: list[Expression] = []
        for guard in guards_of_trace([self._symbolic_size(symbol) for symbol in self._dimensions]):
            if not self._can_compute(guard) or (guards and _repeats_divisibility_guard(guard, guards[-1])):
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

    def _symbolic_size(self, symbol: Expression) -> Any:
        """Returns the input's symbolic size that a sympy symbol stands for."""
        _, tensor, dim = self._dimensions[symbol]
        return tensor.shape[dim]

    def _is_replaced(self, symbol: Expression) -> bool:
        """Returns whether torch has replaced a size's symbol with an expression that it found to be equal."""
        return str(self._symbolic_size(symbol)) != str(symbol)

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
    """Returns whether a guard's text only says that a size is not 0, or not 1.

    Torch's ops ask that only to work out strides, and run at those sizes too.
    """
    return guard.endswith((" != 0", " != 1"))


def _is_library_code(module: str) -> bool:
    """Returns whether a Python module is torch's or distembed's, whose branches on sizes change no result."""
    package = module.partition(".")[0]
    ours = package in ("distembed", "distembed_kernels") and not module.startswith("distembed.experiment")
    return ours or package == "torch"


def _repeats_divisibility_guard(guard: Expression, earlier: Expression) -> bool:
    """Returns whether `guard` is `n == k * (n // k)` and `earlier` is `n % k == 0`, as `view` records."""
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
    """Returns `{size: value}` if a condition is false only there, as `{n: 1}` for `n != 1`; else `{}`."""
    if not condition.is_Relational:
        return {}
    condition = condition.reversed if condition.lhs.is_Integer else condition
    size, relation, bound = condition.lhs, condition.rel_op, condition.rhs
    if relation == "!=" and bound.is_Integer:
        return {size: bound}
    return {size: bound * 0} if size.is_nonnegative and (relation, bound) in ((">", 0), (">=", 1)) else {}


def _canonical_program(program: ExportedProgram, sizes: Sizes) -> list[object]:
    """Returns a description of a program with `sizes` substituted, which is equal for equivalent programs."""
    inputs: dict[str, object] = {}
    for spec in program.graph_signature.input_specs:
        made_in_forward = spec.kind.name == "CONSTANT_TENSOR"
        inputs[spec.arg.name] = (
            _fingerprint(program.constants[spec.target]) if made_in_forward else spec.target
        )
    return [program.call_spec.out_spec, *_canonical_graph(program.graph_module, sizes, inputs)]


def _canonical_graph(module: GraphModule, sizes: Sizes, inputs: dict[str, object]) -> list[object]:
    """Lists a graph's ops with `sizes` substituted, leaving out the views that then change no shape.

    `inputs` maps each placeholder's name to the value that stands for it in the list.
    """

    def size_of(value: int | torch.SymInt) -> str:
        """Returns a size as text, with `sizes` substituted."""
        return str(value if isinstance(value, int) else unsimplified_expr(value).xreplace(sizes))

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
                (node.target, repr(map_arg((node.args, node.kwargs), lambda arg: _Unquoted(names[arg]))))
            )
    return steps


class _Unquoted(str):
    """A string that prints without quotes, so that a size that has become 1 reads like the number 1."""

    __repr__ = str.__str__


def _fingerprint(tensor: Tensor) -> tuple[torch.dtype, torch.Size, bytes]:
    """Returns a constant tensor's dtype, shape and hash, for comparing it."""
    data = tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
    return tensor.dtype, tensor.shape, hashlib.sha256(data.data).digest()
