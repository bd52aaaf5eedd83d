"""The encoder, which turns raw rows into a model's inputs, and its files in a run folder."""

from __future__ import annotations

import hashlib
import json
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distembed.experiment.config import apply_overrides
from distembed.experiment.config.schema import DataConfig
from distembed.experiment.data.batches import Batch, to_batch
from distembed.experiment.data.cells import CellBlock
from distembed.experiment.data.encoded_rows import EncodedRows, transpose_bags
from distembed.experiment.data.features import (
    DenseFeature,
    SparseFeature,
    encode_dense,
    ids_of_distinct_values,
)
from distembed.experiment.data.hashing import hash_text
from distembed.experiment.data.parsing import UNKNOWN
from distembed.experiment.data.public_datasets import data_files
from distembed.experiment.data.reading.columns import WantedColumns, spellings
from distembed.experiment.data.side_files import SideFile
from distembed.experiment.data.staging import StagedFiles
from distembed.experiment.errors import ConfigError, DataError, Report
from distembed.experiment.locations import located
from distembed.files import Location, PathOrUrl, read_bytes, write_bytes
from distembed.job import printable

VERSION = 3  # of encoder.json; 1 and 2 left out the keys that were at their defaults
# The keys of `data` that say how to read a file. `predict` may be given new values for the first ones.
_FILE_KEYS = "columns multi_hot padding separator encoding quoting time_format".split()
_PREDICT_KEYS = [*_FILE_KEYS, "decimal"]
_SAVED_KEYS = [*_FILE_KEYS, *"format label weight user item time history".split()]


@dataclass
class _DataSection:
    """The schema of overrides that may set only `data.*` keys."""

    data: DataConfig = field(default_factory=DataConfig)


def _to_stderr(note: str) -> None:
    print(printable(note), file=sys.stderr)


