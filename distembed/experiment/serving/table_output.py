"""Writes a command's result as CSV on standard output, or as a CSV or Parquet file."""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice

import click
import pyarrow as pa
import pyarrow.parquet as pq

from distembed.experiment.data.reading.files import find_files
from distembed.experiment.errors import ConfigError, DataError
from distembed.experiment.locations import identity, located
from distembed.files import Location, exists, replacing
from distembed.job import printable

PARQUET_SUFFIXES = ".parquet", ".pq"
# A number, or a cell of only letters, digits, `-` and `_`, cannot call anything.
_FORMULA = re.compile(r"(?![-+][0-9.,]*(?:[eE][-+]?[0-9]+)?\Z|[-\w]*\Z)[-+=@\t\r\n]")
_NEEDS_QUOTES = re.compile('[",;\t\r\n]')  # spreadsheets in many countries split at semicolons


def checked_output_path(name: str | None, inputs: Iterable[str]) -> Location | None:
    """Returns the location that `--output` names, or None for standard output.

    Raises `ConfigError` unless it is a CSV or Parquet name, and `FileExistsError` if it is among `inputs`.
    """
    if name is None:
        return None
    path = located(name)
    if path.suffix.lower() not in (".csv", *PARQUET_SUFFIXES):
        raise ConfigError(f"--output is {name}, expected a name that ends in .csv or .parquet")
    check_not_an_input(path, inputs)
    return path


def check_not_an_input(path: Location, inputs: Iterable[str]) -> None:
    """Raises `FileExistsError` if `path` is a data file that `inputs` (files, folders or globs) name."""
    if not exists(path):
        return
    for pattern in inputs:
        with suppress(DataError, ConfigError):  # whatever needs the data reports that it is missing
            if identity(path) in {identity(file.path) for file in find_files(pattern)}:
                raise FileExistsError(
                    f"{path} is data that the run or the command reads; choose another name"
                )


def write_tables(schema: pa.Schema, tables: Iterable[pa.Table], path: Location | None) -> int:
    """Writes the tables to a CSV or Parquet file, or prints CSV if `path` is None. Returns the row count.

    Nothing is printed if making the first one fails, and a file is replaced only once it is whole.
    """
    tables, num_rows = iter(tables), 0
    tables = chain(list(islice(tables, 1)), tables)

    def counted() -> Iterator[pa.Table]:
        """Yields the tables, and adds up their rows in `num_rows`."""
        nonlocal num_rows
        for table in tables:
            num_rows += len(table)
            yield table

    if path is None:
        for lines in _csv_lines(schema, counted()):
            click.echo(_encode_lines(map(printable, lines) if sys.stdout.isatty() else lines), nl=False)
    elif path.suffix.lower() in PARQUET_SUFFIXES:
        with replacing(path) as file, pq.ParquetWriter(file, schema) as writer:
            for table in counted():
                writer.write_table(table)
    else:
        with replacing(path) as file:
            file.writelines(map(_encode_lines, _csv_lines(schema, counted())))
    return num_rows


def _csv_lines(schema: pa.Schema, tables: Iterable[pa.Table]) -> Iterator[Iterable[str]]:
    """Yields a batch of CSV lines for the header, and then one for each table."""
    yield [",".join(map(_csv_field, schema.names))]
    for table in tables:
        columns = [
            map(_csv_field if pa.types.is_string(column.type) else _csv_number, column.to_pylist())
            for column in table.columns
        ]
        yield map(",".join, zip(*columns, strict=True))


def _encode_lines(lines: Iterable[str]) -> bytes:
    """Returns the lines as UTF-8 bytes, each with a newline after it."""
    return "".join(f"{line}\n" for line in lines).encode()


def _csv_field(value: str) -> str:
    """Formats text as a CSV field. Text that a spreadsheet would run as a formula gets a leading apostrophe.

    Python's `csv` would leave a carriage return unquoted, and what follows it would start a new row.
    """
    if _FORMULA.match(value):
        value = f"'{value}"
    return '"{}"'.format(value.replace('"', '""')) if _NEEDS_QUOTES.search(value) else value


def _csv_number(value: float) -> str:
    """Formats a number with eight significant digits, or more if four decimals need them."""
    return f"{value:.8g}" if abs(value) < 1e4 else repr(round(value, 4))
