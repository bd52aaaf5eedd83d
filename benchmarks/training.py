"""Forward and step on the CPU, beside FBGEMM, plain torch and this machine's limit for the same row reads."""

import argparse
import json
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from timing import BUILDS, heading, milliseconds, pooled, quartiles, race, ratio, row
from torch import Tensor, nn
from workloads import LR, OTHERS, STANDARD, Ours, Workload, output_gradient

import distembed as de
from distembed_kernels import simd, threads


class Fbgemm:
    def __init__(self, workload: Workload, weights: list[Tensor]) -> None:
        specs = [(rows, workload.width, EmbeddingLocation.HOST, ComputeDevice.CPU) for rows in workload.rows]
        self.model = SplitTableBatchedEmbeddingBagsCodegen(
            specs, optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD, learning_rate=LR, device="cpu"
        )
        for table, values in zip(self.model.split_embedding_weights(), weights, strict=True):
            table.copy_(values)
        self.grad = output_gradient(workload)

    def lookup(self, drawn: Any) -> Tensor:
        return self.model(drawn[0], drawn[2])

    def step(self, drawn: Any) -> None:
        self.lookup(drawn).backward(self.grad)


class Torch:
    """`nn.EmbeddingBag` with sparse gradients and torch's Adagrad, which has no row-wise form."""

    def __init__(self, workload: Workload, weights: list[Tensor]) -> None:
        bags = (
            nn.EmbeddingBag.from_pretrained(each, freeze=False, mode="sum", sparse=True) for each in weights
        )
        self.model, self.batch, self.grad = nn.ModuleList(bags), workload.batch, output_gradient(workload)
        self.optimizer = torch.optim.Adagrad(self.model.parameters(), lr=LR)

    def lookup(self, drawn: Any) -> Tensor:
        ids, _, offsets = drawn
        parts = ids.split(offsets[:: self.batch].diff().tolist()), offsets[:-1].split(self.batch)
        return torch.cat(
            [bag(mine, starts - starts[0]) for bag, mine, starts in zip(self.model, *parts, strict=True)], 1
        )

    def step(self, drawn: Any) -> None:
        self.lookup(drawn).backward(self.grad)
        self.optimizer.step()
        self.optimizer.zero_grad()


@simd.jit
def _read_rows(
    queue: np.ndarray, bases: np.ndarray, edges: np.ndarray, ids: np.ndarray, size: int, parts: int
) -> int:
    """Touches each cache line of each row once, and writes nothing."""
    total, ahead = 0, min(96, 16384 // size)
    while True:
        table, part = divmod(simd.next_task(queue), parts)
        if table >= len(bases):
            return total
        base, start, count = bases[table], edges[table], edges[table + 1] - edges[table]
        stop = start + count * (part + 1) // parts
        for position in range(start + count * part // parts, stop):
            now, later, byte = ids[position] * size, ids[min(position + ahead, stop - 1)] * size, 0
            while byte < size:
                simd.prefetch_l2(base + later + byte)
                total += simd.read(base + now, byte, np.uint8)
                byte += 64


class Limit:
    def __init__(self, workload: Workload) -> None:
        self.workload, self.tables = workload, Ours(workload).model.embedding_bags.values()
        self.bases = np.array(
            [each.table.shards[0].storage.parts["weight"].data_ptr() for each in self.tables]
        )

    def lookup(self, drawn: Any) -> None:
        edges, count = drawn[2].numpy()[:: self.workload.batch].copy(), torch.get_num_threads()
        threads.run(_read_rows, count, self.bases, edges, drawn[0].numpy(), 4 * self.workload.width, count)


class OursOnOffsets(Ours):
    """Takes the same two tensors as the peers."""

    def lookup(self, drawn: Any) -> Tensor:
        return super().lookup(de.KeyedJaggedTensor(self.keys, drawn[0], offsets=drawn[2]))


def duel(kind: type, workload: Workload, options: argparse.Namespace) -> list[list[float]]:
    """Per thread count: our forward, the other's, our step and the other's. One other at a time, since all
    their tables at once would nearly fill the memory."""
    ours, drawn = OursOnOffsets(workload), workload.draw()
    other = Limit(workload) if kind is Limit else kind(workload, ours.weights())
    if kind is not Limit:
        with torch.no_grad():
            torch.testing.assert_close(ours.lookup(drawn), other.lookup(drawn), atol=1e-4, rtol=1e-4)
    if kind is Fbgemm:
        for each in (ours, other):
            each.step(drawn)
        torch.testing.assert_close(ours.lookup(drawn), other.lookup(drawn), atol=1e-3, rtol=2e-2)
    times = []
    for count in options.threads:
        torch.set_num_threads(count)
        with torch.no_grad():
            times += race([ours.lookup, other.lookup], workload.draw, options.rounds)
        rounds = options.rounds if kind is Fbgemm else 3
        times += [[], []] if kind is Limit else race([ours.step, other.step], workload.draw, rounds)
    return times


def measure(name: str, workload: Workload, options: argparse.Namespace) -> list[dict[str, Any]]:
    duels = [
        pooled(partial(duel, kind, workload, options), options.builds if kind is Fbgemm else 1)
        for kind in (Fbgemm, Torch, Limit)
    ]
    results = []
    for number, count in enumerate(options.threads):
        peer, plain, limit = (times[4 * number : 4 * number + 4] for times in duels)
        forward = milliseconds(peer[0]), ratio(peer[1], peer[0]), f"{quartiles(plain[1], plain[0])[1]:.1f}×"
        step = milliseconds(peer[2]), ratio(peer[3], peer[2]), f"{quartiles(plain[3], plain[2])[1]:.0f}×"
        row(name, count, *forward, f"{quartiles(limit[1], limit[0])[1]:.0%}", *step)
        figures = {"forward": quartiles(peer[1], peer[0]), "step": quartiles(peer[3], peer[2])}
        results.append({"workload": name, "threads": count, **figures})
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {list(STANDARD | OTHERS)}; default: all")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=12, help="for each build")
    parser.add_argument("--builds", type=int, default=BUILDS, help="times the tables are allocated")
    parser.add_argument("--json", type=Path, help="where to keep the ratios to FBGEMM, for chart.py")
    options = parser.parse_args()
    torch.sparse.check_sparse_tensor_invariants.disable()
    heading(
        "Workload",
        "Threads",
        "Forward",
        "vs FBGEMM",
        "vs torch",
        "Of read limit",
        "Step",
        "vs FBGEMM",
        "vs torch",
    )
    workloads = STANDARD | OTHERS
    results = [
        each for name in options.names or workloads for each in measure(name, workloads[name], options)
    ]
    for count in options.threads:
        if chosen := [each for each in results if each["threads"] == count and each["workload"] in STANDARD]:
            means = [
                statistics.geometric_mean(each[part][1] for each in chosen) for part in ("forward", "step")
            ]
            print(f"\nGeometric mean, {count} thread(s): forward {means[0]:.2f}×, step {means[1]:.2f}×")
    if options.json:
        options.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
