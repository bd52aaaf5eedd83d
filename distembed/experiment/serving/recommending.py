"""Recommends items with a ranking model: for users whom the run knows, or for histories. A *history* is a
list of the items that a user has had, oldest first. Users and items are indices into `Interactions`.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from distembed.experiment.data.interactions import AFTER_ALL_ROWS, Entities, Interactions
from distembed.experiment.data.parsing import is_empty
from distembed.experiment.errors import ConfigError, DataError, quoted_value
from distembed.experiment.tasks import NextItem, Ranking
from distembed.experiment.tasks.ranking import ItemVectors, top_items
from distembed.job import Job

_LIST_COLUMNS = {"item": pa.string(), "rank": pa.int64(), "score": pa.float64()}
BY_USER = pa.schema({"user": pa.string(), **_LIST_COLUMNS})
BY_HISTORY = pa.schema({"user": pa.int64(), **_LIST_COLUMNS})  # a history's position stands for its user
_HISTORIES_AT_ONCE = 512


class Ranker:
    """Ranks a run's candidate items for users or histories. After `warm`, threads may share it."""

    def __init__(self, task: Ranking, model: nn.Module, interactions: Interactions, job: Job) -> None:
        self.task, self.model, self.interactions, self.job = task, model, interactions, job

    @cached_property
    def item_vectors(self) -> list[ItemVectors]:
        with torch.no_grad():
            return list(self.task.item_vectors(self.model, self.interactions, self.job))

    def warm(self) -> None:
        """Computes the items' vectors and the maps from raw ids, so that the first request need not."""
        list(self.recommend_for_users(np.arange(min(len(self.interactions.users), 1)), 1))
        for entities in self.interactions.users, self.interactions.items:
            entities.numbers_of(entities.values[:1])

    @property
    def users(self) -> Entities:
        """The known users. Raises `ConfigError` for an export that was made without them."""
        if not len(self.interactions.users):
            raise ConfigError(
                "the export holds no users, since it was made with histories=false; use the run"
            )
        return self.interactions.users

    def user_indices(self, users: pa.StringArray, advice: str) -> np.ndarray:
        """Maps raw user ids to indices. Raises `DataError`, ending in `advice`, for an unknown user."""
        indices = self.users.numbers_of(users)
        if (indices < 0).any():
            raise DataError(f"the run has no user {quoted_value(users[indices.argmin()].as_py())}; {advice}")
        return indices

    @torch.no_grad()
    def recommend_for_users(
        self, user_indices: np.ndarray, k: int, split: int = AFTER_ALL_ROWS
    ) -> Iterator[pa.Table]:
        """Yields each user's best `k` items, in tables with the schema `BY_USER`.

        Only a user's interactions from before the data split `split` count as seen; by default all do.
        """
        interactions, k = self.interactions, min(k, len(self.interactions.candidates))
        for chunk, scores, items in self.task.best_items(
            self.model, interactions, self.item_vectors, user_indices, split, k, self.job
        ):
            yield self._result_table(interactions.users.values.take(chunk), scores, items, BY_USER)

    @torch.no_grad()
    def recommend_for_histories(
        self, entries: pa.StringArray, lengths: np.ndarray, k: int
    ) -> Iterator[pa.Table]:
        """Yields the best `k` next items for each history, in tables with the schema `BY_HISTORY`.

        `entries` are the raw item ids of all histories, concatenated, and `lengths` has each history's
        length. Raises `DataError` for an empty id.
        """
        task, interactions, k = self.task, self.interactions, min(k, len(self.interactions.candidates))
        assert isinstance(task, NextItem) and task.encoder.config.item is not None
        ends = lengths.cumsum()
        if (empty := is_empty(entries)).any():
            raise DataError(f"histories[{ends.searchsorted(empty.argmax(), 'right')}] has an empty item")
        for first in range(0, len(lengths), _HISTORIES_AT_ONCE):
            counts = lengths[first : first + _HISTORIES_AT_ONCE]
            values = entries.slice(ends[first] - counts[0], counts.sum())
            numbers = interactions.items.numbers_of(values)
            known = numbers >= 0
            # Each known item once, then each entry that is not known, which its id and side file describe.
            distinct, distinct_positions = np.unique(numbers[known], return_inverse=True)
            items, positions = interactions.items.take(distinct), len(distinct) - 1 + (~known).cumsum()
            positions[known] = distinct_positions
            if not known.all():
                new = Entities.from_ids(values.filter(~known), task.encoder.config.item, task.sides["item"])
                items = Entities.join([items, new])
            queries = task.history_vectors(self.model, items.features, (positions, counts))
            excluded = known & (not task.config.data.repeats)
            owners = np.repeat(np.arange(len(counts)), counts)[excluded]
            pairs = numbers[excluded], np.bincount(owners, minlength=len(counts))
            best = top_items(queries, self.item_vectors, pairs, k, self.job)
            yield self._result_table(pa.array(first + np.arange(len(counts))), *best, BY_HISTORY)

    def _result_table(self, users: pa.Array, scores: Tensor, items: Tensor, schema: pa.Schema) -> pa.Table:
        """Flattens `scores` and `items`, `[users, k]`, to rows (user, item, rank, score), skipping -1."""
        numbers = items.cpu().numpy()
        owners, positions = (numbers >= 0).nonzero()
        columns = [
            users.take(owners),
            self.interactions.items.values.take(numbers[owners, positions]),
            positions + 1,
            scores.double().cpu().numpy()[owners, positions],
        ]
        return pa.table(columns, schema=schema)
