"""Starts several ranks on this machine through torchrun's agent, and reports a failure once."""

import logging
import os
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import torch

from distembed.experiment.errors import USER_ERRORS, one_line
from distembed.groups import prefer_loopback


def check_nproc(nproc: int | None) -> None:
    if nproc is not None and "TORCHELASTIC_RUN_ID" in os.environ:
        raise click.ClickException("torchrun has started the ranks already; drop --nproc")


def launch(processes: int, function: Callable[..., object], *arguments: Any) -> None:
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // processes)))
    prefer_loopback()
    logging.disable(logging.ERROR)  # the agent would log each failure, with its own traceback on top
    with tempfile.TemporaryDirectory(prefix="distembed-") as scratch:
        mistake = Path(scratch, "mistake")
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=processes,
            logs_specs=DefaultLogsSpecs(scratch),
            run_id=uuid.uuid4().hex,
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",  # any free port
            rdzv_configs={"is_host": True},
            local_addr="127.0.0.1",
            max_restarts=0,
        )
        try:
            elastic_launch(config, _work)(mistake, function, *arguments)
        except ChildFailedError as error:
            raise click.ClickException(mistake.read_text() if mistake.exists() else _cause(error)) from None
        except SignalException as error:
            raise SystemExit(128 + error.sigval) from None


def _work(mistake: Path, function: Callable[..., object], *arguments: Any) -> None:
    try:
        function(*arguments)
    except USER_ERRORS as error:
        # The rank that exits first may be a bystander that only lost its connection to this one.
        draft = mistake.with_suffix(f".{os.getpid()}")
        draft.write_text(one_line(error))
        draft.replace(mistake)
        raise SystemExit(1) from None


def _cause(error: Any) -> str:
    rank, failure = error.get_first_failure()
    if isinstance(failure.message, dict):
        return f"rank {rank} failed:\n{failure.message['extraInfo']['py_callstack']}"
    ending = (
        f"was ended by {failure.signal_name()}" if failure.exitcode < 0 else f"exited with {failure.exitcode}"
    )
    return f"rank {rank} {ending}"
