"""The commands `bench` and `doctor`."""

from pathlib import Path

import click

from distembed.diagnostics import WORKLOADS, run_bench, run_doctor
from distembed.job import check_nproc, launch, pick_device


@click.command("bench", short_help="Time lookups and training steps on this machine.")
@click.argument("names", nargs=-1, type=click.Choice(list(WORKLOADS)), metavar="[WORKLOAD ...]")
@click.option(
    "--device", "kind", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", show_default=True
)
@click.option("--rows", type=click.IntRange(min=1), help="Rows per table.  [default: 1M on a GPU, else 200k]")
@click.option("--batch", type=click.IntRange(min=1), help="Samples.  [default: 32768 on a GPU, else 2048]")
@click.option("--seconds", type=click.FloatRange(min=0), default=5, show_default=True, help="Per workload.")
def bench(names: tuple[str, ...], kind: str, rows: int | None, batch: int | None, seconds: float) -> None:
    """Time float32 tables beside plain torch, and compare their bandwidth with a measured copy.

    \b
      uniform  8 tables of width 128, 20 uniform ids to a bag
      zipf     8 tables of width 64, 20 long-tailed ids to a bag
      one-hot  26 tables of width 16, one long-tailed id to a bag
      one-id   one table of width 128, one id all through the batch
      one-bag  one table of width 128, all ids in one bag

    All run unless some are named. The default sizes are halved until they fit in a GPU's free memory.
    """
    run_bench(names, rows, batch, seconds, pick_device(kind, "--device "))


@click.command("doctor", short_help="Check the installation, every kernel and the job's collectives.")
@click.option(
    "--device", "kind", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", show_default=True
)
@click.option("--nproc", type=click.IntRange(min=1), help="Start this many ranks here, through torchrun.")
@click.option(
    "--folder",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Where to try a checkpoint; every rank must see it.  "
    "[default: the temporary folder; on several nodes, the working one]",
)
@click.option(
    "--timeout",
    type=click.IntRange(min=1),
    default=300,
    show_default=True,
    help="Seconds that a rank waits for the others.",
)
@click.option("--verbose", is_flag=True, help="Print the traceback of each failure.")
def doctor(kind: str, nproc: int | None, folder: Path | None, timeout: int, verbose: bool) -> None:
    """Report versions, devices, the backend and flags; check each kernel against its plain-torch reference;
    and train a small model beside plain torch.

    With --nproc or under torchrun, it trains over the job's process group with each placement and return
    strategy, DDP, the pipeline, a cache, and a save and load.

    The exit status is 1 on every rank if a check fails on any. The first run compiles the kernels, which
    takes a minute or two.
    """
    check_nproc(nproc)
    arguments = kind, folder, timeout, verbose
    passed = run_doctor(*arguments) if nproc in (None, 1) else launch(nproc, run_doctor, *arguments)
    if not passed:
        raise SystemExit(1)
