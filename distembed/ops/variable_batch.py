"""Where each bag's pooled row goes when batch sizes differ by feature and by rank."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from distembed_kernels.memory import upload
from distembed_kernels.segments import prefix_sum

_SAMPLE_BITS = 26


class VBEMetadata:
    """Input bags are ordered feature, rank, sample. The flat output is ordered rank, feature, sample, column,
    so each rank's share is contiguous. Tensors have FBGEMM's names and are made on first use."""

    def __init__(self, sizes: np.ndarray, widths: np.ndarray, device: torch.device) -> None:
        self._sizes, self._widths, self._device = sizes, widths, device
        self.output_edges = prefix_sum(sizes.T * widths)  # [ranks * features + 1], on the host
        self.output_size = int(self.output_edges[-1])

    @property
    def max_B(self) -> int:
        return int(self._sizes.sum(1).max(initial=0))

    @property
    def max_B_feature_rank(self) -> int:
        return int(self._sizes.max(initial=0))

    @cached_property
    def B_offsets(self) -> Tensor:  # [features + 1]
        return self._int32(prefix_sum(self._sizes.sum(1)))

    @cached_property
    def B_offsets_rank_per_feature(self) -> Tensor:  # [features, ranks + 1]
        return self._int32(np.pad(self._sizes.cumsum(1), ((0, 0), (1, 0))))

    @cached_property
    def output_offsets_feature_rank(self) -> Tensor:  # [ranks * features + 1]
        return upload(self.output_edges, self._device)

    @cached_property
    def row_output_offsets(self) -> Tensor:  # [bags]
        counts = self._sizes.ravel()
        starts = self.output_edges[:-1].reshape(self._sizes.T.shape).T.ravel()
        widths = self._widths.repeat(self._sizes.sum(1))
        return upload(starts.repeat(counts) + _positions(counts) * widths, self._device)

    @cached_property
    def b_t_map(self) -> Tensor:  # [bags]: the feature above the sample's 26 bits, as the bits of a uint32
        counts = self._sizes.sum(1)
        if self.max_B > 2**_SAMPLE_BITS or len(counts) > 2 ** (32 - _SAMPLE_BITS):
            raise OverflowError(f"b_t_map holds at most 64 features of 2**{_SAMPLE_BITS} samples")
        packed = np.arange(len(counts)).repeat(counts) << _SAMPLE_BITS | _positions(counts)
        return upload(packed, self._device).int()

    def _int32(self, values: np.ndarray) -> Tensor:
        if values.max(initial=0) >= 2**31:
            raise OverflowError(f"{values.max()} bags do not fit int32 offsets")
        return upload(values, self._device).int()


def _positions(counts: np.ndarray) -> np.ndarray:
    return np.arange(counts.sum()) - prefix_sum(counts)[:-1].repeat(counts)


def generate_vbe_metadata(
    batch_size_per_feature_per_rank: Sequence[Sequence[int]] | np.ndarray | Tensor,
    feature_dims: Sequence[int] | np.ndarray | Tensor,
    device: torch.device | str | None = None,
) -> VBEMetadata:
    """Where the pooled rows of a variable batch lie in an exchange between ranks."""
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
