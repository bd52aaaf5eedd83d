"""CSV on standard output."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from itertools import chain, islice

import click

_FORMULA = re.compile(r"(?![-+][0-9.,]*(?:[eE][-+]?[0-9]+)?\Z)[-+=@\t\r]")


def print_csv(header: Sequence[str], chunks: Iterable[Sequence[Sequence[str | float]]]) -> None:
    """Each chunk is a list of columns. Nothing is printed if making the first one fails."""
    chunks = iter(chunks)
    first = list(islice(chunks, 1))
    for columns in chain([[[name] for name in header]], first, chunks):
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(
            zip(*(map(_cell, each) for each in columns), strict=True)
        )
        click.echo(text.getvalue().encode(), nl=False)


def _cell(value: str | float) -> str:
    """A spreadsheet would run text that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    return f"{value:.8g}"
