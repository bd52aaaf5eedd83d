"""`Predictor` against the commands, which read the same values from files."""

import gc
import json
import shutil
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

import distembed as de
from distembed.experiment import ConfigError, DataError, Predictor
from distembed.experiment.training.model_setup import open_run
from distembed.job import Job
from tests.experiment.runs import CPU, distembed, train
from tests.experiment.serving.shop import (
    HEADER,
    ITEMS,
    ROWS,
    TASKS,
    items_by_user,
    printed,
    purchases,
    train_shop,
)
from tests.fixtures.make_release_514ff65 import FOLDER as RELEASED
from tests.fixtures.make_release_514ff65 import RUNS
from tests.support.datafiles import as_csv, write
from tests.test_release_514ff65 import EXPECTED, reads_exports

# Known and unseen values, a number in another spelling, padding, and empty cells.
ASKED = [
    {"user": "u1", "item": 7, "time": 1, "stars": 5, "tags": ["new", "café"], "price": 1.75},
    {"user": " u1 ", "item": 9, "time": 2, "stars": 1, "tags": [], "price": None},
    {"user": "u1", "item": 999, "time": 3, "stars": None, "tags": ["never"], "price": 1e6},
    {"user": "stranger", "item": 4, "time": 3, "stars": 4, "tags": None, "price": -2.0},
    {"user": "u2", "item": None, "time": 9, "stars": 4, "tags": ["sale", None], "price": 0.5},
]


def as_file(path, rows):
    def cell(value):
        return "|".join(filter(None, value)) if isinstance(value, list) else value

    return write(path, [list(rows[0]), *([*map(cell, row.values())] for row in rows)])


def assert_same(table, columns):
    assert table.to_pydict() == {key: pytest.approx(column, abs=1e-6) for key, column in columns.items()}


def as_text_in_other_names(rows):
    def text(value):
        return "|".join(filter(None, value)) if isinstance(value, list) else f"{value}"

    return [{key.upper(): text(value) for key, value in row.items() if value is not None} for row in rows]


@pytest.mark.parametrize("task", TASKS)
def test_every_form_of_rows_gets_the_commands_scores(task, shop_run, tmp_path):
    pandas, polars = pytest.importorskip("pandas"), pytest.importorskip("polars")
    expected = printed("predict", shop_run(task), as_file(tmp_path / "asked.csv", ASKED))
    assert all(len(set(column)) == len(ASKED) for column in expected.values())
    predictor, table, frame = Predictor(shop_run(task)), pa.Table.from_pylist(ASKED), pandas.DataFrame(ASKED)
    forms = [
        ASKED,
        as_text_in_other_names(ASKED),
        [
            row | {"item": row["item"] and each(row["item"])}
            for row, each in zip(ASKED, [np.int8, Decimal, str, float, int], strict=True)
        ],
        table,
        pa.concat_tables([table[:2], table[2:]]),
        table.to_batches()[0],
        frame,  # its items are floats, because one is missing
        frame.astype({"user": "category", "item": "Int64"}).set_axis(list("vwxyz")),
        frame.to_dict("records"),
        table.to_pandas(),  # its lists are arrays
        polars.DataFrame(ASKED),
    ]
    for rows in forms:
        assert_same(predictor.predict(rows), expected)
    assert (
        predictor.predict([]).schema == predictor.predict(table[:0]).schema == predictor.predict(ASKED).schema
    )
    if task != "next_item":
        for at, row in enumerate(ASKED):
            for rows in [row], table[at : at + 1]:
                assert_same(
                    predictor.predict(rows), {key: column[at : at + 1] for key, column in expected.items()}
                )


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_the_scores_are_those_of_the_model_that_was_trained(task, shop_run, tmp_path):
    run = open_run(shop_run(task), Job(CPU))
    (batch,) = run.encoder.read(as_file(tmp_path / "asked.csv", ASKED))
    results = run.model(batch.dense, batch.sparse).detach().double().view(len(ASKED), -1)
    predictor = Predictor(shop_run(task))
    found = torch.tensor([*predictor.predict(ASKED).to_pydict().values()], dtype=torch.float64).T
    torch.testing.assert_close(found, results.sigmoid() if task == "binary" else results, atol=1e-6, rtol=0)
    assert predictor.version == de.version_of(shop_run(task) / "checkpoints" / "step-6")


