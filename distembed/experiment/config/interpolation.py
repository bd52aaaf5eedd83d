"""Resolves `${...}` with OmegaConf, within limits.

OmegaConf resolves a reference again at every use, so ten lines that each repeat the one before ask for
gigabytes. Here each such value is resolved once, and every use of it is counted before it is expanded.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from distembed.experiment.config.reader import MAX_BYTES, MAX_DEPTH, MAX_VALUES, KeyPath, dotted
from distembed.experiment.errors import ConfigError

MAX_REFERENCES = 1000  # in a config
MAX_REFERENCES_PER_VALUE = 100
_RESOLVER = "distembed_value"
_lock = threading.Lock()  # OmegaConf's resolvers are global


def references(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
    """The texts in `value` that hold `${`, and where they are."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from references(item, (*path, key))
    elif isinstance(value, str) and "${" in value:
        yield path, value


@dataclass
class _Resolved:
    value: Any  # plain, and of its key's type
    for_omegaconf: Any  # a section stays a node, so that a reference can reach into it
    values: int
    characters: int


class Interpolator:
    """The values of a config's `${...}` texts. `typed(path, value)` gives a result its key's type."""

    def __init__(self, config: dict[str, Any], typed: Callable[[KeyPath, Any], Any]) -> None:
        from omegaconf import OmegaConf

        self._texts, self._typed = dict(references(config)), typed
        self._paths = list(self._texts)
        self._resolved: dict[KeyPath, _Resolved] = {}
        self._depth = self._values = self._characters = 0
        self._refusal: ConfigError | None = None
        counts = {path: text.count("${") for path, text in self._texts.items()}
        if max(counts.values()) > MAX_REFERENCES_PER_VALUE or sum(counts.values()) > MAX_REFERENCES:
            raise ConfigError(
                f"{dotted(max(counts, key=counts.__getitem__))}: a config holds at most "
                f"{MAX_REFERENCES:,} uses of ${{...}}, and one value {MAX_REFERENCES_PER_VALUE}"
            )
        self._calls = {path: f"${{{_RESOLVER}:{number}}}" for number, path in enumerate(self._paths)}
        self._root = OmegaConf.create(replaced(config, self._calls))

    def value(self, path: KeyPath) -> Any:
        from omegaconf import OmegaConf
        from omegaconf.errors import OmegaConfBaseException

        # OmegaConf 2.4 renamed this function.
        new_name = OmegaConf.register_resolver
        register: Any = (
            new_name if "replace" in new_name.__code__.co_varnames else OmegaConf.register_new_resolver
        )
        with _lock:
            register(_RESOLVER, lambda number: self._use(self._paths[number]).for_omegaconf, replace=True)
            try:
                return self._use(path).value
            except (OmegaConfBaseException, RecursionError) as error:
                # OmegaConf wraps what a resolver raises, once for each level.
                raise self._refusal or ConfigError(f"{dotted(path)}: {error}".splitlines()[0]) from None
            finally:
                OmegaConf.clear_resolver(_RESOLVER)

    def _use(self, path: KeyPath) -> _Resolved:
        from omegaconf.errors import OmegaConfBaseException

        try:
            if path not in self._resolved:
                self._resolved[path] = self._resolve(path)
            resolved = self._resolved[path]
            self._values += resolved.values
            self._characters += resolved.characters
            if self._values > MAX_VALUES or self._characters > MAX_BYTES:
                raise ConfigError(
                    f"{dotted(path)}: ${{...}} expands to more than {MAX_VALUES:,} values "
                    f"or {MAX_BYTES:,} characters, the limits for a config"
                )
            return resolved
        except ConfigError as error:
            self._refusal = self._refusal or error
            raise
        except OmegaConfBaseException as error:
            self._refusal = self._refusal or ConfigError(f"{dotted(path)}: {error}".splitlines()[0])
            raise

    def _resolve(self, path: KeyPath) -> _Resolved:
        from omegaconf import OmegaConf

        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise ConfigError(
                f"{dotted(path)}: ${{...}} refers to itself, or is nested more than {MAX_DEPTH} deep"
            )
        parent: Any = self._root
        for key in path[:-1]:
            parent = parent[key]
        parent[path[-1]] = self._texts[path]  # in its own place, for the sake of relative references
        found = parent[path[-1]]
        parent[path[-1]] = self._calls[path]
        is_node = OmegaConf.is_config(found)
        value = self._typed(path, OmegaConf.to_container(found, resolve=True) if is_node else found)
        self._depth -= 1
        return _Resolved(value, found if is_node else value, *_size(value))


def replaced(value: Any, replacements: dict[KeyPath, Any], path: KeyPath = ()) -> Any:
    """A copy of `value` with other values at some paths."""
    if path in replacements:
        return replacements[path]
    if isinstance(value, dict):
        return {key: replaced(item, replacements, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [replaced(item, replacements, (*path, index)) for index, item in enumerate(value)]
    return value


def _size(value: Any) -> tuple[int, int]:
    """In values and in characters."""
    if not isinstance(value, dict | list):
        return 1, len(str(value))
    sizes = [_size(item) for item in (value.values() if isinstance(value, dict) else value)]
    return 1 + sum(size[0] for size in sizes), sum(size[1] for size in sizes)
