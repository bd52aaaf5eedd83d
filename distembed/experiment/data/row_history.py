"""Tracks which rows a chain of `init_from` runs has trained on, so that a later run never tests on them. Each
run keeps a *record*: a 64-bit hash of each row's contents, with the row's split in the two lowest bits.

Hashes find a row wherever it has moved: in a log that has grown, slid forward, been sorted or been converted.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from distembed import files
from distembed.experiment.config.schema import DataConfig
from distembed.experiment.data.cells import CellBlock
from distembed.experiment.data.encoder import Encoder
from distembed.experiment.data.hashing import hash_text, mix
from distembed.experiment.data.parsing import as_ids, parse_numbers
from distembed.experiment.data.public_datasets import JOINED
from distembed.experiment.data.splitting import DROPPED, TEST, TRAIN, Splitter
from distembed.experiment.data.staging import StagedFiles
from distembed.experiment.errors import DataError, Report, counted, quoted_value
from distembed.experiment.locations import copy_file
from distembed.files import Location

FOLDER = "history"  # inside a run's encoder folder
NEW = DROPPED  # in place of a split, for a row that no earlier run had
Columns = Mapping[str, str]  # how each identifying column is compared: as text, id, number or time

_INDEX, _VERSION = "history.json", 1
_SPLITS = "splits"  # a file with each row's split, written only if earlier runs changed the splits
_SPLIT_BITS = np.uint64(3)
_SPARSE_COLUMNS, _DENSE_COLUMNS = 4, 2
_ADVICE = "give later rows as data.eval_path"


def identifying_columns(encoder: Encoder) -> dict[str, str]:
    """Chooses the columns that a row's hash covers: the labels, the time and a few features.

    It maps each to how its values are compared: as "text", "id", "number" or "time".
    """
    config = encoder.config

    def is_own(column: str) -> bool:  # a side file may change while the rows stay the same
        """Returns whether the column comes from the rows' own files, and not from a joined one."""
        joined = encoder.movies is not None and column in JOINED
        return not joined and not any(side.column_for(column) for side in encoder.side_files)

    sparse = sorted((each for each in encoder.features if is_own(each.column)), key=lambda each: -each.rows)
    single = [each.column for each in encoder.scalings if each.position is None]
    columns = dict.fromkeys([*filter(is_own, single)][:_DENSE_COLUMNS], "number")
    columns |= {each.column: "id" if each.numeric else "text" for each in sparse[:_SPARSE_COLUMNS]}
    columns |= dict.fromkeys(config.labels, "number")
    return columns if config.time is None else columns | {config.time: "time"}


def row_hashes(block: CellBlock, columns: Columns) -> np.ndarray:
    """Returns a uint64 hash of each row's `columns`, with the two lowest bits left zero for the split.

    Saved runs depend on this function.
    """
    hashes = np.zeros(len(block), np.uint64)
    for column, kind in sorted(columns.items()):
        cells = block.columns[column]
        each = block.convert(column, partial(_value_hashes, block, kind), allow_lists=True)[cells.codes]
        if cells.lengths is not None:
            sums, ends = np.append(np.uint64(0), mix(each).cumsum()), np.cumsum(cells.lengths)
            each = sums[ends] - sums[ends - cells.lengths]
        hashes = mix(hashes + each)
    return hashes & ~_SPLIT_BITS


def _value_hashes(block: CellBlock, kind: str, values: pa.StringArray, decimal_mark: str) -> np.ndarray:
    """Returns a uint64 key for each value, parsed as the `kind` "time", "number", "id" or "text"."""
    if kind == "time":
        return block.time_format.parse(values, decimal_mark).real.copy().view(np.uint64)
    if kind == "number":  # rounded, since a copy in Parquet may hold float32
        parsed = parse_numbers(values, decimal_mark)
        rounded = np.where(np.abs(parsed) < 2**24, parsed.astype(np.float32), parsed)
        return np.nan_to_num(rounded + 0.0, nan=np.inf).view(np.uint64)
    return hash_text(as_ids(values, decimal_mark)[0] if kind == "id" else values)


def pack_record(hashes: np.ndarray, splits: np.ndarray) -> bytes:
    """Packs each row's hash and split into the bytes of a record."""
    return (hashes | splits.astype(np.uint64)).astype("<u8").tobytes()


