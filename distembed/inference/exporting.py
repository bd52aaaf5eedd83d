"""`export`: writes a model as one `.pt2` or ONNX file, for any batch size and number of ids. The exported
program takes and returns plain tensors in place of the *containers* `KeyedJaggedTensor`, `JaggedTensor` and
`KeyedTensor`. A *portable* program calls only torch's own ops.
"""

from __future__ import annotations

import json
import logging
import zipfile
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO

import torch
from torch import Tensor, nn
from torch.fx import Graph

from distembed._torch import pytree
from distembed.errors import InputError
from distembed.files import PathOrUrl, locate, replacing
from distembed.inference import onnx_file
from distembed.inference._torch import tracing_sizes_from_zero
from distembed.inference.collection import QuantizedCollection
from distembed.inference.gate import blocking_updates, checkpoint_of
from distembed.inference.portable import DECOMPOSITIONS, portable_copies
from distembed.inference.quantizing import frozen_copy, pack_without_quantizing
from distembed.inference.size_checks import SizeChecks, harmless_branches, is_stride_check
from distembed.jagged import JaggedTensor, KeyedJaggedTensor, KeyedTensor, is_batch

if TYPE_CHECKING:
    from torch.export import ExportedProgram

VERSION = 1
RECORD = "distembed.json"  # among the file's `extra_files`
_SMALL_BYTES = 2**27  # a smaller file is rewritten with its JSON compressed
_CONTAINERS = KeyedJaggedTensor, JaggedTensor, KeyedTensor
_log = logging.getLogger("distembed")


def export(
    model: nn.Module,
    example_args: Sequence[Any],
    path: PathOrUrl,
    *,
    portable: bool = True,
    extra_files: Mapping[str, str] | None = None,
) -> None:
    """Writes a model as one file for `torch.export.load`, or as ONNX if `path` ends in `.onnx`.

    The program takes and returns plain tensors. A `KeyedJaggedTensor` argument becomes `(values, lengths)` or
    `(values, lengths, weights)`, in the example's key order. A `KeyedTensor` result becomes its values, and a
    `JaggedTensor` becomes `(values, lengths)`.

    The batch size and the number of ids are free, except that the file refuses sizes at which the model would
    take another Python branch. It keeps the example's shapes and bag lengths, but none of its values.

    Args:
        model: A float, sharded, quantised or multi-device model. For a sharded one, every rank calls this.
        example_args: A tuple of the model's arguments.
        path: A path or URL. An existing file is replaced atomically.
        portable: Whether the file loads with torch alone. If not, it runs distembed's kernels, and needs
            `import distembed` before it is loaded.
        extra_files: Texts to store by name, as `torch.export.save` does. ONNX keeps them as metadata.

    Raises:
        InputError: The example is a variable batch, or lacks a feature.
        ValueError: The model holds something that this kind of file cannot.

    Example:
        >>> de.export(de.quantize(model), (batch,), "model.pt2")
        >>> program = torch.export.load("model.pt2").module()
        >>> program((batch.values(), batch.lengths())).shape
        torch.Size([2, 32])
    """
    with blocking_updates(model):
        program, record = trace(model, example_args, portable, is_onnx(path))
        save(program, {**(extra_files or {}), **record}, path)


def is_onnx(path: PathOrUrl) -> bool:
    return locate(path).suffix.lower() == ".onnx"


def trace(
    model: nn.Module, example: Sequence[Any], portable: bool, for_onnx: bool = False
) -> tuple[ExportedProgram, dict[str, str]]:
    """Exports a frozen copy of the model in memory. Returns the program, and the `extra_files` for `save`."""
    if for_onnx:
        if not portable:
            raise ValueError("an ONNX file cannot hold distembed's kernels; leave out portable=False")
        onnx_file.check_installed()
    if not isinstance(example, tuple | list):
        raise TypeError(
            f"example_args is a {type(example).__name__}, expected a tuple of the model's arguments"
        )
    example = _convert_torchrec_batches(tuple(example))
    leaves = pytree.tree_leaves_with_path(example, is_leaf=_is_container)
    batches = {pytree.keystr(where): leaf for where, leaf in leaves if isinstance(leaf, KeyedJaggedTensor)}
    quantized: dict[nn.Module, QuantizedCollection] = {
        each: each for each in model.modules() if isinstance(each, QuantizedCollection)
    }
    quantized |= pack_without_quantizing(model)
    shapes_only = any(collection.device.type == "meta" for collection in quantized.values())
    served = portable_copies(quantized, for_onnx) if portable else quantized
    arguments = _tracing_arguments(example, "meta" if shapes_only else None)
    frozen = frozen_copy(model, served)

    def traced(checks: SizeChecks) -> ExportedProgram:
        """Exports the frozen copy once, with `checks` recording and checking its branches on sizes."""
        return _export_with_dynamic_sizes(_PlainTensorModel(frozen, example, checks), example, arguments)

    program = traced(checks := SizeChecks(for_onnx))
    if harmless := harmless_branches(checks.branches, traced):
        program = traced(checks := SizeChecks(for_onnx, unchecked=harmless))
    for message in checks.error_messages:
        _log.warning("export: %s", message)
    if portable and any(node.target in DECOMPOSITIONS for node in program.graph.nodes):
        with torch.no_grad(), tracing_sizes_from_zero():
            program = program.run_decompositions(dict(DECOMPOSITIONS))
    _clean_up(program, portable)
    described = {
        where: {"keys": list(batch.keys()), "weighted": batch.weights_or_none() is not None}
        for where, batch in batches.items()
    }
    record = {"version": VERSION, "portable": portable, "batches": described}
    if checkpoint := checkpoint_of(model):
        record["checkpoint"] = checkpoint
    return program, {RECORD: json.dumps(record)}


