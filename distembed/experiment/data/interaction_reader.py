"""Reads the (user, item) rows of the tasks `retrieval` and `next_item`. It gives each user and item a
*number*, an index from 0, and splits the rows. A row is *positive* if its label is 1, or if it has none.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

from distembed.experiment.config.schema import DataConfig
from distembed.experiment.data.cells import CellBlock, Cells
from distembed.experiment.data.encoder import Encoder
from distembed.experiment.data.fitting import block_labels, block_weights
from distembed.experiment.data.hashing import hash_text, mix
from distembed.experiment.data.interactions import Entities, Events, Interactions, side_file_of
from distembed.experiment.data.parsing import as_ids, is_empty
from distembed.experiment.data.splitting import DROPPED, TEST, TRAIN, VALIDATION, Splitter
from distembed.experiment.data.staging import StagedFiles
from distembed.experiment.errors import DataError, Report, counted


@dataclass(frozen=True)
class Numbering:
    """Gives each distinct value of a column a number from 0, and knows the first row of each."""

    numbers: np.ndarray  # [rows] the number of each row's value
    first_rows: np.ndarray  # [values] the first row that holds each

    @cached_property
    def in_file_order(self) -> np.ndarray:
        """The values' numbers, in the order in which their first rows occur in the files."""
        return self.first_rows.argsort()

    def first_seen_in(self, first_row: int, num_rows: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the numbers of the values whose first row is among the `num_rows` from `first_row`.

        It also returns those first rows, relative to `first_row`.
        """
        start, stop = self.first_rows.searchsorted(
            [first_row, first_row + num_rows], sorter=self.in_file_order
        )
        values = self.in_file_order[start:stop]
        return values, self.first_rows[values] - first_row


def number_values(
    parts: Sequence[Iterable[CellBlock]], column: str, positive: np.ndarray | None = None
) -> Numbering:
    """Numbers a column's distinct values from 0, in order of first occurrence in the blocks of `parts`.

    Rows in the mask `positive` count before all others. If all values are numeric, 7, 07 and 7.0 are one.
    """
    numeric = all(block.convert(column, as_ids)[1].all() for block in chain(*parts))
    hashes = []
    for block in chain(*parts):
        cells = block.columns[column]
        values = block.convert(column, as_ids)[0] if numeric else cells.values
        if (empty := is_empty(values)[cells.codes]).any():
            raise block.error(int(empty.argmax()), column, "the id is missing; fill it in or remove the row")
        hashes.append(hash_text(values)[cells.codes])
    rows = np.arange(sum(map(len, hashes))) if positive is None else np.argsort(~positive, kind="stable")
    _, firsts, positions = np.unique(np.concatenate(hashes)[rows], return_index=True, return_inverse=True)
    numbers = np.empty(len(rows), np.int32)
    numbers[rows] = firsts.argsort().argsort()[positions]
    return Numbering(numbers, rows[np.sort(firsts)])


def row_times(blocks: Iterable[CellBlock], config: DataConfig) -> np.ndarray:
    """Returns the parsed `data.time` of every row of the blocks, concatenated."""
    assert config.time is not None
    return np.concatenate([block.times(config.time) for block in blocks])


class InteractionReader:
    """Builds `Interactions` from parsed files. It keeps only a few integers per row in memory."""

    def __init__(
        self,
        staged: Sequence[StagedFiles],
        config: DataConfig,
        kind: str,
        seed: int,
        report: Report,
        needs_training_rows: bool,
    ) -> None:
        """Numbers the users and items of the rows, and assigns each row to a split.

        `staged` holds the files at `data.path`, and then any at `data.eval_path`. With `needs_training_rows`,
        it raises `DataError` if no row is left to train on.
        """
        assert config.user is not None and config.item is not None
        self._staged, self._config, self._kind = staged, config, kind
        positive = np.ones(sum(each.rows for each in staged), bool)
        if config.labels:
            positive = np.concatenate([block_labels(block, config) > 0 for block in chain(*staged)])
            count = f"{positive.sum():,} of {len(positive):,}"
            report(f"kept the {count} rows that are positive in {config.labels[0]!r}")
        self._positive, self._times = positive, np.full(len(positive), np.nan)
        self._users = number_values(staged, config.user, positive)
        self._items = number_values(staged, config.item, positive)
        if config.time is not None:
            times = row_times(staged[0], config)
            self._times[: staged[0].rows] = times.real
        if kind == "next_item":
            self._order = np.lexsort((times, self._users.numbers))  # rows of one time keep the files' order
            self._splits = self._hold_out_last()
        else:
            splits = _splits_by_block(staged[0], config, seed, report, needs_training_rows)
            splits += [np.full(each.rows, TEST) for each in staged[1:]]
            self._splits = np.concatenate(splits).astype(np.int8)
            self._order = np.lexsort((self._splits, self._users.numbers))
        self.splitter = Splitter(staged[0], config, seed, np.where(positive, self._splits, np.int8(DROPPED)))
        if needs_training_rows and not (self._splits[positive] == TRAIN).any():
            advice = "check data.label and data.positive_from"
            if positive.any() and kind == "next_item":
                advice = "each user's last rows are held out, so some user needs three or more"
            raise DataError(f"{config.path}: no row is left to train on; {advice}")

    def _hold_out_last(self) -> np.ndarray:
        """Returns each row's split: a user's last positive row is TEST, and the one before VALIDATION."""
        config, users, positive = self._config, self._users.numbers[self._order], self._positive[self._order]
        counts = np.bincount(users[positive], minlength=len(self._users.first_rows))
        later = counts.cumsum()[users] - positive.cumsum()
        held_out = [TEST] * bool(config.test_fraction) + [VALIDATION] * bool(config.validation_fraction)
        splits = np.empty(len(users), np.int8)
        splits[self._order] = np.where(
            counts[users] > 0, np.array([*held_out, TRAIN])[later.clip(max=len(held_out))], TRAIN
        )
        return splits

    def sides_of_columns(self, columns: Sequence[str]) -> dict[str, str]:
        """Maps each column that is constant per item to "item", or else per user to "user". Omits others."""
        sides = {"item": self._items} | ({"user": self._users} if self._kind == "retrieval" else {})
        assert self._config.user is not None
        of_users = self._staged[0].joined_on(self._config.user)  # even if each item's users happen to agree
        known = {
            (column, side): np.zeros(len(numbering.first_rows), np.uint64)
            for side, numbering in sides.items()
            for column in columns
            if side == "user" or column not in of_users
        }
        for first, block in _enumerate_blocks(self._staged[:1]):
            hashes = {column: _row_hashes(block.columns[column]) for column in {pair[0] for pair in known}}
            for (column, side), values in list(known.items()):
                new, rows = sides[side].first_seen_in(first, len(block))
                values[new] = hashes[column][rows]
                here = slice(first, first + len(block))
                if (values[sides[side].numbers[here]] != hashes[column])[self._positive[here]].any():
                    del known[column, side]
        return dict(reversed(known.keys()))  # the item, where both would do

    def encode(self, encoder: Encoder, staged: Sequence[StagedFiles], report: Report) -> Interactions:
        """Returns the `Interactions`, with user and item features encoded by `encoder`.

        `staged` holds the rows given to the constructor, with all the columns that `encoder` reads.
        """
        config = self._config
        assert config.user is not None and config.item is not None
        weights = np.ones(len(self._splits), np.float32)
        if config.weight is not None:
            weights = np.concatenate([block_weights(block, config) for block in chain(*self._staged)])
        rows = Events(self._users.numbers, self._items.numbers, self._times, self._splits, self._positive)
        order = self._order[self._positive[self._order]]
        own = rows.take(order)
        items = _entities(staged, config.item, self._items, encoder.side("item"))
        items, listed = _add_side_file_items(items, encoder, report)
        found = Interactions(
            users=_entities(staged, config.user, self._users, encoder.side("user")),
            items=items,
            user=own.user,
            item=own.item,
            split=own.split,
            weight=weights[order],
            time=own.time,
            candidates=np.union1d(own.item, listed).astype(np.int64),
            non_positive=rows.take(self._order[~self._positive[self._order]]),
            earlier=rows.take(order[:0]),
        )
        _report_statistics(found, config, report)
        return found


def _splits_by_block(
    staged: StagedFiles, config: DataConfig, seed: int, report: Report, must_split: bool
) -> list[np.ndarray]:
    """Returns, for each block, its rows' splits.

    Too few rows to split raise `DataError` with `must_split`, and otherwise all become training rows.
    """
    try:
        splitter = Splitter(staged, config, seed)
    except DataError:
        if must_split:
            raise
        report(f"{config.path} has too few rows to split, so none is held out")
        return [np.full(staged.rows, TRAIN)]
    return [splits for _, splits in splitter]


def _entities(staged: Sequence[StagedFiles], column: str, numbering: Numbering, encoder: Encoder) -> Entities:
    """Returns the users or items of `column` in order of number, each with the features of its first row."""
    parts = [
        Entities.of_rows(block, numbering.first_seen_in(first, len(block))[1], column, encoder)
        for first, block in _enumerate_blocks(staged)
    ]
    return Entities.join(parts).take(numbering.in_file_order.argsort())


def _add_side_file_items(items: Entities, encoder: Encoder, report: Report) -> tuple[Entities, np.ndarray]:
    """Appends the items that occur only in the items' `data.join` file.

    Returns (all items, the numbers of the items that this file lists).
    """
    column = encoder.config.item
    assert column is not None
    if (side := side_file_of(column, encoder)) is None:
        return items, np.empty(0, np.int64)
    rows = side.rows_of(items.values, ".")
    new = side.keys.take(np.setdiff1d(np.arange(len(side.keys)), rows))
    if len(new):
        report(
            f"{counted(len(new), 'item')} with no row, from data.join.{side.key}: ranked by their features"
        )
        items = Entities.join([items, Entities.from_ids(new, column, encoder.side("item"))])
    return items, np.append(np.flatnonzero(rows >= 0), np.arange(len(rows), len(items)))


def _enumerate_blocks(staged: Sequence[StagedFiles]) -> Iterator[tuple[int, CellBlock]]:
    """Yields (index of the block's first row among all rows, block)."""
    first = 0
    for block in chain(*staged):
        yield first, block
        first += len(block)


def _row_hashes(cells: Cells) -> np.ndarray:
    """Returns a uint64 hash of each row's cell. A list's hash does not depend on its order."""
    hashes = hash_text(cells.values)[cells.codes]
    if cells.lengths is None:
        return hashes
    sums = np.concatenate([np.zeros(1, np.uint64), mix(hashes).cumsum()])
    ends = np.cumsum(cells.lengths)
    return sums[ends] - sums[ends - cells.lengths]


def _report_statistics(found: Interactions, config: DataConfig, report: Report) -> None:
    """Reports the counts of users, items, cold-start users, and test rows whose item the user had before."""
    report(f"{counted(len(found.users), 'user')} and {counted(len(found.candidates), 'item')}")
    counts = np.diff(found.edges)
    if cold := int(np.count_nonzero((counts[:, TEST] > 0) & (counts[:, TRAIN] == 0))):
        report(f"{counted(cold, 'user')} with test rows but no training row: scored like the others")
    pairs, test = found.user.astype(np.int64) * len(found.items) + found.item, found.split == TEST
    if not config.repeats and (repeats := int(np.isin(pairs[test], pairs[~test]).sum())):
        report(
            f"{counted(repeats, 'test row')} with an item that the user had before: counted as missed; "
            "data.repeats=true recommends such items"
        )
