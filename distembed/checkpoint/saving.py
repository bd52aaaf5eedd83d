"""`save`: every rank cuts its share of the model into pieces and writes them; then one publishes."""

import json
import logging
import math
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from distembed.checkpoint import commit
from distembed.checkpoint.data_files import PieceData, local_path, write_pieces
from distembed.checkpoint.manifest import INDEX_PARTS, Array, Clock, Json, Receipt, encode_value
from distembed.checkpoint.model_state import ModelState, check_model, failing_together
from distembed.checkpoint.optimizer_state import Stateful, check_optimizers, identify, state_to_save, unwrap
from distembed.comm.ranks import Ranks
from distembed.errors import CheckpointError, PlanError
from distembed.files import refresh
from distembed.modules.wrapped import is_dtensor, local_box, ranks_of
from distembed.optim.optimizer import TableOptimizer
from distembed.table.index import used_rows
from distembed.table.module import TableModule
from distembed.table.table import TableShard
from distembed.table.transfer import chunks, read_shard, within
from distembed_kernels.memory import allocate

_unfinished: dict[tuple[Ranks, Path], "Saving"] = {}


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    *optimizers: Stateful,
    extra: Json = None,
    asynchronous: bool = False,
) -> "Saving | None":
    """Writes the model, its optimizers, schedulers and scalers, and rank 0's JSON-able `extra` to a folder.

    Every rank calls it, and all must see the folder. A checkpoint already there stays whole until the new one
    is. With `asynchronous`, it copies this rank's share to host memory and returns a handle while a thread
    writes; every rank then calls the handle's `result()`.
    """
    check_model(model)
    ranks = ranks_of(model)
    with failing_together(ranks, f"save to {path}"):
        target = local_path(path).resolve()
        snapshot = Snapshot(ModelState(model), unwrap(optimizers), extra, ranks.rank)
    facts = {name: [each["shape"], each["dtype"]] for name, each in snapshot.header["arrays"].items()}
    try:
        ranks.agree({"the path": str(target), **dict(sorted(facts.items()))})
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

    def start(self, snapshot: "Snapshot", asynchronous: bool) -> None:
        ranks, header, data = self._ranks, None, None
        try:
            with failing_together(ranks, self._doing):
                if ranks.rank == 0:
                    self._reservation = reservation = commit.Reservation(self._path)
                    header, data = (
                        {"replaces": reservation.replaces, **snapshot.header},
                        str(reservation.data),
                    )
                copies = deque(snapshot.pieces(copy=True) if asynchronous else ())
            self._data = Path(ranks.all_gather_json(data)[0])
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
                    self._written.set_result((self._write(header, snapshot.pieces(copy=False)), False))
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
            return write_pieces(self._data, self._ranks.rank, pieces) | {"header": header}
        except FileNotFoundError as error:
            raise CheckpointError(
                f"cannot {self._doing}: {error}; all ranks must see the same file system"
            ) from error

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


