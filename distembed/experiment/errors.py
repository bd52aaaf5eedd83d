"""The errors for a bad config or bad data, and helpers that word them. A *note* is a line of information for
the user, and a `Report` is a callback that receives notes.
"""

from __future__ import annotations

import difflib
import os
import sys
from collections.abc import Callable, Iterable

from distembed.files import Location
from distembed.job import CommandError, one_line

Report = Callable[[str], None]


class ConfigError(CommandError):
    """A config, an override or a run folder cannot be used as given. It is a `ValueError`."""


class DataError(CommandError):
    """A data file or a request is wrong, or does not suit the `data.*` settings. It is a `ValueError`.

    The message is one line, which names the file, the line and the column where they are known.
    """

    @classmethod
    def at(
        cls, path: object, cause: str, line: int | None = None, column: str | None = None, unit: str = "line"
    ) -> DataError:
        """Builds the error `path, line N, column 'name': cause`. For Parquet, pass "row" as the `unit`."""
        place = [str(path)]
        if line is not None:
            place.append(f"{unit} {line}")
        if column is not None:
            place.append(f"column {quoted_value(column)}")
        return cls(" ".join(f"{', '.join(place)}: {cause}".splitlines()))


def quoted_value(text: str) -> str:
    """Returns `text` quoted, escaped and shortened for a message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


class LineTally:
    """Counts the lines of a file that share an oddity, such as being blank, for one note on them all."""

    def __init__(self) -> None:
        self._count = self._first = 0

    def add(self, line: int, count: int = 1) -> None:
        """Counts `count` more lines, of which the first has the line number `line`."""
        self._count += count
        self._first = self._first or line

    def report_to(self, report: Report, path: Location, message: str, noun: str) -> None:
        """Passes `report` a note with the count and the first line's number, unless the count is zero.

        `{}` in `message` becomes the count and the `noun`, as in "3 rows".
        """
        if self._count:
            report(f"{path}: {message.format(counted(self._count, noun))}, first at line {self._first}")


def suggestion(word: str, known: Iterable[str]) -> str:
    """Returns "did you mean X?" for the `known` word nearest to `word`, or else "expected one of ..."."""
    by_lower_case = {name.lower(): name for name in known}
    if near := difflib.get_close_matches(word.lower(), by_lower_case, n=1):
        return f"did you mean {by_lower_case[near[0]]}?"
    return f"expected one of {', '.join(by_lower_case.values())}"


def note(text: str) -> None:
    """Prints a line on standard error, from rank 0 only."""
    if os.environ.get("RANK", "0") == "0":
        print(one_line(text), file=sys.stderr)


def counted(count: int, noun: str) -> str:
    """Returns `count` and `noun`, as in `1 row` and `2,000 rows`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
