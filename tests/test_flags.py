import os
import threading
import warnings

import pytest
import torch
from omegaconf import OmegaConf

from distembed import flags
from distembed_kernels import registry


def aliases(first, each):
    """A dozen lines that stand for billions of values."""
    values = [first, *(each.format(", ".join([f"*a{n}"] * 9)) for n in range(11))]
    return (
        "int32_indices:\n" + "".join(f"  a{n}: &a{n} {value}\n" for n, value in enumerate(values))
    ).encode()


@pytest.fixture(autouse=True)
def no_layers(monkeypatch):
    monkeypatch.delenv("DISTEMBED_FLAGS", raising=False)
    monkeypatch.delenv("DISTEMBED_FLAGS_FILE", raising=False)
    flags.configure({})
    yield
    flags.configure({})


@pytest.fixture
def file(tmp_path, monkeypatch):
    path = tmp_path / "flags.yaml"
    monkeypatch.setenv("DISTEMBED_FLAGS_FILE", str(path))
    return path


def test_later_layers_win_name_by_name(monkeypatch, tmp_path):
    assert (flags.value("backend"), flags.enabled("int32_indices")) == ("auto", True)
    flags.configure({"backend": "numba", "int32_indices": False})
    assert flags.value("backend") == "numba"
    monkeypatch.setenv("DISTEMBED_FLAGS", " backend = triton ,")
    assert flags.value("backend") == "triton"
    (tmp_path / "flags.yaml").write_text("backend: reference")
    monkeypatch.setenv("DISTEMBED_FLAGS_FILE", str(tmp_path / "flags.yaml"))
    assert flags.value("backend") == "reference"
    with flags.override(backend="auto"):
        with flags.override(backend="numba"):
            assert flags.value("backend") == "numba"
        assert (flags.value("backend"), flags.enabled("int32_indices")) == ("auto", False)
    assert flags.value("backend") == "reference"


@pytest.mark.parametrize("form", [lambda section: section, OmegaConf.structured])
def test_the_config_section_may_be_the_schema_itself(form):
    flags.configure(form(flags.Flags(int32_indices=False)))
    assert not flags.enabled("int32_indices")


def test_the_backend_flag_picks_kernels():
    assert registry.backend(torch.device("cpu")) == "numba"
    with flags.override(backend="reference"):
        assert registry.backend(torch.device("cpu")) == "reference"


def test_an_override_reaches_other_threads_and_ends_on_an_error():
    seen = []
    with pytest.raises(ZeroDivisionError), flags.override(int32_indices=False):
        thread = threading.Thread(target=lambda: seen.append(flags.enabled("int32_indices")))
        thread.start()
        thread.join()
        raise ZeroDivisionError
    assert seen == [False]
    assert flags.enabled("int32_indices")


def test_overrides_of_two_threads_may_end_in_any_order():
    first, second = flags.override(int32_indices=False), flags.override(backend="numba")
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert (flags.value("backend"), flags.enabled("int32_indices")) == ("numba", True)
    assert flags.value("backend") == "auto"


@pytest.mark.parametrize(
    ("name", "setting", "message"),
    [
        ("int32", "false", "unknown flag 'int32', expected one of int32_indices, backend"),
        ("int32_indices", "perhaps", "int32_indices.*perhaps"),
        ("backend", "cuda", "backend is 'cuda', expected one of auto"),
        pytest.param("backend", "${" * 999 + "}" * 999, "over the limit of 200 characters", id="nested"),
    ],
)
def test_bad_names_and_values_are_errors(monkeypatch, name, setting, message):
    with pytest.raises(ValueError, match=message), flags.override(**{name: setting}):
        pass
    with pytest.raises(ValueError, match=message):
        flags.configure({name: setting})
    assert (flags.value("backend"), flags.enabled("int32_indices")) == ("auto", True)
    monkeypatch.setenv("DISTEMBED_FLAGS", f"{name}={setting}")
    with pytest.raises(ValueError, match=f"DISTEMBED_FLAGS: .*{message}"):
        flags.value("backend")


