import random
import re
import shlex
import shutil
import time
from contextlib import ExitStack

import pytest
from filelock import FileLock

import distembed as de
from distembed.experiment.errors import ConfigError
from distembed.experiment.training.run_folder import RunFolder
from tests.experiment.runs import SMALL, assert_same_run, free_port, python, summary, train

SCHEDULE = "optimizer={warmup_steps: 5, decay: cosine}"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_run_in_pieces_equals_an_unbroken_one(tmp_path, asynchronous):
    train(None, *SMALL, SCHEDULE, f"output={tmp_path / 'whole'}")
    pieces = [*SMALL, SCHEDULE, f"checkpoint.asynchronous={asynchronous}", f"output={tmp_path / 'pieces'}"]
    for stop in (1, 4, 10, 13, 20, 20):  # inside the warm-up, at an epoch's end, and after the end
        assert train(None, *pieces, "resume=true", f"train.max_steps={stop}")["steps"] == stop
    assert_same_run(tmp_path / "pieces", tmp_path / "whole")


def test_a_run_goes_on_at_other_world_sizes_and_plans(ranks, small_run, tmp_path):
    ranks(2, train, *SMALL, "train.max_steps=7", "sharding.kinds.*=row_wise", f"output={tmp_path}")
    ranks(3, train, f"resume={tmp_path}", "train.max_steps=14", "sharding.kinds.*=column_wise")
    train(None, f"resume={tmp_path}", "train.max_steps=null")
    assert_same_run(tmp_path, small_run, tolerance=1e-5)


def test_resuming_into_another_folder_leaves_the_first_alone(small_run, tmp_path):
    train(None, *SMALL, "train.epochs=1", f"output={tmp_path / 'first'}")
    before = contents(tmp_path / "first")
    train(None, f"resume={tmp_path / 'first'}", "train.epochs=2", f"output={tmp_path / 'second'}")
    assert contents(tmp_path / "first") == before
    assert_same_run(tmp_path / "second", small_run)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_the_newest_checkpoints_and_the_best_are_kept(tmp_path, asynchronous):
    saving = f"checkpoint={{every: 4, keep: 3, asynchronous: {asynchronous}}}"
    result = train(None, *SMALL, saving, "train.epochs=4", "optimizer.tables.lr=3", f"output={tmp_path}")
    assert result["best_step"] < 32
    kept = {f"step-{step}" for step in (result["best_step"], 32, 36, 40)}
    assert {path.name for path in (tmp_path / "checkpoints").iterdir()} == kept


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("resume=false", "already holds a run; add resume=true"),
        ("seed=1", "with seed=1: it ran with 0"),
        ("train.batch_size=81", "train.batch_size=81: it ran with 80"),
        ("model.top=[3]", "model.top=[3]"),
        ("data.generated.samples=1002", "data.generated.samples=1002"),
        ("optimizer.dense.options.eps=0.1", "optimizer.dense.options.eps=0.1"),
    ],
)
def test_a_run_is_not_overwritten_or_resumed_as_something_else(small_run, override, message):
    before = contents(small_run)
    with pytest.raises(ConfigError, match=re.escape(message)):
        train(None, *SMALL, f"output={small_run}", "resume=true", override)
    assert contents(small_run) == before


@pytest.mark.parametrize("recorded", [True, False], ids=["with a fingerprint", "from before fingerprints"])
def test_a_run_resumes_on_its_own_rows_only(tmp_path, recorded, capsys):
    log, run = "user,y\n" + "".join(f"u{row % 7},{row % 2}\n" for row in range(100)), tmp_path / "run"
    for name, text in {
        "monday.csv": log,
        "moved.tsv": log.replace(",", "\t"),
        "other ids.csv": log.replace("\nu", "\nv"),
        "one label.csv": log.replace("u3,0", "u3,1", 1),
    }.items():
        (tmp_path / name).write_text(text)
    start = "data.label=y", "train={max_steps: 1, device: cpu}", f"output={run}"
    train(None, f"data.path={tmp_path / 'monday.csv'}", *start)
    if not recorded:
        (run / "encoder/rows.sha256").unlink()
    before = contents(run)
    for name in ("one label.csv", "other ids.csv"):
        with pytest.raises(ConfigError, match="holds other rows than the run was trained on") as refusal:
            train(None, f"resume={run}", f"data.path={tmp_path / name}")
    assert contents(run) == before
    advice = shlex.split(str(refusal.value).partition("distembed train ")[2])
    assert train(None, *advice, f"output={tmp_path / 'new'}")["steps"] == 1
    assert (
        train(None, f"resume={run}", f"data.path={tmp_path / 'moved.tsv'}", "train.max_steps=2")["steps"] == 2
    )

    (tmp_path / "moved.tsv").write_text(log.replace("\nu", "\nv"))
    if recorded:
        with pytest.raises(ConfigError, match="holds other rows"):
            train(None, f"resume={run}")
    else:
        train(None, f"resume={run}")
        assert "only the number of rows is compared" in "".join(capsys.readouterr())


