"""Assigns the rows of streamed Parquet files to the *splits* TRAIN, VALIDATION and TEST.

Whole row groups are held out, so that scoring them reads nothing else. Data with few rows or few row groups
is split row by row instead, exactly as prepared data is.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from itertools import chain

import numpy as np

from distembed import files
from distembed.experiment.config.schema import DataConfig
from distembed.experiment.data.hashing import permutation
from distembed.experiment.data.splitting import SPLITS, TEST, TRAIN, VALIDATION, random_splits, split_sizes
from distembed.experiment.data.streaming.parquet_files import Footer, WatchedFile
from distembed.experiment.errors import DataError
from distembed.files import Location

FEW_ROWS, FEW_GROUPS = 1 << 18, 10
_FILE, _VERSION = "splits.json", 1  # in the run's encoder folder


@dataclass(frozen=True)
class FileSplit:
    """How one file's rows are split. A run saves these, and later runs keep them for the same file."""

    counts: Sequence[Sequence[int]]  # [row groups, splits] numbers of rows
    # For a split by rows: the seed, the three splits' sizes, and the position of the file's first row.
    drawn: Sequence[int] | None = None
    trained: Sequence[int] = ()  # held-out splits whose rows a later run has trained on

    def current_splits(self) -> np.ndarray:
        """Returns the split that each original split's rows are in now: TRAIN once a run trained on them."""
        return np.array([TRAIN if split in self.trained else split for split in range(len(SPLITS))], np.int8)


@dataclass(frozen=True)
class RowGroup:
    """One row group of a streamed file, and how its rows are split."""

    file: WatchedFile
    index: int  # in the file
    first_row: int  # in the file
    number: int  # among the run's row groups
    counts: tuple[int, ...]  # by split
    split: FileSplit

    @property
    def rows(self) -> int:
        return sum(self.counts)

    @property
    def is_mixed(self) -> bool:
        """Whether the group's rows belong to more than one split."""
        return max(self.counts) < self.rows

    def splits(self, start: int, stop: int) -> np.ndarray:
        """Returns the split of each of the group's rows from `start` to `stop`."""
        if not self.is_mixed:
            return np.full(stop - start, np.argmax(self.counts), np.int8)
        assert self.split.drawn is not None
        seed, *sizes, first = self.split.drawn
        first += self.first_row
        return self.split.current_splits()[_draw_row_splits(tuple(sizes), seed)[first + start : first + stop]]


@lru_cache(maxsize=8)
def _draw_row_splits(sizes: tuple[int, int, int], seed: int) -> np.ndarray:
    """Returns a random split for each row, `[sum(sizes)]`, with `sizes` rows in the three splits."""
    return np.concatenate(list(random_splits(sizes, seed)))


def file_keys(footers: Sequence[Footer]) -> list[str]:
    """Returns a key for each file, which depends on its contents and not on its path."""
    seen: Counter[str] = Counter()
    keys = []
    for footer in footers:
        keys.append(f"{footer.digest}-{seen[footer.digest]}")
        seen[footer.digest] += 1
    return keys


def split_files(
    footers: Sequence[Footer], known: Mapping[str, FileSplit], config: DataConfig, seed: int
) -> dict[str, FileSplit]:
    """Returns each file's `FileSplit`, by its key from `file_keys`.

    Files in `known`, from an earlier run, keep theirs. The fractions apply to the new files alone.
    """
    by_key = dict(zip(file_keys(footers), footers, strict=True))
    absent = {TEST} if config.eval_path or not config.test_fraction else set()
    absent |= set() if config.validation_fraction else {VALIDATION}
    splits = {
        key: replace(known[key], trained=sorted({*known[key].trained, *absent}))
        for key in by_key & known.keys()
    }
    new = {key: footer.group_rows for key, footer in by_key.items() if key not in known}
    rows = np.array([*chain(*new.values())], np.int64)
    sizes = (
        (int(rows.sum()), 0, 0)
        if splits and rows.sum() < len(SPLITS)
        else split_sizes(config, int(rows.sum()))
    )
    by_rows = any(sizes[1:]) and (rows.sum() <= FEW_ROWS or np.count_nonzero(rows) < FEW_GROUPS)
    starts = np.append(0, np.cumsum(rows))
    if by_rows:
        drawn = _draw_row_splits(sizes, seed)
        counts = np.array(
            [np.bincount(part, minlength=len(SPLITS)) for part in np.split(drawn, starts[1:-1])]
        )
    else:
        counts = np.eye(len(SPLITS), dtype=np.int64)[_group_splits(rows, sizes, seed)] * rows[:, None]
    first = 0
    for key, groups in new.items():
        how = [seed, *sizes, int(starts[first])] if by_rows else None
        splits[key] = FileSplit(counts[first : first + len(groups)].tolist(), how)
        first += len(groups)
    return {key: splits[key] for key in by_key}


def _group_splits(group_sizes: np.ndarray, sizes: tuple[int, int, int], seed: int) -> np.ndarray:
    """Returns a split for each row group, chosen at random so that the splits are near their `sizes`."""
    splits, order = np.full(len(group_sizes), TRAIN), permutation(len(group_sizes), seed)
    for split in TEST, VALIDATION:
        free, left = order[(splits[order] == TRAIN) & (group_sizes[order] > 0)][:-1], sizes[split]
        for group, size in zip(free.tolist(), group_sizes[free].tolist(), strict=True):
            if size < 2 * left:
                splits[group], left = split, left - size
        if sizes[split] and left == sizes[split]:
            splits[free[group_sizes[free].argmin()]] = split
    return splits


def held_out_file(footer: Footer) -> FileSplit:
    """Returns the split of a file at `data.eval_path`: all its rows are test rows."""
    return FileSplit([[0, 0, rows] for rows in footer.group_rows])


def row_groups(footers: Sequence[Footer], splits: Sequence[FileSplit]) -> list[RowGroup]:
    """Lists the row groups of all the files, each with its number of rows in each split."""
    groups: list[RowGroup] = []
    for footer, split in zip(footers, splits, strict=True):
        file, first, renamed = WatchedFile(footer), 0, split.current_splits().tolist()
        if tuple(map(sum, split.counts)) != footer.group_rows:
            raise DataError.at(file.path, f"its rows are not those that the run's {_FILE} describes")
        for index, drawn in enumerate(split.counts):
            counts = [0] * len(SPLITS)
            for now, count in zip(renamed, drawn, strict=True):
                counts[now] += count
            groups.append(RowGroup(file, index, first, len(groups), tuple(counts), split))
            first += sum(counts)
    return groups


def save_splits(splits: Mapping[str, FileSplit], encoder_folder: Location) -> None:
    saved = {"version": _VERSION, "files": {key: asdict(split) for key, split in splits.items()}}
    files.write_bytes(encoder_folder / _FILE, json.dumps(saved).encode())


def load_splits(encoder_folder: Location | None) -> dict[str, FileSplit]:
    if encoder_folder is None or not files.exists(path := encoder_folder / _FILE):
        return {}
    try:
        saved = json.loads(files.read_bytes(path))
        if saved["version"] != _VERSION:
            raise ValueError(f"its version is {saved['version']!r}, and this release reads {_VERSION}")
        return {key: FileSplit(**split) for key, split in saved["files"].items()}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DataError.at(path, f"cannot be read: {error}") from None
