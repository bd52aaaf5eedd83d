"""`de.optim.Custom`: what its rule is given, and what happens when the rule or the batch is bad."""

from functools import partial

import pytest
import torch

import distembed as de
from tests.optim.test_optimizers import assert_same, backward, pair, train_both
from tests.support.batches import bags, one_hot
from tests.support.optimizers import damped
from tests.support.simulated import simulate


def sgd(weight, grad, moments, step, settings):
    weight -= settings["lr"] * grad


def adam(weight, grad, moments, step, settings):
    moments[0] = 0.9 * moments[0] + 0.1 * grad  # an item that is assigned counts too
    moments[1].lerp_(grad.square(), 0.001)
    root = (moments[1] / (1 - 0.999**step)).sqrt() + 1e-8
    weight -= settings["lr"] / (1 - 0.9**step) * moments[0] / root


def normalized(weight, grad, moments, step, settings):
    weight -= settings["lr"] * grad / grad.norm(dim=1, keepdim=True)


def test_adam_as_a_rule_follows_torchs_under_a_scheduler():
    dense, model = pair()
    optimizers = torch.optim.Adam(dense.parameters(), 0.1), de.optim.Custom(model, adam, 0.1, moments=2)
    train_both(dense, model, *optimizers, lambda each: torch.optim.lr_scheduler.ExponentialLR(each, 0.5))


def test_a_rule_that_lacks_its_moments_is_told_how_to_get_them():
    _, model = pair()
    optimizer = de.optim.Custom(model, adam, 0.1)
    backward(model)
    with pytest.raises(IndexError, match=r"given 0 moments; Custom\(moments="):
        optimizer.step()


def test_a_rule_gets_the_distinct_rows_and_its_tables_own_step_and_settings():
    configs = {"a": de.EmbeddingBagConfig(9, 4, "a", "BF16"), "b": de.EmbeddingBagConfig(9, 2, "b")}
    model = torch.nn.ModuleDict({name: de.EmbeddingBagCollection([each]) for name, each in configs.items()})
    model, seen = de.shard(model, device="cpu"), []

    def record(weight, grad, moments, step, settings):
        assert {weight.dtype, grad.dtype, moments[0].dtype} == {torch.float32}
        assert weight.shape == grad.shape == moments[0].shape and not torch.is_grad_enabled()
        seen.append((grad[:, 0].tolist(), moments[0][:, 0].tolist(), step, settings))
        moments[0] += 1

    optimizer = de.optim.Custom(model, record, 0.5, moments=1, tables={"a": {}, "b": {"mode": "y"}}, mode="x")
    for batches in {"a": [7, 2, 7]}, {"a": [2, 3], "b": [1]}:
        for name, ids in batches.items():
            model[name](one_hot(**{name: ids})).values().sum().backward()
        with torch.inference_mode():
            optimizer.step()
    x, y = {"lr": 0.5, "mode": "x"}, {"lr": 0.5, "mode": "y"}
    assert seen == [([1, 2], [0, 0], 1, x), ([1, 1], [1, 0], 2, x), ([1], [0], 1, y)]


@pytest.mark.parametrize("dtype", ["FP16", "BF16"])
def test_half_precision_is_rounded_as_the_kernels_round_it(dtype):
    models = [pair(kind="column_wise", dtype=dtype)[1] for _ in range(2)]
    optimizers = de.optim.SGD(models[0], 2**-12), de.optim.Custom(models[1], sgd, 2**-12)
    before = de.full_state_dict(models[0])
    for _ in range(20):
        for model, optimizer in zip(models, optimizers, strict=True):
            model(one_hot(a=[0, 2], b=[1, 1])).values().sum().backward()
            optimizer.step()
    fused, custom = map(de.full_state_dict, models)
    torch.testing.assert_close(custom, fused, rtol=0, atol=0)
    assert not any(torch.equal(before[key], custom[key]) for key in before)


@pytest.mark.parametrize("incremental", [False, True])
def test_a_state_dict_or_an_increment_carries_the_run_on(incremental, tmp_path):
    def build():
        model = de.EmbeddingBagCollection([de.EmbeddingBagConfig(5000, 4, "t")], seed=0)
        model = de.shard(model, device="cpu")
        return model, de.optim.Custom(model, damped, 0.1, moments=2, weight_decay=0.1)

    def step(model, optimizer, ids):
        backward(model, one_hot(t=ids))
        optimizer.step()

    first, second = build(), build()
    step(*first, [1, 4999])
    de.save(tmp_path / "base", *first)
    step(*first, [1, 70])
    first[1].param_groups[0]["weight_decay"] = 0.3
    if incremental:
        de.save(tmp_path / "next", *first, since=tmp_path / "base")
        de.load(tmp_path / "next", *second)
    else:
        for source, target in zip(first, second, strict=True):
            target.load_state_dict(source.state_dict())
    for each in first, second:
        step(*each, [1, 70, 4999])
    torch.testing.assert_close(de.full_state_dict(second[0]), de.full_state_dict(first[0]), rtol=0, atol=0)


