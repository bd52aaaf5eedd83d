"""Tables behind a cache give the bits that resident tables give."""

import gc
import resource
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import distembed as de
from distembed.planning.placement import KINDS
from distembed.table.storage import media
from distembed_kernels.host.row_map import RowMap
from tests.support.batches import bags, one_hot
from tests.support.optimizers import table_optimizer
from tests.support.oracle import OPTIMIZERS
from tests.support.scenario import Scenario, Table, train
from tests.support.simulated import simulate


def tier(name, folder, rows):
    return de.SSD(folder, cache_rows=rows) if name == "ssd" else de.Host(cache_rows=rows)


def model_on(storage, rows=10_000, width=5, group=None, dtype="FP32", device="cpu", sharding="table_wise"):
    model = de.EmbeddingBagCollection([de.EmbeddingBagConfig(rows, width, "t", dtype)], device="meta", seed=3)
    topology = de.Topology(group.size() if group else 1)
    plan = de.plan(model, topology, sharding={"t": sharding}, storage=storage and {"t": storage})
    return de.shard(model, plan, group=group, device=device)


def step(model, optimizer, batch):
    out = model(batch).values()
    (out + 1).square().sum().backward()
    optimizer.step()
    return out.detach()


def long_tailed(steps, count, rows, device="cpu"):
    ids = np.random.default_rng(0).zipf(1.1, (steps, count)) * 7919 % rows
    return [one_hot(t=line.tolist()).to(device) for line in ids]


def run(storage, optimizer, batches, prefetch=False, **options):
    model = model_on(storage, **options)
    optimizer = table_optimizer(optimizer)(model, lr=0.1, weight_decay=0.01)
    outputs, upcoming = [], model.prefetch(batches[0]) if prefetch else batches[0]
    for batch in [*batches[1:], batches[0]]:
        current, upcoming = upcoming, model.prefetch(batch) if prefetch else batch
        outputs.append(step(model, optimizer, current))
    return model, (outputs, de.full_state_dict(model))


@pytest.mark.parametrize("name", ["ssd", "host"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_cache_of_one_percent_changes_no_bit(tmp_path, name, optimizer):
    batches, dtype = long_tailed(30, 40, 10_000), ("FP32", "FP16", "BF16")[OPTIMIZERS.index(optimizer) % 3]
    _, expected = run(None, optimizer, batches, dtype=dtype)
    for prefetch in (False, True):
        model, found = run(
            tier(name, tmp_path / str(prefetch), 100), optimizer, batches, prefetch, dtype=dtype
        )
        torch.testing.assert_close(found, expected, atol=0, rtol=0)
        stats = model.stats()
        assert stats["cache_hits"] + stats["cache_misses"] == 30 * 40
        assert stats["cache_misses"] > 500  # far more rows went through the cache than it holds


def test_caches_on_each_backend(backend, tmp_path):
    batches, options = long_tailed(4, 6, 50, backend), {"rows": 50, "dtype": "BF16", "device": backend}
    _, found = run(de.SSD(tmp_path, cache_rows=6), "RowWiseAdagrad", batches, True, **options)
    torch.testing.assert_close(found, run(None, "RowWiseAdagrad", batches, **options)[1], atol=0, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("name", "variable"), [("ssd", True), ("host", False)])
def test_every_placement_with_sequences_accumulation_and_variable_batch(
    ranks, tmp_path, kind, name, variable
):
    tables = (Table("a", 9000, 8, ("a0",), ("a1",), mean=True), Table("b", 50, 4, ("b0",)))
    plan = {"sharding": {"a": kind, "b": "row_wise"}, "strategy": {"b": "direct"}}
    plan["strategy"] |= {} if kind == "data_parallel" else {"a": "direct" if variable else "gather"}
    scenario = Scenario(tables, plan, weighted=True, variable=variable, micro_batches=2, sizes=((3, 2),) * 8)
    cached = replace(scenario, plan=plan | {"storage": {"a": tier(name, tmp_path, 90)}}, prefetch=variable)
    torch.testing.assert_close(ranks(2, train, cached), ranks(2, train, scenario), atol=0, rtol=0)


def overflow(group, cache_rows):
    model = model_on(cache_rows and de.Host(cache_rows=cache_rows), group=group, sharding="row_wise")
    optimizer = de.optim.Adam(model, lr=0.1)
    step(model, optimizer, one_hot(t=[1, 2, 9000]))
    if cache_rows:
        with pytest.raises(de.InputError, match=r"rank 0: table 't'.* needs 12 rows.* cache_rows is 8"):
            model(one_hot(t=list(range(12))))
        for start in (0, 5):
            model(one_hot(t=list(range(start, start + 5)))).values().sum().backward()
        with pytest.raises(de.InputError, match="needs 10 rows"):
            optimizer.step()
        optimizer.zero_grad()
    step(model, optimizer, one_hot(t=[2, 3, 9000]))
    return de.full_state_dict(model)


def test_a_step_too_large_for_the_cache_raises_everywhere_and_loses_nothing():
    torch.testing.assert_close(simulate(2, overflow, 8), simulate(2, overflow, None), atol=0, rtol=0)


def test_bad_batches_raise_as_for_resident_tables(tmp_path):
    model = model_on(de.SSD(tmp_path, cache_rows=8))
    for bad in (10_000, -1):
        with pytest.raises(de.InputError, match=f"id {bad} "):
            model(model.prefetch(one_hot(t=[3, bad])))
    with pytest.raises(de.InputError, match="add up"):
        model(de.KeyedJaggedTensor(["t"], torch.tensor([1, 2]), lengths=torch.tensor([1, 0])))
    assert torch.equal(model(bags(t=[[3, 4]])).values(), model_on(None)(bags(t=[[3, 4]])).values())


def full_disk(group, folder):
    batches = long_tailed(12, 40, 10_000)
    model = model_on(de.SSD(folder, cache_rows=50), group=group)
    optimizer = de.optim.RowWiseAdagrad(model, lr=0.1, weight_decay=0.01)
    limits, failures = resource.getrlimit(resource.RLIMIT_FSIZE), 0
    step(model, optimizer, batches[0])
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    for number, batch in enumerate(batches[1:]):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000 if number == 6 else limits[0], limits[1]))
        try:
            step(model, optimizer, batch)
        except OSError as error:
            assert str(folder) in str(error)
            failures += 1
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            step(model, optimizer, batch)
    signal.signal(signal.SIGXFSZ, handler)
    return failures, de.full_state_dict(model)


