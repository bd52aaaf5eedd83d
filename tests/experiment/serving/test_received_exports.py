"""An export that holds more than `distembed export` writes is refused before torch reads it.

Each changed file would at most make a folder in the test's own temporary folder.
"""

import io
import json
import os
import zipfile

import pytest
import torch

from distembed.experiment import ConfigError, Predictor
from tests.experiment.runs import distembed
from tests.fixtures.make_release_514ff65 import FOLDER
from tests.test_release_514ff65 import reads_exports

EXPORT, GRAPH = FOLDER / "run-grown-fast.pt2", "models/model.json"
EXAMPLE, WEIGHTS = "data/sample_inputs/model.pt", "data/weights/model_weights_config.json"
CALL = "__import__('os').mkdir('ran')"


class Marker:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def pickled(value=None):
    torch.save(value or (Marker(),), file := io.BytesIO())
    return file.getvalue()


def first_value(key, new):
    """Replaces the first value under `key` in the graph."""

    def change(value):
        if isinstance(value, dict) and value.get(key):
            value[key] = new
            return True
        inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        return any(map(change, inner))

    def changed(files):
        graph = json.loads(files[GRAPH])
        assert change(graph)
        return {GRAPH: json.dumps(graph)}

    return changed


def pickled_weight(files):
    flagged = files[WEIGHTS].replace(b'"use_pickle": false', b'"use_pickle": 1', 1)
    return {WEIGHTS: flagged, "data/weights/weight_0": pickled()}


IMPORTING = {
    "type": "collections.defaultdict",
    "context": {"default_factory_module": "this"},
    "children_spec": [],
}
CHANGES = {
    "a pickled example": lambda _: {EXAMPLE: pickled()},
    "a pickled weight": pickled_weight,
    "weights in the older layout": lambda _: {"data/weights/model.pt": pickled()},
    "an opaque constant": lambda _: {"data/constants/opaque_obj_0": pickled()},
    "a compiled library": lambda _: {"data/aotinductor/model/model.so": b""},
    "a second program": lambda files: {"models/other.json": files[GRAPH]},
    "a size": first_value("expr_str", CALL),
    "text that sympy would evaluate": first_value("expr_str", "Max('len(vars())', Integer(1))"),
    "a size of another type": first_value("expr_str", {"as_string": CALL}),
    "text as an input": first_value("inputs", [{"as_string": f"'+str({CALL})+'"}]),
    "a key in the example": lambda _: {EXAMPLE: pickled(((), {f'"+str({CALL})+"': torch.ones(1)}))},
    "a guard": first_value("guards_code", [CALL]),
    "a guard's attribute": first_value("guards_code", ["torch.os.mkdir(L['a'])"]),
    "a function": first_value("target", "torch.os.mkdir"),
    "an op that opens a file": first_value("target", "torch.ops.aten.from_file.default"),
    "a node's name": first_value("name", f"x={CALL}"),
    "a weight's name": first_value("parameter_name", f'a"+str({CALL})+"'),
    "an argument's name": first_value("forward_arg_names", [f"x={CALL}"]),
    "a module to import": first_value("in_spec", json.dumps([1, IMPORTING])),
}


def changed_export(path, change):
    with zipfile.ZipFile(EXPORT) as archive:
        files = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (files | change(files)).items():
            archive.writestr(f"archive/{name}", content)
    return path


@pytest.mark.parametrize("change", CHANGES)
def test_it_is_refused_without_trust(change, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(torch.export, "load")
    given = changed_export(tmp_path / "given.pt2", CHANGES[change])
    error = distembed("predict", given, FOLDER / "unseen.csv", status=1).stderr
    assert "could run code" in error and "add --trust-code" in error and error.count("\n") == 1
    with pytest.raises(ConfigError, match="pass trust_code=True"):
        Predictor(given)
    assert not (tmp_path / "ran").exists()


def test_a_task_that_the_export_names_is_not_imported_without_trust(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(CALL)
    given = changed_export(tmp_path / "given.pt2", lambda _: {"extra/task.txt": "own.py:Task"})
    assert "add --trust-code" in distembed("predict", given, FOLDER / "unseen.csv", status=1).stderr
    assert not (tmp_path / "ran").exists()


@reads_exports
def test_with_trust_it_is_loaded(tmp_path):
    given = changed_export(tmp_path / "given.pt2", lambda _: {"notes.txt": "not ours"})
    assert "notes.txt" in distembed("predict", given, FOLDER / "unseen.csv", status=1).stderr
    assert distembed("predict", given, FOLDER / "unseen.csv", "--trust-code").stdout.startswith("probability")
