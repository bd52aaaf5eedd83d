"""The optimizers against torch's, their settings, and loss scaling."""

import copy
import inspect

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import distembed as de
from tests.support.batches import bags, one_hot
from tests.support.simulated import simulate

EVERY_ROW = bags(a=[[0, 1, 1], [2]], b=[[1], [0, 2]])


def pair(group=None, kind="row_wise", dtype="FP32", **limits):
    """An unsharded collection and a sharded copy."""
    dense = de.EmbeddingBagCollection(
        [de.EmbeddingBagConfig(3, 6, name, dtype, **limits) for name in "ab"], seed=1
    )
    plan = de.plan(dense, de.Topology(group.size() if group else 1), sharding=dict.fromkeys("ab", kind))
    return dense, de.shard(dense, plan, group=group, device="cpu")


def backward(model, batch=EVERY_ROW):
    (model(batch).values() - 1).square().sum().backward()


def assert_same(model, dense):
    torch.testing.assert_close(de.full_state_dict(model), dict(dense.state_dict()))


def train_both(dense, model, theirs, ours, schedule=None):
    schedules = [schedule(each) for each in (theirs, ours)] if schedule else []
    for _ in range(4):
        for each, optimizer in ((dense, theirs), (model, ours)):
            optimizer.zero_grad()
            backward(each)
            optimizer.step()
        for each in schedules:
            each.step()
    assert_same(model, dense)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in ("SGD", "Adagrad", "Adam", "AdamW", "RMSprop")),
        ("RMSprop", {"alpha": 0.5, "eps": 0.1, "weight_decay": 0.1, "momentum": 0.7, "maximize": True}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"lr": 0.01, "momentum": 0.9, "nesterov": True, "maximize": True, "foreach": False}),
        (
            "Adagrad",
            {"lr": 0.1, "lr_decay": 0.2, "weight_decay": 0.1, "initial_accumulator_value": 2, "eps": 0.1},
        ),
        ("Adam", {"lr": 0.1, "betas": (0.5, 0.8), "weight_decay": 0.3, "eps": 0.1, "maximize": True}),
        ("Adam", {"lr": 0.1, "weight_decay": 0.3, "decoupled_weight_decay": True, "amsgrad": False}),
        ("AdamW", {"lr": torch.tensor(0.1), "weight_decay": 0.3}),
    ],
)
def test_names_that_torch_has_act_as_torchs(name, settings):
    dense, model = pair()
    theirs = getattr(torch.optim, name)(dense.parameters(), **settings)
    train_both(dense, model, theirs, getattr(de.optim, name)(model, **settings))


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam", "AdamW", "RMSprop"])
def test_every_argument_of_torchs_is_known(name):
    arguments = list(inspect.signature(getattr(torch.optim, name)).parameters.values())[1:]
    defaults = {argument.name: argument.default for argument in arguments}
    ours = getattr(de.optim, name)(pair()[1])
    assert ours.defaults.items() >= {(k, v) for k, v in defaults.items() if k in ours.defaults}
    getattr(de.optim, name)(pair()[1], **defaults)


@pytest.mark.parametrize("name", ["SGD", "Adam", "RMSprop"])
def test_a_scheduler_drives_rate_and_momentum(name):
    dense, model = pair()
    optimizers = getattr(torch.optim, name)(dense.parameters()), getattr(de.optim, name)(model)
    train_both(dense, model, *optimizers, lambda each: torch.optim.lr_scheduler.OneCycleLR(each, 0.05, 10))


def test_rmsprop_keeps_its_state_when_momentum_comes_too_late():
    dense, model = pair()
    theirs, ours = torch.optim.RMSprop(dense.parameters()), de.optim.RMSprop(model)
    train_both(dense, model, theirs, ours)
    ours.param_groups[0]["momentum"] = 0.9
    with pytest.raises(RuntimeError, match="momentum from the start"):
        ours.step()
    ours.param_groups[0]["momentum"] = 0
    train_both(dense, model, theirs, ours)


