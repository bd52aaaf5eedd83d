"""`data.join` gives what the same columns give inside the rows."""

import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distembed.experiment.data import DataError, Encoder
from tests.support.datafiles import as_csv, decoded, everything, opened, write

HEADER = ("item", "tags", "price", "unused")
ITEMS = [(7, "a|b", 1.5, "x"), (8, "", 20.25, "y"), (9, "b", "", "z"), (10, "never|bought", 4, "z")]
ROWS = [("user", "item", "y"), *((n % 5, (7, 8, 9, 99)[n % 4], n % 3 % 2) for n in range(60))]
SETTINGS = {"label": "y", "sparse": ["user"], "dense": ["price"], "multi_hot": {"tags": "|"}}


def joined(folder, side, rows=ROWS, **settings):
    side = side if hasattr(side, "exists") else write(folder / "items.csv", side)
    return opened(write(folder / "rows.csv", rows), **{"join": {"item": str(side)}} | SETTINGS | settings)


def inline(folder, **settings):
    about = {item: rest for item, *rest in [HEADER, *ITEMS]}
    rows = [(*row, *about.get(row[1], [""] * 3)) for row in ROWS]
    return opened(write(folder / "whole.csv", rows), **settings)


def test_any_form_of_a_side_file_equals_the_columns_in_the_rows(tmp_path):
    expected = everything(inline(tmp_path, **SETTINGS))
    european = [(f"00{item}", tags, str(price).replace(".", ","), "") for item, tags, price, _ in ITEMS[::-1]]
    lists = {
        "Item": [float(item[0]) for item in ITEMS],
        "tags": [item[1].split("|") for item in ITEMS],
        "price": [item[2] or None for item in ITEMS],
    }
    pq.write_table(pa.table(lists), tmp_path / "items.parquet")
    for side in (
        [HEADER, *ITEMS],
        as_csv([("Our items",), map(str.title, HEADER), *european], delimiter=";").encode("utf-16"),
        gzip.compress(as_csv([HEADER, *ITEMS], delimiter="\t").encode()),
        tmp_path / "items.parquet",
    ):
        data = joined(tmp_path, side)
        assert everything(data) == expected
        assert any("15 rows whose key is not in data.join.item, first at line 5" in n for n in data.notes)
    assert everything(joined(tmp_path, ITEMS, join_columns={"item": list(HEADER)})) == expected


def test_joined_columns_are_inferred_and_a_side_file_in_the_folder_is_no_rows(tmp_path):
    side = write(tmp_path / "set/items.csv", [HEADER, *ITEMS])
    write(tmp_path / "set/rows.csv", ROWS)
    data = opened(tmp_path / "set", label="y", join={"item": str(side)})
    assert everything(data) == everything(inline(tmp_path, label="y"))


def test_the_encoder_carries_the_side_file_and_a_files_own_column_wins(tmp_path):
    joined(tmp_path, [HEADER, *ITEMS]).encoder.save(tmp_path / "encoder")
    (tmp_path / "items.csv").unlink()
    encoder, notes = Encoder.load(tmp_path / "encoder"), []
    assert encoder.side_files[0].table.column_names == ["item", "tags", "price"]
    new = write(tmp_path / "new.csv", "item,user\n07,1\n10,2\n11,3\n")
    assert decoded(encoder, encoder.read(new)) == [[["1"], ["a", "b"]], [["2"], [None, None]], [["3"], []]]
    write(new, "item,user,tags\n11,3,b\n")
    assert decoded(encoder, encoder.read(new, report=notes.append)) == [[["3"], ["b"]]]
    assert "'tags' not taken from data.join.item" in notes[0]


def test_a_changed_side_file_is_not_served_from_the_cache(tmp_path):
    side, rows = write(tmp_path / "items.csv", [HEADER, *ITEMS]), write(tmp_path / "rows.csv", ROWS)
    settings = SETTINGS | {"join": {"item": str(side)}, "cache_dir": str(tmp_path / "cache")}
    before = everything(opened(rows, **settings))
    write(side, [HEADER, *ITEMS[1:]])
    assert everything(opened(rows, **settings)) != before


@pytest.mark.parametrize(
    ("side", "settings", "message"),
    [
        (
            [HEADER, *ITEMS, ("8.0", "", 1, "")],
            {},
            "items.csv, line 6, column 'item': '8.0' is also the key of line 3",
        ),
        ([HEADER, ("", "a", 1, "")], {}, "items.csv, line 2, column 'item': the key is missing"),
        (
            [HEADER, ITEMS[0], (9, "", "ten", "")],
            {},
            "items.csv, line 3, column 'price': 'ten' is not a number",
        ),
        (ITEMS, {}, "no header, set data.join_columns.item"),
        ([HEADER], {}, "items.csv: the file has no rows"),
        ("item tags price\n7 a 1\n", {}, "split by spaces; save it with the separator of"),
        ([HEADER, *ITEMS], {"dense": ["cost"]}, "rows.csv, line 1: there is no column 'cost'"),
        ([HEADER, *ITEMS], {"dense": [], "multi_hot": {}}, "none of its columns is used"),
        ([HEADER, *ITEMS], {"rows": [("user", "y"), (1, 0)]}, "rows.csv, line 1: there is no column 'item'"),
        ([HEADER, *ITEMS], {"join_columns": {"user": ["user"]}}, "data.join.user is not"),
    ],
)
def test_a_bad_join_names_its_cause(tmp_path, side, settings, message):
    with pytest.raises(DataError) as error:
        joined(tmp_path, side, **settings)
    assert message in str(error.value)
