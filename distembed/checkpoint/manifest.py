"""The manifest: which rectangle of which tensor lies in which file. One that is read is not trusted."""

import json
import math
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch

from distembed.errors import CheckpointError
from distembed.storage.initial import Initial

NAME, FORMAT, VERSION = "manifest.json", "distembed checkpoint", 1
# Rows that were never written are not stored, so a change to what `Initial.fill` gives needs a new number.
INITIALISER = 1
DATA_FOLDER = re.compile(r"data-[0-9a-f]{16}")
_FILE = re.compile(r"\d+-\d+\.safetensors")
_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
_MOST_CUT_AXES = 8

Box = tuple[range, ...]
Receipt = dict[str, Any]  # a rank's share of the manifest: its `files` and `pieces`, and rank 0's `header`


class Piece(NamedTuple):
    """Stored in `file` as a tensor `<name>/<part>` for each part."""

    file: str
    name: str
    box: Box
    listed: int | None  # if not None, only this many rows are stored, and `<name>/rows` numbers them


@dataclass
class Array:
    """A dense tensor, whose only part is `weight`, or a table with its optimizer state."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    parts: dict[str, int]  # how many of the shape's axes each has: one for row-wise state
    initial: Initial | None = None
    pieces: list[Piece] = field(default_factory=list)

    def dtype_of(self, part: str) -> torch.dtype:
        return self.dtype if part == "weight" else torch.float32

    def to_json(self) -> dict[str, Any]:
        described = {"shape": self.shape, "dtype": str(self.dtype), "parts": self.parts}
        if self.initial is None:
            return described
        return described | {"initial": {**self.initial._asdict(), "version": INITIALISER}}


@dataclass
class Manifest:
    checksum: str
    folder: Path
    files: dict[str, tuple[int, int]]  # size and CRC-32
    arrays: dict[str, Array]  # a table's name is `tables/<name>`
    dense: dict[str, Any]  # by `state_dict` key, in the encoding of `tree`
    companions: list[dict[str, Any]]
    extra: Any


def render(folder: str, receipts: Sequence[Receipt]) -> bytes:
    """Joins what the ranks wrote. The first line holds the checksum of the bytes after it."""
    body = {"format": FORMAT, "version": VERSION, "folder": folder, **receipts[0]["header"]}
    body["files"] = {name: facts for receipt in receipts for name, facts in receipt["files"].items()}
    body["pieces"] = [piece for receipt in receipts for piece in receipt["pieces"]]
    text = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in body.items()) + "}\n"
    return _first_line(text.encode()) + b"\n" + text.encode()


def _first_line(rest: bytes) -> bytes:
    return b'{"crc32": %d,' % zlib.crc32(rest)


def lineage(text: bytes) -> tuple[str | None, list[str]]:
    """A manifest's data folder, and those that it replaced. A damaged one names none."""
    first, _, rest = text.partition(b"\n")
    if first != _first_line(rest):
        return None, []
    body = json.loads(text)
    return body.get("folder"), body.get("replaces", [])


def read(root: Path) -> Manifest:
    path = root / NAME
    if not path.is_file():
        if (root / ".metadata").is_file():
            raise CheckpointError(
                f"{root} was written by torch.distributed.checkpoint, whose pickles can run code; if you "
                "trust it, read it with torch.distributed.checkpoint.load(model.state_dict(), ...)"
            )
        raise CheckpointError(f"{root} holds no checkpoint: {path} is missing")
    try:
        text = path.read_bytes()
        body = json.loads(text)
        _require(body["format"] == FORMAT, f"its format is {body['format']!r}, expected {FORMAT!r}")
        if body["version"] != VERSION:
            raise CheckpointError(
                f"{path} has format version {body['version']!r}, and this distembed reads version {VERSION}"
            )
        first, _, rest = text.partition(b"\n")
        _require(first == _first_line(rest), "it does not match its checksum")
        return _parse(root, body)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        reason = error if isinstance(error, ValueError) else repr(error)
        raise CheckpointError(f"{path} is damaged: {reason}") from error


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def _counts(values: Any) -> tuple[int, ...]:
    _require(all(type(each) is int and 0 <= each < 2**63 for each in values), f"{values!r} are not counts")
    return tuple(values)


