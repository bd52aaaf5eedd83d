"""Switches that an operator can set, and change while a job runs.

Later layers win: the defaults, the config's `flags:` section, `DISTEMBED_FLAGS="a=false,b=true"`,
the YAML file named by `DISTEMBED_FLAGS_FILE`, and `override`.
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

from distembed.decoding import Decoder
from distembed_kernels import registry

__all__ = ["enabled", "override", "value"]

_BACKENDS = ("auto", "triton", "numba", "reference")
# File times are this coarse on some file systems, so a second edit may leave `os.stat` as it was.
_SETTLE_SECONDS = 2.0
_MAX_FILE_BYTES = 1 << 16
_MAX_VALUE_CHARACTERS = 200  # OmegaConf expands `${...}` in a value


@dataclass
class Flags:
    """Every flag, with its default."""

    int32_indices: bool = True  # the kill switch: false keeps ids and offsets in int64
    backend: str = "auto"  # or triton, numba, reference
    check_order: bool = False  # ranks compare what they are about to do before every collective

    def __post_init__(self) -> None:
        if self.backend not in _BACKENDS:
            raise ValueError(f"flag backend is {self.backend!r}, expected one of {', '.join(_BACKENDS)}")


_DEFAULTS = asdict(Flags())


def _unknown(name: object) -> str:
    return f"unknown flag {name!r}, expected one of {', '.join(_DEFAULTS)}"


def _checked(values: Mapping[str, Any], source: str) -> dict[str, Any]:
    """One layer, converted to the schema's types."""
    if not values:
        return {}
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    layer = {}
    for name in values:
        if name not in _DEFAULTS:
            raise ValueError(f"{source}: {_unknown(name)}")
        if values[name] is None or isinstance(values[name], list | dict | tuple):
            found = "has no value" if values[name] is None else "is a list or a mapping"
            raise ValueError(f"{source}: flag {name} {found}, expected one such as {_DEFAULTS[name]}")
        if isinstance(values[name], str) and len(values[name]) > _MAX_VALUE_CHARACTERS:
            raise ValueError(f"{source}: flag {name} is over the limit of {_MAX_VALUE_CHARACTERS} characters")
        try:
            schema = OmegaConf.structured(Flags)
            OmegaConf.update(schema, name, values[name])
            flags = OmegaConf.to_object(schema)
        except OmegaConfBaseException as error:
            raise ValueError(f"{source}: flag {name}: {str(error).splitlines()[0]}") from None
        except ValueError as error:
            raise ValueError(f"{source}: {error}") from None
        layer[name] = getattr(flags, name)
    return layer


@functools.lru_cache(maxsize=1)
def _environment_layer(text: str) -> dict[str, Any]:
    values = {}
    for item in filter(str.strip, text.split(",")):
        name, equals, setting = item.partition("=")
        if not equals:
            raise ValueError(f"DISTEMBED_FLAGS: found {item.strip()!r}, expected name=value")
        values[name.strip()] = setting.strip()
    return _checked(values, "DISTEMBED_FLAGS")


def _parsed(content: bytes | str, path: str) -> dict[str, Any]:
    """What the file's bytes set; a string says why there are none."""
    import yaml

    if isinstance(content, str):
        raise ValueError(f"{path}: {content}")
    if len(content) > _MAX_FILE_BYTES:
        raise ValueError(f"{path}: larger than {_MAX_FILE_BYTES:,} bytes, the limit for a flags file")
    values: dict[str, Any] = {}
    # No flag holds free text, so a no-break space can only be a pasted space.
    text = Decoder(errors="replace").decode(content, final=True).replace("\xa0", " ")
    try:
        loader = yaml.SafeLoader(text)
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            found = "nothing" if root is None else "a list"
            if isinstance(root, yaml.ScalarNode):
                found = repr(root.value[:60])
            raise ValueError(f"{path}: found {found}, expected `name: value` lines, or {{}} to set no flag")
        for key, node in root.value:
            # Only scalars are built. A few lines of aliases can stand for a list of any size.
            name = key.value if isinstance(key, yaml.ScalarNode) else "[...]"
            values[name] = loader.construct_object(node) if isinstance(node, yaml.ScalarNode) else []
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path}: not YAML ({' '.join(str(error).split())})") from None
    return values


class _WatchedFile:
    """The last good values of a file that may be rewritten at any moment.

    A wrong name or value stops a job from starting, but a bad edit must not end one that runs.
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
        now = time.monotonic()
        try:
            with open(self._path, "rb") as file:
                content: bytes | str = file.read(_MAX_FILE_BYTES + 1)
        except OSError as error:
            content = str(error.strerror)
        if content != self._content:
            self._take(content)
        if stamp != self._stamp:
            self._changed_at = now
        self._settled, self._stamp = now - self._changed_at > _SETTLE_SECONDS, stamp

    def _take(self, content: bytes | str) -> None:
        given = None
        try:
            given = _parsed(content, self._path)
            self._values = _checked(given, self._path)
        except ValueError as error:
            if given and self._content is None:
                raise
            warnings.warn(f"flags file {error}; keeping the last good values", RuntimeWarning, stacklevel=1)
        self._content = content


_watch = functools.lru_cache(maxsize=1)(_WatchedFile)
_configured = _DEFAULTS
_overrides: dict[object, dict[str, Any]] = {}  # oldest first
# Every launch reads a flag, and `os.environ` takes five calls and an exception to say that a name is unset.
_environment = vars(os.environ)["_data"]
_FLAGS_KEY, _FILE_KEY = map(os.environ.encodekey, ("DISTEMBED_FLAGS", "DISTEMBED_FLAGS_FILE"))


def value(name: str) -> Any:
    """The flag's setting at this moment."""
    if name not in _DEFAULTS:
        raise ValueError(_unknown(name))
    setting = _configured[name]
    if _FLAGS_KEY in _environment and (text := os.environ.get("DISTEMBED_FLAGS")):
        setting = _environment_layer(text).get(name, setting)
    if _FILE_KEY in _environment and (path := os.environ.get("DISTEMBED_FLAGS_FILE")):
        setting = _watch(path).values().get(name, setting)
    for layer in tuple(_overrides.values()) if _overrides else ():
        setting = layer.get(name, setting)
    return setting


def enabled(name: str) -> bool:
    """Whether an on/off flag is on at this moment."""
    setting = value(name)
    if not isinstance(setting, bool):
        raise ValueError(f"flag {name} is not an on/off flag; read it with flags.value({name!r})")
    return setting


@contextmanager
def override(**values: Any) -> Iterator[None]:
    """Sets flags inside a `with` block, for the whole process: backward may run on another thread."""
    token = object()
    _overrides[token] = _checked(values, "flags.override")
    try:
        yield
    finally:
        del _overrides[token]


def configure(values: Flags | Mapping[str, Any]) -> None:
    """Replaces the layer that a config's `flags:` section sets."""
    global _configured
    _configured = _DEFAULTS | _checked(asdict(values) if isinstance(values, Flags) else values, "flags")


registry.follow(functools.partial(value, "backend"))
