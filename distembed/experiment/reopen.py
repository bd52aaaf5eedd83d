"""A trained run, opened again for export or evaluation."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

import distembed as de
from distembed.experiment.config import Config, load_config
from distembed.experiment.data import Encoder
from distembed.experiment.folder import RunFolder
from distembed.experiment.job import Job
from distembed.experiment.setup import model_for, storage_for


@dataclass(frozen=True)
class TrainedRun:
    config: Config
    encoder: Encoder
    model: nn.Module  # sharded over the job, in evaluation mode


def open_run(path: str | Path, job: Job) -> TrainedRun:
    """The run's best checkpoint, whatever the plan and world size that trained it."""
    folder = RunFolder(Path(path))
    checkpoint = folder.best_checkpoint()
    config, encoder = load_config(folder.config), Encoder.load(folder.encoder)
    model = model_for(config, encoder)
    topology = replace(de.Topology.detect(job.group, job.device), ssd_directory=config.topology.ssd_directory)
    # SGD has no state, and neither has a model that only serves.
    plan = job.on_first(
        lambda: de.plan(model, topology, optimizer=de.optim.SGD, storage=storage_for(config, model))
    )
    model = de.shard(model, plan, group=job.group, device=job.device).to(job.device)
    de.load(checkpoint, model)
    return TrainedRun(config, encoder, model.eval())
