"""`save(since=)`. The oracle is a full checkpoint of the same instant."""

import json
import os
import random
import shutil
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import distembed as de
from distembed.checkpoint import data_files, increments
from distembed.table import transfer
from tests.checkpoint.training import same
from tests.support.batches import one_hot
from tests.support.by_id import KEY, WIDTH, Job, Setup, rows_of, values
from tests.support.simulated import simulate

CUT = de.Grid([400, 800], [2], [[1, 0], [1, 1], [0, 1]])
RULES = [None, None, de.Dynamic(), de.Dynamic(ttl=12), de.Dynamic(admit_after=2, evict="lfu", ttl=30)]
WIDE = Setup(dynamic=None, rows=20_000)


def manifest(path):
    return json.loads((path / "manifest.json").read_text())


def layers(path):
    return max(piece.get("layer", 0) for piece in manifest(path)["pieces"])


def own_bytes(path):
    return sum(file.stat().st_size for file in path.rglob("*.safetensors") if file.stat().st_nlink == 1)


def contents(path, setup):
    """All that a model holds once it has loaded the checkpoint, index and moments too."""
    job = Job(None, replace(setup, sharding="table_wise", storage=None, seed=9))
    de.load(path, job.model, job.optimizer)
    moments = job.optimizer.state_dict()["state"]
    return {key: each.clone().contiguous() + 0 for key, each in job.model.state_dict().items()}, moments


def step(job, ids, seed=0):
    ids = ids[job.rank :: job.world]
    (job.model(one_hot(t=ids)).values() * values(ids, seed)).sum().backward()
    job.optimizer.step()


def leg(group, setup, folder, start, actions):
    """Goes on from checkpoint `start`. Each save is made twice: `n` in increments, and `full-n` by a twin."""
    job, twin = Job(group, setup), Job(group, replace(setup, storage=None))
    since, saving = None if start is None else folder / start, None
    for each in (job, twin) if since else ():
        de.load(since, each.model, each.optimizer)
    for action, argument in actions:
        for each in job, twin:
            if action == "step":
                step(each, argument, len(argument))
            elif action == "write":
                try:
                    de.write_rows(each.model, "t", argument, values(argument, 3))
                except de.InputError as error:  # the table is nearly full, and both twins refuse alike
                    assert "find no room" in str(error)
            elif action == "replace":
                state = de.full_state_dict(each.model)
                state[f"{KEY}.weight"][argument % len(state[f"{KEY}.weight"])] = 0.5
                de.load_full_state_dict(each.model, state)
        if action == "save":
            name, asynchronous, delete = argument
            earlier, saving = (
                saving,
                de.save(folder / name, job.model, job.optimizer, since=since, asynchronous=asynchronous),
            )
            if earlier:
                earlier.result()
            de.save(folder / f"full-{name}", twin.model, twin.optimizer)
            dist.all_reduce(torch.zeros(1), group=group)
            if delete and since not in (None, folder / name) and job.rank == 0:
                shutil.rmtree(since)
            since = folder / name
    if saving:
        saving.result()


@pytest.mark.parametrize(
    "seed", [*range(5), *(pytest.param(n, marks=pytest.mark.slow) for n in range(5, 150))]
)
def test_any_series_of_increments_equals_full_checkpoints(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "CHUNK_BYTES", 2**15)
    monkeypatch.setattr(increments, "MAX_LAYERS", 3)
    rng, rule, last, layered = random.Random(seed), RULES[seed % 5], None, 0
    setup = Setup(dynamic=rule, rows=1280 if rule is None else 1200, data_type=rng.choice(["FP32", "BF16"]))
    pool = range(-1000, 1000) if rule else range(setup.rows)
    hot, actions = rng.sample(pool, 12), [("step", rng.sample(pool, 400)) for _ in range(12)]
    for number in range(4):
        world = rng.choice([1, 2, 3])
        sharding = rng.choice(
            ["table_wise", "row_wise", "column_wise", "data_parallel"] + [CUT] * (world == 2)
        )
        tiers = [None, de.Host(450), de.SSD(tmp_path / f"ssd-{number}", 450)]
        storage = None if sharding == "data_parallel" else rng.choice(tiers)
        for save in range(4):
            for _ in range(rng.randrange(3)):
                action = rng.choices(["step", "write", "replace"], [12, 3, 1])[0]
                ids = sorted({*rng.sample(hot, 6), *rng.sample(pool, rng.choice([2, 30]))})
                actions.append((action, rng.randrange(999) if action == "replace" else ids))
            name = f"{number}-{save - (save > 0 and rng.random() < 0.3)}"
            actions.append(("save", (name, rng.random() < 0.4, rng.random() < 0.4)))
        simulate(world, leg, replace(setup, sharding=sharding, storage=storage), tmp_path, last, actions)
        last, actions = name, []
        for path in tmp_path.glob(f"{number}-*"):
            same(contents(path, setup), contents(tmp_path / f"full-{path.name}", setup))
            layered += layers(path) > 0
    assert layered


