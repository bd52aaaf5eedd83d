from torch import Tensor

from distembed_kernels import fault_words
from distembed_kernels.header import BAD_IDS, BATCH_OFFSETS, MALFORMED


def write_header(words: Tensor, faults: Tensor, *vectors: Tensor | None) -> Tensor:
    source, start, stop = words.view(-1, 3).T
    out = start.clone()
    out[source == BAD_IDS] = faults[fault_words.BAD_IDS]
    out[source == MALFORMED] = faults[fault_words.MALFORMED :].any().long()
    for number, vector in enumerate(vectors, BATCH_OFFSETS):
        if vector is not None:
            mine = source == number
            out[mine] = vector[stop[mine]] - vector[start[mine]]
    return out
