"""`distembed bench`."""

import gc

import click
import torch

from distembed.experiment.diagnostics import environment, timing
from distembed.experiment.diagnostics.timing import WORKLOADS, BenchWorkload, Target
from distembed.experiment.errors import ConfigError
from distembed.experiment.job import pick_device

_GPU_SIZES, _CPU_SIZES = (1_000_000, 32_768), (200_000, 2048)  # rows per table and batch, by default
_COLUMNS = "{:<9} {:>9} {:>6} {:>11} {:>8} {:>8} {:>9} {:>8} {:>10} {:>8}"
_LEGEND = """
A step is forward, backward and the row-wise Adagrad update, through the public module with its checks on.
vs torch: how many times faster than F.embedding_bag, with sparse Adagrad for the step.
of copy: bytes per second as a share of the copy's. Forward counts a row per id, so rows that stay in a cache
can put it above 100%. Update counts each distinct row twice and each bag's gradient once."""


@click.command("bench", short_help="Time lookups and training steps on this machine.")
@click.argument("names", nargs=-1, type=click.Choice(list(WORKLOADS)), metavar="[WORKLOAD ...]")
@click.option(
    "--device", "kind", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", show_default=True
)
@click.option("--rows", type=click.IntRange(min=1), help="Rows per table.  [default: 1M on a GPU, else 200k]")
@click.option("--batch", type=click.IntRange(min=1), help="Samples.  [default: 32768 on a GPU, else 2048]")
@click.option("--seconds", type=click.FloatRange(min=0), default=5, show_default=True, help="Per workload.")
def command(names: tuple[str, ...], kind: str, rows: int | None, batch: int | None, seconds: float) -> None:
    """Time float32 tables beside plain torch, and compare their bandwidth with a measured copy.

    \b
      uniform  8 tables of width 128, 20 uniform ids to a bag
      zipf     8 tables of width 64, 20 long-tailed ids to a bag
      one-hot  26 tables of width 16, one long-tailed id to a bag
      one-id   one table of width 128, one id all through the batch
      one-bag  one table of width 128, all ids in one bag

    All run unless some are named. The default sizes are halved until they fit in a GPU's free memory.
    """
    device = pick_device(kind, "--device ")
    for heading, text in environment.describe(device):
        click.echo(f"{heading:<12} {text}")
    copy = timing.copy_bandwidth(device, 2**28 if device.type == "cpu" else 2**30)
    click.echo(f"{'copy':<12} {copy / 1e9:.1f} GB/s, read and written\n")
    heads = ("forward ms", "vs torch", "of copy", "step ms", "vs torch", "update ms", "of copy")
    click.echo(_COLUMNS.format("workload", "rows", "batch", *heads))
    targets = []
    for name in names or WORKLOADS:
        sizes = _fitted(WORKLOADS[name], rows, batch, device)
        try:
            r = timing.measure(WORKLOADS[name], *sizes, device, seconds)
        except torch.OutOfMemoryError:
            raise ConfigError(f"workload {name} does not fit on {device}; lower --rows or --batch") from None
        read, moved = r.forward_bytes / r.forward / copy, r.update_bytes / r.update / copy
        forward = (f"{r.forward * 1e3:.3f}", f"{r.torch_forward / r.forward:.1f}×", f"{read:.0%}")
        step = (
            f"{r.step * 1e3:.3f}",
            f"{r.torch_step / r.step:.1f}×",
            f"{r.update * 1e3:.3f}",
            f"{moved:.0%}",
        )
        click.echo(_COLUMNS.format(name, *sizes, *forward, *step))
        if name == "uniform":
            targets = [
                Target("forward, share of copy bandwidth", read, 0.8, "%"),
                Target("update, share of copy bandwidth", moved, 0.45, "%"),
                Target("step, speed over torch's", r.torch_step / r.step, 3, "×"),
            ]
    click.echo(_LEGEND)
    if targets:
        click.echo("\nOn uniform:")
    for target in targets:
        click.echo(target.line(device))


def _fitted(
    workload: BenchWorkload, rows: int | None, batch: int | None, device: torch.device
) -> tuple[int, int]:
    usual_rows, usual_batch = _CPU_SIZES if device.type == "cpu" else _GPU_SIZES
    gc.collect()  # the last workload's model and optimizer refer to each other
    if device.type != "cpu":
        torch.accelerator.empty_cache()
        free = torch.accelerator.get_memory_info(device)[0]
        while usual_batch > 1 and workload.memory(usual_rows, usual_batch) > 0.8 * free:
            usual_rows, usual_batch = usual_rows // 2, usual_batch // 2
    return rows or usual_rows, batch or usual_batch
