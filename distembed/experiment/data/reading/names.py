"""Matches the column names of a config to those of a file."""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from distembed.experiment.data.errors import DataError, shown

MAX_COLUMNS = 10_000


@dataclass(frozen=True)
class Wanted:
    required: Sequence[str]
    optional: Sequence[str] = ()
    others: bool = False  # every other named column too


def folded(name: str) -> str:
    """One spelling for `userId`, `user_id` and `User ID`."""
    name = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\W_]+", "", name) or name.strip()


def natural_order(name: str) -> list[tuple[int, str]]:
    """A sort key that puts day_2 before day_10."""
    parts = re.split(r"([0-9]+)", name)
    return [(len(part) if at % 2 else 0, part) for at, part in enumerate(parts)]


def locate(wanted: Wanted, header: Sequence[str], path: Path, line: int | None) -> dict[str, int]:
    """Each wanted column's position. An exact name wins over one that differs in case or punctuation."""
    if len(header) > MAX_COLUMNS:
        raise DataError.at(path, f"{len(header):,} columns are over the limit of {MAX_COLUMNS:,}", line)
    alike: dict[str, list[int]] = defaultdict(list)
    for at, name in enumerate(header):
        alike[folded(name)].append(at)

    found: dict[str, int] = {}

    def find(name: str) -> None:
        places = alike.get(folded(name), [])
        places = [at for at in places if header[at] == name] or places
        if len(places) > 1:
            numbers = " and ".join(str(at + 1) for at in places[:2])
            raise DataError.at(path, f"columns {numbers} both have this name; rename one", line, name)
        if places:
            found[name] = places[0]

    for name in (*wanted.required, *wanted.optional):
        find(name)
        if name in wanted.required and name not in found:
            raise DataError.at(path, _missing(name, header), line)
    owners: dict[int, str] = {}
    for name, at in found.items():
        if owners.setdefault(at, name) != name:
            raise DataError.at(path, f"{shown(owners[at])} and {shown(name)} name the same column", line)
    if wanted.others:
        for at, name in enumerate(header):
            if name and at not in owners:
                find(name)
    return found


def _missing(name: str, header: Sequence[str]) -> str:
    spellings = {folded(other[:100]): other for other in header}
    if close := difflib.get_close_matches(folded(name), spellings, n=1):
        return f"there is no column {shown(name)}; did you mean {shown(spellings[close[0]])}?"
    listed = ", ".join(map(shown, header[:30])) + (", ..." if len(header) > 30 else "")
    return f"there is no column {shown(name)} among {listed}; if the file has no header, set data.columns"
