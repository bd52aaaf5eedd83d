"""Reads the files that a config names, fits an encoder, and writes a folder of encoded rows. To *stage* files
is to parse them once into a scratch copy. A *side file* is one that `data.join` joins on, and a *ranking
task* is `retrieval` or `next_item`.
"""

from __future__ import annotations

import hashlib
import json
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from distembed.experiment.config.schema import RANKING_TASKS, DataConfig
from distembed.experiment.data import row_history
from distembed.experiment.data.cells import CellBlock
from distembed.experiment.data.column_roles import (
    ColumnRoles,
    assign_roles,
    check_inferred_dense,
    named_features,
    non_feature_columns,
    wanted_columns,
)
from distembed.experiment.data.encoded_rows import EncodedRows, StoredSplit
from distembed.experiment.data.encoder import Encoder
from distembed.experiment.data.features import SparseFeature
from distembed.experiment.data.fitting import encode_labelled, fit_encoder
from distembed.experiment.data.growing import EarlierModel, grow_encoder
from distembed.experiment.data.hashing import hash_text
from distembed.experiment.data.interaction_reader import InteractionReader
from distembed.experiment.data.parallel import Workers
from distembed.experiment.data.parsing import UNKNOWN, as_ids
from distembed.experiment.data.public_datasets import data_files, find_movies, read_movies, with_defaults
from distembed.experiment.data.reading.columns import WantedColumns
from distembed.experiment.data.reading.files import FoundFile, find_files
from distembed.experiment.data.row_history import Record, RowHistory, split_given_history, untrained_test_rows
from distembed.experiment.data.splitting import SPLITS, TEST, TRAIN, Splitter
from distembed.experiment.data.staging import StagedFiles, read_side_file
from distembed.experiment.errors import DataError, quoted_value
from distembed.experiment.locations import identity, located, size_and_version
from distembed.files import Location

_CACHE_VERSION = 6  # raise it whenever the same files would give other rows, so that no old cache is used
INTERACTIONS = "interactions.safetensors"


