"""Reads delimited text: finds its separator and header, then splits its lines into fields. A *record* is one
row's fields, which may span lines, and a *block* is a few megabytes of whole lines.

pyarrow parses each block in which every line is one well-formed row. It has no strict mode, so a stray quote
would swallow rows. Any other block is therefore parsed by Python's `csv`, one record at a time.
"""

from __future__ import annotations

import csv
import re
import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from distembed.experiment.config.schema import DataConfig
from distembed.experiment.data.cells import PADDING, TEXT, CellBlock, Cells, DataFile
from distembed.experiment.data.parallel import thread_map
from distembed.experiment.data.reading.columns import (
    MAX_COLUMNS,
    MissingColumn,
    WantedColumns,
    locate_columns,
    normalized_name,
    spellings,
)
from distembed.experiment.data.reading.lines import MAX_LINE
from distembed.experiment.errors import DataError, LineTally, Report, counted
from distembed.files import Location

SEPARATORS = (",", "\t", ";", "::", "|")
WHITESPACE = "whitespace"  # as `data.separator`: any run of spaces and tabs
_HEAD_RECORDS = 100
_COMMENT_MARKS = ("#", "##", "%", "//")
_CELLS_PER_BLOCK = 1 << 19
_DELIMITER = "\ud800"  # stands for the separator, since `csv` takes one character; no decoded text holds it
_STRICT, _LENIENT = (
    csv.reader([], delimiter=_DELIMITER, skipinitialspace=True, strict=strict).dialect
    for strict in (True, False)
)
_SPACES_AFTER_QUOTE = re.compile(f'" +(?=[{_DELIMITER}\n])')
_NO_HEADER = "; if the file has no header, set data.columns"
# Patterns of other formats' first lines. They are used only to explain a missing column.
_OTHER_FORMATS = {
    r"\{'.*\}\n": "Python dicts, not JSON; write each row with json.dumps",
    r"\[[^,\n]*+,.*\],?\n\[": "JSON arrays; write one object a line, with the column names as keys",
    r"(?i)<(\?xml|!doctype|html)": "XML or a web page; save the table as CSV",
    r"version https://git-lfs": "a Git LFS pointer; fetch the file with git lfs pull",
    r"(?i)(%.*\n|\n)*@relation ": "ARFF; save the table as CSV",
    r"[-+.0-9]+( (qid|[0-9]+)(:[-+.0-9eE]+)+)+ ?\n": "LIBSVM's index:value pairs; save the table as CSV",
}


@dataclass(frozen=True)
class Dialect:
    """How a file separates and quotes its fields."""

    separator: str
    quoting: bool

    def parse_record(
        self, text: str, start: int, allow_backslash_escapes: bool = False
    ) -> tuple[list[str], int]:
        """Returns (fields of the record at offset `start`, the next one's offset), or raises `csv.Error`.

        With `allow_backslash_escapes`, a backslash may escape a quote inside quotes, as in MySQL and Spark.
        """
        line = text[start : text.index("\n", start)]
        if not self.quoting or '"' not in line:
            return line.split(self.separator), start + len(line) + 1
        end = start

        def lines(position: int) -> Iterator[str]:
            """Yields the lines from `position` on, rewritten for `csv.reader`, and advances `end`."""
            nonlocal end
            while position < len(text):
                end = text.index("\n", position) + 1
                line, position = text[position:end].replace(self.separator, _DELIMITER), end
                # Other backslashes stay, as they do in rows that hold no escaped quote.
                yield (
                    re.sub(r'(\\\\)|\\"', lambda escape: escape[1] or '""', line)
                    if allow_backslash_escapes
                    else line
                )

        try:
            fields = next(csv.reader(lines(start), _STRICT))
        except csv.Error:  # spaces after a closing quote are harmless, so check a copy without them
            next(csv.reader((_SPACES_AFTER_QUOTE.sub('"', line) for line in lines(start)), _STRICT))
            fields = next(csv.reader(lines(start), _LENIENT))
        return [field.replace(_DELIMITER, self.separator) for field in fields], end

    def parse_block(self, text: str, width: int, positions: list[int]) -> list[pa.DictionaryArray] | None:
        """Parses a block with pyarrow, and returns its columns at `positions`.

        Returns None unless each line is one well-formed record of `width` fields.
        """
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
        names = [str(i) for i in range(width)]
        chosen = [names[i] for i in positions]
        try:
            table = arrow_csv.read_csv(
                pa.BufferReader(data),
                arrow_csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
                arrow_csv.ParseOptions(
                    delimiter=separator, quote_char=quoted and '"', ignore_empty_lines=False
                ),
                arrow_csv.ConvertOptions(
                    include_columns=chosen, column_types=dict.fromkeys(chosen, TEXT), check_utf8=False
                ),
            )
        except ValueError:
            return None
        return [column.combine_chunks() for column in table.columns]


