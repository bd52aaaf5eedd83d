"""`distembed doctor`: runs the checks of the kernels and of training, and prints their results."""

import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click

from distembed.diagnostics import environment, kernel_checks, training_checks
from distembed.errors import CheckpointError, InputError, PlanError
from distembed.job import CommandError, Job, join, one_line, pick_device
from distembed.planning import Topology
from distembed.planning.formatting import spans

# After any other error in a check with collectives, the ranks may no longer be in the same collective.
_LEAVE_RANKS_IN_STEP = (training_checks.WrongResult, CheckpointError, InputError, PlanError)
_ALONE = """Collectives were not checked, because this is a single process. To check them, run
`distembed doctor --nproc 2` (or as many ranks as you have GPUs), or start `-m distembed doctor` with torchrun
as you would start the job."""


def run_doctor(kind: str, folder: Path | None, timeout: int, verbose: bool) -> bool:
    """Describes the environment, runs every check, and prints a line for each. Call it on every rank.

    Args:
        kind: The device: `auto`, `cpu` or `cuda`.
        folder: Where to try a checkpoint. Every rank must see it. None picks one.
        timeout: The seconds that a rank waits for the others.
        verbose: Whether to print the traceback of each failure.

    Returns:
        Whether every check passed on every rank.
    """
    with join(pick_device(kind, "--device "), timeout) as job:
        for heading, text in environment.describe(job.device):
            _echo_on_rank_0(job, f"{heading:<12} {text}")
        _echo_on_rank_0(job, f"{'ranks':<12} {environment.describe_group(job)}\n")
        if folder is None and Topology.detect(job.group, job.device).nodes > 1:
            folder = Path.cwd()

        local: dict[str, Callable[[], None]] = {}
        if environment.needs_compiler(job.device):
            local["C compiler"] = kernel_checks.check_compiler
        if environment.backend_on(job.device) == "reference":
            _echo_on_rank_0(job, "No kernel is checked, because the flag backend selects their references.")
        else:
            local |= kernel_checks.kernel_checks(job.device)
        collective = {
            name: partial(training_checks.check_training, setup, job, folder)
            for name, setup in training_checks.setups(job.world_size).items()
        }
        failed = []
        for name, check in (local | collective).items():
            if not _run_check(name, check, job, name in collective, verbose):
                failed.append(name)

        # Said before the ranks part, since torchrun stops them all once the first has exited.
        if job.group is None:
            _echo_on_rank_0(job, f"\n{_ALONE}")
        total = len(local) + len(collective)
        summary = f"Error: {len(failed)} of {total} checks failed: {', '.join(failed)}"
        _echo_on_rank_0(job, f"\n{summary if failed else 'Every check passed.'}", err=bool(failed))
    return not failed


def _run_check(name: str, check: Callable[[], None], job: Job, is_collective: bool, verbose: bool) -> bool:
    """Runs one check, prints its result, and returns whether it passed on every rank.

    An unexpected error in a check with collectives raises `CommandError`, as the ranks may be out of step.
    """
    _echo_on_rank_0(job, f"{name:<18} ", nl=False)
    started, failure = time.perf_counter(), None
    try:
        check()
    except Exception as error:  # the other checks still say how far the fault reaches
        failure = f"{type(error).__name__}: {one_line(error)[:400]}"
        failure += f"\n{traceback.format_exc()}" if verbose else ""
        if is_collective and job.group is not None and not isinstance(error, _LEAVE_RANKS_IN_STEP):
            raise CommandError(f"the check '{name}' stopped rank {job.rank}: {failure}") from error
    failures = {rank: text for rank, text in enumerate(job.gather(failure)) if text is not None}
    if not failures:
        _echo_on_rank_0(job, f"ok  {time.perf_counter() - started:5.1f} s")
        return True
    where = "" if job.group is None else f"on rank {spans(failures)}: "
    _echo_on_rank_0(job, f"FAILED  {where}{failures[min(failures)]}")
    return False


def _echo_on_rank_0(job: Job, text: str, nl: bool = True, err: bool = False) -> None:
    """Prints `text` on rank 0 only."""
    if job.rank == 0:
        click.echo(text, nl=nl, err=err)
