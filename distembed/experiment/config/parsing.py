"""Parses a config file or a `key=value` override into a *layer*: a nested dict of typed values. A *hint* is a
type annotation in the schema, a *section* is a nested dataclass, and a *map* is a field that holds a dict.

OmegaConf's own YAML loader would turn the column `no` into False, the folder `007` into 7 and the separator
`|` into an empty block. So PyYAML gives only the syntax tree, and each key's type in the schema decides how
its text is read. That also gives every error a line number.
"""

import contextlib
import dataclasses
import difflib
import functools
import types
import typing
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, TypeAlias

import yaml

from distembed.experiment.errors import ConfigError, quoted_value
from distembed.experiment.locations import open_binary
from distembed.files import Location, detect_encoding

Layer = dict[str, Any]
KeyPath = tuple[str | int, ...]
Hint: TypeAlias = Any  # a type annotation of the schema, such as `list[int] | None`

MAX_BYTES, MAX_VALUES, MAX_DEPTH = 1 << 20, 50_000, 32  # also after aliases and `${...}` are expanded
_NULL, _TEXT, _MERGE = (f"tag:yaml.org,2002:{name}" for name in ("null", "str", "merge"))
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SHAPES: dict[type, str] = {yaml.SequenceNode: "a list", yaml.MappingNode: "a mapping"}
_EXPECTED: dict[Hint, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
}
_type_hints = functools.cache(typing.get_type_hints)  # it is slow, and every value asks
_compose = functools.lru_cache(16)(functools.partial(yaml.compose, Loader=yaml.SafeLoader))  # so is PyYAML


def parse_file(schema: type, path: Location) -> Layer:
    """Returns the keys that a YAML file sets. Raises `ConfigError` with the line of a bad key or value."""
    with open_binary(path) as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than {MAX_BYTES:,} bytes, the limit for a config")
    parser = Parser(schema, path)
    if (node := parser.compose(content.decode(detect_encoding(content), "replace"))) is None:
        raise ConfigError(f"{path} is empty, expected `key: value` pairs")
    return parser.value(schema, node, "")


def parse_override(schema: type, override: str) -> Layer:
    """Returns `a.b=1` as `{"a": {"b": 1}}`."""
    key, equals, text = override.partition("=")
    if not equals or not key.strip():
        raise ConfigError(f"expected key=value, found {override!r}")
    return Parser(schema).parse_entry(schema, key.strip(), text, "")


