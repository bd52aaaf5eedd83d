"""Reads a checkpoint's tensors, in one process and in bounded memory. An *array* is a saved tensor, stored as
rectangular *pieces*, and a *box* is a rectangle: a `range` for each dimension. An array's *parts* are its
`weight`, a table's optimizer moments `first` and `second`, and a dynamic table's `ids` and eviction `scores`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distembed.checkpoint import data_files, manifest
from distembed.checkpoint.data_files import DiskFiles, StoreFiles, check_file
from distembed.checkpoint.manifest import INDEX_PARTS, Array, Box, Json, Piece
from distembed.errors import CheckpointError
from distembed.files import PathOrUrl, refresh
from distembed.table.transfer import chunks, overlap, within
from distembed_kernels.buckets import bucket_start, buckets_of
from distembed_kernels.memory import allocate


class CheckpointReader:
    """Reads a checkpoint without a model or a process group. Every result is on the CPU.

    Each data file is checked against its checksum and the manifest before it is first read.
    """

    def __init__(self, path: PathOrUrl) -> None:
        self.path = data_files.locate_checkpoint(path)
        refresh(self.path)
        self.manifest = manifest.read(self.path)
        arrays = self.manifest.arrays
        self.tables = {name[len("tables/") :]: each for name, each in arrays.items() if each.initial}
        self.checked: set[str] = set()
        self._pieces_by_file: dict[str, list[tuple[Array, Piece]]] = defaultdict(list)
        folder, sizes = self.manifest.folder, {name: size for name, (size, _) in self.manifest.files.items()}
        self._files = DiskFiles(folder) if isinstance(folder, Path) else StoreFiles(folder, sizes)
        for array in arrays.values():
            for piece in array.pieces:
                self._pieces_by_file[piece.file].append((array, piece))

    def table(self, name: str) -> Array:
        """Returns a table's entry in the manifest, or raises `CheckpointError` if there is none."""
        if name not in self.tables:
            raise CheckpointError(f"{self.path} has no table {name!r}; it has {list(self.tables)}")
        return self.tables[name]

    def rows(self, table: str, start: int, stop: int, part: str = "weight") -> Tensor:
        """Reads rows `start` to `stop` of a fixed table's `weight`, or of its moment `first` or `second`."""
        array = self._table_with_part(table, part)
        if array.dynamic:
            raise CheckpointError(f"table {table!r} is dynamic in {self.path}, but fixed in the model")
        if not 0 <= start <= stop <= array.shape[0]:
            raise IndexError(f"rows {start} to {stop} are not among the {array.shape[0]} of table {table!r}")
        return self.read(array, (range(start, stop), range(array.shape[1])), part)

    def held_rows(self, table: str, part: str = "weight") -> Iterator[tuple[Tensor, Tensor]]:
        """Yields a table's `(ids [n], rows [n, ...])` in chunks: every row of a fixed table, or those of a
        dynamic table's unexpired ids. An unknown table or part raises `CheckpointError` at the call.
        """
        return self._iter_held_rows(self._table_with_part(table, part), part)

    def _iter_held_rows(self, array: Array, part: str) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields `(ids, rows)` in chunks: every row of a fixed table, or a dynamic table's unexpired rows."""
        rows, columns = map(range, array.shape)
        if array.dynamic is None:
            for row_range in chunks(rows, len(columns) + 2):
                yield (
                    torch.arange(row_range.start, row_range.stop, device="cpu"),
                    self.read(array, (row_range, columns), part),
                )
            return
        for ids, held in self.held_ids(array):
            yield ids, self.read(array, (range(int(held[0]), int(held[-1]) + 1), columns), part, held)

    def held_ids(self, array: Array) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields a dynamic table's unexpired `(ids, row numbers)`, in chunks and in order of row."""
        rows, columns = map(range, array.shape)
        for row_range, row_numbers in self.stored_rows(array, (rows, columns)):
            assert array.dynamic is not None and row_numbers is not None
            ids, scores = (self.read(array, (row_range, columns), part, row_numbers) for part in INDEX_PARTS)
            if (held := array.dynamic.is_live(scores)).any():
                yield ids[held], row_numbers[held]

    def _table_with_part(self, table: str, part: str) -> Array:
        """Returns a table's entry in the manifest, or raises `CheckpointError` if it lacks this part."""
        array = self.table(table)
        if part not in array.parts:
            raise CheckpointError(f"table {table!r} in {self.path} has {list(array.parts)}, not {part!r}")
        return array

    def dense(self) -> dict[str, Any]:
        """Reads the unwrapped model's `state_dict`, without its tables."""
        return {key: self.decode(node) for key, node in self.manifest.dense.items()}

    def decode(self, node: Json) -> Any:
        """Converts a JSON value of the manifest to Python, reading the tensors that it names."""

        def fetch(name: str) -> Tensor:
            """Reads a whole dense tensor."""
            array = self.dense_array(name)
            # Verify first, so that a false size cannot exhaust memory.
            self.verify_files(piece.file for piece in array.pieces)
            return self.read(array, tuple(map(range, array.shape)))

        try:
            return manifest.decode_value(node, fetch)
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise CheckpointError(f"{self.path / manifest.NAME} is damaged: {error!r}") from error

    def dense_array(self, name: str) -> Array:
        """Returns the manifest's entry for a tensor that is not a table."""
        if name not in self.manifest.arrays or self.manifest.arrays[name].initial:
            raise CheckpointError(f"{self.path / manifest.NAME} is damaged: it has no tensor {name!r}")
        return self.manifest.arrays[name]

    def overlapping_pieces(self, array: Array, box: Box) -> list[Piece]:
        """Returns the array's pieces that overlap `box`."""
        if not box or not array.pieces:
            return array.pieces
        starts, stops = array.piece_row_bounds
        near = (array.pieces[i] for i in np.flatnonzero((starts < box[0].stop) & (stops > box[0].start)))
        return [piece for piece in near if all(map(overlap, piece.box, box))]

    def read(self, array: Array, box: Box, part: str = "weight", rows: Tensor | None = None) -> Tensor:
        """Reads a rectangle of one part of an array. Rows that were never written get their initial values.

        `rows`, if given, picks some rows of the box by their ascending numbers in the array.
        """
        ndim, pieces = array.stored_parts[part], self.overlapping_pieces(array, box)
        shape = [len(axis) for axis in box[:ndim]] if rows is None else [len(rows), *map(len, box[1:ndim])]
        out = allocate(tuple(shape), array.dtype_of(part), torch.device("cpu"))
        if any(piece.num_stored_rows is not None and not piece.layer for piece in pieces):
            if part == "weight" and array.initial and not array.dynamic:
                array.initial.fill(out, box[0].start if rows is None else 0, box[1].start, rows)
            else:
                out.zero_()
        for piece in (piece for piece in pieces if piece.num_stored_rows != 0):
            common = tuple(map(overlap, piece.box, box))[:ndim]
            source, target = tuple(map(within, common, piece.box)), tuple(map(within, common, box))
            if not common:  # a scalar
                out[()] = self._read_part(piece, part, out.dtype, None)
            elif piece.num_stored_rows is None and rows is None:
                out[target] = self._read_part(piece, part, out.dtype, source[0])[(slice(None), *source[1:])]
            else:
                positions, targets = self._locate_rows(piece, common[0], box[0], rows)
                span, positions = _covering_slice(positions)
                values = self._read_part(piece, part, out.dtype, span)
                out[(slice(None), *target[1:])][targets] = values[(positions, *source[1:])]
        return out

    def _locate_rows(
        self, piece: Piece, overlap_range: range, row_range: range, rows: Tensor | None
    ) -> tuple[slice | Tensor, slice | Tensor]:
        """Returns two matching indices for copying rows: into the piece's stored rows, and into the result.

        The result holds the row numbers `rows`, or all of `row_range` if that is None. `overlap_range` is the
        part of `row_range` that the piece covers.
        """
        if rows is not None and piece.num_stored_rows is None:
            targets = slice(
                *np.searchsorted(rows.numpy(), [overlap_range.start, overlap_range.stop]).tolist()
            )
            return rows[targets] - piece.box[0].start, targets
        positions, row_numbers = self._stored_rows_in_range(piece, overlap_range)
        if rows is None:
            return positions, row_numbers - row_range.start
        low, high = (torch.searchsorted(rows, row_numbers, right=right) for right in (False, True))
        wanted = (high > low).nonzero()[:, 0]
        return positions if len(wanted) == len(row_numbers) else wanted + positions.start, low[wanted]

    def stored_rows(self, array: Array, box: Box) -> Iterator[tuple[range, Tensor | None]]:
        """Yields `(row range, row numbers)` chunks for the rows of `box` that the checkpoint stores.

        The row numbers are None if the whole range is stored. Unwritten and empty rows may not be.
        """
        first = [piece for piece in self.overlapping_pieces(array, box) if not piece.layer]
        cuts = {edge for piece in first for edge in (piece.box[0].start, piece.box[0].stop)}
        inner = sorted(edge for edge in cuts if box[0].start < edge < box[0].stop)
        width = len(box[1]) * len(array.parts)
        for start, stop in pairwise([box[0].start, *inner, box[0].stop]):
            band = range(start, stop)
            pieces = self.overlapping_pieces(array, (band, box[1]))
            if any(piece.num_stored_rows is None for piece in pieces):
                yield from ((row_range, None) for row_range in chunks(band, width))
                continue
            ids = self.rows_stored_in(pieces, band)
            if array.dynamic and pieces[-1].layer:  # a later layer empties a row with a score of 0
                ids = ids[self.read(array, (band, box[1]), "scores", ids) != 0]
            for row_range in chunks(range(len(ids)), width):
                some = ids[row_range.start : row_range.stop]
                yield range(int(some[0]), int(some[-1]) + 1), some

    def rows_stored_in(self, pieces: Iterable[Piece], row_range: range) -> Tensor:
        """Returns the ascending numbers of the rows in `row_range` that any of the pieces stores. Pieces that
        store every one of their rows, and so list none, are ignored.
        """
        found = [
            self._stored_rows_in_range(p, row_range)[1]
            for p in pieces
            if p.num_stored_rows and overlap(p.box[0], row_range)
        ]
        return torch.cat([torch.empty(0, dtype=torch.int64, device="cpu"), *found]).unique()

    def verify_files(self, names: Iterable[str]) -> None:
        """Checks the named data files against their checksums and the manifest, each only once.

        Raises `CheckpointError` for a missing or damaged file.
        """
        if not (new := sorted(set(names) - self.checked)):
            return
        data_files.map_on_threads(
            check_file, [(self.manifest.folder / name, *self.manifest.files[name]) for name in new]
        )
        for name in new:
            with self._reporting_read_errors(name):
                for array, piece in self._pieces_by_file[name]:
                    _check_piece(self._files, array, piece)
            self.checked.add(name)

    def _stored_rows_in_range(self, piece: Piece, row_range: range) -> tuple[slice, Tensor]:
        """Returns the slice of a piece's stored rows that lie in `row_range`, and those rows' numbers."""
        row_numbers = self._read_part(piece, "rows", torch.int64, None)
        positions = slice(*np.searchsorted(row_numbers.numpy(), [row_range.start, row_range.stop]).tolist())
        return positions, row_numbers[positions]

    def _read_part(self, piece: Piece, part: str, dtype: torch.dtype, rows: slice | None) -> Tensor:
        """Reads one part of a piece from its file, or only a slice of the stored rows."""
        self.verify_files([piece.file])
        with self._reporting_read_errors(piece.file):
            return data_files.from_stored(self._files.read(piece.file, f"{piece.name}/{part}", rows), dtype)

    @contextmanager
    def _reporting_read_errors(self, name: str) -> Iterator[None]:
        """Turns any error in reading the data file `name` into a `CheckpointError` that names it."""
        from safetensors import SafetensorError

        try:
            yield
        except (OSError, SafetensorError, ValueError, RecursionError) as error:
            raise CheckpointError(f"cannot read {self.manifest.folder / name}: {error}") from error


