"""`init_from`: a run on Tuesday's file starts from Monday's."""

import random
import shlex
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch

from distembed.experiment.data import Encoder
from distembed.experiment.errors import ConfigError, DataError
from tests.experiment.runs import assert_same_run, distembed, printed_rows, summary, train
from tests.inference.test_commands import predictions, scores_of_the_run
from tests.support.datafiles import write

HEADER = "user", "item", "shop", "price", "time", "clicked"
SETTINGS = [
    "data={label: clicked, sparse: [item, shop], dense: [price], dynamic: [user], max_vocabulary: 60}",
    "data.hash_rows=50",
    "train={epochs: 3, batch_size: 64, eval_every: 6, log_every: 4, device: cpu}",
]
FROZEN = "optimizer={tables: {lr: 0}, dense: {lr: 0}}", "train.max_steps=1"


def day(users, items, price):
    pick = random.Random(price)
    rows = [(pick.choice(users), pick.choice(items)) for _ in range(700)]
    return [
        (f"u{user}", f"{item:03}", f"s{pick.randrange(200)}", price + pick.random(), at, int(item % 3 == 0))
        for at, (user, item) in enumerate(rows)
    ]


MONDAY, TUESDAY = day(range(30), range(20), 1), day(range(10, 110), range(10, 40), 50)


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    folder = tmp_path_factory.mktemp("days")
    monday = write(folder / "monday.csv", [HEADER, *MONDAY])
    write(folder / "tuesday.csv", [HEADER, *TUESDAY])
    train(None, *SETTINGS, f"data.path={monday}", f"output={folder / 'monday'}")
    train(None, *from_monday(folder), f"output={folder / 'tuesday'}")
    return folder


def from_monday(days):
    return f"init_from={days / 'monday'}", f"data.path={days / 'tuesday.csv'}"


def vectors(run, table, *overrides):
    distembed("embeddings", run, table, run / "vectors.parquet", *overrides)
    return dict(zip(*pq.read_table(run / "vectors.parquet").to_pydict().values(), strict=True))


def test_before_it_learns_it_scores_known_rows_as_the_earlier_run(days, tmp_path):
    """Tuesday's prices are far from Monday's, so a scaling fitted again would show."""
    train(None, *from_monday(days), *FROZEN, f"output={tmp_path}")
    found, expected = (scores_of_the_run(run, days / "monday.csv") for run in (tmp_path, days / "monday"))
    assert torch.equal(found, expected)


def test_known_values_keep_their_rows_and_new_ones_get_their_own(days):
    before, after = (vectors(days / run, "item") for run in ("monday", "tuesday"))
    assert sorted(after) == [f"{item:03}" for item in range(40)]
    assert [item for item in sorted(before) if after[item] == before[item]] == [f"{n:03}" for n in range(10)]
    assert len(set(map(tuple, after.values()))) == 40
    assert summary(days / "tuesday")["auc"] > 0.99

    before = vectors(days / "monday", "user")
    after = vectors(days / "tuesday", "user", f"data.path={days / '*.csv'}")
    assert len(after) > 100
    assert {user for user in before if after[user] == before[user]} >= {f"u{n}" for n in range(10)}


