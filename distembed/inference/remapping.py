"""The maps from ids to the rows of pruned tables."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from distembed.inference.encoded import EncodedTable
from distembed_kernels.memory import allocate
from distembed_kernels.remap import hashing, remap_array, remap_hash

_SLOTS_PER_ROW = 2


class Remap(nn.Module):
    """An array costs an entry for every id; a hash table costs four for every kept row."""

    maps: Tensor

    def __init__(self, tables: Sequence[EncodedTable], device: torch.device) -> None:
        super().__init__()
        self.hashed = tables[0].hashed
        self.spans, end = {}, 0  # by table: the `START`, `SIZE` and `LIMIT` of its runs
        for table in tables:
            ids = table.config.num_embeddings
            size = max(_SLOTS_PER_ROW * table.rows, 1) if self.hashed else ids
            self.spans[table.config.name] = [end, size, ids]
            end += size
        largest = max(table.config.num_embeddings if self.hashed else table.rows for table in tables)
        dtype = torch.int32 if largest <= 2**31 else torch.int64
        maps = allocate((end, 2) if self.hashed else (end,), dtype, torch.device("cpu")).fill_(-1)
        for table, (start, size, _) in zip(tables, self.spans.values(), strict=True):
            assert table.kept is not None
            entries, rows = maps[start : start + size], torch.arange(table.rows, dtype=dtype, device="cpu")
            if self.hashed:
                hashing.insert(entries, table.kept, rows)
            else:
                entries[table.kept] = rows
        self.register_buffer("maps", maps.to(device))

    def kept(self, table: str) -> Tensor:
        """The ids that have a row, ascending, on the CPU."""
        start, size, _ = self.spans[table]
        entries = self.maps[start : start + size].cpu()
        if self.hashed:
            return entries[entries[:, 1] >= 0, 0].long().sort().values
        return (entries >= 0).nonzero()[:, 0]

    def forward(self, ids: Tensor, offsets: Tensor, runs: Tensor) -> tuple[Tensor, Tensor]:
        return (remap_hash if self.hashed else remap_array)(ids, offsets, self.maps, runs)
