"""`save_changes` and `apply_changes`. The oracle is a fresh quantisation of the later checkpoint."""

import copy
import io
import os
import shutil
import signal
import sys
import threading
import time

import fsspec
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import distembed as de
from distembed.inference import exporting
from tests.checkpoint.training import same

KEYS = ["user", "item", "tag"]
DAYS = [(50, 200), (50, 200), (70, 200), (70, 130), (70, 400)]  # the items, and the users' capacity


class Net(nn.Module):
    """A dynamic table, a tied one, one in half precision, and dense weights."""

    def __init__(self, items=50, capacity=200):
        super().__init__()
        bags = [
            de.EmbeddingBagConfig(capacity, 6, "user", dynamic=de.Dynamic(ttl=4)),
            de.EmbeddingBagConfig(items, 6, "item", pooling="MEAN"),
            de.EmbeddingBagConfig(50, 5, "tag", "BF16"),
        ]
        self.bags = de.EmbeddingBagCollection(bags, device="meta", seed=0)
        self.history = de.EmbeddingCollection([de.EmbeddingConfig(items, 6, "item")], device="meta", seed=0)
        de.share_tables(self.bags, self.history)
        self.top = nn.Linear(17, 3)

    def forward(self, batch):
        pooled = self.bags(batch).values()
        return pooled, self.history(batch)["item"].values(), self.top(pooled)


def batch_of(users, items):
    ids = torch.cat([users * 2**40 - 7, items, items % 50])
    return de.KeyedJaggedTensor(KEYS, ids, lengths=torch.ones_like(ids))


def everything(items):
    return batch_of(torch.arange(400), torch.arange(400) % items)


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    """A folder with the checkpoints `0`, `1` and so on, and `1.changes` that lead to `1`."""
    folder, draws = tmp_path_factory.mktemp("days"), torch.Generator().manual_seed(0)
    for day, (items, capacity) in enumerate(DAYS):
        model = de.shard(Net(items, capacity))
        optimizer = de.optim.Combined(
            de.optim.Adagrad(model, lr=0.3), torch.optim.SGD(model.top.parameters(), 0.01)
        )
        since = folder / str(day - 1) if day else None
        if since:
            de.load(since, model, optimizer, resize=True)
        for _ in range(3):
            users = torch.randint(60 * day, 60 * day + 150, (24,), generator=draws)
            outputs = model(batch_of(users, torch.randint(items - 12, items, (24,), generator=draws)))
            sum((each - 1).square().mean() for each in outputs).backward()
            optimizer.step()
        de.save(folder / str(day), model, optimizer, since=since)
        if since:
            de.save_changes(folder / f"{day}.changes", folder / str(day), since=since)
    return folder


def copy_of(days, day, dtype=de.DataType.INT8, **options):
    return de.quantize(Net(*DAYS[day]), dtype, checkpoint=days / str(day), **options)


@pytest.mark.parametrize("dtype", list(de.inference.encoding.FORMATS))
def test_a_copy_that_applies_changes_equals_a_fresh_one(dtype, days):
    served = copy_of(days, 0, dtype)
    for day in range(1, len(DAYS)):
        served(everything(DAYS[day - 1][0]))
        de.apply_changes(served, days / f"{day}.changes")
        fresh, batch = copy_of(days, day, dtype), everything(DAYS[day][0])
        same(served(batch), fresh(batch))
        same(served.state_dict(), fresh.state_dict())
    with pytest.raises(de.InputError, match="70"):
        served(everything(71))


def test_the_file_holds_just_the_rows_that_changed_or_left(days):
    stored = load_file(days / "1.changes")
    for table in KEYS:
        old, new = (rows_by_id(days / day, table) for day in "01")
        changed = sorted(id_ for id_, row in new.items() if old.get(id_) != row)
        assert stored[f"tables/{table}/ids"].tolist() == changed and 0 < len(changed) < len(new)
        assert stored[f"tables/{table}/removed"].tolist() == sorted(old.keys() - new.keys())
    assert len(stored["tables/user/removed"]) and len(stored) == 3 * 3 + 2


def test_spread_pickled_and_exported_copies_follow(days, tmp_path):
    cuts = {"user": de.Grid([100], [2], [[0, 1], [1, 1]]), "item": de.Grid([20], [3], [[1, 0], [0, 1]])}
    plan = de.plan(Net(), de.Topology(2), sharding=cuts)
    spread = de.shard_for_inference(original := copy_of(days, 0, de.DataType.INT4), ["cpu", "cpu"], plan)
    torch.save(original, file := io.BytesIO())
    copies = spread, copy.deepcopy(original), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    de.save_changes(tmp_path / "all", days / "4", since=days / "0")
    expected = copy_of(days, 4, de.DataType.INT4)(batch := everything(70))
    for served in copies:
        de.apply_changes(served, tmp_path / "all")
        same(served(batch), expected)
    same(original.state_dict(), copy_of(days, 0, de.DataType.INT4).state_dict())
    de.export(served, (batch,), tmp_path / "model.pt2", portable=False)
    same(
        torch.export.load(tmp_path / "model.pt2").module()((batch.values(), batch.lengths()))[0], expected[0]
    )


