"""`data.stream` on generated Criteo-format Parquet, at the usual size and at ten times it.

    python benchmarks/streaming.py                # 500,000 and 5,000,000 rows; needs 600 MB of scratch space
    python benchmarks/streaming.py --rows 100000 --ranks 2

The time to the first step runs from the start of a new process, and is given without its imports too. Speed
is in rows per CPU second over all threads, beside pyarrow decoding the same files. Bytes are those of the
rank that reads most in a whole run of one epoch: footers, sample, training, four validations and the test.
"""

import argparse
import io
import multiprocessing
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv
from reader import peak_mebibytes, write_criteo
from timing import heading, row

NAMES = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
GROUP_ROWS, FILE_ROWS, BATCH = 12_500, 50_000, 4096


def write_parquet(folder: Path, rows: int) -> None:
    """Each file has the same rows in another order, since generating them is slow."""
    write_criteo(text := folder / "rows.txt", FILE_ROWS)
    table = csv.read_csv(
        text,
        csv.ReadOptions(column_names=NAMES),
        csv.ParseOptions(delimiter="\t"),
        csv.ConvertOptions(column_types=dict.fromkeys(NAMES[14:], pa.string()), strings_can_be_null=True),
    )
    text.unlink()
    for number in range(rows // FILE_ROWS):
        shuffled = table.take(np.random.default_rng(number).permutation(FILE_ROWS))
        pq.write_table(shuffled, folder / f"day_{number}.parquet", row_group_size=GROUP_ROWS)


def first_step(folder: Path, started: float) -> tuple[float, float]:
    """Seconds until the first step has ended: with the imports, and without them."""
    import contextlib

    import torch

    from distembed.experiment.training import run, trainer
    from distembed.experiment.training.resuming import config_for
    from distembed.job import Job

    class Stepped(Exception):
        pass

    def step_once(self: trainer.Trainer, batch: object) -> None:
        step(self, batch)
        raise Stepped

    step, trainer.Trainer._step = trainer.Trainer._step, step_once
    imported = time.time()
    with (
        tempfile.TemporaryDirectory() as output,
        contextlib.suppress(Stepped),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        settings = [f"data.path={folder}", "data.stream=true", "data.hash_rows=100000", f"output={output}"]
        run.train(config_for("criteo", settings), Job(torch.device("cpu")))
    return time.time() - started, time.time() - imported


def opened(folder: Path, job: object = None) -> object:
    from distembed.experiment.data import DataConfig, open_data

    return open_data(DataConfig(path=str(folder), format="criteo", stream=True), seed=0, job=job)


def speed(folder: Path) -> tuple[float, float, float]:
    """Our rows per CPU second in an epoch, pyarrow's, and our peak memory in MiB above the imports."""
    import distembed.experiment.data  # noqa: F401

    idle = peak_mebibytes()
    data = opened(folder)
    start = time.process_time()
    rows = sum(len(batch.labels) for batch in data.batches("train", BATCH))
    ours, peak, start = rows / (time.process_time() - start), peak_mebibytes() - idle, time.process_time()
    rows = sum(len(pq.ParquetFile(path).read(use_threads=False)) for path in folder.iterdir())
    return ours, rows / (time.process_time() - start), peak


def bytes_read(folder: Path) -> int:
    """On each rank. Returns the most that one reads."""
    import torch

    from distembed.experiment.data.streaming import parquet_files
    from distembed.job import join

    sizes = []

    class CountingFile(io.FileIO):
        def read(self, size: int = -1) -> bytes:
            sizes.append(len(contents := super().read(size)))
            return contents

    parquet_files.open_binary = CountingFile
    with join(torch.device("cpu")) as job:
        data = opened(folder, job)
        for split in ["train", *["validation"] * 4, "test"]:
            for _ in data.batches(split, BATCH, rank=job.rank, world_size=job.world_size):
                pass
        return max(job.gather(sum(sizes)))


def main() -> None:
    from distembed.job import launch

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=500_000, help="the usual size")
    parser.add_argument("--ranks", type=int, default=4, help="for the count of bytes; 0 skips it")
    arguments = parser.parse_args()
    columns = "first step", "without imports", "rows per CPU second", "pyarrow's", "peak memory"
    heading("rows", *columns, f"bytes of one rank in {arguments.ranks}")
    starts = []
    # A fresh process for each measurement, because imports are cached and a peak never comes down.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for rows in arguments.rows, 10 * arguments.rows:
            with tempfile.TemporaryDirectory() as scratch:
                pool.apply(write_parquet, (folder := Path(scratch), rows))
                starts.append(pool.apply(first_step, (folder, time.time())))
                ours, theirs, peak = pool.apply(speed, (folder,))
                share = "not counted"
                if arguments.ranks:
                    size = sum(path.stat().st_size for path in folder.iterdir())
                    share = f"{launch(arguments.ranks, bytes_read, folder) * arguments.ranks / size:.2f} / W"
            seconds = (f"{each:.1f} s" for each in starts[-1])
            row(f"{rows:,}", *seconds, f"{ours:,.0f}", f"{theirs:,.0f}", f"{peak:,.0f} MiB", share)
    whole, own = np.divide(starts[1], starts[0])
    print(f"\nTime to the first step at ten times the rows: {whole:.2f}×, and {own:.2f}× without imports")
    print("Targets: 1.5× for that time, 300,000 rows per CPU second, and 1.5 / W of the files' bytes")


if __name__ == "__main__":
    main()
