"""Forward and step on the CPU, beside FBGEMM, plain torch, the last release and the memory floor."""

import argparse
import json
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import torch
from floor import Floor
from peers import Fbgemm
from release import RELEASE, import_commit
from timing import BUILDS, heading, milliseconds, pooled, quartiles, race, ratio, row
from torch import Tensor, nn
from workloads import LR, OTHERS, STANDARD, Ours, Workload, output_gradient


class Torch:
    """`nn.EmbeddingBag` with sparse gradients and torch's Adagrad, which has no row-wise form."""

    def __init__(self, workload: Workload, weights: list[Tensor]) -> None:
        bags = (
            nn.EmbeddingBag.from_pretrained(each.clone(), freeze=False, mode="sum", sparse=True)
            for each in weights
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


class OursOnOffsets(Ours):
    """Takes the same two tensors as the peers."""

    def lookup(self, drawn: Any) -> Tensor:
        return super().lookup(self.library.KeyedJaggedTensor(self.keys, drawn[0], offsets=drawn[2]))


PEERS = {
    "fbgemm": lambda workload, ours: Fbgemm(workload, ours.weights()),
    "floor": lambda workload, ours: Floor(workload),
    "release": lambda workload, ours: OursOnOffsets(workload, library=import_commit(RELEASE)),
    "torch": lambda workload, ours: Torch(workload, ours.weights()),
}
TITLES = {"fbgemm": "vs FBGEMM", "floor": "Over the floor", "release": f"vs {RELEASE}", "torch": "vs torch"}


def duel(peer: str, workload: Workload, options: argparse.Namespace) -> list[list[float]]:
    """Per thread count: our forward, the peer's, our step and the peer's. One peer at a time, since all their
    tables at once would nearly fill the memory."""
    ours = OursOnOffsets(workload)
    other = PEERS[peer](workload, ours)
    draw = other.draw if peer == "floor" else workload.draw
    drawn = draw()
    if peer != "floor":
        with torch.no_grad():
            torch.testing.assert_close(ours.lookup(drawn), other.lookup(drawn), atol=1e-4, rtol=1e-4)
    if peer in ("fbgemm", "release"):  # these have our rule
        for each in (ours, other):
            each.step(drawn)
        torch.testing.assert_close(ours.lookup(drawn), other.lookup(drawn), atol=1e-3, rtol=2e-2)
    times = []
    for count in options.threads:
        torch.set_num_threads(count)
        with torch.no_grad():
            times += race([ours.lookup, other.lookup], draw, options.rounds)
        times += race([ours.step, other.step], draw, 3 if peer == "torch" else options.rounds)
    return times


def measure(name: str, workload: Workload, options: argparse.Namespace) -> list[dict[str, Any]]:
    """For each thread count, the cells of a table's line and the ratios to FBGEMM."""
    duels = {
        peer: pooled(partial(duel, peer, workload, options), 1 if peer == "torch" else options.builds)
        for peer in options.peers
    }
    results = []
    for number, count in enumerate(options.threads):
        result: dict[str, Any] = {"workload": name, "threads": count}
        for part, place in ("forward", 4 * number), ("step", 4 * number + 2):
            cells = result[f"{part} cells"] = [milliseconds(duels[options.peers[0]][place])]
            for peer, times in duels.items():
                ours, theirs = times[place : place + 2]
                cells.append(ratio(ours, theirs) if peer == "floor" else ratio(theirs, ours))
                if peer == "fbgemm":
                    result[part] = quartiles(theirs, ours)
        row(name, count, *result["step cells"])
        results.append(result)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {list(STANDARD | OTHERS)}; default: all")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=12, help="for each build")
    parser.add_argument("--builds", type=int, default=BUILDS, help="times the tables are allocated")
    parser.add_argument("--json", type=Path, help="where to keep the ratios to FBGEMM, for chart.py")
    options = parser.parse_args()
    torch.sparse.check_sparse_tensor_invariants.disable()
    workloads, titles = STANDARD | OTHERS, [TITLES[peer] for peer in options.peers]
    heading("Workload", "Threads", "Step", *titles)
    results = [
        each for name in options.names or workloads for each in measure(name, workloads[name], options)
    ]
    heading("Workload", "Threads", "Forward", *titles)
    for each in results:
        row(each["workload"], each["threads"], *each["forward cells"])
    for count in options.threads if "fbgemm" in options.peers else ():
        if chosen := [each for each in results if each["threads"] == count and each["workload"] in STANDARD]:
            means = [
                statistics.geometric_mean(each[part][1] for each in chosen) for part in ("forward", "step")
            ]
            print(f"\nGeometric mean, {count} thread(s): forward {means[0]:.2f}×, step {means[1]:.2f}×")
    if options.json:
        options.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
