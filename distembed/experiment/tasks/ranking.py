"""The tasks `retrieval` and `next_item`, which rank items by their inner product with a user's vector, the
*query*. Users and items are indices into `Interactions`, a *row* is one interaction of a user with an item,
and a *history* is a user's items, oldest first. `split` is `TRAIN`, `VALIDATION`, `TEST` or `AFTER_ALL_ROWS`.

A model takes `(item_dense, item_sparse, *user_inputs)` and returns the users' vectors and the items'.
"""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import distembed as de
from distembed.experiment.data import Dataset, Encoder
from distembed.experiment.data.batches import rank_shares
from distembed.experiment.data.cells import CellBlock
from distembed.experiment.data.encoded_rows import EncodedRows, concatenated_ranges
from distembed.experiment.data.hashing import permutation, uniform_draws
from distembed.experiment.data.interaction_reader import number_values, row_times
from distembed.experiment.data.interactions import Interactions, ItemsByUser
from distembed.experiment.data.parsing import BadValue, is_missing, parse_labels
from distembed.experiment.data.splitting import SPLITS, TRAIN, VALIDATION
from distembed.experiment.errors import ConfigError
from distembed.experiment.models import build_ranking_model
from distembed.experiment.models.ranking import START
from distembed.experiment.tasks.metrics import Metrics, RankCounter, popularity_recall
from distembed.experiment.tasks.task import Columns, ModelInputs, Task, example_features
from distembed.job import Job

_NOTHING = np.empty(0, np.int64)
_ITEMS_AT_ONCE, _USERS_AT_ONCE = 8192, 512  # on a rank, outside training
_UNIFORM, _POPULAR = range(2)

ItemVectors = tuple[Tensor, Tensor]  # the indices of some items, and their vectors


@dataclass(frozen=True)
class RankingBatch:
    """One rank's share of a global training batch. `inputs` hold each item that the share needs once."""

    inputs: ModelInputs  # the model's arguments
    targets: Tensor  # [rows] each row's item, as its position among the inputs' items
    weights: Tensor  # [rows]
    negatives: Tensor  # [negatives + 1] likewise, the same items on every rank; the last is a spare column
    corrections: Tensor  # [negatives + 1] -log(probability of being drawn), and -inf for the spare column
    columns: Tensor  # [rows] the target's column of the logits: the spare, unless it is among the negatives
    global_rows: int  # the number of rows over all ranks


