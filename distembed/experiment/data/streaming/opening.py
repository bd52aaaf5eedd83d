"""Opens the Parquet files of `data.stream`: reads their footers, splits their rows into training, validation
and test, and fits an encoder on a sample. The *earlier* run is the one that `init_from` names.
"""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa

from distembed.experiment.config.schema import DataConfig
from distembed.experiment.data import row_history
from distembed.experiment.data.cells import CellBlock
from distembed.experiment.data.column_roles import assign_roles, non_feature_columns, wanted_columns
from distembed.experiment.data.encoded_rows import EncodedRows
from distembed.experiment.data.encoder import Encoder
from distembed.experiment.data.fitting import encode_labelled, fit_encoder
from distembed.experiment.data.growing import EarlierModel, grow_encoder
from distembed.experiment.data.hashing import permutation
from distembed.experiment.data.parallel import map_requests
from distembed.experiment.data.preparation import drop_unused_side_columns, find_run_files
from distembed.experiment.data.public_datasets import find_movies, read_movies
from distembed.experiment.data.reading.columns import WantedColumns, normalized_name
from distembed.experiment.data.row_history import Record, RowHistory
from distembed.experiment.data.splitting import TRAIN, Splitter
from distembed.experiment.data.staging import read_side_file
from distembed.experiment.data.streaming import row_groups
from distembed.experiment.data.streaming.parquet_files import FileColumns, Footer
from distembed.experiment.data.streaming.row_groups import FileSplit, RowGroup
from distembed.experiment.data.streaming.rows import StreamedRows, assign_to_streams, shares_of
from distembed.experiment.errors import DataError, Report, counted, quoted_value
from distembed.files import Location
from distembed.job import Job

A = TypeVar("A")
B = TypeVar("B")
_MAX_SAMPLED_GROUPS = 16
_SAMPLE_BLOCK_ROWS = 1 << 14


@dataclass(frozen=True)
class OpenedStream:
    """The result of `open_stream`, from which `open_data` builds a `Dataset`."""

    encoder: Encoder
    rows: StreamedRows
    notes: list[str]
    files: list[Location]
    fingerprint: str
    mean_weight: float
    save_history: Callable[[Location], None]  # into the run's encoder folder


