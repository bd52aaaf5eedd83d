"""Limits what a run folder or an export can do without `--trust-code`, since it may come from anyone."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import click

from distembed import SSD, Plan, PlanError
from distembed.experiment.config.parsing import KeyPath, Layer, dotted, interpolations
from distembed.experiment.errors import ConfigError, note, quoted_value
from distembed.experiment.locations import absolute

trust_option = click.option(
    "--trust-code", is_flag=True, help="Run Python code that a run folder or an export names or holds."
)

_CODE_KEYS: tuple[KeyPath, ...] = ("task",), ("model", "name"), ("optimizer", "tables", "options", "rule")
_UNESCAPED_REFERENCE = re.compile(r"(?<!\\)(\\\\)*\$\{")


def untrusted(source: object, what: str) -> ConfigError:
    """Builds the `ConfigError` "<source> <what>; if you trust it, add --trust-code"."""
    return ConfigError(f"{source} {what}; if you trust it, add --trust-code")


def check_self_contained(values: Layer, source: object) -> None:
    """Raises `ConfigError` if a run's config uses `extends` or `${...}`. The trainer writes neither."""
    keys = [dotted(path) for path, text in interpolations(values) if _UNESCAPED_REFERENCE.search(text)]
    if values.get("extends") is not None or keys:
        found = f"${{...}} in {keys[0]}" if keys else "extends"
        raise ConfigError(
            f"{source} uses {found}, which is not resolved in a run folder; write the values themselves"
        )


def restrict_untrusted_config(values: Layer, source: object, later_layers: Sequence[Layer]) -> None:
    """Keeps the config `values`, read from `source`, from running code or choosing folders to write to.

    Raises `ConfigError` if it names Python code. In place, and with a note, it replaces its scratch folders
    by the temporary folder, and drops a `sharding.plan` that keeps a table in an SSD folder. A key that the
    user sets in one of `later_layers` is left alone.
    """
    for path in _CODE_KEYS:
        if ":" in (name := str(_get(values, path, ""))) and not _is_set(path, later_layers):
            raise untrusted(source, f"names Python code to run, in {dotted(path)}: {quoted_value(name)}")
    for path, replacement in _scratch_keys(values):
        if (folder := _get(values, path, None)) not in (None, replacement) and not _is_set(
            path, later_layers
        ):
            _get(values, path[:-1], None)[path[-1]] = replacement
            note(
                f"{source}: the temporary folder is used in place of {quoted_value(folder)}; "
                f"to write there, add --trust-code or set {dotted(path)} yourself"
            )
    plan = _get(values, ("sharding", "plan"), None)
    if plan is not None and not _is_set(("sharding", "plan"), later_layers) and _plan_uses_ssd(plan):
        values["sharding"]["plan"] = None
        note(
            f"{source}: a new plan is made in place of {quoted_value(plan)}, which keeps tables in a folder; "
            "to use it, add --trust-code or set sharding.plan yourself"
        )


def _plan_uses_ssd(plan: str) -> bool:
    """Returns whether a saved plan keeps a table in an SSD directory."""
    try:
        return any(isinstance(each.storage, SSD) for each in Plan.load(absolute(plan)).placements.values())
    except PlanError:
        return False  # whatever needs the plan reports it


def _scratch_keys(values: Layer) -> Iterator[tuple[KeyPath, str | None]]:
    """Yields (key path, safe value) for each key that names a scratch folder.

    The safe value selects the system's temporary folder.
    """
    yield ("data", "cache_dir"), None
    yield ("topology", "ssd_directory"), tempfile.gettempdir()
    for table in _get(values, ("sharding", "storage"), {}):
        yield ("sharding", "storage", table, "directory"), tempfile.gettempdir()


def _is_set(path: KeyPath, layers: Sequence[Layer]) -> bool:
    """Returns whether any of the config layers sets the key at `path`."""
    return any(_get(layer, path, "???") != "???" for layer in layers)


def _get(values: Any, path: KeyPath, default: Any) -> Any:
    """Returns the value at `path` in nested dicts, or `default` if it is missing."""
    for key in path:
        if not isinstance(values, dict) or key not in values:
            return default
        values = values[key]
    return values