def test_a_request_may_describe_an_item_in_place_of_the_side_file(shop_run):
    predictor, row = Predictor(shop_run("binary")), ASKED[0]
    assert predictor.predict([row | {"shelf": 7 % 3}]) == predictor.predict([row])
    assert predictor.predict([row | {"shelf": 2}]) != predictor.predict([row])


def test_a_number_in_text_is_never_guessed(shop_run, tmp_path):
    log = write(tmp_path / "commas.csv", as_csv([HEADER, *ROWS], delimiter=";").replace(".", ","))
    commas = Predictor(train_shop(tmp_path / "run", "binary", f"data.path={log}"))
    points = Predictor(shop_run("binary"))

    def scores(predictor, *prices):
        return predictor.predict([ASKED[0] | {"price": price} for price in prices])

    assert scores(commas, "1,250") == scores(commas, "1.25") == scores(commas, 1.25) != scores(commas, 1250)
    assert scores(points, "1,250") == scores(points, 1250) != scores(points, "1.250")
    with pytest.raises(DataError, match=r"'1\.250' may be 1\.250 or 1250; give it as a number"):
        scores(commas, "1.250")
    with pytest.raises(DataError, match="row 2, column 'price': '1,5' is not a number"):
        scores(points, 1.125, "1,5", "2,5")  # the text must not make the first one 1125


def test_times_may_be_dates(shop_run):
    predictor = Predictor(shop_run("next_item"))
    for spell in lambda day: datetime(2024, 1, 10 + day), lambda day: f"{10 + day}/01/2024":
        dated = [row | {"time": spell(row["time"])} for row in ASKED]
        assert predictor.predict(dated) == predictor.predict(ASKED)
    with pytest.raises(DataError, match="may be 2024-01-02 or 2024-02-01; write it like 2024-01-31"):
        predictor.predict([ASKED[0] | {"time": "01/02/2024"}])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"price": "ten"}, "row 2, column 'price': 'ten' is not a number"),
        ({"price": float("inf")}, "row 2, column 'price': 'inf' is infinite"),
        ({"price": [1, 2]}, "column 'price': found one value, expected a list"),
        ({"user": {"id": 1}}, "row 2, column 'user': cannot use this dict"),
        ({"user": object()}, "row 2, column 'user': cannot use this object"),
        ({"user": "\ud800"}, "column 'user': cannot use its values"),
        ({"item": 10**5000}, "row 2, column 'item': cannot use this int"),
        ({"tags": "new"}, "row 2, column 'tags': found one value, expected a list"),
        ({"tags": [["new"]]}, "row 2, column 'tags': cannot use this list"),
        ({"tags": ["new"] * 70_000}, "row 2, column 'tags': a list of 70,000 values is over the limit"),
    ],
    ids=range(10),
)
def test_a_bad_value_is_refused_with_its_column(change, message, shop_run):
    with pytest.raises(DataError, match=message):
        Predictor(shop_run("binary")).predict([ASKED[0], ASKED[0] | change])


def test_a_bad_request_is_refused_and_the_next_is_answered(shop_run):
    predictor, row = Predictor(shop_run("binary")), ASKED[0]
    before = predictor.predict([row])
    for rows, error, message in [
        (
            [{"usr": "u1", "item": 1, "tags": [], "price": 1}],
            DataError,
            "no column 'user'; did you mean 'usr'",
        ),
        ([row, ["u1", 7]], DataError, "row 2: found a list, expected a dict"),
        (pa.table({key: [{"a": 1}] for key in row}), DataError, "column 'item': cannot use its values"),
        ([None] * 100_001, DataError, "100,001 rows, over the limit of 100,000"),
        ([row | {"user": "u" * 2**20}] * 200, DataError, "'user': the values are over the limit of 128 MiB"),
        ([row | {"tags": [0] * 60_000}] * 1000, DataError, "'tags': the values are over the limit"),
        (row, TypeError, "rows is a dict, expected a list of dicts"),
        ("rows.csv", TypeError, "rows is a str"),
    ]:
        with pytest.raises(error, match=message):
            predictor.predict(rows)
    assert predictor.predict([row]) == before
    with pytest.raises(ConfigError, match="is binary, expected retrieval or next_item"):
        predictor.recommend(["u1"])


