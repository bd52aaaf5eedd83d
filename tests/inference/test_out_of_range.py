"""`out_of_range="skip"` in quantised copies and their exports. The oracle is the sharded model."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves

import distembed as de
from tests.inference.test_onnx import run, session_for
from tests.support.serving import bags, batch, exported, masks, plain, sequences, tensors

SLOW = pytest.mark.slow


def with_bad_ids(features):
    ids = features.values().clone()
    ids[::3] = torch.tensor([40, -1, 2**32 + 2, -(2**63), 2**63 - 1]).repeat(len(ids))[: len(ids[::3])]
    return de.KeyedJaggedTensor(features.keys(), ids, features.weights_or_none(), features.lengths())


def trained(kind):
    """With zeros for the rows that `masks` prunes, so that a pruned copy answers the same."""
    model = de.shard(sequences() if kind == "sequence" else bags(kind == "weighted"), out_of_range="skip")
    for name, mask in masks().items():
        ids = (~mask).nonzero()[:, 0]
        de.write_rows(model, name, ids, 0 * de.read_rows(model, name, ids))
    return model.eval()


@pytest.mark.parametrize("kind", ["pooled", "weighted", "sequence"])
@pytest.mark.parametrize("remap", [None, "array", "hash"])
@torch.no_grad()
def test_a_copy_skips_as_its_model_does(kind, remap):
    model, features = trained(kind), with_bad_ids(batch(9, weighted=kind == "weighted"))
    small = de.quantize(model, de.DataType.FP32, **({"keep": masks(), "remap": remap} if remap else {}))
    for served in small, copy.deepcopy(small), de.shard_for_inference(small, ["cpu", "cpu"]):
        torch.testing.assert_close(tensors(served(features)), tensors(model(features)))
    short = de.KeyedJaggedTensor(
        features.keys(), features.values(), features.weights_or_none(), features.lengths() * 0
    )
    with pytest.raises(de.InputError, match="lengths"):
        small(short)


def test_the_argument_overrides_the_model():
    features, model = with_bad_ids(batch(9)), de.shard(bags(), out_of_range="skip")
    skipping = de.quantize(bags(), de.DataType.FP32, out_of_range="skip")
    torch.testing.assert_close(skipping(features).values(), model(features).values())
    for raising in de.quantize(model, out_of_range="raise"), de.quantize(de.shard(bags())):
        with pytest.raises(de.InputError, match="out of range"):
            raising(features)
    with pytest.raises(ValueError, match="out_of_range is 'ignore'"):
        de.quantize(model, out_of_range="ignore")


@pytest.mark.parametrize(
    ("form", "kind", "remap"),
    [
        ("portable", "pooled", "array"),
        pytest.param("portable", "sequence", "hash", marks=SLOW),
        pytest.param("fast", "weighted", "hash", marks=SLOW),
        pytest.param("fast", "sequence", "array", marks=SLOW),
        pytest.param("onnx", "weighted", "hash", marks=SLOW),
    ],
)
@torch.no_grad()
def test_an_export_skips_too(form, kind, remap, tmp_path):
    model, good = trained(kind), batch(9, weighted=kind == "weighted")
    small, features = de.quantize(model, de.DataType.FP32, keep=masks(), remap=remap), with_bad_ids(good)
    if form == "onnx":
        found = run(session_for(small, (good,), tmp_path), plain(features))
    else:
        found = exported(small, (good,), tmp_path, form == "portable").module()(plain(features))
    torch.testing.assert_close(tree_leaves(found), tree_leaves(tensors(model(features))))
