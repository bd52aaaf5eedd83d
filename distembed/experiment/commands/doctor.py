"""`distembed doctor`."""

import time
import traceback
from collections.abc import Callable
from functools import partial

import click

from distembed.experiment.diagnostics import checks, environment
from distembed.experiment.errors import one_line


@click.command("doctor", short_help="Check the installation and every kernel on this machine.")
@click.option(
    "--device", "kind", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", show_default=True
)
@click.option("--verbose", is_flag=True, help="Print the traceback of each failure.")
def command(kind: str, verbose: bool) -> None:
    """Report versions, devices, the backend and flags; check each kernel against its plain-torch reference;
    and train for two steps in a process group of one rank.

    The exit status is 1 if a check fails. The first run compiles the kernels, which takes a minute or two.
    """
    device = environment.device_named(kind)
    for heading, text in environment.describe(device):
        click.echo(f"{heading:<12} {text}")
    click.echo()
    pending: dict[str, Callable[[], None]] = {}
    if environment.backend_on(device) == "reference":
        click.echo("No kernel is checked, because the flag backend selects their references.")
    else:
        pending |= checks.kernel_checks(device)
    pending[f"{checks.collective_backend(device)} step"] = partial(checks.step_check, device)
    failed = [name for name, check in pending.items() if not _passes(name, check, verbose)]
    if failed:
        raise click.ClickException(f"{len(failed)} of {len(pending)} checks failed: {', '.join(failed)}")
    click.echo("\nEvery check passed.")


def _passes(name: str, check: Callable[[], None], verbose: bool) -> bool:
    click.echo(f"{name:<14} ", nl=False)
    started = time.perf_counter()
    try:
        check()
    except Exception as error:  # the other checks still say how far the fault reaches
        click.echo(f"FAILED  {type(error).__name__}: {one_line(error)[:400]}")
        if verbose:
            traceback.print_exc()
        return False
    click.echo(f"ok  {time.perf_counter() - started:5.1f} s")
    return True