def _tab_separated(text: str, quoting: bool) -> str:
    """Converts lines whose fields are aligned with spaces to lines with one tab between fields."""
    text = re.sub(r"(?m)^[ \t]+|(?<![ \t])[ \t]++$", "", text)
    if quoting and '"' in text:
        return re.sub(r'(?<![^ \t\n])("(?:[^"\n]|"")*+")|[ \t]+', lambda found: found[1] or "\t", text)
    return re.sub(r"[ \t]+", "\t", text)


@dataclass(frozen=True)
class TableLayout:
    """Where the table starts in a file, and its dialect and column names."""

    dialect: Dialect
    names: list[str]
    header_line: int | None
    start: int  # the offset of the first data row, in characters
    skipped: int  # lines with text above the header or the data


class _Record(NamedTuple):
    """One parsed record, with the offsets in the text at which it starts and ends."""

    start: int
    end: int
    fields: list[str]


def is_blank(fields: list[str]) -> bool:
    return not "".join(fields).strip(PADDING)


def find_layout(text: str, path: Location, wanted: WantedColumns, config: DataConfig) -> TableLayout:
    """Finds the separator and the header in a file's first block.

    The header is the row that holds most of the wanted names. Rows above it are titles.
    """
    start, separators = 0, list(SEPARATORS)
    if hint := re.match(r"(?i)sep=(.)\n", text):  # Excel's way to name the separator
        start, separators = hint.end(), [hint[1]]
    if config.separator is not None:
        separators = ["\t" if config.separator == WHITESPACE else config.separator.replace("\\t", "\t")]
    dialects = [Dialect(separator, config.quoting and separator != "::") for separator in separators]
    heads = {dialect: head for dialect in dialects if (head := _first_records(text, start, dialect))}
    if not heads:
        raise DataError.at(
            path, f"the first {_HEAD_RECORDS} lines are blank" if text.strip(PADDING) else "the file is empty"
        )
    known = {normalized_name(name) for name in (*wanted.required, *wanted.optional, *(config.columns or ()))}
    ranked = [(*_best_header(head, known), dialect) for dialect, head in heads.items()]
    (matches, *_), i, dialect = max(ranked, key=lambda candidate: candidate[0])
    if config.columns is not None and matches < min(2, len(config.columns)):
        return _layout_without_header(
            text, start, path, heads, _candidate_headers(config.columns, wanted, config)
        )
    header = heads[dialect][i]
    names = [field.strip(PADDING) for field in header.fields]
    below = heads[dialect][i + 1 : i + 2]
    if names[0] in _COMMENT_MARKS and all(len(row.fields) == len(names) - 1 for row in below):
        del names[0]  # as in "# user item", which np.savetxt writes
    return TableLayout(dialect, names, text.count("\n", 0, header.start) + 1, header.end, i)


def _first_records(text: str, start: int, dialect: Dialect) -> list[_Record]:
    """Returns the records that are not blank among the first 100 from offset `start`."""
    records: list[_Record] = []
    for _ in range(_HEAD_RECORDS):
        if start == len(text):
            break
        try:
            fields, end = dialect.parse_record(text, start)
        except csv.Error:  # a title, or the wrong separator; in the data it is reported later
            fields, end = Dialect(dialect.separator, quoting=False).parse_record(text, start)
        if not is_blank(fields):
            records.append(_Record(start, end, fields))
        start = end
    return records


def _best_header(records: list[_Record], known_names: set[str]) -> tuple[tuple[int, bool, int], int]:
    """Returns (score, index) of the record most likely to be the header. Higher scores are better.

    The score is (how many `known_names` it holds, whether the next record is as wide, its width).
    """
    counts = []
    for record in records:
        names = chain.from_iterable(spellings(field[:200].strip()) for field in record.fields[:MAX_COLUMNS])
        counts.append(len(known_names.intersection(names)))
        if counts[-1] == len(known_names) > 1:
            break
    candidates, filled_widths = [], set()
    for i, matches in enumerate(counts):
        width = len(records[i].fields)
        # Below a full row of the same width, a single match that recurs is a value, such as Y, and no header.
        if matches > 1 or width not in filled_widths or matches == sum(counts) == 1:
            tabular = width > 1 and all(len(below.fields) == width for below in records[i + 1 : i + 2])
            candidates.append(((matches, tabular, width), i))
        if all(records[i].fields):
            filled_widths.add(width)
    return max(candidates, key=lambda candidate: candidate[0])