class Parser:
    """Converts YAML nodes to the types of `schema`. Raises `ConfigError` if they are too large or deep."""

    def __init__(self, schema: type, path: Location | None = None) -> None:
        self.schema, self.path = schema, path
        self.values = self.characters = self.depth = 0
        self.keeps_interpolations = True

    def error(self, message: str, mark: yaml.Mark | None = None) -> ConfigError:
        """Builds a `ConfigError` that puts the file's path and the line of `mark` before `message`."""
        place = f"{self.path}{f', line {mark.line + 1}' if mark else ''}: "
        return ConfigError(message if self.path is None else place + message)

    def compose(self, text: str) -> yaml.Node:
        """Returns the syntax tree of `text`. Raises `ConfigError`, with advice, if it is not valid YAML."""
        try:
            return typing.cast(yaml.Node, _compose(text))  # None only for an empty file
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

    def parse_entry(self, hint: Hint, key: str, node: yaml.Node | str, prefix: str) -> Layer:
        """Returns `key: node` as a nested dict, where `key` belongs to a section or map of type `hint`.

        `key` may be dotted, and `node` may be an override's text. Errors put `prefix` before the key.
        """
        name, dot, rest = key.partition(".")
        if dataclasses.is_dataclass(hint):
            inner = _field_types(hint).get(name)
            if inner is None or (dot and _mapping_type(inner) is None):
                advice = _key_suggestion(self.schema, hint, prefix, key)
                raise self.error(f"unknown key {prefix}{key}; {advice}", getattr(node, "start_mark", None))
        elif (inner := _child_type(hint, name)) is Any or _mapping_type(inner) is None:
            name, dot = key, ""  # a column's name may hold dots
        if dot:
            return {name: self.parse_entry(_mapping_type(inner), rest, node, f"{prefix}{name}.")}
        if isinstance(node, str):
            node = self._override_node(inner, node)
        return {name: self.value(inner, node, prefix + name)}

    def _override_node(self, hint: Hint, text: str) -> yaml.Node:
        """Returns a node for an override's value: parsed as YAML if quoted, a list or a map, else text."""
        takes_list = any(typing.get_origin(member) is list for member in _union_members(hint))
        quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
        if quoted or ((takes_list or _mapping_type(hint)) and text.lstrip().startswith(("[", "{"))):
            return self.compose(text)
        if text in ("", "null"):
            return yaml.ScalarNode(_NULL, text)
        if takes_list and str not in _union_members(hint) and "${" not in text:
            return self.compose(f"[{text}]")
        return yaml.ScalarNode(_TEXT, text)

    def convert_resolved(self, path: KeyPath, value: object) -> Any:
        """Converts the resolved value of a `${...}` to the type of the key at `path`."""
        self.keeps_interpolations = False
        return self.value(functools.reduce(_child_type, path, self.schema), _as_node(value), dotted(path))

    def value(self, hint: Hint, node: yaml.Node, key: str) -> Any:
        """Converts `node` to the type `hint`, within the size limits. Errors name the dotted `key`."""
        self.values += 1
        self.characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if self.values > MAX_VALUES or self.depth >= MAX_DEPTH:
            raise self.error(f"more than {MAX_VALUES:,} values, or nested more than {MAX_DEPTH} deep")
        if self.characters > MAX_BYTES:
            raise self.error(f"{key} expands to more than {MAX_BYTES:,} characters, the limit for a config")
        self.depth += 1
        value = self._convert(hint, node, key)
        self.depth -= 1
        return value

    def _convert(self, hint: Hint, node: yaml.Node, key: str) -> Any:
        """Converts a YAML mapping, list or scalar to the type `hint`, or raises `ConfigError`."""
        members, section = _union_members(hint), _mapping_type(hint)
        takes_list = hint is Any or any(typing.get_origin(member) is list for member in members)
        if isinstance(node, yaml.MappingNode) and section:
            return self._convert_mapping(section, node, f"{key}." if key else "")
        if isinstance(node, yaml.SequenceNode) and takes_list:
            item_type = _child_type(hint, 0)
            return [self.value(item_type, item, f"{key}.{index}") for index, item in enumerate(node.value)]
        if isinstance(node, yaml.ScalarNode):
            if node.tag == _NULL:
                if hint is Any or type(None) in members:
                    return None
                if section or takes_list:
                    return {} if section else []
            elif "\ufffd" in node.value and self.path:
                cause = "holds a byte that is not in the file's encoding; save the file as UTF-8"
                raise self.error(f"{key} {cause}", node.start_mark)
            elif "${" in node.value and self.keeps_interpolations:
                return node.value
            elif hint is bool and node.value.isdecimal() and not self.keeps_interpolations:
                return node.value.strip("0") != ""  # as OmegaConf reads a count that is used as a switch
            elif hint is Any or {bool, str} <= set(members):
                guess = node.value if node.style else _guess_scalar(node.value)
                return guess if hint is Any or isinstance(guess, bool) else node.value
            else:
                for kind in filter(members.__contains__, (bool, int, float, str)):
                    with contextlib.suppress(LookupError, ValueError, ArithmeticError):
                        return _parse_scalar(kind, node.value)
        kinds = [typing.get_origin(member) or member for member in members if member is not type(None)]
        expected = " or ".join(_EXPECTED.get(kind, "`key: value` pairs") for kind in kinds)
        found = quoted_value(node.value) if isinstance(node, yaml.ScalarNode) else _SHAPES[type(node)]
        raise self.error(f"{key or 'the config'} is {found}, expected {expected}", node.start_mark)

    def _convert_mapping(self, hint: Hint, node: yaml.MappingNode, prefix: str) -> Layer:
        """Converts a YAML mapping to a dict, with `<<` merges. Raises `ConfigError` for a repeated key."""
        layer: Layer = {}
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
                    layer.update(self.value(hint, base, prefix.rstrip(".")))
            else:
                _deep_update(layer, self.parse_entry(hint, key.value, value, prefix))
        return layer


