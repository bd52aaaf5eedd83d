"""Times a training step on one GPU: beside FBGEMM and TorchRec, as one rank of eight, and as a CUDA graph.

python benchmarks/gpu_race.py [peers] [sequences] [rank] [captured] [--workloads NAME ...] [--device cpu]

A peer that is not installed is left out, and the output says so. On the CPU the workloads are always small.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from peers import Fbgemm, TorchRec, placements
from sequences import kept_for_step
from timing import heading, quartiles, race, ratio, row
from torch import Tensor
from workloads import HISTORIES, ON_GPU, Ours, Workload, output_gradient

import distembed as de

WORLD = 8
BATCHES = 3  # drawn beforehand and kept on the device, so that the host can run ahead as it does in training


class Bench:
    """The device, and how to time work on it."""

    def __init__(self, device: torch.device, small: bool) -> None:
        self.device, self.small = device, small or device.type == "cpu"
        self.rounds, self.repeats = (3, 1) if self.small else (7, 3)

    def workload(self, name: str) -> Workload:
        full = HISTORIES if name == "histories" else ON_GPU[name]
        return (
            replace(full, rows=tuple(min(each, 300) for each in full.rows), batch=8) if self.small else full
        )

    def batches(self, workload: Workload) -> list[tuple[Tensor, ...]]:
        return [tuple(each.to(self.device) for each in workload.draw()) for _ in range(BATCHES)]

    def synchronize(self) -> None:
        torch.get_device_module(self.device).synchronize(self.device)

    def race(self, calls: Sequence[Callable[[Any], object]], batches: Sequence[Any]) -> list[list[float]]:
        """Each call's seconds in each round. A round runs from an idle device to an idle device."""
        inputs = [*batches] * self.repeats

        def on_all(call: Callable[[Any], object]) -> Callable[[Any], None]:
            def run(_: object) -> None:
                for batch in inputs:
                    call(batch)
                self.synchronize()

            return run

        times = race([on_all(call) for call in calls], lambda: None, self.rounds, self.synchronize)
        return [[seconds / len(inputs) for seconds in rounds] for rounds in times]

    def host_time(self, call: Callable[[Any], object], batches: Sequence[Any]) -> list[float]:
        """The seconds that each call takes to return, with nothing queued before it."""
        times = []
        for batch in batches:
            self.synchronize()
            started = time.perf_counter()
            call(batch)
            times.append(time.perf_counter() - started)
        return times

    def target(self, name: str, measured: str | None, wanted: str, met: bool) -> str:
        """A line that gpu_report.py collects."""
        verdict = "not judged" if measured is None else "met" if met else "MISSED"
        if self.small:
            verdict = "not judged on a CPU" if self.device.type == "cpu" else "not judged at a small size"
        return f"{name}: {measured or 'not measured'}; GPU target {wanted}: {verdict}"

    def speed_up_target(self, name: str, speed_up: float | None, wanted: float) -> str:
        measured = None if speed_up is None else f"{speed_up:.2f}×"
        return self.target(name, measured, f"{wanted:.1f}×", speed_up is not None and speed_up >= wanted)

    def free_memory(self) -> None:
        output_gradient.cache_clear()
        gc.collect()
        if self.device.type != "cpu":
            torch.accelerator.empty_cache()


def microseconds(times: Sequence[float]) -> str:
    return f"{statistics.median(times) * 1e6:,.0f} µs"


def build_peer(name: str, build: Callable[[], Any], drawn: Any, notes: dict[str, None]) -> Any:
    """None if the peer is missing, or if its build cannot run this workload on this device."""
    try:
        peer = build()
        peer.lookup(drawn)
    except Exception as error:
        notes[f"{name} was left out: {type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"] = None
        return None
    return peer


def assert_near(ours: Tensor, theirs: Tensor, what: str) -> None:
    """By norm, since half precision rounds at random and a popular row's sum depends on its order."""
    if not (error := float((ours - theirs).norm() / theirs.norm())) < 1e-2:
        raise AssertionError(f"{what} differ by {error:.2g} of their norm")


