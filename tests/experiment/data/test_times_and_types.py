"""Dates in any spelling, numbers past float64, and the Parquet types that hold ids."""

import io
import random
import shlex
import uuid
from datetime import datetime, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distembed.experiment import Predictor
from distembed.experiment.data import DataConfig, DataError, open_data
from tests.experiment.runs import train
from tests.support.datafiles import everything, opened, samples, write

MOMENTS = [datetime(2023, 12, 20, 0, 7) + timedelta(hours=29 * n, minutes=n) for n in range(50)]


def held_out_by_time(folder, texts, **keys):
    """`texts` are in order of time, and are saved in two shuffled files. Returns each split's positions."""
    rows = [(at, text, at % 2) for at, text in enumerate(texts)]
    random.Random(0).shuffle(rows)
    write(folder / "a.csv", [("row", "at", "y"), *rows[:1]])
    write(folder / "b.csv", [("row", "at", "y"), *rows[1:]])
    data = opened(folder, label="y", sparse=[], dynamic=["row"], split="time", time="at", **keys)
    return [sorted(row[1][0][0] for row in samples(data.batches(split, 64))) for split in data.rows]


IN_ORDER = [[*range(36)], [*range(36, 40)], [*range(40, 50)]]


@pytest.mark.parametrize(
    "pattern",
    [
        "%Y/%-m/%-d %-H:%M",
        "%d-%m-%Y",
        "%-d %b %Y",
        "%-m/%-d/%Y %-I:%M %p",
        "%d.%m.%Y %H:%M:%S",
        "%B %-d, %Y",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%d/%b/%Y:%H:%M:%S +0100",
        "%Y.%m.%d",
        "%Y-%m-%dT%H:%M:%S.%fZ",
    ],
)
def test_dates_with_one_reading_are_ordered(tmp_path, pattern):
    assert held_out_by_time(tmp_path, [moment.strftime(pattern) for moment in MOMENTS]) == IN_ORDER


