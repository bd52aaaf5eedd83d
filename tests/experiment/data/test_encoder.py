import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch import nn

from distembed.experiment.data import DataError, Encoder
from distembed.experiment.data.hashing import hash_text
from distembed.experiment.data.reading import lines as line_reading
from distembed.experiment.errors import ConfigError
from tests.support.datafiles import decoded, everything, opened, samples, write


@pytest.fixture
def fitted(tmp_path):
    """`fitted(columns, **settings)` trains on every row given, in a file whose label is y."""

    def fit(columns, **settings):
        rows = [[*row, at % 2] for at, row in enumerate(zip(*columns.values(), strict=True))]
        train, test = (write(tmp_path / name, [[*columns, "y"], *rows]) for name in ("train.csv", "test.csv"))
        return opened(train, label="y", eval_path=str(test), validation_fraction=0.0, **settings)

    return fit


def ids(data):
    return [bags[0][0] for _, bags, _ in samples(data.batches("test", 4096))]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["7", "7.0", "007", "+7", "0.7e1", "7.5", "NA", "-0.0"], ["7"] * 5 + ["7.5", "", "0"]),
        (
            ["18446744073709551617", "18446744073709551616.0"],
            ["18446744073709551617", "18446744073709551616"],
        ),
        (["12345e10", "123450e9", "00000007", "7"], None),
        (["7", "7.0", "NA", "none", "Ab", "aB"], None),
        (["True", "TRUE", "false"], ["1", "1", "0"]),
    ],
)
def test_numbers_are_decided_per_column(fitted, values, expected):
    data = fitted({"a": values}, sparse=["a"], min_count=1)
    assert decoded(data.encoder, data.batches("test", 99)) == [[[value]] for value in expected or values]


def test_empty_rare_and_unseen_values_have_their_rows(fitted, tmp_path):
    data = fitted({"a": ["x", "x", "", "rare"]}, sparse=["a"])
    assert (ids(data), data.encoder.features[0].rows) == ([2, 2, 0, 1], 3)
    assert samples(data.encoder.read(write(tmp_path / "new.csv", "a\nnew\n")))[0][1] == ((1,),)


def plain_hash(text):
    golden = 0x9E3779B97F4A7C15

    def mix(key):
        key = (key + golden) % 2**64
        key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        key = (key ^ key >> 27) * 0x94D049BB133111EB % 2**64
        return key ^ key >> 31

    data = text.encode()
    words = [int.from_bytes(data[at : at + 8], "little") for at in range(0, max(len(data), 1), 8)]
    return mix(len(data) + sum(mix(word + at * golden) for at, word in enumerate(words)))


def test_the_hash_is_stable():
    texts = ["", "\0", "é" * 9, *("abcdefghijklmnopqrstuvwxyz"[:size] for size in range(26))]
    assert hash_text(pa.array(["skipped", *texts])[1:]).tolist() == list(map(plain_hash, texts))


@pytest.mark.parametrize("settings", [{"max_vocabulary": 99, "hash_rows": 50}, {"table_rows": {"a": 50}}])
def test_big_columns_are_hashed(fitted, settings, monkeypatch):
    monkeypatch.setattr(line_reading, "BLOCK_BYTES", 256)
    values = [f"v{at % 100}" for at in range(200)]
    data = fitted({"a": [*values, ""]}, sparse=["a"], **settings)
    assert data.encoder.features[0].rows == 50
    assert ids(data) == [*(2 + plain_hash(value) % 48 for value in values), 0]
    assert "hashed" in data.notes[0]


def test_a_given_size_that_fits_keeps_the_vocabulary(fitted):
    data = fitted({"a": [*range(100)] * 2}, sparse=["a"], table_rows={"a": 500}, max_vocabulary=100)
    assert (data.encoder.features[0].rows, {*ids(data)}) == (500, {*range(2, 102)})


