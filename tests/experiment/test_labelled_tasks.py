"""Several labels, weights, group AUC, regression, a user's own task, and `distembed embeddings`."""

import random
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.metrics import log_loss, mean_absolute_error, roc_auc_score, root_mean_squared_error

from distembed.experiment.config import load_config
from distembed.experiment.tasks.metrics import group_auc
from distembed.experiment.training.model_setup import open_run
from distembed.job import Job
from tests.experiment.runs import CPU, assert_same_run, distembed, printed_rows, summary, train, weights
from tests.support.datafiles import write
from tests.test_manual import examples

HEADER = "user", "item", "click", "buy", "cents", "stars", "weight"
BINARY = "data.label=[click,buy]", "data.weight=weight", "data.user=user"
REGRESSION = "task=regression", "data.label=[cents,stars]", "data.weight=weight"


def sales(count, seed):
    pick = random.Random(seed)
    for _ in range(count):
        user, item = pick.randrange(12), pick.randrange(20)
        click, buy = (int(pick.random() < 0.15 + 0.7 * odd) for odd in (item % 2, user % 2))
        cents, stars = 50_000 + 1000 * item + pick.gauss(0, 500), user % 5 + pick.gauss(0, 0.2)
        yield f"u{user}", f"{item:03}", click, buy, round(cents), round(stars, 2), pick.choice([0, 0.5, 1, 4])


TEST_ROWS = list(sales(150, seed=1))
COLUMNS = dict(zip(HEADER, map(np.array, zip(*TEST_ROWS, strict=True)), strict=True))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sales")
    write(folder / "train.csv", [HEADER, *sales(500, seed=0)])
    write(folder / "test.csv", [HEADER, *TEST_ROWS])
    return folder


def settings(files):
    paths = f"data.path={files / 'train.csv'}", f"data.eval_path={files / 'test.csv'}"
    return *paths, "data.sparse=[user,item]", "train={epochs: 4, batch_size: 64, eval_every: 16, device: cpu}"


@pytest.fixture(scope="module")
def binary_run(files):
    train(None, *settings(files), *BINARY, f"output={files / 'binary'}")
    return files / "binary"


@pytest.fixture(scope="module")
def regression_run(files):
    train(None, *settings(files), *REGRESSION, f"output={files / 'regression'}")
    return files / "regression"


def predicted(run, file, *options):
    distembed("export", run, "dtype=fp32", "evaluate=false", "portable=false", *options)
    rows = printed_rows("predict", run, file, *options)
    return {name: np.array([float(row[name]) for row in rows]) for name in rows[0]}


def mean_auc_of_users(users, labels, scores, weights):
    aucs = [
        roc_auc_score(labels[rows], scores[rows], sample_weight=weights[rows])
        for rows in (users == user for user in set(users.tolist()))
        if len(set(labels[rows & (weights > 0)].tolist())) == 2
    ]
    return np.mean(aucs)


def test_each_labels_weighted_metrics_equal_scikit_learns(binary_run, files):
    found, result = predicted(binary_run, files / "test.csv"), summary(binary_run)
    assert list(found) == ["probability_click", "probability_buy"]
    for label in "click", "buy":
        arguments, weighted = (COLUMNS[label], found[f"probability_{label}"]), COLUMNS["weight"]
        assert result[f"auc_{label}"] > 0.7  # the true probabilities give 0.85
        assert result[f"auc_{label}"] == pytest.approx(
            roc_auc_score(*arguments, sample_weight=weighted), abs=1e-4
        )
        assert result[f"logloss_{label}"] == pytest.approx(log_loss(*arguments, sample_weight=weighted))
        assert result[f"group_auc_{label}"] == pytest.approx(
            mean_auc_of_users(COLUMNS["user"], *arguments, weighted)
        )
    assert result["auc"] == pytest.approx((result["auc_click"] + result["auc_buy"]) / 2)


def test_regression_learns_labels_of_any_unit_and_predicts_in_it(regression_run, files):
    found, result = predicted(regression_run, files / "test.csv"), summary(regression_run)
    for label in "cents", "stars":
        arguments = COLUMNS[label], found[f"prediction_{label}"]
        assert result[f"rmse_{label}"] < 0.5 * COLUMNS[label].std()
        for name, metric in ("rmse", root_mean_squared_error), ("mae", mean_absolute_error):
            expected = metric(*arguments, sample_weight=COLUMNS["weight"])
            assert result[f"{name}_{label}"] == pytest.approx(expected, rel=1e-5)


def test_ranks_agree(ranks, files, regression_run, tmp_path):
    # With a dense column no two rows tie, so the last bit of a score cannot move a user's AUC.
    binary = *settings(files), *BINARY, "data.dense=[stars]"
    train(None, *binary, f"output={tmp_path / 'one'}")
    ranks(3, train, *binary, f"output={tmp_path / 'three'}")
    assert_same_run(tmp_path / "three", tmp_path / "one", tolerance=1e-4)
    result = ranks(2, train, *settings(files), *REGRESSION, f"output={tmp_path / 'regression'}")[0]
    for name in "rmse_cents", "rmse_stars":
        assert result[name] == pytest.approx(summary(regression_run)[name], rel=1e-4)