def test_bad_reads_are_errors(monkeypatch):
    with pytest.raises(ValueError, match="unknown flag 'int64_indices'"):
        flags.enabled("int64_indices")
    with pytest.raises(ValueError, match="not an on/off flag"):
        flags.enabled("backend")
    monkeypatch.setenv("DISTEMBED_FLAGS", "int32_indices")
    with pytest.raises(ValueError, match="expected name=value"):
        flags.enabled("int32_indices")


def test_every_edit_is_seen_even_if_size_and_time_stay(file, monkeypatch):
    file.write_text("{}")
    frozen = os.stat(file)
    assert flags.enabled("int32_indices")
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", lambda *_, **__: frozen)
        for setting in (False, True, False):
            file.write_text(f"int32_indices: {setting}")
            assert flags.enabled("int32_indices") is setting
    file.write_text("{}")
    assert flags.enabled("int32_indices")


def test_a_file_at_rest_is_not_opened_until_it_changes(file, monkeypatch):
    monkeypatch.setattr(flags, "_SETTLE_SECONDS", -1)
    file.write_text("int32_indices: false")
    assert not flags.enabled("int32_indices")
    with monkeypatch.context() as patch:
        patch.setattr(flags, "open", None, raising=False)
        assert not flags.enabled("int32_indices")
    file.write_text("int32_indices: true")
    assert flags.enabled("int32_indices")


@pytest.mark.parametrize(
    "content",
    [
        None,
        b"",
        b"# flags\n",
        b"int32_ind",
        b"int32_indices:",
        b"int32_indices: tr",
        b"{int32_indices: true",
        b"int32_indices: true\nbackend: num",
        b"int32_indices: true\nbakend: numba",
        b"int32_indices: ${nowhere}",
        b"int32_indices: ???",
        b"int32_indices: 2020-01-01",
        b"int32_indices: {a: b}",
        b"int32_indices=true",
        b"- int32_indices",
        pytest.param(b"int32_indices: true\n" + b"#" * 2**16, id="large"),
        pytest.param(b"int32_indices: " + b"[" * 2000, id="deep"),
        pytest.param(aliases("[x]", "[{}]"), id="aliases"),
        pytest.param(aliases("{x: 1}", "{{<<: [{}]}}"), id="merges"),
        b"\xff\x00\x00\x00",
    ],
)
def test_a_bad_file_keeps_the_last_good_values_with_one_warning(file, content):
    file.write_text("int32_indices: false")
    assert not flags.enabled("int32_indices")
    file.unlink() if content is None else file.write_bytes(content)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [flags.enabled("int32_indices") for _ in range(3)] == [False] * 3
        file.write_text("int32_indices: true")
        assert flags.enabled("int32_indices")
    assert [str(file) in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_file_saved_on_windows_reads_the_same(file, encoding):
    assert flags.Flags().check_order is False
    file.write_bytes("# café\r\ncheck_order:\xa0true\r\n".encode(encoding))
    assert flags.enabled("check_order")


def test_a_file_may_appear_after_the_job_starts(file):
    with pytest.warns(RuntimeWarning, match="No such file"):
        assert flags.enabled("int32_indices")
    file.write_text("int32_indices: off")
    assert not flags.enabled("int32_indices")


@pytest.mark.parametrize(("text", "message"), [("int32: false", "unknown flag"), ("backend: gpu", "'gpu'")])
def test_a_job_does_not_start_on_a_file_with_a_wrong_name_or_value(file, text, message):
    file.write_text(text)
    for _ in range(2):
        with pytest.raises(ValueError, match=f"flags.yaml: .*{message}"):
            flags.enabled("int32_indices")
    file.write_text("int32_indices: false")
    assert not flags.enabled("int32_indices")
