"""`save`: every rank writes its share, and then one publishes the checkpoint."""

import logging
import os
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from distembed.checkpoint import commit
from distembed.checkpoint.contents import Contents, check_model, together
from distembed.checkpoint.files import Block, write_blocks
from distembed.checkpoint.manifest import Receipt
from distembed.checkpoint.snapshot import Snapshot
from distembed.engine.ranks import Ranks
from distembed.errors import CheckpointError, PlanError
from distembed.files import refresh
from distembed.modules.world import agree
from distembed.modules.wrapped import ranks_of

_unfinished: dict[tuple[Ranks, Path], "Saving"] = {}


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    *optimizers: Any,
    extra: Any = None,
    asynchronous: bool = False,
) -> "Saving | None":
    """Writes the model, its optimizers, schedulers and scalers, and rank 0's JSON-able `extra` to a folder.

    Every rank calls it, and all must see the folder. A checkpoint already there stays whole until the new one
    is. With `asynchronous`, it copies this rank's share to host memory and returns a handle while a thread
    writes; every rank then calls the handle's `result()`.
    """
    check_model(model)
    ranks = ranks_of(model)
    with together(ranks, f"save to {path}"):
        target = Path(path).resolve()
        snapshot = Snapshot(Contents(model), optimizers, extra, ranks.rank)
    facts = {name: [each["shape"], each["dtype"]] for name, each in snapshot.header["arrays"].items()}
    try:
        agree(ranks, {"the path": str(target), **dict(sorted(facts.items()))})
    except PlanError as error:
        raise CheckpointError(f"cannot save to {path}: {error}") from None
    finish_saves(ranks, target)
    saving = Saving(ranks, target)
    saving.start(snapshot, asynchronous)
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
        self._ended = False
        self._error: CheckpointError | None = None

    def start(self, snapshot: Snapshot, asynchronous: bool) -> None:
        ranks, header, data = self._ranks, None, None
        try:
            with together(ranks, self._doing):
                if ranks.rank == 0:
                    self._reservation = reservation = commit.Reservation(self._path)
                    header, data = (
                        {"replaces": reservation.replaces, **snapshot.header},
                        str(reservation.data),
                    )
                copies = deque(snapshot.blocks(copy=True) if asynchronous else ())
            self._data = Path(ranks.all_gather_json(data)[0])
            if asynchronous:
                blocks = (copies.popleft() for _ in range(len(copies)))  # frees each once it is written
                thread = ThreadPoolExecutor(1, "distembed-save")  # which Python waits for at exit
                self._written = thread.submit(self._write_in_background, header, blocks)
                self._written.add_done_callback(lambda _: copies.clear())
                self._written.add_done_callback(self._log_failure)
                thread.shutdown(wait=False)
                _unfinished[ranks, self._path] = self
            else:
                with together(ranks, self._doing):
                    self._written.set_result((self._write(header, snapshot.blocks(copy=False)), False))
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

    def _write(self, header: dict[str, Any] | None, blocks: Iterable[Block]) -> Receipt:
        refresh(self._data.parent)
        try:
            return write_blocks(self._data, self._ranks.rank, blocks) | {"header": header}
        except FileNotFoundError as error:
            raise CheckpointError(
                f"cannot {self._doing}: {error}; all ranks must see the same file system"
            ) from error

    def _write_in_background(
        self, header: dict[str, Any] | None, blocks: Iterable[Block]
    ) -> tuple[Receipt, bool]:
        """It runs beside training, so it must not use the process group."""
        ranks, receipt = self._ranks, self._write(header, blocks)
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
        with together(ranks, self._doing):
            receipt, published = self._written.result()
        if any(ranks.all_gather_json(published)):
            return
        receipts = ranks.all_gather_json(receipt)
        with together(ranks, self._doing):
            if ranks.rank == 0:
                if (ranks, self._path) in _unfinished:
                    commit.remove_receipts(self._data, ranks.size)
                commit.publish(self._data, self._path, receipts)

    def _end(self, error: CheckpointError | None) -> None:
        self._ended, self._error = True, error
        _unfinished.pop((self._ranks, self._path), None)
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
