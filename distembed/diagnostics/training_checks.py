"""Trains a small model over the job's ranks, and compares it with plain torch in one process.

Every rank can make every rank's batches, so each works out the expected result alone, on the CPU.
"""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import distembed as de
from distembed.job import Job, one_line
from distembed.planning.placement import KINDS, STRATEGIES

STEPS, TABLE_LR, DENSE_LR = 4, 0.1, 0.01
EPS = 0.01  # as large as the gradients, or Adagrad would hide an error in their scale
SAMPLES, LONGEST_BAG, WIDTH = 8, 3, 32  # a rank's batch has at most this many samples
ROWS_PER_RANK = 200
FEATURES = ("first", "second", "third", "history")
TABLES = ("summed", "averaged", "sequence")


class WrongResult(AssertionError):
    """A check's result is wrong. It is raised after the last collective, so the next check can still run."""


@dataclass(frozen=True)
class Setup:
    """The sharding and other settings of one training check."""

    sharding: str = "row_wise"  # one of the seven kinds, or `cut`: a grid of four cells on rank 0
    strategy: str | None = None
    cached: bool = False
    ddp: bool = False  # without it, several ranks leave the dense layer untrained
    pipelined: bool = False  # through `de.pipeline`, which also moves the batches
    reloaded_as: str | None = None  # saves halfway, and goes on in a new model with this sharding


def setups(world_size: int) -> dict[str, Setup]:
    """Returns the setup of each training check, by name."""
    if world_size == 1:
        chosen = {"whole tables": Setup("table_wise"), "cut tables": Setup("cut")}
    else:
        chosen = {kind: Setup(kind) for kind in KINDS}
        chosen |= {strategy: Setup(strategy=strategy) for strategy in STRATEGIES}
        chosen["DDP"] = Setup(ddp=True)
    return chosen | {
        "pipeline": Setup(ddp=world_size > 1, pipelined=True),
        "cache": Setup("table_wise", cached=True),
        "save and load": Setup(reloaded_as="column_wise"),
    }


