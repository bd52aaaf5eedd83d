"""Reads a text or Parquet file as a stream of blocks of cells."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from distembed.experiment.data.cells import Block
from distembed.experiment.data.config import DataConfig
from distembed.experiment.data.errors import DataError, Report
from distembed.experiment.data.reading.names import Wanted
from distembed.experiment.data.reading.parquet import read_parquet
from distembed.experiment.data.reading.text import read_text

__all__ = ["Wanted", "read_file"]


def read_file(path: Path, wanted: Wanted, config: DataConfig, report: Report) -> Iterator[Block]:
    """The contents decide how a file is read, never its name."""
    try:
        with path.open("rb") as file:
            is_parquet = file.read(5) == b"PAR1\x15"
        yield from read_parquet(path, wanted) if is_parquet else read_text(path, wanted, config, report)
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise DataError.at(path, f"cannot be read: {getattr(error, 'strerror', None) or error}") from error
