"""Reads streamed rows in an order that is the same at every world size.

Row groups are dealt to a fixed number of streams. A global batch takes from every stream in proportion to
its length. Each rank reads only its own streams, ahead of need.
"""

from __future__ import annotations

import heapq
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from distembed.experiment.data.column_roles import other_columns
from distembed.experiment.data.encoded_rows import EncodedRows, concatenated_ranges
from distembed.experiment.data.encoder import Encoder
from distembed.experiment.data.fitting import encode_labelled
from distembed.experiment.data.hashing import permutation
from distembed.experiment.data.parallel import thread_count
from distembed.experiment.data.public_datasets import MOVIE_COLUMN
from distembed.experiment.data.splitting import SPLITS, TRAIN, VALIDATION
from distembed.experiment.data.streaming.parquet_files import FileColumns, Footer
from distembed.experiment.data.streaming.row_groups import RowGroup
from distembed.experiment.errors import DataError
from distembed.files import is_url

# A stream shuffles one window of a row group at a time. These bound all streams' windows together.
WINDOW_BYTES, WINDOW_ROWS = 96 << 20, 1 << 19
MIN_WINDOW_ROWS = 1024
CACHE_BYTES = 128 << 20  # of row groups that each validation would read again
_CHUNK_ROWS = 1 << 15  # a rank assembles about this many rows of batches at once

Window = tuple[EncodedRows, np.ndarray]  # consecutive rows, and the ones to use in their order


def assign_to_streams(rows: Sequence[int], streams: int, seed: int) -> list[list[int]]:
    """Assigns row groups with these numbers of `rows` to streams: the largest first, each to the shortest
    stream.
    """
    by_stream: list[list[int]] = [[] for _ in range(min(streams, len(rows)))]
    shortest = [(0, stream) for stream in range(len(by_stream))]
    for group in sorted(permutation(len(rows), seed).tolist(), key=lambda group: -rows[group].bit_length()):
        length, stream = shortest[0]
        heapq.heapreplace(shortest, (length + rows[group], stream))
        by_stream[stream].append(group)
    return by_stream


class Share(NamedTuple):
    """A stream that a rank reads. In each batch the rank takes part number `part` of `parts` of its rows."""

    stream: int
    part: int
    parts: int