def save_splits(splits: np.ndarray, encoder_folder: Location) -> None:
    """Saves each row's split for a resumed run, since the earlier run's folder may be gone by then."""
    files.write_bytes(encoder_folder / FOLDER / _SPLITS, splits.astype(np.int8).tobytes())


def load_splits(encoder_folder: Location | None) -> np.ndarray | None:
    if encoder_folder is None or not files.exists(path := encoder_folder / FOLDER / _SPLITS):
        return None
    return np.frombuffer(files.read_bytes(path), np.int8)


@dataclass(frozen=True)
class Record:
    """The file of one run's row hashes, and the columns that they cover."""

    file: Location
    columns: Columns
    whole: bool = True  # false for a streamed run, which records only its sample


@dataclass(frozen=True)
class RowHistory:
    """The records of a run and of the earlier runs that it descends from."""

    records: Sequence[Record] = ()

    @staticmethod
    def load(encoder_folder: Location | None) -> RowHistory:
        """Reads a run's history. A run that kept none gives an empty one."""
        if encoder_folder is None or not files.exists(index := encoder_folder / FOLDER / _INDEX):
            return RowHistory()
        try:
            saved = json.loads(files.read_bytes(index))
            if saved["version"] != _VERSION:
                raise ValueError(f"its version is {saved['version']!r}, and this release reads {_VERSION}")
            if not all(re.fullmatch(r"rows-\d+", each["file"]) for each in saved["records"]):
                raise ValueError("it names a file that is not one of its own")
            return RowHistory(
                [
                    Record(index.parent / each["file"], dict(each["columns"]), each["whole"])
                    for each in saved["records"]
                ]
            )
        except (ValueError, LookupError, TypeError) as error:
            raise DataError.at(index, f"cannot be read: {error}") from None

    def save(self, encoder_folder: Location) -> None:
        folder, entries = encoder_folder / FOLDER, []
        for number, record in enumerate(self.records):
            if record.file != (target := folder / f"rows-{number}"):
                copy_file(record.file, target)
            entries.append({"file": f"rows-{number}", "columns": record.columns, "whole": record.whole})
        files.write_bytes(folder / _INDEX, json.dumps({"version": _VERSION, "records": entries}).encode())

    @property
    def columns(self) -> list[str]:
        """The names of the columns that the earlier runs' row hashes cover, each once."""
        return [*dict.fromkeys(column for record in self.records for column in record.columns)]

    def find(self, blocks: Iterable[CellBlock], num_rows: int, report: Report) -> HistoryMatch:
        """Finds the split that earlier runs gave each row of `blocks`, which it iterates several times."""
        splits, kept, partly = np.full(num_rows, NEW, np.int8), [], False
        hashed: dict[str, np.ndarray | None] = {}
        for record in self.records:
            if (key := json.dumps(record.columns, sort_keys=True)) not in hashed:
                hashed[key] = _all_hashes(blocks, record.columns, report)
            if (hashes := hashed[key]) is None:
                kept.append(record)
                continue
            earlier = np.sort(np.frombuffer(files.read_bytes(record.file), "<u8"))
            found = _recorded_splits(hashes, earlier, record.whole)
            np.minimum(splits, found, out=splits)
            matched = int((found != NEW).sum())
            partly |= matched > 0 and not record.whole
            if matched < len(earlier):
                kept.append(record)
        return HistoryMatch(splits, RowHistory(kept), partly)


@dataclass(frozen=True)
class HistoryMatch:
    """The result of `RowHistory.find`."""

    splits: np.ndarray  # [rows] each row's split in the earlier runs, or NEW
    rest: RowHistory  # the records that hold rows besides these
    partly: bool  # some rows are in the sample of a streamed run, so others may have been trained on too


def _all_hashes(blocks: Iterable[CellBlock], columns: Columns, report: Report) -> np.ndarray | None:
    """Returns every row's hash. If one of `columns` is missing or unreadable, reports it and returns None."""
    parts = []
    for block in blocks:
        try:
            parts.append(row_hashes(block, columns))
        except (KeyError, DataError) as error:
            cause = f"it has no column {quoted_value(error.args[0])}" if type(error) is KeyError else error
            report(
                f"{block.file.path} cannot be compared with an earlier run's rows, and counts as new: {cause}"
            )
            return None
    return np.concatenate(parts)


