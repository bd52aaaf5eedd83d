"""On an accelerator, a large sequence lookup finds its distinct ids ahead, and sums its gradient by them."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

import distembed as de
from distembed.lookup import output_gradient
from tests.support import dynamic_scenario, stand_in
from tests.support.batches import bags
from tests.support.dynamic_scenario import DynamicTable
from tests.support.scenario import Scenario, Table, check, train

TABLES = (Table("a", 5, 8, sequences=("a0", "a1")), Table("b", 30, 3, sequences=("b0",)))


def always_summed(group, device, function, scenario, *args):
    with mock.patch.multiple(output_gradient, MIN_SUMMED_ON_ACCELERATOR=0, MIN_SUMMED_WIDTH=0):
        return function(group, replace(scenario, device=str(device)), *args)


@pytest.mark.parametrize(
    "settings",
    [
        {"pipeline": True, "host_batches": True, "clip": 0.5, "sizes": ((3,), (0,), (2,))},
        pytest.param({"micro_batches": 2, "frozen": ("b",), "sizes": ((3,),)}, marks=pytest.mark.slow),
        pytest.param({"variable": True, "prefetch": True, "sizes": ((3,), (2,))}, marks=pytest.mark.slow),
        pytest.param({"plan": {"storage": {"a": de.Host(5)}}, "sizes": ((3,), (2,))}, marks=pytest.mark.slow),
    ],
)
def test_training_equals_the_oracle(on_device, settings):
    check(
        lambda world, _, each: on_device(world, always_summed, train, each), 1, Scenario(TABLES, **settings)
    )


@pytest.mark.slow
def test_a_dynamic_table_equals_the_oracle(on_device):
    tables = (DynamicTable("a", 9, 4, ("a0",), ("a1", "a2"), capacity=12), TABLES[1])
    scenario = Scenario(tables, sizes=((3,), (2,)), clip=0.5)
    dynamic_scenario.check(lambda world, *rest: on_device(world, always_summed, *rest), [(1, scenario)])


def one_step(group, scenario, ids):
    config = de.EmbeddingConfig(4, 8, "t", weight_init_min=1, weight_init_max=1)
    model = de.EmbeddingCollection([config], output_dtype=torch.bfloat16)
    model = de.shard(model, group=group, device=scenario.device)
    optimizer, batch, error = de.optim.SGD(model, lr=1), bags(t=[ids]).to(scenario.device), None
    with stand_in.watch() as trace:
        rows = model(batch)["t"].values()
        stand_in.mark("backward")
        rows.backward(rows.detach())
    kept = sum(each.values().numel() for each in model._lookup.tables.pending)
    try:
        optimizer.step()
    except de.InputError as raised:
        error = str(raised)
    return trace, kept, error, de.read_rows(model, "t", torch.arange(4))[:, 0].tolist()


def test_backward_waits_only_for_a_sort_that_was_queued_before_the_lookup(on_stand_in):
    ((trace, kept, error, rows),) = on_stand_in(1, always_summed, one_step, Scenario(), [2, 0, 2, 2])
    assert (kept, error, rows) == (2 * 8, None, [0, 1, -2, 1])
    names, (backward,) = [each.name for each in trace[:]], trace.positions("mark", "backward")
    assert names.index("triton _write_runs") < names.index("triton _pool") < backward
    assert [each.kind for each in trace[backward:]].count("host wait") <= 1
    assert not [name for name in names[backward:] if "sort" in name or "_to_copy" in name]


def test_a_bad_id_changes_no_row(on_stand_in):
    ((_, _, error, rows),) = on_stand_in(1, always_summed, one_step, Scenario(), [2, 4, 2])
    assert "id 4 is out of range" in error and rows == [1] * 4


def steps_of_a_table(group, device, captured, calls, shape, settings):
    rows, width = shape
    table = de.shard(de.Embedding(rows, width, name="t", seed=0, **settings), group=group, device=device)
    optimizer, generator = de.optim.SGD(table, 1), torch.Generator().manual_seed(0)

    def learn(ids, targets):
        sum((table(ids[n]) * targets[n]).sum() for n in range(calls)).backward()
        norm = de.optim.clip_grad_norm_(table, 0.7)
        optimizer.step()
        return norm

    step = de.capture(learn, table, optimizer) if captured else lambda *b: learn(*(t.to(device) for t in b))
    lowest, norms = -1 if "dynamic" in settings else 0, []
    with mock.patch.multiple(output_gradient, MIN_SUMMED_ON_ACCELERATOR=0, MIN_SUMMED_WIDTH=0):
        for low, high in (0, rows), (lowest, 3), (4, 6):  # the last replay has the fewest sums
            ids = torch.randint(low, high, (calls, rows + 2), generator=generator)
            norms.append(step(ids, torch.randn(*ids.shape, width, generator=generator)))
    assert not captured or step.stats()["replays"] == 2
    return norms, de.full_state_dict(table)


@pytest.mark.parametrize(
    ("calls", "shape", "settings"),
    [
        (1, (7, 4), {}),
        pytest.param(1, (70, 128), {}, marks=pytest.mark.slow),  # the norm takes a program for each sum
        pytest.param(2, (7, 4), {"output_dtype": torch.bfloat16}, marks=pytest.mark.slow),
        pytest.param(1, (7, 4), {"dynamic": de.Dynamic()}, marks=pytest.mark.slow),
        pytest.param(2, (7, 4), {"dynamic": de.Dynamic(evict="lfu")}, marks=pytest.mark.slow),
    ],
)
def test_a_captured_step_has_the_bits_of_the_plain_loops_sums(on_device, calls, shape, settings):
    found, expected = (on_device(1, steps_of_a_table, each, calls, shape, settings) for each in (True, False))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
