"""Reads streamed rows in an order that is the same at every world size. Parquet row groups are dealt to a
fixed number of *streams*, and a global batch takes rows from every stream in proportion to its length. Each
rank prefetches only its own streams, and shuffles a *window* of consecutive rows at a time.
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

from distembed.experiment.data.column_roles import non_feature_columns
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

Window = tuple[EncodedRows, np.ndarray]  # consecutive rows, and the indices of those to use, in order


def assign_to_streams(group_sizes: Sequence[int], num_streams: int, seed: int) -> list[list[int]]:
    """Deals row groups to streams, largest first to the shortest. Returns each stream's group indices."""
    by_stream: list[list[int]] = [[] for _ in range(min(num_streams, len(group_sizes)))]
    shortest = [(0, stream) for stream in range(len(by_stream))]
    for group in sorted(
        permutation(len(group_sizes), seed).tolist(), key=lambda group: -group_sizes[group].bit_length()
    ):
        length, stream = shortest[0]
        heapq.heapreplace(shortest, (length + group_sizes[group], stream))
        by_stream[stream].append(group)
    return by_stream


class Share(NamedTuple):
    """A rank's share of a stream: of the stream's rows in each batch, slice number `part` out of `parts`."""

    stream: int
    part: int
    parts: int


def shares_of(rank: int, world_size: int, lengths: Sequence[int]) -> list[Share]:
    """Returns this rank's shares of the streams with these `lengths`, so that ranks get about equal rows.

    Only a long stream is divided among several ranks.
    """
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


