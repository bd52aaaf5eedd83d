"""`init_from` holds out no row that an earlier run has trained on, and leaves fresh rows' splits alone."""

import random
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distembed.experiment.data import DataError, Encoder, open_data
from distembed.experiment.data.streaming import row_groups
from distembed.experiment.training.init_from import open_earlier_model
from distembed.experiment.training.resuming import config_for, recorded_config
from distembed.experiment.training.run_folder import RunFolder
from tests.experiment.runs import summary, train
from tests.support.datafiles import samples, write

HEADER = "event", "shop", "at", "y"
SETTINGS = "data={label: y, dynamic: [event], sparse: [shop]}", "train={max_steps: 1, device: cpu}"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, events):
    rows = [(event, f"s{event % 5}", event, event % 2) for event in events]
    if not name.endswith(".parquet"):
        return write(Path(name), [HEADER, *rows])
    Path(name).parent.mkdir(exist_ok=True)
    pq.write_table(pa.table(list(zip(*rows, strict=True)), HEADER), name, row_group_size=25)
    return name


def events_of(data):
    at = data.encoder.columns.index("event")
    return {split: [row[1][at][0] for row in samples(data.batches(split, 4096))] for split in data.rows}


def run(name, *settings):
    """Trains, and returns each split's events as a resumed run or an export would find them."""
    train(None, *settings, f"output={name}")
    folder = RunFolder(Path(name))
    config = recorded_config(folder)
    data = open_data(config.data, config.seed, Encoder.load(folder.encoder))
    assert data.fingerprint == (folder.encoder / "rows.sha256").read_text().strip()
    assert data.rows["test"] == summary(Path(name))["rows_eval"]
    return {split: set(events) for split, events in events_of(data).items()}


def assert_honest(now, *before):
    assert now["test"] and not (now["test"] | now["validation"]) & set().union(
        *(each["train"] for each in before)
    )


@pytest.mark.parametrize(
    ("name", "events", "settings"),
    [
        ("log.csv", range(330), []),
        ("slid.csv", range(200, 500), []),
        ("sorted.parquet", sorted(range(400), key=lambda event: event % 7), ["seed=3"]),
        ("part.csv", range(0, 300, 3), []),
        ("fewer features.csv", range(330), ["data.sparse=[]"]),
    ],
)
def test_rows_that_come_again_keep_their_splits(name, events, settings):
    monday = run("monday", *SETTINGS, f"data.path={save('log.csv', range(300))}")
    tuesday = run("tuesday", "init_from=monday", f"data.path={save(name, events)}", *settings)
    assert_honest(tuesday, monday)
    assert set().union(*tuesday.values()) == set(events)
    assert 0.1 < len(tuesday["test"]) / len(events) < 0.3


def test_the_whole_series_counts_and_a_time_split_moves_on():
    monday = run("monday", *SETTINGS, f"data.path={save('1.csv', range(300))}")
    by_time = "data={split: time, time: at}"
    tuesday = run("tuesday", "init_from=monday", by_time, f"data.path={save('2.csv', range(300, 600))}")
    shutil.rmtree("monday")
    later = run("wednesday", "init_from=tuesday", f"data.path={save('3.csv', range(900))}")
    assert later["train"] >= monday["test"] | tuesday["test"]
    mixed = run("thursday", "init_from=tuesday", "data={split: random, time: null}", "data.path=3.csv")
    assert_honest(mixed, monday, tuesday)


def test_a_run_without_a_record_has_its_rows_read_again():
    monday = run("monday", *SETTINGS, f"data.path={save('1.csv', range(300))}")
    shutil.rmtree("monday/encoder/history")
    assert_honest(run("tuesday", "init_from=monday", f"data.path={save('2.csv', range(330))}"), monday)


def test_trained_rows_at_eval_path_are_not_scored():
    monday = run("monday", *SETTINGS, f"data.path={save('1.csv', range(300))}")
    start = "init_from=monday", f"data.path={save('2.csv', range(300, 600))}"
    assert run("tuesday", *start, "data.eval_path=1.csv")["test"] == monday["test"] | monday["validation"]
    with pytest.raises(DataError, match=r"give later rows as data\.eval_path"):
        run("again", *start, f"data.eval_path={save('3.csv', monday['train'])}")


@pytest.mark.parametrize("values", [20, 600, 5000])
def test_fresh_rows_that_equal_earlier_ones_by_chance_count_as_new(values):
    draw = random.Random(values)
    save("1.csv", draw.choices(range(values), k=1000)), save("2.csv", draw.choices(range(values), k=1000))
    train(None, *SETTINGS, "data.path=1.csv", "output=monday")
    config = config_for(None, ["init_from=monday", "data.path=2.csv"])
    grown, alone = open_data(config.data, 0, earlier=open_earlier_model(config)), open_data(config.data, 0)
    assert events_of(grown)["test"] == events_of(alone)["test"]


@pytest.mark.parametrize("by_groups", [False, True])
def test_streamed_files_keep_their_splits_as_the_log_grows(monkeypatch, by_groups):
    if by_groups:
        monkeypatch.setattr(row_groups, "FEW_ROWS", 0)
    save("log/5.parquet", range(300))
    monday = run("monday", *SETTINGS, "data={path: log, stream: true, sample_rows: 100, hash_rows: 999}")
    save("log/1.parquet", range(300, 600))
    tuesday = run("tuesday", "init_from=monday", "data.path=log", "seed=1")
    assert_honest(tuesday, monday)
    assert tuesday["test"] > monday["test"] and tuesday["train"] > monday["train"]

    save("whole.parquet", range(700))
    for settings in (
        ["data.path=whole.parquet", "data.sample_rows=600"],
        ["data={path: whole.parquet, stream: false}"],
        ["data.path=log", "data.eval_path=log/5.parquet"],
        ["data.path=log", "data.stream=false"],
    ):
        with pytest.raises(DataError, match=r"trained on.*give later rows as data\.eval_path"):
            run("refused", "init_from=monday", *settings)


@pytest.mark.parametrize("streamed_before", [False, True])
def test_a_stream_is_not_tested_on_a_copy_of_trained_rows(streamed_before):
    save("1.parquet", range(300)), save("2.parquet", range(300, 600))
    save("copy.parquet", range(250, 0, -1)), save("later.parquet", range(600, 700))
    run("monday", *SETTINGS, f"data={{path: 1.parquet, stream: {streamed_before}, hash_rows: 999}}")
    tuesday = "init_from=monday", "data={path: 2.parquet, stream: true}"
    with pytest.raises(DataError, match=r"copy\.parquet holds rows.*trained on"):
        run("refused", *tuesday, "data.eval_path=copy.parquet")
    assert run("tuesday", *tuesday, "data.eval_path=later.parquet")["test"] == set(range(600, 700))
    save("chance.parquet", [*range(600, 700), 7])  # one equal row is no sign of a copy
    assert len(run("again", *tuesday, "data.eval_path=chance.parquet")["test"]) == 101
