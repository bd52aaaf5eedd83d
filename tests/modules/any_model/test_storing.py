"""Checkpoints, quantised copies and exports of converted models."""

import copy
import pickle

import pytest
import torch
from torch import nn

import distembed as de
from tests.modules.any_model.models import Plain, sharded, tokens


def trained(group=None, kind="row_wise", steps=1):
    model = sharded(Plain(), group, kind)
    optimizer = de.optim.Adam(model, 0.1)
    for step in range(steps):
        learn(model, optimizer, step)
    return model, optimizer


def learn(model, optimizer, step):
    model(tokens(0, step)).sum().backward()
    optimizer.step()


def as_plain(model):
    plain = Plain()
    plain.load_state_dict(de.full_state_dict(model))
    return plain


def resumed(group, path, with_torch):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def state_of(model, optimizer):
        return dict(
            zip(("model_state_dict", "optim_state_dict"), get_state_dict(model, optimizer), strict=True)
        )

    first, second = trained(group), trained(group, "column_wise", steps=0)
    if with_torch:
        dcp.save(state_of(*first), checkpoint_id=path, process_group=group)
        dcp.load(state := state_of(*second), checkpoint_id=path, process_group=group)
        set_state_dict(*second, **state)
    else:
        de.save(path, *first)
        de.load(path, *second)
    for each in (first, second):
        learn(*each, step=1)
    torch.testing.assert_close(de.full_state_dict(second[0]), de.full_state_dict(first[0]))


@pytest.mark.parametrize("with_torch", [False, True])
def test_training_resumes_under_another_plan(ranks, tmp_path, with_torch):
    ranks(2, resumed, tmp_path / "checkpoint", with_torch)


def test_states_move_between_plain_unsharded_and_sharded_models(tmp_path):
    (model, _), plain, unsharded, fresh = trained(), Plain(), de.from_torch(Plain()), sharded(Plain())
    plain.load_state_dict(model.state_dict())
    fresh.load_state_dict(plain.state_dict())
    de.save(tmp_path / "saved", fresh)
    de.load(tmp_path / "saved", unsharded)
    torch.testing.assert_close(unsharded(tokens()), model(tokens()))
    assert torch.equal(de.read_rows(model, "inner_words", [3]), plain.tied.weight[3:4])
    assert de.read_rows(unsharded, "words", [3]).equal(plain.words.weight[3:4])


@pytest.mark.parametrize("shards", [False, True])
def test_a_quantised_copy_keeps_the_calls(shards):
    model, calls = trained()[0] if shards else de.from_torch(Plain()), []
    expected = as_plain(model)(tokens())
    model.words.register_forward_hook(lambda _, arguments, rows: calls.append(rows.shape))
    torch.testing.assert_close(de.quantize(model, de.DataType.FP32)(tokens()), expected)
    served = de.quantize(model)
    assert 0 < (served(tokens()) - expected).abs().max() < 0.02 and calls == [(2, 5, 4)] * 2
    torch.testing.assert_close(de.shard_for_inference(served, ["cpu", "cpu"])(tokens()), served(tokens()))
    with pytest.raises(de.InputError, match="id 20 is out of range for table 'words'"):
        served(torch.tensor([[20]]))


def test_a_served_copy_pickles_and_follows_later_checkpoints(tmp_path):
    model, optimizer = trained()
    de.save(tmp_path / "monday", model)
    with torch.device("meta"):
        empty = de.from_torch(Plain())
    served = pickle.loads(pickle.dumps(de.quantize(empty, checkpoint=tmp_path / "monday")))
    learn(model, optimizer, 1)
    de.save(tmp_path / "tuesday", model, since=tmp_path / "monday")
    de.save_changes(tmp_path / "changes", tmp_path / "tuesday", since=tmp_path / "monday")
    de.apply_changes(served, tmp_path / "changes")
    assert torch.equal(copy.deepcopy(served)(tokens()), de.quantize(model)(tokens()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("state", "name", "portable"),
    [
        ("sharded", "model.pt2", True),
        ("unsharded", "model.pt2", True),
        ("quantised", "model.pt2", True),
        ("quantised", "model.pt2", False),
        ("quantised", "model.onnx", True),
    ],
)
def test_an_export_takes_ids_of_other_shapes(tmp_path, state, name, portable):
    model = de.from_torch(Plain()) if state == "unsharded" else trained()[0]
    model = de.quantize(model) if state == "quantised" else model
    de.export(model, (tokens(),), tmp_path / name, portable=portable)
    if name.endswith(".onnx"):
        session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / name)

        def program(ids):
            return torch.from_numpy(session.run(None, {session.get_inputs()[0].name: ids.numpy()})[0])
    else:
        program = torch.export.load(tmp_path / name).module()
    for shape in [(2, 5), (1, 2), (7, 3)]:
        torch.testing.assert_close(program(ids := tokens(shape=shape)), model(ids))


def test_a_dynamic_table_is_served_and_exported(tmp_path):
    model = de.shard(
        de.Embedding(128, 4, 0, name="t", dynamic=de.Dynamic(), dtype=torch.bfloat16), device="cpu"
    )
    de.write_rows(model, "t", [2**50, 0], torch.ones(2, 4))
    ids, expected = torch.tensor([[2**50, 0], [7, 2**50]]), torch.eye(2, dtype=torch.bfloat16)
    de.export(model, (ids,), tmp_path / "model.pt2")
    for served in (de.quantize(model), torch.export.load(tmp_path / "model.pt2").module()):
        torch.testing.assert_close(served(ids), expected.unsqueeze(2).expand(2, 2, 4))


def test_a_subclass_whose_forward_would_be_lost_is_not_quantised():
    class Doubled(de.Embedding):
        def forward(self, ids):
            return 2 * super().forward(ids)

    with pytest.raises(TypeError, match="Doubled overrides forward"):
        de.quantize(nn.Sequential(Doubled(5, 4, name="t")))