def test_skewed_columns_are_scaled_by_their_logarithm(fitted):
    draws = np.random.default_rng(0).normal(size=500)
    columns = {
        "skewed": np.exp(3 * draws) - 1,
        "plain": draws,
        "time": 1.7e9 + draws.round(1),
        "same": [5] * 500,
    }
    data = fitted({"a": [1] * 500, **columns}, sparse=["a"], dense=[*columns])
    expected = np.array(
        [np.sign(skewed := columns["skewed"]) * np.log1p(abs(skewed)), draws, columns["time"] - 1.7e9]
    )
    expected = (expected.T - expected.mean(axis=1)) / expected.std(axis=1)
    np.testing.assert_allclose(
        next(data.batches("test", 500)).dense, np.c_[expected, np.zeros(500)], atol=1e-5
    )


@pytest.mark.parametrize("settings", [{}, {"split": "time", "time": "t"}], ids=["random", "time"])
def test_held_out_rows_do_not_reach_the_encoder(tmp_path, settings):
    def read(name, held_out):
        rows = [[f"u{i}", i, i * 0.1, i, i % 2] for i in range(200)]
        for i in held_out:
            rows[i][:3] = "leak", "leak", 1e9
        path = write(tmp_path / name, [["a", "b", "x", "t", "y"], *rows])
        return opened(path, label="y", sparse=["a", "b"], dense=["x"], min_count=1, **settings)

    data = read("first.csv", [])
    trained = {int(row[1][0]) for row in decoded(data.encoder, data.batches("train", 200))}
    assert len(trained) == 144
    assert {bags for _, bags, _ in samples(data.batches("test", 200))} == {((1,), (1,))}
    assert read("second.csv", {*range(200)} - trained).encoder.manifest() == data.encoder.manifest()


def test_the_random_split_is_exact_and_follows_the_seed(tmp_path):
    path = write(tmp_path / "log.csv", "a,x,y\n" + "".join(f"1,{i},{i % 2}\n" for i in range(140_001)))
    first, second = (opened(path, seed, label="y", sparse=["a"], dense=["x"]) for seed in (0, 1))
    assert first.rows == second.rows == {"train": 100_801, "validation": 11_200, "test": 28_000}
    positions = [next(data.batches("test", 28_000)).dense.numpy() for data in (first, second)]
    assert np.histogram(positions[0], 10)[0].min() > 2600
    assert not np.allclose(*(np.diff(x.ravel()) for x in positions), atol=1e-5)


@pytest.mark.parametrize(
    "spell",
    [
        str,
        "2024-03-01T{:02}:00:00Z".format,
        lambda hour: f"2024/03/01 {hour + hour % 2 * 3:02}:00+0{hour % 2 * 3}:00",
    ],
)
def test_the_time_split_holds_out_the_latest_rows(tmp_path, spell):
    hours = random.Random(0).sample(range(20), 20) * 3
    path = write(tmp_path / "log.csv", [["a", "t", "x", "y"], *([1, spell(h), h, h % 2] for h in hours)])
    data = opened(path, label="y", dense=["x"], split="time", time="t", validation_fraction=0.25)
    train, validation, test = (next(data.batches(split, 99)).dense for split in data.rows)
    assert data.rows == {"train": 36, "validation": 12, "test": 12}
    assert train.max() < validation.min() <= validation.max() < test.min()


def test_a_time_split_needs_different_times(tmp_path):
    path = write(tmp_path / "log.csv", "a,t,y\n" + "1,5,0\n1,5,1\n" * 9)
    with pytest.raises(DataError, match="too many rows share one time"):
        opened(path, label="y", split="time", time="t")


def test_an_eval_file_in_the_training_folder_is_not_trained_on(tmp_path):
    write(tmp_path / "train.csv", "a,y\n" + "x,0\nx,1\n" * 10)
    held_out = write(tmp_path / "test.csv", "Y;A\n" + "1;z\n" * 3)
    data = opened(tmp_path, label="y", eval_path=str(held_out))
    assert data.rows == {"train": 18, "validation": 2, "test": 3}
    assert samples(data.batches("test", 9)) == [((), ((1,),), 1.0)] * 3


