"""The ops of `header` in plain torch."""

from torch import Tensor

from distembed_kernels import segments
from distembed_kernels.header import BAD_IDS, BATCH_OFFSETS, MALFORMED


def write_header(words: Tensor, faults: Tensor, *vectors: Tensor | None) -> Tensor:
    """Implements `write_header` in torch: returns the counts and faults sent ahead of the ids."""
    source, start, stop = words.view(-1, 3).T
    out = start.clone()
    out[source == BAD_IDS] = faults[segments.BAD_IDS]
    out[source == MALFORMED] = faults[segments.MALFORMED :].any().long()
    for number, vector in enumerate(vectors, BATCH_OFFSETS):
        if vector is not None:
            mask = source == number
            out[mask] = vector[stop[mask]] - vector[start[mask]]
    return out