def open_stream(
    config: DataConfig, seed: int, saved: Encoder | None, kind: str, earlier: EarlierModel | None, job: Job
) -> OpenedStream:
    """Splits the files' rows, and fits an encoder on a sample unless a `saved` one is given. Collective.

    `kind` is the built-in task, "binary" or "regression".
    """
    notes: list[str] = []
    files, eval_files = job.slowly_on_first(partial(find_run_files, config))
    footers = _map_over_ranks(Footer.read, [*files, *eval_files], job)
    own, held_out = footers[: len(files)], footers[len(files) :]
    for each, path in (own, config.path), (held_out, config.eval_path):
        if path is not None and not any(any(footer.group_rows) for footer in each):
            raise DataError.at(each[0].found.path, "the file has no rows")
    source = saved or (earlier.encoder if earlier else None)
    known = job.on_first(partial(row_groups.load_splits, source.folder if source else None))
    splits = row_groups.split_files(own, known, config, seed)
    groups: list[RowGroup] = []
    every = [*splits.values(), *map(row_groups.held_out_file, held_out)]
    job.on_each(lambda: groups.extend(row_groups.row_groups(footers, every)))
    _check_splits(groups, config, held_out, known if earlier else {})

    if saved is not None:
        reading, wanted = saved, WantedColumns(saved.columns)
    else:
        reading, notes = job.slowly_on_first(partial(_unfitted_encoder, config, kind, files[0].path))
        wanted = earlier.wanted_columns(config) if earlier else wanted_columns(config)
    history = earlier.history if earlier else RowHistory()
    wanted = replace(wanted, required=[*dict.fromkeys([*non_feature_columns(config), *wanted.required])])
    first = next(footer for footer in own if any(footer.group_rows))
    if wanted.others:
        _check_same_columns(own, first)
        wanted = WantedColumns(_column_locator(wanted, config, reading)(first).names)
    locate = _column_locator(
        replace(wanted, optional=[*{*history.columns} - {*wanted.required}]), config, reading
    )
    sample = read_sample(groups, locate, config, seed, job)
    scale = sum(group.counts[TRAIN] for group in groups) / sample.rows
    tested: list[CellBlock] = []
    if held_out and history.records and saved is None:  # `read_sample` takes only training rows
        as_training = [FileSplit([[rows, 0, 0] for rows in footer.group_rows]) for footer in held_out]
        tested = read_sample(row_groups.row_groups(held_out, as_training), locate, config, seed, job).blocks

    def fit_with_notes() -> tuple[Encoder, list[str]]:
        """Fits the encoder on the sample, and returns it with the notes for the user."""
        unknown = {footer.found.path for key, footer in zip(splits, own, strict=True) if key not in known}
        new = [block for block in sample.blocks if block.file.path in unknown]
        if tested:
            advice = "remove those rows from it"
            _check_not_trained_on(history, tested, config.eval_path, advice, notes.append)
        elif new and not held_out and config.test_fraction:
            advice = "give later rows as data.eval_path"
            _check_not_trained_on(history, new, config.path, advice, notes.append)
        return _fit_on_sample(
            reading, sample, [*wanted.required], config, earlier, scale, notes.append
        ), notes

    encoder = saved
    if encoder is None:
        encoder, notes = job.slowly_on_first(fit_with_notes)
    running = replace(encoder, config=config)
    columns_of = _column_locator(
        WantedColumns([*dict.fromkeys([*non_feature_columns(config), *encoder.columns])]), config, encoder
    )
    _check_columns(footers, first, columns_of)
    encoded = EncodedRows.join([encode_labelled(running, block) for block in sample.blocks])
    mean_weight = float(np.mean(encoded.extras.get("weights", 1.0), dtype=np.float64))
    if not mean_weight:
        cause = "every sampled training row has weight 0; raise data.sample_rows if other rows have more"
        raise DataError.at(config.path, cause, column=config.weight)

    def save_history(folder: Location) -> None:
        """Saves the files' splits and the sampled rows' hashes in a run's encoder folder."""
        row_groups.save_splits(known | splits, folder)
        identifying = row_history.identifying_columns(running)
        with tempfile.TemporaryDirectory(prefix="distembed-") as scratch:
            hashes = np.concatenate([row_history.row_hashes(block, identifying) for block in sample.blocks])
            (file := Path(scratch, "rows")).write_bytes(row_history.pack_record(hashes, np.array(TRAIN)))
            RowHistory([*history.records, Record(file, identifying, whole=scale == 1)]).save(folder)

    return OpenedStream(
        encoder,
        StreamedRows(groups, columns_of, running, config.streams, seed, encoded, sample.repetitive),
        [*notes, *_stream_notes(groups, sample.rows, config, job)],
        [file.path for file in files],
        hashlib.sha256(" ".join(splits).encode()).hexdigest(),
        mean_weight,
        save_history,
    )


def check_not_streamed_before(config: DataConfig, earlier: EarlierModel) -> None:
    """Raises `DataError` if a non-streaming run would test on a file that an earlier run streamed."""
    known = row_groups.load_splits(earlier.encoder.folder)
    own, held_out = find_run_files(config) if known else ([], [])
    for file in held_out or (own if config.test_fraction else []):
        try:
            (key,) = row_groups.file_keys([Footer.read(file)])
        except DataError:
            continue  # it is not Parquet
        if key in known:
            cause = (
                "the streamed run of init_from has trained on this file; give later rows as data.eval_path"
            )
            raise DataError.at(file.path, cause if held_out else f"{cause}, or set data.stream=true")


