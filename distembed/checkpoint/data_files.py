"""Writes the data files: safetensors of bounded size, each with a checksum."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from zlib_ng.zlib_ng import crc32

from distembed.checkpoint.manifest import Box, Json, Piece, Receipt, data_file
from distembed.comm.ranks import as_bytes
from distembed.errors import CheckpointError
from distembed.files import Location, PathOrUrl, locate, store_errors, write_bytes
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


def located(path: PathOrUrl) -> Location:
    """`locate`, with a URL that cannot be used as a `CheckpointError`."""
    try:
        return locate(path)
    except (ImportError, ValueError) as error:
        raise CheckpointError(str(error)) from error


def stored_as(dtype: torch.dtype, shape: Iterable[int]) -> tuple[str, list[int]]:
    return (CODES[dtype], [*shape]) if dtype in CODES else ("U8", [*shape, dtype.itemsize])


def from_stored(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values if dtype in CODES else values.view(dtype).squeeze(-1)


def on_threads(
    function: Callable[..., T], calls: Iterable[tuple[object, ...]], threads: int = _THREADS
) -> list[T]:
    """Overlaps checksums with disk waits. Only a few `calls` are drawn ahead, since they hold rows."""
    futures: list[Future[T]] = []
    with ThreadPoolExecutor(threads, "distembed-files") as pool:
        for arguments in calls:
            try:
                futures.append(pool.submit(function, *arguments))
            except RuntimeError as error:
                if "shutdown" not in str(error):
                    raise
                # Python is exiting, and its pools take no more work.
                futures.append(Future())
                futures[-1].set_result(function(*arguments))
            if len(futures) >= threads:
                futures[-threads].result()
        return [future.result() for future in futures]


def write_pieces(folder: Location, rank: int, pieces: Iterable[PieceData]) -> Receipt:
    """Packs small pieces together. Returns this rank's share of the manifest."""
    entries: list[dict[str, Json]] = []

    def packed() -> Iterator[tuple[Location, dict[str, Tensor]]]:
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


def write_durably(path: Location, buffers: Iterable[bytes | memoryview], mode: str = "xb") -> dict[str, Json]:
    """Returns the file's entry in the manifest."""
    if not isinstance(path, Path):
        write_bytes(path, contents := b"".join(buffers))
        return {"bytes": len(contents), "crc32": crc32(contents), "stamp": size_and_stamp(path)[1]}
    size = crc = 0
    with open(path, mode) as file:
        for buffer in buffers:
            size += file.write(buffer)
            crc = crc32(buffer, crc)
        file.flush()
        os.fsync(file.fileno())
        return {"bytes": size, "crc32": crc, "stamp": str(os.fstat(file.fileno()).st_mtime_ns)}


def size_and_stamp(path: Location) -> tuple[int, str | None]:
    """A write changes the stamp: on a disk it is the modification time, and in a store the ETag, if any."""
    if isinstance(path, Path):
        found = path.stat()
        return (found.st_size, str(found.st_mtime_ns)) if path.is_file() else (-1, None)
    with store_errors(path):
        info = path.fs.info(path.path)
    return info["size"], info.get("ETag") or info.get("etag")
