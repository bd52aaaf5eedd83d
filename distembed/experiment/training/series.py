"""A series of runs, each started from the last by `init_from`, and the users and items that it has met."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from distembed import files
from distembed.experiment.config import Config
from distembed.experiment.data import DataError, Dataset, Encoder, open_data
from distembed.experiment.data.interactions import Interactions
from distembed.experiment.data.notes import Report
from distembed.experiment.data.splitting import TEST
from distembed.experiment.errors import one_line
from distembed.experiment.folder import RunFolder
from distembed.experiment.training.resuming import named_by_init_from, recorded_config, recorded_rows
from distembed.planning.formatting import counted


def with_earlier_rows(dataset: Dataset, config: Config, resumed: RunFolder | None) -> Dataset:
    """Adds to a ranking task's rows those of the runs that it grows from.

    A `resumed` run has its own copy of them, since the earlier folders may be gone.
    """
    found, encoder, notes = dataset.interactions, dataset.encoder, list(dataset.notes)
    if found is None or config.init_from is None:
        return dataset
    if resumed is None:
        start = named_by_init_from(config)
        before = _interactions_if_any(start, notes.append) if start else None
        grown = found.after(before, before.all_rows(), encoder) if before else found
    elif files.exists(resumed.interactions):
        own = _load(resumed)
        grown = found.after(own, own.earlier, encoder)
    else:
        grown = _after_older_series(found, config, encoder, notes.append)
    if len(grown.earlier):
        users, items = counted(len(grown.users), "user"), counted(len(grown.candidates), "item")
        notes.append(f"with the rows of earlier runs: {users} and {items}")
    if left_out := len(found.user) - len(grown.user):
        notes.append(f"{counted(left_out, 'held-out row')} that an earlier run trained on: not scored")
    return replace(dataset, interactions=grown, notes=notes)


def record_series(folder: RunFolder, dataset: Dataset, config: Config, resumed: RunFolder | None) -> None:
    """Writes what serving needs: the name of the series, and for a ranking task its users and items."""
    name = resumed.series if resumed else None
    if name is None and config.init_from is not None and (start := RunFolder.at(config.init_from)).is_run:
        name = start.series
    folder.join_series(name)
    if dataset.interactions is not None:
        files.write_bytes(folder.interactions, dataset.interactions.to_bytes())


def run_interactions(folder: RunFolder, report: Report, later: Iterable[RunFolder] = ()) -> Interactions:
    """A ranking run's users, items and rows. Older releases kept none, so their data is read again."""
    if files.exists(folder.interactions):
        return _load(folder)
    config, encoder = recorded_config(folder), Encoder.load(folder.encoder)
    dataset = open_data(config.data, config.seed, encoder)
    assert dataset.interactions is not None
    if dataset.fingerprint != recorded_rows(folder):
        names = " with ".join(filter(None, (config.data.path, config.data.eval_path)))
        report(f"{names} holds other rows than {folder.path} was trained on; users and items come from it")
    return _after_older_series(dataset.interactions, config, encoder, report, [*later, folder])


def _load(folder: RunFolder) -> Interactions:
    return Interactions.from_bytes(files.read_bytes(folder.interactions), folder.interactions)


def _after_older_series(
    found: Interactions, config: Config, encoder: Encoder, report: Report, later: Iterable[RunFolder] = ()
) -> Interactions:
    """For a run of an older release, whose splits must stay as they were."""
    if config.init_from is None or any(map((start := RunFolder.at(config.init_from)).same_as, later)):
        return found
    if (before := _interactions_if_any(start, report, later)) is None:
        return found
    rows = before.all_rows()
    return found.after(before, replace(rows, split=np.full_like(rows.split, TEST)), encoder)


def _interactions_if_any(
    folder: RunFolder, report: Report, later: Iterable[RunFolder] = ()
) -> Interactions | None:
    if files.exists(folder.interactions):
        return _load(folder)
    cause = "it is gone"
    try:
        if folder.is_run:
            return run_interactions(folder, report, later)
    except DataError as error:
        cause = one_line(error)
    report(f"the items that users had in {folder.path} are not known, and may be recommended: {cause}")
    return None