@pytest.mark.parametrize("pattern", ["%d/%m/%Y", "%d.%m.%y %H:%M:%S", "%-d-%-m-%Y %I:%M %p"])
def test_dates_with_two_readings_get_advice_that_works(tmp_path, pattern):
    texts = [datetime(2024, 1 + n // 10, 1 + n % 10, n % 24).strftime(pattern) for n in range(50)]
    with pytest.raises(DataError, match=r"column 'at': .* may be .* or ") as refusal:
        held_out_by_time(tmp_path, texts)
    (setting,) = shlex.split(str(refusal.value).partition("as in ")[2])
    assert (
        held_out_by_time(tmp_path, texts, time_format=setting.removeprefix("data.time_format=")) == IN_ORDER
    )


@pytest.mark.parametrize(
    ("last", "keys", "message"),
    [
        ("02/13/2024", {}, "the day first and others with the month first"),
        ("31/02/2024", {}, "'31/02/2024' is not a date"),
        ("01/03/2024 9:00 EST", {}, "data.time_format"),
        ("1 March", {"time_format": "%d/%m/%Y"}, "does not match data.time_format"),
    ],
)
def test_a_bad_date_is_named(tmp_path, last, keys, message):
    with pytest.raises(DataError, match=message):
        held_out_by_time(tmp_path, [*(moment.strftime("%d/%m/%Y") for moment in MOMENTS), last], **keys)


@pytest.mark.parametrize(
    "spell",
    [
        lambda n: 1_700_000_000_000_000_000 + n,
        lambda n: f"1700000000.{n:09}",
        lambda n: f"2024-01-05 08:26:00.{n:09}",
        lambda n: 10**25 + n,
    ],
)
def test_times_that_float64_would_merge_are_ordered(tmp_path, spell):
    assert held_out_by_time(tmp_path, [spell(n) for n in range(50)]) == IN_ORDER


def packed(n):
    return (n * 256 if n % 2 else n // 2 + 1).to_bytes(8, "little")


ID_TYPES = {
    "uuid": lambda ids: pa.array([uuid.UUID(int=n << 100).bytes for n in ids], pa.binary(16)).cast(pa.uuid()),
    "digest": lambda ids: pa.array([bytes([255, n]) for n in ids]),
    "packed": lambda ids: pa.array(map(packed, ids), pa.binary(8)),
    "float16": lambda ids: pa.array(np.array(ids, np.float16)),
    "decimal": lambda ids: pa.array([Decimal(10**20 + n) for n in ids], pa.decimal128(25, 2)),
    "duration": lambda ids: pa.array(ids, pa.duration("s")),
    "time": lambda ids: pa.array(ids, pa.time32("ms")),
    "view": lambda ids: pa.array([f"u{n}" for n in ids], pa.string_view()),
    "listed digests": lambda ids: pa.array([[bytes([255, n])] for n in ids]),
}


@pytest.mark.parametrize("kind", ID_TYPES)
def test_distinct_parquet_values_are_distinct_ids(tmp_path, kind):
    ids = [n % 7 for n in range(70)]
    pq.write_table(pa.table({"id": ID_TYPES[kind](ids), "n": ids, "y": [0, 1] * 35}), tmp_path / "log")
    pairs = {
        row[1] for row in everything(opened(tmp_path / "log", label="y", sparse=["id", "n"]))[1]["train"]
    }
    assert len(pairs) == len({pair[0] for pair in pairs}) == 7


@pytest.mark.parametrize("delimiter", [" ", "\t", ","])
def test_what_savetxt_writes_with_a_header_is_read(tmp_path, delimiter):
    rows, names, text = [(n % 9, n % 7, n % 2) for n in range(60)], ["user", "item", "y"], io.StringIO()
    np.savetxt(text, rows, delimiter=delimiter, header=delimiter.join(names))
    keys = {"label": "y", "sparse": ["user", "item"]}
    expected = everything(opened(write(tmp_path / "clean.csv", [names, *rows]), **keys))
    saved = write(tmp_path / "log.txt", text.getvalue())
    if delimiter == " ":
        with pytest.raises(DataError, match=r"split by spaces; set 'data\.separator= '"):
            opened(saved, **keys)
        assert everything(opened(saved, **keys, separator=" ")) == expected
        keys["separator"] = "whitespace"
    assert everything(opened(saved, **keys)) == expected


@pytest.mark.parametrize(
    ("kind", "keys"), [("binary", {}), ("regression", {}), ("binary", {"weight": "y", "label": "z"})]
)
def test_an_infinite_label_or_weight_is_not_to_be_left_empty(tmp_path, kind, keys):
    log = write(tmp_path / "log.csv", [("user", "y", "z"), *[("a", 0, 0), ("b", 1, 1)] * 9, ("a", "inf", 0)])
    with pytest.raises(
        DataError, match=r"line 20, column 'y': 'inf' is infinite.*; fix it or remove the row"
    ):
        open_data(DataConfig(**{"path": str(log), "label": "y", "sparse": ["user"], **keys}), 0, kind=kind)


def test_labels_far_from_zero_stay_exact(tmp_path):
    def regression(labels):
        log = write(tmp_path / "log.csv", [("user", "y"), *((n % 5, y) for n, y in enumerate(labels))])
        return open_data(DataConfig(path=str(log), label="y", sparse=["user"]), 0, kind="regression")

    labels = [1_700_000_000 + n for n in range(50)]
    assert sorted(row[2] for rows in everything(regression(labels))[1].values() for row in rows) == labels
    with pytest.raises(DataError, match="subtract a constant"):
        regression([10**18 + 256 * n for n in range(50)])


def test_the_reported_error_of_large_labels_is_that_of_the_predictions(tmp_path):
    rows = [(n % 9, 1_700_000_000 + 200 * (n % 9) + n % 40) for n in range(400)]
    log, test = (
        write(tmp_path / name, [("user", "y"), *part])
        for name, part in [("a", rows[:300]), ("b", rows[300:])]
    )
    data = f"data={{path: {log}, eval_path: {test}, label: y, sparse: [user]}}"
    reported = train(None, "task=regression", data, "train.max_steps=30", f"output={tmp_path / 'run'}")["mae"]
    predictions = Predictor(tmp_path / "run").predict([{"user": user} for user, _ in rows[300:]])[
        "prediction"
    ]
    errors = [
        abs(found - label) for found, (_, label) in zip(predictions.to_pylist(), rows[300:], strict=True)
    ]
    assert reported == pytest.approx(np.mean(errors), abs=0.01)
    assert (
        len({found % 128 for found in predictions.to_pylist()}) > 1
    )  # float32 has only multiples of 128 there
