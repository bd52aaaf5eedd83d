"""Mistakes that a user can mend, which the command line reports in one line."""

from __future__ import annotations

import re

from distembed.errors import CheckpointError, InputError, PlanError

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class ConfigError(ValueError):
    """A config, an override or a run folder cannot be used as given."""


class DataError(ValueError):
    """A data file is wrong, or does not suit the `data.*` settings. The message is one line."""

    @classmethod
    def at(
        cls, path: object, cause: str, line: int | None = None, column: str | None = None, unit: str = "line"
    ) -> DataError:
        place = [str(path)]
        if line is not None:
            place.append(f"{unit} {line}")
        if column is not None:
            place.append(f"column {quoted_value(column)}")
        return cls(" ".join(f"{', '.join(place)}: {cause}".splitlines()))


USER_ERRORS = (ConfigError, DataError, PlanError, CheckpointError, InputError, OSError)


def one_line(error: BaseException | str) -> str:
    """A message as one line that is safe to print."""
    if isinstance(error, OSError) and error.filename is not None:
        return printable(f"{error.filename}: {error.strerror}")
    return printable(" ".join(line.strip() for line in str(error).splitlines() if line.strip()))


def printable(text: str) -> str:
    """Escapes control characters. Names from a file may hold some, and a terminal would obey them."""
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)


def quoted_value(text: str) -> str:
    """`text` quoted, escaped and short enough for a message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")
