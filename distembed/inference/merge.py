"""Brings together pooled rows that lie on several devices of one process."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from distembed_kernels.registry import define

Device = torch.device | str | int


def _allocate(parts: Sequence[Tensor], uncat_size: int, target: torch.device, cat_dim: int) -> Tensor:
    """The merge's meta function. Every device starts here, so all check alike; sizes may be symbolic."""
    torch._check(cat_dim in (0, 1), lambda: f"cat_dim is {cat_dim}, expected 0 or 1")
    dtype, total = parts[0].dtype, 0
    for index, part in enumerate(parts):

        def refusal(index: int = index, part: Tensor = part) -> str:
            return (
                f"input {index} is {part.dtype} of shape {tuple(part.shape)}, "
                f"expected a {dtype} matrix with size {uncat_size} in dimension {1 - cat_dim}"
            )

        torch._check(part.dim() == 2 and part.dtype == dtype, refusal)
        torch._check(part.shape[1 - cat_dim] == uncat_size, refusal)
        total += part.shape[cat_dim]
    return torch.empty((uncat_size, total) if cat_dim else (total, uncat_size), dtype=dtype, device=target)


@define(
    "merge_pooled_embeddings(Tensor[] pooled_embeddings, SymInt uncat_dim_size, Device target_device,"
    " int cat_dim) -> Tensor",
    _allocate,
)
def _merge(parts: Sequence[Tensor], uncat_size: int, target: torch.device, cat_dim: int) -> Tensor:
    out = _allocate(parts, uncat_size, target, cat_dim)
    return torch.cat(all_to_one_device(parts, out.device), cat_dim, out=out)


def _remember_parts(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    parts, _, _, ctx.cat_dim = inputs
    ctx.sizes, ctx.devices = [part.shape[ctx.cat_dim] for part in parts], [part.device for part in parts]


def _split_gradient(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    parts = gradient.split(ctx.sizes, ctx.cat_dim)
    return [part.to(device) for part, device in zip(parts, ctx.devices, strict=True)], None, None, None


torch.library.register_autograd(_merge, _split_gradient, setup_context=_remember_parts)


def merge_pooled_embeddings(
    pooled_embeddings: Sequence[Tensor], uncat_dim_size: int, target_device: Device, cat_dim: int = 1
) -> Tensor:
    """Concatenates matrices from any devices on `target_device`. Each has size `uncat_dim_size` in the
    dimension that is not `cat_dim`."""
    torch._check(len(pooled_embeddings) > 0, lambda: "there is nothing to merge, expected at least one input")
    return _merge(list(pooled_embeddings), uncat_dim_size, torch.device(target_device), cat_dim)


def all_to_one_device(input_tensors: Sequence[Tensor], target_device: Device) -> list[Tensor]:
    """The tensors on `target_device`; those already there are not copied."""
    return [tensor.to(target_device) for tensor in input_tensors]


def sum_reduce_to_one(input_tensors: Sequence[Tensor], target_device: Device) -> Tensor:
    """The sum, in order, of equal-shaped tensors from any devices, as a new tensor on `target_device`."""
    torch._check(len(input_tensors) > 0, lambda: "there is nothing to sum, expected at least one input")
    first = input_tensors[0]
    for tensor in input_tensors[1:]:
        if tensor.shape != first.shape or tensor.dtype != first.dtype:
            raise RuntimeError(
                f"the inputs include {first.dtype} {tuple(first.shape)} and {tensor.dtype} "
                f"{tuple(tensor.shape)}, expected one shape and dtype"
            )
    total, *others = all_to_one_device(input_tensors, target_device)
    if not others:
        return total.clone()
    total = total + others[0]
    for tensor in others[1:]:
        total += tensor
    return total


@define(
    "permute_pooled_embs(Tensor pooled_embs, Tensor offset_dim_list, Tensor permute_list,"
    " Tensor inv_offset_dim_list, Tensor inv_permute_list) -> Tensor",
    lambda pooled, *lists: pooled.new_empty(pooled.shape),
)
def _permute(pooled: Tensor, offsets: Tensor, order: Tensor, new_offsets: Tensor, inverse: Tensor) -> Tensor:
    bounds, blocks = offsets.tolist(), order.tolist()
    widths = [stop - start for start, stop in pairwise(bounds)]
    if pooled.dim() != 2 or bounds[:1] != [0] or bounds[-1] != pooled.shape[1] or min(widths, default=-1) < 0:
        raise RuntimeError(
            f"offset_dim_list is {bounds} for shape {tuple(pooled.shape)}, "
            "expected offsets that rise from 0 to a matrix's width"
        )
    if sorted(blocks) != list(range(len(widths))):
        raise RuntimeError(f"permute_list is {blocks}, expected a permutation of {len(widths)} blocks")
    expected = [0, *accumulate(widths[block] for block in blocks)], order.argsort().tolist()
    if (found := (new_offsets.tolist(), inverse.tolist())) != expected:
        raise RuntimeError(f"inv_offset_dim_list and inv_permute_list are {found}, expected {expected}")
    parts = pooled.split(widths, 1)
    return torch.cat([parts[block] for block in blocks], 1)


def _remember_inverse(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    _, offsets, order, new_offsets, inverse = inputs
    ctx.save_for_backward(new_offsets, inverse, offsets, order)


def _permute_gradient(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    return _permute(gradient, *ctx.saved_tensors), None, None, None, None


torch.library.register_autograd(_permute, _permute_gradient, setup_context=_remember_inverse)


def permute_pooled_embs(
    pooled_embs: Tensor,
    offset_dim_list: Tensor,
    permute_list: Tensor,
    inv_offset_dim_list: Tensor,
    inv_permute_list: Tensor,
) -> Tensor:
    """Reorders column blocks: output block `i` is input block `permute_list[i]`. The two offset lists are the
    prefix sums of the input's and the output's widths."""
    return _permute(pooled_embs, offset_dim_list, permute_list, inv_offset_dim_list, inv_permute_list)