class Preparation:
    """Turns the files of a config into a folder of encoded rows."""

    def __init__(
        self, config: DataConfig, seed: int, encoder: Encoder | None, kind: str, earlier: EarlierModel | None
    ) -> None:
        """Uses `encoder` if given, else extends that of `earlier`, else fits one for the task `kind`."""
        assert config.path is not None
        self._earlier = earlier
        self._config, self._seed, self._saved, self._kind = config, seed, encoder, kind
        self.files, self._eval_files = find_run_files(config)
        self._saved_splits = row_history.load_splits(encoder.folder if encoder else None)
        self._workers = Workers()
        self._movies = None if encoder else find_movies(self.files[0].path, config)
        self._notes: list[str] = []

    @property
    def key(self) -> str:
        """The cache key that names the folder: a hash of everything that the encoded rows depend on."""
        sides = [] if self._saved else chain(*map(find_files, self._config.join.values()))
        files = [file.path for file in (*self.files, *self._eval_files, *sides)]
        files += [self._movies] if self._movies else []
        stamps = [(str(file), identity(file), _file_version(file, self._config)) for file in files]
        config, encoder = replace(self._config, cache_dir=None), self._saved and self._saved.manifest()
        earlier: object = self._earlier and (
            self._earlier.key,
            asdict(self._earlier.config.data),
            len(self._earlier.history.records),
        )
        if self._saved_splits is not None:
            earlier = hashlib.sha256(self._saved_splits.tobytes()).hexdigest()
        text = json.dumps([_CACHE_VERSION, self._seed, self._kind, asdict(config), stamps, encoder, earlier])
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def write(self, folder: Path, workers: Workers) -> None:
        """Writes the encoded rows, the encoder and about.json into `folder`."""
        self._workers = workers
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
        """Encodes the three splits of a binary or regression task into `folder`.

        Returns (encoder, hash of the rows, mean weight of the training rows).
        """
        config, earlier, report = self._config, self._earlier, self._notes.append
        staged, encoder = self._stage_training(scratch)
        given, history = self._saved_splits, RowHistory()
        if earlier is not None:
            given, history = split_given_history(earlier.history, staged, config, self._seed, report)
        fits = given is not None and len(given) == staged.rows  # if not, the resume is refused later
        splitter = Splitter(staged, config, self._seed, given if fits else None)
        if self._saved is None:
            roles = None
            if earlier is None or earlier.changes_features(config):
                roles = assign_roles(self._feature_columns(staged), splitter, config, report)
            encoder = self._fit(encoder, splitter, roles)
        splits, running = stored_splits(folder, encoder), replace(encoder, config=config)
        for split in splits.values():
            split.create()
        record = Record(
            folder / "encoder" / row_history.FOLDER / f"rows-{len(history.records)}",
            row_history.identifying_columns(running),
        )
        weight = self._encode_and_store([*splits.values()], running, splitter, record)
        history = RowHistory([*history.records, record])
        if self._eval_files:
            if self._saved is not None and given is not None:
                history = RowHistory.load(self._saved.folder)
            inherits = earlier is not None or given is not None
            held_out = self._stage_test_rows(scratch, encoder, history.columns if inherits else ())
            blocks: Iterable[tuple[CellBlock, np.ndarray]] = (
                (block, np.full(len(block), TEST)) for block in held_out
            )
            if inherits:
                tested = untrained_test_rows(history, held_out, config, report)
                blocks = Splitter(held_out, config, self._seed, tested)
                if given is None and (tested != TEST).any():  # saved splits tell a resume to drop them too
                    given = np.concatenate([each for _, each in splitter])
            self._encode_and_store([*splits.values()], running, blocks, None)
            del splits["test"]  # a resumed run may be tested on other rows
        if self._saved is None or self._saved_splits is None:
            history.save(folder / "encoder")
            if given is not None:
                row_history.save_splits(given, folder / "encoder")
        fingerprint = hashlib.sha256(b"".join(split.digest() for split in splits.values())).hexdigest()
        return encoder, fingerprint, 1.0 if config.weight is None else weight / splits["train"].count

    def _stage_test_rows(
        self, scratch: Path, encoder: Encoder, optional_columns: Sequence[str]
    ) -> StagedFiles:
        """Stages the rows at `data.eval_path`. Raises `DataError` for text in an inferred dense column."""
        config = self._config
        held_out = self._stage(scratch, self._eval_files, encoder, encoder.columns, optional_columns)
        if not (self._saved or self._earlier) and config.sparse is None and config.dense is None:
            for block in held_out:
                check_inferred_dense(block, encoder.dense_columns)
        return held_out

    def _feature_columns(self, staged: StagedFiles) -> list[str]:
        """Lists the staged columns, without those read only to compare rows with an earlier run's."""
        if self._config.sparse is None:
            return staged.columns
        return [column for column in staged.columns if column in wanted_columns(self._config).required]

    def _write_interactions(self, folder: Path, scratch: Path) -> tuple[Encoder, str, float]:
        """Writes a ranking task's `Interactions`. Returns (encoder, hash of rows, mean training weight)."""
        config, report = self._config, self._notes.append
        staged, encoder = self._stage_training(scratch)
        every = [staged]
        if self._eval_files:  # which of the columns are features is not known yet
            every.append(self._stage(scratch, self._eval_files, encoder, []))
        reader = InteractionReader(every, config, self._kind, self._seed, report, self._saved is None)
        if self._earlier is not None and not self._earlier.changes_features(config):
            encoder = self._fit(encoder, reader.splitter, None)
        elif self._saved is None:
            sides = self._user_or_item_by_column(staged.columns, reader)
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

    def _user_or_item_by_column(self, columns: list[str], reader: InteractionReader) -> dict[str, str]:
        """Maps each column that a ranking task can use as a feature to "user" or "item".

        Raises `DataError` for a named feature that is constant neither per item nor per user.
        """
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
            if config.sparse is None and column not in (*non_feature_columns(config), *named)
        ]
        sides = reader.sides_of_columns([*named, *inferred])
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
        """Stages the rows at `data.path`. Returns them, and the saved encoder or else an unfitted one."""
        config, report = self._config, self._notes.append
        if self._saved is not None:
            columns = [*filter(None, [config.time]), *self._saved.columns]
            return self._stage(scratch, self.files, self._saved, columns), self._saved
        movies = read_movies(self._movies, config, report) if self._movies else None
        sides = [read_side_file(scratch, key, config, report) for key in config.join]
        wanted, mark = wanted_columns(config), UNKNOWN
        if self._earlier is not None:
            wanted, mark = self._earlier.wanted_columns(config), self._earlier.encoder.usual_mark
            if not wanted.others:
                optional = [name for name in self._earlier.history.columns if name not in wanted.required]
                wanted = replace(wanted, optional=optional)
        staged = StagedFiles(scratch, config, movies, report, mark, sides)
        _stage_nonempty(staged, self.files, wanted, self._workers)
        mark = mark if staged.usual_mark == UNKNOWN else staged.usual_mark
        return staged, Encoder([], [], config, mark, movies, kind=self._kind, side_files=sides)

    def _fit(self, unfitted: Encoder, splitter: Splitter, roles: ColumnRoles | None) -> Encoder:
        """Fits or extends the encoder. Without `roles`, the features are those of the earlier run."""
        if self._earlier is not None:
            return drop_unused_side_columns(
                grow_encoder(self._earlier, unfitted, splitter, roles, self._notes.append)
            )
        assert roles is not None
        return drop_unused_side_columns(fit_encoder(unfitted, splitter, roles, self._notes.append))

    def _stage(
        self,
        scratch: Path,
        files: list[FoundFile],
        encoder: Encoder,
        columns: list[str],
        optional_columns: Sequence[str] = (),
    ) -> StagedFiles:
        """Stages `columns` of the files, and the label, weight, user and item columns."""
        config = self._config
        names = [*dict.fromkeys([*non_feature_columns(replace(config, time=None)), *columns])]
        staged = StagedFiles(
            scratch, config, encoder.movies, self._notes.append, encoder.usual_mark, encoder.side_files
        )
        return _stage_nonempty(
            staged,
            files,
            WantedColumns(names, [name for name in optional_columns if name not in names]),
            self._workers,
        )

    def _encode_and_store(
        self,
        stores: list[StoredSplit],
        encoder: Encoder,
        blocks: Iterable[tuple[CellBlock, np.ndarray]],
        record: Record | None,
    ) -> float:
        """Encodes each (block, its rows' splits), and appends the rows to their split in `stores`.

        The rows' hashes go to `record`, if given. Returns the sum of the training rows' `data.weight`.
        """
        weight = 0.0
        for parts, hashes in self._workers.map(
            partial(_encode_block, encoder, record.columns if record else None), blocks
        ):
            for store, rows in zip(stores, parts, strict=True):
                store.append(rows)
            weight += float(np.sum(parts[TRAIN].extras.get("weights", 0), dtype=np.float64))
            if record is not None and isinstance(record.file, Path):
                record.file.parent.mkdir(parents=True, exist_ok=True)
                with record.file.open("ab") as file:
                    file.write(hashes)
        return weight


