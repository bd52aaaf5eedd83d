"""A small model with tied tables, a dense part, three optimizers' worth of state and a schedule."""

from dataclasses import dataclass, field

import torch
from torch import nn

import distembed as de
from tests.support.optimizers import table_optimizer
from tests.support.scenario import TABLES, Draw, Scenario, build

NAMES = [table.name for table in TABLES]
BATCHES = Scenario(sizes=((5,),) * 8)


@dataclass
class Setup:
    sharding: object = "row_wise"  # one kind for all tables, or a map
    storage: object = None
    optimizer: str = "RowWiseAdagrad"
    settings: dict = field(default_factory=dict)
    seed: int = 0
    wrap: object = None


class Net(nn.Module):
    def __init__(self, seed, device="meta"):
        super().__init__()
        self.sparse = build(Scenario(seed=seed), device)
        self.dense = nn.Sequential(nn.Linear(43, 5), nn.Tanh(), nn.Linear(5, 1))
        self.register_buffer("calls", torch.tensor(seed))
        generator = torch.Generator().manual_seed(seed)
        for parameter in self.dense.parameters():
            parameter.data.uniform_(-0.5, 0.5, generator=generator)

    def forward(self, batch):
        self.calls += 1
        pooled = self.sparse["bags"](batch).values()
        sequences = self.sparse["sequences"](batch).values()
        return (self.dense(pooled) - 3).square().mean() + sum(
            (s.values() + 1).square().sum() for s in sequences
        )


class Run:
    """Every rank gets the same batch, so that gradients, which are averaged, are equal at any world size."""

    def __init__(self, group, setup):
        model, kind = Net(setup.seed), table_optimizer(setup.optimizer)
        sharding = (
            setup.sharding if isinstance(setup.sharding, dict) else dict.fromkeys(NAMES, setup.sharding)
        )
        storage = setup.storage and {n: setup.storage for n in NAMES if sharding[n] != "data_parallel"}
        topology = de.Topology(group.size() if group else 1)
        plan = de.plan(model, topology, batch_size=5, optimizer=kind, sharding=sharding, storage=storage)
        self.bare = de.shard(model, plan, group=group, device="cpu")
        self.model = setup.wrap(self.bare, group) if setup.wrap else self.bare
        self.tables = kind(self.model, lr=0.05, **setup.settings)
        self.dense = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.schedules = [
            torch.optim.lr_scheduler.MultiStepLR(self.tables, [1, 4], 0.5),
            torch.optim.lr_scheduler.CosineAnnealingLR(self.dense, 8),
        ]
        self.state = (self.model, self.tables, self.dense, *self.schedules)

    def train(self, steps):
        for step in steps:
            self.model(Draw(BATCHES, step, 0, 0).batch()).backward()
            for each in (self.tables, self.dense, *self.schedules):
                each.step()
            self.tables.zero_grad()
            self.dense.zero_grad()
        return de.full_state_dict(self.model)


def unbroken(setup, steps=6):
    return Run(None, Setup("table_wise", None, setup.optimizer, setup.settings)).train(range(steps))


def first_half(group, setup, path):
    run = Run(group, setup)
    state = run.train(range(3))
    de.save(path, *run.state, extra={"step": 3})
    return state


def second_half(group, setup, path):
    run = Run(group, setup)
    run.train([7])  # what was there before must not show through
    return run.train(range(de.load(path, *run.state)["step"], 6))


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=2e-5)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