def test_a_weight_of_two_is_a_row_given_twice(tmp_path):
    rows = [(*row[:-1], 1 + at % 2) for at, row in enumerate(sales(40, seed=0))]
    test = f"data.eval_path={write(tmp_path / 'test.csv', [HEADER, *TEST_ROWS])}"
    common = test, "data={label: click, sparse: [user, item], min_count: 1, validation_fraction: 0}"
    steps = (
        "train={epochs: 2, batch_size: 99, device: cpu}",
        "optimizer={tables: {name: SGD}, dense: {name: SGD}}",
    )
    for name, content, extra in ("weighted", rows, ["data.weight=weight"]), ("twice", rows + rows[1::2], []):
        path = write(tmp_path / f"{name}.csv", [HEADER, *content])
        train(None, f"data.path={path}", *common, *steps, *extra, f"output={tmp_path / name}")
    torch.testing.assert_close(weights(tmp_path / "weighted"), weights(tmp_path / "twice"), rtol=0, atol=1e-7)


def shared_group_auc(group, *columns):
    share = [slice(0, 90), slice(90, 90), slice(90, None)][group.rank()]
    return group_auc(*(column[share] for column in columns), Job(CPU, group))


def test_group_auc_with_ties_and_users_who_span_ranks(ranks):
    generator = torch.Generator().manual_seed(0)
    users, logits, labels, scales = (torch.randint(-n, n, (300,), generator=generator) for n in (40, 3, 1, 9))
    columns = users, logits.float(), labels.float().abs(), scales.float().abs()
    expected = mean_auc_of_users(*(columns[at].numpy() for at in (0, 2, 1, 3)))
    assert ranks(3, shared_group_auc, *columns) == [pytest.approx(expected)] * 3
    assert group_auc(users, logits, torch.ones(300), torch.ones(300), Job(CPU)) is None


OWN_TASK = """
import torch
from distembed.experiment.models import build_model
from distembed.experiment.tasks import Task

class Counts(Task):
    kind, goal, higher_is_better = "regression", "likelihood", True

    def build_model(self):
        return build_model(self.config.model, {each.name: each.rows for each in self.encoder.features}, 0)

    def batches(self, dataset, batch_size, job, epoch, start, split="train"):
        share = {"rank": job.rank, "world_size": job.world_size}
        return dataset.batches(split, batch_size, epoch=epoch, start=start, **share)

    def loss(self, model, batch):
        logs = model(batch.dense, batch.sparse)
        return (logs.exp() - batch.labels * logs).sum()

    def evaluate(self, model, dataset, split, batch_size, job):
        loss = sum(self.loss(model, batch) for batch in self.batches(dataset, batch_size, job, 0, 0, split))
        return {"likelihood": -job.total(loss).item() / dataset.rows[split], "rows": dataset.rows[split]}

    def example(self):
        from distembed.experiment.tasks.task import example_features
        return example_features(self.encoder, 4)

    def output_names(self):
        return ["rate"]

    def outputs(self, model, rows):
        for block in rows:
            for batch in self.encoder.batches_of(block, 100):
                yield {"rate": model(batch.dense, batch.sparse).exp()}

class Unfinished(Task):
    kind = "binary"
"""


def test_a_users_own_task_trains_and_predicts(files, tmp_path):
    own = write(tmp_path / "own.py", OWN_TASK)
    result = train(
        None, *settings(files), f"task={own}:Counts", "data.label=click", f"output={tmp_path / 'run'}"
    )
    rates = predicted(tmp_path / "run", files / "test.csv", "--trust-code")["rate"]
    refused = distembed("predict", tmp_path / "run" / "model.pt2", files / "test.csv", status=1).stderr
    assert "names Python code to run" in refused and "--trust-code" in refused
    assert result["likelihood"] == pytest.approx((COLUMNS["click"] * np.log(rates) - rates).mean(), rel=1e-5)
    assert roc_auc_score(COLUMNS["click"], rates) > 0.7
    for name, message in ("Unfinished", "does not define batches"), ("build_model", "must extend"):
        assert message in distembed("train", f"task={own}:{name}", status=1).stderr


def test_the_manuals_task_resists_outliers(files, tmp_path):
    _, code = examples(Path(__file__).parents[2] / "docs/own-model.md")
    rows = [(*row[:5], row[5] + 40 * (at % 25 == 0), 1) for at, row in enumerate(sales(500, seed=0))]
    common = (
        *settings(files),
        f"data.path={write(tmp_path / 'wild.csv', [HEADER, *rows])}",
        "data.label=stars",
    )
    own = f"task={write(tmp_path / 'robust.py', code)}:Huber"
    robust = train(None, "regression", *common, own, f"output={tmp_path / 'robust'}")
    assert robust["mae"] < train(None, "regression", *common, f"output={tmp_path / 'plain'}")["mae"]