def test_the_optimizers_go_on(days, tmp_path):
    """With other state, the same weights on the same rows would take another step."""
    monday = f"data.path={days / 'monday.csv'}"
    whole = *SETTINGS, monday, "train={batch_size: 1000, eval_every: 100}", "data.validation_fraction=0"
    train(None, *whole, "train.epochs=4", f"output={tmp_path / 'unbroken'}")
    train(None, *whole, "train.epochs=2", f"output={tmp_path / 'first'}")
    train(None, f"init_from={tmp_path / 'first'}", monday, f"output={tmp_path / 'second'}")
    found, expected = (
        scores_of_the_run(tmp_path / run, days / "monday.csv") for run in ("second", "unbroken")
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def test_the_grown_run_exports_and_needs_nothing_of_the_earlier_one(days, tmp_path):
    monday = shutil.copytree(days / "monday", tmp_path / "monday")
    run = tmp_path / "tuesday"
    train(None, *from_monday(days), f"init_from={monday}", "train.max_steps=8", f"output={run}")
    shutil.rmtree(monday)
    train(None, f"resume={run}", "train.max_steps=null")
    assert_same_run(run, days / "tuesday")
    distembed("export", run, "dtype=fp32", "evaluate=false", "portable=false")
    file = days / "tuesday.csv"
    torch.testing.assert_close(predictions(run, file), scores_of_the_run(run, file))


def test_any_world_size_gives_the_same_run(ranks, days, tmp_path):
    ranks(2, train, *from_monday(days), "sharding.kinds.*=row_wise", f"output={tmp_path}")
    assert_same_run(tmp_path, days / "tuesday", tolerance=1e-4)


def test_a_plan_is_made_for_the_grown_tables(days, tmp_path):
    distembed("plan", *from_monday(days), "--json", tmp_path / "plan.json")
    train(None, *from_monday(days), f"sharding.plan={tmp_path / 'plan.json'}", f"output={tmp_path / 'run'}")
    assert_same_run(tmp_path / "run", days / "tuesday")


def test_an_outgrown_plan_gets_advice_that_works(days, tmp_path):
    stale = *from_monday(days), f"sharding.plan={days / 'monday/plan.json'}", f"output={tmp_path}"
    advice = distembed("train", *stale, status=1).stderr.partition("; set ")[2].split()[0]
    train(None, *stale, advice)
    assert_same_run(tmp_path, days / "tuesday")


def test_a_batch_size_from_a_larger_file_gets_a_note(days, tmp_path):
    file = write(tmp_path / "few.csv", [HEADER, *TUESDAY[:300]])
    few = "train", *from_monday(days), f"data.path={file}", "train.max_steps=1"
    kept = distembed(*few, f"output={tmp_path / 'kept'}").stderr
    assert "only 4 steps; train.batch_size=null" in kept
    chosen = distembed(*few, "train.batch_size=null", f"output={tmp_path / 'chosen'}").stderr
    assert "batch 16" in chosen and "train.batch_size=null" not in chosen


def test_saves_build_on_each_other_and_equal_whole_ones(days, tmp_path):
    def shares_files(run):
        return any(file.stat().st_nlink > 1 for file in run.glob("checkpoints/**/*.safetensors"))

    for name in "true", "false":
        roomy = "data.table_rows.item=5000", f"checkpoint.incremental={name}"
        train(None, *from_monday(days), *roomy, f"output={tmp_path / name}")
    assert shares_files(tmp_path / "true") and not shares_files(tmp_path / "false")
    assert_same_run(tmp_path / "true", tmp_path / "false")


def test_the_commonest_new_values_take_the_room_that_is_left(days, tmp_path):
    rows = [*TUESDAY, *[("u1", "039", "s1", 1, 0, 1)] * 40, *[("u1", "031", "s1", 1, 0, 0)] * 40]
    file, run = write(tmp_path / "tuesday.csv", [HEADER, *rows]), tmp_path / "run"
    limited = f"data.path={file}", "data.table_rows.item=24", "train.max_steps=1", f"output={run}"
    output = distembed("train", *from_monday(days), *limited).stderr
    assert "data.table_rows.item leaves no room for 18 more" in output
    assert vectors(run, "item").keys() - vectors(days / "monday", "item").keys() == {"031", "039"}


@pytest.mark.parametrize("task", ["regression", "retrieval", "next_item"])
def test_every_task_trains_on(days, tmp_path, task):
    data = {
        "regression": "data={label: price, sparse: [user, item]}",
        "retrieval": "data={user: user, item: item, sparse: []}",
        "next_item": "data={user: user, item: item, sparse: [], time: time, history: 4}",
    }[task]
    first = f"task={task}", data, "train={epochs: 1, batch_size: 64, device: cpu}"
    monday, tuesday = tmp_path / "monday", tmp_path / "tuesday"
    train(None, *first, f"data.path={days / 'monday.csv'}", f"output={monday}")
    train(None, *from_monday(days), f"init_from={monday}", *FROZEN, f"output={tuesday}")
    before, after = vectors(monday, "item"), vectors(tuesday, "item")
    assert len(after) == 40 and before.items() <= after.items()
    if task == "regression":
        assert torch.equal(*(scores_of_the_run(run, days / "monday.csv") for run in (monday, tuesday)))
    else:
        assert len(printed_rows("recommend", tuesday, "--user", "u100", "--k", 5)) == 5


def test_a_run_of_the_first_release_is_a_start(tmp_path):
    folder = Path(__file__).parents[1] / "fixtures/release_0_1"
    earlier = shutil.copytree(folder / "run", tmp_path / "earlier")
    train(
        None,
        f"init_from={earlier}",
        f"data.path={folder / 'clicks.csv'}",
        *FROZEN,
        f"output={tmp_path / 'run'}",
    )
    assert torch.equal(
        *(scores_of_the_run(run, folder / "clicks.csv") for run in (earlier, tmp_path / "run"))
    )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("task=regression", "with task=regression: it ran with binary"),
        ("model.embedding_dim=8", "with model.embedding_dim=8: it ran with 16"),
        ("optimizer.dense.name=SGD", "with optimizer.dense.name=SGD: it ran with Adam"),
        ("data.dynamic=[user,item]", "cannot change its kind; leave it out of data.dynamic"),
        ("data.item=item", "it ran without that setting, so drop it"),
        ("data.table_rows.item=10", "cannot shrink; set data.table_rows.item=22 or more"),
        ("data.table_rows.shop=99", "is hashed.*set data.table_rows.shop=50"),
        ("data.table_rows.nothing=99", "is not one of the sparse columns"),
        ("data.max_vocabulary=5", "more than 5 of its values are new; raise data.max_vocabulary"),
        ("init_from=nowhere", "expected a run folder"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_run(days, tmp_path, setting, message):
    with pytest.raises((ConfigError, DataError), match=message):
        train(None, *from_monday(days), setting, f"output={tmp_path / 'run'}")
    assert not (tmp_path / "run").exists()


def test_a_missing_column_and_the_same_folder_are_refused(days, tmp_path):
    file = write(tmp_path / "short.csv", [row[1:] for row in (HEADER, *TUESDAY)])
    with pytest.raises(DataError, match="no column 'user'"):
        train(None, *from_monday(days), f"data.path={file}", f"output={tmp_path / 'run'}")
    with pytest.raises(ConfigError, match="set another output"):
        train(None, *from_monday(days), f"output={days / 'monday'}")


def test_resuming_on_other_rows_advises_a_command_that_works(days, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    other_rows = f"resume={days / 'monday'}", f"data.path={days / 'tuesday.csv'}"
    advice = distembed("train", *other_rows, status=1).stderr.partition("with: distembed ")[2]
    distembed(*shlex.split(advice))
    assert_same_run(tmp_path / "NEW_FOLDER", days / "tuesday")


def test_nothing_of_the_earlier_data_is_inherited(days, tmp_path):
    monday, run = days / "monday.csv", tmp_path / "monday"
    first = *SETTINGS, f"data.path={monday}", "train={batch_size: null, max_steps: 1}"
    distembed("plan", *first, "--json", tmp_path / "plan.json")
    held_out = write(tmp_path / "test.csv", [HEADER, *MONDAY[:9]])
    train(None, *first, f"sharding.plan={tmp_path / 'plan.json'}", f"output={run}")
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("eval_path: null", f"eval_path: {held_out}"))
    assert "but not its data; add data.path=FILE" in distembed("train", f"init_from={run}", status=1).stderr

    larger = write(tmp_path / "larger.csv", [HEADER, *TUESDAY * 6])
    printed = distembed(
        "train", f"init_from={run}", f"data.path={larger}", f"output={tmp_path / 'next'}"
    ).stderr
    assert "batch 32" in printed and summary(tmp_path / "next")["rows_eval"] == 840


@pytest.mark.parametrize(
    ("changes", "features", "dense"),
    [
        (["data.sparse=[time,item]", "data.dense=[time,price]"], ["item", "time", "user"], ["price", "time"]),
        (["data.sparse=[item]", "data.dense=[]", "model.top=[8]"], ["item", "user"], []),
    ],
)
def test_features_and_layers_may_change_and_the_others_keep_their_rows(
    days, tmp_path, changes, features, dense
):
    printed = distembed("train", *from_monday(days), *changes, *FROZEN, f"output={tmp_path}").stderr
    assert (
        "features removed since init_from: shop" in printed and "table 'shop' is not in the model" in printed
    )
    encoder, earlier = (Encoder.load(run / "encoder") for run in (tmp_path, days / "monday"))
    assert [feature.name for feature in encoder.features] == features and encoder.dense == dense
    assert encoder.scalings[:1] == earlier.scalings[: len(dense)]
    assert vectors(days / "monday", "item").items() <= vectors(tmp_path, "item").items()
    train(
        None, f"resume={tmp_path}", "optimizer={tables: {lr: 0.15}, dense: {lr: 0.01}}", "train.max_steps=12"
    )
    assert summary(tmp_path)["auc"] > 0.9


def test_a_ranking_run_takes_a_new_feature(tmp_path):
    log = write(
        tmp_path / "log.csv", [("user", "item", "kind"), *((n % 9, n % 14, n % 2) for n in range(126))]
    )
    first = (
        "task=retrieval",
        f"data.path={log}",
        "data={user: user, item: item, sparse: []}",
        "train.max_steps=2",
    )
    train(None, *first, f"output={tmp_path / 'a'}")
    train(
        None,
        f"init_from={tmp_path / 'a'}",
        first[1],
        "data.sparse=[kind]",
        *FROZEN,
        f"output={tmp_path / 'b'}",
    )
    assert vectors(tmp_path / "a", "item") == vectors(tmp_path / "b", "item")
    assert Encoder.load(tmp_path / "b/encoder").side("item").columns == ["item", "kind"]
