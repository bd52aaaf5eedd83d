"""Checkpoints, changes and plans at URLs. The oracle is the same call on a disk."""

import json
import sys
import threading
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from torch import nn

import distembed as de
from distembed import files
from distembed.checkpoint import data_files, saving
from tests.checkpoint import training
from tests.checkpoint.test_increments import WIDE, contents, step
from tests.checkpoint.training import close, first_half, same, second_half, unbroken
from tests.experiment.runs import finish, python
from tests.support.by_id import CUT, Job, Setup, rows_of
from tests.support.object_store import ObjectStore
from tests.support.simulated import simulate


@pytest.fixture(params=["store", "memory", pytest.param("s3", marks=pytest.mark.slow)])
def url(request, tmp_path):
    if request.param != "memory":
        yield request.getfixturevalue(request.param)
        return
    yield (folder := f"memory://{tmp_path.name}")
    files.remove(files.locate(folder))


@pytest.fixture
def requests(monkeypatch):
    """The kind and the path of each request to the imitated store."""
    made = []

    @contextmanager
    def note(kind, path):
        made.append((kind, path))
        yield

    monkeypatch.setattr(ObjectStore, "request", staticmethod(note))
    return made


def objects(url):
    folder = files.locate(url)
    return [folder.with_segments(name) for name in folder.fs.find(folder.path)]


def saved_files(url):
    return [each for each in objects(url) if each.suffix == ".safetensors"]


def layers(url):
    pieces = json.loads(files.read_bytes(files.locate(url) / "manifest.json"))["pieces"]
    return max(piece.get("layer", 0) for piece in pieces)


def test_a_run_resumes_from_a_url_at_another_world_size(url, small_chunks, monkeypatch):
    monkeypatch.setattr(data_files, "_BLOCK_BYTES", 300)
    monkeypatch.setattr(data_files, "_REQUEST_BYTES", 500)
    simulate(2, first_half, training.Setup("row_wise"), f"{url}/run")
    for state in simulate(2, second_half, training.Setup("column_wise", seed=1), f"{url}/run/"):
        close(state, unbroken(training.Setup()))
    close(second_half(None, training.Setup(seed=1), files.locate(url) / "run"), unbroken(training.Setup()))


@pytest.mark.parametrize("dynamic", [None, de.Dynamic(admit_after=2, ttl=9)])
def test_increments_and_changes_in_a_store_equal_those_on_a_disk(dynamic, url, tmp_path):
    setup = Setup(CUT, dynamic=dynamic, rows=1280)

    def save_series(group, folder):
        job, since = Job(group, setup), None
        job.train([0, 1, 2, 0, 1, 2])
        for number, name in enumerate(["first", "last", "last", "last"]):
            step(job, setup.ids(0, 120)[number * 4 : number * 4 + 4])
            path = f"{folder}/{name}"
            if handle := de.save(path, job.model, job.optimizer, since=since, asynchronous=number % 2):
                handle.result()
            since = path

    served = []
    for folder in url, tmp_path / "disk":
        simulate(2, save_series, folder)
        de.save_changes(f"{folder}/changes", f"{folder}/last", since=f"{folder}/first")
        served.append(de.quantize(setup.collection(), checkpoint=f"{folder}/first"))
        files.remove(files.locate(f"{folder}/first"))
        de.apply_changes(served[-1], f"{folder}/changes")
    assert layers(f"{url}/last") == 3 and len(objects(f"{url}/last")) == len(saved_files(url)) + 1
    same(contents(f"{url}/last", setup), contents(tmp_path / "disk/last", setup))
    assert rows_of(f"{url}/last") == rows_of(tmp_path / "disk/last") and rows_of(served[0]) == rows_of(
        served[1]
    )


def test_an_increment_copies_its_base_within_the_store(store, requests):
    job = Job(None, WIDE)
    de.save(f"{store}/a", job.model)
    step(job, [1, 2])
    requests.clear()
    de.save(f"{store}/b", job.model, since=f"{store}/a")
    assert sorted(kind for kind, path in requests if path.endswith("tensors") and kind != "head") == [
        "copy",
        "put",
    ]


