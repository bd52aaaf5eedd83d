"""`retrieval` and `next_item`: a user's vector should have its largest inner products with their items.

A model takes `(item_dense, item_sparse, *user_inputs)` and returns the users' vectors and the items'.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import distembed as de
from distembed.comm.ranks import Ranks
from distembed.experiment.data import Dataset
from distembed.experiment.data.batches import rank_shares
from distembed.experiment.data.encoded_rows import EncodedRows, concatenated_ranges
from distembed.experiment.data.hashing import draws, permutation
from distembed.experiment.data.interactions import Interactions, by_user_and_time, number_values
from distembed.experiment.data.splitting import SPLITS, TRAIN, VALIDATION
from distembed.experiment.data.staging import StagedFiles
from distembed.experiment.errors import ConfigError
from distembed.experiment.evaluation import Metrics, RankCounter, popularity_recall
from distembed.experiment.job import Job
from distembed.experiment.ranking_models import START, build_ranking_model
from distembed.experiment.tasks.task import Columns, Task, example_features
from distembed.search import search

_NOTHING = np.empty(0, np.int64)
_ITEMS_AT_ONCE, _USERS_AT_ONCE = 8192, 512  # on a rank, outside training
_UNIFORM, _POPULAR = range(2)


@dataclass(frozen=True)
class RankingBatch:
    """One rank's share of a global batch. Each item that it needs is among the inputs once."""

    inputs: tuple[Any, ...]  # the model's arguments
    targets: Tensor  # [rows] each row's item, as its place among the inputs' items
    weights: Tensor  # [rows]
    negatives: Tensor  # [negatives + 1] places too; the same items on every rank, and a spare
    corrections: Tensor  # [negatives + 1] minus the log of the chance to be among them; -inf for the spare
    columns: Tensor  # [rows] where the target is among the negatives, or else the spare
    global_rows: int


