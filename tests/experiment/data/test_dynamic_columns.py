"""`data.dynamic`: from raw values to 64-bit ids, and the size of their table."""

import json
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distembed.experiment.config.schema import GeneratedConfig
from distembed.experiment.data import DataConfig, DataError, Encoder, open_data
from distembed.experiment.data.features import DistinctIds, raw_ids
from tests.support.datafiles import as_csv, everything, opened, samples, write
from tests.test_manual import examples

MANUAL = {}
exec(examples(Path(__file__).parents[3] / "docs/data.md")[0], MANUAL)
dynamic_id = MANUAL["dynamic_id"]  # in plain Python


def fitted(folder, columns, **settings):
    """Trains on every row given, which are the test rows too."""
    rows = [[*row, at % 2] for at, row in enumerate(zip(*columns.values(), strict=True))]
    train, test = (write(folder / name, [[*columns, "y"], *rows]) for name in ("train.csv", "test.csv"))
    return opened(train, label="y", eval_path=str(test), validation_fraction=0.0, **settings)


def bags(batches):
    return [row[1] for row in samples(batches)]


def test_ids_follow_the_manuals_rule():
    rng = random.Random(0)
    edges = [edge + step for edge in (0, 2**31, 2**32, 2**53, 2**63, 10**19, 2**64) for step in (-1, 0, 1)]
    texts = [str(sign * edge) for edge in edges for sign in (1, -1)] + [
        "",
        "-0",
        "+7",
        "07",
        "7.5",
        "7\n",
        "\u0667",
    ]
    texts += ["".join(rng.choices("ab-7é語", k=size)) for size in range(40) for _ in range(5)]
    assert raw_ids(pa.array(texts)).tolist() == [dynamic_id(text) for text in texts]
    assert raw_ids(pa.array([str(-(2**63)), "-1", str(2**63 - 1)])).tolist() == [-(2**63), -1, 2**63 - 1]
    assert raw_ids(pa.array([], pa.string())).tolist() == []


@pytest.mark.parametrize(
    ("values", "spellings"),
    [
        (["7", "7.0", "007", "0.7e1", "7.50", "NA", "", "-0.0"], ["7", "7", "7", "7", "7.5", "", "", "0"]),
        ([str(2**63 - 1), f"{-(2**63)}.0", f"0{2**64}"], [str(2**63 - 1), str(-(2**63)), str(2**64)]),
        (["7", "7.0", "007", "NA", "", " a\xa0b ", "e\u0301"], ["7", "7.0", "007", "NA", "", "a b", "é"]),
    ],
)
def test_values_are_equal_where_a_vocabulary_takes_them_as_equal(tmp_path, values, spellings):
    data = fitted(tmp_path, {"a": values, "b": values}, sparse=["a", "b"], dynamic=["a"], min_count=1)
    rows = bags(data.batches("test", 3))
    assert [raw for (raw,), _ in rows] == [dynamic_id(text) for text in spellings]
    assert len(set(rows)) == len({raw for raw, _ in rows}) == len({row for _, row in rows})


def test_every_format_gives_the_same_ids(tmp_path):
    rows = [
        {"user": 2**62 + n % 9 if n % 5 else None, "tags": ["x", "é", "12"][: n % 4], "c": n % 3, "y": n % 2}
        for n in range(60)
    ]
    lines = [[row["user"], "|".join(row["tags"]), row["c"], row["y"]] for row in rows]
    write(tmp_path / "plain.csv", [["user", "tags", "c", "y"], *lines])
    write(
        tmp_path / "excel.csv", as_csv([["User", "Tags", "C", "Y"], *lines], delimiter=";").encode("cp1252")
    )
    write(tmp_path / "rows.jsonl", "\n".join(map(json.dumps, rows)))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    settings = {"label": "y", "sparse": ["c"], "multi_hot": {"tags": "|"}, "dynamic": ["user", "tags"]}
    first, *others = (opened(file, **settings) for file in sorted(tmp_path.iterdir()))
    assert all(everything(other) == everything(first) for other in others)

    expected = [(tuple(map(dynamic_id, row["tags"])), (row["user"] or dynamic_id(""),)) for row in rows]
    stored = [row[1:] for split in first.rows for row in bags(first.batches(split, 7))]
    assert sorted(stored) == sorted(expected)
    first.encoder.save(tmp_path / "encoder")
    assert [file.name for file in sorted((tmp_path / "encoder").iterdir())] == [
        "encoder.json",
        "vocabulary-0.parquet",
    ]
    read = Encoder.load(tmp_path / "encoder").read(tmp_path / "rows.parquet")
    assert [row[1:] for row in bags(read)] == expected


