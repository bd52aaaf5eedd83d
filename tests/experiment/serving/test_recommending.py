"""What a user is offered, and what enters their history, judged by plain counts over the logs."""

import shutil
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distembed as de
from distembed.experiment import Predictor
from distembed.experiment.data import DataConfig, open_data
from distembed.experiment.data.features import raw_ids
from tests.experiment.runs import assert_same_run, distembed, finish, python, summary, train
from tests.experiment.serving.shop import HEADER, ITEMS, ROWS, items_by_user, printed, purchases, train_shop
from tests.experiment.test_ranking_tasks import metrics_of
from tests.support.datafiles import as_csv, write

RANKING = "retrieval", "next_item"
ALL_POSITIVE = "data={label: null, positive_from: null}"


def offered(*arguments):
    return items_by_user(printed("recommend", *arguments, "--k", 999))


def had(rows):
    return {
        user: set(items)
        for user, items in items_by_user(
            {"user": [row[0] for row in rows], "item": [row[1] for row in rows]}
        ).items()
    }


def as_sets(lists):
    return {user: set(items) for user, items in lists.items()}


def by_time(task):
    """Settings under which the rows of the last time are the test rows."""
    return (
        ["data={split: time, time: time, test_fraction: 0.1, validation_fraction: 0}"]
        if task == "retrieval"
        else ["data.validation_fraction=0"]
    )