def stream_offsets(global_offsets: np.ndarray, lengths: Sequence[int]) -> np.ndarray:
    """Returns each stream's offset at each global row offset, `[streams, len(global_offsets)]`.

    Streams advance in proportion to their `lengths`. Rounding each alone could move it back by a row, and
    recursive halving cannot.
    """
    if len(lengths) == 1:
        return global_offsets.astype(np.int64)[None]
    left, right = lengths[: len(lengths) // 2], lengths[len(lengths) // 2 :]
    exact: type = np.int64 if sum(lengths) < 2**31 else object  # the product may not fit int64
    from_left: np.ndarray = global_offsets.astype(exact) * sum(left) // sum(lengths)
    return np.concatenate(
        [stream_offsets(from_left, left), stream_offsets(global_offsets - from_left, right)]
    )


class StreamedRows:
    """The rows of a streamed run, which are read and encoded as batches are asked for."""

    def __init__(
        self,
        groups: Sequence[RowGroup],
        columns_of: Callable[[Footer], FileColumns],
        encoder: Encoder,
        num_streams: int,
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
        self._columns_of, self._encoder, self._streams, self._seed = columns_of, encoder, num_streams, seed
        self._cache: dict[tuple[int, int], list[EncodedRows]] = {}
        self._layouts: dict[object, FileColumns] = {}
        self._cache_budget, self._cache_lock = CACHE_BYTES, threading.Lock()
        self._as_ids, self._as_numbers = _typed_columns(encoder)
        self._repetitive = self._as_ids.intersection(repetitive)

    def shares(
        self, split: int, batch_size: int, rank: int, world_size: int, epoch: int, start: int
    ) -> Iterator[tuple[EncodedRows, int]]:
        """Yields (this rank's rows, global batch size) for each global batch from number `start` on.

        With `defers_faults`, a `DataError` is stored in `fault`, and the remaining batches are empty.
        """
        total = self.rows[SPLITS[split]]
        sizes = (min(batch_size, total - first) for first in range(start * batch_size, total, batch_size))
        try:
            if self.fault is None and start * batch_size < total:
                for rows in self._read_batches(split, batch_size, rank, world_size, epoch, start):
                    yield rows, next(sizes)
        except DataError as error:
            if not self.defers_faults:
                raise
            self.fault = error
        for size in sizes:  # after a fault, the other ranks still wait for this one in each step
            yield self.sample.take(np.arange(0)), size

    def _read_batches(
        self, split: int, batch_size: int, rank: int, world_size: int, epoch: int, start: int
    ) -> Iterator[EncodedRows]:
        """Yields this rank's rows of each global batch from number `start` on, prefetching on threads."""
        groups = [group for group in self.groups if group.counts[split]]
        # Neither depends on the epoch or on a mixed group's split, so a rank finds its groups in its cache.
        by_stream = assign_to_streams([group.rows for group in groups], self._streams, self._seed)
        shares = shares_of(rank, world_size, [sum(groups[i].rows for i in each) for each in by_stream])
        lengths = [sum(groups[i].counts[split] for i in each) for each in by_stream]
        window, total = self._window_rows(len(by_stream)), sum(lengths)
        skipped = stream_offsets(np.array([start * batch_size]), lengths)[:, 0].tolist()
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
                offsets = stream_offsets(edges, lengths)
                yield from self._cut_batches(readers, offsets[[share.stream for share in shares]], shares)
        finally:
            pool.shutdown(cancel_futures=True)

    def _cut_batches(
        self, readers: Sequence[_ReadAhead], offsets: np.ndarray, shares: Sequence[tuple[int, int, int]]
    ) -> Iterator[EncodedRows]:
        """Reads several batches' rows from this rank's streams, and yields its share of each batch.

        `offsets`, `[streams, batches + 1]`, holds the batches' boundaries in each stream.
        """
        taken, sizes = offsets[:, -1] - offsets[:, 0], np.diff(offsets)
        parts = [
            part for reader, count in zip(readers, taken.tolist(), strict=True) for part in reader.take(count)
        ]
        rows = EncodedRows.join(parts) if parts else self.sample
        part, of = np.array([share[1:] for share in shares], np.int64).reshape(-1, 2).T[:, :, None]
        before, until = sizes * part // of, sizes * (part + 1) // of
        starts = (np.cumsum(taken) - taken)[:, None] + offsets[:, :-1] - offsets[:, :1] + before
        for firsts, counts in zip(starts.T, (until - before).T, strict=True):
            yield rows.take(concatenated_ranges(firsts, counts))

    def _window_rows(self, num_streams: int) -> int:
        """Returns how many rows each stream's shuffle window holds, so that all share one memory budget."""
        encoder = self._encoder
        numbers = 1 + len(encoder.dense) + sum(1 + each.ids_per_sample for each in encoder.features)
        return max(min(int(WINDOW_BYTES / (4 * numbers)), WINDOW_ROWS) // num_streams, MIN_WINDOW_ROWS)

    def _windows(
        self,
        groups: Sequence[RowGroup],
        split: int,
        skip: int,
        window_rows: int,
        shuffle_key: tuple[int, int] | None,
    ) -> Iterator[Window]:
        """Yields the windows of one stream's `groups`, as (encoded rows, the indices to use in order).

        Only rows of `split` are used, after the first `skip`. They are shuffled unless `shuffle_key` is None.
        """
        for group in groups:
            if skip >= group.counts[split]:
                skip -= group.counts[split]
                continue
            starts = range(0, group.rows, window_rows)
            counts = [
                np.count_nonzero(group.splits(i, min(i + window_rows, group.rows)) == split) for i in starts
            ]
            passed = int(np.searchsorted(np.cumsum(counts), skip, "right"))
            skip -= int(sum(counts[:passed]))
            encoded = self._encoded_windows(
                group, window_rows, passed, keep=group.is_mixed or split == VALIDATION
            )
            for start, rows in zip(starts[passed:], encoded, strict=True):
                chosen = np.flatnonzero(group.splits(start, start + len(rows)) == split)
                if shuffle_key is not None:
                    chosen = chosen[permutation(len(chosen), *shuffle_key, group.number, start)]
                yield rows, chosen[skip:]
                skip = 0

    def _encoded_windows(
        self, group: RowGroup, window_rows: int, num_skipped: int, keep: bool
    ) -> Iterator[EncodedRows]:
        """Yields a row group's encoded windows, without the first `num_skipped`.

        With `keep`, they are cached if the budget allows.
        """
        if (cached := self._cache.get((group.number, window_rows))) is not None:
            group.file.check()
            yield from cached[num_skipped:]
            return
        columns, kept_bytes = self._columns(group.file.footer), 0
        kept: list[EncodedRows] = []
        repetitive = [stored for name, stored in columns.stored.items() if name in self._repetitive]
        tables = group.file.tables(group.index, columns.to_read, window_rows, repetitive)
        for i in range(-(-group.rows // window_rows)):
            if i < num_skipped:
                next(tables)
                continue
            rows = self._encode(columns, next(tables), group.first_row + i * window_rows)
            kept_bytes += rows.dense.nbytes + rows.lengths.nbytes + rows.ids.nbytes + 24 * len(rows)
            done = i * window_rows + len(rows)
            keep = keep and not num_skipped and kept_bytes * group.rows / done <= self._cache_budget
            kept = [*kept, rows] if keep else []
            if keep and done == group.rows:
                with self._cache_lock:
                    self._cache[group.number, window_rows] = kept
                    self._cache_budget -= kept_bytes
            yield rows
        tables.close()

    def _columns(self, footer: Footer) -> FileColumns:
        """Returns a file's `FileColumns`, cached by schema and folder because locating them is slow."""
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
    other = {*non_feature_columns(config), *config.multi_hot, *keys, MOVIE_COLUMN.get(config.format, "")}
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
