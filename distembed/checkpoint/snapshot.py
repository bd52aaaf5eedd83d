"""What a save writes: the manifest's header, and this rank's share of the model as *pieces*, which are
rectangles of the saved tensors. An incremental save writes only a table's changed rows, as a `Layer`.
"""

import json
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from distembed.checkpoint import rank_state
from distembed.checkpoint.data_files import PieceData
from distembed.checkpoint.increments import Increment, Layer, SavedTable
from distembed.checkpoint.manifest import INDEX_PARTS, Array, Clock, Json, encode_value
from distembed.checkpoint.model_state import ModelState
from distembed.checkpoint.optimizer_state import Stateful, check_optimizers, matching_key, state_to_save
from distembed.comm.ranks import Ranks
from distembed.errors import CheckpointError, PlanError
from distembed.modules.rows import own_shards
from distembed.modules.wrapped import is_dtensor, local_box
from distembed.optim.optimizer import TableOptimizer
from distembed.table.index import used_rows
from distembed.table.module import TableModule
from distembed.table.table import ShardedTable, TableShard
from distembed.table.transfer import chunks, read_shard, within
from distembed_kernels.memory import allocate


class Snapshot:
    """Describes a model and its optimizers for the manifest, and cuts this rank's share into pieces.

    It refers to the live tensors, so write or copy `pieces` before training goes on.
    """

    def __init__(
        self, model_state: ModelState, optimizers: Sequence[Stateful], extra: Json, ranks: Ranks
    ) -> None:
        check_optimizers(optimizers, model_state)
        self._ranks, rank = ranks, ranks.rank
        self._arrays: dict[str, Array] = {}
        self._tensors: dict[str, Tensor] = {}
        self.tables: dict[str, SavedTable] = {}
        self._empty: list[str] = []  # dynamic tables that are not sharded yet
        self._aliases: dict[object, str] = {}
        moments: dict[str, dict[str, int]] = {}
        for optimizer in optimizers:
            if isinstance(optimizer, TableOptimizer):
                moments |= dict.fromkeys(optimizer.tables, optimizer.moment_axes())
        for table, module in model_state.tables.items():
            name, parts = f"tables/{table}", {"weight": 2, **moments.get(table, {})}
            rule, (shape, dtype), steps = (
                model_state.configs[table].dynamic,
                model_state.shape_and_dtype(table),
                0,
            )
            waiting = {}
            if isinstance(module, TableModule):
                module.table.check_not_half_updated()
                initial, steps = module.table.initial, module.table.clock
                shards = _shards_to_write(module.table)
                if rule and rule.admit_after > 1:
                    waiting[f"waiting/{table}"] = Array((shape[0], 2), torch.int64, {"weight": 2})
            else:
                initial = module.initial
                shards = own_shards(table, module.weight) if self._is_writer(module.weight) else []
                self._empty += [name] if rule and not rank else []
            array = Array(shape, dtype, parts, initial, Clock(steps, rule.ttl) if rule else None)
            self.tables[table] = SavedTable(module, {name: array, **waiting}, shards)
            self._arrays |= self.tables[table].arrays
        self._nodes: dict[str, Json] = {}  # this and the next two use the keys of `rank_state`
        self._digests: dict[str, str] = {}
        self._names: dict[str, list[str]] = {}  # the arrays inside each entry
        dense = {
            name: self._encode_entry(rank_state.dense_key(name), value)
            for name, value in model_state.dense.items()
        }
        states = [matching_key(each, model_state) for each in optimizers]
        for each, state, key in zip(optimizers, states, rank_state.optimizer_keys(states), strict=True):
            state["state"] = self._encode_entry(key, state_to_save(each, model_state))
        try:
            extra = json.loads(json.dumps(extra))
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"extra must be JSON-able: {error}") from error
        arrays = {name: array.to_json() for name, array in self._arrays.items()}
        self.header = {"extra": extra, "arrays": arrays, "dense": dense, "companions": states}

    def _encode_entry(self, key: str, value: object) -> Json:
        """Converts a `state_dict` entry or an optimizer's state to JSON, and registers its tensors for
        writing. With several ranks it also records a hash under `key`, by which they compare the entry.
        """
        names = self._names[key] = []

        def store(where: str, tensor: Tensor) -> str:
            """Registers a tensor, and notes that it belongs to this entry."""
            names.append(self._register_tensor(where, tensor))
            return names[-1]

        self._nodes[key] = encode_value(value, key, store)
        if self._ranks.size > 1:
            self._digests[key] = rank_state.digest(value)
        return self._nodes[key]

    def check_ranks_and_assign_writers(self, must_match: dict[str, Json], doing: str) -> None:
        """Raises `CheckpointError` unless all ranks have the same tables and the same `must_match` values.
        Then assigns each dense entry to rank 0 if it is equal on all ranks, and otherwise to every rank.

        A collective, to be called before `pieces`. `doing` names the action in the error.
        """
        ranks = self._ranks
        if ranks.size == 1:
            return
        plain = {name for name, tensor in self._tensors.items() if not is_dtensor(tensor)}
        shapes = {name: [a.shape, str(a.dtype)] for name, a in self._arrays.items() if name not in plain}
        try:
            ranks.check_same_on_all_ranks(must_match | dict(sorted(shapes.items())))
        except PlanError as error:
            raise CheckpointError(f"cannot {doing}: {error}") from None
        if rank_state.extra_differs(self.header["extra"], ranks):
            logging.getLogger("distembed").warning(rank_state.EXTRA_DIFFERS_WARNING)
        own = rank_state.differing_keys(self._digests, ranks, doing)
        kept = [name for key in own for name in self._names.get(key, ()) if name in plain]
        for name in plain - set(kept) if ranks.rank else ():
            del self._tensors[name]
        if own:
            nodes = {key: self._nodes[key] for key in own if key in self._nodes}
            arrays = {name: self._arrays[name].to_json() for name in kept}
            by_rank = ranks.all_gather_json((nodes, arrays) if ranks.rank else ({}, {}))
            self.header["by_rank"] = [nodes for nodes, _ in by_rank]
            self.header["arrays"] |= {name: each for _, arrays in by_rank for name, each in arrays.items()}

    def _register_tensor(self, name: str, tensor: Any) -> str:
        """Registers a dense tensor to be written, and returns its name. Tied tensors share one name."""
        if not is_dtensor(tensor):
            name = f"rank-{self._ranks.rank}/{name}" if self._ranks.rank else name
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

    def pieces(self, increment: Increment, copy: bool) -> Iterator[PieceData]:
        """Yields every piece that this rank writes, on the CPU. Without `copy`, some may be views."""
        for name, tensor in self._tensors.items():
            yield from self._tensor_pieces(name, tensor, copy)
        for name, table in self.tables.items():
            for shard in table.shards:
                yield from _shard_pieces(
                    self._arrays[f"tables/{name}"], shard, increment.layers.get(name), copy
                )
                yield from _admission_pieces(shard, increment.layers.get(name))
        for name in self._empty:
            array, nothing = self._arrays[name], torch.empty(0, dtype=torch.int64, device="cpu")
            weight = nothing.new_empty(0, array.shape[1], dtype=array.dtype)
            tensors = {"weight": weight, **dict.fromkeys(("rows", *INDEX_PARTS), nothing)}
            yield PieceData(name, tuple(map(range, array.shape)), tensors)

    def _is_writer(self, tensor: Any) -> bool:
        """Returns whether this rank writes the tensor: of several replicas, only the first does."""
        if not is_dtensor(tensor):
            return self._ranks.rank == 0
        coordinates = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
        return not any(placement.is_replicate() and index for placement, index in coordinates)

    def _tensor_pieces(self, name: str, tensor: Any, copy: bool) -> Iterator[PieceData]:
        """Yields this rank's part of a dense tensor, in pieces of bounded size."""
        if is_dtensor(tensor) and not self._is_writer(tensor):
            return
        local, box = local_box(tensor)
        if not box:
            yield PieceData(name, box, {"weight": _to_cpu(local, copy)})
        elif all(box):
            for rows in chunks(box[0], math.prod(local.shape[1:])):
                yield PieceData(
                    name, (rows, *box[1:]), {"weight": _to_cpu(local[within(rows, box[0])], copy)}
                )


