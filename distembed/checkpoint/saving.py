"""`save`: every rank writes its share of the model; then one publishes."""

import logging
import os
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

from torch import nn

from distembed.checkpoint import commit
from distembed.checkpoint.data_files import PieceData, local_path, write_pieces
from distembed.checkpoint.increments import Increment, plan_increment
from distembed.checkpoint.manifest import Json, Receipt
from distembed.checkpoint.model_state import ModelState, check_model, failing_together
from distembed.checkpoint.optimizer_state import Stateful, unwrap
from distembed.checkpoint.snapshot import Snapshot
from distembed.comm.ranks import Ranks
from distembed.errors import CheckpointError, PlanError
from distembed.files import refresh
from distembed.modules.wrapped import ranks_of
from distembed.table import history

_unfinished: dict[tuple[Ranks, Path], "Saving"] = {}


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    *optimizers: Stateful,
    extra: Json = None,
    asynchronous: bool = False,
    since: str | os.PathLike[str] | None = None,
) -> "Saving | None":
    """Writes the model, its optimizers, schedulers and scalers, and rank 0's JSON-able `extra` to a folder.

    Every rank calls it, and all must see the folder. A checkpoint already there stays whole until the new one
    is. With `asynchronous`, it copies this rank's share to host memory and returns a handle while a thread
    writes; every rank then calls the handle's `result()`.

    `since` is the checkpoint that this model last saved or loaded, and may be `path` itself. Only the rows
    that have changed or left since then are written. The result loads like any other, also once `since` has
    been deleted.
    """
    check_model(model)
    ranks = ranks_of(model)
    with failing_together(ranks, f"save to {path}"):
        target = local_path(path).resolve()
        earlier = None if since is None else local_path(since).resolve()
        snapshot = Snapshot(ModelState(model), unwrap(optimizers), extra, ranks.rank)
    facts = {name: [each["shape"], each["dtype"]] for name, each in snapshot.header["arrays"].items()}
    try:
        ranks.agree(
            {"the path": str(target), "since": earlier and str(earlier), **dict(sorted(facts.items()))}
        )
    except PlanError as error:
        raise CheckpointError(f"cannot save to {path}: {error}") from None
    finish_saves(ranks, target)
    increment = Increment()
    if earlier is not None:
        finish_saves(ranks, earlier)
        increment = plan_increment(earlier, snapshot.tables, ranks)
    saving = Saving(ranks, target)
    saving.start(snapshot, increment, asynchronous)
    if asynchronous:
        return saving
    saving.result()
    return None


def finish_saves(ranks: Ranks, path: Path) -> None:
    """Waits for an asynchronous save to `path`. If it failed, its own handle says so."""
    if earlier := _unfinished.get((ranks, path)):
        with suppress(CheckpointError):
            earlier.result()


class Saving:
    """A save under way. The checkpoint appears once every rank has written, even before `result()`."""

    def __init__(self, ranks: Ranks, path: Path) -> None:
        self._ranks, self._path, self._doing = ranks, path, f"save to {path}"
        self._reservation: commit.Reservation | None = None
        self._written: Future[tuple[Receipt, bool]] = Future()  # and whether this rank published
        self._modules: WeakSet[nn.Module] = WeakSet()  # of the tables
        self._ended = False
        self._error: CheckpointError | None = None

    def start(self, snapshot: Snapshot, increment: Increment, asynchronous: bool) -> None:
        ranks, header, reserved = self._ranks, None, None
        try:
            with failing_together(ranks, self._doing):
                if ranks.rank == 0:
                    self._reservation = reservation = commit.Reservation(self._path)
                    header = {"replaces": reservation.replaces, **snapshot.header}
                    reserved = str(reservation.data), increment.link_into(reservation.data)
            data, linked = ranks.all_gather_json(reserved)[0]
            self._data, increment = Path(data), increment if linked else Increment()
            self._inherited = (Increment() if ranks.rank else increment).inherited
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
            raise CheckpointError(
                f"cannot {self._doing}: {error}; all ranks must see the same file system"
            ) from error
        files, inherited = self._inherited["files"] | written["files"], self._inherited["pieces"]
        return {"header": header, "files": files, "pieces": inherited + written["pieces"]}

    def _write_in_background(
        self, header: dict[str, Json] | None, pieces: Iterable[PieceData]
    ) -> tuple[Receipt, bool]:
        """It runs beside training, so it must not use the process group."""
        ranks, receipt = self._ranks, self._write(header, pieces)
        return receipt, commit.publish_if_last(self._data, self._path, ranks.rank, ranks.size, receipt)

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
                if (ranks, self._path) in _unfinished:
                    commit.remove_receipts(self._data, ranks.size)
                commit.publish(self._data, self._path, receipts)

    def _end(self, error: CheckpointError | None) -> None:
        self._ended, self._error = True, error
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
