"""Training on an accelerator gives the oracle's results and the CPU's, with no fault between streams."""

from dataclasses import replace

import pytest
import torch

import distembed as de
from distembed.planning.placement import KINDS
from tests.support.batches import bags, one_hot
from tests.support.scenario import Scenario, Table, check, train

TWO_STEPS = ((3, 2), (2, 0))
PLACEMENTS = tuple(Table(kind, 9, 8, (f"k{n}",), mean=n % 2 == 0) for n, kind in enumerate(KINDS))
FEW = (Table("a", 40, 8, ("a0", "a1")), Table("b", 30, 8, ("a0",), ("b1",), mean=True))
CUT = de.Grid([7], [4], [[0, 1], [1, 0]])

SCENARIOS = {
    "every placement and strategy, with clipping": (
        2,
        Scenario(
            PLACEMENTS,
            {
                "sharding": {kind: kind for kind in KINDS},
                "strategy": {"row_wise": "direct", "table_row_wise": "node_reduce", "grid_shard": "gather"},
            },
            weighted=True,
            clip=0.5,
            sizes=TWO_STEPS,
        ),
    ),
    "sequences and variable batches through the pipeline": (
        2,
        Scenario(
            FEW,
            {"sharding": {"a": "row_wise", "b": CUT}, "strategy": {"a": "gather"}},
            options={"index_dtype": torch.int32},
            optimizer="LAMB",
            variable=True,
            pipeline=True,
            host_batches=True,
            sizes=((3, 2),) * 3,
        ),
    ),
    "caches and loss scaling with prefetch": (
        2,
        Scenario(
            FEW[:1],
            {"sharding": {"a": CUT}, "storage": {"a": de.Host(cache_rows=20)}},
            prefetch=True,
            loss_scale=1024,
            sizes=((2, 2),) * 3,
        ),
    ),
    "prefetch of batches on the device, and a large replica": (
        2,
        Scenario(
            (FEW[0], Table("b", 3000, 8, ("b0",))),
            {"sharding": {"a": "row_wise", "b": "data_parallel"}},
            weighted=True,
            prefetch=True,
            sizes=TWO_STEPS,
        ),
    ),
    "one device through the pipeline, accumulating": (
        1,
        Scenario(
            FEW, weighted=True, pipeline=True, host_batches=True, micro_batches=2, clip=0.5, sizes=((3,),)
        ),
    ),
    "a custom rule, on a cache and a replica": (
        2,
        Scenario(
            FEW,
            {"sharding": {"a": CUT, "b": "data_parallel"}, "storage": {"a": de.Host(cache_rows=20)}},
            optimizer="Custom",
            sizes=((2, 2),) * 2,
        ),
    ),
    "a cache on one device through the pipeline": (
        1,
        Scenario(FEW[:1], {"storage": {"a": de.Host(cache_rows=20)}}, pipeline=True, sizes=((2,),) * 4),
    ),
}


def train_there(group, device, scenario):
    return train(group, replace(scenario, device=str(device)))


def train_on_cpu(group, device, scenario):
    return train(group, scenario)


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_device_equals_the_oracle_and_the_cpu(on_device, name):
    world, scenario = SCENARIOS[name]
    found = check(lambda world, _, scenario: on_device(world, train_there, scenario), world, scenario)
    torch.testing.assert_close(found, on_device(world, train_on_cpu, scenario), atol=1e-5, rtol=1e-4)


def build(group, device, sharding, name="t", storage=None, **options):
    model = de.EmbeddingBagCollection([de.EmbeddingBagConfig(20, 8, name, feature_names=["t"])], seed=0)
    topology, storage = de.Topology(group.size()), storage and {name: storage}
    plan = de.plan(model, topology, sharding={name: sharding}, strategy={name: "direct"}, storage=storage)
    model = de.shard(model, plan, group=group, device=device, **options)
    return model, de.optim.Adam(model, lr=0.1)


def step(model, optimizer, batch):
    model(batch).values().square().sum().backward()
    optimizer.step()


