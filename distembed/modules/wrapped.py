"""Helpers for models that DDP, FSDP2, `torch.compile` or activation checkpointing has wrapped. A *box* is a
part of a tensor, given as a range for each axis.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from distembed._torch import WRAPPED_MODULES, local_rectangle
from distembed.comm.ranks import Ranks
from distembed.table.module import named_table_modules

_PARALLEL = nn.parallel.DistributedDataParallel | nn.DataParallel


def plain_names(model: nn.Module) -> Callable[[str], str]:
    """Returns a function that strips wrappers' names, such as DDP's `module`, from a key or module path."""

    def split_path(name: str) -> tuple[str, ...]:
        """Splits a dotted name into its parts, without those in `WRAPPED_MODULES`."""
        return tuple(step for step in name.split(".") if step and step not in WRAPPED_MODULES)

    modules = model.named_modules(remove_duplicate=False)
    inner = {(*split_path(path), "module") for path, module in modules if isinstance(module, _PARALLEL)}

    def plain(name: str) -> str:
        path = split_path(name)
        return ".".join(step for depth, step in enumerate(path, 1) if path[:depth] not in inner)

    return plain


def ranks_of(model: nn.Module) -> Ranks:
    """Returns the `Ranks` of the model's sharded tables, DDP or FSDP2, or else those of a single process."""
    for _, table_module in named_table_modules(model):
        return table_module.table.ranks
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            return Ranks(module.process_group, module.device)
    for value in model.state_dict().values():  # between steps, FSDP2 may leave the parameters gathered
        if is_dtensor(value):
            mesh = value.device_mesh
            return Ranks(mesh.get_group() if mesh.ndim == 1 else dist.group.WORLD, value.device)
    return Ranks(None, torch.device("cpu"))


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and loaded if any exists
    return module is not None and isinstance(value, module.DTensor)


def local_box(tensor: Any) -> tuple[Tensor, tuple[range, ...]]:
    """Returns this rank's part of a tensor or DTensor, and the box that it covers in the whole."""
    tensor = tensor.detach()
    if not is_dtensor(tensor):
        return tensor, tuple(map(range, tensor.shape))
    return tensor.to_local(), local_rectangle(tensor)


def laid_out_like(template: Any, read_box: Callable[[tuple[range, ...]], Tensor]) -> Tensor:
    """Returns `read_box(box)` for this rank's box of `template`, as a DTensor if `template` is one."""
    local, box = local_box(template)
    if not is_dtensor(template):
        return read_box(box)
    values = read_box(box).to(local.device).reshape(local.shape)
    return sys.modules["torch.distributed.tensor"].DTensor.from_local(
        values, template.device_mesh, template.placements, shape=template.shape, stride=template.stride()
    )
