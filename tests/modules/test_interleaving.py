"""Any order of the calls that a job makes, and of the accidents that befall it, gives the oracle's tables."""

import copy
import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import distembed as de
from distembed.planning.placement import KINDS
from tests.support.interrupts import interrupt_at
from tests.support.oracle import Oracle
from tests.support.scenario import Draw, Scenario, Table, build, by_table, loss_of
from tests.support.simulated import simulate

TABLES = (Table("a", 60, 4, bags=("a0", "a1")), Table("b", 50, 4, bags=("a0",), sequences=("b0",), mean=True))
RULES = {"SGD": {"lr": 0.1, "momentum": 0.5}, "RowWiseAdagrad": {"lr": 0.1}, "Adagrad": {"lr": 0.1}}
WEIGHTS = {
    "forward": 6,
    "backward": 6,
    "step": 4,
    "prefetch": 3,
    "evaluate": 2,
    "zero_grad": 1,
    "save": 1,
    "load": 1,
    "bad_batch": 1,
    "interrupted_lookup": 2,
    "interrupted_step": 1,
    "clip": 2,
    "loop_over_a_loader": 1,
    "train_namesake": 1,
    "call_different_models": 1,
}


class Net(nn.Module):
    """The collections with a dense parameter, for the wrappers. It does not change the loss."""

    def __init__(self, collections):
        super().__init__()
        self.collections, self.unused = collections, nn.Parameter(torch.zeros(3))

    def forward(self, batch, rank):
        return loss_of(outputs_of(*(each(batch) for each in self.collections.values())), rank) + (
            0 * self.unused.sum()
        )


def outputs_of(pooled, sequences, reverse=False):
    """The order in which results are first read decides the order of their nodes in autograd."""
    if reverse:
        sequences["b0"].values()
    return [*pooled.to_dict().values(), *(each.values() for each in sequences.values())]


def wrapped(net, wrapper, group):
    if wrapper == "fsdp":
        return fully_shard(net, mesh=DeviceMesh.from_group(group, "cpu"))
    return nn.parallel.DistributedDataParallel(net, process_group=group) if wrapper else net


