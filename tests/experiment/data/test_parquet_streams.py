"""`data.stream`: every row once an epoch, in the same global batches at any world size."""

import datetime
import io
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distembed.experiment.data import DataConfig, DataError, open_data
from distembed.experiment.data.streaming import parquet_files, row_groups, rows
from tests.support.datafiles import everything, opened, samples, write

NUMBERED = {"label": "y", "dynamic": ["row"], "sparse": [], "stream": True}


def write_numbered(folder, files):
    """`files` holds the sizes of each file's row groups. The column `row` numbers the rows."""
    first = 0
    for number, groups in enumerate(files):
        schema = pa.schema({"row": pa.int64(), "y": pa.int8()})
        with pq.ParquetWriter(Path(folder, f"part-{number}.parquet"), schema) as writer:
            for size in groups:
                numbers = np.arange(first, first := first + size)
                writer.write_table(pa.table([numbers, (numbers % 2).astype(np.int8)], schema=schema))
    return first


def global_batches(data, split, size, world_size=1, **where):
    of_ranks = [
        list(data.batches(split, size, rank=r, world_size=world_size, **where)) for r in range(world_size)
    ]
    found = []
    for shares in zip(*of_ranks, strict=True):
        found.append([row for share in shares for row in share.sparse.values().tolist()])
        assert [label for share in shares for label in share.labels.tolist()] == [
            row % 2 for row in found[-1]
        ]
        assert {share.global_rows for share in shares} == {len(found[-1])}
    return found


CASES = dict(  # noqa: C408
    files=st.lists(st.lists(st.integers(0, 90), max_size=5), max_size=6).map(
        lambda files: [*files, [41, 30]]
    ),
    world_size=st.integers(2, 7),
    streams=st.integers(1, 8),
    batch_size=st.integers(3, 70),
    window=st.sampled_from([16, 1024]),
    by_groups=st.booleans(),
    resumed_at=st.floats(0, 1),
    seed=st.integers(0, 99),
)


def check_any_files(files, world_size, streams, batch_size, window, by_groups, resumed_at, seed):
    if by_groups:
        files = [*files, [20, 25]]
    few = {"FEW_ROWS": 0, "FEW_GROUPS": 4} if by_groups else {"FEW_GROUPS": 10}
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.multiple(row_groups, **few),
        mock.patch.multiple(rows, MIN_WINDOW_ROWS=window, WINDOW_ROWS=1, _CHUNK_ROWS=100),
    ):
        total = write_numbered(folder, files)
        data, again = (opened(folder, seed, **NUMBERED, streams=streams) for _ in range(2))
        alone = {split: global_batches(data, split, batch_size) for split in data.rows}
        assert sorted(row for batches in alone.values() for batch in batches for row in batch) == [
            *range(total)
        ]
        for split, batches in alone.items():
            full, rest = divmod(data.rows[split], batch_size)
            assert [*map(len, batches)] == [batch_size] * full + [rest] * bool(rest) and batches
        assert global_batches(data, "test", batch_size, world_size) == alone["test"]

        second = global_batches(data, "train", batch_size, epoch=1)
        start = int(resumed_at * len(second))
        assert global_batches(again, "train", batch_size, world_size, epoch=1, start=start) == second[start:]
        first, second = ([row for batch in batches for row in batch] for batches in (alone["train"], second))
        assert sorted(first) == sorted(second) and first != second


@pytest.mark.parametrize("examples", [15, pytest.param(400, marks=pytest.mark.slow)])
def test_every_row_comes_once_in_the_same_global_batches(examples):
    @settings(max_examples=examples)
    @given(st.fixed_dictionaries(CASES))
    def check(case):
        check_any_files(**case)

    check()


def test_a_log_in_time_order_is_shuffled(tmp_path):
    total = write_numbered(tmp_path, [[500] * 4] * 5)
    for batch in global_batches(opened(tmp_path, **NUMBERED), "train", 200)[::7]:
        assert abs(np.mean(batch) / total - 0.5) < 0.03
        assert np.mean(np.diff(batch) > 0) < 0.7


