"""Switches that an operator can set, and change while a job runs.

Later layers win: the defaults, the config's `flags:` section, `DISTEMBED_FLAGS="a=false,b=true"`, the YAML
file named by `DISTEMBED_FLAGS_FILE`, and `override`.
"""

from __future__ import annotations

import functools
import os
import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from distembed.files import detect_encoding
from distembed_kernels import registry

__all__ = ["Flags", "configure", "enabled", "override", "value"]

_BACKENDS = ("auto", "triton", "numba", "reference")
# Some file systems keep times this coarsely, so for this long a second edit may not change `os.stat`.
_SETTLE_SECONDS = 2.0
_MAX_FILE_BYTES = 1 << 16
_MAX_VALUE_CHARACTERS = 200  # OmegaConf expands `${...}` in a value


@dataclass
class Flags:
    """Every flag, with its default.

    Attributes:
        int32_indices: A kill switch. If false, ids and offsets stay int64 whatever `index_dtype` says.
        backend: The kernels to run: `auto`, `triton`, `numba` or `reference`.
        check_order: Whether the ranks check, before every collective, that they are making the same call.
    """

    int32_indices: bool = True
    backend: str = "auto"
    check_order: bool = False

    def __post_init__(self) -> None:
        if self.backend not in _BACKENDS:
            raise ValueError(f"flag backend is {self.backend!r}, expected one of {', '.join(_BACKENDS)}")


_DEFAULTS = asdict(Flags())


def _unknown_flag_message(name: object) -> str:
    """Returns the error message for an unknown flag."""
    return f"unknown flag {name!r}, expected one of {', '.join(_DEFAULTS)}"


def _validate_flags(values: Mapping[str, object], source: str) -> dict[str, Any]:
    """Returns `values` converted to the flags' types. A bad one raises a `ValueError` that names `source`."""
    if not values:
        return {}
    from omegaconf import MISSING, OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    for name, setting in values.items():
        if name not in _DEFAULTS:
            raise ValueError(f"{source}: {_unknown_flag_message(name)}")
        if setting in (None, "", MISSING) or isinstance(setting, list | dict | tuple):
            found = "has no value" if setting in (None, "", MISSING) else "is a list or a mapping"
            raise ValueError(f"{source}: flag {name} {found}, expected one such as {_DEFAULTS[name]}")
        if isinstance(setting, str) and len(setting) > _MAX_VALUE_CHARACTERS:
            raise ValueError(f"{source}: flag {name} is over the limit of {_MAX_VALUE_CHARACTERS} characters")
    try:
        flags = OmegaConf.to_object(OmegaConf.merge(Flags, dict(values)))
    except OmegaConfBaseException as error:
        raise ValueError(f"{source}: flag {error.full_key}: {str(error).splitlines()[0]}") from None
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    return {name: getattr(flags, name) for name in values}


@functools.lru_cache(maxsize=1)
def _parse_environment_flags(text: str) -> dict[str, Any]:
    """Parses the `name=value,...` of `DISTEMBED_FLAGS`."""
    values = {}
    for item in filter(str.strip, text.split(",")):
        name, equals, setting = item.partition("=")
        if not equals:
            raise ValueError(f"DISTEMBED_FLAGS: found {item.strip()!r}, expected name=value")
        values[name.strip()] = setting.strip()
    return _validate_flags(values, "DISTEMBED_FLAGS")


def _parse_file(content: bytes, path: str) -> dict[str, object]:
    """Returns the names and values in a flags file. Raises `ValueError` unless it is a mapping."""
    import yaml

    if len(content) > _MAX_FILE_BYTES:
        raise ValueError(f"{path}: larger than {_MAX_FILE_BYTES:,} bytes, the limit for a flags file")
    # No flag holds free text, so a no-break space can only be a pasted space.
    text = content.decode(detect_encoding(content), "replace").replace("\xa0", " ")
    try:
        values = yaml.load(text, yaml.BaseLoader)  # it leaves values as text, and expands no merge key
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path}: not YAML ({' '.join(str(error).split())})") from None
    if not isinstance(values, dict):
        raise ValueError(f"{path}: expected `name: value` lines with one value each, or {{}} to set no flag")
    return values


