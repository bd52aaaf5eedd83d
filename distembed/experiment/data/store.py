"""A split's encoded rows on disk: flat arrays, so that any run of rows is a few reads."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np

from distembed.experiment.data.rows import Rows


class StoredSplit:
    def __init__(self, folder: Path, dense: int, features: int) -> None:
        self._folder = folder
        self._arrays: dict[str, tuple[type, tuple[int, ...]]] = {
            "dense": (np.float32, (dense,)),
            "labels": (np.float32, ()),
            "lengths": (np.uint16, (features,)),
            "ids": (np.int32, ()),
            "offsets": (np.int64, ()),  # of each row's ids, and of their end
        }

    def create(self) -> None:
        self._folder.mkdir()
        for name in self._arrays:
            (self._folder / name).write_bytes(bytes(8 if name == "offsets" else 0))

    def append(self, rows: Rows) -> None:
        offsets = self._size("ids") // 4 + rows.offsets[1:]
        for name, (dtype, _) in self._arrays.items():
            with (self._folder / name).open("ab") as file:
                file.write(
                    np.ascontiguousarray(offsets if name == "offsets" else getattr(rows, name), dtype).data
                )

    @property
    def count(self) -> int:
        return self._size("labels") // 4

    @property
    def row_bytes(self) -> int:
        return sum(map(self._size, self._arrays)) // max(self.count, 1)

    def window(self, starts: np.ndarray, sizes: np.ndarray) -> Rows:
        edges = np.concatenate([starts, starts + sizes])
        firsts, ends = self._read("offsets", edges, np.ones_like(edges)).reshape(2, -1)
        dense, labels, lengths = (self._read(name, starts, sizes) for name in ("dense", "labels", "lengths"))
        return Rows(dense, labels, lengths, self._read("ids", firsts, ends - firsts))

    def _size(self, name: str) -> int:
        return (self._folder / name).stat().st_size

    def _read(self, name: str, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Not a memory map, whose pages would count as the process's memory."""
        dtype, shape = self._arrays[name]
        out: np.ndarray = np.empty((sizes.sum(), *shape), dtype)
        width = out.itemsize * math.prod(shape)
        room = out.reshape(-1).view(np.uint8).data
        with (self._folder / name).open("rb") as file:
            for start, size in zip((starts * width).tolist(), (sizes * width).tolist(), strict=True):
                file.seek(start)
                if file.readinto(room[:size]) != size:
                    raise OSError(f"{self._folder / name} is cut short; delete {self._folder.parent}")
                room = room[size:]
        return out
