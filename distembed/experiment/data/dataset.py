"""Opens the data that a config names: encoded once into a folder by all ranks, streamed, or generated. `kind`
is the built-in task that the rows are for: "binary", "regression", "retrieval" or "next_item".
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch

from distembed.experiment.config.schema import RANKING_TASKS, DataConfig, GeneratedConfig
from distembed.experiment.data.batches import (
    Batch,
    RowOrder,
    RowsInMemory,
    SplitSource,
    rank_shares,
    to_batch,
)
from distembed.experiment.data.encoder import Encoder
from distembed.experiment.data.generated import (
    ClickLog,
    GeneratedSplit,
    generated_encoder,
    with_dynamic_tables,
)
from distembed.experiment.data.growing import EarlierModel
from distembed.experiment.data.interactions import Interactions
from distembed.experiment.data.parallel import SharedFolder, fill_together
from distembed.experiment.data.preparation import INTERACTIONS, Preparation, stored_splits
from distembed.experiment.data.public_datasets import with_defaults
from distembed.experiment.data.row_history import FOLDER as HISTORY
from distembed.experiment.data.row_history import RowHistory
from distembed.experiment.data.splitting import SPLITS, TRAIN, split_sizes
from distembed.experiment.data.streaming.opening import check_not_streamed_before, open_stream
from distembed.experiment.data.streaming.rows import StreamedRows
from distembed.experiment.errors import DataError
from distembed.experiment.locations import copy_folder
from distembed.files import Location
from distembed.job import Job

_UNUSED_KEYS = {
    "binary": ("item", "history", "repeats"),
    "regression": ("item", "history", "repeats", "user", "positive_from"),
    "retrieval": ("history",),
    "next_item": ("eval_path", "split"),
}


@dataclass(frozen=True)
class Dataset:
    """A run's rows, split and encoded, with the encoder that was fitted on them."""

    encoder: Encoder
    description: str  # one line
    notes: list[str]  # for the user: what was inferred, skipped or hashed
    _sources: Mapping[str, SplitSource]
    _seed: int
    _folder: SharedFolder | None = None  # the rows on disk last as long as this does
    # A hash of the encoded rows at `data.path`, whatever their file's format or path. None if generated.
    fingerprint: str | None = None
    mean_weight: float = 1.0  # of the training rows
    interactions: Interactions | None = None  # for a ranking task, in place of `batches`
    stream: StreamedRows | None = None  # with `data.stream`, in place of `_sources`
    # Writes which rows are trained on into a run's encoder folder, for later runs that start from it.
    save_history: Callable[[Location], None] = lambda folder: None

    @property
    def rows(self) -> dict[str, int]:
        """The number of rows in each split."""
        if self.interactions is not None:
            return self.interactions.rows
        if self.stream is not None:
            return self.stream.rows
        return {split: source.count for split, source in self._sources.items()}

    def row_history(self) -> RowHistory:
        """Loads the hashes and splits of the encoded rows. Their files last as long as this object."""
        return RowHistory.load(self._folder.path / "encoder" if self._folder else None)

    def for_planning(self) -> Dataset:
        """Returns a dataset for the planner's sample batch: itself, or a stream's in-memory sample."""
        if self.stream is None:
            return self
        return replace(self, stream=None, _sources={"train": RowsInMemory(self.stream.sample)})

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
        """Yields this rank's share of each global batch from number `start` on.

        `split` is "train", "validation" or "test". Only training rows are shuffled, anew for each `epoch`.
        """
        if batch_size < 1 or start < 0 or not 0 <= rank < world_size:
            raise ValueError(f"cannot make batches with {batch_size=}, {start=}, {rank=} and {world_size=}")
        keys = [feature.name for feature in self.encoder.features]
        if self.stream is not None:
            for rows, size in self.stream.shares(
                SPLITS.index(split), batch_size, rank, world_size, epoch, start
            ):
                yield to_batch(rows, keys, size)
            return
        source = self._sources[split]
        order = RowOrder(source, (self._seed, epoch) if split == "train" else None)
        for first, stop, size in rank_shares(source.count, batch_size, rank, world_size, start):
            yield to_batch(order.rows(first, stop), keys, size)


