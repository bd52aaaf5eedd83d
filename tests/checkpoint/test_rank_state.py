"""Saved objects other than optimizers, and state that differs between the ranks."""

import pytest
import torch
from torch import nn

import distembed as de
from tests.checkpoint.training import same
from tests.support.simulated import simulate


class Loader:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, state):
        self.state = state["state"]


class Metric(nn.Module):
    def __init__(self, clicks=0):
        super().__init__()
        self.register_buffer("clicks", torch.tensor(clicks))


class Sampler(nn.Module):
    position = 0

    def get_extra_state(self):
        return self.position

    def set_extra_state(self, state):
        self.position = state


def sharded(group, **modules):
    tables = de.EmbeddingBagCollection([de.EmbeddingBagConfig(8, 2, "t")], seed=0)
    return de.shard(nn.ModuleDict({"tables": tables, **modules}), group=group, device="cpu")


STATES = {
    "a number": lambda rank: rank // 2,
    "a tensor's values": lambda rank: torch.tensor([1.0, rank]),
    "a tensor's shape": lambda rank: [torch.arange(rank), torch.ones(2)],
    "its form": lambda rank: {str(each): torch.tensor(each) for each in range(rank)},
}


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("differs_in", STATES)
def test_each_rank_gets_its_own_state_back_and_another_world_is_refused(differs_in, asynchronous, tmp_path):
    def save_and_load(group):
        model, state = sharded(group), STATES[differs_in](group.rank())
        saved = Loader({"x", "y"}), Loader(state), Metric(group.rank())
        if saving := de.save(tmp_path, model, *saved, asynchronous=asynchronous):
            saving.result()
        de.load(tmp_path, model, shared := Loader(), own := Loader(), metric := Metric(9))
        same(own.state, state)
        assert (shared.state, metric.clicks) == ({"x", "y"}, group.rank())

    def load_on_two(group):
        model, shared = sharded(group), Loader()
        with pytest.raises(de.CheckpointError, match=r"Loader differs .* load on 3 ranks, or leave it out"):
            de.load(tmp_path, model, shared, Loader())
        assert shared.state is None
        de.load(tmp_path, model, shared)
        assert shared.state == {"x", "y"}

    simulate(3, save_and_load)
    simulate(2, load_on_two)


def test_a_models_own_entries_may_differ_too(tmp_path):
    def build(group, value):
        model = sharded(group, metric=Metric(value), sampler=Sampler(), expert=nn.Linear(1, 1, bias=False))
        model.sampler.position = value
        nn.init.constant_(model.expert.weight, value)
        return model

    def values(model):
        return [int(model.metric.clicks), model.sampler.position, model.expert.weight.item()]

    def save_and_load(group):
        de.save(tmp_path, build(group, group.rank() + 1))
        de.load(tmp_path, model := build(group, 0))
        return values(model)

    assert simulate(2, save_and_load) == [[1, 1, 1], [2, 2, 2]]
    with pytest.raises(de.CheckpointError, match=r"sampler\._extra_state differs .* pass strict=False"):
        de.load(tmp_path, model := build(None, 0))
    with pytest.warns(UserWarning, match=r"those of rank 0: sampler\._extra_state, expert\.weight$"):
        de.load(tmp_path, model, strict=False)
    assert values(model) == [1, 1, 1]


def load_into_ddp(group, path):
    model = sharded(group, top=nn.Linear(1, 1))
    nn.init.constant_(model.top.weight, group.rank() + 1)
    de.save(path, model)
    with pytest.warns(UserWarning, match=r"those of rank 0: top\.weight"):
        de.load(path, nn.parallel.DistributedDataParallel(model, process_group=group))
    return model.top.weight.item()


def test_ddp_gets_equal_parameters(ranks, tmp_path):
    assert ranks(2, load_into_ddp, tmp_path) == [1, 1]


def test_what_only_a_later_rank_passes_is_not_dropped_silently(tmp_path, caplog):
    def save(group):
        model, rank = sharded(group), group.rank()
        with pytest.raises(de.CheckpointError, match="rank 1 saves Loader-0, but rank 0 does not"):
            de.save(tmp_path, model, *[Loader()] * rank)
        de.save(tmp_path, model, *[Loader()] * (1 - rank), extra=None if rank else 5)
        assert not caplog.text
        de.save(tmp_path, model, extra=rank)

    simulate(2, save)
    assert caplog.text.count("only rank 0's is saved") == 1


def test_a_module_is_put_back_if_a_later_object_refuses_its_state(tmp_path):
    de.save(tmp_path, model := sharded(None), Metric(7), nn.Linear(1, 2))
    with pytest.raises(de.CheckpointError, match="size mismatch"):
        de.load(tmp_path, model, metric := Metric(1), nn.Linear(1, 3))
    assert metric.clicks == 1
    de.load(tmp_path, model, metric)
    assert metric.clicks == 7
    with pytest.raises(de.CheckpointError, match="after the model has sharded tables"):
        de.save(tmp_path, model, sharded(None))


def test_a_torchmetrics_metric_resumes(tmp_path):
    metrics = pytest.importorskip("torchmetrics")
    saved, loaded = metrics.MeanSquaredError(), metrics.MeanSquaredError()
    saved.persistent(True)
    saved.update(torch.tensor([1.0, 3.0]), torch.zeros(2))
    de.save(tmp_path, model := sharded(None), saved)
    de.load(tmp_path, model, loaded)
    loaded.update(torch.tensor([2.0, 2.0]), torch.zeros(2))
    assert loaded.compute() == 4.5
