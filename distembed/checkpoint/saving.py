"""`save`: every rank writes its share of the model; then one publishes."""

import logging
import os
import threading
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

from torch import nn

from distembed.checkpoint import commit, store_commit
from distembed.checkpoint.data_files import PieceData, located, write_pieces
from distembed.checkpoint.increments import Increment, plan_increment
from distembed.checkpoint.manifest import Json, Receipt
from distembed.checkpoint.model_state import ModelState, check_model, failing_together
from distembed.checkpoint.optimizer_state import Stateful, unwrap
from distembed.checkpoint.snapshot import Snapshot
from distembed.comm.ranks import Ranks
from distembed.errors import CheckpointError
from distembed.files import Location, PathOrUrl, refresh
from distembed.modules.wrapped import ranks_of
from distembed.table import history

_unfinished: dict[tuple[Ranks, Location], "Saving"] = {}


def _wait_for_writers() -> None:
    wait([saving._written for saving in list(_unfinished.values())])


# At exit Python closes its thread pools before `atexit` runs, and a store's client needs them to look up
# its host. The hook that closes them is private, and runs the handlers that were registered later first.
with suppress(AttributeError, RuntimeError):
    threading._register_atexit(_wait_for_writers)  # type: ignore[attr-defined]
# A forked child, such as a loader's worker, has none of the writing threads.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unfinished.clear)


def save(
    path: PathOrUrl,
    model: nn.Module,
    *optimizers: Stateful,
    extra: Json = None,
    asynchronous: bool = False,
    since: PathOrUrl | None = None,
) -> "Saving | None":
    """Writes a checkpoint that loads under any plan and world size. Every rank calls it.

    Args:
        path: A folder or an fsspec URL that all ranks can see. A checkpoint that is already there stays
            whole until the new one is.
        model: The model, sharded or not, bare or wrapped.
        *optimizers: Optimizers, schedulers, scalers, or anything else with `state_dict` and
            `load_state_dict`. State that differs between the ranks is saved for each of them.
        extra: Rank 0's JSON-able value, which `load` returns.
        asynchronous: Copies this rank's share to host memory, and writes it on a thread.
        since: The checkpoint that this model last saved or loaded, which may be `path` itself. Only the rows
            that have changed since then are written. The result does not depend on `since` staying.

    Returns:
        With `asynchronous`, a handle whose `result()` every rank must call. Otherwise None.

    Raises:
        CheckpointError: On every rank, if anything fails on any.

    Example:
        >>> distembed.save("s3://bucket/checkpoint", model, optimizer, extra={"step": step})
    """
    check_model(model)
    ranks, doing = ranks_of(model), f"save to {path}"
    with failing_together(ranks, doing):
        target = located(path).resolve()
        earlier = None if since is None else located(since).resolve()
        snapshot = Snapshot(ModelState(model), unwrap(optimizers), extra, ranks)
    snapshot.compare_ranks({"the path": str(target), "since": earlier and str(earlier)}, doing)
    finish_saves(ranks, target)
    increment = Increment()
    if earlier is not None:
        finish_saves(ranks, earlier)
        increment = plan_increment(earlier, snapshot.tables, ranks, asynchronous)
    saving = Saving(ranks, target)
    saving.start(snapshot, increment, asynchronous)
    if asynchronous:
        return saving
    saving.result()
    return None


def finish_saves(ranks: Ranks, path: Location) -> None:
    """Waits for an asynchronous save to `path`. If it failed, its own handle says so."""
    if earlier := _unfinished.get((ranks, path)):
        with suppress(CheckpointError):
            earlier.result()


