"""Builds a config with OmegaConf by merging *layers*: nested dicts that each set some keys. Later layers win:
the defaults, the task's preset, the files that a file `extends`, the file, and `key=value` overrides.
"""

import copy
import dataclasses
import functools
import json
import math
import operator
import re
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from distembed.experiment.config.parsing import (
    MAX_DEPTH,
    KeyPath,
    Layer,
    Parser,
    dotted,
    interpolations,
    parse_file,
    parse_override,
)
from distembed.experiment.config.schema import Config, ModelConfig
from distembed.experiment.config.trust import check_self_contained, restrict_untrusted_config
from distembed.experiment.errors import ConfigError, suggestion
from distembed.experiment.locations import identity, located
from distembed.files import Location, PathOrUrl, exists, is_url

T = TypeVar("T")
_DATA_SUFFIXES = (".csv", ".tsv", ".dat", ".parquet", ".jsonl", ".ndjson", ".gz", ".bz2", ".zst")
MAX_INTERPOLATIONS, MAX_INTERPOLATIONS_PER_VALUE = 1000, 100
_UNRESOLVED = "distembed_unresolved"  # no resolver has this name, so a reference to such a value raises


@dataclasses.dataclass
class _ConfigFile(Config):
    """The schema of a config file: a `Config` that may also name a base file in `extends`."""

    extends: str | None = None


def presets() -> dict[str, Path]:
    """Returns the file of each built-in config, by name."""
    package = Path(__file__).parents[2]
    # A wheel carries the presets inside the package; a checkout has them beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def split_arguments(arguments: Sequence[str]) -> tuple[str | None, list[str]]:
    """Splits `[CONFIG or PRESET] [key=value ...]` into the config's name, if any, and the overrides."""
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
    layers = _parse_with_bases(_find_config_file(str(source or presets()["default"]), Path()), (), trust_code)
    later = [*layers.values(), *(parse_override(Config, override) for override in overrides)]
    for i, (path, values) in enumerate(layers.items(), 1):
        if _in_run_folder(path) and not trust_code:
            values.update(output=str(path.parent), resume=False)
            restrict_untrusted_config(values, path, later[i:])
    config = apply_overrides(Config, overrides, list(layers.values()))
    if config.task in presets():  # a task's preset holds its defaults
        for path in layers.keys() & set(presets().values()):
            layers[path].get("data", {}).pop("positive_from", None)  # a data set's, for its binary task
        layers = _parse_with_bases(presets()[config.task], (), trust_code) | layers
        config = apply_overrides(Config, overrides, list(layers.values()))
    from_presets = [values.get("model", {}) for path, values in layers.items() if path in presets().values()]
    _reset_unused_model_keys(
        config.model, {key: value for model in from_presets for key, value in model.items()}
    )
    return config


def apply_overrides(schema: type[T], overrides: Sequence[str], layers: Sequence[Layer] = ()) -> T:
    """Returns an instance of the dataclass `schema`: its defaults, then `layers`, then `key=value` overrides.

    Raises `ConfigError` for an unknown key, or a value that its field does not allow.
    """
    parsed = [parse_override(schema, override) for override in overrides]
    uses = [(text.count("${"), dotted(path[1:])) for path, text in interpolations([*layers, *parsed])]
    if uses and (
        max(uses)[0] > MAX_INTERPOLATIONS_PER_VALUE or sum(count for count, _ in uses) > MAX_INTERPOLATIONS
    ):
        raise ConfigError(
            f"{max(uses)[1]}: a config holds at most {MAX_INTERPOLATIONS:,} uses of ${{...}}, "
            f"and one value {MAX_INTERPOLATIONS_PER_VALUE}"
        )
    try:
        merged = _merge(cast(Hashable, schema), json.dumps([layers, parsed]))
        if uses:
            resolved = _resolve_interpolations(schema, cast(Layer, OmegaConf.to_container(merged)))
            merged = _merge(cast(Hashable, schema), json.dumps([[resolved], []]))
        config = cast(T, OmegaConf.to_object(merged))
    except MissingMandatoryValue as error:
        raise ConfigError(f"{error.full_key} is ???, expected a value") from None
    except (OmegaConfBaseException, RecursionError, TypeError, ValueError) as error:
        key = getattr(error, "full_key", None)
        raise ConfigError(f"{f'{key}: ' if key else ''}{error}".splitlines()[0]) from None
    _check_field_rules(config, {}, ())
    return config


@functools.lru_cache(maxsize=16)  # a command loads a run's config several times, and a merge takes 20 ms
def _merge(schema: Hashable, layers_and_overrides: str) -> DictConfig:
    """Merges the JSON `[layers, overrides]` over the defaults. The result is cached: do not change it."""
    layers, overrides = json.loads(layers_and_overrides)
    config = copy.deepcopy(_structured(schema))
    config.merge_with(*layers)
    for override in overrides:
        config.merge_with(override)
        _clear_nulled_dicts(config, override)
    return config


