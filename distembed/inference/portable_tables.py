"""The quantised tables of a portable export, as matrices and id-to-row maps that torch's own ops can read. A
row's *codes* are its quantised values, and `rows` arguments are row numbers, `[ids]`.

Nothing here checks its ids, since `portable` has clamped them.
"""

from collections.abc import Sequence
from itertools import accumulate, count

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distembed.inference import onnx_pooling
from distembed.inference._torch import constant
from distembed.inference.encoding import chunk_spans
from distembed.inference.packed_tables import PackedShard, PackedTables
from distembed_kernels.packed import FIRST_ROW, FORMAT, ROWS, WIDTH, formats, table_views

# torch's int8 op wants float32 scales in each row. Narrower rows would grow by more than a ninth.
_FUSED_WIDTH = 32


def segment_ids(starts: Tensor, size: int) -> Tensor:
    """Returns the segment that each position below `size` lies in: starts `[0, 2]` give `[0, 0, 1, ...]`."""
    later = starts[1:]
    return later.new_zeros(size + 1).scatter_add(0, later, torch.ones_like(later)).cumsum(0)[:size]


class PortableMatrix(nn.Module):
    """A shard's tables of one format and width, stacked into one matrix that ends with a row of zeros. Rows
    of 4 or 2 bits are stored in *planes*: the lowest bits of all bytes hold the first columns, and so on.
    """

    codes: Tensor
    scales: Tensor | None
    by_byte: Tensor

    def __init__(self, shard: PackedShard, blocks: Sequence[int], for_onnx: bool) -> None:
        """Copies the column blocks with the indices `blocks` out of `shard`, and stacks them."""
        super().__init__()
        descriptors = [shard.block_table[block] for block in blocks]
        self.form, self.width, self.for_onnx = descriptors[0][FORMAT], descriptors[0][WIDTH], for_onnx
        *starts, self.zero_row = accumulate((descriptor[ROWS] for descriptor in descriptors), initial=0)
        # By block: its first row in its table, its number of rows, and its first row in this matrix.
        self.block_rows = {
            block: (descriptor[FIRST_ROW], descriptor[ROWS], start)
            for block, descriptor, start in zip(blocks, descriptors, starts, strict=True)
        }
        integer = self.form not in formats.FLOATS
        # On CUDA, torch's int8 embedding bag takes neither weights nor every width.
        self.has_int8_op = integer and not for_onnx and shard.data.device.type == "cpu"
        self.fused = self.has_int8_op and self.form == formats.INT8 and self.width >= _FUSED_WIDTH
        size = formats.row_bytes(self.form, self.width) + (8 if self.fused else 0)
        codes = shard.data.new_zeros(self.zero_row + 1, size)
        scales = codes.new_zeros(len(codes), 2, dtype=torch.float16) if integer and not self.fused else None
        for descriptor, start in zip(descriptors, starts, strict=True):
            stored, stored_scales = table_views(shard.data, descriptor)
            for low, high in chunk_spans(descriptor[ROWS], self.width):
                rows = self._repack_as_planes(stored[low:high])
                if stored_scales is not None and scales is not None:
                    scales[start + low : start + high] = stored_scales[low:high]
                elif stored_scales is not None:
                    rows = torch.cat([rows, stored_scales[low:high].float().view(torch.uint8)], 1)
                codes[start + low : start + high] = rows
        self.register_buffer("codes", codes if self.form >= formats.FP8 else codes.view(stored.dtype))
        self.register_buffer("scales", scales)
        if self.has_int8_op and scales is not None:
            self.scales = scales.view(torch.int32)[:, 0]  # torch gathers numbers much faster than pairs
        if self.form == formats.FP8:  # few runtimes can index it, so a table gives each byte's value
            every_byte = torch.arange(256, dtype=torch.uint8, device=codes.device)
            self.register_buffer("by_byte", every_byte.view(stored.dtype).float())

    def _repack_as_planes(self, stored: Tensor) -> Tensor:
        """Returns stored rows as bytes, with 4-bit or 2-bit codes rearranged into planes.

        One shift of all bytes then gives a contiguous range of columns.
        """
        per_byte = 8 // formats.BITS[self.form]
        if per_byte < 2:
            return stored.view(torch.uint8)
        codes = formats.unpack(stored, self.form, stored.shape[1] * per_byte)
        return formats.pack(codes.unflatten(1, (per_byte, -1)).transpose(1, 2).flatten(1), self.form)

    def _gather_planes(self, rows: Tensor) -> list[Tensor]:
        """Returns the codes of `rows`, a `[rows, columns]` per plane. 8 bits or more make one plane."""
        bits = formats.BITS[self.form]
        if self.for_onnx:
            codes = self.codes.index_select(0, rows)
        else:  # on a CPU, torch gathers short rows much faster along a second dimension
            codes = self.codes.unsqueeze(0).index_select(1, rows).squeeze(0)
        if bits >= 8:
            return [codes]

        def uint8_constant(value: int) -> Tensor:
            return constant(value, codes.device, torch.uint8)

        def shifted(shift: int) -> Tensor:
            """Returns `codes >> shift`."""
            if not self.for_onnx:
                return codes.bitwise_right_shift(uint8_constant(shift))
            operands = codes, uint8_constant(shift)  # torch's own conversion would make the bytes signed
            return torch.onnx.ops.symbolic(
                "BitShift", operands, {"direction": "RIGHT"}, dtype=codes.dtype, shape=codes.shape
            )

        planes = [shifted(shift) if shift else codes for shift in range(0, 8, bits)]
        return [*(plane & uint8_constant(2**bits - 1) for plane in planes[:-1]), planes[-1]]

    def _drop_padding(self, values: Tensor) -> Tensor:
        """Drops the padding columns that only fill a row's last byte."""
        return values if values.shape[1] == self.width else values[:, : self.width]

    def read(self, rows: Tensor) -> Tensor:
        """Returns the dequantised rows, as float32 `[rows, width]`."""
        if self.has_int8_op:
            return self._pool_integers(rows, torch.arange(rows.shape[0], device=rows.device), None)
        planes = self._gather_planes(rows)
        codes = self._drop_padding(torch.cat(planes, 1) if planes[1:] else planes[0])
        if self.form == formats.FP8:
            return F.embedding(codes.int(), self.by_byte[:, None]).squeeze(2)
        if self.scales is None:
            return codes.float()
        scales = self.scales.index_select(0, rows).float()
        return codes.float() * scales[:, :1] + scales[:, 1:]

    def pool(self, rows: Tensor, starts: Tensor, lengths: Tensor | None, weights: Tensor | None) -> Tensor:
        """Returns each bag's sum, as float32 `[bags, width]`.

        `rows` and the per-sample `weights` are `[ids]`. The offsets `starts` are `[bags]`, and so is
        `lengths`, which is given only for ONNX.
        """
        if lengths is not None:
            decoder = self.by_byte if self.form == formats.FP8 else self.scales
            return self._drop_padding(
                onnx_pooling.pool(self.form, self.codes, decoder, rows, starts, lengths, weights)
            )
        if self.has_int8_op:
            return self._pool_integers(rows, starts, weights)
        matrix = self.codes
        if self.form != formats.FP32:
            matrix, rows = self.read(rows), torch.arange(rows.shape[0], device=rows.device)
        return F.embedding_bag(rows, matrix, starts, mode="sum", per_sample_weights=weights)

    def _pool_integers(self, rows: Tensor, starts: Tensor, weights: Tensor | None) -> Tensor:
        """Sums bags of integer rows with torch's int8 embedding bag. Returns float32 `[bags, width]`.

        torch's 4-bit and 2-bit ops cannot be traced, so such codes are first unpacked to a byte each.
        """
        matrix = self.codes
        if self.scales is not None:
            scales = self.scales.index_select(0, rows).unsqueeze(1).view(torch.float16)
            matrix, rows = (
                _append_scales(self._gather_planes(rows), scales),
                torch.arange(rows.shape[0], device="cpu"),
            )
        op = torch.ops.quantized.embedding_bag_byte_rowwise_offsets
        return self._drop_padding(op(matrix, rows, starts, per_sample_weights=weights))


