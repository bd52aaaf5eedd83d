"""File operations that work alike on local paths and fsspec URLs, and atomic replacement of a file. A *store*
is the file system behind a URL, such as S3, and a *driver* is fsspec's client for it.

An object store has no rename, link or lock, but each object appears whole. `UPath.is_file` and `is_dir` take
a failed request for a missing file, so code that acts on the answer uses `exists` and `names_in` instead.
"""

import errno
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

import fsspec
from upath import UPath

__all__ = [
    "Location",
    "PathOrUrl",
    "detect_encoding",
    "discard",
    "exists",
    "is_url",
    "local_copy",
    "locate",
    "names_in",
    "read_bytes",
    "refresh",
    "remove",
    "replacing",
    "store_errors",
    "write_bytes",
]

Location: TypeAlias = Path | UPath  # a local `Path`, or else a URL
PathOrUrl: TypeAlias = str | os.PathLike[str] | UPath

# These are not object stores: a file needs its folder to exist, and is visible while it is being written.
_PROTOCOLS_WITH_FOLDERS = {"arrow_hdfs", "ftp", "hdfs", "sftp", "smb", "ssh", "webhdfs"}
_ENCODINGS = "ascii utf-8 utf-8-sig utf-16 utf-32 cp1252".split()
_URL = re.compile(r"([a-z][a-z0-9+._-]+)(://|::.*://)", re.IGNORECASE)


def locate(path: PathOrUrl) -> Location:
    """Returns a `Path` for a local path or a `file://` URL, and a `UPath` for any other URL.

    Raises `ImportError` if the URL's driver is not installed, and `ValueError` if fsspec knows of none.
    """
    if isinstance(path, UPath):
        text, options = str(path), dict(path.storage_options)
    else:
        text, options = os.fspath(path), {}
    if not (url := _URL.match(text)):
        _check_not_mangled_url(Path(text))
        return Path(text)
    protocol = url[1].lower()
    text = protocol + text[len(protocol) :]
    if protocol in ("file", "local"):
        return Path(fsspec.url_to_fs(text)[1])
    for each in re.findall(r"(?:^|::)([a-z][a-z0-9+._-]+)(?=::|://)", text):
        _check_driver(each, text)
    # Other processes write to the store too, so a cached listing would soon be wrong.
    options["use_listings_cache"] = False
    location = UPath(text, **options)
    return location if location.name or location.parent == location else location.parent


def _check_not_mangled_url(path: Path) -> None:
    """Raises `ValueError` for a URL that `pathlib.Path` has turned into a local path, such as `s3:/bucket`.

    Data saved there would be lost with the node.
    """
    first = path.parts[0] if len(path.parts) > 1 else ""
    if first.endswith(":") and first[:-1] in fsspec.available_protocols() and not os.path.exists(first):
        raise ValueError(
            f"{path} looks like a URL that went through pathlib.Path; pass the string "
            f"{str(path).replace(':/', '://', 1)!r} instead"
        )


def _check_driver(protocol: str, url: str) -> None:
    """Raises `ValueError` if fsspec does not know the protocol, or `ImportError` if its driver is missing."""
    try:
        fsspec.get_filesystem_class(protocol)
    except ValueError:
        raise ValueError(f"{url} is a URL, but fsspec has no driver for {protocol}://") from None
    except ImportError as error:
        package = (getattr(error.__cause__, "name", None) or "").partition(".")[0]
        advice = "run: pip install 'distembed[s3]'" if package == "s3fs" else str(error)
        raise ImportError(f"{url} needs the package {package or 'of its driver'}; {advice}") from error


def is_url(path: Location) -> bool:
    """Returns whether a result of `locate` is a URL, and not a local path."""
    return not isinstance(path, Path)


@contextmanager
def store_errors(path: Location) -> Iterator[None]:
    """Turns a driver's own errors in the block, such as botocore's, into an `OSError` that names `path`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) or isinstance(path, Path):
            raise
        raise OSError(f"cannot reach {path}: {type(error).__name__}: {error}") from error


def exists(path: Location) -> bool:
    """Returns whether a file or folder is there. Raises `OSError` if the store does not answer."""
    if isinstance(path, Path):
        return path.exists()
    try:
        with store_errors(path):
            path.fs.info(path.path)
    except FileNotFoundError:
        return False
    return True


def names_in(folder: Location) -> list[str]:
    """Returns the sorted names in a folder; none if it is missing. Raises `NotADirectoryError` for a file."""
    try:
        if isinstance(folder, Path):
            return sorted(os.listdir(folder))
        with store_errors(folder):
            entries = folder.fs.ls(folder.path, detail=True)
    except FileNotFoundError:
        return []
    own = folder.path.strip("/")
    # An entry with a trailing slash is the marker that a store's console writes for a new folder.
    if any(each["name"].lstrip("/") == own and each["type"] == "file" for each in entries):
        raise NotADirectoryError(f"{folder} is a file")
    paths = {each["name"].strip("/") for each in entries} - {own}
    return sorted(each.rpartition("/")[2] for each in paths)


def read_bytes(path: Location) -> bytes:
    """Reads a whole file. From a store it takes one request, so it never mixes two versions of the file."""
    if isinstance(path, Path):
        return path.read_bytes()
    with store_errors(path):
        return path.fs.cat_file(path.path)


def detect_encoding(sample: bytes) -> str:
    """Returns the encoding of a user's text file: UTF-8, UTF-16, UTF-32 or Windows-1252 ("Latin-1")."""
    import chardet

    found = chardet.detect(
        sample, max_bytes=len(sample) + 1, include_encodings=_ENCODINGS, compat_names=False
    )
    # chardet takes UTF-16 without a byte-order mark, or a header such as `BMI`, for a binary format.
    return "cp1252" if found["encoding"] == "cp1252" else json.detect_encoding(sample)


