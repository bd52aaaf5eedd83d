"""Plans and shards the model of a new run, or loads that of a trained one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import nn

import distembed as de
from distembed import SSD, Host, Plan, Topology
from distembed.experiment.config import Config, load_config
from distembed.experiment.data import Encoder
from distembed.experiment.data.batches import map_tensors
from distembed.experiment.errors import ConfigError, suggestion
from distembed.experiment.models import tables_of
from distembed.experiment.tasks import Task, task_for
from distembed.experiment.training.optimizers import planned_optimizer
from distembed.experiment.training.run_folder import RunFolder
from distembed.files import PathOrUrl
from distembed.job import Job

if TYPE_CHECKING:
    from distembed.experiment.data import Dataset, Encoder

T = TypeVar("T")
_DTYPES = {
    "int64": torch.int64,
    "int32": torch.int32,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}
_SAMPLE_IDS = 1 << 20  # about this many ids show the planner how skewed they are


def batch_size_for(task: Task, dataset: Dataset) -> int:
    """Returns `train.batch_size`, or else a power of two that gives an epoch 64 to 128 steps.

    The chosen size is clamped between 16 and `task.largest_batch`.
    """
    fitting = 2 ** (task.samples(dataset) // 128).bit_length()
    return task.config.train.batch_size or min(max(fitting, 16), task.largest_batch)


def model_for(config: Config, encoder: Encoder) -> nn.Module:
    """Returns the untrained model, with its tables on the meta device."""
    return task_for(config, encoder).build_model()


def topology_for(config: Config, job: Job) -> Topology:
    """Returns the job's detected topology, amended by the config's `topology` section."""
    return config.topology.amend(Topology.detect(job.group, job.device))


def plan_for(config: Config, dataset: Dataset, model: nn.Module, topology: Topology) -> Plan:
    """Plans the sharding for `topology`, or loads `sharding.plan`. It needs no process group."""
    sharding = config.sharding
    if sharding.plan is not None:
        for key in ("kinds", "strategy", "storage", "ranks", "together", "calibration", "replicas"):
            if getattr(sharding, key) != getattr(type(sharding)(), key):
                raise ConfigError(f"sharding.{key} would be ignored, since sharding.plan is set; drop one")
        return Plan.load(sharding.plan)
    if sharding.calibration is not None:
        topology = replace(topology, calibration=cast(Any, sharding.calibration))  # it loads the path
    lengths = {feature.name: feature.ids_per_sample for feature in dataset.encoder.features}
    read = {key for table in tables_of(model) for key in table.feature_names}
    task = task_for(config, dataset.encoder)
    batch_size, cpu = batch_size_for(task, dataset), Job(torch.device("cpu"))
    if dataset.interactions is None:
        sample_rows = min(max(int(_SAMPLE_IDS / (1 + sum(lengths.values()))), 1024), 32_768)
        samples = _sparse_inputs(next(task.batches(dataset.for_planning(), sample_rows, cpu, 0, 0)))
        bags = -(-min(batch_size, task.samples(dataset)) // topology.world_size)
    else:  # every rank looks up all the negatives, so its bags are not a share of the global batch's
        share = -(-batch_size // topology.world_size) if task.kind == "next_item" else batch_size
        samples = _sparse_inputs(next(task.batches(dataset, share, cpu, 0, 0)))
        bags = max((sample.stride() for sample in samples), default=share)
    return de.plan(
        model,
        topology,
        replicas=sharding.replicas,
        batch_size=bags,
        ids_per_sample={key: length for key, length in lengths.items() if key in read},
        samples=samples or None,
        optimizer=planned_optimizer(config.optimizer.tables),
        sharding=_expand_table_patterns("kinds", sharding.kinds, model),
        strategy=_expand_table_patterns("strategy", sharding.strategy, model),
        storage=storage_for(config, model),
        ranks=_expand_table_patterns("ranks", sharding.ranks, model),
        together=sharding.together,
        **_comm_dtype_arguments(config),
    )


def _sparse_inputs(batch: object) -> list[de.KeyedJaggedTensor]:
    """Returns every `KeyedJaggedTensor` in a nested batch."""
    found: list[object] = []
    map_tensors(batch, found.append)
    return [each for each in found if isinstance(each, de.KeyedJaggedTensor)]


def storage_for(config: Config, model: nn.Module) -> dict[str, SSD | Host]:
    """Returns the `Host` or `SSD` storage of each table that `sharding.storage` names."""
    return {
        table: Host(tier.cache_rows) if tier.directory is None else SSD(tier.directory, tier.cache_rows)
        for table, tier in _expand_table_patterns("storage", config.sharding.storage, model).items()
    }


def shard_for(config: Config, model: nn.Module, plan: Plan, job: Job) -> nn.Module:
    """Shards the model by `plan` with the config's dtypes, and moves it to the job's device."""
    try:
        return de.shard(model, plan, group=job.group, device=job.device, **_comm_dtype_arguments(config)).to(
            job.device
        )
    except de.PlanError as error:
        if config.sharding.plan is None:
            raise
        raise de.PlanError(f"{error}; set sharding.plan=null to make a new plan") from None


def _comm_dtype_arguments(config: Config) -> dict[str, Any]:
    """Returns the `index_dtype` and `comm_dtype` arguments of `shard`, from the config."""
    comm = config.sharding.comm_dtype or "fp32"
    return {
        "index_dtype": _DTYPES[config.sharding.index_dtype],
        "comm_dtype": _DTYPES[comm] if isinstance(comm, str) else tuple(_DTYPES[each] for each in comm),
    }


def _expand_table_patterns(key: str, settings: Mapping[str, T], model: nn.Module) -> dict[str, T]:
    """Maps each table's name to its value in `settings` (`sharding.<key>`), whose keys may be globs.

    An exact name wins, and then the last glob. Raises `ConfigError` for one that matches no table.
    """
    names = [table.name for table in tables_of(model)]
    chosen: dict[str, T] = {}
    for pattern in sorted(settings, key=lambda pattern: pattern in names):
        matches = [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]
        if not matches:
            raise ConfigError(f"sharding.{key}.{pattern} matches no table; {suggestion(pattern, names)}")
        chosen.update(dict.fromkeys(matches, settings[pattern]))
    return chosen


@dataclass(frozen=True)
class TrainedRun:
    config: Config
    encoder: Encoder
    task: Task
    model: nn.Module  # sharded over the job, in evaluation mode


def open_run(path: PathOrUrl, job: Job, *, trust_code: bool = False) -> TrainedRun:
    """Loads a run's best checkpoint, sharded anew for `job` whatever plan and world size trained it."""
    folder = RunFolder.at(path)
    checkpoint = folder.best_checkpoint()
    config, encoder = load_config(folder.config, trust_code=trust_code), Encoder.load(folder.encoder)
    task = task_for(config, encoder)
    model = task.build_model()
    topology = replace(de.Topology.detect(job.group, job.device), ssd_directory=config.topology.ssd_directory)
    # SGD has no state, and neither has a model that only serves.
    plan = job.on_first(
        lambda: de.plan(model, topology, optimizer=de.optim.SGD, storage=storage_for(config, model))
    )
    model = de.shard(model, plan, group=job.group, device=job.device).to(job.device)
    de.load(checkpoint, model)
    return TrainedRun(config, encoder, task, model.eval())