def _shards_to_write(table: ShardedTable) -> list[TableShard]:
    """Returns the local shards that this rank saves. With 2D parallelism, replica `i % replicas` saves the
    shards of row block `i`.
    """
    num_column_blocks = len(table.placement.column_cuts) + 1
    return [
        shard for shard in table.shards if shard.cell // num_column_blocks % table.replicas == shard.replica
    ]


def _to_cpu(values: Tensor, copy: bool) -> Tensor:
    """Returns the values on the CPU. With `copy`, they never share memory with the original."""
    if values.is_cpu and not copy:
        return values
    return allocate(values.shape, values.dtype, torch.device("cpu")).copy_(values)


def _shard_pieces(array: Array, shard: TableShard, layer: Layer | None, copy: bool) -> Iterator[PieceData]:
    """Yields a table shard's rows and optimizer state, in pieces of bounded size.

    With `layer` these are only the changed rows. Otherwise a cached shard gives only the rows that were ever
    written, and a dynamic shard only those that hold an id.
    """
    name, index = f"tables/{shard.table}", shard.index
    # Sized by the whole width, so that a reader can hold the same rows of every column shard at once.
    width = sum(array.shape[1] if axes == 2 else 1 for axes in array.parts.values())
    if layer:
        written: Tensor | None = layer.rows[shard][0]
    else:
        # An expired row is stored too: its position decides where later ids go, and so their rounding noise.
        written = shard.storage.written() if index is None else used_rows(index.entries)
    if written is None or (index is None and not layer and len(written) == len(shard.rows)):
        for rows in chunks(shard.rows, width):
            tensors = {part: _to_cpu(read_shard(shard, part, rows), copy) for part in array.parts}
            yield PieceData(name, (rows, shard.columns), tensors)
        return
    for rows, row_numbers in _chunk_row_numbers(
        shard.rows, written, width + (2 if index is None else 6), layer
    ):
        taken = shard.storage.take(row_numbers)
        if index is not None:
            taken |= {part: index.parts[part][row_numbers.to(index.entries.device)] for part in INDEX_PARTS}
        tensors = {part: taken[part].cpu() for part in array.stored_parts}
        tensors["rows"] = row_numbers.to(torch.int64) + shard.rows.start
        yield PieceData(name, (rows, shard.columns), tensors, layer.number if layer else 0)