@pytest.mark.parametrize("storage", [None, de.Host(300), "unsharded"])
def test_only_changed_rows_are_written_and_a_long_series_stays_bounded(storage, tmp_path):
    job = Job(None, replace(WIDE, storage=None if storage == "unsharded" else storage))
    model = WIDE.collection("cpu") if storage == "unsharded" else job.model
    de.write_rows(model, "t", range(WIDE.rows), torch.zeros(WIDE.rows, WIDTH))
    de.save(tmp_path / "0", model)
    whole, expected, written = own_bytes(tmp_path / "0"), torch.zeros(WIDE.rows, WIDTH), []
    for day in range(1, 60):
        path, ids = tmp_path / str(day), random.Random(day).sample(range(WIDE.rows), 400)
        expected[ids] = values(ids, day)
        de.write_rows(model, "t", ids, expected[ids])
        de.save(path, model, since=tmp_path / str(day - 1))
        written.append(own_bytes(path))
        shutil.rmtree(tmp_path / str(day - 1))
        assert own_bytes(path) < 2.05 * whole and layers(path) <= 16
    assert sorted(written)[50] < 0.03 * whole and sum(written) < 5 * whole
    same(torch.cat([rows for _, rows in de.iter_rows(path, "t")]), expected)


def test_rows_that_left_a_cache_or_were_written_through_a_view_are_saved(tmp_path):
    cached, resident = Job(None, replace(WIDE, storage=de.Host(40))), Job(None, WIDE)
    de.write_rows(cached.model, "t", range(2000), torch.zeros(2000, WIDTH))
    view = resident.model.state_dict()[f"{KEY}.weight"]
    for job in cached, resident:
        de.save(tmp_path, job.model, job.optimizer)
        for first in range(0, 300, 30):
            step(job, list(range(first, first + 30)))
        view[5000] += 1
        de.save(tmp_path, job.model, job.optimizer, since=tmp_path)
        listed = [piece["listed"] for piece in manifest(tmp_path)["pieces"] if "layer" in piece]
        assert listed == [300 + (job is resident)]
        same(contents(tmp_path, WIDE)[0], de.full_state_dict(job.model))


def test_moments_that_were_not_loaded_are_saved(tmp_path):
    first, second = Job(None, WIDE), Job(None, WIDE)
    step(first, [1, 2])
    de.save(tmp_path, first.model, first.optimizer)
    de.load(tmp_path, second.model)
    de.save(tmp_path, second.model, second.optimizer, since=tmp_path)
    same(contents(tmp_path, WIDE)[1], second.optimizer.state_dict()["state"])


def test_a_model_may_be_sharded_after_its_load(tmp_path):
    de.save(tmp_path, WIDE.collection("cpu"))
    de.load(tmp_path, model := replace(WIDE, seed=1).collection("cpu"))
    de.write_rows(model := de.shard(model), "t", [5], values([5], 0))
    de.save(tmp_path, model, since=tmp_path)
    assert layers(tmp_path) == 1 and rows_of(tmp_path) == rows_of(model)


def test_a_table_that_has_not_changed_is_not_written(tmp_path):
    de.save(tmp_path / "a", model := Job(None, WIDE).model)
    de.save(tmp_path / "b", model, since=(tmp_path / "a").rename(tmp_path / "moved"))
    assert (layers(tmp_path / "b"), own_bytes(tmp_path / "b")) == (0, 0)


def test_another_checkpoint_is_refused_with_advice_that_works(tmp_path):
    job = Job(None, WIDE)
    de.save(tmp_path / "other", Job(None, WIDE).model)
    for name in "older", "last":
        de.save(tmp_path / name, job.model)
    for name in "other", "older", "missing":
        with pytest.raises(de.CheckpointError, match=f"{name}.* last saved or loaded; leave it out"):
            de.save(tmp_path / "new", job.model, since=tmp_path / name)
    assert not (tmp_path / "new").exists()
    de.save(tmp_path / "new", job.model, since=tmp_path / "last")


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_save_that_fails_loses_no_change(asynchronous, tmp_path, monkeypatch):
    job = Job(None, WIDE)
    de.save(tmp_path, job.model, job.optimizer)
    step(job, [1, 2])
    with monkeypatch.context() as patch, pytest.raises(de.CheckpointError):
        patch.setattr(data_files, "write_durably", None)
        de.save(tmp_path, job.model, job.optimizer, since=tmp_path, asynchronous=asynchronous).result()
    step(job, [3])
    de.save(tmp_path, job.model, job.optimizer, since=tmp_path)
    assert layers(tmp_path) == 1
    same(contents(tmp_path, WIDE)[0], de.full_state_dict(job.model))