@dataclass(frozen=True)
class Encoder:
    """Turns a file's rows into a model's inputs. It holds the vocabularies and dense scalings fitted on a
    run's training rows, and the *reading options*: the `data.*` keys that say how to parse a file.
    """

    features: list[SparseFeature]
    scalings: list[DenseFeature]
    config: DataConfig  # only its _SAVED_KEYS count
    usual_mark: str = UNKNOWN  # the training files' decimal mark
    movies: pa.Table | None = None
    decimal: str | None = None  # `data.decimal` for the files that `read` is given; not saved
    kind: str = "binary"  # the built-in task whose rows these are
    label_scalings: list[DenseFeature] = field(default_factory=list)  # for regression
    user_columns: list[str] = field(default_factory=list)  # in retrieval, the user's features
    side_files: list[SideFile] = field(default_factory=list)
    folder: Location | None = field(default=None, compare=False)  # where it was loaded from

    @property
    def dense(self) -> list[str]:
        """The column name of each dense feature. A column of vectors appears once for each element."""
        return [scaling.column for scaling in self.scalings]

    @property
    def dense_columns(self) -> list[str]:
        """The names of the dense features' columns, each once."""
        return [*dict.fromkeys(self.dense)]

    @property
    def dynamic(self) -> list[str]:
        """The names of the features that have a dynamic table."""
        return [feature.name for feature in self.features if feature.mapping == "dynamic"]

    @property
    def columns(self) -> list[str]:
        """The names of the columns that the sparse and dense features read, each once."""
        return [*dict.fromkeys([*(feature.column for feature in self.features), *self.dense])]

    @property
    def label_type(self) -> type:
        """float64 if the labels lie too far from zero for float32, as Unix times do; or else float32."""
        return np.float64 if any(each.needs_float64 for each in self.label_scalings) else np.float32

    def side(self, name: str) -> Encoder:
        """Returns the encoder of only the "user" features or only the "item" features of a ranking task."""
        columns = {column for column in self.columns if (column in self.user_columns) == (name == "user")}
        return replace(
            self,
            features=[feature for feature in self.features if feature.column in columns],
            scalings=[scaling for scaling in self.scalings if scaling.column in columns],
        )

    def batch(self, rows: EncodedRows) -> Batch:
        """Converts encoded rows to a `Batch` of tensors."""
        return to_batch(rows, [feature.name for feature in self.features], len(rows))

    def encode(self, block: CellBlock, labels: np.ndarray) -> EncodedRows:
        """Encodes a block's features, and attaches `labels`."""
        dense, distinct = encode_dense(self.scalings, block), ids_of_distinct_values(self.features, block)
        lengths, ids = np.ones((len(self.features), len(block)), np.uint16), [np.empty(0, np.int32)]
        for i, feature in enumerate(self.features):
            cells = block.columns[feature.column]
            if cells.lengths is not None:
                lengths[i] = cells.lengths
            elif feature.multi_hot:
                setting = f"data.multi_hot.{feature.column}"
                cause = f"found one value, expected a list; use Parquet, or set {setting} to its separator"
                raise block.error(0, feature.column, cause)
            ids.append(distinct[i].take(cells.codes))
        return EncodedRows(
            dense,
            labels.astype(self.label_type),
            lengths.T.copy(),
            transpose_bags(lengths, np.concatenate(ids)),
        )

    @property
    def reading_config(self) -> DataConfig:
        """The `data` section with which files for prediction are read."""
        return DataConfig(**self._reading_options, decimal=self.decimal, dense=self.dense_columns)

    def with_reading(self, overrides: Sequence[str]) -> Encoder:
        """Returns a copy that reads files with other options, given as `data.key=value`."""
        saved = DataConfig(**self._reading_options)
        layer = {name: value for name, value in self._reading_options.items() if value is not None}
        config = apply_overrides(_DataSection, overrides, [{"data": layer}]).data if overrides else saved
        for key, value in vars(config).items():
            if key not in _PREDICT_KEYS and value != getattr(saved, key):
                options = ", ".join(f"data.{option}" for option in _PREDICT_KEYS)
                raise ConfigError(f"data.{key} is fixed by training; a file's reading options are {options}")
        return replace(self, config=config, decimal=config.decimal)

    @contextmanager
    def staged(
        self, path: PathOrUrl, extra_columns: Sequence[str] = (), report: Report = _to_stderr
    ) -> Iterator[StagedFiles]:
        """A context manager that parses a file's feature columns and `extra_columns` into a scratch copy.

        It raises `DataError` on entry if any row cannot be encoded.
        """
        config = self.reading_config
        required = [*dict.fromkeys([*self.columns, *extra_columns])]
        unused = [name for name in (*config.labels, config.weight) if name and name not in required]
        with tempfile.TemporaryDirectory(prefix="distembed-") as scratch:
            staged = StagedFiles(Path(scratch), config, self.movies, report, self.usual_mark, self.side_files)
            for block in staged.read(data_files(path, config), WantedColumns(required, unused)):
                self.encode_unlabelled(block)
            yield staged

    def column_named(self, name: str) -> str:
        """Returns the known column that matches `name` ignoring case and punctuation, or else `name`."""
        config = self.config
        known = [*self.columns, *config.labels, *filter(None, (config.weight, config.user, config.time))]
        alike = (each for each in known if spellings(each) & spellings(name))
        return name if name in known else next(alike, name)

    def encode_unlabelled(self, block: CellBlock) -> EncodedRows:
        """Encodes a block's features, with NaN for every label."""
        return self.encode(block, np.full(len(block), np.nan, np.float32))

    def batches_of(self, block: CellBlock, batch_size: int) -> Iterator[Batch]:
        """Encodes a block, and yields it as batches whose labels are NaN."""
        rows = self.encode_unlabelled(block)
        for first in range(0, len(rows), batch_size):
            some = np.arange(first, min(first + batch_size, len(rows)))
            yield self.batch(rows if len(some) == len(rows) else rows.take(some))

    def read(self, path: PathOrUrl, batch_size: int = 4096, report: Report = _to_stderr) -> Iterator[Batch]:
        """Yields a file's rows in order, as batches with NaN labels. Any `DataError` precedes the first."""
        with self.staged(path, report=report) as staged:
            for block in staged:
                yield from self.batches_of(block, batch_size)

    def save(self, folder: PathOrUrl) -> None:
        """Writes encoder.json, and beside it a Parquet file for each vocabulary and joined file."""
        for name, contents in self.to_files().items():
            write_bytes(located(folder) / name, contents)

    def to_files(self) -> dict[str, bytes]:
        """Returns the contents of the files that `save` writes, by name."""
        files = {}
        for name, table in self._tables(with_spellings=True).items():
            pq.write_table(table, sink := pa.BufferOutputStream())
            files[name] = sink.getvalue().to_pybytes()
        return files | {"encoder.json": json.dumps(self.manifest(), indent=1).encode()}

    @staticmethod
    def load(folder: PathOrUrl) -> Encoder:
        place = located(folder)
        return replace(
            Encoder.from_files(lambda name: read_bytes(place / name), place / "encoder.json"), folder=place
        )

    @staticmethod
    def from_files(read: Callable[[str], bytes], source: object) -> Encoder:
        """Rebuilds an encoder from the files of `to_files`, whose bytes `read` returns by name.

        It reads every version of the format. Raises a `DataError` that names `source` if they are damaged.
        """

        def read_table(name: str) -> pa.Table | None:
            """Reads one of the encoder's Parquet files, or returns None if it has none of that name."""
            if name not in saved["digests"]:
                return None
            return pq.ParquetFile(pa.BufferReader(read(name)), pre_buffer=False).read(use_threads=False)

        try:
            saved = json.loads(read("encoder.json"))
            if saved["version"] not in range(1, VERSION + 1):
                raise ValueError(f"its version is {saved['version']}, and this release reads 1 to {VERSION}")
            features = []
            for i, settings in enumerate(saved["features"]):
                words = read_table(f"vocabulary-{i}.parquet")
                texts = (
                    {}
                    if words is None
                    else {name: words[name].combine_chunks() for name in words.column_names}
                )
                features.append(
                    SparseFeature(**settings, vocabulary=texts.get("value"), spellings=texts.get("spelling"))
                )
            scalings = [DenseFeature(**settings) for settings in saved["scalings"]]
            config = DataConfig(**saved["reading"])
            encoder = Encoder(
                features,
                scalings,
                config,
                saved["usual_mark"],
                read_table("movies.parquet"),
                kind=saved.get("kind", "binary"),
                label_scalings=[DenseFeature(**settings) for settings in saved.get("label_scalings", ())],
                user_columns=saved.get("user_columns", []),
                side_files=[
                    SideFile(
                        settings["key"],
                        settings["numeric"],
                        settings["marks"],
                        read_table(f"side-{i}.parquet"),
                    )
                    for i, settings in enumerate(saved.get("side_files", ()))
                ],
            )
            if encoder.manifest()["digests"] != saved["digests"]:
                raise ValueError("the files beside it are not the ones it was saved with")
        except (OSError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
            raise DataError.at(source, f"cannot load the encoder: {error}") from error
        return encoder

    def manifest(self) -> dict[str, object]:
        """Returns the contents of encoder.json. Encoders with equal manifests encode rows alike."""
        settings = [each.name for each in fields(SparseFeature) if each.repr]
        return {
            "version": VERSION,
            "kind": self.kind,
            "features": [{name: getattr(feature, name) for name in settings} for feature in self.features],
            "scalings": [asdict(scaling) for scaling in self.scalings],
            "label_scalings": [asdict(scaling) for scaling in self.label_scalings],
            "user_columns": self.user_columns,
            "side_files": [
                {"key": side.key, "numeric": side.numeric, "marks": side.decimal_marks}
                for side in self.side_files
            ],
            "reading": self._reading_options,
            "usual_mark": self.usual_mark,
            "digests": {name: _digest(table) for name, table in self._tables().items()},
        }

    @property
    def _reading_options(self) -> dict[str, Any]:
        """The `data.*` keys that encoder.json saves, with their values. Only `next_item` keeps the time."""
        unused = () if self.kind == "next_item" else ("time", "time_format")
        return {key: getattr(self.config, key) for key in _SAVED_KEYS if key not in unused}

    def _tables(self, with_spellings: bool = False) -> dict[str, pa.Table]:
        """Returns the vocabularies and the joined files as Arrow tables, by the name of their saved file.

        `with_spellings` adds each numeric value's original text, such as 07 for 7.
        """
        tables = {}
        for i, feature in enumerate(self.features):
            if feature.vocabulary is not None:
                spelling = (
                    {"spelling": feature.spellings}
                    if with_spellings and feature.spellings is not None
                    else {}
                )
                tables[f"vocabulary-{i}.parquet"] = pa.table({"value": feature.vocabulary, **spelling})
        tables |= {f"side-{i}.parquet": side.table for i, side in enumerate(self.side_files)}
        return tables if self.movies is None else {**tables, "movies.parquet": self.movies}


def _digest(table: pa.Table) -> str:
    """Returns a SHA-256 of a table of text, or of lists of text, in hexadecimal."""
    digest = hashlib.sha256()
    for column in table.columns:
        texts = column.combine_chunks()
        if isinstance(texts, pa.LargeListArray):
            digest.update(texts.value_lengths().to_numpy().astype("<u8").tobytes())
            texts = texts.flatten()
        digest.update(hash_text(texts).astype("<u8").tobytes())
    return digest.hexdigest()