def _admission_pieces(shard: TableShard, layer: Layer | None) -> Iterator[PieceData]:
    """Yields the ids that a dynamic shard has seen but not yet given a row, with their admission counters.

    With `layer` it yields only the changed entries. Column shards hold equal copies, so only the first
    yields.
    """
    if shard.index is None or not len(waiting := shard.index.waiting) or shard.columns.start:
        return
    for rows, row_numbers in _chunk_row_numbers(
        shard.rows, layer.rows[shard][1] if layer else used_rows(waiting), 6, layer
    ):
        tensors = {
            "weight": waiting[row_numbers.to(waiting.device)].cpu(),
            "rows": row_numbers + shard.rows.start,
        }
        yield PieceData(f"waiting/{shard.table}", (rows, range(2)), tensors, layer.number if layer else 0)


def _chunk_row_numbers(
    row_range: range, row_numbers: Tensor, width: int, layer: Layer | None
) -> Iterator[tuple[range, Tensor]]:
    """Splits ascending `row_numbers`, counted from `row_range.start`, into chunks sized for rows of `width`
    elements. Yields `(range, chunk)` pairs whose ranges tile `row_range`.

    Without row numbers it yields one empty chunk, so that the base layer is covered, or nothing for a
    `layer`.
    """
    start = row_range.start
    for run in list(chunks(range(len(row_numbers)), width)) or ([] if layer else [range(0)]):
        stop = row_range.start + int(row_numbers[run.stop]) if run.stop < len(row_numbers) else row_range.stop
        yield range(start, stop), row_numbers[run.start : run.stop]
        start = stop
