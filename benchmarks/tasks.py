"""Each task's defaults on MovieTweetings, beside models that are written here without distembed.

    python benchmarks/tasks.py FOLDER_WITH_ratings.dat_AND_movies.dat [--ranks 1 2 3] [--seed 0] [--only TASK]

Every task is trained by one command line. Its test metric is then computed again from what `predict` or
`recommend` prints. Of distembed, only the random split is used for that.
"""

import argparse
import copy
import csv
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distembed.experiment.config import load_config
from distembed.experiment.data import DataConfig, open_data


class Rating(NamedTuple):
    user: str
    movie: str
    stars: int
    time: int


Splits = Sequence[Sequence[Rating]]  # training, validation, test


def distembed(*arguments: object) -> str:
    done = subprocess.run([sys.executable, "-m", "distembed", *map(str, arguments)], capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode())
    return done.stdout.decode()


def random_splits(ratings: Sequence[Rating], seed: int, scratch: Path) -> Splits:
    """A split depends only on each row's position, so a file of row numbers shows it."""
    (numbers := scratch / "numbers.csv").write_text(
        "id,row\n" + "".join(f"a,{n}\n" for n in range(len(ratings)))
    )
    data = open_data(DataConfig(path=str(numbers), label="row", sparse=["id"]), seed, kind="regression")
    return [[ratings[int(n)] for n in next(data.batches(split, len(ratings))).labels] for split in data.rows]


def last_rows_splits(ratings: Sequence[Rating]) -> Splits:
    by_user = defaultdict(list)
    for rating in sorted(ratings, key=lambda rating: rating.time):
        by_user[rating.user].append(rating)
    return [
        [row for own in by_user.values() for row in own[part]]
        for part in (np.s_[:-2], np.s_[-2:-1], np.s_[-1:])
    ]


def rmse(predictions: Sequence[float], rows: Sequence[Rating]) -> float:
    return float(np.sqrt(np.mean((np.array(predictions) - [row.stars for row in rows]) ** 2)))


def bias_model(splits: Splits) -> float:
    """The test RMSE of mean + user + movie, by ridge regression with the best penalties in validation."""
    training, validation, test = splits
    stars = np.array([row.stars for row in training], float)
    names, codes = zip(
        *(np.unique([row[at] for row in training], return_inverse=True) for at in (0, 1)), strict=True
    )
    results = []
    for penalties in np.ndindex(5, 5):
        biases = [np.zeros(len(each)) for each in names]
        for side in (0, 1) * 30:
            residuals = stars - stars.mean() - biases[1 - side][codes[1 - side]]
            biases[side] = np.bincount(codes[side], residuals) / (
                np.bincount(codes[side]) + 1 + penalties[side]
            )
        user, movie = (dict(zip(*pair, strict=True)) for pair in zip(names, biases, strict=True))
        mean = stars.mean()
        results.append(
            [
                rmse([mean + user.get(row.user, 0) + movie.get(row.movie, 0) for row in rows], rows)
                for rows in (validation, test)
            ]
        )
    return min(results)[1]


