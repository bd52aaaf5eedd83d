"""The time and memory of a step on long sequences, beside FBGEMM's unpooled kernel and `nn.Embedding`."""

import argparse
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from peers import Fbgemm
from timing import BUILDS, heading, milliseconds, pooled, race, ratio, resident_bytes, row
from torch import Tensor, nn
from workloads import CPU, HISTORIES, LR, Ours, Workload, output_gradient, uniform, zipf

from distembed_kernels.memory import release_scratch

WORKLOADS = {
    "histories": HISTORIES,
    "histories, float16 output": replace(HISTORIES, output_dtype=torch.float16),
    "Zipf ids": replace(HISTORIES, ids=zipf),
    "uniform ids": replace(HISTORIES, ids=uniform),
    "width 32": replace(HISTORIES, width=32),
}


class Torch:
    """`nn.Embedding` with sparse gradients and torch's Adagrad, which has no row-wise form."""

    def __init__(self, workload: Workload, weights: list[Tensor]) -> None:
        self.model = nn.Embedding.from_pretrained(weights[0].clone(), freeze=False, sparse=True)
        self.optimizer, self.grad = (
            torch.optim.Adagrad(self.model.parameters(), LR),
            output_gradient(workload),
        )

    def lookup(self, drawn: Any) -> Tensor:
        return self.model(drawn[0]).to(self.grad.dtype)

    def step(self, drawn: Any) -> None:
        self.lookup(drawn).backward(self.grad[: len(drawn[0])])
        self.optimizer.step()
        self.optimizer.zero_grad()


PEERS = {"FBGEMM": Fbgemm, "torch": Torch}


def duel(peer: str, workload: Workload, options: argparse.Namespace) -> list[list[float]]:
    """Per thread count: our forward, the peer's, our step and the peer's."""
    ours, drawn, times = Ours(workload), workload.draw(), []
    other = PEERS[peer](workload, ours.weights())
    for _ in range(2 if peer == "FBGEMM" else 1):  # which has our rule, so it must also agree after a step
        with torch.no_grad():
            torch.testing.assert_close(ours.lookup(drawn), other.lookup(drawn), atol=1e-3, rtol=2e-2)
        ours.step(drawn)
        other.step(drawn)
    for count in options.threads:
        torch.set_num_threads(count)
        with torch.no_grad():
            times += race([ours.lookup, other.lookup], workload.draw, options.rounds)
        times += race([ours.step, other.step], workload.draw, options.rounds)
    return times


def kept_for_step(workload: Workload, device: torch.device = CPU) -> float:
    """The memory that a forward and its backward leave behind, over the output's size."""
    ours, drawn = Ours(workload, device=device), tuple(each.to(device) for each in workload.draw())
    in_use = resident_bytes if device == CPU else partial(torch.accelerator.memory_allocated, device)
    ours.step(drawn)
    release_scratch()  # or the last step's buffers would hide this one's
    before = in_use()
    output = ours.lookup(drawn)
    output.backward(ours.grad[: len(output)])
    size = output.nbytes
    del output
    return (in_use() - before) / size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {list(WORKLOADS)}; default: all")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=6, help="for each build")
    parser.add_argument("--builds", type=int, default=BUILDS, help="times the tables are allocated")
    options = parser.parse_args()
    torch.sparse.check_sparse_tensor_invariants.disable()
    versus = [f"{part} vs {peer}" for peer in options.peers for part in ("Forward", "Step")]
    heading("Workload", "Distinct", "Kept", "Threads", "Forward", "Step", *versus)
    for name in options.names or WORKLOADS:
        workload = WORKLOADS[name]
        ids = workload.draw()[0]
        sizes = f"{len(ids.unique()) / len(ids):.0%}", f"{kept_for_step(workload):.2f}"
        duels = [pooled(partial(duel, peer, workload, options), options.builds) for peer in options.peers]
        for number, count in enumerate(options.threads):
            places = 4 * number, 4 * number + 2
            ratios = [ratio(times[place + 1], times[place]) for times in duels for place in places]
            row(name, *sizes, count, *(milliseconds(duels[0][place]) for place in places), *ratios)
        output_gradient.cache_clear()


if __name__ == "__main__":
    main()
