"""MovieTweetings in ten periods by time: each trained from the one before, and from nothing.

    python benchmarks/daily_loop.py FOLDER_WITH_ratings.dat_AND_movies.dat [--seed 0]

The periods run on 1, 2, 3, 1, ... ranks. Users have a dynamic table that evicts; the other features have
vocabularies that grow. An int8 copy that only applies changes is compared with a fresh one after each period.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import distembed as de
from distembed.experiment.config import load_config
from distembed.experiment.data import Encoder
from distembed.experiment.training.model_setup import model_for

PERIODS = 10
USERS = "data.dynamic=[user]", "data.table_rows.user=12000"  # of 16,554


class Period(NamedTuple):
    ranks: int
    auc: float
    auc_from_nothing: float
    evicted: int
    served_equals_fresh: bool


def train_by_command(ranks: int, *settings: str) -> None:
    command = [sys.executable, "-m", "distembed", "train", *settings, "--nproc", str(ranks)]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(done.stderr)


def cut(folder: Path, scratch: Path) -> Iterator[Path]:
    lines = (folder / "ratings.dat").read_text().splitlines(keepends=True)
    lines.sort(key=lambda line: int(line.split("::")[3]))
    for at in range(PERIODS):
        (period := scratch / f"period-{at + 1}").mkdir()
        shutil.copy(folder / "movies.dat", period)
        own = lines[at * len(lines) // PERIODS : (at + 1) * len(lines) // PERIODS]
        (period / "ratings.dat").write_text("".join(own))
        yield period


def summary(run: Path) -> dict:
    return json.loads((run / "summary.json").read_text())


def best(run: Path) -> Path:
    return run / summary(run)["checkpoint"]


@torch.no_grad()
def same(served: nn.Module, fresh: nn.Module, encoder: Encoder, ratings: Path) -> bool:
    """In every stored byte, and in their scores for the ratings of all periods."""
    ours, theirs = served.state_dict(), fresh.state_dict()
    return (
        ours.keys() == theirs.keys()
        and all(torch.equal(ours[key], theirs[key]) for key in ours if torch.is_tensor(ours[key]))
        and all(
            torch.equal(served(batch.dense, batch.sparse), fresh(batch.dense, batch.sparse))
            for batch in encoder.read(ratings)
        )
    )


def periods(folder: Path, scratch: Path, train: Callable[..., object], seed: int = 0) -> Iterator[Period]:
    """`train` takes a number of ranks and the arguments of `distembed train`."""
    earlier = served = None
    for at, period in enumerate(cut(folder, scratch)):
        run, alone, ranks, data = (
            period / "run",
            period / "alone",
            at % 3 + 1,
            f"data.path={period / 'ratings.dat'}",
        )
        train(1, "movietweetings", data, *USERS, f"seed={seed}", f"output={alone}")
        if earlier is None:
            run = alone
        else:
            train(ranks, f"init_from={earlier}", data, f"output={run}")
        encoder = Encoder.load(run / "encoder")
        model = model_for(load_config(run / "config.yaml"), encoder)
        fresh = de.quantize(model, de.DataType.INT8, checkpoint=best(run))
        if earlier is None or served is None:
            served = de.quantize(model, de.DataType.INT8, checkpoint=best(run))
        else:
            de.save_changes(period / "changes", best(run), since=best(earlier))
            shutil.rmtree(earlier)
            de.apply_changes(served, period / "changes")
        earlier, result = run, summary(run)
        equal = same(served, fresh, encoder, folder / "ratings.dat")
        yield Period(ranks, result["auc"], summary(alone)["auc"], result["counters"]["evicted"], equal)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print("| Period | Ranks | AUC | From nothing | Rows evicted | Served equals fresh |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for at, each in enumerate(
            periods(arguments.folder, Path(scratch), train_by_command, arguments.seed), 1
        ):
            print("| {} | {} | {:.4f} | {:.4f} | {:,} | {} |".format(at, *each), flush=True)


if __name__ == "__main__":
    main()
