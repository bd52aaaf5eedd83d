"""Reads JSON Lines with pyarrow. Values become text, so that a file gives the ids that its CSV copy gives."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import json as arrow_json

from distembed.experiment.data.cells import PADDING, CellBlock, Cells, DataFile
from distembed.experiment.data.parallel import thread_map
from distembed.experiment.data.reading.columns import WantedColumns, locate_columns
from distembed.experiment.errors import DataError, LineTally, Report
from distembed.files import Location

HEAD_ROWS = 1000  # their keys are the columns
_LIST = pa.list_(pa.string())
# pyarrow would round long ids to floats, and refuse a key that is 7 in one row and "7" in the next. So every
# number and truth value is put in quotes first.
_SCALAR = r'"((?:[^"\\\n]|\\.)*)"|(-?[0-9][-+.0-9eE]*|true|false|NaN|-?Infinity)'
_DECODER = json.JSONDecoder(parse_int=str)  # Python refuses to convert very long integers
_EXPECTED = "expected JSON Lines: one object a line"


def is_json(text: str) -> bool:
    """Returns whether a file that starts with `text` is JSON or JSON Lines, perhaps after a title line."""
    text = text.lstrip()
    first, *others = text.split("\n", 5)[:5]
    if not re.match(r'(\[\s*)?\{\s*["}]', text):
        return any(line.startswith('{"') and _json_syntax_error(line) is None for line in others)
    fault = _json_syntax_error(first)
    if fault is None and any(others) and not any(line.lstrip().startswith("{") for line in others):
        return False  # a title above a delimited file
    # JSON that more text follows on its line is the first cell of a delimited file.
    return fault is None or fault.msg != "Extra data" or fault.doc[fault.pos :].strip(" ,") == ""


def _json_syntax_error(line: str) -> json.JSONDecodeError | None:
    """Returns the error from parsing `line` as JSON, or None if it shows no syntax error."""
    try:
        _DECODER.decode(line)
    except json.JSONDecodeError as error:
        return error
    except RecursionError:
        pass  # the reader reports it
    return None


def read_json_lines(
    path: Location, texts: Iterator[tuple[int, str]], wanted: WantedColumns, report: Report
) -> Iterator[CellBlock]:
    """Yields the wanted columns of a file, given its `line_blocks`."""
    blank = LineTally()
    blocks = (_non_blank_lines(line, text, blank) for line, text in texts)
    head, head_rows = [], 0
    while head_rows < HEAD_ROWS and (block := next(blocks, None)):
        head.append(block)
        head_rows += len(block[0])
    types = _column_types(path, chain.from_iterable(zip(*block, strict=True) for block in head))
    header = list(types)
    advice = f", the keys of the first {HEAD_ROWS:,} rows" if head_rows > HEAD_ROWS else ""
    keys = {name: header[i] for name, i in locate_columns(wanted, header, path, None, advice).items()}
    if nested := [name for name, key in keys.items() if types[key] not in (pa.string(), _LIST)]:
        if named := [name for name in nested if name in wanted.required]:
            cause = "holds nested JSON, expected numbers, text or lists of them, with one row a line"
            raise DataError.at(path, cause, column=named[0])
        report(f"{path}: left out, being nested JSON: {', '.join(nested)}")
        keys = {name: key for name, key in keys.items() if name not in nested}
    schema = pa.schema({key: types[key] for key in keys.values()})

    def parse(block: tuple[np.ndarray, list[str]]) -> tuple[CellBlock, list[str]]:
        """Parses (line numbers, lines) to a `CellBlock`, and returns it with the lines."""
        table = _parse_rows(path, *block, schema)
        cells = {name: Cells.of(table[key].combine_chunks()) for name, key in keys.items()}
        return CellBlock(DataFile(path), block[0], cells), block[1]

    looking_for_keys = wanted.others
    for cells, rows in thread_map(parse, (block for block in chain(head, blocks) if block[1])):
        if looking_for_keys and (key := _first_unknown_key(path, cells.lines, rows, types)):
            report(f"{path}: left out keys that the first {HEAD_ROWS:,} rows lack, such as {key}")
            looking_for_keys = False
        yield cells
    blank.report_to(report, path, "skipped {}", "blank line")


def _non_blank_lines(first_line: int, text: str, blank: LineTally) -> tuple[np.ndarray, list[str]]:
    """Returns (line numbers, texts) of the lines that are not blank, and counts the others in `blank`."""
    lines = [line.strip(PADDING) for line in text.split("\n")[:-1]]
    filled = np.array(list(map(bool, lines)))
    if not filled.all():
        blank.add(first_line + int(filled.argmin()), int((~filled).sum()))
    return first_line + np.flatnonzero(filled), list(filter(None, lines))


def _parse_object(path: Location, line: int, text: str) -> dict[str, object]:
    """Parses one line as a JSON object, or raises a `DataError` with its line number."""
    try:
        row = _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it is nested too deep").removesuffix(" at")
        raise DataError.at(path, f"{_EXPECTED} ({cause})", line) from None
    if not isinstance(row, dict):
        raise DataError.at(path, _EXPECTED, line)
    return row


def _column_types(path: Location, rows: Iterator[tuple[int, str]]) -> dict[str, pa.DataType]:
    """Infers each key's type from the first rows: text, a list of text, or null if it is nested deeper."""
    types: dict[str, pa.DataType] = {}
    for line, text in islice(rows, HEAD_ROWS):
        for key, value in _parse_object(path, line, text).items():
            items = value if isinstance(value, list) else [value]
            if any(isinstance(item, dict | list) for item in items):
                types[key] = pa.null()
            elif types.setdefault(key, pa.string()) == pa.string() and isinstance(value, list):
                types[key] = _LIST
    return types