def test_ftrl_without_penalties_is_adagrad_under_a_schedule_that_starts_at_zero():
    dense, model = pair()
    optimizers = torch.optim.Adagrad(dense.parameters(), 0.1), de.optim.FTRL(model, 0.1)
    train_both(
        dense, model, *optimizers, lambda each: torch.optim.lr_scheduler.LambdaLR(each, lambda t: t % 3)
    )


def test_ftrl_gives_exact_zeros_and_survives_gradients_that_square_to_zero(backend):
    model = de.EmbeddingBagCollection([de.EmbeddingBagConfig(1, 4, name) for name in "ab"], seed=0)
    model = de.shard(model, device=backend)
    optimizer = de.optim.FTRL(model, 10.0, tables={"a": {"l1": 1.0}, "b": {}})
    grad = torch.tensor([[0.5, -0.5, 3, -3, 0, 1e-30, -1e-21, 1]], device=backend)
    model(one_hot(a=[0], b=[0]).to(backend)).values().backward(grad)
    optimizer.step()
    a, b = (each[0] for each in de.full_state_dict(model).values())
    assert a.sign().tolist() == [0, 0, -1, 1]
    assert b[0] == 0 and b.abs().max() < 11


@pytest.mark.parametrize("tables", [["a", {"tables": ["b"], "lr": 0.3}], {"a": {}, "b": {"lr": 0.3}}])
def test_settings_per_table(tables):
    dense, model = pair()
    a, b = dense.parameters()
    theirs = torch.optim.Adam([{"params": [a]}, {"params": [b], "lr": 0.3}], lr=0.1)
    train_both(dense, model, theirs, de.optim.Adam(model, lr=0.1, tables=tables))


def two_optimizers(group, kind):
    dense, model = pair(group, kind)
    a, b = dense.parameters()
    scaler = de.optim.GradScaler(init_scale=1024)
    optimizers = de.optim.SGD(model, 0.1, tables=["a"]), de.optim.Adagrad(model, 0.1, tables=["b"])
    scaler.scale((model(EVERY_ROW).values() - 1).square().sum()).backward()
    for optimizer in optimizers:
        scaler.unscale_(optimizer)
    backward(dense)
    for _ in range(2):  # more gradients may follow a clip
        torch.testing.assert_close(de.optim.clip_grad_norm_(model, 2), nn.utils.clip_grad_norm_([a, b], 2))
        backward(model)
        backward(dense)
    for optimizer in optimizers:
        scaler.step(optimizer)
    torch.optim.SGD([a], 0.1).step()
    torch.optim.Adagrad([b], 0.1).step()
    assert_same(model, dense)


@pytest.mark.parametrize("kind", ["row_wise", "column_wise", "data_parallel"])
def test_two_optimizers_share_one_collection_with_scaling_and_clipping(kind):
    simulate(2, two_optimizers, kind)


@pytest.mark.parametrize("in_backward", [False, True])
def test_one_table_called_twice_takes_one_step(in_backward):
    dense, model = pair()
    optimizers = (
        torch.optim.Adagrad(dense.parameters(), 0.1),
        de.optim.Adagrad(model, 0.1, in_backward=in_backward),
    )
    for each, optimizer in zip((dense, model), optimizers, strict=True):
        (
            each(EVERY_ROW).values().sum()
            - 3 * each(one_hot(a=[1, 1, 2, 0], b=[0] * 4)).values().square().sum()
        ).backward()
        optimizer.step()
    assert_same(model, dense)


def test_freezing_through_a_parent_module():
    dense, model = pair()
    parent, optimizer = nn.Sequential(model), de.optim.AdamW(model, lr=0.1)
    parent.requires_grad_(False)
    assert not model(EVERY_ROW).values().requires_grad
    model.embedding_bags["b"].weight.requires_grad_()
    dense.embedding_bags["a"].requires_grad_(False)
    train_both(dense, model, torch.optim.AdamW(dense.parameters(), lr=0.1), optimizer)


