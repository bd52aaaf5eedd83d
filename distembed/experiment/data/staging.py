"""Parses files once into a scratch copy, which the later passes read many times faster than text."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from distembed.experiment.data.cells import Block, Cells
from distembed.experiment.data.config import DataConfig
from distembed.experiment.data.errors import Report, Tally
from distembed.experiment.data.lists import as_lists
from distembed.experiment.data.movies import JOINED, MOVIE_COLUMN, join_movies
from distembed.experiment.data.reading import Wanted, read_file
from distembed.experiment.data.values import UNKNOWN, shown_mark


@dataclass
class _File:
    path: Path
    copy: Path
    separator: str | None = None
    shown: dict[str, str] = field(default_factory=dict)  # the decimal marks that columns gave away


class Staged:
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
        self._files: list[_File] = []
        self._fallback = usual_mark

    def read(self, paths: list[Path], wanted: Wanted) -> Staged:
        for path in paths:
            self._stage(_File(path, self._folder / str(len(self._files))), wanted)
            if wanted.others and self.columns:
                wanted = Wanted(self.columns)
        return self

    def __iter__(self) -> Iterator[Block]:
        return _with_progress(self._copies(), "preparing", self.rows)

    def _copies(self) -> Iterator[Block]:
        for file in self._files:
            with pa.OSFile(str(file.copy)) as stream:
                batches = pa.ipc.open_stream(stream, options=pa.ipc.IpcReadOptions(use_threads=False))
                marks = {name: self._mark(file, name) for name in batches.schema.names[1:]}
                for batch in batches:
                    columns = {name: _from_arrow(batch[at]) for at, name in enumerate(marks, 1)}
                    yield Block(file.path, file.separator, batch[0].to_numpy(), columns, marks)

    @property
    def usual_mark(self) -> str:
        return self._config.decimal or _agreed({mark for file in self._files for mark in file.shown.values()})

    def _mark(self, file: _File, name: str) -> str:
        """A column's own values decide, then its neighbours'. Semicolons suggest that commas are decimal."""
        if file.separator is None and file.shown.get(name, ".") == ".":  # Parquet's numbers have points
            return "."
        common = _agreed({*file.shown.values()}) or self._fallback
        doubtful = name in file.shown or file.separator == ";" or (common == "," and file.separator != ",")
        return self._config.decimal or file.shown.get(name) or (common if doubtful else ".")

    def _stage(self, file: _File, wanted: Wanted) -> None:
        with pa.OSFile(str(file.copy), "wb") as stream:
            writer = None
            for block in _with_progress(self._blocks(file.path, wanted), f"reading {file.path.name}"):
                for name, cells in block.columns.items():
                    if not file.shown.get(name) and (mark := shown_mark(cells.values)) is not None:
                        file.shown[name] = mark
                arrays = [pa.array(block.lines), *map(_to_arrow, block.columns.values())]
                batch = pa.record_batch(arrays, ["", *block.columns])
                if writer is None:
                    writer = pa.ipc.new_stream(stream, batch.schema)
                    file.separator, self.columns = block.separator, [*block.columns]
                    self._files.append(file)
                writer.write_batch(batch)
                self.rows += len(block)

    def _blocks(self, path: Path, wanted: Wanted) -> Iterator[Block]:
        key, joined, unlisted = MOVIE_COLUMN.get(self._config.format, ""), [], Tally()
        if self._movies is not None:
            joined = [name for name in wanted.required if name in JOINED]
            required = [name for name in dict.fromkeys([*wanted.required, key]) if name not in JOINED]
            wanted = replace(wanted, required=required)
        for block in read_file(path, wanted, self._config, self._report):
            if joined:
                block, rows = join_movies(block, key, joined, self._movies)
                if len(rows):
                    unlisted.add(int(block.lines[rows[0]]), len(rows))
            yield replace(
                block, columns={name: as_lists(block, name, self._config) for name in block.columns}
            )
        unlisted.tell(self._report, path, "no year or genres for {} whose movie is not listed", "row")


def _with_progress(blocks: Iterator[Block], doing: str, total: int | None = None) -> Iterator[Block]:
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
