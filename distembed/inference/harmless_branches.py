"""Finds the branches on a size whose other side traces to the same ops, so that a file can serve both.

Hugging Face models, for example, expand their position ids unless the batch size is 1. At that size the
expansion does nothing, so there is no reason to refuse it.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection
from itertools import combinations
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from distembed.inference._torch import unsimplified
from distembed.inference.size_checks import SizeChecks, Sizes

if TYPE_CHECKING:
    from torch.export import ExportedProgram

_MOST_BRANCHES = 3  # every combination of them takes a trace
_VIEWS = {f"aten.{name}.default" for name in ("expand", "view", "reshape", "alias")} | {"aten.slice.Tensor"}


def harmless_branches(
    conditions: Collection[Any], trace: Callable[[SizeChecks], ExportedProgram]
) -> set[Any]:
    """Those of the example's `conditions` that a file need not check. `trace` exports the model again."""
    candidates = {condition: sizes for condition in conditions if (sizes := _only_exception(condition))}
    if not candidates:
        return set()
    program = trace(SizeChecks(emit=False))

    def traces_alike(failing: tuple[Any, ...]) -> bool:
        sizes = {size: value for condition in failing for size, value in candidates[condition].items()}
        try:
            other = trace(checks := SizeChecks(emit=False, assumed=sizes))
        except Exception:  # the model raises on that side, or cannot be traced there
            return False
        return checks.branches.keys() <= set(conditions) and _steps(program, sizes) == _steps(other, sizes)

    harmless: list[Any] = []
    for condition in candidates:
        others = (some for count in range(len(harmless) + 1) for some in combinations(harmless, count))
        if len(harmless) < _MOST_BRANCHES and all(traces_alike((*some, condition)) for some in others):
            harmless.append(condition)
    return set(harmless)


def _only_exception(condition: Any) -> Sizes:
    """`{n: 1}` for `n != 1`, and nothing for a condition that fails at several sizes."""
    if not condition.is_Relational:
        return {}
    condition = condition.reversed if condition.lhs.is_Integer else condition
    size, relation, bound = condition.lhs, condition.rel_op, condition.rhs
    if relation == "!=" and bound.is_Integer:
        return {size: bound}
    return {size: bound * 0} if size.is_nonnegative and (relation, bound) in ((">", 0), (">=", 1)) else {}


def _steps(program: ExportedProgram, sizes: Sizes) -> list[Any]:
    """All that decides the program's results at these sizes."""
    inputs: dict[str, Any] = {}
    for spec in program.graph_signature.input_specs:
        made_in_forward = spec.kind.name == "CONSTANT_TENSOR"
        inputs[spec.arg.name] = _contents(program.constants[spec.target]) if made_in_forward else spec.target
    return [program.call_spec.out_spec, *_graph_steps(program.graph_module, sizes, inputs)]


def _graph_steps(module: GraphModule, sizes: Sizes, inputs: dict[str, Any]) -> list[Any]:
    """The graph's ops in order, with `sizes` filled in, and without the views that then change nothing."""

    def size_of(value: Any) -> str:
        return str(value if isinstance(value, int) else unsimplified(value).xreplace(sizes))

    def shape_of(node: Any) -> list[str]:
        return [size_of(size) for size in node.meta["val"].shape]

    steps: list[Any] = []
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
            steps.append(_graph_steps(getattr(module, str(node.target)), sizes, {}))
        elif node.op == "placeholder":
            steps.append(inputs.get(node.name))
        else:
            steps.append(
                (node.target, repr(map_arg((node.args, node.kwargs), lambda arg: _Name(names[arg]))))
            )
    return steps


class _Name(str):
    """Prints without quotes, so that a size that has become 1 reads as the number 1."""

    __repr__ = str.__str__


def _contents(tensor: Tensor) -> tuple[Any, ...]:
    data = tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
    return tensor.dtype, tensor.shape, hashlib.sha256(data.data).digest()
