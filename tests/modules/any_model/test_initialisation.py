"""A meta model's tables through `to_empty` and the code that initialises torch's modules."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import distembed as de
from tests.modules.any_model.models import Plain, fully_sharded, sharded, tokens


def table(device="meta", **settings):
    return de.Embedding(600, 40, 3, name="t", device=device, seed=1, **settings)


def rows_of(model):
    return de.full_state_dict(model)["weight"]


def usual(module, std=0.02):
    if isinstance(module, nn.Embedding | nn.EmbeddingBag | nn.Linear):
        module.weight.data.normal_(0, std)
    if getattr(module, "padding_idx", None) is not None:
        module.weight.data[module.padding_idx].zero_()


def test_a_meta_table_gets_the_values_of_a_real_one():
    assert torch.equal(rows_of(de.shard(table(), device="cpu")), table("cpu").weight)


@pytest.mark.parametrize("storage", [None, de.Host(cache_rows=8)])
@pytest.mark.parametrize("when", ["before shard", "after shard"])
def test_the_usual_initialisation_is_the_configs(when, storage):
    model = table()
    if when == "before shard":
        model = copy.deepcopy(model.apply(usual).float())
    model = de.shard(model, de.plan(model, storage={"t": storage}), device="cpu").to_empty(device="cpu")
    if when == "after shard":
        model.apply(usual)
    assert torch.equal(rows_of(model), table("cpu", weight_init_std=0.02).weight)
    model.reset_parameters()
    assert torch.equal(rows_of(model), table("cpu").weight)


@pytest.mark.parametrize(
    "fill",
    [
        nn.init.zeros_,
        partial(nn.init.constant_, val=2),
        partial(nn.init.uniform_, a=-3, b=1),
        partial(nn.init.normal_, mean=1, std=3),
        nn.init.xavier_normal_,
        nn.init.kaiming_uniform_,
        partial(nn.init.kaiming_normal_, mode="fan_out"),
        partial(nn.init.trunc_normal_, std=0.5, a=-1, b=1),
    ],
)
def test_each_fill_is_that_init_fn(fill):
    expected = rows_of(de.shard(table(init_fn=fill), device="cpu"))[4:]
    fill((early := table()).weight)
    fill((late := de.shard(table(), device="cpu")).weight)
    assert torch.equal(rows_of(de.shard(early, device="cpu"))[4:], expected)
    assert torch.equal(rows_of(late)[4:], expected)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("when", ["before shard", "after shard"])
def test_a_dynamic_table_gives_new_ids_the_initialised_values(when, device):
    model = table(device, dynamic=de.Dynamic())
    if when == "before shard":
        model.to_empty(device="cpu").apply(usual)
    model = de.shard(model, device="cpu")
    if when == "after shard":
        de.write_rows(model, "t", [5], torch.ones(1, 40))
        model.to_empty(device="cpu").apply(usual)
    assert torch.equal(model(torch.arange(9)), table("cpu", weight_init_std=0.02).weight[:9])


@pytest.mark.parametrize(
    "use",
    [
        lambda weight: weight.data[:, :2].zero_(),
        lambda weight: weight.data.T.zero_(),
        lambda weight: weight.data.mul_(2),
        lambda weight: weight.data[3].normal_(),
        lambda weight: torch.ones(40) + weight[3],
        lambda weight: torch.ones(2, 40) @ weight.T,
        lambda weight: nn.init.trunc_normal_(weight, a=0),
    ],
)
def test_other_uses_of_a_sharded_weight_are_refused(use):
    model = de.shard(table(), device="cpu")
    with pytest.raises(RuntimeError, match=r"sharded|trunc_normal_"):
        use(model.weight)
    assert torch.equal(rows_of(model), table("cpu").weight)


def test_a_fill_is_part_of_the_next_incremental_save(tmp_path):
    model = de.shard(table(), device="cpu")
    de.save(tmp_path / "first", model)
    model.apply(usual)
    de.save(tmp_path / "second", model, since=tmp_path / "first")
    de.load(tmp_path / "second", other := de.shard(table(), device="cpu"))
    assert torch.equal(rows_of(other), rows_of(model))


def materialised(group, kind):
    with torch.device("meta"):
        model = de.from_torch(Plain())
    assert all(each.is_meta for each in model.parameters())
    model = fully_sharded(sharded(model, group, kind), group).to_empty(device="cpu").apply(usual)
    model.inner["places"].scale.fill_(1)
    for layer in model.top[::2]:
        nn.init.zeros_(layer.bias)
    state, plain = de.full_state_dict(model), Plain()
    plain.load_state_dict(state)
    torch.testing.assert_close(model(tokens(group.rank())), plain(tokens(group.rank())))
    return {key: value for key, value in state.items() if not key.startswith("top")}


def test_a_meta_model_under_fsdp_gets_the_same_tables_under_any_plan(ranks):
    first, *others = (*ranks(2, materialised, "row_wise"), *ranks(3, materialised, "data_parallel"))
    torch.testing.assert_close(others, [first] * 4, rtol=0, atol=0)
    assert not first["words.weight"][0].any() and 0.01 < first["words.weight"][1:].std() < 0.03
