"""Matches the column names of a config to those of a file."""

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
    required: Sequence[str]
    optional: Sequence[str] = ()
    others: bool = False  # every other named column too
    supplied: Collection[str] = ()  # required names that folders or side files give if the file lacks them
    unread: list[str] | None = None  # if given, the file's other columns are added to it


class MissingColumn(DataError):
    """The file has no column of a required name."""


def normalized_name(name: str) -> str:
    """One spelling for `userId`, `user_id` and `User ID`."""
    name = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\W_]+", "", name) or name.strip()


def split_type(name: str) -> tuple[str, str]:
    """`user_id:token`, as RecBole and others write headers, is `user_id` and `token`. Most have no type."""
    match = _TYPE_SUFFIX.search(name)
    return (name[: match.start()], (match[1] + match[2]).lower()) if match and match.start() else (name, "")


def spellings(name: str) -> set[str]:
    """The normalized names by which a config may ask for a file's column."""
    return {normalized_name(name), normalized_name(split_type(name)[0])}


def natural_order(name: str) -> list[tuple[int, str]]:
    """A sort key that puts day_2 before day_10."""
    parts = re.split(r"([0-9]+)", name)
    return [(len(part) if at % 2 else 0, part) for at, part in enumerate(parts)]


def locate_columns(
    wanted: WantedColumns, header: Sequence[str], path: Location, line: int | None, advice: str = ""
) -> dict[str, int]:
    """Each wanted column's position. An exact name wins over one that differs in case or punctuation.

    `advice` ends the message about a missing column that no other resembles.
    """
    if len(header) > MAX_COLUMNS:
        raise DataError.at(path, f"{len(header):,} columns are over the limit of {MAX_COLUMNS:,}", line)
    alike: dict[str, list[int]] = defaultdict(list)
    untyped: dict[str, list[int]] = defaultdict(list)
    for at, name in enumerate(header):
        alike[normalized_name(name)].append(at)
        untyped[normalized_name(split_type(name)[0])].append(at)

    found: dict[str, int] = {}

    def find(name: str) -> None:
        places = alike.get(normalized_name(name)) or untyped.get(normalized_name(name), [])
        places = [at for at in places if header[at] == name] or places
        if len(places) > 1:
            numbers = " and ".join(str(at + 1) for at in places[:2])
            raise DataError.at(path, f"columns {numbers} both have this name; rename one", line, name)
        if places:
            found[name] = places[0]

    for name in (*wanted.required, *wanted.optional):
        find(name)
        if name in wanted.required and name not in found and name not in wanted.supplied:
            raise MissingColumn.at(path, _missing(name, header, advice), line)
    owners: dict[int, str] = {}
    for name, at in found.items():
        if owners.setdefault(at, name) != name:
            raise DataError.at(
                path, f"{quoted_value(owners[at])} and {quoted_value(name)} name the same column", line
            )
    for at, name in enumerate(header):
        if name and at not in owners:
            if wanted.others:
                find(name)
            elif wanted.unread is not None:
                wanted.unread.append(name)
    return found


def _missing(name: str, header: Sequence[str], advice: str) -> str:
    known = {normalized_name(other[:100]): other for other in header}
    if close := difflib.get_close_matches(normalized_name(name), known, n=1):
        return f"there is no column {quoted_value(name)}; did you mean {quoted_value(known[close[0]])}?"
    listed = ", ".join(map(quoted_value, header[:30])) + (", ..." if len(header) > 30 else "")
    return f"there is no column {quoted_value(name)} among {listed}{advice}"


def spelt_as_in(columns: Sequence[str], name: str) -> str:
    """The one of `columns` that `name` stands for, or else `name`. An exact match wins."""
    alike = (column for column in columns if normalized_name(column) == normalized_name(name))
    return name if name in columns else next(alike, name)
