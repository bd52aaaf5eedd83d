"""`de.optim.Combined` acts as its optimizers do one by one."""

import copy
import signal

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import distembed as de
from tests.support.batches import one_hot

BATCH = one_hot(t=[1, 5, 5])


def build():
    torch.manual_seed(0)
    model = de.shard(
        nn.ModuleList([de.EmbeddingBagCollection([de.EmbeddingBagConfig(9, 4, "t")]), nn.Linear(4, 1)])
    )
    return model, [torch.optim.Adam(model[1].parameters(), lr=0.02), de.optim.Adam(model, lr=0.1)]


def loss_of(model):
    return model[1](model[0](BATCH).values()).square().sum()


def assert_same(first, second):
    torch.testing.assert_close(de.full_state_dict(first), de.full_state_dict(second), atol=0, rtol=0)


def train(model, optimizers, steps, schedulers=(), scaler=None):
    scaler = scaler or de.optim.GradScaler(enabled=False)
    for step in range(steps):
        scaler.scale(loss_of(model) * (torch.inf if scaler.is_enabled() and step == 1 else 1)).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        for scheduler in schedulers:
            scheduler.step()


def test_schedulers_and_scalers_reach_every_optimizer():
    (model, optimizers), (twin, others) = build(), build()
    for each, members in (model, optimizers), (twin, [de.optim.Combined(*others)]):
        schedulers = [torch.optim.lr_scheduler.OneCycleLR(one, 0.3, total_steps=8) for one in members]
        train(each, members, 4, schedulers, de.optim.GradScaler(init_scale=8))
    assert_same(model, twin)
    assert others[1].param_groups[0]["step"] == 3


@pytest.mark.parametrize("how", ["state_dict", "save", "saved apart"])
def test_training_resumes(tmp_path, how):
    (model, optimizers), (twin, others) = build(), build()
    combined, restored = de.optim.Combined(*optimizers), de.optim.Combined(*others)
    scheduler = torch.optim.lr_scheduler.StepLR(restored, 1)
    train(model, [combined], 2)
    if how == "state_dict":
        twin.load_state_dict(model.state_dict())
        restored.load_state_dict(copy.deepcopy(combined.state_dict()))
    else:
        de.save(tmp_path / "saved", model, *([combined] if how == "save" else optimizers))
        de.load(tmp_path / "saved", twin, restored)
    train(model, [combined], 2)
    train(twin, [restored], 2)
    assert_same(model, twin)
    scheduler.step()  # loading replaces the members' groups, and the scheduler must still reach them
    assert [each.param_groups[0]["lr"] for each in others] == pytest.approx([0.002, 0.01])


def test_tables_step_first_and_a_closure_runs_once():
    model, optimizers = build()
    events = []
    for name, optimizer in zip(("dense", "tables"), optimizers, strict=True):
        optimizer.register_step_pre_hook(lambda *_, name=name: events.append(name))

    def closure():
        events.append("closure")
        loss_of(model).backward()
        return 7

    assert de.optim.Combined(*optimizers).step(closure) == 7
    assert events == ["closure", "tables", "dense"]


def for_distributed_checkpoint(dense, everything, tables_first, combined, rates):
    model, _ = build()
    parameters = (model if everything else model[1]).parameters()
    members = [getattr(torch.optim, dense)(parameters, lr=rates[0]), de.optim.Adam(model, lr=rates[1])]
    members = members[::-1] if tables_first else members
    return model, [de.optim.Combined(*members)] if combined else members


@pytest.mark.parametrize("combined", [True, False])
@pytest.mark.parametrize("tables_first", [True, False])
@pytest.mark.parametrize(("dense", "everything"), [("Adam", False), ("Adam", True), ("Adagrad", True)])
def test_torchs_distributed_checkpoint_resumes_each_optimizer(dense, everything, tables_first, combined):
    model, optimizers = for_distributed_checkpoint(dense, everything, tables_first, combined, (0.02, 0.1))
    twin, others = for_distributed_checkpoint(dense, everything, tables_first, combined, (1.0, 2.0))
    train(model, optimizers, 2)
    saved, fresh = copy.deepcopy(get_state_dict(model, optimizers)), get_state_dict(twin, others)
    assert saved[1]["state"].keys() == fresh[1]["state"].keys()
    assert [group["step"] for group in fresh[1]["param_groups"] if "tables" in group] == [0]
    set_state_dict(twin, others, model_state_dict=saved[0], optim_state_dict=saved[1])
    train(model, optimizers, 2)
    train(twin, others, 2)
    assert_same(model, twin)


@pytest.mark.parametrize("combined", [True, False])
def test_a_flat_state_dict_needs_one_optimizer_for_each_parameter(combined):
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    with pytest.raises(RuntimeError, match="only the parameters whose numel"):
        get_state_dict(*for_distributed_checkpoint("Adam", True, True, combined, (1, 2)), options=options)
    model, optimizers = for_distributed_checkpoint("Adam", False, True, combined, (0.02, 0.1))
    twin, others = for_distributed_checkpoint("Adam", False, True, combined, (1.0, 2.0))
    train(model, optimizers, 2)
    saved = copy.deepcopy(get_state_dict(model, optimizers, options=options))
    set_state_dict(twin, others, model_state_dict=saved[0], optim_state_dict=saved[1], options=options)
    train(model, optimizers, 2)
    train(twin, others, 2)
    assert_same(model, twin)


@pytest.mark.parametrize("member", [0, 1])
def test_ctrl_c_waits_for_all_members_to_step(member):
    (model, optimizers), (twin, others) = build(), build()
    optimizers[member].register_step_pre_hook(lambda *_: signal.raise_signal(signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            train(model, [de.optim.Combined(*optimizers)], 1)
    finally:
        signal.signal(signal.SIGINT, previous)
    train(twin, others, 1)
    assert_same(model, twin)


def test_a_refusal_by_a_later_optimizer_changes_nothing():
    tables = [
        de.EmbeddingBagConfig(9, 4, "t"),
        de.EmbeddingBagConfig(1, 4, "full", feature_names=["t"], dynamic=de.Dynamic(evict=None)),
    ]
    model = de.shard(de.EmbeddingBagCollection(tables))
    before = copy.deepcopy(model)
    optimizer = de.optim.Combined(*(de.optim.SGD(model, lr=1, tables=[each.name]) for each in tables))
    model(BATCH).values().sum().backward()
    with pytest.raises(de.InputError, match="no room"):
        optimizer.step()
    assert_same(model, before)


def test_misuse_raises():
    model, optimizers = build()
    with pytest.raises(TypeError, match="separate arguments"):
        de.optim.Combined(optimizers)
    with pytest.raises(ValueError, match="twice"):
        de.optim.Combined(optimizers[0], de.optim.Combined(*optimizers))
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(loss_of(model)).backward()
    with pytest.raises(RuntimeError, match=r"distembed\.optim\.GradScaler"):
        scaler.step(de.optim.Combined(*optimizers))
    assert_same(model, build()[0])