def vectors(run, table, folder, *arguments):
    distembed("embeddings", run, table, folder / "out.parquet", *arguments)
    found = pq.read_table(folder / "out.parquet").to_pydict()
    assert list(found) == ["value", "embedding"] and len(set(found["value"])) == len(found["value"])
    return found["value"], torch.tensor(found["embedding"])


@pytest.mark.parametrize("mapping", ["data.min_count=2", "data.dynamic=item", "data.table_rows.item=9"])
def test_embeddings_are_what_the_model_looks_up_for_values_as_spelt(files, tmp_path, mapping):
    moved = shutil.copy(files / "train.csv", tmp_path)
    options = f"data.path={moved}", "data.label=click", "train.max_steps=8", mapping
    train(None, *settings(files), *options, f"output={tmp_path / 'run'}")
    Path(moved).unlink()
    run, where = open_run(tmp_path / "run", Job(CPU)), ()
    if "min_count" not in mapping:
        error = distembed("embeddings", tmp_path / "run", "item", tmp_path / "out.parquet", status=1).stderr
        assert "add data.path=FILE" in error and not (tmp_path / "out.parquet").exists()
        where = (f"data.path={files / 'train.csv'}",)
    for table in "item", "item_linear":
        values, found = vectors(tmp_path / "run", table, tmp_path, *where)
        assert sorted(values) == [f"{item:03}" for item in range(20)]
        (batch,) = run.encoder.read(write(tmp_path / "all.csv", [HEADER[:2], *(("u0", v) for v in values)]))
        torch.testing.assert_close(found, run.model.sparse(batch.sparse)[f"item@{table}"], rtol=0, atol=0)


def test_a_vocabulary_without_spellings_takes_them_from_the_data(binary_run, tmp_path):
    """As in a run folder of release 0.1."""
    run = shutil.copytree(binary_run, tmp_path / "run")
    words = run / "encoder/vocabulary-1.parquet"
    pq.write_table(pq.read_table(words).drop_columns("spelling"), words)
    expected = vectors(binary_run, "item", tmp_path)[0]
    assert vectors(run, "item", tmp_path)[0] == expected
    assert vectors(run, "item", tmp_path, "data.path=gone.csv")[0] == [str(int(value)) for value in expected]


def test_commands_refuse_what_the_run_does_not_have(binary_run, tmp_path):
    for arguments, message in [
        (("embeddings", binary_run, "iten", tmp_path / "a.parquet"), "did you mean item?"),
        (("embeddings", binary_run, "item", tmp_path / "a.csv"), "name the file a.parquet"),
        (("embeddings", binary_run, "item", tmp_path / "a.parquet", "data.path=b"), "would be ignored"),
        (("recommend", binary_run), "is binary, expected retrieval or next_item"),
    ]:
        assert message in distembed(*arguments, status=1).stderr


@pytest.mark.parametrize(
    ("cell", "arguments", "message"),
    [
        (("weight", -1), BINARY, "line 3, column 'weight': the weight is '-1', expected 0 or more"),
        (("weight", ""), BINARY, "line 3, column 'weight': the weight is missing"),
        (("stars", "n/a"), REGRESSION, "line 3, column 'stars': the label is missing"),
        (("buy", 2), BINARY, "line 3, column 'buy': the label is '2'"),
        (None, ["data.label=[click,click]"], "'click' twice"),
        (None, [*BINARY, "data.user=shopper"], "there is no column 'shopper'"),
        (None, [*BINARY, "data.item=item"], "data.item would be ignored"),
        (None, [*BINARY, "train.negatives=9"], "train.negatives would be ignored"),
        (None, [*BINARY, "model.dropout=0.1"], "model.dropout would be ignored"),
        (None, [*REGRESSION, "data.positive_from=3"], "data.positive_from would be ignored"),
        (None, ["task=ranking"], "expected one of binary, regression"),
    ],
)
def test_a_mistake_gets_one_line(files, tmp_path, cell, arguments, message):
    rows = [list(row) for row in TEST_ROWS]
    if cell:
        rows[1][HEADER.index(cell[0])] = cell[1]
    path = write(tmp_path / "rows.csv", [HEADER, *rows])
    result = distembed(
        "train", *settings(files), f"data.path={path}", *arguments, f"output={tmp_path / 'run'}", status=1
    )
    assert re.search(f"^Error: .*{re.escape(message)}", result.stderr, re.MULTILINE)


def test_a_tasks_defaults_lie_under_any_config():
    config = load_config("movielens", ["task=next_item", "model.embedding_dim=8"])
    assert (config.model.name, config.model.embedding_dim, config.data.positive_from) == ("sasrec", 8, None)
    assert load_config("movielens", ["task=retrieval", "data.positive_from=4"]).data.positive_from == 4
    assert load_config(None, ["task=retrieval"]) == load_config("retrieval")
    assert load_config(None, ["data.label=a,b"]).data.labels == ["a,b"]