def test_the_capacity_follows_the_training_rows(tmp_path):
    path = write(
        tmp_path / "a.csv", [["user_id", "few", "y"], *([f"u{n}", n % 3, n % 2] for n in range(1000))]
    )
    data = opened(path, label="y", dynamic=["User ID", "few"])  # one that would be left out, if inferred
    assert [feature.rows for feature in data.encoder.features] == [2 * data.rows["train"], 128]
    assert not any("may not all keep" in note for note in data.notes)

    data = opened(path, label="y", sparse=["userId"], dynamic=["user_id"], table_rows={"userid": 900})
    assert [(each.name, each.mapping, each.rows) for each in data.encoder.features] == [
        ("userId", "dynamic", 900)
    ]
    assert any("may not all keep a row; they need 1,440" in note for note in data.notes)


@pytest.mark.parametrize(("count", "error"), [(0, 0), (65_535, 0), (300_000, 0.015)])
def test_distinct_ids_are_counted_in_fixed_memory(count, error):
    ids, counter = np.arange(count) << 32, DistinctIds()
    for part in (*np.array_split(ids, 3), ids[::2]):
        counter.add(part)
    assert counter.count == pytest.approx(count, rel=error)


def test_a_generated_log_keeps_its_rows():
    log = GeneratedConfig(samples=1000, rows=[10**6, 300, 50, 9], ids_per_sample=[2, 1, 1, 1])
    fixed = open_data(DataConfig(generated=log), 0)
    dynamic = open_data(DataConfig(generated=log, dynamic=["C1", "c2", "C3"], table_rows={"C3": 7}), 0)
    tables, rows = everything(dynamic)
    assert tables == [("C1", 2 * 2 * 720), ("C2", 600), ("C3", 7), ("C4", 9)]
    assert rows == everything(fixed)[1]
    assert dynamic.encoder.dynamic == ["C1", "C2", "C3"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dynamic": ["usr"]}, "no column 'usr'; did you mean 'user'"),
        ({"dynamic": ["y"]}, "data.dynamic holds the label"),
        ({"dynamic": ["user", "user"]}, "data.dynamic holds 'user' twice"),
        ({"dynamic": ["user"], "min_count": 3}, "data.min_count would be ignored.* set data.min_count=2"),
        ({"dynamic": ["user"], "max_vocabulary": 3}, "data.max_vocabulary would be ignored"),
        ({"dynamic": ["user"], "hash_rows": 3}, "data.hash_rows would be ignored"),
        ({"path": None, "label": None, "dynamic": ["user"]}, "columns are C1 to C6"),
        ({"path": None, "label": None, "dynamic": ["C1", "c1"]}, "holds 'C1' twice"),
        (
            {"path": None, "label": None, "dynamic": ["C1"], "table_rows": {"C2": 9}},
            "C2 is not in data.dynamic",
        ),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(tmp_path, settings, message):
    path = write(tmp_path / "a.csv", [["user", "y"], *([n % 7, n % 2] for n in range(40))])
    with pytest.raises(DataError, match=message):
        open_data(DataConfig(**{"path": str(path), "label": "y", **settings}), 0)
