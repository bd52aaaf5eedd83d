"""FBGEMM's metadata for variable batches (VBE), whose sizes differ by feature and by rank."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from distembed_kernels.memory import upload
from distembed_kernels.segments import prefix_sum

_SAMPLE_BITS = 26


class VBEMetadata:
    """Says where each bag's pooled row lies in the flat output of a variable batch.

    Input bags are ordered by feature, rank and sample. The output is ordered by rank, feature, sample and
    column, so each rank's share is contiguous. The tensors have FBGEMM's names, and are made on first use.

    Attributes:
        output_size: The number of elements in the output.
    """

    def __init__(self, sizes: np.ndarray, widths: np.ndarray, device: torch.device) -> None:
        self._sizes, self._widths, self._device = sizes, widths, device
        self.output_edges = prefix_sum(sizes.T * widths)  # [ranks * features + 1], on the host
        self.output_size = int(self.output_edges[-1])

    @property
    def max_B(self) -> int:
        """The most bags that a feature has over all ranks."""
        return int(self._sizes.sum(1).max(initial=0))

    @property
    def max_B_feature_rank(self) -> int:
        """The most bags that a feature has on one rank."""
        return int(self._sizes.max(initial=0))

    @cached_property
    def B_offsets(self) -> Tensor:
        """Int32 `[features + 1]`: each feature's first bag."""
        return self._int32(prefix_sum(self._sizes.sum(1)))

    @cached_property
    def B_offsets_rank_per_feature(self) -> Tensor:
        """Int32 `[features, ranks + 1]`: each rank's first bag within each feature."""
        return self._int32(np.pad(self._sizes.cumsum(1), ((0, 0), (1, 0))))

    @cached_property
    def output_offsets_feature_rank(self) -> Tensor:
        """Int64 `[ranks × features + 1]`: where each rank's rows of each feature start in the output."""
        return upload(self.output_edges, self._device)

    @cached_property
    def row_output_offsets(self) -> Tensor:
        """Int64 `[bags]`: where each bag's row starts in the output."""
        counts = self._sizes.ravel()
        starts = self.output_edges[:-1].reshape(self._sizes.T.shape).T.ravel()
        widths = self._widths.repeat(self._sizes.sum(1))
        return upload(starts.repeat(counts) + _positions(counts) * widths, self._device)

    @cached_property
    def b_t_map(self) -> Tensor:
        """Int32 `[bags]`: each bag's feature in the top 6 bits, and its sample in the other 26."""
        counts = self._sizes.sum(1)
        if self.max_B > 2**_SAMPLE_BITS or len(counts) > 2 ** (32 - _SAMPLE_BITS):
            raise OverflowError(f"b_t_map holds at most 64 features of 2**{_SAMPLE_BITS} samples")
        packed = np.arange(len(counts)).repeat(counts) << _SAMPLE_BITS | _positions(counts)
        return upload(packed, self._device).int()

    def _int32(self, values: np.ndarray) -> Tensor:
        """Returns the values as int32 on the device, or raises `OverflowError` if they do not fit."""
        if values.max(initial=0) >= 2**31:
            raise OverflowError(f"{values.max()} bags do not fit int32 offsets")
        return upload(values, self._device).int()


def _positions(counts: np.ndarray) -> np.ndarray:
    """Returns `0, 1, ..., count - 1` for each of the counts, end to end."""
    return np.arange(counts.sum()) - prefix_sum(counts)[:-1].repeat(counts)


def generate_vbe_metadata(
    batch_size_per_feature_per_rank: Sequence[Sequence[int]] | np.ndarray | Tensor,
    feature_dims: Sequence[int] | np.ndarray | Tensor,
    device: torch.device | str | None = None,
) -> VBEMetadata:
    """Works out where the pooled rows of a variable batch lie in an exchange between ranks.

    Args:
        batch_size_per_feature_per_rank: `[features, ranks]` numbers of bags.
        feature_dims: `[features]` widths.
        device: The device of the result's tensors. The default is the CPU.

    Returns:
        The metadata, with FBGEMM's attribute names.

    Raises:
        ValueError: The sizes are ragged, negative or not integers, or do not fit `feature_dims`.

    Example:
        >>> de.ops.generate_vbe_metadata([[1, 2], [2, 0]], [4, 8]).row_output_offsets
        tensor([ 0, 20, 24,  4, 12])
    """
    expected = "expected one list of batch sizes per feature, with one size per rank"
    try:
        sizes, widths = (
            np.asarray(value.cpu() if isinstance(value, Tensor) else value)
            for value in (batch_size_per_feature_per_rank, feature_dims)
        )
    except ValueError:
        raise ValueError(f"batch sizes are ragged, {expected}") from None
    if sizes.ndim != 2 or widths.shape != sizes.shape[:1]:
        raise ValueError(f"batch sizes of shape {sizes.shape} for {widths.size} features, {expected}")
    if any(value.size and (value.dtype.kind not in "iu" or value.min() < 0) for value in (sizes, widths)):
        raise ValueError("batch sizes and feature dims must be integers, and not negative")
    return VBEMetadata(sizes.astype(np.int64), widths.astype(np.int64), torch.device(device or "cpu"))
