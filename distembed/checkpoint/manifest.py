"""The manifest: the JSON file that says where each saved tensor, or *array*, is stored. An array is cut into
rectangular *pieces*. Its *parts* are its `weight` and, for a table, the optimizer moments `first` and
`second`. A rank's *receipt* lists the files and pieces that it wrote.

A manifest may come from anywhere, so `read` validates all of it. Nested Python values are stored without
pickle; a type that JSON lacks is written as `{kind: contents}`. The format is described in
docs/reference/formats.md.
"""

import json
import math
import re
import zlib
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distembed.errors import CheckpointError
from distembed.files import Location, exists, names_in, read_bytes
from distembed.table.index import is_held
from distembed.table.initial import Initial
from distembed.tables import Dynamic

NAME, FORMAT = "manifest.json", "distembed checkpoint"
VERSION = 3  # 1 had no dynamic tables, and 2 no layers
INDEX_PARTS = "ids", "scores"  # what a dynamic table's pieces hold for each row, beside its `parts`
# Rows that were never written are not stored, so a change to what `Initial.fill` gives needs a new number.
INITIALISER = 2  # 1 had no normal distribution
DATA_FOLDER = re.compile(r"data-[0-9a-f]{16}")
_FILE = re.compile(r"\d+-\d+\.safetensors")
DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
_MAX_CUT_AXES = 8

Json = Any  # what `json.loads` gives; a manifest that is read may hold anything anywhere
Box = tuple[range, ...]
Receipt = dict[str, Json]  # what one rank has written: its `files` and `pieces`, and rank 0's `header`
_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, type] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}


class Piece(NamedTuple):
    """A rectangle of an array. Each of its parts is the tensor `<name>/<part>` in `file`."""

    file: str
    name: str
    box: Box
    num_stored_rows: (
        int | None
    )  # None if all rows are stored; else `<name>/rows` has the stored rows' numbers
    layer: int = 0  # layer 0 covers the array; a row in a higher layer replaces the same row below

    def to_json(self, array: str) -> dict[str, Json]:
        """Returns the piece's entry in the manifest."""
        corners = {"start": [axis.start for axis in self.box], "stop": [axis.stop for axis in self.box]}
        entry = {
            "array": array,
            **corners,
            "listed": self.num_stored_rows,
            "file": self.file,
            "name": self.name,
        }
        return entry | {"layer": self.layer} if self.layer else entry


class Clock(NamedTuple):
    """A dynamic table's step count and `ttl`, which together say which stored rows have expired."""

    steps: int
    ttl: int | None

    def is_live(self, scores: Tensor) -> Tensor:
        """Returns a mask of the rows that hold an unexpired id, given each row's eviction score."""
        return is_held(scores, Dynamic(ttl=self.ttl), self.steps)


@dataclass
class Array:
    """A saved tensor: a table with its optimizer moments, a dense tensor, or the `[capacity, 2]` ids and
    admission counters of the ids that a dynamic table has seen but not yet given a row.

    The last two have `weight` as their only part.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    parts: dict[str, int]  # each part's number of dimensions; row-wise optimizer state has one
    initial: Initial | None = None
    dynamic: Clock | None = None
    pieces: list[Piece] = field(default_factory=list)  # sorted by layer

    @cached_property
    def piece_row_bounds(self) -> np.ndarray:
        """The start row and the stop row of every piece, as `[2, pieces]`."""
        return np.array([(piece.box[0].start, piece.box[0].stop) for piece in self.pieces]).T

    @property
    def has_initial_rows(self) -> bool:
        """Whether some rows were never written, and are recomputed from `initial` when they are read."""
        return any(piece.num_stored_rows is not None and not piece.layer for piece in self.pieces)

    @property
    def stored_parts(self) -> dict[str, int]:
        """Each stored part's number of dimensions: `parts`, plus a dynamic table's `ids` and `scores`."""
        return self.parts | dict.fromkeys(INDEX_PARTS if self.dynamic else (), 1)

    def dtype_of(self, part: str) -> torch.dtype:
        """Returns the dtype in which a part is stored."""
        if part in INDEX_PARTS:
            return torch.int64
        return self.dtype if part == "weight" else torch.float32

    def to_json(self) -> dict[str, Json]:
        """Returns the array's entry in the manifest, without its pieces."""
        entry = {"shape": self.shape, "dtype": str(self.dtype), "parts": self.parts}
        if self.dynamic:
            entry["dynamic"] = self.dynamic._asdict()
        if self.initial is None:
            return entry
        optional = {name: value for name in ("earlier", "std") if (value := getattr(self.initial, name))}
        initial = {"key": self.initial.key, "low": self.initial.low, "high": self.initial.high, **optional}
        return entry | {"initial": {**initial, "version": INITIALISER}}