class _WatchedFile:
    """The last good values of a flags file that may be rewritten at any moment.

    A wrong name or value stops a job from starting, but a bad edit must not end one that is running.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._values: dict[str, Any] = {}
        self._content: bytes | str | None = None
        self._stamp: tuple[int, ...] | None = None
        self._changed_at = 0.0
        self._settled = False
        self._lock = threading.Lock()

    def values(self) -> dict[str, Any]:
        """Returns the file's flags. It is read again only if it may have changed."""
        try:
            stat = os.stat(self._path)
            stamp: tuple[int, ...] = (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        except OSError:
            stamp = ()
        if stamp != self._stamp or not self._settled:
            with self._lock:
                self._refresh(stamp)
        return self._values

    def _refresh(self, stamp: tuple[int, ...]) -> None:
        """Reads the file again, and applies its contents if they have changed. `stamp` is the file's inode,
        size and times; once it has been constant for `_SETTLE_SECONDS`, `values` stops calling this.
        """
        now = time.monotonic()
        try:
            with open(self._path, "rb") as file:
                content: bytes | str = file.read(_MAX_FILE_BYTES + 1)
        except OSError as error:
            content = str(error.strerror)
        if content != self._content:
            self._apply_contents(content)
        if stamp != self._stamp:
            self._changed_at = now
        self._settled, self._stamp = now - self._changed_at > _SETTLE_SECONDS, stamp

    def _apply_contents(self, content: bytes | str) -> None:
        """Parses the file's bytes into the current values. A `str` is the error from reading the file.

        A bad file gives a warning and keeps the old values, except that a bad flag name or value raises
        `ValueError` on the first read.
        """
        given = None
        try:
            if isinstance(content, str):
                raise ValueError(f"{self._path}: {content}")
            given = _parse_file(content, self._path)
            self._values = _validate_flags(given, self._path)
        except ValueError as error:
            if given and self._content is None:
                raise
            warnings.warn(f"flags file {error}; keeping the last good values", RuntimeWarning, stacklevel=1)
        self._content = content


_watch = functools.lru_cache(maxsize=1)(_WatchedFile)
_configured = _DEFAULTS
_overrides: dict[object, dict[str, Any]] = {}  # oldest first


def value(name: str) -> Any:
    """Returns a flag's current setting.

    Args:
        name: A field of `Flags`.

    Raises:
        ValueError: The name is unknown, or the environment or the flags file sets a bad name or value.

    Example:
        >>> de.flags.value("backend")
        'auto'
    """
    if name not in _DEFAULTS:
        raise ValueError(_unknown_flag_message(name))
    setting = _configured[name]
    if text := os.environ.get("DISTEMBED_FLAGS"):
        setting = _parse_environment_flags(text).get(name, setting)
    if path := os.environ.get("DISTEMBED_FLAGS_FILE"):
        setting = _watch(path).values().get(name, setting)
    for layer in tuple(_overrides.values()):
        setting = layer.get(name, setting)
    return setting


def enabled(name: str) -> bool:
    """Returns whether an on/off flag is currently on.

    Args:
        name: A boolean field of `Flags`.

    Raises:
        ValueError: As for `value`, or the flag is not boolean.

    Example:
        >>> de.flags.enabled("int32_indices")
        True
    """
    setting = value(name)
    if not isinstance(setting, bool):
        raise ValueError(f"flag {name} is not an on/off flag; read it with flags.value({name!r})")
    return setting


@contextmanager
def override(**values: Any) -> Iterator[None]:
    """Sets flags inside a `with` block. They hold for all threads, since backward may run on another one.

    Args:
        **values: Flags and their settings. They win over every other layer.

    Raises:
        ValueError: A name is unknown, or a value does not suit its flag.

    Example:
        >>> with de.flags.override(int32_indices=False):
        ...     de.flags.enabled("int32_indices")
        False
    """
    token = object()
    _overrides[token] = _validate_flags(values, "flags.override")
    try:
        yield
    finally:
        del _overrides[token]


def configure(values: Flags | Mapping[str, Any]) -> None:
    """Sets flags as a config's `flags:` section does, replacing those of any earlier call. Environment
    variables, the flags file and `override` still win over them.

    Args:
        values: A `Flags`, or some flags by name. `{}` restores the defaults.

    Raises:
        ValueError: A name is unknown, or a value does not suit its flag.

    Example:
        >>> de.flags.configure({"backend": "auto"})
    """
    global _configured
    _configured = _DEFAULTS | _validate_flags(
        asdict(values) if isinstance(values, Flags) else values, "flags"
    )


registry.set_preference_source(functools.partial(value, "backend"))
