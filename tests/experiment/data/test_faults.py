"""A broken or ambiguous file is refused in one line that names the file, line, column and cause."""

import gzip
import io
import os
import pickle
import shlex
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from distembed.experiment.config import load_config
from distembed.experiment.config.schema import GeneratedConfig
from distembed.experiment.data import DataConfig, DataError, open_data
from distembed.experiment.data.reading import lines as line_reading
from distembed.experiment.data.reading import parquet
from tests.support.datafiles import decoded, everything, opened, samples, write

GOOD = "user,price,y\n" + "a,1.5,0\nb,2.5,1\n" * 5  # the next line is 12
JSON = '{"user": "a", "price": 1.5, "y": 0}\n{"user": "b", "price": 2.5, "y": 1}\n' * 5
SETTINGS = {"label": "y", "sparse": ["user"], "dense": ["price"]}


def refusal(path, **settings):
    with pytest.raises(DataError) as caught:
        opened(path, **{**SETTINGS, **settings})
    assert "\n" not in str(caught.value)
    return str(caught.value)


def zipped():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("sheet.csv", GOOD)
    return content.getvalue()


def saved(write_table):
    write_table(pa.table({"user": ["a"], "price": [1.5], "y": [0]}), content := io.BytesIO())
    return content.getvalue()


FAULTS = [
    (GOOD + "c,1\n", ", line 12, column 'y': the row ends before this column: found 2 fields, expected 3"),
    (GOOD + "c,1,5,1\n", ", line 12, column 'y': the row goes on past this column: found 4 fields"),
    (GOOD + "\n\nc,cheap,1\n", ", line 14, column 'price': 'cheap' is not a number"),
    (GOOD + '"c\nd",1,1\nc,$5,1\n', ", line 14, column 'price': '$5' is not a number"),
    ("Title\n\n" + GOOD + "c,inf,1\n", ", line 14, column 'price': 'inf' is infinite"),
    (GOOD + "c,y,1\n", ", line 12, column 'price': 'y' is not a number"),
    (GOOD + 'c,"2,5",1\n', ", line 12, column 'price': '2,5' is not a number with '.' as the decimal mark"),
    (GOOD + "c,1,\n", ", line 12, column 'y': the label is missing"),
    (GOOD + "c,1,maybe\n", ", line 12, column 'y': 'maybe' is not a number; a label is"),
    (GOOD + "c,1,4\n", ", line 12, column 'y': the label is '4', expected 0 or 1; set data.positive_from"),
    (GOOD + GOOD, ", line 12: the header appears again"),
    (GOOD + '"c,1,1\nd,1,1\n', ", line 12, column 'user': a quote opens and never closes"),
    (GOOD + '"c,1,1\nd,1,1\n"e,1,1\n', ", line 12, column 'user': text follows a closing quote"),
    (
        GOOD + '"b",1,1\n"c"d",1,1\n',
        ", line 13, column 'user': text follows a closing quote; put the field in",
    ),
    (JSON + '{"user": "a", "price": 1, "y": 0\n', ", line 11: expected JSON Lines: one object a line"),
    (
        JSON * 101 + '\n{"user": "a" "y": 0}\n',
        ", line 1012: expected JSON Lines: one object a line (Expecting",
    ),
    (JSON * 101 + "null\n", ", line 1011: expected JSON Lines"),
    (JSON * 101 + '{"y": 0}{"y": 1}\n', ", line 1011: expected JSON Lines"),
    (JSON * 101 + '{"user": ["a"], "y": 0}\n', ", line 1011, column 'user': expected one value"),
    (JSON + '{"user": "a", "y": 0, "y": 1}\n', ", line 11: expected JSON Lines"),
    (
        JSON + '\n{"user": "a", "price": "cheap", "y": 0}\n',
        ", line 12, column 'price': 'cheap' is not a number",
    ),
    (JSON + '{"user": {"id": 1}, "y": 0}\n', ", column 'user': holds nested JSON"),
    ("// exported in May\n" + JSON, ", line 1: expected JSON Lines"),
    (JSON.replace("price", "cost"), ": there is no column 'price' among 'user', 'cost', 'y'"),
    ('[{"user": "a", "price": 1, "y": 0}]', ", line 1: expected JSON Lines"),
    ('[\n  {\n    "user": "a"\n  }\n]\n', ", line 1: expected JSON Lines"),
    (GOOD + "Total,20,1\n", ", line 12, column 'user': the last row holds totals"),
    ("user;price;y\n" + "a;1,250;0\nb;2;1\n" * 5, ", line 2, column 'price': '1,250' may be 1.250 or 1250"),
    ("user;price;y\n" + "a;2;0\nb;1.250;1\n" * 5, ", line 3, column 'price': '1.250' may be 1.250 or 1250"),
    (GOOD.replace("user", "users"), ", line 1: there is no column 'user'; did you mean 'users'?"),
    (GOOD.partition("\n")[2], ", line 1: there is no column 'y' among 'a', '1.5', '0'; if the file has no"),
    ("user,cost,label\n" + "a,1,N\nb,2,Y\n" * 5, ", line 1: there is no column 'y' among 'user', 'cost'"),
    ("user,price,y,y\na,1,0,1\n", ", line 1, column 'y': columns 3 and 4 both have this name"),
    (GOOD.replace("1\n", "0\n"), ", column 'y': all 7 training rows have label 0"),
    ((GOOD + "é,1,1\n").encode() + b"\xe9,1,1\n", ", line 13: byte 0xe9 is not valid utf-8"),
    (GOOD.encode() + b"\xe9,1,1\n" + "é,1,1\n".encode() * 3, ", line 12: byte 0xe9 is not valid utf-8"),
    (GOOD.encode("utf-16")[:-1], ", line 11: byte 0x0a is not valid utf-16"),
    (gzip.compress(GOOD.encode())[:-9], ": cannot be read"),
    (b"PAR1\x15" + bytes(50), ": cannot be read"),
    (zipped(), ": this is a zip archive or an Excel workbook"),
    (saved(feather.write_feather), ": this is an Arrow or Feather file"),
    (gzip.compress(saved(pq.write_table)), ": this is Parquet that was compressed again"),
    (pickle.dumps(GOOD), ": this is a pickle"),
    (JSON.replace('"', "'"), ": this is Python dicts, not JSON"),
    ('["a", 1.5, 0]\n' * 9, ": this is JSON arrays"),
    ("<?xml version='1.0'?>\n<row user='a' price='1' y='0'/>\n", ": this is XML"),
    ("1 3:1 7:0.5\n0 4:1\n", ": this is LIBSVM"),
    (JSON + '{"user": "\\ud83d", "y": 0}\n', ", line 11, column 'user': holds half of a character"),
    ("", ": the file is empty"),
    ("user,price,y\n", ": the file has no rows"),
    ("user,price,y\na,1,1\nb,1,0\n", ": 2 rows cannot be split"),
]