@pytest.mark.parametrize("task", ["retrieval", "next_item"])
def test_recommendations_are_the_commands_with_the_files_gone(task, shop_run, tmp_path):
    run = shutil.copytree(shop_run(task), tmp_path / "run")
    everyone = printed("recommend", run, "--latest", "--k", 4)
    some = printed("recommend", run, "--latest", "--user", "u7", "--user", "u2", "--user", "u7")
    predictor = Predictor(run)
    shutil.rmtree(run)
    assert_same(predictor.recommend(k=4), everyone)
    for users in ["u7", "u2", "u7"], np.array(["u7", "u2", "u7"]), pa.array(["u7", "u2 ", "u7"]):
        assert_same(predictor.recommend(users), some)
    assert len(predictor.recommend([])) == 0
    had = {item for user, item, *_ in ROWS if user == "u7"}
    assert set(predictor.recommend(["u7"], k=10**9)["item"].to_pylist()) == set(ITEMS) - had
    for arguments, error, message in [
        ({"users": ["u7", "nobody"]}, DataError, "has no user 'nobody'"),
        ({"users": "u7"}, TypeError, "users is a str, expected a list"),
        ({"users": ["u7"], "k": 0}, ValueError, "k is 0"),
        ({"users": ["u7"], "histories": [[]]}, ValueError, "both users and histories"),
        ({"users": ["u7"] * 50_000, "k": 21}, DataError, "over the limit"),
    ]:
        with pytest.raises(error, match=message):
            predictor.recommend(**arguments)


def test_a_history_gets_the_list_of_the_user_who_has_it(shop_run):
    predictor = Predictor(shop_run("next_item"))
    user = next(user for user, *_ in ROWS if all(row[3] >= 2 for row in ROWS if row[0] == user))
    history = [row[1] for row in ROWS if row[0] == user]
    found = predictor.recommend(histories=[[], history, [*map(int, history)]], k=5)
    assert found["user"].to_pylist() == [0] * 5 + [1] * 5 + [2] * 5
    for rows in found[5:10], found[10:]:
        assert_same(
            rows.drop_columns("user"), predictor.recommend([user], k=5).drop_columns("user").to_pydict()
        )
    with pytest.raises(ConfigError, match="takes users, not histories"):
        Predictor(shop_run("retrieval")).recommend(histories=[history])
    for histories, error, message in [
        (history, TypeError, r"histories\[0\] is a str"),
        ([[1], [None]], DataError, r"histories\[1\] has an empty item"),
    ]:
        with pytest.raises(error, match=message):
            predictor.recommend(histories=histories)


def test_a_history_with_an_unknown_item_scores_as_predict_does(shop_run):
    predictor, described = Predictor(shop_run("next_item")), {row[1]: row[5:] for row in ROWS}
    history = ["003", "999", "010"]
    best = predictor.recommend(histories=[history], k=3).to_pydict()
    rows = [
        dict(
            zip(
                ("user", "item", "time", "tags", "price"),
                ("a", item, min(at, 3), *described.get(item, ("", ""))),
                strict=True,
            )
        )
        for at, item in enumerate([*history, *best["item"]])
    ]
    assert_same(predictor.predict(rows)[3:], {"score": best["score"]})


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    """Two runs of one series. The second has new users and items, so its tables are larger."""
    folder = tmp_path_factory.mktemp("days")
    monday = train_shop(folder / "monday", "next_item")
    log = write(folder / "tuesday.csv", [HEADER, *purchases(1, range(20, 45), range(10, 40), start=6)])
    train(None, f"init_from={monday}", f"data.path={log}", f"output={folder / 'tuesday'}")
    return monday, folder / "tuesday"


