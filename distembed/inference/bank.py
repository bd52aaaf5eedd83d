"""Where quantised rows rest.

A *bank* holds tables that are remapped together, or not at all. Their column blocks are grouped by the
devices that own their row ranges, and each of those devices has a *shard*: one buffer, read by one call. All
shards of a group see the same ids and give outputs of one shape, whose sum is the group's result.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from distembed.inference.encoded import FORMATS, Chunk, EncodedTable, spans
from distembed.inference.remapping import Remap
from distembed.planning import Grid
from distembed_kernels.memory import allocate
from distembed_kernels.packed import FIRST_ROW, FORMAT, PADDING, ROWS, WIDTH, formats, place, views

_VERSION = 1  # of the buffer's layout


class Block(NamedTuple):
    table: str
    columns: range


class Shard(nn.Module):
    """One row range of each of a group's blocks; `lines` describes them to `packed_lookup`."""

    data: Tensor

    def __init__(self, cells: Sequence[tuple[EncodedTable, range, range]], device: torch.device) -> None:
        super().__init__()
        self.lines, end = [], 0
        for table, rows, columns in cells:
            form = FORMATS[table.data_type]
            codes, scales, end = place(form, len(rows), len(columns), end)
            limit = table.rows if table.kept is None else 0  # the remap checks a pruned table's ids
            self.lines.append([form, len(columns), rows.start, len(rows), limit, codes, scales])
        self.register_buffer("data", allocate((end + PADDING,), torch.uint8, device).zero_())
        # Other formats or tables may fill as many bytes, so the padding ends with a digest of the layout.
        layout = _VERSION, self.lines, [(table.config.name, columns.start) for table, _, columns in cells]
        self._digest = list(hashlib.sha256(json.dumps(layout).encode()).digest())
        self.data[-len(self._digest) :] = torch.tensor(self._digest, dtype=torch.uint8, device="cpu")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        data, errors = state_dict.get(f"{prefix}data"), rest[-1]
        if (
            isinstance(data, Tensor)
            and not data.is_meta
            and data[-len(self._digest) :].tolist() != self._digest
        ):
            errors.append(
                f"{prefix}data holds other tables, formats, numbers of kept rows or cuts; "
                "expected the state of a model that was quantised and spread as this one was"
            )
        else:
            super()._load_from_state_dict(state_dict, prefix, *rest)

    def write(self, index: int, first_row: int, codes: Tensor, scales: Tensor | None) -> None:
        """Stores what block `index` holds of a chunk of its columns."""
        line = self.lines[index]
        start, stop = (
            max(first_row, line[FIRST_ROW]),
            min(first_row + len(codes), line[FIRST_ROW] + line[ROWS]),
        )
        if start >= stop:
            return
        source = slice(start - first_row, stop - first_row)
        target = slice(start - line[FIRST_ROW], stop - line[FIRST_ROW])
        stored, stored_scales = views(self.data, line)
        stored.view(torch.uint8)[target] = formats.pack(codes[source], line[FORMAT])
        if scales is not None and stored_scales is not None:
            stored_scales[target] = scales[source]

    def read(self, index: int, start: int, stop: int) -> Chunk:
        """The inverse of `write`, on the CPU."""
        line = self.lines[index]
        rows = slice(max(start - line[FIRST_ROW], 0), max(stop - line[FIRST_ROW], 0))
        stored, scales = views(self.data, line)
        codes = formats.unpack(stored[rows].cpu(), line[FORMAT], line[WIDTH])
        return codes, None if scales is None else scales[rows].cpu()


class Group(NamedTuple):
    blocks: list[Block]
    shards: list[Shard]  # in row order


class Bank(nn.Module):
    def __init__(
        self, tables: Sequence[EncodedTable], grids: Mapping[str, Grid], devices: Sequence[torch.device]
    ) -> None:
        super().__init__()
        self.tables = {table.config.name: (table.config, table.data_type, table.rows) for table in tables}
        self.remap = None if tables[0].kept is None else Remap(tables, devices[0])
        by_owners = defaultdict(list)
        for table in tables:
            grid, config = grids[table.config.name], table.config
            edges = [table.rows_before(cut) for cut in (0, *grid.row_cuts, config.num_embeddings)]
            ranges = [range(*pair) for pair in pairwise(edges)]
            column_edges = pairwise((0, *grid.column_cuts, config.embedding_dim))
            for columns, owners in zip(column_edges, zip(*grid.ranks, strict=True), strict=True):
                by_owners[owners].append((table, ranges, range(*columns)))
        self.groups: list[Group] = []
        for owners, members in by_owners.items():
            blocks = [Block(table.config.name, columns) for table, _, columns in members]
            self.groups.append(Group(blocks, []))
            for piece, owner in enumerate(owners):
                cells = [(table, ranges[piece], columns) for table, ranges, columns in members]
                self.groups[-1].shards.append(Shard(cells, devices[owner]))
        self.shards = nn.ModuleList(shard for group in self.groups for shard in group.shards)
        for table in tables:
            self._fill(table)

    def blocks_of(self, table: str) -> list[tuple[range, int, list[Shard]]]:
        """Left to right: the block's columns, its position in its shards, and those shards."""
        found = [
            (block.columns, index, group.shards)
            for group in self.groups
            for index, block in enumerate(group.blocks)
            if block.table == table
        ]
        return sorted(found, key=lambda block: block[0].start)

    def _fill(self, table: EncodedTable) -> None:
        blocks, first_row = self.blocks_of(table.config.name), 0
        for codes, scales in table.chunks():
            for columns, index, shards in blocks:
                for shard in shards:
                    shard.write(index, first_row, codes[:, columns.start : columns.stop], scales)
            first_row += len(codes)

    def table(self, name: str) -> EncodedTable:
        """A table as it was given. Each column block keeps the whole row's scale, so cuts change nothing."""
        config, data_type, rows = self.tables[name]

        def chunks() -> Iterator[Chunk]:
            for span in spans(rows, config.embedding_dim):
                cells = [
                    [shard.read(index, *span) for shard in shards]
                    for _, index, shards in self.blocks_of(name)
                ]
                codes = torch.cat([torch.cat([codes for codes, _ in column]) for column in cells], 1)
                scales = [scales for _, scales in cells[0] if scales is not None]
                yield codes, torch.cat(scales) if scales else None

        if self.remap is None:
            return EncodedTable(config, data_type, None, False, chunks)
        return EncodedTable(config, data_type, self.remap.kept(name), self.remap.hashed, chunks)

    def extra_repr(self) -> str:
        return "\n".join(
            f"{name}: {rows} of {config.num_embeddings} rows × {config.embedding_dim}, {data_type}"
            for name, (config, data_type, rows) in self.tables.items()
        )
