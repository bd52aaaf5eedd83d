"""2D parallelism on an accelerator: the oracle's results, no fault between streams, and one more wait."""

from dataclasses import replace

import pytest
import torch

import distembed as de
from tests.support import dynamic_scenario, stand_in
from tests.support.batches import one_hot
from tests.support.dynamic_scenario import DynamicTable
from tests.support.scenario import Scenario, Table, check, train

TABLES = (Table("a", 12, 4, ("a0",), ("a1",)), Table("b", 3, 4, ("b0",), mean=True))
SHARDING = {"a": de.Grid([], [2], [[0, 1]]), "b": "data_parallel"}


def on_threads(group, device, world, scenario):
    return stand_in.simulate(world, train, replace(scenario, device=str(device)))


@pytest.mark.slow
def test_two_groups_of_two_equal_the_oracle(on_stand_in):
    tables, plan = (Table("a", 12, 4, ("a0",)),), {"replicas": 2, "sharding": {"a": "row_wise"}}
    scenario = Scenario(tables, plan, pipeline=True, host_batches=True, sizes=((2, 1), (0, 0, 1, 1)))
    check(lambda world, _, scenario: on_stand_in(1, on_threads, world, scenario)[0], 4, scenario)


@pytest.mark.slow
@pytest.mark.parametrize("storage", [None, de.Host(12)])
def test_column_shards_beside_a_replicated_table_with_clipping(on_stand_in, storage):
    plan = {"replicas": 2, "sharding": SHARDING, "storage": {"a": storage}}
    scenario = Scenario(TABLES, plan, weighted=True, prefetch=True, clip=0.5, sizes=((2, 1), (0, 2)))
    check(lambda world, _, scenario: on_stand_in(1, on_threads, world, scenario)[0], 4, scenario)


def train_dynamic(group, device, scenario, *checkpoints):
    return dynamic_scenario.train(group, replace(scenario, device=str(device)), *checkpoints)


@pytest.mark.slow
def test_dynamic_tables(on_device):
    tables = (DynamicTable("a", 20, 4, ("a0",), capacity=6), Table("f", 9, 4, ("f0",)))
    plan = {"replicas": 2, "sharding": dict.fromkeys("af", "table_wise")}
    scenario = Scenario(tables, plan, clip=0.5, sizes=((3, 2), (2, 0)))
    dynamic_scenario.check(lambda world, _, *rest: on_device(world, train_dynamic, *rest), [(2, scenario)])


def build(group, device, names):
    model = de.EmbeddingBagCollection([de.EmbeddingBagConfig(20, 8, name) for name in names], device="meta")
    plan = de.plan(model, de.Topology(2), replicas=2, sharding=dict.fromkeys(names, "table_wise"))
    model = de.shard(model, plan, group=group, device=device)
    return model, de.optim.SGD(model, lr=0.1)


def second_step(group, device, names):
    model, optimizer = build(group, device, names)
    for step in range(2):
        batch = one_hot(**{name: [step, 5 + group.rank()] for name in names}).to(device)
        with stand_in.watch() as trace:
            output = model(batch).values()
            output.backward(output.detach())
            optimizer.step()
    return trace


def test_the_host_waits_once_more_and_tables_add_no_launch(on_stand_in):
    few, many = (on_stand_in(2, second_step, names)[0] for names in ("ab", "abcde"))
    assert few.waits.total() == 2
    assert few.launches == many.launches


def faults(group, device):
    (first, first_optimizer), (second, second_optimizer) = (build(group, device, name) for name in "ab")
    both, batch = torch.nn.ModuleList([first, second]), one_hot(a=[1, 16], b=[2, 3])
    before = de.full_state_dict(both)
    with pytest.raises(de.InputError, match=r"rank 1: .*id 20 is out of range"):
        first(one_hot(a=[19 + group.rank()]))
    [first(batch), second(batch)][group.rank()].values().sum().backward()
    with pytest.raises(de.InputError, match="the ranks have diverged"):
        [first_optimizer, second_optimizer][group.rank()].step()
    first_optimizer.step()
    second_optimizer.step()
    torch.testing.assert_close(de.full_state_dict(both), before, atol=0, rtol=0)


def test_a_bad_batch_or_ranks_that_diverge_raise_in_every_group_and_change_no_row(on_device):
    on_device(2, faults)