def fail_on_the_last_rank(group):
    dense, model = pair(group)

    def rule(weight, grad, moments, step, settings):
        sgd(weight, grad, moments, step, settings)
        if settings["fails"] and group.rank() == group.size() - 1:
            raise ArithmeticError("a typo")

    optimizer = de.optim.Custom(model, rule, 0.1, tables={"a": {}, "b": {"fails": True}}, fails=False)
    backward(model)
    with pytest.raises((ArithmeticError, RuntimeError), match="a typo"):
        optimizer.step()
    assert_same(model, dense)
    optimizer.param_groups[1]["fails"] = False
    optimizer.step()  # the gradient has been kept
    backward(dense)
    torch.optim.SGD(dense.parameters(), 0.1).step()
    assert_same(model, dense)
    assert [group["step"] for group in optimizer.param_groups] == [1, 1]


@pytest.mark.parametrize("world", [1, 2])
def test_a_rule_that_raises_does_so_on_every_rank_and_changes_no_row(world):
    simulate(world, fail_on_the_last_rank)


def test_a_rule_that_returns_the_new_weights_is_refused():
    dense, model = pair()
    optimizer = de.optim.Custom(model, lambda weight, grad, *_: weight - grad, 0.1)
    backward(model)
    with pytest.raises(TypeError, match="must change `weight` in place"):
        optimizer.step()
    assert_same(model, dense)


def test_a_rule_that_mixes_columns_needs_whole_rows():
    def sharded(kind):
        model = de.EmbeddingBagCollection([de.EmbeddingBagConfig(3, 40, "a")], seed=0)
        return de.shard(model, de.plan(model, sharding={"a": kind}), device="cpu")

    cut = de.Grid([], [21], [[0, 0]])
    with pytest.raises(de.PlanError, match=r"'a' is cut by columns.*sharding=\{'a': 'row_wise'\}"):
        de.optim.Custom(sharded(cut), normalized, 1e-3)
    de.optim.Custom(sharded(cut), lambda w, g, *_: w.sub_(g.tanh() + torch.randn_like(w)), 0.1)
    de.optim.Custom(sharded(cut), lambda w, g, *_: w.addcmul_(g.sigmoid(), g.abs() ** 0.3), 0.1)
    optimizer = de.optim.Custom(model := sharded("row_wise"), normalized, 0.5)
    (before,) = de.full_state_dict(model).values()
    backward(model, bags(a=[[0, 1, 1]]))
    optimizer.step()
    (after,) = de.full_state_dict(model).values()
    torch.testing.assert_close((after - before).norm(dim=1), torch.tensor([0.5, 0.5, 0]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rule": "sgd"}, "expected a function"),
        ({"rule": lambda weight, grad: None}, r"called as rule\(weight, grad, moments, step, settings\)"),
        ({"moments": 3}, "moments is 3"),
        ({"lr": -1}, "lr is -1"),
        ({"step": 1}, "cannot be named 'step'"),
        ({"capturable": True}, "cannot be captured"),
        ({"tables": {"a": {"moments": 1}}}, "no setting 'moments'"),
    ],
)
def test_bad_arguments_raise(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        de.optim.Custom(pair()[1], **{"rule": sgd, "lr": 0.1} | arguments)


@pytest.mark.parametrize(
    ("optimizer", "moments"),
    [
        (de.optim.Custom, 2),
        *((partial(de.optim.Custom, moments=count), count) for count in range(3)),
        (de.optim.RMSprop, 1),
        (partial(de.optim.RMSprop, momentum=0.9), 2),
        (partial(de.optim.SGD, momentum=0.9), 1),
        (de.optim.FTRL, 2),
    ],
)
def test_a_plan_reserves_the_moments_that_the_settings_ask_for(optimizer, moments):
    model = de.EmbeddingBagCollection([de.EmbeddingBagConfig(1000, 8, "t")], device="meta")
    plan = de.Plan.from_json(de.plan(model, optimizer=optimizer).to_json())
    assert plan.estimate.memory["state"].tolist() == [moments * 1000 * 8 * 4]


def test_a_plan_takes_the_moments_of_a_built_optimizer():
    dense, model = pair()
    plan = de.plan(dense, optimizer=de.optim.Custom(model, adam, 0.1, moments=1))
    assert plan.estimate.memory["state"].tolist() == [2 * 3 * 6 * 4]


def test_a_rule_that_only_rebinds_its_weight_is_noticed():
    def rebinding(weight, grad, moments, step, settings):
        weight = weight - settings["lr"] * grad

    _, model = pair()
    optimizer = de.optim.Custom(model, rebinding, lr=0.1)
    with pytest.raises(TypeError, match="as it was for 100 steps; it must change `weight` in place"):
        for _ in range(100):
            backward(model)
            optimizer.step()