def test_the_base_may_be_deleted_once_a_background_save_has_returned(store, monkeypatch):
    job, gate, write = Job(None, WIDE), threading.Event(), saving.write_pieces
    de.save(f"{store}/a", job.model, job.optimizer)
    step(job, [1, 2])
    monkeypatch.setattr(saving, "write_pieces", lambda *call: gate.wait(60) and write(*call))
    handle = de.save(f"{store}/b", job.model, job.optimizer, since=f"{store}/a", asynchronous=True)
    files.remove(files.locate(store) / "a")
    gate.set()
    handle.result()
    assert layers(f"{store}/b") == 1
    same(contents(f"{store}/b", WIDE)[0], de.full_state_dict(job.model))


@pytest.mark.parametrize("trouble", ["changed", "missing", "on a disk", "in another store"])
def test_a_base_that_cannot_be_copied_gives_a_full_save(trouble, url, tmp_path, caplog):
    job = Job(None, WIDE)
    other = f"store://{tmp_path}/other" if url.startswith("memory") else f"memory://{tmp_path.name}"
    base = {"on a disk": tmp_path / "disk", "in another store": other}.get(trouble, f"{url}/a")
    de.save(base, job.model, job.optimizer)
    for file in saved_files(url):
        files.remove(file) if trouble == "missing" else files.write_bytes(file, bytes(file.stat().st_size))
    step(job, [1, 2])
    de.save(f"{url}/b", job.model, job.optimizer, since=base, asynchronous=True).result()
    assert "saving in full" in caplog.text and layers(f"{url}/b") == 0
    same(contents(f"{url}/b", WIDE)[0], de.full_state_dict(job.model))


def test_a_rank_downloads_only_its_share_after_the_checks(store, monkeypatch):
    de.save(store, Job(None, setup := replace(WIDE, sharding="row_wise")).model)
    sizes, download = [], data_files._download
    monkeypatch.setattr(data_files, "_BLOCK_BYTES", 2**12)
    monkeypatch.setattr(
        data_files, "_download", lambda *call: sizes.append(len(got := download(*call))) or got
    )
    simulate(4, lambda group: de.load(store, Job(group, setup).model))
    assert sum(sizes) < 2.1 * saved_files(store)[0].stat().st_size


@pytest.mark.parametrize("damage", ["missing", "cut", "flipped"])
def test_a_damaged_object_is_named(damage, url):
    de.save(url, model := nn.Linear(3, 3))
    (file,) = saved_files(url)
    data = files.read_bytes(file)
    files.write_bytes(file, data[:-1] + (bytes([data[-1] ^ 1]) if damage == "flipped" else b""))
    if damage == "missing":
        files.remove(file)
    with pytest.raises(de.CheckpointError, match=f"{file.name} is (damaged|missing)"):
        de.load(url, model)