def check_training(setup: Setup, job: Job, folder: Path | None) -> None:
    """Trains with `setup`, and raises `WrongResult` if plain torch differs. Collective.

    A checkpoint goes into a temporary folder inside `folder`, which every rank must see.
    """
    batches = [_make_batch(step, job.rank, job.world_size) for step in range(STEPS)]
    learner = _Learner(setup, setup.sharding, job)
    start = {key: value.clone() for key, value in de.full_state_dict(learner.model).items()}
    if setup.reloaded_as is None:
        outputs = learner.train(batches)
    else:
        outputs = learner.train(batches[: STEPS // 2])
        saved, learner = learner, _Learner(setup, setup.reloaded_as, job)
        _save_and_load(saved, learner, job, folder)
        outputs += learner.train(batches[STEPS // 2 :])
    found = _Outcome(outputs, dict(de.full_state_dict(learner.model)))
    expected = _train_reference(start, job, learner.trains_dense)
    try:
        torch.testing.assert_close(found._asdict(), expected._asdict(), rtol=1e-3, atol=1e-4)
    except AssertionError as error:
        raise WrongResult(f"differs from one process: {error}") from None


class _Outcome(NamedTuple):
    outputs: list[Tensor]  # this rank's, at each step
    weights: dict[str, Tensor]


class _Model(nn.Module):
    def __init__(self, num_rows: int) -> None:
        """Builds a sum-pooled, a mean-pooled and a sequence table, and one dense vector."""
        super().__init__()
        summed = de.EmbeddingBagConfig(num_rows, WIDTH, "summed", feature_names=["first", "second"])
        averaged = de.EmbeddingBagConfig(
            num_rows, WIDTH, "averaged", feature_names=["third"], pooling=de.PoolingType.MEAN
        )
        sequence = de.EmbeddingConfig(num_rows, WIDTH, "sequence", feature_names=["history"])
        self.bags = de.EmbeddingBagCollection([summed, averaged], device="meta", seed=1)
        self.sequences = de.EmbeddingCollection([sequence], device="meta", seed=2)
        self.scale = nn.Parameter(torch.linspace(0.5, 1.5, WIDTH))

    def forward(self, batch: de.KeyedJaggedTensor) -> Tensor:
        """Returns the pooled and then the sequence embeddings, scaled: [bags + history ids, WIDTH]."""
        pooled = self.bags(batch).values().reshape(-1, WIDTH)
        return torch.cat([pooled, self.sequences(batch)["history"].values()]) * self.scale


def _loss(output: Tensor) -> Tensor:
    """Returns a squared error whose target varies by position, so that a misrouted gradient is noticed."""
    targets = torch.arange(output.numel(), device=output.device).view_as(output) % 7 - 3
    return (output - targets).square().mean()


def _make_batch(step: int, rank: int, world_size: int) -> de.KeyedJaggedTensor:
    """Returns the seeded random batch that `rank` trains on at `step`."""
    random = torch.Generator().manual_seed(step * world_size + rank)
    samples = SAMPLES - rank % 3
    lengths = torch.randint(LONGEST_BAG + 1, (len(FEATURES) * samples,), generator=random)
    ids = torch.randint(ROWS_PER_RANK * world_size, (int(lengths.sum()),), generator=random)
    ids[::5] = 7  # a row that every rank updates
    return de.KeyedJaggedTensor(list(FEATURES), ids, lengths=lengths)


class _Learner:
    """The sharded model with its optimizers."""

    def __init__(self, setup: Setup, sharding: str, job: Job) -> None:
        """Builds the test model, sharded as `sharding` says, with its optimizers and any DDP wrapper."""
        self.device, self.trains_dense = job.device, setup.ddp or job.world_size == 1
        self.pipelined = setup.pipelined
        model = _Model(ROWS_PER_RANK * job.world_size)
        placement = de.Grid([70], [8], [[0, 0], [0, 0]]) if sharding == "cut" else sharding
        # Room for the rows of one step and no more, so that later steps evict.
        cache = de.Host(cache_rows=2 * SAMPLES * LONGEST_BAG * job.world_size)
        plan = de.plan(
            model,
            _topology(job),
            batch_size=SAMPLES,
            sharding=dict.fromkeys(TABLES, placement),
            strategy=dict.fromkeys(("summed", "averaged"), setup.strategy) if setup.strategy else None,
            storage=dict.fromkeys(TABLES, cache) if setup.cached else None,
        )
        self.model = de.shard(model, plan, group=job.group, device=job.device).to(job.device)
        self.optimizer = de.optim.Combined(
            de.optim.RowWiseAdagrad(self.model, lr=TABLE_LR, eps=EPS),
            torch.optim.SGD([self.model.scale], lr=DENSE_LR if self.trains_dense else 0),
        )
        self.forward = (
            DistributedDataParallel(self.model, process_group=job.group) if setup.ddp else self.model
        )

    def train(self, batches: Iterable[de.KeyedJaggedTensor]) -> list[Tensor]:
        """Takes one optimizer step per batch, and returns each step's output on the CPU."""
        if self.pipelined:
            batches = de.pipeline(self.model, batches)
        else:
            batches = (batch.to(self.device) for batch in batches)
        outputs = []
        for batch in batches:
            output = self.forward(batch)
            _loss(output).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            outputs.append(output.detach())
        return [output.cpu() for output in outputs]  # only now, so that steps overlap as they do in training


def _topology(job: Job) -> de.Topology:
    """Returns the job's topology. Four or more ranks on one machine pose as two nodes, to test that path."""
    detected = de.Topology.detect(job.group, job.device)
    halved = detected.nodes == 1 and job.world_size >= 4
    local = -(-job.world_size // 2) if halved else detected.local_world_size
    # Nodes may differ in size, and all ranks must make the same plan.
    return de.Topology(job.world_size, job.gather(local)[0], device=detected.device)


def _save_and_load(saved: _Learner, loaded: _Learner, job: Job, folder: Path | None) -> None:
    """Checkpoints `saved` into a temporary folder inside `folder`, and loads that into `loaded`."""
    try:
        scratch = job.on_first(
            lambda: Path(tempfile.mkdtemp(prefix="distembed-doctor-", dir=folder)).absolute()
        )
    except OSError as error:
        raise de.CheckpointError(
            f"{one_line(error)}; give --folder one that every rank can write to"
        ) from None
    try:
        de.save(scratch / "checkpoint", saved.model, saved.optimizer)
        de.load(scratch / "checkpoint", loaded.model, loaded.optimizer)
        job.gather(None)  # every rank has finished reading
    finally:
        if job.rank == 0:
            shutil.rmtree(scratch, ignore_errors=True)


def _train_reference(initial_weights: dict[str, Tensor], job: Job, trains_dense: bool) -> _Outcome:
    """Trains plain torch on all ranks' batches on the CPU. Returns this rank's outputs and the weights."""
    weights = {key: value.clone().requires_grad_() for key, value in initial_weights.items()}
    tables = [weights[key] for name in TABLES for key in weights if key.endswith(f".{name}.weight")]
    squares = [torch.zeros(len(table), 1) for table in tables]
    scale, outputs = weights["scale"], []
    for step in range(STEPS):
        for rank in range(job.world_size):
            output = _reference_forward(_make_batch(step, rank, job.world_size), *tables) * scale
            (_loss(output) / job.world_size).backward()
            if rank == job.rank:
                outputs.append(output.detach())
        with torch.no_grad():
            for table, square in zip(tables, squares, strict=True):  # row-wise Adagrad
                assert table.grad is not None
                square += table.grad.square().mean(1, keepdim=True)
                table -= TABLE_LR * table.grad / (square.sqrt() + EPS)
            if trains_dense and scale.grad is not None:
                scale -= DENSE_LR * scale.grad
        for weight in weights.values():
            weight.grad = None
    return _Outcome(outputs, {key: weight.detach() for key, weight in weights.items()})


def _reference_forward(
    batch: de.KeyedJaggedTensor, summed: Tensor, averaged: Tensor, sequence: Tensor
) -> Tensor:
    """Computes the test model's output before scaling, with plain torch on the three tables' weights."""
    pooled = []
    for feature, table, mode in (
        ("first", summed, "sum"),
        ("second", summed, "sum"),
        ("third", averaged, "mean"),
    ):
        pooled.append(
            F.embedding_bag(batch[feature].values(), table, batch[feature].offsets()[:-1], mode=mode)
        )
    return torch.cat([torch.cat(pooled, 1).view(-1, WIDTH), sequence[batch["history"].values()]])