@pytest.mark.parametrize(("content", "message"), FAULTS, ids=range(len(FAULTS)))
def test_broken_files(tmp_path, content, message):
    path = write(tmp_path / "log.csv", content)
    assert refusal(path).startswith(f"{path}{message}")


def test_lines_are_counted_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(line_reading, "BLOCK_BYTES", 25)
    path = write(tmp_path / "log.csv", (GOOD + '"c\n' + "\n" * 60 + '",1,1\n\nc,x,1\n').replace("\n", "\r\n"))
    assert "line 75, column 'price'" in refusal(path)


def test_parquet_faults_name_the_row(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_BLOCK_ROWS", 4)
    path, table = tmp_path / "log.parquet", {"user": [1, 2] * 5, "price": [1.0] * 10, "y": [0, 1] * 5}
    for change, message in [
        ({"y": [0, 1] * 4 + [None, 1]}, "row 9, column 'y': the label is missing"),
        ({"y": [[1.0]] * 10}, "row 1, column 'y': found a list"),
        ({"user": [{"a": 1}] * 10}, "column 'user': cannot use struct"),
    ]:
        pq.write_table(pa.table({**table, **change}), path, row_group_size=4)
        assert message in refusal(path)


def test_options_settle_what_a_file_cannot(tmp_path):
    path = write(tmp_path / "log.csv", ("user price y\n" + '"Ж 1,250 0\nb 2 1\n' * 5).encode("cp1251"))
    for mark, sign in ((",", -1), (".", 1)):
        options = {"separator": " ", "encoding": "cp1251", "quoting": False, "decimal": mark}
        encoder = opened(path, **SETTINGS, **options).encoder
        assert decoded(encoder, encoder.read(path))[0] == [['"Ж']]
        assert samples(encoder.read(path))[0][0][0] * sign > 0


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize(
    "content",
    [
        *(GOOD.replace(",", separator) for separator in (" ", "^", ":", "\x01", "@@")),
        "".join(" {:<8}{:>7}  {} \n".format(*line.split(",")) for line in GOOD.splitlines()),
        GOOD.replace(",", "  ").replace("\na", '\n"a"'),
    ],
)
def test_the_advised_separator_reads_the_file(tmp_path, content, header):
    path = write(tmp_path / "log.txt", content if header else content.partition("\n")[2])
    settings = {} if header else {"columns": ["user", "price", "y"]}
    cause, _, advice = refusal(path, **settings).partition("; set ")
    assert "the columns are split by" in cause
    separator = load_config(None, shlex.split(advice)).data.separator
    found = opened(path, **SETTINGS, **settings, separator=separator)
    assert everything(found) == everything(opened(write(tmp_path / "clean.csv", GOOD), **SETTINGS))


@pytest.mark.parametrize("block_bytes", range(95, 105))
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le"])
def test_the_first_accent_may_come_anywhere(tmp_path, monkeypatch, encoding, block_bytes):
    monkeypatch.setattr(line_reading, "BLOCK_BYTES", block_bytes)
    path = write(tmp_path / "log.csv", (GOOD + "c,1,1\n€é,1,1\n" * 5).encode(encoding))
    assert "€é" in opened(path, **SETTINGS).encoder.features[0].vocabulary.to_pylist()


def test_an_encoding_that_the_start_of_a_file_does_not_show_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(line_reading, "BLOCK_BYTES", 99)
    monkeypatch.setattr(line_reading, "SAMPLE_BYTES", 99)
    text = GOOD + "abcde€,1,1\n" * 9
    expected = everything(opened(write(tmp_path / "clean.csv", text), **SETTINGS))
    path = write(tmp_path / "log.csv", text.encode("cp1252"))
    assert "line 12: byte 0x80 is not valid utf-8" in refusal(path) and "set data.encoding" in refusal(path)
    assert everything(opened(path, **SETTINGS, encoding="cp1252")) == expected


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_wide_text_needs_no_byte_order_mark(tmp_path, encoding):
    wide, plain = write(tmp_path / "a.csv", GOOD.encode(encoding)), write(tmp_path / "b.csv", GOOD)
    assert everything(opened(wide, **SETTINGS)) == everything(opened(plain, **SETTINGS))


def test_a_file_that_starts_in_ascii_is_utf8(tmp_path, monkeypatch):
    monkeypatch.setattr(line_reading, "BLOCK_BYTES", 99)
    monkeypatch.setattr(line_reading, "SAMPLE_BYTES", 99)
    data = opened(write(tmp_path / "log.csv", GOOD + "abcde€,1,1\n" * 9), **SETTINGS)
    assert data.notes == [] and "abcde€" in data.encoder.features[0].vocabulary.to_pylist()


def test_advice_about_an_inferred_column_works(tmp_path):
    path = write(tmp_path / "log.csv", GOOD)
    settings = {"label": "y", "eval_path": str(write(tmp_path / "test.csv", GOOD + "a,V45.81,1\n"))}
    with pytest.raises(DataError, match=r"line 12, column 'price'.* name it in data\.sparse"):
        opened(path, **settings)
    assert opened(path, **settings, sparse=["user", "price"]).rows["test"] == 11

    pq.write_table(pa.table({"user": [1] * 10, "style": [{"size": 1}] * 10, "y": [0, 1] * 5}), path)
    with pytest.raises(DataError, match=r"column 'style'.* name the columns to use in data\.sparse"):
        opened(path, label="y")
    assert opened(path, label="y", sparse=["user"]).encoder.columns == ["user"]


def test_limits(tmp_path):
    path = tmp_path / "log.csv"
    endless = gzip.compress(GOOD.encode()) + gzip.compress(b"x" * 2**20) * 10_000
    assert "line 12: the line is over the limit of 8,388,608" in refusal(write(path, endless))
    assert "10,003 columns are over the limit of 10,000" in refusal(
        write(path, GOOD.replace("\n", ",x" * 10_000 + "\n"))
    )
    write(path, GOOD + "a|" * 65_535 + "a,1,1\n")
    message = "line 12, column 'user': a list of 65,536 values is over the limit of 65,535"
    assert message in refusal(path, multi_hot={"user": "|"})
    encoder = opened(
        write(path, GOOD + "a|" * 65_535 + ",1,1\n"), **SETTINGS, multi_hot={"user": "|"}
    ).encoder
    assert len(samples(encoder.read(path))[-1][1][0]) == 65_535


def test_paths_that_hold_no_data(tmp_path):
    assert refusal(tmp_path).endswith("the folder holds no data files")
    assert refusal(tmp_path / "a.csv").endswith("a.csv: no such file or folder")
    assert refusal(tmp_path / "*.csv").endswith("no file matches")
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in refusal(tmp_path / "pipe")
    assert refusal(tmp_path).endswith("the folder holds no data files")
    path = write(tmp_path / "a.csv", GOOD)
    assert "leaves nothing to train on" in refusal(path, eval_path=str(path))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"label": None}, "data.label is not set"),
        ({"sparse": ["user", "y"]}, "data.sparse holds the label"),
        ({"sparse": ["user", "Y"]}, "'y' and 'Y' name the same column"),
        ({"sparse": ["user", "user"]}, "data.sparse holds 'user' twice"),
        ({"sparse": []}, "no column of ids"),
        ({"split": "time"}, "set both or neither"),
        ({"split": "time", "time": "user"}, "line 2, column 'user': 'a' is not a number, nor a date"),
        ({"table_rows": {"item": 9}}, "data.table_rows.item is not one of the sparse columns"),
        ({"generated": GeneratedConfig(samples=9)}, "data.generated is set"),
    ],
)
def test_wrong_settings(tmp_path, settings, message):
    assert message in refusal(write(tmp_path / "log.csv", GOOD), **settings)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (DataConfig(format="criteo"), "data.format is set but data.path is not"),
        (DataConfig(generated=GeneratedConfig(rows=[5])), "expected 1 numbers"),
    ],
)
def test_wrong_settings_without_a_file(config, message):
    with pytest.raises(DataError, match=message):
        open_data(config, 0)
