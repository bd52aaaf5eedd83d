"""Reads the files that a config names, fits an encoder, and writes a folder of encoded rows."""

from __future__ import annotations

import hashlib
import json
import tempfile
from collections.abc import Iterable
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from distembed.experiment.config.schema import RANKING_TASKS, DataConfig
from distembed.experiment.data.cells import CellBlock
from distembed.experiment.data.column_roles import (
    ColumnRoles,
    assign_roles,
    check_inferred_dense,
    named_features,
    other_columns,
    wanted_columns,
)
from distembed.experiment.data.encoded_rows import EncodedRows, StoredSplit
from distembed.experiment.data.encoder import Encoder, SparseFeature
from distembed.experiment.data.fitting import block_labels, block_weights, fit
from distembed.experiment.data.growing import EarlierModel, grow
from distembed.experiment.data.hashing import hash_text
from distembed.experiment.data.interaction_reader import InteractionReader
from distembed.experiment.data.parsing import UNKNOWN, as_ids
from distembed.experiment.data.public_datasets import data_files, find_movies, read_movies, with_defaults
from distembed.experiment.data.reading.columns import WantedColumns
from distembed.experiment.data.reading.files import FoundFile, find_files
from distembed.experiment.data.splitting import SPLITS, TEST, TRAIN, Splitter
from distembed.experiment.data.staging import StagedFiles, read_side_file
from distembed.experiment.data.thread_map import thread_map
from distembed.experiment.errors import DataError, quoted_value
from distembed.experiment.locations import identity, located, size_and_version
from distembed.files import Location

_CACHE_VERSION = 5  # raise it whenever the same files would give other rows, so that no old cache is used
INTERACTIONS = "interactions.safetensors"


