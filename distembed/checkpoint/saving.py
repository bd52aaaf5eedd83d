"""`save`: every rank writes its share of the model, and then one rank *publishes* the checkpoint by writing
its manifest. A rank's *receipt* is its share of the manifest: the files and pieces it wrote. Rank 0's also
has the *header*, which describes the tensors, the dense state and the optimizers.
"""

import logging
import os
import threading
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from weakref import WeakSet

from torch import nn

from distembed.checkpoint import disk_commit, store_commit
from distembed.checkpoint.data_files import PieceData, locate_checkpoint, write_pieces
from distembed.checkpoint.increments import Increment, plan_increment
from distembed.checkpoint.manifest import Json, Receipt
from distembed.checkpoint.model_state import ModelState, check_model, raising_on_all_ranks
from distembed.checkpoint.optimizer_state import Stateful, unwrap_optimizers
from distembed.checkpoint.snapshot import Snapshot
from distembed.comm.ranks import Ranks
from distembed.errors import CheckpointError
from distembed.files import Location, PathOrUrl, refresh
from distembed.modules.wrapped import ranks_of
from distembed.table import history

_unfinished: dict[tuple[Ranks, Location], "Saving"] = {}


def _wait_for_writers() -> None:
    """Waits until every background save of this process has finished writing."""
    wait([saving._written for saving in list(_unfinished.values())])


