"""Opens the data that a config names, and encodes its files into a folder of rows once per machine."""

from __future__ import annotations

import hashlib
import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

from distembed.experiment.config.schema import DataConfig, GeneratedConfig
from distembed.experiment.data.batches import Batch, RowOrder, SplitSource, rank_shares, to_batch
from distembed.experiment.data.cells import CellBlock
from distembed.experiment.data.column_roles import assign_roles, check_inferred_dense, wanted_columns
from distembed.experiment.data.encoded_rows import EncodedRows, StoredSplit
from distembed.experiment.data.encoder import Encoder
from distembed.experiment.data.fitting import block_labels, fit
from distembed.experiment.data.generated import (
    ClickLog,
    GeneratedSplit,
    generated_encoder,
    with_dynamic_tables,
)
from distembed.experiment.data.public_datasets import data_files, find_movies, read_movies, with_defaults
from distembed.experiment.data.reading.columns import WantedColumns
from distembed.experiment.data.reading.files import FoundFile
from distembed.experiment.data.shared_folder import SharedFolder
from distembed.experiment.data.splitting import SPLITS, TEST, TRAIN, Splitter, split_sizes
from distembed.experiment.data.staging import StagedFiles
from distembed.experiment.data.thread_map import thread_map
from distembed.experiment.errors import DataError

_CACHE_VERSION = 2  # raise it whenever the same files would give other rows, so that no old cache is used


@dataclass(frozen=True)
class Dataset:
    encoder: Encoder
    description: str  # one line
    notes: list[str]  # for the user: what was inferred, skipped or hashed
    _sources: Mapping[str, SplitSource]
    _seed: int
    _folder: SharedFolder | None = None  # the rows on disk last as long as this does
    # Of the encoded rows at `data.path`: the same however they are saved, and wherever. None if generated.
    fingerprint: str | None = None

    @property
    def rows(self) -> dict[str, int]:
        return {split: source.count for split, source in self._sources.items()}

    def batches(
        self,
        split: str,
        batch_size: int,
        *,
        rank: int = 0,
        world_size: int = 1,
        epoch: int = 0,
        start: int = 0,
    ) -> Iterator[Batch]:
        """This rank's share of each global batch from number `start` on. Only training rows are shuffled."""
        if batch_size < 1 or start < 0 or not 0 <= rank < world_size:
            raise ValueError(f"cannot make batches with {batch_size=}, {start=}, {rank=} and {world_size=}")
        source = self._sources[split]
        order = RowOrder(source, (self._seed, epoch) if split == "train" else None)
        keys = [feature.name for feature in self.encoder.features]
        for first, stop, size in rank_shares(source.count, batch_size, rank, world_size, start):
            yield to_batch(order.rows(first, stop), keys, size)


def open_data(config: DataConfig, seed: int, encoder: Encoder | None = None) -> Dataset:
    """Splits the data and encodes it, with `encoder` or with one fitted on the training rows."""
    config, seed = with_defaults(config), seed % 2**64
    _check_keys_agree(config)
    return _generate(config, seed, encoder) if config.path is None else _open_files(config, seed, encoder)


def _check_keys_agree(config: DataConfig) -> None:
    """The schema has checked each value alone."""
    if config.path is None:
        read = ["generated", "test_fraction", "validation_fraction"]
        read += ["dynamic", "table_rows"] if config.dynamic else []
        for key, default in vars(DataConfig()).items():
            if key not in read and vars(config)[key] != default:
                raise DataError(f"data.{key} is set but data.path is not: add data.path=FILE_OR_FOLDER")
        rows, ids = config.generated.rows, config.generated.ids_per_sample
        if not rows:
            raise DataError("data.generated.rows is [], expected at least one table")
        if len(ids) != len(rows):
            expected = f"{len(rows)} numbers, as in data.generated.rows"
            raise DataError(f"data.generated.ids_per_sample is {ids}, expected {expected}")
    elif config.generated != GeneratedConfig():
        raise DataError("data.generated is set, but the rows come from data.path: remove one of them")
    elif config.label is None:
        raise DataError("data.label is not set: name the column to predict, as in data.label=click")
    elif (config.split == "time") != (config.time is not None):
        raise DataError("data.split=time and data.time=COLUMN go together: set both or neither")


def _generate(config: DataConfig, seed: int, saved: Encoder | None) -> Dataset:
    sizes = split_sizes(config, config.generated.samples)
    encoder = with_dynamic_tables(generated_encoder(config.generated), config, sizes[TRAIN])
    if saved is not None and saved.manifest() != encoder.manifest():
        raise DataError("the saved encoder was made for other data than data.generated describes")
    log = ClickLog(config.generated, seed)
    sources = {split: GeneratedSplit(log, sum(sizes[:at]), sizes[at]) for at, split in enumerate(SPLITS)}
    description = f"a generated click log of {sum(sizes):,} rows (not real data; set data.path to use yours)"
    return Dataset(encoder, description, [], sources, seed)


