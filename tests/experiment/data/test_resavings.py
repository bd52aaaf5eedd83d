"""One table, saved in many ways, must always give the same ids, dense values, labels and splits."""

import bz2
import csv
import gzip
import json
import random
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

from tests.experiment.runs import train
from tests.support.datafiles import as_csv, decoded, everything, opened, write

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


def json_lines(**changes):
    rows = (dict(zip(HEADER, row, strict=True)) for row in ROWS)
    rows = (
        {name: changes.get(name, lambda same: same)(value) for name, value in row.items()} for row in rows
    )
    return "".join(json.dumps({k: v for k, v in row.items() if v != ""}) + "\n" for row in rows)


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
    "backslashes before quotes": as_csv(
        [HEADER, *ROWS], quoting=csv.QUOTE_ALL, delimiter=";", doublequote=False, escapechar="\\"
    ),
    "json title": '{"exported": "May"}\n' + CLEAN,
    "json lines": json_lines(),
    "typed json lines": json_lines(
        userId=lambda user: str(user) if user == 7 else float(user),
        item=lambda item: item or None,
        tags=lambda tags: tags.split("|") if tags else [],
        clicked=bool,
    ),
    "json lines from windows": gzip.compress(json_lines().replace("\n", "\r\n\r\n").encode("utf-16")),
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


@pytest.mark.slow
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


@pytest.mark.parametrize("pattern", ["", "city=*/*/*"], ids=["folder", "glob"])
@pytest.mark.parametrize("settings", [SETTINGS, {"label": "clicked"}], ids=["named", "inferred"])
@pytest.mark.parametrize("form", ["parquet", "csv"])
def test_partitioned_folders_give_their_columns(tmp_path, form, settings, pattern):
    table = pa.table(dict(zip(HEADER, zip(*ROWS, strict=True), strict=True)))
    table = table.set_column(2, "city", pa.array([None if row[2] == "Oslo" else row[2] for row in ROWS]))
    folder = tmp_path / "run=3/log"  # what lies above the folder is no column
    ds.write_dataset(table, folder, format=form, partitioning=["city", "clicked"], partitioning_flavor="hive")
    files = sorted(map(str, folder.rglob("part*")))
    schema = table.schema if form == "parquet" else None
    whole = ds.dataset(files, schema, form, partitioning="hive", partition_base_dir=str(folder)).to_table()
    pq.write_table(whole.select(HEADER), tmp_path / "whole.parquet")
    assert read(folder / pattern, **settings) == read(tmp_path / "whole.parquet", **settings)


def test_one_partition_serves_for_testing_and_prediction(tmp_path):
    for day, site in ((1, "a"), (1, "b"), (2, "b")):
        write(
            tmp_path / f"day={day}/site={site}/part-0.json", '{"user": 1, "y": 0}\n{"user": 2, "y": 1}\n' * 9
        )
    data = opened(tmp_path, label="y", eval_path=str(tmp_path / "day=2"))
    assert data.encoder.columns == ["day", "site", "user"]
    for batches in (data.batches("test", 99), data.encoder.read(tmp_path / "day=2/site=b/part-0.json")):
        assert decoded(data.encoder, batches)[0] == [[None], ["b"], ["1"]]


def test_a_folder_of_json_lines_is_read_whatever_their_suffixes(tmp_path, clean):
    lines = json_lines().splitlines(keepends=True)
    write(tmp_path / "log/1.json", "".join(lines[:50]))
    write(tmp_path / "log/2.jsonl", "".join(lines[50:]))
    write(tmp_path / "log/dataset_info.json", json.dumps({"rows": len(lines)}, indent=2))
    assert read(tmp_path / "log", **SETTINGS) == read(clean, **SETTINGS)


def test_json_keeps_long_ids_and_dates_and_notes_what_it_leaves_out(tmp_path):
    rows = [
        {"id": 2**64 + at % 2, "day": "2024-01-31", "style": {"size": 1}, "y": at % 2} for at in range(1200)
    ]
    rows[-1]["late"] = 1
    path = write(tmp_path / "log.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    data = opened(path, label="y")
    expected = [[["2024-01-31"], [str(2**64 + at)]] for at in range(2)]
    assert decoded(data.encoder, data.encoder.read(path))[:2] == expected
    assert data.notes[0].endswith("nested JSON: style") and data.notes[1].endswith("such as late")


def test_a_column_that_only_later_files_have_is_noted(tmp_path):
    write(tmp_path / "1.csv", "a,y\n" + "x,0\nz,1\n" * 9)
    write(tmp_path / "2.csv", "a,b,y\nx,x,0\n")
    assert "left out, not being in the first file: b" in opened(tmp_path, label="y").notes


def test_backslashes_are_text_where_they_can_be(tmp_path):
    cells = {'"C:\\"': "C:\\", '"a\\";b"': 'a";b', '"\\"x\\""': '"x"', '"d\\\\e"': "d\\\\e"}
    path = write(tmp_path / "log.csv", "a;y\n" + "".join(f'{cell};"0"\n{cell};"1"\n' for cell in cells) * 5)
    encoder = opened(path, label="y").encoder
    assert decoded(encoder, encoder.read(path, report=len))[:8:2] == [[[text]] for text in cells.values()]


@pytest.mark.parametrize(
    ("content", "note"),
    [
        (RESAVINGS["blank rows"], "skipped 5 blank lines, first at line 12"),
        (RESAVINGS["title"], "skipped 1 line of text above the table"),
        (RESAVINGS["backslashes before quotes"], 'read \\" as a quote in'),
        (RESAVINGS["latin-1"], "read as Latin-1"),
        (CLEAN.replace("Oslo", '"Os\nlo"', 1), "read 1 row with a line break inside quotes"),
        (CLEAN.replace("Oslo", "OSLO", 1), "count as different values"),
        (CLEAN.replace("\n1500,", "\n#REF!,", 2), "column 'userId': '#REF!' makes this a column of text"),
    ],
    ids=range(7),
)
def test_whatever_was_skipped_or_guessed_is_noted(tmp_path, clean, content, note):
    assert opened(clean, **SETTINGS).notes == []
    (found,) = opened(write(tmp_path / "data", content), **SETTINGS).notes
    assert note in found
