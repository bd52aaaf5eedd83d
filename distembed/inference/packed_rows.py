"""Reads a quantised table's rows by id, for `read_rows`, `iter_rows` and `top_k`."""

from collections.abc import Iterator

import torch
from torch import Tensor

from distembed.comm.ranks import Ranks
from distembed.inference.collection import QuantizedCollection
from distembed.inference.encoding import chunk_spans
from distembed.inference.gate import calling, checkpoint_of
from distembed.tables import TableConfig
from distembed_kernels.packed import packed_lookup


class PackedRows:
    """The counterpart of `TrainableRows` for a quantised table. Rows are decoded as a lookup would."""

    def __init__(self, collection: QuantizedCollection, config: TableConfig) -> None:
        """Gives access by id to the rows of the table `config` in a quantised collection."""
        self.config, self.device, self._collection = config, collection.device, collection
        self.packed = next(each for each in collection.lookups.packed_tables if config.name in each.tables)

    def read(self, ids: Tensor) -> Tensor:
        """Returns the rows of checked int64 CPU `ids`, as float32 on the collection's device."""
        if (kept := self._kept()) is None:
            return self._decode(ids, self.device)
        rows = torch.searchsorted(kept, ids)
        found = rows < len(kept)
        found[found.clone()] = kept[rows[found]] == ids[found]
        return self._decode(torch.where(found, rows, -1), self.device)

    def chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields all `(ids, rows)` in chunks, on the CPU.

        The caller may pause between chunks for any time, so this cannot block `apply_changes`. It raises
        `RuntimeError` after a change instead.
        """
        chunks, version = None, None
        while True:
            with calling(self._collection):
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
        """Returns the table's config as it is now, since a change may have grown the table."""
        return next(each for each in self._collection.configs if each.name == self.config.name)

    def shares(self) -> tuple[list[Iterator[tuple[Tensor, Tensor]]], Ranks]:
        """Returns the table's `(ids, rows)` chunks as a single round, and a world of one, as `search` takes
        them.
        """
        return [self._chunks(self.device)], Ranks(None, self.device)

    def _chunks(self, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields all `(ids, rows)` in chunks, on `device`."""
        kept = self._kept()
        count = self.config.num_embeddings if kept is None else len(kept)
        for start, stop in chunk_spans(count, self.config.embedding_dim):
            rows = torch.arange(start, stop, device="cpu")
            yield (rows if kept is None else kept[rows]).to(device), self._decode(rows, device)

    def _kept(self) -> Tensor | None:
        """Returns the id of each stored row, ascending, or None if row `i` is id `i`."""
        return None if self.packed.remap is None else self.packed.remap.kept(self.config.name)

    def _decode(self, rows: Tensor, device: torch.device) -> Tensor:
        """Returns stored rows as float32, by looking each up as a bag of its own. Row -1 gives zeros."""
        count, blocks = len(rows), []
        for columns, index, shards in self.packed.blocks_of(self.config.name):
            width, parts = len(columns), []
            segment = torch.tensor([[index, 0, count, 0, width, 0]], device="cpu")
            for shard in shards:
                bags = rows.to(shard.data.device), torch.arange(count + 1, device=shard.data.device), None
                block_table = torch.tensor(shard.block_table, device="cpu")
                found, _ = packed_lookup(shard.data, block_table, *bags, segment, count * width)
                parts.append(found.view(count, width).to(device))
            blocks.append(sum(parts[1:], parts[0]))
        return torch.cat(blocks, 1) if blocks[1:] else blocks[0]
