"""Checks that a `.pt2` archive holds tensors and a graph of tensor ops, and nothing else that would run.

`torch.export.load` unpickles files, loads compiled libraries, evaluates size expressions and guards, and
pastes names into generated Python. So every file of the archive, and every string of its graph, must have a
form that `distembed export` writes. What is not known to be harmless is refused.
"""

from __future__ import annotations

import ast
import io
import json
import re
import shutil
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, Any

import torch

from distembed.experiment.errors import quoted_value

_JSON_FILES = (
    "models/model.json",
    "data/weights/model_weights_config.json",
    "data/constants/model_constants_config.json",
)
_EXAMPLE = "data/sample_inputs/model.pt"
_RAW_FILE = re.compile(
    r"data/weights/weight_\d+|data/constants/tensor_\d+|extra/[\w.]+"
    r"|archive_format|archive_version|byteorder|\.data/(version|serialization_id)"
)
_NAME = re.compile(r"[\w.@]*")  # of a node, an argument or a module's path
# Text that is never run: an op's argument, such as a check's message, and notes for debugging.
_NOTE = re.compile(
    r"/graph_module/graph/nodes(/inputs/arg/as_graph/graph/nodes)*"
    r"(/inputs/arg/as_string|/metadata/(nn_module_stack|torch_fn|from_node|custom))"
)
_SIGNATURE = re.compile("/graph_module/module_call_graph/signature/(in|out)_spec")
_TARGET = re.compile(
    r"torch\.ops\.(aten|prims|quantized|distembed)\.\w+\.(?!_)\w+"
    r"|torch\.ops\.higher_order\.(cond|while_loop|wrap_with_set_grad_enabled|wrap_with_autocast)"
    r"|torch\._?sym_(not|int|float|max|min|ite|sum|sqrt)|math\.(ceil|floor|trunc)"
    r"|_operator\.(eq|ne|l[et]|g[et]|add|sub|mul|floordiv|truediv|mod|pow|neg|pos|and_|or_|[lr]shift|getitem)"
)
_OPS_WITH_FILES = re.compile(r"torch\.ops\.aten\.(from_file|save|_print|print|warn)\.")
_FUNCTIONS = frozenset(
    # Of sympy and torch, in a size expression.
    "Symbol Integer Float Rational Add Mul Pow Abs Max Min Mod PythonMod FloorDiv CleanDiv CeilDiv "
    "Equality Unequality LessThan StrictLessThan GreaterThan StrictGreaterThan Eq Ne And Or Not Piecewise "
    "ExprCondPair ModularIndexing Where CeilToInt FloorToInt LShift RShift PowByNatural FloatPow "
    "floor ceiling FloatTrueDiv IntTrueDiv TruncToFloat TruncToInt RoundToInt RoundDecimal ToFloat Identity "
    # Of Python, in a guard.
    "min max abs int float round".split()
)
_METHODS = "size", "stride", "storage_offset", "floor", "ceil", "trunc"
_VARIABLE = re.compile(r"[a-z]{1,3}\d+|L|math|true|false|oo|int_oo")


class ForeignCode(Exception):
    """The archive holds something that could run code. The message says what."""


def copy_checked(archive: zipfile.ZipFile, copy: IO[bytes], trust_code: bool) -> None:
    """Copies `archive` into `copy` as a new zip. Raises `ForeignCode` if an entry could run code when loaded.

    torch has another zip reader than Python. Given the copy, it cannot see any file but the checked ones.
    Copying also verifies the checksums, which torch's reader does not; with `trust_code` it does only that.
    """
    with zipfile.ZipFile(copy, "w") as checked:
        for entry, name in {entry.partition("/")[2]: entry for entry in archive.namelist()}.items():
            with checked.open(f"archive/{entry}", "w", force_zip64=True) as target:
                if trust_code or _RAW_FILE.fullmatch(entry):
                    with archive.open(name) as source:
                        shutil.copyfileobj(source, target, 1 << 20)
                else:
                    _check_file(entry, content := archive.read(name))
                    target.write(content)
    copy.seek(0)


def _check_file(name: str, content: bytes) -> None:
    """Raises `ForeignCode` if this file of the archive could run code when it is loaded."""
    if name == _EXAMPLE:
        try:
            example = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        except Exception:  # torch would then load it with the full unpickler
            example = None
        if not _holds_only_tensors(example):
            raise ForeignCode(f"a pickle of more than tensors, in {name}")
    elif name not in _JSON_FILES:
        raise ForeignCode(f"the file {quoted_value(name)}")
    else:
        for json_path, text in set(_strings_with_paths(json.loads(content), "")):
            if not _validator_for(json_path)(text):
                raise ForeignCode(f"the {json_path.rpartition('/')[2] or 'name'} {quoted_value(text)}")