class Ranking(Task):
    goal, higher_is_better = "ndcg@10", True
    validations_per_epoch = 1  # each ranks all items for all users

    def build_model(self) -> nn.Module:
        return build_ranking_model(self.config, self.encoder)

    @abstractmethod
    def query_inputs(self, found: Interactions, users: np.ndarray, split: int) -> tuple[Any, ...]:
        """The model's arguments for these users, as they were before their rows of `split`."""

    def queries(self, vectors: Tensor, inputs: tuple[Any, ...]) -> Tensor:
        """One vector for each user, from the first of the model's results."""
        return vectors

    def features(self, side: str, rows: EncodedRows) -> tuple[Tensor, de.KeyedJaggedTensor]:
        batch = self.encoder.side(side).batch(rows)
        return batch.dense, batch.sparse

    def loss(self, model: nn.Module, batch: RankingBatch) -> Tensor:
        """Softmax cross-entropy. A negative stands for 1 / its chance of items, and the target for itself."""
        queries, items = _vectors(model, batch.inputs, len(batch.targets))
        positives = (queries * F.embedding(batch.targets, items)).sum(1, keepdim=True)
        logits = torch.addmm(batch.corrections, queries, F.embedding(batch.negatives, items).T)
        logits.scatter_(1, batch.columns[:, None], positives)
        return (F.cross_entropy(logits, batch.columns, reduction="none") * batch.weights).sum()

    def _draw_negatives(
        self, found: Interactions, popular: np.ndarray, epoch: int, step: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The distinct items among `popular`, which were drawn by popularity, and among uniform draws; and
        each one's chance to be there. An item with no training row is never one."""
        count, known = self.config.train.negatives, found.trained_items
        uniform = known[draws(count, len(known), self._seed, epoch, step, _UNIFORM)]
        negatives = np.union1d(popular, uniform)
        shares = found.popularity[negatives] / len(found.training)
        return negatives, 1 - (1 - shares) ** len(popular) * (1 - 1 / len(known)) ** count

    def _batch(
        self,
        dataset: Dataset,
        rows: np.ndarray,
        drawn: tuple[np.ndarray, np.ndarray],
        items: np.ndarray,
        user_inputs: tuple[Any, ...],
        global_rows: int,
    ) -> RankingBatch:
        """`items` are ascending, and include the negatives and the items of `rows`."""
        found, (negatives, chances) = interactions_of(dataset), drawn
        targets = found.item[rows]
        return RankingBatch(
            inputs=(*self.features("item", found.items.features.take(items)), *user_inputs),
            targets=torch.from_numpy(items.searchsorted(targets)),
            weights=torch.from_numpy(found.weight[rows] / dataset.mean_weight),
            negatives=torch.from_numpy(np.append(items.searchsorted(negatives), 0)),
            corrections=torch.from_numpy(np.append(-np.log(chances), -np.inf)).float(),
            columns=torch.from_numpy(
                np.where(np.isin(targets, negatives), negatives.searchsorted(targets), len(negatives))
            ),
            global_rows=global_rows,
        )

    @property
    def _seed(self) -> int:
        return self.config.seed % 2**64

    def item_vectors(
        self, model: nn.Module, found: Interactions, job: Job
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """This rank's share of the items, in chunks: their numbers and their vectors."""
        nobody = self.query_inputs(found, _NOTHING, TRAIN)[2:]
        shares = list(_shares(np.arange(len(found.items)), _ITEMS_AT_ONCE, job))
        batches = ((*self.features("item", found.items.features.take(items)), *nobody) for items in shares)
        for inputs, items in zip(self.on_device(model, batches, job), shares, strict=True):
            yield torch.from_numpy(items).to(job.device), _vectors(model, inputs)[1]

    def user_vectors(
        self, model: nn.Module, found: Interactions, users: np.ndarray, split: int, job: Job
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        """This rank's share of `users`, in chunks, with their vectors from before their rows of `split`."""
        shares = list(_shares(users, _USERS_AT_ONCE, job))
        batches = (self.query_inputs(found, some, split) for some in shares)
        for inputs, some in zip(self.on_device(model, batches, job), shares, strict=True):
            yield some, self.queries(_vectors(model, inputs)[0], inputs)

    def best_items(
        self, model: nn.Module, found: Interactions, users: np.ndarray, split: int, k: int, job: Job
    ) -> Iterator[tuple[np.ndarray, Tensor, Tensor]]:
        """A collective. For chunks of this rank's share of `users`: the scores and the numbers, [users, k],
        of the best items among those that a user did not have before `split`. No rank holds all vectors."""
        ranks, chunks = Ranks(job.group, job.device), list(self.item_vectors(model, found, job))
        for some, queries in self.user_vectors(model, found, users, split, job):
            with ranks.together("ranking items"):
                if not queries.isfinite().all():
                    raise de.InputError("a user's vector is not finite; train with lower learning rates")
            seen, counts = found.items_of(some, TRAIN, split)
            excluded = torch.from_numpy(np.column_stack([np.repeat(np.arange(len(some)), counts), seen]))
            yield some, *search("items", [chunks], ranks, queries.float(), k, excluded.to(job.device))

    def evaluate(self, model: nn.Module, dataset: Dataset, split: str, batch_size: int, job: Job) -> Metrics:
        found, number, counter = interactions_of(dataset), SPLITS.index(split), RankCounter(job)
        users = np.flatnonzero(np.diff(found.edges)[:, number])
        for some, _, items in self.best_items(model, found, users, number, RankCounter.DEPTH, job):
            counter.add(items.cpu().numpy(), *found.items_of(some, number, number + 1))
        baseline = popularity_recall(
            found.popularity, found.items_of(users, TRAIN, number), found.items_of(users, number, number + 1)
        )
        sizes = {"users": len(users), "rows": dataset.rows[split]}
        return counter.metrics() | {"popularity_recall@10": baseline, **sizes}

    def output_names(self) -> list[str]:
        return ["score"]


class Retrieval(Ranking):
    kind = "retrieval"

    def query_inputs(self, found: Interactions, users: np.ndarray, split: int) -> tuple[Any, ...]:
        no_items = self.features("item", found.items.features.take(_NOTHING))
        return *no_items, *self.features("user", found.users.features.take(users))

    def batches(
        self, dataset: Dataset, batch_size: int, job: Job, epoch: int, start: int
    ) -> Iterator[RankingBatch]:
        found = interactions_of(dataset)
        order = found.training[permutation(len(found.training), self._seed, epoch)]
        shares = rank_shares(len(order), batch_size, job.rank, job.world_size, start)
        for step, (first, stop, size) in enumerate(shares, start):
            # Every rank knows the global batch, so it looks the other ranks' items up and needs no gather.
            in_batch = found.item[order[step * batch_size :][:size]]
            drawn, rows = self._draw_negatives(found, in_batch, epoch, step), order[first:stop]
            users = self.features("user", found.users.features.take(found.user[rows]))
            yield self._batch(dataset, rows, drawn, drawn[0], users, size)

    def example(self) -> tuple[Any, ...]:
        return *example_features(self.encoder.side("item"), 5), *example_features(
            self.encoder.side("user"), 3
        )

    def outputs(self, model: nn.Module, rows: StagedFiles) -> Iterator[Columns]:
        for block in rows:
            sides = (self.encoder.side(side).batches_of(block, _ITEMS_AT_ONCE) for side in ("item", "user"))
            for item, user in zip(*sides, strict=True):
                users, items = _vectors(model, (item.dense, item.sparse, user.dense, user.sparse))
                yield {"score": (users * items).sum(1)}


class NextItem(Ranking):
    """A sample is a stretch of one user's rows. Each row is predicted from the items of those before it."""

    kind = "next_item"
    largest_batch = 256

    @property
    def _history(self) -> int:
        return self.encoder.config.history

    def _stretches(self, found: Interactions) -> tuple[np.ndarray, np.ndarray]:
        """Where they start, and their lengths. They cover the training rows, cut from each user's last."""
        firsts, ends = found.edges[:, TRAIN], found.edges[:, VALIDATION]
        counts = -((firsts - ends) // self._history)
        stops = np.repeat(ends, counts) - self._history * concatenated_ranges(np.zeros_like(counts), counts)
        starts = np.maximum(stops - self._history, np.repeat(firsts, counts))
        return starts, stops - starts

    def samples(self, dataset: Dataset) -> int:
        return len(self._stretches(interactions_of(dataset))[0])

    def batches(
        self, dataset: Dataset, batch_size: int, job: Job, epoch: int, start: int
    ) -> Iterator[RankingBatch]:
        found, count = interactions_of(dataset), self.config.train.negatives
        starts, lengths = self._stretches(found)
        order = permutation(len(starts), self._seed, epoch)
        starts, lengths = starts[order], lengths[order]
        shares = rank_shares(len(order), batch_size, job.rank, job.world_size, start)
        for step, (first, stop, size) in enumerate(shares, start):
            popular = found.training[draws(count, len(found.training), self._seed, epoch, step, _POPULAR)]
            drawn = self._draw_negatives(found, found.item[popular], epoch, step)
            rows = concatenated_ranges(starts[first:stop], lengths[first:stop])
            before = np.where(rows > found.edges[found.user[rows], TRAIN], found.item[rows - 1], START)
            items, history = _history_among(before, lengths[first:stop], drawn[0], found.item[rows])
            global_rows = int(lengths[step * batch_size :][:size].sum())
            yield self._batch(dataset, rows, drawn, items, (history,), global_rows)

    def query_inputs(self, found: Interactions, users: np.ndarray, split: int) -> tuple[Any, ...]:
        before, lengths = self._last(found.item, found.edges[users, TRAIN], found.edges[users, split])
        items, history = _history_among(before, lengths)
        return *self.features("item", found.items.features.take(items)), history

    def _last(self, items: np.ndarray, firsts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The end of each sequence `[START, *items[first:end]]` that the model reads, and their lengths."""
        lengths = np.minimum(ends - firsts + 1, self._history)
        rows = concatenated_ranges(ends - lengths, lengths)
        return np.where(rows >= np.repeat(firsts, lengths), items[rows], START), lengths

    def queries(self, vectors: Tensor, inputs: tuple[Any, ...]) -> Tensor:
        return vectors.index_select(0, inputs[2].lengths().cumsum(0) - 1)

    def example(self) -> tuple[Any, ...]:
        lengths = torch.tensor([1, min(2, self._history), min(4, self._history)])
        history = de.JaggedTensor(torch.zeros(int(lengths.sum()), dtype=torch.int64), lengths=lengths)
        return *example_features(self.encoder, 5), history

    def columns_to_predict(self) -> list[str]:
        return [*filter(None, (self.encoder.config.user, self.encoder.config.time))]

    def check_rows(self, rows: StagedFiles) -> None:
        if rows.rows:
            self._by_user(rows)

    def _by_user(self, rows: StagedFiles) -> tuple[np.ndarray, np.ndarray]:
        """Each row's user, and the rows by user and time."""
        user, time = self.columns_to_predict()
        users = number_values([rows], user).numbers
        return users, by_user_and_time(rows, time, users, np.arange(len(users)))

    def outputs(self, model: nn.Module, rows: StagedFiles) -> Iterator[Columns]:
        """Scores each row's item after the user's earlier rows in the same file."""
        if not rows.rows:
            return
        users, order = self._by_user(rows)
        places, firsts = order.argsort(), users[order].searchsorted(users)
        features = EncodedRows.join([self.encoder.encode_unlabelled(block) for block in rows])
        for some in _shares(np.arange(len(users)), _USERS_AT_ONCE, Job(torch.device("cpu"))):
            needed, history = _history_among(*self._last(order, firsts[some], places[some]), some)
            inputs = *self.features("item", features.take(needed)), history
            vectors, items = _vectors(model, inputs)
            yield {"score": (self.queries(vectors, inputs) * items[needed.searchsorted(some)]).sum(1)}


def interactions_of(dataset: Dataset) -> Interactions:
    assert dataset.interactions is not None
    return dataset.interactions


def _history_among(
    history: np.ndarray, lengths: np.ndarray, *others: np.ndarray
) -> tuple[np.ndarray, de.JaggedTensor]:
    """The distinct items of `history` and `others`, ascending, and the history as places among them."""
    items = np.unique(np.concatenate([history[history != START], *others]))
    places = np.where(history == START, START, items.searchsorted(history))
    return items, de.JaggedTensor(torch.from_numpy(places), lengths=torch.from_numpy(lengths))


def _shares(numbers: np.ndarray, size: int, job: Job) -> Iterator[np.ndarray]:
    """As many on every rank."""
    for first, stop, _ in rank_shares(len(numbers), size * job.world_size, job.rank, job.world_size, 0):
        yield numbers[first:stop]


def _vectors(model: nn.Module, inputs: tuple[Any, ...], rows: int | None = None) -> tuple[Tensor, Tensor]:
    results = model(*inputs)
    shapes = (
        [tuple(getattr(each, "shape", ())) for each in results] if isinstance(results, tuple | list) else []
    )
    if [len(shape) for shape in shapes] == [2, 2]:
        (users, dim), items = shapes
        if items == (len(inputs[0]), dim) and rows in (None, users):
            return results
    found = f"shapes {shapes}" if shapes else f"a {type(results).__name__}"
    expected = f"[{'users' if rows is None else rows}, dim] and [{len(inputs[0])}, dim]"
    raise ConfigError(f"the model returned {found}, expected the users' vectors and the items': {expected}")
