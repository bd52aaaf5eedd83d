"""Starts the ranks of a command, and gives each a `Job` with the collectives that a trainer needs."""

from __future__ import annotations

import logging
import os
import re
import signal
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
import torch
import torch.distributed as dist
from torch import Tensor

from distembed.comm.ranks import Ranks
from distembed.comm.startup import leave_group_open, prefer_loopback, start_default_group
from distembed.errors import CheckpointError, InputError, PlanError
from distembed.search import search
from distembed_kernels.accelerator import default_accelerator

if TYPE_CHECKING:
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

__all__ = [
    "USER_ERRORS",
    "CommandError",
    "Job",
    "Terminated",
    "check_nproc",
    "join",
    "launch",
    "one_line",
    "pick_device",
    "printable",
]

T = TypeVar("T")
_TERMINATED = 128 + signal.SIGTERM  # the exit status after SIGTERM
_SAVE_SECONDS = 3600  # how long `--nproc` lets its ranks save after SIGTERM; a scheduler has its own limit
_HEARTBEAT_SECONDS = 0.25
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class CommandError(ValueError):
    """A mistake in a command's options, config or data."""


# The errors that users can fix themselves. A command reports them in one line, without a traceback.
USER_ERRORS = (CommandError, PlanError, CheckpointError, InputError, OSError)


def one_line(error: BaseException | str) -> str:
    """Returns an error's message as one line that is safe to print."""
    if isinstance(error, OSError) and error.filename is not None:
        return printable(f"{error.filename}: {error.strerror}")
    return printable(" ".join(line.strip() for line in str(error).splitlines() if line.strip()))


def printable(text: str) -> str:
    """Escapes control characters. Names from a file may hold some, and a terminal would obey them."""
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)


class Terminated(SystemExit):
    """Exits with status 143: the job got SIGTERM, and all its ranks have saved."""

    def __init__(self) -> None:
        super().__init__(_TERMINATED)


