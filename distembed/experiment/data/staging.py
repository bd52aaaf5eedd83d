"""*Stages* files: parses them once into a scratch copy, which later passes read many times faster than text.
A *side file* is one that `data.join` joins on, and a *decimal mark* is ".", "," or UNKNOWN.
"""

from __future__ import annotations

import tempfile
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from distembed.experiment.config.schema import DataConfig
from distembed.experiment.data.cells import CellBlock, Cells, DataFile, as_lists
from distembed.experiment.data.parallel import Workers
from distembed.experiment.data.parsing import UNKNOWN, detect_decimal_mark
from distembed.experiment.data.public_datasets import JOINED, MOVIE_COLUMN, join_movies
from distembed.experiment.data.reading.columns import MissingColumn, WantedColumns, match_column, spellings
from distembed.experiment.data.reading.files import FoundFile, find_files, read_file
from distembed.experiment.data.side_files import SideFile
from distembed.experiment.data.times import TimeFormat
from distembed.experiment.errors import DataError, LineTally, Report, quoted_value
from distembed.files import Location
from distembed.job import printable


@dataclass
class _StagedFile:
    """One source file and the path of its scratch copy."""

    source: DataFile
    copy: Path
    decimal_marks: dict[str, str] = field(default_factory=dict)  # of the columns whose values show one
    joins: list[tuple[SideFile, str, list[str]]] = field(default_factory=list)  # the key, the columns to add


