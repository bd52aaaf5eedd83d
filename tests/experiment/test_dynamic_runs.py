"""Runs with `data.dynamic`, from the plan to predictions."""

import random
import re
import shutil

import pytest
import torch

import distembed as de
from distembed.experiment.errors import ConfigError
from distembed.experiment.training.run_folder import RunFolder
from tests.experiment.data.test_dynamic_columns import dynamic_id
from tests.experiment.runs import SMALL, assert_same_run, summary, train, weights
from tests.inference.test_commands import aucs, distembed, predictions, scores_of_the_run
from tests.support.datafiles import write

USERS = ["", *(f"user {n}" for n in range(40))]
TAGS = [str(tag) for tag in (0, -1, 2**32, 2**63 - 1, -(2**63))]
# Too few rows for C3, so that it evicts.
CROWDED = [
    *SMALL,
    "data={dynamic: [C1, C3], table_rows: {C3: 130}}",
    "data.generated.rows=[50,3,2000]",
    "model.dynamic={admit_after: 2, evict: lfu, ttl: 6}",
]


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    """The folder of a file with a text, a list and a vocabulary column, and of a run on it."""
    folder, rng, rows = tmp_path_factory.mktemp("dynamic"), random.Random(0), []
    for _ in range(800):
        user, tags = rng.randrange(len(USERS)), rng.sample(TAGS, rng.randrange(3))
        rows.append([USERS[user], "|".join(tags), rng.choice("abc"), int(user % 3 == 0 or "-1" in tags)])
    write(folder / "clicks.csv", [["user", "tags", "shop", "clicked"], *rows])
    data = "data={label: clicked, dynamic: [user, tags], multi_hot: {tags: '|'}}"
    steps = "train={epochs: 4, batch_size: 64, eval_every: 12, device: cpu}"
    train(None, data, steps, f"data.path={folder / 'clicks.csv'}", f"output={folder / 'run'}")
    return folder


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("crowded") / "run"
    train(None, *CROWDED, f"output={folder}")
    return folder


def test_the_tables_hold_the_ids_of_the_files_values(clicks):
    assert summary(clicks / "run")["auc"] > 0.95
    checkpoint = RunFolder(clicks / "run").best_checkpoint()
    for table, values in ("user", USERS), ("user_linear", USERS), ("tags", TAGS):
        ids = torch.cat([ids for ids, _ in de.iter_rows(checkpoint, table)])
        assert sorted(ids.tolist()) == sorted(map(dynamic_id, values))


@pytest.mark.parametrize("portable", ["true", pytest.param("false", marks=pytest.mark.slow)])
def test_an_export_predicts_as_the_run_and_unknown_values_add_zero(clicks, tmp_path, portable):
    run = shutil.copytree(clicks / "run", tmp_path / "run")
    output = distembed("export", run, "dtype=fp32", f"portable={portable}").stdout
    assert "user: 41 of 128 rows × 16" in output
    assert aucs(output) == [round(summary(run)["auc"], 4)] * 2

    rows = [["user 2", "-1.0|4294967296"], ["", ""], ["new", ""], ["newer", ""], ["new", "17|x"]]
    new = write(tmp_path / "new.csv", [["user", "tags", "shop"], *([*row, "a"] for row in rows)])
    found = predictions(run, new)
    torch.testing.assert_close(found, scores_of_the_run(run, new))
    assert found[2] == found[3] == found[4] != found[1]  # unknown tags add what an empty list does


def test_only_the_other_tables_are_pruned(clicks, tmp_path):
    run = shutil.copytree(clicks / "run", tmp_path / "run")
    output = distembed("export", run, "keep=0.2", "portable=false").stdout
    assert "user: 41 of 128 rows × 16, int8" in output and re.search("shop: [23] of 5 rows", output)
    assert min(aucs(output)) > 0.95

    train(None, *SMALL, "data.dynamic=C1,C2,C3", "train.max_steps=1", f"output={tmp_path / 'all'}")
    assert "keep would be ignored" in distembed("export", tmp_path / "all", "keep=0.6", status=1).stderr


def test_a_resumed_run_ends_as_an_unbroken_one(crowded, tmp_path):
    counters = summary(crowded)["counters"]
    assert counters["evicted"] > 0 and counters["admitted"] > counters["evicted"]
    train(None, *CROWDED, "train.max_steps=7", f"output={tmp_path}")
    with pytest.raises(ConfigError, match=r"cannot resume .* model.dynamic.ttl=7"):
        train(None, f"resume={tmp_path}", "model.dynamic.ttl=7")
    train(None, f"resume={tmp_path}", "train.max_steps=null")
    assert_same_run(tmp_path, crowded)


def test_other_ranks_take_up_the_same_run(ranks, crowded, tmp_path):
    ranks(2, train, *CROWDED, "train.max_steps=7", "sharding.index_dtype=int32", f"output={tmp_path}")
    ranks(3, train, f"resume={tmp_path}", "train.max_steps=null", "sharding.kinds.C3=row_wise")
    assert_same_run(tmp_path, crowded, tolerance=1e-4)
    assert len(weights(tmp_path)["sparse.embedding_bags.C3.ids"]) > 50


def test_plan_makes_one_that_training_takes(crowded, tmp_path):
    distembed("plan", *CROWDED, "--json", tmp_path / "plan.json")
    train(None, *CROWDED, f"sharding.plan={tmp_path / 'plan.json'}", f"output={tmp_path / 'run'}")
    assert_same_run(tmp_path / "run", crowded)
    cluster = "topology={world_size: 16, local_world_size: 8, device_memory: 16GiB}"
    output = distembed("plan", *SMALL, "data={dynamic: [C1], table_rows: {C1: 5e8}}", cluster).stdout
    assert re.search(r"C1 .*500,000,000", output)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.dynamic.ttl=5"], "model.dynamic would be ignored.*data.dynamic"),
        (
            ["data.dynamic=C1", "model.dynamic.evict=fifo"],
            "model.dynamic.evict is 'fifo', expected one of lru",
        ),
        (["data.dynamic=C1", "model.dynamic.admit_after=0"], "model.dynamic.admit_after is 0"),
        (
            ["data.dynamic=C1", "data.table_rows.C1=10", "model.dynamic.evict=null"],
            "table 'C1': .* find no room, and evict is None; start a new run .* data.table_rows",
        ),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        train(None, *SMALL, *settings, f"output={tmp_path}")