def _encode_block(
    encoder: Encoder,
    hashed_columns: row_history.Columns | None,
    block_and_splits: tuple[CellBlock, np.ndarray],
) -> tuple[list[EncodedRows], bytes]:
    """Returns a block's encoded rows by split, and its packed row hashes (b"" without `hashed_columns`)."""
    block, splits = block_and_splits
    rows = encode_labelled(encoder, block)
    hashes = (
        row_history.pack_record(row_history.row_hashes(block, hashed_columns), splits)
        if hashed_columns
        else b""
    )
    return [rows.take(np.flatnonzero(splits == split)) for split in range(len(SPLITS))], hashes


def find_run_files(config: DataConfig) -> tuple[list[FoundFile], list[FoundFile]]:
    """Returns (files at `data.path` other than side files and test files, files at `data.eval_path`)."""
    assert config.path is not None
    eval_files = data_files(config.eval_path, config) if config.eval_path else []
    held_out = {identity(file.path) for file in eval_files}
    files = [file for file in data_files(config.path, config) if identity(file.path) not in held_out]
    if not files:
        raise DataError(f"data.eval_path covers all of {config.path}, which leaves nothing to train on")
    return _without_side_files(files, config), eval_files


def distinct_values(
    config: DataConfig, encoder: Encoder, feature: SparseFeature
) -> tuple[np.ndarray, pa.StringArray]:
    """Rereads the data files. Returns (id, text as first written) of the feature's distinct values."""
    config = with_defaults(config, encoder.kind)
    files = [file for path in (config.path, config.eval_path) if path for file in data_files(path, config)]
    seen, ids, spellings = np.empty(0, np.uint64), [], []
    with tempfile.TemporaryDirectory(prefix="distembed-") as scratch:
        staged = StagedFiles(
            Path(scratch), config, encoder.movies, lambda _: None, encoder.usual_mark, encoder.side_files
        )
        for block in _stage_nonempty(
            staged, _without_side_files(files, config), WantedColumns([feature.column])
        ):
            values, mark = block.columns[feature.column].values, block.decimal_marks[feature.column]
            hashes, firsts = np.unique(
                hash_text(as_ids(values, mark)[0] if feature.numeric else values), return_index=True
            )
            new = ~np.isin(hashes, seen, assume_unique=True)
            seen = np.concatenate([seen, hashes[new]])
            spellings.append(values.take(firsts[new]))
            ids.append(block.convert(feature.column, feature.ids, allow_lists=True)[firsts[new]])
    return np.concatenate(ids), pa.concat_arrays(spellings)


