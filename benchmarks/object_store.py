"""Measures the memory and time of saving to and loading from S3, for a table and one ten times as large.

    python benchmarks/object_store.py [--rows 1000000] [--scales 1 10]

It starts a SeaweedFS server on loopback (see tests/support/s3_server.py), whose memory is not counted.
The table is that of `checkpoint.py`: 64 columns with Adam's state, 768 bytes a row. It needs Linux.
"""

import argparse
import resource
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import torch
from checkpoint import build, seconds, step
from timing import heading, row

import distembed as de
from distembed import files
from distembed.table.transfer import CHUNK_BYTES


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def measure(call: Callable[[], object]) -> tuple[float, int]:
    """The call's seconds, and the most memory that the process held meanwhile, sampled every 2 ms."""
    samples, done = [resident_bytes()], threading.Event()

    def sample() -> None:
        while not done.wait(0.002):
            samples.append(resident_bytes())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        return seconds(call), max(samples)
    finally:
        done.set()
        sampler.join()


def run(bucket: str, rows: int) -> None:
    job, first, second = build(rows, 0, de.optim.Adam), f"{bucket}/first", f"{bucket}/second"
    ids = torch.randperm(rows)[: rows // 100].clone()
    step(*job, ids)
    de.save(f"{bucket}/warm-up", torch.nn.Linear(1, 1))
    model_alone = resident_bytes()

    def report(name: str, call: Callable[[], object]) -> None:
        time, peak = measure(call)
        extra = peak - model_alone
        row(
            name,
            f"{rows * 768 / 1e6:,.0f} MB",
            f"{time:.1f} s",
            f"{extra / 1e6:.0f} MB",
            f"{extra / CHUNK_BYTES:.1f}",
        )

    report("save", lambda: de.save(first, *job))
    step(*job, ids)
    report("save with `since`, 1% changed", lambda: de.save(second, *job, since=first))
    files.remove(files.locate(first))
    expected = de.read_rows(job[0], "t", ids[:1000])
    step(*job, ids)
    report("load of that", lambda: de.load(second, *job))
    if not torch.equal(de.read_rows(job[0], "t", ids[:1000]), expected):
        sys.exit("the loaded rows differ from the saved ones")
    files.remove(files.locate(second))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    arguments = parser.parse_args()
    sys.path.append(str(Path(__file__).parents[1]))
    from tests.support import s3_server

    if (program := s3_server.install()) is None:
        sys.exit("this needs SeaweedFS's `weed`, or micromamba to install it")
    heading("Call", "Table", "Time", "Peak memory above the model", "In chunks of 32 MiB")
    with s3_server.running(program):
        for scale in arguments.scales:
            # A process of its own, so that no memory is left over from the smaller table.
            process = torch.multiprocessing.get_context("spawn").Process(
                target=run, args=(s3_server.new_bucket(), arguments.rows * scale)
            )
            process.start()
            process.join()
            if process.exitcode:
                sys.exit(process.exitcode)


if __name__ == "__main__":
    main()