def _is_for_ranking_prediction(config: DataConfig) -> bool:
    """Returns whether the file is prediction input for a `retrieval` or `next_item` model.

    Only then is `data.item` set and `data.path` unset.
    """
    return config.item is not None and config.path is None


def _candidate_headers(columns: list[str], wanted: WantedColumns, config: DataConfig) -> list[list[str]]:
    """Returns the lists of column names that a file without a header may have.

    They are all of `columns`, and for prediction input also the subsets without labels or unused columns.
    """
    if not wanted.optional and not _is_for_ranking_prediction(config):
        return [columns]
    unlabelled = [
        name for name in columns if normalized_name(name) not in map(normalized_name, wanted.optional)
    ]
    return [
        columns,
        unlabelled,
        [name for name in columns if normalized_name(name) in map(normalized_name, wanted.required)],
    ]


def _layout_without_header(
    text: str, start: int, path: Location, heads: dict[Dialect, list[_Record]], choices: list[list[str]]
) -> TableLayout:
    """Returns the layout of a headerless file: the dialect and names that fit most of its first rows.

    `heads` holds each dialect's first records, and `choices` the candidate lists of column names. Raises
    `MissingColumn` if none fits.
    """

    def count_fitting_rows(dialect: Dialect, names: list[str]) -> int:
        """Counts the first rows that, in this dialect, have a field for each name and then only blanks."""
        rows = (record.fields for record in heads[dialect])
        return sum(len(fields) >= len(names) and is_blank(fields[len(names) :]) for fields in rows)

    dialect, names = max(
        ((d, names) for names in choices for d in heads), key=lambda pair: count_fitting_rows(*pair)
    )
    if not count_fitting_rows(dialect, names):
        first = max((head[0] for head in heads.values()), key=lambda record: len(record.fields))
        cause = f"found {counted(len(first.fields), 'field')}, expected {len(choices[0])} as in data.columns"
        raise MissingColumn.at(path, cause, text.count("\n", 0, first.start) + 1)
    head = heads[dialect]
    titles = next(i for i, record in enumerate(head) if len(record.fields) > 1 or len(names) <= 1)
    return TableLayout(dialect, names, None, head[titles - 1].end if titles else start, titles)


def _find_columns(
    text: str, path: Location, wanted: WantedColumns, config: DataConfig
) -> tuple[TableLayout, dict[str, int]]:
    """Returns the file's layout, and the position of each wanted column in its rows."""
    layout = find_layout(text, path, wanted, config)
    return layout, locate_columns(wanted, layout.names, path, layout.header_line, _NO_HEADER)


def _guess_unusual_separator(
    text: str, path: Location, wanted: WantedColumns, config: DataConfig
) -> str | None:
    """Returns a separator, such as a space, under which the file has every required column; or None."""
    first_lines = text[: 1 << 16].split("\n")[:-1][:_HEAD_RECORDS]
    if config.separator is None and any(all(usual in line for line in first_lines) for usual in SEPARATORS):
        return None  # the file was split rightly, and lacks the column
    head = "".join(line + "\n" for line in first_lines)
    runs = Counter(re.findall(r'[^\w \t\n".+-]+', head))
    punctuation = [run for run, _ in runs.most_common(8) if len(run) < 4]
    for separator in (" ", WHITESPACE, *punctuation, "\\t"):
        lines = _tab_separated(head, config.quoting) if separator == WHITESPACE else head
        try:
            layout, _ = _find_columns(lines, path, wanted, replace(config, separator=separator))
        except DataError:
            continue
        widths = {len(record.fields) for record in _first_records(lines, layout.start, layout.dialect)}
        if len(layout.names) > 1 and widths <= {len(layout.names)}:
            return separator
    return None


def _why_columns_are_missing(
    text: str, path: Location, wanted: WantedColumns, config: DataConfig
) -> str | None:
    """Returns a cause and fix for an error if the file has another format or separator; or else None."""
    for pattern, kind in _OTHER_FORMATS.items():
        if re.match(pattern, text[: 1 << 14]):
            return f"this is {kind}"
    if (separator := _guess_unusual_separator(text, path, wanted, config)) is None:
        return None
    name = "spaces" if separator in (" ", WHITESPACE) else f"'{separator}'"
    setting = shlex.quote(f"data.separator={separator}")
    if not separator.isprintable():
        escaped = separator.encode("unicode_escape").decode()
        name, setting = repr(separator), shlex.quote(f'data.separator="{escaped}"')
    return f"the columns are split by {name}; set {setting}"


