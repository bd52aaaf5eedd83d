"""Gives config values their types and checks them, whether a file, an override or `${...}` gave them.

YAML alone would turn the column `no` into False, the folder `007` into 7 and the separator `|` into an empty
block. We take its syntax tree and let each key's type decide, which also gives every error a line number.
Limits and choices are checked last, by `build`, since a later layer may replace a value that breaks them.
"""

import contextlib
import dataclasses
import functools
import math
import typing
from decimal import Decimal
from typing import Any

import yaml

from distembed.decoding import Decoder
from distembed.experiment.config.keys import alternatives, fields_of, key_suggestion
from distembed.experiment.errors import ConfigError, quoted_value
from distembed.experiment.locations import open_binary
from distembed.files import Location

KeyPath = tuple[str | int, ...]

MISSING = "???"  # OmegaConf's mark for a value that a later layer gives
MAX_BYTES = 1 << 20
MAX_VALUES = 50_000  # after aliases are expanded
MAX_DEPTH = 32
_NULL, _TEXT, _MERGE = (f"tag:yaml.org,2002:{name}" for name in ("null", "str", "merge"))
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SHAPES: dict[type, str] = {yaml.SequenceNode: "a list", yaml.MappingNode: "a mapping"}
_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list"}


def read_file(schema: Any, path: Location) -> dict[str, Any]:
    with open_binary(path) as file:
        raw = file.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than {MAX_BYTES:,} bytes, the limit for a config")
    reader = _ValueReader(schema, path)
    if (node := reader.parse(Decoder(errors="replace").decode(raw, final=True))) is None:
        raise ConfigError(f"{path} is empty, expected `key: value` pairs")
    return reader.value(schema, node, "")


def read_override(schema: Any, override: str) -> dict[str, Any]:
    """`a.b=1` as `{"a": {"b": 1}}`."""
    key, equals, text = override.partition("=")
    if not equals or not key.strip():
        raise ConfigError(f"expected key=value, found {override!r}")
    return _ValueReader(schema, None).entry(schema, key.strip(), text, "")


def read_resolved(schema: Any, path: KeyPath, value: Any) -> Any:
    """What a `${...}` at `path` gave, in that key's type."""
    hint = schema
    for key in path:
        hint = member_type(hint, key)
    return _ValueReader(schema, None, resolved=True).value(hint, _node_of(value), dotted(path))


def build(hint: Any, value: Any, key: str = "") -> Any:
    """The finished value of all layers. Sections become dataclasses, held to their fields' metadata."""
    if value == MISSING:
        raise ConfigError(f"{key} is {MISSING}, expected a value")
    if isinstance(value, list):
        return [build(member_type(hint, at), item, f"{key}.{at}") for at, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    prefix, section = f"{key}." if key else "", _mapping_type(hint)
    members = {name: build(member_type(hint, name), item, prefix + name) for name, item in value.items()}
    if not dataclasses.is_dataclass(section):
        return members
    for field in dataclasses.fields(section):
        if field.name in members:
            _check(members[field.name], field.metadata, prefix + field.name)
    try:
        return typing.cast(type, section)(**members)
    except (TypeError, ValueError) as error:  # a key without a default, or the section's own check
        raise ConfigError(f"{key}: {error}") from None


def _check(value: Any, rules: typing.Mapping[str, Any], key: str) -> None:
    """`rules` may hold `at_least` with or without `at_most`, `one_of`, and `test` with `expected`."""
    if isinstance(value, dict):
        for name, item in value.items():
            _check(item, rules, f"{key}.{name}")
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
        raise ConfigError(f"{key} is {value!r}, expected {expected}")


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def member_type(hint: Any, key: str | int) -> Any:
    """The type of a section's field, a map's value or a list's item."""
    for member in alternatives(hint):
        if dataclasses.is_dataclass(member):
            return fields_of(member)[str(key)]
        if typing.get_origin(member) in (list, dict):
            return typing.get_args(member)[-1]
    return Any


@functools.lru_cache(maxsize=16)  # a command reads a run's config several times, and PyYAML is slow
def _composed(text: str) -> yaml.Node | None:
    return yaml.compose(text, yaml.SafeLoader)


def _node_of(value: Any) -> yaml.Node:
    """A plain value as YAML would have parsed it. Text is quoted, so that it stays text."""
    if isinstance(value, dict):
        return yaml.MappingNode("", [(_node_of(key), _node_of(item)) for key, item in value.items()])
    if isinstance(value, list | tuple):
        return yaml.SequenceNode("", [_node_of(item) for item in value])
    return yaml.ScalarNode(_NULL if value is None else _TEXT, str(value), style='"' * isinstance(value, str))


def _scalar(kind: type, text: str) -> Any:
    """Raises LookupError, ValueError or ArithmeticError if `text` is not of that kind."""
    if kind is bool:
        return {**_TRUTH, "1": True, "0": False, "y": True, "n": False}[text.strip().lower()]
    if kind is int:
        number = Decimal(text)  # 1e6 and 1_000 too
        if abs(number) >= 2**63 or number != int(number):
            raise ValueError(text)
        return int(number)
    return kind(text)


def _guess(text: str) -> Any:
    """An unquoted value where the schema allows any type."""
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text.replace(".inf", "inf"))
    return _TRUTH.get(text.lower(), text)


