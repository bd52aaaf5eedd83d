"""`write_header` in Numba."""

import numpy as np
import torch
from torch import Tensor

from distembed_kernels import segments
from distembed_kernels.cpu import simd
from distembed_kernels.cpu.launch import address_of
from distembed_kernels.header import BAD_IDS, BATCH_OFFSETS, CONSTANT, MALFORMED, SOURCE, START, STOP


@simd.jit
def _write(words: np.ndarray, faults: np.ndarray, vectors: tuple[int, int, int], out: np.ndarray) -> None:
    """Fills the header `out`: each word is a constant, a fault count or a difference of two offsets."""
    malformed = 0
    for word in range(segments.MALFORMED, len(faults)):
        malformed |= faults[word] != 0
    for word in range(len(words)):
        source, start, stop = words[word, SOURCE], words[word, START], words[word, STOP]
        if source == CONSTANT:
            out[word] = start
        elif source == BAD_IDS:
            out[word] = faults[segments.BAD_IDS]
        elif source == MALFORMED:
            out[word] = malformed
        else:
            vector = vectors[source - BATCH_OFFSETS]
            out[word] = simd.read(vector, stop, np.int64) - simd.read(vector, start, np.int64)


def write_header(words: Tensor, faults: Tensor, *vectors: Tensor | None) -> Tensor:
    """Implements `write_header` on the CPU: returns the counts and faults sent ahead of the ids."""
    out = np.empty(words.numel() // 3, np.int64)
    _write(words.numpy().reshape(-1, 3), faults.numpy(), tuple(map(address_of, vectors)), out)
    return torch.from_numpy(out)