def _parse_rows(path: Location, lines: np.ndarray, rows: list[str], schema: pa.Schema) -> pa.Table:
    """Parses rows with pyarrow, with every value as text. Raises a `DataError` that names a bad line."""
    options = arrow_json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
    table, failure = None, "one line holds several objects"
    if all(row[0] == "{" and row[-1] == "}" for row in rows):
        data = pc.replace_substring_regex(pa.scalar("\n".join(rows)), _SCALAR, r'"\1\2"').as_buffer()
        reading = arrow_json.ReadOptions(use_threads=False, block_size=data.size + 1)
        try:
            table = arrow_json.read_json(pa.BufferReader(data), reading, options)
        except pa.ArrowInvalid as error:
            failure = str(error).removeprefix("JSON parse error: ")
    if table is not None and len(table) == len(rows):
        return table
    # pyarrow does not count lines, so the fault is looked for again.
    for line, text in zip(lines.tolist(), rows, strict=True):
        for key, value in _parse_object(path, line, text).items():
            if re.search("[\ud800-\udfff]", json.dumps(value, ensure_ascii=False)):
                raise DataError.at(path, "holds half of a character (a lone \\ud800 to \\udfff)", line, key)
            if value is not None and key in schema.names:
                in_lists = schema.field(key).type == _LIST
                items = value if isinstance(value, list) else [value]
                if isinstance(value, list) != in_lists or any(isinstance(v, dict | list) for v in items):
                    expected = "a list of values" if in_lists else "one value"
                    raise DataError.at(path, f"expected {expected}, as in other rows", line, key)
    cause, _, row = failure.partition(" in row ")
    raise DataError.at(path, f"{_EXPECTED} ({cause})", int(lines[min(int(row or 0), len(lines) - 1)]))


def _first_unknown_key(
    path: Location, lines: np.ndarray, rows: list[str], known: Collection[str]
) -> str | None:
    """Returns a key that is not in `known`, from the first of the JSON lines `rows` with one, or None."""
    for line, text in zip(lines.tolist(), rows, strict=True):
        if new := _parse_object(path, line, text).keys() - known:
            return min(new)
    return None