# A store's client needs Python's thread pools to look up its host, but they close before `atexit` runs.
# They close through this private hook, which runs later handlers first, so ours runs while they still work.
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

    No rank ever holds a whole sharded table. Gradients that wait for `step()` and random number generators
    are not saved.

    Args:
        path: A folder or an fsspec URL that all ranks can see. A checkpoint that is already there is replaced
            atomically.
        model: The model, sharded or not, bare or under DDP, FSDP2 or `torch.compile`.
        *optimizers: Optimizers, schedulers, scalers, or anything else with `state_dict` and
            `load_state_dict`. State that differs between the ranks is saved for each of them.
        extra: Any value that JSON can hold. `load` returns rank 0's.
        asynchronous: Whether to copy this rank's share to host memory and write it on a thread.
        since: The checkpoint that this model last saved or loaded, which may be `path` itself. Only the rows
            that have changed since then are written. `since` may be deleted afterwards.

    Returns:
        With `asynchronous`, a handle whose `result()` every rank must call. Otherwise None.

    Raises:
        CheckpointError: On every rank, if anything fails on any. The previous checkpoint stays.

    Example:
        >>> de.save("checkpoint", model, optimizer, extra={"step": 100})
        >>> saving = de.save("next", model, optimizer, since="checkpoint", asynchronous=True)
        >>> saving.result()
    """
    check_model(model)
    ranks, doing = ranks_of(model), f"save to {path}"
    with raising_on_all_ranks(ranks, doing):
        target = locate_checkpoint(path).resolve()
        earlier = None if since is None else locate_checkpoint(since).resolve()
        snapshot = Snapshot(ModelState(model), unwrap_optimizers(optimizers), extra, ranks)
    snapshot.check_ranks_and_assign_writers(
        {"the path": str(target), "since": earlier and str(earlier)}, doing
    )
    wait_for_save(ranks, target)
    increment = Increment()
    if earlier is not None:
        wait_for_save(ranks, earlier)
        increment = plan_increment(earlier, snapshot.tables, ranks, asynchronous)
    saving = Saving(ranks, target)
    saving._start(snapshot, increment, asynchronous)
    if asynchronous:
        return saving
    saving.result()
    return None


def wait_for_save(ranks: Ranks, path: Location) -> None:
    """Finishes any asynchronous save to `path`, as a collective. Its own handle still raises its failure."""
    if earlier := _unfinished.get((ranks, path)):
        with suppress(CheckpointError):
            earlier.result()


class Saving:
    """The handle of a save in progress, which `save(asynchronous=True)` returns.

    The checkpoint appears as soon as every rank has written its files, even before `result()` is called.
    """

    def __init__(self, ranks: Ranks, path: Location) -> None:
        self._ranks, self._path, self._doing = ranks, path, f"save to {path}"
        self._commit: ModuleType = disk_commit if isinstance(path, Path) else store_commit
        self._reservation: disk_commit.Reservation | store_commit.Reservation | None = None
        self._written: Future[tuple[Receipt, bool]] = Future()  # and whether this rank published
        self._modules: WeakSet[nn.Module] = WeakSet()  # the saved tables' modules
        self._ended = False
        self._error: CheckpointError | None = None

    def _start(self, snapshot: Snapshot, increment: Increment, asynchronous: bool) -> None:
        """Reserves the path and writes this rank's files, here or on a background thread. A collective."""
        ranks, header, reserved = self._ranks, None, None
        try:
            with raising_on_all_ranks(ranks, self._doing):
                if ranks.rank == 0:
                    self._reservation = reservation = self._commit.Reservation(self._path)
                    header = {"replaces": reservation.replaces, **snapshot.header}
                    reserved = str(reservation.data)
            data = ranks.all_gather_json(reserved)[0]
            self._data_folder = Path(data) if isinstance(self._path, Path) else self._path / Path(data).name
            self._increment = increment = (
                increment if increment.link_reused_files(self._data_folder, ranks) else Increment()
            )
            with raising_on_all_ranks(ranks, self._doing):
                for table in snapshot.tables.values():
                    history.record(table.module, self._data_folder.name)
                    self._modules.add(table.module)
                copies = deque(snapshot.pieces(increment, copy=True) if asynchronous else ())
            if asynchronous:
                pieces = (copies.popleft() for _ in range(len(copies)))  # frees each once it is written
                thread = ThreadPoolExecutor(1, "distembed-save")  # Python waits for it at exit
                self._written = thread.submit(self._write_in_background, header, pieces)
                self._written.add_done_callback(lambda _: copies.clear())
                self._written.add_done_callback(self._log_failure)
                thread.shutdown(wait=False)
                _unfinished[ranks, self._path] = self
            else:
                with raising_on_all_ranks(ranks, self._doing):
                    self._written.set_result(
                        (self._write_files(header, snapshot.pieces(increment, copy=False)), False)
                    )
        except CheckpointError as error:  # all ranks raise it, and only once all are idle
            self._finish(error)
            raise
        except BaseException:
            self._release(published=None)
            raise

    def done(self) -> bool:
        """Returns whether this rank has finished writing. Other ranks may not have."""
        return self._written.done()

    def result(self) -> None:
        """Waits for the save to end, and deletes the data of the checkpoint that it replaced.

        Every rank calls it, at the same point.

        Raises:
            CheckpointError: On every rank, if the save failed on any.
        """
        if not self._ended:
            try:
                self._publish()
            except CheckpointError as error:
                self._finish(error)
            except BaseException:
                if self.done():  # otherwise the thread still needs the path, and a later call ends the save
                    self._abandon()
                raise
            else:
                self._finish(None)
        if self._error is not None:
            raise self._error

    def _write_files(self, header: dict[str, Json] | None, pieces: Iterable[PieceData]) -> Receipt:
        """Writes this rank's data files, verifies its share of the reused ones, and returns its receipt."""
        refresh(self._data_folder.parent)
        try:
            written = write_pieces(self._data_folder, self._ranks.rank, pieces)
        except FileNotFoundError as error:
            if not isinstance(self._data_folder, Path):
                raise
            raise CheckpointError(
                f"cannot {self._doing}: {error}; all ranks must see the same file system"
            ) from error
        files = self._increment.verify_deferred_checksums(self._data_folder) | written["files"]
        inherited = [] if self._ranks.rank else self._increment.pieces
        return {"header": header, "files": files, "pieces": inherited + written["pieces"]}

    def _write_in_background(
        self, header: dict[str, Json] | None, pieces: Iterable[PieceData]
    ) -> tuple[Receipt, bool]:
        """Writes this rank's files, and publishes if all other ranks have finished. Returns this rank's
        receipt, and whether it published. It runs beside training, so it must not use the process group.
        """
        ranks, receipt = self._ranks, self._write_files(header, pieces)
        return receipt, self._commit.publish_if_last(
            self._data_folder, self._path, ranks.rank, ranks.size, receipt
        )

    def _log_failure(self, written: Future[tuple[Receipt, bool]]) -> None:
        """Logs a background failure at once, since `result` may not be called for a long time."""
        if error := written.exception():
            logging.getLogger("distembed").error(
                "rank %d cannot %s: %s", self._ranks.rank, self._doing, error
            )

    def _publish(self) -> None:
        """Waits for all ranks' files. Rank 0 then publishes, unless a background thread already has."""
        ranks = self._ranks
        with raising_on_all_ranks(ranks, self._doing):
            receipt, published = self._written.result()
        if any(ranks.all_gather_json(published)):
            return
        receipts = ranks.all_gather_json(receipt)
        with raising_on_all_ranks(ranks, self._doing):
            if ranks.rank == 0:
                if isinstance(self._data_folder, Path) and (ranks, self._path) in _unfinished:
                    disk_commit.remove_receipts(self._data_folder, ranks.size)
                self._commit.publish(self._data_folder, self._path, receipts)

    def _finish(self, error: CheckpointError | None) -> None:
        """Records the save's `error`, or None for a success, and releases the path. That deletes the replaced
        checkpoint's data after a success, or this save's after a failure. A collective.
        """
        self._ended, self._error, self._increment = True, error, Increment()
        _unfinished.pop((self._ranks, self._path), None)
        if error is None:
            history.forget_before(self._modules, self._data_folder.name)
        self._release(published=error is None)
        self._ranks.all_gather_json(None)  # no rank goes on until the folder is tidy and free

    def _abandon(self) -> None:
        """Marks the save as interrupted, as by Ctrl-C, and releases the path without deleting anything."""
        self._ended, self._error = True, CheckpointError(f"the {self._doing} was interrupted")
        _unfinished.pop((self._ranks, self._path), None)
        self._release(published=None)

    def _release(self, published: bool | None) -> None:
        """Calls `Reservation.release(published)` if this rank still holds the path; only rank 0 ever does."""
        reservation, self._reservation = self._reservation, None
        if reservation is not None:
            reservation.release(published)
