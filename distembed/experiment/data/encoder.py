"""What was learnt from the training rows: enough to encode any other file in the same way."""

from __future__ import annotations

import hashlib
import json
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distembed.experiment.data.batches import Batch, to_batch
from distembed.experiment.data.cells import Block
from distembed.experiment.data.config import DataConfig
from distembed.experiment.data.errors import DataError, Report
from distembed.experiment.data.features import DenseFeature, SparseFeature
from distembed.experiment.data.formats import data_files
from distembed.experiment.data.hashing import hash_text
from distembed.experiment.data.reading import Wanted
from distembed.experiment.data.rows import Rows, transposed
from distembed.experiment.data.staging import Staged
from distembed.experiment.data.values import UNKNOWN

VERSION = 1
# The settings that say how to read a file, as opposed to which file or how to fit.
_READING = (
    "format",
    "columns",
    "label",
    "multi_hot",
    "padding",
    "separator",
    "encoding",
    "quoting",
)


def _to_stderr(note: str) -> None:
    print(note, file=sys.stderr)


@dataclass(frozen=True)
class Encoder:
    features: list[SparseFeature]
    scalings: list[DenseFeature]
    config: DataConfig  # only its _READING settings count
    usual_mark: str = UNKNOWN  # the training files' decimal mark
    movies: pa.Table | None = None

    @property
    def dense(self) -> list[str]:
        return [scaling.column for scaling in self.scalings]

    @property
    def columns(self) -> list[str]:
        return [*dict.fromkeys([*(feature.column for feature in self.features), *self.dense])]

    def encode(self, block: Block, labels: np.ndarray) -> Rows:
        dense = np.empty((len(self.scalings), len(block)), np.float32)
        for at, scaling in enumerate(self.scalings):
            dense[at] = block.per_row(scaling.column, scaling.scaled)
        lengths, ids = np.ones((len(self.features), len(block)), np.uint16), []
        for at, feature in enumerate(self.features):
            cells = block.columns[feature.column]
            if cells.lengths is not None:
                lengths[at] = cells.lengths
            elif feature.multi_hot:
                cause = "found one value, expected a list; use Parquet, or train with data.multi_hot set"
                raise block.error(0, feature.column, cause)
            ids.append(block.convert(feature.column, feature.ids, lists=True)[cells.codes])
        return Rows(dense.T.copy(), labels, lengths.T.copy(), transposed(lengths, np.concatenate(ids)))

    def read(self, path: str | Path, batch_size: int = 4096, report: Report = _to_stderr) -> Iterator[Batch]:
        """Every row of a file, in order, ignoring any labels. A fault is raised before the first batch."""
        keys, label = [feature.name for feature in self.features], self.config.label
        wanted = Wanted(self.columns, [] if label is None else [label])
        config = DataConfig(**self._reading)
        with tempfile.TemporaryDirectory(prefix="distembed-") as scratch:
            staged = Staged(Path(scratch), config, self.movies, report, self.usual_mark)
            for block in staged.read(data_files(path, config), wanted):
                self.encode(block, np.empty(len(block), np.float32))
            for block in staged:
                rows = self.encode(block, np.full(len(block), np.nan, np.float32))
                for first in range(0, len(rows), batch_size):
                    part = rows.take(np.arange(first, min(first + batch_size, len(rows))))
                    yield to_batch(part, keys, len(part))

    def save(self, folder: str | Path) -> None:
        """Writes encoder.json, and beside it a Parquet file for each vocabulary."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        for name, table in self._tables().items():
            with (folder / name).open("wb") as file:
                pq.write_table(table, file)
        (folder / "encoder.json").write_text(json.dumps(self.manifest(), indent=1), "utf-8")

    @staticmethod
    def load(folder: str | Path) -> Encoder:
        path = Path(folder) / "encoder.json"

        def table(name: str) -> pa.Table | None:
            if name not in saved["digests"]:
                return None
            with (path.parent / name).open("rb") as file:
                return pq.ParquetFile(file, pre_buffer=False).read(use_threads=False)

        try:
            saved = json.loads(path.read_text("utf-8"))
            if saved["version"] != VERSION:
                raise ValueError(f"its version is {saved['version']}, and this release reads {VERSION}")
            features = []
            for at, settings in enumerate(saved["features"]):
                words = table(f"vocabulary-{at}.parquet")
                vocabulary = None if words is None else words["value"].combine_chunks()
                features.append(SparseFeature(**settings, vocabulary=vocabulary))
            scalings = [DenseFeature(**settings) for settings in saved["scalings"]]
            config = DataConfig(**saved["reading"])
            encoder = Encoder(features, scalings, config, saved["usual_mark"], table("movies.parquet"))
            if encoder.manifest() != saved:
                raise ValueError("the files beside it are not the ones it was saved with")
        except (OSError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
            raise DataError.at(path, f"cannot load the encoder: {error}") from error
        return encoder

    def manifest(self) -> dict[str, object]:
        """Equal for two encoders only if they encode alike."""
        settings = [field.name for field in fields(SparseFeature) if field.name != "vocabulary"]
        return {
            "version": VERSION,
            "features": [{name: getattr(feature, name) for name in settings} for feature in self.features],
            "scalings": [asdict(scaling) for scaling in self.scalings],
            "reading": self._reading,
            "usual_mark": self.usual_mark,
            "digests": {name: _digest(table) for name, table in self._tables().items()},
        }

    @property
    def _reading(self) -> dict[str, Any]:
        return {key: getattr(self.config, key) for key in _READING}

    def _tables(self) -> dict[str, pa.Table]:
        tables = {
            f"vocabulary-{at}.parquet": pa.table({"value": feature.vocabulary})
            for at, feature in enumerate(self.features)
            if feature.vocabulary is not None
        }
        return tables if self.movies is None else {**tables, "movies.parquet": self.movies}


def _digest(table: pa.Table) -> str:
    digest = hashlib.sha256()
    for column in table.columns:
        digest.update(hash_text(column.combine_chunks()).astype("<u8").tobytes())
    return digest.hexdigest()
