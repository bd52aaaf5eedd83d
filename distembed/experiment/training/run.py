"""Sets up one run from its config, trains it, and writes its summary."""

import json
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import distembed as de
from distembed import Plan
from distembed.diagnostics import backend_on
from distembed.experiment.config import Config, to_yaml
from distembed.experiment.data import Encoder
from distembed.experiment.data.growing import EarlierModel
from distembed.experiment.errors import ConfigError
from distembed.experiment.tasks import open_task
from distembed.experiment.tasks.metrics import Metrics, describe
from distembed.experiment.training.init_from import (
    changes_architecture,
    open_earlier_model,
    record_series,
    with_earlier_rows,
)
from distembed.experiment.training.model_setup import plan_for, shard_for, topology_for
from distembed.experiment.training.monitoring import check_tensorboard, say, table_counters
from distembed.experiment.training.resuming import check_same_rows, copy_run, run_to_resume, save_fingerprint
from distembed.experiment.training.run_folder import VERSION, RunFolder, write_text
from distembed.experiment.training.trainer import Trainer
from distembed.files import remove
from distembed.job import Job, printable


def train(config: Config, job: Job) -> dict[str, Any]:
    """Trains, evaluates and returns the summary. A mistake in the config or data leaves no folder behind."""
    backend = _configure_flags(config, job)
    if config.train.tensorboard:
        check_tensorboard()
    earlier = job.on_first(lambda: run_to_resume(config))
    fitted = earlier is not None and job.on_first(earlier.saved_steps)
    starts: list[EarlierModel | None] = []
    job.on_each(
        lambda: starts.append(None if fitted else open_earlier_model(config))
    )  # slow if it has to read an old run's data again
    (start,) = starts
    task, dataset = open_task(
        config, Encoder.load(earlier.encoder) if earlier and fitted else None, start, job
    )
    dataset = with_earlier_rows(dataset, config, earlier if fitted else None)
    for line in (f"data: {dataset.description}", *dataset.notes):
        say(job, line)
    if (
        earlier
        and fitted
        and (note := job.slowly_on_first(lambda: check_same_rows(earlier, config, dataset)))
    ):
        say(job, note)

    model, topology = task.build_model(), topology_for(config, job)
    plan = job.slowly_on_first(lambda: plan_for(config, dataset, model, topology))
    trainer = Trainer(task, job, dataset, shard_for(config, model, plan, job))
    if start is not None:
        trainer.start_from(start.checkpoint, strict=not changes_architecture(config, start, dataset.encoder))

    with ExitStack() as held:
        folder = job.slowly_on_first(lambda: _prepare_run_folder(trainer, plan, earlier, held))
        where = f"{job.world_size} rank(s) on {job.device.type}, {backend} kernels"
        say(job, f"training in {folder.path}: {where}, batch {trainer.batch_size:,}")
        scores = trainer.run(folder)
        summary = _summary(trainer, folder, scores, backend)
        job.on_first(lambda: write_text(folder.summary, json.dumps(summary, indent=2) + "\n"))
    if job.rank == 0:
        result = f"test {describe(scores)}," if scores["rows"] else "no test rows; the model is"
        print(printable(f"{result} from step {summary['best_step']:,}; see {folder.summary}"), flush=True)
    return summary


def _configure_flags(config: Config, job: Job) -> str:
    """Applies the config's `flags`, and returns the name of the kernel backend for the job's device."""
    try:
        de.flags.configure(config.flags)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    return backend_on(job.device)


def _prepare_run_folder(
    trainer: Trainer, plan: Plan, resumed: RunFolder | None, exit_stack: ExitStack
) -> RunFolder:
    """Chooses the run's folder, locks it until `exit_stack` closes, and saves config, plan and encoder.

    If the `resumed` run is in another folder, it is copied here first.
    """
    config = trainer.config
    folder = RunFolder.at(config.output) if config.output else resumed or RunFolder.fresh()
    exit_stack.enter_context(folder.locked())
    if not folder.same_as(resumed):
        folder.check_unused()  # again: reading the data took time
        if resumed is not None:
            copy_run(resumed, folder)
    folder.claim(config.train.batch_size is None or (resumed is not None and resumed.chose_batch_size))
    if not folder.saved_steps():
        remove(folder.encoder)  # of an attempt that never saved
        trainer.dataset.encoder.save(folder.encoder)
        trainer.dataset.save_history(folder.encoder)
        save_fingerprint(folder, trainer.dataset)
    record_series(folder, trainer.dataset, config, resumed)
    resolved = replace(config.train, batch_size=trainer.batch_size)
    write_text(folder.config, to_yaml(replace(config, output=str(folder.path), resume=False, train=resolved)))
    write_text(folder.path / "plan.json", plan.to_json())
    return folder


def _summary(trainer: Trainer, folder: RunFolder, scores: Metrics, backend: str) -> dict[str, Any]:
    """Returns the contents of summary.json: the run's metrics, row counts, speed and counters. Collective."""
    progress, job = trainer.progress, trainer.job
    counters: Counter[str] = Counter()
    for of_rank in job.gather(table_counters(trainer.model)):
        counters.update(of_rank)
    metrics = {name: value for name, value in scores.items() if name not in ("rows", "users")}
    return {
        "version": VERSION,
        "task": trainer.config.task,
        **metrics,
        **{f"validation_{name}": progress.best.get(name) for name in metrics},
        "data": trainer.dataset.description,
        "rows_total": sum(progress.rows.values()),
        "rows_train": progress.rows["train"],
        "rows_validation": progress.rows["validation"],
        **{f"{name}_eval": scores[name] for name in ("rows", "users") if name in scores},
        "steps": progress.step,
        "best_step": progress.best_step,
        "checkpoint": "/".join(folder.checkpoint(progress.best_step).parts[-2:]),
        "samples_per_second": progress.timed_rows / progress.timed_seconds if progress.timed_rows else None,
        "world_size": job.world_size,
        "backend": backend,
        "counters": dict(counters),
    }