def movies_by_user(*parts: Sequence[Rating]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for row in (row for part in parts for row in part):
        found[row.user].append(row.movie)
    return found


def ranking_metrics(lists: Mapping[str, Sequence[str]], held_out: Sequence[Rating]) -> tuple[float, float]:
    """Recall and NDCG at 10."""
    gains, results = 1 / np.log2(np.arange(2, 12)), []
    for user, movies in movies_by_user(held_out).items():
        hits, count = np.isin(lists[user][:10], movies), len(set(movies))
        results.append((hits.sum() / count, hits @ gains / gains[:count].sum()))
    recall, ndcg = np.mean(results, 0)
    return recall, ndcg


class PlainSASRec(nn.Module):
    """The preset's model from torch's own modules. Movie number 0 pads a history, and 1 starts it."""

    def __init__(self, features: Sequence[Tensor], dim: int, history: int, dropout: float) -> None:
        """Each of `features` is [movies, values], padded with zeros."""
        super().__init__()
        self.features = features
        self.bags = nn.ModuleList(
            nn.EmbeddingBag(int(each.max()) + 1, dim, padding_idx=0) for each in features
        )
        for bag in self.bags:
            nn.init.uniform_(bag.weight, -0.05, 0.05)
        self.special, self.positions = (nn.Parameter(0.02 * torch.randn(rows, dim)) for rows in (2, history))
        self.dropout, self.norm = nn.Dropout(dropout), nn.LayerNorm(dim)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(dim, 1, dim, dropout, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        for layer in self.layers:
            layer.self_attn.dropout, layer.dropout = 0.0, nn.Identity()

    def forward(self, histories: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """The vectors of the histories' entries, end to end, and those of the movies from number 2 on."""
        movies = sum(bag(each) for bag, each in zip(self.bags, self.features, strict=True))
        padded = nn.utils.rnn.pad_sequence([torch.tensor(each) for each in histories], batch_first=True)
        states = F.embedding(padded, torch.cat([self.special, movies])) * movies.shape[1] ** 0.5
        states = self.dropout(states + self.positions[: padded.shape[1]])
        for layer in self.layers:
            states = layer(
                states, nn.Transformer.generate_square_subsequent_mask(padded.shape[1]), is_causal=True
            )
        return self.norm(states[padded > 0]), movies


def movie_features(folder: Path, movies: Sequence[str], training: Sequence[Rating]) -> list[Tensor]:
    """Id, year and genres. Values with fewer than two training rows share number 1."""
    lines = (line.split("::") for line in (folder / "movies.dat").read_text("utf-8").splitlines())
    about = {
        movie: ([movie], [title[-5:-1]], genres.split("|") if genres else [])
        for movie, title, genres in lines
    }
    features = []
    for at in range(3):
        counts = Counter(value for row in training for value in about[row.movie][at])
        numbers = {value: n for n, value in enumerate((v for v, count in counts.items() if count > 1), 2)}
        bags = [
            torch.tensor([numbers.get(value, 1) for value in about[movie][at]] or [0]) for movie in movies
        ]
        features.append(nn.utils.rnn.pad_sequence(bags, batch_first=True))
    return features


def plain_sasrec(folder: Path, splits: Splits, seed: int) -> tuple[float, float]:
    """Test recall and NDCG at 10, after training with the full softmax and torch's optimizers."""
    config, movies = load_config("next_item"), sorted({row.movie for part in splits for row in part})
    history, numbers = config.data.history, {movie: number for number, movie in enumerate(movies, 2)}
    torch.manual_seed(seed)
    model = PlainSASRec(
        movie_features(folder, movies, splits[0]), config.model.embedding_dim, history, config.model.dropout
    )
    optimizers = (
        torch.optim.Adagrad(model.bags.parameters(), config.optimizer.tables.lr),
        torch.optim.Adam(
            [each for name, each in model.named_parameters() if "bags" not in name], config.optimizer.dense.lr
        ),
    )

    @torch.no_grad()
    def score(split: int) -> tuple[float, float]:
        seen, users, lists = movies_by_user(*splits[:split]), [row.user for row in splits[split]], {}
        for first in range(0, len(users), 512):
            had = {user: [numbers[movie] for movie in seen[user]] for user in users[first : first + 512]}
            histories = [[1, *own][-history:] for own in had.values()]
            states, vectors = model.eval()(histories)
            scores = states[np.cumsum([len(each) for each in histories]) - 1] @ vectors.T
            for (user, own), row in zip(had.items(), scores, strict=True):
                row[[number - 2 for number in own]] = -torch.inf
                lists[user] = [movies[at] for at in row.topk(10).indices]
        return ranking_metrics(lists, splits[split])

    sequences = [[1, *map(numbers.__getitem__, own)] for own in movies_by_user(splits[0]).values()]
    windows = [
        each[max(stop - history - 1, 0) : stop]
        for each in sequences
        for stop in range(len(each), 1, -history)
    ]
    best, stale, best_state = -1.0, 0, {}
    while stale < 3:
        for chosen in torch.randperm(len(windows)).split(64):
            states, vectors = model.train()([windows[at][:-1] for at in chosen])
            targets = torch.tensor([number - 2 for at in chosen for number in windows[at][1:]])
            F.cross_entropy(states @ vectors.T, targets).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        stale += 1
        if (ndcg := score(1)[1]) > best:
            best, stale, best_state = ndcg, 0, copy.deepcopy(model.state_dict())
    model.load_state_dict(best_state)
    return score(2)


def read_ratings(folder: Path) -> list[Rating]:
    fields = (line.split("::") for line in (folder / "ratings.dat").read_text().splitlines())
    return [Rating(user, movie, int(stars), int(moment)) for user, movie, stars, moment in fields]


def check(task: str, run: Path, folder: Path, seed: int) -> None:
    ratings = read_ratings(folder)
    splits = last_rows_splits(ratings) if task == "next_item" else random_splits(ratings, seed, run.parent)
    if task == "regression":
        (rows := run.parent / "test.csv").write_text(
            "user,movie\n" + "".join(f"{r.user},{r.movie}\n" for r in splits[2])
        )
        distembed("export", run, "dtype=fp32", "evaluate=false")
        predictions = [float(line) for line in distembed("predict", run, rows).split()[1:]]
        print(f"  from predict: rmse {rmse(predictions, splits[2]):.4f}")
        print(f"  user and movie bias model: rmse {bias_model(splits):.4f}")
        return
    lists = defaultdict(list)
    for row in csv.DictReader(distembed("recommend", run).splitlines()):
        lists[row["user"]].append(row["item"])
    print("  from recommend: recall@10 {:.4f}, ndcg@10 {:.4f}".format(*ranking_metrics(lists, splits[2])))
    popular, seen = (
        [movie for movie, _ in Counter(row.movie for row in splits[0]).most_common(400)],
        movies_by_user(*splits[:2]),
    )
    lists = {user: [movie for movie in popular if movie not in seen[user]] for user in lists}
    print("  popularity: recall@10 {:.4f}, ndcg@10 {:.4f}".format(*ranking_metrics(lists, splits[2])))
    if task == "next_item":
        print("  plain torch: recall@10 {:.4f}, ndcg@10 {:.4f}".format(*plain_sasrec(folder, splits, seed)))


def main() -> None:
    tasks = ["regression", "retrieval", "next_item"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=tasks, nargs="+", default=tasks)
    arguments = parser.parse_args()
    for task in arguments.only:
        with tempfile.TemporaryDirectory() as scratch:
            for ranks in arguments.ranks:
                run, started = Path(scratch, str(ranks)), time.perf_counter()
                settings = f"task={task}", f"data.path={arguments.folder}", f"seed={arguments.seed}"
                distembed("train", "movietweetings", *settings, f"output={run}", "--nproc", ranks)
                summary = json.loads((run / "summary.json").read_text())
                names = [
                    name
                    for name in ("rmse", "recall@10", "ndcg@10", "popularity_recall@10")
                    if name in summary
                ]
                metrics = ", ".join(f"{name} {summary[name]:.4f}" for name in names)
                print(
                    f"{task} on {ranks} rank(s), {time.perf_counter() - started:.0f} s: {metrics}", flush=True
                )
            check(task, run, arguments.folder, arguments.seed)


if __name__ == "__main__":
    main()
