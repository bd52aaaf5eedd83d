"""The one error that bad data gives."""

from __future__ import annotations

from pathlib import Path


class DataError(ValueError):
    """A data file or a `data.*` setting is wrong. The message is one line."""

    @classmethod
    def at(
        cls, path: Path, cause: object, line: int | None = None, column: str | None = None, unit: str = "line"
    ) -> DataError:
        place = [str(path)]
        if line is not None:
            place.append(f"{unit} {line}")
        if column is not None:
            place.append(f"column {shown(column)}")
        return cls(" ".join(f"{', '.join(place)}: {cause}".splitlines()))


class BadValue(Exception):
    """Raised by code that sees values but not their file; `Cells.convert` adds the place."""

    def __init__(self, index: int, cause: str) -> None:
        self.index, self.cause = index, cause


def shown(text: str) -> str:
    """`text` quoted, escaped and short enough for a message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")