class Job:
    """One rank's model beside its own copy of the oracle. All ranks draw the same choices."""

    def __init__(self, group, seed, folder, wrapper=None):
        self.group, self.folder, self.random, self.wrapper = group, folder, random.Random(seed), wrapper
        self.namesake = None  # another model, whose tables have the same names
        self.rank, self.world = group.rank(), group.size()
        self.scenario = Scenario(TABLES, sizes=((2, 1, 0),), seed=seed, variable=self.random.random() < 0.3)
        self.rule, self.draws = self.random.choice(list(RULES)), 0
        self.oracle = Oracle(by_table(build(self.scenario, "cpu").state_dict()))
        self.shard()
        self.save()

    def shard(self):
        """A new model under a new plan."""
        self.prefetched, self.losses, self.graded = [], [], False
        model, choose = build(self.scenario), self.random.choice
        sharding = {name: choose(KINDS) for name in "ab"}
        tiers = [None, de.Host(32), de.SSD(self.folder / f"rows{self.draws}-{self.random.random()}", 32)]
        cached = [name for name in "ab" if sharding[name] != "data_parallel"]
        storage = {name: tier for name in cached if (tier := choose(tiers))}
        plan = de.plan(model, de.Topology(self.world), sharding=sharding, storage=storage)
        self.model = de.shard(model, plan, group=self.group)
        self.optimizer = getattr(de.optim, self.rule)(self.model, **RULES[self.rule])
        self.net = wrapped(Net(self.model), self.wrapper, self.group)

    def draw(self):
        self.draws += 1
        return [Draw(self.scenario, 0, self.draws, rank) for rank in range(self.world)]

    def look_up(self, draws, started=None):
        batch = draws[self.rank].batch()
        pooled, sequences = (each((started or {}).get(name, batch)) for name, each in self.model.items())
        spoil(batch)
        outputs = outputs_of(pooled, sequences, reverse=self.rank % 2)
        expected, _ = draws[self.rank].expected(copy.deepcopy(self.oracle))
        torch.testing.assert_close(outputs, expected, check_dtype=False, atol=1e-4, rtol=1e-4)
        return outputs

    def next_batch(self):
        if self.prefetched and self.random.random() < 0.8:
            return self.prefetched.pop(self.random.randrange(len(self.prefetched)))
        return self.draw(), None

    def prefetch(self):
        draws = self.draw()
        batch = draws[self.rank].batch()
        self.prefetched.append((draws, {name: each.prefetch(batch) for name, each in self.model.items()}))
        spoil(batch)

    def forward(self):
        draws, started = self.next_batch()
        self.losses.append((draws, loss_of(self.look_up(draws, started), self.rank)))

    @torch.no_grad()
    def evaluate(self):
        self.look_up(self.draw())

    def backward(self):
        """The loss is linear, so its gradient is the same after any number of steps."""
        count = min(len(self.losses), self.random.choice([1, 1, 2, 3]))
        if chosen := [self.losses.pop(self.random.randrange(len(self.losses))) for _ in range(count)]:
            sum(loss for _, loss in random.Random(self.rank).sample(chosen, count)).backward()
            for draws, _ in chosen:
                self.backward_oracle(draws)

    def backward_oracle(self, draws):
        for rank, draw in enumerate(draws):
            loss_of(draw.expected(self.oracle)[0], rank).backward()
        self.graded = True

    def clip(self):
        """With torch's function, which finds the tables among the wrapper's parameters."""
        if self.graded:
            self.net_parameter().grad = None
            found = nn.utils.clip_grad_norm_(self.net.parameters(), 2.0)
            expected = self.oracle.norm() / self.world
            torch.testing.assert_close(found.double(), expected, atol=1e-4, rtol=1e-4)
            for weight in self.oracle.weights.values():
                weight.grad *= min(1, 2.0 / (expected + 1e-6))

    def net_parameter(self):
        return next(each for each in self.net.parameters() if each.numel())

    def loop_over_a_loader(self):
        """Through the wrapper and the pipeline, which is left once. The loader refills one NumPy array."""
        every, number = [self.draw() for _ in range(3)], np.zeros(1, int)

        def loader():
            for number[0], draws in enumerate(every):
                yield number, (batch := draws[self.rank].batch())
                spoil(batch)

        batches, seen = loader(), []
        for most in (1, 3):
            for found, batch in de.pipeline(self.net, batches):
                self.net(batch, self.rank).backward()
                self.backward_oracle(every[found[0]])
                self.step()
                seen.append(int(found[0]))
                if len(seen) == most:
                    break
        assert seen == [0, 1, 2]

    def train_namesake(self):
        """Between this model's forward, backward and step."""
        if self.namesake is None:
            self.namesake = Job(self.group, self.scenario.seed + 1000, self.folder / "namesake")
        self.namesake.forward()
        self.forward()
        self.namesake.backward()
        self.namesake.step()
        assert self.namesake.agrees()

    @torch.no_grad()
    def call_different_models(self):
        if self.world > 1 and self.namesake is not None:
            job = self.namesake if self.rank else self
            with pytest.raises(de.InputError, match="disagree on the collection"):
                job.model["bags"](self.draw()[self.rank].batch())

    def step(self):
        if self.graded:
            try:
                self.optimizer.step()
            except de.InputError as error:
                assert "cache_rows" in str(error)
                return self.zero_grad()
            self.step_oracle()

    def step_oracle(self):
        self.oracle.step(self.rule, 1 / self.world, **RULES[self.rule])
        self.graded = False

    def zero_grad(self):
        self.random.choice([self.optimizer, self.model, self.net]).zero_grad()
        self.graded = False
        for name, weight in self.oracle.weights.items():
            weight.grad, self.oracle.touched[name] = None, set()

    def save(self):
        handle = de.save(self.folder / "saved", self.model, self.optimizer, asynchronous=self.world == 1)
        self.saved = copy.deepcopy(self.oracle)
        if handle is not None:
            self.step()  # while the files are written
            handle.result()

    def load(self):
        if self.random.random() < 0.5:
            self.shard()
        de.load(self.folder / "saved", self.model, self.optimizer)
        self.oracle = copy.deepcopy(self.saved)
        self.zero_grad()

    def bad_batch(self):
        batch, culprit = self.draw()[self.rank].batch(), self.random.randrange(self.world)
        if self.rank == culprit:
            batch = de.KeyedJaggedTensor(["a0", "a1"], torch.tensor([3, 60]), lengths=torch.tensor([1, 1]))
        early = self.random.random() < 0.5
        with pytest.raises(de.InputError, match="id 60"):
            self.model["bags"](self.model["bags"].prefetch(batch) if early else batch)

    def interrupted_lookup(self):
        """An exception on one rank of several ends the job, so these are for a world of one."""
        if self.world == 1:
            batch, collection = self.draw()[0].batch(), self.random.choice(list(self.model.values()))
            mode = self.random.choice([torch.no_grad, torch.inference_mode, nullcontext])
            with mode(), self.interrupt(700):
                collection(collection.prefetch(batch) if self.random.random() < 0.5 else batch)

    def interrupted_step(self):
        if self.world > 1 or not self.graded:
            return
        try:
            with self.interrupt(400):
                self.optimizer.step()
            stepped = not self.agrees()
        except (RuntimeError, de.InputError) as error:
            assert "interrupted a step" in str(error) or "cache_rows" in str(error)
            return self.load()
        if stepped:
            self.step_oracle()
        self.zero_grad()

    def interrupt(self, lines):
        return interrupt_at(
            self.random.randrange(1, lines), self.random.choice([KeyboardInterrupt, MemoryError])
        )

    def agrees(self):
        tables = by_table(de.full_state_dict(self.model))
        return all(
            tables[name].double().allclose(weight, 1e-4, 1e-4) for name, weight in self.oracle.weights.items()
        )


def spoil(batch):
    """As a loader does that refills its buffers, unseen by torch."""
    for tensor in (batch.values(), batch.lengths_or_none(), batch.offsets_or_none()):
        if tensor is not None:
            tensor.numpy()[:] = 1


def run(group, seed, folder, wrapper=None):
    job, history = Job(group, seed, folder, wrapper), []
    for name in job.random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=40):
        history.append(name)
        getattr(job, name)()
        # Not every time: reading the tables settles their caches, which would hide faults.
        assert job.random.random() < 0.8 or job.agrees(), history
    assert job.agrees(), history


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 300))]
)
def test_any_interleaving_equals_the_oracle(tmp_path, seed):
    simulate((1, 2, 1, 3)[seed % 4], run, seed, tmp_path)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 20))])
def test_any_interleaving_under_a_wrapper(ranks, tmp_path, seed, wrapper):
    ranks(2 + seed % 2, run, seed, tmp_path, wrapper)
