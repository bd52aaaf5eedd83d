"""Stores quantised tables in byte buffers, on one device or several. A table's *stored rows* are those left
after pruning, or those that a dynamic table's ids occupy, and a *remap* takes ids to them. A *block* is a
range of a table's columns. A `PackedShard` is one device's buffer, with a range of rows of several blocks.

A `PackedTables` holds tables that are all pruned, all dynamic, or all whole; the first two kinds share one
remap. Blocks whose row ranges lie on the same devices form a *group*. All shards of a group see the same ids,
each in one kernel call, and the sum of their outputs is the group's result.

Stored pickles name the classes here and their attributes.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from distembed.errors import CheckpointError
from distembed.inference.encoding import FORMATS, Chunk, EncodedTable, chunk_spans
from distembed.planning import Grid
from distembed_kernels.memory import allocate
from distembed_kernels.packed import (
    FIRST_ROW,
    FORMAT,
    PADDING,
    ROWS,
    WIDTH,
    formats,
    table_byte_offsets,
    table_views,
)
from distembed_kernels.remap import hashing, remap_array, remap_hash

_VERSION = 1  # of the buffer's layout
_SLOTS_PER_ROW = 2


class ColumnBlock(NamedTuple):
    """A range of one table's columns."""

    table: str
    columns: range


class PackedShard(nn.Module):
    """One device's byte buffer, `data`, with one range of rows from each column block of a group.

    `block_table` has a descriptor of each block for the kernel `packed_lookup`.
    """

    data: Tensor

    def __init__(self, blocks: Sequence[tuple[EncodedTable, range, range]], device: torch.device) -> None:
        """Allocates a zeroed buffer for `blocks`, each a `(table, row range, column range)`."""
        super().__init__()
        self.block_table, end = [], 0
        for table, rows, columns in blocks:
            form = FORMATS[table.data_type]
            codes, scales, end = table_byte_offsets(form, len(rows), len(columns), end)
            limit = table.num_rows if table.kept is None else 0  # otherwise the remap checks the ids
            self.block_table.append([form, len(columns), rows.start, len(rows), limit, codes, scales])
        self.register_buffer("data", allocate((end + PADDING,), torch.uint8, device).zero_())
        # Other formats or tables may fill as many bytes, so the padding ends with a digest of the layout.
        layout = [
            _VERSION,
            self.block_table,
            [(table.config.name, columns.start) for table, _, columns in blocks],
        ]
        if blocks[0][0].config.dynamic:
            layout.append("dynamic")
        self._digest = list(hashlib.sha256(json.dumps(layout).encode()).digest())
        self.data[-len(self._digest) :] = torch.tensor(self._digest, dtype=torch.uint8, device="cpu")

    def why_not_loadable(self, data: Tensor) -> str | None:
        """Returns why `data` cannot be loaded into this buffer, or None if it can."""
        same_size = data.dtype == torch.uint8 and data.shape == self.data.shape
        if same_size and (data.is_meta or data[-len(self._digest) :].tolist() == self._digest):
            return None
        return "holds other tables, formats, numbers of kept rows or cuts"

    def write(self, block_index: int, first_row: int, codes: Tensor, scales: Tensor | None) -> None:
        """Stores consecutive quantised rows, from stored row `first_row` on, skipping other shards' rows."""
        block = self.block_table[block_index]
        start, stop = (
            max(first_row, block[FIRST_ROW]),
            min(first_row + len(codes), block[FIRST_ROW] + block[ROWS]),
        )
        if start >= stop:
            return
        source = slice(start - first_row, stop - first_row)
        target = slice(start - block[FIRST_ROW], stop - block[FIRST_ROW])
        stored, stored_scales = table_views(self.data, block)
        stored.view(torch.uint8)[target] = formats.pack(codes[source], block[FORMAT])
        if scales is not None and stored_scales is not None:
            stored_scales[target] = scales[source]

    def scatter(self, block_index: int, rows: Tensor, codes: Tensor, scales: Tensor | None) -> None:
        """Stores quantised rows at the stored rows `rows`, skipping those that other shards hold."""
        block, device = self.block_table[block_index], self.data.device
        source = ((rows >= block[FIRST_ROW]) & (rows < block[FIRST_ROW] + block[ROWS])).nonzero()[:, 0]
        if not len(source):
            return
        target = (rows[source] - block[FIRST_ROW]).to(device)
        stored, stored_scales = table_views(self.data, block)
        stored.view(torch.uint8)[target] = formats.pack(codes, block[FORMAT])[source].to(device)
        if scales is not None and stored_scales is not None:
            stored_scales[target] = scales[source].to(device)

    def read(self, block_index: int, start: int, stop: int) -> Chunk:
        """Returns `(codes, scales)` of this shard's part of stored rows `start:stop`, on the CPU."""
        block = self.block_table[block_index]
        rows = slice(max(start - block[FIRST_ROW], 0), max(stop - block[FIRST_ROW], 0))
        stored, scales = table_views(self.data, block)
        codes = formats.unpack(stored[rows].cpu(), block[FORMAT], block[WIDTH])
        return codes, None if scales is None else scales[rows].cpu()