@dataclass(frozen=True)
class Job:
    """This process's device and process group. Its methods also work in a single process.

    Attributes:
        device: The device of this rank.
        group: The process group, or None for a single process.
        timeout: The seconds that a rank waits for the others. None keeps torch's default.

    Example:
        >>> from distembed.job import join, pick_device
        >>> with join(pick_device()) as job:
        ...     job.gather(job.rank)
        [0]
    """

    device: torch.device
    group: dist.ProcessGroup | None = None
    timeout: float | None = None

    @property
    def rank(self) -> int:
        """This process's rank."""
        return 0 if self.group is None else self.group.rank()

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return 1 if self.group is None else self.group.size()

    def total(self, tensor: Tensor) -> Tensor:
        """Sums `tensor` over the ranks in place, and returns it. Collective."""
        if self.group is not None:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Returns every rank's `value`, which must be picklable. Collective."""
        values = [value] * self.world_size
        if self.group is not None:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def exchange(self, tensors: Sequence[Tensor], owners: Tensor) -> list[Tensor]:
        """Sends element `i` of each 1-D tensor to rank `owners[i]`, and returns what arrives. Collective."""
        ranks, ones, call = Ranks(self.group, self.device), [1] * self.world_size, "Job.exchange"
        order, counts = owners.argsort(), owners.bincount(minlength=self.world_size)
        sizes = counts.tolist(), ranks.all_to_all(counts, ones, ones, call).tolist()
        return [ranks.all_to_all(tensor[order], *sizes, call) for tensor in tensors]

    def top_k(
        self, queries: Tensor, items: Iterable[tuple[Tensor, Tensor]], k: int, excluded: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Like `distembed.top_k`, for item vectors that the ranks have computed. Collective.

        Args:
            queries: This rank's query vectors, `[queries, dim]`.
            items: This rank's share of the items, in chunks of ids `[n]` and vectors `[n, dim]`.
            k: The number of items to find for each query.
            excluded: `[pairs, 2]`: the position of a query, ascending, and an id to leave out for it.

        Returns:
            The scores and the ids of the best items of all ranks, both `[queries, k]`.

        Raises:
            InputError: A vector is not finite.
        """
        ranks = Ranks(self.group, self.device)
        with ranks.together("ranking items"):
            if not queries.isfinite().all():
                raise InputError("a user's vector is not finite; train with lower learning rates")
        return search("items", [items], ranks, queries.float(), k, excluded.to(self.device))

    def seed(self, seed: int, step: int) -> None:
        """Seeds torch from the seed, the step and the rank, so that a resumed run draws the same numbers."""
        mixed = hash((seed, step, self.rank)) % 2**63
        torch.default_generator.manual_seed(mixed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed_all(mixed)

    def on_first(self, function: Callable[[], T]) -> T:
        """Calls `function` on rank 0, and returns its result on every rank. Collective.

        If it raises one of `USER_ERRORS`, every rank raises that error.
        """
        if self.group is None:
            return function()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = function()
            except USER_ERRORS as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, group=self.group, group_src=0, device=self.device)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def on_each(self, function: Callable[[], T]) -> list[T]:
        """Calls `function` on every rank, with no time limit, and returns all their results. Collective.

        If it raises one of `USER_ERRORS` on any rank, every rank raises the first such error.
        """
        if self.group is None:
            return [function()]
        result, user_error = None, None
        with self._heartbeat():
            try:
                result = function()
            except USER_ERRORS as error:
                user_error = error
            self.wait_for_all()
        outcomes: list[Any] = self.gather((result, user_error))
        for _, found in outcomes:
            if found is not None:
                raise found
        return [result for result, _ in outcomes]

    def wait_for_all(self) -> None:
        """Blocks until every rank has called it, however long that takes. Use it only inside `on_each`.

        Raises `TimeoutError` if rank `rank + 1` sends no heartbeat for `timeout` seconds. A collective would
        fail after `timeout` even with all ranks alive, so this polls the process group's store.
        """
        if self.group is None:
            return
        store, neighbour = self.group.get_group_store(), (self.rank + 1) % self.world_size
        arrivals = -(-store.add("distembed/arrived", 1) // self.world_size) * self.world_size
        beats, heard_at, pause = -1, time.monotonic(), 0.001
        while store.add("distembed/arrived", 0) < arrivals:
            if beats != (beats := store.add(f"distembed/beats/{neighbour}", 0)):
                heard_at = time.monotonic()
            elif time.monotonic() - heard_at > (limit := self.timeout or dist.default_pg_timeout.seconds):
                raise TimeoutError(f"rank {neighbour} has given no sign of life for {limit:g} seconds")
            time.sleep(pause := min(1.5 * pause, 0.02 + self.world_size / 1000))

    @contextmanager
    def _heartbeat(self) -> Iterator[None]:
        """Keeps incrementing this rank's counter in the group's store, to show others that it is alive."""
        assert self.group is not None
        store, done = self.group.get_group_store(), threading.Event()

        def beat() -> None:
            while not done.wait(_HEARTBEAT_SECONDS):
                store.add(f"distembed/beats/{self.rank}", 1)

        (thread := threading.Thread(target=beat, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def slowly_on_first(self, function: Callable[[], T]) -> T:
        """Calls `function` on rank 0 with no time limit, and returns its result on every rank. Collective."""
        results: list[Any] = self.on_each(function if self.rank == 0 else lambda: None)
        return results[0]

    def send(self, value: object, rank: int) -> None:
        """Sends a picklable value to `rank`, which must call `receive`."""
        dist.send_object_list([value], group=self.group, device=self.device, group_dst=rank)

    def receive(self, rank: int) -> Any:
        """Returns the next value that `rank` sends."""
        values = [None]
        dist.recv_object_list(values, group=self.group, device=self.device, group_src=rank)
        return values[0]


def pick_device(kind: str = "auto", setting: str = "train.device=") -> torch.device:
    """Returns the device of this rank: the GPU of its `LOCAL_RANK`, or the CPU.

    Args:
        kind: `auto`, `cpu`, or `cuda`, which stands for any GPU.
        setting: How the user chooses the kind, for the advice in an error.

    Raises:
        CommandError: There are fewer GPUs than this node's ranks need.
    """
    accelerator = None if kind == "cpu" else default_accelerator()
    if accelerator is None:
        if kind == "cuda":
            raise CommandError(f"{setting}cuda, but torch {torch.__version__} finds no GPU; use {setting}cpu")
        return torch.device("cpu")
    wanted, found = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.accelerator.device_count()
    if wanted > found:
        raise CommandError(f"{wanted} ranks on this node need a GPU each, found {found}; or use {setting}cpu")
    return torch.device(accelerator.type, int(os.environ.get("LOCAL_RANK", 0)))


@contextmanager
def join(device: torch.device, timeout: float | None = None) -> Iterator[Job]:
    """Yields this rank's `Job`. Under torchrun or `launch` it starts the process group, and ends it.

    Args:
        device: The device of this rank, as from `pick_device`.
        timeout: The seconds that a rank waits for the others. None keeps torch's default.
    """
    torch.get_device_module(device).set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Job(device)
        return
    start_default_group(device, None if timeout is None else timedelta(seconds=timeout))
    job = Job(device, dist.group.WORLD, timeout)
    try:
        yield job
    except BaseException as error:
        if isinstance(error, Terminated):  # on every rank, so they can leave together
            dist.destroy_process_group()
        else:
            leave_group_open()  # the command line turns errors into exit codes, which hides them at exit
        raise
    job.gather(None)  # no rank hangs up while another still reads from it
    dist.destroy_process_group()


def check_nproc(nproc: int | None) -> None:
    """Raises `click.ClickException` if `--nproc` is over 1,024, or is given under torchrun."""
    if nproc is not None and "TORCHELASTIC_RUN_ID" in os.environ:
        raise click.ClickException("torchrun has started the ranks already; drop --nproc")
    if nproc is not None and nproc > 1024:
        raise click.ClickException(f"--nproc is {nproc:,}, over the limit of 1,024 ranks on one machine")


def launch(processes: int, function: Callable[..., T], *arguments: object) -> T:
    """Calls `function(*arguments)` on new ranks on this machine, and returns rank 0's result.

    Args:
        processes: The number of ranks.
        function: A picklable function, which should call `join`.
        *arguments: Its arguments.

    Raises:
        click.ClickException: A rank failed. The message gives the first cause, once.
        Terminated: The ranks got SIGTERM and saved.
    """
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // processes)))
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_SAVE_SECONDS))
    prefer_loopback()
    logging.disable(logging.ERROR)  # the agent would log each failure, with its own traceback on top
    with tempfile.TemporaryDirectory(prefix="distembed-") as scratch:
        error_file = Path(scratch, "error")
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
            return elastic_launch(config, _run_rank)(error_file, function, *arguments)[0]
        except ChildFailedError as error:
            if error.get_first_failure()[1].exitcode == _TERMINATED:
                raise Terminated from None
            raise click.ClickException(
                error_file.read_text() if error_file.exists() else _describe_failure(error)
            ) from None
        except SignalException as error:
            raise SystemExit(128 + error.sigval) from None


def _run_rank(error_file: Path, function: Callable[..., T], *arguments: object) -> T:
    """Calls `function(*arguments)` on a launched rank. On one of `USER_ERRORS`, it writes the message to
    `error_file` for the launcher, and exits with status 1.
    """
    try:
        return function(*arguments)
    except USER_ERRORS as error:
        # The rank that exits first may be a bystander that only lost its connection to this one.
        draft = error_file.with_suffix(f".{os.getpid()}")
        draft.write_text(one_line(error))
        draft.replace(error_file)
        raise SystemExit(1) from None


def _describe_failure(error: ChildFailedError) -> str:
    """Describes the first failure among the launched ranks."""
    rank, failure = error.get_first_failure()
    if isinstance(failure.message, dict):
        return f"rank {rank} failed:\n{failure.message['extraInfo']['py_callstack']}"
    ending = (
        f"was ended by {failure.signal_name()}" if failure.exitcode < 0 else f"exited with {failure.exitcode}"
    )
    return f"rank {rank} {ending}"
