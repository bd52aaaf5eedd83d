"""The data files: safetensors of bounded size, each with a checksum."""

import json
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from distembed.checkpoint.manifest import Box, Json, Piece, Receipt, data_file
from distembed.comm.ranks import as_bytes
from distembed.errors import CheckpointError
from distembed.table import transfer

T = TypeVar("T")

_THREADS = 4
_SMALL_FILE = 2**14  # bytes
# Any other dtype is stored as its bytes, along one more axis.
CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class PieceData(NamedTuple):
    """The values of one rectangle of an array, ready to be written."""

    array: str
    box: Box
    tensors: dict[str, Tensor]  # by part, with `rows` if only some are stored
    layer: int = 0


def local_path(path: str | os.PathLike[str]) -> Path:
    """`Path` would take `s3://bucket` for a local folder named `s3:`, which is lost with the node."""
    if re.match(r"[a-z][a-z0-9+.-]+://", os.fspath(path), re.IGNORECASE):
        raise CheckpointError(f"{path} is a URL, expected the path of a folder on a local or network disk")
    return Path(path)


def stored_as(dtype: torch.dtype, shape: Iterable[int]) -> tuple[str, list[int]]:
    return (CODES[dtype], [*shape]) if dtype in CODES else ("U8", [*shape, dtype.itemsize])


def from_stored(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values if dtype in CODES else values.view(dtype).squeeze(-1)


def on_threads(function: Callable[..., T], calls: Iterable[tuple[object, ...]]) -> list[T]:
    """Overlaps checksums with disk waits. Only a few `calls` are drawn ahead, since they hold rows."""
    futures: list[Future[T]] = []
    with ThreadPoolExecutor(_THREADS, "distembed-files") as pool:
        for arguments in calls:
            try:
                futures.append(pool.submit(function, *arguments))
            except RuntimeError as error:
                if "shutdown" not in str(error):
                    raise
                # Python is exiting, and its pools take no more work.
                futures.append(Future())
                futures[-1].set_result(function(*arguments))
            if len(futures) >= _THREADS:
                futures[-_THREADS].result()
        return [future.result() for future in futures]


def write_pieces(folder: Path, rank: int, pieces: Iterable[PieceData]) -> Receipt:
    """Packs small pieces together. Returns this rank's share of the manifest."""
    entries: list[dict[str, Json]] = []

    def packed() -> Iterator[tuple[Path, dict[str, Tensor]]]:
        names = (data_file(rank, number) for number in count())
        waiting: dict[str, Tensor] = {}
        size, file, in_tables = 0, next(names), False
        for array, box, tensors, layer in pieces:
            # A later save may link the tables' files, and should not keep the dense part alive with them.
            ends_dense = array.startswith("tables/") and not in_tables
            in_tables |= ends_dense
            if size >= transfer.CHUNK_BYTES // 2 or (ends_dense and size >= _SMALL_FILE):
                yield folder / file, waiting
                waiting, size, file = {}, 0, next(names)
            name = f"{array}@{','.join(str(axis.start) for axis in box)}"
            listed = len(tensors["rows"]) if "rows" in tensors else None
            entries.append(Piece(file, name, box, listed, layer).to_json(array))
            waiting |= {f"{name}/{part}": values for part, values in tensors.items()}
            size += sum(values.nbytes for values in tensors.values())
        if waiting:
            yield folder / file, waiting

    files = on_threads(
        lambda path, tensors: (path.name, write_durably(path, as_safetensors(tensors))), packed()
    )
    return {"files": dict(files), "pieces": entries}


def as_safetensors(tensors: Mapping[str, Tensor], metadata: Json = None) -> list[bytes | memoryview]:
    """A file's bytes. safetensors' own writer gives no checksum, and its `save` copies with the GIL held."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())  # keeps each aligned
    header, end = {"__metadata__": metadata} if metadata else {}, 0
    for name, values in ordered:
        code, shape = stored_as(values.dtype, values.shape)
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [end, end + values.nbytes]}
        end += values.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    data = [as_bytes(values.cpu().resolve_conj()).numpy().data for _, values in ordered]
    return [len(text).to_bytes(8, "little"), text, *data]


def crc32(data: bytes | memoryview, crc: int) -> int:
    if len(data) < 2**20 or "numba" not in sys.modules:  # which takes longer to load than it would save
        return zlib.crc32(data, crc)
    from distembed_kernels.host import checksum

    return checksum.crc32(data, crc)


def write_durably(path: Path, buffers: Iterable[bytes | memoryview], mode: str = "xb") -> dict[str, int]:
    size = crc = 0
    with open(path, mode) as file:
        for buffer in buffers:
            size += file.write(buffer)
            crc = crc32(buffer, crc)
        file.flush()
        os.fsync(file.fileno())
    return {"bytes": size, "crc32": crc}


def check(path: Path, size: int, expected: int) -> None:
    crc, buffer = 0, memoryview(bytearray(2**20))
    try:
        if not path.is_file():
            raise CheckpointError(f"{path} is missing")
        if (found := path.stat().st_size) != size:
            raise CheckpointError(f"{path} is damaged: it has {found} bytes, expected {size}")
        with open(path, "rb", buffering=0) as file:
            while filled := file.readinto(buffer):
                crc = crc32(buffer[:filled], crc)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
    if crc != expected:
        raise CheckpointError(f"{path} is damaged: its checksum is {crc:08x}, expected {expected:08x}")
