"""Generated files come back as written, and mangled ones give nothing but our own error."""

import csv
import gzip
import io
import json
import random
import tempfile
import unicodedata
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distembed.experiment.data import DataError
from distembed.experiment.data.reading import lines as line_reading
from tests.support.datafiles import as_csv, decoded, opened, samples, write

HEADER = ["word", "number", "amount", "tags", "y"]
SETTINGS = {
    "label": "y",
    "sparse": ["word", "number"],
    "dense": ["amount"],
    "multi_hot": {"tags": "/"},
    "min_count": 1,
    "scaling": "standard",
}

# The "w" makes a column text; invisible differences are dropped on purpose, so none are generated.
letters = st.sampled_from([*",;\t|:\"'\n .07e\\é€\x1f"]) | st.characters(categories=["Lu", "Lo", "So"])
words = st.just("") | st.text(letters, max_size=12).map(
    lambda text: unicodedata.normalize("NFC", f"w{text}w")
)
rows = st.tuples(
    words,
    st.none() | st.integers(-(10**25), 10**25),
    st.none() | st.integers(-(10**6), 10**6).map(lambda cents: cents / 100),
    st.lists(words.filter(bool), max_size=3),
    st.integers(0, 1),
)


def as_text(table, pick):
    mark = pick.choice(".,")
    lines = [HEADER]
    for word, number, amount, tags, label in table:
        number = "" if number is None else f"{number}{pick.choice(['', mark + '0'])}"
        amount = pick.choice(["", "NA"]) if amount is None else str(amount).replace(".", mark)
        lines += [[word, number, amount, "/".join(tags), pick.choice([label, ["no", "yes"][label]])]]
        lines += [[]] * (pick.random() < 0.03)
    quoting = pick.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    text = as_csv(lines, delimiter=pick.choice(",;\t|"), quoting=quoting)
    content = text.replace("\n", pick.choice(["\n", "\r\n"])).encode(
        pick.choice(["utf-8", "utf-8-sig", "utf-16"])
    )
    return pick.choice([content, gzip.compress(content, mtime=0)])


def as_parquet(table, pick):
    types = [pa.string(), pa.decimal128(30, 0), pa.float64(), pa.list_(pa.string()), pa.int8()]
    columns = [pa.array(column, kind) for column, kind in zip(zip(*table, strict=True), types, strict=True)]
    sink = io.BytesIO()
    pq.write_table(pa.table(columns, HEADER), sink, row_group_size=pick.randint(3, 40), compression="none")
    return sink.getvalue()


@settings(max_examples=120)
@given(st.lists(rows, max_size=30), st.integers(0, 2**32))
def test_round_trip(table, seed):
    pick = random.Random(seed)
    table = [("ww", 1, 0.5, ["ww"], 0), ("ww", 2, 1.5, [], 1), *table]
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(line_reading, "BLOCK_BYTES", pick.choice([100, 333, 1 << 20])),
    ):
        path, copy = (
            write(
                Path(folder) / name, pick.choice([as_text, as_text, as_parquet, as_json_lines])(table, pick)
            )
            for name in "ab"
        )
        data = opened(path, eval_path=str(copy), validation_fraction=0.0, **SETTINGS)
        found, predicted = list(data.batches("test", 7)), list(data.encoder.read(path, 5, report=len))

    expected = [[[word], ["" if number is None else str(number)], tags] for word, number, _, tags, _ in table]
    assert decoded(data.encoder, found) == decoded(data.encoder, predicted) == expected
    assert [label for *_, label in samples(found)] == [label for *_, label in table]
    amounts = np.array([row[2] for row in table], float)
    scaled = np.nan_to_num((amounts - np.nanmean(amounts)) / np.nanstd(amounts))
    np.testing.assert_allclose([dense[0] for dense, *_ in samples(found)], scaled, atol=1e-5)


def as_json_lines(table, pick):
    rows = (dict(zip(HEADER, row, strict=True)) for row in table)
    return "".join(json.dumps(row, ensure_ascii=pick.random() < 0.5) + "\n" for row in rows).encode()


def mangle(content, pick):
    content = bytearray(content)
    for _ in range(pick.choice([1, 1, 2, 5])):
        at = pick.randrange(len(content) + 1)
        end = at + pick.choice([0, 1, 1, 4, 50, len(content)])
        scraps = [b'"', b",", b";", b"\n", b"\r", b"\0", b"\xff", b"\xef\xbb\xbf", b"e999", b"-", b"", b"::"]
        content[at:end] = pick.choice([*scraps, pick.randbytes(len(content[at:end])), content[at // 2 : at]])
    return bytes(content)


def check_mangled(folder, seeds):
    outcomes = set()
    for seed in seeds:
        pick = random.Random(seed)
        table = [
            (pick.choice(["a", "é", 'b,"c"', "d\ne"]), i % 5, i / 4, ["x", "y"][: i % 3], i % 2)
            for i in range(20)
        ]
        original = pick.choice([as_text, as_text, as_parquet, as_json_lines])(table, pick)
        path = write(folder / f"{seed}", mangle(original, pick))
        options = pick.choice(
            [
                SETTINGS,
                {"label": "y"},
                {**SETTINGS, "columns": HEADER},
                {**SETTINGS, "split": "time", "time": "amount"},
            ]
        )
        try:
            with mock.patch.object(line_reading, "BLOCK_BYTES", pick.choice([200, 1 << 20])):
                data = opened(path, **options)
        except DataError as error:
            assert str(error).startswith(str(path)), seed
            assert len(str(error).splitlines()) == 1, seed
            outcomes.add("refused")
        else:
            for dense, bags, label in (
                row for split in data.rows for row in samples(data.batches(split, 99))
            ):
                tables = zip(bags, data.encoder.features, strict=True)
                assert all(0 <= at < feature.rows for bag, feature in tables for at in bag), seed
                assert np.isfinite(dense).all() and label in (0, 1), seed
            outcomes.add("read")
    assert outcomes == {"read", "refused"}


def test_mangled_files(tmp_path):
    check_mangled(tmp_path, range(500))


@pytest.mark.slow
def test_many_more_mangled_files(tmp_path):
    check_mangled(tmp_path, range(500, 10_000))
