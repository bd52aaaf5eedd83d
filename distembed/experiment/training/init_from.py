"""`init_from`: starts a new run from an earlier run's weights. Runs chained in this way form a *series*. A
*ranking* run (`retrieval` or `next_item`) also inherits the users, items and interaction rows of its series.
A *legacy* run was written by a release that did not save those.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from distembed import files
from distembed.experiment.config import Config
from distembed.experiment.config.schema import RANKING_TASKS
from distembed.experiment.data import DataError, Dataset, Encoder, open_data
from distembed.experiment.data.growing import EarlierModel
from distembed.experiment.data.interactions import Interactions
from distembed.experiment.data.row_history import RowHistory
from distembed.experiment.data.splitting import TEST
from distembed.experiment.errors import ConfigError, Report, counted
from distembed.experiment.tasks import task_class
from distembed.experiment.training.resuming import (
    changed_settings,
    load_fingerprint,
    named_by_init_from,
    recorded_config,
)
from distembed.experiment.training.run_folder import RunFolder
from distembed.job import one_line

# These decide what the weights mean, and what the optimizers' state holds.
_FIXED = (
    *(f"data.{key}" for key in ("format", "label", "item", "history", "scaling", "hash_rows")),
    *("model.", "optimizer.tables.", "optimizer.dense."),
)
# A layer that these add or resize starts from its initial values.
_LAYERS = tuple(
    f"model.{key}"
    for key in ("linear", "bottom", "top", "cross_layers", "cross_rank", "tower", "layers", "options.")
)
_FREE = (
    *(f"model.{key}" for key in ("init_range", "dropout", "temperature", "dynamic.")),
    *("optimizer.tables.lr", "optimizer.dense.lr", *_LAYERS),
)


def open_earlier_model(config: Config) -> EarlierModel | None:
    """Opens the run that `init_from` names, or returns None if it is unset.

    Raises `ConfigError` if the config changes the task, or a setting that the saved weights depend on.
    """
    if (folder := named_by_init_from(config)) is None:
        return None
    checkpoint, before = folder.best_checkpoint(), recorded_config(folder)
    encoder = Encoder.load(folder.encoder)
    if task_class(config.task).kind != encoder.kind:
        raise ConfigError(
            f"cannot start from {folder.path} with task={config.task}: it ran with {before.task}"
        )
    # A user's own class may have moved. Loading tells whether it still has the same weights.
    moved = ("model.name",) if ":" in before.model.name and ":" in config.model.name else ()
    user = ("data.user",) if encoder.kind == "retrieval" else ()
    for key, old, new in changed_settings(before, config, (*_FIXED, *user), (*_FREE, *moved)):
        cause = "it ran without that setting, so drop it" if old is None else f"it ran with {old}"
        raise ConfigError(f"cannot start from {folder.path} with {key}={new}: {cause}")
    history, held = RowHistory.load(folder.encoder), None
    if not history.records and before.data.path is not None and encoder.kind not in RANKING_TASKS:
        with suppress(DataError):  # an earlier release kept no record, but its data may still be there
            held = open_data(before.data, before.seed, encoder)
            history = held.row_history() if load_fingerprint(folder) in (None, held.fingerprint) else history
    return EarlierModel(encoder, checkpoint, before, history, held)


def changes_architecture(config: Config, earlier: EarlierModel, encoder: Encoder) -> bool:
    """Returns whether the new run's features (in `encoder`) or layers differ from the `earlier` run's."""
    before, now = (
        ([feature.name for feature in each.features], each.dense) for each in (earlier.encoder, encoder)
    )
    return before != now or any(changed_settings(earlier.config, config, _LAYERS, ()))


def with_earlier_rows(dataset: Dataset, config: Config, resumed: RunFolder | None) -> Dataset:
    """Returns a ranking dataset with the earlier runs' users, items and rows added; others unchanged.

    A `resumed` run has its own copy of them, since the earlier folders may be gone.
    """
    interactions, encoder, notes = dataset.interactions, dataset.encoder, list(dataset.notes)
    if interactions is None or config.init_from is None:
        return dataset
    if resumed is None:
        start = named_by_init_from(config)
        before = _interactions_if_any(start, notes.append) if start else None
        grown = interactions.with_earlier_run(before, before.all_rows(), encoder) if before else interactions
    elif files.exists(resumed.interactions):
        own = _load_interactions(resumed)
        grown = interactions.with_earlier_run(own, own.earlier, encoder)
    else:
        grown = _with_legacy_earlier_rows(interactions, config, encoder, notes.append)
    if len(grown.earlier):
        users, items = counted(len(grown.users), "user"), counted(len(grown.candidates), "item")
        notes.append(f"with the rows of earlier runs: {users} and {items}")
    if left_out := len(interactions.user) - len(grown.user):
        notes.append(f"{counted(left_out, 'held-out row')} that an earlier run trained on: not scored")
    return replace(dataset, interactions=grown, notes=notes)


def record_series(folder: RunFolder, dataset: Dataset, config: Config, resumed: RunFolder | None) -> None:
    """Writes the series' id to run.json, and saves a ranking run's users, items and rows in `folder`."""
    name = resumed.series if resumed else None
    if name is None and config.init_from is not None and (start := RunFolder.at(config.init_from)).is_run:
        name = start.series
    folder.join_series(name)
    if dataset.interactions is not None:
        files.write_bytes(folder.interactions, dataset.interactions.to_bytes())


def run_interactions(folder: RunFolder, report: Report, visited: Iterable[RunFolder] = ()) -> Interactions:
    """Loads a ranking run's users, items and rows. For a legacy run it rebuilds them from the data files.

    `visited` holds the later runs that led here, to stop a cycle of `init_from`.
    """
    if files.exists(folder.interactions):
        return _load_interactions(folder)
    config, encoder = recorded_config(folder), Encoder.load(folder.encoder)
    dataset = open_data(config.data, config.seed, encoder)
    assert dataset.interactions is not None
    if dataset.fingerprint != load_fingerprint(folder):
        names = " with ".join(filter(None, (config.data.path, config.data.eval_path)))
        report(f"{names} holds other rows than {folder.path} was trained on; users and items come from it")
    return _with_legacy_earlier_rows(dataset.interactions, config, encoder, report, [*visited, folder])


def _load_interactions(folder: RunFolder) -> Interactions:
    return Interactions.from_bytes(files.read_bytes(folder.interactions), folder.interactions)


def _with_legacy_earlier_rows(
    interactions: Interactions,
    config: Config,
    encoder: Encoder,
    report: Report,
    visited: Iterable[RunFolder] = (),
) -> Interactions:
    """Adds the users, items and rows of `config.init_from` to a legacy run's `interactions`.

    Unlike `with_earlier_rows`, it drops no held-out row.
    """
    if config.init_from is None or any(map((start := RunFolder.at(config.init_from)).same_as, visited)):
        return interactions
    if (before := _interactions_if_any(start, report, visited)) is None:
        return interactions
    rows = before.all_rows()
    return interactions.with_earlier_run(before, replace(rows, split=np.full_like(rows.split, TEST)), encoder)


def _interactions_if_any(
    folder: RunFolder, report: Report, visited: Iterable[RunFolder] = ()
) -> Interactions | None:
    """Like `run_interactions`, but if the run or its data is gone, it reports that and returns None."""
    if files.exists(folder.interactions):
        return _load_interactions(folder)
    cause = "it is gone"
    try:
        if folder.is_run:
            return run_interactions(folder, report, visited)
    except DataError as error:
        cause = one_line(error)
    report(f"the items that users had in {folder.path} are not known, and may be recommended: {cause}")
    return None