def test_a_shallow_copy_runs_itself_and_one_made_in_inference_mode_follows(days):
    with torch.inference_mode():
        served = copy.copy(copy_of(days, 0))
    de.apply_changes(served, days / "1.changes")
    same(served(everything(50)), copy_of(days, 1)(everything(50)))


def test_a_change_waits_for_an_export_but_not_for_the_threads_of_a_forks_parent(days, tmp_path, monkeypatch):
    served, batch, inside, leave = copy_of(days, 0), everything(50), threading.Event(), threading.Event()
    monkeypatch.setattr(exporting, "trace", lambda *_: (inside.set(), leave.wait() and {}))
    monkeypatch.setattr(exporting, "save", lambda *_: None)
    served.top.register_forward_pre_hook(lambda *_: leave.wait() and None)
    calls = (
        (de.export, served, (batch,), tmp_path),
        (served, batch),
        (de.apply_changes, served, days / "1.changes"),
    )
    threads = [threading.Thread(target=call, args=arguments) for call, *arguments in calls]
    for thread in threads:
        thread.start()
        inside.wait()
    time.sleep(0.2)
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            torch.set_num_threads(1)
            de.apply_changes(served, days / "1.changes")
            os._exit(0)
        finally:
            os._exit(1)
    status, waited = os.waitpid(child, 0)[1], threads[2].is_alive()
    leave.set()
    for thread in threads:
        thread.join()
    assert status == 0 and waited
    same(served.state_dict(), copy_of(days, 1).state_dict())


def rows_by_id(source, table):
    chunks = de.iter_rows(source, table)
    return {i: row for ids, rows in chunks for i, row in zip(ids.tolist(), rows.tolist(), strict=True)}


def test_the_report_counts_what_changed(days):
    served = copy_of(days, 0)
    for day in 1, 2:
        report = de.apply_changes(served, days / f"{day}.changes")
        assert report[:2] == (de.version_of(days / str(day - 1)), de.version_of(days / str(day)))
        assert report.dense == ["top.weight", "top.bias"]
        for table in KEYS:
            old, new = (rows_by_id(days / str(each), table) for each in (day - 1, day))
            changed = sum(old[i] != new[i] for i in old.keys() & new.keys())
            assert report.tables[table] == (changed, len(new.keys() - old), len(old.keys() - new))
    assert report.tables["item"].added == 20 and report.tables["user"].removed


def test_a_version_names_the_checkpoint_wherever_it_is_held(days, tmp_path):
    served, names = copy_of(days, 0), [de.version_of(days / day) for day in "01"]
    assert de.version_of(served) == de.version_of(shutil.copytree(days / "0", tmp_path / "moved")) == names[0]
    de.apply_changes(torch.compile(served), days / "1.changes")
    holders = served, served.bags, nn.ModuleList([served]), de.shard_for_inference(served, ["cpu"])
    for source in *holders, days / "1.changes":
        assert de.version_of(source) == names[1] != names[0]
    served.load_state_dict(served.state_dict())
    for source in served, Net(), nn.ModuleList([copy_of(days, 0), copy_of(days, 1)]):
        assert de.version_of(source) is None
    torch.save({}, tmp_path / "other.pt")
    for name in "text", "text.onnx":
        (tmp_path / name).write_text("hello")
    for name in ".", "missing", "other.pt", "text", "text.onnx":
        with pytest.raises(de.CheckpointError):
            de.version_of(tmp_path / name)


def test_the_whole_loop_works_on_urls(days, store):
    for day in "01":
        de.load(days / day, model := de.shard(Net()))
        de.save(f"{store}/{day}", model)
    de.save_changes(f"{store}/changes", f"{store}/1", since=f"{store}/0")
    keep = de.keep_masks(Net(), {"item": 0.5}, checkpoint=f"{store}/0")
    served, batch = de.quantize(Net(), keep=keep, checkpoint=f"{store}/0"), everything(50)
    assert de.apply_changes(served, f"{store}/changes").since == de.version_of(f"{store}/0")
    same(served(batch), copy_of(days, 1, keep=keep)(batch))
    de.export(served.bags, (batch,), f"{store}/model.pt2", portable=False)
    assert {de.version_of(f"{store}/{name}") for name in ("1", "changes", "model.pt2")} == {
        de.version_of(served)
    }
    with fsspec.open(f"{store}/model.pt2") as file:
        program = torch.export.load(io.BytesIO(file.read()))
    same(program.module()((batch.values(), batch.lengths())), served(batch)[0])


