"""`save`: every rank writes its share, and the last to finish commits."""

import logging
import os
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from distembed.checkpoint import folder
from distembed.checkpoint.contents import Contents, check_model, together
from distembed.checkpoint.files import Block, write_blocks
from distembed.checkpoint.snapshot import Snapshot
from distembed.engine.ranks import Ranks
from distembed.errors import CheckpointError, PlanError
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
        self._claim: folder.Claim | None = None
        self._written: Future[bool] = Future()  # whether this rank was the one to commit
        self._ended = False
        self._error: CheckpointError | None = None

    def start(self, snapshot: Snapshot, asynchronous: bool) -> None:
        ranks, header = self._ranks, snapshot.header
        try:
            with together(ranks, self._doing):
                self._claim = folder.Claim(self._path) if ranks.rank == 0 else None
                copies = deque(snapshot.blocks(copy=True) if asynchronous else ())
            self._data = Path(ranks.all_gather_json(self._claim and str(self._claim.data))[0])
            if asynchronous:
                blocks = (copies.popleft() for _ in range(len(copies)))  # frees each once it is written
                thread = ThreadPoolExecutor(1, "distembed-save")  # which Python waits for at exit
                self._written = thread.submit(self._write, header, blocks)
                self._written.add_done_callback(lambda _: copies.clear())
                self._written.add_done_callback(self._report)
                thread.shutdown(wait=False)
                _unfinished[ranks, self._path] = self
            else:
                with together(ranks, self._doing):
                    self._written.set_result(self._write(header, snapshot.blocks(copy=False)))
        except BaseException as error:
            self._release(tidy=isinstance(error, CheckpointError))  # which all ranks raise, once all are idle
            raise

    def done(self) -> bool:
        """Whether this rank has finished writing. Ranks may differ on it."""
        return self._written.done()

    def result(self) -> None:
        """Waits for every rank, and raises `CheckpointError` on all if any failed. A collective."""
        if not self._ended:
            try:
                self._finish()
            except CheckpointError as error:
                self._error = error
            self._ended = True
            _unfinished.pop((self._ranks, self._path), None)
            self._release(tidy=True)
            self._ranks.all_gather_json(None)  # no rank goes on until the folder is tidy and free
        if self._error is not None:
            raise self._error

    def _write(self, header: dict[str, Any], blocks: Iterable[Block]) -> bool:
        """It may run beside training, so the ranks meet through files and not through the process group."""
        rank = self._ranks.rank
        try:
            receipt = write_blocks(self._data, rank, blocks)
            folder.hand_in(self._data, rank, receipt | {"header": None if rank else header})
        except FileNotFoundError as error:
            raise CheckpointError(
                f"cannot {self._doing}: {error}; all ranks must see the same file system"
            ) from error
        return folder.commit(self._data, self._path, self._ranks.size)

    def _report(self, written: Future[bool]) -> None:
        """`result` may be a long time coming."""
        if error := written.exception():
            logging.getLogger("distembed").error(
                "rank %d cannot %s: %s", self._ranks.rank, self._doing, error
            )

    def _finish(self) -> None:
        ranks = self._ranks
        with together(ranks, self._doing):
            committed = self._written.result()
        if not any(ranks.all_gather_json(committed)):  # a network file system may show new files late
            with together(ranks, self._doing):
                if ranks.rank == 0 and not folder.commit(self._data, self._path, ranks.size):
                    raise CheckpointError(f"cannot {self._doing}: rank 0 does not see every rank's files")

    def _release(self, tidy: bool) -> None:
        claim, self._claim = self._claim, None
        if claim is not None:
            claim.release(tidy)
