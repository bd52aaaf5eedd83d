"""A `Predictor`'s time for a request: `python benchmarks/predictor.py`.

The model is the default DLRM on Criteo's layout: 26 sparse columns of hexadecimal ids and 13 of counts.
Beside each figure stands the model's own time for the same rows, already encoded.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from timing import heading, milliseconds, race, ratio, row

from distembed.experiment import Predictor
from distembed.experiment.data import Encoder
from distembed.experiment.serving.served_model import ServedModel

TARGETS = {1: "5 ms", 1000: "50 ms"}


def clicks(rows: int, sparse: int, dense: int, random: np.random.Generator) -> pa.Table:
    ids = {f"C{at}": random.zipf(1.1, rows) % 100_000 * 40_503 % 2**32 for at in range(sparse)}
    counts = {f"I{at}": random.geometric(0.05, rows) for at in range(dense)}
    return pa.table(
        {name: [f"{each:08x}" for each in column] for name, column in ids.items()}
        | {name: pa.array(column, mask=random.random(rows) < 0.2) for name, column in counts.items()}
        | {"label": random.integers(2, size=rows)}
    )


def plays(rows: int, random: np.random.Generator) -> pa.Table:
    users, items = random.integers(rows // 20, size=rows), random.zipf(1.05, rows) % 50_000
    return pa.table({"user": users, "item": items, "time": np.arange(rows)})


def distembed(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "distembed", *map(str, arguments)], check=True, capture_output=True)


def train(table: pa.Table, run: Path, *settings: str) -> None:
    pq.write_table(table, data := run.with_suffix(".parquet"))
    quick = "train={max_steps: 2, device: cpu}", "data={validation_fraction: 0, test_fraction: 0}"
    distembed("train", f"data.path={data}", f"output={run}", *quick, *settings)


@torch.no_grad()
def time_predict(name: str, run: Path, table: pa.Table, rounds: int) -> None:
    predictor, model, encoder = Predictor(run), ServedModel(run).model, Encoder.load(run / "encoder")
    for size, target in TARGETS.items():
        requests = []
        for first in range(0, 4 * size, size):
            pq.write_table(rows := table.slice(first, size), file := run.with_name("request.parquet"))
            requests.append((rows.to_pylist(), rows, next(encoder.read(file))))
        contestants = [
            lambda request: predictor.predict(request[0]),
            lambda request: predictor.predict(request[1]),
            lambda request: model(request[2].dense, request[2].sparse),
        ]
        dicts, tables, alone = race(contestants, iter(requests * rounds).__next__, rounds)
        row(name, f"{size:,}", *map(milliseconds, (dicts, tables, alone)), ratio(dicts, alone), target)


def time_recommend(run: Path, table: pa.Table, rounds: int) -> None:
    predictor, users = Predictor(run), iter(table["user"].to_pylist())
    contestants = [
        lambda user: predictor.recommend([user]),
        lambda user: predictor.recommend(histories=[list(range(user, user + 20))]),
    ]
    heading("recommend, k = 10", "A known user", "A history of 20")
    row(
        f"SASRec, {len(table['item'].unique()):,} items",
        *map(milliseconds, race(contestants, users.__next__, rounds)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sparse", type=int, default=26)
    parser.add_argument("--dense", type=int, default=13)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--recommend", action="store_true", help="time `recommend` instead")
    options, random = parser.parse_args(), np.random.default_rng(0)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        if options.recommend:
            train(
                table := plays(200_000, random),
                run,
                "task=next_item",
                "data={user: user, item: item, time: time}",
            )
            return time_recommend(run, table, options.rounds)
        table = clicks(30_000, options.sparse, options.dense, random)
        columns = {kind: [name for name in table.column_names if name[0] == kind] for kind in "CI"}
        train(table, run, "data.label=label", f"data.sparse={columns['C']}", f"data.dense={columns['I']}")
        heading(
            "Served from", "Rows", "List of dicts", "pyarrow table", "Model alone", "Dicts / model", "Target"
        )
        time_predict("The checkpoint", run, table, options.rounds)
        distembed("export", run, "evaluate=false")
        time_predict("Its INT8 export", run, table, options.rounds)


if __name__ == "__main__":
    main()
