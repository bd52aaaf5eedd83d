"""Reads a quantised table's rows by id, for `read_rows`, `iter_rows` and `top_k`."""

from collections.abc import Iterator

import torch
from torch import Tensor

from distembed.comm.ranks import Ranks
from distembed.inference.collection import QuantizedCollection
from distembed.inference.encoding import chunk_spans
from distembed.inference.gate import checkpoint_of, read_lock
from distembed.tables import TableConfig
from distembed_kernels.packed import packed_lookup


class PackedRows:
    """Reads and dequantises the rows of one quantised table. It is the counterpart of `TrainableRows`."""

    def __init__(self, collection: QuantizedCollection, config: TableConfig) -> None:
        self.config, self.device, self._collection = config, collection.device, collection
        self.packed = next(each for each in collection.lookups.packed_tables if config.name in each.tables)

    def read(self, ids: Tensor) -> Tensor:
        """Returns float32 `[ids, width]` on the collection's device. An id with no stored row gives zeros.

        `ids` are int64 on the CPU, and the caller has checked their range.
        """
        if (kept := self._stored_ids()) is None:
            return self._decode(ids, self.device)
        rows = torch.searchsorted(kept, ids)
        found = rows < len(kept)
        found[found.clone()] = kept[rows[found]] == ids[found]
        return self._decode(torch.where(found, rows, -1), self.device)

    def chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields all `(ids, rows)` in chunks, on the CPU.

        The caller may pause between chunks for any time, so no lock is held meanwhile. Raises `RuntimeError`
        if `apply_changes` has run since the first chunk.
        """
        chunks, version = None, None
        while True:
            with read_lock(self._collection):
                if chunks is None:
                    version = checkpoint_of(self._collection)
                    chunks = PackedRows(self._collection, self._current_config())._chunks(torch.device("cpu"))
                elif checkpoint_of(self._collection) != version:
                    raise RuntimeError(f"table {self.config.name!r} changed during iter_rows; start again")
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield chunk

    def _current_config(self) -> TableConfig:
        """Returns the table's config as it is now, since `apply_changes` may have grown the table."""
        return next(each for each in self._collection.configs if each.name == self.config.name)

    def split_among_ranks(self) -> tuple[list[Iterator[tuple[Tensor, Tensor]]], Ranks]:
        """Returns the `rounds` and `ranks` arguments of `search`: all chunks in one round, on one rank."""
        return [self._chunks(self.device)], Ranks(None, self.device)

    def _chunks(self, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields all `(ids, rows)` in chunks, on `device`."""
        kept = self._stored_ids()
        count = self.config.num_embeddings if kept is None else len(kept)
        for start, stop in chunk_spans(count, self.config.embedding_dim):
            rows = torch.arange(start, stop, device="cpu")
            yield (rows if kept is None else kept[rows]).to(device), self._decode(rows, device)

    def _stored_ids(self) -> Tensor | None:
        """Returns the id of each stored row, ascending, or None if row `i` is id `i`."""
        return None if self.packed.remap is None else self.packed.remap.stored_ids(self.config.name)

    def _decode(self, rows: Tensor, device: torch.device) -> Tensor:
        """Dequantises the stored rows with these numbers to float32 `[rows, width]`. Row -1 gives zeros."""
        num_rows, blocks = len(rows), []
        for columns, index, shards in self.packed.blocks_of(self.config.name):
            width, by_shard = len(columns), []
            segment = torch.tensor([[index, 0, num_rows, 0, width, 0]], device="cpu")
            for shard in shards:
                bags = rows.to(shard.data.device), torch.arange(num_rows + 1, device=shard.data.device), None
                block_table = torch.tensor(shard.block_table, device="cpu")
                found, _ = packed_lookup(shard.data, block_table, *bags, segment, num_rows * width)
                by_shard.append(found.view(num_rows, width).to(device))
            blocks.append(sum(by_shard[1:], by_shard[0]))
        return torch.cat(blocks, 1) if blocks[1:] else blocks[0]