def open_data(
    config: DataConfig,
    seed: int,
    encoder: Encoder | None = None,
    kind: str = "binary",
    earlier: EarlierModel | None = None,
    job: Job | None = None,
) -> Dataset:
    """Reads, splits and encodes the data of a config. With a `job` it is a collective.

    It uses `encoder` if given. Otherwise it extends the encoder of `earlier`, or fits a new one for the
    built-in task `kind`.
    """
    kind = encoder.kind if encoder else kind
    config, seed = with_defaults(config, kind), seed % 2**64
    _check_keys_suit_task(config, kind)
    _check_keys_agree(config, kind)
    _check_stream_keys(config, kind, has_earlier_encoder=earlier is not None or encoder is not None)
    if config.path is None:
        return _generate(config, seed, encoder, kind)
    config, job = earlier.aligned_config(config) if earlier else config, job or Job(torch.device("cpu"))
    if not config.stream:
        if earlier is not None and not all(record.whole for record in earlier.history.records):
            job.slowly_on_first(partial(check_not_streamed_before, config, earlier))
        return _open_files(config, seed, encoder, kind, earlier, job)
    opened = open_stream(config, seed, encoder, kind, earlier, job)
    return Dataset(
        opened.encoder,
        _description(opened.rows.rows, opened.files, config),
        opened.notes,
        {},
        seed,
        fingerprint=opened.fingerprint,
        mean_weight=opened.mean_weight,
        stream=opened.rows,
        save_history=opened.save_history,
    )


def _check_stream_keys(config: DataConfig, kind: str, has_earlier_encoder: bool) -> None:
    """Raises `DataError` for `data.*` keys that `data.stream`, on or off, would ignore or cannot serve.

    With `has_earlier_encoder`, ignored keys that an earlier run may have set are allowed.
    """
    if not config.stream:
        for key in () if has_earlier_encoder else ("sample_rows", "streams"):
            if getattr(config, key) != getattr(DataConfig, key):
                raise DataError(f"data.{key} would be ignored, since data.stream is false; drop it")
    elif kind in RANKING_TASKS:
        raise DataError(f"data.stream is for binary and regression, and {kind} needs all its rows; drop it")
    elif config.split == "time":
        raise DataError(
            "data.split=time needs a pass over the files, which data.stream never makes; "
            "set data.split=random data.time=null, and give the latest files as data.eval_path"
        )
    elif config.cache_dir is not None:
        raise DataError("data.cache_dir would be ignored, since data.stream keeps no copy; drop it")
    elif not has_earlier_encoder and config.format is None:  # a format's preset may set these
        for key in "min_count", "max_vocabulary":
            if getattr(config, key) != getattr(DataConfig, key):
                raise DataError(
                    f"data.{key} would be ignored, since data.stream has no vocabularies; drop it"
                )


def _check_keys_agree(config: DataConfig, kind: str) -> None:
    """Raises `DataError` for `data.*` keys that contradict each other. The schema checks each alone."""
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
    elif not config.labels and kind not in RANKING_TASKS:
        raise DataError("data.label is not set: name the column to predict, as in data.label=click")
    elif kind != "next_item" and (config.split == "time") != (config.time is not None):
        raise DataError("data.split=time and data.time=COLUMN go together: set both or neither")
    if config.time_format is not None and config.time is None:
        raise DataError("data.time_format is set but data.time is not: name the column that it is for")
    for key in config.join_columns.keys() - config.join.keys():
        raise DataError(f"data.join_columns.{key} is set but data.join.{key} is not: name the file there")


