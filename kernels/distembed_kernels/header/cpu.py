"""`write_header` in Numba. A *field* is (source, start, stop), and describes a number of the header."""

import numpy as np
import torch
from torch import Tensor

from distembed_kernels import segments
from distembed_kernels.cpu import simd
from distembed_kernels.cpu.launch import address_of
from distembed_kernels.header import BAD_IDS, BATCH_OFFSETS, CONSTANT, MALFORMED, SOURCE, START, STOP


@simd.jit
def _fill_header(
    fields: np.ndarray, faults: np.ndarray, vectors: tuple[int, int, int], out: np.ndarray
) -> None:
    """Fills `out` with each field's constant, error count, or difference of two offsets in `vectors`."""
    malformed = 0
    for word in range(segments.MALFORMED, len(faults)):
        malformed |= faults[word] != 0
    for word in range(len(fields)):
        source, start, stop = fields[word, SOURCE], fields[word, START], fields[word, STOP]
        if source == CONSTANT:
            out[word] = start
        elif source == BAD_IDS:
            out[word] = faults[segments.BAD_IDS]
        elif source == MALFORMED:
            out[word] = malformed
        else:
            vector = vectors[source - BATCH_OFFSETS]
            out[word] = simd.read(vector, stop, np.int64) - simd.read(vector, start, np.int64)


def write_header(fields: Tensor, faults: Tensor, *vectors: Tensor | None) -> Tensor:
    """Implements `write_header`: returns the id counts and error flags that a rank sends ahead of its ids."""
    out = np.empty(fields.numel() // 3, np.int64)
    _fill_header(fields.numpy().reshape(-1, 3), faults.numpy(), tuple(map(address_of, vectors)), out)
    return torch.from_numpy(out)