def shares_of(rank: int, world_size: int, lengths: Sequence[int]) -> list[Share]:
    """Returns a rank's streams, so that ranks get about equal rows. Only a long stream is shared."""
    shares, start, total = [], 0, sum(lengths)
    for stream, length in enumerate(lengths):
        first, stop = ((2 * edge * world_size + total) // (2 * total) for edge in (start, start + length))
        if first == stop:
            first = (2 * start + length) * world_size // (2 * total)
            stop = first + 1
        if first <= rank < stop:
            shares.append(Share(stream, rank - first, stop - first))
        start += length
    return shares


def positions(taken: np.ndarray, lengths: Sequence[int]) -> np.ndarray:
    """Returns how many rows each stream has given when all have given `taken`: `[streams, len(taken)]`.

    Rounding each stream's share alone could make it go back by a row. Recursive halving cannot.
    """
    if len(lengths) == 1:
        return taken.astype(np.int64)[None]
    left, right = lengths[: len(lengths) // 2], lengths[len(lengths) // 2 :]
    exact: type = np.int64 if sum(lengths) < 2**31 else object  # the product may not fit int64
    from_left: np.ndarray = taken.astype(exact) * sum(left) // sum(lengths)
    return np.concatenate([positions(from_left, left), positions(taken - from_left, right)])


class StreamedRows:
    """The rows of a streamed run, which are read and encoded as batches are asked for."""

    def __init__(
        self,
        groups: Sequence[RowGroup],
        columns_of: Callable[[Footer], FileColumns],
        encoder: Encoder,
        streams: int,
        seed: int,
        sample: EncodedRows,
        repetitive: Collection[str],
    ) -> None:
        """`encoder.config` must be the run's whole data section.

        `sample` holds some training rows, among which the columns `repetitive` have few distinct values.
        """
        self.groups, self.sample = groups, sample
        self.rows = {name: sum(group.counts[i] for group in groups) for i, name in enumerate(SPLITS)}
        # The trainer sets this and watches `fault`, so that all ranks can stop at the same step.
        self.defers_faults = False
        self.fault: DataError | None = None
        self._columns_of, self._encoder, self._streams, self._seed = columns_of, encoder, streams, seed
        self._cache: dict[tuple[int, int], list[EncodedRows]] = {}
        self._layouts: dict[object, FileColumns] = {}
        self._cache_budget, self._cache_lock = CACHE_BYTES, threading.Lock()
        self._as_ids, self._as_numbers = _typed_columns(encoder)
        self._repetitive = self._as_ids.intersection(repetitive)

    def shares(
        self, split: int, batch_size: int, rank: int, world_size: int, epoch: int, start: int
    ) -> Iterator[tuple[EncodedRows, int]]:
        """Yields this rank's rows of each global batch from number `start` on, and that batch's size."""
        total = self.rows[SPLITS[split]]
        sizes = (min(batch_size, total - first) for first in range(start * batch_size, total, batch_size))
        try:
            if self.fault is None and start * batch_size < total:
                for rows in self._shares(split, batch_size, rank, world_size, epoch, start):
                    yield rows, next(sizes)
        except DataError as error:
            if not self.defers_faults:
                raise
            self.fault = error
        for size in sizes:  # after a fault, the other ranks still wait for this one in each step
            yield self.sample.take(np.arange(0)), size

    def _shares(
        self, split: int, batch_size: int, rank: int, world_size: int, epoch: int, start: int
    ) -> Iterator[EncodedRows]:
        """Yields this rank's encoded rows of each global batch from number `start` on, reading ahead on
        threads.
        """
        groups = [group for group in self.groups if group.counts[split]]
        # Neither depends on the epoch or on a mixed group's split, so a rank finds its groups in its cache.
        by_stream = assign_to_streams([group.rows for group in groups], self._streams, self._seed)
        shares = shares_of(rank, world_size, [sum(groups[i].rows for i in each) for each in by_stream])
        lengths = [sum(groups[i].counts[split] for i in each) for each in by_stream]
        window, total = self._window_rows(len(by_stream)), sum(lengths)
        skipped = positions(np.array([start * batch_size]), lengths)[:, 0].tolist()
        # Threads that read from a store spend most of their time waiting for it.
        threads = thread_count() * (4 if is_url(groups[0].file.path) else 1)
        pool = ThreadPoolExecutor(threads, "distembed-stream")
        try:
            readers = []
            for stream, _, _ in shares:
                key = (self._seed, epoch) if split == TRAIN else None
                order = np.array(by_stream[stream])
                order = np.sort(order) if key is None else order[permutation(len(order), *key, stream)]
                windows = self._windows([groups[i] for i in order], split, skipped[stream], window, key)
                readers.append(_ReadAhead(windows, pool))
            step = batch_size * max(1, min(_CHUNK_ROWS * world_size // batch_size, 256))
            for first in range(start * batch_size, total, step):
                edges = np.arange(first, min(first + step, total) + batch_size, batch_size).clip(max=total)
                reached = positions(edges, lengths)
                yield from self._cut(readers, reached[[share.stream for share in shares]], shares)
        finally:
            pool.shutdown(cancel_futures=True)

    def _cut(
        self, readers: Sequence[_ReadAhead], reached: np.ndarray, shares: Sequence[tuple[int, int, int]]
    ) -> Iterator[EncodedRows]:
        """Yields this rank's rows of some batches.

        `reached`, `[streams, batches + 1]`, holds their offsets.
        """
        taken, sizes = reached[:, -1] - reached[:, 0], np.diff(reached)
        parts = [
            part for reader, count in zip(readers, taken.tolist(), strict=True) for part in reader.take(count)
        ]
        rows = EncodedRows.join(parts) if parts else self.sample
        part, of = np.array([share[1:] for share in shares], np.int64).reshape(-1, 2).T[:, :, None]
        before, until = sizes * part // of, sizes * (part + 1) // of
        starts = (np.cumsum(taken) - taken)[:, None] + reached[:, :-1] - reached[:, :1] + before
        for firsts, counts in zip(starts.T, (until - before).T, strict=True):
            yield rows.take(concatenated_ranges(firsts, counts))

    def _window_rows(self, streams: int) -> int:
        """Returns how many rows each stream's shuffle window holds, so that all share one memory budget."""
        encoder = self._encoder
        numbers = 1 + len(encoder.dense) + sum(1 + each.ids_per_sample for each in encoder.features)
        return max(min(int(WINDOW_BYTES / (4 * numbers)), WINDOW_ROWS) // streams, MIN_WINDOW_ROWS)

    def _windows(
        self, groups: Sequence[RowGroup], split: int, skip: int, size: int, key: tuple[int, int] | None
    ) -> Iterator[Window]:
        """Yields a stream's rows of `split` after the first `skip`, shuffled by `key` if there is one."""
        for group in groups:
            if skip >= group.counts[split]:
                skip -= group.counts[split]
                continue
            starts = range(0, group.rows, size)
            counts = [np.count_nonzero(group.splits(i, min(i + size, group.rows)) == split) for i in starts]
            passed = int(np.searchsorted(np.cumsum(counts), skip, "right"))
            skip -= int(sum(counts[:passed]))
            encoded = self._encoded(group, size, passed, keep=group.is_mixed or split == VALIDATION)
            for start, rows in zip(starts[passed:], encoded, strict=True):
                chosen = np.flatnonzero(group.splits(start, start + len(rows)) == split)
                if key is not None:
                    chosen = chosen[permutation(len(chosen), *key, group.number, start)]
                yield rows, chosen[skip:]
                skip = 0

    def _encoded(self, group: RowGroup, size: int, passed: int, keep: bool) -> Iterator[EncodedRows]:
        """Yields a row group's encoded windows after the first `passed`. With `keep` they are cached."""
        if (cached := self._cache.get((group.number, size))) is not None:
            group.file.check()
            yield from cached[passed:]
            return
        columns, kept_bytes = self._columns(group.file.footer), 0
        kept: list[EncodedRows] = []
        repetitive = [stored for name, stored in columns.stored.items() if name in self._repetitive]
        tables = group.file.tables(group.index, columns.to_read, size, repetitive)
        for i in range(-(-group.rows // size)):
            if i < passed:
                next(tables)
                continue
            rows = self._encode(columns, next(tables), group.first_row + i * size)
            kept_bytes += rows.dense.nbytes + rows.lengths.nbytes + rows.ids.nbytes + 24 * len(rows)
            done = i * size + len(rows)
            keep = keep and not passed and kept_bytes * group.rows / done <= self._cache_budget
            kept = [*kept, rows] if keep else []
            if keep and done == group.rows:
                with self._cache_lock:
                    self._cache[group.number, size] = kept
                    self._cache_budget -= kept_bytes
            yield rows
        tables.close()

    def _columns(self, footer: Footer) -> FileColumns:
        """Locates a file's columns. That is slow, so alike files in one folder share the answer."""
        layout = footer.schema, replace(footer.found, path=footer.found.path.parent)
        if layout not in self._layouts:
            self._layouts[layout] = self._columns_of(footer)
        return replace(self._layouts[layout], footer=footer)

    def _encode(self, columns: FileColumns, table: pa.Table, first_row: int) -> EncodedRows:
        """Encodes a table of rows with their labels. `first_row` is its position in the file, for errors."""
        rows = first_row + np.arange(len(table))
        with suppress(DataError):
            return encode_labelled(self._encoder, columns.block(table, rows, self._as_ids, self._as_numbers))
        return encode_labelled(self._encoder, columns.block(table, rows))  # whose errors quote the cell


def _typed_columns(encoder: Encoder) -> tuple[set[str], set[str]]:
    """Returns the sparse and the dense columns that can skip the slow conversion to text."""
    config = encoder.config
    keys = {name for side in encoder.side_files for name in encoder.columns if side.has_key(name)}
    other = {*other_columns(config), *config.multi_hot, *keys, MOVIE_COLUMN.get(config.format, "")}
    return {each.column for each in encoder.features} - other, {*encoder.dense} - other


class _ReadAhead:
    """Reads one stream. Its next window is read on a thread while the current one is used."""

    def __init__(self, windows: Iterator[Window], pool: Executor) -> None:
        """Starts to read the first of `windows` on a thread of `pool`."""
        self._windows, self._pool = windows, pool
        self._next = pool.submit(next, windows, None)
        self._order = np.arange(0)

    def take(self, count: int) -> Iterator[EncodedRows]:
        """Yields the next `count` rows, in one part for each window that they lie in."""
        while count:
            if not len(self._order):
                window = self._next.result()
                assert window is not None  # the footers have counted the rows
                self._rows, self._order = window
                self._next = self._pool.submit(next, self._windows, None)
            taken, self._order = self._order[:count], self._order[count:]
            count -= len(taken)
            yield self._rows.take(taken)