def _covering_slice(positions: slice | Tensor) -> tuple[slice, slice | Tensor]:
    """Returns the shortest slice that covers the ascending `positions`, and their offsets within it."""
    if isinstance(positions, slice):
        return positions, slice(None)
    first, last = positions[[0, -1]].tolist() if len(positions) else (0, -1)
    return slice(first, last + 1), positions - first


def _check_piece(files: DiskFiles | StoreFiles, array: Array, piece: Piece) -> None:
    """Raises `ValueError` unless a piece's stored shapes, dtypes and rows agree with the manifest."""
    shape = [len(axis) for axis in piece.box]
    expected = {}
    if piece.num_stored_rows is not None:
        shape[0] = piece.num_stored_rows
        expected["rows"] = data_files.stored_dtype_and_shape(torch.int64, shape[:1])
    expected |= {
        part: data_files.stored_dtype_and_shape(array.dtype_of(part), shape[:n])
        for part, n in array.stored_parts.items()
    }
    for part, wanted in expected.items():
        if (found := files.dtype_and_shape(piece.file, f"{piece.name}/{part}")) != wanted:
            raise ValueError(f"{piece.name}/{part} is {found}, expected {wanted}")
    if piece.num_stored_rows:
        ids, rows = files.read(piece.file, f"{piece.name}/rows"), piece.box[0]
        if int(ids[0]) < rows.start or int(ids[-1]) >= rows.stop or (ids[1:] <= ids[:-1]).any():
            raise ValueError(f"the rows of {piece.name} do not rise from {rows.start} to {rows.stop}")
        if array.dynamic:
            _check_dynamic_ids(files, array.shape[0], array.dynamic.steps, piece, ids)