@pytest.mark.parametrize(
    "header",
    [[], {"w": 1}, {"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}}]
    + [{"w": {"dtype": "F32", "shape": [2], "data_offsets": each}} for each in ([-8, 0], [8, 16])],
)
def test_an_objects_header_is_not_trusted(header, store):
    text = json.dumps(header).encode()
    files.write_bytes(f"{store}/file", data := len(text).to_bytes(8, "little") + text + bytes(8))
    with pytest.raises(ValueError, match="does not hold the tensor w"):
        data_files.StoreFiles(files.locate(store), {"file": len(data)}).read("file", "w")


def test_other_objects_are_never_replaced(url):
    files.write_bytes(f"{url}/data/part-0", b"mine")
    for path, fault in (f"{url}/data", "is not a checkpoint"), (f"{url}/data/part-0", "is a file"):
        with pytest.raises(de.CheckpointError, match=fault):
            de.save(path, nn.Linear(1, 1))
    with pytest.raises(de.CheckpointError, match="holds no checkpoint"):
        de.load(f"{url}/data", nn.Linear(1, 1))
    de.save(f"{url}/dat", nn.Linear(1, 1))
    de.save(f"{url}/dat", nn.Linear(1, 1))
    assert files.read_bytes(files.locate(url) / "data/part-0") == b"mine" and len(objects(url)) == 3


def test_plans_and_calibrations_take_urls(url):
    plan = de.plan(WIDE.collection(), de.Topology(2))
    plan.save(f"{url}/plan.json")
    assert de.Plan.load(f"{url}/plan.json").to_json() == plan.to_json()
    de.planning.rates.DEFAULTS["cpu"].save(f"{url}/rates.json")
    assert de.Topology(2, calibration=f"{url}/rates.json").device == "cpu"
    with pytest.raises(de.PlanError, match=r"absent\.json.*No such file"):
        de.Plan.load(f"{url}/absent.json")
    for scratch in lambda: de.SSD(url, 10), lambda: de.Topology(2, ssd_directory=url):
        with pytest.raises(de.PlanError, match="expected a folder on a disk"):
            scratch()


def test_a_missing_driver_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    for call in de.save, de.load:
        with pytest.raises(de.CheckpointError, match="needs the package s3fs"):
            call("s3://bucket/checkpoint", nn.Linear(1, 1))


# It waits until the client has dropped its connections and the address that it looked up.
EXITS_WHILE_SAVING = """
import sys, time, torch, distembed as de
from distembed.checkpoint import saving

saving.write_pieces = lambda *call, write=saving.write_pieces: time.sleep(17) or write(*call)
model = torch.nn.Linear(2000, 2000)
torch.nn.init.ones_(model.weight)
de.save(sys.argv[1], model, extra="written at exit", asynchronous=True)
"""


@pytest.mark.slow
def test_a_background_save_ends_although_python_is_exiting(s3, s3_endpoint):
    by_name = s3_endpoint.replace("127.0.0.1", "localhost")  # a name is looked up on a pool of threads
    options = {"cwd": Path(__file__).parents[2], "AWS_ENDPOINT_URL_S3": by_name, "no_proxy": "localhost"}
    with python("-c", EXITS_WHILE_SAVING, s3, **options) as process:
        finish(process)
    model = nn.Linear(2000, 2000)
    assert de.load(s3, model) == "written at exit"
    same(model.weight.data, torch.ones(2000, 2000))


@pytest.mark.slow
def test_a_checkpoint_of_more_objects_than_one_page_of_a_listing_is_replaced(s3, monkeypatch):
    monkeypatch.setattr("distembed.table.transfer.CHUNK_BYTES", 16)
    de.save(s3, nn.Linear(4, 1100, bias=False))
    assert len(saved_files(s3)) == 1100
    de.save(s3, nn.Linear(1, 1, bias=False))
    assert len(objects(s3)) == 2


class FolderSystem(LocalFileSystem):
    """Stands for HDFS and SFTP, where a file needs its folder and is written in place."""

    protocol = "folders"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("folders://"))


@pytest.mark.filterwarnings("ignore:UPath 'folders'")
def test_a_file_system_with_folders_gets_its_manifest_by_a_rename(tmp_path, monkeypatch):
    def torn(system, path, contents):
        write(system, path, contents[:9] if "manifest" in path else contents)
        if "manifest" in path:
            raise ConnectionError

    fsspec.register_implementation("folders", FolderSystem, clobber=True)
    monkeypatch.setattr(files, "_PROTOCOLS_WITH_FOLDERS", {"folders"})
    url, write, job = f"folders://{tmp_path}/new/checkpoint", FolderSystem.pipe_file, Job(None, WIDE)
    de.save(url, job.model)
    de.save(url, job.model, extra="old", since=url, asynchronous=True).result()
    assert len(list(tmp_path.rglob("*"))) == 5  # three folders, the manifest and a data file
    monkeypatch.setattr(FolderSystem, "pipe_file", torn)
    with pytest.raises(de.CheckpointError):
        de.save(url, job.model, extra="new")
    assert de.load(url, job.model) == "old"
