"""Writes, checks and reads a checkpoint's data files: safetensors of bounded size, each with a checksum. A
*piece* is a rectangle of a saved tensor (an *array*), and a *store* is an object store such as S3.
"""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from upath import UPath
from zlib_ng.zlib_ng import crc32

from distembed.checkpoint.manifest import Box, Json, Piece, Receipt, data_file_name
from distembed.comm.ranks import as_bytes
from distembed.errors import CheckpointError
from distembed.files import Location, PathOrUrl, locate, store_errors, write_bytes
from distembed.table import transfer
from distembed_kernels.memory import allocate

T = TypeVar("T")

_THREADS = 4
_SMALL_FILE_BYTES = 2**14
# Any other dtype is stored as its bytes, along one more axis.
_SAFETENSORS_DTYPES = {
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

_DTYPES = {code: dtype for dtype, code in _SAFETENSORS_DTYPES.items()}
_REQUEST_BYTES = 8 * 2**20
_BLOCK_BYTES, _CACHED_BLOCKS = 2**20, 32
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


class PieceData(NamedTuple):
    """The values of one rectangle of an array, ready to be written."""

    array: str
    box: Box
    tensors: dict[str, Tensor]  # by part; if only some rows are stored, `rows` has their numbers
    layer: int = 0


def locate_checkpoint(path: PathOrUrl) -> Location:
    """Returns a `Path` for a local path, or a `UPath` for a URL. An unusable URL raises `CheckpointError`."""
    try:
        return locate(path)
    except (ImportError, ValueError) as error:
        raise CheckpointError(str(error)) from error


def stored_dtype_and_shape(dtype: torch.dtype, shape: Iterable[int]) -> tuple[str, list[int]]:
    """Returns the safetensors dtype code and shape of a stored tensor. Other dtypes are stored as bytes."""
    return (
        (_SAFETENSORS_DTYPES[dtype], [*shape])
        if dtype in _SAFETENSORS_DTYPES
        else ("U8", [*shape, dtype.itemsize])
    )


def from_stored(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a tensor that was read from a file, viewed in the dtype that it was saved with."""
    return values if dtype in _SAFETENSORS_DTYPES else values.view(dtype).squeeze(-1)


def map_on_threads(
    function: Callable[..., T], argument_tuples: Iterable[tuple[object, ...]], num_threads: int = _THREADS
) -> list[T]:
    """Returns `[function(*arguments) for arguments in argument_tuples]`, computed on a few threads.

    It reads at most `num_threads` tuples ahead of the finished calls, since they may hold large tensors.
    """
    futures: list[Future[T]] = []
    with ThreadPoolExecutor(num_threads, "distembed-files") as pool:
        for arguments in argument_tuples:
            try:
                futures.append(pool.submit(function, *arguments))
            except RuntimeError as error:
                if "shutdown" not in str(error):
                    raise
                # Python is exiting, and its pools take no more work.
                futures.append(Future())
                futures[-1].set_result(function(*arguments))
            if len(futures) >= num_threads:
                futures[-num_threads].result()
        return [future.result() for future in futures]


def write_pieces(folder: Location, rank: int, pieces: Iterable[PieceData]) -> Receipt:
    """Writes this rank's pieces to data files in `folder`. Returns the manifest's `files` and `pieces`."""
    entries: list[dict[str, Json]] = []

    def pack_into_files() -> Iterator[tuple[Location, dict[str, Tensor]]]:
        """Yields each data file's path and tensors, and adds each piece's manifest entry to `entries`."""
        names = (data_file_name(rank, number) for number in count())
        file_tensors: dict[str, Tensor] = {}
        size, file, in_tables = 0, next(names), False
        for array, box, tensors, layer in pieces:
            # A later save may link the tables' files, and should not keep the dense part alive with them.
            ends_dense = array.startswith("tables/") and not in_tables
            in_tables |= ends_dense
            if size >= transfer.CHUNK_BYTES // 2 or (ends_dense and size >= _SMALL_FILE_BYTES):
                yield folder / file, file_tensors
                file_tensors, size, file = {}, 0, next(names)
            name = f"{array}@{','.join(str(axis.start) for axis in box)}"
            num_stored_rows = len(tensors["rows"]) if "rows" in tensors else None
            entries.append(Piece(file, name, box, num_stored_rows, layer).to_json(array))
            file_tensors |= {f"{name}/{part}": values for part, values in tensors.items()}
            size += sum(values.nbytes for values in tensors.values())
        if file_tensors:
            yield folder / file, file_tensors

    files = map_on_threads(
        lambda path, tensors: (path.name, write_durably(path, as_safetensors(tensors))), pack_into_files()
    )
    return {"files": dict(files), "pieces": entries}


def as_safetensors(tensors: Mapping[str, Tensor], metadata: Json = None) -> list[bytes | memoryview]:
    """Returns the bytes of a safetensors file, as buffers that share the tensors' memory.

    The safetensors package's writer gives no checksum, and its `save` copies while it holds the GIL.
    """
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())  # keeps each aligned
    header, end = {"__metadata__": metadata} if metadata else {}, 0
    for name, values in ordered:
        code, shape = stored_dtype_and_shape(values.dtype, values.shape)
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [end, end + values.nbytes]}
        end += values.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    data = [as_bytes(values.cpu().resolve_conj()).numpy().data for _, values in ordered]
    return [len(text).to_bytes(8, "little"), text, *data]


def write_durably(path: Location, buffers: Iterable[bytes | memoryview], mode: str = "xb") -> dict[str, Json]:
    """Writes a file and fsyncs it. Returns its manifest entry: size, CRC-32, and mtime or ETag (`stamp`)."""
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
    """Returns a file's size, and a stamp that changes when it is written to.

    The stamp is the modification time on a disk. In a store it is the ETag, or None if there is none.
    """
    if isinstance(path, Path):
        found = path.stat()
        return (found.st_size, str(found.st_mtime_ns)) if path.is_file() else (-1, None)
    with store_errors(path):
        info = path.fs.info(path.path)
    return info["size"], info.get("ETag") or info.get("etag")


def check_file(path: Location, size: int, expected_crc: int) -> None:
    """Reads a whole file, and raises `CheckpointError` unless it has this size and checksum."""
    crc = 0
    try:
        if (found := size_and_stamp(path)[0]) != size:
            raise CheckpointError(f"{path} is damaged: it has {max(found, 0)} bytes, expected {size}")
        for block in _read_blocks(path, size):
            crc = crc32(block, crc)
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing") from None
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
    if crc != expected_crc:
        raise CheckpointError(f"{path} is damaged: its checksum is {crc:08x}, expected {expected_crc:08x}")


def _read_blocks(path: Location, size: int) -> Iterator[bytes | memoryview]:
    """Yields a file's contents block by block. A block is valid only until the next one is read."""
    if not isinstance(path, Path):
        for start in range(0, size, _REQUEST_BYTES):
            yield _download(path, start, min(start + _REQUEST_BYTES, size))
        return
    buffer = memoryview(bytearray(_BLOCK_BYTES))
    with open(path, "rb", buffering=0) as file:
        while filled := file.readinto(buffer):
            yield buffer[:filled]


def _download(path: UPath, start: int, stop: int) -> bytes:
    """Returns bytes `start` to `stop` of an object in a store."""
    with store_errors(path):
        contents = path.fs.cat_file(path.path, start=start, end=stop)
    if len(contents) != stop - start:
        raise OSError(f"the store sent {len(contents)} bytes, expected {stop - start}")
    return contents


class DiskFiles:
    """Reads tensors from the data files in a local folder. Only the last file used stays memory-mapped."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._last: tuple[str, Any] = "", None

    def dtype_and_shape(self, file: str, tensor: str) -> tuple[str, list[int]]:
        """Returns a tensor's safetensors dtype and shape."""
        stored = self._open(file).get_slice(tensor)
        return stored.get_dtype(), stored.get_shape()

    def read(self, file: str, tensor: str, rows: slice | None = None) -> Tensor:
        """Returns a tensor, or a slice of its rows."""
        values = self._open(file).get_tensor(tensor)
        return values if rows is None else values[rows]

    def _open(self, file: str) -> Any:
        """Returns the file's safetensors handle."""
        from safetensors import safe_open

        if self._last[0] != file:
            self._last = file, safe_open(self._folder / file, "pt")
        return self._last[1]


class StoreFiles:
    """Reads tensors from the data files in an object store, downloading only the byte ranges it needs.

    Small tensors and row numbers are read again for every chunk of rows, so they go through a cache.
    """

    def __init__(self, folder: UPath, sizes: dict[str, int]) -> None:
        self._folder, self._sizes = folder, sizes
        self._block = lru_cache(_CACHED_BLOCKS)(partial(_download_block, folder, sizes))
        self._headers: dict[str, tuple[int, dict[str, Json]]] = {}

    def dtype_and_shape(self, file: str, tensor: str) -> tuple[str, list[int]]:
        """Returns a tensor's safetensors dtype and shape."""
        entry = self._header_entry(file, tensor)[1]
        return entry["dtype"], entry["shape"]

    def read(self, file: str, tensor: str, rows: slice | None = None) -> Tensor:
        """Downloads a tensor, or a slice of its rows."""
        start, entry = self._header_entry(file, tensor)
        dtype, shape = _DTYPES[entry["dtype"]], list(entry["shape"])
        if rows is not None:
            run = range(shape[0])[rows]
            start += run.start * math.prod(shape[1:]) * dtype.itemsize
            shape[0] = len(run)
        values = allocate(tuple(shape), dtype, torch.device("cpu"))
        out = as_bytes(values).numpy().data
        if len(out) < _BLOCK_BYTES or tensor.endswith("/rows"):
            out[:] = self._cached_bytes(file, start, start + len(out))
            return values

        def download_from(offset: int) -> None:
            """Downloads up to `_REQUEST_BYTES` of the tensor into `out`, starting at its byte `offset`."""
            stop = min(offset + _REQUEST_BYTES, len(out))
            out[offset:stop] = _download(self._folder / file, start + offset, start + stop)

        map_on_threads(download_from, [(offset,) for offset in range(0, len(out), _REQUEST_BYTES)])
        return values

    def _cached_bytes(self, file: str, start: int, stop: int) -> bytes:
        """Returns bytes `start` to `stop` of a file, through the cache of blocks."""
        return b"".join(
            memoryview(self._block(file, at))[max(start - at, 0) : stop - at]
            for at in range(start - start % _BLOCK_BYTES, stop if stop > start else 0, _BLOCK_BYTES)
        )

    def _header_entry(self, file: str, tensor: str) -> tuple[int, dict[str, Json]]:
        """Returns a tensor's byte offset in its file and its header entry. A bad one raises `ValueError`."""
        size = self._sizes[file]
        if file not in self._headers:
            end = 8 + int.from_bytes(self._cached_bytes(file, 0, min(8, size)), "little")
            if end > min(size, _MAX_HEADER_BYTES):
                raise ValueError("its header is too long")
            self._headers[file] = end, json.loads(self._cached_bytes(file, 8, end))
        end, header = self._headers[file]
        try:
            entry = header[tensor]
            start, stop = entry["data_offsets"]
            counts = all(type(each) is int and each >= 0 for each in (start, stop, *entry["shape"]))
            fits = counts and stop - start == math.prod(entry["shape"]) * _DTYPES[entry["dtype"]].itemsize
        except (LookupError, TypeError):
            fits = False
        if not fits or end + stop > size:
            raise ValueError(f"it does not hold the tensor {tensor}")
        return end + start, entry


def _download_block(folder: UPath, sizes: dict[str, int], file: str, start: int) -> bytes:
    """Downloads the block of a data file that begins at byte `start`."""
    return _download(folder / file, start, min(start + _BLOCK_BYTES, sizes[file]))
