"""The envelope of the planner's JSON files: a format name, a version, and errors that say what is wrong."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distembed.errors import PlanError
from distembed.files import replacing

VERSION = 1


def dumps(kind: str, body: dict[str, Any]) -> str:
    """One line per entry of each section, so that files can be read, edited and compared."""

    def section(value: Any) -> str:
        if not isinstance(value, dict) or not value:
            return json.dumps(value)
        return "{\n" + ",\n".join(f"    {json.dumps(k)}: {json.dumps(v)}" for k, v in value.items()) + "\n  }"

    document = {"format": f"distembed-{kind}", "version": VERSION, **body}
    return "{\n" + ",\n".join(f'  "{key}": {section(value)}' for key, value in document.items()) + "\n}\n"


@contextmanager
def parsing(kind: str, text: str | bytes) -> Iterator[dict[str, Any]]:
    """Yields the document, and turns what goes wrong in taking it apart into `PlanError`."""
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


def read(path: str | os.PathLike[str]) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise PlanError(f"cannot be read: {error.strerror}") from error


def write(path: str | os.PathLike[str], text: str) -> None:
    path = Path(path)
    if path.exists() and not path.is_file():  # a pipe or a terminal
        path.write_text(text, encoding="utf-8")
        return
    with replacing(path) as file:
        file.write(text.encode())