@pytest.mark.parametrize("world_size", [2, 3, 8])
def test_a_rank_reads_its_share_of_the_files(tmp_path, monkeypatch, world_size):
    monkeypatch.setattr(row_groups, "FEW_ROWS", 0)
    write_numbered(tmp_path, [[1000, 1500]] * 30)
    read = []  # several threads read at once, and would lose updates of a sum

    class CountingFile(io.FileIO):
        def read(self, size):
            read.append(len(contents := super().read(size)))
            return contents

    monkeypatch.setattr(parquet_files, "open_binary", CountingFile)
    data, opening = opened(tmp_path, **NUMBERED, sample_rows=100), sum(read)
    size, counts = sum(path.stat().st_size for path in tmp_path.iterdir()), []
    for rank in range(world_size):
        read.clear()
        for split in ["train", *["validation"] * 4, "test"]:
            list(data.batches(split, 8192, rank=rank, world_size=world_size))
        counts.append(sum(read))
    assert (
        opening + sum(counts) >= 0.99 * size and max(counts) + opening / world_size < 1.5 * size / world_size
    )


def test_the_sample_is_not_read_twice(tmp_path, monkeypatch):
    write_numbered(tmp_path, [[3000]] * 4)
    data = opened(tmp_path, **NUMBERED)
    monkeypatch.setattr(parquet_files, "open_binary", None)
    assert sum(map(len, everything(data)[1].values())) == 12_000


