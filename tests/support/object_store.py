"""An object store for fast tests, which all the processes of a test can see.

Importing this module registers `store://`. The URL `store:///tmp/a/b` keeps its object in the file
`/tmp/a/b`, but behaves as S3 does: an object appears whole, a folder exists only while it holds one, there is
no rename, and a listing comes in pages. A test can break any request through `ObjectStore.request`.
"""

import os
import secrets
from contextlib import nullcontext, suppress
from datetime import UTC, datetime
from pathlib import Path

import fsspec
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem
from upath import UPath, registry

_DRAFT = ".uploading-"


def url_of(path):
    return f"store://{path}"


class ObjectStore(AbstractFileSystem):
    protocol = "store"
    root_marker = "/"
    page_size = 3
    # Called as `request(kind, path)`; the request takes effect inside the context manager that it returns.
    request = staticmethod(lambda kind, path: nullcontext())

    def ls(self, path, detail=True, **kwargs):
        path, entries = self._strip_protocol(path), []
        while True:
            with self.request("list", path):
                after = entries[-1]["name"] if entries else ""
                page = [each for each in _entries(Path(path)) if each["name"] > after][: self.page_size]
            entries += page
            if len(page) < self.page_size:
                break
        entries = entries or [self.info(path)]
        return entries if detail else [each["name"] for each in entries]

    def info(self, path, **kwargs):
        path = self._strip_protocol(path)
        with self.request("head", path):
            if entry := _entry(Path(path)):
                return entry
        raise FileNotFoundError(path)

    def modified(self, path):
        if "mtime" not in (info := self.info(path)):
            raise IsADirectoryError(path)
        return datetime.fromtimestamp(info["mtime"], UTC)

    def find(self, path, maxdepth=None, withdirs=False, detail=False, **kwargs):
        return super().find(path, maxdepth, withdirs, detail, on_error=_raise_unless_missing, **kwargs)

    def cat_file(self, path, start=None, end=None, **kwargs):
        path = self._strip_protocol(path)
        with self.request("get", path):
            return _get(path)[start:end]

    def pipe_file(self, path, value, **kwargs):
        path = self._strip_protocol(path)
        with self.request("put", path):
            _put(path, value)

    def put_file(self, lpath, rpath, **kwargs):
        self.pipe_file(rpath, Path(lpath).read_bytes())

    def cp_file(self, path1, path2, **kwargs):
        source, target = self._strip_protocol(path1), self._strip_protocol(path2)
        with self.request("copy", target):
            _put(target, _get(source))

    def _rm(self, path):
        path = self._strip_protocol(path)
        with self.request("delete", path), suppress(FileNotFoundError, IsADirectoryError):
            os.unlink(path)

    def mv(self, *arguments, **options):
        raise AssertionError("an object store has no rename")

    def _open(self, path, mode="rb", **kwargs):
        return _Object(self, path, mode, **kwargs)


class _Object(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        return self.fs.cat_file(self.path, start, end)

    def _upload_chunk(self, final=False):
        if final:
            self.fs.pipe_file(self.path, self.buffer.getvalue())
        return final


def _raise_unless_missing(error):
    if not isinstance(error, FileNotFoundError):
        raise error


def _get(path):
    try:
        return Path(path).read_bytes()
    except (IsADirectoryError, NotADirectoryError):
        raise FileNotFoundError(path) from None


def _put(path, value):
    draft = Path(path).with_name(_DRAFT + secrets.token_hex(8))
    draft.parent.mkdir(parents=True, exist_ok=True)
    draft.write_bytes(value)
    draft.replace(path)


def _entry(path):
    with suppress(FileNotFoundError, NotADirectoryError):
        if path.is_dir():
            if any(not name.startswith(_DRAFT) for _, _, names in os.walk(path) for name in names):
                return {"name": str(path), "type": "directory", "size": 0}
        elif not path.name.startswith(_DRAFT):
            found = path.stat()
            stamps = {"mtime": found.st_mtime, "ETag": f"{found.st_ino}-{found.st_mtime_ns}"}
            return {"name": str(path), "type": "file", "size": found.st_size, **stamps}
    return None


def _entries(folder):
    return list(filter(None, map(_entry, sorted(folder.iterdir(), key=str)))) if folder.is_dir() else []


class _StorePath(UPath):
    """Keeps `UPath` from warning of a file system that it does not know."""


fsspec.register_implementation(ObjectStore.protocol, ObjectStore)
registry.register_implementation(ObjectStore.protocol, _StorePath)
