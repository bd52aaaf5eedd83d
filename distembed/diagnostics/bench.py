"""`distembed bench`: times distembed and plain torch in turn, on the same tables and batches."""

from __future__ import annotations

import gc
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

import distembed as de
from distembed.diagnostics import environment
from distembed.job import CommandError

T = TypeVar("T")


class BenchWorkload(NamedTuple):
    """The shape of a benchmark's tables and the distribution of its ids."""

    tables: int
    width: int
    ids_per_bag: int
    skew: float = 0.0  # the exponent of a Zipf distribution over shuffled rows; 0 is uniform
    one_bag: bool = False  # the first bag holds all of a table's ids

    def memory_bytes(self, num_rows: int, batch_size: int) -> int:
        """Estimates the bytes of both implementations' tables and optimizer state, and torch's gradients."""
        return 4 * self.tables * self.width * (4 * num_rows + 4 * batch_size * self.ids_per_bag)

    def make_batches(
        self, num_rows: int, batch_size: int, num_batches: int, device: torch.device
    ) -> list[tuple[Tensor, Tensor]]:
        """Returns random batches, each as ids [tables, ids] and lengths [tables, batch_size]."""
        random = torch.Generator(device).manual_seed(0)
        shares = torch.arange(1, num_rows + 1, dtype=torch.float64, device=device).pow(-self.skew).cumsum(0)
        scattered = torch.randperm(num_rows, generator=random, device=device)
        shape = (num_batches, self.tables, batch_size * self.ids_per_bag)
        draws = torch.rand(shape, generator=random, dtype=torch.float64, device=device) * shares[-1]
        lengths = torch.full(
            (self.tables, batch_size), 0 if self.one_bag else self.ids_per_bag, device=device
        )
        if self.one_bag:
            lengths[:, 0] = shape[-1]
        return [(ids, lengths) for ids in scattered[torch.searchsorted(shares, draws)]]


WORKLOADS = {
    "uniform": BenchWorkload(8, 128, 20),
    "zipf": BenchWorkload(8, 64, 20, skew=1.05),
    "one-hot": BenchWorkload(26, 16, 1, skew=1.05),
    "one-id": BenchWorkload(1, 128, 32, skew=torch.inf),
    "one-bag": BenchWorkload(1, 128, 32, one_bag=True),
}


_BATCHES = 4
_FEWEST_ROUNDS = 3
_GPU_SIZES, _CPU_SIZES = (1_000_000, 32_768), (200_000, 2048)  # rows per table and batch, by default
_COLUMNS = "{:<9} {:>9} {:>6} {:>11} {:>8} {:>8} {:>9} {:>8} {:>10} {:>8}"
_LEGEND = """
A step is forward, backward and the row-wise Adagrad update, through the public module with its checks on.
vs torch: how many times faster than F.embedding_bag, with sparse Adagrad for the step.
of copy: bytes per second as a share of the copy's. Forward counts a row per id, so rows that stay in a cache
can put it above 100%. Update counts each distinct row twice and each bag's gradient once."""


class Result(NamedTuple):
    """Median seconds per batch, and the bytes that a batch must move."""

    forward: float
    step: float  # forward, backward and update
    update: float
    torch_forward: float
    torch_step: float
    forward_bytes: float  # a row read per id
    update_bytes: float  # each distinct row read and written, and each bag's gradient read


class Target(NamedTuple):
    """A measured figure, and the minimum that a GPU should reach."""

    name: str
    measured: float | None
    wanted: float
    unit: Literal["%", "×"]

    def line(self, device: torch.device) -> str:
        """Formats the figure and its verdict. benchmarks/gpu_report.py collects these lines."""

        def text(value: float) -> str:
            return f"{value:.0%}" if self.unit == "%" else f"{value:.1f}×"

        if self.measured is None:
            measured, verdict = "not measured", "not judged"
        else:
            measured, verdict = text(self.measured), "met" if self.measured >= self.wanted else "MISSED"
        if device.type == "cpu":
            verdict = "not judged on a CPU"
        return f"{self.name}: {measured}; GPU target {text(self.wanted)}: {verdict}"


