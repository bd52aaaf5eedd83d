"""Any plan covers its tables, fits, survives JSON and runs, with the bytes and traffic that it predicts."""

from collections import Counter
from itertools import chain

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import distembed as de
from tests.planning.models import KINDS, assert_covers, bags, batch, zipf
from tests.support.simulated import simulate

BATCH, STEPS = 1024, 2  # enough ids that chance moves a counter by far less than the 10% allowed
OPTIMIZERS = [
    "SGD",
    "Adagrad",
    "RowWiseAdagrad",
    "Adam",
    "PartialRowWiseAdam",
    "LAMB",
    "PartialRowWiseLAMB",
    "LARS",
]
TRAFFIC = [
    "bytes_sent",
    "id_bytes_sent",
    "output_bytes_sent",
    "gradient_bytes_sent",
    "cross_node_output_bytes_sent",
]


@pytest.fixture(autouse=True, scope="module")
def reference_kernels():
    """Every backend allocates and sends the same, and this one compiles nothing."""
    with de.flags.override(backend="reference"):
        yield


@st.composite
def grids(draw, rows, columns, world):
    cuts = [
        sorted(draw(st.sets(st.integers(1, n - 1), max_size=2))) if n > 1 else [] for n in (rows, columns)
    ]
    row = st.lists(st.integers(0, world - 1), min_size=len(cuts[1]) + 1, max_size=len(cuts[1]) + 1)
    return de.Grid(*cuts, [draw(row) for _ in range(len(cuts[0]) + 1)])


