"""Paths and URLs behave alike."""

import sys
from contextlib import contextmanager
from pathlib import Path

import fsspec
import pytest
from upath import UPath

from distembed import files
from tests.support.object_store import ObjectStore


@pytest.fixture(params=["disk", "file", "memory", "store", pytest.param("s3", marks=pytest.mark.slow)])
def folder(request, tmp_path):
    local = {"disk": tmp_path, "file": f"file://{tmp_path}", "memory": f"memory://{tmp_path.name}"}
    return files.locate(local.get(request.param) or request.getfixturevalue(request.param)) / "a [1] b#c"


def test_a_file_is_replaced_whole_or_not_at_all(folder):
    files.write_bytes(folder / "x", b"old")
    with pytest.raises(ZeroDivisionError), files.replacing(folder / "x") as file:
        file.write(b"half")
        raise ZeroDivisionError
    assert files.read_bytes(folder / "x") == b"old"
    with files.replacing(str(folder / "x")) as file:
        file.write(b"mew")
        file.seek(0)
        file.write(b"n")
        assert files.read_bytes(folder / "x") == b"old"
    with files.local_copy(folder / "x") as copy:
        assert (copy.name, copy.read_bytes()) == ("x", b"new")
    assert files.names_in(folder) == ["x"]


def test_listing_and_removing(folder):
    assert files.names_in(folder) == [] and not files.exists(folder)
    for name in "a", "ab", "c/d", "c/e/f", "cd", "g*":
        files.write_bytes(folder / name, b"")
    assert files.names_in(folder) == ["a", "ab", "c", "cd", "g*"] and files.exists(folder / "c")
    with pytest.raises(NotADirectoryError):
        files.names_in(folder / "a")
    for name in "a", "c", "missing":
        files.remove(folder / name)
    assert files.names_in(folder) == ["ab", "cd", "g*"]
    with pytest.raises(FileNotFoundError):
        files.read_bytes(folder / "a")


def test_spellings_of_one_url_are_equal():
    first, *others = map(
        files.locate, ["memory://a/b", "memory://a/b/", "MEMORY://a/b", UPath("memory://a/b")]
    )
    assert files.is_url(first) and all(each == first == files.locate(each) for each in others)
    assert files.locate("C:/runs") == Path("C:/runs") and files.locate("a::b") == Path("a::b")


def test_a_failed_request_is_not_taken_for_a_missing_file(store, monkeypatch):
    @contextmanager
    def failing(kind, path):
        raise RuntimeError("no credentials")
        yield

    monkeypatch.setattr(ObjectStore, "request", staticmethod(failing))
    for call in files.exists, files.names_in, files.read_bytes, files.remove:
        with pytest.raises(OSError, match=r"cannot reach store://.*no credentials"):
            call(files.locate(store))


def test_a_url_is_never_taken_for_a_local_folder(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules[fsspec.get_filesystem_class.__module__]._registry, "s3", raising=False)
    with pytest.raises(ImportError, match=r"needs the package s3fs; run: pip install 'distembed\[s3\]'"):
        files.locate("s3://bucket/run")
    with pytest.raises(ValueError, match="no driver for s4://"):
        files.locate("s4://bucket/run")
    with pytest.raises(ValueError, match="pass the string 's3://bucket/run'"):
        files.locate(Path("s3://bucket/run"))
