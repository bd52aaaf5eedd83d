"""A job on a cluster: object stores, shared preparation, SIGTERM, saves by time, and what is logged."""

import json
import os
import signal
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import tests.support.object_store  # noqa: F401
from distembed import files
from distembed.experiment.data import DataConfig, DataError, open_data, parallel, staging
from distembed.experiment.data.reading import lines
from distembed.experiment.errors import ConfigError
from distembed.experiment.locations import copy_folder
from distembed.experiment.tasks import Binary
from distembed.experiment.training.checkpoints import Checkpoints
from distembed.experiment.training.run_folder import RunFolder
from distembed.job import Job
from tests.experiment.runs import (
    CPU,
    SMALL,
    assert_same_run,
    distembed,
    finish,
    metrics,
    python,
    summary,
    train,
)
from tests.support.datafiles import everything, write

STREAMED = (
    "data={label: y, sparse: [item], dynamic: [user], dense: [price], stream: true, hash_rows: 200}",
    "train={batch_size: 50, epochs: 2, log_every: 4, eval_every: 10, device: cpu}",
)


def write_log(folder, parts=4, rows=200):
    folder.mkdir(parents=True)
    for part in range(parts):
        draw = np.random.default_rng(part)
        user, item = draw.integers(40, size=rows), draw.integers(20, size=rows)
        clicked = (item % 2 == 0) ^ (draw.random(rows) < 0.2)
        table = pa.table({"user": user, "item": item, "price": draw.random(rows), "y": clicked})
        pq.write_table(table, folder / f"part-{part}.parquet", row_group_size=rows // 3)
    return folder


@pytest.fixture(scope="module")
def streamed_run(tmp_path_factory):
    log = write_log(tmp_path_factory.mktemp("streamed") / "log")
    train(None, *STREAMED, f"data.path={log}", f"output={log.parent / 'run'}")
    return log, log.parent / "run"


@contextmanager
def at_call(method, number, action):
    """Does `action` in this many-th call of a method of the task."""
    plain, calls = getattr(Binary, method), iter(range(1, 10**6))

    def counting(*arguments):
        if next(calls) == number:
            action()
        return plain(*arguments)

    with mock.patch.object(Binary, method, counting):
        yield


def terminated(group, method, number, *arguments):
    """Only the last rank gets the signal. Returns the exit status."""

    def send():
        if group is None or group.rank() == group.size() - 1:
            os.kill(os.getpid(), signal.SIGTERM)

    handler = signal.getsignal(signal.SIGTERM)
    with at_call(method, number, send), pytest.raises(SystemExit) as ended:
        train(group, *arguments)
    assert signal.getsignal(signal.SIGTERM) == handler
    return ended.value.code


@pytest.mark.parametrize("asynchronous", [False, True])
def test_sigterm_saves_the_step_and_cuts_a_validation_short(small_run, tmp_path, asynchronous):
    settings = *SMALL, f"checkpoint.asynchronous={asynchronous}", f"output={tmp_path}", "resume=true"
    # In step 4; in the validation of step 10; in step 20, which is the last; and in the test.
    for method, number, step in ("loss", 4, 4), ("evaluate", 1, 10), ("loss", 10, 20), ("evaluate", 2, 20):
        assert terminated(None, method, number, *settings) == 143
        assert RunFolder(tmp_path).saved_steps()[-1] == step and not (tmp_path / "summary.json").exists()
    train(None, *settings)
    assert_same_run(tmp_path, small_run)


def test_a_save_may_fall_due_in_the_validation_that_a_resume_begins_with(small_run, tmp_path):
    terminated(None, "evaluate", 1, *SMALL, f"output={tmp_path}")
    assert saved_steps(None, f"resume={tmp_path}", "checkpoint.every_minutes=1e-9")[0] == 11
    assert_same_run(tmp_path, small_run)


def train_in_store(group, *arguments):
    """A rank that calls this imports this module, and with it the store's driver."""
    train(group, *arguments)


def test_a_stream_in_a_store_is_preempted_on_two_ranks_and_ends_on_three(
    ranks, streamed_run, store, tmp_path
):
    log, unbroken = streamed_run
    copy_folder(log, files.locate(store) / "log")
    settings = *STREAMED, f"data.path={store}/log", f"output={store}/run", "resume=true"
    assert ranks(2, terminated, "loss", 13, *settings) == [143, 143]
    assert RunFolder.at(f"{store}/run").saved_steps() == [10, 14]
    ranks(3, train_in_store, *settings, f"data.path={store}/log/*.parquet")
    assert_same_run(tmp_path / "store/run", unbroken, tolerance=1e-5)


def saved_steps(group, *arguments):
    steps, save = [], Checkpoints.save
    with mock.patch.object(Checkpoints, "save", lambda self, at: (steps.append(at.step), save(self, at))):
        train(group, *arguments)
    return steps


def test_saves_by_the_clock_fall_on_the_same_steps_and_change_nothing(ranks, small_run, tmp_path):
    first, second = ranks(2, saved_steps, *SMALL, "checkpoint.every_minutes=1e-9", f"output={tmp_path}")
    assert first == second and {10, 20} < {*first} and max(np.diff(first)) <= 3
    assert_same_run(tmp_path, small_run, tolerance=1e-5)


def error_after_a_change(group, path, *arguments):
    def change():
        if group.rank() == 0:
            Path(path).write_bytes(Path(path).read_bytes()[:-1])
        torch.distributed.barrier(group)

    with at_call("loss", 11, change), pytest.raises(DataError) as refusal:
        train(group, *arguments)
    return str(refusal.value)


@pytest.mark.parametrize("prefetch", [True, False])
def test_a_file_that_changes_stops_every_rank_and_spoils_no_checkpoint(
    ranks, streamed_run, tmp_path, prefetch
):
    log, run = write_log(tmp_path / "log"), tmp_path / "run"
    whole = (path := log / "part-3.parquet").read_bytes()
    settings = *STREAMED, f"train.prefetch={prefetch}", f"data.path={log}", f"output={run}"
    for message in ranks(3, error_after_a_change, str(path), *settings):
        assert message.startswith(f"{path}: changed during the run")
    path.write_bytes(whole)
    train(None, f"resume={run}")
    assert_same_run(run, streamed_run[1], tolerance=1e-5)


def test_a_streamed_run_does_not_resume_on_other_files(streamed_run, tmp_path):
    other = write_log(tmp_path / "log", parts=5)
    with pytest.raises(ConfigError, match="holds other rows"):
        train(None, f"resume={streamed_run[1]}", f"data.path={other}")


def prepared(group, folder, config):
    """Each rank has a disk of its own. The last one takes longer than the job's timeout."""
    parsed, read_file, own_disk = [], staging.read_file, Path(folder, f"disk-{group.rank()}")
    own_disk.mkdir(exist_ok=True)

    def slow_read(file, *arguments):
        time.sleep(1.2 if group.rank() == 2 and not parsed else 0)
        parsed.append(file.path.name)
        return read_file(file, *arguments)

    def read_next_piece(place):
        return plain_take(place and (*place[:2], Path(folder, "out of reach", "copy")))

    plain_take = parallel._read_next_piece
    read_next_piece.__module__, read_next_piece.__qualname__ = parallel.__name__, "_read_next_piece"
    with (
        mock.patch.object(tempfile, "tempdir", str(own_disk)),
        mock.patch.object(staging, "read_file", slow_read),
        mock.patch.object(lines, "BLOCK_BYTES", 600),
        mock.patch.multiple(parallel, _read_next_piece=read_next_piece, _PIECE_BYTES=2000),
    ):
        try:
            data = open_data(config, 0, job=Job(CPU, group, timeout=0.9))
        except DataError as error:
            return str(error)
        return parsed, everything(data), data.notes


def test_ranks_share_the_preparation_and_wait_for_the_slowest(ranks, tmp_path):
    for part in range(7):
        rows = [(f"u{n * part % 13}", f"{n + 1}/2/2024", n % 2) for n in range(12 + 16 * (part == 5))] * 4
        write(tmp_path / f"log/{part}.csv", [("user", "day", "y"), *rows, ()])
    config = DataConfig(path=str(tmp_path / "log"), label="y", split="time", time="day")
    alone, of_ranks = open_data(config, 0), ranks(3, prepared, tmp_path, config)
    assert [parsed for parsed, _, _ in of_ranks] == [
        [f"{n}.csv" for n in each] for each in ("014", "25", "36")
    ]
    assert all(found[1:] == (everything(alone), alone.notes) for found in of_ranks)

    write(tmp_path / "log/2.csv", "user,day,y\na,1/2/2024\n")
    assert all("2.csv, line 2" in message for message in ranks(2, prepared, tmp_path, config))


def test_a_run_in_a_store_holds_what_a_local_one_does(small_run, store, tmp_path, monkeypatch):
    monkeypatch.chdir(write_log(tmp_path / "work", parts=0))
    watched = "train={tensorboard: true, profile: 2}"
    train(None, *SMALL, watched, "train.max_steps=7", f"output={store}/run")
    files.write_bytes(f"{store}/run/checkpoints/step-9/data/0.safetensors", b"of a save that was killed")
    files.write_bytes(f"{store}/run/model.pt2", b"of step 7")
    train(None, f"resume={store}/run", "train={max_steps: null, profile: null}", "checkpoint.keep=1")
    run = tmp_path / "store/run"
    assert_same_run(run, small_run)
    kept = {"step-20", f"step-{summary(run)['best_step']}"}
    assert {*files.names_in(files.locate(f"{store}/run/checkpoints"))} == kept
    assert [path.name for path in run.glob("*.pt2")] == ["model-step-7.pt2"]
    assert len([*run.glob("tensorboard/events*")]) == 2 and not os.listdir()
    events = json.loads((run / "profile/step-4-rank-0.json").read_text())["traceEvents"]
    assert sorted(each["name"] for each in events if each["name"].startswith("step ")) == ["step 4", "step 5"]

    with pytest.raises(ConfigError, match="already holds a run"):
        train(None, f"{store}/run/config.yaml")
    train(None, f"resume={store}/run", f"output={store}/copy")
    assert_same_run(tmp_path / "store/copy", small_run)
    assert train(None, f"init_from={store}/run", "train.max_steps=1", f"output={store}/next")["steps"] == 1


def test_prepared_data_may_lie_in_a_store(store, tmp_path):
    for day in 1, 2:
        write(tmp_path / f"store/day={day}/a.csv", [("user", "y"), *((n % 7, n % 2) for n in range(40))])
    write(tmp_path / "store/_SUCCESS", "")
    expected = everything(open_data(DataConfig(path=str(tmp_path / "store"), label="y"), 0))
    for path in store, f"{store}/", f"{store}/*/*.csv":
        assert everything(open_data(DataConfig(path=path, label="y"), 0)) == expected
    with pytest.raises(DataError, match="no such file or folder"):
        open_data(DataConfig(path=f"{store}/day", label="y"), 0)


def test_a_job_stops_once_another_has_taken_its_run_in_a_store(store):
    def take_over():
        with mock.patch("distembed.experiment.training.run_folder._JOB", "another"):
            RunFolder.at(store).claim(chose_batch_size=False)

    with at_call("loss", 12, take_over), pytest.raises(ConfigError, match="another job has resumed the run"):
        train(None, *SMALL, f"output={store}")
    assert RunFolder.at(store).saved_steps() == [10]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("output=nothing://bucket/run", "no driver for nothing://"),
        ("data.cache_dir=memory://a", "on this machine"),
    ],
)
def test_a_url_that_cannot_be_used_gets_one_line(tmp_path, monkeypatch, setting, message):
    monkeypatch.chdir(tmp_path)
    assert message in distembed("train", setting, status=1).stderr and not os.listdir()