class StagedFiles:
    """A scratch copy of the rows of several files, in Arrow's format. Iterating yields their blocks."""

    def __init__(
        self,
        folder: Path,
        config: DataConfig,
        movies: pa.Table | None,
        report: Report,
        usual_mark: str = UNKNOWN,
        sides: Sequence[SideFile] = (),
    ) -> None:
        """`usual_mark` is the decimal mark to assume where a file's own values leave it in doubt."""
        self.rows = 0
        self.columns: list[str] = []
        self._folder = Path(tempfile.mkdtemp(dir=folder))
        self._config, self._movies, self._report = config, movies, report
        self._files: list[_StagedFile] = []
        self._fallback, self._sides = usual_mark, sides
        self._unread: list[str] = []
        self._time_format = TimeFormat(config.time_format)

    def read(
        self, files: list[FoundFile], wanted: WantedColumns, workers: Workers | None = None
    ) -> StagedFiles:
        """Stages the files and returns `self`. With `wanted.others`, the first file decides the columns."""
        later_columns: list[str] = []
        inferring, left = wanted.others, deque(files)
        while left and (wanted.others or workers is None or len(workers) == 1):
            self._stage_file(left.popleft(), wanted)
            if wanted.others and self.columns:
                optional = [name for name in wanted.optional if name not in self.columns]
                wanted = WantedColumns(self.columns, optional, unread=later_columns)
        if left and workers is not None:
            later_columns += self._stage_on_workers(workers, [*left], wanted)
        if later_columns:
            self._report(f"left out, not being in the first file: {', '.join(dict.fromkeys(later_columns))}")
        if self._sides:
            self._report_unlisted_keys(require_match=inferring)
        return self

    def _stage_on_workers(self, workers: Workers, files: list[FoundFile], wanted: WantedColumns) -> list[str]:
        """Stages the files on the workers and fetches the copies. Returns the skipped columns' names."""
        count = min(len(workers), len(files))
        stage = partial(_stage_on_worker, self._config, self._movies, self._sides, wanted)
        try:
            shares = workers.call(stage, [files[i::count] for i in range(count)])
            copies = [[file.copy for each, _ in share for file in each._files] for share in shares]
            targets = [[self._folder / f"{i}-{n}" for n in range(len(own))] for i, own in enumerate(copies)]
            workers.fetch(copies, targets)
        finally:
            workers.call(_clear_scratch, [None] * count)
        for i in range(len(files)):
            staged, notes = shares[i % count][i // count]
            for note in notes:
                self._report(note)
            self._files += [replace(file, copy=targets[i % count].pop(0)) for file in staged._files]
            self.rows, self.columns = self.rows + staged.rows, staged.columns or self.columns
            orders = self._time_format.orders & staged._time_format.orders
            self._time_format = replace(self._time_format, orders=orders)
        return [name for share in shares for staged, _ in share for name in staged._unread]

    def __iter__(self) -> Iterator[CellBlock]:
        return _with_progress(self._staged_blocks(), "preparing", self.rows)

    def _staged_blocks(self) -> Iterator[CellBlock]:
        """Yields the blocks of the scratch copies, with the side files' columns joined on."""
        for file in self._files:
            with pa.OSFile(str(file.copy)) as stream:
                batches = pa.ipc.open_stream(stream, options=pa.ipc.IpcReadOptions(use_threads=False))
                decimal_marks = {name: self._decimal_mark(file, name) for name in batches.schema.names[1:]}
                for batch in batches:
                    columns = {name: _from_arrow(batch[i]) for i, name in enumerate(decimal_marks, 1)}
                    block = CellBlock(
                        file.source, batch[0].to_numpy(), columns, decimal_marks, {}, self._time_format
                    )
                    for side, key, names in file.joins:
                        block = side.join(block, key, names)
                        block.columns.update({name: as_lists(block, name, self._config) for name in names})
                    yield block

    def joined_on(self, key: str) -> list[str]:
        """Lists the columns that come from the side file of the column `key`."""
        return [name for _, column, names in self._files[0].joins if column == key for name in names]

    @property
    def usual_mark(self) -> str:
        """The decimal mark that the columns agree on, or UNKNOWN."""
        return self._config.decimal or _common_mark(
            {mark for file in self._files for mark in file.decimal_marks.values()}
        )

    def _decimal_mark(self, file: _StagedFile, name: str) -> str:
        """Returns a column's decimal mark: the one that its values show, or else that of other columns.

        In a file with semicolons, a column that shows none is not assumed to use a point.
        """
        if (
            file.source.separator is None and file.decimal_marks.get(name, ".") == "."
        ):  # Parquet's numbers have points
            return "."
        common = _common_mark({*file.decimal_marks.values()}) or self._fallback
        doubtful = (
            name in file.decimal_marks
            or file.source.separator == ";"
            or (common == "," and file.source.separator != ",")
        )
        return self._config.decimal or file.decimal_marks.get(name) or (common if doubtful else ".")

    def _stage_file(self, found: FoundFile, wanted: WantedColumns) -> None:
        """Parses one file into its scratch copy, and detects its decimal marks and date order."""
        file = _StagedFile(DataFile(found.path), self._folder / str(len(self._files)))
        keys = [match_column(wanted.required, side.key) for side in self._sides]
        supplied = {name for side in self._sides for name in wanted.required if side.column_for(name)}
        required = [*dict.fromkeys([*wanted.required, *keys])]
        own = replace(wanted, required=required, supplied=supplied - set(keys))
        with pa.OSFile(str(file.copy), "wb") as stream:
            writer = None
            for block in _with_progress(
                self._source_blocks(found, own), printable(f"reading {found.path.name}")
            ):
                for name, cells in block.columns.items():
                    if (
                        not file.decimal_marks.get(name)
                        and (mark := detect_decimal_mark(cells.values)) is not None
                    ):
                        file.decimal_marks[name] = mark
                if self._config.time is not None and self._config.time in block.columns:
                    self._time_format = self._time_format.narrowed_by(block.columns[self._config.time].values)
                arrays = [pa.array(block.lines), *map(_to_arrow, block.columns.values())]
                batch = pa.record_batch(arrays, ["", *block.columns])
                if writer is None:
                    writer = pa.ipc.new_stream(stream, batch.schema)
                    file.source, self.columns = block.file, [*block.columns]
                    self._files.append(file)
                    for side, key in zip(self._sides, keys, strict=True):
                        file.joins.append((side, key, self._columns_to_join(side, wanted, found)))
                        self.columns += file.joins[-1][2]
                writer.write_batch(batch)
                self.rows += len(block)

    def _columns_to_join(self, side: SideFile, wanted: WantedColumns, found: FoundFile) -> list[str]:
        """Lists the wanted columns to take from `side`. It skips, and reports, any that `found` has too."""
        names = [name for name in wanted.required if side.column_for(name)]
        if wanted.others:
            named = set(map(side.column_for, names))
            names += [column for column in side.decimal_marks if column not in named]
        present = set().union(*map(spellings, self.columns))
        if hidden := [name for name in names if spellings(name) & present]:
            what = f"{', '.join(map(quoted_value, hidden))} not taken from data.join.{side.key}"
            self._report(f"{found.path}: {what}, since the rows already have such a column")
        return [name for name in names if name not in hidden]

    def _report_unlisted_keys(self, require_match: bool) -> None:
        """Reports rows whose key a side file lacks. `require_match` raises `DataError` if none matches."""
        joins = {file.source: file.joins for file in self._files}
        tallies: dict[tuple[Location, str], LineTally] = defaultdict(LineTally)
        unlisted: Counter[str] = Counter()
        for block in self:
            for side, key, names in joins[block.file]:
                if names and len(rows := np.flatnonzero(block.per_row(key, side.rows_of) < 0)):
                    tallies[block.file.path, side.key].add(int(block.lines[rows[0]]), len(rows))
                    unlisted[side.key] += len(rows)
                    if require_match and unlisted[side.key] == self.rows:
                        ours = quoted_value(block.columns[key].take(rows[:1]).to_text()[0].as_py())
                        theirs = quoted_value(side.table[side.key][0].as_py())
                        raise DataError(
                            f"data.join.{side.key} lists none of the keys of {block.file.path}: its own are "
                            f"like {theirs}, and the rows' like {ours}; spell them alike"
                        )
        for (path, key), tally in tallies.items():
            name = key.replace("{", "{{").replace("}", "}}")
            tally.report_to(
                self._report, path, f"empty cells for {{}} whose key is not in data.join.{name}", "row"
            )

    def _source_blocks(self, found: FoundFile, wanted: WantedColumns) -> Iterator[CellBlock]:
        """Yields a source file's blocks, with movie columns joined on and multi-hot cells as lists."""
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
        unlisted.report_to(
            self._report, found.path, "no year or genres for {} whose movie is not listed", "row"
        )


_scratch_folders: list[tempfile.TemporaryDirectory[str]] = []  # a worker's, until rank 0 has its copies


def _stage_on_worker(
    config: DataConfig,
    movies: pa.Table | None,
    sides: Sequence[SideFile],
    wanted: WantedColumns,
    files: list[FoundFile],
) -> list[tuple[StagedFiles, list[str]]]:
    """Runs on a worker: stages each file separately, and returns (its copy, notes for the user) for each."""
    if root := config.cache_dir and Path(config.cache_dir).expanduser():
        root.mkdir(parents=True, exist_ok=True)
    _scratch_folders.append(scratch := tempfile.TemporaryDirectory(prefix="distembed-", dir=root or None))
    results = []
    for file in files:
        notes: list[str] = []
        staged = StagedFiles(Path(scratch.name), config, movies, notes.append, sides=sides)
        staged._stage_file(file, wanted if wanted.unread is None else replace(wanted, unread=staged._unread))
        results.append((staged, notes))
    return results


def _clear_scratch(_: None) -> None:
    """Deletes the scratch folders in which this worker has staged files."""
    while _scratch_folders:
        _scratch_folders.pop().cleanup()


def read_side_file(folder: Path, key: str, config: DataConfig, report: Report) -> SideFile:
    """Reads the side file `data.join[key]`, staging it in `folder`.

    Its separator is detected, and `data.separator` is only the fallback.
    """
    reading = DataConfig(
        columns=config.join_columns.get(key),
        encoding=config.encoding,
        decimal=config.decimal,
        quoting=config.quoting,
    )
    files = find_files(config.join[key])
    if len(files) > 1:
        raise DataError(f"data.join.{key} matches {len(files)} files, expected one")

    def blocks(separator: str | None) -> list[CellBlock]:
        """Reads all of the side file's blocks with this separator, or with a detected one if it is None."""
        staged = StagedFiles(folder, replace(reading, separator=separator), None, report)
        return list(staged.read(files, WantedColumns([key], others=True)))

    try:
        found = blocks(None)
    except DataError as error:
        message = str(error)  # its advice names the keys for the main rows
        if isinstance(error, MissingColumn) and "data." not in message.rpartition("; ")[2]:
            message += f" (the file of data.join.{key} must name its key column {quoted_value(key)})"
        if "data.separator" not in message:
            raise DataError(message.replace("data.columns", f"data.join_columns.{key}")) from None
        if config.separator is None:
            cause = message.rpartition("; ")[0]
            raise DataError(f"{cause}; save it with the separator of {config.path}") from None
        found = blocks(config.separator)
    if not found:
        raise DataError.at(files[0].path, "the file has no rows")
    return SideFile.of(found, key)


def _with_progress(
    blocks: Iterator[CellBlock], description: str, total: int | None = None
) -> Iterator[CellBlock]:
    with tqdm(
        desc=description, total=total, unit=" rows", unit_scale=True, delay=2, leave=False, disable=None
    ) as bar:
        for block in blocks:
            yield block
            bar.update(len(block))


def _common_mark(decimal_marks: set[str]) -> str:
    """Returns the only decimal mark in the set besides UNKNOWN, or UNKNOWN if there are two or none."""
    known = decimal_marks - {UNKNOWN}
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