def _export_with_dynamic_sizes(module: nn.Module, example: tuple, arguments: tuple) -> ExportedProgram:
    """Calls `torch.export.export` with every size dynamic. `arguments` is `example` as plain tensors."""
    from torch.export import Dim, ShapesCollection

    shapes: Any = ShapesCollection()

    def mark_dynamic(given: object, argument: object) -> None:
        """Marks every dimension of one argument's tensors as dynamic."""
        for tensor in pytree.tree_leaves(argument):
            if isinstance(tensor, Tensor):
                # A model that fixes the size of a batch of bags is refused; other sizes it may fix.
                is_sparse = isinstance(given, KeyedJaggedTensor)
                shapes[tensor] = [Dim.DYNAMIC if is_sparse else Dim.AUTO] * tensor.dim()

    pytree.tree_map(mark_dynamic, example, arguments, is_leaf=_is_container)
    with torch.no_grad(), tracing_sizes_from_zero():
        return torch.export.export(module, arguments, dynamic_shapes=shapes, strict=False)


def _clean_up(program: ExportedProgram, portable: bool) -> None:
    """Removes stack traces and redundant checks from a program, and restores its assertions' messages.

    Raises `ValueError` if `portable` is set and the program calls one of distembed's ops.
    """
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # bulky, and full of the author's paths
        if portable and getattr(node.target, "namespace", None) == "distembed":
            raise ValueError(
                f"the model calls {node.target}, which torch alone cannot run; use portable=False"
            )
    _restore_assert_messages(program.graph)
    # Export checks the operand of every cast. Only an input can differ from the trace.
    casts = program.graph.find_nodes(
        op="call_function", target=torch.ops.aten._assert_tensor_metadata.default
    )
    for check in casts:
        if check.args[0].op != "placeholder":
            program.graph.erase_node(check)
    # The model's own branches on sizes 0 and 1 are checked in the graph.
    program._guards_code = [guard for guard in program._guards_code if not is_stride_check(guard)]
    program.graph_module.recompile()


def save(program: ExportedProgram, extra_files: Mapping[str, str], path: PathOrUrl) -> None:
    """Writes a traced program to `path` atomically, as `.pt2` or ONNX by its suffix."""
    if is_onnx(path):
        onnx_file.save(program, extra_files, locate(path))
        return
    with replacing(path) as file:
        torch.export.save(program, file, extra_files=dict(extra_files))
        if file.tell() < _SMALL_BYTES:
            _compress_json(file)


def _compress_json(file: BinaryIO) -> None:
    """Compresses a `.pt2` archive's JSON in place, since it can outweigh a small model's weights."""
    with zipfile.ZipFile(file) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    file.seek(0)
    file.truncate()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in entries.items():
            archive.writestr(name, content, zipfile.ZIP_DEFLATED if name.endswith(".json") else None)


def _restore_assert_messages(graph: Graph) -> None:
    """Copies the message of each of distembed's assertions to the duplicate that `torch.export` adds.

    The duplicate comes first, so it is the one that fails, and its own message names only a symbol.
    """
    checks = graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default)
    subjects = {check: tuple(getattr(check.args[0], "all_input_nodes", ())) for check in checks}
    worded = [check for check in checks if not str(check.args[1]).startswith("Runtime assertion failed")]
    messages = {subjects[check]: check.args[1] for check in worded}
    for check in checks:
        if check not in worded and subjects[check] in messages:
            check.update_arg(1, messages[subjects[check]])


