"""Splits lines into fields, strictly: a lenient parser lets one stray quote swallow rows."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from distembed.experiment.data.cells import TEXT


class BadQuote(Exception):
    def __init__(self, field: int, closed: bool) -> None:
        self.field, self.closed = field, closed


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoting: bool

    def record(self, text: str, start: int) -> tuple[list[str], int]:
        """The fields of the record at `start`, and where the next starts. `text` ends with a newline."""
        line = text[start : text.index("\n", start)]
        if not self.quoting or '"' not in line:
            return line.split(self.separator), start + len(line) + 1
        fields: list[str] = []
        while True:
            match = self._field.match(text, start)
            assert match is not None
            quoted, closing, plain, ending = match.groups()
            if ending is None or closing == "":
                raise BadQuote(len(fields), closed=bool(closing))
            fields.append(plain if quoted is None else quoted.replace('""', '"'))
            start = match.end()
            if ending == "\n":
                return fields, start

    @cached_property
    def _field(self) -> re.Pattern[str]:
        ending = rf"{re.escape(self.separator)}|\n"
        spaces = "" if self.separator.startswith(" ") else " *+"
        return re.compile(rf'(?:{spaces}"((?:[^"]++|"")*+)("?){spaces}|(.*?)(?={ending}))({ending})?')

    def table(self, text: str, width: int, places: list[int]) -> list[pa.DictionaryArray] | None:
        """The columns at `places`, by pyarrow, if each line is plainly one record of `width` fields."""
        separator, data = self.separator, text.encode()
        quoted = self.quoting and '"' in text
        if len(separator.encode()) > 1:
            if quoted or "\x1f" in text:
                return None
            separator, data = "\x1f", data.replace(separator.encode(), b"\x1f")
        if quoted:
            ending = rf"\x{ord(separator):02x}\n"
            plain = rf'\A(?:(?:"(?:[^"\n]|"")*"|[^"{ending}]*)[{ending}])*\z'
            if not pc.match_substring_regex(pa.scalar(data), plain).as_py():
                return None
        names = [str(at) for at in range(width)]
        chosen = [names[at] for at in places]
        try:
            table = csv.read_csv(
                pa.BufferReader(data),
                csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
                csv.ParseOptions(delimiter=separator, quote_char=quoted and '"', ignore_empty_lines=False),
                csv.ConvertOptions(
                    include_columns=chosen, column_types=dict.fromkeys(chosen, TEXT), check_utf8=False
                ),
            )
        except ValueError:
            return None
        return [column.combine_chunks() for column in table.columns]
