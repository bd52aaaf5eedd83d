"""Operations on the files that configs name: local paths, or URLs in an object store such as S3."""

from __future__ import annotations

import io
import os
import shutil
from pathlib import Path
from typing import BinaryIO, cast

from upath import UPath

from distembed import files
from distembed.experiment.errors import ConfigError
from distembed.files import Location, PathOrUrl

# The entries of fsspec's `info` by which its drivers tell one version of an object from the next.
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "created")


def located(path: PathOrUrl) -> Location:
    """Converts a user's path to a `Path` with `~` expanded, or a URL to a `UPath`.

    Raises `ConfigError` if fsspec has no driver for the URL.
    """
    try:
        found = files.locate(path)
    except (ImportError, ValueError) as error:
        raise ConfigError(str(error)) from None
    return found.expanduser() if isinstance(found, Path) else found


def absolute(path: PathOrUrl) -> str:
    """Returns the absolute form of a local path, or a URL unchanged."""
    found = located(path)
    return os.path.abspath(found) if isinstance(found, Path) else str(found)


def identity(path: Location) -> str:
    """Returns a canonical string for comparing paths: links resolved, or a URL unchanged."""
    return str(path.resolve() if isinstance(path, Path) else path)


def size_and_version(path: Location) -> tuple[int, str]:
    """Returns a file's size, and a string that changes whenever the file is written."""
    if isinstance(path, Path):
        found = path.stat()
        return found.st_size, f"{found.st_ino} {found.st_mtime_ns}"
    with files.store_errors(path):
        info = path.fs.info(path.path)
    return info["size"], next((str(info[key]) for key in _VERSION_KEYS if key in info), "")


def open_binary(path: Location) -> BinaryIO:
    """Opens a file for reading. From a store, each `read` fetches only the bytes that it asks for."""
    return path.open("rb") if isinstance(path, Path) else cast(BinaryIO, _RemoteFile(path))


class _RemoteFile(io.RawIOBase):
    """A seekable file in an object store. It has no read-ahead, which Parquet would mostly waste."""

    def __init__(self, path: UPath) -> None:
        self._path, self._position = path, 0
        self._size = size_and_version(path)[0]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        stop = self._size if size < 0 else min(start + size, self._size)
        if start >= stop:
            return b""
        with files.store_errors(self._path):
            data = self._path.fs.cat_file(self._path.path, start=start, end=stop)
        self._position += len(data)
        return data


def files_below(folder: Location) -> list[Location]:
    """Lists the files in a folder and its subfolders.

    Broken links are listed, so that reading reports them.
    """
    if isinstance(folder, Path):
        return [path for path in folder.rglob("*") if path.is_file() or not path.exists()]
    with files.store_errors(folder):
        names = folder.fs.find(folder.path)
    start = folder.path.strip("/") + "/"
    below = (name.lstrip("/").removeprefix(start) for name in names if name.lstrip("/").startswith(start))
    return [folder / name for name in below if name and not name.endswith("/")]


def copy_file(source: Location, target: Location) -> None:
    """Copies a file atomically."""
    with open_binary(source) as stream, files.replacing(target) as draft:
        shutil.copyfileobj(stream, draft, 16 << 20)


def copy_folder(source: Location, target: Location, last: str = "") -> None:
    """Copies a folder. Files named `last` are copied last, so that they mark the copy as complete."""
    for file in sorted(files_below(source), key=lambda file: file.name == last):
        copy_file(file, target.joinpath(*file.parts[len(source.parts) :]))
