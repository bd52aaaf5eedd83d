"""The reader's speed and peak memory on generated Criteo-format files, beside pyarrow's bare CSV parser.

    python benchmarks/reader.py                        # one million rows
    python benchmarks/reader.py 1000000 10000000       # does memory grow? Needs 8 GB of scratch space.

"End to end" is parsing, fitting and encoding, on up to four threads, and then one epoch. The bare parser
has one thread, so compare the two by CPU time.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

# The number of distinct values in each hexadecimal column of Criteo's Kaggle set.
DISTINCT = [
    *(1460, 583, 10_131_227, 2_202_608, 305, 24, 12_517, 633, 3, 93_145, 5683, 8_351_593, 3194),
    *(27, 14_992, 5_461_306, 10, 5652, 2173, 4, 7_046_547, 18, 15, 286_181, 105, 142_572),
]
DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
BLOCK = 50_000


def write_criteo(path: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        for first in range(0, rows, BLOCK):
            size = min(BLOCK, rows - first)
            columns = [pa.array((random.random(size) < 0.25).astype(np.int8))]
            for column in range(13):
                counts = random.lognormal(column % 5, 2, size).astype(np.int64) - (column == 1)
                columns.append(pa.array(counts, mask=random.random(size) < 0.2))
            for distinct in DISTINCT:
                ranks = (1 + random.random(size) * ((distinct + 1) ** -0.05 - 1)) ** -20  # Zipf(1.05)
                ids = ranks.astype(np.uint32) * np.uint32(2_654_435_761)
                digits = DIGITS[ids[:, None] >> np.arange(28, -1, -4, dtype=np.uint32) & 15]
                texts = pa.array(digits.view("S8").ravel(), mask=random.random(size) < 0.1)
                columns.append(texts.cast(pa.string()))
            options = csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
            csv.write_csv(pa.table(columns, [str(at) for at in range(40)]), file, options)


def clock() -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time()])


def parse_only(path: Path) -> np.ndarray:
    start = clock()
    names = [str(at) for at in range(40)]
    for _ in csv.open_csv(
        path,
        csv.ReadOptions(column_names=names, use_threads=False),
        csv.ParseOptions(delimiter="\t"),
        csv.ConvertOptions(column_types=dict.fromkeys(names[14:], pa.string())),
    ):
        pass
    return clock() - start


def peak_mebibytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def read(path: Path) -> tuple[np.ndarray, np.ndarray, float, float]:
    from distembed.experiment.data import DataConfig, open_data

    idle, start = peak_mebibytes(), clock()
    data = open_data(DataConfig(path=str(path), format="criteo", max_vocabulary=100_000), seed=0)
    opened = clock()
    rows = sum(len(batch.labels) for split in data.rows for batch in data.batches(split, 4096))
    assert rows == sum(data.rows.values())
    return opened - start, clock() - opened, idle, peak_mebibytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", type=int, nargs="*", default=[1_000_000])
    # A fresh process for each measurement, because a peak never comes down.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for rows in parser.parse_args().rows:
            with tempfile.TemporaryDirectory() as scratch:
                path = Path(scratch) / "train.txt"
                pool.apply(write_criteo, (path, rows))
                peer = pool.apply(parse_only, (path,))
                opening, epoch, idle, peak = pool.apply(read, (path,))
                print(f"{rows:,} rows, {path.stat().st_size / 2**20:,.0f} MiB")
            stages = {"end to end": opening + epoch, "each later epoch": epoch, "pyarrow, parsing only": peer}
            for name, (wall, cpu) in stages.items():
                print(f"  {name:<22}{rows / wall:>12,.0f} rows/s{rows / cpu:>12,.0f} rows per CPU second")
            print(f"  end to end takes {(opening + epoch)[1] / peer[1]:.1f}× the CPU time of parsing alone")
            print(f"  peak memory {peak:,.0f} MiB, of which imports {idle:,.0f}", flush=True)


if __name__ == "__main__":
    main()
