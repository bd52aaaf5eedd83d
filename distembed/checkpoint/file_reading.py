"""Checks and reads the data files, from a disk or an object store, in bounded memory."""

import json
import math
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from upath import UPath
from zlib_ng.zlib_ng import crc32

from distembed.checkpoint.data_files import CODES, on_threads, size_and_stamp
from distembed.comm.ranks import as_bytes
from distembed.errors import CheckpointError
from distembed.files import Location, store_errors
from distembed_kernels.memory import allocate

_DTYPES = {code: dtype for dtype, code in CODES.items()}
_REQUEST_BYTES = 8 * 2**20
_BLOCK_BYTES, _CACHED_BLOCKS = 2**20, 32
_MOST_HEADER_BYTES = 100_000_000  # safetensors' own limit


def check_file(path: Location, size: int, expected: int) -> None:
    """Reads a whole file, and raises `CheckpointError` unless it has this size and checksum."""
    crc = 0
    try:
        if (found := size_and_stamp(path)[0]) != size:
            raise CheckpointError(f"{path} is damaged: it has {max(found, 0)} bytes, expected {size}")
        for block in _blocks(path, size):
            crc = crc32(block, crc)
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing") from None
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
    if crc != expected:
        raise CheckpointError(f"{path} is damaged: its checksum is {crc:08x}, expected {expected:08x}")


def _blocks(path: Location, size: int) -> Iterator[bytes | memoryview]:
    if not isinstance(path, Path):
        for start in range(0, size, _REQUEST_BYTES):
            yield _download(path, start, min(start + _REQUEST_BYTES, size))
        return
    buffer = memoryview(bytearray(_BLOCK_BYTES))
    with open(path, "rb", buffering=0) as file:
        while filled := file.readinto(buffer):
            yield buffer[:filled]


def _download(path: UPath, start: int, stop: int) -> bytes:
    with store_errors(path):
        contents = path.fs.cat_file(path.path, start=start, end=stop)
    if len(contents) != stop - start:
        raise OSError(f"the store sent {len(contents)} bytes, expected {stop - start}")
    return contents


class DiskFiles:
    """The data files in a folder. They are memory-mapped, so only the last one stays open."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._last: tuple[str, Any] = "", None

    def describe(self, file: str, tensor: str) -> tuple[str, list[int]]:
        """A tensor's safetensors dtype and its shape."""
        stored = self._open(file).get_slice(tensor)
        return stored.get_dtype(), stored.get_shape()

    def read(self, file: str, tensor: str, rows: slice | None = None) -> Tensor:
        """A tensor, or a run of its rows."""
        values = self._open(file).get_tensor(tensor)
        return values if rows is None else values[rows]

    def _open(self, file: str) -> Any:
        from safetensors import safe_open

        if self._last[0] != file:
            self._last = file, safe_open(self._folder / file, "pt")
        return self._last[1]


class StoreFiles:
    """The same in an object store, where only the bytes that are asked for are downloaded.

    Small tensors, and row numbers, which are read again for every run of rows, go through a cache of blocks.
    """

    def __init__(self, folder: UPath, sizes: dict[str, int]) -> None:
        self._folder, self._sizes = folder, sizes
        self._block = lru_cache(_CACHED_BLOCKS)(partial(_download_block, folder, sizes))
        self._headers: dict[str, tuple[int, dict[str, Any]]] = {}

    def describe(self, file: str, tensor: str) -> tuple[str, list[int]]:
        entry = self._entry(file, tensor)[1]
        return entry["dtype"], entry["shape"]

    def read(self, file: str, tensor: str, rows: slice | None = None) -> Tensor:
        start, entry = self._entry(file, tensor)
        dtype, shape = _DTYPES[entry["dtype"]], list(entry["shape"])
        if rows is not None:
            run = range(shape[0])[rows]
            start += run.start * math.prod(shape[1:]) * dtype.itemsize
            shape[0] = len(run)
        values = allocate(tuple(shape), dtype, torch.device("cpu"))
        out = as_bytes(values).numpy().data
        if len(out) < _BLOCK_BYTES or tensor.endswith("/rows"):
            out[:] = self._cached(file, start, start + len(out))
            return values

        def fill(at: int) -> None:
            stop = min(at + _REQUEST_BYTES, len(out))
            out[at:stop] = _download(self._folder / file, start + at, start + stop)

        on_threads(fill, [(at,) for at in range(0, len(out), _REQUEST_BYTES)])
        return values

    def _cached(self, file: str, start: int, stop: int) -> bytes:
        return b"".join(
            memoryview(self._block(file, at))[max(start - at, 0) : stop - at]
            for at in range(start - start % _BLOCK_BYTES, stop if stop > start else 0, _BLOCK_BYTES)
        )

    def _entry(self, file: str, tensor: str) -> tuple[int, dict[str, Any]]:
        """Where a tensor starts in its file, and its entry in the header, which is not trusted."""
        size = self._sizes[file]
        if file not in self._headers:
            end = 8 + int.from_bytes(self._cached(file, 0, min(8, size)), "little")
            if end > min(size, _MOST_HEADER_BYTES):
                raise ValueError("its header is too long")
            self._headers[file] = end, json.loads(self._cached(file, 8, end))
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
    return _download(folder / file, start, min(start + _BLOCK_BYTES, sizes[file]))
