"""Writes an exported program as ONNX, keeping its checks on ids and lengths. Each check asserts that a *fault
count*, the number of bad inputs, is 0.

ONNX has no assertion, and torch's converter drops them. So each check becomes a `Reshape` that cannot succeed
once there is a fault. Every runtime decides that on the host, and its error gives the node's name, which is
the check's message.
"""

from __future__ import annotations

import hashlib
import importlib.util
import logging
import re
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from distembed._torch import pytree
from distembed.files import Location, names_in, read_bytes, remove, replacing, write_bytes
from distembed.inference import onnx_pooling
from distembed.inference.collection import assert_no_faults

if TYPE_CHECKING:
    from onnxscript import ir
    from torch.export import ExportedProgram

OPSET = 18
_LARGEST_FILE = 2**31 - 2**26  # of weights: protobuf stops at 2 GiB
_SMALLEST_EXTERNAL = 1024  # bytes; a runtime needs the small tensors, such as shapes, in the graph
_ALIGNMENT = 2**16  # of external tensors, so that a runtime can map them


def check_installed() -> None:
    """Raises `ImportError`, saying what to install, unless the ONNX packages are there."""
    if not all(importlib.util.find_spec(name) for name in ("onnx", "onnxscript")):
        raise ImportError("an ONNX export needs two more packages; run: pip install onnx onnxscript")


def save(program: ExportedProgram, metadata: Mapping[str, str], path: Location) -> None:
    """Converts a program to ONNX and writes it. Weights of about 2 GB or more go to a data file beside it.

    Each file is synced before the next step, so a crash leaves either the old model or the new one, whole.
    The old model's data file is then deleted.
    """
    from onnxscript import ir

    model = _convert(program)
    model.metadata_props.update(metadata)
    pattern = re.compile(rf"{re.escape(path.name)}\.[0-9a-f]{{8}}\.data")
    outdated = set(filter(pattern.fullmatch, names_in(path.parent)))
    weights: list[Any] = list(model.graph.initializers.values())
    if sum(each.const_value.nbytes for each in weights) > _LARGEST_FILE:
        large = [each for each in weights if each.const_value.nbytes >= _SMALLEST_EXTERNAL]
        outdated.discard(_move_to_data_file(large, path))
    write_bytes(path, ir.to_proto(model).SerializeToString())
    for name in outdated:
        remove(path.parent / name)


def _move_to_data_file(weights: list[Any], path: Location) -> str:
    """Writes the weights beside `path`, points the graph at them, and returns the file's name.

    The name is a hash of the contents. So the earlier model keeps its weights until it is replaced, and ranks
    that export one model at once do not remove each other's file.
    """
    from onnxscript import ir

    contents = [each.const_value.numpy().reshape(-1).view("uint8") for each in weights]
    digest = hashlib.sha256()
    for data in contents:
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    name = f"{path.name}.{digest.hexdigest()[:8]}.data"
    with replacing(path.parent / name) as file:
        for value, data in zip(weights, contents, strict=True):
            file.write(bytes(-file.tell() % _ALIGNMENT))
            old = value.const_value
            value.const_value = ir.ExternalTensor(
                name, file.tell(), len(data), old.dtype, shape=old.shape, name=value.name
            )
            file.write(data)
    return name


def read_metadata(path: Location) -> dict[str, str]:
    """Returns an ONNX file's metadata. Raises `ValueError` if the file is not ONNX."""
    check_installed()
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    try:
        model = onnx.load_from_string(read_bytes(path))
    except DecodeError as error:
        raise ValueError(str(error)) from error
    return {entry.key: entry.value for entry in model.metadata_props}


