"""Parses files once into a scratch copy, which the later passes read many times faster than text."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from distembed.experiment.config.schema import DataConfig
from distembed.experiment.data.cells import CellBlock, Cells, DataFile, as_lists
from distembed.experiment.data.notes import LineTally, Report
from distembed.experiment.data.parsing import UNKNOWN, evident_decimal_mark
from distembed.experiment.data.public_datasets import JOINED, MOVIE_COLUMN, join_movies
from distembed.experiment.data.reading.columns import WantedColumns
from distembed.experiment.data.reading.files import FoundFile, read_file


@dataclass
class _StagedFile:
    source: DataFile
    copy: Path
    marks: dict[str, str] = field(default_factory=dict)  # the decimal marks that columns gave away


class StagedFiles:
    """The rows of several files, in order. Iterating gives their blocks."""

    def __init__(
        self,
        folder: Path,
        config: DataConfig,
        movies: pa.Table | None,
        report: Report,
        usual_mark: str = UNKNOWN,
    ) -> None:
        """`usual_mark` settles the numbers of a file that does not give away its decimal mark."""
        self.rows = 0
        self.columns: list[str] = []
        self._folder = Path(tempfile.mkdtemp(dir=folder))
        self._config, self._movies, self._report = config, movies, report
        self._files: list[_StagedFile] = []
        self._fallback = usual_mark

    def read(self, files: list[FoundFile], wanted: WantedColumns) -> StagedFiles:
        """Where any column is wanted, the first file with rows decides which there are."""
        later_columns: list[str] = []
        for file in files:
            self._stage(file, wanted)
            if wanted.others and self.columns:
                wanted = WantedColumns(self.columns, unread=later_columns)
        if later_columns:
            self._report(f"left out, not being in the first file: {', '.join(dict.fromkeys(later_columns))}")
        return self

    def __iter__(self) -> Iterator[CellBlock]:
        return _with_progress(self._copies(), "preparing", self.rows)

    def _copies(self) -> Iterator[CellBlock]:
        for file in self._files:
            with pa.OSFile(str(file.copy)) as stream:
                batches = pa.ipc.open_stream(stream, options=pa.ipc.IpcReadOptions(use_threads=False))
                marks = {name: self._mark(file, name) for name in batches.schema.names[1:]}
                for batch in batches:
                    columns = {name: _from_arrow(batch[at]) for at, name in enumerate(marks, 1)}
                    yield CellBlock(file.source, batch[0].to_numpy(), columns, marks)

    @property
    def usual_mark(self) -> str:
        return self._config.decimal or _agreed({mark for file in self._files for mark in file.marks.values()})

    def _mark(self, file: _StagedFile, name: str) -> str:
        """A column's own values decide, then its neighbours'. Semicolons suggest that commas are decimal."""
        if (
            file.source.separator is None and file.marks.get(name, ".") == "."
        ):  # Parquet's numbers have points
            return "."
        common = _agreed({*file.marks.values()}) or self._fallback
        doubtful = (
            name in file.marks
            or file.source.separator == ";"
            or (common == "," and file.source.separator != ",")
        )
        return self._config.decimal or file.marks.get(name) or (common if doubtful else ".")

    def _stage(self, found: FoundFile, wanted: WantedColumns) -> None:
        file = _StagedFile(DataFile(found.path), self._folder / str(len(self._files)))
        with pa.OSFile(str(file.copy), "wb") as stream:
            writer = None
            for block in _with_progress(self._blocks(found, wanted), f"reading {found.path.name}"):
                for name, cells in block.columns.items():
                    if not file.marks.get(name) and (mark := evident_decimal_mark(cells.values)) is not None:
                        file.marks[name] = mark
                arrays = [pa.array(block.lines), *map(_to_arrow, block.columns.values())]
                batch = pa.record_batch(arrays, ["", *block.columns])
                if writer is None:
                    writer = pa.ipc.new_stream(stream, batch.schema)
                    file.source, self.columns = block.file, [*block.columns]
                    self._files.append(file)
                writer.write_batch(batch)
                self.rows += len(block)

    def _blocks(self, found: FoundFile, wanted: WantedColumns) -> Iterator[CellBlock]:
        key, joined, unlisted = MOVIE_COLUMN.get(self._config.format, ""), [], LineTally()
        if self._movies is not None:
            joined = [name for name in wanted.required if name in JOINED]
            required = [name for name in dict.fromkeys([*wanted.required, key]) if name not in JOINED]
            wanted = replace(wanted, required=required)
        for block in read_file(found, wanted, self._config, self._report):
            if joined:
                block, rows = join_movies(block, key, joined, self._movies)
                if len(rows):
                    unlisted.add(int(block.lines[rows[0]]), len(rows))
            yield replace(
                block, columns={name: as_lists(block, name, self._config) for name in block.columns}
            )
        unlisted.tell(self._report, found.path, "no year or genres for {} whose movie is not listed", "row")


def _with_progress(blocks: Iterator[CellBlock], doing: str, total: int | None = None) -> Iterator[CellBlock]:
    with tqdm(
        desc=doing, total=total, unit=" rows", unit_scale=True, delay=2, leave=False, disable=None
    ) as bar:
        for block in blocks:
            yield block
            bar.update(len(block))


def _agreed(marks: set[str]) -> str:
    known = marks - {UNKNOWN}
    return known.pop() if len(known) == 1 else UNKNOWN


def _to_arrow(cells: Cells) -> pa.Array:
    array = pa.DictionaryArray.from_arrays(cells.codes, cells.values, safe=False)
    if cells.lengths is None:
        return array
    return pa.LargeListArray.from_arrays(np.concatenate([[0], np.cumsum(cells.lengths)]), array)


def _from_arrow(array: pa.Array) -> Cells:
    lengths = None
    if isinstance(array, pa.LargeListArray):
        lengths, array = np.diff(array.offsets.to_numpy()), array.values
    return Cells(array.dictionary, array.indices.to_numpy(), lengths)
