"""`retrieval` and `next_item`, from a file to recommendations, judged from the commands' output alone."""

import math
import random
import shutil
from collections import Counter, defaultdict
from itertools import islice

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F

import distembed as de
from distembed.experiment.config import load_config
from distembed.experiment.errors import DataError
from distembed.experiment.tasks import open_task
from distembed.job import Job
from tests.experiment.runs import CPU, assert_same_run, distembed, printed_rows, summary, train
from tests.support.datafiles import write

TASKS = "retrieval", "next_item"
HEADER = "user", "item", "time", "stars"
ITEMS = [f"{item:04}" for item in range(48)]


def plays():
    """Users keep to one of four genres, and mostly go through it in order. A few repeat an item."""
    pick, rows = random.Random(0), []
    for user in range(90):
        item = pick.randrange(12) * 4 + user % 4
        for step in range([1, 2, 3][user] if user < 3 else pick.randint(4, 11)):
            rows.append(
                (f"u{user}", ITEMS[item], step // 2 * 2 if user % 7 == 0 else step, pick.randint(1, 5))
            )
            item = (item + 4 * pick.choice([1] * 9 + [0, 2])) % 48
    pick.shuffle(rows)
    return rows


ROWS = plays()


def splits(task, rows=ROWS):
    """The rows for training, the rows before the test, and the test rows."""
    if task == "retrieval":
        return rows[:-120], rows[:-120], rows[-120:]
    by_user = defaultdict(list)
    for row in sorted(rows, key=lambda row: row[2]):
        by_user[row[0]].append(row)
    parts = slice(-2), slice(-1), slice(-1, None)
    return [[row for own in by_user.values() for row in own[part]] for part in parts]


def items_by_user(rows):
    found = defaultdict(set)
    for user, item, *_ in rows:
        found[user].add(item)
    return found


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plays")
    for name, rows in ("all", ROWS), ("early", ROWS[:-120]), ("late", ROWS[-120:]):
        write(folder / f"{name}.csv", [HEADER, *rows])
    items = [(n, f"g{n % 4}|all", n / 7) for n in range(47)]
    write(folder / "items.csv", [("item", "genres", "length"), *items])
    write(folder / "users.csv", [("user", "town"), *((f"u{n}", "abcd"[n % 4]) for n in range(90))])
    return folder


def settings(task, files):
    common = [
        f"task={task}",
        "data={user: user, item: item, multi_hot: {genres: '|'}, sparse: [], dense: [length]}",
        f"data.join.item={files / 'items.csv'}",
        "model={embedding_dim: 16, dropout: 0}",
        "train={epochs: 3, negatives: 8, log_every: 4, device: cpu}",
    ]
    if task == "next_item":
        own = "data={time: time, history: 5}", "model={layers: 1, heads: 2}", "train.batch_size=8"
        return [*common, f"data.path={files / 'all.csv'}", *own]
    paths = f"data.path={files / 'early.csv'}", f"data.eval_path={files / 'late.csv'}"
    own = "data={sparse: [town], validation_fraction: 0}", "model.tower=[8]", "train.batch_size=64"
    return [*common, *paths, f"data.join.user={files / 'users.csv'}", *own]


@pytest.fixture(scope="module", params=TASKS)
def task(request):
    return request.param


@pytest.fixture(scope="module")
def run(task, files):
    train(None, *settings(task, files), f"output={files / task}")
    return files / task


def recommended(*arguments):
    lists = defaultdict(dict)
    for row in printed_rows("recommend", *arguments):
        assert list(row) == ["user", "item", "rank", "score"]
        lists[row["user"]][row["item"]] = float(row["score"])
        assert int(row["rank"]) == len(lists[row["user"]])
    return lists


def metrics_of(lists, wanted):
    totals = Counter()
    for user, items in wanted.items():
        hits = [item in items for item in lists[user]]
        totals.update({f"recall@{k}": sum(hits[:k]) / len(items) for k in (10, 20)})
        gains = [1 / math.log2(place + 2) for place in range(10)]
        totals["ndcg@10"] += sum(g * hit for g, hit in zip(gains, hits, strict=False)) / sum(
            gains[: len(items)]
        )
    return {name: total / len(wanted) for name, total in totals.items()}


def test_the_metrics_follow_from_the_recommendations(task, run):
    training, before, test = splits(task)
    seen, wanted, result = items_by_user(before), items_by_user(test), summary(run)
    lists = recommended(run, "--k", 1000)
    assert {user: set(items) for user, items in lists.items()} == {
        user: set(ITEMS) - seen[user] for user, *_ in ROWS
    }
    assert all([*scores.values()] == sorted(scores.values(), reverse=True) for scores in lists.values())
    expected = metrics_of(lists, wanted)
    assert {name: result[name] for name in expected} == pytest.approx(expected)
    assert (result["rows_train"], result["rows_eval"], result["users_eval"]) == (
        len(training),
        len(test),
        len(wanted),
    )

    counts = Counter(item for _, item, *_ in training)
    popular = sorted(dict.fromkeys(item for _, item, *_ in ROWS), key=lambda item: -counts[item])
    baseline = metrics_of(
        {user: [item for item in popular if item not in seen[user]] for user in wanted}, wanted
    )
    assert result["popularity_recall@10"] == pytest.approx(baseline["recall@10"])
    assert result["recall@10"] > 2 * baseline["recall@10"]


def test_predict_gives_the_scores_that_recommend_does(task, run, tmp_path):
    output = distembed("export", run, "dtype=fp32", f"portable={task == 'next_item'}").stdout
    assert output.count(f"ndcg@10 {summary(run)['ndcg@10']:.4f}") == 2
    _, before, _ = splits(task)
    best = {user: next(iter(scores.items())) for user, scores in recommended(run, "--k", 1).items()}
    asked = [(user, item, 99, 0) for user, (item, _) in best.items()]
    file = write(tmp_path / "new.csv", [HEADER, *asked, ("nobody", "9999", 0, 0), *before])
    found = printed_rows("predict", shutil.copy(run / "model.pt2", tmp_path), file, "--keep", "item")
    assert len(found) == len(asked) + 1 + len(before) and math.isfinite(float(found[len(asked)]["score"]))
    for row, (item, score) in zip(found, best.values(), strict=False):
        assert (row["item"], float(row["score"])) == (item, pytest.approx(score, abs=1e-4))


@pytest.mark.slow
def test_an_onnx_export_ranks_as_the_run_does(run):
    output = distembed("export", run, "dtype=fp32", "format=onnx").stdout
    assert output.count(f"ndcg@10 {summary(run)['ndcg@10']:.4f}") == 2


def test_the_towers_vectors_give_the_latest_recommendations(run, tmp_path):
    vectors = {}
    for side in "user", "item":
        distembed("embeddings", run, side, tmp_path / "out.parquet", "--tower")
        vectors |= dict(zip(*pq.read_table(tmp_path / "out.parquet").to_pydict().values(), strict=True))
    lists, seen = recommended(run, "--latest", "--k", 48, "--user", "u7", "--user", "u0"), items_by_user(ROWS)
    assert list(lists) == ["u7", "u0"]
    for user, scores in lists.items():
        expected = {item: np.dot(vectors[user], vectors[item]) for item in set(ITEMS) - seen[user]}
        assert scores == pytest.approx(expected, abs=1e-4)
    refused = distembed("recommend", run, "--user", "nobody", status=1)
    assert "has no user 'nobody'" in refused.stderr and not refused.stdout
    assert "data.path=FILE --latest" in refused.stderr  # or their last row would be held out


def test_new_users_get_recommendations_from_another_file(run, tmp_path):
    file = write(tmp_path / "new.csv", [HEADER, *ROWS, ("nobody", ITEMS[0], 0, 1)])
    assert (
        ITEMS[0] not in recommended(run, f"data.path={file}", "--latest", "--user=nobody", "--k=99")["nobody"]
    )


@pytest.mark.parametrize("world", [2, 3])
def test_ranks_agree_with_one_process(ranks, task, files, tmp_path, world):
    # Adam would turn a gradient that is only rounding error into a whole step.
    sgd = "optimizer={tables: {name: SGD, lr: 0.1}, dense: {name: SGD, lr: 0.1}}"
    samples = {"retrieval": len(ROWS) - 120, "next_item": 119}[task]
    # The last batch has one sample, which leaves the other ranks empty.
    arguments = *settings(task, files), sgd, f"train={{epochs: 2, log_every: 1, batch_size: {samples - 1}}}"
    assert train(None, *arguments, f"output={tmp_path / 'one'}")["steps"] == 4
    ranks(world, train, *arguments, "sharding.kinds.item=row_wise", f"output={tmp_path / 'many'}")
    assert_same_run(tmp_path / "many", tmp_path / "one", tolerance=1e-5)


def test_a_resumed_run_with_dropout_and_dynamic_tables_ends_as_an_unbroken_one(task, files, tmp_path):
    arguments = *settings(task, files), "model.dropout=0.2", "data.dynamic=item", "train.epochs=2"
    train(None, *arguments, f"output={tmp_path / 'whole'}")
    train(None, *arguments, "train.max_steps=5", "train.prefetch=false", f"output={tmp_path / 'parts'}")
    train(None, f"resume={tmp_path / 'parts'}", "train.max_steps=null")
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
    other = write(tmp_path / "other.csv", [HEADER, *ROWS[1:]])
    refused = distembed("train", f"resume={tmp_path / 'parts'}", f"data.path={other}", status=1)
    assert "holds other rows" in refused.stderr


def opened(task, files, *overrides):
    chosen, dataset = open_task(load_config(None, [*settings(task, files), *overrides]))
    return chosen, dataset, de.shard(chosen.build_model(), device="cpu")


@torch.no_grad()
def test_with_every_item_as_a_negative_the_loss_is_the_full_softmax(task, files):
    chosen, dataset, model = opened(
        task, files, "train.negatives=5000", "model.init_range=1", "data.weight=stars"
    )
    found = dataset.interactions
    (batch,) = chosen.batches(dataset, 10**6, Job(CPU), 0, 0)
    items = torch.cat([vectors for _, vectors in chosen.item_vectors(model, found, Job(CPU))])
    numbers = {item: at for at, item in enumerate(found.items.values.to_pylist())}
    training = splits(task)[0]
    assert batch.global_rows == len(training) == len(batch.targets)
    assert sorted(
        zip(batch.targets.tolist(), (batch.weights * dataset.mean_weight).round().tolist(), strict=True)
    ) == sorted((numbers[item], stars) for _, item, _, stars in training)
    losses = F.cross_entropy(model(*batch.inputs)[0] @ items.T, batch.targets, reduction="none")
    torch.testing.assert_close(chosen.loss(model, batch), (losses * batch.weights).sum())


def test_corrected_negatives_count_each_item_once_on_average(task, files, tmp_path):
    pick = random.Random(0)
    rows = [(n % 500, int(8 * pick.random() ** 3), n, 1) for n in range(8000)]
    paths = f"data.path={write(tmp_path / 'skewed.csv', [HEADER, *rows])}", "data.sparse=[]"
    data = ["data={user: user, item: item, time: time}", "data.history=50"]
    data += ["data.split=time"] if task == "retrieval" else []
    chosen, dataset = open_task(load_config(task, [*paths, *data, "train.negatives=2"]))
    counts, steps = np.zeros(8), 500
    for batch in islice(chosen.batches(dataset, 4 if task == "retrieval" else 1, Job(CPU), 0, 0), steps):
        rows_of_items = batch.inputs[1]["item"].values()[batch.negatives[:-1]].numpy() - 2
        counts[rows_of_items] += batch.corrections[:-1].exp().numpy()
    assert counts / steps == pytest.approx(1, abs=0.2)  # uncorrected, these range from 0.3 to 0.95


@torch.no_grad()
def test_sasrec_equals_torchs_transformer_on_each_history_alone(files):
    chosen, dataset, model = opened("next_item", files, "model.layers=2")
    inputs = next(chosen.batches(dataset, 9, Job(CPU), 0, 0)).inputs
    vectors, items = model(*inputs)
    layers = [torch.nn.TransformerEncoderLayer(16, 2, 16, dropout=0, norm_first=True) for _ in model.blocks]
    for layer, block in zip(layers, model.blocks, strict=True):
        (layer.norm1, packed), layer.self_attn.out_proj = block.attention_in, block.attention_out[0]
        layer.self_attn.in_proj_weight, layer.self_attn.in_proj_bias = packed.weight, packed.bias
        layer.norm2, layer.linear1, _, layer.linear2, _ = block.feed_forward
    lengths = inputs[2].lengths().tolist()
    for history, found in zip(inputs[2].values().split(lengths), vectors.split(lengths), strict=True):
        states = 4 * torch.cat([items, model.start])[history] + model.positions[: len(history)]
        for layer in layers:
            states = layer(states, torch.nn.Transformer.generate_square_subsequent_mask(len(history)))
        torch.testing.assert_close(found, model.norm(states))


def test_columns_go_to_the_tower_that_they_describe_and_only_positive_rows_count(tmp_path):
    rows = [(*row, f"g{int(row[1]) % 4}", int(row[0][1:]) % 3 + 0.5, at % 2) for at, row in enumerate(ROWS)]
    path = write(tmp_path / "wide.csv", [(*HEADER, "genre", "age", "screen"), *rows])
    keys = f"data.path={path}", "data={user: user, item: item, label: stars, positive_from: 3}"
    chosen, dataset = open_task(load_config("retrieval", keys))
    assert [chosen.encoder.side(side).columns for side in ("user", "item")] == [
        ["user", "age"],
        ["item", "genre"],
    ]
    assert any(note.startswith("left out") and note.endswith("time, screen") for note in dataset.notes)
    found = dataset.interactions
    pairs = zip(
        found.users.values.take(found.user).to_pylist(),
        found.items.values.take(found.item).to_pylist(),
        strict=True,
    )
    assert sorted(pairs) == sorted(row[:2] for row in ROWS if row[3] >= 3)


@pytest.mark.parametrize(
    ("kind", "keys", "answers"),
    [("retrieval", [], 3), ("next_item", ["data={time: time, label: stars, positive_from: 1}"], 2)],
)
def test_a_line_of_separators_is_skipped_in_training_and_answered_if_it_can_be(tmp_path, kind, keys, answers):
    path = write(tmp_path / "rows.csv", [HEADER, *ROWS[:20], ("",) * 4, *ROWS[20:40]])
    _, dataset = open_task(load_config(kind, [f"data.path={path}", "data={user: user, item: item}", *keys]))
    assert sum(dataset.rows.values()) == 40
    with dataset.encoder.staged(write(tmp_path / "new.csv", "user,item\nu1,1\n,\nu2,2\n")) as rows:
        assert rows.rows == answers


@pytest.mark.parametrize(
    ("side", "message"),
    [
        ("item,genre\ntt0001,a\n", "data.join.item lists none of the keys of .*like 'tt0001'"),
        ("id,title\n1,a\n", "must name its key column 'item'"),
    ],
)
def test_a_side_file_that_cannot_be_joined_says_why(files, tmp_path, side, message):
    keys = f"data.path={files / 'all.csv'}", f"data.join.item={write(tmp_path / 'side.csv', side)}"
    with pytest.raises(DataError, match=message):
        open_task(load_config("retrieval", [*keys, "data={user: user, item: item}"]))


def test_a_file_for_prediction_without_a_header_may_hold_only_the_models_columns(tmp_path):
    keys = f"data.path={write(tmp_path / 'rows.csv', ROWS[:40])}", f"data.columns=[{','.join(HEADER)}]"
    _, dataset = open_task(load_config("retrieval", [*keys, "data={user: user, item: item, sparse: []}"]))
    with dataset.encoder.staged(write(tmp_path / "new.csv", "u1,0007\n")) as rows:
        assert [block.columns["item"].to_text().to_pylist() for block in rows] == [["0007"]]


OWN_MODEL = """
import torch
import distembed as de

class Factors(torch.nn.Module):
    def __init__(self, tables, dense_features, swap=False):
        super().__init__()
        self.user, self.item = (de.EmbeddingBagCollection(tables[side][:1], device="meta") for side in tables)
        self.swap = swap

    def forward(self, item_dense, item_sparse, user_dense, user_sparse):
        vectors = self.user(user_sparse).values(), self.item(item_sparse).values()
        return vectors[::-1] if self.swap else vectors
"""


def test_a_users_own_ranking_model(files, tmp_path):
    own = f"model={{name: '{write(tmp_path / 'own.py', OWN_MODEL)}:Factors', tower: []}}"
    result = train(None, *settings("retrieval", files), own, f"output={tmp_path / 'run'}")
    assert result["recall@10"] > 2 * result["popularity_recall@10"]
    wrong = *settings("retrieval", files), own, "model.options.swap=true", f"output={tmp_path / 'wrong'}"
    assert "expected the users' vectors and the items'" in distembed("train", *wrong, status=1).stderr


@pytest.mark.parametrize(
    ("rows", "overrides", "message"),
    [
        (ROWS, ["data.time=null"], "the task next_item needs data.time=COLUMN"),
        (ROWS, ["data.user=listener"], "there is no column 'listener'"),
        (ROWS, ["data.item=user"], "'user' twice"),
        (ROWS, ["data.sparse=[stars]"], "column 'stars' differs between rows of one item"),
        (ROWS, ["data.dynamic=user"], "'user' cannot be a feature"),
        (ROWS, ["data.split=time"], "data.split would be ignored"),
        (ROWS, ["data.test_fraction=0.5"], "data.test_fraction would be ignored"),
        (ROWS, ["data.validation_fraction=0.5"], "data.validation_fraction would be ignored"),
        (ROWS, ["data.positive_from=3"], "data.label is not"),
        (ROWS, ["data={label: stars, positive_from: 9}"], "no row is left to train on; check data.label"),
        (ROWS, ["model.heads=3"], "expected a divisor of model.embedding_dim"),
        (ROWS, ["model={name: dlrm, layers: 2, heads: 1}"], "expected sasrec"),
        ([*ROWS[:5], ("", 1, 1, 1)], [], "line 7, column 'user': the id is missing"),
        ([("a", 1, 1, 1), ("a", 2, 2, 1), ("b", 1, 1, 1)], [], "some user needs three or more"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_folder(files, tmp_path, rows, overrides, message):
    path = f"data.path={write(tmp_path / 'rows.csv', [HEADER, *rows])}"
    arguments = *settings("next_item", files), path, *overrides, f"output={tmp_path / 'run'}"
    assert message in distembed("train", *arguments, status=1).stderr.splitlines()[-1]
    assert not (tmp_path / "run").exists()