@dataclass
class Manifest:
    """A manifest that has been parsed and validated."""

    checksum: str
    folder: Location
    files: dict[str, tuple[int, int]]  # size and CRC-32
    arrays: dict[
        str, Array
    ]  # a table's name is `tables/<name>`, and its admission counters' `waiting/<name>`
    dense: dict[str, Json]  # by `state_dict` key, as `encode_value` gives it
    optimizers: list[dict[str, Json]]  # with schedulers and scalers; `companions` in the file
    extra: Json
    stamps: dict[str, Json]  # by file; see `data_files.size_and_stamp`
    by_rank: list[dict[str, Json]]  # what differed from rank 0's `dense` and `optimizers`; empty if nothing


def data_file_name(rank: int, number: int) -> str:
    """Returns the name of a rank's `number`-th data file."""
    return f"{rank}-{number}.safetensors"


def build_manifest(folder: str, receipts: Sequence[Receipt]) -> bytes:
    """Returns the manifest's bytes for the data folder named `folder`, from all ranks' receipts."""
    header = receipts[0]["header"]
    body = {"format": FORMAT, "version": VERSION, "folder": folder, **header}
    body["files"] = {name: entry for receipt in receipts for name, entry in receipt["files"].items()}
    body["pieces"] = [piece for receipt in receipts for piece in receipt["pieces"]]
    text = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in body.items()) + "}\n"
    return _checksum_line(text.encode()) + b"\n" + text.encode()


def _checksum_line(rest: bytes) -> bytes:
    """Returns the manifest's first line, which opens its JSON with the checksum of `rest`."""
    return b'{"crc32": %d,' % zlib.crc32(rest)


def current_and_replaced_folders(text: bytes) -> tuple[str | None, list[str]]:
    """Returns the name of a manifest's data folder, and the names of the folders that it replaced.

    A damaged manifest gives `(None, [])`.
    """
    first, _, rest = text.partition(b"\n")
    if first != _checksum_line(rest):
        return None, []
    body = json.loads(text)
    return body.get("folder"), body.get("replaces", [])


def read(root: Location) -> Manifest:
    """Reads and validates the manifest in the folder `root`. Raises `CheckpointError` for any fault."""
    path = root / NAME
    try:
        try:
            text = read_bytes(path)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise _no_checkpoint_error(root) from None
        body = json.loads(text)
        _require(body["format"] == FORMAT, f"its format is {body['format']!r}, expected {FORMAT!r}")
        if body["version"] not in range(1, VERSION + 1):
            raise CheckpointError(
                f"{path} has format version {body['version']!r}, and this distembed reads versions 1 to "
                f"{VERSION}; upgrade distembed"
            )
        first, _, rest = text.partition(b"\n")
        _require(first == _checksum_line(rest), "it does not match its checksum")
        return _parse_manifest(root, body)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        reason = error if isinstance(error, ValueError) else repr(error)
        raise CheckpointError(f"{path} is damaged: {reason}") from error


def _no_checkpoint_error(root: Location) -> CheckpointError:
    """Returns the error for a folder without a manifest, with the likely cause."""
    if exists(root / ".metadata"):
        return CheckpointError(
            f"{root} was written by torch.distributed.checkpoint, whose pickles can run code; if you "
            "trust it, read it with torch.distributed.checkpoint.load(model.state_dict(), ...)"
        )
    cause = ""
    with suppress(NotADirectoryError):
        if any(map(DATA_FOLDER.fullmatch, names_in(root))):
            cause = ", as when the first save to it has not finished"
    return CheckpointError(f"{root} holds no checkpoint: {root / NAME} is missing{cause}")


def _require(condition: object, message: str) -> None:
    """Raises `ValueError` with the message `message` unless the condition holds."""
    if not condition:
        raise ValueError(message)


