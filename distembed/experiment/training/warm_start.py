"""`init_from`: the earlier run that a new one starts from, and the settings that they must share."""

from contextlib import suppress

from distembed.experiment.config import Config
from distembed.experiment.config.schema import RANKING_TASKS
from distembed.experiment.data import DataError, Encoder, open_data
from distembed.experiment.data.growing import EarlierModel
from distembed.experiment.data.row_history import RowHistory
from distembed.experiment.errors import ConfigError
from distembed.experiment.tasks import task_class
from distembed.experiment.training.resuming import (
    changed_settings,
    named_by_init_from,
    recorded_config,
    recorded_rows,
)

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


def earlier_model(config: Config) -> EarlierModel | None:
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
            history = held.row_history() if recorded_rows(folder) in (None, held.fingerprint) else history
    return EarlierModel(encoder, checkpoint, before, history, held)


def changes_shape(config: Config, earlier: EarlierModel, encoder: Encoder) -> bool:
    """Whether the new run has other features or layers. If not, any misfit of the checkpoint is an error."""
    before, now = (
        ([feature.name for feature in each.features], each.dense) for each in (earlier.encoder, encoder)
    )
    return before != now or any(changed_settings(earlier.config, config, _LAYERS, ()))
