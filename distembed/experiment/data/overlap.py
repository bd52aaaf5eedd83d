"""Splits the rows of a run whose files overlap those of the runs that it starts from."""

from __future__ import annotations

import numpy as np

from distembed.experiment.config.schema import DataConfig
from distembed.experiment.data.notes import Report
from distembed.experiment.data.row_history import NEW, RowHistory
from distembed.experiment.data.splitting import DROPPED, TEST, TRAIN, Splitter
from distembed.experiment.data.staging import StagedFiles
from distembed.experiment.errors import DataError
from distembed.planning.formatting import counted

_ADVICE = "give later rows as data.eval_path"


def splits_after(
    history: RowHistory, staged: StagedFiles, config: DataConfig, seed: int, report: Report
) -> tuple[np.ndarray | None, RowHistory]:
    """Each row's split, or None if all rows are new; and the history of the rows that are not among these."""
    if not history.records:
        report("the run of init_from has no record of its rows, and its data is gone: all rows count as new")
    found = history.find(staged, staged.rows, report)
    if not (known := found.splits != NEW).any():
        return None, found.rest
    splits = np.concatenate([each for _, each in Splitter(staged, config, seed)])
    tested = bool((splits == TEST).any())
    if found.partly and tested:
        raise DataError(
            f"{config.path} holds rows that the streamed run of init_from has trained on, and only its "
            f"sample is on record; set data.stream=true, or {_ADVICE}"
        )
    # A time split moves on, and trains on yesterday's test rows. A random one keeps them as test rows.
    kept = np.isin(found.splits, [TRAIN] if config.time else [TRAIN, *np.unique(splits)])
    splits[kept] = found.splits[kept]
    if tested and not (splits == TEST).any():
        cause = "the run of init_from has trained on every row that could be tested on"
        raise DataError(f"{config.path}: {cause}; {_ADVICE}")
    report(f"{known.sum():,} of the rows were in an earlier run; none that it trained on is held out")
    return splits, found.rest


def untrained_test_rows(
    history: RowHistory, staged: StagedFiles, config: DataConfig, report: Report
) -> np.ndarray:
    """The split of each row at `data.eval_path`: TEST, or DROPPED if `history` has trained on it."""
    found = history.find(staged, staged.rows, report)
    trained = found.splits == TRAIN
    if trained.all() or found.partly:
        raise DataError(f"{config.eval_path}: this run or the run of init_from trains on its rows; {_ADVICE}")
    if trained.any():
        report(
            f"{config.eval_path}: not scored, having been trained on: {counted(int(trained.sum()), 'row')}"
        )
    return np.where(trained, DROPPED, TEST)