def test_steps_while_frozen_do_not_count_as_in_torch():
    dense, model = pair()
    optimizers = torch.optim.Adam(dense.parameters(), lr=0.1), de.optim.Adam(model, lr=0.1)
    for learns in (False, True):
        for each in (dense, model):
            each.embedding_bags["a"].requires_grad_(learns)
        train_both(dense, model, *optimizers)


def test_a_gradient_that_no_optimizer_clears_does_not_stop_training():
    (dense, model), loose = pair(), torch.ones((), requires_grad=True)
    scaler, optimizer = de.optim.GradScaler(), de.optim.SGD(model, lr=0.1)
    for factor in (torch.inf, 1):
        scaler.scale((model(EVERY_ROW).values() - 1).square().sum() * loose * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    backward(dense)
    torch.optim.SGD(dense.parameters(), lr=0.1).step()
    assert_same(model, dense)


def test_zero_grad_forgets_and_step_consumes():
    dense, _ = pair()
    parent = copy.deepcopy(de.shard(nn.Sequential(pair()[0]), device="cpu"))
    model, optimizer = parent[0], de.optim.SGD(parent, lr=0.1)
    for forget in (optimizer.zero_grad, model.zero_grad, parent.zero_grad):
        backward(model)
        forget()
        optimizer.step()
    assert_same(model, dense)
    train_both(dense, model, torch.optim.SGD(dense.parameters(), lr=0.1), optimizer)
    optimizer.step()
    assert_same(model, dense)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("Adam", {"amsgrad": True}, "does not implement amsgrad"),
        ("SGD", {"fused": True}, "does not implement fused"),
        ("RowWiseAdagrad", {"momentum": 0.9}, "no argument 'momentum'"),
        ("SGD", {"nesterov": True}, "needs a momentum"),
        ("RMSprop", {"centered": True}, "does not implement centered"),
        ("RMSprop", {"alpha": 1.5}, "alpha is 1.5"),
        ("FTRL", {"l1": -1}, "l1 is -1"),
        ("LARS", {"lr": -1}, "lr is -1"),
        ("LAMB", {"betas": (0.9, 1)}, "betas"),
        ("SGD", {"tables": ["c"]}, "no sharded table is named 'c'"),
        ("SGD", {"tables": ["a", {"tables": ["a"]}]}, "twice"),
        ("SGD", {"tables": {"a": {"eps": 1}}}, "no setting 'eps'"),
    ],
)
def test_settings_that_are_not_honoured_raise(kind, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(de.optim, kind)(pair()[1], **settings)


def test_misuse_raises():
    dense, model = pair()
    with pytest.raises(ValueError, match="no sharded tables"):
        de.optim.SGD(dense)
    with pytest.raises(TypeError, match="the sharded model itself"):
        de.optim.SGD(model.parameters())
    older = de.optim.SGD(model, tables=["a"])
    with pytest.raises(RuntimeError, match=r"no optimizer updates the sharded tables \['b'\]"):
        backward(model)
    newer = de.optim.SGD(model)
    with pytest.raises(RuntimeError, match="no optimizer"):
        backward(copy.deepcopy(model))
    with pytest.raises(RuntimeError, match="newer optimizer"):
        older.step()
    stock = torch.amp.GradScaler("cpu")
    stock.scale(model(EVERY_ROW).values().sum()).backward()
    with pytest.raises(RuntimeError, match=r"distembed\.optim\.GradScaler"):
        stock.step(newer)
    de.optim.SGD(model, in_backward=True)
    with pytest.raises(RuntimeError, match="in_backward"):
        de.optim.GradScaler().scale(model(EVERY_ROW).values().sum())
    with pytest.raises(RuntimeError, match="in_backward"):
        de.optim.clip_grad_norm_(model, 1)
    assert_same(model, dense)


def scaled(group, where):
    torch.manual_seed(0)
    (dense, model), top = pair(group), nn.Linear(12, 1)
    plain_top, scaler = copy.deepcopy(top), de.optim.GradScaler(init_scale=1024, growth_interval=2)
    optimizers = torch.optim.SGD(top.parameters(), 0.1), de.optim.Adam(model, 0.1)
    plain = torch.optim.SGD(plain_top.parameters(), 0.1), torch.optim.Adam(dense.parameters(), 0.1)
    scales = []
    for overflow in (False, True, False, False):
        pooled = model(EVERY_ROW).values()
        poisoned = pooled if where == "tables" else top.bias
        hook = poisoned.register_hook(
            lambda grad, on=overflow: grad * torch.inf if on and group.rank() else grad
        )
        with torch.autocast("cpu", torch.bfloat16):
            scaler.scale(top(pooled).float().square().sum()).backward()
            if not overflow:
                plain_top(dense(EVERY_ROW).values()).float().square().sum().backward()
        hook.remove()
        for optimizer, twin in zip(optimizers, plain, strict=True):
            scaler.step(optimizer)
            twin.step()
            optimizer.zero_grad()
            twin.zero_grad()
        scaler.update()
        scales.append(scaler.get_scale())
    assert scales == [1024, 512, 512, 1024]
    assert_same(model, dense)
    torch.testing.assert_close(top.weight, plain_top.weight)


@pytest.mark.parametrize("where", ["tables", "dense"])
def test_an_overflow_on_one_rank_skips_every_optimizer_on_all(ranks, where):
    ranks(2, scaled, where)


@pytest.mark.parametrize("dtype", ["FP16", "BF16"])
def test_small_updates_of_half_precision_weights_add_up(dtype):
    _, model = pair(dtype=dtype, weight_init_min=1, weight_init_max=1)
    optimizer, batch = de.optim.SGD(model, lr=1e-3), one_hot(a=[0, 1, 2], b=[0, 1, 2])
    for _ in range(1000):
        model(batch).values().sum().backward()
        optimizer.step()
    assert abs(torch.cat(list(de.full_state_dict(model).values())).float().mean()) < 0.02


def half_precision(group, kind):
    _, model = pair(group, kind, "BF16")
    optimizer = de.optim.SGD(model, lr=2**-10)
    for _ in range(5):
        model(EVERY_ROW).values().sum().backward()  # exact gradients, so only the noise could differ
        optimizer.step()
    return de.full_state_dict(model)


@pytest.mark.parametrize("kind", ["row_wise", "column_wise", "data_parallel"])
def test_rounding_noise_does_not_depend_on_the_plan(kind):
    torch.testing.assert_close(
        simulate(4, half_precision, kind), [half_precision(None, kind)] * 4, atol=0, rtol=0
    )


@pytest.mark.parametrize("override", [None, "plain", "decorated"])
def test_step_hooks_and_the_profiler_see_a_step_as_they_see_torchs(override):
    def events_of(kind, parameters):
        class Subclass(kind):
            def step(self, closure=None):
                return super().step(closure)

        if override == "decorated":  # which copies the attributes of the base class's method
            Subclass.step = torch.no_grad()(kind.step)
        optimizer, events = (Subclass if override else kind)(parameters, lr=0.1), []
        for register in (
            optimizer.register_step_pre_hook,
            optimizer.register_step_post_hook,
            register_optimizer_step_pre_hook,
            register_optimizer_step_post_hook,
        ):
            with register(lambda *_, name=register.__name__: events.append(name)):
                optimizer.step(lambda: events.append("closure"))
        with torch.profiler.profile() as profile:
            optimizer.step()
        return events + [event.name for event in profile.events() if event.name.startswith("Optimizer.step")]

    class SGD(torch.optim.Optimizer):  # torch's own runs a subclass's hooks twice once it has been used
        def __init__(self, parameters, lr):
            super().__init__(parameters, {"lr": lr})

        def step(self, closure=None):
            return closure and closure()

    model = de.shard(de.EmbeddingBagCollection([de.EmbeddingBagConfig(9, 4, "t")]))
    assert events_of(de.optim.SGD, model) == events_of(SGD, [torch.zeros(1)])
