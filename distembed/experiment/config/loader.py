"""Layers the schema's defaults, the task's, a file or preset with what it extends, and overrides."""

import dataclasses
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

from distembed.experiment.config.interpolation import Interpolator, references, replaced
from distembed.experiment.config.reader import (
    MISSING,
    KeyPath,
    build,
    member_type,
    read_file,
    read_override,
    read_resolved,
)
from distembed.experiment.config.schema import Config, ModelConfig
from distembed.experiment.config.trust import check_self_contained, restrict
from distembed.experiment.errors import ConfigError, suggestion
from distembed.experiment.locations import identity, located
from distembed.files import Location, PathOrUrl, exists, is_url

T = TypeVar("T")
_DATA_SUFFIXES = (".csv", ".tsv", ".dat", ".parquet", ".jsonl", ".ndjson", ".gz", ".bz2", ".zst")


@dataclasses.dataclass
class _ConfigFile(Config):
    extends: str | None = None


def presets() -> dict[str, Path]:
    package = Path(__file__).parents[2]
    # A wheel carries the presets inside the package; a checkout has them beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def split_arguments(arguments: Sequence[str]) -> tuple[str | None, list[str]]:
    """`[CONFIG or PRESET] [key=value ...]` as the config's name and the overrides."""
    if arguments and ("=" not in arguments[0].partition("://")[0] or Path(arguments[0]).is_file()):
        return arguments[0], list(arguments[1:])
    return None, list(arguments)


def load_config(
    source: PathOrUrl | None = None, overrides: Sequence[str] = (), *, trust_code: bool = False
) -> Config:
    """Reads a YAML file or a preset, and applies `key=value` overrides.

    A file in a run folder may come from anyone. Without `trust_code` it cannot name Python code to run, or
    a folder to write to.
    """
    layers = _layers(_locate(str(source or presets()["default"]), Path()), (), trust_code)
    later = [*layers.values(), *(read_override(Config, override) for override in overrides)]
    for at, (path, values) in enumerate(layers.items(), 1):
        if _in_run_folder(path) and not trust_code:
            values.update(output=str(path.parent), resume=False)
            restrict(values, path, later[at:])
    config = apply_overrides(Config, overrides, list(layers.values()))
    if config.task in presets():  # a task's preset holds its defaults
        for path in layers.keys() & set(presets().values()):
            layers[path].get("data", {}).pop("positive_from", None)  # a data set's, for its binary task
        layers = _layers(presets()[config.task], (), trust_code) | layers
        config = apply_overrides(Config, overrides, list(layers.values()))
    from_presets = [values.get("model", {}) for path, values in layers.items() if path in presets().values()]
    _drop_unread(config.model, {key: value for model in from_presets for key, value in model.items()})
    return config


def apply_overrides(schema: type[T], overrides: Sequence[str], layers: Sequence[dict[str, Any]] = ()) -> T:
    """The dataclass `schema` with its defaults, then `layers`, then `key=value` overrides."""
    values, typed = _defaults(schema), partial(read_resolved, schema)

    def merge(target: dict[str, Any], layer: dict[str, Any], hint: Any, path: KeyPath, clears: bool) -> None:
        for key, value in layer.items():
            if isinstance(value, dict):
                inner = member_type(hint, key)
                if clears and not value and not dataclasses.is_dataclass(inner):
                    target[key] = {}  # an override of a map with `null`, the only way to take keys out of it
                if isinstance(target.get(key), str) and "${" in target[key]:  # a section that copies another
                    target[key] = Interpolator(values, typed).value((*path, key))
                if not isinstance(target.get(key), dict):
                    target[key] = _defaults(inner)
                merge(target[key], value, inner, (*path, key), clears)
            elif value != MISSING or key not in target:
                target[key] = value

    for layer in layers:
        merge(values, layer, schema, (), clears=False)
    for override in overrides:
        merge(values, read_override(schema, override), schema, (), clears=True)
    if paths := [path for path, _ in references(values)]:
        interpolator = Interpolator(values, typed)
        values = replaced(values, {path: interpolator.value(path) for path in paths})
    return cast(T, build(schema, values))


def _defaults(hint: Any) -> dict[str, Any]:
    """Of a section; a map has none."""
    if not dataclasses.is_dataclass(hint):
        return {}
    try:
        return dataclasses.asdict(cast(type, hint)())
    except TypeError:  # it has keys without a default
        return {}


def to_yaml(config: Config) -> str:
    """Every key, so that the file still means the same after a default has changed."""
    from omegaconf import OmegaConf

    values = dataclasses.asdict(config)
    # What is left of `${` is plain text, and must stay so when the file is read.
    escaped = {path: re.sub(r"(\\*)\$\{", r"\1\1\\${", text) for path, text in references(values)}
    return OmegaConf.to_yaml(replaced(values, escaped))


def _locate(name: str, folder: Location) -> Location:
    given, known = located(name), presets()
    path = given if is_url(given) or given.is_absolute() else folder / str(given)
    if path.suffix.lower() in _DATA_SUFFIXES:
        raise ConfigError(f"{name} is data, expected a config or a preset; write data.path={name}")
    if exists(path) and not path.is_dir():
        return path
    if name in known:
        return known[name]
    if path.is_dir():
        raise ConfigError(f"{path} is a folder, expected a config file; a run's is its config.yaml")
    if path.suffix or len(Path(name).parts) > 1:
        raise ConfigError(f"config file {path} does not exist")
    raise ConfigError(f"{name} is neither a config file nor a preset; {suggestion(name, known)}")


def _in_run_folder(path: Location) -> bool:
    return exists(path.parent / "run.json")


def _layers(path: Location, children: tuple[str, ...], trust_code: bool) -> dict[Location, dict[str, Any]]:
    """Each file's values, the one that the others extend first."""
    if identity(path) in children:
        raise ConfigError(
            f"configs extend each other in a circle: {' -> '.join(map(str, (*children, path)))}"
        )
    values = read_file(_ConfigFile, path)
    if _in_run_folder(path) and (path.name == "config.yaml" or not trust_code):
        check_self_contained(values, path)
    if (base := values.pop("extends", None)) is None:
        return {path: values}
    return _layers(_locate(base, path.parent), (*children, identity(path)), trust_code) | {path: values}


def _drop_unread(model: ModelConfig, preset: dict[str, Any]) -> None:
    """A preset's layers go when its model is replaced; a user's own setting is never ignored."""
    for key in model.unread():
        default = getattr(ModelConfig(), key)
        if getattr(model, key) not in (default, preset.get(key, default)):
            raise ConfigError(f"model.{key} would be ignored, since model.name is {model.name}; drop it")
        setattr(model, key, default)
