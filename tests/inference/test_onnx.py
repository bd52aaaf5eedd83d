"""`export` to ONNX, run in ONNX Runtime beside the model that it came from."""

import json

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import distembed as de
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