def _parse(root: Path, body: dict[str, Any]) -> Manifest:
    _require(DATA_FOLDER.fullmatch(body["folder"]), f"{body['folder']!r} is not the name of a data folder")
    files = {}
    for name, facts in body["files"].items():
        _require(_FILE.fullmatch(name), f"{name!r} is not the name of a data file")
        size, crc = _counts((facts["bytes"], facts["crc32"]))
        files[name] = size, crc
    arrays = {name: _array(name, each) for name, each in body["arrays"].items()}
    for each in body["pieces"]:
        name, listed = each["array"], each["listed"]
        array, box = arrays[name], tuple(map(range, _counts(each["start"]), _counts(each["stop"])))
        inside = all(axis and axis.stop <= size for axis, size in zip(box, array.shape, strict=True))
        _require(inside, f"a piece of {name} lies outside it")
        _require(each["file"] in files, f"a piece of {name} is in the unlisted file {each['file']!r}")
        if listed is not None:
            _require(array.initial and _counts([listed]), f"{name} has rows missing and no initial values")
            if (version := body["arrays"][name]["initial"]["version"]) != INITIALISER:
                raise CheckpointError(
                    f"{name} in {root} needs initialiser version {version!r}, and this distembed has "
                    f"version {INITIALISER}"
                )
        array.pieces.append(Piece(each["file"], str(each["name"]), box, listed))
    places = [(piece.file, piece.name) for array in arrays.values() for piece in array.pieces]
    _require(len(set(places)) == len(places), "two pieces are stored in one place")
    for name, array in arrays.items():
        _require(_tiles(array), f"the pieces of {name} overlap or leave a gap")
    companions = [
        {**each, "class": str(each["class"]), "state": each["state"]} for each in body["companions"]
    ]
    folder = root / body["folder"]
    return Manifest(str(body["crc32"]), folder, files, arrays, dict(body["dense"]), companions, body["extra"])


def _array(name: str, described: dict[str, Any]) -> Array:
    shape, parts = _counts(described["shape"]), dict(described["parts"])
    array = Array(shape, _DTYPES[described["dtype"]], parts)
    allowed = {("weight", len(shape))}
    if name.startswith("tables/"):
        _require(len(shape) == 2 and array.dtype.is_floating_point, f"{name} is not a matrix of floats")
        allowed |= {("first", 2), ("second", 2), ("second", 1)}
        key, low, high = (described["initial"][each] for each in Initial._fields)
        usable = type(key) is int and -(2**63) <= key < 2**63 and type(low) is type(high) is float
        _require(usable and math.isfinite(high - low), f"{name} has bad initial values")
        array.initial = Initial(key, low, high)
    _counts(parts.values())
    _require("weight" in parts and parts.items() <= allowed, f"{name} has the parts {parts}")
    return array


def _tiles(array: Array) -> bool:
    """Whether every element is in exactly one piece: then, and only then, all inner corners cancel."""
    if 0 in array.shape:
        return True
    whole = tuple(map(range, array.shape))
    cut = [axis for axis, span in enumerate(whole) if any(piece.box[axis] != span for piece in array.pieces)]
    if len(cut) > _MOST_CUT_AXES:
        return False
    corners: Counter[tuple[int, ...]] = Counter()
    for box, sign in [(whole, -1), *((piece.box, 1) for piece in array.pieces)]:
        for ends in product((0, 1), repeat=len(cut)):
            corner = tuple(box[a].stop if end else box[a].start for a, end in zip(cut, ends, strict=True))
            corners[corner] += sign * (-1) ** sum(ends)
    return not any(corners.values())