def answers(predictor):
    rows = [row | {"item": item} for row, item in zip(ASKED, [7, 33, 35, 4, 38], strict=True)]
    return predictor.predict(rows), predictor.recommend(["u25"]), predictor.recommend(histories=[[33, 2]])


def test_threads_get_the_old_or_the_new_answer_during_an_update(days, tmp_path):
    expected = [answers(Predictor(day)) for day in days]
    assert all(old != new for old, new in zip(*expected, strict=True))
    predictor, done = Predictor(shutil.copytree(days[0], tmp_path / "monday")), threading.Event()
    shutil.rmtree(tmp_path / "monday")

    def ask():
        """Which day each answer is from; `index` raises for any other answer."""
        seen, last = [], False
        while not last:
            last = done.is_set()
            seen += [pair.index(each) for each, *pair in zip(answers(predictor), *expected, strict=True)]
        return seen

    with ThreadPoolExecutor(3) as pool:
        threads = [pool.submit(ask) for _ in range(3)]
        try:
            predictor.update(days[1])
        finally:
            done.set()
    for seen in (thread.result() for thread in threads):
        assert seen == sorted(seen) and seen[-1] == 1
    assert any(thread.result()[0] == 0 for thread in threads)
    assert len(predictor.recommend(["u0", "u44"], k=2)) == 4  # a user of each day alone


def test_an_update_that_fails_leaves_the_old_run(days, shop_run, tmp_path):
    predictor = Predictor(days[1])
    before, damaged = answers(predictor), shutil.copytree(days[0], tmp_path / "damaged")
    content = bytearray((damaged / "interactions.safetensors").read_bytes())
    content[-1] ^= 1
    (damaged / "interactions.safetensors").write_bytes(content)
    for path, error, message in [
        (shop_run("next_item"), ConfigError, "does not come from it by init_from"),
        (shop_run("binary"), ConfigError, "is a binary model that gives probability"),
        (damaged, DataError, "interactions.safetensors: .* checksum"),
        (tmp_path / "nowhere", OSError, "nowhere"),
    ]:
        with pytest.raises(error, match=message):
            predictor.update(path)
    assert answers(predictor) == before


@pytest.mark.parametrize("requests", [60, pytest.param(100_000, marks=pytest.mark.slow)])
def test_memory_stays_flat_over_requests_with_new_values(requests, shop_run):
    predictor = Predictor(shop_run("retrieval"))

    def serve(numbers):
        for n in numbers:
            predictor.predict([ASKED[0] | {"user": f"new{n}", "item": n, f"other{n}": 1}] * (1 + n % 7))
            if n % 20 == 0:
                predictor.recommend([f"u{n % 30}"])
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return tracemalloc.get_traced_memory()[0], pa.total_allocated_bytes(), pages * 4096

    if requests < 1000:  # too few to show in the process's size, so Python's allocations are counted
        tracemalloc.start()
    try:
        before, after = serve(range(40 + requests // 50)), serve(range(requests, 2 * requests))
    finally:
        tracemalloc.stop()
    assert (np.subtract(after, before) < [20_000, 1, 8 << 20]).all()


@reads_exports
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in ("binary", "regression"))) for name in RUNS],
)
def test_the_run_folders_of_514ff65_answer(name, tmp_path):
    run = shutil.copytree(RELEASED / f"run-{name}", tmp_path / "run")
    header, *lines = (line.split(",") for line in (RELEASED / "unseen.csv").read_text("utf-8").splitlines())
    rows = [dict(zip(header, line, strict=True)) for line in lines]
    if name in ("retrieval", "next_item"):
        for model in run.glob("model.*"):
            model.unlink()  # which is slow to load
    predictor = Predictor(run)
    assert predictor.predict(rows).to_pydict() == {
        key: pytest.approx(column, abs=1e-5) for key, column in EXPECTED[name]["predict"].items()
    }
    if name in ("retrieval", "next_item"):
        with pytest.raises(DataError, match="set it in the run's config"):
            predictor.recommend()
        config = run / "config.yaml"
        config.write_text(config.read_text().replace("/elsewhere/", f"{RELEASED}/"))
        predictor.update(run)
        assert_same(predictor.recommend(), printed("recommend", run, "--latest"))


