"""Lists the files that a path means, and reads each one in the format that its contents show."""

from __future__ import annotations

import glob
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, takewhile
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from distembed.experiment.config import DataConfig
from distembed.experiment.data.cells import CellBlock, Cells
from distembed.experiment.data.reading.columns import WantedColumns, natural_order, normalized_name
from distembed.experiment.data.reading.delimited import read_delimited
from distembed.experiment.data.reading.json_lines import is_json, read_json_lines
from distembed.experiment.data.reading.lines import line_blocks
from distembed.experiment.data.reading.parquet import read_parquet
from distembed.experiment.errors import DataError, Report
from distembed.experiment.locations import absolute, files_below, located, open_binary
from distembed.files import Location, PathOrUrl, exists, store_errors

_NOT_DATA = re.compile(r"(?i)[._~].*|(readme|licen[cs]e)(\..*)?|.*\.(md|crc|ya?ml)")
_JSON_LINES_NAME = re.compile(r"(?i)\.(json|ndjson)")


@dataclass(frozen=True)
class FoundFile:
    """A data file that `find_files` listed."""

    path: Location
    partition_columns: tuple[str, ...] = ()  # the keys of `key=value` folders, over all listed files


def find_files(pattern: PathOrUrl) -> list[FoundFile]:
    """Lists one file, the data files below a folder, or the matches of a glob, in natural order."""
    if not str(pattern):
        raise DataError("the path of the data is empty")
    path = located(pattern)
    try:
        if not exists(path):
            files = _glob_files(path) if glob.has_magic(str(path)) else []
            depth = len(list(takewhile(lambda part: not glob.has_magic(part), path.parts)))
            fault = "no file matches" if glob.has_magic(str(path)) else "no such file or folder"
        elif path.is_file():
            return [FoundFile(path)]
        elif isinstance(path, Path) and not path.is_dir():
            raise DataError.at(path, "not a regular file; save the data to one first")
        else:
            files, depth, fault = _data_files_in(path), len(path.parts), "the folder holds no data files"
    except OSError as error:
        raise DataError.at(path, f"cannot be read: {error.strerror or error}") from error
    if not files:
        raise DataError.at(path, fault)
    files.sort(key=lambda file: natural_order(str(file)))
    keys = chain.from_iterable(_partition_keys(file.parts[depth:-1]) for file in files)
    columns = tuple(dict.fromkeys(keys))
    return [FoundFile(file, columns) for file in files]


def _glob_files(pattern: Location) -> list[Location]:
    """Lists the files that match a glob pattern, on a disk or in an object store."""
    if isinstance(pattern, Path):
        return [file for file in map(Path, glob.glob(str(pattern), recursive=True)) if file.is_file()]
    root = next(folder for folder in pattern.parents if not glob.has_magic(str(folder)))
    with store_errors(pattern):
        found = pattern.fs.glob(pattern.path, detail=True)
    names = [name.lstrip("/") for name, info in found.items() if info["type"] == "file"]
    return [root / name.removeprefix(root.path.strip("/")).lstrip("/") for name in names]


def _data_files_in(folder: Location) -> list[Location]:
    """Lists the files below a folder, without hidden files, READMEs and metadata."""
    depth = len(folder.parts)
    files = [file for file in files_below(folder) if not any(map(_NOT_DATA.fullmatch, file.parts[depth:]))]
    # Beside CSV or Parquet a .json describes them. Otherwise it is JSON Lines, as Spark names it.
    others = {
        file for file in files if not any(part.lower().endswith(".json") for part in file.parts[depth:])
    }
    if all(_JSON_LINES_NAME.search(file.name) for file in others):
        return [file for file in files if file in others or not _is_indented_json(file)] or files
    return list(others)


def _is_indented_json(path: Location) -> bool:
    """Returns whether the file is one JSON document, such as dataset_info.json, and not JSON Lines."""
    with open_binary(path) as file:
        return file.read(16).partition(b"\n")[0].strip() == b"{"


def _partition_keys(folders: Sequence[str]) -> list[str]:
    """Returns the keys of those folder names that are Hive-style, `key=value`."""
    return [unquote(name.partition("=")[0]) for name in folders if "=" in name[1:]]


def partition_values(file: FoundFile, wanted: WantedColumns) -> dict[str, str]:
    """Returns the values of the wanted columns that the file's Hive-style folders (`key=value`) give.

    A required column may come from a folder above the given path, so that one partition can serve as
    `data.eval_path` or for prediction.
    """
    path = located(absolute(file.path))
    values = dict.fromkeys(file.partition_columns, "")
    if _partition_keys(path.parts[:-1]):
        from pyarrow import dataset  # slow to import

        for folder in path.parts[:-1]:
            if keys := _partition_keys((folder,)):
                hive = dataset.HivePartitioning(pa.schema({keys[0]: pa.string()}))
                found = dataset.get_partition_keys(hive.parse(f"{folder}/file"))
                values[keys[0]] = found.get(keys[0]) or ""
    by_name = {normalized_name(key): value for key, value in values.items()}
    named = {normalized_name(name): name for name in wanted.required}
    if wanted.others:
        named = {normalized_name(key): key for key in file.partition_columns} | named
    return {name: by_name[key] for key, name in named.items() if key in by_name}


def read_file(
    file: FoundFile, wanted: WantedColumns, config: DataConfig, report: Report
) -> Iterator[CellBlock]:
    """Yields the wanted columns of a file in blocks. Raises `DataError` if it cannot be read.

    A column that the file lacks may come from a Hive-style `key=value` folder in its path.
    """
    try:
        partitions = partition_values(file, wanted)
        for block in _read_by_format(
            file.path, replace(wanted, supplied={*wanted.supplied, *partitions}), config, report
        ):
            columns, own = dict(block.columns), set(map(normalized_name, block.columns))
            for name, value in partitions.items():
                if normalized_name(name) not in own:
                    columns[name] = Cells(Cells.of(pa.array([value])).values, np.zeros(len(block), np.int32))
            yield replace(block, columns=columns)
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise DataError.at(
            file.path, f"cannot be read: {getattr(error, 'strerror', None) or error}"
        ) from error


def _read_by_format(
    path: Location, wanted: WantedColumns, config: DataConfig, report: Report
) -> Iterator[CellBlock]:
    """Detects whether a file is Parquet, JSON Lines or delimited text, and returns its blocks of cells."""
    with open_binary(path) as stream:
        if stream.read(5) == b"PAR1\x15":
            return read_parquet(path, wanted)
    texts = line_blocks(path, config.encoding, report)
    first = next(texts, (1, ""))
    texts = chain([first], texts)
    if is_json(first[1]):
        return read_json_lines(path, texts, wanted, report)
    return read_delimited(path, texts, wanted, config, report)