def race_peers(bench: Bench, name: str, notes: dict[str, None]) -> float | None:
    """Prints a workload's row, and returns the step's speed over FBGEMM's. One peer is built at a time."""
    workload, device = bench.workload(name), bench.device
    ours, batches = Ours(workload, device=device), bench.batches(workload)
    first, speed_up = batches[0], None
    forward, step = bench.race([ours.lookup, ours.step], batches)
    cells = [microseconds(each) for each in (forward, step, bench.host_time(ours.step, batches))]
    for peer_name, build in {
        "FBGEMM": lambda: Fbgemm(workload, ours.weights(), device),
        "TorchRec": lambda: TorchRec(workload, "table_wise", ours.model.state_dict(), device),
    }.items():
        if (peer := build_peer(peer_name, build, first, notes)) is None:
            cells += ["", ""]
            continue
        ours.optimizer = de.optim.RowWiseAdagrad(ours.model, lr=ours.optimizer.defaults["lr"])  # fresh state
        for when in "before", "after":
            results = (each.lookup(first).detach() for each in (ours, peer))
            assert_near(*results, f"on {name}, our results and {peer_name}'s {when} a step")
            ours.step(first)
            peer.step(first)
        times = bench.race([peer.lookup, ours.lookup, peer.step, ours.step], batches)
        cells += [ratio(*times[:2]), ratio(*times[2:])]
        speed_up = quartiles(*times[2:])[1] if peer_name == "FBGEMM" else speed_up
        del peer
        bench.free_memory()
    row(name, *cells)
    return speed_up


def race_all(bench: Bench, names: Sequence[str], target: float) -> dict[str, float | None]:
    """Prints the workloads' table and targets, and returns each step's speed over FBGEMM's."""
    versus = [f"{part} vs {peer}" for peer in ("FBGEMM", "TorchRec") for part in ("Forward", "Step")]
    heading("Workload", "Forward", "Step", "Host's part of a step", *versus)
    notes: dict[str, None] = {}
    speed_ups = {}
    backend = dist.get_default_backend_for_device(bench.device)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)  # TorchRec needs one
    try:
        for name in names:
            try:
                speed_ups[name] = race_peers(bench, name, notes)
            except torch.OutOfMemoryError:
                speed_ups[name], notes[f"{name} does not fit in this GPU's memory"] = None, None
            bench.free_memory()
    finally:
        dist.destroy_process_group()
        print("", *notes, sep="\n")
        for name, speed_up in speed_ups.items():
            print(bench.speed_up_target(f"Step against FBGEMM, {name}", speed_up, target))
    return speed_ups


def sequences(bench: Bench, _: Sequence[str]) -> None:
    race_all(bench, ["histories"], 1.5)
    kept = kept_for_step(bench.workload("histories"), bench.device)
    print(
        bench.target(
            "Memory kept until the step, histories", f"{kept:.2f}×", "0.25× the output", kept <= 0.25
        )
    )


def peers(bench: Bench, names: Sequence[str]) -> None:
    speed_ups = race_all(bench, names, 1.0)
    mean = None if None in speed_ups.values() else statistics.geometric_mean(speed_ups.values())
    print(bench.speed_up_target(f"Step against FBGEMM, geometric mean of {len(names)}", mean, 1.2))


class Finished:
    def wait(self, *_: object) -> bool:
        return True


@contextmanager
def mirrored_ranks() -> Iterator[list[int]]:
    """Makes this process rank 0 of eight, where each other rank sends it what it sends itself.

    Sizes are real, but ids repeat eight times and results mean nothing. The network costs only a local copy.
    Yields a list that collects the bytes that each collective would send.
    """
    from torch.distributed._shard.sharded_tensor import ShardedTensor
    from torch.testing._internal.distributed.fake_pg import FakeStore

    sent: list[int] = []

    def all_to_all_single(
        output: Tensor,
        input: Tensor,
        output_split_sizes: Any = None,
        input_split_sizes: Any = None,
        *_: Any,
        **__: Any,
    ) -> Finished:
        own = input[: input_split_sizes[0] if input_split_sizes else len(input) // WORLD]
        sent.append(input.nbytes - own.nbytes)
        if len(output) == WORLD * len(own):
            output.view(WORLD, *own.shape).copy_(own)
        else:  # the rows of other ranks' tables
            output.zero_()
        return Finished()

    def all_gather_into_tensor(output_tensor: Tensor, input_tensor: Tensor, *_: Any, **__: Any) -> Finished:
        sent.append((WORLD - 1) * input_tensor.nbytes)
        output_tensor.view(WORLD, -1).copy_(input_tensor.flatten())
        return Finished()

    def reduce_scatter_tensor(output: Tensor, input: Tensor, *_: Any, **__: Any) -> Finished:
        sent.append((WORLD - 1) * output.nbytes)
        torch.sum(input.view(WORLD, *output.shape), 0, out=output)
        return Finished()

    def all_gather_object(object_list: list[Any], obj: Any, *_: Any, **__: Any) -> None:
        object_list[:] = [obj] * WORLD

    collectives = all_to_all_single, all_gather_into_tensor, reduce_scatter_tensor, all_gather_object
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=WORLD)
    try:
        with (
            mock.patch.multiple(dist, **{each.__name__: each for each in collectives}),
            mock.patch.dict("os.environ", LOCAL_WORLD_SIZE=str(WORLD)),
            # It would check the mirrored shards for overlap, and only TorchRec's `state_dict` needs it.
            mock.patch.object(ShardedTensor, "_init_from_local_shards", return_value=None),
        ):
            yield sent
    finally:
        dist.destroy_process_group()