_structured = functools.cache(OmegaConf.structured)


def _clear_nulled_dicts(config: DictConfig, override: Layer) -> None:
    """Empties each dict of `config` that `override` sets to `null`, since a merge never removes keys."""
    for key, value in override.items():
        if value == {} and OmegaConf.get_type(config[key]) is dict:
            config[key] = {}
        elif isinstance(value, dict):
            _clear_nulled_dicts(config[key], value)


def _resolve_interpolations(schema: type, values: Layer) -> Layer:
    """Replaces every `${...}` in `values` by its value, in its key's type, in place. Returns `values`.

    OmegaConf resolves a reference again at each use, so ten lines that each repeat the one before would ask
    for gigabytes. Here a value waits until those that it refers to are plain, and is then resolved once.
    """
    config, parser, waiting = OmegaConf.create(values), Parser(schema), dict(interpolations(values))

    def assign(path: KeyPath, value: object, root: Any = config) -> Any:
        """Sets the value at a key path below `root`, and returns the container that holds it."""
        parent = functools.reduce(operator.getitem, path[:-1], root)
        parent[path[-1]] = value
        return parent

    for path in waiting:
        assign(path, f"${{{_UNRESOLVED}:}}")
    for _ in range(MAX_DEPTH):
        for path, text in list(waiting.items()):
            try:
                found = assign(path, text)[path[-1]]
                is_node = OmegaConf.is_config(found)
                found = OmegaConf.to_container(found, resolve=True) if is_node else found
            except OmegaConfBaseException as error:
                if _UNRESOLVED not in str(error):
                    raise ConfigError(f"{dotted(path)}: {error}") from None
                assign(path, f"${{{_UNRESOLVED}:}}")
            else:
                plain = _escaped(parser.convert_resolved(path, found))
                assign(path, plain, values)
                if not is_node:  # a copy of a list or a section would take OmegaConf far longer
                    assign(path, plain)
                del waiting[path]
    for path in waiting:
        raise ConfigError(
            f"{dotted(path)}: ${{...}} refers to itself, or is nested more than {MAX_DEPTH} deep"
        )
    return values


def _escaped(value: Any) -> Any:
    """Returns a copy in which every `${` is escaped, so that OmegaConf reads it as plain text."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) and "${" in value else value


def _check_field_rules(value: Any, rules: Mapping[str, Any], path: KeyPath) -> None:
    """Raises `ConfigError` if a value, or one nested in it, breaks the `rules` of its `schema._field`."""
    if dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            _check_field_rules(getattr(value, field.name), field.metadata, (*path, field.name))
        return
    if isinstance(value, dict):
        for name, item in value.items():
            _check_field_rules(item, rules, (*path, name))
        return
    low, high, choices = rules.get("at_least"), rules.get("at_most"), rules.get("one_of")
    for item in value if isinstance(value, list) else [value]:
        if choices and item not in choices:
            expected = "one of " + ", ".join(choice or "null" for choice in choices)
        elif item is None:
            continue
        elif low is not None and not low <= item < math.inf:
            expected = f"at least {low}"
        elif high is not None and item > high:
            expected = f"at most {high:,}"
        elif "test" in rules and not rules["test"](item):
            expected = rules["expected"]
        else:
            continue
        raise ConfigError(f"{dotted(path)} is {value!r}, expected {expected}")


def to_yaml(config: Config) -> str:
    """Returns YAML with every key, so that the file still means the same after a default has changed."""
    return OmegaConf.to_yaml(_escaped(dataclasses.asdict(config)))


def _find_config_file(name: str, folder: Location) -> Location:
    """Returns the config file that `name` means: one relative to `folder`, or else a preset."""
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


def _parse_with_bases(
    path: Location, extended_by: tuple[str, ...], trust_code: bool
) -> dict[Location, Layer]:
    """Parses a file and the chain of files that it `extends`. Returns their layers by path, base first.

    `extended_by` lists the files that led here, to detect a cycle.
    """
    if identity(path) in extended_by:
        raise ConfigError(
            f"configs extend each other in a circle: {' -> '.join(map(str, (*extended_by, path)))}"
        )
    values = parse_file(_ConfigFile, path)
    if _in_run_folder(path) and (path.name == "config.yaml" or not trust_code):
        check_self_contained(values, path)
    if (base := values.pop("extends", None)) is None:
        return {path: values}
    return _parse_with_bases(
        _find_config_file(base, path.parent), (*extended_by, identity(path)), trust_code
    ) | {path: values}


def _reset_unused_model_keys(model: ModelConfig, preset: Layer) -> None:
    """Resets to their defaults the `model.*` keys that the chosen model does not read.

    Raises `ConfigError` if the user, and not the `preset`, set such a key.
    """
    for key in model.unused_keys():
        default = getattr(ModelConfig(), key)
        if getattr(model, key) not in (default, preset.get(key, default)):
            raise ConfigError(f"model.{key} would be ignored, since model.name is {model.name}; drop it")
        setattr(model, key, default)
