"""Matches the column names of a config to those of a file. A *normalized* name has no case or punctuation."""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from distembed.experiment.errors import DataError, quoted_value
from distembed.files import Location

MAX_COLUMNS = 10_000
_TYPE_SUFFIX = re.compile(r"(?i): *(token|float|u?int|integer|long|double|str|string)([0-9]*|_seq)$")


@dataclass(frozen=True)
class WantedColumns:
    """The columns to read from a file, by the names that the config gives them."""

    required: Sequence[str]
    optional: Sequence[str] = ()
    others: bool = False  # whether to read all other named columns too
    supplied: Collection[str] = ()  # required names that folders or side files give if the file lacks them
    unread: list[str] | None = None  # if given, it collects the file's columns that are not read


class MissingColumn(DataError):
    """The file has no column of a required name."""


def normalized_name(name: str) -> str:
    """Returns a name without case or punctuation, so that `userId`, `user_id` and `User ID` are equal."""
    name = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\W_]+", "", name) or name.strip()


def split_type(name: str) -> tuple[str, str]:
    """Splits a RecBole-style header such as `user_id:token` into its name and its type, which may be ""."""
    match = _TYPE_SUFFIX.search(name)
    return (name[: match.start()], (match[1] + match[2]).lower()) if match and match.start() else (name, "")


def spellings(name: str) -> set[str]:
    """Returns the normalized forms of a column's name, with and without a type suffix such as `:token`."""
    return {normalized_name(name), normalized_name(split_type(name)[0])}


def natural_order(name: str) -> list[tuple[int, str]]:
    """Returns a sort key that puts day_2 before day_10."""
    parts = re.split(r"([0-9]+)", name)
    return [(len(part) if i % 2 else 0, part) for i, part in enumerate(parts)]


def locate_columns(
    wanted: WantedColumns, header: Sequence[str], path: Location, line: int | None, advice: str = ""
) -> dict[str, int]:
    """Returns the position in `header` of each wanted column. An exact name wins over a normalized one.

    Raises `MissingColumn` if a required one is absent. `advice` ends that message if no column resembles it.
    """
    if len(header) > MAX_COLUMNS:
        raise DataError.at(path, f"{len(header):,} columns are over the limit of {MAX_COLUMNS:,}", line)
    alike: dict[str, list[int]] = defaultdict(list)
    untyped: dict[str, list[int]] = defaultdict(list)
    for i, name in enumerate(header):
        alike[normalized_name(name)].append(i)
        untyped[normalized_name(split_type(name)[0])].append(i)

    found: dict[str, int] = {}

    def find(name: str) -> None:
        """Records the position of the column `name` in `found`, if any. Raises `DataError` if two match."""
        positions = alike.get(normalized_name(name)) or untyped.get(normalized_name(name), [])
        positions = [i for i in positions if header[i] == name] or positions
        if len(positions) > 1:
            numbers = " and ".join(str(i + 1) for i in positions[:2])
            raise DataError.at(path, f"columns {numbers} both have this name; rename one", line, name)
        if positions:
            found[name] = positions[0]

    for name in (*wanted.required, *wanted.optional):
        find(name)
        if name in wanted.required and name not in found and name not in wanted.supplied:
            raise MissingColumn.at(path, _missing_column_message(name, header, advice), line)
    owners: dict[int, str] = {}
    for name, i in found.items():
        if owners.setdefault(i, name) != name:
            raise DataError.at(
                path, f"{quoted_value(owners[i])} and {quoted_value(name)} name the same column", line
            )
    for i, name in enumerate(header):
        if name and i not in owners:
            if wanted.others:
                find(name)
            elif wanted.unread is not None:
                wanted.unread.append(name)
    return found


def _missing_column_message(name: str, header: Sequence[str], advice: str) -> str:
    """Returns the error message for a missing column, with the closest name or else the header's names."""
    known = {normalized_name(other[:100]): other for other in header}
    if close := difflib.get_close_matches(normalized_name(name), known, n=1):
        return f"there is no column {quoted_value(name)}; did you mean {quoted_value(known[close[0]])}?"
    listed = ", ".join(map(quoted_value, header[:30])) + (", ..." if len(header) > 30 else "")
    return f"there is no column {quoted_value(name)} among {listed}{advice}"


def match_column(columns: Sequence[str], name: str) -> str:
    """Returns the one of `columns` that has the same normalized name as `name`, or else `name` itself."""
    alike = (column for column in columns if normalized_name(column) == normalized_name(name))
    return name if name in columns else next(alike, name)