class Snapshot:
    """Describes what is saved. It refers to live tensors, so use up or copy `pieces` before training on."""

    def __init__(
        self, model_state: ModelState, optimizers: Sequence[Stateful], extra: Json, rank: int
    ) -> None:
        check_optimizers(optimizers, model_state)
        self._rank = rank
        self._arrays: dict[str, Array] = {}
        self._tensors: dict[str, Tensor] = {}
        self._shards: dict[str, list[TableShard]] = {}
        self._empty: list[str] = []  # dynamic tables that are not sharded yet
        self._aliases: dict[object, str] = {}
        moments: dict[str, dict[str, int]] = {}
        for optimizer in optimizers:
            if isinstance(optimizer, TableOptimizer):
                moments |= dict.fromkeys(optimizer.tables, optimizer.moment_axes())
        for table, module in model_state.tables.items():
            name, parts = f"tables/{table}", {"weight": 2, **moments.get(table, {})}
            rule, (shape, dtype), steps = model_state.dynamic[table], model_state.describe(table), 0
            if isinstance(module, TableModule):
                module.table.check_whole()
                initial, steps = module.table.initial, module.table.clock
                self._shards[name] = [] if module.table.placement.replicated and rank else module.table.shards
                if rule and rule.admit_after > 1:
                    self._arrays[f"waiting/{table}"] = Array((shape[0], 2), torch.int64, {"weight": 2})
            elif rule:
                initial = module.initial
                self._empty += [] if rank else [name]
            else:
                initial, self._tensors[name] = module.initial, module.weight
            self._arrays[name] = Array(shape, dtype, parts, initial, Clock(steps, rule.ttl) if rule else None)
        dense = {
            key: encode_value(value, f"dense/{key}", self._store) for key, value in model_state.dense.items()
        }
        states = []
        for number, each in enumerate(optimizers):
            encoded = encode_value(
                state_to_save(each, model_state), f"{type(each).__name__}-{number}", self._store
            )
            states.append({**identify(each, model_state), "state": encoded})
        try:
            extra = json.loads(json.dumps(extra))
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"extra must be JSON-able: {error}") from error
        arrays = {name: array.to_json() for name, array in self._arrays.items()}
        self.header = {"extra": extra, "arrays": arrays, "dense": dense, "companions": states}

    def _store(self, name: str, tensor: Any) -> str:
        if not is_dtensor(tensor):
            tensor = tensor.detach().to_dense()  # SGD's momentum is sparse if its gradients are
            if type(tensor) is not Tensor or tensor.is_quantized:
                raise CheckpointError(f"{name} is a quantised tensor or a subclass, which cannot be saved")
        elif any(placement.is_partial() for placement in tensor.placements):
            raise CheckpointError(f"{name} is a partial DTensor, which cannot be saved")
        while name in self._arrays:
            name += "'"
        if not is_dtensor(tensor) and tensor.numel():  # tied parameters are stored once
            view = (
                tensor.device,
                tensor.data_ptr(),
                tensor.dtype,
                tensor.shape,
                tensor.stride(),
                tensor.is_conj(),
            )
            if (first := self._aliases.setdefault(view, name)) != name:
                return first
        self._arrays[name] = Array(tuple(tensor.shape), tensor.dtype, {"weight": tensor.dim()})
        self._tensors[name] = tensor
        return name

    def pieces(self, copy: bool) -> Iterator[PieceData]:
        """On the CPU. Without `copy`, they may be views."""
        for name, tensor in self._tensors.items():
            yield from self._tensor_pieces(name, tensor, copy)
        for name, shards in self._shards.items():
            for shard in shards:
                yield from _shard_pieces(name, self._arrays[name], shard, copy)
                yield from _waiting_pieces(shard)
        for name in self._empty:
            array, nothing = self._arrays[name], torch.empty(0, dtype=torch.int64, device="cpu")
            weight = nothing.new_empty(0, array.shape[1], dtype=array.dtype)
            tensors = {"weight": weight, **dict.fromkeys(("rows", *INDEX_PARTS), nothing)}
            yield PieceData(name, tuple(map(range, array.shape)), tensors)

    def _tensor_pieces(self, name: str, tensor: Any, copy: bool) -> Iterator[PieceData]:
        if is_dtensor(tensor):  # of each set of replicas, the first writes
            places = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
            if any(placement.is_replicate() and index for placement, index in places):
                return
        elif self._rank:
            return
        local, box = local_box(tensor)
        if not box:
            yield PieceData(name, box, {"weight": _on_host(local, copy)})
        elif all(box):
            for rows in chunks(box[0], math.prod(local.shape[1:])):
                yield PieceData(
                    name, (rows, *box[1:]), {"weight": _on_host(local[within(rows, box[0])], copy)}
                )


def _on_host(values: Tensor, copy: bool) -> Tensor:
    if values.is_cpu and not copy:
        return values
    return allocate(values.shape, values.dtype, torch.device("cpu")).copy_(values)


def _shard_pieces(name: str, array: Array, shard: TableShard, copy: bool) -> Iterator[PieceData]:
    # Sized by the whole width, so that a reader can hold the same rows of every column shard at once.
    width = sum(array.shape[1] if axes == 2 else 1 for axes in array.parts.values())
    # A row that has expired is stored too: its place decides where later ids go, and so their rounding noise.
    index = shard.index
    written = shard.storage.written() if index is None else used_rows(index.entries)
    if written is None or (index is None and len(written) == len(shard.rows)):
        for rows in chunks(shard.rows, width):
            tensors = {part: _on_host(read_shard(shard, part, rows), copy) for part in array.parts}
            yield PieceData(name, (rows, shard.columns), tensors)
        return
    for rows, some in _listed_runs(shard.rows, written, width + (2 if index is None else 6)):
        taken = shard.storage.take(some)
        if index is not None:
            taken |= {part: index.parts[part][some.to(index.entries.device)] for part in INDEX_PARTS}
        tensors = {part: taken[part].cpu() for part in array.stored_parts}
        tensors["rows"] = some.to(torch.int64) + shard.rows.start
        yield PieceData(name, (rows, shard.columns), tensors)


def _waiting_pieces(shard: TableShard) -> Iterator[PieceData]:
    if shard.index is None or not len(waiting := shard.index.waiting) or shard.columns.start:
        return
    for rows, some in _listed_runs(shard.rows, used_rows(waiting), 6):
        tensors = {"weight": waiting[some.to(waiting.device)].cpu(), "rows": some + shard.rows.start}
        yield PieceData(f"waiting/{shard.table}", (rows, range(2)), tensors)


def _listed_runs(rows: range, listed: Tensor, width: int) -> Iterator[tuple[range, Tensor]]:
    """Cuts `rows` into runs, each with a bounded share of those `listed`, which count from `rows.start`."""
    start = rows.start
    for run in list(chunks(range(len(listed)), width)) or [range(0)]:
        stop = rows.start + int(listed[run.stop]) if run.stop < len(listed) else rows.stop
        yield range(start, stop), listed[run.start : run.stop]
        start = stop