def test_training_lines_show_speed_waiting_misses_and_evictions(small_run, tmp_path):
    assert {*metrics(small_run)[0]} == {
        "step",
        "epoch",
        "split",
        "loss",
        "lr",
        "samples_per_second",
        "data_wait",
    }
    crowded = "data={dynamic: [C3], table_rows: {C3: 20}}", "sharding.storage.C1.cache_rows=50"
    batches = Binary.batches

    def slow_batches(*arguments):
        for batch in batches(*arguments):
            time.sleep(0.02)
            yield batch

    with mock.patch.object(Binary, "batches", slow_batches):
        train(None, *SMALL, *crowded, "train={max_steps: 12, prefetch: false}", f"output={tmp_path}")
    logged = [line for line in metrics(tmp_path) if line["split"] == "train"]
    assert sum(line["evicted"] for line in logged) == summary(tmp_path)["counters"]["evicted"] > 0
    assert logged[0]["cache_hit_rate"] < logged[1]["cache_hit_rate"] <= 1
    for line in logged[:3]:  # each has three steps of 80 rows, and sleeps give lower bounds only
        assert line["data_wait"] * 240 / line["samples_per_second"] >= 0.06 and line["data_wait"] < 1


@pytest.mark.slow
@pytest.mark.parametrize("group_rows", [100_000, 5_000])
def test_a_stream_learns_movietweetings_as_prepared_rows_do(data_dir, tmp_path, group_rows):
    ratings = [
        line.split("::") for line in (data_dir / "movietweetings-100k/ratings.dat").read_text().split()
    ]
    table = pa.table(list(np.array(ratings, np.int64).T), ["user", "movie", "rating", "time"]).sort_by("time")
    pq.write_table(table, tmp_path / "ratings.parquet", row_group_size=group_rows)
    data = "data={label: rating, positive_from: 8, sparse: [], dynamic: [user, movie]}"
    aucs = [
        train(
            None,
            data,
            f"data.path={tmp_path / 'ratings.parquet'}",
            f"data.stream={stream}",
            f"output={tmp_path / stream}",
        )["auc"]
        for stream in ("false", "true")
    ]
    print(aucs)
    assert aucs[0] > 0.79 and abs(aucs[0] - aucs[1]) < 0.005