def _parse_scalar(kind: type, text: str) -> object:
    """Parses `text` as the type `kind`, or raises `LookupError`, `ValueError` or `ArithmeticError`."""
    if kind is bool:
        return {**_TRUTH, "1": True, "0": False, "y": True, "n": False}[text.strip().lower()]
    if kind is int:
        number = Decimal(text)  # which reads 1e6 and 1_000 too
        if abs(number) >= 2**63 or number != int(number):
            raise ValueError(text)
        return int(number)
    return kind(text)


def _guess_scalar(text: str) -> object:
    """Parses text as an int, a float or a bool, whichever fits first, or else returns it unchanged."""
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text.replace(".inf", "inf"))
    return _TRUTH.get(text.lower(), text)


def _as_node(value: object) -> yaml.Node:
    """Returns the syntax tree of a plain value. Text is quoted, so that it stays text."""
    if isinstance(value, dict):
        return yaml.MappingNode("", [(_as_node(key), _as_node(item)) for key, item in value.items()])
    if isinstance(value, list | tuple):
        return yaml.SequenceNode("", [_as_node(item) for item in value])
    return yaml.ScalarNode(_NULL if value is None else _TEXT, str(value), style='"' * isinstance(value, str))


def _deep_update(target: Layer, entries: Layer) -> None:
    for key, value in entries.items():
        if isinstance(value, dict) and isinstance(target.get(key), dict):
            _deep_update(target[key], value)
        else:
            target[key] = value


def dotted(path: KeyPath) -> str:
    """Returns a key path as text, such as `train.batch_size`."""
    return ".".join(map(str, path))


def interpolations(value: object, path: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
    """Yields the path and the text of each value that holds `${`."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from interpolations(item, (*path, key))
    elif isinstance(value, str) and "${" in value:
        yield path, value


def _field_types(section: Hint) -> dict[str, Hint]:
    hints = _type_hints(section)
    return {
        field.name: field.metadata.get("type", hints[field.name]) for field in dataclasses.fields(section)
    }


def _union_members(hint: Hint) -> tuple[Hint, ...]:
    """Returns the members of a union, or else the one type."""
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def _child_type(hint: Hint, key: str | int) -> Hint:
    """Returns the type of a section's field, a map's value or a list's item."""
    for member in _union_members(hint):
        if dataclasses.is_dataclass(member):
            return _field_types(member)[str(key)]
        if typing.get_origin(member) in (list, dict):
            return typing.get_args(member)[-1]
    return Any


def _mapping_type(hint: Hint) -> Hint:
    """Returns the member of the union `hint` that is a dataclass, a dict or `Any`; or None."""
    for member in _union_members(hint):
        if member is Any or dataclasses.is_dataclass(member) or typing.get_origin(member) is dict:
            return member
    return None


def all_keys(section: Hint) -> Iterator[str]:
    """Yields every dotted key of a dataclass and of the sections inside it."""
    for name, hint in _field_types(section).items():
        yield name
        for member in filter(dataclasses.is_dataclass, _union_members(hint)):
            yield from (f"{name}.{key}" for key in all_keys(member))


def _key_suggestion(schema: type, section: Hint, prefix: str, unknown: str) -> str:
    """Returns "did you mean ...?" for the key `prefix + unknown`, or else lists the keys of `section`."""
    last = unknown.rpartition(".")[2]
    if elsewhere := [key for key in all_keys(schema) if key.rpartition(".")[2] == last]:
        return f"did you mean {' or '.join(elsewhere)}?"
    if near := difflib.get_close_matches(unknown.lower().replace("-", "_"), list(all_keys(section)), n=1):
        return f"did you mean {prefix}{near[0]}?"
    return f"expected one of {', '.join(prefix + name for name in _field_types(section))}"