@reads_exports
def test_the_run_folder_of_8334f1f_answers():
    folder = RELEASED.with_name("release_0_1")
    rows = pytest.importorskip("pandas").read_csv(folder / "unseen.csv")
    expected = json.loads((folder / "expected.json").read_text())["run"]["portable"]
    assert_same(Predictor(folder / "run").predict(rows), {"probability": expected})


def test_a_run_in_a_store_is_exported_and_served_from_there(store, tmp_path, monkeypatch):
    train_shop(tmp_path / "run", "next_item", f"output={store}/run")
    (empty := tmp_path / "empty").mkdir()
    monkeypatch.chdir(empty)
    de.files.write_bytes(f"{store}/asked.csv", as_file(tmp_path / "asked.csv", ASKED).read_bytes())
    scores, lists = (
        printed("predict", f"{store}/run", f"{store}/asked.csv"),
        printed("recommend", f"{store}/run", "--latest"),
    )

    assert (
        "holds who had which item, for 30 users"
        in distembed("export", f"{store}/run", "dtype=fp32", "portable=false", "evaluate=false").stdout
    )
    predictor = Predictor(f"{store}/run/model.pt2")
    assert predictor.predict(ASKED).to_pydict() == {"score": pytest.approx(scores["score"], abs=1e-5)}
    assert items_by_user(predictor.recommend().to_pydict()) == items_by_user(lists)
    assert predictor.version == de.version_of(f"{store}/run/checkpoints/step-6")
    distembed("recommend", f"{store}/run", "--latest", "--output", f"{store}/best.csv")
    assert (tmp_path / "store/best.csv").read_text() == distembed(
        "recommend", f"{store}/run", "--latest"
    ).stdout
    assert not list(empty.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["pt2", "onnx"])
def test_an_export_without_histories_names_no_user(suffix, store, tmp_path):
    train_shop(tmp_path / "run", "next_item", run := f"output={store}/run")
    run = run.removeprefix("output=")
    distembed("export", run, "dtype=fp32", "histories=false", f"format={suffix}")
    exported, asked = Predictor(f"{run}/model.{suffix}"), {"histories": [[1, 2], []]}
    assert exported.recommend(**asked)["item"] == Predictor(run).recommend(**asked)["item"]
    with pytest.raises(ConfigError, match="made with histories=false"):
        exported.recommend(["u1"])


OWN_MODEL = """
import distembed as de
import torch

class Factors(torch.nn.Module):
    def __init__(self, tables, dense_features):
        super().__init__()
        self.user, self.item = (de.EmbeddingBagCollection(tables[side][:1], device="meta") for side in tables)

    def forward(self, item_dense, item_sparse, user_dense, user_sparse):
        return self.user(user_sparse).values(), self.item(item_sparse).values()
"""


def test_a_runs_own_class_is_imported_only_with_trust(tmp_path):
    own = write(tmp_path / "own.py", OWN_MODEL)
    run = train_shop(tmp_path / "run", "retrieval", f"model.name={own}:Factors")
    own.write_text(f"{OWN_MODEL}\nopen({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(ConfigError, match=r"names Python code to run.*pass trust_code=True"):
        Predictor(run)
    file = as_file(tmp_path / "asked.csv", ASKED)
    for arguments in (
        ("recommend",),
        ("export",),
        ("predict", file),
        ("embeddings", "item", tmp_path / "a.pq"),
    ):
        assert "add --trust-code" in distembed(arguments[0], run, *arguments[1:], status=1).stderr
    assert not (tmp_path / "ran").exists()
    assert_same(
        Predictor(run, trust_code=True).recommend(), printed("recommend", run, "--latest", "--trust-code")
    )


@pytest.mark.slow
def test_tables_in_a_storage_tier_are_served_through_it(shop_run, tmp_path):
    run = train_shop(tmp_path / "run", "regression", "sharding.storage.item.cache_rows=16")
    predictor = Predictor(run)
    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(predictor.predict, [ASKED] * 6):
            assert_same(found, Predictor(shop_run("regression")).predict(ASKED).to_pydict())
