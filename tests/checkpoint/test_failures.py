"""Damaged checkpoints, unsuitable models, failed writes and interrupted saves."""

import json
import os
import resource
import shutil
import threading
import zlib
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import distembed as de
from distembed.checkpoint import data_files, disk_commit
from tests.checkpoint.training import Net, Run, Setup, close, first_half, same, second_half, unbroken
from tests.support.simulated import simulate


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("original")
    simulate(2, first_half, Setup("row_wise", de.Host(40)), path)
    return path


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copytree(original, tmp_path / "saved")


def local_values(tensor):
    if type(tensor) is torch.Tensor:
        return tensor.clone()
    return [shard.storage.parts[tensor.share.part].clone() for shard in tensor.share.shards]


def everything(run):
    moments = [each.state_dict()["state"] for each in (run.tables, run.dense)]
    rates = [each.param_groups[0]["lr"] for each in (run.tables, run.dense)]
    counts = [run.tables.param_groups[0]["step"], *(each.last_epoch for each in run.schedules)]
    local = [[local_values(each) for each in entry.values()] for state in moments for entry in state.values()]
    return de.full_state_dict(run.model), local, rates, counts


def refused(group, path, match, *more):
    run = Run(group, Setup(seed=1))
    run.train([0])
    before = everything(run)
    with pytest.raises(de.CheckpointError, match=match):
        de.load(path, *run.state, *more)
    same(everything(run), before)
    run.train([1])


@pytest.mark.parametrize("damage", ["missing", "cut", "flipped"])
@pytest.mark.parametrize("name", ["1-0.safetensors", "manifest.json"])
def test_a_damaged_file_is_named_on_every_rank(damage, name, saved):
    (file,) = saved.rglob(name)
    data = bytearray(file.read_bytes())
    data[-9] ^= damage == "flipped"
    file.write_bytes(data[:-1] if damage == "cut" else data)
    if damage == "missing":
        file.unlink()
    simulate(3, refused, saved, name)


def test_a_flipped_bit_is_found_wherever_it_is(tmp_path):
    model = de.EmbeddingBagCollection([de.EmbeddingBagConfig(2, 2, "t", feature_names=["f"])])
    de.save(tmp_path, model, extra=0.1)
    for file in tmp_path.rglob("*.*"):
        data = file.read_bytes()
        for at in range(len(data)):
            file.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
            with pytest.raises(de.CheckpointError, match=file.name):
                de.load(tmp_path, model)
        file.write_bytes(data)
    assert de.load(tmp_path, model) == 0.1


def rewrite(path, change):
    """Edits the manifest and gives it a right checksum."""
    body = json.loads((path / "manifest.json").read_text())
    del body["crc32"]
    change(body)
    rest = json.dumps(body)[1:].encode()
    (path / "manifest.json").write_bytes(b'{"crc32": %d,\n' % zlib.crc32(rest) + rest)


def piece(body):
    return next(each for each in body["pieces"] if each["array"] == "tables/c")


def table_setting(body, name, value):
    body["companions"][0]["state"][0]["dict"].append([name, value])


@pytest.mark.parametrize(
    ("change", "match"),
    [
        (lambda body: body.update(version=4), "format version 4"),
        (lambda body: body.update(folder="../other"), "not the name of a data folder"),
        (lambda body: body["files"].update({"../0-0.safetensors": {}}), "not the name of a data file"),
        (lambda body: body.update(arrays=[]), "damaged"),
        (lambda body: body["pieces"].remove(piece(body)), "tables/c overlap or leave a gap"),
        (lambda body: body["pieces"].append(piece(body) | {"name": "x"}), "tables/c overlap or leave a gap"),
        (lambda body: piece(body).update(stop=[41, 17]), "outside"),
        (lambda body: piece(body).update(start=[-1, 0]), "not counts"),
        (lambda body: piece(body).update(listed=10**15), "expected"),
        (lambda body: piece(body).update(name="absent"), "absent"),
        (lambda body: body["arrays"]["tables/c"]["initial"].update(version=3), "initialiser version 3"),
        (lambda body: body["arrays"]["tables/c"]["initial"].update(key="x"), "bad initial values"),
        (lambda body: body["arrays"]["tables/c"].update(dtype="torch.load"), "damaged"),
        (lambda body: body["dense"].update(calls=3), "calls is a tensor in the model"),
        (lambda body: body["companions"][2].update(state={"eval": "1"}), "damaged"),
        (lambda body: body["companions"][2]["state"]["dict"].append(["step", 1]), "replace its 'step'"),
        (lambda body: table_setting(body, "lr", -1), "lr is -1"),
        (lambda body: table_setting(body, "step", "x"), "at step 'x'"),
    ],
)
def test_the_manifest_is_not_trusted(change, match, saved):
    rewrite(saved, change)
    refused(None, saved, match)


