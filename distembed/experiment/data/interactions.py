"""The (user, item) rows of the ranking tasks, `retrieval` and `next_item`. Users and items are referred to by
*number*, an index from 0. A row is *positive* if its label is 1, or if there is no label. Splits are ordered
TRAIN < VALIDATION < TEST. *Earlier runs* are those that this run descends from through `init_from`.

A run keeps them in one safetensors file, whose layout docs/reference/formats.md gives.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from hashlib import sha256
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from distembed.experiment.data.cells import CellBlock, Cells, DataFile
from distembed.experiment.data.encoded_rows import EncodedRows, concatenated_ranges
from distembed.experiment.data.encoder import Encoder
from distembed.experiment.data.hashing import hash_text, mix
from distembed.experiment.data.parsing import as_ids
from distembed.experiment.data.side_files import SideFile, with_side_columns
from distembed.experiment.data.splitting import DROPPED, SPLITS, TEST, TRAIN
from distembed.experiment.errors import DataError

_FEATURE_ARRAYS = "dense", "lengths", "ids"
VERSION = 1
AFTER_ALL_ROWS = len(SPLITS)  # as a `split` argument: all of a user's rows count as seen
_OWN_ROWS = "user", "item", "split", "weight", "time"

ItemsByUser = tuple[np.ndarray, np.ndarray]  # the users' concatenated items, and each user's count


@dataclass(frozen=True)
class Entities:
    """The users or the items of a ranking task, with ids and features. An entity's number is its index."""

    values: pa.StringArray  # the ids, as the files first spell them
    cells: Mapping[str, pa.Array]  # the features as text or lists of text, for a later encoder
    features: EncodedRows

    def __len__(self) -> int:
        return len(self.values)

    def numbers_of(self, values: pa.StringArray) -> np.ndarray:
        """Returns each id's number, or -1. If all known ids are numbers, 7, 07 and 7.0 are one id."""
        numeric, hashes, numbers = self._hash_index
        wanted = hash_text(as_ids(values, ".")[0] if numeric else values)
        positions = hashes[:-1].searchsorted(wanted)
        return np.where(hashes[positions] == wanted, numbers[positions], -1)

    @cached_property
    def _hash_index(self) -> tuple[bool, np.ndarray, np.ndarray]:
        """(whether all ids are numeric, their sorted hashes, each hash's entity number).

        Both arrays end with a sentinel.
        """
        # Text nearly always shows in a few values, and is slow to rule out in all.
        plain, numeric = as_ids(self.values[:64], ".")
        if numeric.all():
            plain, numeric = as_ids(self.values, ".")
        hashes = hash_text(plain if numeric.all() else self.values)
        order = hashes.argsort(kind="stable")
        return bool(numeric.all()), np.append(hashes[order], np.uint64(0)), np.append(order, -1)

    def take(self, numbers: np.ndarray) -> Entities:
        cells = {name: column.take(numbers) for name, column in self.cells.items()}
        return Entities(self.values.take(numbers), cells, self.features.take(numbers))

    @staticmethod
    def join(parts: Sequence[Entities]) -> Entities:
        """Concatenates the entities of `parts`."""
        parts = [part for part in parts if len(part)] or parts[:1]
        return Entities(
            pa.concat_arrays([part.values for part in parts]),
            {name: _concatenated([part.cells[name] for part in parts]) for name in parts[0].cells},
            EncodedRows.join([part.features for part in parts]),
        )

    @staticmethod
    def of_rows(block: CellBlock, rows: np.ndarray, column: str, encoder: Encoder) -> Entities:
        """Returns an entity for each of a block's `rows`, with its id from `column` and its features.

        `encoder` encodes only the user's features or only the item's: see `Encoder.side`.
        """
        numeric = {*encoder.dense, *(feature.column for feature in encoder.features if feature.numeric)}
        cells = {}
        for name in encoder.columns:
            own = block.columns[name]
            if name in numeric and block.decimal_marks[name] == ",":  # stored numbers have a decimal point
                own = Cells(as_ids(own.values, ",")[0], own.codes, own.lengths)
            cells[name] = own.take(rows).to_text()
        values = block.columns[column].take(rows).to_text()
        return Entities(values, cells, encoder.encode_unlabelled(block).take(rows))

    @staticmethod
    def from_ids(
        values: pa.StringArray, column: str, encoder: Encoder, cells: Mapping[str, pa.Array] | None = None
    ) -> Entities:
        """Builds entities for the ids `values` of `column`, which have no row in the data files.

        A feature comes from `cells`, or else from a `data.join` file, or else is empty.
        """
        given = {name: Cells.of(each) for name, each in {column: values, **(cells or {})}.items()}
        rows = np.arange(len(values))
        block = CellBlock(DataFile(Path(column), unit="row"), rows + 1, given, dict.fromkeys(given, "."))
        block = with_side_columns(
            block, encoder.columns, encoder.side_files, encoder.movies, encoder.reading_config
        )
        lists = {feature.column for feature in encoder.features if feature.multi_hot}
        for name in {*encoder.columns} - {*block.columns}:
            empty = pa.nulls(len(values), pa.list_(pa.string()) if name in lists else pa.string())
            block.columns[name], block.decimal_marks[name] = Cells.of(empty), "."
        return replace(Entities.of_rows(block, rows, column, encoder), values=values)

    def with_others(self, others: Entities, column: str, encoder: Encoder) -> tuple[Entities, np.ndarray]:
        """Returns (these entities followed by the new ones among `others`, the number of each of `others`).

        New ones are encoded by `encoder`, with features from its `data.join` file if that lists them.
        """
        numbers, found = np.full(len(others), -1), others.numbers_of(self.values)
        numbers[found[found >= 0]] = np.flatnonzero(found >= 0)
        missing, side = np.flatnonzero(numbers < 0), side_file_of(column, encoder)
        listed = np.zeros(len(missing), bool)
        if side is not None:
            listed = side.rows_of(others.values.take(missing), ".") >= 0
        parts = [self]
        for some, table in (missing[listed], side), (missing[~listed], None):
            if len(some):
                numbers[some] = sum(map(len, parts)) + np.arange(len(some))
                names = [name for name in others.cells if not (table and table.column_for(name))]
                cells = {name: others.cells[name].take(some) for name in names}
                parts.append(Entities.from_ids(others.values.take(some), column, encoder, cells))
        return Entities.join(parts), numbers

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the ids, cells and encoded features as named arrays, which `from_arrays` reads back."""
        file = pa.BufferOutputStream()
        pq.write_table(pa.table([self.values, *self.cells.values()], ["", *self.cells]), file)
        arrays = {name: getattr(self.features, name) for name in _FEATURE_ARRAYS}
        return arrays | {"parquet": np.frombuffer(file.getvalue(), np.uint8)}

    @staticmethod
    def from_arrays(arrays: Mapping[str, np.ndarray]) -> Entities:
        table = pq.ParquetFile(pa.BufferReader(pa.py_buffer(arrays["parquet"]))).read(use_threads=False)
        values, *cells = (column.combine_chunks() for column in table.columns)
        dense, lengths, ids = (arrays[name] for name in _FEATURE_ARRAYS)
        features = EncodedRows(dense, np.zeros(len(values), np.float32), lengths, ids)
        return Entities(values, dict(zip(table.column_names[1:], cells, strict=True)), features)


def side_file_of(column: str, encoder: Encoder) -> SideFile | None:
    """Returns the encoder's `data.join` file whose key is `column`, or None."""
    return next((side for side in encoder.side_files if side.has_key(column)), None)


