"""Builds a run's config, and decides whether the run may resume from an existing run folder. A *fingerprint*
is a hash of the data's rows, which shows whether a resumed run reads the same data.
"""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from distembed import files
from distembed.experiment.config import Config, DataConfig, apply_overrides, load_config
from distembed.experiment.errors import ConfigError, DataError
from distembed.experiment.locations import absolute, copy_file, copy_folder, located
from distembed.experiment.training.run_folder import MANIFEST, RunFolder, write_text

if TYPE_CHECKING:
    from distembed.experiment.data import Dataset

# A checkpoint only makes sense under the same values of these keys, less the ones that say where things are.
_FIXED = (
    *("task", "seed", "init_from", "data.", "model."),
    *("train.batch_size", "optimizer.tables.", "optimizer.dense."),
)
_FREE = (
    "data.path",
    "data.eval_path",
    "data.cache_dir",
    "data.encoding",
    "optimizer.tables.lr",
    "optimizer.dense.lr",
)
_FINGERPRINT = "rows.sha256"  # in the encoder's folder: of the rows that the run trains on


def config_for(source: str | None, overrides: Sequence[str], trust_code: bool = False) -> Config:
    """Returns the config of a `train` or `plan` command, with absolute paths.

    If no file or preset is given, a resumed run keeps its own config, and `init_from` inherits the earlier
    one.
    """
    if source is None:
        config = apply_overrides(Config, overrides)
    else:
        config = load_config(source, overrides, trust_code=trust_code)
    earlier = _resume_folder(config)
    output = config.output or (earlier.path if earlier else None)
    if source is None:
        if earlier and earlier.is_run and files.exists(earlier.config):
            config = load_config(earlier.config, overrides, trust_code=trust_code)
        elif base := named_by_init_from(config):
            config = _inherit_config(base, config.data, overrides, trust_code)
        else:
            config = load_config(None, overrides)
    for folder in filter(None, (earlier, RunFolder.at(output) if output else None)):
        folder.check_links(trust_code)
    config.output, config.init_from = _absolute(output), _absolute(config.init_from)
    if config.init_from is not None and config.init_from == config.output:
        raise ConfigError(f"init_from starts a new run, which cannot be in {output} too; set another output")
    # With absolute paths, the run's config.yaml works from any folder.
    data, sharding = config.data, config.sharding
    data.path, data.eval_path = _absolute(data.path), _absolute(data.eval_path)
    data.cache_dir = _absolute_local_folder("data.cache_dir", data.cache_dir)
    sharding.plan, sharding.calibration = _absolute(sharding.plan), _absolute(sharding.calibration)
    config.topology.ssd_directory = _absolute_local_folder(
        "topology.ssd_directory", config.topology.ssd_directory
    )
    for table, tier in sharding.storage.items():
        tier.directory = _absolute_local_folder(f"sharding.storage.{table}.directory", tier.directory)
    data.join = {key: str(_absolute(path)) for key, path in data.join.items()}
    config.task, config.model.name = _absolute_class(config.task), _absolute_class(config.model.name)
    if isinstance(rule := config.optimizer.tables.options.get("rule"), str):
        config.optimizer.tables.options["rule"] = _absolute_class(rule)
    return config


def _inherit_config(base: RunFolder, given: DataConfig, overrides: Sequence[str], trust_code: bool) -> Config:
    """Returns the config of the run `base` with `overrides`, for a new run that starts from it.

    Its data paths, plan, profiling and any automatic batch size are cleared. `given` is the `data` section
    that the overrides alone would give.
    """
    own = ["data.path=null", "data.eval_path=null", "data.cache_dir=null", "sharding.plan=null"]
    own += ["train.profile=null"]
    own += ["train.batch_size=null"] if base.chose_batch_size else []
    config = load_config(base.config, [*own, *overrides], trust_code=trust_code)
    before, data = recorded_config(base).data, config.data
    if given.sparse is not None:
        # A column that has left data.sparse takes its other settings along, or they would keep it a feature.
        gone = {*(before.sparse or ())} - {*given.sparse, *given.dynamic, *given.multi_hot}
        data.dynamic = [column for column in data.dynamic if column not in gone]
        data.multi_hot = {key: value for key, value in data.multi_hot.items() if key not in gone}
    gone = {*(before.sparse or ()), *before.dynamic} - {
        *(data.sparse or ()),
        *data.dynamic,
        *given.table_rows,
    }
    if data.sparse is not None:
        data.table_rows = {key: value for key, value in data.table_rows.items() if key not in gone}
    if data.path is None and before.path is not None:
        raise ConfigError(f"init_from takes the model of {base.path}, but not its data; add data.path=FILE")
    return config


def recorded_config(folder: RunFolder) -> Config:
    """Loads a run's saved config without the trust checks, so never import the classes that it names."""
    config = load_config(folder.config, trust_code=True)
    config.data.cache_dir = None
    return config


def _absolute_class(name: str) -> str:
    """Makes the path in a `file.py:Class` absolute. Any other name is returned unchanged."""
    source, _, attribute = name.rpartition(":")
    return f"{_absolute(source)}:{attribute}" if source.endswith(".py") else name


def _absolute(path: files.PathOrUrl | None) -> str | None:
    return None if path is None else absolute(path)


def _absolute_local_folder(key: str, folder: str | None) -> str | None:
    """Returns a scratch folder's absolute path. Raises a `ConfigError` that names `key` if it is a URL."""
    if folder is not None and files.is_url(located(folder)):
        raise ConfigError(f"{key} is the URL {folder}, expected a folder on this machine for scratch files")
    return _absolute(folder)