def _convert(program: ExportedProgram) -> ir.Model:
    """Converts a program to an `onnx_ir.Model`, keeping its checks and rewriting ops that ONNX lacks."""
    # This logger would warn of each of torchvision's ops that it cannot find.
    registration = logging.getLogger("torch.onnx._internal.exporter._registration")
    with warnings.catch_warnings(), ExitStack() as undo:
        undo.callback(registration.setLevel, registration.level)
        registration.setLevel(logging.ERROR)
        warnings.simplefilter("ignore", FutureWarning)  # from torch's own use of its pytrees
        lacking = {
            torch.ops.aten.searchsorted.Tensor: _binary_search,
            torch.ops.aten.view.dtype: _view_bytes_as,
            torch.ops.aten._assert_async.msg: lambda holds, message: assert_no_faults(
                (holds == 0).sum(), message
            ),
        }
        if any(node.target in lacking for node in program.graph.nodes):
            program = program.run_decompositions(lacking)
        messages = _add_fault_outputs(program)
        converted = torch.onnx.export(program, opset_version=OPSET, verbose=False)
    assert converted is not None
    onnx_pooling.expand_pool_nodes(converted.model, OPSET)
    graph = converted.model.graph
    _turn_fault_outputs_into_checks(graph, messages)
    for kind, values in ("input", graph.inputs), ("output", graph.outputs):
        for number, value in enumerate(values):
            value.name = f"{kind}_{number}"
    for node in graph.all_nodes():
        node.metadata_props.clear()  # bulky, and full of the author's paths
        if node.op_type == "Gather" and all(
            each and each.shape and len(each.shape) == 1 for each in node.inputs
        ):
            node.op_type = "GatherElements"  # the same for vectors, and far faster in ONNX Runtime
    return converted.model


def _binary_search(keys: Tensor, values: Tensor, *, right: bool = False, **options: object) -> Tensor:
    """Implements `torch.searchsorted` on sorted 1-D keys with ops that ONNX has."""
    if keys.dim() != 1 or any(options.values()):
        return NotImplemented
    size, found = int(keys.shape[0]), torch.zeros_like(values, dtype=torch.int64)
    for bit in reversed(range(size.bit_length())):
        further = (found + 2**bit).clamp(max=size)
        passed = keys.index_select(0, further.flatten() - 1).view_as(values)
        found = torch.where(passed <= values if right else passed < values, further, found)
    return found


def _view_bytes_as(data: Tensor, dtype: torch.dtype) -> Tensor:
    """Implements `data.view(dtype)` with arithmetic, for a shared embedding's buffer.

    ONNX cannot reinterpret bytes. A runtime folds this into a constant once, as it loads the file.
    """
    if data.dtype != torch.uint8 or dtype not in (torch.int16, torch.float32):
        return NotImplemented
    *low, high = data.unflatten(-1, (-1, dtype.itemsize)).int().unbind(-1)
    if dtype == torch.int16:
        return (low[0] + 256 * torch.where(high < 128, high, high - 256)).to(dtype)
    exponent = 2 * (high % 128) + (low[2] >= 128)
    mantissa = low[0] + 2**8 * low[1] + 2**16 * (low[2] % 128) + 2**23 * (exponent > 0)
    unit = 2.0 ** (exponent.clamp(min=1) - 150).double()
    return (torch.where(high < 128, mantissa, -mantissa) * unit).to(dtype)


def _add_fault_outputs(program: ExportedProgram) -> list[str]:
    """Appends the fault count of each `assert_no_faults` to the program's outputs. Returns their messages."""
    from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument

    graph, found = program.graph, {}
    for check in graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
        condition, message = check.args
        if getattr(condition, "args", ())[1:] == (1,) and not message.startswith("Runtime assertion failed"):
            found[condition.args[0].args[0]] = message
    output = graph.output_node()
    output.args = ((*output.args[0], *found),)
    for faults in found:
        spec = OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(faults.name), None)
        program.graph_signature.output_specs.append(spec)
    call = program.module_call_graph[0].signature
    assert call is not None
    call.out_spec = pytree.tree_structure((0,) * len(program.graph_signature.user_outputs))
    program.graph_module.recompile()
    return list(found.values())


def _turn_fault_outputs_into_checks(graph: ir.Graph, messages: list[str]) -> None:
    """Removes the outputs that `_add_fault_outputs` added, and makes the graph fail unless all are 0."""
    from onnxscript import ir

    def add(op: str, *inputs: ir.Value, name: str | None = None, **attributes: int | list[int]) -> ir.Value:
        """Appends an ONNX node to the graph, and returns its output."""
        graph.append(node := ir.node(op, inputs, attributes, name=name))
        return node.outputs[0]

    if not messages:
        return
    one = add("Constant", value_ints=[1])
    zero = add("Constant", value_ints=[0])
    for number, message in reversed(list(enumerate(messages, 1))):
        size = add("Add", add("Reshape", graph.outputs.pop(), one), one)
        zero = add("Reshape", zero, size, name=f"check {number}: {message}")
    zero = add("Squeeze", zero)
    for number, value in enumerate(list(graph.outputs)):
        checked = add("Reshape", value, add("Add", add("Shape", value), zero), allowzero=1)
        checked.type, checked.shape = value.type, value.shape
        graph.outputs[number] = checked
