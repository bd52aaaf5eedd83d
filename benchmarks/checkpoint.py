"""Times saving and loading a table with its Adam state, beside torch.distributed.checkpoint.

    python benchmarks/checkpoint.py [--directory DIR]
    python benchmarks/checkpoint.py --incremental # after 1% of the rows changed, beside a full save
    python benchmarks/checkpoint.py --billion     # a 10⁹ × 64 table on SSD: time, disk and peak memory

Both sides sync their files to disk, and loads find them in the page cache. Only ours verifies checksums.
"""

import argparse
import resource
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from timing import heading, milliseconds, race, ratio, row

import distembed as de


def build(rows: int, seed: int, kind: Any, storage: de.SSD | None = None) -> tuple[Any, Any]:
    table = de.EmbeddingBagConfig(name="t", num_embeddings=rows, embedding_dim=64, feature_names=["f"])
    model = de.EmbeddingBagCollection([table], device="meta", seed=seed)
    model = de.shard(model, de.plan(model, optimizer=kind, storage=storage and {"t": storage}))
    return model, kind(model, lr=0.01)


def step(model: Any, optimizer: Any, ids: torch.Tensor) -> torch.Tensor:
    batch = de.KeyedJaggedTensor(["f"], ids, lengths=torch.ones_like(ids)).to(model.device)
    output = model(batch).values()
    (output - 1).square().sum().backward()
    optimizer.step()
    return output.detach()


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def megabytes(folder: Path) -> float:
    return sum(each.stat().st_size for each in folder.rglob("*") if each.is_file()) / 1e6


def beside_torch(folder: Path, rows: int) -> None:
    import torch.distributed.checkpoint as dcp

    model, optimizer = build(rows, 0, de.optim.Adam)
    step(model, optimizer, torch.randint(rows, (100_000,)))
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    ours, theirs, waits = folder / "ours", folder / "theirs", []
    calls = {
        "save": (
            lambda: de.save(ours, model, optimizer),
            lambda: dcp.save(state, checkpoint_id=theirs, no_dist=True),
        ),
        "load": (
            lambda: de.load(ours, model, optimizer),
            lambda: dcp.load(state, checkpoint_id=theirs, no_dist=True),
        ),
        "pause for an asynchronous save": (
            lambda: waits.append(de.save(ours, model, optimizer, asynchronous=True)),
            lambda: waits.append(dcp.async_save(state, checkpoint_id=theirs, no_dist=True)),
        ),
    }

    def settle() -> None:
        while waits:
            waits.pop().result()

    heading("Call", "Size", "distembed", "torch.distributed.checkpoint", "Speed-up (quartiles)")
    for name, pair in calls.items():
        mine, peer = race([lambda _, call=call: call() for call in pair], lambda: None, 3, settle)
        settle()
        row(name, f"{megabytes(ours):.0f} MB", milliseconds(mine), milliseconds(peer), ratio(peer, mine))


def incremental(folder: Path, rows: int) -> None:
    """Two models take the same steps. Each save goes to a new folder, and the old one is deleted untimed."""
    jobs = [build(rows, 0, de.optim.Adam) for _ in range(2)]
    paths = [[folder / f"{side}-0"] for side in ("incremental", "full")]
    written: list[list[float]] = [[], []]
    for job, (path,) in zip(jobs, paths, strict=True):
        de.save(path, *job)

    def train() -> None:
        ids = torch.randperm(rows)[: rows // 100]
        for job in jobs:
            step(*job, ids)

    def save(side: int, _: None) -> None:
        paths[side].append(folder / f"{side}-{len(written[side]) + 1}")
        de.save(paths[side][-1], *jobs[side], since=None if side else paths[side][0])

    def settle() -> None:
        for side, kept in enumerate(paths):
            if kept[1:]:
                new = [each for each in kept[1].rglob("*") if each.is_file() and each.stat().st_nlink == 1]
                written[side].append(sum(each.stat().st_size for each in new) / 1e6)
                shutil.rmtree(kept.pop(0))

    heading("Measure", "Incremental", "Full", "Ratio (quartiles)")
    mine, full = race([partial(save, 0), partial(save, 1)], train, 12, settle)
    settle()
    row("Save", milliseconds(mine), milliseconds(full), ratio(mine, full))
    sizes = [statistics.median(each) for each in written]
    row("Written", *(f"{size:.1f} MB" for size in sizes), f"{sizes[0] / sizes[1]:.3f}×")
    loads = [lambda _, path=kept[0]: de.load(path, *jobs[1]) for kept in paths]
    mine, full = race(loads, lambda: None, 3)
    row(f"Load after {len(written[0])} saves", milliseconds(mine), milliseconds(full), ratio(mine, full))

    jobs[1] = build(rows, 0, de.optim.Adam)  # never saved, so it notes no changes
    for ids in 256, 65_536:
        steps = [partial(step, *job) for job in jobs]
        mine, full = race(steps, partial(torch.randint, rows, (ids,)), 200)
        row(
            f"Step of {ids:,} ids, with and without tracking",
            milliseconds(mine),
            milliseconds(full),
            ratio(mine, full),
        )


def billion(folder: Path, steps: int) -> None:
    rows, path = 10**9, folder / "saved"

    def long_tailed() -> torch.Tensor:
        return (rows ** torch.rand(65_536, dtype=torch.float64)).long() * 2_654_435_761 % rows

    first = build(rows, 0, de.optim.RowWiseAdagrad, de.SSD(folder / "first", 200_000))
    for _ in range(steps):
        step(*first, long_tailed())
    saving = seconds(lambda: de.save(path, *first))
    second = build(rows, 1, de.optim.RowWiseAdagrad, de.SSD(folder / "second", 200_000))
    loading = seconds(lambda: de.load(path, *second))
    ids = long_tailed()
    equal = all(torch.equal(step(*first, ids), step(*second, ids)) for _ in range(2))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # Linux counts in kB
    print(f"{megabytes(path):.0f} MB saved in {saving:.1f} s and loaded in {loading:.1f} s")
    print(f"the next steps are {'equal' if equal else 'DIFFERENT'}; peak memory with both runs {peak:.2f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--directory", help="where to write (default: the system's temporary folder)")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--incremental", action="store_true")
    parser.add_argument("--billion", action="store_true")
    parser.add_argument(
        "--steps", type=int, default=100, help="of training before the billion rows are saved"
    )
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(dir=arguments.directory) as folder:
        if arguments.billion:
            billion(Path(folder), arguments.steps)
        elif arguments.incremental:
            incremental(Path(folder), arguments.rows)
        else:
            beside_torch(Path(folder), arguments.rows)


if __name__ == "__main__":
    main()
