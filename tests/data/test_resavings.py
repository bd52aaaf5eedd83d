"""One table, saved in many ways, must always give the same ids, dense values, labels and splits."""

import bz2
import csv
import gzip
import json
import random
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.experiment.runs import train
from tests.support.datafiles import as_csv, everything, opened, write

HEADER = ["userId", "item", "city", "price", "tags", "clicked"]
SETTINGS = {"label": "clicked", "sparse": ["userId", "item", "city"], "dense": ["price"]}


def make_rows():
    pick = random.Random(0)
    return [
        [
            pick.choice([7, 12, 1500, 10**6]),
            pick.choice(["12345e10", "12345e11", "00000007", "7", "0a1b2c3d", ""]),
            pick.choice(["Zürich", "São Paulo", "Lyon, FR", 'The "Hub"; east', "Oslo"]),
            round(pick.uniform(-50, 3000), 2),
            "|".join(pick.sample("abcde", pick.randrange(3))),
            pick.randrange(2),
        ]
        for _ in range(120)
    ]


ROWS = make_rows()
CLEAN = as_csv([HEADER, *ROWS])


def changed(column, change, **options):
    at = HEADER.index(column)
    return as_csv([HEADER, *([*row[:at], change(row[at]), *row[at + 1 :]] for row in ROWS)], **options)


def parquet(rows=ROWS, **changes):
    columns = dict(zip(HEADER, map(list, zip(*rows, strict=True)), strict=True))
    for name, change in changes.items():
        columns[name] = change(columns[name])
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, row_group_size=50)
    return sink.getvalue().to_pybytes()


def continental(number):
    return f"{number:,}".translate(str.maketrans(",.", ".,"))


