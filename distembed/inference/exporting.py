"""`export`: a model as one `.pt2` file, for any batch size and number of ids."""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from distembed.files import replacing
from distembed.inference.assembly import copy_with
from distembed.inference.checks import restore_messages
from distembed.inference.collection import QuantizedCollection
from distembed.inference.portable import PortableCollection
from distembed.inference.quantizing import pack_unchanged
from distembed.inference.shared import PORTABLE
from distembed.inference.signature import Program, arguments_for, is_container, with_our_batches
from distembed.jagged import KeyedJaggedTensor

if TYPE_CHECKING:
    from torch.export import ExportedProgram

VERSION = 1
RECORD = "distembed.json"  # among the file's `extra_files`
_SMALL_BYTES = 2**27


def export(
    model: nn.Module, example_args: Sequence[Any], path: str | os.PathLike[str], *, portable: bool = True
) -> None:
    """Writes `model`, quantised or not, for `torch.export.load`.

    In the program a `KeyedJaggedTensor` argument is `(values, lengths)` or `(values, lengths, weights)`, in
    the example's key order; a `KeyedTensor` result is its values, a `JaggedTensor` `(values, lengths)`.
    A portable file loads with torch alone; the others run our kernels and need `import distembed`.
    """
    save(*trace(model, example_args, portable), Path(path))


def trace(model: nn.Module, example: Sequence[Any], portable: bool) -> tuple[ExportedProgram, dict[str, str]]:
    """The program, and the extra files that describe it."""
    if not isinstance(example, tuple | list):
        raise TypeError(
            f"example_args is a {type(example).__name__}, expected a tuple of the model's arguments"
        )
    example = with_our_batches(tuple(example))
    leaves = pytree.tree_leaves_with_path(example, is_leaf=is_container)
    batches = {pytree.keystr(where): leaf for where, leaf in leaves if isinstance(leaf, KeyedJaggedTensor)}
    served: dict[nn.Module, Any] = {
        each: each for each in model.modules() if isinstance(each, QuantizedCollection)
    }
    served |= pack_unchanged(model)
    shapes_only = any(collection.device.type == "meta" for collection in served.values())
    if portable:
        served = {old: PortableCollection(new) for old, new in served.items()}
    arguments = arguments_for(example, "meta" if shapes_only else None)
    program = _export(Program(copy_with(model, served), example), example, arguments, portable)
    _tidy(program, portable)
    described = {
        where: {"keys": list(batch.keys()), "weighted": batch.weights_or_none() is not None}
        for where, batch in batches.items()
    }
    return program, {RECORD: json.dumps({"version": VERSION, "portable": portable, "batches": described})}


def _export(module: nn.Module, example: tuple, arguments: tuple, portable: bool) -> ExportedProgram:
    from torch.export import Dim, ShapesCollection
    from torch.fx.experimental import _config

    shapes: Any = ShapesCollection()

    def mark(given: Any, argument: Any) -> None:
        for tensor in pytree.tree_leaves(argument):
            if isinstance(tensor, Tensor):
                # A model that fixes the size of a batch of bags is refused; other sizes it may fix.
                bags = isinstance(given, KeyedJaggedTensor)
                shapes[tensor] = [Dim.DYNAMIC if bags else Dim.AUTO] * tensor.dim()

    pytree.tree_map(mark, example, arguments, is_leaf=is_container)
    # Otherwise sizes 0 and 1 would be refused.
    with torch.no_grad(), _config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        program = torch.export.export(module, arguments, dynamic_shapes=shapes, strict=False)
        if portable and any(node.target in PORTABLE for node in program.graph.nodes):
            return program.run_decompositions(dict(PORTABLE))
        return program


def _tidy(program: ExportedProgram, portable: bool) -> None:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # bulky, and full of the author's paths
        if portable and getattr(node.target, "namespace", None) == "distembed":
            raise ValueError(
                f"the model calls {node.target}, which torch alone cannot run; use portable=False"
            )
    restore_messages(program.graph)
    # Stride checks inside torch's ops record that a size is not 0 or 1. Export assumes as much of any plain
    # dynamic size without refusing those sizes, but would refuse them for a batch size that is a quotient.
    program._guards_code = [guard for guard in program._guards_code if not guard.endswith((" != 0", " != 1"))]
    program.graph_module.recompile()


def save(program: ExportedProgram, extra_files: Mapping[str, str], path: Path) -> None:
    with replacing(path) as file:
        torch.export.save(program, file, extra_files=dict(extra_files))
        if file.tell() < _SMALL_BYTES:
            _deflate_text(file)


def _deflate_text(file: BinaryIO) -> None:
    """Torch stores the graph as plain JSON, which can outweigh a small model's weights."""
    with zipfile.ZipFile(file) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    file.seek(0)
    file.truncate()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in entries.items():
            archive.writestr(name, content, zipfile.ZIP_DEFLATED if name.endswith(".json") else None)
