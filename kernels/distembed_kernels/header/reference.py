"""`write_header` in torch. A *field* is (source, start, stop), and describes a number of the header."""

from torch import Tensor

from distembed_kernels import segments
from distembed_kernels.header import BAD_IDS, BATCH_OFFSETS, MALFORMED


def write_header(fields: Tensor, faults: Tensor, *vectors: Tensor | None) -> Tensor:
    """Implements `write_header`: returns the id counts and error flags that a rank sends ahead of its ids."""
    source, start, stop = fields.view(-1, 3).T
    out = start.clone()
    out[source == BAD_IDS] = faults[segments.BAD_IDS]
    out[source == MALFORMED] = faults[segments.MALFORMED :].any().long()
    for number, vector in enumerate(vectors, BATCH_OFFSETS):
        if vector is not None:
            mask = source == number
            out[mask] = vector[stop[mask]] - vector[start[mask]]
    return out