class ShardGroup(NamedTuple):
    """Column blocks whose row ranges lie on the same devices, with a shard for each range."""

    blocks: list[ColumnBlock]
    shards: list[PackedShard]  # in row order


class PackedTables(nn.Module):
    """Quantised tables that share their buffers and their remap, sharded over one or more devices."""

    def __init__(
        self,
        tables: Sequence[EncodedTable],
        grids: Mapping[str, Grid],
        devices: Sequence[torch.device] | Mapping[int, torch.device],
    ) -> None:
        """Shards each table as its grid says, and stores the shards of rank `i` on `devices[i]`."""
        super().__init__()
        self.tables = {table.config.name: (table.config, table.data_type, table.num_rows) for table in tables}
        self._grids = {name: grids[name] for name in self.tables}
        self._owners: list[int] = []  # the plan's rank for each shard
        remap = DynamicRemap if tables[0].config.dynamic else IndexRemap
        self.remap = None if tables[0].kept is None else remap(tables, devices[0])
        by_owners = defaultdict(list)
        for table in tables:
            grid, config = grids[table.config.name], table.config
            row_bounds = [table.rows_before(cut) for cut in (0, *grid.row_cuts, config.num_embeddings)]
            ranges = [range(*pair) for pair in pairwise(row_bounds)]
            column_bounds = pairwise((0, *grid.column_cuts, config.embedding_dim))
            for columns, owners in zip(column_bounds, zip(*grid.ranks, strict=True), strict=True):
                by_owners[owners].append((table, ranges, range(*columns)))
        self.groups: list[ShardGroup] = []
        for owners, members in by_owners.items():
            blocks = [ColumnBlock(table.config.name, columns) for table, _, columns in members]
            self.groups.append(ShardGroup(blocks, []))
            self._owners += owners
            for piece, owner in enumerate(owners):
                shard_blocks = [(table, ranges[piece], columns) for table, ranges, columns in members]
                self.groups[-1].shards.append(PackedShard(shard_blocks, devices[owner]))
        self.shards = nn.ModuleList(self._all_shards())
        for table in tables:
            self._fill(table)

    def blocks_of(self, table: str) -> list[tuple[range, int, list[PackedShard]]]:
        """Returns `(columns, block index, shards)` for each column block of a table, left to right."""
        found = [
            (block.columns, index, group.shards)
            for group in self.groups
            for index, block in enumerate(group.blocks)
            if block.table == table
        ]
        return sorted(found, key=lambda block: block[0].start)

    def rebuilt_with(self, tables: Sequence[EncodedTable]) -> "PackedTables":
        """Returns a new `PackedTables` of these versions of its tables, with the same grids and devices."""
        devices = {
            owner: each.data.device for owner, each in zip(self._owners, self._all_shards(), strict=True)
        }
        return PackedTables(
            tables, self._grids, devices | ({0: self.remap.maps.device} if self.remap else {})
        )

    def _fill(self, table: EncodedTable) -> None:
        """Reads a table's chunks, and stores them in the shards."""
        name, first_row = table.config.name, 0
        for codes, scales in table.chunks():
            if table.order is None:
                for columns, index, shards in self.blocks_of(name):
                    for shard in shards:
                        shard.write(index, first_row, codes[:, columns.start : columns.stop], scales)
            else:
                self.scatter(name, table.order[first_row : first_row + len(codes)], (codes, scales))
            first_row += len(codes)

    def scatter(self, table: str, rows: Tensor, chunk: Chunk) -> None:
        """Overwrites the stored rows `rows` of a table with `chunk`, their `(codes, scales)`."""
        codes, scales = chunk
        for columns, index, shards in self.blocks_of(table):
            for shard in shards:
                shard.scatter(index, rows, codes[:, columns.start : columns.stop], scales)

    def table(self, name: str) -> EncodedTable:
        """Returns one table as an `EncodedTable`, whose chunks are read back from the shards on demand."""
        config, data_type, num_rows = self.tables[name]

        def chunks() -> Iterator[Chunk]:
            """Joins the shards again. Scales come from the first column block, since all have the same."""
            for span in chunk_spans(num_rows, config.embedding_dim):
                by_block = [
                    [shard.read(index, *span) for shard in shards]
                    for _, index, shards in self.blocks_of(name)
                ]
                codes = torch.cat([torch.cat([codes for codes, _ in column]) for column in by_block], 1)
                scales = [scales for _, scales in by_block[0] if scales is not None]
                yield codes, torch.cat(scales) if scales else None

        if self.remap is None:
            return EncodedTable(config, data_type, None, False, chunks)
        return EncodedTable(config, data_type, self.remap.stored_ids(name), self.remap.hashed, chunks)

    def check_state(self, state: Mapping[str, object], prefix: str) -> None:
        """Raises `CheckpointError` unless the buffers under `prefix` in a `state_dict` suit these tables."""
        checks: dict[str, Callable[[Tensor], str | None]]
        checks = {
            f"{prefix}shards.{n}.data": shard.why_not_loadable for n, shard in enumerate(self._all_shards())
        }
        if isinstance(self.remap, DynamicRemap):
            checks = {f"{prefix}remap.ids": self.remap.why_not_loadable} | checks
            missing = [key for key in checks if not isinstance(state.get(key), Tensor)]
            if 0 < len(missing) < len(checks):
                raise CheckpointError(
                    f"the state has no tensor {missing[0]}; expected the ids and the rows of dynamic table "
                    f"{next(iter(self.tables))!r} together"
                )
        elif self.remap is not None:
            rows = {name: rows for name, (_, _, rows) in self.tables.items()}
            checks[f"{prefix}remap.maps"] = partial(self.remap.why_not_loadable, num_rows=rows)
        for key, mismatch in checks.items():
            value = state.get(key)
            if isinstance(value, Tensor) and (problem := mismatch(value)):
                raise CheckpointError(
                    f"{key} {problem}; expected the state of a model that was quantised and spread as "
                    "this one was"
                )

    def _all_shards(self) -> list[PackedShard]:
        return [shard for group in self.groups for shard in group.shards]

    def extra_repr(self) -> str:
        return "\n".join(
            f"{name}: {rows} of {config.num_embeddings} rows × {config.embedding_dim}, {data_type}"
            for name, (config, data_type, rows) in self.tables.items()
        )