def test_a_compiled_copy_sees_the_changes(days):
    served, batch = copy_of(days, 0), everything(50)
    compiled = torch.compile(served.bags, backend="eager", fullgraph=True)
    compiled(batch)
    de.apply_changes(served, days / "1.changes")
    same(compiled(batch).values(), copy_of(days, 1)(batch)[0])


@pytest.mark.parametrize("remap", ["array", "hash"])
def test_a_pruned_table_keeps_its_mask_and_cannot_grow(remap, days):
    options = {"keep": {"item": torch.arange(50) % 3 > 0}, "remap": remap}
    de.apply_changes(served := copy_of(days, 0, **options), days / "1.changes")
    same(served.state_dict(), copy_of(days, 1, **options).state_dict())
    refused(served, days / "2.changes", "'item' has grown to 70 rows")


def refused(served, path, match, error=de.CheckpointError):
    before = copy.deepcopy(served.state_dict())
    with pytest.raises(error, match=match):
        de.apply_changes(served, path)
    same(served.state_dict(), before)


def test_what_does_not_follow_is_refused_and_changes_nothing(days, tmp_path):
    served = copy_of(days, 0)
    refused(served, days / "2.changes", "since 1 .* another checkpoint")
    refused(served, days / "1", "is a folder")
    refused(served, days / "none", "is missing")
    refused(served, next((days / "0").rglob("*.safetensors")), "not a file that distembed.save_changes wrote")
    refused(served.bags, days / "1.changes", "the whole copy")
    served.top, top = nn.Linear(17, 4), served.top
    refused(served, days / "1.changes", "does not suit the model")
    served.top = top
    de.apply_changes(served, days / "1.changes")
    refused(served, days / "1.changes", "already has the changes")
    served.load_state_dict(served.state_dict())
    refused(served, days / "2.changes", "no other state loaded")
    with pytest.raises(de.CheckpointError, match="quantise the later checkpoint instead"):
        de.save_changes(tmp_path / "back", days / "1", since=days / "2")
    assert not list(tmp_path.iterdir())


def test_damage_is_found_wherever_it_is(days, tmp_path):
    served, data, path = copy_of(days, 0), (days / "1.changes").read_bytes(), tmp_path / "changes"
    for at in range(0, len(data), 7):
        path.write_bytes(
            data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :] if at % 5 else data[:at]
        )
        with pytest.raises(de.CheckpointError):
            de.apply_changes(served, path)
    same(served.state_dict(), copy_of(days, 0).state_dict())


def test_a_row_that_cannot_be_quantised_changes_nothing(days, tmp_path):
    de.load(since := shutil.copytree(days / "0", tmp_path / "0"), model := de.shard(Net()))
    de.write_rows(model, "item", [1], torch.ones(1, 6))
    de.write_rows(model, "tag", [3], torch.full((1, 5), 1e30))
    de.save(tmp_path / "1", model, since=since)
    de.save_changes(tmp_path / "changes", tmp_path / "1", since=since)
    refused(copy_of(days, 0), tmp_path / "changes", "'tag': row 3", ValueError)


def test_threads_get_the_old_or_the_new_values_for_a_whole_call(days):
    served, batch, results = copy_of(days, 0), everything(50), []
    expected = [copy_of(days, day)(batch) for day in range(len(DAYS))]
    served.history.register_forward_pre_hook(lambda *_: time.sleep(0.002))
    stop, interval = threading.Event(), sys.getswitchinterval()

    def serve():
        while not stop.is_set():
            results.append(served(batch))

    threads = [threading.Thread(target=serve) for _ in range(3)]
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for day in range(1, len(DAYS)):
            de.apply_changes(served, days / f"{day}.changes")
            seen = len(results)
            while len(results) < seen + 4 and all(map(threading.Thread.is_alive, threads)):
                time.sleep(0.001)
    finally:
        stop.set()
        sys.setswitchinterval(interval)
    for thread in threads:
        thread.join()
    found = [[all(map(torch.equal, result, each)) for each in expected].index(True) for result in results]
    assert set(found) >= {1, 2, 3, 4}


def test_a_call_that_waits_for_another_threads_call_does_not_stop_a_change(days):
    served, batch, inside = copy_of(days, 0), everything(50), threading.Event()

    def look_up_in_a_thread(*_):
        inside.set()
        time.sleep(0.1)
        (helper := threading.Thread(target=served.bags, args=[batch])).start()
        helper.join()

    served.top.register_forward_pre_hook(look_up_in_a_thread)
    (thread := threading.Thread(target=served, args=[batch])).start()
    inside.wait()
    de.apply_changes(served, days / "1.changes")
    thread.join()
    same(served.state_dict(), copy_of(days, 1).state_dict())
