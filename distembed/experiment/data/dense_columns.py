"""Dense columns: each cell is a number, or a vector of numbers of which each is a dense feature."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distembed.experiment.data.cells import CellBlock, Cells
from distembed.experiment.data.hashing import text_bytes
from distembed.experiment.data.parsing import matches, numbers, plain_numbers

MAX_DEVIATIONS = 10  # one wild cell must not blow up a step
MAX_WIDTH = 10_000  # of a vector


@dataclass(frozen=True)
class DenseFeature:
    column: str
    log: bool = False
    mean: float = 0.0
    deviation: float = 1.0
    position: int | None = None  # in a column of vectors, whose features follow each other

    @property
    def needs_float64(self) -> bool:
        return abs(self.mean) > 256 * self.deviation  # below that, float32 resolves 2e-5 of a deviation

    def settings(self) -> dict[str, object]:
        """As encoder.json holds them."""
        return {name: value for name, value in vars(self).items() if value is not None}


def signed_log(values: np.ndarray) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(values)), values)


def encode_dense(features: Sequence[DenseFeature], block: CellBlock) -> np.ndarray:
    """[rows, features] float32. A missing number becomes the mean."""
    dense = np.empty((len(features), len(block)), np.float32)
    if single := [at for at, feature in enumerate(features) if feature.position is None]:
        # All columns' distinct values are scaled at once: a small block's time goes into the calls.
        columns = [features[at].column for at in single]
        sizes = [len(block.columns[column].values) for column in columns]
        settings = np.repeat(_settings([features[at] for at in single]), sizes, 1)
        scaled, first = _scaled(_distinct_numbers(block, columns), *settings), 0
        for at, column, size in zip(single, columns, sizes, strict=True):
            dense[at] = scaled[first : first + size][block.columns[column].codes]
            first += size
    in_vectors = (at for at, feature in enumerate(features) if feature.position is not None)
    for column, group in groupby(in_vectors, lambda at: features[at].column):
        places = list(group)
        settings = _settings([features[at] for at in places])
        dense[places] = _scaled(vectors(block, column, len(places)), *settings).T
    return dense.T.copy()


def _settings(features: Sequence[DenseFeature]) -> np.ndarray:
    return np.array([(feature.log, feature.mean, feature.deviation) for feature in features], np.float64).T


def _scaled(values: np.ndarray, log: np.ndarray, mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    if log.any():
        values = np.where(log > 0, signed_log(values), values)
    scaled = ((values - mean) / deviation).clip(-MAX_DEVIATIONS, MAX_DEVIATIONS)
    return np.where(np.isnan(scaled), 0, scaled).astype(np.float32)


def _distinct_numbers(block: CellBlock, columns: Sequence[str]) -> np.ndarray:
    """The numbers of the columns' distinct values, end to end."""
    cells = [block.columns[column] for column in columns]
    is_text = all(each.lengths is None and each.values.type == pa.string() for each in cells)
    if is_text and all(block.marks[column] == "." for column in columns):
        parsed = plain_numbers(pa.concat_arrays([each.values for each in cells]))
        if parsed is not None:
            return parsed
    return np.concatenate([block.convert(column, numbers) for column in columns])


def holds_vectors(cells: Cells) -> bool:
    """Lists, or text such as `[0.1, 0.2]`."""
    if cells.lengths is not None:
        return True
    return b"[" in text_bytes(cells.values)[0] and bool(matches(cells.values, r"(?s)^\[.*\]$").any())


def vectors(block: CellBlock, column: str, width: int | None = None) -> np.ndarray:
    """[rows, width] float64, with NaN for a missing number or vector. By default the first sets the width."""
    cells, mark = block.columns[column], block.marks[column]
    if cells.lengths is None:  # as pandas, NumPy and JSON write a vector into a text cell
        bare = pc.utf8_trim_whitespace(pc.utf8_trim(cells.values, "[]"))
        cells, mark = Cells.of(pc.split_pattern_regex(bare, r"\s*,\s*|\s+")).take(cells.codes), "."
        block = CellBlock(block.file, block.lines, {column: cells}, {column: mark}, block.origins)
    assert cells.lengths is not None
    parsed, lengths = block.convert(column, numbers, lists=True)[cells.codes], cells.lengths
    alone = np.flatnonzero(lengths == 1)
    filled = lengths > 0
    filled[alone] = ~np.isnan(parsed[lengths.cumsum()[alone] - 1])  # an empty cell splits into one blank
    if width is None:
        width = int(lengths[filled.argmax()]) if filled.any() else 0
    if width > MAX_WIDTH:
        cause = f"a vector of {width:,} numbers is over the limit of {MAX_WIDTH:,}"
        raise block.error(int(filled.argmax()), column, cause)
    if (wrong := filled & (lengths != width)).any():
        row = int(wrong.argmax())
        raise block.error(row, column, f"found {lengths[row]:,} numbers, expected a vector of {width:,}")
    found = np.full((len(lengths), width), np.nan)
    found[filled] = parsed[np.repeat(filled, lengths)].reshape(int(filled.sum()), width)
    return found
