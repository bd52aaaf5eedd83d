"""`load(strict=False)`. The oracle is plain torch, with the common part copied over by hand."""

import warnings

import pytest
import torch
from torch import nn

import distembed as de
from tests.checkpoint.training import close, same
from tests.support.batches import one_hot
from tests.support.simulated import simulate

OLD, NEW = ("a", "b", "gone"), ("added", "a", "b", "more")


class Net(nn.Module):
    def __init__(self, names, seed, width=4):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.bags = de.EmbeddingBagCollection([de.EmbeddingBagConfig(6, width, n) for n in names], seed=seed)
        self.scales = nn.ParameterDict({name: nn.Parameter(torch.ones(1)) for name in names})
        self.first, self.last = nn.Linear(width * len(names), 3), nn.Linear(3, 1)
        for parameter in (*self.first.parameters(), *self.last.parameters()):
            parameter.data.uniform_(-1, 1, generator=generator)

    def forward(self):
        pooled = self.bags(one_hot(**{name: range(6) for name in self.scales}))
        inputs = torch.cat([pooled[name] * scale for name, scale in self.scales.items()], 1)
        return (self.last(self.first(inputs).tanh()) - 1).square().mean()


class Job:
    """With `own_groups`, each table has a parameter group and a rate of its own."""

    def __init__(self, names, seed, own_groups, group=None, sharded=True):
        self.model = model = Net(names, seed)
        rates = {name: 0.01 * len(name) if own_groups else 0.05 for name in names}
        if sharded:
            self.model = model = de.shard(model, group=group, device="cpu")
            groups = {name: {"lr": lr} for name, lr in rates.items()} if own_groups else None
            tables = de.optim.Adam(model, lr=0.05, tables=groups)
        else:
            tables = torch.optim.Adam(
                [{"params": model.bags.tables[n].weight, "lr": rates[n]} for n in names]
            )
        dense = [each for name, each in model.named_parameters() if not name.startswith("bags")]
        self.optimizers = [tables, torch.optim.Adam(dense, lr=0.02)]
        self.schedules = [
            torch.optim.lr_scheduler.LambdaLR(each, lambda n: 0.9**n) for each in self.optimizers
        ]
        self.state = model, *self.optimizers, *self.schedules

    def train(self, steps):
        for _ in range(steps):
            self.model().backward()
            for each in (*self.optimizers, *self.schedules):
                each.step()
            self.model.zero_grad()
        return de.full_state_dict(self.model)


def expected(own_groups):
    old, new = Job(OLD, 0, own_groups, sharded=False), Job(NEW, 1, own_groups, sharded=False)
    old.train(3)
    theirs = dict(old.model.named_parameters())
    for name, parameter in new.model.named_parameters():
        if name in theirs and theirs[name].shape == parameter.shape:
            parameter.data.copy_(theirs[name])
            which = not name.startswith("bags")
            new.optimizers[which].state[parameter] = old.optimizers[which].state[theirs[name]]
    for schedule in new.schedules:
        schedule.last_epoch = 3
        for name, group in zip(NEW, schedule.optimizer.param_groups, strict=False):
            is_new_group = own_groups and schedule is new.schedules[0] and name not in OLD
            group["lr"] *= 1 if is_new_group else 0.9**3
    return new.train(3)


def resumed(group, path, own_groups, sharded):
    job = Job(NEW, 1, own_groups, group, sharded)
    de.load(path, *job.state, strict=False)
    return job.train(3)


@pytest.mark.filterwarnings("ignore:.*is loaded in part")
@pytest.mark.parametrize(("own_groups", "world"), [(False, 2), (True, 1)])
def test_what_both_sides_have_goes_on_and_the_rest_starts_afresh(own_groups, world, tmp_path):
    (old := Job(OLD, 0, own_groups)).train(3)
    de.save(tmp_path, *old.state)
    for state in simulate(world, resumed, tmp_path, own_groups, True):
        close(state, expected(own_groups))


def test_one_warning_names_each_difference_and_a_strict_load_says_what_to_pass(tmp_path):
    de.save(tmp_path, Net(OLD, 0))
    with pytest.raises(de.CheckpointError, match="pass strict=False"):
        de.load(tmp_path, model := Net(NEW, 1))
    with pytest.warns(UserWarning) as caught:
        de.load(tmp_path, model, strict=False)
    (message,) = (str(each.message) for each in caught)
    for name in (
        "table 'added'",
        "table 'more'",
        "table 'gone'",
        "'scales.gone'",
        "'first.weight' was (3, 12)",
    ):
        assert name in message
    assert "'a'" not in message and "last" not in message
    with warnings.catch_warnings(action="error"):
        de.load(tmp_path, Net(OLD, 1), strict=False)


def test_a_table_of_another_width_and_a_missing_optimizer_are_still_refused(tmp_path):
    de.save(tmp_path, Net(OLD, 0))
    with pytest.raises(de.CheckpointError, match=r"table 'a' is \(6, 4\)"):
        de.load(tmp_path, Net(NEW, 1, width=8), strict=False)
    with pytest.raises(de.CheckpointError, match="no state for this"):
        de.load(tmp_path, *Job(NEW, 1, False).state, strict=False)


@pytest.mark.filterwarnings("ignore:.*is loaded in part")
def test_an_optimizer_of_only_new_tables_keeps_its_state_and_the_next_save_may_be_incremental(tmp_path):
    old, new = de.shard(Net(OLD, 0)), de.shard(Net(NEW, 1))
    de.save(tmp_path, old, de.optim.SGD(old, lr=0.5))
    optimizers = de.optim.SGD(new, lr=0.1, tables=["a", "b"]), de.optim.Adagrad(new, tables=["added", "more"])
    schedule = torch.optim.lr_scheduler.StepLR(optimizers[1], 1)
    new().backward()
    optimizers[1].step()
    before = de.read_rows(new, "added", range(6)), optimizers[1].state_dict()["state"][0]["second"].clone()
    de.load(tmp_path, new, *optimizers, schedule, strict=False)
    same((de.read_rows(new, "added", range(6)), optimizers[1].state_dict()["state"][0]["second"]), before)
    assert optimizers[0].param_groups[0]["lr"] == 0.5

    de.save(tmp_path, new, since=tmp_path)
    de.load(tmp_path, other := Net(NEW, 2))
    same(other.state_dict(), de.full_state_dict(new))