def _file_version(file: Location, config: DataConfig) -> object:
    """Returns a value that changes whenever the file does, even if its modification time is set back."""
    size, version = size_and_version(file)
    if not version and config.cache_dir is not None:
        raise DataError.at(file, "its store does not tell when it changes, so drop data.cache_dir")
    return size, version, file.stat().st_ctime_ns if isinstance(file, Path) else None


def drop_unused_side_columns(encoder: Encoder) -> Encoder:
    """Returns `encoder` with only the used columns of its side files.

    Raises `DataError` if a side file has none, unless it is the items' file, which also lists candidates.
    """
    used = [*encoder.columns, *non_feature_columns(encoder.config)]
    sides = [side.only(used) for side in encoder.side_files]
    for side, whole in zip(sides, encoder.side_files, strict=True):
        if not side.decimal_marks and not side.has_key(encoder.config.item):
            raise DataError(
                f"data.join.{side.key} would be ignored, since none of its columns is used; "
                f"name some in data.sparse or data.dense: {', '.join(whole.decimal_marks) or 'it has none'}"
            )
    return replace(encoder, side_files=sides)


def _without_side_files(files: list[FoundFile], config: DataConfig) -> list[FoundFile]:
    """Removes the side files, which may lie in the same folder as the rows."""
    sides = {identity(located(path)) for path in config.join.values()}
    return [file for file in files if identity(file.path) not in sides] or files


def _stage_nonempty(
    staged: StagedFiles, files: list[FoundFile], wanted: WantedColumns, workers: Workers | None = None
) -> StagedFiles:
    """Parses the files into `staged` and returns it. Raises `DataError` if they have no rows."""
    if not staged.read(files, wanted, workers).rows:
        raise DataError.at(files[0].path, "the file has no rows")
    return staged


def stored_splits(folder: Path, encoder: Encoder) -> dict[str, StoredSplit]:
    """Returns the `StoredSplit` of each split in a prepared folder."""
    config, id_type = encoder.config, np.int64 if encoder.dynamic else np.int32
    extras: dict[str, type] = {} if config.weight is None else {"weights": np.float32}
    extras |= {} if config.user is None else {"users": np.int64}
    sizes = len(encoder.dense), len(encoder.features)
    return {
        name: StoredSplit(folder / name, *sizes, id_type, len(config.labels), encoder.label_type, extras)
        for name in SPLITS
    }
