"""Dynamic tables on an accelerator: the dictionary's results, and no host wait of their own."""

from dataclasses import replace

import pytest
import torch

import distembed as de
from distembed.planning.placement import KINDS
from tests.support import stand_in
from tests.support.batches import one_hot
from tests.support.dynamic_scenario import DynamicTable, check, train
from tests.support.scenario import Scenario, Table

RULES = de.Dynamic(), de.Dynamic(evict="lfu", ttl=1), de.Dynamic(admit_after=2)
PLACED = [
    DynamicTable(kind, 12, 8, (f"k{n}",), capacity=130 if "row" in kind else 4, rule=RULES[n % 3])
    for n, kind in enumerate(KINDS)
]
SCENARIOS = {
    "every placement, with clipping": (
        2,
        Scenario(
            (*PLACED, Table("fixed", 9, 8, ("f",))),
            {"sharding": {kind: kind for kind in KINDS}, "strategy": {"row_wise": "gather"}},
            options={"index_dtype": torch.int32},
            clip=0.5,
            sizes=((2, 1),) * 2,
        ),
    ),
    "a weighted, shared and cached table through the pipeline": (
        1,
        Scenario(
            (DynamicTable("a", 12, 8, ("a0",), ("a1",), capacity=6),),
            {"storage": {"a": de.Host(6)}},
            weighted=True,
            pipeline=True,
            sizes=((2,),) * 2,
        ),
    ),
}


def train_there(group, device, scenario, *paths):
    return train(group, replace(scenario, device=str(device)), *paths)


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_device_equals_the_dictionary(on_device, name):
    check(lambda world, _, *arguments: on_device(world, train_there, *arguments), [SCENARIOS[name]])


def waits_of_a_step(group, device, kinds):
    tables = [de.EmbeddingBagConfig(130, 8, kind, dynamic=de.Dynamic(ttl=5)) for kind in kinds]
    model = de.EmbeddingBagCollection(tables)
    model = de.shard(
        model,
        de.plan(model, de.Topology(group.size()), sharding={k: k for k in kinds}),
        group=group,
        device=device,
    )
    optimizer = de.optim.RowWiseAdagrad(model)
    for step in range(2):
        batch = one_hot(**{kind: [step, -1] for kind in kinds}).to(device)
        with stand_in.watch() as trace:
            model(batch).values().sum().backward()
            de.optim.clip_grad_norm_(model, 1)
            optimizer.step()
    return trace.waits.total()


@pytest.mark.parametrize(
    ("world", "kinds"), [(1, ["table_wise"]), (2, ["row_wise", "column_wise", "data_parallel"])]
)
def test_a_step_still_waits_once(on_stand_in, world, kinds):
    assert on_stand_in(world, waits_of_a_step, kinds) == [1] * world
