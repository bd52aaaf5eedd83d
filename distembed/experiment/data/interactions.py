"""The rows of `retrieval` and `next_item`: who had which item, and each user's and item's features."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from hashlib import sha256
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from safetensors.numpy import load_file, save_file

from distembed.experiment.config.schema import DataConfig
from distembed.experiment.data.cells import CellBlock, Cells
from distembed.experiment.data.encoded_rows import EncodedRows, concatenated_ranges
from distembed.experiment.data.encoder import Encoder
from distembed.experiment.data.fitting import block_labels, block_weights
from distembed.experiment.data.hashing import hash_text, mix, text_bytes
from distembed.experiment.data.notes import Report
from distembed.experiment.data.parsing import as_ids, is_empty
from distembed.experiment.data.splitting import DROPPED, SPLITS, TEST, TRAIN, VALIDATION, Splitter
from distembed.experiment.data.staging import StagedFiles
from distembed.experiment.errors import DataError
from distembed.planning.formatting import counted

_FEATURE_ARRAYS = "dense", "lengths", "ids"


@dataclass(frozen=True)
class Entities:
    """The users or the items, numbered in order of their first row."""

    values: pa.StringArray  # as that row spells them
    features: EncodedRows

    def __len__(self) -> int:
        return len(self.values)


@dataclass(frozen=True)
class Interactions:
    """In memory, by user. A user's rows go by split, then by time, then by their place in the files."""

    users: Entities
    items: Entities
    user: np.ndarray  # [rows] int32
    item: np.ndarray  # [rows] int32
    split: np.ndarray  # [rows] int8
    weight: np.ndarray  # [rows] float32

    @property
    def rows(self) -> dict[str, int]:
        return dict(zip(SPLITS, np.diff(self.edges).sum(0).tolist(), strict=True))

    @cached_property
    def edges(self) -> np.ndarray:
        """[users, splits + 1]: where each user's rows of each split start, and where the last end."""
        cells = self.user.astype(np.int64) * len(SPLITS) + self.split
        counts = np.bincount(cells, minlength=len(self.users) * len(SPLITS))
        ends = counts.cumsum().reshape(-1, len(SPLITS))
        return np.column_stack([ends[:, 0] - counts[:: len(SPLITS)], ends])

    @cached_property
    def training(self) -> np.ndarray:
        """The positions of the training rows."""
        return np.flatnonzero(self.split == TRAIN)

    @cached_property
    def popularity(self) -> np.ndarray:
        """[items] the number of training rows."""
        return np.bincount(self.item[self.training], minlength=len(self.items))

    @cached_property
    def trained_items(self) -> np.ndarray:
        return np.flatnonzero(self.popularity)

    def items_of(self, users: np.ndarray, first: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """These users' items in the splits from `first` up to `stop`, end to end; and how many each has."""
        starts = self.edges[users, first]
        lengths = self.edges[users, stop] - starts
        return self.item[concatenated_ranges(starts, lengths)].astype(np.int64), lengths

    def digest(self, with_test: bool) -> str:
        rows = self.split < (DROPPED if with_test else TEST)
        users, items = self.user[rows], self.item[rows]
        parts = [users, items, self.split[rows], self.weight[rows]]
        for entities, used in (self.users, users), (self.items, items):
            features = entities.features.take(np.unique(used))
            parts += [features.dense.view(np.uint32) >> 8, features.lengths, features.ids]  # as StoredSplit's
        return sha256(b"".join(part.tobytes() for part in parts)).hexdigest()

    def save(self, path: Path) -> None:
        arrays = {each.name: getattr(self, each.name) for each in fields(self)[2:]}
        for side, entities in ("users", self.users), ("items", self.items):
            text, arrays[f"{side}.offsets"] = text_bytes(entities.values)
            arrays[f"{side}.text"] = np.frombuffer(text, np.uint8)
            arrays |= {f"{side}.{name}": getattr(entities.features, name) for name in _FEATURE_ARRAYS}
        save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, path)

    @staticmethod
    def load(path: Path) -> Interactions:
        arrays, sides = load_file(path), []
        for side in "users", "items":
            offsets, text = arrays.pop(f"{side}.offsets").astype(np.int32), arrays.pop(f"{side}.text")
            values = pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(text))
            dense, lengths, ids = (arrays.pop(f"{side}.{name}") for name in _FEATURE_ARRAYS)
            sides.append(
                Entities(values, EncodedRows(dense, np.zeros(len(values), np.float32), lengths, ids))
            )
        return Interactions(sides[0], sides[1], **arrays)


