"""Describes a model and its companions, and cuts this rank's share of them into blocks."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from distembed.checkpoint import tree
from distembed.checkpoint.companions import check_companions, identify, state_of
from distembed.checkpoint.contents import Contents
from distembed.checkpoint.files import Block
from distembed.checkpoint.manifest import Array
from distembed.engine.handle import TableHandle
from distembed.engine.table import Shard
from distembed.engine.transfer import chunks, read_shard, within
from distembed.errors import CheckpointError
from distembed.modules.wrapped import is_dtensor, local_box
from distembed.optim.optimizer import TableOptimizer
from distembed.optim.state import parts_of
from distembed_kernels.memory import allocate


class Snapshot:
    """It refers to the live tensors: `blocks` must be used up, or copied, before training goes on."""

    def __init__(self, contents: Contents, companions: Sequence[Any], extra: Any, rank: int) -> None:
        check_companions(companions, contents)
        self._rank = rank
        self._arrays: dict[str, Array] = {}
        self._tensors: dict[str, Tensor] = {}
        self._shards: dict[str, list[Shard]] = {}
        self._aliases: dict[object, str] = {}
        state = {t: parts_of(c) for c in companions if isinstance(c, TableOptimizer) for t in c.tables}
        for table, module in contents.tables.items():
            name, parts = f"tables/{table}", {"weight": 2, **state.get(table, {})}
            if isinstance(module, TableHandle):
                initial = module.table.initial
                self._shards[name] = [] if module.table.placement.replicated and rank else module.table.shards
            else:
                initial, self._tensors[name] = module.initial, module.weight
            self._arrays[name] = Array(*contents.describe(table), parts, initial)
        dense = {
            key: tree.encode(value, f"dense/{key}", self._store) for key, value in contents.dense.items()
        }
        states = []
        for number, each in enumerate(companions):
            encoded = tree.encode(state_of(each, contents), f"{type(each).__name__}-{number}", self._store)
            states.append({**identify(each, contents), "state": encoded})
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

    def blocks(self, copy: bool) -> Iterator[Block]:
        """On the CPU. Without `copy`, they may be views."""
        for name, tensor in self._tensors.items():
            yield from self._tensor_blocks(name, tensor, copy)
        for name, shards in self._shards.items():
            for shard in shards:
                yield from _shard_blocks(name, self._arrays[name], shard, copy)

    def _tensor_blocks(self, name: str, tensor: Any, copy: bool) -> Iterator[Block]:
        if is_dtensor(tensor):  # of each set of replicas, the first writes
            places = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
            if any(placement.is_replicate() and index for placement, index in places):
                return
        elif self._rank:
            return
        local, box = local_box(tensor)
        if not box:
            yield Block(name, box, {"weight": _on_host(local, copy)})
        elif all(box):
            for rows in chunks(box[0], math.prod(local.shape[1:])):
                yield Block(name, (rows, *box[1:]), {"weight": _on_host(local[within(rows, box[0])], copy)})


def _on_host(values: Tensor, copy: bool) -> Tensor:
    if values.is_cpu and not copy:
        return values
    return allocate(values.shape, values.dtype, torch.device("cpu")).copy_(values)


def _shard_blocks(name: str, array: Array, shard: Shard, copy: bool) -> Iterator[Block]:
    # Sized by the whole width, so that a reader can hold the same rows of every column shard at once.
    width = sum(array.shape[1] if axes == 2 else 1 for axes in array.parts.values())
    written = shard.storage.written()
    if written is None or len(written) == len(shard.rows):
        for rows in chunks(shard.rows, width):
            tensors = {part: _on_host(read_shard(shard, part, rows), copy) for part in array.parts}
            yield Block(name, (rows, shard.columns), tensors)
        return
    start = shard.rows.start
    for run in list(chunks(range(len(written)), width + 2)) or [range(0)]:
        some = written[run.start : run.stop]
        stop = shard.rows.start + int(written[run.stop]) if run.stop < len(written) else shard.rows.stop
        taken = shard.storage.take(some)
        tensors = {part: taken[part].cpu() for part in array.parts}
        tensors["rows"] = some.to(torch.int64) + shard.rows.start
        yield Block(name, (range(start, stop), shard.columns), tensors)
        start = stop