def _check_non_negative_ints(values: Json) -> tuple[int, ...]:
    """Returns the values as a tuple, or raises `ValueError` unless each is a non-negative int64."""
    _require(all(type(each) is int and 0 <= each < 2**63 for each in values), f"{values!r} are not counts")
    return tuple(values)


def _parse_manifest(root: Location, body: dict[str, Json]) -> Manifest:
    """Validates the manifest's JSON and converts it. Raises `ValueError` or a lookup error if it is wrong."""
    _require(DATA_FOLDER.fullmatch(body["folder"]), f"{body['folder']!r} is not the name of a data folder")
    files = {}
    for name, entry in body["files"].items():
        _require(_FILE.fullmatch(name), f"{name!r} is not the name of a data file")
        size, crc = _check_non_negative_ints((entry["bytes"], entry["crc32"]))
        files[name] = size, crc
    arrays = {name: _parse_array(name, each) for name, each in body["arrays"].items()}
    for each in body["pieces"]:
        name, num_stored_rows, (layer,) = (
            each["array"],
            each["listed"],
            _check_non_negative_ints([each.get("layer", 0)]),
        )
        array, box = (
            arrays[name],
            tuple(
                map(range, _check_non_negative_ints(each["start"]), _check_non_negative_ints(each["stop"]))
            ),
        )
        inside = all(axis and axis.stop <= size for axis, size in zip(box, array.shape, strict=True))
        _require(inside, f"a piece of {name} lies outside it")
        _require(each["file"] in files, f"a piece of {name} is in the unlisted file {each['file']!r}")
        if array.dynamic or name.startswith("waiting/") or (layer and array.initial):
            _require(
                num_stored_rows is not None and _check_non_negative_ints([num_stored_rows]),
                f"a piece of {name} does not list its rows",
            )
        elif num_stored_rows is not None or layer:
            _require(
                array.initial and _check_non_negative_ints([num_stored_rows]),
                f"{name} has rows missing and no initial values",
            )
            if (version := body["arrays"][name]["initial"]["version"]) not in range(1, INITIALISER + 1):
                raise _initialiser_error(f"{name} in {root}", version)
        array.pieces.append(Piece(each["file"], str(each["name"]), box, num_stored_rows, layer))
    locations = [(piece.file, piece.name) for array in arrays.values() for piece in array.pieces]
    _require(len(set(locations)) == len(locations), "two pieces are stored in one place")
    for name, array in arrays.items():
        array.pieces.sort(key=lambda piece: piece.layer)
        _require(_is_covered_once(array), f"the pieces of {name} overlap or leave a gap")
        if name.startswith("waiting/"):
            table = arrays[name.replace("waiting", "tables", 1)]
            suits = table.dynamic and (array.shape, array.dtype) == ((table.shape[0], 2), torch.int64)
            _require(suits, f"{name} is not the waiting list of a dynamic table")
    optimizers = [
        {**each, "class": str(each["class"]), "state": each["state"]} for each in body["companions"]
    ]
    return Manifest(
        checksum=str(body["crc32"]),
        folder=root / body["folder"],
        files=files,
        arrays=arrays,
        dense=dict(body["dense"]),
        optimizers=optimizers,
        extra=body["extra"],
        stamps={name: entry.get("stamp") for name, entry in body["files"].items()},
        by_rank=[dict(each) for each in body.get("by_rank", ())],
    )


def _parse_array(name: str, entry: dict[str, Json]) -> Array:
    """Validates and converts one entry of the manifest's `arrays`."""
    shape, parts = _check_non_negative_ints(entry["shape"]), dict(entry["parts"])
    array = Array(shape, DTYPES[entry["dtype"]], parts)
    allowed = {("weight", len(shape))}
    if name.startswith("tables/"):
        _require(len(shape) == 2 and array.dtype.is_floating_point, f"{name} is not a matrix of floats")
        allowed |= {("first", 2), ("second", 2), ("second", 1)}
        array.initial = _parse_initial(name, entry["initial"], shape[0])
        if "dynamic" in entry:
            array.dynamic = steps, ttl = Clock(**entry["dynamic"])
            usable = max(_check_non_negative_ints([steps, 1 if ttl is None else ttl])) < 2**31 and ttl != 0
            _require(usable, f"{name} has a bad clock")
            if (version := entry["initial"]["version"]) not in range(1, INITIALISER + 1):
                raise _initialiser_error(name, version)
    _check_non_negative_ints(parts.values())
    _require("weight" in parts and parts.items() <= allowed, f"{name} has the parts {parts}")
    return array