class Numbering(NamedTuple):
    """A column's values as numbers from 0, in order of their first row."""

    numbers: np.ndarray  # [rows] -1 for a row that is not kept
    first_rows: np.ndarray  # [values]


def number_values(blocks: Sequence[StagedFiles], column: str, kept: np.ndarray | None = None) -> Numbering:
    """If all values are numbers, then 7, 07 and 7.0 are one."""
    numeric = all(block.convert(column, as_ids)[1].all() for block in chain(*blocks))
    parts = []
    for block in chain(*blocks):
        cells = block.columns[column]
        values = block.convert(column, as_ids)[0] if numeric else cells.values
        if (empty := is_empty(values)[cells.codes]).any():
            raise block.error(int(empty.argmax()), column, "the id is missing; fill it in or remove the row")
        parts.append(hash_text(values)[cells.codes])
    hashes = np.concatenate(parts)
    rows = np.arange(len(hashes)) if kept is None else np.flatnonzero(kept)
    _, firsts, places = np.unique(hashes[rows], return_index=True, return_inverse=True)
    numbers = np.full(len(hashes), -1, np.int32)
    numbers[rows] = firsts.argsort().argsort()[places]
    return Numbering(numbers, rows[np.sort(firsts)])


def by_user_and_time(staged: StagedFiles, time: str, users: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`rows` in that order. Rows of one time keep the order of the files."""
    moments = np.concatenate([block.times(time) for block in staged])
    return rows[np.lexsort((moments[rows], users[rows]))]


class InteractionReader:
    """Numbers the users and items of staged files, and splits the rows. It holds a few numbers a row."""

    def __init__(
        self, staged: Sequence[StagedFiles], config: DataConfig, kind: str, seed: int, report: Report
    ) -> None:
        """`staged` holds the files at `data.path`, and then any at `data.eval_path`."""
        assert config.user is not None and config.item is not None
        self._staged, self._config, self._kind = staged, config, kind
        kept = np.ones(sum(each.rows for each in staged), bool)
        if config.labels:
            kept = np.concatenate([block_labels(block, config) > 0 for block in chain(*staged)])
            report(f"kept the {kept.sum():,} of {len(kept):,} rows that are positive in {config.labels[0]!r}")
        self._users = number_values(staged, config.user, kept)
        self._items = number_values(staged, config.item, kept)
        if kind == "next_item":
            self._order, self._splits = self._hold_out_last(np.flatnonzero(kept))
        else:
            splits = [splits for _, splits in Splitter(staged[0], config, seed)]
            splits += [np.full(each.rows, TEST) for each in staged[1:]]
            self._splits = np.where(kept, np.concatenate(splits), DROPPED).astype(np.int8)
            self._order = np.lexsort((self._splits, self._users.numbers))[np.count_nonzero(~kept) :]
        if not (self._splits == TRAIN).any():
            advice = "check data.label and data.positive_from"
            if kept.any() and kind == "next_item":
                advice = "each user's last rows are held out, so some user needs three or more"
            raise DataError(f"{config.path}: no row is left to train on; {advice}")
        self.splitter = Splitter(staged[0], config, seed, self._splits)

    def _hold_out_last(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows by user and time, and every row's split."""
        assert self._config.time is not None
        users = self._users.numbers
        order, counts = (
            by_user_and_time(self._staged[0], self._config.time, users, rows),
            np.bincount(users[rows]),
        )
        later_rows = np.repeat(counts.cumsum(), counts) - 1 - np.arange(len(rows))
        before_last = VALIDATION if self._config.validation_fraction else TRAIN
        splits = np.full(len(users), DROPPED, np.int8)
        splits[order] = np.array([TEST, before_last, TRAIN])[later_rows.clip(max=2)]
        return order, splits

    def describing(self, columns: Sequence[str]) -> dict[str, str]:
        """Each of `columns` that has one value for an item or for a user, and which of the two it is."""
        sides = {"item": self._items} | ({"user": self._users} if self._kind == "retrieval" else {})
        assert self._config.user is not None
        of_users = self._staged[0].joined_on(self._config.user)  # even if each item's users happen to agree
        known = {
            (column, side): np.zeros(len(numbering.first_rows), np.uint64)
            for side, numbering in sides.items()
            for column in columns
            if side == "user" or column not in of_users
        }
        for first, block in _numbered(self._staged[:1]):
            hashes = {column: _row_hashes(block.columns[column]) for column in {pair[0] for pair in known}}
            for (column, side), values in list(known.items()):
                numbers, first_rows = sides[side]
                new, rows = _first_rows_in(first_rows, first, len(block))
                values[new] = hashes[column][rows]
                owners = numbers[first : first + len(block)]
                if (values[owners] != hashes[column])[owners >= 0].any():
                    del known[column, side]
        return dict(reversed(known.keys()))  # the item, where both would do

    def encode(self, encoder: Encoder, staged: Sequence[StagedFiles], report: Report) -> Interactions:
        """`staged` holds the same rows as before, with all the columns that `encoder` reads."""
        config, order = self._config, self._order
        assert config.user is not None and config.item is not None
        weights = np.ones(len(self._splits), np.float32)
        if config.weight is not None:
            weights = np.concatenate([block_weights(block, config) for block in chain(*self._staged)])
        found = Interactions(
            _entities(staged, config.user, self._users, encoder.side("user")),
            _entities(staged, config.item, self._items, encoder.side("item")),
            self._users.numbers[order],
            self._items.numbers[order],
            self._splits[order],
            weights[order],
        )
        _report_hard_cases(found, report)
        return found


def _entities(staged: Sequence[StagedFiles], column: str, numbering: Numbering, encoder: Encoder) -> Entities:
    values, features = [], []
    for first, block in _numbered(staged):
        _, rows = _first_rows_in(numbering.first_rows, first, len(block))
        values.append(block.columns[column].take(rows).to_text())
        features.append(encoder.encode_unlabelled(block).take(rows))
    return Entities(pa.concat_arrays(values), EncodedRows.join(features))


def _numbered(staged: Sequence[StagedFiles]) -> Iterator[tuple[int, CellBlock]]:
    """Each block, after the number of its first row."""
    first = 0
    for block in chain(*staged):
        yield first, block
        first += len(block)


def _first_rows_in(first_rows: np.ndarray, first: int, count: int) -> tuple[slice, np.ndarray]:
    """The values that first appear among `count` rows from `first` on, and where among those."""
    new = slice(*np.searchsorted(first_rows, [first, first + count]))
    return new, first_rows[new] - first


def _row_hashes(cells: Cells) -> np.ndarray:
    hashes = hash_text(cells.values)[cells.codes]
    if cells.lengths is None:
        return hashes
    sums = np.concatenate([np.zeros(1, np.uint64), mix(hashes).cumsum()])
    ends = np.cumsum(cells.lengths)
    return sums[ends] - sums[ends - cells.lengths]


def _report_hard_cases(found: Interactions, report: Report) -> None:
    report(f"{counted(len(found.users), 'user')} and {counted(len(found.items), 'item')}")
    counts = np.diff(found.edges)
    if cold := int(np.count_nonzero((counts[:, TEST] > 0) & (counts[:, TRAIN] == 0))):
        report(f"{counted(cold, 'user')} with test rows but no training row: scored like the others")
    pairs, test = found.user.astype(np.int64) * len(found.items) + found.item, found.split == TEST
    if repeats := int(np.isin(pairs[test], pairs[~test]).sum()):
        report(f"{counted(repeats, 'test row')} with an item that the user had before: counted as missed")