def _recorded_splits(hashes: np.ndarray, record: np.ndarray, is_whole: bool) -> np.ndarray:
    """Returns the split that the sorted `record` gives each of the row `hashes`, or NEW.

    A recorded row matches only once, and all rows are NEW if chance explains the matches. `is_whole` is false
    if the record holds only a sample of its run.
    """
    splits, order = np.full(len(hashes), NEW, np.int8), np.argsort(hashes, kind="stable")
    ordered, contents = hashes[order], record & ~_SPLIT_BITS
    positions = contents.searchsorted(ordered) + np.arange(len(ordered)) - ordered.searchsorted(ordered)
    equal = positions < len(contents)
    equal[equal] = contents[positions[equal]] == ordered[equal]
    if _overlap_exceeds_chance(contents, positions[equal], len(hashes), is_whole):
        splits[order[equal]] = record[positions[equal]] & _SPLIT_BITS
    return splits


def _overlap_exceeds_chance(
    recorded: np.ndarray, matched: np.ndarray, num_new_rows: int, is_whole: bool
) -> bool:
    """Returns whether more of the `recorded` hashes recur in the new rows than chance explains.

    `matched` indexes those that recur. Logs with few distinct values have equal rows on different days. Those
    are new events, and keeping them out of the test would bias it. The Good-Turing estimate says how many of
    the hashes that were recorded once would recur by chance.
    """
    if len(matched) == len(recorded):
        return True
    _, counts = np.unique(recorded, return_counts=True)
    once, twice = int((counts == 1).sum()), int((counts == 2).sum())
    twice += not is_whole  # a small sample may show no repeat though the data has many
    ratio = num_new_rows / len(recorded)
    expected = -once * math.expm1(-2 * twice * ratio / max(once, 1))
    observed = int((np.repeat(counts, counts)[matched] == 1).sum())
    return observed > expected + 3 * math.sqrt(expected * (1 + 2 * ratio))


def split_given_history(
    history: RowHistory, staged: StagedFiles, config: DataConfig, seed: int, report: Report
) -> tuple[np.ndarray | None, RowHistory]:
    """Splits the `staged` rows so that no row that an earlier run trained on is held out.

    Returns (each row's split, or None if all rows are new; `history` without the records whose rows are all
    in `staged`). Raises `DataError` if no row can safely be tested on.
    """
    if not history.records:
        report("the run of init_from has no record of its rows, and its data is gone: all rows count as new")
    found = history.find(staged, staged.rows, report)
    if not (known := found.splits != NEW).any():
        return None, found.rest
    splits = np.concatenate([each for _, each in Splitter(staged, config, seed)])
    tested = bool((splits == TEST).any())
    if found.partly and tested:
        raise DataError(
            f"{config.path} holds rows that the streamed run of init_from has trained on, and only its "
            f"sample is on record; set data.stream=true, or {_ADVICE}"
        )
    # A time split moves on, and trains on yesterday's test rows. A random one keeps them as test rows.
    kept = np.isin(found.splits, [TRAIN] if config.time else [TRAIN, *np.unique(splits)])
    splits[kept] = found.splits[kept]
    if tested and not (splits == TEST).any():
        cause = "the run of init_from has trained on every row that could be tested on"
        raise DataError(f"{config.path}: {cause}; {_ADVICE}")
    report(f"{known.sum():,} of the rows were in an earlier run; none that it trained on is held out")
    return splits, found.rest


def untrained_test_rows(
    history: RowHistory, staged: StagedFiles, config: DataConfig, report: Report
) -> np.ndarray:
    """Returns the split of each row at `data.eval_path`: TEST, or DROPPED if it was trained on."""
    found = history.find(staged, staged.rows, report)
    trained = found.splits == TRAIN
    if trained.all() or found.partly:
        raise DataError(f"{config.eval_path}: this run or the run of init_from trains on its rows; {_ADVICE}")
    if trained.any():
        report(
            f"{config.eval_path}: not scored, having been trained on: {counted(int(trained.sum()), 'row')}"
        )
    return np.where(trained, DROPPED, TEST)
