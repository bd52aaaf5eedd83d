"""Rows as a model's inputs (ids, scaled dense features and labels), in memory and on disk."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class EncodedRows:
    """Rows whose values have become ids and scaled numbers."""

    dense: np.ndarray  # [rows, dense columns] float32
    labels: np.ndarray  # [rows] of `Encoder.label_type`, or [rows, labels] if there are several
    lengths: np.ndarray  # [rows, features] uint16
    ids: np.ndarray  # [sum of lengths] row after row; int32, or int64 if a table is dynamic
    extras: dict[str, np.ndarray] = field(default_factory=dict)  # [rows] each: `weights` and `users`, if set

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def offsets(self) -> np.ndarray:
        """Where each row's ids start: [rows + 1]."""
        return np.concatenate([[0], np.cumsum(self.lengths.sum(axis=1, dtype=np.int64))])

    def take(self, rows: np.ndarray) -> EncodedRows:
        if self.is_one_hot:
            ids = self.ids.reshape(self.lengths.shape).take(rows, 0).ravel()
            lengths = np.ones((len(rows), self.lengths.shape[1]), np.uint16)
        else:
            starts, lengths = self.offsets[rows], self.lengths.take(rows, 0)
            ids = self.ids[concatenated_ranges(starts, self.offsets[rows + 1] - starts)]
        extras = {name: array[rows] for name, array in self.extras.items()}
        return EncodedRows(self.dense.take(rows, 0), self.labels[rows], lengths, ids, extras)

    @cached_property
    def is_one_hot(self) -> bool:
        """Whether every bag holds exactly one id."""
        return len(self.ids) == self.lengths.size and bool(self.lengths.all())

    @staticmethod
    def join(parts: Sequence[EncodedRows]) -> EncodedRows:
        """Concatenates the rows of `parts`."""
        if len(parts) == 1:
            return parts[0]
        fields = zip(*((part.dense, part.labels, part.lengths, part.ids) for part in parts), strict=True)
        extras = {name: np.concatenate([part.extras[name] for part in parts]) for name in parts[0].extras}
        dense, labels, lengths, ids = map(np.concatenate, fields)
        return EncodedRows(dense, labels, lengths, ids, extras)


def concatenated_ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Returns the ranges `[start, start + size)`, concatenated."""
    sizes = sizes.astype(np.int64, copy=False)
    positions = np.repeat(starts - (np.cumsum(sizes) - sizes), sizes)
    positions += np.arange(len(positions))
    return positions


def transpose_bags(lengths: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Reorders the ids of a grid of bags with `lengths` [a, b] from row-major to column-major order."""
    if (lengths == 1).all():
        return ids.reshape(lengths.shape).T.ravel()
    starts = np.cumsum(lengths, dtype=np.int64).reshape(lengths.shape) - lengths
    return ids[concatenated_ranges(starts.T.ravel(), lengths.T.ravel())]


class StoredSplit:
    """The rows of one split on disk, with a flat file for each array, so a run of rows is a few reads."""

    def __init__(
        self,
        folder: Path,
        num_dense: int,
        num_sparse: int,
        id_type: type,
        num_labels: int,
        label_type: type,
        extras: Mapping[str, type],
    ) -> None:
        """The counts are per row. `extras` has the dtype of each further per-row array, by name."""
        self._folder, self._id_bytes, self._extras = folder, np.dtype(id_type).itemsize, extras
        self._arrays: dict[str, tuple[type, tuple[int, ...]]] = {
            "dense": (np.float32, (num_dense,)),
            "labels": (label_type, (num_labels,) if num_labels > 1 else ()),
            "lengths": (np.uint16, (num_sparse,)),
            "ids": (id_type, ()),
            "offsets": (np.int64, ()),  # of each row's ids, and of their end
            **{name: (dtype, ()) for name, dtype in extras.items()},
        }

    def create(self) -> None:
        """Creates the split's folder and files, with no rows yet."""
        self._folder.mkdir()
        for name in self._arrays:
            (self._folder / name).write_bytes(bytes(8 if name == "offsets" else 0))

    def append(self, rows: EncodedRows) -> None:
        arrays = vars(rows) | rows.extras
        arrays["offsets"] = self._file_size("ids") // self._id_bytes + rows.offsets[1:]
        for name, (dtype, _) in self._arrays.items():
            with (self._folder / name).open("ab") as file:
                file.write(np.ascontiguousarray(arrays[name], dtype).data)

    @property
    def count(self) -> int:
        return self._file_size("offsets") // 8 - 1

    @property
    def row_bytes(self) -> int:
        return sum(map(self._file_size, self._arrays)) // max(self.count, 1)

    def window(self, starts: np.ndarray, sizes: np.ndarray) -> EncodedRows:
        """Reads the rows in the ranges `[start, start + size)`, concatenated."""
        edges = np.concatenate([starts, starts + sizes])
        firsts, ends = self._read_ranges("offsets", edges, np.ones_like(edges)).reshape(2, -1)
        dense, labels, lengths = (
            self._read_ranges(name, starts, sizes) for name in ("dense", "labels", "lengths")
        )
        extras = {name: self._read_ranges(name, starts, sizes) for name in self._extras}
        return EncodedRows(dense, labels, lengths, self._read_ranges("ids", firsts, ends - firsts), extras)

    def digest(self) -> bytes:
        """Returns a SHA-256 of the rows, which does not depend on how they were cut into `append` calls."""
        digest = hashlib.sha256()
        for name in ("dense", "labels", "lengths", "ids", *self._extras):
            with (self._folder / name).open("rb") as file:
                while data := file.read(1 << 16):
                    if name == "labels":  # as float32, which earlier runs' fingerprints were taken from
                        data = np.frombuffer(data, self._arrays[name][0]).astype(np.float32).tobytes()
                    # Without their last bits, since logarithms round differently on other processors.
                    digest.update(
                        (np.frombuffer(data, np.uint32) >> 8).tobytes() if name == "dense" else data
                    )
        return digest.digest()

    def _file_size(self, name: str) -> int:
        """Returns the size in bytes of one array's file."""
        return (self._folder / name).stat().st_size

    def _read_ranges(self, name: str, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Reads the ranges `[start, start + size)` of the array `name`, concatenated.

        It avoids a memory map, whose pages would count as the process's memory.
        """
        dtype, shape = self._arrays[name]
        out: np.ndarray = np.empty((sizes.sum(), *shape), dtype)
        width = out.itemsize * math.prod(shape)
        unfilled = out.reshape(-1).view(np.uint8).data
        with (self._folder / name).open("rb") as file:
            for start, size in zip((starts * width).tolist(), (sizes * width).tolist(), strict=True):
                file.seek(start)
                if file.readinto(unfilled[:size]) != size:
                    raise OSError(f"{self._folder / name} is cut short; delete {self._folder.parent}")
                unfilled = unfilled[size:]
        return out