def _open_files(config: DataConfig, seed: int, encoder: Encoder | None) -> Dataset:
    preparation = Preparation(config, seed, encoder)
    try:
        folder = SharedFolder(preparation.key, config.cache_dir)
        folder.fill(preparation.write)
    except OSError as error:
        cause = "cannot keep the encoded rows; set data.cache_dir to a writable folder with room for them"
        raise DataError(f"{config.path}: {cause} ({error})") from error
    encoder = encoder or Encoder.load(folder.path / "encoder")
    sources = stored_splits(folder.path, encoder)
    first, *others = preparation.files
    origin = f"{1 + len(others)} files at {config.path}" if others else str(first.path)
    origin += f" and {config.eval_path}" if config.eval_path else ""
    description = f"{sum(source.count for source in sources.values()):,} rows from {origin}"
    about = json.loads((folder.path / "about.json").read_text())
    return Dataset(encoder, description, about["notes"], sources, seed, folder, about["fingerprint"])


class Preparation:
    def __init__(self, config: DataConfig, seed: int, encoder: Encoder | None) -> None:
        assert config.path is not None
        self._config, self._seed, self._saved = config, seed, encoder
        self._eval_files = data_files(config.eval_path, config) if config.eval_path else []
        held_out = {file.path.resolve() for file in self._eval_files}
        self.files = [file for file in data_files(config.path, config) if file.path.resolve() not in held_out]
        if not self.files:
            raise DataError(f"data.eval_path covers all of {config.path}, which leaves nothing to train on")
        self._movies = None if encoder else find_movies(self.files[0].path, config)
        self._notes: list[str] = []

    @property
    def key(self) -> str:
        """Changes with anything that the encoded rows depend on."""
        files = [file.path for file in (*self.files, *self._eval_files)]
        files += [self._movies] if self._movies else []
        stamps = [
            (str(file), str(file.resolve()), file.stat().st_size, file.stat().st_ctime_ns) for file in files
        ]
        config, encoder = replace(self._config, cache_dir=None), self._saved and self._saved.manifest()
        text = json.dumps([_CACHE_VERSION, self._seed, asdict(config), stamps, encoder])
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def write(self, folder: Path) -> None:
        config = self._config
        blocks: Iterable[tuple[CellBlock, np.ndarray]]
        with tempfile.TemporaryDirectory(dir=folder) as name:
            scratch = Path(name)
            if (encoder := self._saved) is None:
                encoder, blocks = self._fit(scratch)
            else:
                blocks = Splitter(self._stage(scratch, self.files, encoder, config.time), config, self._seed)
            if self._eval_files:
                held_out = self._stage(scratch, self._eval_files, encoder, None)
                if self._saved is None and config.sparse is None and config.dense is None:
                    for block in held_out:
                        check_inferred_dense(block, encoder.dense)
                blocks = chain(blocks, ((block, np.full(len(block), TEST)) for block in held_out))
            self._store(folder, encoder, blocks)
        encoder.save(folder / "encoder")
        splits = stored_splits(folder, encoder)
        if self._eval_files:
            del splits["test"]  # a resumed run may be tested on other rows
        fingerprint = hashlib.sha256(b"".join(split.digest() for split in splits.values())).hexdigest()
        (folder / "about.json").write_text(json.dumps({"notes": self._notes, "fingerprint": fingerprint}))

    def _fit(self, scratch: Path) -> tuple[Encoder, Splitter]:
        config, report = self._config, self._notes.append
        movies = read_movies(self._movies, config, report) if self._movies else None
        staged = _staged(StagedFiles(scratch, config, movies, report), self.files, wanted_columns(config))
        splitter = Splitter(staged, config, self._seed)
        roles = assign_roles(staged.columns, splitter, config, report)
        return Encoder(*fit(splitter, roles, config, report), config, staged.usual_mark, movies), splitter

    def _stage(
        self, scratch: Path, files: list[FoundFile], encoder: Encoder, time: str | None
    ) -> StagedFiles:
        """Reads the columns that a fitted encoder needs."""
        names = [name for name in dict.fromkeys([self._config.label, time, *encoder.columns]) if name]
        staged = StagedFiles(scratch, self._config, encoder.movies, self._notes.append, encoder.usual_mark)
        return _staged(staged, files, WantedColumns(names))

    def _store(self, folder: Path, encoder: Encoder, blocks: Iterable[tuple[CellBlock, np.ndarray]]) -> None:
        def encode(pair: tuple[CellBlock, np.ndarray]) -> list[EncodedRows]:
            block, splits = pair
            rows = encoder.encode(block, block_labels(block, self._config))
            return [rows.take(np.flatnonzero(splits == split)) for split in range(len(SPLITS))]

        stores = stored_splits(folder, encoder).values()
        for store in stores:
            store.create()
        for parts in thread_map(encode, blocks):
            for store, rows in zip(stores, parts, strict=True):
                store.append(rows)


def _staged(staged: StagedFiles, files: list[FoundFile], wanted: WantedColumns) -> StagedFiles:
    if not staged.read(files, wanted).rows:
        raise DataError.at(files[0].path, "the file has no rows")
    return staged


def stored_splits(folder: Path, encoder: Encoder) -> dict[str, StoredSplit]:
    dense, features, id_type = (
        len(encoder.dense),
        len(encoder.features),
        np.int64 if encoder.dynamic else np.int32,
    )
    return {name: StoredSplit(folder / name, dense, features, id_type) for name in SPLITS}
