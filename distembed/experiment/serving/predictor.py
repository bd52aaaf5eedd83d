"""`Predictor`: serves a trained run inside a server's process, answering requests of raw values. A *history*
is a list of the items that a user has had, oldest first.
"""

from __future__ import annotations

import gc
import operator
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from distembed import files
from distembed.experiment.errors import ConfigError, DataError
from distembed.experiment.serving.recommending import BY_HISTORY, BY_USER, Ranker
from distembed.experiment.serving.requests import MAX_ROWS, RequestReader, as_list, ids_as_text
from distembed.experiment.serving.served_model import ServedModel, check_ranks_items
from distembed.experiment.tasks import NextItem

MAX_RECOMMENDATIONS = 1_000_000  # the users or histories of a request, times k
# The commands' advice names options that a caller in Python does not have.
_PYTHON_ADVICE = {
    "add --trust-code": "pass trust_code=True, as the commands take --trust-code",
    "name the decimal mark with data.decimal.*": "give it as a number",
    "give its strptime pattern in data.time_format.*": "write it like 2024-01-31 14:05",
    "use Parquet, or set data.multi_hot.*": "give a list",
}


class Predictor:
    """Scores raw rows and recommends items with a trained run, on the CPU, from any number of threads.

    Everything is loaded and warmed here, so the first request is as fast as the others, and the files may
    be removed afterwards.

    Args:
        path: A run folder or a file from `distembed export`, as a path or a URL. Of a run folder, `predict`
            uses the export if there is one, and otherwise the best checkpoint, as the command does.
        trust_code: Whether to run Python code that the run or the export names or holds, such as its own
            task or model class. It also holds for `update`.

    Raises:
        ConfigError: `path` is no run or export, is damaged, or needs `trust_code`.
        DataError, CheckpointError, OSError: One of its files is damaged or cannot be read.

    Example:
        >>> predictor = Predictor("run")
        >>> predictor.predict([{"user": "ann", "item": 17, "price": 9.5}]).to_pylist()
        [{'probability': 0.31}]
    """

    def __init__(self, path: files.PathOrUrl, *, trust_code: bool = False) -> None:
        self._trust_code, self._updating = trust_code, threading.Lock()
        # A request reads this attribute once, and `update` replaces it whole. So no request sees a mix.
        self._loaded = _LoadedRun(path, trust_code)

    @property
    def version(self) -> str | None:
        """The checkpoint that answers `predict`, as `de.version_of` names it; None for an older export."""
        return self._loaded.version

    def predict(self, rows: Any) -> pa.Table:
        """Scores rows of raw values, as `distembed predict` scores a file of them.

        Args:
            rows: A list of dicts, a pyarrow table, or a pandas or Polars data frame, with the columns that
                the model was trained on. None, NaN and a key that only some dicts lack are empty cells.
                At most 100,000 rows and 128 MiB.

        Returns:
            One row for each of `rows`, in order, with the task's float64 columns, such as `probability`.

        Raises:
            DataError: A column is missing, a value cannot be read, or the request is too large. The message
                names the column, and the row counted from 1.
            TypeError: `rows` is none of those types.

        Example:
            >>> predictor.predict(frame)["probability"].to_numpy()
        """
        loaded = self._loaded
        with _reword_errors_for_python():
            return _concat_tables(loaded.served.score_blocks(loaded.reader.to_blocks(rows)), loaded.schema)

    def recommend(
        self,
        users: Sequence[object] | None = None,
        histories: Sequence[Sequence[object]] | None = None,
        k: int = 10,
    ) -> pa.Table:
        """Lists the best items, as `distembed recommend --latest` does.

        Items that a user has had are left out, unless the run has `data.repeats=true`.

        Args:
            users: Ids of users whom the run knows. With neither argument, all of them.
            histories: For `next_item`, in place of `users`: a list of items for each user, oldest first.
                A history may be empty, and may hold items that the run has never met.
            k: The length of each list. At most 100,000 lists, with 1,000,000 items in all.

        Returns:
            The columns `user`, `item`, `rank` (from 1) and `score`. Ids are text, spelled as in the data.
            For `histories`, `user` is the history's position, from 0.

        Raises:
            DataError: A user is not known, or the request is too large.
            ConfigError: The run's task cannot recommend, or cannot take `histories`.
            TypeError, ValueError: An argument is not of the form above.

        Example:
            >>> predictor.recommend(["ann", "bob"], k=3).to_pylist()
            >>> predictor.recommend(histories=[["tea", "milk"]], k=3)["item"].to_pylist()
        """
        ranker = self._loaded.ranker()
        if (k := operator.index(k)) < 1:
            raise ValueError(f"k is {k}, expected 1 or more")
        if histories is None:
            return _recommend_for_users(ranker, users, k)
        if users is not None:
            raise ValueError("both users and histories are given, expected one of them")
        return _recommend_for_histories(ranker, histories, k)

    def update(self, path: files.PathOrUrl) -> None:
        """Moves to another run of the same series, with its vocabularies, users and items.

        Other threads go on getting the old run's answers until the new one is loaded and warm. Both are in
        memory meanwhile. If this raises, the old run stays.

        Args:
            path: A run folder or an export. A series is a run and all that grow from it by `init_from`.

        Raises:
            ConfigError: `path` belongs to another series, or gives other columns. Also as the constructor.

        Example:
            >>> predictor.update("runs/tuesday")
        """
        with self._updating:
            self._loaded = _LoadedRun(path, self._trust_code, self._loaded)
            gc.collect()  # an exported program refers to itself, so its tables would stay in memory


