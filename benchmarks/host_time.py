"""The host's share of a step: beside an empty step, with many tables, and on the Triton path.

python benchmarks/host_time.py [--commit COMMIT]
Under `torchrun --nproc-per-node 2 --master-addr 127.0.0.1` it times the Triton path as one rank of two.
"""

import argparse
import io
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from gpu_race import Finished
from release import import_commit
from timing import heading, race, ratio, row
from torch import Tensor, nn
from workloads import LR, Ours, alike

import distembed as de

os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
ROUNDS = 2000


class Nothing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, result: Tensor) -> Tensor:
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        return None, None


class NoOptimizer(torch.optim.Optimizer):
    def step(self, closure: Any = None) -> None:
        pass


def empty_step() -> Callable[[Any], None]:
    """What torch itself spends on a step: one autograd function, its backward, and an optimizer's calls."""
    weight, result = nn.Parameter(torch.zeros(1)), torch.zeros(1, 16)
    optimizer = NoOptimizer([weight], {})

    def step(_: Any) -> None:
        Nothing.apply(weight, result).backward(result)
        optimizer.step()
        optimizer.zero_grad()

    return step


def one_sample(library: Any, tables: int) -> Callable[[Any], None]:
    workload = alike(tables, 1000, 16, 1, batch=1)
    ours, batch = Ours(workload, library=library), workload.draw()
    ours.optimizer = library.optim.Adam(ours.model, lr=LR)
    return lambda _: ours.step(batch)


def microseconds(times: list[float]) -> str:
    return f"{sorted(times)[len(times) // 2] * 1e6:.0f} µs"


def in_a_row(step: Callable[[Any], None], _: Any) -> None:
    for _ in range(20):
        step(None)


def beside_an_empty_step(libraries: dict[str, Any]) -> None:
    heading("One sample, Adam", "Empty step", "30 tables", "Over the empty step", "900 tables", "Over 30")
    for name, library in libraries.items():
        steps = empty_step(), one_sample(library, 30), one_sample(library, 900)
        times = race([partial(in_a_row, step) for step in steps], lambda: None, 50)
        empty, few, many = ([time / 20 for time in each] for each in times)
        row(
            name,
            microseconds(empty),
            microseconds(few),
            ratio(few, empty),
            microseconds(many),
            ratio(many, few),
        )


class Recording:
    """Runs one step's kernels and collectives for real, and in later steps only writes back their results."""

    def __init__(self) -> None:
        self.results: list[list[tuple[int, Tensor]]] = []  # by call: its integer arguments, afterwards
        self.replayed: Iterator[list[tuple[int, Tensor]]] | None = None
        self.seconds = 0.0  # spent in writing back

    def call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if self.replayed is not None:
            start = time.perf_counter()
            for position, result in next(self.replayed):
                arguments[position].copy_(result)
            self.seconds += time.perf_counter() - start
            return Finished()
        if (work := function(*arguments, **options)) is not None and hasattr(work, "wait"):
            work.wait()
        tensors = ((n, each) for n, each in enumerate(arguments) if isinstance(each, Tensor))
        self.results.append([(n, each.clone()) for n, each in tensors if not each.is_floating_point()])
        return Finished()

    @contextmanager
    def patched(self) -> Iterator[None]:
        from triton.runtime.jit import KernelInterface

        def launcher(kernel: Any, grid: Any) -> Callable[..., Any]:
            return partial(self.call, kernel.run, grid=grid, warmup=False)

        with (
            mock.patch.object(KernelInterface, "__getitem__", launcher),
            mock.patch.object(dist, "all_to_all_single", partial(self.call, dist.all_to_all_single)),
        ):
            yield


def stubbed_steps(library: Any) -> Iterator[float]:
    """The seconds of each step on the Triton path, without those of its launches and collectives."""
    workload = alike(26, 1000, 16, 1, batch=4)
    planning = {"sharding": dict.fromkeys(workload.keys, "table_wise")} if dist.is_initialized() else None
    ours, batch, recording = Ours(workload, planning, library), workload.draw(), Recording()
    with library.flags.override(backend="triton"):
        ours.step(batch)
        with recording.patched():
            ours.step(batch)
    recording.replayed = cycle(recording.results)
    while True:
        with library.flags.override(backend="triton"), recording.patched():
            times = []
            for _ in range(20):
                recording.seconds, start = 0.0, time.perf_counter()
                ours.step(batch)
                times.append(time.perf_counter() - start - recording.seconds)
        yield from times


def triton_path(libraries: dict[str, Any]) -> None:
    steps = [stubbed_steps(library) for library in libraries.values()]
    times = list(zip(*([next(each) for each in steps] for _ in range(ROUNDS)), strict=True))
    heading("Triton path, 26 tables, launches stubbed", "Host time", "This tree's over it")
    for name, each in zip(libraries, times, strict=True):
        row(name, microseconds(list(each)), ratio(times[0], each))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--commit", help="an earlier one to time beside this tree")
    commit = parser.parse_args().commit
    torch.set_num_threads(1)
    libraries = {"this tree": de, **({commit: import_commit(commit)} if commit else {})}
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        sys.stdout = io.StringIO() if dist.get_rank() else sys.stdout
        triton_path(libraries)
        dist.destroy_process_group()
    else:
        beside_an_empty_step(libraries)
        triton_path(libraries)


if __name__ == "__main__":
    main()
