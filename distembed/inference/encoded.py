"""A table on its way into inference form, a bounded chunk at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from distembed.tables import DataType, TableConfig
from distembed_kernels.packed import formats

FORMATS = {
    DataType.FP32: formats.FP32,
    DataType.FP16: formats.FP16,
    DataType.BF16: formats.BF16,
    DataType.NFP8: formats.FP8,
    DataType.INT8: formats.INT8,
    DataType.INT4: formats.INT4,
    DataType.INT2: formats.INT2,
}
CHUNK_ELEMENTS = 2**22

Chunk = tuple[Tensor, Tensor | None]  # codes and scales of whole rows, as `formats.encode` gives them
ReadRows = Callable[..., Tensor]  # (start, stop, part="weight") -> those rows, on the CPU


@dataclass(frozen=True)
class EncodedTable:
    config: TableConfig
    data_type: DataType
    kept: Tensor | None  # the ids that have a row, ascending, on the CPU; None if the table is not pruned
    hashed: bool
    chunks: Callable[[], Iterator[Chunk]]  # the kept rows, in order

    @property
    def rows(self) -> int:
        return self.config.num_embeddings if self.kept is None else len(self.kept)

    @property
    def size(self) -> int:
        """Bytes of codes."""
        return self.rows * formats.row_bytes(FORMATS[self.data_type], self.config.embedding_dim)

    def rows_before(self, id_: int) -> int:
        return id_ if self.kept is None else int(torch.searchsorted(self.kept, id_))


def spans(rows: int, width: int) -> Iterator[tuple[int, int]]:
    """The start and stop of each chunk."""
    step = max(CHUNK_ELEMENTS // width, 1)
    return ((start, min(start + step, rows)) for start in range(0, rows, step))


def encode_table(
    config: TableConfig, read: ReadRows, data_type: DataType, keep: Tensor | None, hashed: bool
) -> EncodedTable:
    def chunks() -> Iterator[Chunk]:
        for start, stop in spans(config.num_embeddings, config.embedding_dim):
            rows, ids = read(start, stop), torch.arange(start, stop, device="cpu")
            if keep is not None:
                rows, ids = rows[keep[start:stop]], ids[keep[start:stop]]
            codes, scales = formats.encode(rows, FORMATS[data_type])
            if codes.dtype != rows.dtype:
                # fp8 saturates, so only its input can show an infinity.
                witness = scales if scales is not None else rows if data_type is DataType.NFP8 else codes
                lost = ~witness.isfinite().all(1)
                if lost.any():
                    raise ValueError(
                        f"table {config.name!r}: row {int(ids[lost][0])} reaches "
                        f"{float(rows[lost][0].abs().max())}, expected values that {data_type} can hold"
                    )
            yield codes, scales

    return EncodedTable(config, data_type, None if keep is None else keep.nonzero()[:, 0], hashed, chunks)
