"""What `predict` and `recommend` print or write."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distembed.experiment.serving.table_output import write_tables
from tests.experiment.runs import distembed
from tests.experiment.serving.shop import HEADER, ROWS, train_shop
from tests.support.datafiles import write

AS_THEY_ARE = [
    "-a_B-9",
    "-é",
    "--",
    "-1.5e3",
    "+7",
    "a\r=1+1",
    "a\n=1",
    "a\r\n@b",
    'say "hi"',
    "a;=1",
    "a\t=1",
]
FORMULAS = ["=1+1", "@home", "-1+A1", "+cmd|x", "-SUM(A1)", "-a\r=1"]


def test_text_stays_one_cell_of_text(shop_run, tmp_path):
    rows = [dict(zip(HEADER, ROWS[0], strict=True), note=note) for note in AS_THEY_ARE + FORMULAS]
    file = write(tmp_path / "new.jsonl", "".join(f"{json.dumps(row)}\n" for row in rows))
    arguments = "predict", shop_run("binary"), file, "--keep", "note"
    text = distembed(*arguments).stdout_bytes.decode()
    for delimiter in ",;\t":  # as spreadsheets of different countries split it
        _, *found = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        assert len(found) == len(rows) and not any(
            cell.startswith(("=", "@")) for row in found for cell in row
        )
    _, *found = csv.reader(io.StringIO(text, newline=""))
    assert [row[0] for row in found] == AS_THEY_ARE + [f"'{formula}" for formula in FORMULAS]

    for name in "out.CSV", "out.parquet":
        assert distembed(*arguments, "--output", tmp_path / name).stdout == ""
    assert (tmp_path / "out.CSV").read_bytes().decode() == text
    assert pq.read_table(tmp_path / "out.parquet").to_pydict() == {
        "note": AS_THEY_ARE + FORMULAS,
        "probability": pytest.approx([float(row[1]) for row in found]),
    }


def test_kept_cells_stay_with_their_rows_over_files_and_batches(shop_run, tmp_path):
    for name, numbers in ("a", range(550)), ("b", range(550, 600)):
        write(tmp_path / "rows" / name, [HEADER, *((f"u{n}", *ROWS[n % 9][1:]) for n in numbers)])
    distembed(
        "predict",
        shop_run("next_item"),
        tmp_path / "rows",
        "--keep",
        "user",
        "--keep",
        "tags",
        "--output",
        tmp_path / "out.pq",
    )
    found = pq.read_table(tmp_path / "out.pq").to_pydict()
    assert found["user"] == [f"u{n}" for n in range(600)]
    assert found["tags"] == [ROWS[n % 9][5] for n in range(600)]
    assert found["score"] == pytest.approx([found["score"][n % 9] for n in range(600)], abs=1e-5)


def test_large_numbers_keep_their_decimals(tmp_path):
    table = pa.table({"prediction": [1_550_000_029.25, 0.123456789012]})
    write_tables(table.schema, [table], tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().split() == ["prediction", "1550000029.25", "0.12345679"]


def test_an_output_never_replaces_data_or_is_left_half_written(tmp_path):
    run = train_shop(tmp_path / "run", "retrieval")
    asked, old = write(tmp_path / "asked" / "a.csv", [HEADER, *ROWS]), write(tmp_path / "old.csv", "old")
    bad = write(tmp_path / "bad.csv", [HEADER, *ROWS, (*ROWS[0][:-1], "ten")])
    before = {file: file.read_bytes() for file in (asked, old, tmp_path / "run.csv")}
    for arguments, output, message in [
        (("predict", run, asked), asked, "is data that the run or the command reads"),
        (("predict", run, asked.parent), asked, "is data that"),
        (("recommend", run), tmp_path / "run.csv", "is data that"),
        (("recommend", run, f"data.path={asked}"), asked, "is data that"),
        (("recommend", run), tmp_path / "best.xlsx", "ends in .csv or .parquet"),
        (("predict", run, asked, "data.multi_hot.tag=;"), old, "would be ignored; did you mean tags"),
        (("predict", run, bad), old, "'ten' is not a number"),
    ]:
        assert message in distembed(*arguments, "--output", output, status=1).stderr
    assert {file: file.read_bytes() for file in before} == before
