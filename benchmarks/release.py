"""This tree beside an earlier commit, in one process. Above 1, this tree is faster.

python benchmarks/release.py [--commit 514ff65] [WORKLOAD ...]
Under `torchrun --nproc-per-node 2 --master-addr 127.0.0.1` it times sharded tables instead.
"""

import argparse
import importlib
import io
import os
import subprocess
import sys
import tarfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from filelock import FileLock
from timing import heading, milliseconds, pooled, race, ratio, row
from workloads import OTHERS, STANDARD, Ours, Workload

import distembed as de

RELEASE = "514ff65"
ROOT = Path(__file__).resolve().parents[1]
SMALL = {f"one-hot, batch {size}": replace(STANDARD["one-hot"], batch=size) for size in (1, 32)}
Planning = Callable[[Any, list[str]], dict[str, Any] | None]  # from a library and the tables' names


def import_commit(commit: str) -> Any:
    """That commit's packages and ops, renamed so that they load beside ours."""
    name = subprocess.check_output(["git", "rev-parse", "--short", commit], cwd=ROOT, text=True).strip()
    folder = ROOT / "build" / name
    folder.parent.mkdir(exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            packed = subprocess.check_output(["git", "archive", name, "distembed", "kernels"], cwd=ROOT)
            with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
                for member in archive:
                    if (file := archive.extractfile(member)) is not None:
                        path = folder / member.name.removeprefix("kernels/").replace("distembed", "released")
                        path.parent.mkdir(parents=True, exist_ok=True)
                        path.write_bytes(file.read().replace(b"distembed", b"released"))
    sys.path.append(str(folder))
    return importlib.import_module("released")


def unplanned(library: Any, keys: list[str]) -> None:
    return None


def cached(library: Any, keys: list[str]) -> dict[str, Any]:
    return {"storage": dict.fromkeys(keys, library.Host(100_000))}


def placed(kind: str, strategy: str | None) -> Planning:
    def planning(library: Any, keys: list[str]) -> dict[str, Any]:
        strategies = dict.fromkeys(keys, strategy) if strategy else None
        return {"sharding": dict.fromkeys(keys, kind), "strategy": strategies, "batch_size": 2048}

    return planning


def measure(workload: Workload, planning: Planning, released: Any) -> list[list[float]]:
    """Forward and step, ours first."""
    models = [Ours(workload, planning(library, workload.keys), library) for library in (de, released)]
    rounds = 200 if workload.batch in (1, 32) and max(workload.bag) == 1 else 12
    line_up = dist.barrier if dist.is_initialized() else lambda: None
    with torch.no_grad():
        drawn = workload.draw()
        torch.testing.assert_close(*(model.lookup(drawn) for model in models))
        times = race([model.lookup for model in models], workload.draw, rounds, line_up)
    times += race([model.step for model in models], workload.draw, rounds, line_up)
    slowest = torch.tensor(times)
    if dist.is_initialized():
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.tolist()


def cases() -> dict[str, tuple[Workload, Planning]]:
    if not dist.is_initialized():
        plain = {name: (workload, unplanned) for name, workload in (STANDARD | OTHERS | SMALL).items()}
        return plain | {"zipf, cached": (STANDARD["zipf"], cached)}
    plans = [("table_wise", "direct"), ("row_wise", "direct"), ("row_wise", "gather"), ("row_wise", None)]
    plans += [("column_wise", "direct"), ("data_parallel", None)]
    workloads = {name: STANDARD[name] for name in ("zipf", "one-hot")} | dict([list(SMALL.items())[1]])
    return {
        f"{name}, {kind}, {strategy or 'no hint'}": (workload, placed(kind, strategy))
        for name, workload in workloads.items()
        for kind, strategy in plans
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--commit", default=RELEASE)
    parser.add_argument("workloads", nargs="*", help="runs those whose names hold one of these")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    released = import_commit(arguments.commit)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        sys.stdout = io.StringIO() if dist.get_rank() else sys.stdout
    heading("Workload", "Forward", f"vs {arguments.commit}", "Step", f"vs {arguments.commit}")
    for name, case in cases().items():
        if any(part in name for part in arguments.workloads or [name]):
            forward, old_forward, step, old_step = pooled(partial(measure, *case, released))
            row(
                name,
                milliseconds(forward),
                ratio(old_forward, forward),
                milliseconds(step),
                ratio(old_step, step),
            )
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