@pytest.mark.slow
def test_a_job_lives_in_s3_from_its_data_to_its_predictions(s3, tmp_path, monkeypatch):
    log, work = write_log(tmp_path / "log", parts=12, rows=24_000), write_log(tmp_path / "work", parts=0)
    settings = *STREAMED, "train={batch_size: 2048, epochs: 1, eval_every: 60}", "data.sample_rows=5000"
    # High rates and the kinks of ReLU would blow up the rounding in which world sizes differ.
    settings += (
        "optimizer={dense: {name: SGD, lr: 0.05}, tables: {lr: 0.02}}",
        "model.top=[]",
        "data.dense=[]",
    )
    train(None, *settings, f"data.path={log}", f"output={tmp_path / 'unbroken'}")
    copy_folder(log, files.locate(s3) / "log")
    monkeypatch.chdir(work)
    run = RunFolder.at(f"{s3}/run")
    command = (
        "-m",
        "distembed",
        "train",
        *settings,
        f"data.path={s3}/log",
        f"output={run.path}",
        "resume=true",
    )

    with python(*command, "--nproc=2", "checkpoint.every=20") as job:
        while not run.saved_steps():
            assert job.poll() is None, job.stdout.read()
            time.sleep(0.05)
        job.terminate()
        printed = finish(job, status=143)
    step = run.saved_steps()[-1]
    assert f"SIGTERM: saved step {step}" in printed and step < summary(tmp_path / "unbroken")["steps"]
    with python(*command, "--nproc=3") as job:
        assert f"resuming from step {step}" in finish(job)
    copy_folder(run.path, tmp_path / "resumed")
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken", tolerance=1e-4)

    scores = []
    for folder, file in (
        (run.path, f"{s3}/log/part-0.parquet"),
        (tmp_path / "unbroken", log / "part-0.parquet"),
    ):
        assert "AUC" in distembed("export", folder, "dtype=fp32", "portable=false").stdout
        scores.append(np.array(distembed("predict", folder, file).stdout.split()[1:], float))
    np.testing.assert_allclose(*scores, atol=1e-4)
    assert len(scores[0]) == 24_000 and files.exists(run.models[0]) and not os.listdir()