class IndexRemap(nn.Module):
    """Maps the ids of pruned tables to their stored rows, and a pruned id to -1.

    The buffer `maps` is an array with an entry for every id, or a hash table with two `(id, row)` slots for
    every stored row.
    """

    maps: Tensor

    def __init__(self, tables: Sequence[EncodedTable], device: torch.device) -> None:
        """Builds each pruned table's map from id to stored row, as an array or as a hash table."""
        super().__init__()
        self.hashed = tables[0].hashed
        self.spans, end = {}, 0  # by table: its first entry, number of entries and number of ids
        for table in tables:
            num_ids = table.config.num_embeddings
            size = max(_SLOTS_PER_ROW * table.num_rows, 1) if self.hashed else num_ids
            self.spans[table.config.name] = [end, size, num_ids]
            end += size
        largest = max(table.config.num_embeddings if self.hashed else table.num_rows for table in tables)
        dtype = torch.int32 if largest <= 2**31 else torch.int64
        maps = allocate((end, 2) if self.hashed else (end,), dtype, torch.device("cpu")).fill_(-1)
        for table, (start, size, _) in zip(tables, self.spans.values(), strict=True):
            assert table.kept is not None
            entries, rows = (
                maps[start : start + size],
                torch.arange(table.num_rows, dtype=dtype, device="cpu"),
            )
            if self.hashed:
                hashing.insert(entries, table.kept, rows)
            else:
                entries[table.kept] = rows
        self.register_buffer("maps", maps.to(device))

    def stored_ids(self, table: str) -> Tensor:
        """Returns a table's ids that have a row, ascending, on the CPU."""
        start, size, _ = self.spans[table]
        entries = self.maps[start : start + size].cpu()
        if self.hashed:
            return entries[entries[:, 1] >= 0, 0].long().sort().values
        return (entries >= 0).nonzero()[:, 0]

    def why_not_loadable(self, maps: Tensor, num_rows: Mapping[str, int]) -> str | None:
        """Returns why `maps` cannot be loaded, or None if it can. `num_rows` has each table's stored rows."""
        if maps.dtype != self.maps.dtype or maps.shape != self.maps.shape:
            return f"is {maps.dtype} {list(maps.shape)}, not {self.maps.dtype} {list(self.maps.shape)}"
        for table, (start, size, num_ids) in () if maps.is_meta else self.spans.items():
            if not self._is_valid_map(maps[start : start + size].cpu(), num_ids, num_rows[table]):
                return f"does not map ids of table {table!r} to its {num_rows[table]} kept rows, in order"
        return None

    def _is_valid_map(self, entries: Tensor, num_ids: int, num_rows: int) -> bool:
        """Returns whether `entries` maps ascending ids below `num_ids` to the rows 0 to `num_rows - 1`."""
        in_order = torch.arange(num_rows, dtype=entries.dtype, device="cpu")
        if not self.hashed:
            return torch.equal(entries[entries != -1], in_order)
        slots = (entries[:, 1] != -1).nonzero()[:, 0]
        kept, order = entries[slots, 0].sort()
        slots = slots[order]
        if not torch.equal(entries[slots, 1], in_order) or ((kept < 0) | (kept.long() >= num_ids)).any():
            return False
        return torch.equal(hashing.find(entries, kept), slots)  # no id is repeated or out of probing's reach

    def forward(self, ids: Tensor, offsets: Tensor, runs: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each id's stored row or -1, and the count of ids outside their tables.

        `runs` says which bags read which table's map; see `distembed_kernels.remap`.
        """
        return (remap_hash if self.hashed else remap_array)(ids, offsets, self.maps, runs)


class DynamicRemap(nn.Module):
    """Maps the raw ids of dynamic tables to their stored rows, and any other id to -1.

    Only `ids` is in the `state_dict`. The hash tables are rebuilt from it.
    """

    ids: Tensor  # each row's id, table after table, and ascending in each
    maps: Tensor  # [slots, 2] for `remap_hash`
    hashed = True

    def __init__(self, tables: Sequence[EncodedTable], device: torch.device) -> None:
        """Builds each dynamic table's hash table from raw id to stored row."""
        super().__init__()
        self.spans: dict[str, list[int]] = {}  # as in `IndexRemap`; 0 ids means that any is valid
        self.places: dict[str, slice] = {}  # each table's part of `ids`
        num_slots = num_rows = 0
        for table in tables:
            size = max(_SLOTS_PER_ROW * table.num_rows, 1)
            self.spans[table.config.name] = [num_slots, size, 0]
            self.places[table.config.name] = slice(num_rows, num_rows + table.num_rows)
            num_slots, num_rows = num_slots + size, num_rows + table.num_rows
        ids = torch.cat([table.kept for table in tables if table.kept is not None])
        self.register_buffer("ids", ids.to(device))
        self.register_buffer("maps", self._build_hash_tables(ids).to(device), persistent=False)

    def _build_hash_tables(self, ids: Tensor) -> Tensor:
        """Builds all tables' hash tables from their ids, as one `[slots, 2]` tensor."""
        slots = sum(size for _, size, _ in self.spans.values())
        if ids.is_meta:
            return ids.new_empty(slots, 2)
        maps = allocate((slots, 2), torch.int64, torch.device("cpu")).fill_(-1)
        for table, (start, size, _) in self.spans.items():
            held = ids[self.places[table]].cpu()
            hashing.insert(maps[start : start + size], held, torch.arange(len(held), device="cpu"))
        return maps

    def stored_ids(self, table: str) -> Tensor:
        """Returns a table's ids that have a row, ascending, on the CPU."""
        return self.ids[self.places[table]].cpu()

    def why_not_loadable(self, ids: Tensor) -> str | None:
        """Returns why `ids` cannot be loaded, or None if they can."""
        if ids.dtype != torch.int64 or ids.shape != self.ids.shape:
            tables = ", ".join(f"{span.stop - span.start} in {name!r}" for name, span in self.places.items())
            return f"is {ids.dtype} {list(ids.shape)}, not an int64 for each id that this copy has: {tables}"
        for table, span in () if ids.is_meta else self.places.items():
            if (ids[span][1:] <= ids[span][:-1]).any():
                return f"has ids of table {table!r} that are repeated or not ascending"
        return None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Loads `ids`, and rebuilds the hash tables from them."""
        super()._load_from_state_dict(state_dict, prefix, *rest)
        if f"{prefix}ids" in state_dict:
            self.maps = self._build_hash_tables(self.ids).to(self.ids.device)

    def forward(self, ids: Tensor, offsets: Tensor, runs: Tensor) -> tuple[Tensor, Tensor]:
        """Like `IndexRemap.forward`. Any id is valid, so the count of bad ids is always 0."""
        return remap_hash(ids, offsets, self.maps, runs)
