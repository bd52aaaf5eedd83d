"""FBGEMM's ops for bringing together pooled rows that lie on several devices of one process."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from distembed_kernels.registry import define

Device = torch.device | str | int


def _allocate_merged(
    matrices: Sequence[Tensor], uncat_size: int, target: torch.device, cat_dim: int
) -> Tensor:
    """Checks the matrices' dtypes and shapes, and allocates the result. It is also the op's fake kernel."""
    torch._check(cat_dim in (0, 1), lambda: f"cat_dim is {cat_dim}, expected 0 or 1")
    dtype, total = matrices[0].dtype, 0
    for index, matrix in enumerate(matrices):

        def error_message(index: int = index, matrix: Tensor = matrix) -> str:
            return (
                f"input {index} is {matrix.dtype} of shape {tuple(matrix.shape)}, "
                f"expected a {dtype} matrix with size {uncat_size} in dimension {1 - cat_dim}"
            )

        torch._check(matrix.dim() == 2 and matrix.dtype == dtype, error_message)
        torch._check(matrix.shape[1 - cat_dim] == uncat_size, error_message)
        total += matrix.shape[cat_dim]
    return torch.empty((uncat_size, total) if cat_dim else (total, uncat_size), dtype=dtype, device=target)


@define(
    "merge_pooled_embeddings(Tensor[] pooled_embeddings, SymInt uncat_dim_size, Device target_device,"
    " int cat_dim) -> Tensor",
    _allocate_merged,
)
def _merge(matrices: Sequence[Tensor], uncat_size: int, target: torch.device, cat_dim: int) -> Tensor:
    """The op behind `merge_pooled_embeddings`."""
    out = _allocate_merged(matrices, uncat_size, target, cat_dim)
    return torch.cat(all_to_one_device(matrices, out.device), cat_dim, out=out)


def _merge_setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Saves each input matrix's size and device for backward."""
    matrices, _, _, ctx.cat_dim = inputs
    ctx.sizes, ctx.devices = (
        [matrix.shape[ctx.cat_dim] for matrix in matrices],
        [matrix.device for matrix in matrices],
    )


def _merge_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    """Splits the gradient by input matrix, and moves each piece to that matrix's device."""
    matrices = gradient.split(ctx.sizes, ctx.cat_dim)
    return [matrix.to(device) for matrix, device in zip(matrices, ctx.devices, strict=True)], None, None, None


torch.library.register_autograd(_merge, _merge_backward, setup_context=_merge_setup_context)


def merge_pooled_embeddings(
    pooled_embeddings: Sequence[Tensor], uncat_dim_size: int, target_device: Device, cat_dim: int = 1
) -> Tensor:
    """Concatenates matrices from any devices on one device. It has a gradient.

    Args:
        pooled_embeddings: Matrices of one dtype.
        uncat_dim_size: Their common size in the dimension that is not `cat_dim`.
        target_device: The device of the result.
        cat_dim: 1 to join columns, or 0 to join rows.

    Returns:
        `[uncat_dim_size, Σ widths]`, or with `cat_dim=0` `[Σ rows, uncat_dim_size]`.

    Raises:
        RuntimeError: There is no input, or one has another dtype or size.

    Example:
        >>> de.ops.merge_pooled_embeddings([torch.ones(2, 3), torch.ones(2, 1)], 2, "cpu").shape
        torch.Size([2, 4])
    """
    torch._check(len(pooled_embeddings) > 0, lambda: "there is nothing to merge, expected at least one input")
    return _merge(list(pooled_embeddings), uncat_dim_size, torch.device(target_device), cat_dim)


def all_to_one_device(input_tensors: Sequence[Tensor], target_device: Device) -> list[Tensor]:
    """Moves tensors to one device.

    Args:
        input_tensors: Tensors on any devices.
        target_device: The device of the results.

    Returns:
        The tensors, in order. Those that are already there are not copied.

    Example:
        >>> de.ops.all_to_one_device([torch.ones(2)], "cpu")
        [tensor([1., 1.])]
    """
    return [tensor.to(target_device) for tensor in input_tensors]


def sum_reduce_to_one(input_tensors: Sequence[Tensor], target_device: Device) -> Tensor:
    """Sums tensors from any devices, in order, and leaves them intact.

    Args:
        input_tensors: Tensors of one shape and dtype.
        target_device: The device of the result.

    Returns:
        The sum, as a new tensor.

    Raises:
        RuntimeError: There is no input, or their shapes or dtypes differ.

    Example:
        >>> de.ops.sum_reduce_to_one([torch.ones(2), torch.ones(2)], "cpu")
        tensor([2., 2.])
    """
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
    """The op behind `permute_pooled_embs`."""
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
    matrices = pooled.split(widths, 1)
    return torch.cat([matrices[block] for block in blocks], 1)


def _permute_setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    """Saves the inverse permutation for backward."""
    _, offsets, order, new_offsets, inverse = inputs
    ctx.save_for_backward(new_offsets, inverse, offsets, order)


def _permute_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    """Applies the inverse permutation to the gradient."""
    return _permute(gradient, *ctx.saved_tensors), None, None, None, None


torch.library.register_autograd(_permute, _permute_backward, setup_context=_permute_setup_context)


def permute_pooled_embs(
    pooled_embs: Tensor,
    offset_dim_list: Tensor,
    permute_list: Tensor,
    inv_offset_dim_list: Tensor,
    inv_permute_list: Tensor,
) -> Tensor:
    """Reorders the column blocks of a matrix. It has a gradient. Keep the four lists on the CPU.

    Args:
        pooled_embs: `[batch, Σ widths]`.
        offset_dim_list: `[blocks + 1]`, the prefix sums of the input's widths.
        permute_list: `[blocks]`. Output block `i` is input block `permute_list[i]`.
        inv_offset_dim_list: `[blocks + 1]`, the prefix sums of the output's widths.
        inv_permute_list: `[blocks]`, the inverse permutation.

    Returns:
        `[batch, Σ widths]`.

    Raises:
        RuntimeError: The lists do not fit the matrix or each other.

    Example:
        >>> lists = map(torch.tensor, ([0, 1, 3], [1, 0], [0, 2, 3], [1, 0]))
        >>> de.ops.permute_pooled_embs(torch.tensor([[1.0, 2.0, 3.0]]), *lists)
        tensor([[2., 3., 1.]])
    """
    return _permute(pooled_embs, offset_dim_list, permute_list, inv_offset_dim_list, inv_permute_list)
