"""A save to an object store goes wrong at each of its requests in turn, and two jobs save to one path.

`pytest tests/checkpoint/test_store_crashes.py -m slow -s` runs and counts every point.
"""

import itertools
import json
import logging
import random
import shutil
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import distembed as de
from distembed.checkpoint import manifest, store_commit
from distembed.checkpoint.data_files import write_pieces
from tests.checkpoint.faulty_disk import Stopped
from tests.checkpoint.training import same
from tests.support.object_store import ObjectStore, url_of
from tests.support.simulated import simulate

OLD, NEW, NEXT, LAST = 1, 2, 3, 4
KINDS = (
    "fail",
    "fail late",  # the request takes effect, and its reply is lost
    "fail for good",  # it fails, and so does every later one
    "time out",  # it fails, and takes effect only after the next save
    "interrupt",  # Ctrl-C
    "kill",  # the job makes no more requests
)


class Case(NamedTuple):
    world: int
    saving: str
    replaces: bool

    def __str__(self):
        return f"{self.world} ranks, {self.saving}, over {'a checkpoint' if self.replaces else 'nothing'}"


CASES = [
    Case(world, saving, replaces)
    for world, saving, replaces in itertools.product(
        [1, 2], ["whole", "background", "increment"], [True, False]
    )
]


class Faults:
    """Counts the requests made inside `installed`, and breaks one of them."""

    def __init__(self, kind=None, number=None):
        self.kind, self.number, self.count, self.late = kind, number, 0, []
        self._lock = threading.Lock()

    @contextmanager
    def request(self, verb, path):
        with self._lock:
            number, self.count = self.count, self.count + 1
        lasting = self.kind in ("kill", "fail for good")
        if not (number == self.number or (lasting and number > self.number)):
            yield
            return
        if self.kind == "fail late":
            with suppress(FileNotFoundError):
                yield
        kinds = {"kill": Stopped, "interrupt": KeyboardInterrupt, "time out": TimeoutError}
        raise kinds.get(self.kind, ConnectionError)(f"injected into {verb}")

    @contextmanager
    def installed(self):
        def replayed_later(real):
            def call(*arguments):
                try:
                    return real(*arguments)
                except TimeoutError:
                    self.late.append(lambda: real(*arguments))
                    raise

            return call

        changes = {
            name: replayed_later(getattr(ObjectStore, name)) for name in ("pipe_file", "cp_file", "_rm")
        }
        with mock.patch.multiple(ObjectStore, request=staticmethod(self.request), **changes):
            yield


def table():
    return de.EmbeddingBagCollection([de.EmbeddingBagConfig(600, 2, "t")], seed=0)


def written(model, version):
    de.write_rows(model, "t", [0, 599], torch.full((2, 2), version))
    return model


def version_at(path):
    """Which save the path holds, having checked every value of it."""
    if not (path / "manifest.json").exists():
        return None
    version = de.load(url_of(path), model := table())
    same(model.state_dict(), written(table(), version).state_dict())
    return version


def objects(path):
    return [each for each in path.rglob("*") if each.is_file()]


@contextmanager
def hours_later():
    with mock.patch.object(store_commit, "time", mock.Mock(time=lambda: time.time() + 7 * 3600)):
        yield


def save(case, path, base, faults):
    """Each rank's outcome: None, or what it raised."""
    outcomes, handles, models = [None] * case.world, [], {}

    def build(group):
        plan = de.plan(table(), de.Topology(case.world), sharding={"t": "row_wise"})
        models[group.rank()] = model = de.shard(table(), plan, group=group)
        if case.saving == "increment":
            de.load(url_of(base), model)
        written(model, NEW)
        dist.all_reduce(torch.zeros(1), group=group)

    def run(group):
        build(group)
        if group.rank() == 0:
            context.__enter__()
        dist.all_reduce(torch.zeros(1), group=group)
        options = {"increment": {"since": url_of(base)}, "background": {"asynchronous": True}}
        try:
            if handle := de.save(
                url_of(path), models[group.rank()], extra=NEW, **options.get(case.saving, {})
            ):
                handles.append(handle)
                handle.result()
        except de.CheckpointError as error:
            outcomes[group.rank()] = error
        except BaseException as error:
            outcomes[group.rank()] = error
            raise

    context = faults.installed()
    try:
        with suppress(Stopped, KeyboardInterrupt):
            simulate(case.world, run)
        for handle in handles:  # a survivor's thread writes on, until its process exits
            handle._written.exception()
            with suppress(Stopped):
                handle._release(published=None)
    finally:
        context.__exit__(None, None, None)
    return outcomes