class _ValueReader:
    def __init__(self, schema: Any, path: Location | None, resolved: bool = False) -> None:
        """With `resolved`, a `${` in a value is plain text."""
        self.schema, self.path, self.resolved = schema, path, resolved
        self.values = self.characters = self.depth = 0

    def error(self, message: str, mark: yaml.Mark | None = None) -> ConfigError:
        if self.path is None:
            return ConfigError(message)
        return ConfigError(f"{self.path}{f', line {mark.line + 1}' if mark else ''}: {message}")

    def parse(self, text: str) -> yaml.Node | None:
        try:
            return _composed(text)
        except yaml.MarkedYAMLError as error:
            cause = ", ".join(filter(None, (error.context, error.problem)))
            if "'\\t'" in cause:
                cause = "found a tab where YAML allows only spaces"
            elif "'|'" in cause:
                cause = "a `|` needs quotes"
            elif self.path is None and "<stream end>" in cause:
                cause = "it is not closed; if it holds a space, put the whole key=value in quotes"
            elif (space := text.find("\xa0")) >= 0:
                cause += f" (line {text.count(chr(10), 0, space) + 1} has a non-breaking space)"
            what = "not valid YAML" if self.path else f"cannot read {text!r}"
            raise self.error(f"{what}: {cause}", error.problem_mark) from None
        except yaml.YAMLError as error:
            raise self.error(f"not a YAML text: {str(error).splitlines()[0]}") from None
        except RecursionError:
            raise self.error(f"nested more than {MAX_DEPTH} deep") from None

    def entry(self, hint: Any, key: str, node: yaml.Node | str, prefix: str) -> dict[str, Any]:
        """One `key: node` of a section or map. The key may be dotted; an override's node is its text."""
        name, dot, rest = key.partition(".")
        if dataclasses.is_dataclass(hint):
            inner = fields_of(hint).get(name)
            if inner is None or (dot and _mapping_type(inner) is None):
                advice = key_suggestion(self.schema, hint, prefix, key)
                raise self.error(f"unknown key {prefix}{key}; {advice}", getattr(node, "start_mark", None))
        else:
            inner = (typing.get_args(hint) or (Any,))[-1]
            if inner is Any or _mapping_type(inner) is None:
                name, dot = key, ""  # a column's name may hold dots
        if dot:
            return {name: self.entry(_mapping_type(inner), rest, node, f"{prefix}{name}.")}
        if isinstance(node, str):
            node = self.override_node(inner, node)
        return {name: self.value(inner, node, prefix + name)}

    def override_node(self, hint: Any, text: str) -> yaml.Node:
        members = alternatives(hint)
        quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
        nested = any(_mapping_type(member) or typing.get_origin(member) is list for member in members)
        if quoted or (nested and text.lstrip().startswith(("[", "{"))):
            return typing.cast(yaml.Node, self.parse(text))
        if text in ("", "null"):
            return yaml.ScalarNode(_NULL, text)
        only_lists = str not in members and any(typing.get_origin(member) is list for member in members)
        if only_lists and "${" not in text:
            return typing.cast(yaml.Node, self.parse(f"[{text}]"))
        return yaml.ScalarNode(_TEXT, text)

    def value(self, hint: Any, node: yaml.Node, key: str) -> Any:
        self.values += 1
        self.depth += 1
        if self.values > MAX_VALUES or self.depth > MAX_DEPTH:
            raise self.error(f"more than {MAX_VALUES:,} values, or nested more than {MAX_DEPTH} deep")
        self.characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if self.characters > MAX_BYTES:
            raise self.error(f"{key} expands to more than {MAX_BYTES:,} characters, the limit for a config")
        value = self.convert(hint, node, key)
        self.depth -= 1
        return value

    def convert(self, hint: Any, node: yaml.Node, key: str) -> Any:
        members = alternatives(hint)
        section = _mapping_type(hint)
        items = next((typing.get_args(m)[0] for m in members if typing.get_origin(m) is list), None)
        items = Any if hint is Any else items
        if isinstance(node, yaml.MappingNode) and section:
            return self.mapping(section, node, f"{key}." if key else "")
        if isinstance(node, yaml.SequenceNode) and items:
            return [self.value(items, item, f"{key}.{index}") for index, item in enumerate(node.value)]
        if isinstance(node, yaml.ScalarNode):
            if node.tag == _NULL:
                if hint is Any or type(None) in members:
                    return None
                if section or items:
                    return {} if section else []
            elif "\ufffd" in node.value and self.path:
                cause = "holds a byte that is not in the file's encoding; save the file as UTF-8"
                raise self.error(f"{key} {cause}", node.start_mark)
            elif "${" in node.value and not self.resolved:
                return node.value  # it comes back here through `read_resolved`
            elif self.resolved and hint is bool and node.value.isdecimal():
                return node.value.strip("0") != ""  # as OmegaConf reads a count that is used as a switch
            elif hint is Any or {bool, str} <= set(members):
                guess = node.value if node.style else _guess(node.value)
                return guess if hint is Any or isinstance(guess, bool) else node.value
            else:
                for kind in (bool, int, float, str):
                    if kind in members:
                        with contextlib.suppress(LookupError, ValueError, ArithmeticError):
                            return _scalar(kind, node.value)
        kinds = [typing.get_origin(member) or member for member in members if member is not type(None)]
        expected = " or ".join(_EXPECTED.get(kind, "`key: value` pairs") for kind in kinds)
        found = quoted_value(node.value) if isinstance(node, yaml.ScalarNode) else _SHAPES[type(node)]
        raise self.error(f"{key or 'the config'} is {found}, expected {expected}", node.start_mark)

    def mapping(self, hint: Any, node: yaml.MappingNode, prefix: str) -> dict[str, Any]:
        result: dict[str, Any] = {}
        seen = set()
        for key, value in sorted(node.value, key=lambda pair: pair[0].tag != _MERGE):
            if not isinstance(key, yaml.ScalarNode):
                raise self.error(f"a key is {_SHAPES[type(key)]}, expected a name", key.start_mark)
            if key.value in seen:
                raise self.error(f"{prefix}{key.value} is given twice", key.start_mark)
            if ":" in key.value and value.tag == _NULL:
                raise self.error(f"{key.value} needs a space after its colon", key.start_mark)
            seen.add(key.value)
            if key.tag == _MERGE:
                for base in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                    result.update(self.value(hint, base, prefix.rstrip(".")))
            else:
                _add(result, self.entry(hint, key.value, value, prefix))
        return result


def _mapping_type(hint: Any) -> Any:
    """The member of `hint` that holds keys, if any."""
    for member in alternatives(hint):
        if member is Any or dataclasses.is_dataclass(member) or typing.get_origin(member) is dict:
            return member
    return None


def _add(target: dict[str, Any], entries: dict[str, Any]) -> None:
    for key, value in entries.items():
        if isinstance(value, dict) and isinstance(target.get(key), dict):
            _add(target[key], value)
        else:
            target[key] = value