class Preparation:
    def __init__(
        self, config: DataConfig, seed: int, encoder: Encoder | None, kind: str, earlier: EarlierModel | None
    ) -> None:
        """The rows are encoded with `encoder`; or else with one that grows from `earlier`, or a new one."""
        assert config.path is not None
        self._earlier = earlier
        self._config, self._seed, self._saved, self._kind = config, seed, encoder, kind
        self._eval_files = data_files(config.eval_path, config) if config.eval_path else []
        held_out = {identity(file.path) for file in self._eval_files}
        self.files = [file for file in data_files(config.path, config) if identity(file.path) not in held_out]
        if not self.files:
            raise DataError(f"data.eval_path covers all of {config.path}, which leaves nothing to train on")
        self.files = _without_side_files(self.files, config)
        self._movies = None if encoder else find_movies(self.files[0].path, config)
        self._notes: list[str] = []

    @property
    def key(self) -> str:
        """Changes with anything that the encoded rows depend on."""
        sides = [] if self._saved else chain(*map(find_files, self._config.join.values()))
        files = [file.path for file in (*self.files, *self._eval_files, *sides)]
        files += [self._movies] if self._movies else []
        stamps = [(str(file), identity(file), _stamp(file)) for file in files]
        config, encoder = replace(self._config, cache_dir=None), self._saved and self._saved.manifest()
        earlier = self._earlier and self._earlier.key
        text = json.dumps([_CACHE_VERSION, self._seed, self._kind, asdict(config), stamps, encoder, earlier])
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def write(self, folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=folder) as name:
            write = self._write_interactions if self._kind in RANKING_TASKS else self._write_labelled
            encoder, fingerprint, mean_weight = write(folder, Path(name))
        if not mean_weight:
            cause = "every training row has weight 0, so there is nothing to learn"
            raise DataError(f"{self._config.path}, column {self._config.weight!r}: {cause}")
        encoder.save(folder / "encoder")
        about = {"notes": self._notes, "fingerprint": fingerprint, "mean_weight": mean_weight}
        (folder / "about.json").write_text(json.dumps(about))

    def _write_labelled(self, folder: Path, scratch: Path) -> tuple[Encoder, str, float]:
        """The encoder, the rows' fingerprint and the mean weight of the training rows."""
        config = self._config
        staged, encoder = self._stage_training(scratch)
        splitter = Splitter(staged, config, self._seed)
        if self._earlier is not None:
            encoder = self._grow(encoder, splitter, self._earlier)
        elif self._saved is None:
            encoder = self._fit(
                encoder, splitter, assign_roles(staged.columns, splitter, config, self._notes.append)
            )
        blocks: Iterable[tuple[CellBlock, np.ndarray]] = splitter
        if self._eval_files:
            held_out = self._stage(scratch, self._eval_files, encoder, encoder.columns)
            if not (self._saved or self._earlier) and config.sparse is None and config.dense is None:
                for block in held_out:
                    check_inferred_dense(block, encoder.dense)
            blocks = chain(blocks, ((block, np.full(len(block), TEST)) for block in held_out))
        splits = stored_splits(folder, encoder)
        weight = self._store([*splits.values()], encoder, blocks)
        if self._eval_files:
            del splits["test"]  # a resumed run may be tested on other rows
        fingerprint = hashlib.sha256(b"".join(split.digest() for split in splits.values())).hexdigest()
        return encoder, fingerprint, 1.0 if config.weight is None else weight / splits["train"].count

    def _write_interactions(self, folder: Path, scratch: Path) -> tuple[Encoder, str, float]:
        config, report = self._config, self._notes.append
        staged, encoder = self._stage_training(scratch)
        every = [staged]
        if self._eval_files:  # which of the columns are features is not known yet
            every.append(self._stage(scratch, self._eval_files, encoder, []))
        reader = InteractionReader(every, config, self._kind, self._seed, report, self._saved is None)
        if self._earlier is not None:
            encoder = self._grow(encoder, reader.splitter, self._earlier)
        elif self._saved is None:
            sides = self._sides(staged.columns, reader)
            ids = [column for column in (config.user, config.item) if column is not None and column in sides]
            encoder = self._fit(
                encoder, reader.splitter, assign_roles([*sides], reader.splitter, config, report, ids)
            )
            encoder = replace(
                encoder, user_columns=[each for each in encoder.columns if sides[each] == "user"]
            )
            for side in ("user", "item") if encoder.user_columns else ("item",):
                report(f"the {side}'s features: {', '.join(encoder.side(side).columns)}")
        if self._eval_files:
            every = [staged, self._stage(scratch, self._eval_files, encoder, encoder.columns)]
        found = reader.encode(encoder, every, report)
        (folder / INTERACTIONS).write_bytes(found.to_bytes())
        self._notes = [*dict.fromkeys(self._notes)]  # the test files were read twice
        mean_weight = (
            float(found.weight[found.training].mean(dtype=np.float64)) if len(found.training) else 1.0
        )
        return encoder, found.digest(with_test=not self._eval_files), mean_weight

    def _sides(self, columns: list[str], reader: InteractionReader) -> dict[str, str]:
        """The columns that can be features in a ranking task, each with its side: the user or the item."""
        config, towers = self._config, self._kind == "retrieval"
        assert config.user is not None and config.item is not None
        if not towers and config.user in named_features(config):
            raise DataError(
                f"the task next_item knows a user by their items, so {quoted_value(config.user)} cannot be a "
                "feature; leave it out of data.sparse"
            )
        named = [column for column in named_features(config) if column not in (config.user, config.item)]
        inferred = [
            column
            for column in columns
            if config.sparse is None and column not in (*other_columns(config), *named)
        ]
        sides = reader.describing([*named, *inferred])
        cause = f"differs between rows of one item{', and of one user' if towers else ''}"
        for column in named:
            if column not in sides:
                raise DataError(
                    f"{config.path}: column {quoted_value(column)} {cause}, so the task {self._kind} cannot "
                    "use it; leave it out of the features"
                )
        if unused := [column for column in inferred if column not in sides]:
            self._notes.append(f"left out, since each {cause}: {', '.join(unused)}")
        return sides | {config.item: "item"} | ({config.user: "user"} if towers else {})

    def _stage_training(self, scratch: Path) -> tuple[StagedFiles, Encoder]:
        """The rows at `data.path`; and the saved encoder, or one that so far only knows how to read."""
        config, report = self._config, self._notes.append
        if self._saved is not None:
            columns = [*filter(None, [config.time]), *self._saved.columns]
            return self._stage(scratch, self.files, self._saved, columns), self._saved
        movies = read_movies(self._movies, config, report) if self._movies else None
        sides = [read_side_file(scratch, key, config, report) for key in config.join]
        wanted, mark = wanted_columns(config), UNKNOWN
        if self._earlier is not None:
            before = self._earlier.encoder
            wanted = WantedColumns([*dict.fromkeys([*other_columns(config), *before.columns])])
            mark = before.usual_mark
        staged = _read_all(StagedFiles(scratch, config, movies, report, mark, sides), self.files, wanted)
        mark = mark if staged.usual_mark == UNKNOWN else staged.usual_mark
        return staged, Encoder([], [], config, mark, movies, kind=self._kind, side_files=sides)

    def _fit(self, reading: Encoder, splitter: Splitter, roles: ColumnRoles) -> Encoder:
        features, scalings, targets = fit(splitter, roles, self._config, self._kind, self._notes.append)
        return _with_used_sides(
            replace(reading, features=features, scalings=scalings, label_scalings=targets)
        )

    def _grow(self, reading: Encoder, splitter: Splitter, earlier: EarlierModel) -> Encoder:
        features = grow(earlier, splitter, self._config, self._notes.append)
        kept = {key: getattr(earlier.encoder, key) for key in ("scalings", "label_scalings", "user_columns")}
        return _with_used_sides(replace(reading, features=features, **kept))

    def _stage(
        self, scratch: Path, files: list[FoundFile], encoder: Encoder, columns: list[str]
    ) -> StagedFiles:
        """Reads `columns`, and the labels, weights, users and items."""
        config = self._config
        names = [*dict.fromkeys([*other_columns(replace(config, time=None)), *columns])]
        staged = StagedFiles(
            scratch, config, encoder.movies, self._notes.append, encoder.usual_mark, encoder.side_files
        )
        return _read_all(staged, files, WantedColumns(names))

    def _store(
        self, stores: list[StoredSplit], encoder: Encoder, blocks: Iterable[tuple[CellBlock, np.ndarray]]
    ) -> float:
        """Returns the total weight of the training rows, if they have weights."""
        config = self._config
        # A column of text may hold both 7 and 07, as two users.
        numeric = all(feature.numeric for feature in encoder.features if feature.column == config.user)

        def user_hashes(values: pa.StringArray, mark: str) -> np.ndarray:
            return hash_text(as_ids(values, mark)[0] if numeric else values).view(np.int64)

        def encode(pair: tuple[CellBlock, np.ndarray]) -> list[EncodedRows]:
            block, splits = pair
            rows = encoder.encode(block, block_labels(block, config, self._kind))
            if config.weight is not None:
                rows.extras["weights"] = block_weights(block, config)
            if config.user is not None:
                rows.extras["users"] = block.per_row(config.user, user_hashes)
            return [rows.take(np.flatnonzero(splits == split)) for split in range(len(SPLITS))]

        weight = 0.0
        for store in stores:
            store.create()
        for parts in thread_map(encode, blocks):
            for store, rows in zip(stores, parts, strict=True):
                store.append(rows)
            weight += float(np.sum(parts[TRAIN].extras.get("weights", 0), dtype=np.float64))
        return weight