def _check_keys_suit_task(config: DataConfig, kind: str) -> None:
    """Raises `DataError` for `data.*` keys that the task would ignore, or that it needs and lacks."""
    for key in _UNUSED_KEYS[kind]:
        if getattr(config, key) != getattr(DataConfig, key):
            raise DataError(f"data.{key} would be ignored, since the task is {kind}; drop it")
    names = [*config.labels, *filter(None, (config.user, config.item))]
    if twice := [name for name in names if names.count(name) > 1]:
        raise DataError(f"data.label, data.user and data.item name {twice[0]!r} twice")
    if kind not in RANKING_TASKS:
        return
    needed = {"path": "FILE", "user": "COLUMN", "item": "COLUMN"}
    needed |= {"time": "COLUMN"} if kind == "next_item" else {}
    if unset := [f"data.{key}={value}" for key, value in needed.items() if getattr(config, key) is None]:
        raise DataError(f"the task {kind} needs {' and '.join(unset)}")
    if len(config.labels) > 1:
        raise DataError(f"data.label is {config.label}, but the task {kind} keeps the positive rows of one")
    if config.positive_from is not None and not config.labels:
        raise DataError("data.positive_from is set but data.label is not: name the column that it is for")
    for key in ("test_fraction", "validation_fraction") if kind == "next_item" else ():
        if getattr(config, key) not in (0, getattr(DataConfig, key)):
            cause = "would be ignored, since next_item holds out one row of each user"
            raise DataError(f"data.{key} {cause}; drop it, or set it to 0 to train on those rows")
    if kind == "next_item" and config.user in (*config.dynamic, *config.multi_hot, *(config.dense or ())):
        raise DataError(
            f"the task next_item knows a user by their items, so {config.user!r} cannot be a feature"
        )


def _generate(config: DataConfig, seed: int, saved: Encoder | None, kind: str) -> Dataset:
    """Returns the synthetic dataset that `data.generated` describes. A `saved` encoder must match it."""
    sizes = split_sizes(config, config.generated.samples)
    encoder = replace(
        with_dynamic_tables(generated_encoder(config.generated), config, sizes[TRAIN]), kind=kind
    )
    if saved is not None and saved.manifest() != encoder.manifest():
        raise DataError("the saved encoder was made for other data than data.generated describes")
    log = ClickLog(config.generated, seed)
    sources = {split: GeneratedSplit(log, sum(sizes[:i]), sizes[i]) for i, split in enumerate(SPLITS)}
    description = f"a generated click log of {sum(sizes):,} rows (not real data; set data.path to use yours)"
    return Dataset(encoder, description, [], sources, seed)


def _open_files(
    config: DataConfig, seed: int, encoder: Encoder | None, kind: str, earlier: EarlierModel | None, job: Job
) -> Dataset:
    """Encodes the files into a shared folder, or reuses one, and returns their dataset. Collective."""
    opened: list[tuple[Preparation, SharedFolder]] = []

    def find_folder() -> None:
        """Appends this config's `Preparation` and the `SharedFolder` for its rows to `opened`."""
        preparation = Preparation(config, seed, encoder, kind, earlier)
        opened.append((preparation, SharedFolder(preparation.key, config.cache_dir)))

    try:
        job.on_each(find_folder)
        preparation, folder = opened[0]
        fill_together(folder, preparation.write, job)
    except TimeoutError:
        raise
    except OSError as error:
        cause = "cannot keep the encoded rows; set data.cache_dir to a writable folder with room for them"
        raise DataError(f"{config.path}: {cause} ({error})") from error
    encoder = encoder or Encoder.load(folder.path / "encoder")
    file = folder.path / INTERACTIONS
    interactions = Interactions.from_bytes(file.read_bytes(), file) if kind in RANKING_TASKS else None
    sources = {} if interactions else stored_splits(folder.path, encoder)
    about = json.loads((folder.path / "about.json").read_text())
    dataset = Dataset(
        encoder, "", _sources=sources, _seed=seed, _folder=folder, interactions=interactions, **about
    )
    return replace(
        dataset,
        description=_description(dataset.rows, [file.path for file in preparation.files], config),
        save_history=lambda run: copy_folder(folder.path / "encoder" / HISTORY, run / HISTORY),
    )


def _description(rows: Mapping[str, int], files: list[Location], config: DataConfig) -> str:
    """Returns a phrase that says how many rows there are, and from which files."""
    origin = f"{len(files):,} files at {config.path}" if len(files) > 1 else str(files[0])
    return (
        f"{sum(rows.values()):,} rows from {origin}{f' and {config.eval_path}' if config.eval_path else ''}"
    )