def race_one_rank(bench: Bench, kind: str, sent: list[int], notes: dict[str, None]) -> float | None:
    workload, device = bench.workload("mlperf-8k"), bench.device
    planning = {
        "topology": de.Topology.detect(dist.group.WORLD, device),
        "sharding": placements(workload, kind),
    }
    ours, batches = Ours(workload, planning, device=device), bench.batches(workload)
    peer = build_peer("TorchRec", lambda: TorchRec(workload, kind, None, device), batches[0], notes)
    steps = [each.step for each in (ours, peer) if each is not None]
    times, traffic = bench.race(steps, batches), []
    for step in steps:
        sent.clear()
        step(batches[0])
        traffic.append(f"{sum(sent) / 1e6:,.2f} MB in {len(sent)}")
    cells = microseconds(times[0]), microseconds(bench.host_time(ours.step, batches)), traffic[0]
    row(kind, *cells, *(("", "") if peer is None else (ratio(times[1], times[0]), traffic[1])))
    return None if peer is None else quartiles(times[1], times[0])[1]


def rank(bench: Bench, _: Sequence[str]) -> None:
    sends = "Sends, in collectives"
    heading(
        f"One rank of {WORLD}", "Step", "Host's part", sends, "Step vs TorchRec", f"TorchRec {sends.lower()}"
    )
    notes: dict[str, None] = {}
    speed_ups = {}
    with mirrored_ranks() as sent:
        for kind in "table_wise", "row_wise":
            speed_ups[kind] = race_one_rank(bench, kind, sent, notes)
            bench.free_memory()
    print("", *notes, sep="\n")
    for kind, speed_up in speed_ups.items():
        print(bench.speed_up_target(f"One rank of {WORLD} against TorchRec, {kind}", speed_up, 1.5))


def captured(bench: Bench, _: Sequence[str]) -> None:
    workload = bench.workload("tiny")
    eager, replayed = (Ours(workload, device=bench.device) for _ in range(2))
    batches = [
        de.KeyedJaggedTensor(workload.keys, ids, lengths=lengths)
        for ids, lengths, _ in bench.batches(workload)
    ]
    step = de.capture(replayed.step, replayed.model, replayed.optimizer)
    eager_times, times = bench.race([eager.step, step], batches)
    torch.testing.assert_close(replayed.weights(), eager.weights(), atol=0, rtol=0)
    stats = step.stats()
    if bench.device.type != "cpu" and stats["replays"] < stats["eager_steps"]:
        raise AssertionError(f"most of the captured steps ran eagerly: {stats}")
    heading("26 tables at batch 32", "Eager step", "Captured step", "Speed-up", "Replays")
    row("tiny", microseconds(eager_times), microseconds(times), ratio(eager_times, times), stats["replays"])
    print()
    print(bench.target("A captured step", microseconds(times), "100 µs", statistics.median(times) <= 100e-6))


PARTS = {"peers": peers, "sequences": sequences, "rank": rank, "captured": captured}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"of {list(PARTS)}; default: all")
    parser.add_argument("--workloads", nargs="+", choices=ON_GPU, default=list(ON_GPU), help="for `peers`")
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--small", action="store_true", help="shrink the workloads, to see that all runs")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown parts {sorted(unknown)}, expected some of {list(PARTS)}")
    device = torch.empty(0, device=arguments.device).device  # with its index
    torch.get_device_module(device).set_device(device)
    for name in arguments.parts or PARTS:
        PARTS[name](Bench(device, arguments.small), arguments.workloads)


if __name__ == "__main__":
    main()
