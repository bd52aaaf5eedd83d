"""Dynamic tables in checkpoints, `full_state_dict` and `state_dict`."""

import copy
import io
import json
import pickle
import zlib
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import distembed as de
from distembed.planning.placement import KINDS
from distembed.table import transfer
from tests.support.batches import one_hot
from tests.support.by_id import (
    CUT,
    KEY,
    RAW_IDS,
    WIDTH,
    Job,
    Oracle,
    Setup,
    assert_close,
    first_half,
    joined,
    rows_of,
    second_half,
    values,
)
from tests.support.simulated import simulate

WAITING = de.Dynamic(admit_after=2, evict="lfu", ttl=3)
BRIEF = Setup(dynamic=de.Dynamic(ttl=2))


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(transfer, "CHUNK_BYTES", 8192)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A checkpoint of `BRIEF` with rows that have expired, and the rows that have not."""
    path, job = tmp_path_factory.mktemp("saved"), Job(None, BRIEF)
    job.train(range(4))
    de.save(path, job.model, job.optimizer)
    return path, job.rows()


def check_resume(path, before, after, asynchronous=False, run=simulate):
    (world, setup), (new_world, sharding, storage) = before, after
    unbroken = joined(run(world, first_half, setup, path, asynchronous))
    resumed = joined(run(new_world, second_half, replace(setup, sharding=sharding, storage=storage), path))
    assert resumed == unbroken
    assert rows_of(path) == unbroken[0]
    oracle = Oracle(setup)
    oracle.train(range(10))
    assert_close(resumed[2], oracle.rows(), 1e-5 if setup.data_type == "FP32" else 0.1)


@pytest.mark.parametrize(
    ("before", "after", "asynchronous"),
    [
        ((2, Setup(CUT, dynamic=WAITING)), (1, "table_wise", None), False),
        ((1, Setup(dynamic=de.Dynamic(ttl=3), data_type="BF16", rows=260)), (2, CUT, de.Host(130)), True),
        ((2, Setup("row_wise", de.Host(130), data_type="FP16")), (2, "data_parallel", None), True),
        ((2, Setup("data_parallel", dynamic=de.Dynamic(admit_after=3))), (4, "row_wise", None), False),
    ],
)
def test_a_resumed_run_repeats_an_unbroken_one(before, after, asynchronous, tmp_path):
    check_resume(tmp_path, before, after, asynchronous)


@pytest.mark.slow
@pytest.mark.parametrize("before", KINDS)
@pytest.mark.parametrize("after", KINDS)
def test_resuming_between_all_placements(before, after, tmp_path):
    storage = None if after == "data_parallel" else de.SSD(tmp_path / "ssd", 130)
    check_resume(tmp_path / "saved", (4, Setup(before, None, WAITING, "BF16")), (2, after, storage))


def manifest(path):
    return json.loads((path / "manifest.json").read_text())


@pytest.mark.parametrize("storage", [None, de.Host(130)])
def test_only_rows_in_use_are_stored(storage, tmp_path):
    job = Job(None, Setup(storage=storage, dynamic=WAITING, rows=200_000))
    job.train([0, 0, 1])
    de.save(tmp_path, job.model, job.optimizer)
    assert sum(each["bytes"] for each in manifest(tmp_path)["files"].values()) < 20_000
    de.load(tmp_path, job.model, job.optimizer)
    if storage:
        assert len(job.model.embedding_bags["t"].table.shards[0].storage.written()) == 120


@pytest.mark.parametrize("rule", [de.Dynamic(), de.Dynamic(admit_after=2, evict=None, ttl=50)])
def test_another_rule_loads_and_brings_back_no_expired_row(rule, saved):
    job = Job(None, Setup(dynamic=rule))
    de.load(saved[0], job.model, job.optimizer)
    assert job.rows() == saved[1]
    assert [job.model.stats()[name] for name in ("rows_held", "evicted")] == [len(saved[1]), 0]


def test_another_kind_or_capacity_is_refused_with_advice_that_works(saved, tmp_path):
    de.save(tmp_path, fixed := Setup(dynamic=None).collection("cpu"))
    with pytest.raises(de.CheckpointError, match=r"dynamic with capacity 300 in .* fixed with 300 rows"):
        de.load(saved[0], fixed)
    with pytest.raises(de.CheckpointError, match="until it is sharded"):
        de.load(saved[0], BRIEF.collection("cpu"))
    for path, expected in saved, (tmp_path, rows_of(fixed)):
        model = Job(None, Setup(rows=1000)).model
        with pytest.raises(de.CheckpointError, match="dynamic with capacity 1000 in the model") as error:
            de.load(path, model)
        exec(str(error.value).partition("by id: ")[2], {"distembed": de, "model": model})
        assert rows_of(model) == expected


def test_a_table_that_is_not_sharded_yet_is_saved_as_empty(tmp_path):
    de.save(tmp_path, BRIEF.collection("cpu"))
    de.load(tmp_path, BRIEF.collection("cpu"))
    job = Job(None, BRIEF)
    job.train([0])
    de.load(tmp_path, job.model)
    assert job.rows() == rows_of(tmp_path) == {}


def state_by_id(job):
    state, moments = job.model.state_dict(), job.optimizer.state_dict()["state"][0]["second"]
    sums = dict(zip((state[f"{KEY}.row_ids"] + 0).tolist(), (moments + 0).tolist(), strict=True))
    return {id_: sums[id_] for id_ in job.rows() if id_}  # empty rows have the id 0 too


@pytest.mark.parametrize("storage", [None, de.Host(130)])
@pytest.mark.parametrize("order", ["model", "model optimizer", "optimizer model"])
def test_a_state_dict_gives_no_id_the_moments_of_another(storage, order):
    job, source = Job(None, replace(BRIEF, storage=storage)), Job(None, BRIEF)
    job.train([0, 9])
    source.train(range(4))
    before = state_by_id(job)
    for name in order.split():
        getattr(job, name).load_state_dict(copy.deepcopy(getattr(source, name).state_dict()))
    for each in (job, source):
        each.optimizer.step()  # with no gradients
    after = state_by_id(job)
    if order == "model":
        assert after and all(sums in (before.get(id_), [0] * WIDTH) for id_, sums in after.items())
    else:
        assert after == state_by_id(source)


@pytest.mark.parametrize("storage", [None, de.Host(130)])
@pytest.mark.parametrize("whole", [False, True])
def test_no_id_inherits_the_state_of_an_optimizer_that_is_not_loaded(storage, whole, saved):
    job, source = Job(None, replace(BRIEF, storage=storage)), Job(None, BRIEF)
    job.train([0, 9])
    before = state_by_id(job)
    if whole:
        de.load(saved[0], source.model)
        de.load_full_state_dict(job.model, de.full_state_dict(source.model))
    else:
        de.load(saved[0], job.model)
    after = state_by_id(job)
    assert job.rows() == saved[1]
    assert all(sums in (before.get(id_), [0] * WIDTH) for id_, sums in after.items())
    assert {any(sums) for sums in after.values()} == {False, True}


@pytest.mark.parametrize(
    ("part", "change", "match"),
    [
        ("ids", lambda ids: ids + 1, "outside its bucket"),
        ("ids", lambda ids: torch.cat([ids[:1], ids[:1], ids[2:]]), "has two rows"),
        ("scores", lambda scores: scores + (9 << 32), "not from one of the table's 4 steps"),
    ],
)
def test_an_index_that_makes_no_sense_is_refused_despite_its_checksums(part, change, match, saved, tmp_path):
    body = manifest(saved[0])
    (tmp_path / body["folder"]).mkdir()
    for name in body["files"]:
        tensors, file = load_file(saved[0] / body["folder"] / name), tmp_path / body["folder"] / name
        save_file({k: change(v) if k.endswith(part) else v for k, v in tensors.items()}, file)
        body["files"][name] = {"bytes": file.stat().st_size, "crc32": zlib.crc32(file.read_bytes())}
    del body["crc32"]
    rest = json.dumps(body)[1:]
    (tmp_path / "manifest.json").write_text(f'{{"crc32": {zlib.crc32(rest.encode())},\n{rest}')
    with pytest.raises(de.CheckpointError, match=match):
        de.load(tmp_path, Job(None, BRIEF).model)
    with pytest.raises(de.CheckpointError, match=match):
        rows_of(tmp_path)


def whole_state(group, setup, given):
    job = Job(group, setup)
    job.train(range(4))
    state = de.full_state_dict(job.model)
    ids, weight = state[f"{KEY}.ids"], state[f"{KEY}.weight"]
    for match, bad_ids, bad_weight in [
        ("repeats the id 5", torch.tensor([5, 6, 5]), weight[:3]),
        ("find no room", torch.tensor(RAW_IDS), values(RAW_IDS, 0)),
        ("a row for each id", ids, weight[1:]),
        ("one axis of int64", ids.double(), weight),
    ]:
        bad = {f"{KEY}.ids": bad_ids, f"{KEY}.weight": bad_weight}
        with pytest.raises(de.CheckpointError, match=match):
            de.load_full_state_dict(job.model, bad if job.rank == job.world - 1 else state)
    torch.testing.assert_close(de.full_state_dict(job.model), state, atol=0, rtol=0)
    evicted = job.model.stats()["evicted"]
    de.load_full_state_dict(job.model, given)
    assert job.model.stats()["evicted"] == evicted
    return state, job.rows()


@pytest.mark.parametrize(
    ("world", "sharding", "storage"), [(3, CUT, de.Host(130)), (2, "data_parallel", None)]
)
def test_full_state_dict_is_by_id_and_its_inverse_replaces_the_table(world, sharding, storage):
    setup = Setup(sharding, storage, WAITING)
    oracle, ids = Oracle(setup), setup.ids(77, 150)
    oracle.train(range(4))
    given = {f"{KEY}.ids": torch.tensor(ids), f"{KEY}.weight": values(ids, 1).double()}
    for state, rows in simulate(world, whole_state, setup, given):
        assert list(state) == list(given) and state[f"{KEY}.ids"].tolist() == sorted(oracle.rows())
        torch.testing.assert_close(state[f"{KEY}.weight"], oracle.read(sorted(oracle.rows())))
        assert rows == dict(zip(ids, values(ids, 1).tolist(), strict=True))
    unsharded = setup.collection("cpu")
    de.load_full_state_dict(unsharded, de.full_state_dict(unsharded))
    with pytest.raises(de.CheckpointError, match="until it is sharded"):
        de.load_full_state_dict(unsharded, given)


def through_torch_save(states):
    torch.save(states, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def state_dict_round_trip(group, setup, snapshot):
    job, other = Job(group, setup), Job(group, setup)
    job.train(range(6))
    other.train([50])
    model, optimizer = snapshot([job.model.state_dict(), job.optimizer.state_dict()])
    other.optimizer.load_state_dict(optimizer)
    other.model.load_state_dict(model)
    assert other.model.stats()["evicted"] == 0
    assert other.train(range(6, 10)) == job.train(range(6, 10))
    assert other.rows() == job.rows()


@pytest.mark.parametrize(
    ("world", "setup", "snapshot"),
    [(1, Setup(dynamic=WAITING), through_torch_save), (3, Setup(CUT, de.Host(130), WAITING), copy.deepcopy)],
)
def test_state_dict_holds_the_index_and_the_clock(world, setup, snapshot):
    simulate(world, state_dict_round_trip, setup, snapshot)


def test_state_dict_never_loses_the_index_silently():
    job, other = Job(None, BRIEF), Job(None, BRIEF)
    job.train(range(3))
    other.train([50])
    state, before = job.model.state_dict(), other.rows()
    for match, bad in [
        (f"without {KEY}.clock", {f"{KEY}.weight": state[f"{KEY}.weight"]}),
        ("distembed.load_full_state_dict", de.full_state_dict(job.model)),
        ("a cast would change the ids", {key: value.float() for key, value in state.items()}),
        ("found the shape", state | {f"{KEY}.weight": torch.zeros(2, WIDTH)}),
    ]:
        with pytest.raises(RuntimeError, match=match):
            other.model.load_state_dict(bad, strict=False)
    assert other.rows() == before
    with pytest.raises(RuntimeError, match="would bring back rows that have expired"):
        Job(None, Setup()).model.load_state_dict(state)
    with pytest.raises(RuntimeError, match="size mismatch"):
        BRIEF.collection("cpu").load_state_dict(state, strict=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_an_index_of_its_own(duplicate):
    job = Job(None, Setup(dynamic=WAITING))
    job.train(range(5))
    twin, before = copy.copy(job), job.rows()
    twin.model = duplicate(job.model)
    twin.optimizer = de.optim.Adagrad(twin.model)
    twin.optimizer.load_state_dict(job.optimizer.state_dict())
    expected = job.train(range(5, 8))
    assert twin.rows() == before
    assert twin.train(range(5, 8)) == expected and twin.rows() == job.rows()


def through_torch_checkpoint(group, path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    job, other = (Job(group, Setup(each, dynamic=WAITING)) for each in (CUT, "row_wise"))
    job.train(range(6))
    pairs = [get_state_dict(each.model, each.optimizer) for each in (job, other)]
    states = [{"model": model, "tables": tables} for model, tables in pairs]
    dcp.save(states[0], checkpoint_id=path, process_group=group)
    dcp.load(states[1], checkpoint_id=path, process_group=group)
    batch = one_hot(t=RAW_IDS)
    with torch.no_grad():  # the load was in place
        assert torch.equal(other.model(batch).values(), job.model(batch).values())
    model, tables = states[1].values()
    set_state_dict(other.model, other.optimizer, model_state_dict=model, optim_state_dict=tables)
    assert other.train(range(6, 10)) == job.train(range(6, 10))
    assert other.rows() == job.rows()


def test_real_ranks(ranks, tmp_path):
    before = 2, Setup(CUT, dynamic=WAITING, data_type="FP16")
    check_resume(tmp_path / "ours", before, (2, "row_wise", None), True, ranks)
    ranks(2, through_torch_checkpoint, tmp_path / "torch")
