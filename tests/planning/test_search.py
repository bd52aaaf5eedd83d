"""The quality of plans, judged from their shards."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

import distembed as de
from benchmarks.planner import MLPERF_IDS, MLPERF_ROWS, mixed_tables, timed_plan, torchrec_sharding
from distembed.planning import Placement
from tests.planning.models import GIB, KINDS, assert_covers, bags, batch, resident_bytes, zipf


@pytest.mark.parametrize(
    ("world", "mostly_short"),
    [(128, True), *(pytest.param(world, False, marks=pytest.mark.slow) for world in (128, 1024))],
)
def test_a_thousand_tables_balance_without_much_more_traffic(world, mostly_short):
    tables = mixed_tables(1000, seed=3)
    if mostly_short:  # a few tables then outweigh a rank's share
        tables = {name: (*shape[:2], (1, 1, 1, 2, 5, 20, 50)[shape[2] % 7]) for name, shape in tables.items()}
    plan, _ = timed_plan(tables, world)
    looked_up, returned = np.zeros(world), 0
    for name, (rows, columns, ids) in tables.items():
        assert_covers(plan, name, rows, columns)
        copies = world if plan.placements[name].replicated else 1
        for shard in plan.shards(name):
            looked_up[shard.rank] += ids * len(shard.rows) / rows * len(shard.columns) / copies
            returned += len(shard.columns) * (copies == 1)
    assert resident_bytes(plan).max() <= 80 * GIB
    if world == 128:  # counted as if nothing were deduplicated or summed on the way
        assert looked_up.max() <= 1.25 * looked_up.mean()
        assert returned < 1.5 * sum(columns for _, columns, _ in tables.values())


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [512, 8192])
def test_mlperf_is_no_worse_than_torchrecs_plan(batch_size):
    pytest.importorskip("torchrec")
    tables = {
        f"t{n}": (rows, 128, ids) for n, (rows, ids) in enumerate(zip(MLPERF_ROWS, MLPERF_IDS, strict=True))
    }
    theirs, _ = timed_plan(
        tables, 8, batch_size=batch_size, sharding=torchrec_sharding(tables, batch_size)[0]
    )
    ours, _ = timed_plan(tables, 8, batch_size=batch_size)
    assert ours.estimate.step_seconds() <= theirs.estimate.step_seconds()


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("seed", range(3))
def test_no_single_kind_beats_the_search(device, seed):
    tables = mixed_tables(10, seed)
    model, topology = (
        bags(**{name: shape[:2] for name, shape in tables.items()}),
        de.Topology(8, 4, device=device),
    )
    options = {"batch_size": 4096, "ids_per_sample": {name: shape[2] for name, shape in tables.items()}}
    best = de.plan(model, topology, **options)
    assert best.to_json() == de.plan(model, topology, **options).to_json()
    for kind in KINDS:
        rival = de.plan(model, topology, sharding=dict.fromkeys(tables, kind), **options)
        assert best.estimate.step_seconds() <= 1.01 * rival.estimate.step_seconds(), kind


def test_table_wise_comes_close_to_the_best_of_all_assignments():
    tables = mixed_tables(6, seed=5)
    plan, _ = timed_plan(tables, 2, batch_size=8192, sharding=dict.fromkeys(tables, "table_wise"))

    def seconds(ranks):
        moved = {
            n: replace(p, ranks=((r,),)) for (n, p), r in zip(plan.placements.items(), ranks, strict=True)
        }
        return replace(plan, placements=moved).estimate.step_seconds()

    assert plan.estimate.step_seconds() <= 1.01 * min(map(seconds, itertools.product(range(2), repeat=6)))


@pytest.mark.parametrize(
    ("ids", "local", "strategy"), [(1, 16, "gather"), (400, 16, "direct"), (400, 8, "node_reduce")]
)
def test_the_return_strategy_follows_bags_and_nodes(ids, local, strategy):
    model, topology = bags(a=(10**8, 128)), de.Topology(16, local)
    plan = de.plan(model, topology, batch_size=8192, ids_per_sample={"a": ids}, sharding={"a": "row_wise"})
    assert plan.placements["a"].strategy == strategy
    assert strategy in plan.placements["a"].reason


def test_a_slower_network_changes_the_plan():
    model, options = bags(a=(10**8, 128)), {"batch_size": 8192, "ids_per_sample": {"a": 20}}
    fast, slow = (de.plan(model, de.Topology(16, 8, inter_node_bandwidth=b), **options) for b in (1e13, 1e8))
    crossing = [plan.estimate.counters["cross_node_output_bytes_sent"].sum() for plan in (fast, slow)]
    assert crossing[1] <= crossing[0] / 2


def test_samples_give_bag_lengths_unless_the_user_does():
    samples = [
        batch(4, a=torch.arange(40), b=torch.arange(40)),
        batch(2, a=torch.arange(20), b=torch.arange(20)),
    ]
    plan = de.plan(
        bags(a=(99, 4), b=(99, 4), c=(99, 4)), de.Topology(1), samples=iter(samples), ids_per_sample={"b": 7}
    )
    assert [table.uses[0].ids for table in plan.workload.tables.values()] == [3, 7, 1]


def test_hot_row_ranges_are_cut_by_load():
    rows, fresh = 10**6, zipf(10**6, 200_000, seed=1)
    options = {"batch_size": 4096, "sharding": {"a": "row_wise"}, "strategy": {"a": "direct"}}

    def busiest(**more):
        plan = de.plan(bags(a=(rows, 64)), de.Topology(8), **options, **more)
        assert_covers(plan, "a", rows, 64)
        return max(((fresh >= s.rows.start) & (fresh < s.rows.stop)).mean() for s in plan.shards("a"))

    assert busiest(ids_per_sample={"a": 20}) > 0.85
    assert busiest(samples=batch(20, a=zipf(rows, 80_000, seed=0))) < 1.15 / 8


def test_cuts_by_load_give_way_to_memory():
    samples, topology = batch(20, a=zipf(10**6, 20_000, seed=0)), de.Topology(8, 8, 96 * 2**20)
    plan = de.plan(bags(a=(10**6, 64)), topology, batch_size=64, sharding={"a": "row_wise"}, samples=samples)
    assert resident_bytes(plan).max() <= 0.9 * topology.device_memory


@pytest.mark.parametrize("rows", [4, 1000])
@pytest.mark.parametrize("hot", [0, -1])
def test_one_hot_row_leaves_no_cell_empty(rows, hot):
    samples = batch(1, a=[hot % rows] * 99 + [-5, rows])
    plan = de.plan(bags(a=(rows, 8)), de.Topology(4), sharding={"a": "row_wise"}, samples=samples)
    assert_covers(plan, "a", rows, 8)
    assert len(plan.shards("a")) == 4


@pytest.mark.parametrize("sampled", [2_000, 20_000, 160_000])
@pytest.mark.parametrize("power", [0.0, 1.05])
def test_distinct_ids_are_predicted_from_samples_of_any_size(sampled, power):
    rows, ids = 10**5, 20_000
    plan = de.plan(
        bags(a=(rows, 8)), de.Topology(2), batch_size=ids, samples=batch(1, a=zipf(rows, sampled, 0, power))
    )
    gathered = replace(plan, placements={"a": Placement(rows, 8, ranks=((0,),), strategy="gather")})
    distinct = len(np.unique(zipf(rows, ids, 1, power)))
    assert gathered.estimate.counters["id_bytes_sent"][1] == pytest.approx(8 * distinct, rel=0.1)
