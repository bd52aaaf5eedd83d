"""What does not show in a large step: small calls, growth with ids and tables, memory, and start-up."""

import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial

import torch
import torchrec
from release import RELEASE, import_commit
from timing import heading, milliseconds, peak_growth, race, ratio, row
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from workloads import LR, STANDARD, Ours, alike, output_gradient

START_UP = """
import time, torch
start = time.perf_counter()
import distembed as de
imported = time.perf_counter()
model = de.EmbeddingBagCollection([de.EmbeddingBagConfig(1000, 64, "t")], device="meta")
model = de.shard(model, device="cpu")
optimizer = de.optim.RowWiseAdagrad(model, lr=0.05)
model(de.KeyedJaggedTensor(["t"], torch.tensor([1, 2]), lengths=torch.tensor([2]))).values().sum().backward()
optimizer.step()
optimizer.zero_grad()
print(imported - start, time.perf_counter() - imported)
"""


def small_calls() -> None:
    heading("26 tables", "Forward", "vs TorchRec fused", "Step", "vs TorchRec fused")
    for batch in (1, 32):
        workload = replace(STANDARD["one-hot"], batch=batch)
        ours, keys, grad = Ours(workload), workload.keys, output_gradient(workload)
        peer = FusedEmbeddingBagCollection(
            workload.configs(torchrec), torchrec.optim.RowWiseAdagrad, {"lr": LR}
        )
        for table, values in zip(peer.state_dict().values(), ours.weights(), strict=True):
            table.copy_(values)

        def lookup(drawn, peer=peer, keys=keys):
            return peer(torchrec.KeyedJaggedTensor(keys, drawn[0], lengths=drawn[1])).values()

        with torch.no_grad():
            drawn = workload.draw()
            torch.testing.assert_close(ours.lookup(drawn), lookup(drawn))
            forward = race([ours.lookup, lookup], workload.draw, 500)
        step = race(
            [ours.step, lambda drawn, f=lookup, grad=grad: f(drawn).backward(grad)], workload.draw, 500
        )
        cells = milliseconds(forward[0]), ratio(*forward[::-1]), milliseconds(step[0]), ratio(*step[::-1])
        row(f"batch {batch}", *cells)


def growth() -> None:
    heading("Ten times the", "Step before", "Step after", "Ratio")
    base = alike(10, 100_000, 64, 10, batch=1024)
    larger = {
        "samples": replace(base, batch=10 * base.batch),
        "ids per bag": alike(10, 100_000, 64, 100, batch=1024),
        "tables": alike(100, 100_000, 64, 10, batch=1024),
    }
    for name, workload in larger.items():
        pair = Ours(base), Ours(workload)
        steps = [lambda drawn, i=i, model=model: model.step(drawn[i]) for i, model in enumerate(pair)]
        times = race(steps, lambda workload=workload: (base.draw(), workload.draw()), 15)
        row(name, *map(milliseconds, times), ratio(*times[::-1]))


def memory() -> None:
    heading("zipf", "Tables and state", "Peak of a step above that")
    Ours(small := alike(1, 10, 64, 1)).step(small.draw())
    for rows, batch in ((500_000, 2048), (2_000_000, 2048), (500_000, 8192)):
        workload = alike(8, rows, 64, 20, batch=batch)
        drawn, ours = workload.draw(), Ours(workload)
        row(
            f"{rows:,} rows, batch {batch}",
            f"{8 * rows * 65 * 4 / 1e6:,.0f} MB",
            peak_growth(partial(ours.step, drawn)),
        )


def start_up() -> None:
    heading(
        "Version",
        "Compile cache",
        "`import distembed` after torch",
        "From there to the end of the first step",
    )
    released = import_commit(RELEASE)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    for version, package in ("present", "distembed"), (RELEASE, released.__name__):
        command = [sys.executable, "-c", START_UP.replace("distembed", package)]
        with tempfile.TemporaryDirectory() as environment["NUMBA_CACHE_DIR"]:
            for name, runs in (("cold", 1), ("warm", 3)):
                outputs = [subprocess.check_output(command, env=environment).split() for _ in range(runs)]
                seconds = [statistics.median(map(float, column)) for column in zip(*outputs, strict=True)]
                row(version, name, *(f"{each:.2f} s" for each in seconds))


if __name__ == "__main__":
    torch.set_num_threads(1)
    for part in (small_calls, growth, memory, start_up):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