@st.composite
def jobs(draw):
    world = draw(st.sampled_from([4, 2, 3, 6, 5, 1]))
    replicas = draw(st.sampled_from([1, *(count for count in range(1, world + 1) if world % count == 0)]))
    job = {
        "world": world,
        "replicas": replicas,
        "local": draw(st.sampled_from([2, 3, 1, world])),
        "optimizer": draw(st.sampled_from(OPTIMIZERS)),
        "wire": {
            "index_dtype": draw(st.sampled_from([torch.int64, torch.int32])),
            "comm_dtype": draw(st.sampled_from([None, (torch.bfloat16, None), (None, torch.float16)])),
        },
        "weighted": draw(st.booleans()),
        "power": draw(st.sampled_from([0.0, 1.05])),
        "squeeze": draw(st.sampled_from([None, 0.9])),
        "tables": {},
        "sharding": {},
        "strategy": {},
        "storage": {},
    }
    for name in "abc"[: draw(st.integers(1, 3))]:
        rows, columns = draw(st.sampled_from([20_000, 500, 3])), draw(st.sampled_from([16, 10, 1]))
        job["tables"][name] = {
            "shape": (rows, columns, name, draw(st.sampled_from([de.DataType.FP32, de.DataType.BF16]))),
            "pooled": draw(st.integers(name == "a", 2)),
            "ids": draw(st.sampled_from([4, 1])),
        }
        job["tables"][name]["sequence"] = not job["tables"][name]["pooled"] or draw(st.booleans())
        job["sharding"][name] = draw(
            st.sampled_from(KINDS[::-1]) | st.none() | grids(rows, columns, world // replicas)
        )
        if how := draw(st.sampled_from([None, "node_reduce", "gather", "direct"])):
            job["strategy"][name] = how
        job["storage"][name] = draw(st.sampled_from([None, None, None, de.Host(cache_rows=19_900)]))
    return job


def features(name, table):
    return [f"{name}{number}" for number in range(table["pooled"])], [f"{name}_past"] * table["sequence"]


def build(job):
    pooled, sequence = [], []
    for name, table in job["tables"].items():
        for configs, kind, keys in zip(
            (pooled, sequence),
            (de.EmbeddingBagConfig, de.EmbeddingConfig),
            features(name, table),
            strict=True,
        ):
            configs += [kind(*table["shape"], keys)] if keys else []
    model = torch.nn.ModuleList([de.EmbeddingBagCollection(pooled, job["weighted"], device="meta")])
    if sequence:
        model.append(de.EmbeddingCollection(sequence, device="meta"))
        if {config.name for config in pooled} & {config.name for config in sequence}:
            de.share_tables(*model)
    return model


def batch_of(job, seed, size=BATCH):
    keys, values, lengths = [], [], []
    for name, table in job["tables"].items():
        for key in chain(*features(name, table)):
            keys.append(key)
            values.append(zipf(table["shape"][0], size * table["ids"], (seed, len(keys)), job["power"]))
            lengths += [table["ids"]] * size
    ids = torch.from_numpy(np.concatenate(values))
    weights = torch.ones(len(ids)) if job["weighted"] else None
    return de.KeyedJaggedTensor(keys, ids, weights, torch.tensor(lengths))


def train(group, job, text):
    model = de.shard(build(job), de.Plan.from_json(text), group=group, **job["wire"])
    optimizer = getattr(de.optim, job["optimizer"])(model, lr=0.01)
    for step in range(STEPS):
        ids = batch_of(job, 1 + step * job["world"] + group.rank())
        outputs = [model[0](ids), *(model[1](ids).values() if len(model) > 1 else ())]
        sum(output.values().sum() for output in outputs).backward()
        optimizer.step()
    measured = sum((Counter(collection.stats()) for collection in model), Counter())
    measured = Counter({name: count / STEPS for name, count in measured.items()})
    for table in {handle.table for collection in model for handle in collection.tables.values()}:
        for shard in table.shards:
            for part, tensor in shard.storage.parts.items():
                resident = "weights" if part == "weight" else "state"
                measured["cache" if table.placement.storage else resident] += tensor.nbytes
    return measured


def check(job):
    lengths = {key: t["ids"] for name, t in job["tables"].items() for key in chain(*features(name, t))}
    options = job["wire"] | {key: job[key] for key in ("sharding", "strategy", "storage")}
    options |= {"batch_size": BATCH, "optimizer": getattr(de.optim, job["optimizer"])}
    options |= {"replicas": job.get("replicas", 1)}
    options |= {"samples": batch_of(job, 0, 8 * BATCH)} if job["power"] else {"ids_per_sample": lengths}
    plan = de.plan(build(job), de.Topology(job["world"], job["local"]), **options)
    if job["squeeze"]:
        memory = job["squeeze"] * plan.estimate.device_bytes.max()
        try:
            plan = de.plan(build(job), de.Topology(job["world"], job["local"], memory, reserve=0), **options)
        except de.PlanError as error:
            assert "more than its device's" in str(error)
    for name, table in job["tables"].items():
        assert_covers(plan, name, *table["shape"][:2])
    assert de.Plan.from_json(plan.to_json()) == plan

    measured = simulate(job["world"], train, job, plan.to_json())
    for part in ("weights", "state", "cache"):
        assert [each[part] for each in measured] == plan.estimate.memory[part].tolist()
    assert max(each["weights"] + each["state"] + each["cache"] for each in measured) <= plan.topology.capacity
    for name in TRAFFIC:
        predicted, counted = plan.estimate.counters[name], np.array([each[name] for each in measured])
        assert predicted.sum() == pytest.approx(counted.sum(), rel=0.1), name
        assert np.abs(predicted - counted).max() <= 0.1 * counted.max(), name


@settings(max_examples=40)
@given(jobs())
def test_plans_do_what_they_predict(job):
    check(job)


def test_a_replica_that_sequences_read_counts_only_their_distinct_ids():
    """The step has more ids than the table has rows, but fewer once each rank has dropped its repeats."""
    tables = {
        name: {
            "shape": (20_000, 16, name, de.DataType.FP32),
            "pooled": pooled,
            "ids": 4,
            "sequence": not pooled,
        }
        for name, pooled in (("a", 1), ("b", 0))
    }
    job = {"world": 5, "local": 2, "optimizer": "SGD", "weighted": False, "power": 0.0, "squeeze": None}
    placed = {"sharding": dict.fromkeys(tables, "data_parallel"), "strategy": {}, "storage": {}}
    check(job | placed | {"tables": tables, "wire": {}})


@pytest.mark.slow
@settings(max_examples=300)
@given(jobs())
def test_many_more_plans_do_what_they_predict(job):
    check(job)


def train_under_a_spilled_plan(group, directory):
    unsharded = bags(hot=(2000, 16), cold=(10**5, 16))
    topology = de.Topology(2, 2, 2**20, device="cpu", ssd_directory=directory)
    plan = de.plan(unsharded, topology, batch_size=64)
    tiers = [type(placement.storage) for placement in plan.placements.values()]
    outputs = []
    for model in de.shard(unsharded, plan, group=group), de.shard(unsharded, group=group):
        optimizer = de.optim.RowWiseAdagrad(model, lr=0.1)
        for _ in range(2):
            output = model(
                batch(1, hot=zipf(2000, 64, group.rank()), cold=zipf(10**5, 64, group.rank()))
            ).values()
            output.sum().backward()
            optimizer.step()
        outputs.append(output.detach())
    return tiers, outputs


def test_a_table_that_the_planner_moved_to_ssd_trains_the_same(tmp_path):
    for tiers, (spilled, resident) in simulate(2, train_under_a_spilled_plan, tmp_path):
        assert tiers == [type(None), de.SSD]
        torch.testing.assert_close(spilled, resident)
