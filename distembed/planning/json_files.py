"""Reads and writes plans and calibrations, which are JSON files that start with a format and a version."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distembed.errors import PlanError
from distembed.files import Location, PathOrUrl, locate, read_bytes, write_bytes

VERSION = 1


def dumps(kind: str, body: dict[str, Any]) -> str:
    """Returns `body` as JSON with a format name and version. `kind` is "plan" or "calibration"."""

    def section(value: Any) -> str:
        """Formats one top-level value as JSON, with a line for each entry if it is a dict."""
        if not isinstance(value, dict) or not value:
            return json.dumps(value)
        return "{\n" + ",\n".join(f"    {json.dumps(k)}: {json.dumps(v)}" for k, v in value.items()) + "\n  }"

    document = {"format": f"distembed-{kind}", "version": VERSION, **body}
    return "{\n" + ",\n".join(f'  "{key}": {section(value)}' for key, value in document.items()) + "\n}\n"


@contextmanager
def parsing(kind: str, text: str | bytes) -> Iterator[dict[str, Any]]:
    """Yields the parsed JSON of a `kind` of file, "plan" or "calibration". Another format or version raises
    `PlanError`, and so does a `KeyError`, `TypeError` or `ValueError` in the block.
    """
    try:
        document = json.loads(text)
        if not isinstance(document, dict) or document.get("format") != f"distembed-{kind}":
            raise PlanError(f'this is not a {kind}: expected "format": "distembed-{kind}"')
        if document["version"] != VERSION:
            raise PlanError(f"the {kind} has version {document['version']!r}; this release reads {VERSION}")
        yield document
    except PlanError:
        raise
    except KeyError as error:
        raise PlanError(f"the {kind} lacks the entry {error}") from error
    except (AttributeError, RecursionError, TypeError, ValueError) as error:
        raise PlanError(f"the {kind} is malformed: {error}") from error


def _locate(path: PathOrUrl) -> Location:
    """Resolves a path or URL to a file location. Raises `PlanError` if it cannot be used."""
    try:
        return locate(path)
    except (ImportError, ValueError) as error:
        raise PlanError(str(error)) from error


def read(path: PathOrUrl) -> bytes:
    """Returns the bytes at a path or URL. Raises `PlanError` if they cannot be read."""
    try:
        return read_bytes(_locate(path))
    except FileNotFoundError as error:
        raise PlanError("cannot be read: No such file or directory") from error
    except OSError as error:
        raise PlanError(f"cannot be read: {error.strerror or error}") from error


def write(path: PathOrUrl, text: str) -> None:
    """Writes `text` to a path or URL atomically, or directly if it is a pipe or a terminal."""
    target = _locate(path)
    if isinstance(target, Path) and target.exists() and not target.is_file():  # a pipe or a terminal
        target.write_text(text, encoding="utf-8")
    else:
        write_bytes(target, text.encode())