def _concatenated(parts: Sequence[pa.Array]) -> pa.Array:
    """Concatenates parts of a column, which may hold lists in one file and single values in another."""
    if len({part.type for part in parts}) > 1:
        parts = [
            pa.LargeListArray.from_arrays(np.arange(len(part) + 1), part)
            if part.type == pa.string()
            else part.cast(pa.large_list(pa.string()))
            for part in parts
        ]
    return pa.concat_arrays(parts)


@dataclass(frozen=True)
class Events:
    """Rows of an interaction log, sorted by user."""

    user: np.ndarray  # [rows] int32
    item: np.ndarray  # [rows] int32
    time: np.ndarray  # [rows] float64; NaN where the file has no times
    split: np.ndarray  # [rows] int8
    positive: np.ndarray  # [rows] bool

    def __len__(self) -> int:
        return len(self.user)

    def take(self, rows: np.ndarray) -> Events:
        return Events(*(array[rows] for array in vars(self).values()))

    def merged(self, *others: Events) -> Events:
        """Concatenates logs and sorts the rows by user. Among a user's rows, those of `self` come first."""
        arrays = zip(*(vars(each).values() for each in (self, *others)), strict=True)
        joined = Events(*map(np.concatenate, arrays))
        return joined.take(joined.user.argsort(kind="stable"))

    def of_users(self, users: np.ndarray, before: int = AFTER_ALL_ROWS) -> Events:
        """Returns the rows of `users` whose split is below `before`, with `user` as an index into `users`."""
        users = users.astype(self.user.dtype)  # or else NumPy would convert the whole log to search it
        starts = self.user.searchsorted(users)
        counts = self.user.searchsorted(users, "right") - starts
        found = self.take(concatenated_ranges(starts, counts))
        found = replace(found, user=np.repeat(np.arange(len(users), dtype=np.int32), counts))
        return found.take(found.split < before)

    def occur_in(self, other: Events) -> np.ndarray:
        """Returns a mask of the rows that `other` has too: the same user, item, label and, if known, time."""
        if not len(self) or not len(other):
            return np.zeros(len(self), bool)
        ours, theirs = ((each.pairs * 2 + each.positive).view(np.uint64) for each in (self, other))
        timed = mix(ours) + self.time.view(np.uint64), mix(theirs) + other.time.view(np.uint64)
        found, untimed = np.isin(*timed), np.isnan(self.time)
        found[untimed] |= np.isin(ours[untimed], theirs)
        return found | np.isin(ours, theirs[np.isnan(other.time)])

    @property
    def pairs(self) -> np.ndarray:
        """Each row's user and item, packed into one int64."""
        return (self.user.astype(np.int64) << 31) + self.item

    def items_by_user(self, num_users: int) -> ItemsByUser:
        """Returns (each row's item, each user's number of rows `[num_users]`)."""
        return self.item.astype(np.int64), np.bincount(self.user, minlength=num_users)


