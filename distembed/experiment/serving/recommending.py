"""Finds the best items of a ranking model for its known users, or after lists of items."""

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


class Recommender:
    """Ranks the candidates of `found` with `model`. Once it is warm, threads may share it."""

    def __init__(self, task: Ranking, model: nn.Module, found: Interactions, job: Job) -> None:
        self.task, self.model, self.found, self.job = task, model, found, job

    @cached_property
    def item_vectors(self) -> list[ItemVectors]:
        with torch.no_grad():
            return list(self.task.item_vectors(self.model, self.found, self.job))

    def warm(self) -> None:
        """Computes the items' vectors and the indexes of ids, which the first request would wait for."""
        list(self.for_users(np.arange(min(len(self.found.users), 1)), 1))
        for entities in self.found.users, self.found.items:
            entities.numbers_of(entities.values[:1])

    @property
    def users(self) -> Entities:
        if not len(self.found.users):
            raise ConfigError(
                "the export holds no users, since it was made with histories=false; use the run"
            )
        return self.found.users

    def numbers_of(self, users: pa.StringArray, advice: str) -> np.ndarray:
        """Raises for a user who is not known, with `advice`."""
        numbers = self.users.numbers_of(users)
        if (numbers < 0).any():
            raise DataError(f"the run has no user {quoted_value(users[numbers.argmin()].as_py())}; {advice}")
        return numbers

    @torch.no_grad()
    def for_users(self, users: np.ndarray, k: int, split: int = AFTER_ALL_ROWS) -> Iterator[pa.Table]:
        """Tables of the schema `BY_USER`, for users as they were before their rows of `split`."""
        found, k = self.found, min(k, len(self.found.candidates))
        for some, scores, items in self.task.best_items(
            self.model, found, self.item_vectors, users, split, k, self.job
        ):
            yield self._table(found.users.values.take(some), scores, items, BY_USER)

    @torch.no_grad()
    def for_histories(self, entries: pa.StringArray, lengths: np.ndarray, k: int) -> Iterator[pa.Table]:
        """Tables of the schema `BY_HISTORY`. `entries` are the histories' items end to end, oldest first."""
        task, found, k = self.task, self.found, min(k, len(self.found.candidates))
        assert isinstance(task, NextItem) and task.encoder.config.item is not None
        ends = lengths.cumsum()
        if (empty := is_empty(entries)).any():
            raise DataError(f"histories[{ends.searchsorted(empty.argmax(), 'right')}] has an empty item")
        for first in range(0, len(lengths), _HISTORIES_AT_ONCE):
            counts = lengths[first : first + _HISTORIES_AT_ONCE]
            values = entries.slice(ends[first] - counts[0], counts.sum())
            numbers = found.items.numbers_of(values)
            known = numbers >= 0
            # Each known item once, then each entry that is not known, which its id and side file describe.
            distinct, places = np.unique(numbers[known], return_inverse=True)
            items, positions = found.items.take(distinct), len(distinct) - 1 + (~known).cumsum()
            positions[known] = places
            if not known.all():
                new = Entities.described(values.filter(~known), task.encoder.config.item, task.sides["item"])
                items = Entities.join([items, new])
            queries = task.history_vectors(self.model, items.features, (positions, counts))
            excluded = known & (not task.config.data.repeats)
            owners = np.repeat(np.arange(len(counts)), counts)[excluded]
            pairs = numbers[excluded], np.bincount(owners, minlength=len(counts))
            best = top_items(queries, self.item_vectors, pairs, k, self.job)
            yield self._table(pa.array(first + np.arange(len(counts))), *best, BY_HISTORY)

    def _table(self, users: pa.Array, scores: Tensor, items: Tensor, schema: pa.Schema) -> pa.Table:
        """`scores` and `items` are [users, k], with the item -1 where a user has no more."""
        numbers = items.cpu().numpy()
        owners, places = (numbers >= 0).nonzero()
        columns = [
            users.take(owners),
            self.found.items.values.take(numbers[owners, places]),
            places + 1,
            scores.double().cpu().numpy()[owners, places],
        ]
        return pa.table(columns, schema=schema)