def _parse_initial(name: str, entry: dict[str, Json], num_rows: int) -> Initial:
    """Converts the JSON that says how a table's rows are initialised. Raises `ValueError` if it is bad."""
    earlier, std = entry.get("earlier", ()), entry.get("std", 0.0)
    initial = Initial.from_json([entry["key"], entry["low"], entry["high"], earlier, std])
    sizes = _check_non_negative_ints([*(each[0] for each in earlier), num_rows])
    for key, low, high, *stds in ((*initial[:3], std), *(each[1:] for each in earlier)):
        usable = type(key) is int and -(2**63) <= key < 2**63 and type(low) is type(high) is float
        usable = (
            usable and len(stds) < 2 and all(type(each) is float and 0 <= each < math.inf for each in stds)
        )
        _require(usable and math.isfinite(high - low), f"{name} has bad initial values")
    _require(sorted(sizes) == list(sizes), f"{name} has bad initial values")
    return initial


def _initialiser_error(table: str, version: Json) -> CheckpointError:
    """Returns the error for a table whose unwritten rows need an initialiser `version` that we lack."""
    return CheckpointError(
        f"{table} needs initialiser version {version!r}, and this distembed has versions 1 to {INITIALISER}"
    )


def _is_covered_once(array: Array) -> bool:
    """Returns whether the base layer's pieces cover every element of the array exactly once.

    They do if, and only if, the signed corners of all pieces cancel with those of the whole array.
    """
    if 0 in array.shape:
        return True
    whole, boxes = tuple(map(range, array.shape)), [piece.box for piece in array.pieces if not piece.layer]
    cut = [axis for axis, span in enumerate(whole) if any(box[axis] != span for box in boxes)]
    if len(cut) > _MAX_CUT_AXES:
        return False
    corners: Counter[tuple[int, ...]] = Counter()
    for box, sign in [(whole, -1), *((box, 1) for box in boxes)]:
        for ends in product((0, 1), repeat=len(cut)):
            corner = tuple(box[a].stop if end else box[a].start for a, end in zip(cut, ends, strict=True))
            corners[corner] += sign * (-1) ** sum(ends)
    return not any(corners.values())


def encode_value(value: object, where: str, store: Callable[[str, Tensor], str]) -> Json:
    """Converts a nested Python value to JSON, with each tensor replaced by a name.

    `where` is the value's path, such as `dense/head.weight`. `store(where, tensor)` keeps a tensor, and
    returns the name under which it did so.
    """
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        return {"tensor": store(where, value)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {"ndarray": store(where, torch.from_numpy(value.copy()))}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, list):
        return [encode_value(item, f"{where}/{index}", store) for index, item in enumerate(value)]
    for kind, container in _SEQUENCES.items():
        if isinstance(value, container):
            # A set's order differs between processes, and would make equal states look different.
            items = list(value) if kind == "tuple" else sorted(value, key=repr)  # type: ignore[call-overload]
            return {kind: encode_value(items, where, store)}
    if isinstance(value, Mapping):
        kind = next((kind for kind, container in _MAPPINGS.items() if isinstance(value, container)), "dict")
        return {
            kind: [
                [encode_value(k, where, store), encode_value(v, f"{where}/{k}", store)]
                for k, v in value.items()
            ]
        }
    raise CheckpointError(
        f"{where} is a {type(value).__name__}, which cannot be saved without pickle; expected tensors, "
        "numbers, strings and containers of them"
    )


def decode_value(node: Json, fetch: Callable[[str], Tensor]) -> Any:
    """Converts what `encode_value` gave back to a Python value. `fetch(name)` returns a stored tensor."""
    if isinstance(node, list):
        return [decode_value(item, fetch) for item in node]
    if not isinstance(node, dict):
        return node
    ((kind, contents),) = node.items()
    if kind == "float":
        return float(contents)
    if kind == "tensor":
        return fetch(contents)
    if kind == "ndarray":
        return fetch(contents).numpy()
    if kind == "bytes":
        return bytes.fromhex(contents)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](decode_value(contents, fetch))
    return _MAPPINGS[kind](dict(decode_value(contents, fetch)))