def test_row_numbers_are_not_trusted(saved):
    (file,) = saved.rglob("0-0.safetensors")
    tensors = {name: values.clone() for name, values in load_file(file).items()}
    tensors["tables/c@0,0/rows"][-1] = 39
    save_file(tensors, file)
    facts = {"bytes": file.stat().st_size, "crc32": zlib.crc32(file.read_bytes())}
    rewrite(saved, lambda body: body["files"].update({file.name: facts}))
    refused(None, saved, "rows of tables/c@0,0")


def tables(*shapes, **options):
    configs = [de.EmbeddingBagConfig(rows, 4, name, feature_names=[name], **options) for name, rows in shapes]
    return de.shard(de.EmbeddingBagCollection(configs))


def test_a_model_that_does_not_suit_is_left_alone(tmp_path):
    de.save(tmp_path, tables(("a", 5), ("b", 10)))
    for model, match in [
        (tables(("a", 5), ("b", 11)), r"table 'b' is \(10, 4\) .* but \(11, 4\)"),
        (tables(("a", 5), ("c", 10)), "lacks the model's table 'c' and has the table 'b'"),
        (tables(("a", 5), ("b", 10), data_type=de.DataType.FP16), "float32 .* but .*float16"),
        (nn.Sequential(tables(("a", 5), ("b", 10)), nn.Linear(1, 1)), "lacks the model's entry '1.bias'"),
    ]:
        before = de.full_state_dict(model)
        with pytest.raises(de.CheckpointError, match=match):
            de.load(tmp_path, model)
        same(de.full_state_dict(model), before)


def test_companions_that_do_not_suit(saved):
    refused(None, saved, "no state for this GradScaler", de.optim.GradScaler())
    refused(None, saved, "not a dict", {"step": 3})
    model = de.shard(Net(0))
    with pytest.raises(de.CheckpointError, match="meta device"):
        de.load(saved, Net(0))
    with pytest.raises(de.CheckpointError, match=r"no state for this distembed\.optim\.Adam"):
        de.load(saved, model, de.optim.Adam(model))
    with pytest.raises(de.CheckpointError, match="trains 'b'"):
        de.load(saved, model, older := de.optim.RowWiseAdagrad(model, tables=["a"]))
    with pytest.raises(de.CheckpointError, match="groups of tables"):
        de.load(saved, model, de.optim.RowWiseAdagrad(model, tables=["a", {"tables": ["b", "c", "d"]}]))
    with pytest.raises(de.CheckpointError, match="newer optimizer"):
        de.save(saved, model, older)
    with pytest.raises(de.CheckpointError, match="of another model"):
        de.save(saved, de.shard(Net(0)), older)


class Picky:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        if state["value"] != self.value:
            raise ValueError("not mine")


def refused_on_one_rank(group, path):
    run = Run(group, Setup())
    run.train(range(2))
    de.save(path, *run.state, Picky(0))
    refused(group, path, "rank 1: .*not mine", Picky(group.rank()))


def test_a_companion_that_objects_on_one_rank_undoes_the_others(tmp_path):
    simulate(2, refused_on_one_rank, tmp_path)


def test_what_cannot_be_saved_leaves_nothing(tmp_path):
    model = nn.Linear(1, 1)
    with pytest.raises(de.CheckpointError, match="JSON-able"):
        de.save(tmp_path / "new", model, extra=torch.zeros(1))
    with pytest.raises(de.CheckpointError, match="Picky-0/value is a function"):
        de.save(tmp_path / "new", model, Picky(tables))
    with pytest.raises(de.CheckpointError, match="disagree on the path"):
        simulate(2, lambda group: first_half(group, Setup(), tmp_path / str(group.rank())))
    assert not list(tmp_path.iterdir())


def test_other_files_are_never_replaced(tmp_path, saved):
    for name in "notes.txt", "manifest.json":
        (mine := tmp_path / f"with-{name}").mkdir()
        (mine / name).write_text("{}")
        for path in mine, mine / name:
            with pytest.raises(de.CheckpointError, match=r"is not a checkpoint|is a file"):
                de.save(path, nn.Linear(1, 1))
        assert [each.read_text() for each in mine.iterdir()] == ["{}"]
    (saved / "notes.txt").write_text("kept")
    de.save(saved, nn.Linear(1, 1))
    assert (saved / "notes.txt").read_text() == "kept"
    assert len(list(saved.iterdir())) == 3


def save_on_a_full_disk(group, path, asynchronous):
    run = Run(group, Setup())
    run.train(range(3))
    de.save(path, *run.state, extra={"step": 3})
    before, limits = sorted(path.parent.rglob("*")), resource.getrlimit(resource.RLIMIT_FSIZE)
    run.train([3])
    if group.rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        for target in path, path.with_name("new"):
            with pytest.raises(de.CheckpointError, match=r"rank 1: .*too large"):
                de.save(target, *run.state, extra={"step": 4}, asynchronous=asynchronous).result()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert group.rank() or sorted(path.parent.rglob("*")) == before
    return second_half(group, Setup(seed=1), path)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_failed_write_raises_on_all_ranks_and_keeps_the_last_checkpoint(ranks, asynchronous, tmp_path):
    for state in ranks(2, save_on_a_full_disk, tmp_path / "saved", asynchronous):
        close(state, unbroken(Setup()))


