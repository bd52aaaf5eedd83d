"""What we tell users about their data: errors, and notes on what was skipped or inferred."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from distembed.planning.formatting import counted

Report = Callable[[str], None]


class DataError(ValueError):
    """A data file or a `data.*` setting is wrong. The message is one line."""

    @classmethod
    def at(
        cls, path: Path, cause: str, line: int | None = None, column: str | None = None, unit: str = "line"
    ) -> DataError:
        place = [str(path)]
        if line is not None:
            place.append(f"{unit} {line}")
        if column is not None:
            place.append(f"column {shown(column)}")
        return cls(" ".join(f"{', '.join(place)}: {cause}".splitlines()))


class BadValue(Exception):
    """Raised by code that sees values but not their file; `Block.convert` adds the place."""

    def __init__(self, index: int, cause: str) -> None:
        self.index, self.cause = index, cause


class Tally:
    """Counts lines that deserve one note between them."""

    def __init__(self) -> None:
        self._count = self._first = 0

    def add(self, line: int, count: int = 1) -> None:
        self._count += count
        self._first = self._first or line

    def tell(self, report: Report, path: Path, message: str, noun: str) -> None:
        if self._count:
            report(f"{path}: {message.format(counted(self._count, noun))}, first at line {self._first}")


def shown(text: str) -> str:
    """`text` quoted, escaped and short enough for a message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")
