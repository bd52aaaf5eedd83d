"""`init_from`: the earlier run that a new one starts from, and the settings that they must share."""

from distembed.experiment.config import Config
from distembed.experiment.data import Encoder
from distembed.experiment.data.growing import EarlierModel
from distembed.experiment.errors import ConfigError
from distembed.experiment.tasks import task_class
from distembed.experiment.training.resuming import changed_settings, named_by_init_from, recorded_config

# These decide what the features are, what the weights mean, and what the optimizers' state holds.
_FIXED = (
    *(f"data.{key}" for key in ("format", "label", "sparse", "dense", "dynamic", "item", "history")),
    *("data.scaling", "data.hash_rows", "model.", "optimizer.tables.", "optimizer.dense."),
)
_FREE = (
    *(f"model.{key}" for key in ("init_range", "dropout", "temperature", "dynamic.", "options.")),
    *("optimizer.tables.lr", "optimizer.dense.lr"),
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
    for key in "multi_hot", "join":
        for column in getattr(config.data, key).keys() - getattr(before.data, key).keys():
            if key == "join" or encoder.column_named(column) not in encoder.columns:
                raise ConfigError(
                    f"data.{key}.{column} would be ignored, since the features are those of {folder.path}; "
                    "drop it"
                )
    return EarlierModel(encoder, checkpoint)
