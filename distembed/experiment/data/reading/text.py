"""Reads delimited text: by pyarrow where a block is regular, else record by record."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from distembed.experiment.data.cells import PADDING, Block, Cells
from distembed.experiment.data.config import DataConfig
from distembed.experiment.data.errors import DataError, Report, Tally
from distembed.experiment.data.reading import decoding
from distembed.experiment.data.reading.layout import find_layout, is_blank
from distembed.experiment.data.reading.names import Wanted, locate
from distembed.experiment.data.reading.records import BadQuote
from distembed.experiment.data.threads import in_order
from distembed.planning.formatting import counted

_CELLS_PER_BLOCK = 1 << 19


def read_text(path: Path, wanted: Wanted, config: DataConfig, report: Report) -> Iterator[Block]:
    reader = _Reader(path, wanted, config, report)
    yield from reader.blocks()
    if reader.layout.skipped:
        report(f"{path}: skipped {counted(reader.layout.skipped, 'line')} of text above the table")
    reader.blank.tell(report, path, "skipped {}", "blank line")
    reader.wrapped.tell(report, path, "read {} with a line break inside quotes", "row")


class _Reader:
    def __init__(self, path: Path, wanted: Wanted, config: DataConfig, report: Report) -> None:
        texts = decoding.text_blocks(path, config.encoding, report)
        _, text = next(texts, (1, ""))
        self.layout = layout = find_layout(text, path, wanted, config)
        self.blank, self.wrapped = Tally(), Tally()
        self._path, self._header = path, ""
        if layout.header_line is not None and len(layout.names) > 1:
            self._header = "\n" + text[text.rfind("\n", 0, layout.start - 1) + 1 : layout.start]
        self._places = locate(wanted, layout.names, path, layout.header_line)
        rest = chain([(text.count("\n", 0, layout.start) + 1, text[layout.start :])], texts)
        self._texts = in_order(lambda block: (*block, self._regular(*block)), rest)
        self._named = max((at + 1 for at, name in enumerate(layout.names) if name), default=0)
        # Without a label, a line of separators is a row whose cells are all empty, and it needs an answer.
        self._unlabelled = config.label is not None and config.label not in self._places

    def blocks(self) -> Iterator[Block]:
        last = 1, ""
        for line, text, regular in self._texts:
            last = line, text
            self._refuse_second_header(line, text)
            if regular:
                yield regular
                continue
            records = self._records(line, text)
            while batch := list(islice(records, max(1, _CELLS_PER_BLOCK // len(self.layout.names)))):
                columns = [
                    pa.array([row[at] for _, row in batch], pa.string()) for at in self._places.values()
                ]
                yield self._block(np.array([line for line, _ in batch]), columns)
        self._refuse_totals(*last)

    def _block(self, lines: np.ndarray, columns: list[pa.Array]) -> Block:
        cells = dict(zip(self._places, map(Cells.of, columns), strict=True))
        return Block(self._path, self.layout.dialect.separator, lines, cells)

    def _regular(self, line: int, text: str) -> Block | None:
        columns = self.layout.dialect.table(text, len(self.layout.names), [*self._places.values()])
        if not columns:
            return None
        block = self._block(line + np.arange(len(columns[0])), columns)
        maybe_blank = np.arange(len(block))
        for cells in block.columns.values():
            maybe_blank = maybe_blank[cells.empty[cells.codes[maybe_blank]]]
            if not len(maybe_blank):
                return block
        return None

    def _records(self, line: int, text: str) -> Iterator[tuple[int, list[str]]]:
        start, width = 0, len(self.layout.names)
        while start < len(text):
            try:
                fields, end = self.layout.dialect.record(text, start)
            except BadQuote as error:
                may_close = not error.closed and len(text) - start <= decoding.MAX_LINE
                if may_close and (more := next(self._texts, None)):
                    text, start = text[start:] + more[1], 0
                    continue
                raise self._quote_error(error, line) from None
            if is_blank(fields) and not (self._unlabelled and len(fields) == width > 1):
                self.blank.add(line)
            elif len(fields) < self._named or not is_blank(fields[width:]):
                raise self._width_error(len(fields), line)
            else:
                yield line, fields
            if (lines := text.count("\n", start, end)) > 1:
                self.wrapped.add(line)
            line, start = line + lines, end

    def _quote_error(self, error: BadQuote, line: int) -> DataError:
        fault = "text follows a closing quote" if error.closed else "a quote opens and never closes"
        column = self.layout.names[error.field] if error.field < self._named else None
        cause = f"{fault}; if quotes are plain text in this file, set data.quoting=false"
        return DataError.at(self._path, cause, line, column)

    def _width_error(self, found: int, line: int) -> DataError:
        names, separator = self.layout.names, self.layout.dialect.separator
        cause = f"found {counted(found, 'field')}, expected {len(names)}"
        if found < len(names):
            return DataError.at(self._path, f"the row ends before this column: {cause}", line, names[found])
        cause += f"; a value that holds {separator!r} needs quotes"
        return DataError.at(self._path, f"the row goes on past this column: {cause}", line, names[-1])

    def _refuse_second_header(self, line: int, text: str) -> None:
        if self._header and (at := ("\n" + text).find(self._header)) >= 0:
            cause = "the header appears again; give the parts as separate files in a folder"
            raise DataError.at(self._path, cause, line + text.count("\n", 0, at))

    def _refuse_totals(self, line: int, text: str) -> None:
        """A spreadsheet's row of sums would pass for a sample. `text` is the last block."""
        separator = self.layout.dialect.separator
        start = text.rstrip(PADDING + separator).rfind("\n") + 1
        totals = re.compile(rf'(?im)^[" ]*(grand )?totals?[:" ]*{re.escape(separator)}')
        if start and totals.match(text, start) and not totals.search(text, 0, start):
            cause = "the last row holds totals, not a sample; remove it"
            raise DataError.at(self._path, cause, line + text.count("\n", 0, start), self.layout.names[0])
