"""A large sequence lookup keeps one sum per distinct row until `step()`, in place of its gradient."""

import weakref
from dataclasses import replace

import pytest
import torch
from torch import nn

import distembed as de
from distembed.lookup import output_gradient
from tests.support import dynamic_scenario
from tests.support.batches import bags
from tests.support.dynamic_scenario import DynamicTable
from tests.support.scenario import Scenario, Table, check
from tests.support.simulated import simulate

TABLES = (
    Table("a", 7, 8, bags=("a0",), sequences=("a1", "a2")),
    Table("b", 30, 5, bags=("b0",)),
    Table("c", 3, 17, sequences=("c0", "a1")),
)
SCENARIOS = {
    "plain": {},
    "accumulated and clipped": {"micro_batches": 2, "clip": 0.5, "optimizer": "Adam"},
    "variable and prefetched": {"variable": True, "prefetch": True},
    "frozen and scaled": {"frozen": ("a",), "loss_scale": 1024, "pipeline": True},
    "in backward": {"in_backward": True, "optimizer": "LAMB"},
    "cached": {"plan": {"storage": {"a": de.Host(cache_rows=7), "c": de.Host(cache_rows=3)}}, "clip": 0.5},
}


@pytest.fixture
def always_summed(monkeypatch):
    for name, limit in {"MIN_SUMMED_ON_CPU": 0, "MIN_SUMMED_WIDTH": 0, "MAX_DISTINCT_ON_CPU": 1}.items():
        monkeypatch.setattr(output_gradient, name, limit)


@pytest.mark.parametrize("name", SCENARIOS)
def test_training_equals_the_oracle(always_summed, name):
    check(simulate, 1, Scenario(TABLES, sizes=((4,), (0,), (6,)), **SCENARIOS[name]))


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_dynamic_tables_beside_fixed_ones_equal_the_oracle(always_summed, micro_batches):
    tables = (
        DynamicTable("a", 30, 4, ("a0",), ("a1", "a2"), capacity=12, rule=de.Dynamic(evict="lfu")),
        Table("b", 9, 3, sequences=("b0",)),
        DynamicTable("c", 9, 6, sequences=("c0",), capacity=20, rule=de.Dynamic(admit_after=2)),
    )
    scenario = Scenario(tables, sizes=((4,), (5,), (0,), (3,)), micro_batches=micro_batches, clip=0.5)
    cached = replace(scenario, plan={"storage": {"a": de.Host(cache_rows=12)}})
    dynamic_scenario.check(simulate, [(1, scenario if micro_batches == 1 else cached)])


def test_bad_ids_are_skipped(always_summed):
    ones = de.EmbeddingConfig(3, 2, "a", weight_init_min=1, weight_init_max=1)
    model = de.shard(de.EmbeddingCollection([ones]), device="cpu", out_of_range="skip")
    optimizer = de.optim.SGD(model, lr=1)
    model(bags(a=[[2, -1, 2], [3, 0]]))["a"].values().sum().backward()
    optimizer.step()
    assert de.read_rows(model, "a", torch.arange(3))[:, 0].tolist() == [0, 1, -1]
    assert model.stats()["skipped_ids"] == 2


def long_histories(group, dtype, features):
    """Trains beside `nn.Embedding`. Returns the bytes that wait for the step, over those of the output."""
    generator = torch.Generator().manual_seed(0)
    config = de.EmbeddingConfig(2000, 64, "t", feature_names=features)
    model = de.EmbeddingCollection([config], seed=0, output_dtype=dtype)
    dense = nn.Embedding.from_pretrained(model.embeddings["t"].weight.detach().clone(), freeze=False)
    plan = de.plan(model, de.Topology(group.size()), sharding={"t": "row_wise"})
    model = de.shard(model, plan, group=group, device="cpu")
    optimizer = de.optim.SGD(model, lr=0.5)

    ids = torch.randint(400, (len(features), 40_000 // len(features)), generator=generator) * 5
    grads = [torch.randn(ids.shape[1], 64, generator=generator).to(dtype) for _ in features]
    dense(ids).backward(torch.stack(grads).float())
    batch = de.KeyedJaggedTensor(features, ids.flatten(), lengths=torch.full((len(features),), ids.shape[1]))
    outputs = [each.values() for each in model(batch).values()]
    torch.autograd.backward(outputs, grads)
    size, freed = sum(each.nbytes for each in outputs), [weakref.ref(g.untyped_storage()) for g in grads]
    del grads
    assert not any(each() for each in freed)
    kept = sum(each.values().nbytes for each in model._lookup.tables.pending)
    optimizer.step()
    expected = dense.weight - 0.5 * dense.weight.grad
    torch.testing.assert_close(
        de.full_state_dict(model)["embeddings.t.weight"], expected, atol=1e-4, rtol=1e-5
    )
    return kept / size


@pytest.mark.parametrize(
    ("world", "dtype", "features"),
    [(1, torch.float32, ["a"]), (1, torch.bfloat16, ["a", "b"]), (2, torch.float16, ["a", "b"])],
)
def test_long_histories_keep_only_their_distinct_rows(world, dtype, features):
    assert simulate(world, long_histories, dtype, features) == [0.01 * 4 / dtype.itemsize] * world


def test_ids_that_hardly_repeat_keep_a_copy_and_train_alike(always_summed, monkeypatch):
    monkeypatch.setattr(output_gradient, "MAX_DISTINCT_ON_CPU", 0)
    check(simulate, 1, Scenario(TABLES, sizes=((4,), (6,))))


def test_each_feature_may_be_changed_in_place_or_left_unused(always_summed):
    config = de.EmbeddingConfig(
        4, 2, "t", feature_names=["a", "b", "c"], weight_init_min=1, weight_init_max=1
    )
    model = de.shard(de.EmbeddingCollection([config]), device="cpu")
    optimizer = de.optim.SGD(model, lr=1)
    found = model(bags(a=[[0, 0]], b=[[1]], c=[[2]]))
    (found["a"].values().mul_(3).sum() + found["b"].values().T.sum()).backward()
    optimizer.step()
    assert de.read_rows(model, "t", torch.arange(4))[:, 0].tolist() == [-5, 0, 1, 1]