def _map_over_ranks(function: Callable[[A], B], items: Sequence[A], job: Job) -> list[B]:
    """Like `map`, with the items divided among the ranks. Every rank gets all results. Collective."""
    shares = job.on_each(partial(map_requests, function, items[job.rank :: job.world_size]))
    return [shares[i % job.world_size][i // job.world_size] for i in range(len(items))]


def _column_locator(
    wanted: WantedColumns, config: DataConfig, encoder: Encoder
) -> Callable[[Footer], FileColumns]:
    """Returns a function that finds the wanted columns in a Parquet file, given its footer."""
    return partial(
        FileColumns.locate, wanted=wanted, config=config, movies=encoder.movies, sides=encoder.side_files
    )


def _unfitted_encoder(config: DataConfig, kind: str, first_file: Location) -> tuple[Encoder, list[str]]:
    """Returns an encoder with no features yet but with the `data.join` files read, and notes on those."""
    notes: list[str] = []
    listed = find_movies(first_file, config)
    movies = read_movies(listed, config, notes.append) if listed else None
    with tempfile.TemporaryDirectory(prefix="distembed-") as scratch:
        sides = [read_side_file(Path(scratch), key, config, notes.append) for key in config.join]
    return Encoder([], [], config, config.decimal or ".", movies, kind=kind, side_files=sides), notes


def _check_splits(
    groups: Sequence[RowGroup],
    config: DataConfig,
    test_files: Sequence[Footer],
    earlier_splits: dict[str, FileSplit],
) -> None:
    """Raises `DataError` if an earlier run trained on a test file, or no row is left to train or test on."""
    for key, footer in zip(row_groups.file_keys(test_files), test_files, strict=True):
        if (
            key in earlier_splits
            and np.sum(earlier_splits[key].counts, 0)[earlier_splits[key].current_splits() == TRAIN].any()
        ):
            cause = "the run of init_from has trained on this file; give later rows as data.eval_path"
            raise DataError.at(footer.found.path, cause)
    train, _, test = np.sum([group.counts for group in groups], 0)
    if not train or (not test and config.test_fraction):
        what = "test on; give later rows as data.eval_path" if train else "train on"
        raise DataError.at(
            config.path, f"in the splits that earlier runs gave these files, no row is left to {what}"
        )


def _check_not_trained_on(
    history: RowHistory, new: list[CellBlock], path: str | None, advice: str, report: Report
) -> None:
    """Raises `DataError` if `new`, a sample of the files at `path`, holds rows that were trained on."""
    # One row that is equal by chance must not stop a run, so each record gets the wider margin of a sample.
    history = RowHistory([replace(record, whole=False) for record in history.records])
    if (history.find(new, sum(map(len, new)), report).splits == TRAIN).any():
        raise DataError(
            f"{path} holds rows that the run of init_from has trained on, and a stream cannot keep "
            f"them out of the test; {advice}"
        )


def _check_same_columns(footers: Sequence[Footer], first: Footer) -> None:
    """Raises `DataError` unless all files have the columns of `first`, as inferring the features needs."""
    expected = set(map(normalized_name, first.schema.names))
    for footer in footers:
        if any(footer.group_rows) and (odd := expected ^ set(map(normalized_name, footer.schema.names))):
            cause = f"its columns differ from those of {first.found.path} in {quoted_value(min(odd))}"
            raise DataError.at(
                footer.found.path, f"{cause}; name the columns to use in data.sparse and data.dense"
            )


def _check_columns(
    footers: Sequence[Footer], first: Footer, columns_of: Callable[[Footer], FileColumns]
) -> None:
    """Raises `DataError` if a file lacks a column, or differs from `first` in which columns hold lists.

    It runs up front, so that a bad file does not stop the run hours later.
    """
    expected, checked = columns_of(first).list_columns, set()
    for footer in footers:
        layout = footer.schema, footer.found.path.parent
        if any(footer.group_rows) and layout not in checked:
            checked.add(layout)
            for column in columns_of(footer).list_columns ^ expected:
                found = "single values" if column in expected else "lists"
                cause = f"holds {found}, unlike the column {quoted_value(column)} of {first.found.path}"
                raise DataError.at(footer.found.path, cause, column=column)


def _fit_on_sample(
    unfitted: Encoder,
    sample: Sample,
    columns: list[str],
    config: DataConfig,
    earlier: EarlierModel | None,
    scale: float,
    report: Report,
) -> Encoder:
    """Returns an encoder fitted on `sample`: a new one, or that of `earlier` extended."""
    if earlier is None:
        fitted = fit_encoder(unfitted, sample, assign_roles(columns, sample, config, report), report, scale)
    else:
        roles = assign_roles(columns, sample, config, report) if earlier.changes_features(config) else None
        fitted = grow_encoder(earlier, unfitted, sample, roles, report, scale)
    return drop_unused_side_columns(fitted)


def _stream_notes(groups: Sequence[RowGroup], sampled: int, config: DataConfig, job: Job) -> Iterator[str]:
    """Yields notes for the user: the row groups, the `sampled` row count, and if ranks outnumber streams."""
    training = sum(1 for group in groups if group.counts[TRAIN])
    yield f"streaming {counted(len(groups), 'row group')}; the encoder's sample has {sampled:,} training rows"
    if job.world_size > min(training, config.streams):
        advice = (
            "write smaller row groups" if training < job.world_size else "a new run may raise data.streams"
        )
        yield f"there are fewer streams than ranks, so some ranks read the same rows; {advice}"


def _choose_sample_groups(groups: Sequence[RowGroup], num_rows: int, seed: int) -> list[tuple[RowGroup, int]]:
    """Picks random row groups for a sample of `num_rows`. Returns (group, training rows to take) pairs."""
    training = [group for group in groups if group.counts[TRAIN]]
    if num_rows >= sum(group.counts[TRAIN] for group in training):
        return [(group, group.counts[TRAIN]) for group in training]
    # Few groups, since a part of one may cost as many bytes as all of it.
    spread = min(max(len(training) // 8, 2), len(training), _MAX_SAMPLED_GROUPS)
    sampled, most = [], -(-num_rows // spread)
    for i in permutation(len(training), seed, num_rows).tolist():
        if num_rows:
            sampled.append((training[i], min(training[i].counts[TRAIN], most, num_rows)))
            num_rows -= sampled[-1][1]
    return sampled


def _groups_of_rank(groups: Sequence[RowGroup], config: DataConfig, seed: int, job: Job) -> set[int]:
    """Returns the numbers of this rank's training row groups. Only one of its readers gets a shared one."""
    training = [group for group in groups if group.counts[TRAIN]]
    by_stream = assign_to_streams([group.rows for group in training], config.streams, seed)
    shares = shares_of(job.rank, job.world_size, [sum(training[i].rows for i in each) for each in by_stream])
    return {training[i].number for share in shares if share.part == 0 for i in by_stream[share.stream]}


def read_sample(
    groups: Sequence[RowGroup],
    locate: Callable[[Footer], FileColumns],
    config: DataConfig,
    seed: int,
    job: Job,
) -> Sample:
    """Reads `data.sample_rows` training rows to fit the encoder on, and gives them to all. Collective.

    Each rank reads its own row groups, and keeps those that it read whole for its first epoch.
    """
    sampled, own = (
        _choose_sample_groups(groups, config.sample_rows, seed),
        _groups_of_rank(groups, config, seed, job),
    )

    def read_group(part: tuple[RowGroup, int]) -> tuple[int, list[CellBlock]]:
        """Given (row group, n), reads its first n training rows. Returns (the group's number, blocks)."""
        (group, left), blocks, tables = part, [], []
        columns, size = locate(group.file.footer), min(max(left, 1024), _SAMPLE_BLOCK_ROWS)
        is_whole = left == group.counts[TRAIN]
        for i, table in enumerate(group.file.tables(group.index, columns.to_read, size)):
            tables.append(table)
            chosen = np.flatnonzero(group.splits(i * size, i * size + len(table)) == TRAIN)[:left]
            if len(chosen):
                blocks.append(columns.block(table.take(chosen), group.first_row + i * size + chosen))
            if not (left := left - len(chosen)) and not is_whole:
                break
        if sum(map(len, tables)) == group.rows:
            group.file.sampled[group.index] = pa.concat_tables(tables)
        return group.number, blocks

    parts = [part for part in sampled if part[0].number in own]
    found = dict(chain(*job.on_each(partial(map_requests, read_group, parts))))
    return Sample([block for group, _ in sampled for block in found[group.number]])


class Sample(Splitter):
    """The sampled training rows, in memory, as a `Splitter`."""

    def __init__(self, blocks: list[CellBlock]) -> None:
        self.blocks, self.rows = blocks, sum(map(len, blocks))

    @property
    def repetitive(self) -> list[str]:
        """The names of the columns that have few distinct values."""
        block = max(self.blocks, key=len)
        return [name for name, cells in block.columns.items() if len(cells.values) < len(block) / 4]

    def __iter__(self) -> Iterator[tuple[CellBlock, np.ndarray]]:
        return ((block, np.full(len(block), TRAIN)) for block in self.blocks)