def _resume_folder(config: Config) -> RunFolder | None:
    """Returns the run folder that `config.resume` names (`output` if it is true), or None if it is false."""
    if config.resume is False:
        return None
    if config.resume is True:
        if config.output is None:
            raise ConfigError("resume=true needs output, the folder of the run to continue")
        return RunFolder.at(config.output)
    folder = RunFolder.at(config.resume)
    if not folder.is_run:
        raise ConfigError(f"resume is {config.resume!r}, expected true, false or a run folder")
    return folder


def named_by_init_from(config: Config) -> RunFolder | None:
    """Returns the run folder of `init_from`, or None if unset. Raises `ConfigError` if it holds no run."""
    if config.init_from is None:
        return None
    folder = RunFolder.at(config.init_from)
    if not folder.is_run:
        raise ConfigError(f"init_from is {config.init_from!r}, expected a run folder, which holds a run.json")
    return folder


def run_to_resume(config: Config) -> RunFolder | None:
    """Returns the folder of the run to resume, after `resume` or a torchrun restart; or else None.

    Raises `ConfigError` if `output` holds another run's files, or if a setting that must stay has changed.
    """
    earlier = RunFolder.of_earlier_attempt(config.output) or _resume_folder(config)
    if earlier is not None and not earlier.is_run:
        earlier = None  # resume=true also starts a run, so one command line serves every attempt
    if config.output is not None:
        output = RunFolder.at(config.output)
        if not output.same_as(earlier):
            output.check_unused()
    if earlier is not None and earlier.saved_steps():
        _check_same_settings(recorded_config(earlier), config, earlier)
    return earlier


def save_fingerprint(folder: RunFolder, dataset: "Dataset") -> None:
    """Saves the fingerprint of the dataset's rows in the run folder, for a resumed run to compare."""
    if dataset.fingerprint is not None:
        write_text(folder.encoder / _FINGERPRINT, dataset.fingerprint + "\n")


def load_fingerprint(folder: RunFolder) -> str | None:
    """Returns the fingerprint saved in the run folder, or None if there is none."""
    recorded = folder.encoder / _FINGERPRINT
    return files.read_bytes(recorded).decode().strip() if files.exists(recorded) else None


@dataclass
class _DataLocation:
    """The `data.*` keys that a command may override when a run's data has moved."""

    path: str | None = None
    eval_path: str | None = None
    cache_dir: str | None = None


@dataclass
class _Locations:
    """The schema of the overrides that `with_data_at` accepts."""

    data: _DataLocation = field(default_factory=_DataLocation)


@contextmanager
def with_data_at(config: Config, overrides: Sequence[str]) -> Iterator[None]:
    """Applies overrides of the data's paths to `config` in place, for a block that rereads a run's data.

    Without overrides, a `DataError` in the block gains the advice to set `data.path`.
    """
    given = apply_overrides(_Locations, overrides).data
    vars(config.data).update({key: value for key, value in vars(given).items() if value is not None})
    try:
        yield
    except DataError as error:
        if overrides:
            raise
        raise DataError(
            f"{error}; this needs the run's data, so if it has moved, add data.path=FILE"
        ) from None


def check_same_rows(earlier: RunFolder, config: Config, dataset: "Dataset") -> str | None:
    """Raises `ConfigError` if the fingerprint of `dataset` differs from that of the run `earlier`.

    Returns a note for the user if the run has no fingerprint to compare, and otherwise None.
    """
    from distembed.experiment.data import open_data  # loads pyarrow, which `--help` does not need

    if dataset.fingerprint is None:
        return None  # the config decides generated rows
    trained_on = load_fingerprint(earlier)
    if trained_on is None and (before := recorded_config(earlier)).data.path != config.data.path:
        with suppress(DataError):  # older run folders hold no fingerprint, but their data may still be there
            trained_on = open_data(before.data, before.seed, dataset.encoder).fingerprint
    if trained_on is None:
        return f"{earlier.path} has no fingerprint of its data, so only the number of rows is compared"
    if trained_on != dataset.fingerprint:
        new_run = shlex.join(
            [f"init_from={earlier.path}", f"data.path={config.data.path}", "output=NEW_FOLDER"]
        )
        raise ConfigError(
            f"cannot resume {earlier.path}: {config.data.path} holds other rows than the run was trained on; "
            f"set data.path to those, or train on in a new run with: distembed train {new_run}"
        )
    return None


def copy_run(earlier: RunFolder, folder: RunFolder) -> None:
    """Copies what a resume needs to another folder, so that `earlier` stays as it is."""
    for name in ("config.yaml", "metrics.jsonl"):
        if files.exists(earlier.path / name):
            copy_file(earlier.path / name, folder.path / name)
    for name in ("encoder", "tensorboard", "checkpoints"):
        copy_folder(earlier.path / name, folder.path / name, last=MANIFEST)


def _check_same_settings(before: Config, now: Config, folder: RunFolder) -> None:
    """Raises `ConfigError` if `now` changes a setting that must stay the same when a run is resumed."""
    unset = () if now.train.batch_size else ("train.batch_size",)
    for key, old, new in changed_settings(before, now, _FIXED, (*_FREE, *unset)):
        raise ConfigError(f"cannot resume {folder.path} with {key}={new}: it ran with {old}")


def changed_settings(
    before: Config, now: Config, include: tuple[str, ...], exclude: tuple[str, ...]
) -> Iterator[tuple[str, object, object]]:
    """Yields (dotted key, old, new) for each changed key with a prefix in `include`, not in `exclude`."""
    old, new = dict(_flatten(asdict(before))), dict(_flatten(asdict(now)))
    for key in old | new:
        if key.startswith(include) and not key.startswith(exclude) and old.get(key) != new.get(key):
            yield key, old.get(key), new.get(key)


def _flatten(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yields the dotted key and the value of each leaf of nested dicts."""
    for name, value in section.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
