"""Notes that tell the user what was skipped or guessed in their data."""

from __future__ import annotations

from collections.abc import Callable

from distembed.files import Location
from distembed.planning.formatting import counted

Report = Callable[[str], None]


class LineTally:
    """Counts lines that deserve one note between them."""

    def __init__(self) -> None:
        self._count = self._first = 0

    def add(self, line: int, count: int = 1) -> None:
        self._count += count
        self._first = self._first or line

    def tell(self, report: Report, path: Location, message: str, noun: str) -> None:
        if self._count:
            report(f"{path}: {message.format(counted(self._count, noun))}, first at line {self._first}")