def read_delimited(
    path: Location,
    texts: Iterator[tuple[int, str]],
    wanted: WantedColumns,
    config: DataConfig,
    report: Report,
) -> Iterator[CellBlock]:
    """Yields the wanted columns in blocks, given the file's `line_blocks`, then reports skipped lines."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_LINE))
    if config.separator == WHITESPACE:
        texts = ((line, _tab_separated(text, config.quoting)) for line, text in texts)
    reader = _DelimitedReader(path, texts, wanted, config)
    yield from reader.blocks()
    if reader.layout.skipped:
        report(f"{path}: skipped {counted(reader.layout.skipped, 'line')} of text above the table")
    reader.blank.report_to(report, path, "skipped {}", "blank line")
    reader.wrapped.report_to(report, path, "read {} with a line break inside quotes", "row")
    reader.escaped.report_to(report, path, 'read \\" as a quote in {}', "row")


class _DelimitedReader:
    """Parses one delimited file, given as (first line's number, text) blocks, and tallies its odd lines."""

    def __init__(
        self, path: Location, texts: Iterator[tuple[int, str]], wanted: WantedColumns, config: DataConfig
    ) -> None:
        _, text = next(texts, (1, ""))
        try:
            layout, self._positions = _find_columns(text, path, wanted, config)
        except MissingColumn:
            if (cause := _why_columns_are_missing(text, path, wanted, config)) is None:
                raise
            raise DataError.at(path, cause) from None
        self.layout = layout
        self.blank, self.wrapped, self.escaped = LineTally(), LineTally(), LineTally()
        self._path, self._header = path, ""
        if layout.header_line is not None and len(layout.names) > 1:
            self._header = "\n" + text[text.rfind("\n", 0, layout.start - 1) + 1 : layout.start]
        rest = chain([(text.count("\n", 0, layout.start) + 1, text[layout.start :])], texts)
        self._texts = thread_map(lambda block: (*block, self._parse_with_pyarrow(*block)), rest)
        self._named = max((i + 1 for i, name in enumerate(layout.names) if name), default=0)
        # Without a label, a line of separators is a row whose cells are all empty, and it needs an answer.
        answered = bool(config.labels)
        if _is_for_ranking_prediction(config):
            answered = config.time is None  # `next_item` cannot score a row with no user and no time
        self._unlabelled = answered and self._positions.keys().isdisjoint(config.labels)

    def blocks(self) -> Iterator[CellBlock]:
        """Yields the wanted columns in blocks, parsed by pyarrow where it can and else record by record."""
        last = 1, ""
        for line, text, regular in self._texts:
            last = line, text
            self._check_no_second_header(line, text)
            if regular:
                yield regular
                continue
            records = self._records(line, text)
            while batch := list(islice(records, max(1, _CELLS_PER_BLOCK // len(self.layout.names)))):
                columns = [
                    pa.array([row[i] for _, row in batch], pa.string()) for i in self._positions.values()
                ]
                yield self._block(np.array([line for line, _ in batch]), columns)
        self._check_no_totals_row(*last)

    def _block(self, lines: np.ndarray, columns: list[pa.Array]) -> CellBlock:
        """Builds a `CellBlock` from the wanted columns' values and their rows' line numbers."""
        cells = dict(zip(self._positions, map(Cells.of, columns), strict=True))
        return CellBlock(DataFile(self._path, self.layout.dialect.separator), lines, cells)

    def _parse_with_pyarrow(self, first_line: int, text: str) -> CellBlock | None:
        """Parses a block of text quickly. Returns None if a line is not one full row, or may be blank."""
        columns = self.layout.dialect.parse_block(text, len(self.layout.names), [*self._positions.values()])
        if not columns:
            return None
        block = self._block(first_line + np.arange(len(columns[0])), columns)
        maybe_blank = np.arange(len(block))
        for cells in block.columns.values():
            maybe_blank = maybe_blank[cells.empty[cells.codes[maybe_blank]]]
            if not len(maybe_blank):
                return block
        return None

    def _records(self, line: int, text: str) -> Iterator[tuple[int, list[str]]]:
        """Yields (line number, fields) for each non-blank record in `text`, which starts at `line`.

        It reads on into the next block if a quoted field continues there.
        """
        start, width = 0, len(self.layout.names)
        while start < len(text):
            try:
                fields, end = self._parse_next_record(text, start, line)
            except csv.Error as error:
                is_open = "expected after" not in str(error)
                if is_open and len(text) - start <= MAX_LINE and (more := next(self._texts, None)):
                    text, start = text[start:] + more[1], 0
                    continue
                raise self._quote_error(is_open, line, text, start) from None
            if is_blank(fields) and not (self._unlabelled and len(fields) == width > 1):
                self.blank.add(line)
            elif not self._has_valid_width(fields):
                raise self._width_error(len(fields), line)
            else:
                yield line, fields
            if (lines := text.count("\n", start, end)) > 1:
                self.wrapped.add(line)
            line, start = line + lines, end

    def _has_valid_width(self, fields: list[str]) -> bool:
        """Returns whether a record has a field for every named column, and only blanks after the last."""
        return len(fields) >= self._named and is_blank(fields[len(self.layout.names) :])

    def _parse_next_record(self, text: str, start: int, line: int) -> tuple[list[str], int]:
        """Returns the fields of the record at offset `start`, and the next record's offset.

        A backslash is plain text, unless the row has a valid width only with it as an escape.
        """
        dialect = self.layout.dialect
        if not dialect.quoting or text.find('\\"', start, text.index("\n", start)) < 0:
            return dialect.parse_record(text, start)
        for backslashes in (False, True):
            with suppress(csv.Error):
                fields, end = dialect.parse_record(text, start, backslashes)
                if self._has_valid_width(fields):
                    if backslashes:
                        self.escaped.add(line)
                    return fields, end
        return dialect.parse_record(text, start)

    def _quote_error(self, is_open: bool, line: int, text: str, start: int) -> DataError:
        """Returns the error for a quote that never closes (`is_open`), or for text after a closing quote."""
        dialect, first_line = self.layout.dialect, text[start : text.index("\n", start)]
        separator, column = re.escape(dialect.separator), None
        if len(first_line) < 1 << 13:  # the faulty field follows the longest part of the line that parses
            position = 0
            for cut in re.finditer(separator, first_line):
                with suppress(csv.Error):
                    position = len(dialect.parse_record(first_line[: cut.start()] + "\n", 0)[0])
            column = self.layout.names[position] if position < self._named else None
        fault = "a quote opens and never closes" if is_open else "text follows a closing quote"
        # Where other fields are quoted, `data.quoting=false` would leave their quotes in the values.
        if re.search(rf'(?m)(^|{separator})"[^"\n]*+"($|{separator})', self._header + text[: 1 << 16]):
            cause = f'{fault}; put the field in quotes, and write a quote inside it as ""'
        else:
            cause = f"{fault}; if quotes are plain text in this file, set data.quoting=false"
        return DataError.at(self._path, cause, line, column)

    def _width_error(self, num_fields: int, line: int) -> DataError:
        """Builds the error for a row of `num_fields` fields, which is too few or too many."""
        names, separator = self.layout.names, self.layout.dialect.separator
        cause = f"found {counted(num_fields, 'field')}, expected {len(names)}"
        if num_fields < len(names):
            return DataError.at(
                self._path, f"the row ends before this column: {cause}", line, names[num_fields]
            )
        cause += f"; a value that holds {separator!r} needs quotes"
        return DataError.at(self._path, f"the row goes on past this column: {cause}", line, names[-1])

    def _check_no_second_header(self, line: int, text: str) -> None:
        """Raises `DataError` if the header occurs again in `text`, as it does in concatenated files."""
        if self._header and (i := ("\n" + text).find(self._header)) >= 0:
            cause = "the header appears again; give the parts as separate files in a folder"
            raise DataError.at(self._path, cause, line + text.count("\n", 0, i))

    def _check_no_totals_row(self, line: int, text: str) -> None:
        """Raises `DataError` if the file's last block, `text`, ends in a spreadsheet's "Total" row."""
        separator = self.layout.dialect.separator
        start = text.rstrip(PADDING + separator).rfind("\n") + 1
        totals = re.compile(rf'(?im)^[" ]*(grand )?totals?[:" ]*{re.escape(separator)}')
        if start and totals.match(text, start) and not totals.search(text, 0, start):
            cause = "the last row holds totals, not a sample; remove it"
            raise DataError.at(self._path, cause, line + text.count("\n", 0, start), self.layout.names[0])
