"""Results in half precision are the float32 results rounded once, and gradients are added in float32."""

import copy
import io

import onnxruntime
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import distembed as de
from tests.support import serving
from tests.support.batches import bags
from tests.support.scenario import Draw, Scenario, build, loss_of
from tests.support.simulated import simulate

HALVES = [torch.bfloat16, torch.float16]


def outputs_of(model, batch):
    return [model["bags"](batch).values(), *(each.values() for each in model["sequences"](batch).values())]


def train(group, scenario, dtype, natively, sharded=True, compiled=False):
    """Without `natively`, the collections return float32 and torch rounds that."""
    rank = group.rank() if group else 0
    model = build(scenario, scenario.device)
    for collection in model.values():
        collection.output_dtype = dtype if natively else torch.float32
    if sharded:
        model = de.shard(model, group=group, device=scenario.device)
    optimizer = de.optim.Adagrad(model, lr=0.1) if sharded else torch.optim.SGD(model.parameters(), lr=0.1)
    look_up = torch.compile(outputs_of, backend="aot_eager", fullgraph=True) if compiled else outputs_of
    seen = []
    for step in range(len(scenario.sizes)):
        batch = Draw(scenario, step, 0, rank).batch()
        outputs = look_up(model, batch)
        outputs = outputs if natively else [each.to(dtype) for each in outputs]
        (loss_of(outputs, rank) / 3).backward()
        optimizer.step()
        optimizer.zero_grad()
        seen += [*(each.detach() for each in outputs), batch.weights().grad]
    return seen, de.full_state_dict(model)


@pytest.mark.parametrize(
    ("world", "variable", "dtype"),
    [
        (1, False, torch.bfloat16),
        (1, True, torch.float16),
        (2, False, torch.float16),
        (2, True, torch.bfloat16),
    ],
)
def test_training_equals_that_with_a_cast_after_the_lookup(world, variable, dtype):
    scenario = Scenario(weighted=True, variable=variable, sizes=((4, 3), (0, 2), (5, 0)))
    native, cast = (simulate(world, train, scenario, dtype, natively) for natively in (True, False))
    torch.testing.assert_close(native, cast, atol=0, rtol=0)


@pytest.mark.parametrize(("sharded", "compiled"), [(False, False), (True, True)])
def test_unsharded_and_compiled(sharded, compiled):
    scenario = Scenario(weighted=True, sizes=((4,),))
    native = train(None, scenario, torch.bfloat16, True, sharded, compiled)
    torch.testing.assert_close(native, train(None, scenario, torch.bfloat16, False, sharded), atol=0, rtol=0)


@pytest.mark.parametrize("dtype", HALVES)
def test_sums_are_taken_in_float32(dtype):
    """In either half precision, a running sum of ones would stop at 2048 or before."""
    count, ones = 4096, {"weight_init_min": 1, "weight_init_max": 1}
    pooled = de.EmbeddingBagCollection([de.EmbeddingBagConfig(2, 4, "a", **ones)], output_dtype=dtype)
    batch = bags(a=[[1] * count])
    torch.testing.assert_close(pooled(batch).values(), torch.full((1, 4), count, dtype=dtype))

    rows = de.shard(de.EmbeddingCollection([de.EmbeddingConfig(2, 32, "a", **ones)], output_dtype=dtype))
    optimizer = de.optim.SGD(rows, lr=1)
    rows(batch)["a"].values().sum().backward()
    optimizer.step()
    assert de.read_rows(rows, "a", torch.tensor([0, 1]))[:, 0].tolist() == [1, 1 - count]


@pytest.mark.parametrize("make", [serving.bags, serving.sequences])
def test_every_copy_keeps_the_dtype(make, tmp_path):
    model, batch = make(), serving.batch(4)
    expected = [
        each.bfloat16() if each.is_floating_point() else each
        for each in tree_leaves(serving.tensors(model(batch)))
    ]
    model.output_dtype = torch.bfloat16
    sharded, file = de.shard(copy.deepcopy(model), device="cpu"), io.BytesIO()
    packed = de.quantize(sharded, de.DataType.FP32)
    torch.save([model, sharded, packed], file)
    file.seek(0)
    for each in [packed, *torch.load(file, weights_only=False)]:
        assert each.output_dtype == torch.bfloat16
        torch.testing.assert_close(tree_leaves(serving.tensors(each(batch))), expected)
    de.export(sharded, (batch,), tmp_path / "model.pt2", portable=make is serving.bags)
    exported = torch.export.load(tmp_path / "model.pt2").module()
    torch.testing.assert_close(tree_leaves(exported(serving.plain(batch))), expected)


class Widened(nn.Module):
    """NumPy, through which ONNX Runtime returns its results, has no bfloat16."""

    def __init__(self, dtype):
        super().__init__()
        self.tables = de.EmbeddingBagCollection(serving.bag_configs(), output_dtype=dtype)

    def forward(self, batch):
        return self.tables(batch).values().float()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALVES)
def test_onnx_rounds_alike(dtype, tmp_path):
    model, batch = Widened(dtype), serving.batch(4)
    de.export(model, (batch,), tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    feeds = {i.name: t.numpy() for i, t in zip(session.get_inputs(), serving.plain(batch), strict=True)}
    found = torch.from_numpy(session.run(None, feeds)[0])
    torch.testing.assert_close(found.to(dtype), model(batch).detach().to(dtype))


def test_another_dtype_and_a_late_change_are_refused():
    with pytest.raises(ValueError, match=r"output_dtype is torch\.float64, expected torch\.float32"):
        de.EmbeddingBagCollection(serving.bag_configs(), output_dtype=torch.float64)
    with pytest.raises(RuntimeError, match="set it before shard"):
        de.shard(serving.bags(), device="cpu").output_dtype = torch.float16