@pytest.mark.parametrize("task", RANKING)
def test_disliked_items_are_not_offered(task, tmp_path):
    # Every user's last row is positive. One user and one item have no positive row at all.
    rows = [(*row[:3], 5, *row[4:]) if row[2] == 5 else row for row in ROWS]
    rows += [("grump", "001", 0, 1, 0, "new", 0.25), ("u3", "050", 0, 1, 0, "", "")]
    run = train_shop(tmp_path / "run", task, *by_time(task), rows=rows)
    assert as_sets(offered(run, "--latest")) == {user: set(ITEMS) - own for user, own in had(rows).items()}

    lists, before = offered(run), had([row for row in rows if row[2] < 5])
    assert as_sets(lists) == {user: set(ITEMS) - own for user, own in before.items()}
    expected = metrics_of(lists, had([row for row in rows if row[2] == 5]))
    assert {name: summary(run)[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("task", RANKING)
def test_with_repeats_what_users_buy_again_is_recommended_and_counted(task, tmp_path):
    rows = [
        (f"u{user}", ITEMS[(2 * user + time % 2) % 24], time, 5, 1, "", "")
        for time in range(6)
        for user in range(36)
    ]
    rows.append(("u0", "007", 0, 1, 0, "", ""))
    settings = (
        *by_time(task),
        "train={max_steps: 40, eval_every: 40, batch_size: 32}",
        "optimizer.tables.lr=0.3",
    )
    run = train_shop(tmp_path / "run", task, *settings, "data.repeats=true", rows=rows)
    lists, wanted = offered(run), had([row for row in rows if row[2] == 5])
    assert as_sets(lists) == {user: set(ITEMS) - ({"007"} if user == "u0" else set()) for user in wanted}
    expected = metrics_of(lists, wanted)
    assert {name: summary(run)[name] for name in expected} == pytest.approx(expected)
    assert expected["recall@10"] > 0.9

    counts = Counter(row[1] for row in rows[:-1] if row[2] < 5)
    popular = {user: [item for item, _ in counts.most_common() if item in lists[user]] for user in wanted}
    assert summary(run)["popularity_recall@10"] == pytest.approx(metrics_of(popular, wanted)["recall@10"])
    if task == "next_item":
        assert len(Predictor(run).recommend(histories=[ITEMS], k=99)) == len(ITEMS)
    plain = train_shop(tmp_path / "plain", task, *by_time(task), rows=rows)
    assert summary(plain)["recall@10"] == 0


def continued(earlier, folder, rows, *settings):
    log = write(folder.with_suffix(".csv"), [HEADER, *rows])
    train(None, f"init_from={earlier}", f"data.path={log}", f"output={folder}", *settings)
    return folder


@pytest.mark.parametrize("task", [pytest.param("retrieval", marks=pytest.mark.slow), "next_item"])
def test_a_series_remembers_every_run_with_the_earlier_folders_gone(task, tmp_path):
    logs = [
        ROWS,
        purchases(1, range(20, 40), range(10, 30), 6),
        purchases(2, range(0, 50, 3), range(24, 36), 12),
    ]
    monday = train_shop(tmp_path / "monday", task, ALL_POSITIVE, *by_time(task))
    tuesday = continued(monday, tmp_path / "tuesday", logs[1])
    whole = continued(tuesday, tmp_path / "whole", logs[2], "train.max_steps=6")
    run = continued(tuesday, tmp_path / "run", logs[2], "train.max_steps=3")
    for folder in monday, tuesday:
        shutil.rmtree(folder)
    train(None, f"resume={run}", "train.max_steps=6")
    assert_same_run(run, whole)

    rows = [row for log in logs for row in log]
    items = {row[1] for row in rows}
    assert as_sets(offered(run, "--latest")) == {user: items - own for user, own in had(rows).items()}
    expected = metrics_of(offered(run), had([row for row in rows if row[2] == 17]))
    assert {name: summary(run)[name] for name in expected} == pytest.approx(expected)
    if task == "next_item":
        predictor, users = Predictor(run), ["u1", "u21", "u22"]  # of one day, of all three, and of two
        histories = [[row[1] for row in rows if row[0] == user] for user in users]
        by_user, by_history = predictor.recommend(users), predictor.recommend(histories=histories)
        assert by_user.drop_columns("user") == by_history.drop_columns("user")


@pytest.mark.parametrize("task", RANKING)
def test_a_log_that_has_grown_counts_once_and_is_not_tested_on_trained_rows(task, tmp_path):
    old = [*{row[:2]: row for row in ROWS}.values()]  # no user has an item twice
    new = [(f"u{user}", "030", 9, 5, 1, "", "") for user in range(25)]
    monday = train_shop(
        tmp_path / "monday", task, ALL_POSITIVE, "data={test_fraction: 0, validation_fraction: 0}", rows=old
    )
    assert (summary(monday)["rows_train"], summary(monday)["rows_eval"], summary(monday)["ndcg@10"]) == (
        len(old),
        0,
        None,
    )
    run = continued(monday, tmp_path / "run", old + new, "data.test_fraction=0.2")
    lists = offered(run)
    tested = {user for user in had(new) if "030" in lists[user]}
    assert summary(run)["rows_eval"] == len(tested) > 0
    assert not any(own & set(lists[user]) for user, own in had(old).items())
    if task == "next_item":
        history = [row[1] for row in sorted(old + new, key=lambda row: row[2]) if row[0] == "u1"]
        predictor = Predictor(run)
        assert predictor.recommend(["u1"])["score"] == predictor.recommend(histories=[history])["score"]


def test_a_run_that_kept_no_rows_passes_on_those_of_its_data(tmp_path):
    """Runs of 514ff65 are like this."""
    monday = train_shop(tmp_path / "monday", "retrieval", ALL_POSITIVE)
    tuesday = continued(monday, tmp_path / "tuesday", later := purchases(1, range(20, 40)))
    for folder in monday, tuesday:
        (folder / "interactions.safetensors").unlink()
    expected = {user: set(ITEMS) - own for user, own in had(ROWS + later).items()}
    for run in tuesday, continued(tuesday, tmp_path / "wednesday", later):
        assert as_sets(offered(run, "--latest")) == expected


@pytest.mark.parametrize("task", RANKING)
def test_a_file_too_small_to_split_gets_answers_from_all_the_runs_items(task, shop_run, tmp_path):
    rows = [("guest", "003", 50, 5, 1, "new|sale|café", 0.75), ("u1", "004", 50, 5, 1, "", 1.0)]
    data = f"data.path={write(tmp_path / 'live.csv', [HEADER, *rows])}"
    expected = {user: set(ITEMS) - had(ROWS + rows)[user] for user in ("guest", "u1")}
    assert as_sets(offered(shop_run(task), data, "--latest")) == expected
    if task == "retrieval":  # the items that the file lacks have all their features still
        before, after = (
            printed("recommend", shop_run(task), *each, "--latest", "--user=u1", "--k=99")
            for each in ([], [data])
        )
        scores = dict(zip(before["item"], before["score"], strict=True))
        assert after["score"] == pytest.approx([scores[item] for item in after["item"]], abs=1e-5)
    assert list(offered(shop_run(task), data)) == ["guest", "u1"]


@pytest.mark.parametrize("task", RANKING)
def test_items_that_only_a_side_file_lists_are_ranked_by_their_features(task, tmp_path):
    listed = [(item, int(item) % 3) for item in [*ITEMS, "070", "071", "073"]]
    side = write(tmp_path / "catalogue.csv", [("item", "shelf"), *listed])
    predictor = Predictor(train_shop(tmp_path / "run", task, ALL_POSITIVE, f"data.join.item={side}"))
    found = predictor.recommend(["u1"], k=99).to_pydict()
    scores = dict(zip(found["item"], found["score"], strict=True))
    assert scores["070"] == scores["073"] != scores["071"]  # spelled as in the file; two share a shelf
    rows = [dict(zip(HEADER, row, strict=True)) for row in ROWS if row[0] == "u1"]
    rows.append({"user": "u1", "item": "071", "time": 99})
    assert predictor.predict(rows)["score"][-1].as_py() == pytest.approx(scores["071"], abs=1e-5)


def test_a_side_files_vectors_describe_items_through_a_series(tmp_path):
    vectors = [[item % 2, item % 3, 0.5] for item in range(40)]
    pq.write_table(pa.table({"item": range(40), "text": vectors}), side := tmp_path / "items.parquet")
    settings = f"data.join.item={side}", "data={sparse: [], dense: [text]}"
    monday = train_shop(tmp_path / "monday", "retrieval", *settings)
    run = continued(monday, tmp_path / "run", ROWS, "data.dense=[text,price]")
    found = printed("recommend", run, "--user", "u1", "--k", 99)
    scores = dict(zip(found["item"], found["score"], strict=True))
    assert scores["30"] == scores["36"] and len({scores[str(item)] for item in range(30, 36)}) == 6
    new = {"user": "u1", "item": 99, "tags": [], "price": None, "text": vectors[31]}
    assert Predictor(run).predict([new])["score"].to_pylist() == pytest.approx([scores["31"]], abs=1e-5)


def test_a_side_file_may_be_only_a_list_of_items(tmp_path):
    side = write(tmp_path / "catalogue.csv", [("item", "title"), ("new", "A new one"), ("001", "Known")])
    run = train_shop(tmp_path / "run", "retrieval", f"data.join.item={side}", "data.sparse=[]")
    assert "new" in offered(run, "--user", "u1")["u1"]


def test_only_strictly_earlier_positive_rows_are_a_history(shop_run):
    predictor = Predictor(shop_run("next_item"))

    def scores(*rows):
        rows = [
            dict(zip(("item", "time", "stars"), row, strict=False), user="a", tags="", price=1)
            for row in rows
        ]
        return predictor.predict(rows)["score"].to_pylist()

    history = [(1, 10, 5), (2, 20, 2)]
    alone = [scores(*history, (item, 30, None))[-1] for item in (3, 4, 5)]
    assert scores(*history, (3, 30, 5), (4, 30, 5), (5, 30, 5))[2:] == pytest.approx(alone, abs=1e-6)
    ignored = (6, 15, 1), (7, 25, None), (8, 40, 5)  # disliked, with no outcome yet, and later
    assert scores((3, 30, 5), *ignored, *history)[0] == pytest.approx(alone[0], abs=1e-6)
    assert scores((1, 10), (2, 20), (3, 30))[-1] == pytest.approx(alone[0], abs=1e-6)  # with no labels
    assert scores(*history, (6, 25, 2), (3, 30, None))[-1] != pytest.approx(alone[0], abs=1e-4)
    late = 1_700_000_000_000_000_000  # float64 cannot tell these nanoseconds apart
    assert scores((1, late, 5), (2, late + 1, 5), (3, late + 2, 5))[-1] == pytest.approx(alone[0], abs=1e-6)


@pytest.mark.parametrize(
    ("task", "setting", "message"),
    [
        ("next_item", "data.sparse=[user,item]", "'user' cannot be a feature; leave it out of data.sparse"),
        ("next_item", "data.sparse=[User]", "name the same column"),
        ("next_item", "data.sparse=[time]", "column 'time' differs between rows of one item"),
        ("next_item", "data.table_rows.user=50", "not one of the sparse columns"),
        ("retrieval", "data.time=time", "go together"),
        ("binary", "data.repeats=true", "data.repeats would be ignored"),
    ],
)
def test_a_named_column_that_the_task_would_not_use_is_an_error(task, setting, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train_shop(tmp_path / "run", task, setting)


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_a_labelled_task_trains_on_every_row(task, tmp_path):
    run = train_shop(tmp_path / "run", task, "data={test_fraction: 0, validation_fraction: 0}")
    result = summary(run)
    assert (result["rows_train"], result["rows_eval"], result["best_step"]) == (len(ROWS), 0, 6)
    assert result["auc" if task == "binary" else "rmse"] is None


def test_ids_that_start_with_a_dash_come_out_as_they_went_in(tmp_path):
    rows = [(f"-Ab_{user}", f"-é{item}-", *rest) for user, item, *rest in ROWS]
    run = train_shop(
        tmp_path / "run",
        "retrieval",
        "data.sparse=[]",
        f"data.join.item={write(tmp_path / 'items.csv', [['item', 'x'], [rows[0][1], 1]])}",
        rows=rows,
    )
    found = printed("recommend", run)
    assert {*found["user"]} == {row[0] for row in rows} and {*found["item"]} <= {row[1] for row in rows}
    distembed("recommend", run, "--output", tmp_path / "best.parquet")
    assert pq.read_table(tmp_path / "best.parquet").to_pydict() == found | {
        "score": pytest.approx(found["score"])
    }


def test_users_and_items_are_hashed_only_on_request(tmp_path, monkeypatch):
    log = write(tmp_path / "log.csv", [HEADER, *ROWS])
    monkeypatch.setattr(DataConfig, "max_vocabulary", 3)  # as if that were the default

    def mappings(limit):
        config = DataConfig(str(log), user="user", item="item", sparse=["price"], max_vocabulary=limit)
        return [feature.mapping for feature in open_data(config, 0, kind="retrieval").encoder.features]

    assert mappings(3) == ["vocabulary", "vocabulary", "hash"] and mappings(4) == ["hash"] * 3


def test_a_dynamic_tables_users_are_named_with_the_files_gone(shop_run, tmp_path):
    distembed("embeddings", shop_run("retrieval"), "user", tmp_path / "users.parquet")
    (ids, rows), *_ = de.iter_rows(shop_run("retrieval") / "checkpoints/step-6", "user")
    found = pq.read_table(tmp_path / "users.parquet")
    assert raw_ids(found["value"].combine_chunks()).tolist() == ids.tolist() and len(ids) > 20
    assert found["embedding"].to_pylist() == rows.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("task", ["binary", "retrieval"])
def test_an_export_is_scored_on_the_runs_own_test_rows_or_not_at_all(task, tmp_path):
    monday, goal = train_shop(tmp_path / "monday", task), "logloss" if task == "binary" else "ndcg@10"
    run = continued(monday, tmp_path / "run", ROWS + purchases(1, start=6))
    assert distembed("export", run, "dtype=fp32").stdout.count(f" {summary(run)[goal]:.4f}") >= 2
    write(run.with_suffix(".csv"), [HEADER, *purchases(2), *ROWS])
    assert "not measured" in distembed("export", run).stdout


def test_earlier_items_keep_their_spelling_and_scores_when_files_have_decimal_commas(tmp_path):
    def with_commas(name, rows):
        return write(tmp_path / name, as_csv([HEADER, *rows], delimiter=";").replace(".", ","))

    monday = train_shop(tmp_path / "monday", "retrieval", f"data.path={with_commas('a', ROWS)}")
    later = f"data.path={with_commas('b', purchases(1, range(40, 60), range(30, 50)))}"
    run = continued(monday, tmp_path / "run", [], later, "optimizer={tables: {lr: 0}, dense: {lr: 0}}")
    before, after = (
        printed("recommend", each, "--latest", "--user", "u1", "--k", 99) for each in (monday, run)
    )
    scores = dict(zip(after["item"], after["score"], strict=True))
    assert [scores[item] for item in before["item"]] == pytest.approx(before["score"], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("task", RANKING)
def test_ranks_continue_a_series_as_one_process_does(task, ranks, tmp_path):
    # Adam would turn a gradient that is only rounding error into a whole step.
    sgd = "optimizer={tables: {name: SGD, lr: 0.1}, dense: {name: SGD, lr: 0.1}}", "model.dropout=0"
    monday = train_shop(tmp_path / "monday", task, *sgd, "data.repeats=true")
    one = continued(monday, tmp_path / "one", ROWS[60:] + purchases(1, range(20, 40), start=6))
    ranks(2, train, f"init_from={monday}", f"data.path={one}.csv", f"output={tmp_path / 'two'}")
    assert_same_run(tmp_path / "two", one, tolerance=1e-5)
    assert len({(run / "interactions.safetensors").read_bytes() for run in (one, tmp_path / "two")}) == 1


@pytest.mark.slow
def test_the_command_recommends_on_an_accelerator_as_on_the_cpu(shop_run, tmp_path):
    arguments = "recommend", shop_run("next_item"), "--latest", "--user=u1", "--k=3"
    command = "-m", "tests.support.stand_in", "-m", "distembed", *arguments, "--output", tmp_path / "best.pq"
    with python(*command, cwd=Path(__file__).parents[3]) as process:
        finish(process)
    expected = printed(*arguments)
    found = pq.read_table(tmp_path / "best.pq").to_pydict()
    assert found == expected | {"score": pytest.approx(expected["score"], abs=1e-4)}