class Ranking(Task):
    """The base of the tasks that rank items by their inner product with a user's vector.

    The model takes `(item_dense, item_sparse, *user_inputs)`, and returns the users' vectors and the items'.
    It is trained with a sampled softmax, and scored by `recall@10`, `recall@20` and `ndcg@10`.
    """

    goal, higher_is_better = "ndcg@10", True
    validations_per_epoch = 1  # each ranks all items for all users

    def build_model(self) -> nn.Module:
        return build_ranking_model(self.config, self.encoder)

    @abstractmethod
    def query_inputs(self, interactions: Interactions, users: np.ndarray, split: int) -> ModelInputs:
        """Returns the model's arguments that give these users' vectors, from their rows before `split`."""

    def queries(self, vectors: Tensor, inputs: ModelInputs) -> Tensor:
        """Returns `[users, dim]` from `vectors`, the model's first output for `inputs`.

        By default that has one vector for each user already. `NextItem` takes the last of each history.
        """
        return vectors

    def features(self, side: str, rows: EncodedRows) -> tuple[Tensor, de.KeyedJaggedTensor]:
        """Returns the model's `(dense, sparse)` inputs for `rows` of the `side` "user" or "item"."""
        batch = self.sides[side].batch(rows)
        return batch.dense, batch.sparse

    @cached_property
    def sides(self) -> dict[str, Encoder]:
        """The encoders of the "user" features and of the "item" features."""
        return {side: self.encoder.side(side) for side in ("user", "item")}

    def loss(self, model: nn.Module, batch: RankingBatch) -> Tensor:
        """Returns the sampled softmax loss, with the logQ correction on the negatives only."""
        queries, items = _call_model(model, batch.inputs, len(batch.targets))
        positives = (queries * F.embedding(batch.targets, items)).sum(1, keepdim=True)
        logits = torch.addmm(batch.corrections, queries, F.embedding(batch.negatives, items).T)
        logits.scatter_(1, batch.columns[:, None], positives)
        return (F.cross_entropy(logits, batch.columns, reduction="none") * batch.weights).sum()

    def _draw_negatives(
        self, interactions: Interactions, popular: np.ndarray, epoch: int, step: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns a step's distinct negative items, ascending, and each one's probability of being drawn.

        They are the items `popular`, which the caller drew by popularity, and `train.negatives` uniform draws
        among the items that have training rows.
        """
        num_uniform, known = self.config.train.negatives, interactions.trained_items
        uniform = known[uniform_draws(num_uniform, len(known), self._seed, epoch, step, _UNIFORM)]
        negatives = np.union1d(popular, uniform)
        shares = interactions.popularity[negatives] / len(interactions.training)
        return negatives, 1 - (1 - shares) ** len(popular) * (1 - 1 / len(known)) ** num_uniform

    def _build_batch(
        self,
        dataset: Dataset,
        rows: np.ndarray,
        drawn: tuple[np.ndarray, np.ndarray],
        items: np.ndarray,
        user_inputs: ModelInputs,
        global_rows: int,
    ) -> RankingBatch:
        """Builds the training batch of the interactions `rows`.

        `drawn` is the result of `_draw_negatives`. `items` are the ascending items to embed, and include the
        rows' targets and the negatives.
        """
        interactions, (negatives, probabilities) = interactions_of(dataset), drawn
        targets = interactions.item[rows]
        return RankingBatch(
            inputs=(*self.features("item", interactions.items.features.take(items)), *user_inputs),
            targets=torch.from_numpy(items.searchsorted(targets)),
            weights=torch.from_numpy(interactions.weight[rows] / dataset.mean_weight),
            negatives=torch.from_numpy(np.append(items.searchsorted(negatives), 0)),
            corrections=torch.from_numpy(np.append(-np.log(probabilities), -np.inf)).float(),
            columns=torch.from_numpy(
                np.where(np.isin(targets, negatives), negatives.searchsorted(targets), len(negatives))
            ),
            global_rows=global_rows,
        )

    @property
    def _seed(self) -> int:
        return self.config.seed % 2**64

    def item_vectors(self, model: nn.Module, interactions: Interactions, job: Job) -> Iterator[ItemVectors]:
        """Yields chunks of `(item indices, vectors)` for this rank's share of the candidate items."""
        nobody = self.query_inputs(interactions, _NOTHING, TRAIN)[2:]
        shares = list(_rank_chunks(interactions.candidates, _ITEMS_AT_ONCE, job))
        batches = (
            (*self.features("item", interactions.items.features.take(items)), *nobody) for items in shares
        )
        for inputs, items in zip(self.on_device(model, batches, job), shares, strict=True):
            yield torch.from_numpy(items).to(job.device), _call_model(model, inputs)[1]

    def user_vectors(
        self, model: nn.Module, interactions: Interactions, users: np.ndarray, split: int, job: Job
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Yields `(users, vectors)` chunks of this rank's share of `users`, from rows before `split`."""
        shares = list(_rank_chunks(users, _USERS_AT_ONCE, job))
        batches = (self.query_inputs(interactions, some, split) for some in shares)
        for inputs, some in zip(self.on_device(model, batches, job), shares, strict=True):
            yield some, self.queries(_call_model(model, inputs)[0], inputs)

    def best_items(
        self,
        model: nn.Module,
        interactions: Interactions,
        items: list[ItemVectors],
        users: np.ndarray,
        split: int,
        k: int,
        job: Job,
    ) -> Iterator[tuple[np.ndarray, Tensor, Tensor]]:
        """Yields `(users, scores, item indices)` chunks: the best `k` items for this rank's share of `users`.

        Scores and indices are `[users, k]`. Items that a user had before `split` are left out, unless
        `data.repeats` is set. `items` are this rank's `item_vectors`. Collective.
        """
        for some, queries in self.user_vectors(model, interactions, users, split, job):
            excluded = interactions.excluded(some, split, self.config.data.repeats)
            yield some, *top_items(queries, items, excluded, k, job)

    def evaluate(self, model: nn.Module, dataset: Dataset, split: str, batch_size: int, job: Job) -> Metrics:
        interactions, number, counter = interactions_of(dataset), SPLITS.index(split), RankCounter(job)
        users = np.flatnonzero(np.diff(interactions.edges)[:, number])
        vectors = list(self.item_vectors(model, interactions, job))
        for some, _, items in self.best_items(
            model, interactions, vectors, users, number, RankCounter.DEPTH, job
        ):
            counter.add(items.cpu().numpy(), *interactions.items_of(some, number, number + 1))
        excluded = interactions.excluded(users, number, self.config.data.repeats)
        baseline = popularity_recall(
            interactions.popularity, excluded, interactions.items_of(users, number, number + 1)
        )
        sizes = {"users": len(users), "rows": dataset.rows[split]}
        return counter.metrics() | {"popularity_recall@10": baseline, **sizes}

    def output_names(self) -> list[str]:
        return ["score"]


class Retrieval(Ranking):
    """Ranks items for a user who is known by id and features. Its built-in model has two towers.

    The negatives are the items of the global batch, and `train.negatives` uniform draws.
    """

    kind = "retrieval"

    def query_inputs(self, interactions: Interactions, users: np.ndarray, split: int) -> ModelInputs:
        no_items = self.features("item", interactions.items.features.take(_NOTHING))
        return *no_items, *self.features("user", interactions.users.features.take(users))

    def batches(
        self, dataset: Dataset, batch_size: int, job: Job, epoch: int, start: int
    ) -> Iterator[RankingBatch]:
        interactions = interactions_of(dataset)
        order = interactions.training[permutation(len(interactions.training), self._seed, epoch)]
        shares = rank_shares(len(order), batch_size, job.rank, job.world_size, start)
        for step, (first, stop, size) in enumerate(shares, start):
            # Every rank knows the global batch, so it looks the other ranks' items up and needs no gather.
            in_batch = interactions.item[order[step * batch_size :][:size]]
            drawn, rows = self._draw_negatives(interactions, in_batch, epoch, step), order[first:stop]
            users = self.features("user", interactions.users.features.take(interactions.user[rows]))
            yield self._build_batch(dataset, rows, drawn, drawn[0], users, size)

    def example(self) -> ModelInputs:
        return *example_features(self.encoder.side("item"), 5), *example_features(
            self.encoder.side("user"), 3
        )

    def outputs(self, model: nn.Module, rows: Iterable[CellBlock]) -> Iterator[Columns]:
        for block in rows:
            sides = (self.sides[side].batches_of(block, _ITEMS_AT_ONCE) for side in ("item", "user"))
            for item, user in zip(*sides, strict=True):
                users, items = _call_model(model, (item.dense, item.sparse, user.dense, user.sparse))
                yield {"score": (users * items).sum(1)}


class NextItem(Ranking):
    """Predicts a user's next item from their earlier items. Its built-in model is SASRec.

    A sample is a sequence of up to `data.history` of one user's rows. Each is predicted from those before it.
    """

    kind = "next_item"
    largest_batch = 256

    @property
    def _max_history(self) -> int:
        """The length at which a history is cut: `data.history`."""
        return self.encoder.config.history

    def _training_sequences(self, interactions: Interactions) -> tuple[np.ndarray, np.ndarray]:
        """Cuts each user's training rows, from the end, into sequences of at most `data.history` rows.

        Returns each sequence's first row and length.
        """
        firsts, ends = interactions.edges[:, TRAIN], interactions.edges[:, VALIDATION]
        counts = -((firsts - ends) // self._max_history)
        stops = np.repeat(ends, counts) - self._max_history * concatenated_ranges(
            np.zeros_like(counts), counts
        )
        starts = np.maximum(stops - self._max_history, np.repeat(firsts, counts))
        return starts, stops - starts

    def samples(self, dataset: Dataset) -> int:
        return len(self._training_sequences(interactions_of(dataset))[0])

    def batches(
        self, dataset: Dataset, batch_size: int, job: Job, epoch: int, start: int
    ) -> Iterator[RankingBatch]:
        interactions, count = interactions_of(dataset), self.config.train.negatives
        starts, lengths = self._training_sequences(interactions)
        order = permutation(len(starts), self._seed, epoch)
        starts, lengths = starts[order], lengths[order]
        shares = rank_shares(len(order), batch_size, job.rank, job.world_size, start)
        for step, (first, stop, size) in enumerate(shares, start):
            popular = interactions.training[
                uniform_draws(count, len(interactions.training), self._seed, epoch, step, _POPULAR)
            ]
            drawn = self._draw_negatives(interactions, interactions.item[popular], epoch, step)
            rows = concatenated_ranges(starts[first:stop], lengths[first:stop])
            before = np.where(
                rows > interactions.edges[interactions.user[rows], TRAIN], interactions.item[rows - 1], START
            )
            items, history = _index_history(before, lengths[first:stop], drawn[0], interactions.item[rows])
            global_rows = int(lengths[step * batch_size :][:size].sum())
            yield self._build_batch(dataset, rows, drawn, items, (history,), global_rows)

    def query_inputs(self, interactions: Interactions, users: np.ndarray, split: int) -> ModelInputs:
        return self._history_inputs(interactions.items.features, interactions.histories(users, split))

    def _history_inputs(self, item_features: EncodedRows, histories: ItemsByUser) -> ModelInputs:
        """Returns the model's arguments for `histories`, whose entries index `item_features`.

        They are the dense and sparse features of the distinct items, and the histories as positions among
        those.
        """
        entries, lengths = histories
        items, history = _index_history(
            *self._truncate_histories(entries, lengths.cumsum() - lengths, lengths.cumsum())
        )
        return *self.features("item", item_features.take(items)), history

    def history_vectors(self, model: nn.Module, features: EncodedRows, histories: ItemsByUser) -> Tensor:
        """Returns each history's query vector. A history's entries are indices into the items' `features`."""
        inputs = self._history_inputs(features, histories)
        return self.queries(_call_model(model, inputs)[0], inputs)

    def _truncate_histories(
        self, items: np.ndarray, firsts: np.ndarray, ends: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Cuts each `[START, *items[first:end]]` to its last `data.history`. Returns entries and lengths."""
        lengths = np.minimum(ends - firsts + 1, self._max_history)
        rows = concatenated_ranges(ends - lengths, lengths)
        entries, within = np.full(len(rows), START), rows >= np.repeat(firsts, lengths)
        entries[within] = items[rows[within]]
        return entries, lengths

    def queries(self, vectors: Tensor, inputs: ModelInputs) -> Tensor:
        return vectors.index_select(0, cast(de.JaggedTensor, inputs[2]).lengths().cumsum(0) - 1)

    def example(self) -> ModelInputs:
        lengths = torch.tensor([1, min(2, self._max_history), min(4, self._max_history)])
        history = de.JaggedTensor(torch.zeros(int(lengths.sum()), dtype=torch.int64), lengths=lengths)
        return *example_features(self.encoder, 5), history

    def columns_to_predict(self) -> list[str]:
        return [*filter(None, (self.encoder.config.user, self.encoder.config.time))]

    def check_rows(self, rows: Iterable[CellBlock]) -> None:
        if any(map(len, rows)):
            self._find_histories(rows)

    def _find_histories(self, rows: Iterable[CellBlock]) -> tuple[np.ndarray, np.ndarray]:
        """Finds the history of each row of a file to score: its user's strictly earlier positive rows.

        Returns the indices of all positive rows, sorted by user and time, and `[rows, 2]`: each row's history
        as a `(start, stop)` in those.
        """
        config = self.encoder.config
        assert config.user is not None
        users, times = number_values([rows], config.user).numbers, row_times(rows, config)
        order = np.lexsort((times, users))
        users, times = users[order], times[order]
        positive = np.concatenate([self._positive_mask(block) for block in rows])[order]
        new_user = np.append(True, users[1:] != users[:-1])
        new_time = new_user | np.append(True, times[1:] != times[:-1])
        before, ranges = positive.cumsum() - positive, np.empty((len(order), 2), np.int64)
        ranges[order] = np.column_stack([np.maximum.accumulate(before * new) for new in (new_user, new_time)])
        return order[positive], ranges

    def _positive_mask(self, block: CellBlock) -> np.ndarray:
        """Returns a mask of the rows with a positive label, or of all rows if there is no label column."""

        def parse(values: pa.StringArray, decimal_mark: str) -> np.ndarray:
            missing = is_missing(values)
            filled = pc.if_else(missing, "0", values)
            try:
                return (parse_labels(filled, decimal_mark, self.config.data.positive_from) > 0) & ~missing
            except BadValue as error:  # an older export does not say from which rating a row is positive
                advice = "if the run had data.positive_from, export it again"
                raise BadValue(error.index, re.sub("set data.positive_from.*", advice, error.cause)) from None

        column = next((name for name in self.encoder.config.labels if name in block.columns), None)
        return np.ones(len(block), bool) if column is None else block.per_row(column, parse)

    def outputs(self, model: nn.Module, rows: Iterable[CellBlock]) -> Iterator[Columns]:
        """Scores each row's item, given the history of its user's strictly earlier positive `rows`."""
        if not any(map(len, rows)):
            return
        positive, ranges = self._find_histories(rows)
        features = EncodedRows.join([self.encoder.encode_unlabelled(block) for block in rows])
        for some in _rank_chunks(np.arange(len(ranges)), _USERS_AT_ONCE, Job(torch.device("cpu"))):
            # Candidates at one time share a history, which goes through the model once.
            distinct, owners = np.unique(ranges[some], axis=0, return_inverse=True)
            needed, history = _index_history(*self._truncate_histories(positive, *distinct.T), some)
            inputs = *self.features("item", features.take(needed)), history
            vectors, items = _call_model(model, inputs)
            queries = self.queries(vectors, inputs)[owners.ravel()]
            yield {"score": (queries * items[needed.searchsorted(some)]).sum(1)}


def top_items(
    queries: Tensor, items: list[ItemVectors], excluded: ItemsByUser, k: int, job: Job
) -> tuple[Tensor, Tensor]:
    """Returns `(scores, item indices)`, `[queries, k]`, of the best `items` over all ranks. Collective.

    `excluded` has the items that each query must not get, concatenated, and each query's count of them.
    """
    numbers, counts = excluded
    pairs = torch.from_numpy(np.column_stack([np.repeat(np.arange(len(counts)), counts), numbers]))
    return job.top_k(queries, items, k, pairs)


def interactions_of(dataset: Dataset) -> Interactions:
    assert dataset.interactions is not None
    return dataset.interactions


def _index_history(
    history: np.ndarray, lengths: np.ndarray, *others: np.ndarray
) -> tuple[np.ndarray, de.JaggedTensor]:
    """Returns the sorted distinct items of `history` and `others`, and `history` as positions among them.

    `history` is the concatenated histories of these `lengths`. `START` entries stay `START`.
    """
    items = np.unique(np.concatenate([history[history != START], *others]))
    positions = np.where(history == START, START, items.searchsorted(history))
    return items, de.JaggedTensor(torch.from_numpy(positions), lengths=torch.from_numpy(lengths))


def _rank_chunks(indices: np.ndarray, chunk_size: int, job: Job) -> Iterator[np.ndarray]:
    """Yields this rank's share of `indices` in chunks. Every rank gets the same number of chunks."""
    for first, stop, _ in rank_shares(len(indices), chunk_size * job.world_size, job.rank, job.world_size, 0):
        yield indices[first:stop]


def _call_model(
    model: nn.Module, inputs: ModelInputs, num_user_vectors: int | None = None
) -> tuple[Tensor, Tensor]:
    """Calls the model, and returns `(user vectors, item vectors)`. Raises `ConfigError` for wrong shapes."""
    results, num_items = model(*inputs), len(cast(Tensor, inputs[0]))
    shapes = (
        [tuple(getattr(each, "shape", ())) for each in results] if isinstance(results, tuple | list) else []
    )
    if [len(shape) for shape in shapes] == [2, 2]:
        (users, dim), items = shapes
        if items == (num_items, dim) and num_user_vectors in (None, users):
            return results
    got = f"shapes {shapes}" if shapes else f"a {type(results).__name__}"
    expected = f"[{'users' if num_user_vectors is None else num_user_vectors}, dim] and [{num_items}, dim]"
    raise ConfigError(f"the model returned {got}, expected the users' vectors and the items': {expected}")
