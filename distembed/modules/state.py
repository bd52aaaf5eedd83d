"""Whole tables in and out of a model, sharded or not."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from distembed.engine.handle import TableHandle
from distembed.errors import CheckpointError


def read_rows(collection: Any, table: str, start: int, stop: int) -> Tensor:
    """Whole rows, on the CPU of every rank. A collective if the collection is sharded."""
    module = collection.tables[table]
    if isinstance(module, TableHandle):
        return module.table.read(start, stop)
    return module.weight[start:stop].detach().cpu()


def _handles(model: nn.Module) -> dict[str, TableHandle]:
    modules = model.named_modules(remove_duplicate=False)
    return {f"{path}.weight": module for path, module in modules if isinstance(module, TableHandle)}


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """What the unsharded model's `state_dict()` would hold, as CPU tensors on every rank."""
    model = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
    handles, state = _handles(model), {}
    for key, value in model.state_dict().items():
        if key in handles:
            table = handles[key].table
            state[key] = torch.cat([table.read(*chunk) for chunk in table.chunks()])
        else:
            value = value.full_tensor() if hasattr(value, "full_tensor") else value
            state[key] = value.to("cpu", copy=True) if isinstance(value, Tensor) else value
    return state


def load_full_state_dict(model: nn.Module, state: Mapping[str, Any]) -> None:
    """The inverse of `full_state_dict`."""
    model = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
    handles = _handles(model)
    for key, handle in handles.items():
        if key not in state or state[key].shape != (handle.num_embeddings, handle.embedding_dim):
            raise CheckpointError(f"{key} is missing or has the wrong shape")
    model.load_state_dict({**state, **{key: handle.weight for key, handle in handles.items()}})
    for key, handle in handles.items():
        handle.table.write(0, state[key].detach())