def crash(case, folder, faults):
    """Returns the version that was left."""
    shutil.rmtree(folder, ignore_errors=True)
    path = folder / "checkpoint"
    base = path if case.replaces else folder / "base"
    de.save(url_of(base), written(table(), OLD), extra=OLD)
    outcomes = save(case, path, base, faults)
    if faults.kind not in ("kill", "interrupt"):
        assert len({type(each) for each in outcomes}) == 1, "the ranks must fail together"
    left = version_at(path)
    assert left in ([NEW] if None in outcomes else [OLD if case.replaces else None, NEW])
    assert case.replaces or version_at(base) == OLD

    de.save(url_of(path), written(table(), NEXT), extra=NEXT)
    assert version_at(path) == NEXT
    in_doubt = any(each.name.startswith("publishing") for each in objects(path))
    assert in_doubt or len(objects(path)) == 2 or faults.kind.startswith(("fail", "time"))
    for request in faults.late:
        with suppress(FileNotFoundError):
            request()
    assert version_at(path) in (NEW, NEXT)  # a manifest that arrives late still finds its files

    with hours_later():
        de.save(url_of(path), written(table(), LAST), extra=LAST)
    assert version_at(path) == LAST and len(objects(path)) == 2
    return left


@pytest.fixture(autouse=True)
def quiet():
    logging.disable(logging.ERROR)  # each failed background save is logged
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize("points", [2, pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_request_that_goes_wrong_loses_nothing(case, points, tmp_path):
    counted = Faults("fail", -1)
    assert crash(case, tmp_path, counted) == NEW
    every, left = list(itertools.product(KINDS, range(counted.count))), Counter()
    for kind, number in random.Random(str(case)).sample(every, points or len(every)):
        try:
            left[crash(case, tmp_path, Faults(kind, number))] += 1
        except BaseException as error:
            error.add_note(f"{case}: {kind} at request {number}")
            raise
    assert points or 0 < left[NEW] < len(every)
    print(f"{case}: {left.total()} points, of which {left[NEW]} left the new checkpoint")


def test_a_request_that_goes_wrong_in_a_load_is_an_error_and_never_other_rows(tmp_path):
    de.save(url_of(tmp_path), written(table(), OLD))
    with (counted := Faults()).installed():
        de.load(url_of(tmp_path), table())
    for number in range(counted.count):
        with Faults("fail", number).installed(), pytest.raises(de.CheckpointError, match="injected"):
            de.load(url_of(tmp_path), table())


def killed_save(path):
    """Leaves the folder of a save that has written its rows, as if from another process. Returns its note."""
    with mock.patch.object(store_commit, "publish", side_effect=Stopped), suppress(Stopped):
        de.save(url_of(path), nn.Linear(1, 1))
    store_commit._ended_here.clear()
    (note,) = path.rglob("writing.json")
    return note


@pytest.mark.parametrize(
    ("owner", "removed"),
    [
        ({}, False),
        ({"machine": "another"}, False),
        ({"machine": "another", "process": 2**30}, False),
        ({"process": 2**30}, store_commit._machine_id() is not None),
        ({"machine": "another", "time": time.time() - 7 * 3600}, True),
    ],
)
def test_what_a_save_left_is_removed_only_if_its_job_is_gone(owner, removed, tmp_path):
    note = killed_save(tmp_path)
    note.write_text(json.dumps(json.loads(note.read_text()) | owner))
    with pytest.raises(de.CheckpointError, match="the first save to it has not finished"):
        de.load(url_of(tmp_path), nn.Linear(1, 1))
    de.save(url_of(tmp_path), nn.Linear(1, 1))
    assert len(objects(tmp_path)) == (2 if removed else 4)


def test_a_job_is_not_overtaken_by_its_own_manifest_that_arrives_late(tmp_path, monkeypatch):
    pipe_file, late = ObjectStore.pipe_file, []

    def time_out(store, path, *arguments, **options):
        if not path.endswith(manifest.NAME):
            return pipe_file(store, path, *arguments, **options)
        late.append(lambda: pipe_file(store, path, *arguments, **options))
        raise TimeoutError

    def write_after_the_late_manifest(*arguments):
        late[0]()
        return write_pieces(*arguments)

    with mock.patch.object(ObjectStore, "pipe_file", time_out), pytest.raises(de.CheckpointError):
        de.save(url_of(tmp_path), written(table(), OLD), extra=OLD)
    monkeypatch.setattr("distembed.checkpoint.saving.write_pieces", write_after_the_late_manifest)
    de.save(url_of(tmp_path), written(table(), NEW), extra=NEW)
    assert version_at(tmp_path) == NEW


@pytest.mark.parametrize("replaces", [False, True])
@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_save_that_another_job_overtakes_raises_and_leaves_that_checkpoint(
    asynchronous, replaces, tmp_path, monkeypatch
):
    def write_after_the_other_job(*arguments):
        monkeypatch.undo()
        with mock.patch("distembed.checkpoint.saving.wait_for_save"):  # another process would not wait
            de.save(url_of(tmp_path), written(table(), NEXT), extra=NEXT)
        return write_pieces(*arguments)

    def save_new():
        handle = de.save(url_of(tmp_path), written(table(), NEW), extra=NEW, asynchronous=asynchronous)
        return handle and handle.result()

    if replaces:
        de.save(url_of(tmp_path), written(table(), OLD), extra=OLD)
    monkeypatch.setattr("distembed.checkpoint.saving.write_pieces", write_after_the_other_job)
    with pytest.raises(de.CheckpointError, match="while this save was running"):
        save_new()
    assert version_at(tmp_path) == NEXT and len(objects(tmp_path)) == 2
    save_new()
    assert version_at(tmp_path) == NEW


def test_a_late_manifest_finds_its_files_though_another_rank_had_published_it(tmp_path):
    """Both ranks of a background save write the manifest, and one request lands after the next save."""
    both, late, put = threading.Barrier(2, timeout=30), [], ObjectStore.pipe_file

    def pipe_file(store, name, value):
        if name.endswith("/manifest.json") and both.wait():
            late.append(lambda: put(store, name, value))
            raise TimeoutError
        put(store, name, value)
        if name.endswith(("/0.json", "/1.json")):  # so that each rank sees both receipts
            both.wait()

    def run(group):
        model = written(de.shard(table(), group=group), NEW)
        saving = de.save(url_of(tmp_path), model, extra=NEW, asynchronous=True)
        dist.all_reduce(torch.zeros(1), group=group)  # simulated ranks take turns
        with pytest.raises(de.CheckpointError, match="TimeoutError"):
            saving.result()

    with mock.patch.object(ObjectStore, "pipe_file", pipe_file):
        simulate(2, run)
    de.save(url_of(tmp_path), written(table(), NEXT), extra=NEXT)
    late.pop()()
    assert version_at(tmp_path) in (NEW, NEXT)


@pytest.mark.parametrize("mistaken", [False, True])
@pytest.mark.parametrize("seeds", [4, pytest.param(400, marks=pytest.mark.slow)])
def test_jobs_that_save_to_one_path_at_once_never_break_it(seeds, mistaken, tmp_path, monkeypatch):
    """Three jobs take turns at random. If `mistaken`, each takes the others for dead while they write."""
    turn, rng = threading.Lock(), random.Random(0)

    @contextmanager
    def request(verb, name):
        time.sleep(rng.choice([0] * 8 + [0.001, 0.01]))
        with turn:
            try:
                yield
            finally:
                saved = json.loads((path / "manifest.json").read_text())
                assert all((path / saved["folder"] / file).exists() for file in saved["files"])

    def job(version):
        try:
            saving = de.save(url_of(path), written(table(), version), extra=version, asynchronous=version % 2)
            return saving and saving.result()
        except de.CheckpointError as error:
            return str(error)

    if mistaken:
        read = store_commit._read_marker
        monkeypatch.setattr(
            store_commit,
            "_read_marker",
            lambda file: (
                (note := read(file)) and note | {"time": 0} if "writing" in file.name else read(file)
            ),
        )
    monkeypatch.setattr("distembed.checkpoint.saving.wait_for_save", lambda ranks, path: None)
    for seed in range(seeds):
        de.save(url_of(path := tmp_path / str(seed)), written(table(), OLD), extra=OLD)
        with mock.patch.object(ObjectStore, "request", staticmethod(request)), ThreadPoolExecutor(3) as pool:
            errors = dict(zip((NEW, NEXT, LAST), pool.map(job, (NEW, NEXT, LAST)), strict=True))
        for error in filter(None, errors.values()):  # it may also miss a file that it has just written
            causes = ["took this save for dead", "FileNotFoundError"] if mistaken else []
            assert any(each in error for each in ["while this save was running", *causes]), error
        assert errors[version_at(path)] is None
        de.save(url_of(path), written(table(), OLD), extra=OLD)
        assert len(objects(path)) == 2
