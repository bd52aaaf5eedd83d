"""The training rows that a stream's encoder is fitted on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa

from distembed.experiment.config.schema import DataConfig
from distembed.experiment.data.cells import CellBlock
from distembed.experiment.data.hashing import permutation
from distembed.experiment.data.splitting import TRAIN, Splitter
from distembed.experiment.data.streaming.decoding import FileColumns
from distembed.experiment.data.streaming.footers import Footer
from distembed.experiment.data.streaming.order import deal, shares_of
from distembed.experiment.data.streaming.row_groups import RowGroup
from distembed.experiment.data.thread_map import map_requests
from distembed.experiment.job import Job

_MAX_SAMPLED_GROUPS = 16
_SAMPLE_BLOCK_ROWS = 1 << 14


def _sampled_groups(groups: Sequence[RowGroup], rows: int, seed: int) -> list[tuple[RowGroup, int]]:
    """Row groups from all over the data, each with the number of its first training rows to take."""
    training = [group for group in groups if group.counts[TRAIN]]
    if rows >= sum(group.counts[TRAIN] for group in training):
        return [(group, group.counts[TRAIN]) for group in training]
    # Few groups, since a part of one may cost as many bytes as all of it.
    spread = min(max(len(training) // 8, 2), len(training), _MAX_SAMPLED_GROUPS)
    sampled, most = [], -(-rows // spread)
    for at in permutation(len(training), seed, rows).tolist():
        if rows:
            sampled.append((training[at], min(training[at].counts[TRAIN], most, rows)))
            rows -= sampled[-1][1]
    return sampled


def _groups_of_rank(groups: Sequence[RowGroup], config: DataConfig, seed: int, job: Job) -> set[int]:
    """The numbers of the row groups that this rank will train on. One that is shared counts for one rank."""
    training = [group for group in groups if group.counts[TRAIN]]
    dealt = deal([group.rows for group in training], config.streams, seed)
    shares = shares_of(job.rank, job.world_size, [sum(training[at].rows for at in each) for each in dealt])
    return {training[at].number for share in shares if share.part == 0 for at in dealt[share.stream]}


def read_sample(
    groups: Sequence[RowGroup],
    locate: Callable[[Footer], FileColumns],
    config: DataConfig,
    seed: int,
    job: Job,
) -> Sample:
    """A collective. Each rank reads its own row groups, and keeps the whole ones for its first epoch."""
    sampled, own = (
        _sampled_groups(groups, config.sample_rows, seed),
        _groups_of_rank(groups, config, seed, job),
    )

    def read_group(part: tuple[RowGroup, int]) -> tuple[int, list[CellBlock]]:
        (group, left), blocks, tables = part, [], []
        columns, size = locate(group.file.footer), min(max(left, 1024), _SAMPLE_BLOCK_ROWS)
        is_whole = left == group.counts[TRAIN]
        for at, table in enumerate(group.file.tables(group.index, columns.to_read, size)):
            tables.append(table)
            chosen = np.flatnonzero(group.splits(at * size, at * size + len(table)) == TRAIN)[:left]
            if len(chosen):
                blocks.append(columns.block(table.take(chosen), group.first_row + at * size + chosen))
            if not (left := left - len(chosen)) and not is_whole:
                break
        if sum(map(len, tables)) == group.rows:
            group.file.sampled[group.index] = pa.concat_tables(tables)
        return group.number, blocks

    parts = [part for part in sampled if part[0].number in own]
    found = dict(chain(*job.on_each(partial(map_requests, read_group, parts))))
    return Sample([block for group, _ in sampled for block in found[group.number]])


class Sample(Splitter):
    """Training rows in memory, in the form in which fitting takes staged rows."""

    def __init__(self, blocks: list[CellBlock]) -> None:
        self.blocks, self.rows = blocks, sum(map(len, blocks))

    @property
    def repetitive(self) -> list[str]:
        block = max(self.blocks, key=len)
        return [name for name, cells in block.columns.items() if len(cells.values) < len(block) / 4]

    def __iter__(self) -> Iterator[tuple[CellBlock, np.ndarray]]:
        return ((block, np.full(len(block), TRAIN)) for block in self.blocks)