def resume_and_serve(group, device, folder):
    batches = [bags(t=[[1 + group.rank(), 12], [n, 19]]) for n in range(2)]
    results = []
    for where in (device, "cpu"):
        path = folder / torch.device(where).type
        model, optimizer = build(group, where, "row_wise", storage=de.Host(cache_rows=8))
        step(model, optimizer, batches[0])
        de.save(path, model, de.optim.Combined(optimizer), asynchronous=True).result()
        model, optimizer = build(group, where, "column_wise")
        de.load(path, model, optimizer)
        step(model, optimizer, batches[1])
        served = de.quantize(model).to(where)
        results.append((de.full_state_dict(model), served(batches[0].to(where)).values().cpu()))
    return results


def test_checkpoints_and_quantised_lookups_equal_the_cpus(on_device, tmp_path):
    for there, on_cpu in on_device(2, resume_and_serve, tmp_path):
        torch.testing.assert_close(there, on_cpu, atol=1e-4, rtol=1e-4)


def bad_batches(group, device):
    model, optimizer = build(group, device, "row_wise")
    before, last = de.full_state_dict(model), group.rank() == group.size() - 1
    overlapping = de.KeyedJaggedTensor(["t"], torch.tensor([1, 2, 3]), offsets=torch.tensor([0, 3, 0, 3]))
    for batch, message in (one_hot(t=[3, 20]), "id 20 is out of range"), (overlapping, "has length -3"):
        with pytest.raises(de.InputError, match=message):
            step(model, optimizer, batch if last else one_hot(t=[1]))
    torch.testing.assert_close(de.full_state_dict(model), before, atol=0, rtol=0)
    skipping, optimizer = build(group, device, "row_wise", out_of_range="skip")
    step(skipping, optimizer, one_hot(t=[3, 20, -1]))
    return skipping.stats()["skipped_ids"]


@pytest.mark.parametrize("world", [1, 2])
def test_faults_found_on_the_device_raise_on_every_rank(on_device, world):
    assert on_device(world, bad_batches) == [2] * world


def custom_rule_and_a_bad_batch(group, device):
    model, _ = build(group, device, "row_wise")
    optimizer, before = de.optim.Custom(model, lambda w, g, *_: w.sub_(g), 0.1), de.full_state_dict(model)
    with pytest.raises(RuntimeError, match="a Custom optimizer cannot be captured"):
        de.capture(step, model, de.optim.Combined(optimizer))
    with pytest.raises(de.InputError, match="id 20 is out of range"):
        step(model, optimizer, one_hot(t=[3, 20]))
    torch.testing.assert_close(de.full_state_dict(model), before, atol=0, rtol=0)


def test_a_custom_rule_is_not_captured_and_never_sees_a_bad_batch(on_device):
    on_device(1, custom_rule_and_a_bad_batch)


def diverge(group, device):
    (first, first_optimizer), (second, second_optimizer) = (
        build(group, device, "row_wise", name) for name in "ab"
    )
    before, batch = de.full_state_dict(torch.nn.ModuleList([first, second])), one_hot(t=[1, 16])
    [first(batch), second(batch)][group.rank()].values().sum().backward()
    first_optimizer.step()
    second_optimizer.step()
    with pytest.raises(de.InputError, match=r"backward of call 1 of .*'a'.* backward of call 1 of .*'b'"):
        step(first, first_optimizer, batch)
    torch.testing.assert_close(
        de.full_state_dict(torch.nn.ModuleList([first, second])), before, atol=0, rtol=0
    )


def test_ranks_that_diverge_change_no_row_and_raise_a_step_later(on_device):
    on_device(2, diverge)


def refill_pinned(group, device, how):
    model, _ = build(group, device, "row_wise")
    table = de.full_state_dict(model)["embedding_bags.t.weight"]
    buffer = one_hot(t=[0, 0]).pin_memory()

    def batches():
        for first in (1, 5, 11):
            buffer.values().numpy()[:] = first, first + 8
            yield buffer

    with torch.no_grad():
        if how == "pipeline":
            outputs = [model(batch).values() for batch in de.pipeline(model, batches())]
        else:
            outputs = [model(each).values() for each in [model.prefetch(batch) for batch in batches()]]
    torch.testing.assert_close(torch.cat(outputs).cpu(), table[[1, 9, 5, 13, 11, 19]])


@pytest.mark.parametrize("how", ["pipeline", "prefetch"])
def test_a_loader_may_refill_its_pinned_buffers(on_device, how):
    on_device(1, refill_pinned, how)