@pytest.mark.parametrize("replacing", [False, True])
def test_a_save_that_stops_at_any_point_leaves_a_whole_checkpoint(replacing, tmp_path, monkeypatch):
    """A copy of the disk taken before each change to it is what a kill at that point would leave."""
    models, disk, copies = [tables(("a", 5)) for _ in range(3)], tmp_path / "disk", []
    disk.mkdir()
    if replacing:
        de.save(disk / "saved", models[0], extra=0)

    def watched(call):
        def run(*args, **kwargs):
            copies.append(shutil.copytree(disk, tmp_path / str(len(copies))))
            return call(*args, **kwargs)

        return run

    with monkeypatch.context() as patch:
        for name in "fsync", "replace", "rename", "unlink", "rmdir":
            patch.setattr(os, name, watched(getattr(os, name)))
        de.save(disk / "saved", models[1], extra=1)
    found = []
    for copy in copies:
        found.append(de.load(copy / "saved", models[2]) if replacing or (copy / "saved").exists() else 0)
        if replacing or found[-1]:
            same(de.full_state_dict(models[2]), de.full_state_dict(models[found[-1]]))
        de.save(copy / "saved", models[0])
        assert len(list(copy.rglob("*"))) == 4  # the folder, its manifest, a data folder and its file
    assert found == sorted(found) and set(found) == {0, 1}


@pytest.fixture
def gate(monkeypatch):
    """Holds back writers until it is set."""
    gate, write = threading.Event(), data_files.write_durably
    monkeypatch.setattr(data_files, "write_durably", lambda *args: gate.wait(60) and write(*args))
    yield gate
    gate.set()


def train_while_saving(group, setup, path, gate):
    run = Run(group, setup)
    run.train(range(3))
    extra = {"step": 3}
    handle = de.save(path, *run.state, extra=extra, asynchronous=True)
    extra["step"] = 5
    run.train(range(3, 5))
    assert not handle.done() and not path.exists()
    run.train([5])
    gate.set()
    handle.result()
    handle.result()


@pytest.mark.parametrize("storage", [None, de.Host(40)])
def test_an_asynchronous_save_is_of_one_instant(storage, tmp_path, gate):
    setup = Setup("row_wise", storage, "Adam")
    simulate(2, train_while_saving, setup, tmp_path / "saved", gate)
    close(second_half(None, Setup(optimizer="Adam", seed=1), tmp_path / "saved"), unbroken(setup))


def test_an_asynchronous_save_commits_before_result_and_in_order(tmp_path):
    model, path = tables(("a", 5)), tmp_path / "saved"
    first = de.save(path, model, extra=1, asynchronous=True)
    first._written.result()
    assert json.loads((path / "manifest.json").read_text())["extra"] == 1
    second = de.save(path, model, extra=2, asynchronous=True)
    assert de.load(path, model) == 2
    second.result()
    first.result()
    assert de.load(path, model) == 2


def test_two_jobs_cannot_write_one_checkpoint_at_once(saved):
    reservation = disk_commit.Reservation(saved)
    with pytest.raises(de.CheckpointError, match="another save"):
        de.save(saved, nn.Linear(1, 1))
    assert reservation.data.is_dir()
    reservation.release(published=False)
    de.save(saved, nn.Linear(1, 1))


def test_a_url_is_not_taken_for_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in de.save, de.load:
        with pytest.raises(de.CheckpointError, match="no driver for s4://"):
            call("s4://bucket/checkpoint", nn.Linear(1, 1))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("stage", ["mkdir", "replace", "fsync"])
def test_two_jobs_on_a_disk_without_locks_never_break_the_checkpoint(stage, tmp_path, monkeypatch):
    """The second job reserves the path just after a call of the first, which then must not publish."""
    de.save(tmp_path, model := nn.Linear(1, 1), extra="old")
    real, second = getattr(os, stage), []

    def overtaken(*args, **kwargs):
        real(*args, **kwargs)
        monkeypatch.setattr(os, stage, real)
        second.append(disk_commit.Reservation(tmp_path))

    monkeypatch.setattr(disk_commit, "_locked", lambda root, path: nullcontext())
    monkeypatch.setattr(os, stage, overtaken)
    with pytest.raises(de.CheckpointError):
        de.save(tmp_path, model, extra="first")
    assert [each.name for each in tmp_path.glob("data-*") if (each / "0-0.safetensors").exists()] == (
        second[0].replaces
    )
    assert de.load(tmp_path, model) == "old"