def _check_dynamic_ids(
    files: DiskFiles | StoreFiles, capacity: int, num_steps: int, piece: Piece, row_numbers: Tensor
) -> None:
    """Raises `ValueError` unless the ids in a dynamic table's piece are distinct, each lies in a row of its
    hash bucket, and each has a positive eviction score from no later than step `num_steps`.
    """
    ids, scores = (files.read(piece.file, f"{piece.name}/{part}") for part in INDEX_PARTS)
    if piece.layer:
        row_numbers, ids, scores = (each[scores != 0] for each in (row_numbers, ids, scores))
    buckets = buckets_of(ids, capacity)
    if (
        (row_numbers < bucket_start(capacity, buckets)) | (row_numbers >= bucket_start(capacity, buckets + 1))
    ).any():
        raise ValueError(f"an id of {piece.name} lies outside its bucket")
    if len(ids.unique()) < len(ids):
        raise ValueError(f"an id of {piece.name} has two rows")
    if ((scores <= 0) | (scores >> 32 > num_steps)).any():
        raise ValueError(f"a score of {piece.name} is not from one of the table's {num_steps} steps")


def verify(path: PathOrUrl) -> None:
    """Checks every file of a checkpoint against its checksum, without a model. One process can call it.

    Args:
        path: The checkpoint's path or URL.

    Raises:
        CheckpointError: The checkpoint is missing or damaged. The message names the file.

    Example:
        >>> de.save("checkpoint", model)
        >>> de.checkpoint.verify("checkpoint")
    """
    reader = CheckpointReader(path)
    reader.verify_files(list(reader.manifest.files))