def _is_container(value: object) -> bool:
    return isinstance(value, _CONTAINERS)


def _convert_torchrec_batches(example: tuple) -> tuple:
    """Converts each TorchRec `KeyedJaggedTensor` to distembed's, so that the file loads without TorchRec."""

    def convert(path: pytree.KeyPath, value: Any) -> Any:
        """Converts a batch, and passes other values through. Raises `InputError` for a variable batch."""
        if not is_batch(value):
            return value
        if value.variable_stride_per_key() or value.inverse_indices_or_none() is not None:
            raise InputError(
                f"example_args{pytree.keystr(path)} is a variable batch, expected one batch size for all keys"
            )
        return KeyedJaggedTensor(value.keys(), value.values(), value.weights_or_none(), value.lengths())

    return pytree.tree_map_with_path(convert, example, is_leaf=is_batch)


def _as_argument(value: Any) -> Any:
    """Converts a container to the plain tensors that the exported program takes in its place."""
    if isinstance(value, KeyedTensor):
        return value.values()
    if not _is_container(value):
        return value
    tensors = value.values(), value.lengths().reshape(-1), value.weights_or_none()
    return tuple(tensor for tensor in tensors if tensor is not None)


def _as_result(value: object) -> object:
    """Converts a container to the plain tensors that the exported program returns in its place."""
    return (value.values(), value.lengths()) if isinstance(value, JaggedTensor) else _as_argument(value)


def _as_container(example: Any, argument: Any) -> Any:
    """Rebuilds a container like `example` from plain tensors; the inverse of `_as_argument`."""
    if isinstance(example, KeyedTensor):
        return KeyedTensor(example.keys(), example.length_per_key(), argument, example.key_dim())
    if not _is_container(example):
        return argument
    tensors = dict(zip(("values", "lengths", "weights"), argument, strict=False))
    if isinstance(example, JaggedTensor):
        return JaggedTensor(**tensors)
    return KeyedJaggedTensor(example.keys(), **tensors)


class _PlainTensorModel(nn.Module):
    """Wraps a model so that it takes and returns plain tensors, and checks their sizes."""

    def __init__(self, model: nn.Module, example: tuple, checks: SizeChecks) -> None:
        super().__init__()
        self.model, self.checks = model, checks
        self.rebuild = lambda arguments: pytree.tree_map(
            _as_container, example, arguments, is_leaf=_is_container
        )

    def forward(self, *arguments: Any) -> Any:
        """Rebuilds the containers, calls the model, and flattens its results."""
        inputs = [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, Tensor)]
        result = self.checks.run(inputs, lambda: self.model(*self.rebuild(arguments)))
        return pytree.tree_map(_as_result, result, is_leaf=_is_container)


def _tracing_arguments(example: tuple, device: str | None) -> tuple:
    """Returns plain tensors shaped like `example`, to trace with, on `device` if one is given.

    The file keeps them, so all are zero except the bags' lengths. A trace at size 0 or 1 may hold only for
    that size, so such a batch is padded to 2 samples and 2 ids.
    """
    leaves = pytree.tree_leaves(example, is_leaf=_is_container)
    small_batch_sizes = {leaf.stride() for leaf in leaves if isinstance(leaf, KeyedJaggedTensor)} & {0, 1}

    def zeroed_and_padded(value: Any) -> Any:
        """Returns one argument as zeroed plain tensors, padded if its batch has fewer than 2 samples."""
        argument = pytree.tree_map_only(Tensor, torch.zeros_like, _as_argument(value))
        if isinstance(value, KeyedJaggedTensor | JaggedTensor):
            argument = argument[0], value.lengths().reshape(-1), *argument[2:]
        if isinstance(value, KeyedJaggedTensor):
            values, lengths, *weights = argument
            lengths = _pad_to_two_rows(lengths.view(len(value.keys()), value.stride()).T).T.flatten().clone()
            lengths[-1] += max(2 - len(values), 0)
            return _pad_to_two_rows(values), lengths, *map(_pad_to_two_rows, weights)
        per_sample = isinstance(argument, Tensor) and argument.dim() and len(argument) in small_batch_sizes
        return _pad_to_two_rows(argument) if per_sample else argument

    return pytree.tree_map_only(
        Tensor,
        lambda tensor: tensor.detach().to(device or tensor.device, copy=True).contiguous(),
        pytree.tree_map(zeroed_and_padded, example, is_leaf=_is_container),
    )


def _pad_to_two_rows(rows: Tensor) -> Tensor:
    """Pads a tensor with zeros to at least two rows."""
    return torch.cat([rows, rows.new_zeros(max(2 - len(rows), 0), *rows.shape[1:])])
