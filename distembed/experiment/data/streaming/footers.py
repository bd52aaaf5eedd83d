"""Parquet files as their footers describe them, and reading one row group of such a file."""

from __future__ import annotations

import hashlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

import pyarrow as pa
import pyarrow.parquet as pq

from distembed.experiment.data.reading.files import FoundFile
from distembed.experiment.errors import DataError
from distembed.experiment.locations import open_binary, size_and_version
from distembed.files import Location, is_url

_LAST_ROWS_BYTES = 256  # count towards a file's digest, since a footer holds only sizes and ranges
_REQUEST_BYTES = 1 << 20  # of one column at a time


@dataclass(frozen=True)
class Footer:
    found: FoundFile
    digest: str  # the same wherever the file is copied to
    version: tuple[int, str]  # as `size_and_version` gave it
    group_rows: tuple[int, ...]
    schema: pa.Schema

    @staticmethod
    def read(found: FoundFile) -> Footer:
        with _naming(found.path):
            metadata, digest = _metadata(found.path, version := size_and_version(found.path))
            rows = tuple(metadata.row_group(at).num_rows for at in range(metadata.num_row_groups))
            if sum(rows) != metadata.num_rows or min(rows, default=0) < 0:
                raise DataError.at(found.path, "damaged: its row groups do not add up to its rows")
            return Footer(
                found, digest, version, rows, _shared(metadata.schema.to_arrow_schema().remove_metadata())
            )


@lru_cache(maxsize=64)
def _shared(schema: pa.Schema) -> pa.Schema:
    """One object for equal schemas, so that the footers of many files stay small when they are sent."""
    return schema


@lru_cache(maxsize=64)
def _metadata(path: Location, version: tuple[int, str]) -> tuple[pq.FileMetaData, str]:
    """pyarrow would read 64 KiB to find a footer, and hide its bytes."""
    size = version[0]
    with open_binary(path) as file:
        file.seek(max(size - 8, 0))
        end = file.read(8)
        length = int.from_bytes(end[:4], "little") + len(end)
        if end[4:] != b"PAR1" or length > size:
            raise DataError.at(
                path,
                "not Parquet, or cut short; data.stream reads only Parquet, so convert it or drop the key",
            )
        file.seek(start := max(size - length - _LAST_ROWS_BYTES, 0))
        footer = file.read(size - start)
    return pq.read_metadata(pa.BufferReader(footer)), hashlib.sha256(footer).hexdigest()[:24]


@contextmanager
def _naming(path: Location) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise DataError.at(path, f"cannot be read: {getattr(error, 'strerror', None) or error}") from error


class WatchedFile:
    """A file that must stay as it is during the run."""

    def __init__(self, footer: Footer) -> None:
        self.footer, self.path = footer, footer.found.path
        with _naming(self.path):  # each node may have its own copy of a local file
            self._version = footer.version if is_url(self.path) else size_and_version(self.path)
        self.sampled: dict[int, pa.Table] = {}  # row groups that were read whole for the sample, until used

    def check(self) -> pq.FileMetaData:
        """Raises if the file is not the one whose footer the run began with."""
        with _naming(self.path):
            version = size_and_version(self.path)
            if version == self._version:
                metadata, digest = _metadata(self.path, version)
                if digest == self.footer.digest:
                    return metadata
        raise DataError.at(
            self.path, "changed during the run; restore it and resume, or start a new run with init_from"
        )

    def tables(
        self, group: int, columns: Sequence[str], size: int, repetitive: Sequence[str] = ()
    ) -> Generator[pa.Table, None, None]:
        """A row group's rows, `size` at a time. `repetitive` columns of text come as dictionaries."""
        metadata, left = self.check(), self.footer.group_rows[group]
        if (sampled := self.sampled.pop(group, None)) is not None:
            yield from (sampled.slice(first, size) for first in range(0, left, size))
            return
        with _naming(self.path), open_binary(self.path) as stream:
            file = pq.ParquetFile(
                stream,
                metadata=metadata,
                read_dictionary=[
                    name for name in repetitive if self.footer.schema.field(name).type == pa.string()
                ],
                buffer_size=_REQUEST_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            batches = file.iter_batches(size, [group], columns, use_threads=False)
            held: list[pa.RecordBatch] = []
            while left:
                wanted = min(size, left)
                try:
                    while sum(map(len, held)) < wanted:
                        if (batch := next(batches, None)) is None:
                            raise DataError.at(
                                self.path, f"damaged: row group {group} lacks some of its rows"
                            )
                        batch.validate(full=True)
                        held.append(batch)
                finally:
                    self.check()  # a change would explain an error, and spoil rows that seem whole
                whole = [pa.Table.from_batches(held)]  # in a list, so that this frame lets go of it
                held, batch, left = [*filter(len, whole[0].slice(wanted).to_batches())], None, left - wanted
                yield whole.pop().slice(0, wanted)
