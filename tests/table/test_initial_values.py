"""Normal initial values, and `init_fn` on the meta device."""

from functools import partial

import pytest
import torch
from torch import nn

import distembed as de
from tests.support.batches import one_hot
from tests.support.simulated import simulate


def collection(rows=600, device="meta", seed=3, **config):
    return de.EmbeddingBagCollection(
        [de.EmbeddingBagConfig(rows, 40, "t", **config)], device=device, seed=seed
    )


def rows_of(model):
    return de.full_state_dict(model)["embedding_bags.t.weight"]


def sharded_rows(group, options, config):
    model = collection(**config)
    plan = de.plan(model, de.Topology(group.size() if group else 1), **options)
    return rows_of(de.shard(model, plan, group=group, device="cpu"))


@pytest.mark.parametrize("data_type", ["FP32", "BF16"])
@pytest.mark.parametrize(
    "options",
    [
        {"sharding": {"t": de.Grid([7], [3], [[0, 1], [1, 0]])}},
        {"sharding": {"t": "row_wise"}, "storage": {"t": de.Host(cache_rows=16)}},
    ],
)
def test_normal_values_do_not_depend_on_the_plan(options, data_type):
    config = {"weight_init_std": 0.02, "data_type": data_type}
    whole = rows_of(collection(device="cpu", **config))
    assert all(torch.equal(each, whole) for each in simulate(2, sharded_rows, options, config))
    assert whole.float().std().item() == pytest.approx(0.02, rel=0.02)


def test_a_dynamic_table_gives_an_id_the_normal_values_of_that_row(backend):
    fixed = rows_of(collection(rows=9, device="cpu", weight_init_std=0.5))
    model = de.shard(collection(rows=128, weight_init_std=0.5, dynamic=de.Dynamic()), device=backend)
    optimizer = de.optim.SGD(model, lr=1.0)
    unseen = model(one_hot(t=[8, 2]).to(backend)).values()
    unseen.sum().backward()
    optimizer.step()
    assert torch.equal(unseen.cpu(), fixed[[8, 2]])
    assert torch.equal(rows_of(model), fixed[[2, 8]] - 1)


def test_unwritten_normal_rows_come_back_from_a_checkpoint_also_after_growing(tmp_path):
    def cached(rows, **config):
        model = collection(rows, **config)
        return de.shard(model, de.plan(model, storage={"t": de.Host(cache_rows=4)}), device="cpu")

    first, second, third = cached(20, weight_init_std=2.0), cached(30, seed=4), cached(30, seed=5)
    expected = torch.cat([rows_of(first), rows_of(second)[20:]])
    de.save(tmp_path / "first", first)
    de.load(tmp_path / "first", second, resize=True)
    de.save(tmp_path / "second", second)
    de.load(tmp_path / "second", third)
    assert torch.equal(rows_of(third), expected)


@pytest.mark.parametrize(
    "init_fn",
    [
        nn.init.zeros_,
        partial(nn.init.constant_, val=0.25),
        partial(nn.init.uniform_, a=3.0, b=4.0),
        nn.init.uniform_,
        nn.init.normal_,
        lambda weight: nn.init.normal_(weight, 1.0, 0.02),
        lambda weight: weight.data.normal_(std=3),
        nn.init.xavier_uniform_,
        nn.init.xavier_normal_,
        nn.init.kaiming_uniform_,
        partial(nn.init.kaiming_normal_, mode="fan_out"),
        partial(nn.init.trunc_normal_, std=0.02),
        partial(nn.init.trunc_normal_, mean=1, std=0.5, a=0, b=2),
    ],
)
def test_an_init_fn_on_the_meta_device_gives_torchs_distribution(init_fn):
    torch.manual_seed(0)
    init_fn(expected := torch.empty(600, 40))
    found = sharded_rows(None, {}, {"init_fn": init_fn})
    levels, spread = torch.tensor([0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99]), expected.std().item()
    torch.testing.assert_close(found.quantile(levels), expected.quantile(levels), atol=0.1 * spread, rtol=0)


@pytest.mark.parametrize(
    "init_fn",
    [
        nn.init.eye_,
        lambda weight: weight.normal_().mul_(2),
        lambda weight: weight[1:].zero_(),
        lambda weight: weight.copy_(torch.ones(600, 40)),
        lambda weight: None,
        partial(nn.init.trunc_normal_, a=0.0),
    ],
)
def test_any_other_init_fn_is_refused_on_the_meta_device(init_fn):
    with pytest.raises(ValueError, match="init_fn cannot run on the meta device"):
        collection(init_fn=init_fn)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"weight_init_std": -1.0}, "expected a number from 0 up"),
        ({"weight_init_std": float("nan")}, "expected a number from 0 up"),
        ({"weight_init_std": "1"}, "expected a number from 0 up"),
        ({"weight_init_std": 1.0, "weight_init_max": 1.0}, "not both"),
        ({"weight_init_std": 1.0, "init_fn": nn.init.ones_}, "not both"),
    ],
)
def test_bad_settings_are_refused(config, message):
    with pytest.raises(ValueError, match=message):
        collection(**config)
