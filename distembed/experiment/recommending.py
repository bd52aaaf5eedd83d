"""`distembed recommend`: each user's best items, from a run of a ranking task."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import nn

from distembed.experiment.config import load_config
from distembed.experiment.config.schema import RANKING_TASKS
from distembed.experiment.data import Encoder
from distembed.experiment.data.interactions import Interactions
from distembed.experiment.data.notes import Report
from distembed.experiment.data.parsing import as_ids
from distembed.experiment.data.splitting import SPLITS, TEST
from distembed.experiment.errors import ConfigError, quoted_value
from distembed.experiment.folder import RunFolder
from distembed.experiment.job import Job, pick_device
from distembed.experiment.model_setup import open_run
from distembed.experiment.tasks import Ranking, open_task
from distembed.experiment.tasks.ranking import interactions_of
from distembed.experiment.training.resuming import recorded_rows, with_data_at

HEADER = "user", "item", "rank", "score"
AFTER_ALL_ROWS = len(SPLITS)  # as the split before which a user is seen


@dataclass(frozen=True)
class RankingRun:
    task: Ranking
    model: nn.Module
    found: Interactions
    job: Job


def open_ranking_run(path: Path, overrides: Sequence[str], report: Report) -> RankingRun:
    """The run's best checkpoint, and its data read again: a run folder holds no user's rows."""
    folder = RunFolder(path)
    folder.best_checkpoint()
    config, encoder = load_config(folder.config), Encoder.load(folder.encoder)
    if encoder.kind not in RANKING_TASKS:
        raise ConfigError(f"the task of {path} is {encoder.kind}, expected retrieval or next_item")
    with with_data_at(config, overrides):
        task, dataset = open_task(config, encoder)
    if dataset.fingerprint != recorded_rows(folder):
        files = " with ".join(filter(None, (config.data.path, config.data.eval_path)))
        report(f"{files} holds other rows than the run was trained on; users and items come from it")
    assert isinstance(task, Ranking)
    job = Job(pick_device())
    return RankingRun(task, open_run(path, job).model, interactions_of(dataset), job)


@torch.no_grad()
def recommend(run: RankingRun, k: int, names: Sequence[str], latest: bool) -> Iterator[list[list[Any]]]:
    """The columns of `HEADER`, in chunks: for the users in `names`, or for all."""
    found, split = run.found, AFTER_ALL_ROWS if latest else TEST
    users = _numbers_of(names, run) if names else np.arange(len(found.users))
    for some, scores, items in run.task.best_items(
        run.model, found, users, split, min(k, len(found.items)), run.job
    ):
        listed = (items >= 0).cpu().numpy()
        owners, places = listed.nonzero()
        yield [
            found.users.values.take(some[owners]).to_pylist(),
            found.items.values.take(items.cpu().numpy()[listed]).to_pylist(),
            (places + 1).tolist(),
            scores.cpu().numpy()[listed].tolist(),
        ]


def _numbers_of(names: Sequence[str], run: RankingRun) -> np.ndarray:
    users, labels = run.found.users.values, run.task.encoder.config.labels
    wanted, (plain, numeric) = pa.array(names, pa.string()), as_ids(users, ".")
    if numeric.all():
        wanted, users = as_ids(wanted, ".")[0], plain
    numbers = pc.index_in(wanted, value_set=users).to_pylist()
    if None in numbers:
        kept = f" with a row that is positive in {labels[0]!r}" if labels else ""
        raise ConfigError(
            f"the run's data has no user {quoted_value(names[numbers.index(None)])}{kept}; for a new user, "
            "add their rows to a copy of that data, and give data.path=FILE --latest"
        )
    return np.array(numbers)