class Saving:
    """A save under way. The checkpoint appears once every rank has written, even before `result()`."""

    def __init__(self, ranks: Ranks, path: Location) -> None:
        self._ranks, self._path, self._doing = ranks, path, f"save to {path}"
        self._commit: Any = commit if isinstance(path, Path) else store_commit
        self._reservation: commit.Reservation | store_commit.Reservation | None = None
        self._written: Future[tuple[Receipt, bool]] = Future()  # and whether this rank published
        self._modules: WeakSet[nn.Module] = WeakSet()  # of the tables
        self._ended = False
        self._error: CheckpointError | None = None

    def start(self, snapshot: Snapshot, increment: Increment, asynchronous: bool) -> None:
        ranks, header, reserved = self._ranks, None, None
        try:
            with failing_together(ranks, self._doing):
                if ranks.rank == 0:
                    self._reservation = reservation = self._commit.Reservation(self._path)
                    header = {"replaces": reservation.replaces, **snapshot.header}
                    reserved = str(reservation.data)
            data = ranks.all_gather_json(reserved)[0]
            self._data = Path(data) if isinstance(self._path, Path) else self._path / Path(data).name
            self._increment = increment = increment if increment.take_over(self._data, ranks) else Increment()
            with failing_together(ranks, self._doing):
                for table in snapshot.tables.values():
                    history.record(table.module, self._data.name)
                    self._modules.add(table.module)
                copies = deque(snapshot.pieces(increment, copy=True) if asynchronous else ())
            if asynchronous:
                pieces = (copies.popleft() for _ in range(len(copies)))  # frees each once it is written
                thread = ThreadPoolExecutor(1, "distembed-save")  # which Python waits for at exit
                self._written = thread.submit(self._write_in_background, header, pieces)
                self._written.add_done_callback(lambda _: copies.clear())
                self._written.add_done_callback(self._log_failure)
                thread.shutdown(wait=False)
                _unfinished[ranks, self._path] = self
            else:
                with failing_together(ranks, self._doing):
                    self._written.set_result(
                        (self._write(header, snapshot.pieces(increment, copy=False)), False)
                    )
        except CheckpointError as error:  # which all ranks raise, once all are idle
            self._end(error)
            raise
        except BaseException:
            self._release(published=None)
            raise

    def done(self) -> bool:
        """Whether this rank has finished writing. Ranks may differ on it."""
        return self._written.done()

    def result(self) -> None:
        """Waits for every rank, and raises `CheckpointError` on all if any failed. A collective."""
        if not self._ended:
            try:
                self._publish()
            except CheckpointError as error:
                self._end(error)
            except BaseException:
                if self.done():  # otherwise the thread still needs the path, and a later call ends the save
                    self._abandon()
                raise
            else:
                self._end(None)
        if self._error is not None:
            raise self._error

    def _write(self, header: dict[str, Json] | None, pieces: Iterable[PieceData]) -> Receipt:
        refresh(self._data.parent)
        try:
            written = write_pieces(self._data, self._ranks.rank, pieces)
        except FileNotFoundError as error:
            if not isinstance(self._data, Path):
                raise
            raise CheckpointError(
                f"cannot {self._doing}: {error}; all ranks must see the same file system"
            ) from error
        files = self._increment.finish_checks(self._data) | written["files"]
        inherited = [] if self._ranks.rank else self._increment.pieces
        return {"header": header, "files": files, "pieces": inherited + written["pieces"]}

    def _write_in_background(
        self, header: dict[str, Json] | None, pieces: Iterable[PieceData]
    ) -> tuple[Receipt, bool]:
        """It runs beside training, so it must not use the process group."""
        ranks, receipt = self._ranks, self._write(header, pieces)
        return receipt, self._commit.publish_if_last(self._data, self._path, ranks.rank, ranks.size, receipt)

    def _log_failure(self, written: Future[tuple[Receipt, bool]]) -> None:
        """`result` may be a long time coming."""
        if error := written.exception():
            logging.getLogger("distembed").error(
                "rank %d cannot %s: %s", self._ranks.rank, self._doing, error
            )

    def _publish(self) -> None:
        """Rank 0 publishes, unless a background thread saw every rank's files and has done so."""
        ranks = self._ranks
        with failing_together(ranks, self._doing):
            receipt, published = self._written.result()
        if any(ranks.all_gather_json(published)):
            return
        receipts = ranks.all_gather_json(receipt)
        with failing_together(ranks, self._doing):
            if ranks.rank == 0:
                if isinstance(self._data, Path) and (ranks, self._path) in _unfinished:
                    commit.remove_receipts(self._data, ranks.size)
                self._commit.publish(self._data, self._path, receipts)

    def _end(self, error: CheckpointError | None) -> None:
        self._ended, self._error, self._increment = True, error, Increment()
        _unfinished.pop((self._ranks, self._path), None)
        if error is None:
            history.forget_before(self._modules, self._data.name)
        self._release(published=error is None)
        self._ranks.all_gather_json(None)  # no rank goes on until the folder is tidy and free

    def _abandon(self) -> None:
        """After Ctrl-C or a lost peer the outcome is unknown, so the path is freed and nothing is removed."""
        self._ended, self._error = True, CheckpointError(f"the {self._doing} was interrupted")
        _unfinished.pop((self._ranks, self._path), None)
        self._release(published=None)

    def _release(self, published: bool | None) -> None:
        reservation, self._reservation = self._reservation, None
        if reservation is not None:
            reservation.release(published)
