from torch import Tensor

from distembed_kernels import check_batch
from distembed_kernels.header import BAD_IDS, BATCH_OFFSETS, MALFORMED


def write_header(words: Tensor, faults: Tensor, *vectors: Tensor | None) -> Tensor:
    source, start, stop = words.T
    out = start.clone()
    out[source == BAD_IDS] = faults[check_batch.BAD_IDS]
    out[source == MALFORMED] = faults[check_batch.MALFORMED :].any().long()
    for number, vector in enumerate(vectors, BATCH_OFFSETS):
        if vector is not None:
            mine = source == number
            out[mine] = vector[stop[mine]] - vector[start[mine]]
    return out