def _append_scales(planes: Sequence[Tensor], scales: Tensor) -> Tensor:
    """Joins the planes, and appends each row's float32 scale and bias, for torch's int8 embedding bag."""
    if planes[0].shape[1] % 4:
        return torch.cat([*planes, scales.float().view(torch.uint8)], 1)
    # torch joins short rows several times as fast if they are floats. It only copies their bits.
    return torch.cat([*(plane.view(torch.float32) for plane in planes), scales.float()], 1).view(torch.uint8)


class ArrayRemap(nn.Module):
    """Maps pruned tables' ids to stored rows through one array. A table's *tag* is its offset there."""

    maps: Tensor

    def __init__(self, packed: PackedTables) -> None:
        super().__init__()
        assert packed.remap is not None
        self.tags = {name: start for name, (start, _, _) in packed.remap.spans.items()}
        self.first_rows = dict.fromkeys(self.tags, 0)
        self.register_buffer("maps", packed.remap.maps)

    def forward(self, ids: Tensor, tags: Tensor) -> Tensor:
        """Returns each id's stored row, or -1. `tags` has the tag of each id's table."""
        return self.maps.index_select(0, ids + tags).long()


class SortedRemap(nn.Module):
    """Maps ids to stored rows by binary search, since a graph cannot hold the loop that probes a hash table.
    Each table has a *tag*, an integer that is XORed into its ids to tell them from other tables' ids.

    Rows are numbered through all the tables, so a key that matches another table's gives a row outside its
    own, which then reads as missing.
    """

    keys: Tensor
    rows: Tensor | None  # of each key; None if that is its position

    def __init__(self, packed: PackedTables) -> None:
        """Picks the tags, and sorts `id ^ tag` of all tables' stored ids into the buffer `keys`."""
        super().__init__()
        assert packed.remap is not None
        kept = [packed.remap.stored_ids(name) for name in packed.tables]
        configs = [config for config, _, _ in packed.tables.values()]
        bits = max(config.num_embeddings - 1 for config in configs).bit_length()
        for attempt in count():
            tags = [number << bits for number in range(len(kept))]
            if configs[0].dynamic:  # ids fill all 64 bits, so tags are redrawn until all keys differ
                draws = torch.Generator().manual_seed(attempt)
                tags[1:] = torch.randint(2**62, (len(kept) - 1,), generator=draws, device="cpu").tolist()
            keys, rows = torch.cat([ids ^ tag for ids, tag in zip(kept, tags, strict=True)]).sort()
            if (keys[1:] != keys[:-1]).all():
                break
        self.tags = dict(zip(packed.tables, tags, strict=True))
        self.first_rows = dict(zip(packed.tables, accumulate(map(len, kept), initial=0), strict=False))
        dtype = torch.int64 if configs[0].dynamic or len(kept) << bits >= 2**31 else torch.int32
        device, in_order = packed.remap.maps.device, bool((rows[1:] > rows[:-1]).all())
        # A last key, so that every search ends on one. Its row is past all tables.
        keys = F.pad(keys.to(dtype), (0, 1))
        keys[-1] = torch.iinfo(dtype).max
        rows = F.pad(rows, (0, 1), value=len(rows)).to(torch.int32 if len(rows) < 2**31 else torch.int64)
        self.register_buffer("keys", keys.to(device))
        self.register_buffer("rows", None if in_order else rows.to(device))

    def forward(self, ids: Tensor, tags: Tensor) -> Tensor:
        """Returns each id's stored row, or -1. `tags` has the tag of each id's table."""
        keys = (ids ^ tags).to(self.keys.dtype)
        found = torch.searchsorted(self.keys, keys)
        rows = found if self.rows is None else self.rows.index_select(0, found).long()
        return torch.where(self.keys.index_select(0, found) == keys, rows, -1)