def test_a_failed_write_raises_everywhere_and_the_step_can_be_repeated(ranks, tmp_path):
    _, (_, expected) = run(None, "RowWiseAdagrad", long_tailed(12, 40, 10_000))
    torch.testing.assert_close(ranks(2, full_disk, tmp_path), [(1, expected)] * 2)


def test_a_directory_serves_one_job_at_a_time_and_is_left_clean(tmp_path):
    (tmp_path / "t.0.7.rows").write_bytes(b"from a killed job")
    (tmp_path / "notes.txt").write_text("the user's")
    first = model_on(de.SSD(tmp_path, cache_rows=8))
    with pytest.raises(de.PlanError, match="another job"):
        model_on(de.SSD(tmp_path, cache_rows=8))
    del first
    model_on(de.SSD(tmp_path, cache_rows=8))
    gc.collect()
    assert [path.name for path in tmp_path.iterdir() if path.stat().st_size] == ["notes.txt"]


def test_existing_weights_and_a_new_optimizer_keep_the_rows(tmp_path):
    dense = de.EmbeddingBagCollection(
        [de.EmbeddingBagConfig(300, 3, "t", "FP16", init_fn=torch.nn.init.normal_)]
    )
    models = [
        de.shard(dense, de.plan(dense, storage=s), device="cpu") for s in (None, {"t": de.SSD(tmp_path, 20)})
    ]
    for kind in (de.optim.Adam, de.optim.RowWiseAdagrad):
        for model in models:
            optimizer = kind(model, lr=0.1)
            for batch in long_tailed(5, 15, 300):
                step(model, optimizer, batch)
    torch.testing.assert_close(*map(de.full_state_dict, models), atol=0, rtol=0)


def test_a_billion_rows_cost_only_those_touched(tmp_path):
    model = model_on(de.SSD(tmp_path, cache_rows=1000), rows=10**9, width=64)
    optimizer, batches = de.optim.RowWiseAdagrad(model, lr=0.1), long_tailed(10, 800, 10**9)
    for batch in batches:
        step(model, optimizer, batch)
    touched = len(torch.cat([batch.values() for batch in batches]).unique())
    assert (touched - 1000) * 260 <= sum(path.stat().st_size for path in tmp_path.iterdir()) <= touched * 260


@given(st.lists(st.sets(st.integers(0, 60) | st.integers(0, 2**62), max_size=30), max_size=12))
def test_the_row_map_acts_as_a_dict(rounds):
    table, oracle = RowMap(), {}
    for keys in rounds:
        old, new = (
            np.array([key for key in keys if (key in oracle) == held], np.int64) for held in (True, False)
        )
        table.remove(old)
        table.insert(new, new // 2)
        oracle = {key: key // 2 for key in oracle.keys() ^ keys}
        asked = [*range(61), *keys, *oracle, -1]
        assert table.find(np.array(asked)).tolist() == [oracle.get(key, -1) for key in asked]
        assert sorted(table.keys()) == sorted(oracle)


def test_rows_that_trade_places_in_the_file_survive_lookups_that_change_nothing(tmp_path, monkeypatch):
    """A training step's evicted rows are written where its missing ones were read."""
    touched = {False: set(), True: set()}
    transfer = media.transfer

    def watched(descriptor, positions, records, writing):
        touched[writing].update(positions.tolist())
        return transfer(descriptor, positions, records, writing)

    models = [model_on(storage, rows=40) for storage in (None, de.SSD(tmp_path, cache_rows=8))]
    optimizers = [de.optim.RowWiseAdagrad(model, lr=0.1) for model in models]
    batches = [one_hot(t=list(range(first, first + 8))) for first in range(0, 40, 8)]
    for batch in batches * 2:
        for model, optimizer in zip(models, optimizers, strict=True):
            step(model, optimizer, batch)
    monkeypatch.setattr(media, "transfer", watched)
    models[1](batches[0])
    assert len(touched[True]) == 8 and touched[True] == touched[False]
    for batch in [*batches[1:], *batches]:
        assert torch.equal(*(model(batch).values() for model in models))
    touched[True].clear()
    models[1](batches[0])
    assert not touched[True]  # serving writes nothing for long


def test_a_prefetched_batch_finds_its_rows_after_others_have_taken_their_slots():
    resident, cached = model_on(None), model_on(de.Host(cache_rows=4))
    batch = one_hot(t=[1, 2, 3, 1])
    cached(one_hot(t=[1, 2]))
    started = cached.prefetch(batch)
    cached(one_hot(t=[5, 6, 7, 8]))
    assert torch.equal(cached(started).values(), resident(batch).values())
