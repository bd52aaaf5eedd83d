"""Assigns each row a *split* (TRAIN, VALIDATION or TEST), however the rows are cut into files."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from distembed.experiment.config.schema import DataConfig
from distembed.experiment.data.cells import CellBlock
from distembed.experiment.data.hashing import permutation
from distembed.experiment.data.staging import StagedFiles
from distembed.experiment.errors import DataError, counted

SPLITS = ("train", "validation", "test")
TRAIN, VALIDATION, TEST, DROPPED = range(4)
_CHUNK_ROWS = 1 << 16  # each stretch of this many rows gives its exact share to each split
_TIME_SAMPLE = 1 << 18


def split_sizes(config: DataConfig, rows: int) -> tuple[int, int, int]:
    """Returns the (train, validation, test) sizes for `rows` rows. Raises `DataError` if too few."""
    test = 0 if config.eval_path or not config.test_fraction else max(1, round(rows * config.test_fraction))
    validation = (
        max(1, round((rows - test) * config.validation_fraction)) if config.validation_fraction else 0
    )
    if rows - validation - test < 1:
        source = config.path or "data.generated"
        raise DataError(f"{source}: {counted(rows, 'row')} cannot be split into training and held-out rows")
    return rows - validation - test, validation, test


def random_splits(sizes: tuple[int, int, int], seed: int) -> Iterator[np.ndarray]:
    """Yields a random split for every row, in chunks that each keep the proportions of `sizes`."""
    train, validation, test = sizes
    while left := train + validation + test:
        size = min(_CHUNK_ROWS, left)
        tests = test * size // left
        validations = validation * (size - tests) // max(train + validation, 1)
        counts = (size - tests - validations, validations, tests)
        yield np.repeat(np.arange(3, dtype=np.int8), counts)[permutation(size, left, seed, _CHUNK_ROWS)]
        train, validation, test = train - counts[TRAIN], validation - validations, test - tests


class Splitter:
    """An iterable of (block of rows, each row's split). It splits at random, or by `data.time`."""

    def __init__(
        self, staged: StagedFiles, config: DataConfig, seed: int, splits: np.ndarray | None = None
    ) -> None:
        """If `splits` is given, it holds every row's split, and the config's fractions are ignored."""
        self._staged, self._config, self._seed, self._given = staged, config, seed, splits
        if splits is None:
            self._sizes = split_sizes(config, staged.rows)
            self._cuts = None if config.time is None else self._time_cuts(config.time)

    def __iter__(self) -> Iterator[tuple[CellBlock, np.ndarray]]:
        chunks, drawn = self._chunks(), np.empty(0, np.int8) if self._given is None else self._given
        for block in self._staged:
            if self._given is None and self._config.time is not None:
                assert self._cuts is not None
                yield block, np.searchsorted(self._cuts, block.times(self._config.time), "right")
                continue
            while len(drawn) < len(block):
                drawn = np.concatenate([drawn, next(chunks)])
            yield block, drawn[: len(block)]
            drawn = drawn[len(block) :]

    def training(self) -> Iterator[tuple[CellBlock, np.ndarray]]:
        """Yields each block with a mask of its training rows."""
        return ((block, splits == TRAIN) for block, splits in self)

    def _chunks(self) -> Iterator[np.ndarray]:
        """Yields every row's randomly drawn split, in chunks."""
        yield from random_splits(self._sizes, self._seed)

    def _time_cuts(self, column: str) -> np.ndarray:
        """Returns the two times at which the validation and the test rows begin. Large files are sampled."""
        step, first, sample = -(-self._staged.rows // _TIME_SAMPLE), 0, []
        for block in self._staged:
            sample.append(block.times(column)[-first % step :: step].copy())
            first += len(block)
        ordered = np.sort(np.concatenate(sample))
        firsts = np.cumsum(self._sizes[:2]) * len(ordered) // self._staged.rows
        cuts = np.append(ordered, np.inf)[firsts]
        counts = np.bincount(np.searchsorted(cuts, ordered, "right"), minlength=3)
        for split, size, count in zip(SPLITS, self._sizes, counts, strict=True):
            if size and not count:
                cause = f"too many rows share one time in {column!r} to leave any for the {split} split"
                raise DataError(
                    f"{self._config.path}: {cause}; change the fractions or use data.split=random"
                )
        return cuts
