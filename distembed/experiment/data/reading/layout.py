"""Finds a text file's separator, header and first row of data."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from distembed.experiment.data.cells import PADDING
from distembed.experiment.data.config import DataConfig
from distembed.experiment.data.errors import DataError
from distembed.experiment.data.reading.names import MAX_COLUMNS, Wanted, folded
from distembed.experiment.data.reading.records import BadQuote, Dialect
from distembed.planning.formatting import counted

SEPARATORS = (",", "\t", ";", "::", "|")
_HEAD_RECORDS = 100


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    names: list[str]
    header_line: int | None
    start: int  # of the data, in characters
    skipped: int  # lines with text above the header or the data


class _Record(NamedTuple):
    start: int
    end: int
    fields: list[str]


def is_blank(fields: list[str]) -> bool:
    return not "".join(fields).strip(PADDING)


def find_layout(text: str, path: Path, wanted: Wanted, config: DataConfig) -> Layout:
    """`text` is the file's first block. The header is the row that holds most of the names we know."""
    start, separators = 0, list(SEPARATORS)
    if hint := re.match(r"(?i)sep=(.)\n", text):  # Excel's
        start, separators = hint.end(), [hint[1]]
    if config.separator is not None:
        separators = [config.separator.replace("\\t", "\t")]
    dialects = [Dialect(separator, config.quoting and separator != "::") for separator in separators]
    heads = {dialect: head for dialect in dialects if (head := _head(text, start, dialect))}
    if not heads:
        raise DataError.at(
            path, f"the first {_HEAD_RECORDS} lines are blank" if text.strip(PADDING) else "the file is empty"
        )
    known = {folded(name) for name in (*wanted.required, *wanted.optional, *(config.columns or ()))}
    ranked = [(*_best_header(head, known), dialect) for dialect, head in heads.items()]
    (matches, *_), at, dialect = max(ranked, key=lambda candidate: candidate[0])
    if config.columns is not None and matches < min(2, len(config.columns)):
        return _without_header(text, start, path, heads, _column_choices(config.columns, wanted))
    header = heads[dialect][at]
    names = [field.strip(PADDING) for field in header.fields]
    return Layout(dialect, names, text.count("\n", 0, header.start) + 1, header.end, at)


def _head(text: str, start: int, dialect: Dialect) -> list[_Record]:
    records: list[_Record] = []
    for _ in range(_HEAD_RECORDS):
        if start == len(text):
            break
        try:
            fields, end = dialect.record(text, start)
        except BadQuote:  # a title, or the wrong separator; in the data it is reported later
            fields, end = Dialect(dialect.separator, quoting=False).record(text, start)
        if not is_blank(fields):
            records.append(_Record(start, end, fields))
        start = end
    return records


def _best_header(head: list[_Record], known: set[str]) -> tuple[tuple[int, bool, int], int]:
    """The best row's rank among those of all separators, and its position."""
    counts = []
    for record in head:
        counts.append(len(known.intersection(folded(field[:200]) for field in record.fields[:MAX_COLUMNS])))
        if counts[-1] == len(known) > 1:
            break
    candidates, filled_widths = [], set()
    for at, matches in enumerate(counts):
        width = len(head[at].fields)
        # One name that recurs below a full row is a value that happens to spell it, like Y.
        if matches > 1 or width not in filled_widths or matches == sum(counts) == 1:
            tabular = width > 1 and all(len(below.fields) == width for below in head[at + 1 : at + 2])
            candidates.append(((matches, tabular, width), at))
        if all(head[at].fields):
            filled_widths.add(width)
    return max(candidates, key=lambda candidate: candidate[0])


def _column_choices(columns: list[str], wanted: Wanted) -> list[list[str]]:
    """A file for prediction may lack the label, or hold only the columns that the model reads."""
    if not wanted.optional:
        return [columns]
    unlabelled = [name for name in columns if folded(name) not in map(folded, wanted.optional)]
    return [columns, unlabelled, [name for name in columns if folded(name) in map(folded, wanted.required)]]


def _without_header(
    text: str, start: int, path: Path, heads: dict[Dialect, list[_Record]], choices: list[list[str]]
) -> Layout:
    def fitting(dialect: Dialect, names: list[str]) -> int:
        rows = (record.fields for record in heads[dialect])
        return sum(len(fields) >= len(names) and is_blank(fields[len(names) :]) for fields in rows)

    dialect, names = max(((d, names) for names in choices for d in heads), key=lambda pair: fitting(*pair))
    if not fitting(dialect, names):
        first = max((head[0] for head in heads.values()), key=lambda record: len(record.fields))
        cause = f"found {counted(len(first.fields), 'field')}, expected {len(choices[0])} as in data.columns"
        raise DataError.at(path, cause, text.count("\n", 0, first.start) + 1)
    head = heads[dialect]
    titles = next(at for at, record in enumerate(head) if len(record.fields) > 1 or len(names) <= 1)
    return Layout(dialect, names, None, head[titles - 1].end if titles else start, titles)