@pytest.mark.parametrize("trouble", ["no links", "missing", "cut"])
def test_files_that_cannot_be_linked_are_written_anew(trouble, tmp_path, monkeypatch, caplog):
    job = Job(None, WIDE)
    de.save(tmp_path / "a", job.model, job.optimizer)
    (file,) = tmp_path.rglob("*.safetensors")
    if trouble == "no links":
        monkeypatch.setattr(os, "link", lambda source, target: os.stat(target))
    else:
        file.unlink() if trouble == "missing" else os.truncate(file, 100)
    step(job, [1, 2])
    de.save(tmp_path / "b", job.model, job.optimizer, since=tmp_path / "a")
    assert "saving in full" in caplog.text and layers(tmp_path / "b") == 0
    same(contents(tmp_path / "b", WIDE)[0], de.full_state_dict(job.model))


def damage(file, keep_time):
    before, data = file.stat(), bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns + (0 if keep_time else 10**9)))


@pytest.mark.parametrize(("asynchronous", "keep_time"), [(False, True), (True, False), (True, True)])
def test_damage_to_the_earlier_files_is_never_inherited(asynchronous, keep_time, tmp_path):
    def run(group):
        def save():
            if saving := de.save(tmp_path / "b", job.model, since=tmp_path / "a", asynchronous=asynchronous):
                saving.result()

        de.save(tmp_path / "a", (job := Job(group, replace(WIDE, sharding="row_wise"))).model)
        if job.rank == 0:
            damage(next(tmp_path.rglob("1-0.safetensors")), keep_time)
        step(job, [1, 2])
        if asynchronous and keep_time:  # only the background check can find it
            with pytest.raises(de.CheckpointError, match="save again, which writes every row anew"):
                save()
            assert not (tmp_path / "b").exists()
        save()
        return de.full_state_dict(job.model)

    expected = simulate(2, run)[0]
    de.load(tmp_path / "b", model := WIDE.collection("cpu"))
    same(model.state_dict(), expected)


def test_a_copy_of_the_earlier_checkpoint_serves_as_well(tmp_path):
    de.save(tmp_path / "a", (job := Job(None, WIDE)).model)
    shutil.copytree(tmp_path / "a", tmp_path / "copy", copy_function=shutil.copy)
    step(job, [1])
    de.save(tmp_path / "b", job.model, since=tmp_path / "copy", asynchronous=True).result()
    assert layers(tmp_path / "b") == 1


@pytest.mark.parametrize("setup", [WIDE, Setup(rows=2000)])
@pytest.mark.parametrize("part", ["weight", "second"])
@pytest.mark.parametrize("taken", ["before the last save", "after it"])
def test_a_write_that_torch_does_not_count_is_saved(setup, part, taken, tmp_path):
    def view():
        state = job.model.state_dict()[f"{KEY}.weight"], job.optimizer.state_dict()["state"][0]["second"]
        return state[part == "second"].numpy()

    step(job := Job(None, setup), list(range(300)))
    row = int(job.optimizer.state_dict()["state"][0]["second"].sum(1).argmax())  # one that holds an id
    array = view() if taken == "before the last save" else None
    de.save(tmp_path, job.model, job.optimizer)
    (view() if array is None else array)[row] += 7
    del array
    de.save(tmp_path, job.model, job.optimizer, since=tmp_path)
    assert [piece["listed"] for piece in manifest(tmp_path)["pieces"] if "layer" in piece] == [1]
    weights, moments = contents(tmp_path, setup)
    same(weights[f"{KEY}.weight"], job.model.state_dict()[f"{KEY}.weight"])
    same(moments, job.optimizer.state_dict()["state"])


def test_rows_are_compared_only_while_the_user_may_have_written_them(tmp_path, monkeypatch):
    job, compared, compare = Job(None, WIDE), [], increments._rows_differing_from
    monkeypatch.setattr(
        increments, "_rows_differing_from", lambda *call: compared.append(day) or compare(*call)
    )
    de.save(tmp_path, job.model, job.optimizer)
    for day in range(4):
        step(job, [day])
        if day == 1:
            job.model.state_dict()
        de.save(tmp_path, job.model, job.optimizer, since=tmp_path)
    assert compared == [1]