def write_bytes(path: PathOrUrl, contents: bytes) -> None:
    """Creates or replaces a file atomically with `contents`. A URL needs no local temporary file."""
    target = locate(path)
    if isinstance(target, Path):
        with replacing(target) as file:
            file.write(contents)
    else:
        with _atomic_write_path(target) as name:
            target.fs.pipe_file(name, contents)


def remove(path: Location) -> None:
    """Removes a file, or a folder with all that it holds. It may be missing."""
    with suppress(FileNotFoundError), store_errors(path):
        if not isinstance(path, Path):
            # `rm(recursive=True)` would read the `*` or `[` in a name as a pattern.
            found = path.fs.find(path.path, withdirs=True, detail=True)
            for name in sorted(found, reverse=True):  # a folder after what it holds
                is_folder = found[name]["type"] == "directory"
                # Only some stores keep an empty folder, and the others may refuse to delete one.
                with suppress(OSError if is_folder else FileNotFoundError):
                    (
                        path.fs.rmdir
                        if is_folder and path.protocol in _PROTOCOLS_WITH_FOLDERS
                        else path.fs.rm_file
                    )(name)
        elif path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


@contextmanager
def local_copy(path: PathOrUrl) -> Iterator[Path]:
    """Yields a temporary download of a URL, under the same file name. A local path is yielded as it is."""
    source = locate(path)
    if isinstance(source, Path):
        yield source
        return
    with tempfile.TemporaryDirectory(prefix="distembed-") as folder:
        copy = Path(folder, source.name)
        with store_errors(source):
            source.fs.get_file(source.path, str(copy))
        yield copy


def upload(source: Path, target: UPath) -> None:
    """Copies a local file to a URL atomically."""
    with _atomic_write_path(target) as name:
        target.fs.put_file(str(source), name)


@contextmanager
def _atomic_write_path(target: UPath) -> Iterator[str]:
    """Yields the path that the block must write to, so that `target` appears atomically.

    In an object store that is `target` itself. Elsewhere it is a temporary file, which is renamed afterwards.
    """
    with store_errors(target):
        if target.protocol not in _PROTOCOLS_WITH_FOLDERS:
            yield target.path
            return
        target.fs.makedirs(target.parent.path, exist_ok=True)
        draft = target.with_name(f".{target.name}.{os.urandom(6).hex()}")
        try:
            yield draft.path
            target.fs.mv(draft.path, target.path)
        except BaseException:
            with suppress(OSError):
                remove(draft)
            raise


@contextmanager
def replacing(path: PathOrUrl) -> Iterator[BinaryIO]:
    """Yields a seekable file that atomically replaces `path` when the block ends without an error.

    Several ranks may replace one path at once. For a URL it is a temporary local file, which is then
    uploaded.
    """
    target = locate(path)
    if isinstance(target, Path):
        with _replacing_on_disk(target) as file:
            yield file
        return
    with tempfile.TemporaryDirectory(prefix="distembed-") as folder:
        draft = Path(folder, target.name)
        with draft.open("w+b") as file:
            yield file
        upload(draft, target)


@contextmanager
def _replacing_on_disk(path: Path) -> Iterator[BinaryIO]:
    """Yields a temporary file beside `path`, and syncs it and renames it to `path` if the block succeeds."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    probe, draft = (path.with_name(f".{path.name}.{os.urandom(6).hex()}") for _ in range(2))
    try:
        probe.touch()
        probe_rename(probe, draft)
        with draft.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
        sync_folder(path.parent)
    finally:
        for each in probe, draft:
            with suppress(OSError):
                each.unlink()


def sync_folder(folder: Path) -> None:
    """Syncs a folder, so that the files created or renamed in it survive a power cut."""
    if sys.platform == "win32":  # which cannot open a folder
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # not every file system syncs folders
            raise
    finally:
        os.close(descriptor)


def probe_rename(source: Path, target: Path) -> None:
    """Renames an empty file or folder, so that a mount without renames raises `OSError` early in a save."""
    try:
        os.replace(source, target)
    except OSError as error:
        raise OSError(
            f"a rename in {source.parent} failed ({error.strerror or error}), and saving needs renames, "
            "which some object-store mounts lack; save to a local or network disk and copy the result here, "
            "or save to the store's URL"
        ) from error


def discard(folder: Path, trash: Path) -> None:
    """Deletes `folder` by renaming it to `trash` and removing that. Does nothing if `folder` is gone.

    If another node has renamed the folder, an NFS client may still resolve the old name, and a direct delete
    would empty the renamed folder. The server decides a rename, so that fails instead.
    """
    shutil.rmtree(trash, ignore_errors=True)
    try:
        folder.rename(trash)
    except FileNotFoundError:
        return
    shutil.rmtree(trash, ignore_errors=True)


def refresh(folder: Location) -> None:
    """Makes an NFS client drop its stale cached names in a folder and its parent, by opening both."""
    if not isinstance(folder, Path):
        return
    for each in folder.parent, folder:
        with suppress(OSError):
            os.scandir(each).close()
