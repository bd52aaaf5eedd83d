"""`export` to ONNX, run in ONNX Runtime beside the model that it came from."""

import json
import os
import stat
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import distembed as de
from distembed import files
from distembed.inference import onnx_file
from tests.inference.test_export import MIXED, SHAPES, bad_batches
from tests.support.serving import Dlrm, bags, batch, masks, plain, sequences, tensors


def session_for(model, example, folder):
    de.export(model, example, folder / "model.onnx")
    onnx.checker.check_model(folder / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(folder / "model.onnx", options)


def run(session, *arguments):
    feeds = zip(session.get_inputs(), tree_leaves(arguments), strict=True)
    return [torch.from_numpy(out) for out in session.run(None, {i.name: t.numpy() for i, t in feeds})]


@pytest.mark.parametrize("dtype", [de.DataType.INT4, pytest.param(None, marks=pytest.mark.slow)])
def test_a_dlrm_gives_its_results_and_a_bad_batch_an_error_that_says_why(tmp_path, dtype):
    model = Dlrm() if dtype is None else de.quantize(Dlrm(), dtype, keep={"items": masks()["items"]})
    session = session_for(model, (torch.ones(4, 3), batch(4)), tmp_path)
    for size, longest in SHAPES:
        dense, sparse = torch.randn(size, 3), batch(size, longest)
        torch.testing.assert_close(run(session, dense, plain(sparse)), [model(dense, sparse).detach()])
    for number, sparse in enumerate(bad_batches()):
        with pytest.raises(Exception, match="outside its table" if number < 3 else "lengths are negative"):
            run(session, torch.ones(1, 3), sparse)
    record = json.loads(session.get_modelmeta().custom_metadata_map["distembed.json"])
    assert record["batches"]["[1]"]["keys"] == ["user", "item", "history", "tag"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["weighted", "sequence"])
@pytest.mark.parametrize("dtype", [MIXED, de.DataType.FP16])
def test_every_format_pruned_by_hash(tmp_path, kind, dtype):
    weighted = kind == "weighted"
    small = de.quantize(bags(True) if weighted else sequences(), dtype, keep=masks(), remap="hash")
    session = session_for(small, (batch(4, 4, weighted),), tmp_path)
    for size, longest in SHAPES:
        features = batch(size, longest, weighted)
        torch.testing.assert_close(run(session, plain(features)), tree_leaves(tensors(small(features))))
    for sparse in bad_batches():
        with pytest.raises(Exception, match=r"outside its table|lengths are negative"):
            run(session, (*sparse, torch.ones(4)) if weighted else sparse)


@pytest.mark.parametrize(
    "dtype", [pytest.param(each, marks=pytest.mark.slow) for each in ("INT8", "INT2", "NFP8", "BF16", "FP32")]
)
def test_very_uneven_bags_on_several_threads(tmp_path, dtype):
    tables = de.EmbeddingBagCollection([de.EmbeddingBagConfig(50, 7, "a")], is_weighted=dtype != "FP32")
    small, lengths = de.quantize(tables, de.DataType[dtype]), torch.arange(3000) % 2
    lengths[[5, 700, 701, 2999]] = torch.tensor([3, 40, 900, 20_000])
    count = int(lengths.sum())
    features = de.KeyedJaggedTensor(["a"], torch.arange(count) % 50, torch.rand(count), lengths)
    found = run(session_for(small, (features,), tmp_path), plain(features))
    torch.testing.assert_close(found, [small(features).values()], rtol=1e-4, atol=1e-3)


def test_replacing_a_large_file_leaves_a_whole_model_after_a_crash_at_any_step(tmp_path, monkeypatch):
    """Only what has been synced counts as stored."""
    monkeypatch.setattr(onnx_file, "_LARGEST_FILE", 0)
    x, layer, steps = torch.ones(2, 64), nn.Linear(64, 8).requires_grad_(False), []
    de.export(layer, (x,), tmp_path / "model.onnx")
    (old_data,) = tmp_path.glob("*.data")
    layer.weight += 1

    def record(name, describe):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *args: (real(*args), steps.extend(describe(*args))))

    record("fsync", lambda file: ["sync folder" if stat.S_ISDIR(os.fstat(file).st_mode) else "sync file"])
    record("replace", lambda _, to: [] if Path(to).name.startswith(".") else [f"name {Path(to).suffix}"])
    record("unlink", lambda path: ["remove old"] if Path(path) == old_data else [])
    session = session_for(layer, (x,), tmp_path)
    data, model = (["sync file", f"name {suffix}", "sync folder"] for suffix in (".data", ".onnx"))
    assert steps == [*data, *model, "remove old"]
    torch.testing.assert_close(run(session, x), [layer(x)])


