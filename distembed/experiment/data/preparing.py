"""From the files that a config names to a folder of encoded rows."""

from __future__ import annotations

import hashlib
import json
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from distembed.experiment.data.config import SPLITS, DataConfig
from distembed.experiment.data.encoder import Encoder
from distembed.experiment.data.errors import DataError
from distembed.experiment.data.fitting import block_labels, fit
from distembed.experiment.data.formats import data_files
from distembed.experiment.data.movies import find_movies, read_movies
from distembed.experiment.data.reading import Wanted
from distembed.experiment.data.roles import assign_roles, wanted_columns
from distembed.experiment.data.splitting import TEST, Splitter
from distembed.experiment.data.staging import Staged
from distembed.experiment.data.store import StoredSplit

_VERSION = 1  # raise it whenever the same files would give other rows, so that no old cache is used


class Preparation:
    def __init__(self, config: DataConfig, seed: int, encoder: Encoder | None) -> None:
        assert config.path is not None
        self._config, self._seed, self._encoder = config, seed, encoder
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
        config, encoder = replace(self._config, cache_dir=None), self._encoder and self._encoder.manifest()
        text = json.dumps([_VERSION, self._seed, asdict(config), stamps, encoder])
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def write(self, folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            encoder, splitter = (
                self._fit(Path(scratch)) if self._encoder is None else self._reuse(Path(scratch))
            )
            passes = [iter(splitter)]
            if self._eval_files:
                staged = Staged(
                    Path(scratch), self._config, encoder.movies, self._notes.append, encoder.usual_mark
                )
                _read(staged, self._eval_files, Wanted([str(self._config.label), *encoder.columns]))
                passes.append((block, np.full(len(block), TEST)) for block in staged)
            stores = list(stored_splits(folder, encoder).values())
            for store in stores:
                store.create()
            for block, splits in (pair for blocks in passes for pair in blocks):
                rows = encoder.encode(block, block_labels(block, self._config))
                for split, store in enumerate(stores):
                    store.append(rows.take(np.flatnonzero(splits == split)))
        encoder.save(folder / "encoder")
        (folder / "notes.json").write_text(json.dumps(self._notes))

    def _fit(self, scratch: Path) -> tuple[Encoder, Splitter]:
        config, report = self._config, self._notes.append
        movies = read_movies(self._movies, config, report) if self._movies else None
        staged = _read(Staged(scratch, config, movies, report), self.files, wanted_columns(config))
        splitter = Splitter(staged, config, self._seed)
        features, scalings = fit(
            splitter, assign_roles(staged.columns, splitter, config, report), config, report
        )
        return Encoder(features, scalings, config, staged.usual_mark, movies), splitter

    def _reuse(self, scratch: Path) -> tuple[Encoder, Splitter]:
        config, encoder = self._config, self._encoder
        assert encoder is not None
        names = [name for name in dict.fromkeys([config.label, config.time, *encoder.columns]) if name]
        staged = Staged(scratch, config, encoder.movies, self._notes.append, encoder.usual_mark)
        return encoder, Splitter(_read(staged, self.files, Wanted(names)), config, self._seed)


def _read(staged: Staged, files: list[Path], wanted: Wanted) -> Staged:
    if not staged.read(files, wanted).rows:
        raise DataError.at(files[0], "the file has no rows")
    return staged


def stored_splits(folder: Path, encoder: Encoder) -> dict[str, StoredSplit]:
    return {name: StoredSplit(folder / name, len(encoder.dense), len(encoder.features)) for name in SPLITS}


def stored_notes(folder: Path) -> list[str]:
    return json.loads((folder / "notes.json").read_text())