RESAVINGS = {
    "semicolons": as_csv([HEADER, *ROWS], delimiter=";"),
    "tabs": as_csv([HEADER, *ROWS], delimiter="\t"),
    "pipes": as_csv([HEADER, *ROWS], delimiter="|"),
    "double colons": "".join("::".join(map(str, row)) + "\n" for row in [HEADER, *ROWS]),
    "separator hint": "sep=^\n" + as_csv([HEADER, *ROWS], delimiter="^"),
    "decimal commas": changed("price", lambda price: str(price).replace(".", ","), delimiter=";"),
    "quoted decimal commas": changed("price", lambda price: str(price).replace(".", ",")),
    "thousands points": changed("price", continental, delimiter=";"),
    "thousands commas": changed("price", "{:,}".format),
    "exponents": changed("price", "{:E}".format),
    "minus signs": changed("price", lambda price: str(price).replace("-", "−")),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "bom": CLEAN.encode("utf-8-sig"),
    "latin-1": CLEAN.encode("latin-1"),
    "utf-16": as_csv([HEADER, *ROWS], delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "utf-16 without a bom": CLEAN.encode("utf-16-be"),
    "separate accents": unicodedata.normalize("NFD", CLEAN),
    "all quoted": as_csv([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "spaces around quotes": as_csv([HEADER, *ROWS], quoting=csv.QUOTE_ALL).replace('","', '" , "'),
    "blank rows": as_csv([[], HEADER, *ROWS[:9], [], [""] * 6, [" "], *ROWS[9:], [], []]),
    "title": '"Clicks" export, May\n\n' + CLEAN,
    "title as wide as the table": "Clicks, by user, item, city, price, tag\n" + CLEAN,
    "padded title": as_csv([["clicked", *[""] * 5], [""] * 6, HEADER, *ROWS]),
    "header style": as_csv([[" User ID", "ITEM ", "City", "Price", "TAGS", "Clicked"], *ROWS]),
    "column order": as_csv([row[::-1] for row in [HEADER, *ROWS]]),
    "index column": as_csv([[at or "", *row] for at, row in enumerate([HEADER, *ROWS])]),
    "trailing separators": as_csv([HEADER, *([*row, ""] for row in ROWS)]),
    "ids with a point": changed("userId", float),
    "ids with a comma": changed("userId", "{},0".format, delimiter="\t"),
    "ids with zeros": changed("userId", "{:08}".format),
    "ids with exponents": changed("userId", "{:.2E}".format),
    "yes and no": changed("clicked", ["No", "yes"].__getitem__),
    "true and false": changed("clicked", ["FALSE", "True"].__getitem__),
    "labels with a point": changed("clicked", float),
    "padded values": changed("city", " {}\xa0".format),
    "gzip": gzip.compress(CLEAN[:999].encode()) + gzip.compress(CLEAN[999:].encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "parquet": parquet(),
    "unused categories": parquet(
        clicked=lambda labels: pa.DictionaryArray.from_arrays(labels, ["no", "yes", "?"])
    ),
    "typed parquet": parquet(
        userId=lambda ids: pa.array(ids, pa.float64()),
        item=lambda items: pa.array([item or None for item in items], pa.large_string()),
        city=lambda cities: pa.array(cities).dictionary_encode(),
        price=lambda prices: pa.array(prices, pa.float32()),
        tags=lambda tags: [cell.split("|") if cell else None for cell in tags],
        clicked=lambda labels: list(map(bool, labels)),
    ),
}


def read(path, **settings):
    return everything(opened(path, multi_hot={"tags": "|"}, **settings))


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return write(tmp_path_factory.mktemp("clean") / "clean.csv", CLEAN)


@pytest.mark.parametrize("name", RESAVINGS)
@pytest.mark.parametrize("settings", [SETTINGS, {"label": "clicked"}], ids=["named", "inferred"])
def test_resaving_changes_nothing(tmp_path, clean, name, settings):
    assert read(write(tmp_path / "data", RESAVINGS[name]), **settings) == read(clean, **settings)


def test_resavings_train_to_the_same_metrics(tmp_path, clean):
    def trained(name, path):
        settings = (
            "data.label=clicked",
            "data.multi_hot.tags=|",
            "train={epochs: 2, batch_size: 50, device: cpu}",
        )
        result = train(None, f"data.path={path}", *settings, f"output={tmp_path / name}")
        return result["auc"], result["logloss"], result["rows_total"], result["rows_eval"]

    expected = trained("clean", clean)
    names = ["decimal commas", "crlf", "bom", "latin-1", "utf-16", "blank rows", "title", "header style"]
    for at, name in enumerate([*names, "column order", "ids with a point", "yes and no", "typed parquet"]):
        assert trained(f"run{at}", write(tmp_path / "data", RESAVINGS[name])) == expected, name


@pytest.mark.parametrize(("spell", "separator"), [(str, ","), (json.dumps, ","), (np.array, " ")])
def test_lists_as_python_prints_them(tmp_path, clean, spell, separator):
    path = write(tmp_path / "data", changed("tags", lambda tags: spell(tags.split("|") if tags else [])))
    assert everything(opened(path, multi_hot={"tags": separator}, **SETTINGS)) == read(clean, **SETTINGS)


def test_names_stand_in_for_a_header(tmp_path, clean):
    for content in (as_csv(ROWS), "Export\n" + as_csv(ROWS, delimiter="\t"), CLEAN):
        assert read(write(tmp_path / "data", content), columns=HEADER, **SETTINGS) == read(clean, **SETTINGS)


@pytest.mark.parametrize("pattern", ["", "**/part*"], ids=["folder", "glob"])
def test_several_files_read_as_one(tmp_path, clean, pattern):
    write(tmp_path / "part-2.csv", [HEADER, *ROWS[:40]])
    write(tmp_path / "part-9.csv", [HEADER])
    write(tmp_path / "part-10.tsv", as_csv([row[::-1] for row in [HEADER, *ROWS[40:70]]], delimiter="\t"))
    write(tmp_path / "rest/part.parquet", parquet(ROWS[70:]))
    for name in ("_SUCCESS", "README.txt", ".cache/rows"):
        write(tmp_path / name, "not data")
    assert read(tmp_path / pattern, **SETTINGS) == read(clean, **SETTINGS)


@pytest.mark.parametrize(
    ("content", "note"),
    [
        (RESAVINGS["blank rows"], "skipped 5 blank lines, first at line 12"),
        (RESAVINGS["title"], "skipped 1 line of text above the table"),
        (RESAVINGS["latin-1"], "read as Latin-1"),
        (CLEAN.replace("Oslo", '"Os\nlo"', 1), "read 1 row with a line break inside quotes"),
        (CLEAN.replace("Oslo", "OSLO", 1), "count as different values"),
        (CLEAN.replace("\n1500,", "\n#REF!,", 2), "column 'userId': '#REF!' makes this a column of text"),
    ],
    ids=range(6),
)
def test_whatever_was_skipped_or_guessed_is_noted(tmp_path, clean, content, note):
    assert opened(clean, **SETTINGS).notes == []
    (found,) = opened(write(tmp_path / "data", content), **SETTINGS).notes
    assert note in found