def mixed_table(count, seed=0):
    draw = np.random.default_rng(seed)

    def gaps(values):
        return pa.array(values, mask=draw.random(count) < 0.1)

    return pa.table(
        {
            "user": gaps(draw.integers(-5, 40, count)),
            "device": draw.integers(2**63, 2**63 + 9, count, dtype=np.uint64),
            "shop": gaps(draw.choice([" a", "a", "é", "7", ""], count)),
            "code": draw.choice(["007", "7", "8.0"], count),
            "kind": pa.array(draw.choice(["x", "y"], count)).dictionary_encode(),
            "date": [datetime.date(2024, 1, day) for day in draw.integers(1, 9, count)],
            "tags": [draw.integers(9, size=size).tolist() for size in draw.integers(4, size=count)],
            "genres": draw.choice(["a|b", "b", ""], count),
            "price": gaps(draw.lognormal(size=count)),
            "visits": gaps(draw.integers(100, size=count)),
            "weight": draw.random(count),
            "y": draw.random(count) < 0.3,
        }
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_stream_gives_the_rows_and_splits_of_prepared_data(tmp_path, dynamic):
    for day in 1, 2:
        (tmp_path / f"log/day={day}").mkdir(parents=True)
        pq.write_table(mixed_table(150, day), tmp_path / f"log/day={day}/part.parquet", row_group_size=40)
    shops = write(tmp_path / "shops.csv", [("shop", "town"), ("a", "Ely"), ("7", "Rye")])
    sparse = ["user", "device", "shop", "code", "kind", "date", "tags", "genres", "day", "town"]
    common = {"label": "y", "sparse": sparse, "dense": ["price", "visits"], "weight": "weight"}
    common |= {"multi_hot": {"genres": "|"}, "join": {"shop": str(shops)}, "dynamic": sparse[:-1] * dynamic}
    streamed = opened(tmp_path / "log", **common, stream=True)
    prepared = opened(tmp_path / "log", **common, max_vocabulary=0)
    (tables, found), (expected_tables, expected) = everything(streamed), everything(prepared)
    assert tables == expected_tables and streamed.mean_weight == pytest.approx(prepared.mean_weight)
    for split in expected:
        ours, theirs = (sorted(each[split], key=lambda row: (row[1:], row[0])) for each in (found, expected))
        assert [row[1:] for row in ours] == [row[1:] for row in theirs]
        np.testing.assert_allclose([row[0] for row in ours], [row[0] for row in theirs], atol=1e-6)


def test_columns_are_inferred_from_the_sample_of_files_in_a_store(store, tmp_path):
    (tmp_path / "store").mkdir()
    for part in range(3):
        pq.write_table(mixed_table(100, part), tmp_path / f"store/{part}.parquet")
    remote, local = (
        opened(path, label="y", stream=True, sample_rows=90) for path in (store, tmp_path / "store")
    )
    assert {"user", "shop", "tags"} <= {*remote.encoder.columns} and "price" in remote.encoder.dense
    assert everything(remote) == everything(local) and remote.fingerprint == local.fingerprint


def overwrite(path, at, contents):
    with path.open("r+b") as file:
        file.seek(at)
        file.write(contents)


SPOILERS = {
    "cut short": (lambda path: os.truncate(path, 300), "not Parquet, or cut short"),
    "text": (lambda path: path.write_text("row,y\n1,0\n"), "data.stream reads only Parquet"),
    "empty": (lambda path: path.write_bytes(b""), "not Parquet"),
    "footer": (lambda path: overwrite(path, path.stat().st_size - 400, bytes(390)), "cannot be read"),
    "page": (lambda path: overwrite(path, 4, b"\xff" * 40), "cannot be read"),
    "renamed": (lambda path: pq.write_table(pa.table({"id": [1], "y": [0]}), path), "no column 'row'"),
    "lists": (lambda path: pq.write_table(pa.table({"row": [[1]], "y": [0]}), path), "holds lists"),
    "label": (lambda path: pq.write_table(pa.table({"row": [1, 2], "y": [0, 7]}), path), "row 2, column 'y'"),
}


@pytest.mark.parametrize("fault", SPOILERS)
def test_a_bad_file_is_named(tmp_path, fault):
    write_numbered(tmp_path, [[50]] * 4)
    spoil, message = SPOILERS[fault]
    spoil(path := tmp_path / "part-2.parquet")
    with pytest.raises(DataError, match=f"^{re.escape(str(path))}.*{message}"):
        everything(opened(tmp_path, **NUMBERED, sample_rows=20))


def test_inferred_columns_must_be_in_every_file(tmp_path):
    pq.write_table(mixed_table(50).drop_columns("shop"), tmp_path / "0.parquet")
    pq.write_table(mixed_table(50), tmp_path / "1.parquet")
    with pytest.raises(
        DataError, match=r"1\.parquet: its columns differ from those of .*0\.parquet in 'shop'"
    ):
        opened(tmp_path, label="y", stream=True)
    assert opened(tmp_path, label="y", stream=True, sparse=["user"]).rows["test"] == 20


def test_a_change_inside_a_file_that_has_not_been_read_is_named(tmp_path):
    write_numbered(tmp_path, [[500]] * 4)
    os.utime(path := tmp_path / "part-2.parquet", (0, 0))
    data = opened(tmp_path, **NUMBERED, sample_rows=20)
    overwrite(path, 100, b"\x07")
    with pytest.raises(DataError, match=r"part-2\.parquet: changed during"):
        everything(data)


@pytest.mark.parametrize("was_read", [False, True])
@pytest.mark.parametrize("removed", [False, True])
def test_a_file_that_changes_during_the_run_is_named(tmp_path, was_read, removed):
    write_numbered(tmp_path, [[50]] * 4)
    data, path = opened(tmp_path, **NUMBERED, sample_rows=20), tmp_path / "part-2.parquet"
    if was_read:
        everything(data)
    path.unlink() if removed else path.write_bytes((tmp_path / "part-1.parquet").read_bytes())
    with pytest.raises(
        DataError, match=f"^{re.escape(str(path))}: {'cannot' if removed else 'changed during'}"
    ):
        samples(data.batches("train", 16))


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        ("retrieval", {"user": "row", "item": "y", "label": None}, "is for binary and regression"),
        ("binary", {"split": "time", "time": "row"}, "give the latest files as data.eval_path"),
        ("binary", {"cache_dir": "cache"}, "data.cache_dir would be ignored"),
        ("binary", {"min_count": 5}, "data.min_count would be ignored"),
        ("binary", {"stream": False, "sample_rows": 5}, "data.sample_rows would be ignored"),
    ],
)
def test_keys_that_do_not_suit_a_stream(kind, keys, message):
    with pytest.raises(DataError, match=message):
        open_data(DataConfig(**{"path": "log", **NUMBERED, **keys}), 0, kind=kind)