class _LoadedRun:
    """One run, loaded and warmed up. It never changes, so threads can share it."""

    def __init__(self, path: files.PathOrUrl, trust_code: bool, previous: _LoadedRun | None = None) -> None:
        """Loads and warms a run or an export. Raises `ConfigError` if it cannot replace `previous`."""
        with _reword_errors_for_python():
            self.served = served = ServedModel(path, trust_code)
            task, self.schema, self.version = served.task, served.schema(), served.version
            self.series = served.settings.series
            if previous is not None:
                _check_same_series(previous, self)
            self.reader = RequestReader(task.encoder, task.columns_to_predict())
            with torch.no_grad():
                served.model(*task.example())  # compiles the kernels
        self._ranker: Ranker | None = None
        try:
            with _reword_errors_for_python():
                check_ranks_items(served.path, task.kind)
                self._ranker = served.ranker()
        except (ConfigError, DataError) as error:
            if served.should_have_ranker():
                raise
            self._ranker_error = type(error), str(error)  # `predict` works all the same
        else:
            self._ranker.warm()

    def ranker(self) -> Ranker:
        """Returns the run's `Ranker`, or raises the `ConfigError` or `DataError` that says why not."""
        if self._ranker is None:
            raise self._ranker_error[0](self._ranker_error[1])
        return self._ranker


def _check_same_series(old: _LoadedRun, new: _LoadedRun) -> None:
    """Raises `ConfigError` unless both runs have the same task and outputs, and are linked by `init_from`."""
    kind = new.served.task.kind
    if (kind, new.schema) != (old.served.task.kind, old.schema):
        cause = f"is a {kind} model that gives {', '.join(new.schema.names)}"
    elif len({old.series, new.series} - {None}) > 1:  # an old run names no series
        cause = "does not come from it by init_from"
    else:
        return
    raise ConfigError(
        f"cannot update from {old.served.path} to {new.served.path}, which {cause}; "
        "to serve another series, make a new Predictor"
    )


def _recommend_for_users(ranker: Ranker, users: Sequence[object] | None, k: int) -> pa.Table:
    """Returns a table of the best `k` items for each of `users`, or for every known user if that is None."""
    if users is None:
        user_indices = np.arange(_check_request_size(len(ranker.users), k, ranker))
    else:
        users = as_list(users, "users")
        _check_request_size(len(users), k, ranker)
        advice = "train on their rows with init_from, and update to that run"
        if isinstance(ranker.task, NextItem):
            advice = "for a new user, give their items as one of histories"
        user_indices = ranker.user_indices(ids_as_text(users, "users"), advice)
    return _concat_tables(ranker.recommend_for_users(user_indices, k), BY_USER)


def _recommend_for_histories(ranker: Ranker, histories: Sequence[Sequence[object]], k: int) -> pa.Table:
    """Returns the best `k` next items for each history. Raises `ConfigError` for a `retrieval` run."""
    if not isinstance(ranker.task, NextItem):
        raise ConfigError("the task retrieval knows a user by their id, so it takes users, not histories")
    given = as_list(histories, "histories")
    _check_request_size(len(given), k, ranker)
    item_lists, total = [], 0
    for i, history in enumerate(given):
        item_lists.append(as_list(history, f"histories[{i}]"))
        if (total := total + len(item_lists[-1])) > MAX_RECOMMENDATIONS:
            raise DataError(f"histories holds over the limit of {MAX_RECOMMENDATIONS:,} items; split it")
    entries = ids_as_text(list(chain.from_iterable(item_lists)), "histories")
    lengths = np.array([len(each) for each in item_lists], np.int64)
    return _concat_tables(ranker.recommend_for_histories(entries, lengths, k), BY_HISTORY)


def _check_request_size(num_users: int, k: int, ranker: Ranker) -> int:
    """Returns `num_users`, or raises `DataError` if `k` items for that many users are over the limits."""
    if num_users > MAX_ROWS or num_users * min(k, len(ranker.interactions.candidates)) > MAX_RECOMMENDATIONS:
        raise DataError(
            f"{num_users:,} lists of {k:,} items are over the limit of {MAX_ROWS:,} lists and "
            f"{MAX_RECOMMENDATIONS:,} items; ask for fewer at a time, or use: distembed recommend --latest"
        )
    return num_users


def _concat_tables(tables: Iterable[pa.Table], schema: pa.Schema) -> pa.Table:
    """Concatenates the tables, or returns an empty one with `schema` if there are none."""
    return pa.concat_tables(list(tables) or [schema.empty_table()])


@contextmanager
def _reword_errors_for_python() -> Iterator[None]:
    """Rewords errors raised in the block, replacing command-line advice (`--trust-code`) with Python's."""
    try:
        yield
    except (ConfigError, DataError) as error:
        message = str(error)
        for theirs, ours in _PYTHON_ADVICE.items():
            message = re.sub(theirs, ours, message)
        error.args = (message,)
        raise
