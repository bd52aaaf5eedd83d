"""Plans with `replicas`: their shards, files, reports, prices and errors."""

import json
from dataclasses import replace

import pytest
import torch

import distembed as de
from tests.planning.models import GIB, bags, batch, owners, resident_bytes, zipf


def test_every_group_of_neighbouring_ranks_holds_the_same_shards():
    sharding = {"a": "row_wise", "b": de.Grid([], [4], [[2, 0]]), "c": "data_parallel"}
    model = bags(a=(9, 4), b=(5, 8), c=(2, 2), d=(10**6, 64))
    plan = de.plan(model, de.Topology(6, 3), replicas=2, sharding=sharding, ranks={"d": [1]})
    assert plan.shards("a") == [(r, range(r % 3 * 3, r % 3 * 3 + 3), range(4)) for r in range(6)]
    assert [owners(plan, name) for name in "bcd"] == [[2, 0, 5, 3], list(range(6)), [1, 4]]
    memory = plan.estimate.memory
    assert (memory["weights"] + memory["state"]).tolist() == resident_bytes(plan).tolist()


def test_plan_files_and_reports_have_the_replicas():
    model, topology = bags(a=(10**6, 64)), de.Topology(8, 2)
    plan = de.plan(model, topology, replicas=2, sharding={"a": "row_wise"})
    loaded = de.Plan.from_json(plan.to_json())
    assert loaded == plan and loaded.replicas == json.loads(plan.to_json())["replicas"] == 2
    assert plan.fingerprint() != replace(plan, replicas=1).fingerprint()
    for report in str(plan), plan.to_html():
        assert "2 groups of 4 ranks, each with a copy" in report
    assert ["5", "2", "1"] in [line.split()[:3] for line in str(plan).splitlines()]  # rank, node, group
    assert "group 1, node 3" in plan.to_html()
    assert plan.to_html().count("a: rows 750,000 to 999,999") >= 2
    assert "group" not in str(de.plan(model, topology))
    with pytest.raises(de.PlanError, match=r"a cell is on rank 3.*within a group of 2"):
        de.Plan.from_json(plan.to_json().replace('"replicas": 2', '"replicas": 4'))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"replicas": 4}, "6 rank.* equal groups; expected one of 1, 2, 3, 6"),
        ({"replicas": 0}, "replicas is 0, expected an integer of at least 1"),
        ({"replicas": True}, "replicas is True"),
        ({"replicas": 2, "ranks": {"a": [3]}}, "expected some of 0 to 2; .*within a group of 3"),
        ({"replicas": 2, "sharding": {"a": de.Grid([], [], [[5]])}}, "rank 5.*within a group of 3"),
    ],
)
def test_wrong_arguments_are_named(arguments, message):
    with pytest.raises(de.PlanError, match=message):
        de.plan(bags(a=(9, 4)), de.Topology(6), **arguments)


def test_every_copy_must_fit():
    model, topology = bags(a=(2**28, 64)), de.Topology(4, 4, 30 * GIB)
    with pytest.raises(de.PlanError, match="fewer replicas than 2"):
        de.plan(model, topology, replicas=2)
    de.plan(model, topology, replicas=1)
    # The two groups share a host, which has room for one copy.
    with pytest.raises(de.PlanError, match="fewer replicas"):
        de.plan(model, replace(topology, host_memory=100 * GIB), replicas=2)
    plan = de.plan(model, replace(topology, host_memory=200 * GIB), replicas=2)
    assert isinstance(plan.placements["a"].storage, de.Host)
    assert plan.estimate.host_bytes.tolist() == [2 * 65 * GIB]


def test_replicas_are_priced_by_the_distinct_rows_that_a_group_touches():
    def step_seconds(replicas, length, power):
        ids = zipf(10**6, 2**15 * length, 0, power)
        options = {
            "sharding": {"a": "row_wise"},
            "strategy": {"a": "direct"},
            "samples": batch(length, a=ids),
        }
        plan = de.plan(
            bags(a=(10**6, 256)), de.Topology(16, 8), replicas=replicas, batch_size=2048, **options
        )
        return plan.estimate.step_seconds()

    assert step_seconds(2, 1, 1.05) < step_seconds(1, 1, 1.05)
    assert step_seconds(2, 60, 0.0) > step_seconds(1, 60, 0.0)


def test_inference_keeps_one_copy():
    configs = [de.EmbeddingBagConfig(8, 4, name) for name in "ab"]
    model, ids = de.EmbeddingBagCollection(configs, seed=0), batch(1, a=[0, 7], b=[3, 4])
    plan = de.plan(model, de.Topology(4), replicas=2, sharding=dict.fromkeys("ab", "row_wise"))
    served = de.shard_for_inference(model, ["cpu"] * 4, plan)
    torch.testing.assert_close(served(ids).values(), model(ids).values().detach())