@dataclass(frozen=True)
class Interactions:
    """All users, items and rows of a ranking run, in memory.

    Users and items that have a positive row in the run's own files are numbered first.
    """

    users: Entities
    items: Entities
    # The run's own positive rows, which it trains and scores on. They are sorted by user, then by split,
    # then for `next_item` by time, and then by their place in the files.
    user: np.ndarray  # [rows] int32
    item: np.ndarray  # [rows] int32
    split: np.ndarray  # [rows] int8
    weight: np.ndarray  # [rows] float32
    time: np.ndarray  # [rows] float64
    candidates: np.ndarray  # the items to rank, ascending: all but those that only have non-positive rows
    non_positive: Events  # the other rows of the run's own files
    earlier: Events  # the rows of the runs that this one grew from; the split is TRAIN if one trained on it

    @property
    def rows(self) -> dict[str, int]:
        """The number of rows in each split."""
        return dict(zip(SPLITS, np.diff(self.edges).sum(0).tolist(), strict=True))

    @cached_property
    def edges(self) -> np.ndarray:
        """Offsets, `[users, splits + 1]`: split `s` of user `u` is rows `edges[u, s]:edges[u, s + 1]`."""
        cells = self.user.astype(np.int64) * len(SPLITS) + self.split
        counts = np.bincount(cells, minlength=len(self.users) * len(SPLITS))
        ends = counts.cumsum().reshape(-1, len(SPLITS))
        return np.column_stack([ends[:, 0] - counts[:: len(SPLITS)], ends])

    @cached_property
    def training(self) -> np.ndarray:
        """The indices of the training rows."""
        return np.flatnonzero(self.split == TRAIN)

    @cached_property
    def popularity(self) -> np.ndarray:
        """The number of training rows of each item."""
        return np.bincount(self.item[self.training], minlength=len(self.items))

    @cached_property
    def trained_items(self) -> np.ndarray:
        """The numbers of the items that have a training row."""
        return np.flatnonzero(self.popularity)

    def items_of(self, users: np.ndarray, first: int, stop: int) -> ItemsByUser:
        """Returns (items, count per user) of this run's positive rows in splits `first` to `stop - 1`."""
        starts = self.edges[users, first]
        lengths = self.edges[users, stop] - starts
        return self.item[concatenated_ranges(starts, lengths)].astype(np.int64), lengths

    def histories(self, users: np.ndarray, split: int) -> ItemsByUser:
        """Returns (items, count per user) of the positive rows before `split`, in order of time.

        Rows of earlier runs are included.
        """
        rows = self._rows_before(users, split)
        rows = rows.take(rows.positive)
        return rows.take(np.lexsort((rows.time, rows.user))).items_by_user(len(users))

    def excluded(self, users: np.ndarray, split: int, repeats: bool) -> ItemsByUser:
        """Returns (items, count per user) not to recommend: those in the user's rows before `split`.

        With `repeats`, an item that the user has a positive row for may be recommended again.
        """
        rows = self._rows_before(users, split)
        if repeats:
            rows = rows.take(~np.isin(rows.pairs, rows.pairs[rows.positive]))
        return rows.items_by_user(len(users))

    def _rows_before(self, users: np.ndarray, split: int) -> Events:
        """Returns all rows of these users before `split`, including those of earlier runs."""
        own = (each.of_users(users, split) for each in (self._positive, self.non_positive))
        return self._only_earlier.of_users(users).merged(*own)

    @cached_property
    def _positive(self) -> Events:
        """This run's own positive rows, as `Events`."""
        return Events(self.user, self.item, self.time, self.split, np.ones(len(self.user), bool))

    @cached_property
    def _only_earlier(self) -> Events:
        """The earlier runs' rows, without those that are also in this run's files."""
        again = self.earlier.occur_in(self._positive) | self.earlier.occur_in(self.non_positive)
        return self.earlier.take(~again)

    def all_rows(self) -> Events:
        """Returns the rows of this run and all earlier ones, to become the next run's `earlier`."""
        trained = self._positive.occur_in(self.earlier.take(self.earlier.split == TRAIN))
        own = replace(self._positive, split=np.where(trained, TRAIN, self.split).astype(np.int8))
        others = replace(self.non_positive, split=np.full_like(self.non_positive.split, TEST))
        return self._only_earlier.merged(own, others)

    def with_earlier_run(self, before: Interactions, rows: Events, encoder: Encoder) -> Interactions:
        """Returns a copy that adds the users and items of the run `before`, and has `rows` as `earlier`.

        Held-out rows that an earlier run trained on are dropped, since they would flatter the metrics.
        """
        config = encoder.config
        assert config.user is not None and config.item is not None
        users, user_numbers = self.users.with_others(before.users, config.user, encoder.side("user"))
        # An item that only a side file lists today comes last, so that it keeps what earlier rows said of it.
        with_rows = 1 + max(self.item.max(initial=-1), self.non_positive.item.max(initial=-1))
        items, only_listed = map(self.items.take, np.split(np.arange(len(self.items)), [with_rows]))
        items, item_numbers = items.with_others(before.items, config.item, encoder.side("item"))
        items, listed = items.with_others(only_listed, config.item, encoder.side("item"))
        numbers = user_numbers[rows.user].astype(np.int32), item_numbers[rows.item].astype(np.int32)
        earlier = replace(rows, user=numbers[0], item=numbers[1]).merged()
        kept = (self.split == TRAIN) | ~self._positive.occur_in(earlier.take(earlier.split == TRAIN))
        own = {name: getattr(self, name)[kept] for name in _OWN_ROWS}
        candidates = np.union1d(
            self.candidates[self.candidates < with_rows], np.append(item_numbers[before.candidates], listed)
        )
        return replace(self, users=users, items=items, candidates=candidates, earlier=earlier, **own)

    def without_users(self) -> Interactions:
        """Returns a copy that holds only the items."""
        none = np.empty(0, np.int64)
        own = {name: getattr(self, name)[none] for name in _OWN_ROWS}
        nothing = self.earlier.take(none)
        return replace(self, users=self.users.take(none), non_positive=nothing, earlier=nothing, **own)

    def digest(self, with_test: bool) -> str:
        """Returns a fingerprint of the rows and their features."""
        rows = self.split < (DROPPED if with_test else TEST)
        users, items = self.user[rows], self.item[rows]
        parts = [users, items, self.split[rows], self.weight[rows]]
        for entities, used in (self.users, users), (self.items, items):
            features = entities.features.take(np.unique(used))
            parts += [features.dense.view(np.uint32) >> 8, features.lengths, features.ids]  # as StoredSplit's
        return sha256(b"".join(part.tobytes() for part in parts)).hexdigest()

    def to_bytes(self) -> bytes:
        arrays = {"version": np.array([VERSION])}
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, np.ndarray):
                arrays[field.name] = value
            else:
                parts = value.to_arrays() if isinstance(value, Entities) else vars(value)
                arrays |= {f"{field.name}.{name}": array for name, array in parts.items()}
        arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        return safetensors.save(arrays | {"crc32": np.array([_checksum(arrays)])})

    @staticmethod
    def from_bytes(content: bytes, origin: object) -> Interactions:
        """Reverses `to_bytes`. Raises a `DataError` that names `origin` if the bytes are damaged."""
        try:
            arrays = safetensors.load(content)
            if (version := arrays["version"].item()) != VERSION:
                raise ValueError(f"its version is {version}, and this release reads {VERSION}")
            if arrays.pop("crc32").item() != _checksum(arrays):
                raise ValueError("it fails its checksum")

            def group(prefix: str) -> dict[str, np.ndarray]:
                """Returns the arrays named `prefix.name`, by `name`."""
                found = (name.partition(".") for name in arrays)
                return {name: arrays[f"{prefix}.{name}"] for first, _, name in found if first == prefix}

            return Interactions(
                users=Entities.from_arrays(group("users")),
                items=Entities.from_arrays(group("items")),
                non_positive=Events(**group("non_positive")),
                earlier=Events(**group("earlier")),
                **{name: arrays[name] for name in (*_OWN_ROWS, "candidates")},
            )
        except (SafetensorError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
            raise DataError(f"{origin}: cannot load the users and items: {error}") from None


def _checksum(arrays: Mapping[str, np.ndarray]) -> int:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(f"{name} {arrays[name].dtype} {arrays[name].shape}".encode(), checksum)
        checksum = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, checksum)
    return checksum