@pytest.mark.parametrize("resume", [False, True])
def test_a_folder_that_is_no_run_keeps_its_files(tmp_path, resume):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(ConfigError, match=r"would overwrite its config\.yaml"):
        train(None, *SMALL, f"output={tmp_path}", f"resume={resume}")
    assert contents(tmp_path) == {tmp_path / "config.yaml": b"mine"}


def test_an_export_is_set_aside_once_it_is_not_of_the_best_step(tmp_path):
    train(None, *SMALL, "train.max_steps=3", f"output={tmp_path}")
    (tmp_path / "model.pt2").write_text("of step 3")
    train(None, f"resume={tmp_path}")
    assert (tmp_path / "model.pt2").exists()
    assert train(None, f"resume={tmp_path}", "train.max_steps=10")["best_step"] == 10
    assert {path.name: path.read_text() for path in tmp_path.glob("*.pt2")} == {
        "model-step-3.pt2": "of step 3"
    }


def test_two_jobs_cannot_share_a_folder(tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(ConfigError, match="another job is training"):
        train(None, *SMALL, f"output={tmp_path}", "resume=true")


def test_a_damaged_checkpoint_is_reported_and_the_one_before_it_serves(small_run, tmp_path):
    run = shutil.copytree(small_run, tmp_path / "run")
    largest = max((run / "checkpoints/step-20").rglob("*.*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-9])
    with pytest.raises(de.CheckpointError, match=r"to resume from step 10, remove .*step-20"):
        train(None, f"resume={run}")
    shutil.rmtree(run / "checkpoints/step-20")
    train(None, f"resume={run}")
    assert_same_run(run, small_run)


def saving(run):
    """Whether a checkpoint is being written or removed."""
    return any(not re.fullmatch(r"step-\d+", path.name) for path in run.glob("checkpoints/*"))


@pytest.mark.parametrize(
    ("kills", "world", "asynchronous"),
    [
        (2, 1, False),
        pytest.param(20, 1, True, marks=pytest.mark.slow),
        pytest.param(20, 2, False, marks=pytest.mark.slow),
    ],
)
def test_every_kill_resumes_to_the_unbroken_result(ranks, tmp_path, kills, world, asynchronous):
    steps = f"train={{epochs: {kills + 2}, patience: null}}"
    settings = [
        *SMALL,
        SCHEDULE,
        steps,
        "data.validation_fraction=0",
        f"checkpoint.asynchronous={asynchronous}",
    ]

    def to_the_end(folder):
        arguments = *settings, "resume=true", f"output={folder}"
        return ranks(world, train, *arguments) if world > 1 else train(None, *arguments)

    to_the_end(tmp_path / "whole")
    run, chance, during_saves = tmp_path / "killed", random.Random(0), 0
    command = "-m", "distembed", "train", *settings, "checkpoint.every=2", "resume=true", f"output={run}"
    for kill in range(kills):
        before = RunFolder(run).saved_steps()[-1:]
        meeting = {"WORLD_SIZE": str(world), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        with ExitStack() as stack:
            processes = [stack.enter_context(python(*command, RANK=str(r), **meeting)) for r in range(world)]
            # Every other kill waits for a save to begin; the rest fall anywhere.
            while RunFolder(run).saved_steps()[-1:] <= before or (kill % 2 == 0 and not saving(run)):
                assert processes[0].poll() is None, processes[0].stdout.read()
                time.sleep(0.0005)
            time.sleep(chance.uniform(0, 0.04 if kill % 2 else 0.001))
            for process in chance.sample(processes, world):
                process.kill()
                process.wait()
        during_saves += saving(run)
        copy = shutil.copytree(run, tmp_path / f"copy-{kill}")
        assert not (copy / "summary.json").exists()
        to_the_end(copy)
        assert_same_run(copy, tmp_path / "whole")
        assert (
            summary(copy)["counters"]["ids_looked_up"]
            < summary(tmp_path / "whole")["counters"]["ids_looked_up"]
        )
        assert not saving(copy)
    print(f"{during_saves} of {kills} kills fell in a save")
    assert during_saves >= kills // 10


def test_a_resumed_run_may_name_its_files_encoding(tmp_path):
    (log := tmp_path / "log.csv").write_text("user,y\n" + "é,0\nü,1\n" * 20, "cp1252")
    train(None, f"data.path={log}", "data.label=y", "train.max_steps=1", f"output={tmp_path / 'run'}")
    resumed = f"resume={tmp_path / 'run'}", "train.max_steps=2"
    assert train(None, *resumed, "data.encoding=cp1252")["steps"] == 2
    with pytest.raises(ConfigError, match="other rows"):
        train(None, *resumed, "data.encoding=cp1251")
