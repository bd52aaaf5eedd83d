"""From the files that a config names to a folder of encoded rows."""

from __future__ import annotations

import hashlib
import json
import tempfile
from collections.abc import Iterable
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path

import numpy as np

from distembed.experiment.data.cells import Block
from distembed.experiment.data.config import SPLITS, DataConfig
from distembed.experiment.data.encoder import Encoder
from distembed.experiment.data.errors import DataError
from distembed.experiment.data.fitting import block_labels, fit
from distembed.experiment.data.formats import data_files
from distembed.experiment.data.movies import find_movies, read_movies
from distembed.experiment.data.reading import Wanted
from distembed.experiment.data.roles import assign_roles, wanted_columns
from distembed.experiment.data.rows import Rows
from distembed.experiment.data.splitting import TEST, Splitter
from distembed.experiment.data.staging import Staged
from distembed.experiment.data.store import StoredSplit
from distembed.experiment.data.threads import in_order

_VERSION = 1  # raise it whenever the same files would give other rows, so that no old cache is used


class Preparation:
    def __init__(self, config: DataConfig, seed: int, encoder: Encoder | None) -> None:
        assert config.path is not None
        self._config, self._seed, self._saved = config, seed, encoder
        self._eval_files = data_files(config.eval_path, config) if config.eval_path else []
        held_out = {file.resolve() for file in self._eval_files}
        self.files = [file for file in data_files(config.path, config) if file.resolve() not in held_out]
        if not self.files:
            raise DataError(f"data.eval_path covers all of {config.path}, which leaves nothing to train on")
        self._movies = None if encoder else find_movies(self.files[0], config)
        self._notes: list[str] = []

    @property
    def key(self) -> str:
        """Changes with anything that the encoded rows depend on."""
        files = [*self.files, *self._eval_files, *([self._movies] if self._movies else [])]
        stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_ctime_ns) for file in files]
        config, encoder = replace(self._config, cache_dir=None), self._saved and self._saved.manifest()
        text = json.dumps([_VERSION, self._seed, asdict(config), stamps, encoder])
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def write(self, folder: Path) -> None:
        config = self._config
        blocks: Iterable[tuple[Block, np.ndarray]]
        with tempfile.TemporaryDirectory(dir=folder) as name:
            scratch = Path(name)
            if (encoder := self._saved) is None:
                encoder, blocks = self._fit(scratch)
            else:
                blocks = Splitter(self._stage(scratch, self.files, encoder, config.time), config, self._seed)
            if self._eval_files:
                held_out = self._stage(scratch, self._eval_files, encoder, None)
                blocks = chain(blocks, ((block, np.full(len(block), TEST)) for block in held_out))
            self._store(folder, encoder, blocks)
        encoder.save(folder / "encoder")
        (folder / "notes.json").write_text(json.dumps(self._notes))

    def _fit(self, scratch: Path) -> tuple[Encoder, Splitter]:
        config, report = self._config, self._notes.append
        movies = read_movies(self._movies, config, report) if self._movies else None
        staged = _read(Staged(scratch, config, movies, report), self.files, wanted_columns(config))
        splitter = Splitter(staged, config, self._seed)
        roles = assign_roles(staged.columns, splitter, config, report)
        return Encoder(*fit(splitter, roles, config, report), config, staged.usual_mark, movies), splitter

    def _stage(self, scratch: Path, files: list[Path], encoder: Encoder, time: str | None) -> Staged:
        """Reads the columns that a fitted encoder needs."""
        names = [name for name in dict.fromkeys([self._config.label, time, *encoder.columns]) if name]
        staged = Staged(scratch, self._config, encoder.movies, self._notes.append, encoder.usual_mark)
        return _read(staged, files, Wanted(names))

    def _store(self, folder: Path, encoder: Encoder, blocks: Iterable[tuple[Block, np.ndarray]]) -> None:
        def encode(pair: tuple[Block, np.ndarray]) -> list[Rows]:
            block, splits = pair
            rows = encoder.encode(block, block_labels(block, self._config))
            return [rows.take(np.flatnonzero(splits == split)) for split in range(len(SPLITS))]

        stores = stored_splits(folder, encoder).values()
        for store in stores:
            store.create()
        for parts in in_order(encode, blocks):
            for store, rows in zip(stores, parts, strict=True):
                store.append(rows)


def _read(staged: Staged, files: list[Path], wanted: Wanted) -> Staged:
    if not staged.read(files, wanted).rows:
        raise DataError.at(files[0], "the file has no rows")
    return staged


def stored_splits(folder: Path, encoder: Encoder) -> dict[str, StoredSplit]:
    return {name: StoredSplit(folder / name, len(encoder.dense), len(encoder.features)) for name in SPLITS}


def stored_notes(folder: Path) -> list[str]:
    return json.loads((folder / "notes.json").read_text())
