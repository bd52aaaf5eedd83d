"""Opens a run folder, as `distembed train` writes it, or a file from `distembed export`, for serving."""

from __future__ import annotations

import shlex
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import nn

import distembed as de
from distembed import files
from distembed.experiment.config import Config, DataConfig, load_config
from distembed.experiment.config.schema import RANKING_TASKS
from distembed.experiment.config.trust import untrusted
from distembed.experiment.data import Encoder, open_data
from distembed.experiment.data.cells import CellBlock
from distembed.experiment.data.interactions import Interactions
from distembed.experiment.data.public_datasets import with_defaults
from distembed.experiment.errors import ConfigError, DataError, note, quoted_value, suggestion
from distembed.experiment.locations import located
from distembed.experiment.serving.exported_model import ExportedModel, RunSettings
from distembed.experiment.serving.recommending import Ranker
from distembed.experiment.tasks import Ranking, Task, task_for
from distembed.experiment.training.init_from import run_interactions
from distembed.experiment.training.model_setup import open_run
from distembed.experiment.training.resuming import recorded_config, with_data_at
from distembed.experiment.training.run_folder import RunFolder
from distembed.job import Job

_CPU = Job(torch.device("cpu"))


class ServedModel:
    """A run folder or an export, opened for scoring and recommending. Everything is loaded on first use.

    In a run folder, `score_blocks` uses the export if there is one, and `ranker` the best checkpoint.
    """

    def __init__(self, path: files.PathOrUrl, trust_code: bool = False, job: Job = _CPU) -> None:
        self.path, self.trust_code, self.job = located(path), trust_code, job
        folder = RunFolder(self.path)
        self.folder = folder if folder.is_run else None
        self._file = next(filter(files.exists, folder.models), None)
        if self.folder is None and self._file is None:
            if self.path.is_dir():
                raise ConfigError(
                    f"{self.path} holds no run and no {folder.models[0].name}; once a run is trained there, "
                    f"write it with: distembed export {shlex.quote(str(self.path))}"
                )
            self._file = self.path

    @cached_property
    def export(self) -> ExportedModel | None:
        """The exported file that is being served, or None if a run's checkpoint is."""
        return None if self._file is None else ExportedModel(self._file, self.trust_code)

    @cached_property
    def settings(self) -> RunSettings:
        """The run's `RunSettings`: from the run folder if there is one, and otherwise from the export."""
        if self.folder is None:
            assert self.export is not None
            return self.export.settings
        encoder = self.export.encoder if self.export else self._run_encoder
        return RunSettings.of(self.folder, recorded_config(self.folder), encoder.kind)

    def data_paths(self, overrides: Sequence[str] = ()) -> Iterator[str]:
        """Yields the values of the `key=value` `overrides`, and the paths of the run's data files."""
        yield from (override.partition("=")[2] for override in overrides)
        if self.folder is not None:
            data = recorded_config(self.folder).data
            yield from filter(None, (data.path, data.eval_path, *data.join.values()))

    @cached_property
    def task(self) -> Task:
        """The `Task` that scores rows: the export's if there is one, and otherwise the run folder's."""
        if self.export is None:
            return self._run_task
        name, settings = self.export.task_name, self.settings
        if ":" in name and not self.trust_code:
            raise untrusted(self.export.path, f"names Python code to run, in task: {quoted_value(name)}")
        config = Config(
            task=name, data=DataConfig(positive_from=settings.positive_from, repeats=settings.repeats)
        )
        config.train.prefetch = False
        return task_for(config, self.export.encoder)

    @property
    def model(self) -> nn.Module:
        """The model that scores rows: the exported program, or without one the best checkpoint's."""
        return self.export.program if self.export else self._run_model

    @property
    def version(self) -> str | None:
        """The name of the checkpoint that is being served, as `de.version_of` gives it."""
        return self.export.version if self.export else de.version_of(self._checkpoint)

    @cached_property
    def _checkpoint(self) -> files.Location:
        """The path of the run's best checkpoint."""
        assert self.folder is not None
        return self.folder.best_checkpoint()

    @cached_property
    def _run_encoder(self) -> Encoder:
        """The encoder saved in the run folder."""
        assert self.folder is not None
        self.folder.best_checkpoint()  # a run that has none yet may have no encoder either
        return Encoder.load(self.folder.encoder)

    @cached_property
    def _run_task(self) -> Task:
        """The task built from the run folder's config and encoder."""
        assert self.folder is not None
        encoder, config = self._run_encoder, load_config(self.folder.config, trust_code=self.trust_code)
        config.data, config.train.prefetch = with_defaults(config.data, encoder.kind), False
        return task_for(config, encoder)

    @cached_property
    def _run_model(self) -> nn.Module:
        """The model with the weights of the run's best checkpoint, ready for inference."""
        task = self._run_task
        if task.config.sharding.storage or self.job.device.type != "cpu":  # it may not fit in host memory
            return _OneCallAtATime(open_run(self.path, self.job, trust_code=self.trust_code).model)
        return de.quantize(task.build_model(), {}, checkpoint=self._checkpoint)

    def schema(self, keep: Sequence[str] = ()) -> pa.Schema:
        """Returns the output's schema: the input columns `keep` as text, then the task's as float64."""
        names = [*keep, *self.task.output_names()]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ConfigError(f"the output would have two columns {twice[0]!r}; drop --keep {twice[0]}")
        return pa.schema([(name, pa.string() if name in keep else pa.float64()) for name in names])

    @torch.no_grad()
    def score_blocks(self, rows: Iterable[CellBlock]) -> Iterator[pa.Table]:
        """Scores blocks of raw rows, and yields the task's output columns a batch at a time, in order."""
        schema = self.schema()
        for outputs in self.task.outputs(self.model, rows):
            yield pa.table([outputs[name].double().numpy() for name in schema.names], schema=schema)

    def score_file(
        self, data: files.PathOrUrl, overrides: Sequence[str], keep: Sequence[str]
    ) -> Iterator[pa.Table]:
        """Checks the whole file `data`, then yields tables of its columns `keep` and each row's scores.

        `overrides` are `data.key=value` options that say how to read the file.
        """
        encoder, schema = self.task.encoder.with_reading(overrides), self.schema(keep)
        columns = [encoder.column_named(name) for name in keep]
        used = {*self.task.encoder.config.multi_hot, *encoder.columns, *columns}
        for name in encoder.config.multi_hot.keys() - used:
            raise ConfigError(f"data.multi_hot.{name} would be ignored; {suggestion(name, encoder.columns)}")
        with encoder.staged(data, [*self.task.columns_to_predict(), *columns]) as rows:
            self.task.check_rows(rows)
            blocks, kept = iter(rows), pa.schema([*schema][: len(keep)]).empty_table()
            for scores in self.score_blocks(rows):
                while keep and len(kept) < len(scores):
                    block = next(blocks)
                    texts = [_column_as_text(block, column, encoder) for column in columns]
                    kept = pa.concat_tables([kept, pa.table(texts, schema=kept.schema)])
                yield pa.table([*kept[: len(scores)].columns, *scores.columns], schema=schema)
                kept = kept[len(scores) :]

    def ranker(self, interactions: Interactions | None = None) -> Ranker:
        """Returns a `Ranker` over the users and items of `interactions`, by default the run's own."""
        task = self._ranking_task()
        model = self.model if self.folder is None else self._run_model
        job = _CPU if self.folder is None else self.job
        return Ranker(task, model, self.interactions() if interactions is None else interactions, job)

    def should_have_ranker(self) -> bool:
        """Returns whether the run has the task, files and trust that `ranker` needs to succeed."""
        if self.task.kind not in RANKING_TASKS:
            return False
        if self.folder is None:
            return self.export is not None and self.export.has_interactions
        needs_trust = ":" in recorded_config(self.folder).model.name and not self.trust_code
        return files.exists(self.folder.interactions) and not needs_trust

    def _ranking_task(self) -> Ranking:
        """The task to recommend with. Raises `ConfigError` unless it is `retrieval` or `next_item`."""
        check_ranks_items(self.path, self._run_encoder.kind if self.folder else self.task.kind)
        task = self.task if self.folder is None else self._run_task
        assert isinstance(task, Ranking)
        return task

    def interactions(self) -> Interactions:
        """Loads a ranking run's users, its items, and who had which, from the run folder or the export."""
        self._ranking_task()
        if self.folder is None:
            assert self.export is not None
            return self.export.interactions()
        try:
            return run_interactions(self.folder, note)
        except DataError as error:
            if files.exists(self.folder.interactions):
                raise
            raise DataError(
                f"{error}; this run is from a release that kept no users or items, so it needs its data: if "
                "that has moved, give data.path=FILE to the command, or set it in the run's config.yaml"
            ) from None

    def ranker_with_data(self, overrides: Sequence[str], latest: bool) -> tuple[Ranker, np.ndarray]:
        """Returns a `Ranker` that also knows the data files in `overrides`, and the users to rank for.

        Those are the files' users, or all users without `overrides`. With `latest`, the files' rows are added
        to the run's, and all count as seen. Otherwise the files replace the run's own, and are split as those
        were.
        """
        if not overrides:
            ranker = self.ranker()
            return ranker, np.arange(len(ranker.users))
        task = self._ranking_task()
        if self.folder is None:
            raise ConfigError(f"{overrides[0]} needs a run folder, and {self.path} is an export")
        config = replace(task.config, data=replace(task.config.data, weight=None))
        if latest:
            config.data.eval_path, config.data.test_fraction, config.data.validation_fraction = None, 0, 0
        with with_data_at(config, overrides):
            interactions = open_data(config.data, config.seed, task.encoder).interactions
        assert interactions is not None
        users = np.arange(len(interactions.users))
        try:
            own = self.interactions()
        except DataError:
            if files.exists(self.folder.interactions):
                raise
            return self.ranker(interactions), users  # the data of an older run has moved to these files
        # Without `latest`, rows of the run's own would hide the files' test items.
        rows = own.all_rows() if latest else own.earlier
        return self.ranker(interactions.with_earlier_run(own, rows, task.encoder)), users


def check_ranks_items(path: files.Location, task_kind: str) -> None:
    """Raises `ConfigError`, naming the run at `path`, unless `task_kind` is `retrieval` or `next_item`."""
    if task_kind not in RANKING_TASKS:
        raise ConfigError(f"the task of {path} is {task_kind}, expected retrieval or next_item")


class _OneCallAtATime(nn.Module):
    """Serializes the calls of a sharded model, whose caches change on every lookup."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.lock = model, threading.Lock()

    def forward(self, *inputs: object) -> object:
        with self.lock:
            return self.model(*inputs)


def _column_as_text(block: CellBlock, column: str, encoder: Encoder) -> pa.StringArray:
    """Returns each row's cell of a column as text, with a list joined by the column's separator."""
    texts = block.columns[column].to_text()
    if texts.type == pa.string():
        return texts
    return pc.binary_join(texts, encoder.config.multi_hot.get(column, "|"))