def _holds_only_tensors(example: Any) -> bool:
    """Returns whether the example inputs hold only tensors, in tuples, lists and empty dicts.

    torch would paste a dict's keys into the code of guards.
    """
    if type(example) in (tuple, list):
        return all(map(_holds_only_tensors, example))
    return type(example) is torch.Tensor or (type(example) is dict and not example)


def _strings_with_paths(value: object, json_path: str) -> Iterator[tuple[str, str]]:
    """Yields `(path, string)` for each string in a JSON value, with paths such as `/graph/nodes/name`.

    Dict keys have the path "". Raises `ForeignCode` at an entry with `use_pickle`.
    """
    if isinstance(value, dict):
        if value.get("use_pickle"):
            raise ForeignCode("a pickled weight or constant")
        for key, each in value.items():
            yield "", key
            yield from _strings_with_paths(each, f"{json_path}/{key}")
    elif isinstance(value, list):
        for each in value:
            yield from _strings_with_paths(each, json_path)
    elif isinstance(value, str):
        yield json_path, value


def _validator_for(json_path: str) -> Callable[[str], object]:
    """Returns a function that says whether a string is safe at this path of the archive's JSON.

    torch does not check the types of fields, so a rule that allows quotes must apply to one exact path only.
    """
    if _NOTE.fullmatch(json_path):
        return lambda _: True
    if _SIGNATURE.fullmatch(json_path):
        return _is_plain_tree_spec
    return _RULES.get(json_path.rpartition("/")[2], _NAME.fullmatch)


def _is_allowed_op(name: str) -> bool:
    """Returns whether a graph node may call this op: it is on the allowlist, and touches no file."""
    return bool(_TARGET.fullmatch(name)) and not _OPS_WITH_FILES.match(name)


def _is_size_expression(text: str) -> bool:
    """Returns whether `text`, which torch will evaluate, is only arithmetic on tensor sizes."""
    try:
        return '"' not in text and text.isascii() and _is_allowed_syntax(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, RecursionError):
        return False


def _is_allowed_syntax(node: ast.AST) -> bool:
    """Returns whether a syntax tree holds only numbers, size variables and allowed operations on them."""
    match node:
        case ast.Constant(value):
            return isinstance(value, int | float)
        case ast.Name(name):
            return bool(_VARIABLE.fullmatch(name))
        # Other sympy classes evaluate a string argument, so only these may have one.
        case ast.Call(ast.Name("Symbol" | "Float"), [ast.Constant(str(text))], keywords):
            plain = re.fullmatch(r"[a-z]{1,3}\d+|-?[\d.]+(e[-+]?\d+)?", text)
            return bool(plain) and all(each.arg and _is_allowed_syntax(each.value) for each in keywords)
        case ast.Call(ast.Name(name), arguments, []):
            return name in _FUNCTIONS and all(map(_is_allowed_syntax, arguments))
        case ast.Call(ast.Attribute(owner, method), arguments, []):
            return method in _METHODS and all(map(_is_allowed_syntax, [owner, *arguments]))
        case ast.Subscript(ast.Name("L"), ast.Constant(str(key))):
            return key.isidentifier()
        case ast.Subscript(owner, ast.Constant(int())):
            return _is_allowed_syntax(owner)
        case ast.BinOp() | ast.UnaryOp() | ast.BoolOp() | ast.Compare() | ast.IfExp():
            return all(
                _is_allowed_syntax(each) for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)
            )
    return False


def _is_plain_tree_spec(text: str) -> bool:
    """Returns whether a serialised pytree spec has only tuples, lists and empty dicts.

    Other node types can name modules to import.
    """

    def is_plain(spec: dict[str, Any]) -> bool:
        kinds = (None, None), ("builtins.tuple", "null"), ("builtins.list", "null"), ("builtins.dict", "[]")
        return (spec["type"], spec["context"]) in kinds and all(map(is_plain, spec["children_spec"]))

    return is_plain(json.loads(text)[1])


_RULES: dict[str, Callable[[str], object]] = {
    "target": _is_allowed_op,
    "expr_str": _is_size_expression,
    "guards_code": _is_size_expression,
    "path_name": re.compile(r"(weight|tensor)_\d+").fullmatch,
    "torch_version": re.compile(r"[\w.+-]*").fullmatch,
    "as_float": re.compile(r"-?\w*").fullmatch,  # infinities and NaN are written as text
    "as_floats": re.compile(r"-?\w*").fullmatch,
}
