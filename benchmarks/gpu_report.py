"""Runs doctor, the benchmarks and the device tests within twenty minutes, and writes one report.

python benchmarks/gpu_report.py [--output gpu-report.md] [--only PART ...] [--minutes 20]

It needs distembed's dependencies and pytest, and runs the code of this clone, installed or not. FBGEMM and
TorchRec are raced if they are installed. With no GPU it runs on the CPU at small sizes. The exit status is 1
unless every part ran to its end and passed; a missed speed target does not count against it.
"""

import argparse
import math
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
SOURCES = [str(ROOT), str(ROOT / "kernels")]
GRACE = 8  # seconds for an interrupted part to print what it has, and to stop its ranks
MAX_LINES = 200  # of one part's output in the report
TARGET_LINE = re.compile(r"^(.+): (.+); GPU target ([^:]+): (.+)$", re.MULTILINE)


class Part(NamedTuple):
    name: str
    share: int  # of the time, against the parts still to run; what a part leaves goes to those after it
    arguments: list[str]  # of python


class Result(NamedTuple):
    part: Part
    verdict: str
    seconds: float
    output: str


def parts(gpus: int) -> list[Part]:
    """The quick and telling ones first. Doctor also fills Triton's cache for the others."""
    ranks = [] if gpus == 1 else ["--nproc", str(gpus or 2)]
    sizes = ["--seconds", "2"] if gpus else ["--seconds", "0.5", "--rows", "20000", "--batch", "256"]
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    return [
        Part("doctor", 7, ["-m", "distembed", "doctor", "--verbose", *ranks]),
        Part("bench", 2, ["-m", "distembed", "bench", *sizes]),
        Part("captured", 1, ["benchmarks/gpu_race.py", "captured"]),
        Part("peers", 9, ["benchmarks/gpu_race.py", "peers"]),
        Part("sequences", 1, ["benchmarks/gpu_race.py", "sequences"]),
        Part("rank", 3, ["benchmarks/gpu_race.py", "rank"]),
        Part("dcn", 2, ["benchmarks/dcn.py"]),
        *([Part("shared-gpu", 4, two_ranks_on_one_gpu())] if gpus < 2 else []),
        Part("device-tests", 4, [*pytest, "tests/device"]),
        # The cases on the Triton backend, which take the GPU where there is one.
        Part("kernel-tests", 3, [*pytest, "tests/kernels", "-k", "triton"]),
    ]


def two_ranks_on_one_gpu() -> list[str]:
    """Doctor over real NCCL. NCCL refuses two ranks of a host on one GPU, so each rank poses as a host, and
    they talk through loopback sockets. NVIDIA does not support that; it checks results, not speed."""
    rank = (
        "NCCL_HOSTID=host$RANK NCCL_NET=Socket NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 GLOO_SOCKET_IFNAME=lo "
        f"LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 exec {shlex.quote(sys.executable)} -m distembed doctor --verbose "
        f"--folder {shlex.quote(tempfile.gettempdir())}"
    )
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return ["-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous, "--no-python", "sh", "-c", rank]


def run(part: Part, limit: float) -> Result:
    """Runs the part in a process group of its own, so that its ranks can be stopped with it."""
    path = os.pathsep.join(filter(None, [*SOURCES, os.environ.get("PYTHONPATH")]))
    started = time.monotonic()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [sys.executable, *part.arguments],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            status = process.wait(max(limit - GRACE, 0))
            verdict = "passed" if status == 0 else f"FAILED with status {status}"
        except subprocess.TimeoutExpired:
            verdict = "STOPPED at its time limit"
        finally:
            stop(process)
        log.seek(0)
        return Result(part, verdict, time.monotonic() - started, log.read().decode(errors="replace"))


def stop(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is not None:
        return
    os.killpg(process.pid, signal.SIGINT)  # pytest then still prints its counts
    try:
        process.wait(GRACE - 1)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def machine() -> tuple[int, list[tuple[str, str]]]:
    """The number of GPUs, and the hardware and versions by heading."""
    sys.path[:0] = SOURCES
    import torch

    from distembed.diagnostics.environment import describe
    from distembed.job import CommandError, pick_device

    device = pick_device()
    try:
        facts = describe(device)
    except CommandError as error:
        sys.exit(f"Error: {error}")
    commit = subprocess.getoutput(f"git -C {shlex.quote(str(ROOT))} describe --always --dirty 2>/dev/null")
    facts = [("date", f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"), ("commit", commit or "unknown"), *facts]
    return 0 if device.type == "cpu" else torch.accelerator.device_count(), facts


def report(gpus: int, facts: list[tuple[str, str]], results: list[Result]) -> str:
    if gpus == 0:
        scope = "**No GPU was used.** Everything ran on the CPU at small sizes, and says nothing of a GPU."
    elif gpus == 1:
        scope = "One GPU was used. Two NCCL ranks shared it, so **links between GPUs were not checked**."
    else:
        scope = f"Doctor used all {gpus} GPUs, and the benchmarks the first."
    outcomes = [(result.part.name, result.verdict, f"{result.seconds:.0f}") for result in results]
    targets = [found for result in results for found in TARGET_LINE.findall(result.output)]
    sections = [
        "# GPU report",
        scope,
        table(("Machine", ""), facts),
        table(("Part", "Result", "Seconds"), outcomes),
        table(("Measure", "Measured", "GPU target", "Verdict"), targets)
        if targets
        else "No speed was measured.",
    ]
    for result in results:
        lines = result.output.strip().splitlines()
        if len(lines) > MAX_LINES:
            half = MAX_LINES // 2
            lines = [*lines[:half], f"[{len(lines) - MAX_LINES} lines left out]", *lines[-half:]]
        shown = [f"$ python {shlex.join(result.part.arguments)}", *lines]
        sections += [f"## {result.part.name}", "\n".join(f"    {line}" for line in shown)]
    return "\n\n".join(sections) + "\n"


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))


def main() -> None:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--only", nargs="+", choices=[part.name for part in parts(0)], help="parts to run")
    parser.add_argument("--minutes", type=float, default=20, help="the limit for all parts together")
    arguments = parser.parse_args()
    if not 0 < arguments.minutes < math.inf:
        parser.error("--minutes must be above 0")
    gpus, facts = machine()
    pending = [part for part in parts(gpus) if not arguments.only or part.name in arguments.only]
    if any("pytest" in part.arguments for part in pending) and find_spec("pytest") is None:
        sys.exit("Error: the tests need pytest: pip install pytest")

    results: list[Result] = []
    try:
        arguments.output.write_text(report(gpus, facts, results), encoding="utf-8")
    except OSError as error:
        sys.exit(f"Error: cannot write {arguments.output}: {error.strerror}")
    for number, part in enumerate(pending):
        left = started + 60 * arguments.minutes - time.monotonic()
        limit = left * part.share / sum(later.share for later in pending[number:])
        print(f"{part.name} (at most {max(limit, 0):.0f} s): ", end="", flush=True)
        results.append(run(part, limit))
        print(f"{results[-1].verdict}, {results[-1].seconds:.0f} s")
        # After every part, so that an interrupted run keeps what it has.
        arguments.output.write_text(report(gpus, facts, results), encoding="utf-8")
    print(f"Wrote {arguments.output}.{'' if gpus else ' No GPU was used.'}")
    sys.exit(any(result.verdict != "passed" for result in results))


if __name__ == "__main__":
    main()
