"""Jobs under Lightning and Accelerate stop and resume to what plain torch trains without a break."""

from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch import nn

import distembed as de
from tests.checkpoint.training import close, same
from tests.experiment.runs import finish, python

WORLDS = 2, 3, 1  # of each epoch's job


class Net(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.bags = de.EmbeddingBagCollection([de.EmbeddingBagConfig(12, 4, "item")], seed=seed)
        self.top = nn.Linear(4, 1)

    def forward(self, ids):
        batch = de.KeyedJaggedTensor(["item"], ids, lengths=torch.full((len(ids) // 2,), 2))
        return (self.top(self.bags(batch).values()) - 1).square().mean()


def batches():
    """Of six bags, which every world shares out evenly."""
    return list(torch.randint(12, (3, 12), generator=torch.Generator().manual_seed(0)))


def trained_with_torch_alone():
    net = Net(0)
    optimizers = [
        torch.optim.Adagrad(net.bags.parameters(), lr=0.1, eps=1e-3),
        torch.optim.Adam(net.top.parameters(), lr=0.01),
    ]
    schedules = [torch.optim.lr_scheduler.StepLR(each, 2, 0.5) for each in optimizers]
    for _ in WORLDS:
        for ids in batches():
            net.zero_grad()
            net(ids).backward()
            assert nn.utils.clip_grad_norm_(net.parameters(), 0.5) > 0.5
            for each in optimizers:
                each.step()
        for each in schedules:
            each.step()
    return net.state_dict()


@pytest.mark.skipif(not all(map(find_spec, ("lightning", "accelerate"))), reason="needs both frameworks")
@pytest.mark.parametrize("kind", ["store", pytest.param("s3", marks=pytest.mark.slow)])
def test_frameworks_resume_at_other_world_sizes_and_their_own_saves_say_what_to_use(kind, tmp_path, request):
    url, root = f"{request.getfixturevalue(kind)}/lightning", Path(__file__).parents[2]
    with python("-m", "tests.checkpoint.in_frameworks", tmp_path, url, cwd=root) as process:
        finish(process)
    expected = trained_with_torch_alone()

    de.load(f"{url}/last.ckpt", nn.ModuleDict({"net": (net := Net(5))}))
    close(net.state_dict(), expected)

    net = de.shard(Net(5), device="cpu")  # the optimizers and the scheduler load without their wrappers
    dense = torch.optim.Adam(net.top.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(dense, 1)
    de.load(tmp_path / "accelerate/last.ckpt", net, de.optim.Adagrad(net), dense, schedule)
    close(de.full_state_dict(net), expected)
    assert (schedule.last_epoch, dense.param_groups[0]["lr"]) == (len(WORLDS), 0.005)


class Wrapper(torch.optim.Optimizer):
    def __init__(self, optimizer):
        self.optimizer = optimizer

    param_groups = property(lambda self: self.optimizer.param_groups)

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state)


def test_an_unknown_wrapper_of_a_table_optimizer_is_refused(tmp_path):
    net = de.shard(Net(0))
    with pytest.raises(de.CheckpointError, match=r"Wrapper wraps .* pass the optimizer inside it"):
        de.save(tmp_path, net, wrapper := Wrapper(de.optim.Adagrad(net)))
    de.save(tmp_path, net, wrapper.optimizer, Wrapper(torch.optim.Adam(net.parameters())))


def test_a_wrapper_that_version_0_1_saved_under_its_own_name_loads(tmp_path, monkeypatch):
    wrap, net = type("AcceleratedOptimizer", (Wrapper,), {}), Net(0)
    saved, loaded = (torch.optim.Adam(net.parameters()) for _ in range(2))
    net(batches()[0]).backward()
    saved.step()
    with monkeypatch.context() as patch:
        patch.setattr("distembed.checkpoint.saving.unwrap_optimizers", list)
        de.save(tmp_path, net, wrap(saved))
    de.load(tmp_path, net, wrap(loaded))
    same(loaded.state_dict()["state"], saved.state_dict()["state"])
