"""A converted `nn.Embedding` beside the original under FSDP2: the time and the memory of a step on two ranks.

Run it with `torchrun --nproc-per-node 2 --master-addr 127.0.0.1`. It needs about 5 GB in all.
"""

import argparse
import contextlib
import os
import sys
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist
from timing import heading, milliseconds, peak_growth, race, ratio, row
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import distembed as de

WIDTH, SHAPE = 64, (16, 512)  # a rank's ids


def build(rows: int, converts: bool) -> tuple[nn.Module, Callable[[Tensor], None]]:
    """The usual recipe for a meta model, with Adagrad throughout; and its step."""
    with torch.device("meta"):
        model = nn.Sequential(
            nn.Embedding(rows, WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, 1)
        )
    if converts:
        model = de.from_torch(model)
        options = {"batch_size": SHAPE[0] * SHAPE[1], "sharding": {"0": "row_wise"}}
        model = de.shard(model, de.plan(model, optimizer=de.optim.Adagrad, **options), device="cpu")
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),))).to_empty(device="cpu")
    for parameter in model.parameters():
        nn.init.constant_(parameter, 0.01)  # the same start on both sides
    optimizers = [torch.optim.Adagrad(model.parameters(), 0.01, initial_accumulator_value=0.1)]
    optimizers += [de.optim.Adagrad(model, 0.01, initial_accumulator_value=0.1)] if converts else []

    def step(ids: Tensor) -> None:
        (model(ids) - ids.unsqueeze(2) % 2).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return model, step


def compare(rows: int, rounds: int) -> None:
    generator = np.random.default_rng(dist.get_rank())

    def draw() -> Tensor:
        return torch.from_numpy(generator.zipf(1.05, SHAPE) % rows * 1_000_003 % rows)

    def start(rows: int, converts: bool) -> None:
        built.append(build(rows, converts))
        for ids in first:
            built[-1][1](ids % rows)

    built: list[tuple[nn.Module, Callable[[Tensor], None]]] = []
    first = draw(), draw()
    for converts in (True, False):  # so that loading code and kernels counts for neither
        start(100, converts)
    built.clear()
    peaks = [peak_growth(lambda converts=converts: start(rows, converts)) for converts in (True, False)]
    times = torch.tensor(race([step for _, step in built], draw, rounds, dist.barrier))
    dist.all_reduce(times, dist.ReduceOp.MAX)
    with torch.no_grad():
        torch.testing.assert_close(*(model(first[0]) for model, _ in built))
    ours, theirs = times.tolist()
    heading(
        f"{rows:,} × {WIDTH}, {4 * rows * WIDTH / 1e6:,.0f} MB", "Step", "Speed-up", "Peak memory of a rank"
    )
    row("`nn.Embedding` under FSDP2", milliseconds(theirs), "", peaks[1])
    row("Converted and row-wise, the rest under FSDP2", milliseconds(ours), ratio(theirs, ours), peaks[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--rounds", type=int, default=8)
    options = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    with (
        open(os.devnull, "w") as nowhere,
        contextlib.redirect_stdout(nowhere if dist.get_rank() else sys.stdout),
    ):
        compare(options.rows, options.rounds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