def test_columns_are_inferred_and_reported(fitted):
    count = range(300)
    data = fitted(
        {
            "row id": count,
            "comment": [f"text {i}" for i in count],
            "user_id": [i // 3 for i in count],
            "stars": [i % 5 for i in count],
            "views": [i % 90 for i in count],
            "price": [i % 4 / 2 for i in count],
            "timestamp": [10**9 + i for i in count],
            "nothing": [""] * 300,
        }
    )
    assert data.notes == [
        "inferred data.sparse: stars, user_id, views",
        "inferred data.dense: price, timestamp, views",
        "left out as empty, continuous or different in nearly every row: comment, nothing, row id",
    ]


@pytest.mark.parametrize(
    ("values", "odd", "sparse"),
    [
        ([f"{10**8 + i}{'X' if i % 12 == 0 else i % 10}" for i in range(60)] * 5, "10000.12345", True),
        ([f"{250 + i % 40}.01" for i in range(300)], "V45.81", True),
        ([i % 90 for i in range(300)], "9" * 40, True),
        ([i / 7 for i in range(300)], "#DIV/0!", False),
    ],
)
@pytest.mark.parametrize("at", range(3))
def test_a_column_is_dense_only_if_every_row_allows_it(tmp_path, values, odd, sparse, at):
    values = [*values[:at], odd, *values[at + 1 :]]
    rows = [[i % 7, value, (i + 299 // 2 * at) % 300, i % 2] for i, value in enumerate(values)]
    # The odd cell is in the first of the training rows, in their middle, or among the test rows.
    path = write(tmp_path / "log.csv", [["user", "x", "t", "y"], *rows])
    data = opened(path, label="y", split="time", time="t")
    assert (data.encoder.dense, "x" in data.encoder.columns) == ([], sparse)
    if "X" not in str(values):
        assert any(f"line {at + 2}, column 'x'" in note and "not dense" in note for note in data.notes)


def test_types_in_a_header_are_followed(tmp_path):
    header = ["user_id:token", "shop:token", "item_id:int64", "age:float", "tags:token_seq", "y:float"]
    path = write(
        tmp_path / "log.inter", [header, *([i % 50] * 3 + [i % 5, "a b", i % 2] for i in range(300))]
    )
    data = opened(path, label="y")
    sparse = ["item_id:int64", "shop:token", "tags:token_seq", "user_id:token"]
    assert ([feature.column for feature in data.encoder.features], data.encoder.dense) == (
        sparse,
        ["age:float"],
    )
    assert data.notes[0].endswith("set 'data.multi_hot.tags:token_seq= '")
    encoder = opened(path, label="y", sparse=["user_id"], multi_hot={"tags:token_seq": " "}).encoder
    assert decoded(encoder, encoder.read(path))[1] == [["1"], ["a", "b"]]


def test_lists_of_fractions_are_not_taken_for_ids(tmp_path):
    columns = {"vector": [[i / 7, 0.5] for i in range(40)], "seen": [[1.0, 2.0]] * 40, "y": [0, 1] * 20}
    pq.write_table(pa.table(columns), path := tmp_path / "log.parquet")
    data = opened(path, label="y")
    assert data.encoder.columns == ["seen"]
    assert data.notes[0] == "column 'vector': left out, since lists of fractions are not ids"
    assert "each is read as an id" in opened(path, label="y", sparse=["vector"]).notes[0]


def test_feature_names_suit_modules(fitted):
    columns = ["type", "a.b", "a b", "training", "größe"]
    names = [
        feature.name for feature in fitted(dict.fromkeys(columns, "xx"), sparse=columns).encoder.features
    ]
    assert list(nn.ModuleDict({name: nn.Identity() for name in names})) == names


def test_session_logs_ragged_or_padded(tmp_path):
    sessions = [[3, 5], [], [5, 3, 3], [2**63 + 1] * 2] * 5
    padded = [[*items, 0, 0, 0][:3] for items in sessions]
    found = []
    for at, column in enumerate(
        [pa.array(sessions, pa.large_list(pa.uint64())), pa.array(padded, pa.list_(pa.uint64(), 3))]
    ):
        pq.write_table(pa.table({"seen.items": column, "y": [0, 1] * 10}), path := tmp_path / f"{at}")
        found.append(everything(data := opened(path, label="y", padding="0")))
        assert decoded(data.encoder, data.encoder.read(path)) == [[[*map(str, items)]] for items in sessions]
    assert found[0] == found[1]
    with pytest.raises(DataError, match="found one value, expected a list"):
        next(data.encoder.read(write(tmp_path / "a.csv", "seen.items\n3|5\n")))


@pytest.fixture
def saved(tmp_path):
    rows = "".join(f"u{i % 9};{i};{i},5;{'a|b' * (i % 2)};{i % 2}\n" for i in range(50))
    path = write(tmp_path / "log.csv", "user;item;price;tags;y\n" + rows)
    settings = {"label": "y", "sparse": ["user", "item"], "dense": ["price"], "multi_hot": {"tags": "|"}}
    data = opened(path, max_vocabulary=20, **settings)
    data.encoder.save(tmp_path / "encoder")
    return data, path, settings


def test_a_saved_encoder_gives_the_same_rows(saved, tmp_path):
    data, path, settings = saved
    encoder = Encoder.load(tmp_path / "encoder")
    assert everything(opened(path, encoder=encoder, **settings)) == everything(data)
    trained = [row[:2] for rows in everything(data)[1].values() for row in rows]
    assert [row[:2] for row in samples(encoder.read(path, 7))] == sorted(trained)


def test_prediction_answers_every_row_whatever_its_label(saved, tmp_path):
    encoder, notes = saved[0].encoder, []

    def read(content):
        return [
            row[:2] for row in samples(encoder.read(write(tmp_path / "new", content), report=notes.append))
        ]

    (row,) = read("user,item,price,tags,y\nu1,1,1.25,a,?\n,,,,\n")
    assert "skipped 1 blank line" in notes.pop()
    assert read("tags;price;item;user\na;1,250;1;u1\n;;;\n") == [row, ((0.0,), ((0,), (0,), ()))]
    assert read("user,item,price,tags\n") == []
    pq.write_table(pa.table({"user": ["u1"], "item": [1], "price": [1.251], "tags": [["a"]]}), tmp_path / "p")
    assert samples(encoder.read(tmp_path / "p"))[0][0] == pytest.approx(row[0], abs=1e-3)


def test_prediction_takes_the_reading_options_that_its_errors_advise(saved, tmp_path):
    def read(content, *overrides):
        encoder = saved[0].encoder.with_reading(overrides)
        return [row[:2] for row in samples(encoder.read(write(tmp_path / "new", content), report=len))]

    expected = read("user,item,price,tags\nu1,1,1.5,a|b\n")
    for content, advice, override in [
        ("u1,1,1.5,a|b\n", "data.columns", "data.columns=[user,item,price,tags]"),
        ("user item price tags\nu1 1 1.5 a|b\n", "data.separator", "data.separator= "),
        ('user,item,price,tags,y\nu1,1,1.5,a|b,"\n', "data.quoting=false", "data.quoting=false"),
    ]:
        with pytest.raises(DataError, match=advice):
            read(content)
        assert read(content, override) == expected
    assert (
        read("user;item;price;tags\nu1;1;1.500;a/b\n", "data.decimal=.", "data.multi_hot.tags=/") == expected
    )
    with pytest.raises(ConfigError, match=r"data\.min_count is fixed by training"):
        read("", "data.min_count=1")


def test_prediction_fails_before_its_first_batch(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(line_reading, "BLOCK_BYTES", 100)
    path = write(tmp_path / "new", "user,item,price,tags\n" + "u1,1,1,a\n" * 99 + "u1,1,x,a\n")
    with pytest.raises(DataError, match="line 101"):
        next(saved[0].encoder.read(path, 1))


@pytest.mark.parametrize("fault", ["version", "missing", "swapped", "cut"])
def test_a_damaged_encoder_is_refused(saved, tmp_path, fault):
    manifest, vocabulary = tmp_path / "encoder/encoder.json", tmp_path / "encoder/vocabulary-0.parquet"
    if fault == "version":
        write(manifest, json.dumps({**json.loads(manifest.read_text()), "version": 99}))
    elif fault == "missing":
        vocabulary.unlink()
    elif fault == "swapped":
        vocabulary.write_bytes(vocabulary.with_name("vocabulary-2.parquet").read_bytes())
    else:
        write(manifest, manifest.read_text()[:40])
    with pytest.raises(DataError, match=r"encoder\.json: cannot load"):
        Encoder.load(tmp_path / "encoder")