def distinct_values(
    config: DataConfig, encoder: Encoder, feature: SparseFeature
) -> tuple[np.ndarray, pa.StringArray]:
    """The ids of a feature's values in the files, and each value as it is first spelt there."""
    config = with_defaults(config, encoder.kind)
    files = [file for path in (config.path, config.eval_path) if path for file in data_files(path, config)]
    seen, ids, spellings = np.empty(0, np.uint64), [], []
    with tempfile.TemporaryDirectory(prefix="distembed-") as scratch:
        staged = StagedFiles(
            Path(scratch), config, encoder.movies, lambda _: None, encoder.usual_mark, encoder.side_files
        )
        for block in _read_all(staged, _without_side_files(files, config), WantedColumns([feature.column])):
            values, mark = block.columns[feature.column].values, block.marks[feature.column]
            hashes, firsts = np.unique(
                hash_text(as_ids(values, mark)[0] if feature.numeric else values), return_index=True
            )
            new = ~np.isin(hashes, seen, assume_unique=True)
            seen = np.concatenate([seen, hashes[new]])
            spellings.append(values.take(firsts[new]))
            ids.append(block.convert(feature.column, feature.ids, lists=True)[firsts[new]])
    return np.concatenate(ids), pa.concat_arrays(spellings)


def _stamp(file: Location) -> object:
    """Also changes with a local file whose time of modification was set back."""
    return size_and_version(file), file.stat().st_ctime_ns if isinstance(file, Path) else None


def _with_used_sides(encoder: Encoder) -> Encoder:
    """Keeps only the side files' columns that are read. A file of items is of use even with none."""
    used = [*encoder.columns, *other_columns(encoder.config)]
    sides = [side.only(used) for side in encoder.side_files]
    for side, whole in zip(sides, encoder.side_files, strict=True):
        if not side.marks and not side.has_key(encoder.config.item):
            raise DataError(
                f"data.join.{side.key} would be ignored, since none of its columns is used; "
                f"name some in data.sparse or data.dense: {', '.join(whole.marks) or 'it has none'}"
            )
    return replace(encoder, side_files=sides)


def _without_side_files(files: list[FoundFile], config: DataConfig) -> list[FoundFile]:
    """A side file may lie in the folder of the rows."""
    sides = {identity(located(path)) for path in config.join.values()}
    return [file for file in files if identity(file.path) not in sides] or files


def _read_all(staged: StagedFiles, files: list[FoundFile], wanted: WantedColumns) -> StagedFiles:
    if not staged.read(files, wanted).rows:
        raise DataError.at(files[0].path, "the file has no rows")
    return staged


def stored_splits(folder: Path, encoder: Encoder) -> dict[str, StoredSplit]:
    config, id_type = encoder.config, np.int64 if encoder.dynamic else np.int32
    extras: dict[str, type] = {} if config.weight is None else {"weights": np.float32}
    extras |= {} if config.user is None else {"users": np.int64}
    sizes = len(encoder.dense), len(encoder.features)
    return {
        name: StoredSplit(folder / name, *sizes, id_type, len(config.labels), encoder.label_type, extras)
        for name in SPLITS
    }