def _mean_seconds(device: torch.device, function: Callable[[T], object], inputs: Sequence[T]) -> float:
    """Returns the mean seconds of `function` per input. The device is synchronized only at the ends."""
    module = torch.get_device_module(device)
    module.synchronize(device)
    started = time.perf_counter()
    for each in inputs:
        function(each)
    module.synchronize(device)
    return (time.perf_counter() - started) / len(inputs)


def copy_bandwidth(device: torch.device, num_bytes: int) -> float:
    """Measures the bytes read and written per second in copying `num_bytes` bytes."""
    source = torch.ones(num_bytes // 4, device=device)
    target = torch.zeros_like(source)
    return 2 * source.nbytes / min(_mean_seconds(device, target.copy_, [source] * 4) for _ in range(3))


class _TorchModel:
    """`F.embedding_bag` with sparse gradients, and torch's Adagrad."""

    def __init__(self, weights: list[Tensor], grad: Tensor) -> None:
        """Makes `weights` trainable under Adagrad. `grad` is the output gradient that every step uses."""
        self.weights, self.grad = [weight.requires_grad_() for weight in weights], grad
        self.optimizer = torch.optim.Adagrad(self.weights, lr=0.01)

    def forward(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        """Pools a batch of ids and offsets, each with a row per table, into [batch, tables * width]."""
        parts = zip(batch[0], self.weights, batch[1], strict=True)
        return torch.cat([F.embedding_bag(*part, mode="sum", sparse=True) for part in parts], 1)

    def step(self, batch: tuple[Tensor, Tensor]) -> None:
        """Runs forward, backward and the Adagrad update on one batch."""
        self.forward(batch).backward(self.grad)
        with torch.sparse.check_sparse_tensor_invariants(False):  # saying so silences a warning
            self.optimizer.step()
        self.optimizer.zero_grad()


class _DistembedModel:
    def __init__(self, workload: BenchWorkload, num_rows: int, grad: Tensor) -> None:
        """Builds the workload's sharded tables and optimizer. `grad` is every step's output gradient."""
        self.names, self.grad = [f"t{t}" for t in range(workload.tables)], grad
        configs = [
            de.EmbeddingBagConfig(
                name=name, num_embeddings=num_rows, embedding_dim=workload.width, feature_names=[name]
            )
            for name in self.names
        ]
        self.model = de.shard(
            de.EmbeddingBagCollection(configs, device=torch.device("meta")), device=grad.device
        )
        self.optimizer = de.optim.RowWiseAdagrad(self.model, lr=0.01)

    def weights(self) -> list[Tensor]:
        """Returns a copy of each table's full weights, on the benchmark's device."""
        state = de.full_state_dict(self.model)
        return [
            state.pop(f"embedding_bags.{name}.weight").to(self.grad.device, copy=True) for name in self.names
        ]

    def forward(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        """Pools a batch of ids and lengths, each with a row per table, into [batch, tables * width]."""
        return self.model(
            de.KeyedJaggedTensor(self.names, batch[0].view(-1), lengths=batch[1].view(-1))
        ).values()

    def update(self, _: object = None) -> None:
        """Steps the optimizer and clears the gradients. The argument, which the timer passes, is unused."""
        self.optimizer.step()
        self.optimizer.zero_grad()

    def step(self, batch: tuple[Tensor, Tensor]) -> None:
        """Runs forward, backward and the optimizer's update on one batch."""
        self.forward(batch).backward(self.grad)
        self.update()


def measure(
    workload: BenchWorkload, num_rows: int, batch_size: int, device: torch.device, seconds: float
) -> Result:
    """Checks that both implementations agree, and then times them for about `seconds`."""
    batches = workload.make_batches(num_rows, batch_size, _BATCHES, device)
    torch_batches = [(ids, lengths.cumsum(1) - lengths) for ids, lengths in batches]  # torch takes offsets
    grad = torch.randn(batch_size, workload.tables * workload.width, device=device)
    ours = _DistembedModel(workload, num_rows, grad)
    plain = _TorchModel(ours.weights(), grad)
    with torch.no_grad():
        found, expected = ours.forward(batches[0]), plain.forward(torch_batches[0])
        torch.testing.assert_close(found, expected, rtol=0, atol=2e-3 * float(expected.abs().max()))
    ours.step(batches[0])  # compiles
    plain.step(torch_batches[0])

    times: dict[str, list[float]] = defaultdict(list)
    deadline = time.perf_counter() + seconds
    while len(times["step"]) < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        times["forward"].append(_mean_seconds(device, ours.forward, batches))
        with torch.no_grad():
            times["torch_forward"].append(_mean_seconds(device, plain.forward, torch_batches))
        times["step"].append(_mean_seconds(device, ours.step, batches))
        times["torch_step"].append(_mean_seconds(device, plain.step, torch_batches))
        ours.forward(batches[0]).backward(grad)
        times["update"].append(_mean_seconds(device, ours.update, [None]))

    ids, row_bytes = batches[0][0], 4 * workload.width
    distinct = sum(len(line.unique()) for line in ids)
    return Result(
        **{name: statistics.median(values) for name, values in times.items()},
        forward_bytes=ids.numel() * row_bytes,
        update_bytes=2 * distinct * row_bytes + grad.nbytes,
    )


def run_bench(
    names: Sequence[str], num_rows: int | None, batch_size: int | None, seconds: float, device: torch.device
) -> None:
    """Times the named workloads, or all of them, and prints the table of `distembed bench`."""
    for heading, text in environment.describe(device):
        print(f"{heading:<12} {text}")
    copy = copy_bandwidth(device, 2**28 if device.type == "cpu" else 2**30)
    print(f"{'copy':<12} {copy / 1e9:.1f} GB/s, read and written\n")
    heads = ("forward ms", "vs torch", "of copy", "step ms", "vs torch", "update ms", "of copy")
    print(_COLUMNS.format("workload", "rows", "batch", *heads))
    targets = []
    for name in names or WORKLOADS:
        sizes = _choose_sizes(WORKLOADS[name], num_rows, batch_size, device)
        try:
            r = measure(WORKLOADS[name], *sizes, device, seconds)
        except torch.OutOfMemoryError:
            raise CommandError(f"workload {name} does not fit on {device}; lower --rows or --batch") from None
        read, moved = r.forward_bytes / r.forward / copy, r.update_bytes / r.update / copy
        forward = (f"{r.forward * 1e3:.3f}", f"{r.torch_forward / r.forward:.1f}×", f"{read:.0%}")
        step = (
            f"{r.step * 1e3:.3f}",
            f"{r.torch_step / r.step:.1f}×",
            f"{r.update * 1e3:.3f}",
            f"{moved:.0%}",
        )
        print(_COLUMNS.format(name, *sizes, *forward, *step))
        if name == "uniform":
            targets = [
                Target("forward, share of copy bandwidth", read, 0.8, "%"),
                Target("update, share of copy bandwidth", moved, 0.45, "%"),
                Target("step, speed over torch's", r.torch_step / r.step, 3, "×"),
            ]
    print(_LEGEND)
    if targets:
        print("\nOn uniform:")
    for target in targets:
        print(target.line(device))


def _choose_sizes(
    workload: BenchWorkload, num_rows: int | None, batch_size: int | None, device: torch.device
) -> tuple[int, int]:
    """Returns `(rows per table, batch size)`. None takes a default, halved until it fits a GPU's memory."""
    usual_rows, usual_batch = _CPU_SIZES if device.type == "cpu" else _GPU_SIZES
    gc.collect()  # the last workload's model and optimizer refer to each other
    if device.type != "cpu":
        torch.accelerator.empty_cache()
        free = torch.accelerator.get_memory_info(device)[0]
        while usual_batch > 1 and workload.memory_bytes(usual_rows, usual_batch) > 0.8 * free:
            usual_rows, usual_batch = usual_rows // 2, usual_batch // 2
    return num_rows or usual_rows, batch_size or usual_batch