@pytest.mark.slow
def test_a_large_file_at_a_url_is_replaced_with_its_weights(store, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_file, "_LARGEST_FILE", 0)
    x, folder = torch.ones(2, 64), files.locate(store)
    for _ in range(2):
        de.export(layer := nn.Linear(64, 8).requires_grad_(False), (x,), f"{store}/model.onnx")
    for name in files.names_in(folder):
        (tmp_path / name).write_bytes(files.read_bytes(folder / name))
    assert len(list(tmp_path.glob("*.data"))) == 1 and de.version_of(f"{store}/model.onnx") is None
    torch.testing.assert_close(run(onnxruntime.InferenceSession(tmp_path / "model.onnx"), x), [layer(x)])


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        configs = [de.EmbeddingConfig(16, 8, name, dynamic=de.Dynamic()) for name in "ab"]
        self.tables = de.EmbeddingCollection(configs, device="meta")

    def forward(self, features):
        return [rows.to_padded_dense(3) for rows in self.tables(features).values()]


def test_dynamic_sequences_with_weights_too_large_for_one_file(tmp_path, monkeypatch):
    def features(ids, lengths):
        return de.KeyedJaggedTensor(["a", "b"], torch.tensor(ids), lengths=torch.tensor(lengths))

    model, seen = de.shard(Padded()), features([2**63 - 1, -(2**63), 5, 0, -1], [2, 1, 0, 2])
    optimizer = de.optim.SGD(model, lr=0.1)
    sum(each.sum() for each in model(seen)).backward()
    optimizer.step()
    monkeypatch.setattr(onnx_file, "_LARGEST_FILE", 0)
    (tmp_path / "model.onnx.0123abcd.data").write_text("an earlier export's")
    session = session_for(small := de.quantize(model), (seen,), tmp_path)
    for asked in seen, features([0, -1, 5, 7, 5, 2**63 - 1, 0], [4, 3]):
        torch.testing.assert_close(run(session, plain(asked)), small(asked))
    (data,) = tmp_path.glob("*.data")
    assert data.name != "model.onnx.0123abcd.data"


@pytest.mark.slow
def test_bad_lengths_of_a_jagged_argument_are_refused(tmp_path):
    class Padding(nn.Module):
        def forward(self, jagged):
            return jagged.to_padded_dense(2)

    jagged = de.JaggedTensor(torch.ones(3), lengths=torch.tensor([1, 2]))
    session = session_for(Padding(), (jagged,), tmp_path)
    assert run(session, jagged.values(), jagged.lengths())[0].tolist() == [[1, 0], [1, 1]]
    with pytest.raises(Exception, match="negative length"):
        run(session, jagged.values(), torch.tensor([-1, 4]))


def test_our_kernels_and_missing_packages_are_refused(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="leave out portable=False"):
        de.export(bags(), (batch(2),), tmp_path / "model.onnx", portable=False)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(ImportError, match="pip install onnx onnxscript"):
        de.export(bags(), (batch(2),), tmp_path / "model.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("bits", [3, 8])
def test_a_shared_embedding(bits, tmp_path):
    embed, head = nn.Embedding(40, 32), nn.Linear(32, 40)
    head.weight = embed.weight
    model = de.quantize_shared_embeddings(nn.Sequential(embed, head), bits=bits)
    session = session_for(model, (ids := torch.tensor([[3, 1, 39], [0, 5, 9]]),), tmp_path)
    torch.testing.assert_close(run(session, ids[:1]), [model(ids[:1]).detach()], rtol=1e-4, atol=1e-4)
    with pytest.raises(Exception, match="outside 0 to 39"):
        run(session, ids + 1)
